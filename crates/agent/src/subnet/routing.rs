//! The built-in manager's forwarding tables: shortest paths, spread over the cables that tie.
//!
//! Whole tables would take room and time as switches times LIDs. So this keeps a copy of the links between switches, and finds the
//! distances to a switch when a packet first goes there.

use std::cell::OnceCell;
use std::collections::VecDeque;

#[derive(Default)]
pub(super) struct Routing {
    /// By node, its index among the switches.
    pub switches: Vec<Option<u16>>,
    /// By switch, each port that leads to another, and that switch.
    pub links: Vec<Vec<(u8, u16)>>,
    /// By LID, the last switch on the way there and its port.
    pub targets: Vec<Option<(u16, u8)>>,
    /// By the switch that they lead to.
    distances: OnceCell<Vec<OnceCell<Vec<u16>>>>,
}

impl Routing {
    fn distances_to(&self, target: u16) -> &[u16] {
        self.distances.get_or_init(|| vec![OnceCell::new(); self.links.len()])[usize::from(target)].get_or_init(|| {
            let (mut distances, mut queue) = (vec![u16::MAX; self.links.len()], VecDeque::from([usize::from(target)]));
            distances[usize::from(target)] = 0;
            while let Some(switch) = queue.pop_front() {
                for next in self.links[switch].iter().map(|&(_, next)| usize::from(next)) {
                    if distances[next] == u16::MAX {
                        distances[next] = distances[switch] + 1;
                        queue.push_back(next);
                    }
                }
            }
            distances
        })
    }

    pub fn exit(&self, node: u32, lid: u16) -> Option<u8> {
        let (switch, (target, port)) = ((*self.switches.get(node as usize)?)?, (*self.targets.get(usize::from(lid))?)?);
        if switch == target {
            return Some(port);
        }
        let (distances, lid) = (self.distances_to(target), usize::from(lid));
        let distance = distances[usize::from(switch)];
        let mut closer =
            self.links[usize::from(switch)].iter().filter(|&&(_, next)| distances[usize::from(next)] < distance);
        // The distance makes each level of a fat tree choose by other digits of the LID.
        let count = closer.clone().count();
        closer.nth((lid + lid.checked_div(count)? * usize::from(distance)) % count).map(|&(port, _)| port)
    }
}
