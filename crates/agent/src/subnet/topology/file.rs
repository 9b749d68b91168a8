//! Reads what `ibnetdiscover` prints, and the shorter form that people write for ibsim:
//!
//! ```text
//! switchguid=0x2c90200000001(2c90200000001)
//! Switch 36 "S-0002c90200000001"    # "leaf" enhanced port 0 lid 4 lmc 0
//! [1] "H-0002c90300000001"[1](2c90300000002)    # "alpha mlx4_0" lid 2 4xQDR
//!
//! Hca 2 "beta"
//! [1] "S-0002c90200000001"[2] w=1
//! ```

use std::collections::{HashMap, HashSet};
use std::str::FromStr;

use super::port_list::{self, Listed};
use super::{
    BadTopology, End, Kind, Link, MAX_LIDS, MAX_NODE_PORTS, MAX_PORTS, NodeInfo, NodeSpec, PortSpec, Topology,
    parse_guid,
};
use crate::subnet::link::{Speed, WIDTHS};

const MAX_DESCRIPTION: usize = 255;
/// The headings of `ibnetdiscover -g`, and what the tools write to a terminal's stderr.
const IGNORED: [&str; 7] = ["Chassis", "Non-Chassis", "Hostname:", "ibwarn:", "src/", "libibnetdisc/", "DR path"];

type Outcome<T = ()> = Result<T, String>;

/// A cable whose far node may come later in the file.
struct Cable {
    line: usize,
    from: End,
    to: (String, u8),
    link: Option<Link>,
    /// What this end says of the other.
    far: PortSpec,
}

#[derive(Default)]
struct Reader {
    topology: Topology,
    line: usize,
    /// The lines such as `vendid=` since the last node.
    settings: HashMap<String, u64>,
    by_name: HashMap<String, u32>,
    /// The line that each node starts on.
    starts: Vec<usize>,
    cables: Vec<Cable>,
    /// How many GUIDs have been made up for adapters, and for switches.
    made_up: [u64; 2],
    ports: usize,
}

impl FromStr for Topology {
    type Err = BadTopology;

    fn from_str(text: &str) -> Result<Self, BadTopology> {
        let mut reader = Reader::default();
        let text = text
            .replace("\r\n", "\n")
            .replace(['“', '”'], "\"")
            .replace(['‘', '’'], "'")
            .replace('–', "-")
            .replace('\u{a0}', " ");
        for line in text.split(['\n', '\r']) {
            reader.line += 1;
            let line = line.trim_matches(|edge: char| edge.is_whitespace() || matches!(edge, '\u{feff}' | '\u{1a}'));
            reader.read(line).map_err(|mistake| BadTopology::Line(reader.line, mistake))?;
            if reader.ports > MAX_PORTS {
                return Err(BadTopology::TooLarge);
            }
        }
        reader.finish()
    }
}

/// Takes what stands between two marks at the start of `text`.
fn enclosed<'a>(text: &mut &'a str, open: &str, close: char) -> Option<&'a str> {
    let (inside, rest) = text.trim_start().strip_prefix(open)?.split_once(close)?;
    *text = rest;
    Some(inside)
}

/// Takes a port's number, skips its label on a chassis, and takes its GUID.
fn port_and_guid(text: &mut &str) -> Outcome<(Option<u8>, Option<u64>)> {
    let port = enclosed(text, "[", ']').map(port_number).transpose()?;
    enclosed(text, "[ext", ']');
    Ok((port, enclosed(text, "(", ')').map(hexadecimal).transpose()?))
}

fn port_number(text: &str) -> Outcome<u8> {
    let number = text.trim().parse().ok().filter(|number| (1..=MAX_NODE_PORTS).contains(number));
    number.ok_or(format!("{} stands where a port's number from 1 to {MAX_NODE_PORTS} should", quoted(text)))
}

fn hexadecimal(text: &str) -> Outcome<u64> {
    u64::from_str_radix(text.trim_start_matches("0x"), 16)
        .or(Err(format!("{} is no hexadecimal number of 64 bits", quoted(text))))
}

fn quoted(text: &str) -> String {
    format!("{:?}", String::from_iter(text.chars().take(60)))
}

/// Splits a comment into what comes before a description, the description, and what follows.
fn around_description(comment: &str) -> (&str, Option<&str>, &str) {
    let parts = comment.split_once('"').and_then(|(before, rest)| Some((before, rest.rsplit_once('"')?)));
    parts.map_or((comment, None, comment), |(before, (description, after))| (before, Some(description), after))
}

