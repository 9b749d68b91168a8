//! A capture file, which a process shares with the agent and with its peers on this host: they make packets for it too.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::SystemTime;

use rustix::io::Errno;
use wire::Gid;
use wire::pcapng::{self, Carrier};
use wire::roce::{Flow, Header, UDP_PORT};

use crate::cluster;

/// The first of the ports that RoCE senders use.
const SOURCE_PORT: u16 = 0xc000;

pub struct Capture {
    /// Open for appending.
    file: sys::Descriptor,
    /// Equal for two captures that share their file.
    pub identity: (u64, u64),
    is_of_cluster: bool,
}

impl Capture {
    pub fn new(file: OwnedFd) -> io::Result<Self> {
        let found = rustix::fs::fstat(&file)?;
        let identity = (found.st_dev, found.st_ino);
        let is_of_cluster =
            rustix::fs::stat(cluster::path(cluster::CAPTURE)).is_ok_and(|its| (its.st_dev, its.st_ino) == identity);
        Ok(Self { file: sys::Descriptor::new(file)?, identity, is_of_cluster })
    }

    /// Whether the host with this address writes what it sends to the same file.
    pub fn is_shared_with(&self, ip: IpAddr) -> bool {
        self.is_of_cluster && verbs::Host::with_address(ip).is_some()
    }

    /// One write for each packet, so that writers do not mix, and a killed one leaves nothing in a buffer.
    pub fn record(&self, flow: Flow, carrier: Carrier, payload: &[u8]) -> io::Result<()> {
        let mut block = Vec::with_capacity(payload.len() + 96);
        pcapng::packet(SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(), flow, carrier, payload, &mut block);
        // The raw system call, as libc's is a cancellation point.
        if rustix::io::write(&self.file, &block)? == block.len() { Ok(()) } else { Err(Errno::NOSPC.into()) }
    }

    /// Records as RoCE v2 what went another way.
    pub fn record_as_roce(&self, (from, to): (Gid, Gid), header: &Header, payload: &[u8]) -> io::Result<()> {
        let flow =
            Flow { source: SocketAddr::new(from.ip(), SOURCE_PORT), destination: SocketAddr::new(to.ip(), UDP_PORT) };
        let mut packet = vec![0; header.packet_bytes(payload.len())];
        header.emit(payload.len(), &mut packet).copy_from_slice(payload);
        flow.seal(0, &mut packet);
        self.record(flow, Carrier::Udp { identification: 0 }, &packet)
    }
}

impl AsFd for Capture {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
