//! Gives processes their routes, and turns what they have sent on each into the counters of the ports on its way.

use std::collections::HashMap;
use std::sync::Arc;

use sys::Segment;
use wire::mad::attributes::FIRST_MULTICAST_LID;

use super::calls::Route;
use super::counters::Counter;
use super::forwarding::Lane;
use super::graph::Subnet;
use super::shared::MAX_FLOWS;
use super::topology::End;
use crate::SharedCounters;

#[derive(Default)]
struct Granted {
    /// The ports by which packets leave their nodes, out and back.
    hops: [Vec<End>; 2],
    /// How much of the flow is in the ports' counters.
    counted: [[u64; 2]; 2],
}

struct Sender {
    counters: Arc<Segment<SharedCounters>>,
    /// The index of each flow, by the port that it starts at and the LID that it leads to.
    indexes: HashMap<(End, u16), usize>,
    flows: Vec<Granted>,
}

impl Sender {
    fn collect(&mut self, subnet: &mut Subnet, index: usize) {
        let (Granted { hops, counted }, now) = (&mut self.flows[index], self.counters.flows[index].read());
        for ((hops, before), now) in
            hops.iter().zip(std::mem::replace(counted, now)).zip(now).filter(|((_, before), now)| before != now)
        {
            let [words, packets] = [0, 1].map(|kind| now[kind].wrapping_sub(before[kind]));
            for &exit in hops {
                let sent = [(exit, Counter::SentWords, words), (exit, Counter::SentPackets, packets)];
                let received = subnet[exit]
                    .cable
                    .map(|far| [(far, Counter::ReceivedWords, words), (far, Counter::ReceivedPackets, packets)]);
                for (end, counter, amount) in sent.into_iter().chain(received.into_iter().flatten()) {
                    subnet[end].counters[counter] = subnet[end].counters[counter].saturating_add(amount);
                }
            }
        }
    }
}

/// By process. It has those that have asked for a route.
#[derive(Default)]
pub(super) struct Traffic(HashMap<usize, Sender>);

impl Traffic {
    pub fn senders(&self) -> impl Iterator<Item = usize> {
        self.0.keys().copied()
    }

    /// Brings the ports' counters up to date.
    pub fn collect(&mut self, subnet: &mut Subnet) {
        self.0.values_mut().for_each(|sender| (0..sender.flows.len()).for_each(|index| sender.collect(subnet, index)));
    }

    pub fn handle_leave(&mut self, subnet: &mut Subnet, process: usize) {
        if let Some(mut sender) = self.0.remove(&process) {
            (0..sender.flows.len()).for_each(|index| sender.collect(subnet, index));
        }
    }

    pub fn route(
        &mut self,
        subnet: &mut Subnet,
        (process, counters): (usize, &Arc<Segment<SharedCounters>>),
        (from, lid): (End, u16),
    ) -> Route {
        let (mut route, hops) = find(subnet, from, lid);
        let new = || Sender { counters: counters.clone(), indexes: HashMap::new(), flows: Vec::new() };
        let sender = self.0.entry(process).or_insert_with(new);
        if route.stop.is_none() && sender.flows.len() < MAX_FLOWS && !sender.indexes.contains_key(&(from, lid)) {
            sender.indexes.insert((from, lid), sender.flows.len());
            sender.flows.push(Granted::default());
        }
        if let Some(&index) = sender.indexes.get(&(from, lid)) {
            sender.collect(subnet, index);
            // Requests that were under way when a route broke count on the way that they took.
            if route.stop.is_none() {
                sender.flows[index].hops = hops;
            }
            route.flow = Some(index as u16);
        }
        route
    }
}

fn find(subnet: &mut Subnet, from: End, lid: u16) -> (Route, [Vec<End>; 2]) {
    let (mut route, mut hops) = (Route::default(), [Vec::new(), Vec::new()]);
    let outcome = if lid >= FIRST_MULTICAST_LID {
        subnet.spread(from, lid).map(|(out, members)| {
            (hops[0], route.members) = (out, members.into_iter().map(|end| subnet[end].address.guid).collect());
            route.members.sort_unstable();
        })
    } else {
        subnet.walk(from, lid, Lane::Data).map(|path| {
            let (to, own_lid) = (subnet.home(path.arrival), subnet[from].address.lid);
            (hops[0], route.to) = (path.hops, subnet[to].address);
            match subnet.walk(to, own_lid, Lane::Data) {
                Ok(back) => hops[1] = back.hops,
                Err(stop) => route.stop_on_way_back = Some(format!("its answer {}", subnet.explain(stop, own_lid))),
            }
        })
    };
    if let Err(stop) = outcome {
        subnet.count_stop(stop);
        route.stop = Some(format!("the packet {}", subnet.explain(stop, lid)));
    }
    route.mtu = hops[0].iter().map(|&exit| subnet[exit].mtu()).min();
    (route, hops)
}
