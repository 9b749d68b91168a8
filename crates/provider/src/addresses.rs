//! Address vectors, and the numbers by which a domain knows its peers.

use std::collections::{BTreeSet, HashMap};
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};

use crate::flags::ADDR_NOTAVAIL;
use crate::limits::MAX_ADDRESSES;
use crate::{Domain, EndpointHandle, Error, Event, EventFailure, EventQueue, Fault, Result};

/// A peer's number within the domain. It is independent of address vectors, so a message can arrive before the program
/// has inserted its source.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Peer(pub u32);

impl Peer {
    /// The other end of a connected endpoint.
    pub const CONNECTED: Self = Self(0);
}

#[derive(Default)]
pub(crate) struct Peers {
    /// By address and receive context. Context 0 stands for the endpoint as a whole too.
    numbers: HashMap<(SocketAddr, u16), Peer>,
    names: Vec<(SocketAddr, u16)>,
    /// For each other address of a peer that listens on several, the one that the peer calls itself by.
    identities: HashMap<Peer, Peer>,
    aliases: HashMap<Peer, Vec<Peer>>,
    /// The interfaces that the program has given for link-local addresses. A peer's own name for itself has none.
    scopes: HashMap<SocketAddr, u32>,
}

impl Peers {
    pub fn intern(&mut self, name: SocketAddr) -> Result<Peer> {
        self.intern_context((name, 0))
    }

    fn intern_context(&mut self, name: (SocketAddr, u16)) -> Result<Peer> {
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
        self.names[peer.0 as usize].0
    }

    /// Its name, with the interface through which it is reached.
    pub fn scoped_name(&self, peer: Peer) -> SocketAddr {
        let mut name = self.name(peer);
        if let (Some(&scope), SocketAddr::V6(name)) = (self.scopes.get(&name), &mut name) {
            name.set_scope_id(scope);
        }
        name
    }

    pub fn context(&self, peer: Peer) -> u16 {
        self.names[peer.0 as usize].1
    }

    #[inline(always)]
    pub fn identity(&self, peer: Peer) -> Peer {
        if self.identities.is_empty() { peer } else { *self.identities.get(&peer).unwrap_or(&peer) }
    }

    /// An endpoint has called itself by this address, so it is no longer another's.
    pub fn forget_alias(&mut self, peer: Peer) {
        self.identities.remove(&peer);
    }

    /// Replaces what was known of the addresses of `identity`, whose port may have been another endpoint's before.
    pub fn set_aliases(&mut self, identity: Peer, aliases: Vec<Peer>) {
        for old in self.aliases.remove(&identity).unwrap_or_default().into_iter().chain([identity]) {
            self.identities.remove(&old);
        }
        self.identities.extend(aliases.iter().map(|&alias| (alias, identity)));
        self.aliases.extend((!aliases.is_empty()).then_some((identity, aliases)));
    }
}

/// An address vector. `FI_AV_MAP` is implemented as `FI_AV_TABLE`, so an `fi_addr_t` is always an index.
#[derive(Default)]
pub(crate) struct AddressTable {
    peers: Vec<Option<Peer>>,
    /// Each address as the program gave it, which may be mapped or have a scope.
    given: Vec<SocketAddr>,
    /// Free indexes, of which the lowest is reused first.
    free: BTreeSet<u64>,
    /// Each peer's `fi_addr_t`. A peer that was inserted twice has its lowest.
    addresses: Vec<u64>,
    /// Whether any peer was ever inserted twice. If so, a removal must search for the peer's other entries.
    has_had_repeats: bool,
    /// How many of the top bits of an `fi_addr_t` name a receive context.
    context_bits: u32,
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

    /// The peer that an address names, whichever of its receive contexts the address selects.
    #[inline(always)]
    pub fn endpoint(&self, address: u64) -> Result<Peer> {
        self.peer(address & u64::MAX >> self.context_bits)
    }

    /// The peer's receive context that an address selects.
    #[inline(always)]
    pub fn destination(&self, address: u64, peers: &mut Peers) -> Result<Peer> {
        let peer = self.endpoint(address)?;
        match address.unbounded_shr(u64::BITS - self.context_bits) {
            0 => Ok(peer),
            context => peers.intern_context((peers.name(peer), context as u16)),
        }
    }

