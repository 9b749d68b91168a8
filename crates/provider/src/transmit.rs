//! The transmitting side: sends, RMA and atomics, each as an operation made of steps on a connection.

use engine::Remote;
use smallvec::smallvec;
use wire::Rkey;

use crate::addresses::Peer;
use crate::connection::{Bytes, Part, Phase, SHORT, Step, Work};
use crate::domain::State;
use crate::flags::*;
use crate::frame::{Extent, Extents, Header, Kind};
use crate::limits::{MAX_BACKLOG, MAX_EAGER, MAX_MESSAGE, MAX_TRANSMITS};
use crate::matching::INLINE_BODY;
use crate::one_sided::with_indexes;
use crate::operation::{Awaits, Operation, PendingCompletion, Works};
use crate::{AtomicOperation, Buffers, Endpoint, Entry, Error, Result};

/// Where a call's flags come from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FlagSource {
    Default,
    Flags(u64),
    /// The buffer is free when the call returns, and only a failure is reported.
    Inject,
}

/// The arguments that all transmitting calls have.
#[derive(Clone, Copy)]
pub struct TransmitArgs {
    pub destination: u64,
    pub context: usize,
    pub data: Option<u64>,
    pub flag_source: FlagSource,
}

/// A range of a peer's region, in bytes.
#[derive(Clone, Copy)]
pub struct RemoteRange {
    pub address: u64,
    pub length: usize,
    pub key: u64,
}

/// Those that the call does not take are empty.
#[derive(Default)]
pub struct AtomicBuffers {
    pub operands: Buffers,
    pub compares: Buffers,
    pub results: Buffers,
}

impl AtomicBuffers {
    /// How much of the peer's memory the operation covers.
    pub fn target_bytes(&self, atomic: AtomicOperation) -> usize {
        if atomic.writes() { self.operands.bytes() } else { self.results.bytes() }
    }
}

/// The capabilities that an atomic operation needs, and their names. They are also the flags of its completion.
fn needs_of(atomic: AtomicOperation) -> (u64, &'static str) {
    if atomic.fetches() { (ATOMIC | READ, "FI_ATOMIC | FI_READ") } else { (ATOMIC | WRITE, "FI_ATOMIC | FI_WRITE") }
}

/// Returns the ranges that are not empty, having checked that they come to `length` bytes.
fn extents_of(places: &[RemoteRange], length: usize, unit: usize, what: &'static str) -> Result<Extents> {
    let total = places.iter().fold(0, |total: usize, place| total.saturating_add(place.length));
    if total != length {
        return Err(Error::Unequal { what, count: total / unit, needed: length / unit });
    }
    let mut extents = Extents::new();
    for place in places.iter().filter(|place| place.length != 0) {
        let extent = Extent { address: place.address, length: place.length as u32, key: place.key };
        extents.try_push(extent).map_err(|_| Error::rule("the operation has more ranges than rma_iov_limit"))?;
    }
    Ok(extents)
}

/// A transmit call that has passed the common checks.
#[derive(Clone, Copy)]
struct Admitted {
    endpoint: usize,
    connection: usize,
    transfer: TransmitArgs,
    flags: u64,
    /// The flags of its completion.
    kind: u64,
}

impl Endpoint {
    #[inline(always)]
    pub fn send(&self, transfer: TransmitArgs, tag: Option<u64>, payload: &Buffers) -> Result<()> {
        let (kind, name) = if tag.is_some() { (TAGGED, "FI_TAGGED | FI_SEND") } else { (MSG, "FI_MSG | FI_SEND") };
        let state = &mut *self.domain.lock();
        let call = state.admit(self.key, transfer, (kind | SEND, name), payload.bytes())?;
        let header = Header { kind: Kind::Message, tag, data: transfer.data, ..Header::default() };
        let connection = &mut state.connections[call.connection];
        // A message of one frame is not queued if nothing waits before it.
        if payload.bytes() <= MAX_EAGER
            && call.flags & (DELIVERY_COMPLETE | MATCH_COMPLETE | FENCE) == 0
            && connection.is_clear()
            && !connection.is_deferred
        {
            let is_tracked =
                transfer.flag_source != FlagSource::Inject || state.endpoints[self.key].counter(SEND).is_some();
            let part = if is_tracked { Part::EndOf(state.operations.vacant_key()) } else { Part::Nothing };
            if connection.post_frame(
                header.len() + payload.bytes(),
                part,
                #[inline(always)]
                |frame| payload.copy_to(header.write(frame)),
            ) {
                if is_tracked {
                    let operation = state.add_transmit(call, false);
                    state.operations[operation].begin(&mut state.connections[call.connection]);
                }
                return Ok(());
            }
        }
        state.send_in_steps(call, header, payload)
    }

    pub fn write(&self, transfer: TransmitArgs, local: &Buffers, remote: &[RemoteRange]) -> Result<()> {
        self.access(transfer, (RMA | WRITE, "FI_RMA | FI_WRITE"), local, remote)
    }

