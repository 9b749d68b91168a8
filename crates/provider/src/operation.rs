//! An operation in progress: the resources that it holds, and its completion, which happens exactly once.

use std::sync::Arc;

use engine::{Access, Remote};
use smallvec::SmallVec;
use wire::Rkey;

use crate::connection::{Connection, Part, Step, Work};
use crate::domain::State;
use crate::flags::{ATOMIC, MULTI_RECV, RECV, RMA};
use crate::frame::{Extent, Header, Kind};
use crate::region_cache::{Held, Use};
use crate::{Buffers, Entry, Fault, Result};

/// Over a network, a buffer this long is registered for its operation. Otherwise each packet costs a system call.
const WORTH_REGISTERING: usize = 16 << 10;

/// The completion that an operation will make.
pub struct PendingCompletion {
    pub entry: Entry,
    pub reports: bool,
    /// See [`crate::matching::Receive::multi_recv_ref`].
    pub multi_recv_ref: Option<Arc<()>>,
}

/// The frame that an operation needs from the peer before it can go on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Awaits {
    Nothing,
    Keys,
    Pull,
    PulledData,
}

/// A transmit, or the reading of a long message.
pub struct Operation {
    pub endpoint: usize,
    pub connection: usize,
    /// Counts up, so that failures are reported in the order of their calls.
    pub serial: u64,
    pub pending: PendingCompletion,
    /// Why one of its steps failed.
    pub fault: Option<Fault>,
    /// The request ID of the peer's send, which is answered when the message has been read.
    pub request_id: Option<u32>,
    /// Where an atomic's fetched values or a pulled message go, or where an announced message is.
    pub buffers: Buffers,
    /// What an RMA read is to tell a target that counts it.
    pub extents: Vec<Extent>,
    pub awaits: Awaits,
    pub is_announced: bool,
    /// The regions and the copied bytes that its steps use, which must live until it completes.
    pub regions: SmallVec<[Held; 1]>,
    pub copy: Vec<u8>,
    pub is_inject: bool,
    pub is_fenced: bool,
    pub is_answered: bool,
    pub has_begun: bool,
}

impl Operation {
    #[inline(always)]
    pub fn new(endpoint: usize, connection: usize, pending: PendingCompletion) -> Self {
        Self {
            endpoint,
            connection,
            serial: 0,
            pending,
            fault: None,
            request_id: None,
            buffers: Buffers::default(),
            extents: Vec::new(),
            awaits: Awaits::Nothing,
            is_announced: false,
            regions: SmallVec::new(),
            copy: Vec::new(),
            is_inject: false,
            is_fenced: false,
            is_answered: false,
            has_begun: false,
        }
    }

    fn is(&self, flag: u64) -> bool {
        self.pending.entry.flags & flag != 0
    }

    pub fn awaits_answer(&self) -> bool {
        self.is_answered && self.has_begun
    }

    /// Whether ordering allows the operation to start. A fence waits for earlier transmits. RMA waits for earlier
    /// atomics: it takes effect on arrival, but an atomic only when the target handles it, so RMA could overtake one.
    pub fn may_go(&self, connection: &Connection) -> bool {
        let is_behind = self.is_fenced && connection.transmits != 0 || self.is(RMA) && connection.atomics != 0;
        self.has_begun || !is_behind && self.awaits != Awaits::Keys
    }

    #[inline(always)]
    pub fn begin(&mut self, connection: &mut Connection) {
        if !std::mem::replace(&mut self.has_begun, true) {
            self.adjust_counts(connection, 1);
        }
    }

    #[inline(always)]
    fn adjust_counts(&self, connection: &mut Connection, change: i32) {
        let add = |count: &mut u32, applies| *count = count.wrapping_add_signed(if applies { change } else { 0 });
        add(&mut connection.in_progress, true);
        add(&mut connection.transmits, !self.is(RECV));
        add(&mut connection.atomics, self.is(ATOMIC));
    }
}

pub type Works = SmallVec<[Work; 2]>;

impl Step {
    /// The steps of an operation. `ends` says that the last step completes it, because it needs no answer.
    pub fn all(works: Works, operation: usize, ends: bool) -> impl Iterator<Item = Self> {
        let last = works.len() - 1;
        works.into_iter().enumerate().map(move |(index, work)| Self {
            work,
            part: if ends && index == last { Part::EndOf(operation) } else { Part::Of(operation) },
        })
    }
}

