//! Builds MPA's request and reply, and derives the connection's parameters from them. We always ask for CRCs, which
//! obliges both sides to use them.

use wire::iwarp::{Enhanced, Frame, Readiness, Role};

/// The most that `struct rdma_conn_param` can carry. MPA allows twice as much.
pub const MAX_PRIVATE: usize = u8::MAX as usize;

/// How many reads and atomics a side serves at once, and how many it issues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Depths {
    pub ird: u8,
    pub ord: u8,
}

impl Depths {
    /// The depths of the frame's sender. Revision 1 does not carry them.
    pub fn of(frame: &Frame) -> Option<Self> {
        let cut = |depth: u16| depth.try_into().unwrap_or(u8::MAX);
        frame.enhanced.map(|enhanced| Self { ird: cut(enhanced.ird), ord: cut(enhanced.ord) })
    }

    /// Limits our ORD to the IRD of the frame's sender.
    fn within(self, frame: &Frame) -> Self {
        Self { ord: Self::of(frame).map_or(self.ord, |peer| self.ord.min(peer.ird)), ..self }
    }
}

/// The active side's ready-to-receive message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReadyToReceive {
    Write,
    Read,
    Send,
}

impl ReadyToReceive {
    fn choose(Readiness { send, write, read }: Readiness) -> Option<Self> {
        [(write, Self::Write), (read, Self::Read), (send, Self::Send)]
            .into_iter()
            .find(|kind| kind.0)
            .map(|kind| kind.1)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Negotiated {
    pub is_active: bool,
    pub depths: Depths,
    pub ready_to_receive: Option<ReadyToReceive>,
}

/// Why a well-formed frame cannot be agreed to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Mismatch {
    #[error("it wants MPA markers, which softfabric does not send")]
    Markers,
    #[error("its {0} B of private data exceed the {MAX_PRIVATE} B that an event can carry")]
    PrivateData(usize),
    #[error("it wants a kind of ready-to-receive message that was not offered")]
    Readiness,
}

fn frame(role: Role, revision: u8, enhanced: Option<Enhanced>, private: &[u8]) -> Frame {
    let private = private.to_vec();
    Frame { role, revision, wants_markers: false, wants_crc: true, is_rejection: false, enhanced, private }
}

pub fn check(frame: &Frame) -> Result<(), Mismatch> {
    match frame.private.len() {
        _ if frame.wants_markers => Err(Mismatch::Markers),
        length if length > MAX_PRIVATE => Err(Mismatch::PrivateData(length)),
        _ => Ok(()),
    }
}

pub fn request(revision: u8, Depths { ird, ord }: Depths, private: &[u8]) -> Frame {
    let readiness = Some(Readiness { send: false, write: true, read: true });
    let enhanced = (revision >= 2).then_some(Enhanced { ird: ird.into(), ord: ord.into(), readiness });
    frame(Role::Request, revision, enhanced, private)
}

/// The passive side's reply, in the request's revision unless that is above `newest`.
pub fn accept(request: &Frame, newest: u8, depths: Depths, private: &[u8]) -> (Frame, Negotiated) {
    let (revision, depths) = (request.revision.min(newest), depths.within(request));
    let asked = request.enhanced.filter(|_| revision >= 2);
    let ready_to_receive = asked
        .and_then(|asked| asked.readiness)
        .map(|kinds| ReadyToReceive::choose(kinds).unwrap_or(ReadyToReceive::Write));
    let readiness = ready_to_receive.map(|kind| Readiness {
        send: kind == ReadyToReceive::Send,
        write: kind == ReadyToReceive::Write,
        read: kind == ReadyToReceive::Read,
    });
    let enhanced = asked.map(|_| Enhanced { ird: depths.ird.into(), ord: depths.ord.into(), readiness });
    (frame(Role::Reply, revision, enhanced, private), Negotiated { is_active: false, depths, ready_to_receive })
}

pub fn reject(request: &Frame, newest: u8, private: &[u8]) -> Frame {
    Frame { is_rejection: true, ..accept(request, newest, Depths { ird: 0, ord: 0 }, private).0 }
}

/// The active side's terms, given the depths that it asked for and the peer's acceptance.
pub fn conclude(asked: Depths, reply: &Frame) -> Result<Negotiated, Mismatch> {
    check(reply)?;
    let kinds = reply.enhanced.and_then(|enhanced| enhanced.readiness);
    let ready_to_receive =
        kinds.map(|kinds| ReadyToReceive::choose(Readiness { send: false, ..kinds }).ok_or(Mismatch::Readiness));
    let ird = Depths::of(reply).map_or(asked.ird, |peer| asked.ird.max(peer.ord));
    Ok(Negotiated {
        is_active: true,
        depths: Depths { ird, ..asked.within(reply) },
        ready_to_receive: ready_to_receive.transpose()?,
    })
}
