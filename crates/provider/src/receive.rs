//! The receiving side: the program's receives, peeks and cancels, and what each kind of frame does when it arrives.

use std::sync::Arc;

use arrayvec::ArrayVec;
use engine::report;
use smallvec::SmallVec;

use crate::connection::{Bytes, Part, Phase, Step, Work};
use crate::domain::State;
use crate::flags::*;
use crate::frame::{Extent, Header, Kind};
use crate::limits::{MAX_ATOMIC, MAX_MESSAGE, MAX_PIECES, MAX_RECEIVES, MAX_UNEXPECTED};
use crate::matching::{Envelope, Filter, Receive, Unexpected};
use crate::operation::{Ending, Operation};
use crate::{AtomicOperation, Buffers, Endpoint, Entry, Error, Fault, Result};

/// The arguments of a receive, apart from its buffers.
#[derive(Clone, Copy)]
pub struct Wanted {
    pub source: u64,
    /// The tag, and the bits of it to ignore.
    pub tag: Option<(u64, u64)>,
    pub context: usize,
    /// Absent in the calls that use the endpoint's.
    pub flags: Option<u64>,
}

fn kind_of(is_tagged: bool) -> u64 {
    RECV | if is_tagged { TAGGED } else { MSG }
}

impl Endpoint {
    #[inline(always)]
    pub fn receive(&self, wanted: Wanted, buffers: Buffers) -> Result<()> {
        let state = &mut *self.domain.lock();
        let (station, is_tagged) = (&mut state.stations[self.key], wanted.tag.is_some());
        station.check_ready(kind_of(is_tagged), if is_tagged { "FI_TAGGED | FI_RECV" } else { "FI_MSG | FI_RECV" })?;
        // As a default, multi-receive is for untagged messages.
        let flags = wanted.flags.unwrap_or(station.receive.flags & if is_tagged { !MULTI_RECV } else { !0 });
        Error::only_flags(flags, !(TRIGGER | if is_tagged { 0 } else { PEEK | CLAIM | DISCARD }))?;
        let source = match station.table {
            Some(table) if station.caps & DIRECTED_RECV != 0 && wanted.source != ADDR_NOTAVAIL => {
                Some(state.tables[table].peer(wanted.source)?)
            }
            _ => None,
        };
        let is_full = station.receive.queue.is_some_and(|queue| state.queues[queue].is_full());
        if is_full || station.matcher.receives() >= MAX_RECEIVES {
            return Err(Error::Again);
        }
        let (tag, ignore) = wanted.tag.unwrap_or_default();
        let (filter, reports) = (Filter { is_tagged, tag, ignore, source }, station.receive.reports(flags));
        let receive = Receive { filter, context: wanted.context, buffers, reports, share: None };
        if flags & (PEEK | CLAIM | DISCARD | MULTI_RECV) != 0 {
            return state.receive_with(flags, self.key, receive);
        }
        match station.matcher.take_message(&filter) {
            Some(message) => state.deliver_kept(self.key, receive, &message),
            None => station.matcher.post(receive),
        }
        Ok(())
    }

    /// Ends the oldest receive with this context that has not matched, or else such a transmit that has not begun.
    /// If there is neither, the operation has won the race and ends as it would have.
    pub fn cancel(&self, context: usize) {
        let state = &mut *self.domain.lock_to_poll();
        state.progress();
        match state.stations[self.key].matcher.withdraw(Some(context)) {
            Some(receive) => state.end_unmatched(self.key, receive),
            None => state.cancel_transmit(self.key, context),
        }
    }
}

