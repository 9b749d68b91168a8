//! One connection: its queue pair, its flow control, and the work requests that are queued on it.
//!
//! Sending a frame takes a credit, which stands for a receive slot that the peer has posted. The peer reposts a slot
//! even if it must buffer the message, so credits always return. To bound its buffering, the peer can have this side
//! keep the data of messages (see `pull`). While its completion queue is full it can also pause this side. New requests
//! then wait, but replies are still sent.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use engine::{
    Access, Capacity, Completion, Destination, ImmOrInvalidate, OwnedRegion, Payload, QpOptions, QueuePair, Queues,
    Remote, SendFlags, SendRequest, Sge, Transport, cm,
};
use smallvec::{SmallVec, smallvec};
use wire::WcStatus;

use crate::addresses::Peer;
use crate::connect::Token;
use crate::domain::{Device, State};
use crate::frame::{Extent, Flow, Header, Kind};
use crate::limits::{MAX_PIECES, MAX_RECEIVES, MAX_TRANSMITS};
use crate::memory::{Buffer, Slots};
use crate::region_cache::Held;
use crate::{Fault, Result};

/// The credits that each end starts with.
const WINDOW: u8 = 64;
/// Credits normally return in the header of another frame. When this many are waiting, they get a frame of their own.
const CREDIT_RETURN_THRESHOLD: u8 = WINDOW / 2;
/// The number of receive slots: one for each credit, one for each credit frame that a window can cause, and one for the
/// frame being read.
const RECEIVE_SLOTS: usize = (WINDOW + WINDOW / CREDIT_RETURN_THRESHOLD + 1) as usize;
const SEND_QUEUE: u32 = 256;
/// Send queue slots are freed only when a signalled request completes, so one must be posted at least this often.
const MAX_UNSIGNALLED: u32 = SEND_QUEUE / 4;
/// A frame this short is built on the stack and posted inline.
pub const SHORT: usize = 64;
/// How many regions are kept for reuse by later long messages.
const MAX_SPARE_REGIONS: usize = 8;
/// A peer that keeps to its limits can never cause this many queued replies.
const MAX_REPLIES: usize = (2 * MAX_TRANSMITS + MAX_RECEIVES) * 2 * MAX_PIECES;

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
    /// An RDMA write of at most [`SHORT`] bytes.
    InlineWrite(Bytes, Remote),
    Read(Sge, Remote),
}

impl Work {
    pub fn frame(header: &Header, length: usize, fill: impl FnOnce(&mut [u8])) -> Self {
        let mut frame: Bytes = smallvec![0; header.len() + length];
        fill(header.write(&mut frame));
        Self::Frame(frame)
    }

    pub fn with_extents(header: &Header, extents: &[Extent]) -> Self {
        Self::frame(header, extents.len() * Extent::BYTES, |body| Extent::write_list(extents, body))
    }
}

/// The operation that a work request belongs to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Part {
    Nothing,
    Of(usize),
    /// The last work request of the operation, whose completion completes it.
    EndOf(usize),
}

impl Part {
    const NOTHING: u32 = u32::MAX;

    /// The lower half of the work request's ID. The upper half is the connection's key.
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
    pub endpoint: usize,
    /// The address that it was made for, and the peer's own name for itself, by which its messages match.
    pub peer: Peer,
    pub source: Peer,
    pub id: cm::Id,
    pub qp: Arc<QueuePair>,
    pub phase: Phase,
    pub was_open: bool,
    /// The private data of the peer's rejection.
    pub reject_data: Vec<u8>,
    /// The peer is on this host, and the kernel copies between us.
    pub is_local: bool,

    /// `None` while one of its frames is being handled.
    receive_slots: Option<Slots>,
    /// Frames that need a credit use these slots in rotation. Holding a credit proves that the peer has received the
    /// slot's previous frame.
    send_slots: Slots,
    next_slot: u8,
    credits: u8,
    credits_to_return: u8,
    is_paused: bool,
    pub pauses_peer: bool,
    pub is_deferred: bool,
    pub defers_peer: bool,
    /// Whether each side counts remote accesses. The peer is taken to, until a frame of its own says otherwise.
    pub counts_rma: bool,
    pub peer_counts_rma: bool,
    pub has_sent_flow: bool,
    /// The peer's messages that wait for a receive.
    pub unexpected: usize,
    /// How many requests were posted since the last signalled one, and how many signalled ones have not completed.
    unsignalled: u32,
    unfinished: u32,
    /// Something was sent for which the program gets no completion, so closing must wait until it has arrived.
    has_untracked_sends: bool,

