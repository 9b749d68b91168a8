//! A queue pair, and the buffers that its requests hold.
//!
//! The send queue completes in order, so each of its completions belongs to the oldest request in flight. So do receives,
//! except that datagrams from several senders may pass each other.

use std::collections::VecDeque;
use std::sync::Arc;

use engine::limits::{MAX_SGE, MAX_WR};
use engine::{
    Arming, Capacity, Channel, CompletionFlags, CompletionQueue, CqOptions, Destination, GRH_LENGTH, Mask,
    Modification, Opcode, Operation, Payload, QpOptions, QpState, QueuePair, SendFlags, SendRequest, Sge, Transport,
};
use smallvec::SmallVec;
use wire::{Code, WcStatus};

use crate::{Buffer, Completion, Device, Done, Error, ErrorKind, Peer, RequestId, Result, Setup, SharedReceiveQueue};

/// Receives have even ids, and the others odd ones.
const SEND_QUEUE: u64 = 1;
const WORD: usize = 8;
const BATCH: usize = 16;

/// What a request of the send queue holds.
pub enum PostedSend {
    Send(Buffer),
    Write(Buffer),
    /// The registration comes first, and so is dropped first.
    Read {
        sink: Option<Box<engine::OwnedRegion>>,
        buffer: Buffer,
    },
    /// The offset of its result in the buffer of atomic results.
    Atomic(usize),
}

pub struct Queues {
    pub qp: Arc<QueuePair>,
    pub cq: Arc<CompletionQueue>,
    pub channel: Arc<Channel>,
    requests: Requests,
    /// How many receives, and how many other requests, have been posted.
    posted: [u64; 2],
    /// How many of those have completions that the program has taken.
    taken: [u64; 2],
}

struct Requests {
    /// Each with the offset of its route header, if it is for a datagram.
    receives: VecDeque<(RequestId, Buffer, Option<usize>)>,
    free_headers: Vec<usize>,
    sends: VecDeque<PostedSend>,
    ready: VecDeque<Completion>,
    /// Failures of the last poll. Their cause is asked for after it, as that takes the queue pair's lock.
    failed: Vec<(RequestId, WcStatus, Option<Buffer>)>,
    /// The results of atomics, or the route headers of datagrams. The program never gets this buffer, and a slot is read
    /// only after its request has completed.
    slots: Buffer,
    shared: Option<SharedReceiveQueue>,
    depth: usize,
    device: Device,
}

/// Which completions a call waits for.
#[derive(Clone, Copy)]
pub enum WaitFor {
    Any,
    Message,
    Request(RequestId),
}

impl WaitFor {
    #[inline]
    fn is(self, id: RequestId) -> bool {
        match self {
            Self::Any => true,
            Self::Message => id.is_receive(),
            Self::Request(wanted) => id == wanted,
        }
    }
}

impl RequestId {
    pub(crate) fn of_receive(number: u64) -> Self {
        Self(number << 1)
    }

    #[inline]
    fn is_receive(self) -> bool {
        self.0 & SEND_QUEUE == 0
    }
}

impl Queues {
    pub fn new(device: &Device, setup: &Setup, transport: Transport) -> Result<Self> {
        let (depth, is_for_datagrams, shared) = (setup.depth, transport == Transport::Ud, setup.shared.clone());
        if !(1..=MAX_WR / 2).contains(&depth) {
            return Err(Error::invalid(format!("the depth is {depth}, but must be from 1 to {}", MAX_WR / 2)));
        }
        if !(1..MAX_SGE).contains(&setup.chain_length) {
            let text = format!("the chain length is {}, but must be from 1 to {}", setup.chain_length, MAX_SGE - 1);
            return Err(Error::invalid(text));
        }
        device.inject("ibv_create_cq").and_then(|()| device.inject("ibv_create_qp"))?;
        let slot = if is_for_datagrams { GRH_LENGTH } else { WORD };
        let (domain, slots) = (&device.0.domain, Buffer::new(device, slot * depth as usize)?);
        let channel = device.0.context.create_channel()?;
        channel.fd.set_nonblocking()?;
        let options = CqOptions { channel: Some(channel.clone()), quiet_flushes: true, ..CqOptions::default() };
        // The queue is much larger than the number of completions that can be in it, because a nearly full one is
        // slower.
        let cq = device
            .0
            .context
            .create_cq(4 * depth + 1 + shared.as_ref().map_or(0, SharedReceiveQueue::depth), options)?;
        let (send_cq, receive_cq) = (Some(cq.clone()), Some(cq.clone()));
        let srq = shared.as_ref().map(SharedReceiveQueue::queue);
        let queues = engine::Queues { domain: Some(domain.clone()), send_cq, receive_cq, srq, ..Default::default() };
        let (send_sge, receive_sge) = (setup.chain_length, setup.chain_length + u32::from(is_for_datagrams));
        let capacity = Capacity { send_wr: depth, receive_wr: depth, send_sge, receive_sge, inline: 0 };
        let qp = device
            .0
            .context
            .create_qp(transport, queues, capacity, QpOptions::default())
            .inspect_err(|_| _ = cq.destroy())?;
        let (receives, sends, ready, failed) = Default::default();
        let requests = Requests {
            receives,
            free_headers: (0..depth as usize).filter(|_| is_for_datagrams).map(|index| index * GRH_LENGTH).collect(),
            sends,
            ready,
            failed,
            slots,
            shared,
            depth: depth as usize,
            device: device.clone(),
        };
        Ok(Self { qp, cq, channel, requests, posted: [0; 2], taken: [0; 2] })
    }

