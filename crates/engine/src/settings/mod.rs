//! How a process joins its fabric. `softfabric run` passes its flags in these variables.

mod description;
mod subnet;

use std::env;
use std::net::IpAddr;
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use agent::subnet::Attachment;
use agent::{Fabric, Launch};
use rustix::thread::CapabilitySet;
use verbs::card::Card;
use verbs::limits::{Limits, MAX_DEVICES};
use verbs::{Access, Host};
use wire::Mtu;

pub use self::description::{BadDevice, DeviceSpec, LinkKind};
pub use self::subnet::{PKEY_LIST, parse_pkeys};
use crate::error::{Error, Result};
use crate::faults::Faults;

/// Covers the TCP connection, the request, and the time that the peer's program takes to accept.
const MPA_TIMEOUT: Duration = Duration::from_secs(10);

const NAME: &str = "1 to 48 letters, digits, dots, dashes and underscores";
const SWITCHES: [&str; 5] =
    ["SOFTFABRIC_QUIET", "SOFTFABRIC_TRACE", "SOFTFABRIC_CHECK", "SOFTFABRIC_LOCAL_ONLY", "SOFTFABRIC_WIRE"];

/// Those of one device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    /// All the process's devices, and which of them this is.
    pub devices: Arc<[DeviceSpec]>,
    pub index: usize,
    pub link: LinkKind,
    /// The adapter on the subnet, if the link is InfiniBand.
    pub node: Option<Arc<Attachment>>,
    pub limits: Limits,
    /// The name of the card that the limits are from. With one, Linux's own limits apply too.
    pub card: Option<Arc<str>>,
    /// The ports' active MTU, if it is not to follow their interfaces.
    pub mtu: Option<Mtu>,
    pub fabric: Fabric,
    /// Present in a cluster.
    pub host: Option<Host>,
    pub launch: Launch,
    /// Reach peers' memory through `/proc/PID/mem` alone.
    pub proc_mem_only: bool,
    /// No other host is in reach.
    pub local_only: bool,
    /// RoCE: the one address of the host that the fabric has, if it is not to have them all.
    pub address: Option<IpAddr>,
    /// Use the wire even for peers on this host.
    pub always_wire: bool,
    /// iWARP: the newest revision of MPA to speak, and how long its handshake may take.
    pub mpa_revision: u8,
    pub mpa_timeout: Duration,
    /// Settings that differ in these open separate devices, even on one fabric.
    pub faults: Faults,
}

impl Settings {
    /// What the buffer of a read must allow. On iWARP the response is placed as a peer's write is.
    pub fn access_for_reading(&self) -> Access {
        if self.link == LinkKind::Iwarp { Access::LOCAL_WRITE | Access::REMOTE_WRITE } else { Access::LOCAL_WRITE }
    }

    /// Whether a write that has completed has reached its target. On iWARP it has only left.
    pub fn completes_on_arrival(&self) -> bool {
        self.link != LinkKind::Iwarp
    }

    /// Those of the first device.
    pub fn from_environment() -> Result<Self> {
        Ok(Self::of_each_device()?.swap_remove(0))
    }

    pub fn of_each_device() -> Result<Vec<Self>> {
        let fabric: Fabric = parse("SOFTFABRIC_FABRIC", NAME, |name| name.parse().ok())?;
        Self::on_host(own_host().filter(|_| text_of("SOFTFABRIC_CLUSTER") == fabric.to_string()))
    }

