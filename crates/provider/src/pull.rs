//! Messages whose data stays with the sender until a receive has matched.
//!
//! A rendezvous lists registered buffers, which the receiver reads. An announcement holds nothing of the device and
//! counts against no limit, so any number can wait while a later message passes them. The receiver pulls it: a short
//! message then comes in a frame, and a long one is registered and read. Either way the receiver's answer ends the send.

use engine::{Access, report};

use crate::connection::{Phase, Step, Work};
use crate::domain::State;
use crate::frame::{Extent, Extents, Header, Kind};
use crate::limits::MAX_EAGER;
use crate::matching::Envelope;
use crate::operation::{Awaits, Operation, PendingCompletion};
use crate::region_cache::Use;
use crate::{Buffers, Error, Fault, Result};

fn fault_of(error: &Error) -> Fault {
    if error.errno() == Fault::LocalMemory.errno() { Fault::LocalMemory } else { Fault::Resources }
}

impl State {
    /// Lets the peer read a send's buffers until the send ends.
    pub fn expose(&mut self, operation: usize, payload: &Buffers) -> Result<Extents> {
        let (operation, mut extents) = (&mut self.operations[operation], Extents::new());
        for &piece in payload.pieces() {
            let connection = &mut self.connections[operation.connection];
            let cached = connection.is_local.then(|| self.region_cache.region(&self.device, piece, Use::Source));
            let region = match cached.flatten() {
                Some(region) => region,
                None => connection.register_buffer(&self.device, piece, Access::REMOTE_READ)?,
            };
            extents.push(Extent {
                address: piece.address() as u64,
                length: piece.len() as u32,
                key: region.rkey().0.into(),
            });
            operation.regions.push(region);
        }
        Ok(extents)
    }

    /// Starts to bring a matched message from its sender, straight into the receive.
    #[inline(never)]
    pub fn fetch(&mut self, pending: PendingCompletion, mut buffers: Buffers, envelope: &Envelope, body: &[u8]) {
        let is_there = |&key: &usize| self.connections[key].phase == Phase::Open;
        let (Some(key), Some(extents)) = (envelope.connection.filter(is_there), Extent::read_list(body)) else {
            return self.end(envelope.endpoint, pending, Some(Fault::Closed));
        };
        let (buffers, request_id) = (buffers.take_front(envelope.length), envelope.request_id);
        let operation =
            self.add_operation(Operation { request_id, buffers, ..Operation::new(envelope.endpoint, key, pending) });
        self.fetches += 1;
        self.operations[operation].begin(&mut self.connections[key]);
        if envelope.kind == Kind::Rendezvous {
            return self.read_extents(operation, &extents);
        }
        self.operations[operation].awaits = Awaits::PulledData;
        let header = Header { kind: Kind::Pull, request_id, ..Header::default() };
        self.connections[key]
            .reply(Work::frame(&header, 4, |to| to.copy_from_slice(&(operation as u32).to_le_bytes())));
    }

    fn read_extents(&mut self, operation: usize, extents: &[Extent]) {
        let (key, buffers) = (self.operations[operation].connection, self.operations[operation].buffers.clone());
        match self.plan_rma(operation, &buffers, extents, true) {
            Ok(reads) if reads.is_empty() => self.finish(operation, None),
            Ok(reads) => self.connections[key].replies.extend(Step::all(reads, operation, true)),
            Err(error) => {
                report("libfabric", format_args!("cannot receive a message of {} B: {error}", Extent::total(extents)));
                self.finish(operation, Some(fault_of(&error)));
            }
        }
    }

    /// The operation that a frame names, if it is this connection's and waits for that frame. It waits no longer.
    pub fn awaited(&mut self, key: usize, request_id: u32, frame: Awaits) -> Option<usize> {
        let operation = self.operations.get_mut(request_id as usize)?;
        (operation.connection == key && operation.awaits == frame).then_some(())?;
        operation.awaits = Awaits::Nothing;
        Some(request_id as usize)
    }

    pub fn take_pull(&mut self, key: usize, request_id: u32, body: &[u8]) -> Option<()> {
        let header = Header {
            kind: Kind::PulledBytes,
            request_id: Some(u32::from_le_bytes(body.try_into().ok()?)),
            ..Header::default()
        };
        let send = self.awaited(key, request_id, Awaits::Pull)?;
        let payload = self.operations[send].buffers.clone();
        let work = if payload.bytes() <= MAX_EAGER {
            Work::frame(&header, payload.bytes(), |to| payload.copy_to(to))
        } else {
            let extents = self.expose(send, &payload).unwrap_or_else(|error| {
                report("libfabric", format_args!("cannot send a message of {} B: {error}", payload.bytes()));
                self.operations[send].fault = Some(fault_of(&error));
                Extents::new()
            });
            Work::with_extents(&Header { kind: Kind::PulledExtents, ..header }, &extents)
        };
        self.connections[key].reply(work);
        Some(())
    }

    pub fn take_pulled(&mut self, key: usize, header: &Header, body: &[u8]) -> Option<()> {
        let receive = self.awaited(key, header.request_id?, Awaits::PulledData)?;
        let buffers = &self.operations[receive].buffers;
        if header.kind == Kind::PulledBytes {
            (body.len() >= buffers.bytes()).then(|| buffers.fill(body))?;
            self.finish(receive, None);
        } else if body.is_empty() {
            self.finish(receive, Some(Fault::Resources));
        } else {
            let extents = Extent::read_list(body).filter(|extents| Extent::total(extents) >= buffers.bytes())?;
            self.read_extents(receive, &extents);
        }
        Some(())
    }
}