/// Reads `lid N` and `lmc N`.
fn addressed(text: &str, guid: Option<u64>) -> Outcome<PortSpec> {
    let after = |key: &str, most: usize| {
        let Some(word) = text.split_whitespace().skip_while(|&word| word != key).nth(1) else { return Ok(0) };
        // A port that no manager has reached may show the permissive LID.
        let number = word.parse().ok().map(|number| if number == 0xffff { 0 } else { number });
        number
            .filter(|&number| number <= most)
            .ok_or(format!("the {key} is {}, but must be from 0 to {most}", quoted(word)))
    };
    Ok(PortSpec {
        guid: guid.unwrap_or(0),
        lid: after("lid", MAX_LIDS)? as u16,
        lmc: after("lmc", 7)? as u8,
        cable: None,
    })
}

/// Applies ibsim's options, which are PortInfo's masks of enabled widths, speeds and extended speeds.
fn with_options(text: &str, mut link: Option<Link>) -> Outcome<Option<Link>> {
    let mut is_extended = false;
    for option in text.split_whitespace() {
        let refusal = || format!("{} is none of the options w=, s= and e= with a mask from 1 to 31", quoted(option));
        let (key, mask) = option.split_once('=').ok_or_else(refusal)?;
        let mask = mask
            .strip_prefix("0x")
            .map_or(mask.parse(), |digits| u8::from_str_radix(digits, 16))
            .map_err(|_| refusal())?;
        let fastest = |bit: fn(Speed) -> u8, most| Speed::all().rfind(|&speed| speed <= most && bit(speed) & mask != 0);
        let link = link.get_or_insert_default();
        match key {
            "w" => link.lanes = WIDTHS.into_iter().rfind(|(_, bit)| bit & mask != 0).ok_or_else(refusal)?.0,
            "s" if !is_extended => link.speed = fastest(Speed::plain_bit, Speed::Qdr).unwrap_or(Speed::Qdr),
            "e" if mask != 0 => {
                (link.speed, is_extended) = (fastest(Speed::extended_bit, Speed::Ndr).ok_or_else(refusal)?, true)
            }
            "s" | "e" | "v" => {}
            _ => return Err(refusal()),
        }
    }
    Ok(link)
}

impl PortSpec {
    /// Takes on what another mention of the port adds.
    fn learn(&mut self, other: &Self) {
        self.guid = if self.guid == 0 { other.guid } else { self.guid };
        if self.lid == 0 {
            (self.lid, self.lmc) = (other.lid, other.lmc);
        }
    }
}

impl Reader {
    fn read(&mut self, line: &str) -> Outcome {
        let (word, rest) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
        if let Some(comment) = line.strip_prefix('#') {
            let origin = comment.split_once("Initiated from node").and_then(|(_, rest)| rest.split_whitespace().next());
            self.topology.origin = self.topology.origin.or(origin.and_then(parse_guid));
            return Ok(());
        } else if line.starts_with('[') && !word.contains('@') {
            return self.read_port(line);
        } else if port_list::kind(word).is_some() && rest.contains('\'') && rest.contains(" 0x") {
            return self.read_listed(line);
        }
        let setting = line.split_once('=').map(|(key, value)| (key.trim().to_ascii_lowercase(), value.trim()));
        match (&*word.to_ascii_lowercase(), setting) {
            ("switch", _) => self.read_node(Kind::Switch, rest),
            ("ca" | "hca", _) => self.read_node(Kind::Adapter, rest),
            ("rt" | "router", _) => self.read_node(Kind::Router, rest),
            (_, Some((key, value)))
                if matches!(
                    &*key,
                    "vendid" | "devid" | "sysimgguid" | "switchguid" | "caguid" | "hcaguid" | "rtguid"
                ) =>
            {
                let key = if key.ends_with("guid") && key != "sysimgguid" { "guid".into() } else { key };
                self.settings.insert(key, hexadecimal(value.split(['(', '#', ' ', '\t']).next().unwrap_or_default())?);
                Ok(())
            }
            ("include" | "do", _) => Err(format!("ibsim's {word:?} is not read: put all nodes into one file")),
            // A copy of a terminal starts with the command, and ends with the next prompt.
            _ if line.is_empty() || line.contains("ibnetdiscover") || line.ends_with(['$', '#']) => Ok(()),
            _ if IGNORED.iter().any(|start| line.starts_with(start)) => Ok(()),
            _ => Err(format!(
                "{} is neither a node, such as Switch 36 \"leaf\", nor a port, such as [1] \"leaf\"[2]",
                quoted(line)
            )),
        }
    }