    /// The id of the next request of a queue, if that has room.
    #[inline]
    fn next_id(&self, queue: u64) -> Result<RequestId> {
        let (posted, taken) = (self.posted[queue as usize], self.taken[queue as usize]);
        if posted - taken < self.requests.depth as u64 { Ok(RequestId(posted << 1 | queue)) } else { Err(self.full()) }
    }

    #[cold]
    fn full(&self) -> Error {
        let text =
            format!("{} requests are in flight: take a completion first, or raise Setup::depth", self.requests.depth);
        Error::caused(ErrorKind::QueueFull, text)
    }

    #[inline]
    pub fn post_receive(&mut self, buffer: Buffer) -> Result<RequestId> {
        let posted = self.try_post_receive(&buffer);
        match posted {
            Ok(id) => {
                self.posted[0] += 1;
                self.requests.receives.push_back((id, buffer, self.requests.free_headers.pop()));
                posted
            }
            Err(error) => Err(error.with_buffer(Some(buffer))),
        }
    }

    #[inline(always)]
    fn try_post_receive(&self, buffer: &Buffer) -> Result<RequestId> {
        let Requests { device, shared, free_headers, .. } = &self.requests;
        if shared.is_some() {
            return Err(Error::invalid("the connection uses a shared receive queue: post the receive there"));
        }
        buffer.check_device(device).and_then(|()| device.inject("ibv_post_recv"))?;
        let id = self.next_id(0)?;
        let header = free_headers.last().map(|&offset| self.requests.slot(offset, GRH_LENGTH));
        let entries = SmallVec::<[_; 2]>::from_iter(header.into_iter().chain(buffer.parts().map(Buffer::room)));
        self.qp.receive_poster()?.post(id.0, &entries)?;
        Ok(id)
    }

    /// Picks a result word that no atomic in flight uses.
    pub fn atomic_result_slot(&self) -> PostedSend {
        PostedSend::Atomic(self.posted[1] as usize % self.requests.depth * WORD)
    }

    #[inline(always)]
    pub fn post(&mut self, send: PostedSend, operation: Operation, destination: Destination) -> Result<RequestId> {
        let id = match self.requests.device.inject("ibv_post_send").and_then(|()| self.next_id(SEND_QUEUE)) {
            Ok(id) => id,
            Err(error) => return Err(error.with_buffer(send.into_buffer())),
        };
        let (first, chained) = self.requests.entries(&send);
        let entries = SmallVec::<[_; 2]>::from_iter(std::iter::once(first).chain(chained.iter().map(Buffer::entry)));
        let request = SendRequest { id: id.0, flags: SendFlags::SIGNALED, operation, destination };
        if let Err(error) = self.qp.poster().post(&request, Payload::Gather(&entries)) {
            return Err(Error::from(error).with_buffer(send.into_buffer()));
        }
        self.requests.sends.push_back(send);
        self.posted[1] += 1;
        Ok(id)
    }

    /// Has the next completion make the channel's descriptor readable.
    pub fn arm(&self) {
        while self.channel.fd.try_read() {
            self.channel.take_event().iter().for_each(|cq| cq.acknowledge_events(1));
        }
        self.cq.arm(Arming::Any);
    }

    /// Moves completions from the completion queue to those that are ready. Returns whether there were any.
    #[inline(never)]
    fn collect(&mut self) -> Result<bool> {
        let count = self.cq.poll(
            BATCH,
            #[inline(always)]
            |_, completion| self.requests.complete(completion),
        )?;
        if !self.requests.failed.is_empty() {
            self.explain_failures();
        }
        Ok(count != 0)
    }

    #[cold]
    fn explain_failures(&mut self) {
        let cause = self.qp.last_error();
        for (id, status, buffer) in self.requests.failed.drain(..) {
            let (kind, text) = match (status, cause.as_deref().unwrap_or(status.meaning())) {
                (WcStatus::Flushed, cause) => (ErrorKind::Disconnected, format!("the connection has ended: {cause}")),
                (WcStatus::RemoteAccess, cause) => (ErrorKind::RemoteAccess, cause.to_owned()),
                (WcStatus::RetryExceeded, cause) => (ErrorKind::Unreachable, cause.to_owned()),
                (other, cause) => (ErrorKind::Failed(other.number()), cause.to_owned()),
            };
            self.requests
                .ready
                .push_back(Completion { id, outcome: Err(Error::caused(kind, text).with_buffer(buffer)) });
        }
    }

