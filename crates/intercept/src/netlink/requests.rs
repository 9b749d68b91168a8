//! The commands of `RDMA_NL_NLDEV`, and what they say of the devices, their ports and the system. The names are those of
//! `<rdma/rdma_netlink.h>` without their prefixes.

use engine::LinkKind;
use engine::status::Observer;
use rustix::io::Errno;

use super::message::{Attributes, Request};
use super::resources;
use crate::{Describe, Device, Port};

const NLDEV: u16 = 5;
const COMMAND_BITS: u32 = 10;

const GET: u16 = 1;
const PORT_GET: u16 = 5;
const SYS_GET: u16 = 6;
const RES_GET: u16 = 9;
const STAT_GET: u16 = 17;
const STAT_GET_STATUS: u16 = 24;

const DEV_INDEX: u16 = 1;
const DEV_NAME: u16 = 2;
pub const PORT_INDEX: u16 = 3;
const CAP_FLAGS: u16 = 4;
const FW_VERSION: u16 = 5;
const NODE_GUID: u16 = 6;
const SYS_IMAGE_GUID: u16 = 7;
const SUBNET_PREFIX: u16 = 8;
const LID: u16 = 9;
const SM_LID: u16 = 10;
const LMC: u16 = 11;
const PORT_STATE: u16 = 12;
const PORT_PHYS_STATE: u16 = 13;
const DEV_NODE_TYPE: u16 = 14;
const NDEV_INDEX: u16 = 50;
const NDEV_NAME: u16 = 51;
const SYS_NETNS_MODE: u16 = 66;
const DEV_PROTOCOL: u16 = 67;
const STAT_MODE: u16 = 74;
const STAT_RES: u16 = 75;
const STAT_HWCOUNTERS: [u16; 2] = [80, 81];
const STAT_HWCOUNTER_ENTRY_NAME: u16 = 82;
const STAT_HWCOUNTER_ENTRY_VALUE: u16 = 83;
const SYS_COPY_ON_FORK: u16 = 93;
const STAT_HWCOUNTER_INDEX: u16 = 94;

/// A longer table is cut into messages of this many entries, which fit the page that programs read into.
const ENTRIES_PER_MESSAGE: usize = 8;

fn failed(error: engine::Error) -> Errno {
    engine::report("netlink", &error);
    Errno::from_raw_os_error(error.errno())
}

/// The attributes of each message of the answer. A request that names no device or port is for each.
pub fn serve(request: &Request<'_>, describe: Describe) -> Result<Vec<Attributes>, Errno> {
    let (command, index) = (request.kind() & ((1 << COMMAND_BITS) - 1), request.u32(DEV_INDEX));
    if request.kind() >> COMMAND_BITS != NLDEV {
        return Err(Errno::OPNOTSUPP);
    } else if command == SYS_GET {
        // Every network namespace sees the devices, and a fork leaves registered memory with the parent.
        return Ok(vec![Attributes::default().u8(SYS_NETNS_MODE, 1).u8(SYS_COPY_ON_FORK, 1)]);
    }
    let mut devices = describe().map_err(failed)?;
    devices.retain(|device| index.is_none_or(|index| index as usize == device.index));
    if index.is_some() && devices.is_empty() {
        return Err(Errno::INVAL);
    }
    Ok(devices.iter().map(|device| serve_on(device, command, request)).collect::<Result<Vec<_>, _>>()?.concat())
}

fn serve_on(device: &Device, command: u16, request: &Request<'_>) -> Result<Vec<Attributes>, Errno> {
    let number = request.u32(PORT_INDEX).filter(|&number| number != 0);
    if number.is_some_and(|number| number as usize > device.ports.len()) {
        return Err(Errno::INVAL);
    }
    let status = || Observer::new(&device.fabric).and_then(|observer| observer.status()).map_err(failed);
    let of_device = Attributes::default().u32(DEV_INDEX, device.index as u32).text(DEV_NAME, &device.name);
    let of_ports = |answer: &dyn Fn(Attributes, &Port) -> Attributes| {
        let ports = device.ports.iter().filter(|port| number.is_none_or(|number| number == port.number.into()));
        ports.map(|port| answer(of_device.clone().u32(PORT_INDEX, port.number.into()), port)).collect()
    };
    Ok(match command {
        // Here the index is the count of its ports.
        GET => vec![identity(of_device.clone().u32(PORT_INDEX, device.ports.len() as u32), device)],
        PORT_GET => of_ports(&port),
        RES_GET => vec![resources::summary(of_device.clone(), &status()?, &device.name)],
        // No counter can be bound to a queue pair or a region, so the mode is none and their lists are empty.
        STAT_GET if request.u32(STAT_MODE).is_some() => of_ports(&|list, _| list.u32(STAT_MODE, 0)),
        STAT_GET if request.u32(STAT_RES).is_some() => Vec::new(),
        STAT_GET | STAT_GET_STATUS => of_ports(&|list, _| counters(list, device)),
        command => {
            let kind = resources::KINDS.iter().find(|kind| kind.command == command).ok_or(Errno::OPNOTSUPP)?;
            let entries = kind.entries(&status()?, &device.name);
            if request.is_dump() {
                let message = |some: &[(u32, Attributes)]| {
                    of_device.clone().table(kind.table, some.iter().map(|it| it.1.clone()))
                };
                return Ok(entries.chunks(ENTRIES_PER_MESSAGE).map(message).collect());
            }
            let wanted = request.u32(kind.number).ok_or(Errno::INVAL)?;
            vec![of_device.clone().and(&entries.iter().find(|entry| entry.0 == wanted).ok_or(Errno::NOENT)?.1)]
        }
    })
}

fn identity(list: Attributes, device: &Device) -> Attributes {
    let (node_type, protocol) = match device.link {
        LinkKind::Roce => (1, "roce"),
        LinkKind::Iwarp => (4, "iw"),
        LinkKind::InfiniBand => (1, "ib"),
    };
    let guid = u64::from_be_bytes(device.guid);
    let list = list.text(FW_VERSION, env!("CARGO_PKG_VERSION")).u64(NODE_GUID, guid).u64(SYS_IMAGE_GUID, guid);
    list.u8(DEV_NODE_TYPE, node_type).text(DEV_PROTOCOL, protocol)
}

fn port(list: Attributes, Port { attributes: port, gids, interface, .. }: &Port) -> Attributes {
    let list = list.u8(PORT_STATE, port.state as u8).u8(PORT_PHYS_STATE, port.phys_state);
    match interface {
        Some((name, index)) => list.u32(NDEV_INDEX, *index).text(NDEV_NAME, name),
        None => {
            let prefix = gids.first().map_or(0, |(_, entry)| (u128::from_be_bytes(entry.gid.0) >> 64) as u64);
            let list = list.u64(CAP_FLAGS, port.port_cap_flags.into()).u64(SUBNET_PREFIX, prefix);
            list.u32(LID, port.lid.into()).u32(SM_LID, port.sm_lid.into()).u8(LMC, port.lmc)
        }
    }
}

/// Traffic is counted by device, so the ports of one that has several show none.
fn counters(list: Attributes, device: &Device) -> Attributes {
    let entries =
        device.totals.all().into_iter().filter(|_| device.ports.len() == 1).zip(0..).map(|((name, value), index)| {
            let entry =
                Attributes::default().text(STAT_HWCOUNTER_ENTRY_NAME, name).u64(STAT_HWCOUNTER_ENTRY_VALUE, value);
            entry.u32(STAT_HWCOUNTER_INDEX, index)
        });
    list.table(STAT_HWCOUNTERS, entries)
}
