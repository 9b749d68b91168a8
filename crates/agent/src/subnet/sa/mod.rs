//! Subnet administration: turns a request into records, and records into an answer.

mod groups;
mod inventory;
mod paths;
mod services;
mod subscriptions;

use std::time::Instant;

use proto::query::Query;
use proto::rmpp;
use wire::mad::attributes::{class_port_info, inform_info, sm_info};
use wire::mad::method::{DELETE, GET, GET_MULTI, GET_TABLE, GET_TRACE_TABLE, SET};
use wire::mad::records::{Record, multipath, trace};
use wire::mad::{MAD_BYTES, MadHeader, MadStatus, SaStatus, sa};

use super::graph::Subnet;
use super::pma::class_info;
use super::topology::End;

/// UD multicast, multiple paths, and matching of a port's capabilities by bits.
const CAPABILITIES: u128 = 1 << 9 | 1 << 10 | 1 << 13;
/// Keeps one answer from holding up the agent.
const MAX_RECORDS: usize = 1 << 16;

const MASTER: u128 = 3;

type Records = Vec<Vec<u8>>;

/// A whole status word.
struct Status(u16);

impl From<SaStatus> for Status {
    fn from(status: SaStatus) -> Self {
        Self(status.word())
    }
}

impl From<MadStatus> for Status {
    fn from(status: MadStatus) -> Self {
        Self(status as u16)
    }
}

pub(super) struct Request {
    pub now: Instant,
    pub from: End,
    /// The port that the SA runs on.
    pub manager: End,
    pub header: MadHeader,
}

#[derive(Default)]
pub(super) struct Administrator {
    pub groups: groups::Groups,
    pub subscriptions: subscriptions::Subscriptions,
    services: services::Services,
    /// How many requests the subnet manager has served.
    activity: u32,
}

/// The one that has this LID, or else all that have any.
fn ports_in_service(subnet: &Subnet, lid: Option<u128>) -> Vec<End> {
    let mut ports =
        lid.map_or_else(|| subnet.with_lids().collect(), |lid| Vec::from_iter(subnet.port_with_lid(lid as u16)));
    ports.retain(|&end| subnet.is_in_service(end));
    ports
}

fn port_with_gid(subnet: &Subnet, gid: u128) -> Option<End> {
    subnet.port_with_guid(gid as u64).filter(|&end| subnet[end].address.gid_bits() == gid && subnet.is_in_service(end))
}

impl Administrator {
    pub fn sm_info(&self, subnet: &Subnet, at: End) -> Vec<u8> {
        use sm_info::*;
        with(&[(GUID, subnet[at].address.guid.into()), (ACTIVITY, self.activity.into()), (STATE, MASTER)])
    }

    /// A table is a whole RMPP message.
    pub fn answer(&mut self, subnet: &Subnet, asked: Request, request: &[u8]) -> Vec<u8> {
        let Request { now, header, .. } = asked;
        self.activity = self.activity.wrapping_add(1);
        self.services.expire(now);
        let mut padded = request.to_vec();
        padded.resize(request.len().max(MAD_BYTES), 0);
        let is_table = matches!(header.method, GET_TABLE | GET_TRACE_TABLE | GET_MULTI);
        let outcome = self.records(subnet, asked, &padded).and_then(|records| match records.len() {
            0 if !is_table => Err(SaStatus::NoRecords.into()),
            2.. if !is_table => Err(SaStatus::TooManyRecords.into()),
            _ => Ok(records),
        });
        let mut header = header.answer(outcome.as_ref().err().map_or(0, |status| status.0));
        let mut answer = vec![0; sa::DATA];
        sa::COMPONENT_MASK.set(&mut answer, sa::COMPONENT_MASK.get(request));
        for record in outcome.iter().flatten() {
            let stride = record.len().next_multiple_of(8);
            sa::STRIDE.set(&mut answer, stride as u32 / 8);
            answer.extend(record.iter().copied().chain(std::iter::repeat(0)).take(stride));
        }
        match header.attribute.get() {
            _ if outcome.is_err() => {}
            multipath::ID => header.attribute.set(Record::PATH.id),
            _ if request[3] == GET_TRACE_TABLE => header.attribute.set(trace::ID),
            _ => {}
        }
        header.write(&mut answer);
        if is_table && outcome.is_ok() {
            rmpp::mark(&mut answer);
        } else {
            answer.resize(MAD_BYTES, 0);
        }
        answer
    }

    fn records(
        &mut self,
        subnet: &Subnet,
        Request { now, from, manager, header }: Request,
        request: &[u8],
    ) -> Result<Records, Status> {
        let (mask, template) = (sa::COMPONENT_MASK.get(request) as u64, &request[sa::DATA..]);
        let kind = match (header.method, header.attribute.get()) {
            _ if header.class_version != sa::VERSION => return Err(MadStatus::BadVersion.into()),
            (GET, class_port_info::ID) => return Ok(vec![class_info(sa::VERSION, CAPABILITIES)]),
            (SET, inform_info::ID) => return Ok(vec![self.subscriptions.set(subnet, from, template)?]),
            (GET_MULTI, multipath::ID) => return Ok(paths::among(subnet, mask, template)?),
            (GET | SET | GET_TABLE | GET_TRACE_TABLE | GET_MULTI | DELETE, attribute) => {
                Record::from_id(attribute).ok_or(MadStatus::BadAttribute)?
            }
            _ => return Err(MadStatus::BadMethod.into()),
        };
        let query = Query { kind, mask, template };
        let is = |other: Record| kind.id == other.id;
        Ok(match header.method {
            GET | GET_TABLE if is(Record::PATH) => paths::find(subnet, &self.groups, query)?,
            GET | GET_TABLE if is(Record::MEMBER) => self.groups.find(subnet, query, sa::SM_KEY.get(request) != 0),
            GET | GET_TABLE if is(Record::SERVICE) => self.services.find(now, query),
            GET | GET_TABLE if is(Record::SUBSCRIPTION) => self.subscriptions.find(subnet, query),
            GET | GET_TABLE => inventory::find(subnet, (manager, &self.sm_info(subnet, manager)), query)?,
            GET_TRACE_TABLE if is(Record::PATH) => paths::trace(subnet, query)?,
            SET if is(Record::MEMBER) => vec![self.groups.join(subnet, from, query)?],
            DELETE if is(Record::MEMBER) => vec![self.groups.leave(subnet, from, query)?],
            SET if is(Record::SERVICE) => vec![self.services.register(now, subnet, query)?],
            DELETE if is(Record::SERVICE) => vec![self.services.delete(query)?],
            _ => return Err(MadStatus::BadAttribute.into()),
        })
    }
}
