//! Records an iWARP connection. The kernel does not show its TCP segments, so each MPA frame or FPDU gets one made up.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::SocketAddr;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixDatagram};
use std::sync::{Arc, Mutex};

use agent::Capture;
use sys::tcp::{Socket, Tap};
use sys::{ParentOnly, Unpoisoned};
use wire::iwarp::fpdu_bytes;
use wire::pcapng::{Carrier, MAX_PAYLOAD};
use wire::roce::Flow;

use crate::capture::report_once;

const FIN: u8 = 1;
const SYN: u8 = 1 << 1;
const PUSH: u8 = 1 << 3;
const ACK: u8 = 1 << 4;
/// An MPA frame's fixed part ends with the length of its private data.
const FRAME_HEADER: usize = 20;

struct Recorder {
    capture: Arc<Capture>,
    /// The active side comes first, here and in `halves`.
    ends: [SocketAddr; 2],
    is_active: bool,
    halves: Mutex<[Half; 2]>,
    _claim: Option<ParentOnly>,
}

#[derive(Default)]
struct Half {
    sequence: u32,
    is_past_frame: bool,
    /// The start of a unit that is not whole yet.
    partial: Vec<u8>,
}

/// Has `capture` record a socket that has just begun to connect, or has just been accepted.
pub fn tapped(socket: Socket, capture: Option<&Arc<Capture>>, peer: SocketAddr, is_active: bool) -> Socket {
    let tap = capture.filter(|capture| is_active || !capture.is_shared_with(peer.ip())).and_then(|capture| {
        let ends = if is_active { [socket.address().ok()?, peer] } else { [peer, socket.address().ok()?] };
        // Where both ends record in one file, the first to take this name writes for both.
        let mut hasher = DefaultHasher::new();
        (capture.identity, ends.map(|end| (end.ip().to_canonical(), end.port()))).hash(&mut hasher);
        let name = net::SocketAddr::from_abstract_name(format!("softfabric/capture/{:x}", hasher.finish())).ok()?;
        let _claim = match UnixDatagram::bind_addr(&name) {
            Err(error) if error.kind() == std::io::ErrorKind::AddrInUse => return None,
            claim => claim.ok().map(|claim| std::os::fd::OwnedFd::from(claim).into()),
        };
        Some(Box::new(Recorder { capture: capture.clone(), ends, is_active, halves: Mutex::default(), _claim })
            as Box<dyn Tap>)
    });
    socket.with_tap(tap)
}

impl Half {
    fn take_unit(&mut self) -> Option<Vec<u8>> {
        let length = match self.is_past_frame {
            true => fpdu_bytes(*self.partial.first_chunk()?),
            false => FRAME_HEADER + usize::from(u16::from_be_bytes(*self.partial.get(..FRAME_HEADER)?.last_chunk()?)),
        };
        self.partial.get(..length)?;
        self.is_past_frame = true;
        Some(self.partial.drain(..length).collect())
    }
}

impl Recorder {
    fn segment(&self, halves: &mut [Half; 2], side: usize, flags: u8, bytes: &[u8]) {
        let flow = Flow { source: self.ends[side], destination: self.ends[1 - side] };
        let (sequence, acknowledged) = (halves[side].sequence, halves[1 - side].sequence);
        report_once(self.capture.record(flow, Carrier::Tcp { sequence, acknowledged, flags }, bytes));
        halves[side].sequence = sequence.wrapping_add(bytes.len() as u32 + u32::from(flags & (SYN | FIN) != 0));
    }
}

impl Tap for Recorder {
    fn see(&self, is_outgoing: bool, bytes: &[u8]) {
        let (side, halves) = (usize::from(is_outgoing != self.is_active), &mut *self.halves.locked());
        halves[side].partial.extend_from_slice(bytes);
        while let Some(unit) = halves[side].take_unit() {
            if halves.iter().all(|half| half.sequence == 0) {
                [(0, SYN), (1, SYN | ACK), (0, ACK)]
                    .into_iter()
                    .for_each(|(side, flags)| self.segment(halves, side, flags, &[]));
            }
            unit.chunks(MAX_PAYLOAD).for_each(|part| self.segment(halves, side, PUSH | ACK, part));
        }
    }
}

impl Drop for Recorder {
    /// Whatever never became a whole unit may be why the connection ended.
    fn drop(&mut self) {
        let halves = &mut *self.halves.locked();
        for side in 0..2 {
            let rest = std::mem::take(&mut halves[side].partial);
            rest.chunks(MAX_PAYLOAD).for_each(|part| self.segment(halves, side, PUSH | ACK, part));
        }
        if halves[0].sequence != 0 {
            self.segment(halves, usize::from(!self.is_active), FIN | ACK, &[]);
        }
    }
}
