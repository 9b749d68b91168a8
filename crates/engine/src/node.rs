//! This process's adapter on an InfiniBand subnet: its LID, the check of a route to it, and the count of its traffic.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use agent::subnet::{MadPort, NodeName, Refusal, Station};
use agent::{Board, Client};
use sys::{Direction, Lock, Segment};
use wire::{Mtu, Qpn};

use crate::address::Reach;
use crate::arena::{Arena, process_of};
use crate::device::Device;
use crate::peer::Peer;
use crate::{Address, CompletionFlags, Port, Result, Settings, Silence};

pub struct Node {
    pub station: Station,
    board: Lock<Arc<Segment<Board>>>,
}

impl Node {
    /// Joins the fabric if the link is InfiniBand.
    pub fn get(settings: &Settings) -> Result<Option<&'static Self>> {
        if Port::get().node_name().is_none() { Ok(None) } else { Ok(Device::open(settings)?.node.as_ref()) }
    }

    pub fn open_for_mads(settings: &Settings) -> Result<MadPort> {
        Self::get(settings)?.ok_or(Refusal::NotAttached)?;
        Ok(MadPort::open(&Device::open(settings)?.agent)?)
    }

    pub(crate) fn attach(agent: &Client, name: &NodeName, arena: &Arena) -> Result<Self> {
        let station = Station { lid: agent.attach(name)?, guid: name.guid() };
        arena.published.guid.store(station.guid, Relaxed);
        arena.published.lid.store(station.lid.into(), Relaxed);
        Ok(Self { station, board: Lock::new(agent.board()) })
    }

    pub(crate) fn move_to(&self, board: Arc<Segment<Board>>) {
        *self.board.lock() = board;
    }

    /// The source LID and the flags that a receive's completion shows.
    #[inline(never)]
    pub(crate) fn origin(&self, source: Qpn, flags: CompletionFlags) -> (u16, CompletionFlags) {
        let lid = self.board.lock().traffic.station_of(process_of(source)).map_or(0, |station| station.lid);
        let has_no_grh = flags.contains(CompletionFlags::BY_LID);
        (lid, if has_no_grh { flags - CompletionFlags::BY_LID - CompletionFlags::GRH } else { flags })
    }

    #[inline(never)]
    fn count(&self, peer: &Peer, direction: Direction, bytes: u32, mtu: Mtu) {
        let (own, other) = (self.station.lid, peer.arena.published.lid.load(Relaxed) as u16);
        let (from, to) = if direction == Direction::ToPeer { (own, other) } else { (other, own) };
        self.board.lock().traffic.count(from, to, bytes, mtu.packets(bytes));
    }
}

impl Device {
    /// Adds a message that has arrived to the subnet's performance counters.
    #[inline(always)]
    pub fn count(&self, peer: &Peer, direction: Direction, bytes: u32, mtu: Mtu) {
        if let Some(node) = &self.node {
            node.count(peer, direction, bytes, mtu);
        }
    }
}

/// Whether an address whose LID is `sent` leads to the port that has the LID `actual` and this GUID.
#[inline(never)]
pub(crate) fn check_route(address: &Address, sent: u16, actual: u16, guid: u64) -> Result<(), Silence> {
    let to = address.attributes.destination;
    match address.reach {
        Reach::Multicast if sent != 0 && actual != 0 => Ok(()),
        _ if sent != actual => Err(Silence::Lid { sent, actual }),
        _ if address.attributes.is_global && to != (Station { lid: actual, guid }).gid() => Err(Silence::Gid(to)),
        _ => Ok(()),
    }
}
