//! The sockets by which packets leave, and what the connections to one process share.
//!
//! A receiver's kernel merges the packets of one source port, and steers them together. So no two processes of a host get
//! packets from the same socket of ours. Different hosts do.

use std::collections::HashMap;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use proto::rc::Budget;
use sys::Lock;
use sys::udp::SendSocket;
use wire::Qpn;

/// For each source address. Further processes of one host share them, as they do at the limit of descriptors.
const MAX_SOCKETS: usize = 256;
/// A socket goes to another process after this many nanoseconds without a packet, by when the last has long left every queue.
const IDLE_TIME: u64 = 5_000_000_000;
/// Hosts that are no longer addressed are forgotten whenever this many more have come.
const HOSTS_PER_SWEEP: usize = 1024;

/// The way to one process.
pub struct Outlet {
    pub socket: Arc<SendSocket>,
    pub budget: Lock<Budget<Qpn>>,
}

struct Entry {
    process: usize,
    outlet: Arc<Outlet>,
    used_at: u64,
}

impl Entry {
    fn is_idle(&self, now: u64) -> bool {
        Arc::strong_count(&self.outlet) == 1 && now - self.used_at > IDLE_TIME
    }
}

#[derive(Default)]
struct Source {
    sockets: Vec<Arc<SendSocket>>,
    /// The processes of each host, at the indexes of their sockets.
    hosts: HashMap<IpAddr, Vec<Entry>>,
}

/// By source address and its interface.
#[derive(Default)]
pub struct Outlets(HashMap<(IpAddr, u32), Source>);

impl Outlets {
    /// The socket that packets from this address to that process already leave by.
    pub fn in_use(&self, from: IpAddr, (host, process): (IpAddr, usize)) -> Option<&SendSocket> {
        let entries =
            self.0.iter().filter(|((ip, _), _)| *ip == from).filter_map(|(_, source)| source.hosts.get(&host));
        entries.flatten().find(|entry| entry.process == process).map(|entry| &*entry.outlet.socket)
    }

    /// `is_own` says whether the host still has a source address.
    pub fn find(
        &mut self,
        from: (IpAddr, u32),
        (host, process): (IpAddr, usize),
        is_own: impl Fn(IpAddr) -> bool,
    ) -> io::Result<Arc<Outlet>> {
        if !self.0.contains_key(&from) {
            // Addresses come and go, and the sockets of those that have gone must not pile up.
            self.0.retain(|&(ip, _), _| is_own(ip));
        }
        let (Source { sockets, hosts }, now) = (self.0.entry(from).or_default(), sys::clock());
        if hosts.len() % HOSTS_PER_SWEEP == HOSTS_PER_SWEEP - 1 && !hosts.contains_key(&host) {
            hosts.retain(|_, entries| !entries.iter().all(|entry| entry.is_idle(now)));
        }
        let entries = hosts.entry(host).or_default();
        if let Some(entry) = entries.iter_mut().find(|entry| entry.process == process) {
            entry.used_at = now;
            return Ok(entry.outlet.clone());
        }
        let index = entries.iter().position(|entry| entry.is_idle(now)).unwrap_or(entries.len());
        if (sockets.len()..MAX_SOCKETS).contains(&index) {
            match SendSocket::new(from.0, from.1) {
                Err(error) if sockets.is_empty() => return Err(error),
                opened => sockets.extend(opened.map(Arc::new)),
            }
        }
        let outlet = Arc::new(Outlet { socket: sockets[index % sockets.len()].clone(), budget: Lock::default() });
        entries.splice(index..entries.len().min(index + 1), [Entry { process, outlet: outlet.clone(), used_at: now }]);
        Ok(outlet)
    }
}