impl State {
    #[inline(always)]
    pub fn add_operation(&mut self, operation: Operation) -> usize {
        self.last_serial += 1;
        self.operations.insert(Operation { serial: self.last_serial, ..operation })
    }

    /// One read or write for each stretch in which both sides are contiguous, until `local` ends.
    pub fn plan_rma(&mut self, operation: usize, local: &Buffers, remote: &[Extent], is_read: bool) -> Result<Works> {
        let (operation, mut works) = (&mut self.operations[operation], Works::new());
        let (connection, mut extents) = (&mut self.connections[operation.connection], remote.iter().copied());
        let mut extent = Extent { address: 0, length: 0, key: 0 };
        let access = if is_read { self.device.settings.access_for_reading() } else { Access::empty() };
        for mut rest in local.pieces().iter().copied() {
            let (needs_rkey, usage) =
                (access.contains(Access::REMOTE_WRITE), if is_read { Use::Sink } else { Use::Source });
            let mut region = (!needs_rkey).then(|| self.region_cache.region(&self.device, rest, usage)).flatten();
            if region.is_none() && (needs_rkey || !connection.is_local && rest.len() >= WORTH_REGISTERING) {
                region = Some(connection.register_buffer(&self.device, rest, access)?);
            }
            let lkey = region.as_ref().map_or(self.device.implicit_lkey(), |region| region.lkey());
            operation.regions.extend(region);
            while rest.len() != 0 {
                if extent.length == 0 {
                    extent = extents.find(|extent| extent.length != 0).expect("the remote side is no shorter");
                }
                let stretch;
                (stretch, rest) = rest.split(extent.length as usize);
                let (entry, place) =
                    (stretch.entry(lkey), Remote { address: extent.address, rkey: Rkey(extent.key as u32) });
                works.push(if is_read { Work::Read(entry, place) } else { Work::Write(entry, place) });
                extent.address = extent.address.wrapping_add(entry.length.into());
                extent.length -= entry.length;
            }
        }
        Ok(works)
    }

    /// Ends an operation. Its connection may be gone.
    #[inline]
    pub fn finish(&mut self, operation: usize, fault: Option<Fault>) {
        let mut operation = self.operations.remove(operation);
        if let Some(connection) = self.connections.get_mut(operation.connection) {
            if operation.has_begun {
                operation.adjust_counts(connection, -1);
            }
            if !operation.extents.is_empty() && operation.fault.or(fault).is_none() {
                connection
                    .reply(Work::with_extents(&Header { kind: Kind::Read, ..Header::default() }, &operation.extents));
            }
            operation.regions.drain(..).for_each(|key| connection.release_region(key));
        }
        // A peer on another host may not reach a buffer once the program has it back.
        operation.regions.clear();
        let mut fault = operation.fault.or(fault);
        if operation.is(RECV) {
            self.fetches -= 1;
            self.answer(Some(operation.connection), operation.request_id, None, &[]);
        } else {
            let endpoint = &mut self.endpoints[operation.endpoint];
            endpoint.transmits -= usize::from(!operation.is_announced);
            // A datagram that reaches nobody is lost without a word.
            fault.take_if(|fault| {
                endpoint.is_datagram && matches!(fault, Fault::Refused | Fault::Unreachable | Fault::Closed)
            });
        }
        self.end(operation.endpoint, operation.pending, fault);
    }

    #[inline(always)]
    pub fn end(
        &mut self,
        endpoint: usize,
        PendingCompletion { mut entry, mut reports, multi_recv_ref }: PendingCompletion,
        fault: Option<Fault>,
    ) {
        if fault.is_some() {
            (entry.fault, entry.length, entry.overflow) = (fault, 0, 0);
        }
        if multi_recv_ref.and_then(Arc::into_inner).is_some() {
            (entry.flags, reports) = (entry.flags | MULTI_RECV, true);
        }
        self.complete(endpoint, entry, reports);
    }

    pub fn cancel_transmit(&mut self, endpoint: usize, context: usize) {
        let queued = self.operations.iter().filter(|(_, operation)| {
            operation.endpoint == endpoint
                && operation.pending.entry.context == context
                && !operation.has_begun
                && !operation.is_inject
                && operation.awaits != Awaits::Keys
        });
        let Some((key, &Operation { connection, .. })) = queued.min_by_key(|(_, operation)| operation.serial) else {
            return;
        };
        self.connections[connection].requests.retain(|step| step.part.operation() != Some(key));
        self.finish(key, Some(Fault::Cancelled));
        self.flush(connection);
    }
}