    fn add(&mut self, name: String, mut node: NodeSpec) -> Outcome<u32> {
        if let Some(&earlier) = self.by_name.get(&name) {
            return Err(format!("line {} has the node {} already", self.starts[earlier as usize], quoted(&name)));
        } else if node.info.description.len() > MAX_DESCRIPTION {
            return Err(format!("the node's description is above the limit of {MAX_DESCRIPTION} bytes"));
        }
        node.info.description = node.info.description.replace(char::is_control, " ");
        node.ports.iter_mut().for_each(|port| port.guid = 0);
        self.ports += node.ports.len();
        self.starts.push(self.line);
        let index = self.topology.add(node);
        self.by_name.insert(name, index);
        Ok(index)
    }

    fn read_node(&mut self, kind: Kind, text: &str) -> Outcome {
        let (count, mut rest) = text.split_at(text.find('"').unwrap_or(text.len()));
        let name =
            enclosed(&mut rest, "\"", '"').ok_or("a node needs its number of ports and then its name in quotes")?;
        let (ports, (_, description, after)) = (port_number(count)?, around_description(rest));
        let settings = std::mem::take(&mut self.settings);
        // These are the GUIDs that ibsim gives a node whose file has none.
        let (made_up, first, step) = match kind {
            Kind::Switch => (&mut self.made_up[1], 0x20_0000, 1),
            _ => (&mut self.made_up[0], 0x10_0000, u64::from(ports) + 1),
        };
        let in_name = parse_guid(name).filter(|_| name.len() >= 16);
        let guid = settings.get("guid").copied().or(in_name).unwrap_or(first + *made_up);
        *made_up += step;
        let mut info = NodeInfo::new(kind, guid, description.unwrap_or(name).into());
        info.system_guid = settings.get("sysimgguid").copied().unwrap_or(guid);
        info.vendor = settings.get("vendid").map_or(info.vendor, |&vendor| vendor as u32);
        info.device = settings.get("devid").map_or(info.device, |&device| device as u16);
        let node = NodeSpec { has_enhanced_port_0: after.contains("enhanced"), ..NodeSpec::new(info, ports) };
        let node = self.add(name.into(), node)?;
        if kind == Kind::Switch {
            self.topology.port(End { node, port: 0 }).learn(&addressed(after, None)?);
        }
        Ok(())
    }

    fn read_port(&mut self, mut text: &str) -> Outcome {
        let node = self.topology.nodes.len().checked_sub(1).ok_or("a port comes before any node")? as u32;
        let (port, guid) = port_and_guid(&mut text)?;
        let from = self.end(node, port.ok_or("the port's number lacks its ]")?)?;
        let name =
            enclosed(&mut text, "\"", '"').ok_or("the port needs the name of the node that it leads to, in quotes")?;
        let (far_port, far_guid) = port_and_guid(&mut text)?;
        let (options, comment) = text.split_once('#').unwrap_or((text, ""));
        let (before, description, after) = around_description(comment);
        let is_link = |word: &&str| word.starts_with(|first: char| first.is_ascii_digit()) && word.contains('x');
        // Older tools print question marks for a speed that they do not know.
        let link = |word: &str| match word.strip_suffix("???") {
            Some(width) => width.parse().map(|link| Link { speed: Link::default().speed, ..link }),
            None => word.parse(),
        };
        let link = after.split_whitespace().find(is_link).map(link).transpose().map_err(|error| error.to_string())?;
        self.topology.port(from).learn(&addressed(before, guid)?);
        let far = addressed(description.map_or("", |_| after), far_guid)?;
        let (to, link) = ((name.into(), far_port.unwrap_or(1)), with_options(options, link)?);
        self.cables.push(Cable { line: self.line, from, to, link, far });
        Ok(())
    }

    fn read_listed(&mut self, line: &str) -> Outcome {
        let (near, cable) = port_list::parse(line).ok_or("this is not a whole line of `ibnetdiscover -p`")?;
        let (from, _) = self.listed(&near)?;
        if let Some((far, link)) = cable {
            let to = (self.listed(&far)?.1, far.port);
            self.cables.push(Cable { line: self.line, from, to, link, far: PortSpec::default() });
        }
        Ok(())
    }

