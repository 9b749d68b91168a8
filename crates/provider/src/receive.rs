//! The receiving side: the program's receives, peeks and cancels, and what each kind of frame does when it arrives.

use std::sync::Arc;

use engine::report;

use crate::addresses::Peer;
use crate::connection::{Connection, Work};
use crate::domain::State;
use crate::flags::*;
use crate::frame::{Extent, Header, Kind};
use crate::limits::{MAX_MESSAGE, MAX_RECEIVES, MAX_TRANSMITS, MAX_UNEXPECTED};
use crate::matching::{Envelope, Filter, Receive, Unexpected};
use crate::operation::PendingCompletion;
use crate::{Buffers, Endpoint, Entry, Error, Fault, Result};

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
        if endpoint.receiver != self.key {
            return Err(Error::rule("post receives to the shared context that the endpoint is bound to"));
        }
        let (is_directed, table) = (endpoint.caps & DIRECTED_RECV != 0 && args.source != ADDR_NOTAVAIL, endpoint.table);
        let is_full = endpoint.receive.queue.is_some_and(|queue| state.queues[queue].is_full());
        if is_full || endpoint.matcher.receives() >= MAX_RECEIVES || state.fetches >= MAX_TRANSMITS {
            state.progress();
            return Err(Error::Again);
        }
        let mut source = None;
        if is_directed
            && let Some(table) = table.or_else(|| state.endpoints[*state.endpoints[self.key].sharers.first()?].table)
        {
            source = Some(state.peers.identity(state.tables[table].endpoint(args.source)?));
        }
        let (tag, ignore) = args.tag.unwrap_or_default();
        let (filter, wants_completion) = (Filter { is_tagged, tag, ignore, source }, flags & COMPLETION != 0);
        let receive = Receive { filter, context: args.context, buffers, wants_completion, multi_recv_ref: None };
        if flags & (PEEK | CLAIM | DISCARD | MULTI_RECV) != 0 {
            return state.receive_with(flags, self.key, receive);
        }
        let matcher = &mut state.endpoints[self.key].matcher;
        match matcher.take_message(&filter) {
            Some(message) => state.deliver_unexpected(receive, &message),
            None => matcher.post(receive),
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
                self.deliver_unexpected(receive, &message);
            } else {
                self.discard(&message.envelope);
                self.report_only(message.envelope.endpoint, self.entry_for(receive.context, &message.envelope));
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
                self.deliver_unexpected(part, &message);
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
            return self.report_only(self.reporter(endpoint), Entry { fault: Some(Fault::NoMessage), ..entry });
        };
        match (flags & (CLAIM | DISCARD) != 0).then(|| matcher.take_message(&receive.filter)).flatten() {
            Some(message) if flags & DISCARD == 0 => matcher.claim(receive.context, message),
            Some(_) => self.discard(&envelope),
            None => {}
        }
        self.report_only(envelope.endpoint, self.entry_for(receive.context, &envelope));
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
        self.end(self.reporter(endpoint), pending, Some(Fault::Cancelled));
    }

    pub fn cancel_receives(&mut self, endpoint: usize) {
        while let Some(receive) = self.endpoints[endpoint].matcher.withdraw(None) {
            self.end_unmatched(endpoint, receive);
        }
    }

    #[inline(always)]
    pub fn source_address(&self, endpoint: usize, peer: Peer) -> u64 {
        self.endpoints[endpoint].table.map_or(ADDR_NOTAVAIL, |table| self.tables[table].source(peer, &self.peers))
    }

    #[inline(always)]
    fn entry_for(&self, context: usize, envelope: &Envelope) -> Entry {
        Entry {
            length: envelope.length,
            data: envelope.data.unwrap_or(0),
            tag: envelope.tag.unwrap_or(0),
            source: self.source_address(envelope.endpoint, envelope.peer),
            ..Entry::new(context, kind_of(envelope.tag.is_some()) | envelope.data.map_or(0, |_| REMOTE_CQ_DATA))
        }
    }

    #[inline(never)]
    fn deliver_unexpected(&mut self, receive: Receive, message: &Unexpected) {
        self.deliver(receive, &message.envelope, &message.body);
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
    fn deliver(&mut self, receive: Receive, envelope: &Envelope, body: &[u8]) {
        let Receive { context, buffers, wants_completion, multi_recv_ref, .. } = receive;
        let (endpoint, flags) = (envelope.endpoint, if wants_completion { COMPLETION } else { 0 });
        let reports = self.endpoints[endpoint].receive.reports(flags);
        let mut entry = self.entry_for(context, envelope);
        entry.buffer = buffers.pieces().first().map_or(0, |piece| piece.address());
        if envelope.length > buffers.bytes() {
            (entry.length, entry.overflow) = (buffers.bytes(), (envelope.length - buffers.bytes()) as u32);
            entry.fault = Some(if buffers.is_null { Fault::NullBuffer } else { Fault::Truncated });
        }
        let pending = PendingCompletion { entry, reports, multi_recv_ref };
        if envelope.kind != Kind::Message {
            return self.fetch(pending, buffers, envelope, body);
        }
        buffers.fill(body);
        self.end(endpoint, pending, None);
        if envelope.request_id.is_some() {
            self.answer(envelope.connection, envelope.request_id, None, &[]);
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
            connection.reply(work);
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
            Kind::Announce => {
                let length = u32::from_le_bytes(body.try_into().ok()?) as usize;
                (length <= MAX_MESSAGE && header.on_match).then(|| self.take_message(key, header, &[], length))
            }
            Kind::Pull => self.take_pull(key, header.request_id?, body),
            Kind::PulledBytes | Kind::PulledExtents => self.take_pulled(key, header, body),
            Kind::Written | Kind::Read => self.take_notice(key, header, body),
            Kind::LookUp => self.take_look_up(key, header, body),
            Kind::Keys => self.take_keys(key, header.request_id?, body),
            Kind::Names => self.take_names(key, body),
            Kind::Atomic => self.take_atomic(key, header, body),
            _ => self.take_answer(key, header.request_id? as usize, body),
        }
    }

    #[inline(always)]
    fn take_message(&mut self, key: usize, header: &Header, body: &[u8], length: usize) {
        let (endpoint, peer) = (self.connections[key].endpoint, self.connections[key].source);
        let Header { kind, tag, data, request_id, on_match } = *header;
        let envelope = Envelope { peer, tag, data, length, kind, endpoint, connection: Some(key), request_id };
        match self.matcher(endpoint).take_receive(&envelope) {
            Some(receive) => self.deliver(receive, &envelope, body),
            None => self.buffer_unexpected(key, envelope, body, on_match),
        }
    }

    #[inline(never)]
    fn buffer_unexpected(&mut self, key: usize, mut envelope: Envelope, body: &[u8], on_match: bool) {
        self.answer(Some(key), envelope.request_id.take_if(|_| !on_match), None, &[]);
        let is_over_budget = self.matcher(envelope.endpoint).unexpected_bytes > MAX_UNEXPECTED;
        if is_over_budget && self.endpoints[envelope.endpoint].is_datagram {
            return self.answer(Some(key), envelope.request_id, None, &[]);
        }
        self.matcher(envelope.endpoint).add_unexpected(envelope, body);
        self.connections[key].unexpected += 1;
        if is_over_budget {
            self.restrain_peer(key).defers_peer = true;
        }
    }

    /// Lists a connection for [`Self::resume_peers`]. The peer learns what is then asked of it with its next credits.
    pub fn restrain_peer(&mut self, key: usize) -> &mut Connection {
        let connection = &mut self.connections[key];
        if !connection.pauses_peer && !connection.defers_peer {
            self.pausing.push(key);
        }
        connection
    }

    /// Lifts what is no longer needed. A peer with no unexpected message sends at once again even if others have filled
    /// the buffer, so that their flood does not hold up its sends.
    pub fn resume_peers(&mut self) {
        let mut index = 0;
        while let Some(&key) = self.pausing.get(index) {
            let connection = &mut self.connections[key];
            let endpoint = &self.endpoints[connection.endpoint];
            let is_crowded = self.endpoints[endpoint.receiver].matcher.unexpected_bytes > MAX_UNEXPECTED / 8 * 7;
            let defers = connection.defers_peer && connection.unexpected != 0 && is_crowded;
            let pauses =
                connection.pauses_peer && endpoint.receive.queue.is_some_and(|queue| self.queues[queue].is_full());
            if (defers, pauses) != (connection.defers_peer, connection.pauses_peer) {
                (connection.defers_peer, connection.pauses_peer) = (defers, pauses);
                connection.queue_flow_update();
                self.flush(key);
            }
            if defers || pauses {
                index += 1;
            } else {
                self.pausing.swap_remove(index);
            }
        }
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
            (fetched.len() == operation.buffers.bytes() || operation.is_announced).then_some(())?;
            if !operation.is_announced {
                operation.buffers.fill(fetched);
            }
        }
        self.finish(request_id, fault);
        Some(())
    }
}