    /// The program's operations, in order.
    pub requests: VecDeque<Step>,
    /// The answers and rendezvous reads that the peer's operations require.
    pub replies: VecDeque<Step>,
    /// How many operations are in progress, how many of those are transmits, and how many of those are atomics.
    pub in_progress: u32,
    pub transmits: u32,
    pub atomics: u32,
    /// Regions kept for reuse. The peer may remember their rkeys, so they are never given to another connection.
    spare_regions: Vec<OwnedRegion>,
}

impl Connection {
    pub fn new(
        device: &Device,
        key: usize,
        (endpoint, peer): (usize, Peer),
        id: cm::Id,
        is_local: bool,
    ) -> Result<Self> {
        let (receive_slots, send_slots) =
            (Slots::new(&device.domain, RECEIVE_SLOTS)?, Slots::new(&device.domain, WINDOW.into())?);
        let cq = Some(device.cq.clone());
        let queues =
            Queues { domain: Some(device.domain.clone()), send_cq: cq.clone(), receive_cq: cq, ..Queues::default() };
        let capacity = Capacity {
            send_wr: SEND_QUEUE,
            receive_wr: RECEIVE_SLOTS as u32,
            inline: SHORT as u32,
            ..Capacity::default()
        };
        Ok(Self {
            key,
            endpoint,
            peer,
            source: peer,
            id,
            qp: device.context.create_qp(Transport::Rc, queues, capacity, QpOptions::default())?,
            phase: Phase::Connecting,
            was_open: false,
            reject_data: Vec::new(),
            is_local,
            receive_slots: Some(receive_slots),
            send_slots,
            next_slot: 0,
            credits: WINDOW,
            credits_to_return: 0,
            is_paused: false,
            pauses_peer: false,
            is_deferred: false,
            defers_peer: false,
            counts_rma: false,
            peer_counts_rma: true,
            has_sent_flow: false,
            unexpected: 0,
            unsignalled: 0,
            unfinished: 0,
            has_untracked_sends: false,
            requests: VecDeque::new(),
            replies: VecDeque::new(),
            in_progress: 0,
            transmits: 0,
            atomics: 0,
            spare_regions: Vec::new(),
        })
    }

    /// Prepares the queue pair and posts its receives, before the handshake.
    pub fn prepare(&self) -> Result<()> {
        self.id.set_token(Token::Connection(self.key).into())?;
        self.id.prepare(&self.qp)?;
        Ok(self.receive_slots.iter().try_for_each(|receive_slots| {
            (0..RECEIVE_SLOTS).try_for_each(|slot| self.post_slot(receive_slots, slot))
        })?)
    }

    #[inline(always)]
    fn post_slot(&self, receive_slots: &Slots, slot: usize) -> engine::Result<()> {
        let (id, entry) = ((self.key << 32 | slot) as u64, receive_slots.entry(slot, Slots::BYTES));
        self.qp.receive_poster()?.post(id, &[entry])
    }

    /// Whether a new request could go at once.
    #[inline(always)]
    pub fn is_clear(&self) -> bool {
        self.phase == Phase::Open && self.credits != 0 && !self.is_paused && self.requests.is_empty()
    }

    /// False if the send queue is full. A queue pair that has failed takes the request, and flushes it.
    #[inline(always)]
    fn post(&mut self, operation: engine::Operation, payload: Payload<'_>, part: Part, flags: SendFlags) -> bool {
        let signal = flags.contains(SendFlags::SIGNALED)
            || matches!(part, Part::EndOf(_))
            || self.unsignalled >= MAX_UNSIGNALLED;
        let request = SendRequest {
            id: (self.key as u64) << 32 | u64::from(part.encode()),
            flags: if signal { flags | SendFlags::SIGNALED } else { flags },
            operation,
            destination: Destination::Connected,
        };
        if self.qp.poster().post(&request, payload).is_err() {
            return false;
        }
        self.unsignalled = if signal { 0 } else { self.unsignalled + 1 };
        self.unfinished += u32::from(signal);
        true
    }

