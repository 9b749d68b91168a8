//! Stands between a path and its socket where packets are recorded, or lost, doubled and reordered on purpose.

use std::io;
use std::sync::Arc;

use agent::Capture;
use sys::Lock;
use wire::Qpn;
use wire::pcapng::Carrier;
use wire::roce::Flow;

use super::batch::Path;
use crate::arena::process_of;
use crate::device::Device;
use crate::{Port, capture};

pub struct Tap {
    capture: Option<Arc<Capture>>,
    /// The dice, and a packet that waits for the next to overtake it.
    impairment: Option<Lock<(fastrand::Rng, Option<Vec<u8>>)>>,
}

impl Tap {
    /// `impaired` is the sender, if it is a connection. A datagram's fate is settled in its send queue.
    pub fn new(device: &Device, (address, to): (std::net::IpAddr, Qpn), impaired: Option<Qpn>) -> Option<Box<Self>> {
        // A receiver that records in the same file writes the packet there itself.
        let is_shared = |own: &Arc<Capture>| {
            Port::get().is_local(address.into())
                && device
                    .peer(process_of(to))
                    .is_some_and(|peer| peer.capture.as_ref().is_some_and(|its| Arc::ptr_eq(its, own)))
        };
        let capture = device.own.capture.as_ref().filter(|own| !is_shared(own)).cloned();
        let impaired = impaired.filter(|_| device.injector.faults.is_random());
        let impairment = impaired.map(|qpn| Lock::new((device.injector.dice(qpn), None)));
        (capture.is_some() || impairment.is_some()).then(|| Box::new(Self { capture, impairment }))
    }

    /// Sends a run of packets one by one.
    #[inline(never)]
    pub fn send(&self, path: &Path, run: &mut [u8], each: usize) -> io::Result<()> {
        let (flow, faults) = (Flow { source: path.outlet.address, destination: path.to }, &path.device.injector.faults);
        let send = |packet: &[u8]| {
            self.capture
                .iter()
                .for_each(|file| capture::note(file.record(flow, Carrier::Udp { identification: 0 }, packet)));
            path.outlet.send(path.to, packet, packet.len())
        };
        run.chunks_mut(each).try_for_each(|packet| {
            flow.seal(0, packet);
            let Some(impairment) = &self.impairment else { return send(packet) };
            let (dice, overtaken) = &mut *impairment.lock();
            let [is_lost, is_doubled, is_late] =
                [faults.loss, faults.duplicate, faults.reorder].map(|chance| chance.strikes(dice));
            if is_lost {
                return Ok(());
            } else if is_late && overtaken.is_none() {
                *overtaken = Some(packet.to_vec());
                return Ok(());
            }
            (0..=u8::from(is_doubled)).try_for_each(|_| send(packet))?;
            overtaken.take().map_or(Ok(()), |late| send(&late))
        })
    }
}