    /// The port and its node's name. The ports of one adapter have one description and GUIDs that follow each other.
    fn listed(&mut self, &Listed { kind, lid, port, guid, description }: &Listed<'_>) -> Outcome<(End, String)> {
        let port = port_number(&port.to_string())?;
        let first = if kind == Kind::Switch { guid } else { guid.wrapping_sub(u64::from(port) - 1) };
        let name = format!("{first:#018x} {description}");
        let node = match self.by_name.get(&name) {
            Some(&known) => known,
            None => self.add(name.clone(), NodeSpec::new(NodeInfo::new(kind, first, description.into()), 0))?,
        };
        let ports = &mut self.topology.nodes[node as usize].ports;
        self.ports += (usize::from(port) + 1).saturating_sub(ports.len());
        ports.resize(ports.len().max(usize::from(port) + 1), PortSpec::default());
        ports[if kind == Kind::Switch { 0 } else { port.into() }].learn(&addressed(&format!("lid {lid}"), Some(guid))?);
        Ok((End { node, port }, name))
    }

    fn end(&self, node: u32, port: u8) -> Outcome<End> {
        let NodeSpec { info, ports, .. } = &self.topology.nodes[node as usize];
        let missing =
            || format!("{} has no port {port}, as its last is {}", quoted(&info.description), ports.len() - 1);
        ports.get(usize::from(port)).map(|_| End { node, port }).ok_or_else(missing)
    }

    fn connect(&mut self, Cable { from, to: (name, port), link, far, .. }: &Cable) -> Outcome {
        let missing =
            || format!("the port leads to {}, which the file does not have: it may be cut short", quoted(name));
        let to = self.end(*self.by_name.get(name).ok_or_else(missing)?, *port)?;
        if to == *from {
            return Err("the port leads to itself".into());
        }
        for (end, other) in [(*from, to), (to, *from)] {
            if let Some((taken, _)) = self.topology.port(end).cable.filter(|&(taken, _)| taken != other) {
                let name = |end: End| {
                    format!("{}[{}]", quoted(&self.topology.nodes[end.node as usize].info.description), end.port)
                };
                return Err(format!("{} has a cable to {} already", name(end), name(taken)));
            }
        }
        let is_switch = self.topology.nodes[to.node as usize].info.kind == Kind::Switch;
        self.topology.port(if is_switch { End { port: 0, ..to } } else { to }).learn(far);
        let known = self.topology.port(to).cable.map(|(_, link)| link);
        self.topology.connect(*from, to, link.or(known).unwrap_or_default());
        Ok(())
    }