    /// As a process would have them on this host of a cluster.
    pub fn on_host(host: Option<Host>) -> Result<Vec<Self>> {
        let link = parse("SOFTFABRIC_LINK", "roce, iwarp or ib", LinkKind::named)?;
        let count = |text: &str| text.parse().ok().filter(|count| (1..=MAX_DEVICES).contains(count));
        let count = parse("SOFTFABRIC_DEVICES", "a number from 1 to 16", count)?;
        let described: Vec<_> =
            text_of("SOFTFABRIC_DEVICE").split_terminator(';').map(str::parse).collect::<Result<_, _>>()?;
        let is_described = count != 0 || !described.is_empty();
        let mut devices = DeviceSpec::complete(described, count.max(1), link)?;
        let nodes = subnet::attachments(&mut devices, is_described, (link, host))?;
        let (devices, faults) = (Arc::<[_]>::from(devices), Faults::from_environment()?);
        faults.check_targets(&devices)?;
        nodes
            .into_iter()
            .enumerate()
            .map(|(index, node)| Self::of_device((&devices, index), link, (host, node), &faults))
            .collect()
    }

    fn of_device(
        (devices, index): (&Arc<[DeviceSpec]>, usize),
        link: LinkKind,
        (host, node): (Option<Host>, Option<Arc<Attachment>>),
        faults: &Faults,
    ) -> Result<Self> {
        let (device, link) = (&devices[index], devices[index].link.unwrap_or(link));
        let card =
            Some(device.card.clone().unwrap_or_else(|| text_of("SOFTFABRIC_CARD"))).filter(|card| !card.is_empty());
        let expected =
            "a name that `softfabric cards` lists: a file is read only by `softfabric run` and `softfabric env`";
        let card = card
            .map(|value| {
                value.parse::<Card>().map_err(|_| Error::Setting { variable: "SOFTFABRIC_CARD", value, expected })
            })
            .transpose()?;
        let revision = |text: &str| text.parse().ok().filter(|number| matches!(number, 1 | 2)).map(Some);
        let timeout = |text: &str| text.parse().ok().filter(|&millis: &u32| millis != 0).map(Some);
        for variable in SWITCHES {
            switch(variable)?;
        }
        // A subnet has no wire. The hosts of a cluster share it through memory.
        let has_wire = node.is_none();
        let fabric: Fabric = parse("SOFTFABRIC_FABRIC", NAME, |name| name.parse().ok())?;
        let fabric = host.filter(|_| !has_wire).into_iter().fold(fabric, Fabric::on_subnet_from);
        let local_only = !has_wire && !fabric.spans_hosts() || is_set("SOFTFABRIC_LOCAL_ONLY");
        let address = parse("SOFTFABRIC_ADDRESS", "one unicast IP address that is not link-local IPv6", |text| {
            let ip = text.parse::<IpAddr>().ok()?.to_canonical();
            let needs_scope = matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
            (!ip.is_unspecified() && !ip.is_multicast() && !needs_scope).then_some(Some(ip))
        })?;
        let address = address.filter(|_| link == LinkKind::Roce && !local_only);
        if address.is_some() && (devices.len() > 1 || device.ports > 1 || !device.interfaces.is_empty()) {
            return Err(BadDevice::OneAddress.into());
        }
        let mtu = |text: &str| Mtu::ALL.into_iter().find(|mtu| text.parse() == Ok(mtu.bytes())).map(Some);
        Ok(Self {
            mtu: parse("SOFTFABRIC_MTU", "256, 512, 1024, 2048 or 4096", mtu)?,
            host,
            devices: devices.clone(),
            index,
            link,
            address,
            node,
            limits: card.as_ref().map(Card::limits).unwrap_or_default(),
            card: card.map(|card| card.name.into()),
            faults: faults.of_device(&device.name),
            mpa_revision: parse("SOFTFABRIC_MPA_REVISION", "1 or 2", revision)?.unwrap_or(2),
            mpa_timeout: parse("SOFTFABRIC_MPA_TIMEOUT", "a positive number of milliseconds", timeout)?
                .map_or(MPA_TIMEOUT, |millis| Duration::from_millis(millis.into())),
            local_only,
            always_wire: has_wire && is_set("SOFTFABRIC_WIRE"),
            fabric,
            launch: env::var_os("SOFTFABRIC_AGENT")
                .filter(|path| !path.is_empty())
                .map_or(Launch::Thread, |path| Launch::Program(path.into())),
            proc_mem_only: parse("SOFTFABRIC_PEER_MEMORY", "auto or proc-mem", |name| match name {
                "auto" => Some(false),
                "proc-mem" => Some(true),
                _ => None,
            })?,
        })
    }

