//! A cluster's network: a bridge for each rail, and a veth pair from each host to each bridge.
//!
//! Hosts have permanent neighbour entries for each other, as the kernel's limit on learnt ones is for the whole machine.
//! A cut gives such an entry the sender's own hardware address, and a bridge drops a frame for the port that it came from.

use std::os::fd::BorrowedFd;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, io};

use engine::Host;
use sys::network::{Configuration, End, Network};

use super::Plan;

const LOOPBACK: u32 = 1;
/// The first index of each kind of interface. The kernel brings a veth up at once only if its two ends have different ones.
const HOST_END: u32 = 100;
const BRIDGE: u32 = 200;
const BRIDGE_END: u32 = 1000;
const IPV6_SETTINGS: &str = "/proc/sys/net/ipv6/conf/default";
const LONGEST_START: Duration = Duration::from_secs(10);

pub fn interface_name(rail: u8) -> String {
    format!("eth{rail}")
}

fn has_ipv6() -> bool {
    Path::new(IPV6_SETTINGS).exists()
}

/// For the interfaces that the calling thread's namespace gets from now on.
fn set_ipv6(settings: &[(&str, &str)]) -> io::Result<()> {
    settings
        .iter()
        .filter(|_| has_ipv6())
        .try_for_each(|(name, value)| fs::write(Path::new(IPV6_SETTINGS).join(name), value))
}

/// Waits for the calling thread's namespace.
fn wait_until(is_ready: impl Fn(&Network) -> bool) -> io::Result<()> {
    let (start, mut backoff) = (Instant::now(), sys::Backoff::default());
    while !is_ready(&Network::read()?) {
        if start.elapsed() > LONGEST_START {
            return Err(io::ErrorKind::TimedOut.into());
        }
        backoff.wait();
    }
    Ok(())
}

pub struct Bridges(Configuration);

impl Bridges {
    /// Makes them in the calling thread's namespace.
    pub fn new(plan: &Plan) -> io::Result<Self> {
        set_ipv6(&[("disable_ipv6", "1")])?;
        let configuration = Configuration::open()?;
        for rail in 0..plan.rails() {
            configuration.add_bridge(&End {
                index: BRIDGE + u32::from(rail),
                name: format!("rail{rail}"),
                mtu: plan.ethernet_mtu,
            })?;
        }
        Ok(Self(configuration))
    }

    pub fn wait_for_cables(&self) -> io::Result<()> {
        wait_until(|network| network.interfaces.iter().all(|it| it.index < BRIDGE_END || it.is_running))
    }
}

/// One host's interfaces.
pub struct Interfaces {
    configuration: Configuration,
    host: Host,
    rails: u8,
    /// How many of [`Host::addresses`] each has.
    families: usize,
}

impl Interfaces {
    /// The caller is in the host's new `namespace`.
    pub fn new(plan: &Plan, host: Host, bridges: &Bridges, namespace: BorrowedFd<'_>) -> io::Result<Self> {
        set_ipv6(&[("disable_ipv6", "0"), ("accept_dad", "0"), ("router_solicitations", "0"), ("addr_gen_mode", "0")])?;
        let (configuration, mtu, families) =
            (Configuration::open()?, plan.ethernet_mtu, if has_ipv6() { 3 } else { 1 });
        configuration.set_up(LOOPBACK)?;
        for rail in 0..plan.rails() {
            let place = host.index() as u32 * u32::from(plan.rails()) + u32::from(rail);
            let near = End { index: BRIDGE_END + place, name: format!("{host}-{rail}"), mtu };
            let own = End { index: HOST_END + u32::from(rail), name: interface_name(rail), mtu };
            bridges.0.add_veth(BRIDGE + u32::from(rail), &near, &own, host.mac(rail), namespace)?;
            configuration.set_up(own.index)?;
            let mut addresses = host.addresses(rail).into_iter().take(families).zip([24, 64]);
            addresses.try_for_each(|(ip, prefix_bits)| configuration.add_address(own.index, ip, prefix_bits))?;
        }
        // Programs find their own address by asking for the route to some far one.
        configuration.add_default_route(HOST_END)?;
        let interfaces = Self { configuration, host, rails: plan.rails(), families };
        plan.hosts().filter(|&other| other != host).try_for_each(|other| interfaces.set_cut(other, false))?;
        Ok(interfaces)
    }

    /// The caller is in the host's namespace.
    pub fn wait_until_running(&self) -> io::Result<()> {
        let addresses =
            Vec::from_iter((0..self.rails).flat_map(|rail| self.host.addresses(rail).into_iter().take(self.families)));
        wait_until(|network| addresses.iter().all(|&ip| network.interface_of(ip).is_some_and(|it| it.is_running)))
    }

    /// Loses what this host sends to another, or carries it again.
    pub fn set_cut(&self, to: Host, is_cut: bool) -> io::Result<()> {
        for rail in 0..self.rails {
            let mac = if is_cut { self.host.mac(rail) } else { to.mac(rail) };
            let mut addresses = to.addresses(rail).into_iter().take(self.families);
            addresses.try_for_each(|ip| self.configuration.set_neighbour(HOST_END + u32::from(rail), ip, mac))?;
        }
        Ok(())
    }
}