    #[inline(always)]
    fn flow(&self) -> Flow {
        Flow {
            credits: self.credits_to_return,
            pause: self.pauses_peer,
            defer: self.defers_peer,
            counts_rma: self.counts_rma,
        }
    }

    /// Sends a frame of `length` bytes that `write` makes. False if it must wait.
    #[inline(always)]
    pub fn post_frame(&mut self, length: usize, part: Part, write: impl FnOnce(&mut [u8])) -> bool {
        if self.credits == 0 {
            return false;
        }
        let (mut short, slot, flow) = ([0; SHORT], usize::from(self.next_slot), self.flow());
        let frame = if length <= SHORT { &mut short[..length] } else { self.send_slots.frame(slot, length) };
        write(frame);
        flow.write(frame);
        let entry;
        let payload = if length <= SHORT {
            Payload::Inline(&short[..length])
        } else {
            entry = [self.send_slots.entry(slot, length)];
            Payload::Gather(&entry)
        };
        let is_posted = self.post(engine::Operation::Send(ImmOrInvalidate::None), payload, part, SendFlags::empty());
        if is_posted {
            (self.credits, self.credits_to_return, self.next_slot) =
                (self.credits - 1, 0, (self.next_slot + 1) % WINDOW);
            self.has_untracked_sends |= part == Part::Nothing;
        }
        is_posted
    }

    fn post_credits(&mut self) {
        let mut frame = [0; 4];
        Header { kind: Kind::Credit, ..Header::default() }.write(&mut frame);
        self.flow().write(&mut frame);
        if self.post(
            engine::Operation::Send(ImmOrInvalidate::None),
            Payload::Inline(&frame),
            Part::Nothing,
            SendFlags::QUIET,
        ) {
            self.credits_to_return = 0;
        }
    }

    /// False if it must wait.
    pub fn post_step(&mut self, Step { work, part }: &Step) -> bool {
        let (operation, entry) = match *work {
            Work::Frame(ref frame) => return self.post_frame(frame.len(), *part, |to| to.copy_from_slice(frame)),
            Work::InlineWrite(ref bytes, remote) => {
                return self.post(
                    engine::Operation::Write(remote, None),
                    Payload::Inline(bytes),
                    *part,
                    SendFlags::empty(),
                );
            }
            Work::Write(entry, remote) => (engine::Operation::Write(remote, None), entry),
            Work::Read(entry, remote) => (engine::Operation::Read(remote), entry),
        };
        self.post(operation, Payload::Gather(&[entry]), *part, SendFlags::empty())
    }

    /// Queues an empty frame, so that the peer learns our [`Flow`] state even if nothing else is sent.
    pub fn queue_flow_update(&mut self) {
        self.has_sent_flow = true;
        self.reply(Work::frame(&Header::default(), 0, |_| ()));
    }

    /// Queues a frame that belongs to no operation of this side, and that no pause holds back.
    pub fn reply(&mut self, work: Work) {
        self.replies.push_back(Step { work, part: Part::Nothing });
    }

    /// Registers a buffer for one operation.
    pub fn register_buffer(&mut self, device: &Device, buffer: Buffer, mut access: Access) -> Result<Held> {
        // For a local peer the kernel checks the pages as it copies, so an on-demand region saves checking the mappings
        // here.
        access.set(Access::ON_DEMAND, self.is_local);
        let memory = if self.is_local { buffer.memory().unwatched() } else { buffer.memory() };
        Ok(Held::Own(sys::with_enough_stack(|| match self.spare_regions.pop() {
            Some(key) => key.change(None, Some(memory), Some(access)).map(|()| key),
            None => OwnedRegion::new(&device.domain, memory, buffer.address() as u64, access),
        })?))
    }

    /// Revokes the peer's access to a region, and keeps the region for another buffer.
    pub fn release_region(&mut self, region: Held) {
        if let Held::Own(key) = region
            && self.spare_regions.len() < MAX_SPARE_REGIONS
            && key.change(None, None, Some(Access::ON_DEMAND)).is_ok()
        {
            self.spare_regions.push(key);
        }
    }

