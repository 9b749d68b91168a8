//! This process's adapter on an InfiniBand subnet: what it knows of its ports, and where LIDs lead.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use agent::subnet::{Attachment, PortAddress};
use agent::{Client, FabricState};
use shm::{Arena, process_of, slot_of};
use sys::{Direction, Lock, PerProcess, Segment, Unpoisoned};
use verbs::{Completion, CompletionFlags};
use wire::{Mtu, Qpn};

use super::Process;
use crate::error::Result;

#[derive(Default)]
pub struct Node {
    /// The subnet's generation when the ports were last read.
    ports_read: Mutex<Option<u64>>,
    /// By port and LID.
    routes: Lock<HashMap<(u8, u16), Arc<Route>>>,
}

/// Where a LID led from a port, at one generation of the subnet.
#[derive(Clone)]
pub struct Route {
    pub port: u8,
    pub lid: u16,
    pub to: PortAddress,
    /// For a multicast LID, the GUIDs of the ports that get a copy, in order.
    pub members: Vec<u64>,
    pub mtu: Mtu,
    pub stop: Option<&'static str>,
    pub stop_on_way_back: Option<&'static str>,
    flow: Option<u16>,
    generation: Option<u64>,
    fabric_state: Arc<Segment<FabricState>>,
}

impl Route {
    #[inline(always)]
    pub fn is_current(&self) -> bool {
        self.generation == Some(self.fabric_state.subnet.generation())
    }
}

/// A failure is copied freely, so its text must last. There are only so many ports at which a packet can stop.
fn lasting(text: String) -> &'static str {
    static TEXTS: PerProcess<Mutex<HashSet<&'static str>>> = PerProcess::new();
    let mut texts = TEXTS.get().locked();
    let kept = texts.get(&*text).copied().unwrap_or_else(|| text.leak());
    texts.insert(kept);
    kept
}

impl Node {
    pub(super) fn attach(agent: &Client, attachment: &Attachment, arena: &Arena) -> Result<Self> {
        agent.attach(attachment)?;
        arena
            .published
            .port_guids
            .iter()
            .zip(&attachment.port_guids)
            .for_each(|(place, &guid)| place.store(guid, Relaxed));
        Ok(Self::default())
    }
}

impl Process {
    /// Brings its ports up to date, if the subnet has changed. An agent that does not answer leaves them as they were.
    pub fn follow_subnet(&self) -> Result<()> {
        let (Some(node), Some(attachment)) = (&self.node, &self.settings.node) else { return Ok(()) };
        let (mut read, generation) = (node.ports_read.locked(), self.fabric_state().subnet.generation());
        if read.replace(generation) != Some(generation) {
            let statuses = self.agent()?.subnet().ports(attachment.info.guid)?;
            self.ports.iter().zip(statuses).for_each(|(port, status)| port.set_status(status.into()));
        }
        Ok(())
    }

    /// Makes all that it has heard from the last agent out of date.
    pub(super) fn forget_subnet(&self, old: &FabricState) {
        old.subnet.advance();
        self.node.iter().for_each(|node| *node.ports_read.locked() = None);
    }

    /// Asks the agent, unless it has done so since the last change. Without an answer, the route stays what it was.
    #[cold]
    pub fn route(&self, port: u8, lid: u16) -> Option<Arc<Route>> {
        let routes = &self.node.as_ref()?.routes;
        let known = routes.lock().get(&(port, lid)).cloned();
        if known.as_ref().is_some_and(|route| route.is_current()) {
            return known;
        }
        let fabric_state = self.fabric_state();
        let generation = Some(fabric_state.subnet.generation());
        let (found, generation) = match (self.agent().and_then(|agent| Ok(agent.route(port, lid)?)), known) {
            (Ok(found), _) => (found, generation),
            (Err(_), Some(known)) if known.generation.is_some() => {
                let renewed = Arc::new(Route { generation, fabric_state, ..Route::clone(&known) });
                routes.lock().insert((port, lid), renewed.clone());
                return Some(renewed);
            }
            (Err(error), _) => (agent::subnet::Route { stop: Some(error.to_string()), ..Default::default() }, None),
        };
        let agent::subnet::Route { to, members, mtu, flow, stop, stop_on_way_back } = found;
        let (mtu, [stop, stop_on_way_back]) =
            (mtu.unwrap_or(Mtu::Bytes4096), [stop, stop_on_way_back].map(|text| text.map(lasting)));
        let route =
            Arc::new(Route { port, lid, to, members, mtu, stop, stop_on_way_back, flow, generation, fabric_state });
        routes.lock().insert((port, lid), route.clone());
        Some(route)
    }

    /// `None` for a process that is on no subnet, or has no such port.
    #[inline(never)]
    pub fn address_of(&self, process: usize, port: u8) -> Option<PortAddress> {
        self.fabric_state.lock().subnet.address_of(process, port)
    }

    /// The address of the port that this queue pair is on.
    pub fn address_of_qp(&self, qpn: Qpn) -> Option<PortAddress> {
        let has_more_ports = self.address_of(process_of(qpn), 2).is_some();
        let peer = has_more_ports.then(|| self.peer(process_of(qpn))).flatten();
        self.address_of(
            process_of(qpn),
            peer.and_then(|peer| Some(peer.arena.qp_record(slot_of(qpn))?.port())).unwrap_or(1),
        )
    }

    /// Gives a receive's completion the source LID and the flags that it has on a subnet.
    #[inline(always)]
    pub fn set_origin(&self, completion: &mut Completion) {
        if self.node.is_none() {
            return;
        }
        let source = self.address_of(process_of(completion.source), completion.flags.source_port());
        completion.source_lid = source.map_or(0, |address| address.lid);
        completion.flags -= CompletionFlags::SOURCE_PORT;
        if completion.flags.contains(CompletionFlags::BY_LID) {
            completion.flags -= CompletionFlags::BY_LID | CompletionFlags::GRH;
        }
    }

    /// Adds messages that have arrived to the subnet's performance counters.
    #[inline(always)]
    pub fn count(&self, route: Option<&Route>, direction: Direction, bytes: u64, packets: u32) {
        if let Some(flow) = route.and_then(|route| self.counters.flows.get(usize::from(route.flow?))) {
            flow.count(direction, bytes, packets);
        }
    }
}
