//! Records a request between queue pairs of one host as the RoCE packets that would have carried it.
//!
//! The target takes no part in a request, so the initiator writes to the target's file as well as to its own.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use agent::Capture;
use agent::subnet::Station;
use proto::message::Route;
use proto::message::transcript::{self, Line};
use sys::{Direction, Span};
use wire::roce::{Nak, Opcode, Syndrome};
use wire::{Gid, Psn, WcStatus};

use crate::address::Reach;
use crate::arena::process_of;
use crate::link::roce::{datagram_header, service_of};
use crate::link::{Halt, Stall, work};
use crate::memory::Gather;
use crate::{Attributes, Destination, Failure, Payload, QueuePair, SendRequest};

/// How much of the request under way is on record. It is written once, however often it has to be tried.
#[derive(Default)]
pub struct Recorder {
    has_request: bool,
    has_wait: bool,
    answered: u32,
}

/// One try at a request.
pub struct Scene<'a> {
    pub qp: &'a QueuePair,
    pub attributes: Attributes,
    pub request: &'a SendRequest,
    pub payload: Payload<'a>,
}

struct Audience {
    files: Vec<Arc<Capture>>,
    ends: (Gid, Gid),
}

impl Scene<'_> {
    fn audience(&self) -> Option<Audience> {
        let (device, (address, qpn)) = (
            self.qp.device,
            match self.request.destination {
                Destination::Datagram { address, qpn, .. } => (address, qpn),
                _ => (self.attributes.address, self.attributes.peer),
            },
        );
        let (mut to, is_on_wire) = (address.attributes.destination, device.wire.get().is_some());
        let mut parties = match address.reach {
            Reach::ThisHost if !device.settings.always_wire => Vec::from_iter(device.peer(process_of(qpn))),
            Reach::Multicast => device.groups.listeners(device),
            _ => return None,
        };
        if address.reach == Reach::Multicast {
            parties.retain(|peer| peer.arena.members(to).next().is_some());
        } else if let Some(peer) = parties.first().filter(|_| address.lid != 0) {
            to = Station { lid: address.lid, guid: peer.arena.published.guid.load(Relaxed) }.gid();
        }
        let mut files: Vec<_> = parties.iter().chain([&device.own]).filter_map(|peer| peer.capture.clone()).collect();
        files.sort_by_key(|file| file.identity);
        files.dedup_by_key(|file| file.identity);
        // The wire's copy of a group's datagram is in our own file already.
        let is_own = |file: &Arc<Capture>| device.own.capture.as_ref().is_some_and(|own| Arc::ptr_eq(own, file));
        files.retain(|file| !(address.reach == Reach::Multicast && is_on_wire && is_own(file)));
        (!files.is_empty()).then_some(Audience { files, ends: (address.source, to) })
    }

    /// Writes the request or, given a syndrome and a count of messages, its answer.
    fn write(&self, answer: Option<(Syndrome, u32)>) -> Option<()> {
        let (Self { qp, attributes, request, payload }, Audience { files, ends: (from, to) }) =
            (self, self.audience()?);
        let (_mark, mut local) = (qp.device.mark_own(0), Gather::default());
        local.of_request(qp, &request.operation, *payload).ok()?;
        let bytes = |offset, length: u32| {
            let mut bytes = vec![0; length as usize];
            local.copy_part(qp.device, offset, Direction::FromPeer, Span::sink(&mut bytes)).ok().map(|()| bytes)
        };
        let record = |ends, Line { mut header, offset, length }| {
            if header.opcode == Opcode::AtomicAck {
                header.original = u64::from_ne_bytes(bytes(0, 8)?.try_into().ok()?).into();
            }
            let payload = bytes(offset, length)?;
            files.iter().for_each(|file| super::note(file.record_as_roce(ends, &header, &payload)));
            Some(())
        };
        let route = Route { service: service_of(qp.transport), peer: attributes.peer, mtu: attributes.mtu };
        let (work, psn): (_, Psn) = (work(request, local.length, qp.options.signal_all), attributes.send_psn);
        match (request.destination, answer) {
            (Destination::Datagram { qpn, qkey, .. }, _) if local.length <= qp.device.port_mtu.bytes() => {
                let header = datagram_header(qp, request, (qpn, attributes.qkey_for(qkey)), psn);
                record((from, to), Line { header, offset: 0, length: local.length })
            }
            (Destination::Datagram { .. }, _) => None,
            (_, None) => transcript::request(route, work, psn).try_for_each(|line| record((from, to), line)),
            (_, Some((syndrome, msn))) => transcript::answer(Route { peer: qp.qpn, ..route }, work, psn, syndrome, msn)
                .try_for_each(|line| record((to, from), line)),
        }
    }
}

impl Recorder {
    /// Comes before the try, or the peer's reply could be on record first.
    pub fn before(&mut self, scene: &Scene<'_>) {
        if !scene.qp.device.is_port_down() && !std::mem::replace(&mut self.has_request, true) {
            scene.write(None);
        }
    }

    pub fn after(&mut self, scene: &Scene<'_>, outcome: &Result<u32, Halt>) {
        self.before(scene);
        let syndrome = match *outcome {
            Ok(_) => Some(Syndrome::Ack),
            Err(Halt::Stall(Stall::NoReceive { timer, .. })) => {
                (!std::mem::replace(&mut self.has_wait, true)).then_some(Syndrome::Rnr(timer))
            }
            Err(Halt::Fail(failure @ Failure::Refused(..))) => Some(Syndrome::Nak(match failure.status() {
                WcStatus::RemoteAccess => Nak::RemoteAccess,
                WcStatus::RemoteOperation => Nak::RemoteOperation,
                _ => Nak::InvalidRequest,
            })),
            Err(_) => None,
        };
        if !matches!(outcome, Err(Halt::Stall(_))) {
            *self = Self { answered: self.answered.wrapping_add(outcome.is_ok().into()), ..Self::default() };
        }
        if let Some(syndrome) = syndrome.filter(|_| scene.qp.transport.is_reliable()) {
            scene.write(Some((syndrome, self.answered)));
        }
    }
}