    #[inline(always)]
    fn has_work(&self) -> bool {
        self.credits_to_return >= CREDIT_RETURN_THRESHOLD || !self.replies.is_empty() || !self.requests.is_empty()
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
            // The operation completes only when the connection is removed, because its other work requests still refer
            // to it.
            self.operations[operation].fault.get_or_insert(Fault::of(completion.status));
        }
        self.begin_close(key, Fault::Closed, Duration::ZERO);
    }

    #[inline(always)]
    fn handle_frame(&mut self, key: usize, slot: usize, length: usize) {
        if self.connections[key].phase == Phase::Connecting {
            self.open(key, Vec::new());
        }
        let connection = &mut self.connections[key];
        let Some(mut receive_slots) = connection.receive_slots.take() else { return };
        let mut earned = None;
        if let Some((header, flow, body)) = Header::read(receive_slots.frame(slot, length))
            && flow.credits <= WINDOW - connection.credits
        {
            (connection.credits, connection.is_paused) = (connection.credits + flow.credits, flow.pause);
            (connection.is_deferred, connection.peer_counts_rma) = (flow.defer, flow.counts_rma);
            earned = self.take_frame(key, &header, body).map(|()| u8::from(header.kind != Kind::Credit));
        }
        let connection = &mut self.connections[key];
        let is_posted = connection.post_slot(&receive_slots, slot).is_ok();
        connection.receive_slots = Some(receive_slots);
        match earned {
            Some(earned)
                if is_posted
                    && connection.credits_to_return + earned <= WINDOW
                    && connection.replies.len() <= MAX_REPLIES =>
            {
                connection.credits_to_return += earned;
            }
            _ => self.reject_peer(key),
        }
    }

    #[cold]
    fn reject_peer(&mut self, key: usize) {
        engine::report("libfabric", format_args!("closing a connection: {}", Fault::Protocol.text().to_string_lossy()));
        self.begin_close(key, Fault::Protocol, Duration::ZERO);
    }

    /// Posts as many queued steps as credits, ordering and the send queue allow.
    #[inline(never)]
    pub fn flush(&mut self, key: usize) {
        // The frames above and below this one together exceed the smallest stack.
        sys::with_enough_stack(|| self.post_steps(key));
    }

    fn post_steps(&mut self, key: usize) {
        let connection = &mut self.connections[key];
        if connection.phase != Phase::Open {
            return;
        }
        while let Some(step) = connection.replies.pop_front() {
            if !connection.post_step(&step) {
                connection.replies.push_front(step);
                break;
            }
        }
        while !connection.is_paused
            && let Some(step) = connection.requests.pop_front()
        {
            let operation = &mut self.operations[step.part.operation().expect("a request is part of an operation")];
            if !operation.may_go(connection) || !connection.post_step(&step) {
                connection.requests.push_front(step);
                break;
            }
            operation.begin(connection);
        }
        if connection.credits_to_return >= CREDIT_RETURN_THRESHOLD {
            connection.post_credits();
        }
    }

    /// Works towards the delivery of everything for which the program gets no completion. Returns whether all of it has
    /// arrived.
    pub fn flush_for_close(&mut self, key: usize) -> bool {
        let connection = &mut self.connections[key];
        let has_injects =
            self.operations.iter().any(|(_, operation)| operation.connection == key && operation.is_inject);
        if connection.phase == Phase::Ended {
            return true;
        } else if has_injects || connection.phase == Phase::Open && !connection.replies.is_empty() {
            return false;
        } else if connection.has_untracked_sends && connection.unsignalled != 0 {
            // A zero-length write needs no credit and no rkey, and its completion shows that all earlier requests have
            // arrived.
            let nowhere = Remote { address: 0, rkey: wire::Rkey(0) };
            connection.post(
                engine::Operation::Write(nowhere, None),
                Payload::Inline(&[]),
                Part::Nothing,
                SendFlags::SIGNALED,
            );
            return false;
        }
        !connection.has_untracked_sends || connection.unfinished == 0
    }
}