    pub fn device(&self) -> &DeviceSpec {
        &self.devices[self.index]
    }

    pub fn name(&self) -> &str {
        &self.device().name
    }

    /// Whether Linux's own limits apply, and this thread has no privilege that lifts them.
    pub fn lacks(&self, capability: CapabilitySet) -> bool {
        self.card.is_some() && rustix::thread::capabilities(None).is_ok_and(|sets| !sets.effective.contains(capability))
    }

    /// Refuses what the card lacks.
    pub fn require(&self, has_it: bool, what: &'static str) -> Result<()> {
        if has_it { Ok(()) } else { Err(self.blame_card(Error::Lacks(what))) }
    }

    /// Adds the card's name to a refusal that its limits have caused.
    pub fn blame_card(&self, error: Error) -> Error {
        match (&self.card, &error) {
            (
                Some(card),
                Error::AboveLimit { .. } | Error::Exhausted { .. } | Error::Lacks(_) | Error::LacksOperation(_),
            ) => Error::UnderCard(card.clone(), Box::new(error)),
            _ => error,
        }
    }
}

impl From<BadDevice> for Error {
    fn from(error: BadDevice) -> Self {
        Self::BadDevice(error.to_string())
    }
}

impl Faults {
    pub fn check_targets(&self, devices: &[DeviceSpec]) -> Result<(), BadDevice> {
        let exists =
            |name: &str, port: Option<u8>| devices.iter().any(|it| it.name == name && port.unwrap_or(1) <= it.ports);
        let Some((name, port)) = self.targets().find(|&(name, port)| !exists(name, port)) else { return Ok(()) };
        let all = devices.iter().flat_map(|it| (1..=it.ports).map(|port| format!("{}:{port}", it.name)));
        let name = port.map_or(name.to_owned(), |port| format!("{name}:{port}"));
        Err(BadDevice::NoTarget { name, all: Vec::from_iter(all).join(", ") })
    }

    pub fn from_environment() -> Result<Self> {
        static FIRST_CALL: LazyLock<Instant> = LazyLock::new(Instant::now);
        let spec = text_of("SOFTFABRIC_FAULT");
        let mut faults: Self = if spec.is_empty() { Self::default() } else { spec.parse()? };
        faults.schedule.start = Some(*FIRST_CALL);
        faults.seed = parse("SOFTFABRIC_SEED", "a whole number below 2^64", |seed| seed.parse().ok())?;
        Ok(faults)
    }
}

/// In a cluster, the host that this process is on. Launchers copy variables from host to host, so its name decides.
pub fn own_host() -> Option<Host> {
    rustix::system::uname().nodename().to_str().ok()?.parse().ok()
}

fn text_of(variable: &str) -> String {
    env::var_os(variable).unwrap_or_default().to_string_lossy().into_owned()
}

/// An unset or empty variable gives the default.
fn parse<T: Default>(variable: &'static str, expected: &'static str, read: impl Fn(&str) -> Option<T>) -> Result<T> {
    let value = text_of(variable);
    if value.is_empty() { Ok(T::default()) } else { read(&value).ok_or(Error::Setting { variable, value, expected }) }
}

fn switch(variable: &'static str) -> Result<bool> {
    parse(variable, "1, yes, true or on, or else 0, no, false or off", |word| match &*word.to_ascii_lowercase() {
        "1" | "y" | "yes" | "true" | "on" => Some(true),
        "0" | "n" | "no" | "false" | "off" => Some(false),
        _ => None,
    })
}

/// Whether a variable that is a switch is on. One that is neither on nor off is refused when the device is opened.
pub fn is_set(variable: &'static str) -> bool {
    switch(variable).unwrap_or_default()
}
