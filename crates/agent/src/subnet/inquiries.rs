//! What a node asks of the SA for its programs, as a kernel would: paths, and joins of multicast groups.

use wire::mad::records::{Record, member, path};
use wire::mad::{Field, MadHeader, SaStatus, class, method, sa};

use super::calls::{Membership, SubnetError};
use super::forwarding::Lane;
use super::management::{Management, Unasked};
use super::port::{FULL_MEMBER, pkeys_match};
use super::topology::End;

/// Paths and groups lie in the partition of the port's first key, as those of IP over InfiniBand do.
#[derive(Clone, Copy)]
pub(super) enum Inquiry {
    Path(u128),
    Join(Membership),
    Leave(Membership),
}

impl Management {
    /// Fails at once where a request could only time out.
    pub fn inquire(&self, from: End, inquiry: Inquiry) -> Result<Unasked, SubnetError> {
        let (subnet, port) = (&self.subnet, &self.subnet[from]);
        let (own, pkey) = (port.address.gid_bits(), port.pkeys[0]);
        let membership = |Membership { group, state, .. }| {
            vec![
                (member::MGID, u128::from_be_bytes(group.0)),
                (member::PORT_GID, own),
                (member::JOIN_STATE, state.into()),
            ]
        };
        let (method, kind, asked): (_, _, Vec<(Field, u128)>) = match inquiry {
            Inquiry::Path(to) => {
                use path::*;
                (
                    method::GET,
                    Record::PATH,
                    vec![(SGID, own), (DGID, to), (REVERSIBLE, 1), (PATHS, 1), (PKEY, pkey.into())],
                )
            }
            Inquiry::Join(join) => {
                use member::*;
                let parameters = [
                    (QKEY, join.qkey.into()),
                    (PKEY, (pkey | FULL_MEMBER).into()),
                    (SL, 0),
                    (FLOW_LABEL, 0),
                    (TRAFFIC_CLASS, 0),
                ];
                (method::SET, Record::MEMBER, [&membership(join)[..], &parameters].concat())
            }
            Inquiry::Leave(join) => (method::DELETE, Record::MEMBER, membership(join)),
        };
        let lid = port.sm_lid();
        let unreachable = |stop| SubnetError::NoAdministration(format!("the request {}", subnet.explain(stop, lid)));
        if !subnet[subnet.home(subnet.walk(from, lid, Lane::Data).map_err(unreachable)?.arrival)].is_sm {
            return Err(SubnetError::NoAdministration(format!("no subnet manager runs at LID {lid} any more")));
        }
        let mut mad = MadHeader::request(class::ADMINISTRATION, method, kind.id);
        sa::COMPONENT_MASK.set(&mut mad, asked.iter().fold(0, |mask, (field, _)| mask | field.mask));
        asked.iter().for_each(|&(field, value)| field.set(&mut mad[sa::DATA..], value));
        Ok(Unasked { from, to: self.general_services(from, lid), mad })
    }

    /// The record that the SA has answered with.
    pub fn conclude(&self, from: End, inquiry: Inquiry, answer: Option<Vec<u8>>) -> Result<Vec<u8>, SubnetError> {
        let silence = || {
            SubnetError::NoAdministration(format!(
                "the manager at LID {} may be stopped or busy",
                self.subnet[from].sm_lid()
            ))
        };
        let answer = answer.ok_or_else(silence)?;
        let status = MadHeader::of(&answer).map(|header| header.status.get()).filter(|&word| word != 0);
        let Some(word) = status else { return Ok(answer[sa::DATA..].to_vec()) };
        let status =
            SaStatus::from_word(word).filter(|&status| status != SaStatus::Success).unwrap_or(SaStatus::RequestInvalid);
        let reason = if let Inquiry::Path(to) = inquiry { self.why_no_path(from, to) } else { None };
        Err(reason.map_or(SubnetError::Administration(status), SubnetError::NoPath))
    }

    fn why_no_path(&self, from: End, to: u128) -> Option<String> {
        let (subnet, to) = (&self.subnet, self.subnet.port_with_guid(to as u64)?);
        let (pkey, lid) = (subnet[from].pkeys[0], subnet[to].address.lid);
        if let Err(stop) = subnet.walk(from, lid, Lane::Data) {
            return Some(format!("a packet {}", subnet.explain(stop, lid)));
        }
        match subnet[to].index_of(pkey).map(|index| subnet[to].pkeys[index]) {
            None => Some(format!("{} is not in the partition of P_Key {pkey:#06x}", subnet.name(to))),
            Some(its) if pkeys_match(pkey, its) => None,
            Some(_) => Some(format!(
                "both ports are limited members of the partition {pkey:#06x}, and one must be a full member"
            )),
        }
    }
}
