//! One connection: its queue pair, its flow control, and the steps that wait their turn.
//!
//! A frame needs a credit, which stands for a slot that the peer has posted. The peer empties its slots whatever they
//! hold, so credits always return. To bound what it keeps, it can *pause* us: requests then wait, and replies go on.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use engine::{
    Access, Capacity, Completion, Destination, Extra, OwnedRegion, Payload, QpOptions, QueuePair, Queues, Remote,
    SendFlags, SendRequest, Sge, Transport, cm,
};
use smallvec::{SmallVec, smallvec};
use wire::WcStatus;

use crate::addresses::Peer;
use crate::connect::Token;
use crate::domain::{Device, State};
use crate::frame::{Flow, Header, Kind};
use crate::limits::{MAX_PIECES, MAX_TRANSMITS};
use crate::memory::{Buffer, Slots};
use crate::{Fault, Result};

/// The credits that each end starts with.
const WINDOW: u8 = 64;
/// Credits that no frame has carried back go in one of their own when there are this many.
const RETURN_AT: u8 = WINDOW / 2;
/// Slots for those frames: as many as one window can cause, and one that is being read.
const INBOX: usize = (WINDOW + WINDOW / RETURN_AT + 1) as usize;
const SEND_QUEUE: u32 = 256;
/// The send queue empties only at a signalled request.
const LONGEST_UNSIGNALLED_RUN: u32 = SEND_QUEUE / 4;
/// A frame this short is built on the stack and posted inline.
pub const SHORT: usize = 64;
/// Keys that are kept for the next long message.
const SPARE_KEYS: usize = 8;
/// More replies than all of a peer's operations can ask for.
const MAX_REPLIES: usize = MAX_TRANSMITS * 2 * MAX_PIECES;

pub type Bytes = SmallVec<[u8; SHORT]>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Connecting,
    Open,
    Ended,
}

/// One work request.
pub enum Work {
    Frame(Bytes),
    Write(Sge, Remote),
    /// With a copy of the bytes.
    Inject(Bytes, Remote),
    Read(Sge, Remote),
}

impl Work {
    pub fn frame(header: &Header, length: usize, fill: impl FnOnce(&mut [u8])) -> Self {
        let mut frame: Bytes = smallvec![0; header.len() + length];
        fill(header.write(&mut frame));
        Self::Frame(frame)
    }
}

/// What a work request is part of.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Part {
    Nothing,
    Of(usize),
    /// The operation ends when the request does.
    EndOf(usize),
}

impl Part {
    const NOTHING: u32 = u32::MAX;

    /// The request's id has the connection in its upper half.
    #[inline(always)]
    fn encode(self) -> u32 {
        match self {
            Self::Nothing => Self::NOTHING,
            Self::Of(operation) => (operation as u32) << 1,
            Self::EndOf(operation) => (operation as u32) << 1 | 1,
        }
    }

    #[inline(always)]
    fn decode(number: u32) -> Self {
        match (number, (number >> 1) as usize) {
            (Self::NOTHING, _) => Self::Nothing,
            (_, operation) if number & 1 == 0 => Self::Of(operation),
            (_, operation) => Self::EndOf(operation),
        }
    }

    pub fn operation(self) -> Option<usize> {
        match self {
            Self::Nothing => None,
            Self::Of(operation) | Self::EndOf(operation) => Some(operation),
        }
    }
}

pub struct Step {
    pub work: Work,
    pub part: Part,
}

pub struct Connection {
    key: usize,
    pub station: usize,
    pub peer: Peer,
    pub id: cm::Id,
    pub qp: Arc<QueuePair>,
    pub phase: Phase,
    pub was_open: bool,
    /// What the peer rejected us with.
    pub refusal: Vec<u8>,
    /// The peer is on this host, and the kernel copies between us.
    pub is_local: bool,

