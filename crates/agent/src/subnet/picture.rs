//! The subnet as text and as Graphviz, for `softfabric topology`.

use std::fmt::Write;

use serde::{Deserialize, Serialize};

use super::counters::Counter;
use super::forwarding::Lane;
use super::graph::Subnet;
use super::manager::Manager;
use super::port::PortState;
use super::topology::{End, Kind, Topology};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Picture {
    pub is_graphviz: bool,
    /// The two nodes between which to show the route.
    pub route: Option<(String, String)>,
}

impl Picture {
    /// As the built-in manager would bring it up.
    pub fn of(&self, topology: Topology) -> Result<String, String> {
        let mut subnet = Subnet::of(topology);
        Manager::default().sweep(&mut subnet);
        subnet.draw(self)
    }
}

impl Subnet {
    pub fn draw(&self, picture: &Picture) -> Result<String, String> {
        let route = picture.route.as_ref().map(|(from, to)| self.route_between(from, to)).transpose()?;
        Ok(match route {
            _ if picture.is_graphviz => self.graphviz(&route.unwrap_or_default()),
            Some(hops) if hops.is_empty() => "the two are one port, so packets cross no cable\n".into(),
            Some(hops) => {
                hops.iter().map(|&exit| format!("{} {}\n", self.label(exit), self.cable_line(exit))).collect()
            }
            None => self.text(),
        })
    }

    fn route_between(&self, from: &str, to: &str) -> Result<Vec<End>, String> {
        let port = |name| {
            let ends = self.ports_named(name)?.0;
            Ok::<_, String>(self.home(ends.iter().copied().find(|&end| self.is_in_service(end)).unwrap_or(ends[0])))
        };
        let (from, to) = (port(from)?, port(to)?);
        let lid = Some(self[to].address.lid).filter(|&lid| lid != 0);
        let lid = lid.ok_or_else(|| format!("{} has no LID: it {}", self.name(to), self.why_inactive(to)))?;
        self.walk(from, lid, Lane::Data)
            .map(|path| path.hops)
            .map_err(|stop| format!("a packet {}", self.explain(stop, lid)))
    }

    fn label(&self, end: End) -> String {
        format!("\"{}\"[{}] lid {}", self.node(end).info.description, end.port, self[self.home(end)].address.lid)
    }

    fn state(&self, end: End) -> String {
        match (self[end].link, self[end].state) {
            (Some(link), state) => format!("{link} {state:?}{}", self[end].degraded_to.map_or("", |_| " (degraded)")),
            (None, _) if self[end].is_pulled => "Pulled".into(),
            (None, _) => "Down".into(),
        }
    }

    fn bytes(&self, end: End) -> [u64; 2] {
        [Counter::SentWords, Counter::ReceivedWords].map(|counter| self[end].counters[counter].saturating_mul(4))
    }

    fn cable_line(&self, end: End) -> String {
        let ([sent, received], far) = (self.bytes(end), self[end].cable.unwrap_or(end));
        format!("-> {}  {}  sent {sent} B, received {received} B", self.label(far), self.state(end))
    }

    fn text(&self) -> String {
        let count = |kind| self.nodes.iter().filter(|node| node.info.kind == kind).count();
        let cables = self.all_ends().filter(|&end| self[end].cable > Some(end));
        let (cables, inactive) = cables.fold((0, 0), |(all, inactive), end| {
            (all + 1, inactive + usize::from(self[end].state != PortState::Active))
        });
        let mut text = format!(
            "switches: {}, adapters: {}, cables: {cables}, of them not active: {inactive}\n",
            count(Kind::Switch),
            count(Kind::Adapter)
        );
        for (node, index) in self.nodes.iter().zip(0..) {
            let runs_manager = self.addressed_ends(index).any(|end| self[end].is_sm);
            let remark = if node.is_dead {
                " (dead)"
            } else if runs_manager {
                " (subnet manager)"
            } else {
                ""
            };
            let _ =
                writeln!(text, "\n{:?} \"{}\" {:#018x}{remark}", node.info.kind, node.info.description, node.info.guid);
            for end in self.ends(index).filter(|&end| self[end].cable.is_some()) {
                let _ = writeln!(
                    text,
                    "  [{}] lid {} {}",
                    end.port,
                    self[self.home(end)].address.lid,
                    self.cable_line(end)
                );
            }
        }
        text
    }

    /// The cables of `route` are drawn bold.
    fn graphviz(&self, route: &[End]) -> String {
        let mut text = "graph subnet {\n".to_owned();
        for (index, node) in self.nodes.iter().enumerate() {
            let description = node.info.description.replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;");
            let lids = Vec::from_iter(self.addressed_ends(index as u32).map(|end| self[end].address.lid.to_string()))
                .join(", ");
            let (shape, colour) =
                (if node.is_switch() { "box" } else { "ellipse" }, if node.is_dead { "red" } else { "black" });
            let _ = writeln!(text, "  n{index} [label=\"{description}\\nlid {lids}\", shape={shape}, color={colour}];");
        }
        for (end, far) in self.all_ends().filter_map(|end| Some((end, self[end].cable.filter(|&far| far > end)?))) {
            let style = match self[end].state {
                _ if route.contains(&end) || route.contains(&far) => "color=blue, penwidth=3",
                PortState::Active if self[end].degraded_to.is_none() => "color=black",
                PortState::Down => "color=red, style=dashed",
                _ => "color=orange",
            };
            let traffic = match self.bytes(end) {
                [0, 0] => String::new(),
                [sent, received] => format!("\\n{sent} B out, {received} B in"),
            };
            let ends = format!("n{} -- n{} [taillabel={}, headlabel={}", end.node, far.node, end.port, far.port);
            let _ = writeln!(text, "  {ends}, label=\"{}{traffic}\", {style}];", self.state(end));
        }
        text + "}\n"
    }
}