impl State {
    #[inline(never)]
    fn receive_with(&mut self, flags: u64, station: usize, mut receive: Receive) -> Result<()> {
        if flags & CLAIM != 0 && receive.context == 0 {
            return Err(Error::rule("FI_CLAIM needs a context, by which the message is known"));
        } else if flags & PEEK != 0 {
            self.peek(flags, station, &receive);
        } else if flags & CLAIM != 0 {
            let message = self.stations[station].matcher.take_claimed(receive.context);
            let message = message.ok_or(Error::rule("no message was claimed with this context"))?;
            if flags & DISCARD == 0 {
                self.deliver_kept(station, receive, &message);
            } else {
                self.discard(&message.envelope);
                self.report_only(station, self.entry_for(station, receive.context, &message.envelope));
            }
        } else if flags & DISCARD != 0 {
            return Err(Error::rule("FI_DISCARD goes with FI_PEEK or FI_CLAIM"));
        } else if receive.buffers.pieces().len() > 1 {
            return Err(Error::rule("FI_MULTI_RECV takes one buffer"));
        } else {
            receive.share = Some(Arc::default());
            while let Some(message) = self.stations[station].matcher.take_message(&receive.filter) {
                let (part, has_room) = receive.cut(message.envelope.length, self.stations[station].matcher.least_room);
                receive.share.take_if(|_| !has_room);
                self.deliver_kept(station, part, &message);
                if !has_room {
                    return Ok(());
                }
            }
            self.stations[station].matcher.post(receive);
        }
        Ok(())
    }

    fn peek(&mut self, flags: u64, station: usize, receive: &Receive) {
        self.progress();
        let matcher = &mut self.stations[station].matcher;
        let Some(envelope) = matcher.peek(&receive.filter) else {
            let entry = Entry { tag: receive.filter.tag, ..Entry::new(receive.context, RECV | TAGGED) };
            return self.report_only(station, Entry { fault: Some(Fault::NoMessage), ..entry });
        };
        match (flags & (CLAIM | DISCARD) != 0).then(|| matcher.take_message(&receive.filter)).flatten() {
            Some(message) if flags & DISCARD == 0 => matcher.claim(receive.context, message),
            Some(_) => self.discard(&envelope),
            None => {}
        }
        self.report_only(station, self.entry_for(station, receive.context, &envelope));
    }

    /// For an entry that ends no transfer, and so is neither counted nor suppressed.
    fn report_only(&mut self, station: usize, entry: Entry) {
        self.stations[station].receive.queue.into_iter().for_each(|queue| self.queues[queue].push(entry));
    }

    fn discard(&mut self, envelope: &Envelope) {
        self.answer(envelope.connection, envelope.ticket, None, &[]);
        self.note_taken(envelope);
    }

    fn end_unmatched(&mut self, station: usize, receive: Receive) {
        let entry = Entry { tag: receive.filter.tag, ..Entry::new(receive.context, kind_of(receive.filter.is_tagged)) };
        let ending = Ending { entry, reports: true, share: receive.share };
        self.end(station, ending, Some(Fault::Cancelled));
    }

    pub fn cancel_receives(&mut self, station: usize) {
        while let Some(receive) = self.stations[station].matcher.withdraw(None) {
            self.end_unmatched(station, receive);
        }
    }

    #[inline(always)]
    fn entry_for(&self, station: usize, context: usize, envelope: &Envelope) -> Entry {
        Entry {
            length: envelope.length,
            data: envelope.data.unwrap_or(0),
            tag: envelope.tag.unwrap_or(0),
            source: self.stations[station]
                .table
                .map_or(ADDR_NOTAVAIL, |table| self.tables[table].address(envelope.peer)),
            ..Entry::new(context, kind_of(envelope.tag.is_some()) | envelope.data.map_or(0, |_| REMOTE_CQ_DATA))
        }
    }

    #[inline(never)]
    fn deliver_kept(&mut self, station: usize, receive: Receive, message: &Unexpected) {
        self.deliver(station, receive, &message.envelope, &message.body);
        self.note_taken(&message.envelope);
    }

    fn note_taken(&mut self, envelope: &Envelope) {
        if let Some(key) = envelope.connection {
            self.connections[key].unexpected -= 1;
            self.flush(key);
        }
        self.resume_peers();
    }

