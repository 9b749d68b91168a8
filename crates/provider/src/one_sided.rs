//! The frames around RMA and atomics: looking up keys, running atomics at the target, and telling the target's program.
//!
//! A key that the program chose is looked up for each operation. A cached rkey could outlive its region, and the next
//! region with that key would then refuse a correct access. Look-ups go ahead of the queue, so they overlap.

use arrayvec::ArrayVec;
use engine::report;
use smallvec::SmallVec;
use wire::Rkey;

use crate::connection::{Bytes, Work};
use crate::domain::State;
use crate::flags::*;
use crate::frame::{Extent, Extents, Header, Kind};
use crate::limits::{MAX_ATOMIC, MAX_PIECES};
use crate::operation::Awaits;
use crate::{AtomicOperation, Entry, Fault};

/// In a look-up, the field for remote CQ data holds the access that the operation needs.
fn needs_of(look_up: &Header) -> Option<u64> {
    look_up.data.filter(|needs| [REMOTE_READ, REMOTE_WRITE].contains(needs))
}

/// Puts each extent's index in the place of its key, until [`State::take_keys`] has the rkeys.
pub fn with_indexes(extents: &[Extent]) -> Extents {
    extents.iter().zip(0..).map(|(&extent, key)| Extent { key, ..extent }).collect()
}

impl State {
    /// Holds an operation in its queue until the target has sent the rkeys.
    pub fn look_up(&mut self, operation: usize, extents: &[Extent], needs: u64) {
        let header =
            Header { kind: Kind::LookUp, data: Some(needs), request_id: Some(operation as u32), ..Header::default() };
        let operation = &mut self.operations[operation];
        operation.awaits = Awaits::Keys;
        self.connections[operation.connection].reply(Work::with_extents(&header, extents));
    }

    pub fn take_look_up(&mut self, key: usize, header: &Header, body: &[u8]) -> Option<()> {
        let needs = needs_of(header)?;
        let rkey_of = |extent: Extent| {
            let entry = self.remote_regions.get(&extent.key)?;
            entry.open(extent, needs).map(|_| entry.region.rkey().0.to_le_bytes())
        };
        let rkeys: Option<ArrayVec<_, MAX_PIECES>> = Extent::read_list(body)?.into_iter().map(rkey_of).collect();
        let (rkeys, request_id) = (rkeys.unwrap_or_default(), header.request_id);
        let header = Header { kind: Kind::Keys, request_id, ..Header::default() };
        self.connections[key]
            .reply(Work::frame(&header, 4 * rkeys.len(), |to| to.copy_from_slice(rkeys.as_flattened())));
        Some(())
    }

    pub fn take_keys(&mut self, key: usize, request_id: u32, body: &[u8]) -> Option<()> {
        let operation = self.awaited(key, request_id, Awaits::Keys)?;
        let (requests, its) = (&mut self.connections[key].requests, Some(operation));
        if body.is_empty() {
            requests.retain(|step| step.part.operation() != its);
            report("libfabric", format_args!("an RMA operation failed: {}", Fault::Access.text().to_string_lossy()));
            self.finish(operation, Some(Fault::Access));
            return Some(());
        }
        let steps = requests.iter_mut().skip_while(|step| step.part.operation() != its);
        for step in steps.take_while(|step| step.part.operation() == its) {
            if let Work::Write(_, remote) | Work::InlineWrite(_, remote) | Work::Read(_, remote) = &mut step.work {
                remote.rkey = Rkey(u32::from_le_bytes(*body.as_chunks().0.get(remote.rkey.0 as usize)?));
            }
        }
        Some(())
    }

    /// Takes the frame that follows a peer's RMA.
    pub fn take_notice(&mut self, key: usize, header: &Header, body: &[u8]) -> Option<()> {
        let direction = if header.kind == Kind::Read { REMOTE_READ } else { REMOTE_WRITE };
        self.report_remote(key, header, RMA | direction, &Extent::read_list(body)?);
        self.answer(Some(key), header.request_id, None, &[]);
        // The peer sends one for every RMA until it has learnt whether this side counts them.
        let connection = &mut self.connections[key];
        if !connection.counts_rma && !connection.has_sent_flow {
            connection.queue_flow_update();
        }
        Some(())
    }

    /// Counts a peer's access, and queues a completion if it came with CQ data.
    fn report_remote(&mut self, key: usize, header: &Header, flags: u64, extents: &[Extent]) {
        let connection = &self.connections[key];
        let endpoint = &self.endpoints[connection.endpoint];
        if connection.counts_rma {
            // An atomic that fetches is a read at both of its ends.
            let counted = endpoint.counter(if flags & REMOTE_READ != 0 { REMOTE_READ } else { REMOTE_WRITE });
            let is_first =
                |&(index, extent): &(usize, &Extent)| extents[..index].iter().all(|other| other.key != extent.key);
            let changed = extents.iter().enumerate().filter(is_first).filter(|_| flags & REMOTE_WRITE != 0);
            for counter in
                changed.filter_map(|(_, extent)| self.remote_regions.get(&extent.key)?.counter).chain(counted)
            {
                self.counters[counter].count(false);
            }
        }
        let (Some(data), Some(queue)) = (header.data, endpoint.receive.queue) else { return };
        let (length, source) = (Extent::total(extents), self.source_address(connection.endpoint, connection.source));
        self.queues[queue].push(Entry { length, data, source, ..Entry::new(0, flags | REMOTE_CQ_DATA) });
        if self.queues[queue].is_full() {
            self.restrain_peer(key).pauses_peer = true;
        }
    }

    pub fn take_atomic(&mut self, key: usize, header: &Header, body: &[u8]) -> Option<()> {
        let (&[form, op, datatype, count], rest) = body.split_first_chunk()?;
        let atomic = AtomicOperation::decode([form, op, datatype])?;
        let (extents, inputs) = rest.split_at_checked(usize::from(count) * Extent::BYTES)?;
        let extents = Extent::read_list(extents)?;
        let length = Extent::total(&extents);
        let (operands, compares) = inputs.split_at_checked(atomic.input_lengths(length).0)?;
        let is_whole = extents.iter().all(|extent| (extent.length as usize).is_multiple_of(atomic.element_size()));
        (is_whole && length <= MAX_ATOMIC && compares.len() == atomic.input_lengths(length).1).then_some(())?;

        let needs = if atomic.writes() { REMOTE_WRITE } else { 0 } | if atomic.fetches() { REMOTE_READ } else { 0 };
        // Every range is checked before any changes.
        let targets: Option<ArrayVec<_, MAX_PIECES>> =
            extents.iter().map(|&extent| self.remote_regions.get(&extent.key)?.open(extent, needs)).collect();
        let mut fetched: Bytes = SmallVec::new();
        if let Some(targets) = &targets {
            atomic.run(targets, operands, compares, &mut fetched);
            self.report_remote(key, header, ATOMIC | needs, &extents);
        }
        self.answer(Some(key), header.request_id, targets.is_none().then_some(Fault::Access), &fetched);
        Some(())
    }
}
