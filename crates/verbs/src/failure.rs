//! Why a posted request failed. The completion status and the sentence both derive from the variant.

use serde::{Deserialize, Serialize};
use wire::roce::Nak;
use wire::{AsyncEventType, Gid, Lkey, Mtu, Psn, Qpn, Rkey, WcStatus};

use crate::{Access, QpState, Transport};

/// The other side of a request. Its process is known if it is on this host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteQp {
    pub qpn: Qpn,
    pub pid: Option<u32>,
}

impl std::fmt::Display for RemoteQp {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "QP {}", self.qpn)?;
        self.pid.map_or(Ok(()), |pid| write!(f, " of pid {pid}"))
    }
}

/// Why a key does not open a range.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum KeyFault {
    #[error("no region or bound window has that key; it may have been deregistered")]
    Unknown,
    #[error("that key is an lkey; a peer needs the region's rkey")]
    IsLkey,
    #[error("that key is an rkey; a scatter entry needs the region's lkey")]
    IsRkey,
    #[error("the key belongs to protection domain {key}, the queue to protection domain {queue}")]
    Domain { key: u32, queue: u32 },
    #[error("the key was registered without {0}")]
    Access(Access),
    #[error("the range of {length} B at {address:#x} {} the region of {size} B at {start:#x}", overshoot(*address, *length, *start, *size))]
    Range { address: u64, length: u64, start: u64, size: u64 },
    #[error("the window has been invalidated")]
    Invalidated,
    #[error("the window is bound to QP {0}")]
    OtherQp(Qpn),
    #[error("only a bound window of type 2 can be invalidated")]
    NotInvalidatable,
    #[error(
        "the memory behind the key is no longer there: it was freed, unmapped or replaced after it was registered, or is shared and has been protected"
    )]
    Unmapped,
    #[error("the key's record cannot be mapped: the address space is full (ulimit -v)")]
    OutOfReach,
}

fn overshoot(address: u64, length: u64, start: u64, size: u64) -> String {
    match start.checked_sub(address) {
        Some(early @ 1..) => format!("starts {early} B before"),
        _ => format!("ends {} B past", (u128::from(address - start) + u128::from(length)).saturating_sub(size.into())),
    }
}

/// UCX marks a key as invalid with this value, and 1.22 reads through one all the same. Any device refuses that.
fn advice_on(rkey: Rkey) -> &'static str {
    if rkey.0 == 0xff { ". UCX 1.22 gives this key for a fence: set UCX_FENCE_MODE=weak" } else { "" }
}

/// Why a responder turned a request down. It is written to shared memory, so that both sides can say it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum NakReason {
    #[error("rkey {}: {}{}", .0, .1, advice_on(*.0))]
    Key(Rkey, KeyFault),
    #[error("its qp_access_flags lack {0}")]
    NotAllowed(Access),
    #[error("its card has no atomics")]
    NoAtomics,
    #[error("its max_dest_rd_atomic is 0, which allows no read or atomic")]
    NoResponderResources,
    #[error("an atomic needs an address aligned to a multiple of 8, and {0:#x} is not")]
    Misaligned(u64),
    #[error("the message has {length} B, but the receive has room for {room} B")]
    TooLong { length: u32, room: u32 },
    #[error(
        "the datagram needs {length} B, of which the GRH takes the first 40 B, but the receive has room for {room} B"
    )]
    DatagramTooLong { length: u32, room: u32 },
    #[error("the receive's lkey {0}: {1}")]
    ReceiveKey(Lkey, KeyFault),
    #[error(
        "the sender's path MTU is {sender} and the receiver's {receiver}, and the message is longer than the smaller: make them equal"
    )]
    Mtu { sender: Mtu, receiver: Mtu },
    #[error("its XRC domain has no shared receive queue with the number {0:#x}")]
    NoSuchSrq(u32),
    #[error(
        "more reads and atomics are outstanding than its max_dest_rd_atomic of {0}: lower the requester's max_rd_atomic"
    )]
    TooManyReads(u8),
    #[error(
        "a packet of {length} B suits neither its message nor the path MTU of {mtu}: give both sides the same path_mtu"
    )]
    PacketLength { length: u32, mtu: Mtu },
    #[error("a packet does not follow from the one before it")]
    OutOfSequence,
    #[error("no receive is posted, and on iWARP that ends the connection: post receives before the peer can send")]
    NoReceive,
    #[error("the kernel keeps its process out of the memory of the process that has the shared receive queue")]
    OutOfReach,
    #[error("a process of its host is stopped in an atomic on that memory, which cannot be revoked")]
    Locked,
}

