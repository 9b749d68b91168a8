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
use crate::operation::{Operation, PendingCompletion};
use crate::{AtomicOperation, Buffers, Endpoint, Entry, Error, Fault, Result};

/// The arguments of a receive, apart from its buffers.
#[derive(Clone, Copy)]
pub struct ReceiveArgs {
    pub source: u64,
    /// The tag, and the bits of it to ignore.
    pub tag: Option<(u64, u64)>,
    pub context: usize,
    /// `None` in the calls that use the endpoint's default flags.
    pub flags: Option<u64>,
}

fn kind_of(is_tagged: bool) -> u64 {
    RECV | if is_tagged { TAGGED } else { MSG }
}

impl Endpoint {
    #[inline(always)]
    pub fn receive(&self, args: ReceiveArgs, buffers: Buffers) -> Result<()> {
        let state = &mut *self.domain.lock();
        let (endpoint, is_tagged) = (&mut state.endpoints[self.key], args.tag.is_some());
        endpoint.check_ready(kind_of(is_tagged), if is_tagged { "FI_TAGGED | FI_RECV" } else { "FI_MSG | FI_RECV" })?;
        // In the endpoint's default flags, `FI_MULTI_RECV` applies only to untagged receives.
        let flags = args.flags.unwrap_or(endpoint.receive.flags & if is_tagged { !MULTI_RECV } else { !0 });
        Error::only_flags(flags, !(TRIGGER | if is_tagged { 0 } else { PEEK | CLAIM | DISCARD }))?;
        let source = match endpoint.table {
            Some(table) if endpoint.caps & DIRECTED_RECV != 0 && args.source != ADDR_NOTAVAIL => {
                Some(state.tables[table].peer(args.source)?)
            }
            _ => None,
        };
        let is_full = endpoint.receive.queue.is_some_and(|queue| state.queues[queue].is_full());
        if is_full || endpoint.matcher.receives() >= MAX_RECEIVES {
            return Err(Error::Again);
        }
        let (tag, ignore) = args.tag.unwrap_or_default();
        let (filter, reports) = (Filter { is_tagged, tag, ignore, source }, endpoint.receive.reports(flags));
        let receive = Receive { filter, context: args.context, buffers, reports, multi_recv_ref: None };
        if flags & (PEEK | CLAIM | DISCARD | MULTI_RECV) != 0 {
            return state.receive_with(flags, self.key, receive);
        }
        match endpoint.matcher.take_message(&filter) {
            Some(message) => state.deliver_unexpected(self.key, receive, &message),
            None => endpoint.matcher.post(receive),
        }
        Ok(())
    }

    /// Cancels the oldest unmatched receive with this context, or else the oldest such transmit that has not begun. If
    /// there is neither, the operation is already in progress and completes normally.
    pub fn cancel(&self, context: usize) {
        let state = &mut *self.domain.lock_to_poll();
        state.progress();
        match state.endpoints[self.key].matcher.withdraw(Some(context)) {
            Some(receive) => state.end_unmatched(self.key, receive),
            None => state.cancel_transmit(self.key, context),
        }
    }
}

impl State {
    #[inline(never)]
    fn receive_with(&mut self, flags: u64, endpoint: usize, mut receive: Receive) -> Result<()> {
        if flags & CLAIM != 0 && receive.context == 0 {
            return Err(Error::rule("FI_CLAIM needs a context, by which the message is known"));
        } else if flags & PEEK != 0 {
            self.peek(flags, endpoint, &receive);
        } else if flags & CLAIM != 0 {
            let message = self.endpoints[endpoint].matcher.take_claimed(receive.context);
            let message = message.ok_or(Error::rule("no message was claimed with this context"))?;
            if flags & DISCARD == 0 {
                self.deliver_unexpected(endpoint, receive, &message);
            } else {
                self.discard(&message.envelope);
                self.report_only(endpoint, self.entry_for(endpoint, receive.context, &message.envelope));
            }
        } else if flags & DISCARD != 0 {
            return Err(Error::rule("FI_DISCARD goes with FI_PEEK or FI_CLAIM"));
        } else if receive.buffers.pieces().len() > 1 {
            return Err(Error::rule("FI_MULTI_RECV takes one buffer"));
        } else {
            receive.multi_recv_ref = Some(Arc::default());
            while let Some(message) = self.endpoints[endpoint].matcher.take_message(&receive.filter) {
                let (part, has_room) =
                    receive.cut(message.envelope.length, self.endpoints[endpoint].matcher.min_multi_receive);
                receive.multi_recv_ref.take_if(|_| !has_room);
                self.deliver_unexpected(endpoint, part, &message);
                if !has_room {
                    return Ok(());
                }
            }
            self.endpoints[endpoint].matcher.post(receive);
        }
        Ok(())
    }