    /// Taken while a frame in it is read.
    inbox: Option<Slots>,
    /// Used in turn by the frames that need a credit. Having one proves that the peer has read the slot's last.
    outbox: Slots,
    next_slot: u8,
    credits: u8,
    owed: u8,
    is_paused: bool,
    pub pauses_peer: bool,
    /// The peer's messages that wait for a receive.
    pub unexpected: usize,
    /// Requests since the last signalled one, and signalled ones that have not ended.
    unsignalled: u32,
    unfinished: u32,
    /// Something has been sent that the program cannot wait for, and may not have arrived.
    owes_linger: bool,

    /// The program's operations, in order.
    pub requests: VecDeque<Step>,
    /// What the peer's operations call for.
    pub replies: VecDeque<Step>,
    /// Operations that have begun and not ended; of those, the program's own; and of those, the atomics.
    pub under_way: u32,
    pub transmits: u32,
    pub atomics: u32,
    /// They stay with one peer, which may remember them.
    spare_keys: Vec<OwnedRegion>,
}

impl Connection {
    pub fn new(
        device: &Device,
        key: usize,
        (station, peer): (usize, Peer),
        id: cm::Id,
        is_local: bool,
    ) -> Result<Self> {
        let (inbox, outbox) = (Slots::new(&device.domain, INBOX)?, Slots::new(&device.domain, WINDOW.into())?);
        let cq = Some(device.cq.clone());
        let queues =
            Queues { domain: Some(device.domain.clone()), send_cq: cq.clone(), receive_cq: cq, ..Queues::default() };
        let capacity =
            Capacity { send_wr: SEND_QUEUE, receive_wr: INBOX as u32, inline: SHORT as u32, ..Capacity::default() };
        Ok(Self {
            key,
            station,
            peer,
            id,
            qp: QueuePair::new(&device.context, Transport::Rc, queues, capacity, QpOptions::default())?,
            phase: Phase::Connecting,
            was_open: false,
            refusal: Vec::new(),
            is_local,
            inbox: Some(inbox),
            outbox,
            next_slot: 0,
            credits: WINDOW,
            owed: 0,
            is_paused: false,
            pauses_peer: false,
            unexpected: 0,
            unsignalled: 0,
            unfinished: 0,
            owes_linger: false,
            requests: VecDeque::new(),
            replies: VecDeque::new(),
            under_way: 0,
            transmits: 0,
            atomics: 0,
            spare_keys: Vec::new(),
        })
    }

    /// Readies it for its handshake.
    pub fn prepare(&self) -> Result<()> {
        self.id.set_token(Token::Connection(self.key).into())?;
        self.id.prepare(&self.qp)?;
        Ok(self.inbox.iter().try_for_each(|inbox| (0..INBOX).try_for_each(|slot| self.post_slot(inbox, slot)))?)
    }

    #[inline(always)]
    fn post_slot(&self, inbox: &Slots, slot: usize) -> engine::Result<()> {
        let (id, entry) = ((self.key << 32 | slot) as u64, inbox.entry(slot, Slots::BYTES));
        if self.qp.try_receive(id, &entry) { Ok(()) } else { self.qp.receive_poster()?.post(id, &[entry]) }
    }

    /// Whether a new request could go at once.
    #[inline(always)]
    pub fn is_clear(&self) -> bool {
        self.phase == Phase::Open && self.credits != 0 && !self.is_paused && self.requests.is_empty()
    }

    /// False if the send queue is full. A queue pair that has failed takes the request, and flushes it.
    #[inline(always)]
    fn post(&mut self, operation: engine::Operation, payload: Payload<'_>, part: Part, signal: bool) -> bool {
        let signal = signal || matches!(part, Part::EndOf(_)) || self.unsignalled >= LONGEST_UNSIGNALLED_RUN;
        let request = SendRequest {
            id: (self.key as u64) << 32 | u64::from(part.encode()),
            flags: if signal { SendFlags::SIGNALED } else { SendFlags::empty() },
            operation,
            destination: Destination::Connected,
        };
        if !self.qp.try_small(request.id, request.flags, operation, payload) && !self.post_in_general(&request, payload)
        {
            return false;
        }
        self.unsignalled = if signal { 0 } else { self.unsignalled + 1 };
        self.unfinished += u32::from(signal);
        true
    }

    #[inline(never)]
    fn post_in_general(&self, request: &SendRequest, payload: Payload<'_>) -> bool {
        self.qp.poster().post(request, payload).is_ok()
    }

