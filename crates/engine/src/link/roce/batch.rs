//! Gathers packets for one destination into runs that each take one system call.

use std::cell::RefCell;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::Errno;
use sys::udp::{IpFields, MAX_RUN_BYTES, MAX_RUN_DATAGRAMS, SendSocket};
use wire::Qpn;
use wire::roce::{Flow, Header, cnp};

use super::Endpoint;
use super::outlets::Outlet;
use crate::report::report;

sys::per_thread! {
    static SPARE: Vec<u8> = Vec::new();
}

/// The way to one peer.
pub struct Path {
    pub endpoint: Arc<Endpoint>,
    pub(super) port: Arc<crate::port::Port>,
    pub(super) outlet: Arc<Outlet>,
    pub to: SocketAddr,
    pub(super) fields: IpFields,
    /// If present, packets go through it one by one.
    pub(super) sink: Option<Box<dyn PacketSink>>,
}

/// Takes packets on their way out: the socket, or a wrapper of it.
pub trait PacketSink: Send + Sync {
    fn send(&self, flow: Flow, packet: &[u8]) -> io::Result<()>;
}

impl PacketSink for (Arc<SendSocket>, IpFields) {
    fn send(&self, flow: Flow, packet: &[u8]) -> io::Result<()> {
        self.0.send(flow.destination, self.1, packet, packet.len())
    }
}

impl Path {
    pub fn wrap(&mut self, wrapper: impl FnOnce(Box<dyn PacketSink>) -> Box<dyn PacketSink>) {
        self.sink =
            Some(wrapper(self.sink.take().unwrap_or_else(|| Box::new((self.outlet.socket.clone(), self.fields)))));
    }

    /// Tells the peer's queue pair that its packets have met congestion. If this one is lost, the next mark brings another.
    pub(super) fn send_cnp(&self, peer: Qpn) {
        let mut packet = cnp::emit(peer);
        self.flow().seal(0, &mut packet);
        let _ = match &self.sink {
            None => self.outlet.socket.send(self.to, self.fields, &packet, packet.len()),
            Some(sink) => sink.send(self.flow(), &packet),
        };
    }

    fn send_singly(&self, sink: &dyn PacketSink, run: &mut [u8], each: usize) -> io::Result<()> {
        run.chunks_mut(each).try_for_each(|packet| {
            self.flow().seal(0, packet);
            sink.send(self.flow(), packet)
        })
    }

    fn flow(&self) -> Flow {
        Flow { source: self.outlet.socket.address, destination: self.to }
    }
}

fn refuses_runs(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::IO | Errno::INVAL | Errno::NOPROTOOPT))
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
        if !joins || self.used + size > MAX_RUN_BYTES || !self.path.endpoint.kernel_segments.load(Relaxed) {
            self.start_run(size);
        }
        let packet = &mut self.bytes[self.used..][..size];
        fill(header.emit(payload, packet))?;
        self.path.flow().seal(self.count as u16, packet);
        (self.used, self.count) = (self.used + size, self.count + 1);
        Ok(())
    }

    fn start_run(&mut self, each: usize) {
        self.send();
        self.each = each;
        if self.bytes.is_empty() {
            self.bytes = SPARE.with(RefCell::take);
            self.bytes.resize(MAX_RUN_BYTES, 0);
        }
    }

    fn send(&mut self) {
        let (used, count) = (std::mem::take(&mut self.used), std::mem::take(&mut self.count));
        if count == 0 || self.path.endpoint.process.arena.is_port_down(self.path.port.number) {
            return;
        }
        let (path, run, each) = (self.path, &mut self.bytes[..used], self.each);
        let sent = match &path.sink {
            None => match path.outlet.socket.send(path.to, path.fields, run, each) {
                Err(error) if count > 1 && refuses_runs(&error) => {
                    path.endpoint.kernel_segments.store(false, Relaxed);
                    path.send_singly(&(path.outlet.socket.clone(), path.fields), run, each)
                }
                sent => sent,
            },
            Some(sink) => path.send_singly(&**sink, run, each),
        };
        let Err(error) = sent else { return };
        match Errno::from_io_error(&error) {
            // A full queue, a signal or a firewall: the same as a loss further on.
            Some(Errno::AGAIN | Errno::NOBUFS | Errno::INTR | Errno::PERM) => {}
            // The interface is down, which the port's event has said.
            Some(Errno::NETUNREACH | Errno::NETDOWN) if self.path.port.is_down() => {}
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
                format_args!(
                    "cannot send from {} to {}: {error}",
                    self.path.outlet.socket.address.ip(),
                    self.path.to.ip()
                ),
            ),
        }
    }
}

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        self.send();
        if !self.bytes.is_empty() {
            SPARE.with(|spare| spare.replace(std::mem::take(&mut self.bytes)));
        }
    }
}