    #[inline(always)]
    fn deliver(&mut self, station: usize, receive: Receive, envelope: &Envelope, body: &[u8]) {
        let Receive { context, buffers, reports, share, .. } = receive;
        let mut entry = self.entry_for(station, context, envelope);
        entry.buffer = buffers.pieces().first().map_or(0, |piece| piece.address());
        if envelope.length > buffers.bytes() {
            (entry.length, entry.overflow) = (buffers.bytes(), (envelope.length - buffers.bytes()) as u32);
            entry.fault = Some(Fault::Truncated);
        }
        let ending = Ending { entry, reports, share };
        if envelope.is_offer {
            return self.pull(station, ending, buffers, envelope, body);
        }
        buffers.fill(body);
        self.end(station, ending, None);
        if envelope.ticket.is_some() {
            self.answer(envelope.connection, envelope.ticket, None, &[]);
        }
    }

    /// Reads a long message from its sender, straight into the receive.
    #[inline(never)]
    fn pull(&mut self, station: usize, ending: Ending, mut buffers: Buffers, envelope: &Envelope, body: &[u8]) {
        let is_there = |&key: &usize| self.connections[key].phase == Phase::Open;
        let (Some(key), Some(extents)) = (envelope.connection.filter(is_there), Extent::read_list(body)) else {
            return self.end(station, ending, Some(Fault::Closed));
        };
        let buffers = buffers.take_front(envelope.length);
        let operation =
            self.add_operation(Operation { ticket: envelope.ticket, ..Operation::new(station, key, ending) });
        self.operations[operation].begin(&mut self.connections[key]);
        match self.pair_up(operation, &buffers, &extents, true) {
            Ok(reads) if reads.is_empty() => self.finish(operation, None),
            Ok(reads) => self.connections[key].replies.extend(Step::all(reads, operation, true)),
            Err(error) => {
                report("libfabric", format_args!("cannot receive a message of {} B: {error}", envelope.length));
                let is_fault = error.errno() == Fault::LocalMemory.errno();
                self.finish(operation, Some(if is_fault { Fault::LocalMemory } else { Fault::Resources }));
            }
        }
    }

    /// Queues the answer to a peer's operation, if it wants one and can still hear it.
    pub fn answer(&mut self, connection: Option<usize>, ticket: Option<u32>, fault: Option<Fault>, fetched: &[u8]) {
        if let (Some(connection), Some(_)) = (connection.and_then(|key| self.connections.get_mut(key)), ticket) {
            let work =
                Work::frame(&Header { kind: Kind::Answer, ticket, ..Header::default() }, 1 + fetched.len(), |to| {
                    to[0] = fault.map_or(0, |fault| fault as u8);
                    to[1..].copy_from_slice(fetched);
                });
            connection.replies.push_back(Step { work, part: Part::Nothing });
        }
    }

    /// `None` if the frame breaks the protocol.
    #[inline(always)]
    pub fn take_frame(&mut self, key: usize, header: &Header, body: &[u8]) -> Option<()> {
        match header.kind {
            Kind::Message => self.take_message(key, header, body, body.len()),
            Kind::Credit | Kind::Nudge => {}
            _ => self.take_rarer_frame(key, header, body)?,
        }
        Some(())
    }

    #[inline(never)]
    fn take_rarer_frame(&mut self, key: usize, header: &Header, body: &[u8]) -> Option<()> {
        match header.kind {
            Kind::Offer => {
                let length = Extent::total(&Extent::read_list(body)?);
                (length <= MAX_MESSAGE && header.on_match).then(|| self.take_message(key, header, body, length))
            }
            Kind::Written => {
                self.report_remote(key, header, RMA | REMOTE_WRITE, u32::from_le_bytes(body.try_into().ok()?) as usize);
                self.answer(Some(key), header.ticket, None, &[]);
                Some(())
            }
            Kind::Atomic => self.take_atomic(key, header, body),
            _ => self.take_answer(key, header.ticket? as usize, body),
        }
    }

