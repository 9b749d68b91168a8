//! Gathers packets for one destination into runs that each take one system call.

use std::cell::RefCell;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::io::Errno;
use sys::udp::{MAX_RUN_BYTES, MAX_RUN_DATAGRAMS, Outlet};
use wire::roce::{Flow, Header};

use super::tap::Tap;
use crate::device::Device;
use crate::report;

/// Cleared for good once an interface or a sandbox refuses a run.
static KERNEL_SEGMENTS: AtomicBool = AtomicBool::new(true);

thread_local! {
    static SPARE: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

/// The way to one peer.
pub struct Path {
    pub outlet: Arc<Outlet>,
    pub to: SocketAddr,
    pub device: &'static Device,
    pub tap: Option<Box<Tap>>,
}

/// Sends what is left in it when dropped. A packet that the kernel refuses counts as lost.
pub struct Batch<'a> {
    path: &'a Path,
    bytes: Vec<u8>,
    used: usize,
    /// The size of all packets but perhaps the last.
    each: usize,
    count: usize,
}

impl<'a> Batch<'a> {
    pub fn new(path: &'a Path) -> Self {
        Self { path, bytes: Vec::new(), used: 0, each: 0, count: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// Adds a packet, whose payload `fill` writes.
    #[inline]
    pub fn push<E>(
        &mut self,
        header: &Header,
        payload: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let size = header.packet_bytes(payload);
        let joins = size <= self.each && self.used == self.count * self.each && self.count < MAX_RUN_DATAGRAMS;
        if !joins || self.used + size > MAX_RUN_BYTES || !KERNEL_SEGMENTS.load(Relaxed) {
            self.start_run(size);
        }
        let packet = &mut self.bytes[self.used..][..size];
        fill(header.emit(payload, packet))?;
        Flow { source: self.path.outlet.address, destination: self.path.to }.seal(self.count as u16, packet);
        (self.used, self.count) = (self.used + size, self.count + 1);
        Ok(())
    }

    fn start_run(&mut self, each: usize) {
        self.send();
        self.each = each;
        if self.bytes.is_empty() {
            self.bytes = SPARE.try_with(RefCell::take).unwrap_or_default();
            self.bytes.resize(MAX_RUN_BYTES, 0);
        }
    }

    fn send(&mut self) {
        let (used, count) = (std::mem::take(&mut self.used), std::mem::take(&mut self.count));
        if count == 0 || self.path.device.is_port_down() {
            return;
        }
        let sent = match &self.path.tap {
            None => self.path.outlet.send(self.path.to, &self.bytes[..used], self.each),
            Some(tap) => tap.send(self.path, &mut self.bytes[..used], self.each),
        };
        let Err(error) = sent else { return };
        match Errno::from_io_error(&error) {
            Some(Errno::IO | Errno::INVAL | Errno::NOPROTOOPT) if count > 1 => KERNEL_SEGMENTS.store(false, Relaxed),
            // A full queue, a signal or a firewall: the same as a loss further on.
            Some(Errno::AGAIN | Errno::NOBUFS | Errno::INTR | Errno::PERM) => {}
            Some(Errno::MSGSIZE) => report(
                "wire",
                format_args!(
                    "packets of {} B are too long for the path to {}: lower path_mtu",
                    self.each,
                    self.path.to.ip()
                ),
            ),
            _ => report(
                "wire",
                format_args!("cannot send from {} to {}: {error}", self.path.outlet.address.ip(), self.path.to.ip()),
            ),
        }
    }
}

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        self.send();
        if !self.bytes.is_empty() {
            let _ = SPARE.try_with(|spare| spare.replace(std::mem::take(&mut self.bytes)));
        }
    }
}
