//! Runs: consecutive packets of one message and one size, which can go into one GSO batch.

use verbs::{Atomic, Operation, Remote};
use wire::Psn;
use wire::roce::{AtomicEth, Header, Kind, Opcode, Position, Reth, Trailer};

use super::work::feth_of;
use super::{Route, Work};

/// Packet `n` has `header(n)` and the `payload` bytes at `offset + n * payload` of its message.
#[derive(Clone, Copy, Debug)]
pub struct Run {
    pub offset: u32,
    pub packets: u32,
    pub payload: u32,
    /// The first packet's. Later ones differ in PSN, opcode and flags alone.
    header: Header,
    last_opcode: Opcode,
    solicited: bool,
    /// The last packet asks for an ACK.
    pub(crate) ack_request_last: bool,
    /// So does each packet whose PSN has all of these bits set.
    pub(crate) ack_request_mask: u32,
}

impl Run {
    /// The longest run of at most `limit` packets that starts at packet `index` of a message of `length` bytes.
    pub(crate) fn cut(
        route: Route,
        kind: Kind,
        trailer: Trailer,
        length: u32,
        index: u32,
        sequence: u64,
        limit: u32,
    ) -> Self {
        let (mtu, total) = (route.mtu.bytes(), route.mtu.packets(length));
        let opcode = |index: u32| {
            let last = index + 1 == total;
            Opcode::find(kind, Position::new(index == 0, last), if last { trailer } else { Trailer::None })
                .expect("only sends, writes and read responses take several packets or a trailer")
        };
        let offset = index * mtu;
        // All packets of a run have one size. A RETH, an AETH, a trailer or a short payload gives the first or last
        // packet of a message another size, and so a run of its own.
        let first_differs = kind != Kind::Send;
        let last_differs = kind == Kind::ReadResponse || trailer != Trailer::None || !length.is_multiple_of(mtu);
        let packets =
            if index == 0 && first_differs { 1 } else { (total - index - u32::from(last_differs)).min(limit).max(1) };
        Self {
            offset,
            packets,
            payload: mtu.min(length - offset),
            header: route.header(opcode(index), sequence),
            last_opcode: opcode(index + packets - 1),
            solicited: false,
            ack_request_last: false,
            ack_request_mask: u32::MAX,
        }
    }

    /// The packets of `work` from its PSN number `index`. A read becomes one request for `limit` responses.
    pub(crate) fn of_work(route: Route, work: &Work, index: u32, sequence: u64, limit: u32) -> Option<Self> {
        let (kind, (trailer, word)) = (work.kind()?, work.trailer());
        let (length, first) = match kind {
            Kind::Send | Kind::Write => (work.length, index),
            Kind::AtomicWrite => (8, 0),
            _ => (0, 0),
        };
        let mut run = Self::cut(route, kind, trailer, length, first, sequence, limit);
        run.solicited = work.solicited && (kind == Kind::Send || trailer == Trailer::Immediate);
        let header = &mut run.header;
        (header.srq, header.trailer) = (work.srq.into(), word.into());
        match work.operation {
            Operation::Write(remote, _) | Operation::AtomicWrite(remote) => header.reth = Reth::new(remote, length),
            Operation::Read(remote) => {
                let (mtu, offset) = (route.mtu.bytes(), index * route.mtu.bytes());
                header.reth = Reth::new(remote.plus(offset), (work.length - offset).min(limit * mtu));
            }
            Operation::Flush { remote, length, placement } => {
                (header.reth, header.feth) = (Reth::new(remote, work.length), feth_of(length, placement));
            }
            Operation::Atomic(Remote { rkey, address }, atomic) => {
                let (swap_or_add, compare) = match atomic {
                    Atomic::CompareSwap { compare, swap } => (swap.into(), compare.into()),
                    Atomic::FetchAdd(add) => (add.into(), 0.into()),
                };
                header.atomic = AtomicEth { address: address.into(), rkey: rkey.0.into(), swap_or_add, compare };
            }
            Operation::Send(_) | Operation::Bind(_) | Operation::Invalidate(_) => {}
        }
        Some(run)
    }

    pub(crate) fn first_header_mut(&mut self) -> &mut Header {
        &mut self.header
    }

    pub fn psn(&self) -> Psn {
        self.header.psn
    }

    /// The size of each datagram.
    pub fn packet_bytes(&self) -> usize {
        self.header.packet_bytes(self.payload as usize)
    }

    pub fn ends_message(&self) -> bool {
        self.last_opcode.position().is_last()
    }

    #[inline]
    pub fn header(&self, packet: u32) -> Header {
        let last = packet + 1 == self.packets;
        let opcode = match self.header.opcode {
            _ if last => self.last_opcode,
            Opcode::SendFirst if packet > 0 => Opcode::SendMiddle,
            opcode => opcode,
        };
        let psn = self.header.psn.plus(packet);
        Header {
            opcode,
            psn,
            solicited: self.solicited && opcode.position().is_last(),
            ack_request: last && self.ack_request_last || psn.get() & self.ack_request_mask == self.ack_request_mask,
            ..self.header
        }
    }
}