    #[inline(always)]
    fn take_message(&mut self, key: usize, header: &Header, body: &[u8], length: usize) {
        let (station, peer) = (self.connections[key].station, self.connections[key].peer);
        let Header { tag, data, ticket, on_match, .. } = *header;
        let (is_offer, connection) = (header.kind == Kind::Offer, Some(key));
        let envelope = Envelope { peer, tag, data, length, is_offer, connection, ticket };
        match self.stations[station].matcher.take_receive(&envelope) {
            Some(receive) => self.deliver(station, receive, &envelope, body),
            None => self.keep(station, key, envelope, body, on_match),
        }
    }

    #[inline(never)]
    fn keep(&mut self, station: usize, key: usize, mut envelope: Envelope, body: &[u8], on_match: bool) {
        self.answer(Some(key), envelope.ticket.take_if(|_| !on_match), None, &[]);
        self.stations[station].matcher.keep(envelope, body);
        self.connections[key].unexpected += 1;
        if self.stations[station].matcher.kept_bytes > MAX_UNEXPECTED {
            self.pause_peer(key);
        }
    }

    /// The peer hears it with its next credits, so it can send one window more at the most.
    fn pause_peer(&mut self, key: usize) {
        if !std::mem::replace(&mut self.connections[key].pauses_peer, true) {
            self.pausing.push(key);
        }
    }

    /// A peer with no message waiting goes on even while others fill the memory, as a receive may be waiting for it.
    pub fn resume_peers(&mut self) {
        let mut index = 0;
        while let Some(&key) = self.pausing.get(index) {
            let connection = &mut self.connections[key];
            let station = &self.stations[connection.station];
            let has_memory = connection.unexpected == 0 || station.matcher.kept_bytes <= MAX_UNEXPECTED / 8 * 7;
            if has_memory && station.receive.queue.is_none_or(|queue| !self.queues[queue].is_full()) {
                connection.pauses_peer = false;
                connection.nudge();
                self.pausing.swap_remove(index);
                self.flush(key);
            } else {
                index += 1;
            }
        }
    }

    /// Tells the program of a peer's write or atomic, if that came with CQ data.
    fn report_remote(&mut self, key: usize, header: &Header, flags: u64, length: usize) {
        let (station, peer) = (&self.stations[self.connections[key].station], self.connections[key].peer);
        let (Some(data), Some(queue)) = (header.data, station.receive.queue) else { return };
        let source = station.table.map_or(ADDR_NOTAVAIL, |table| self.tables[table].address(peer));
        self.queues[queue].push(Entry { length, data, source, ..Entry::new(0, flags | REMOTE_CQ_DATA) });
        if self.queues[queue].is_full() {
            self.pause_peer(key);
        }
    }

    fn take_atomic(&mut self, key: usize, header: &Header, body: &[u8]) -> Option<()> {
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
            extents.iter().map(|&extent| self.grants.get(&extent.key)?.open(extent, needs)).collect();
        let mut fetched: Bytes = SmallVec::new();
        if let Some(targets) = &targets {
            atomic.run(targets, operands, compares, &mut fetched);
            self.report_remote(key, header, ATOMIC | needs, length);
        }
        self.answer(Some(key), header.ticket, targets.is_none().then_some(Fault::Access), &fetched);
        Some(())
    }

    fn take_answer(&mut self, key: usize, ticket: usize, body: &[u8]) -> Option<()> {
        let operation = self.operations.get(ticket).filter(|it| it.connection == key && it.awaits_answer())?;
        // Its last step is the one that asks.
        self.connections[key].requests.front().is_none_or(|step| step.part.operation() != Some(ticket)).then_some(())?;
        let (&fault, fetched) = body.split_first()?;
        let fault = if fault == 0 { None } else { Some(Fault::from_number(fault.into())?) };
        if let Some(fault) = fault {
            report("libfabric", format_args!("an atomic operation failed: {}", fault.text().to_string_lossy()));
        } else {
            (fetched.len() == operation.results.bytes()).then(|| operation.results.fill(fetched))?;
        }
        self.finish(ticket, fault);
        Some(())
    }
}