    /// Sends a frame of `length` bytes that `write` makes. False if it must wait.
    #[inline(always)]
    pub fn post_frame(&mut self, length: usize, part: Part, write: impl FnOnce(&mut [u8])) -> bool {
        if self.credits == 0 {
            return false;
        }
        let (mut short, slot) = ([0; SHORT], usize::from(self.next_slot));
        let frame = if length <= SHORT { &mut short[..length] } else { self.outbox.frame(slot, length) };
        write(frame);
        Flow { credits: self.owed, pause: self.pauses_peer }.write(frame);
        let entry;
        let payload = if length <= SHORT {
            Payload::Inline(&short[..length])
        } else {
            entry = [self.outbox.entry(slot, length)];
            Payload::Gather(&entry)
        };
        let is_posted = self.post(engine::Operation::Send(Extra::None), payload, part, false);
        if is_posted {
            (self.credits, self.owed, self.next_slot) = (self.credits - 1, 0, (self.next_slot + 1) % WINDOW);
            self.owes_linger |= part == Part::Nothing;
        }
        is_posted
    }

    fn post_credits(&mut self) {
        let mut frame = [0; 4];
        Header { kind: Kind::Credit, ..Header::default() }.write(&mut frame);
        Flow { credits: self.owed, pause: self.pauses_peer }.write(&mut frame);
        if self.post(engine::Operation::Send(Extra::None), Payload::Inline(&frame), Part::Nothing, false) {
            self.owed = 0;
        }
    }

    /// False if it must wait.
    pub fn post_step(&mut self, Step { work, part }: &Step, everything: wire::Lkey) -> bool {
        let (operation, entry) = match *work {
            Work::Frame(ref frame) => return self.post_frame(frame.len(), *part, |to| to.copy_from_slice(frame)),
            Work::Inject(ref bytes, remote) if !bytes.spilled() => {
                return self.post(engine::Operation::Write(remote, None), Payload::Inline(bytes), *part, false);
            }
            Work::Inject(ref bytes, remote) => {
                let entry = Sge { address: bytes.as_ptr() as u64, length: bytes.len() as u32, lkey: everything };
                (engine::Operation::Write(remote, None), entry)
            }
            Work::Write(entry, remote) => (engine::Operation::Write(remote, None), entry),
            Work::Read(entry, remote) => (engine::Operation::Read(remote), entry),
        };
        self.post(operation, Payload::Gather(&[entry]), *part, false)
    }

    /// Tells the peer our [`Flow`] soon.
    pub fn nudge(&mut self) {
        self.replies.push_back(Step { work: Work::frame(&Header::default(), 0, |_| ()), part: Part::Nothing });
    }

    /// Registers a buffer for one operation.
    pub fn lend(&mut self, device: &Device, buffer: Buffer, mut access: Access) -> Result<OwnedRegion> {
        // The kernel checks the pages as it copies, which spares us a look at the mappings.
        access.set(Access::ON_DEMAND, self.is_local);
        Ok(match self.spare_keys.pop() {
            Some(key) => key.change(None, Some(buffer.memory()), Some(access)).map(|()| key),
            None => OwnedRegion::new(&device.domain, buffer.memory(), buffer.address() as u64, access),
        }?)
    }

    /// Takes away the peer's access, and keeps the key for another buffer.
    pub fn take_back(&mut self, key: OwnedRegion) {
        if self.spare_keys.len() < SPARE_KEYS && key.change(None, None, Some(Access::ON_DEMAND)).is_ok() {
            self.spare_keys.push(key);
        }
    }

    #[inline(always)]
    fn has_work(&self) -> bool {
        self.owed >= RETURN_AT || !self.replies.is_empty() || !self.requests.is_empty()
    }
}