    fn finish(mut self) -> Result<Topology, BadTopology> {
        for cable in std::mem::take(&mut self.cables) {
            self.connect(&cable).map_err(|mistake| BadTopology::Line(cable.line, mistake))?;
        }
        let (mut nodes, mut ports) = (HashSet::new(), HashSet::new());
        for (NodeSpec { info, ports: specs, .. }, &line) in self.topology.nodes.iter_mut().zip(&self.starts) {
            let taken = |guid: u64| BadTopology::Line(line, format!("an earlier node has the GUID {guid:#018x} too"));
            nodes.insert(info.guid).then_some(()).ok_or_else(|| taken(info.guid))?;
            let is_switch = info.kind == Kind::Switch;
            // A port without a cable has no GUID in the file, so it continues the numbers of one that has.
            let known = specs.iter().zip(0..).find(|(port, _)| port.guid != 0);
            let base = known.map_or(info.guid, |(port, number)| port.guid.wrapping_sub(number));
            for (port, number) in specs.iter_mut().zip(0..) {
                match (is_switch, port.guid) {
                    (true, _) => port.guid = info.guid,
                    (false, 0) if number != 0 => port.guid = base.wrapping_add(number),
                    _ => {}
                }
                if is_switch && number == 0 || !is_switch && port.cable.is_some() {
                    ports.insert(port.guid).then_some(()).ok_or_else(|| taken(port.guid))?;
                }
            }
        }
        if ports.len() > MAX_LIDS {
            return Err(BadTopology::TooLarge);
        }
        self.topology.pick(None)?;
        Ok(self.topology)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DISCOVERED: &str = "# Initiated from node 0002c90300000010 port 0002c90300000011
Non-Chassis Nodes

vendid=0x2c9
switchguid=0x2c90200000001(2c90200000001)\t# ISR9288 Spine 1 Chip 1
Switch\t8 \"S-0002c90200000001\"\t\t# \"MF0;a \"leaf\" #1\" enhanced port 0 lid 4 lmc 0
[1][ext 7]\t\"H-0002c90300000010\"[2](2c90300000012) \t\t# \"alpha mlx4_0\" lid 16 2xFDR10

caguid=0x2c90300000010
Ca\t2 \"H-0002c90300000010\"\t\t# \"alpha mlx4_0\"
[2](2c90300000012) \t\"S-0002c90200000001\"[1][ext 7]\t\t# lid 16 lmc 2 \"MF0;a \"leaf\" #1\" lid 4 2xFDR10
";

    /// GUID, LID and cable.
    type PortSummary = (u64, u16, Option<String>);

    fn summary(text: &str) -> Vec<(String, Vec<PortSummary>)> {
        let port =
            |port: &PortSpec| (port.guid, port.lid, port.cable.map(|(end, link)| format!("{} {link}", end.port)));
        let node = |node: &NodeSpec| {
            let used = node.ports.iter().filter(|port| port.lid != 0 || port.cable.is_some());
            (node.info.description.clone(), used.map(port).collect())
        };
        text.parse::<Topology>().unwrap().nodes.iter().map(node).collect()
    }

    #[test]
    fn the_list_of_ports_gives_what_the_records_give() {
        let list =
            "SW 4 1 0x0002c90200000001 2x FDR10 - CA 16 2 0x0002c90300000012 ( 'MF0;a \"leaf\" #1' - 'alpha mlx4_0' )
                    SW 4 8 0x0002c90200000001 4x ???           'MF0;a \"leaf\" #1'";
        assert_eq!(summary(list), summary(DISCOVERED));
        assert_eq!(summary(DISCOVERED)[1].1, [(0x0002_c903_0000_0012, 16, Some("1 2xFDR10".into()))]);
    }

    #[test]
    fn a_copy_of_a_terminal_reads_as_the_clean_file() {
        let copied = format!("\u{feff}[root@a ~]# ibnetdiscover\nibwarn: [1] timeout\n{DISCOVERED}[root@a ~]# ");
        for ending in ["\r\n", "\r", "  \n\n"] {
            assert_eq!(copied.replace('\n', ending).parse::<Topology>().unwrap(), DISCOVERED.parse().unwrap());
        }
    }

    #[test]
    fn a_cable_may_be_written_at_one_end() {
        let read = summary("Switch 8 \"s\"\n[3] \"a\" w=1 s=2\nHca 2 \"a\"\nHca 1 \"b\"\n[1] \"s\"[4]");
        assert_eq!(
            read[1..],
            [
                ("a".into(), vec![(0x10_0001, 0, Some("3 1xDDR".into()))]),
                ("b".into(), vec![(0x10_0004, 0, Some("4 4xEDR".into()))])
            ]
        );
    }

    #[test]
    fn a_mistake_is_named_with_its_line() {
        for (line, complaint) in [
            ("[9] \"a\"[1]", "line 3: \"s\" has no port 9"),
            ("[1] \"b\"[1]", "line 3: the port leads to \"b\", which the file does not have"),
            ("[1] \"a\"[1]\n[2] \"a\"[1]", "line 4: \"a\"[1] has a cable to \"s\"[1] already"),
            ("[1] a[1]", "line 3: the port needs the name"),
            ("[1] \"a\"[1] # 3xEDR", "line 3: \"3xEDR\" is no width"),
            ("Hca 1 \"a\"", "line 3: line 1 has the node \"a\" already"),
            ("caguid=0x200000\nHca 1 \"b\"", "line 4: an earlier node has the GUID"),
            ("Swich 8 \"t\"", "line 3: \"Swich 8 \\\"t\\\"\" is neither"),
        ] {
            let said = format!("Hca 1 \"a\"\nSwitch 8 \"s\"\n{line}").parse::<Topology>().unwrap_err().to_string();
            assert!(said.starts_with(complaint), "{said}");
        }
    }

    #[test]
    fn a_damaged_file_is_read_or_refused() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..5000 {
            let mut bytes = DISCOVERED.as_bytes().to_vec();
            for _ in 0..3 {
                let (at, from) = (rng.usize(..bytes.len()), rng.usize(..bytes.len()));
                bytes[at] = bytes[from];
            }
            let Ok(topology) = String::from_utf8_lossy(&bytes).parse::<Topology>() else { continue };
            for (end, _) in topology.nodes.iter().flat_map(|node| &node.ports).filter_map(|port| port.cable) {
                assert!(topology.nodes[end.node as usize].ports[usize::from(end.port)].cable.is_some());
            }
        }
    }
}