    /// The `fi_addr_t` of a message's source, by whichever of its addresses the program knows it.
    #[inline(always)]
    pub fn source(&self, peer: Peer, peers: &Peers) -> u64 {
        match self.address(peer) {
            ADDR_NOTAVAIL if !peers.aliases.is_empty() => {
                let aliases = peers.aliases.get(&peer).into_iter().flatten();
                aliases.map(|&alias| self.address(alias)).min().unwrap_or(ADDR_NOTAVAIL)
            }
            address => address,
        }
    }

    #[inline(always)]
    fn address(&self, peer: Peer) -> u64 {
        self.addresses.get(peer.0 as usize).copied().unwrap_or(ADDR_NOTAVAIL)
    }

    fn insert(&mut self, peer: Peer, given: SocketAddr) -> Result<u64> {
        Error::room_for("addresses in one vector", self.peers.len() - self.free.len() + 1, MAX_ADDRESSES)?;
        let address = self.free.pop_first().unwrap_or_else(|| {
            self.peers.push(None);
            self.given.push(given);
            self.peers.len() as u64 - 1
        });
        (self.peers[address as usize], self.given[address as usize]) = (Some(peer), given);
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
    /// It was opened with `FI_EVENT`. Insertions still end before they return, but report through the event queue.
    pub is_asynchronous: bool,
    events: OnceLock<(Arc<EventQueue>, EndpointHandle)>,
}

impl AddressVector {
    pub fn new(domain: &Domain, context_bits: i32, is_asynchronous: bool) -> Result<Self> {
        let context_bits = u32::try_from(context_bits).ok().filter(|&bits| bits <= u16::BITS);
        let context_bits = context_bits.ok_or(Error::rule("rx_ctx_bits must be from 0 to 16"))?;
        let table = AddressTable { context_bits, ..AddressTable::default() };
        Ok(Self {
            domain: domain.clone(),
            key: domain.lock().tables.insert(table),
            is_asynchronous,
            events: OnceLock::new(),
        })
    }

    pub fn bind_events(&self, events: &Arc<EventQueue>, handle: EndpointHandle) -> Result<()> {
        self.events
            .set((events.clone(), handle))
            .map_err(|_| Error::rule("the address vector has an event queue already"))
    }

    /// Reports an insertion that succeeded for `count` addresses, and failed for those at the indexes `failed`.
    pub fn report(&self, context: usize, count: u64, failed: &[u64]) -> Result<()> {
        let &(ref events, vector) = self.events.get().ok_or(Error::NoEventQueue)?;
        for &index in failed {
            let insertion = Some((context, index));
            events.push(Err(EventFailure { endpoint: vector, fault: Fault::BadAddress, data: Vec::new(), insertion }));
        }
        events.push(Ok(Event::Inserted { vector, context, count }));
        Ok(())
    }

    pub fn check_ready(&self) -> Result<()> {
        if self.is_asynchronous && self.events.get().is_none() { Err(Error::NoEventQueue) } else { Ok(()) }
    }

    pub fn insert(&self, name: SocketAddr) -> Result<u64> {
        let plain = SocketAddr::new(name.ip().to_canonical(), name.port());
        if plain.port() == 0 || plain.ip().is_unspecified() || plain.ip().is_multicast() {
            return Err(Error::rule("a peer's address needs a host and a port, as fi_getname gives them"));
        }
        let state = &mut *self.domain.lock();
        let address = state.tables[self.key].insert(state.peers.intern(plain)?, name)?;
        if let SocketAddr::V6(name) = name
            && name.scope_id() != 0
        {
            state.peers.scopes.insert(plain, name.scope_id());
        }
        Ok(address)
    }

    pub fn remove(&self, address: u64) -> Result<()> {
        self.domain.lock().tables[self.key].remove(address)
    }

    pub fn look_up(&self, address: u64) -> Result<SocketAddr> {
        let state = self.domain.lock();
        let table = &state.tables[self.key];
        table.endpoint(address).map(|_| table.given[(address & u64::MAX >> table.context_bits) as usize])
    }

    pub fn close(&self) -> Result<()> {
        let mut state = self.domain.lock();
        Error::unused("address vector", state.tables[self.key].users, "endpoints")?;
        state.tables.remove(self.key);
        self.events.get().into_iter().for_each(|(events, handle)| events.forget(*handle));
        Ok(())
    }
}