    /// The oldest completion that is `wanted`.
    #[inline(always)]
    pub fn take(&mut self, wanted: WaitFor) -> Result<Option<Completion>> {
        if self.requests.ready.is_empty() && !self.collect()? {
            return Ok(None);
        }
        match self.requests.ready.front() {
            Some(first) if wanted.is(first.id) => {
                self.taken[(first.id.0 & SEND_QUEUE) as usize] += 1;
                Ok(self.requests.ready.pop_front())
            }
            _ => self.take_later(wanted),
        }
    }

    #[inline(never)]
    fn take_later(&mut self, wanted: WaitFor) -> Result<Option<Completion>> {
        let mut passed = 0;
        loop {
            let ready = &mut self.requests.ready;
            let found = (passed..ready.len()).find(|&at| wanted.is(ready[at].id)).and_then(|at| ready.remove(at));
            if let Some(completion) = found {
                self.taken[(completion.id.0 & SEND_QUEUE) as usize] += 1;
                return Ok(Some(completion));
            }
            passed = ready.len();
            if !self.collect()? {
                return Ok(None);
            }
        }
    }

    /// Whether a request that is `wanted` has yet to end.
    pub fn expects(&self, wanted: WaitFor) -> bool {
        match wanted {
            WaitFor::Any => !self.requests.receives.is_empty() || !self.requests.sends.is_empty(),
            WaitFor::Message => !self.requests.receives.is_empty(),
            WaitFor::Request(_) => true,
        }
    }
}

impl PostedSend {
    fn into_buffer(self) -> Option<Buffer> {
        match self {
            Self::Send(buffer) | Self::Write(buffer) | Self::Read { buffer, .. } => Some(buffer),
            Self::Atomic(_) => None,
        }
    }
}

impl Requests {
    fn slot(&self, offset: usize, length: usize) -> Sge {
        let whole = self.slots.entry();
        Sge { address: whole.address + offset as u64, length: length as u32, ..whole }
    }

    /// A request's first scatter entry, and the buffers that follow it.
    #[inline(always)]
    fn entries<'a>(&self, send: &'a PostedSend) -> (Sge, &'a [Buffer]) {
        match send {
            PostedSend::Read { sink: Some(sink), buffer } => {
                (Sge { lkey: sink.lkey(), ..buffer.entry() }, buffer.chained())
            }
            PostedSend::Send(buffer) | PostedSend::Write(buffer) | PostedSend::Read { buffer, .. } => {
                (buffer.entry(), buffer.chained())
            }
            PostedSend::Atomic(offset) => (self.slot(*offset, WORD), &[]),
        }
    }

    #[inline(always)]
    fn received(&self, mut buffer: Buffer, header: Option<usize>, completion: &engine::Completion) -> Done {
        let immediate = completion.flags.contains(CompletionFlags::WITH_IMM).then(|| u32::from_be(completion.extra));
        if completion.opcode == Opcode::ReceiveWrite {
            buffer.set_received(0, immediate);
            Done::PeerWrote(buffer, completion.length)
        } else if let Some(offset) = header {
            buffer.set_received(completion.length.saturating_sub(GRH_LENGTH as u32), immediate);
            let header = self.slots.bytes_at(offset);
            Done::ReceivedFrom(buffer, Box::new(Peer::sender_of(&self.device, completion, &header)))
        } else {
            buffer.set_received(completion.length, immediate);
            Done::Received(buffer)
        }
    }

    #[inline(always)]
    fn finish(&self, send: PostedSend) -> Done {
        match send {
            PostedSend::Send(buffer) => Done::Sent(buffer),
            PostedSend::Write(buffer) => Done::Written(buffer),
            PostedSend::Read { buffer, .. } => Done::Read(buffer),
            PostedSend::Atomic(offset) => Done::Fetched(u64::from_ne_bytes(self.slots.bytes_at(offset))),
        }
    }

    #[inline(always)]
    fn complete(&mut self, completion: &engine::Completion) {
        let (id, status) = (RequestId(completion.id), completion.status);
        let done = if id.is_receive() {
            let buffer = match &self.shared {
                Some(shared) => shared.take(id).map(|buffer| (id, buffer, None)),
                None => self.receives.iter().position(|&(its, ..)| its == id).and_then(|at| self.receives.remove(at)),
            };
            let Some((_, buffer, header)) = buffer else { return };
            self.free_headers.extend(header);
            if status != WcStatus::Success {
                return self.failed.push((id, status, Some(buffer)));
            }
            self.received(buffer, header, completion)
        } else {
            let Some(send) = self.sends.pop_front() else { return };
            if status != WcStatus::Success {
                return self.failed.push((id, status, send.into_buffer()));
            }
            self.finish(send)
        };
        self.ready.push_back(Completion { id, outcome: Ok(done) });
    }
}

impl Drop for Queues {
    /// The buffers are dropped after this, when no request can reach them.
    fn drop(&mut self) {
        if self.requests.shared.is_some() {
            // The shared receives that this queue pair has used would otherwise count against their queue for good.
            let _ =
                self.qp.modify(&Modification { mask: Mask::STATE, state: QpState::Err as u32, ..Default::default() });
            while self.collect().unwrap_or(false) {}
        }
        // Only a multicast group or another user of the completion queue could refuse these.
        let _ = self.qp.destroy().and_then(|()| self.cq.destroy());
    }
}
