//! Divides the host's addresses among the ports of all a process's devices.

use std::net::{IpAddr, Ipv4Addr};

use sys::network::Network;

use super::state::GidEntry;
use crate::settings::Settings;

/// Which of the host's addresses one port has.
#[derive(Clone, Debug, PartialEq, Eq)]
enum Source {
    /// Those of every interface but these, which are other ports'.
    Rest(Vec<String>),
    Interface(String),
    /// None, as no interface was left for it. It has a loopback address of its own.
    Loopback,
}

#[derive(Clone, Debug)]
pub struct Share {
    source: Source,
    /// Its place among the ports of all devices, and how many those are.
    pub place: u8,
    pub count: u8,
}

impl Share {
    pub const WHOLE: Self = Self { source: Source::Rest(Vec::new()), place: 0, count: 1 };

    /// A port that names no interface gets the next free one with a carrier and an IPv4 address. The first such port also
    /// gets all that are left. `on_host` has the primary address first.
    pub fn of(settings: &Settings, number: u8, network: &Network, on_host: &[GidEntry]) -> Self {
        let ports =
            settings.devices.iter().flat_map(|it| (0..it.ports.into()).map(|port: usize| it.interfaces.get(port)));
        let mut names: Vec<Option<String>> = ports.map(Option::<&String>::cloned).collect();
        let first_unnamed = names.iter().position(Option::is_none);
        let mut free = Vec::new();
        for entry in on_host.iter().filter(|entry| entry.gid.ip().is_ipv4() && !settings.local_only) {
            let is_usable =
                network.interface(entry.interface_index).is_some_and(|it| it.has_carrier && !it.is_loopback);
            if is_usable && !names.contains(&Some(entry.interface.clone())) && !free.contains(&entry.interface) {
                free.push(entry.interface.clone());
            }
        }
        names.iter_mut().filter(|name| name.is_none()).zip(free).skip(1).for_each(|(name, free)| *name = Some(free));
        let place = settings.devices[..settings.index].iter().map(|it| it.ports).sum::<u8>() + number - 1;
        let source = match &names[usize::from(place)] {
            Some(name) => Source::Interface(name.clone()),
            None if first_unnamed == Some(place.into()) => Source::Rest(names.iter().flatten().cloned().collect()),
            None => Source::Loopback,
        };
        Self { source, place, count: names.len() as u8 }
    }

    pub fn has(&self, entry: &GidEntry) -> bool {
        match &self.source {
            Source::Rest(taken) => !taken.contains(&entry.interface),
            Source::Interface(name) => *name == entry.interface,
            Source::Loopback => false,
        }
    }

    pub fn has_no_interface(&self) -> bool {
        self.source == Source::Loopback
    }

    /// For index 1, where the port has no IPv4 address.
    pub fn loopback(&self) -> IpAddr {
        if matches!(self.source, Source::Rest(_)) { Ipv4Addr::LOCALHOST.into() } else { loopback_at(self.place) }
    }
}

pub fn loopback_at(place: u8) -> IpAddr {
    Ipv4Addr::new(127, 0, 0, place + 1).into()
}

/// Stands for the hardware address of a fabric that has an address of its own, and so is a host of its own. It is marked as
/// locally administered, and holds all of an IPv4 address.
pub fn mac_of(ip: IpAddr) -> [u8; 6] {
    let mut mac = [0x06, 0, 0, 0, 0, 0];
    let octets = wire::Gid::from(ip).0;
    octets
        .iter()
        .rev()
        .enumerate()
        .for_each(|(index, octet)| mac[5 - index % 5] ^= if ip.is_ipv4() && index > 3 { 0 } else { *octet });
    mac
}

/// The host's hardware address as an EUI-64, in whose filler each further port counts down.
pub fn guid_at(mac: [u8; 6], place: u8) -> [u8; 8] {
    [mac[0] ^ 2, mac[1], mac[2], 0xff, 0xfe - place, mac[3], mac[4], mac[5]]
}

pub fn link_local_at(mac: [u8; 6], place: u8) -> IpAddr {
    IpAddr::from((0xfe80 << 112 | u128::from(u64::from_be_bytes(guid_at(mac, place)))).to_be_bytes())
}