    fn peek(&mut self, flags: u64, endpoint: usize, receive: &Receive) {
        self.progress();
        let matcher = &mut self.endpoints[endpoint].matcher;
        let Some(envelope) = matcher.peek(&receive.filter) else {
            let entry = Entry { tag: receive.filter.tag, ..Entry::new(receive.context, RECV | TAGGED) };
            return self.report_only(endpoint, Entry { fault: Some(Fault::NoMessage), ..entry });
        };
        match (flags & (CLAIM | DISCARD) != 0).then(|| matcher.take_message(&receive.filter)).flatten() {
            Some(message) if flags & DISCARD == 0 => matcher.claim(receive.context, message),
            Some(_) => self.discard(&envelope),
            None => {}
        }
        self.report_only(endpoint, self.entry_for(endpoint, receive.context, &envelope));
    }

    /// Queues an entry that completes no transfer. Counters ignore it, and selective completion does not suppress it.
    fn report_only(&mut self, endpoint: usize, entry: Entry) {
        self.endpoints[endpoint].receive.queue.into_iter().for_each(|queue| self.queues[queue].push(entry));
    }

    fn discard(&mut self, envelope: &Envelope) {
        self.answer(envelope.connection, envelope.request_id, None, &[]);
        self.note_taken(envelope);
    }

    fn end_unmatched(&mut self, endpoint: usize, receive: Receive) {
        let entry = Entry { tag: receive.filter.tag, ..Entry::new(receive.context, kind_of(receive.filter.is_tagged)) };
        let pending = PendingCompletion { entry, reports: true, multi_recv_ref: receive.multi_recv_ref };
        self.end(endpoint, pending, Some(Fault::Cancelled));
    }

    pub fn cancel_receives(&mut self, endpoint: usize) {
        while let Some(receive) = self.endpoints[endpoint].matcher.withdraw(None) {
            self.end_unmatched(endpoint, receive);
        }
    }

    #[inline(always)]
    fn entry_for(&self, endpoint: usize, context: usize, envelope: &Envelope) -> Entry {
        Entry {
            length: envelope.length,
            data: envelope.data.unwrap_or(0),
            tag: envelope.tag.unwrap_or(0),
            source: self.endpoints[endpoint]
                .table
                .map_or(ADDR_NOTAVAIL, |table| self.tables[table].address(envelope.peer)),
            ..Entry::new(context, kind_of(envelope.tag.is_some()) | envelope.data.map_or(0, |_| REMOTE_CQ_DATA))
        }
    }

