//! InformInfo: which ports want to hear of which notices.

use proto::query::Query;
use wire::mad::SaStatus;
use wire::mad::attributes::{inform_info, notice};
use wire::mad::records::subscriber_key;

use super::Records;
use crate::subnet::graph::Subnet;
use crate::subnet::topology::End;
use crate::subnet::traps::{SUBJECT, Trap};

const MAX_SUBSCRIPTIONS: usize = 4096;
/// As a LID, a kind or a trap's number.
const ANY: u128 = 0xffff;
const ANY_PRODUCER: u128 = 0xff_ffff;

/// Each subscriber, with its InformInfo.
#[derive(Default)]
pub struct Subscriptions(Vec<(End, Vec<u8>)>);

impl Subscriptions {
    /// Subscribes or unsubscribes.
    pub fn set(&mut self, subnet: &Subnet, from: End, asked: &[u8]) -> Result<Vec<u8>, SaStatus> {
        use inform_info::*;
        let (asked, mut info) = (asked[..BYTES].to_vec(), asked[..BYTES].to_vec());
        // These do not tell two subscriptions apart. Reports go to queue pair 1.
        [(SUBSCRIBE, 1_u8), (QPN, 1), (RESPONSE_TIME, 0)]
            .into_iter()
            .for_each(|(field, value)| field.set(&mut info, value));
        let is_known = GID.get(&asked) == 0
            || subnet.port_with_guid(GID.get(&asked) as u64).is_some()
            || GID.get(&asked) >> 120 == 0xff;
        match (SUBSCRIBE.get(&asked), self.0.iter().position(|(its, known)| (*its, known) == (from, &info))) {
            (0, Some(index)) => _ = self.0.remove(index),
            (1, Some(_)) => {}
            (1, None) if self.0.len() == MAX_SUBSCRIPTIONS => return Err(SaStatus::NoResources),
            (1, None) if is_known && IS_GENERIC.get(&asked) <= 1 => self.0.push((from, info)),
            _ => return Err(SaStatus::RequestInvalid),
        }
        Ok(asked)
    }

    pub fn find(&self, subnet: &Subnet, query: Query<'_>) -> Records {
        let record = |((end, info), number): (&(End, Vec<u8>), u128)| {
            let key = subscriber_key::with(&[
                (subscriber_key::GID, subnet[*end].address.gid_bits()),
                (subscriber_key::NUMBER, number),
            ]);
            [&key[..], info].concat()
        };
        self.0.iter().zip(0..).map(record).filter(|record| query.matches(record)).collect()
    }

    /// The LID of each subscriber to a trap, with the Notice.
    pub fn reports(&self, subnet: &Subnet, issuer: End, trap: Trap) -> Vec<(u16, Vec<u8>)> {
        use inform_info::*;
        if self.0.is_empty() {
            return Vec::new();
        }
        let sent = subnet.notice(issuer, trap);
        let is_wanted = |info: &[u8]| {
            let fits =
                |own: wire::mad::Field, its: wire::mad::Field, any| [any, its.get(&sent)].contains(&own.get(info));
            let is_of_port = match (GID.get(info), FIRST_LID.get(info)) {
                (0, first) => {
                    first == ANY || (first..=LAST_LID.get(info).max(first)).contains(&notice::ISSUER_LID.get(&sent))
                }
                (gid, _) => {
                    gid == notice::ISSUER_GID.get(&sent) || notice::TRAP.get(&sent) < 128 && gid == SUBJECT.get(&sent)
                }
            };
            let is_of_kind = fits(KIND, notice::KIND, ANY)
                && fits(TRAP, notice::TRAP, ANY)
                && fits(PRODUCER, notice::PRODUCER, ANY_PRODUCER);
            IS_GENERIC.get(info) == 1 && is_of_port && is_of_kind
        };
        let subscribers = self.0.iter().filter(|(end, info)| subnet.is_in_service(*end) && is_wanted(info));
        subscribers.map(|(end, _)| (subnet[*end].address.lid, sent.clone())).collect()
    }
}