    pub fn read(&self, transfer: TransmitArgs, local: &Buffers, remote: &[RemoteRange]) -> Result<()> {
        self.access(TransmitArgs { data: None, ..transfer }, (RMA | READ, "FI_RMA | FI_READ"), local, remote)
    }

    fn access(
        &self,
        transfer: TransmitArgs,
        needs: (u64, &'static str),
        local: &Buffers,
        remote: &[RemoteRange],
    ) -> Result<()> {
        let (state, is_read) = (&mut *self.domain.lock(), needs.0 & READ != 0);
        let extents = extents_of(remote, local.bytes(), 1, "the remote side, in bytes,")?;
        let looks_up = !state.region_mode.chooses_keys && !extents.is_empty();
        if !looks_up && extents.iter().any(|extent| extent.key > u32::MAX.into()) {
            return Err(Error::rule("the key is not one that fi_mr_key gave"));
        }
        let call = state.admit(self.key, transfer, needs, local.bytes())?;
        let is_counted = state.connections[call.connection].peer_counts_rma;
        // A write completes when the peer has acknowledged it. On iWARP it completes once sent, so delivery needs an
        // answer.
        let wants_proof = !is_read && call.flags & (DELIVERY_COMPLETE | MATCH_COMPLETE) != 0;
        let is_answered = wants_proof && (transfer.data.is_some() || !state.device.settings.completes_on_arrival());
        state.transmit(call, is_answered, |state, operation| {
            let places = if looks_up { &with_indexes(&extents) } else { &extents };
            let mut works = if !is_read && local.bytes() <= SHORT {
                let mut rest = local.clone();
                let copy = |extent: &Extent| {
                    let mut bytes: Bytes = smallvec![0; extent.length as usize];
                    rest.take_front(bytes.len()).copy_to(&mut bytes);
                    Work::InlineWrite(bytes, Remote { address: extent.address, rkey: Rkey(extent.key as u32) })
                };
                places.iter().map(copy).collect()
            } else if !is_read && call.flags & INJECT != 0 {
                let copy = local.copy_for(&mut state.operations[operation]);
                state.plan_rma(operation, &copy, places, is_read)?
            } else {
                state.plan_rma(operation, local, places, is_read)?
            };
            if transfer.data.is_some() || is_answered || works.is_empty() || is_counted && !is_read {
                let request_id = is_answered.then_some(operation as u32);
                let header = Header {
                    kind: if is_read { Kind::Read } else { Kind::Written },
                    data: transfer.data,
                    request_id,
                    ..Header::default()
                };
                works.push(Work::with_extents(&header, &extents));
            } else if is_counted {
                // A send may pass a read, so the target is told only once the read has completed.
                state.operations[operation].extents = extents.to_vec();
            }
            if looks_up {
                state.look_up(operation, &extents, if is_read { REMOTE_READ } else { REMOTE_WRITE });
            }
            Ok(works)
        })
    }

    pub fn offers(&self, atomic: AtomicOperation) -> bool {
        needs_of(atomic).0 & !self.domain.lock().endpoints[self.key].caps == 0
    }

    pub fn atomic(
        &self,
        transfer: TransmitArgs,
        atomic: AtomicOperation,
        buffers: AtomicBuffers,
        remote: &[RemoteRange],
    ) -> Result<()> {
        let (size, length) = (atomic.element_size(), buffers.target_bytes(atomic));
        let AtomicBuffers { operands, compares, results } = buffers;
        if length == 0 {
            return Err(Error::rule("an atomic operation needs at least one element"));
        } else if length / size > atomic.max_count() {
            return Err(Error::TooLong {
                what: "count",
                length: length / size,
                most: atomic.max_count(),
                unit: "elements",
            });
        }
        let extents = extents_of(remote, length, size, "the remote side, in elements,")?;
        let (operand_bytes, compare_bytes) = atomic.input_lengths(length);
        for (what, given, needed) in [
            ("the compare buffer, in elements,", compares.bytes(), compare_bytes),
            ("the result buffer, in elements,", results.bytes(), if atomic.fetches() { length } else { 0 }),
        ] {
            if given != needed {
                return Err(Error::Unequal { what, count: given / size, needed: needed / size });
            }
        }
        let state = &mut *self.domain.lock();
        let call = state.admit(self.key, transfer, needs_of(atomic), length)?;
        Error::only_flags(call.flags, !TAGGED)?;
        state.transmit(call, true, |state, operation| {
            state.operations[operation].buffers = results;
            let request_id = Some(operation as u32);
            let header = Header { kind: Kind::Atomic, data: transfer.data, request_id, ..Header::default() };
            let preamble = 4 + extents.len() * Extent::BYTES;
            Ok(smallvec![Work::frame(&header, preamble + operand_bytes + compare_bytes, |body| {
                body[..3].copy_from_slice(&atomic.encode());
                body[3] = extents.len() as u8;
                Extent::write_list(&extents, &mut body[4..]);
                operands.copy_to(&mut body[preamble..][..operand_bytes]);
                compares.copy_to(&mut body[preamble + operand_bytes..]);
            })])
        })
    }
}

impl State {
    /// Checks a call, and finds or starts its connection.
    #[inline(always)]
    fn admit(
        &mut self,
        key: usize,
        transfer: TransmitArgs,
        needs: (u64, &'static str),
        length: usize,
    ) -> Result<Admitted> {
        let endpoint = &self.endpoints[key];
        endpoint.check_ready(needs.0, needs.1)?;
        let flags = match transfer.flag_source {
            FlagSource::Default => endpoint.transmit.flags,
            FlagSource::Flags(flags) => flags,
            FlagSource::Inject => INJECT,
        };
        Error::only_flags(flags, !(TRIGGER | MULTICAST | COMMIT_COMPLETE))?;
        if flags & INJECT != 0 && needs.0 & READ == 0 {
            Error::at_most("the injected data", length, MAX_EAGER)?;
        }
        Error::at_most("the transfer", length, if endpoint.is_datagram { MAX_EAGER } else { MAX_MESSAGE })?;
        if endpoint.transmits >= MAX_TRANSMITS
            || endpoint.transmit.queue.is_some_and(|queue| self.queues[queue].is_full())
        {
            self.progress();
            return Err(Error::Again);
        }
        let connection = match endpoint.table {
            Some(table) => {
                let peer = self.tables[table].destination(transfer.destination, &mut self.peers)?;
                endpoint.route(peer).map_or_else(|| self.connect_on_demand(key, peer), Ok)?
            }
            None => {
                let route = endpoint.route(Peer::CONNECTED);
                route.filter(|&route| self.connections[route].phase == Phase::Open).ok_or(Error::NotConnected)?
            }
        };
        Ok(Admitted { endpoint: key, connection, transfer, flags, kind: needs.0 })
    }

    #[inline(always)]
    fn add_transmit(&mut self, call: Admitted, is_answered: bool) -> usize {
        let (endpoint, is_inject) =
            (&mut self.endpoints[call.endpoint], call.transfer.flag_source == FlagSource::Inject);
        endpoint.transmits += 1;
        let reports = !is_inject && endpoint.transmit.reports(call.flags);
        let pending =
            PendingCompletion { entry: Entry::new(call.transfer.context, call.kind), reports, multi_recv_ref: None };
        let operation = Operation::new(call.endpoint, call.connection, pending);
        self.add_operation(Operation { is_inject, is_fenced: call.flags & FENCE != 0, is_answered, ..operation })
    }

    /// Starts an operation whose steps `plan` makes. `is_answered` if the peer's answer ends it.
    fn transmit(
        &mut self,
        call: Admitted,
        is_answered: bool,
        plan: impl FnOnce(&mut Self, usize) -> Result<Works>,
    ) -> Result<()> {
        if self.connections[call.connection].requests.len() >= MAX_BACKLOG {
            sys::with_enough_stack(|| self.progress());
            return Err(Error::Again);
        }
        let operation = self.add_transmit(call, is_answered);
        let works = plan(self, operation).inspect_err(|_| {
            self.operations.remove(operation);
            self.endpoints[call.endpoint].transmits -= 1;
        })?;
        self.connections[call.connection].requests.extend(Step::all(works, operation, !is_answered));
        self.flush(call.connection);
        // A program that only injects never reads a completion queue, so returned credits must be collected here.
        if !self.connections[call.connection].requests.is_empty() {
            sys::with_enough_stack(|| self.progress());
        }
        Ok(())
    }

    #[inline(never)]
    fn send_in_steps(&mut self, call: Admitted, mut header: Header, payload: &Buffers) -> Result<()> {
        let is_long = payload.bytes() > MAX_EAGER;
        header.on_match = is_long || call.flags & MATCH_COMPLETE != 0;
        // Sends that wait for a match must leave room for the one that the receiver wants first.
        let is_announced = header.on_match && self.endpoints[call.endpoint].transmits >= MAX_TRANSMITS / 4
            || self.connections[call.connection].is_deferred && !is_long && payload.bytes() > INLINE_BODY;
        header.on_match |= is_announced;
        let is_answered = header.on_match || call.flags & DELIVERY_COMPLETE != 0;
        self.transmit(call, is_answered, |state, operation| {
            header.request_id = is_answered.then_some(operation as u32);
            if is_announced {
                state.endpoints[call.endpoint].transmits -= 1;
                let send = &mut state.operations[operation];
                (send.is_announced, send.awaits) = (true, Awaits::Pull);
                send.buffers = if call.flags & INJECT == 0 { payload.clone() } else { payload.copy_for(send) };
                let (header, length) = (Header { kind: Kind::Announce, ..header }, payload.bytes() as u32);
                return Ok(smallvec![Work::frame(&header, 4, |body| body.copy_from_slice(&length.to_le_bytes()))]);
            } else if !is_long {
                return Ok(smallvec![Work::frame(&header, payload.bytes(), |body| payload.copy_to(body))]);
            }
            let extents = state.expose(operation, payload)?;
            Ok(smallvec![Work::with_extents(&Header { kind: Kind::Rendezvous, ..header }, &extents)])
        })
    }
}
