//! The fabric's live objects, as `rdma resource` lists them.

use std::net::SocketAddr;

use engine::Transport;
use engine::status::{FabricStatus, Resources};

use super::message::Attributes;
use super::requests::PORT_INDEX;

const SUMMARY: [u16; 2] = [15, 16];
const SUMMARY_ENTRY_NAME: u16 = 17;
const SUMMARY_ENTRY_CURR: u16 = 18;
const LQPN: u16 = 21;
const RQPN: u16 = 22;
const SQ_PSN: u16 = 24;
const TYPE: u16 = 26;
const STATE: u16 = 27;
const PID: u16 = 28;
const PS: u16 = 32;
const SRC_ADDR: u16 = 33;
const DST_ADDR: u16 = 34;
const CQE: u16 = 37;
const USECNT: u16 = 38;
const RKEY: u16 = 42;
const LKEY: u16 = 43;
const IOVA: u16 = 44;
const MRLEN: u16 = 45;
const PDN: u16 = 60;
const CQN: u16 = 61;
const MRN: u16 = 62;
const CM_IDN: u16 = 63;

/// `enum ib_qp_state` and `enum rdma_cm_state`.
const QP_STATES: &str = "RESET INIT RTR RTS SQD SQE ERR";
const CM_STATES: &str = "IDLE ADDR_QUERY ADDR_RESOLVED ROUTE_QUERY ROUTE_RESOLVED CONNECT DISCONNECT ADDR_BOUND LISTEN";

/// One kind of object.
pub struct Kind {
    name: &'static str,
    pub command: u16,
    /// The attributes of its table and of an entry.
    pub table: [u16; 2],
    /// The attribute that names one.
    pub number: u16,
    /// Those of one process. It is given how many domains the processes before this one have.
    list: fn(&Resources, u32) -> Vec<Attributes>,
}

pub const KINDS: [Kind; 5] = [
    Kind { name: "pd", command: 14, table: [46, 47], number: PDN, list: domains },
    Kind { name: "cq", command: 12, table: [35, 36], number: CQN, list: completion_queues },
    Kind { name: "qp", command: 10, table: [19, 20], number: LQPN, list: queue_pairs },
    Kind { name: "cm_id", command: 11, table: [30, 31], number: CM_IDN, list: cm_ids },
    Kind { name: "mr", command: 13, table: [40, 41], number: MRN, list: regions },
];

impl Kind {
    /// Each object with its number. Only queue pairs have numbers that are unique on the fabric, so the others are counted.
    pub fn entries(&self, status: &FabricStatus, device: &str) -> Vec<(u32, Attributes)> {
        let (mut entries, mut domains) = (Vec::new(), 0);
        for process in status.processes.iter().filter(|process| process.device == device) {
            for (index, entry) in (self.list)(&process.resources, domains).into_iter().enumerate() {
                let number =
                    if self.number == LQPN { process.resources.queue_pairs[index].qpn } else { entries.len() as u32 };
                entries.push((number, entry.u32(self.number, number).u32(PID, process.pid)));
            }
            domains += process.resources.domains.len() as u32;
        }
        entries
    }
}

pub fn summary(list: Attributes, status: &FabricStatus, device: &str) -> Attributes {
    let count = |kind: &Kind| {
        Attributes::default()
            .text(SUMMARY_ENTRY_NAME, kind.name)
            .u64(SUMMARY_ENTRY_CURR, kind.entries(status, device).len() as u64)
    };
    list.table(SUMMARY, KINDS.iter().map(count))
}

fn number_of(name: &str, names: &str) -> u8 {
    names.split(' ').position(|known| known == name).map_or(u8::MAX, |number| number as u8)
}

fn on_port(port: u8, transport: &str) -> Attributes {
    use Transport::*;
    let known = [Rc, Uc, Ud, XrcSend, XrcReceive].into_iter().find(|known| known.to_string() == transport);
    Attributes::default().u32(PORT_INDEX, port.into()).u8(TYPE, known.map_or(u8::MAX, |known| known as u8))
}

fn domains(resources: &Resources, _: u32) -> Vec<Attributes> {
    resources.domains.iter().map(|domain| Attributes::default().u64(USECNT, domain.users as u64)).collect()
}

fn completion_queues(resources: &Resources, _: u32) -> Vec<Attributes> {
    let queues = resources.completion_queues.iter();
    queues.map(|cq| Attributes::default().u32(CQE, cq.size).u64(USECNT, cq.users as u64)).collect()
}

/// `rdma` lists no queue pair that lacks a PSN. On one host no packet is numbered, so it is given as zero.
fn queue_pairs(resources: &Resources, _: u32) -> Vec<Attributes> {
    let described = resources.queue_pairs.iter().map(|qp| {
        on_port(qp.port, &qp.transport)
            .u8(STATE, number_of(&qp.state, QP_STATES))
            .optional_u32(RQPN, qp.peer_qpn)
            .u32(SQ_PSN, 0)
    });
    described.collect()
}

fn cm_ids(resources: &Resources, _: u32) -> Vec<Attributes> {
    let described = resources.cm_ids.iter().map(|id| {
        let list = on_port(id.port, &id.transport).u8(STATE, number_of(&id.state, CM_STATES)).u32(PS, id.port_space);
        let list = list.optional_u32(LQPN, id.qpn).bytes(SRC_ADDR, &stored(id.source));
        id.destination.into_iter().fold(list, |list, address| list.bytes(DST_ADDR, &stored(address)))
    });
    described.collect()
}

fn regions(resources: &Resources, earlier_domains: u32) -> Vec<Attributes> {
    let described = resources.regions.iter().map(|region| {
        let domain = resources.domains.iter().position(|domain| domain.handle == region.domain);
        let list = Attributes::default().u32(RKEY, region.rkey).u32(LKEY, region.lkey).u64(IOVA, region.address);
        list.u64(MRLEN, region.length).optional_u32(PDN, domain.map(|index| earlier_domains + index as u32))
    });
    described.collect()
}

/// `struct sockaddr_storage`.
fn stored(address: SocketAddr) -> Vec<u8> {
    let (family, rest) = match address {
        SocketAddr::V4(address) => (libc::AF_INET, address.ip().octets().to_vec()),
        SocketAddr::V6(address) => (libc::AF_INET6, [&[0; 4][..], &address.ip().octets()].concat()),
    };
    let mut bytes = [&(family as u16).to_ne_bytes()[..], &address.port().to_be_bytes(), &rest].concat();
    bytes.resize(size_of::<libc::sockaddr_storage>(), 0);
    bytes
}
