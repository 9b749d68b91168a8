//! Which subnet a process is on, and which of its adapters the process's devices are.

use std::sync::{Arc, Mutex};

use agent::subnet::{Attachment, FULL_MEMBER, NodeName, NodeSpec, PKEYS, Plan, Topology};
use sys::{PerProcess, Unpoisoned};
use verbs::Host;
use verbs::limits::MAX_PORTS;

use super::{BadDevice, DeviceSpec, LinkKind, NAME, parse, text_of};
use crate::error::{Error, Result};

pub const PKEY_LIST: &str = "1 to 31 hexadecimal P_Keys joined by commas, such as 0x8001,0xffff";

/// One entry of the table stays free for the default partition.
pub fn parse_pkeys(text: &str) -> Option<Vec<u16>> {
    let key = |text: &str| u16::from_str_radix(text.trim().to_ascii_lowercase().trim_start_matches("0x"), 16).ok();
    let keys = text
        .split_terminator(',')
        .map(|text| key(text).filter(|key| key & !FULL_MEMBER != 0))
        .collect::<Option<Vec<_>>>()?;
    (1..PKEYS).contains(&keys.len()).then_some(keys)
}

/// The adapters that a name picks. A process asks again and again, and the topology may be large.
fn pick(source: &str, name: Option<String>) -> Result<Arc<[NodeSpec]>> {
    type Picked = ((String, Option<String>), Arc<[NodeSpec]>);
    static LAST: PerProcess<Mutex<Option<Picked>>> = PerProcess::new();
    let (key, mut last) = ((source.to_owned(), name), LAST.get().locked());
    if let Some((_, adapters)) = last.as_ref().filter(|(its, _)| *its == key) {
        return Ok(adapters.clone());
    }
    let picked =
        Topology::load(source).and_then(|topology| Ok(topology.pick(key.1.as_deref())?.into_iter().cloned().collect()));
    let adapters = picked.map_err(|error| Error::BadDevice(format!("the topology {source}: {error}")))?;
    Ok(last.insert((key, adapters)).1.clone())
}

impl DeviceSpec {
    /// Makes the devices on InfiniBand these adapters, in order. If none `is_described`, there is one for each adapter.
    pub fn fit(
        devices: &mut Vec<Self>,
        is_described: bool,
        link: LinkKind,
        adapters: &[NodeSpec],
    ) -> Result<(), BadDevice> {
        if !is_described {
            let named = |adapter: &NodeSpec| format!("name={}", adapter.info.device_name()?).parse().ok();
            let plain = Self { ports: 1, ..Self::default() };
            let specs = adapters.iter().map(|adapter| named(adapter).unwrap_or(plain.clone())).collect();
            *devices = Self::complete(specs, 0, link).or_else(|_| Self::complete(Vec::new(), adapters.len(), link))?;
        }
        let mut left = adapters.iter();
        for device in devices.iter_mut().filter(|device| device.link.unwrap_or(link) == LinkKind::InfiniBand) {
            device.ports =
                (left.next().ok_or(BadDevice::TooFewAdapters(adapters.len()))?.ports.len() - 1).min(MAX_PORTS) as u8;
        }
        Ok(())
    }
}

/// Each device's place on the subnet, if it is on InfiniBand. A topology may change the devices.
pub(super) fn attachments(
    devices: &mut Vec<DeviceSpec>,
    is_described: bool,
    (link, host): (LinkKind, Option<Host>),
) -> Result<Vec<Option<Arc<Attachment>>>> {
    let is_on_subnet = |device: &DeviceSpec| device.link.unwrap_or(link) == LinkKind::InfiniBand;
    if !devices.iter().any(is_on_subnet) {
        return Ok(vec![None; devices.len()]);
    }
    let is_none =
        |word: &str| ["builtin", "none"].iter().position(|it| it.eq_ignore_ascii_case(word)).map(|index| index == 1);
    let topology = Some(text_of("SOFTFABRIC_TOPOLOGY")).filter(|source| !source.is_empty());
    let plan = Plan { topology, is_unmanaged: parse("SOFTFABRIC_MANAGER", "builtin or none", is_none)? };
    let pkeys = parse("SOFTFABRIC_PKEYS", PKEY_LIST, parse_pkeys)?;
    let of_host = |host: Host| {
        text_of("SOFTFABRIC_NODES").split_terminator(',').nth(host.index()).map_or(host.to_string(), Into::into)
    };
    let name =
        Some(text_of("SOFTFABRIC_NODE")).filter(|name| !name.is_empty() && *name != NodeName::default().to_string());
    let adapters = match (&plan.topology, name.or(host.map(of_host))) {
        (Some(source), name) => {
            let adapters = pick(source, name)?;
            DeviceSpec::fit(devices, is_described, link, &adapters)?;
            adapters
        }
        (None, name) => {
            let refusal = |value| Error::Setting { variable: "SOFTFABRIC_NODE", value, expected: NAME };
            let name =
                name.map(|name| name.parse::<NodeName>().map_err(|_| refusal(name))).transpose()?.unwrap_or_default();
            devices.iter().filter(|device| is_on_subnet(device)).map(|device| name.adapter(&device.name)).collect()
        }
    };
    let mut left = adapters.iter();
    let attach = |device: &DeviceSpec| {
        let NodeSpec { info, ports, .. } = is_on_subnet(device).then(|| left.next())??;
        let port_guids = ports[1..=device.ports.into()].iter().map(|port| port.guid).collect();
        Some(Arc::new(Attachment { plan: plan.clone(), info: info.clone(), port_guids, pkeys: pkeys.clone() }))
    };
    Ok(devices.iter().map(attach).collect())
}
