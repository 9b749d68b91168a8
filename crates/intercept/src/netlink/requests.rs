//! The commands of `RDMA_NL_NLDEV`, and what they say of the device, its port and the system. The names are those of
//! `<rdma/rdma_netlink.h>` without their prefixes.

use engine::LinkKind;
use engine::status::Observer;
use rustix::io::Errno;

use super::message::{Attributes, Request};
use super::resources;
use crate::Device;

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

const THE_DEVICE: u32 = 0;
pub const THE_PORT: u32 = 1;
/// A longer table is cut into messages of this many entries, which fit the page that programs read into.
const ENTRIES_PER_MESSAGE: usize = 8;

/// The attributes of each message of the answer.
pub fn serve(request: &Request<'_>, describe: impl Fn() -> engine::Result<Device>) -> Result<Vec<Attributes>, Errno> {
    let failed = |error: engine::Error| {
        engine::report("netlink", &error);
        Errno::from_raw_os_error(error.errno())
    };
    if request.kind >> COMMAND_BITS != NLDEV {
        return Err(Errno::OPNOTSUPP);
    }
    if request.u32(DEV_INDEX).is_some_and(|it| it != THE_DEVICE)
        || request.u32(PORT_INDEX).is_some_and(|it| it > THE_PORT)
    {
        return Err(Errno::INVAL);
    }
    let device = describe().map_err(failed)?;
    let status = || Observer::new(&device.fabric).and_then(|observer| observer.status()).map_err(failed);
    let of_device = Attributes::default().u32(DEV_INDEX, THE_DEVICE).text(DEV_NAME, Device::NAME);
    // In an answer about the device this is the count of its ports.
    let of_port = of_device.clone().u32(PORT_INDEX, THE_PORT);
    Ok(vec![match request.kind & ((1 << COMMAND_BITS) - 1) {
        GET => identity(of_port, &device),
        PORT_GET => port(of_port, &device),
        // Every network namespace sees the device, and a fork leaves registered memory with the parent.
        SYS_GET => Attributes::default().u8(SYS_NETNS_MODE, 1).u8(SYS_COPY_ON_FORK, 1),
        RES_GET => resources::summary(of_device, &status()?),
        // No counter can be bound to a queue pair or a region, so the mode is none and their lists are empty.
        STAT_GET if request.u32(STAT_MODE).is_some() => of_port.u32(STAT_MODE, 0),
        STAT_GET if request.u32(STAT_RES).is_some() => return Ok(Vec::new()),
        STAT_GET | STAT_GET_STATUS => counters(of_port, &device),
        command => {
            let kind = resources::KINDS.iter().find(|kind| kind.command == command).ok_or(Errno::OPNOTSUPP)?;
            let entries = kind.entries(&status()?);
            if request.is_dump() {
                let message = |some: &[(u32, Attributes)]| {
                    of_device.clone().table(kind.table, some.iter().map(|it| it.1.clone()))
                };
                return Ok(entries.chunks(ENTRIES_PER_MESSAGE).map(message).collect());
            }
            let wanted = request.u32(kind.number).ok_or(Errno::INVAL)?;
            of_device.and(&entries.iter().find(|entry| entry.0 == wanted).ok_or(Errno::NOENT)?.1)
        }
    }])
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

fn port(list: Attributes, device: &Device) -> Attributes {
    let port = &device.port;
    let list = list.u8(PORT_STATE, port.state as u8).u8(PORT_PHYS_STATE, port.phys_state);
    match &device.interface {
        Some((name, index)) => list.u32(NDEV_INDEX, *index).text(NDEV_NAME, name),
        None => {
            let prefix = device.gids.first().map_or(0, |entry| (u128::from_be_bytes(entry.gid.0) >> 64) as u64);
            let list = list.u64(CAP_FLAGS, port.port_cap_flags.into()).u64(SUBNET_PREFIX, prefix);
            list.u32(LID, port.lid.into()).u32(SM_LID, port.sm_lid.into()).u8(LMC, port.lmc)
        }
    }
}

fn counters(list: Attributes, device: &Device) -> Attributes {
    let entries = device.hw_counters().into_iter().zip(0..).map(|((name, value), index)| {
        let entry = Attributes::default().text(STAT_HWCOUNTER_ENTRY_NAME, name).u64(STAT_HWCOUNTER_ENTRY_VALUE, value);
        entry.u32(STAT_HWCOUNTER_INDEX, index)
    });
    list.table(STAT_HWCOUNTERS, entries)
}
