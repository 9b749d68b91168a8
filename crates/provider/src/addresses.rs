//! Address vectors, and the numbers by which a domain knows its peers.

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;

use crate::flags::ADDR_NOTAVAIL;
use crate::limits::MAX_ADDRESSES;
use crate::{Domain, Error, Result};

/// A peer's number within the domain. It is independent of address vectors, so a message can arrive before the program
/// has inserted its source.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Peer(pub u32);

impl Peer {
    /// The other end of a connected endpoint.
    pub const CONNECTED: Self = Self(0);
}

#[derive(Default)]
pub(crate) struct Peers {
    numbers: HashMap<SocketAddr, Peer>,
    names: Vec<SocketAddr>,
}

impl Peers {
    pub fn intern(&mut self, name: SocketAddr) -> Result<Peer> {
        if let Some(&known) = self.numbers.get(&name) {
            return Ok(known);
        }
        Error::room_for("peers in one domain", self.names.len() + 1, MAX_ADDRESSES)?;
        let peer = Peer(self.names.len() as u32);
        self.names.push(name);
        self.numbers.insert(name, peer);
        Ok(peer)
    }

    pub fn name(&self, peer: Peer) -> SocketAddr {
        self.names[peer.0 as usize]
    }
}

/// An address vector. `FI_AV_MAP` is implemented as `FI_AV_TABLE`, so an `fi_addr_t` is always an index.
#[derive(Default)]
pub(crate) struct AddressTable {
    peers: Vec<Option<Peer>>,
    /// Free indexes, of which the lowest is reused first.
    free: BTreeSet<u64>,
    /// Each peer's `fi_addr_t`. A peer that was inserted twice has its lowest.
    addresses: Vec<u64>,
    /// Whether any peer was ever inserted twice. If so, a removal must search for the peer's other entries.
    has_had_repeats: bool,
    pub users: usize,
}

impl AddressTable {
    #[inline(always)]
    pub fn peer(&self, address: u64) -> Result<Peer> {
        match self.peers.get(address as usize) {
            Some(&Some(peer)) => Ok(peer),
            _ => Err(Error::NoAddress(address)),
        }
    }

    #[inline(always)]
    pub fn address(&self, peer: Peer) -> u64 {
        self.addresses.get(peer.0 as usize).copied().unwrap_or(ADDR_NOTAVAIL)
    }

    fn insert(&mut self, peer: Peer) -> Result<u64> {
        Error::room_for("addresses in one vector", self.peers.len() - self.free.len() + 1, MAX_ADDRESSES)?;
        let address = self.free.pop_first().unwrap_or_else(|| {
            self.peers.push(None);
            self.peers.len() as u64 - 1
        });
        self.peers[address as usize] = Some(peer);
        self.has_had_repeats |= self.address(peer) != ADDR_NOTAVAIL;
        self.addresses.resize(self.addresses.len().max(peer.0 as usize + 1), ADDR_NOTAVAIL);
        self.addresses[peer.0 as usize] = self.address(peer).min(address);
        Ok(address)
    }

    fn remove(&mut self, address: u64) -> Result<()> {
        let peer = self.peer(address)?;
        self.peers[address as usize] = None;
        self.free.insert(address);
        let other = self.has_had_repeats.then(|| self.peers.iter().position(|&entry| entry == Some(peer))).flatten();
        self.addresses[peer.0 as usize] = other.map_or(ADDR_NOTAVAIL, |index| index as u64);
        Ok(())
    }
}

pub struct AddressVector {
    pub(crate) domain: Domain,
    pub(crate) key: usize,
}

impl AddressVector {
    pub fn new(domain: &Domain) -> Self {
        Self { domain: domain.clone(), key: domain.lock().tables.insert(AddressTable::default()) }
    }

    pub fn insert(&self, name: SocketAddr) -> Result<u64> {
        if name.port() == 0 || name.ip().is_unspecified() || name.ip().is_multicast() {
            return Err(Error::rule("a peer's address needs a host and a port, as fi_getname gives them"));
        }
        let state = &mut *self.domain.lock();
        state.tables[self.key].insert(state.peers.intern((name.ip(), name.port()).into())?)
    }

    pub fn remove(&self, address: u64) -> Result<()> {
        self.domain.lock().tables[self.key].remove(address)
    }

    pub fn look_up(&self, address: u64) -> Result<SocketAddr> {
        let state = self.domain.lock();
        Ok(state.peers.name(state.tables[self.key].peer(address)?))
    }

    pub fn close(&self) -> Result<()> {
        let mut state = self.domain.lock();
        Error::unused("address vector", state.tables[self.key].users, "endpoints")?;
        state.tables.remove(self.key);
        Ok(())
    }
}
