//! Records RoCE packets as they leave and arrive.

use std::io;
use std::sync::Arc;

use agent::Capture;
use shm::process_of;
use wire::Qpn;
use wire::pcapng::Carrier;
use wire::roce::Flow;

use crate::capture::report_once;
use crate::link::roce::{PacketSink, Path};

struct Recorded {
    inner: Box<dyn PacketSink>,
    file: Arc<Capture>,
}

impl PacketSink for Recorded {
    fn send(&self, flow: Flow, packet: &[u8]) -> io::Result<()> {
        record(&self.file, flow, packet);
        self.inner.send(flow, packet)
    }
}

pub fn record(file: &Capture, flow: Flow, packet: &[u8]) {
    report_once(file.record(flow, Carrier::Udp { identification: flow.verify(packet).unwrap_or(0) }, packet));
}

/// Has a path to this queue pair record its packets, unless the receiver writes them to the same file itself.
pub fn wrap(path: &mut Path, to: Qpn) {
    let process = &path.endpoint.process;
    let Some(file) = process.own.capture.clone() else { return };
    let receiver = process.is_local(path.to.ip().into()).then(|| process.peer(process_of(to))).flatten();
    if receiver.and_then(|peer| peer.capture.clone()).is_none_or(|its| !Arc::ptr_eq(&its, &file)) {
        path.wrap(|inner| Box::new(Recorded { inner, file }));
    }
}