impl State {
    /// Acts on one of the engine's completions.
    #[inline(always)]
    pub fn handle(&mut self, completion: &Completion) {
        let (key, low) = ((completion.id >> 32) as usize, completion.id as u32);
        if completion.status != WcStatus::Success {
            return self.handle_failure(key, completion);
        } else if completion.is_receive() {
            self.handle_frame(key, low as usize, completion.length as usize);
        } else {
            self.connections[key].unfinished -= 1;
            if let Part::EndOf(operation) = Part::decode(low) {
                self.finish(operation, None);
            }
        }
        if self.connections[key].has_work() {
            self.flush(key);
        }
    }

    #[cold]
    fn handle_failure(&mut self, key: usize, completion: &Completion) {
        let is_its = |&operation: &usize| self.operations.get(operation).is_some_and(|found| found.connection == key);
        let operation = Part::decode(completion.id as u32).operation().filter(is_its);
        if let Some(operation) = operation.filter(|_| !completion.is_receive()) {
            // It ends with the connection, so that its other requests find it still there.
            self.operations[operation].fault.get_or_insert(Fault::of(completion.status));
        }
        self.doom(key, Fault::Closed, Duration::ZERO);
    }

    #[inline(always)]
    fn handle_frame(&mut self, key: usize, slot: usize, length: usize) {
        if self.connections[key].phase == Phase::Connecting {
            self.open(key, Vec::new());
        }
        let connection = &mut self.connections[key];
        let Some(mut inbox) = connection.inbox.take() else { return };
        let mut earned = None;
        if let Some((header, flow, body)) = Header::read(inbox.frame(slot, length))
            && flow.credits <= WINDOW - connection.credits
        {
            (connection.credits, connection.is_paused) = (connection.credits + flow.credits, flow.pause);
            earned = self.take_frame(key, &header, body).map(|()| u8::from(header.kind != Kind::Credit));
        }
        let connection = &mut self.connections[key];
        let is_posted = connection.post_slot(&inbox, slot).is_ok();
        connection.inbox = Some(inbox);
        match earned {
            Some(earned)
                if is_posted && connection.owed + earned <= WINDOW && connection.replies.len() <= MAX_REPLIES =>
            {
                connection.owed += earned;
            }
            _ => self.reject_peer(key),
        }
    }

    #[cold]
    fn reject_peer(&mut self, key: usize) {
        engine::report("libfabric", format_args!("closing a connection: {}", Fault::Protocol.text().to_string_lossy()));
        self.doom(key, Fault::Protocol, Duration::ZERO);
    }

    /// Posts the steps that need wait no longer.
    #[inline(never)]
    pub fn flush(&mut self, key: usize) {
        let (connection, everything) = (&mut self.connections[key], self.device.everything());
        if connection.phase != Phase::Open {
            return;
        }
        while let Some(step) = connection.replies.pop_front() {
            if !connection.post_step(&step, everything) {
                connection.replies.push_front(step);
                break;
            }
        }
        while !connection.is_paused
            && let Some(step) = connection.requests.pop_front()
        {
            let operation = &mut self.operations[step.part.operation().expect("a request is part of an operation")];
            if !operation.may_go(connection) || !connection.post_step(&step, everything) {
                connection.requests.push_front(step);
                break;
            }
            operation.begin(connection);
            if let Work::Inject(bytes, _) = step.work {
                operation.copies.extend(bytes.spilled().then_some(bytes));
            }
        }
        if connection.owed >= RETURN_AT {
            connection.post_credits();
        }
    }

    /// Moves a connection towards having delivered all that the program cannot wait for. Returns whether it has.
    pub fn settle(&mut self, key: usize) -> bool {
        let connection = &mut self.connections[key];
        let has_injects =
            self.operations.iter().any(|(_, operation)| operation.connection == key && operation.is_inject);
        if connection.phase == Phase::Ended {
            return true;
        } else if has_injects || connection.phase == Phase::Open && !connection.replies.is_empty() {
            return false;
        } else if connection.owes_linger && connection.unsignalled != 0 {
            // A write of no bytes needs no credit and no key, and ends after all that came before it.
            let nowhere = Remote { address: 0, rkey: wire::Rkey(0) };
            connection.post(engine::Operation::Write(nowhere, None), Payload::Inline(&[]), Part::Nothing, true);
            return false;
        }
        !connection.owes_linger || connection.unfinished == 0
    }
}