    #[inline(never)]
    fn deliver_unexpected(&mut self, endpoint: usize, receive: Receive, message: &Unexpected) {
        self.deliver(endpoint, receive, &message.envelope, &message.body);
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
    fn deliver(&mut self, endpoint: usize, receive: Receive, envelope: &Envelope, body: &[u8]) {
        let Receive { context, buffers, reports, multi_recv_ref, .. } = receive;
        let mut entry = self.entry_for(endpoint, context, envelope);
        entry.buffer = buffers.pieces().first().map_or(0, |piece| piece.address());
        if envelope.length > buffers.bytes() {
            (entry.length, entry.overflow) = (buffers.bytes(), (envelope.length - buffers.bytes()) as u32);
            entry.fault = Some(Fault::Truncated);
        }
        let pending = PendingCompletion { entry, reports, multi_recv_ref };
        if envelope.is_rendezvous {
            return self.read_rendezvous(endpoint, pending, buffers, envelope, body);
        }
        buffers.fill(body);
        self.end(endpoint, pending, None);
        if envelope.request_id.is_some() {
            self.answer(envelope.connection, envelope.request_id, None, &[]);
        }
    }

    /// Reads a long message from its sender, straight into the receive.
    #[inline(never)]
    fn read_rendezvous(
        &mut self,
        endpoint: usize,
        pending: PendingCompletion,
        mut buffers: Buffers,
        envelope: &Envelope,
        body: &[u8],
    ) {
        let is_there = |&key: &usize| self.connections[key].phase == Phase::Open;
        let (Some(key), Some(extents)) = (envelope.connection.filter(is_there), Extent::read_list(body)) else {
            return self.end(endpoint, pending, Some(Fault::Closed));
        };
        let buffers = buffers.take_front(envelope.length);
        let operation =
            self.add_operation(Operation { request_id: envelope.request_id, ..Operation::new(endpoint, key, pending) });
        self.operations[operation].begin(&mut self.connections[key]);
        match self.plan_rma(operation, &buffers, &extents, true) {
            Ok(reads) if reads.is_empty() => self.finish(operation, None),
            Ok(reads) => self.connections[key].replies.extend(Step::all(reads, operation, true)),
            Err(error) => {
                report("libfabric", format_args!("cannot receive a message of {} B: {error}", envelope.length));
                let is_fault = error.errno() == Fault::LocalMemory.errno();
                self.finish(operation, Some(if is_fault { Fault::LocalMemory } else { Fault::Resources }));
            }
        }
    }

    /// Queues the answer to a peer's operation, if the peer asked for one and the connection still exists.
    pub fn answer(&mut self, connection: Option<usize>, request_id: Option<u32>, fault: Option<Fault>, fetched: &[u8]) {
        if let (Some(connection), Some(_)) = (connection.and_then(|key| self.connections.get_mut(key)), request_id) {
            let work =
                Work::frame(&Header { kind: Kind::Answer, request_id, ..Header::default() }, 1 + fetched.len(), |to| {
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
            Kind::Credit | Kind::FlowUpdate => {}
            _ => self.take_rarer_frame(key, header, body)?,
        }
        Some(())
    }

    #[inline(never)]
    fn take_rarer_frame(&mut self, key: usize, header: &Header, body: &[u8]) -> Option<()> {
        match header.kind {
            Kind::Rendezvous => {
                let length = Extent::total(&Extent::read_list(body)?);
                (length <= MAX_MESSAGE && header.on_match).then(|| self.take_message(key, header, body, length))
            }
            Kind::Written => {
                self.report_remote(key, header, RMA | REMOTE_WRITE, u32::from_le_bytes(body.try_into().ok()?) as usize);
                self.answer(Some(key), header.request_id, None, &[]);
                Some(())
            }
            Kind::Atomic => self.take_atomic(key, header, body),
            _ => self.take_answer(key, header.request_id? as usize, body),
        }
    }

    #[inline(always)]
    fn take_message(&mut self, key: usize, header: &Header, body: &[u8], length: usize) {
        let (endpoint, peer) = (self.connections[key].endpoint, self.connections[key].peer);
        let Header { tag, data, request_id, on_match, .. } = *header;
        let (is_rendezvous, connection) = (header.kind == Kind::Rendezvous, Some(key));
        let envelope = Envelope { peer, tag, data, length, is_rendezvous, connection, request_id };
        match self.endpoints[endpoint].matcher.take_receive(&envelope) {
            Some(receive) => self.deliver(endpoint, receive, &envelope, body),
            None => self.buffer_unexpected(endpoint, key, envelope, body, on_match),
        }
    }

    #[inline(never)]
    fn buffer_unexpected(&mut self, endpoint: usize, key: usize, mut envelope: Envelope, body: &[u8], on_match: bool) {
        self.answer(Some(key), envelope.request_id.take_if(|_| !on_match), None, &[]);
        self.endpoints[endpoint].matcher.add_unexpected(envelope, body);
        self.connections[key].unexpected += 1;
        if self.endpoints[endpoint].matcher.unexpected_bytes > MAX_UNEXPECTED {
            self.pause_peer(key);
        }
    }

    /// The peer learns of the pause with its next credits, so it can send at most one more window.
    fn pause_peer(&mut self, key: usize) {
        if !std::mem::replace(&mut self.connections[key].pauses_peer, true) {
            self.pausing.push(key);
        }
    }

    /// Resumes the paused peers for which there is room. A peer with no unexpected message is resumed even if others
    /// have filled the buffer, because a posted receive may be waiting for it.
    pub fn resume_peers(&mut self) {
        let mut index = 0;
        while let Some(&key) = self.pausing.get(index) {
            let connection = &mut self.connections[key];
            let endpoint = &self.endpoints[connection.endpoint];
            let has_memory = connection.unexpected == 0 || endpoint.matcher.unexpected_bytes <= MAX_UNEXPECTED / 8 * 7;
            if has_memory && endpoint.receive.queue.is_none_or(|queue| !self.queues[queue].is_full()) {
                connection.pauses_peer = false;
                connection.queue_flow_update();
                self.pausing.swap_remove(index);
                self.flush(key);
            } else {
                index += 1;
            }
        }
    }

    /// Tells the program of a peer's write or atomic, if that came with CQ data.
    fn report_remote(&mut self, key: usize, header: &Header, flags: u64, length: usize) {
        let (endpoint, peer) = (&self.endpoints[self.connections[key].endpoint], self.connections[key].peer);
        let (Some(data), Some(queue)) = (header.data, endpoint.receive.queue) else { return };
        let source = endpoint.table.map_or(ADDR_NOTAVAIL, |table| self.tables[table].address(peer));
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
            extents.iter().map(|&extent| self.remote_regions.get(&extent.key)?.open(extent, needs)).collect();
        let mut fetched: Bytes = SmallVec::new();
        if let Some(targets) = &targets {
            atomic.run(targets, operands, compares, &mut fetched);
            self.report_remote(key, header, ATOMIC | needs, length);
        }
        self.answer(Some(key), header.request_id, targets.is_none().then_some(Fault::Access), &fetched);
        Some(())
    }

    fn take_answer(&mut self, key: usize, request_id: usize, body: &[u8]) -> Option<()> {
        let operation = self.operations.get(request_id).filter(|it| it.connection == key && it.awaits_answer())?;
        // Only an operation's last step asks for an answer, so an answer that comes while a step is still queued breaks
        // the protocol.
        self.connections[key]
            .requests
            .front()
            .is_none_or(|step| step.part.operation() != Some(request_id))
            .then_some(())?;
        let (&fault, fetched) = body.split_first()?;
        let fault = if fault == 0 { None } else { Some(Fault::from_number(fault.into())?) };
        if let Some(fault) = fault {
            report("libfabric", format_args!("an atomic operation failed: {}", fault.text().to_string_lossy()));
        } else {
            (fetched.len() == operation.results.bytes()).then(|| operation.results.fill(fetched))?;
        }
        self.finish(request_id, fault);
        Some(())
    }
}