impl NakReason {
    pub fn nak(self) -> Nak {
        match self {
            Self::Key(..) => Nak::RemoteAccess,
            Self::ReceiveKey(..) | Self::OutOfReach | Self::Locked => Nak::RemoteOperation,
            _ => Nak::InvalidRequest,
        }
    }

    pub fn requester_status(self) -> WcStatus {
        match self.nak() {
            Nak::RemoteAccess => WcStatus::RemoteAccess,
            Nak::RemoteOperation => WcStatus::RemoteOperation,
            _ => WcStatus::RemoteInvalidRequest,
        }
    }

    pub fn key_fault(self) -> Option<KeyFault> {
        if let Self::Key(_, fault) | Self::ReceiveKey(_, fault) = self { Some(fault) } else { None }
    }

    /// The status of the receive that the request used up, if it used one.
    pub fn receive_status(self) -> Option<WcStatus> {
        match self {
            Self::TooLong { .. } => Some(WcStatus::LocalLength),
            Self::ReceiveKey(..) => Some(WcStatus::LocalProtection),
            _ => None,
        }
    }

    /// How the responder's program hears of it where no receive reports it.
    pub fn event(self) -> AsyncEventType {
        match self {
            Self::Key(..) | Self::NotAllowed(_) => AsyncEventType::QpAccessError,
            _ => AsyncEventType::QpRequestError,
        }
    }
}

fn why_keys_differ(sent: u16, expected: u16) -> &'static str {
    match [sent, expected].map(|key| key & 0x7fff) {
        [0, _] | [_, 0] => "a pkey_index names an empty entry of its port's table",
        [one, other] if one == other => "both are limited members of the partition, and one must be a full member",
        _ => "the two are in different partitions, so check each side's pkey_index",
    }
}

/// Why a request gets no answer. Each reads as the end of a sentence that starts with the destination.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NoResponse {
    #[error("does not exist: no such peer runs on this fabric. Check the queue-pair number, the GID and --fabric")]
    NoProcess,
    #[error(
        "belongs to a process of this fabric that this one could not meet: check that the agent runs, and ulimit -n and -v"
    )]
    NotMet,
    #[error("does not exist: no such peer is in pid {0}. Check the queue-pair number; it may have been destroyed")]
    NoQp(u32),
    #[error(
        "does not exist here: no such peer can be reached at GID {0}, which is no address of this host, and the wire is closed"
    )]
    OtherHost(Gid),
    #[error(
        "at {0} does not answer: no such peer may exist. Check its number, its GID, that it is in RTR, and that UDP port 4791 is open"
    )]
    NoPackets(Gid),
    #[error("is not at LID {sent}: its port has LID {actual}. Check dlid, and that both sides have the same --link")]
    Lid { sent: u16, actual: u16 },
    /// The text says where the packet stops.
    #[error("is out of reach: {0}")]
    NoRoute(&'static str),
    #[error("has P_Key {expected:#06x} and was sent {sent:#06x}: {}", why_keys_differ(*sent, *expected))]
    Pkey { sent: u16, expected: u16 },
    #[error("is attached to the group, but no port has joined that: join through the SA, as rdma_join_multicast does")]
    NotJoined,
    #[error("is not at GID {0}: check grh.dgid, or clear is_global to address it by LID alone")]
    Gid(Gid),
    #[error(
        "is not at GID {0}, which belongs to another device or port of its host: give grh.dgid a GID of its own port"
    )]
    OtherPort(Gid),
    #[error("is gone: its process, pid {0}, has ended or closed its device")]
    Ended(u32),
    #[error("of pid {pid} is {} {state}, and takes requests only from RTR on", if *state == QpState::Err { "in" } else { "still in" })]
    NotReady { pid: u32, state: QpState },
    #[error("is of type {0}")]
    Transport(Transport),
    #[error("is connected to QP {0}, and answers there: check its dest_qp_num")]
    OtherPeer(Qpn),
    #[error("expects PSN {expected} ({}) but was sent PSN {sent} ({}): sq_psn must equal the peer's rq_psn", expected.get(), sent.get())]
    Psn { sent: Psn, expected: Psn },
    #[error("has Q_Key {expected:#x}, not {sent:#x}")]
    Qkey { sent: u32, expected: u32 },
    #[error("cannot be reached through a multicast address, which takes remote_qpn 0xffffff")]
    NotMulticastQpn,
    #[error("has no receive posted")]
    NoReceive,
    #[error("is not polling its CQ, which can take no more from this process")]
    Crowded,
    #[error("is out of reach: the port of pid {0} is down, by an injected fault")]
    PortDown(u32),
    #[error("cannot take it while pid {0} is stopped, as only that process can finish what is in the way")]
    Stopped(u32),
    #[error("belongs to a process that is stopped")]
    StoppedOnItsHost,
    #[error("is out of reach: there is no memory for a way to it (see ulimit -v and -f)")]
    NoMemory,
    #[error("is out of reach: {0}")]
    Cut(crate::Cut),
    #[error("never got it: --fault lost a packet on every try")]
    Lost,
}

