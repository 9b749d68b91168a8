//! How a process joins its fabric. `softfabric run` passes its flags in these variables.

use std::env;
use std::net::IpAddr;
use std::time::Duration;

use agent::subnet::NodeName;
use agent::{Fabric, Launch};
use verbs::limits::Limits;

use crate::error::{Error, Result};
use crate::fault_spec::Faults;

/// Covers the TCP connection, the request, and the time that the peer's program takes to accept.
const MPA_TIMEOUT: Duration = Duration::from_secs(10);

const SWITCHES: [&str; 5] =
    ["SOFTFABRIC_QUIET", "SOFTFABRIC_TRACE", "SOFTFABRIC_CHECK", "SOFTFABRIC_LOCAL_ONLY", "SOFTFABRIC_WIRE"];

/// What kind of device a process sees.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LinkKind {
    #[default]
    Roce,
    Iwarp,
    InfiniBand,
}

impl LinkKind {
    pub fn from_environment() -> Result<Self> {
        parse("SOFTFABRIC_LINK", "roce, iwarp or ib", |name| match &*name.to_ascii_lowercase() {
            "roce" => Some(Self::Roce),
            "iwarp" => Some(Self::Iwarp),
            "ib" | "infiniband" => Some(Self::InfiniBand),
            _ => None,
        })
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    pub link: LinkKind,
    /// The adapter on the subnet, if the link is InfiniBand.
    pub node: Option<NodeName>,
    pub limits: Limits,
    pub fabric: Fabric,
    pub launch: Launch,
    /// Reach peers' memory through `/proc/PID/mem` alone.
    pub proc_mem_only: bool,
    /// Never open the wire.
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
    pub fn from_environment() -> Result<Self> {
        let revision = |text: &str| text.parse().ok().filter(|number| matches!(number, 1 | 2)).map(Some);
        let timeout = |text: &str| text.parse().ok().filter(|&millis: &u32| millis != 0).map(Some);
        for variable in SWITCHES {
            switch(variable)?;
        }
        // A subnet has no way to other hosts.
        let node = node_name()?;
        let has_wire = node.is_none();
        let (link, local_only) = (LinkKind::from_environment()?, !has_wire || is_set("SOFTFABRIC_LOCAL_ONLY"));
        let address = parse("SOFTFABRIC_ADDRESS", "one unicast IP address that is not link-local IPv6", |text| {
            let ip = text.parse::<IpAddr>().ok()?.to_canonical();
            let needs_scope = matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local());
            (!ip.is_unspecified() && !ip.is_multicast() && !needs_scope).then_some(Some(ip))
        })?;
        Ok(Self {
            link,
            address: address.filter(|_| link == LinkKind::Roce && !local_only),
            node,
            limits: Limits::default(),
            faults: Faults::from_environment()?,
            mpa_revision: parse("SOFTFABRIC_MPA_REVISION", "1 or 2", revision)?.unwrap_or(2),
            mpa_timeout: parse("SOFTFABRIC_MPA_TIMEOUT", "a positive number of milliseconds", timeout)?
                .map_or(MPA_TIMEOUT, |millis| Duration::from_millis(millis.into())),
            local_only,
            always_wire: has_wire && is_set("SOFTFABRIC_WIRE"),
            fabric: parse("SOFTFABRIC_FABRIC", "1 to 48 letters, digits, dots, dashes and underscores", |name| {
                name.parse().ok()
            })?,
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
}

impl Faults {
    pub fn from_environment() -> Result<Self> {
        let spec = env::var_os("SOFTFABRIC_FAULT").unwrap_or_default();
        let mut faults: Self = if spec.is_empty() { Self::default() } else { spec.to_string_lossy().parse()? };
        faults.seed = parse("SOFTFABRIC_SEED", "a whole number below 2^64", |seed| seed.parse().ok())?;
        Ok(faults)
    }
}

/// The adapter that this process is on, if its link is InfiniBand. It is the same for all of a process's fabrics.
fn node_name() -> Result<Option<NodeName>> {
    let name =
        || parse("SOFTFABRIC_NODE", "1 to 48 letters, digits, dots, dashes and underscores", |name| name.parse().ok());
    (LinkKind::from_environment()? == LinkKind::InfiniBand).then(name).transpose()
}

/// An unset or empty variable gives the default.
fn parse<T: Default>(variable: &'static str, expected: &'static str, read: impl Fn(&str) -> Option<T>) -> Result<T> {
    let value = env::var_os(variable).unwrap_or_default().to_string_lossy().into_owned();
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
