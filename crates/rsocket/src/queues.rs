//! A socket's queue pair, its completion queue and the memory that their requests name.

use std::ops::Range;
use std::sync::Arc;

use engine::{
    Access, Arming, Capacity, Channel, Completion, CompletionQueue, CqOptions, Destination, Operation, Payload,
    QpOptions, QueuePair, SendFlags, SendRequest, Transport,
};
use smallvec::SmallVec;

use crate::Result;
use crate::memory::Registered;
use crate::service::Service;

/// Set in the id of a receive. The other bits of an id are the poster's.
pub const RECEIVE: u64 = 1 << 63;
/// Enough for a table entry.
const MIN_INLINE: u32 = 24;
const BATCH: usize = 16;

pub struct Queues {
    pub qp: Arc<QueuePair>,
    cq: Arc<CompletionQueue>,
    channel: Arc<Channel>,
    pub memory: Registered,
    /// Requests of the send queue whose completions have not been polled.
    pub in_flight: u32,
}

impl Queues {
    pub fn new(
        service: &Service,
        channel: &Arc<Channel>,
        transport: Transport,
        capacity: Capacity,
        memory_length: usize,
    ) -> Result<Self> {
        let access = if transport == Transport::Rc { Access::REMOTE_WRITE } else { Access::empty() };
        let memory = Registered::new(&service.domain, memory_length, access)?;
        let options = CqOptions { channel: Some(channel.clone()), quiet_flushes: true, ..CqOptions::default() };
        let cq = service.context.create_cq(2 * (capacity.send_wr + capacity.receive_wr), options)?;
        let (domain, send_cq, receive_cq) = (Some(service.domain.clone()), Some(cq.clone()), Some(cq.clone()));
        let queues = engine::Queues { domain, send_cq, receive_cq, ..Default::default() };
        let capacity = Capacity { send_sge: 1, receive_sge: 1, inline: capacity.inline.max(MIN_INLINE), ..capacity };
        let qp = service.context.create_qp(transport, queues, capacity, QpOptions::default());
        let qp = qp.inspect_err(|_| _ = cq.destroy())?;
        Ok(Self { qp, cq, channel: channel.clone(), memory, in_flight: 0 })
    }

    pub fn post(
        &mut self,
        id: u64,
        operation: Operation,
        destination: Destination,
        payload: Payload<'_>,
    ) -> Result<()> {
        let request = SendRequest { id, flags: SendFlags::SIGNALED, operation, destination };
        self.qp.poster().post(&request, payload)?;
        self.in_flight += 1;
        Ok(())
    }

    pub fn post_receive(&self, id: u64, buffer: Range<usize>) -> Result<()> {
        Ok(self.qp.receive_poster()?.post(id | RECEIVE, &[self.memory.entry(buffer)])?)
    }

    /// Some of the completions. None means that the queue is empty.
    pub fn poll(&mut self) -> Result<SmallVec<[Completion; BATCH]>> {
        let mut completions = SmallVec::<[Completion; BATCH]>::new();
        self.cq.poll(BATCH, |_, completion| completions.push(*completion))?;
        self.in_flight -= completions.iter().filter(|completion| completion.id & RECEIVE == 0).count() as u32;
        Ok(completions)
    }

    /// Has the next completion signal the socket's eventfd, whose counts are for the sleeping thread to read.
    pub fn arm(&self) {
        std::iter::from_fn(|| self.channel.take_event()).for_each(|cq| cq.acknowledge_events(1));
        self.cq.arm(Arming::Any);
    }
}

impl Drop for Queues {
    /// The memory is dropped after this, when no request can reach it.
    fn drop(&mut self) {
        // Nothing else uses the two queues, so neither refuses.
        let _ = self.qp.destroy().and_then(|()| self.cq.destroy());
    }
}