/// Why a window cannot be bound.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BindFault {
    #[error("the window has been deallocated")]
    NoWindow,
    #[error("a window of type 2 must be invalidated before it is bound again")]
    StillBound,
    #[error("a window of type 1 cannot be zero-based")]
    ZeroBased,
    #[error("a window of type 2 cannot have a length of 0: invalidate it to close it")]
    Empty,
    #[error("{0}")]
    Key(KeyFault),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    #[error("lkey {0}: {1}")]
    Key(Lkey, KeyFault),
    #[error("the message has {length} B, above the limit of {most} B ({limit})")]
    TooLong { length: u64, most: u32, limit: &'static str },
    #[error("an atomic needs a local buffer of 8 B, not {0} B")]
    AtomicLength(u32),
    #[error("cannot bind: {0}")]
    Bind(BindFault),
    #[error("cannot invalidate rkey {0}: {1}")]
    Invalidate(Rkey, KeyFault),
    #[error(
        "the path MTU is {path} but the port's is {port}, so packets this long are lost: use the port's active_mtu"
    )]
    PortMtu { path: Mtu, port: Mtu },
    #[error("{0} refused it: {1}")]
    Refused(RemoteQp, NakReason),
    #[error("retries exhausted: QP {0} {1}")]
    NoAnswer(Qpn, NoResponse),
    #[error(
        "the receive queue of {0} is empty, and rnr_retry is {1}: post a receive first, or set rnr_retry to 7, which means for ever"
    )]
    NoReceive(RemoteQp, u8),
    #[error("QP {0} on another host refused it. {meaning}", meaning = wire::Code::meaning(*.1))]
    Answered(Qpn, WcStatus),
    #[error("a queue pair of type {0} has no such operation")]
    WrongTransport(Transport),
    #[error("the wire has no such operation for this type of queue pair")]
    NotOnTheWire,
    #[error("on iWARP a queue pair gets its peer from rdma_connect or rdma_accept alone, and this one has none")]
    NotConnected,
    #[error("on iWARP the peer writes a read's response, so the region of lkey {0} needs IBV_ACCESS_REMOTE_WRITE")]
    ReadSink(Lkey),
    #[error("the peer refused it, and terminated the connection: {0}")]
    Terminated(wire::iwarp::Cause),
    #[error("request {0} fails as --fault asked")]
    Injected(u64, WcStatus),
}

impl Failure {
    #[inline]
    pub fn check_port_mtu(length: u32, path: Mtu, port: Mtu) -> Result<(), Self> {
        if path > port && length > port.bytes() { Err(Self::PortMtu { path, port }) } else { Ok(()) }
    }

    pub fn status(self) -> WcStatus {
        match self {
            Self::Key(..) | Self::ReadSink(_) => WcStatus::LocalProtection,
            Self::TooLong { .. } | Self::AtomicLength(_) => WcStatus::LocalLength,
            Self::Bind(_) | Self::Invalidate(..) => WcStatus::WindowBind,
            Self::Refused(_, refusal) => refusal.requester_status(),
            Self::NoAnswer(..) | Self::PortMtu { .. } => WcStatus::RetryExceeded,
            Self::NoReceive(..) => WcStatus::RnrRetryExceeded,
            Self::Answered(_, status) | Self::Injected(_, status) => status,
            Self::WrongTransport(_) | Self::NotOnTheWire | Self::NotConnected => WcStatus::LocalQpOperation,
            Self::Terminated(cause) => cause.status(),
        }
    }
}

/// Why a queue pair's requests are flushed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FlushCause {
    #[error("it was moved to ERR, as a disconnect does")]
    Modified,
    #[error("an earlier request failed with {0}")]
    Failed(WcStatus),
    #[error("it refused a request of its peer's")]
    Refused,
    #[error("its CQ overflowed")]
    Overrun,
    #[error("its iWARP connection has ended")]
    Disconnected,
    #[error("an injected fault made it fail")]
    Injected,
}
