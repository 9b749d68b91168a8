//! The devices that a process sees, as `--device` describes them.

use std::fmt;
use std::str::FromStr;

use sys::network::Network;
use verbs::limits::{MAX_DEVICES, MAX_PORTS};

/// libibumad has room for this many bytes of a name.
const MAX_NAME: usize = 19;

/// What kind of device a process sees.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LinkKind {
    #[default]
    Roce,
    Iwarp,
    InfiniBand,
}

impl LinkKind {
    pub fn named(name: &str) -> Option<Self> {
        match &*name.to_ascii_lowercase() {
            "roce" => Some(Self::Roce),
            "iwarp" => Some(Self::Iwarp),
            "ib" | "infiniband" => Some(Self::InfiniBand),
            _ => None,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Roce => "roce",
            Self::Iwarp => "iwarp",
            Self::InfiniBand => "ib",
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeviceSpec {
    /// Empty until [`Self::complete`] has given it the default.
    pub name: String,
    pub link: Option<LinkKind>,
    pub ports: u8,
    /// Those of its first ports.
    pub interfaces: Vec<String>,
    pub card: Option<String>,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum BadDevice {
    #[error("a device is described by name=, link=, interface=, ports= and card=, joined by commas, and not by {0:?}")]
    Field(String),
    #[error("a device's {field} is {value:?}, but must be {expected}")]
    Value { field: &'static str, value: String, expected: &'static str },
    #[error("a device is given its {0} twice: repeat --device for each device")]
    Twice(String),
    #[error("two devices are named {0}")]
    SameName(String),
    #[error("{0} devices are described, above the limit of {MAX_DEVICES}")]
    TooMany(usize),
    #[error("{0} is on InfiniBand, where a device has one port unless --topology gives it more: describe two devices")]
    PortsOnSubnet(String),
    #[error("more devices are described than the {0} that --node picks from the topology")]
    TooFewAdapters(usize),
    #[error("--address gives a fabric one address, which several ports cannot share: give each an interface=")]
    OneAddress,
    #[error("{device} is to use the interface {name}, but this host has only {all}")]
    NoInterface { device: String, name: String, all: String },
    #[error("a fault names {name}, but the devices and ports are {all}")]
    NoTarget { name: String, all: String },
}

impl FromStr for DeviceSpec {
    type Err = BadDevice;

    fn from_str(text: &str) -> Result<Self, BadDevice> {
        let (mut spec, mut seen) = (Self::default(), Vec::new());
        for part in text.split(',').map(str::trim).filter(|part| !part.is_empty()) {
            let (key, value) = part
                .split_once('=')
                .map(|(key, value)| (key.trim(), value.trim()))
                .ok_or(BadDevice::Field(part.into()))?;
            let refusal = |field, expected| BadDevice::Value { field, value: value.into(), expected };
            match key {
                _ if seen.contains(&key) => return Err(BadDevice::Twice(key.into())),
                "name" => {
                    let is_plain = value.starts_with(char::is_alphanumeric) && value.parse::<agent::Fabric>().is_ok();
                    let name = (is_plain && value.len() <= MAX_NAME).then(|| value.into());
                    spec.name = name.ok_or(refusal("name", "1 to 19 letters, digits, dots, dashes and underscores"))?;
                }
                "link" => spec.link = Some(LinkKind::named(value).ok_or(refusal("link", "roce, iwarp or ib"))?),
                "ports" => {
                    let count = value.parse().ok().filter(|&count: &u8| (1..=MAX_PORTS).contains(&count.into()));
                    spec.ports = count.ok_or(refusal("ports", "from 1 to 4"))?;
                }
                "interface" => {
                    spec.interfaces = value.split('+').map(|name| name.trim().into()).collect();
                    if spec.interfaces.len() > MAX_PORTS || spec.interfaces.iter().any(String::is_empty) {
                        return Err(refusal("interface", "a name for each of up to 4 ports, joined by +"));
                    }
                }
                "card" => spec.card = Some(value.into()),
                _ => return Err(BadDevice::Field(part.into())),
            }
            seen.push(key);
        }
        let count = spec.interfaces.len() as u8;
        if spec.ports != 0 && spec.ports < count {
            return Err(BadDevice::Value {
                field: "ports",
                value: spec.ports.to_string(),
                expected: "at least one for each interface",
            });
        }
        Ok(Self { ports: spec.ports.max(count).max(1), ..spec })
    }
}

impl fmt::Display for DeviceSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "name={},ports={}", self.name, self.ports)?;
        self.link.iter().try_for_each(|link| write!(f, ",link={}", link.name()))?;
        self.card.iter().try_for_each(|card| write!(f, ",card={card}"))?;
        if self.interfaces.is_empty() { Ok(()) } else { write!(f, ",interface={}", self.interfaces.join("+")) }
    }
}

impl DeviceSpec {
    /// Names the described devices, and adds plain ones up to `least`. `link` is that of any which names none.
    pub fn complete(mut devices: Vec<Self>, least: usize, link: LinkKind) -> Result<Vec<Self>, BadDevice> {
        devices.resize(devices.len().max(least), Self { ports: 1, ..Self::default() });
        if devices.len() > MAX_DEVICES {
            return Err(BadDevice::TooMany(devices.len()));
        }
        for (index, device) in devices.iter_mut().enumerate().filter(|(_, device)| device.name.is_empty()) {
            device.name = format!("soft{index}");
        }
        for (index, device) in devices.iter().enumerate() {
            if devices[..index].iter().any(|earlier| earlier.name == device.name) {
                return Err(BadDevice::SameName(device.name.clone()));
            } else if device.ports > 1 && device.link.unwrap_or(link) == LinkKind::InfiniBand {
                return Err(BadDevice::PortsOnSubnet(device.name.clone()));
            }
        }
        Ok(devices)
    }

    pub fn check_interfaces(&self) -> Result<(), BadDevice> {
        let Some(Ok(network)) = (!self.interfaces.is_empty()).then(Network::read) else { return Ok(()) };
        let all = Vec::from_iter(network.interfaces.iter().map(|interface| interface.name.clone()));
        match self.interfaces.iter().find(|name| !all.contains(name)) {
            Some(name) => {
                Err(BadDevice::NoInterface { device: self.name.clone(), name: name.clone(), all: all.join(", ") })
            }
            None => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_description_survives_being_written() {
        let spec: DeviceSpec = " name = mlx5_0, link=RoCE,interface=eth1+eth2, card=e810,".parse().unwrap();
        assert_eq!((spec.ports, spec.to_string().parse::<DeviceSpec>().unwrap()), (2, spec));
    }

    #[test]
    fn a_mistake_is_named() {
        for (text, complaint) in [
            ("mlx5_0", "not by \"mlx5_0\""),
            ("name=../x", "name is"),
            ("ports=5", "from 1 to 4"),
            ("name=a,name=b", "name twice"),
            ("ports=1,interface=a+b", "one for each interface"),
        ] {
            let said = text.parse::<DeviceSpec>().unwrap_err().to_string();
            assert!(said.contains(complaint), "{said}");
        }
    }
}
