//! An operation that is under way: what it holds, and how it ends, which it does exactly once.

use std::sync::Arc;

use engine::{Access, LinkKind, Remote};
use smallvec::SmallVec;
use wire::Rkey;

use crate::connection::{Bytes, Connection, Part, Step, Work};
use crate::domain::State;
use crate::flags::{ATOMIC, MULTI_RECV, RECV, RMA};
use crate::frame::Extent;
use crate::{Buffers, Entry, Fault, Result};

/// Over a network, a buffer this long is registered for its operation. Otherwise each packet costs a system call.
const WORTH_REGISTERING: usize = 16 << 10;

/// The completion that an operation will make.
pub struct Ending {
    pub entry: Entry,
    pub reports: bool,
    /// See [`crate::matching::Receive::share`].
    pub share: Option<Arc<()>>,
}

/// A transmit, or the reading of a long message.
pub struct Operation {
    pub station: usize,
    pub connection: usize,
    /// Counts up, so that failures are reported in the order of their calls.
    pub serial: u64,
    pub ending: Ending,
    /// Why one of its steps failed.
    pub fault: Option<Fault>,
    /// Of the peer's send, which is answered when the message has been read.
    pub ticket: Option<u32>,
    /// Where an atomic's fetched values go.
    pub results: Buffers,
    /// What its steps need until it ends.
    pub loans: SmallVec<[engine::OwnedRegion; 1]>,
    pub copies: Vec<Bytes>,
    pub is_inject: bool,
    pub is_fenced: bool,
    pub is_answered: bool,
    pub has_begun: bool,
}

impl Operation {
    #[inline(always)]
    pub fn new(station: usize, connection: usize, ending: Ending) -> Self {
        Self {
            station,
            connection,
            serial: 0,
            ending,
            fault: None,
            ticket: None,
            results: Buffers::default(),
            loans: SmallVec::new(),
            copies: Vec::new(),
            is_inject: false,
            is_fenced: false,
            is_answered: false,
            has_begun: false,
        }
    }

    fn is(&self, flag: u64) -> bool {
        self.ending.entry.flags & flag != 0
    }

    pub fn awaits_answer(&self) -> bool {
        self.is_answered && self.has_begun
    }

    /// RMA takes effect as it arrives and an atomic when the target gets to it, so the one could overtake the other.
    pub fn may_go(&self, connection: &Connection) -> bool {
        self.has_begun || !(self.is_fenced && connection.transmits != 0 || self.is(RMA) && connection.atomics != 0)
    }

    #[inline(always)]
    pub fn begin(&mut self, connection: &mut Connection) {
        if !std::mem::replace(&mut self.has_begun, true) {
            self.tally(connection, 1);
        }
    }

    #[inline(always)]
    fn tally(&self, connection: &mut Connection, change: i32) {
        let add = |count: &mut u32, applies| *count = count.wrapping_add_signed(if applies { change } else { 0 });
        add(&mut connection.under_way, true);
        add(&mut connection.transmits, !self.is(RECV));
        add(&mut connection.atomics, self.is(ATOMIC));
    }
}

pub type Works = SmallVec<[Work; 2]>;

impl Step {
    /// `ends` if the operation is over once the last has been done, and needs no answer.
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
    pub fn pair_up(&mut self, operation: usize, local: &Buffers, remote: &[Extent], is_read: bool) -> Result<Works> {
        let (operation, mut works) = (&mut self.operations[operation], Works::new());
        let (connection, mut extents) = (&mut self.connections[operation.connection], remote.iter().copied());
        let mut extent = Extent { address: 0, length: 0, key: 0 };
        let access = match (is_read, self.device.settings.link) {
            (false, _) => Access::empty(),
            // There the response to a read is a write, and needs a key like any other.
            (true, LinkKind::Iwarp) => Access::LOCAL_WRITE | Access::REMOTE_WRITE,
            (true, _) => Access::LOCAL_WRITE,
        };
        for mut rest in local.pieces().iter().copied() {
            let mut lkey = self.device.everything();
            if access.contains(Access::REMOTE_WRITE) || !connection.is_local && rest.len() >= WORTH_REGISTERING {
                let key = connection.lend(&self.device, rest, access)?;
                lkey = key.lkey();
                operation.loans.push(key);
            }
            while rest.len() != 0 {
                if extent.length == 0 {
                    extent = extents.find(|extent| extent.length != 0).expect("the remote side is no shorter");
                }
                let stretch;
                (stretch, rest) = rest.split(extent.length as usize);
                let (entry, place) = (stretch.entry(lkey), Remote { address: extent.address, rkey: Rkey(extent.key) });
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
                operation.tally(connection, -1);
            }
            operation.loans.drain(..).for_each(|key| connection.take_back(key));
        }
        // No peer may reach a buffer once the program has it back.
        operation.loans.clear();
        if operation.is(RECV) {
            self.answer(Some(operation.connection), operation.ticket, None, &[]);
        } else {
            self.stations[operation.station].transmits -= 1;
        }
        self.end(operation.station, operation.ending, operation.fault.or(fault));
    }

    #[inline(always)]
    pub fn end(&mut self, station: usize, Ending { mut entry, mut reports, share }: Ending, fault: Option<Fault>) {
        if fault.is_some() {
            (entry.fault, entry.length, entry.overflow) = (fault, 0, 0);
        }
        if share.and_then(Arc::into_inner).is_some() {
            (entry.flags, reports) = (entry.flags | MULTI_RECV, true);
        }
        self.complete(station, entry, reports);
    }

    pub fn cancel_transmit(&mut self, station: usize, context: usize) {
        let waiting = self.operations.iter().filter(|(_, operation)| {
            operation.station == station
                && operation.ending.entry.context == context
                && !operation.has_begun
                && !operation.is_inject
        });
        let Some((key, &Operation { connection, .. })) = waiting.min_by_key(|(_, operation)| operation.serial) else {
            return;
        };
        self.connections[connection].requests.retain(|step| step.part.operation() != Some(key));
        self.finish(key, Some(Fault::Cancelled));
        self.flush(connection);
    }
}
