//! The port's attributes and its tables of GIDs and partitions.

use std::ffi::c_int;
use std::mem::offset_of;

use ctypes::*;
use engine::{LinkKind, Port};
use intercept::{link_of, port_attributes};

use super::*;
use crate::failure::Error;
use crate::guard::{OrErrno, OrMinusOne, OrNegativeErrno, export, operations};

/// What Linux shows on iWARP too.
const GID_IB: u32 = 0;
const GID_ROCE_V1: u32 = 1;
const GID_ROCE_V2: u32 = 2;
const SYSFS_GID_ROCE_V2: u32 = 1;

pub(crate) unsafe fn port<'a>(context: *mut ibv_context, number: impl Into<u32>) -> Result<&'a Port, Error> {
    Ok(inherited(context)?.port(number.into())?)
}

unsafe fn attributes(context: *mut ibv_context, number: u8) -> Result<ibv_port_attr, Error> {
    let port = port(context, number)?;
    let (bad_pkey_cntr, qkey_viol_cntr) = inner(context).map(|context| context.violations()).unwrap_or_default();
    let is_down = port.is_down() || inner(context).is_ok_and(|context| context.is_port_down(number));
    let attributes = port_attributes(port, is_down);
    Ok(ibv_port_attr { bad_pkey_cntr: bad_pkey_cntr.max(attributes.bad_pkey_cntr), qkey_viol_cntr, ..attributes })
}

pub(crate) fn is_roce(port: &Port) -> bool {
    port.link == LinkKind::Roce
}

fn describe_gid(port: &Port, gid_index: u32, entry: &engine::GidEntry) -> ibv_gid_entry {
    ibv_gid_entry {
        gid: ibv_gid { raw: entry.gid.0 },
        gid_index,
        port_num: port.number.into(),
        gid_type: match (is_roce(port), entry.is_v1) {
            (false, _) => GID_IB,
            (true, true) => GID_ROCE_V1,
            (true, false) => GID_ROCE_V2,
        },
        ndev_ifindex: entry.interface_index,
    }
}

/// `None` for an empty place in the table, which programs meet whenever they walk it.
fn gid_entry(port: &Port, index: i64) -> Result<Option<ibv_gid_entry>, Error> {
    match port.gid(index) {
        Ok(entry) => Ok(Some(describe_gid(port, index as u32, &entry))),
        Err(_) if (0..port.limits.gids as i64).contains(&index) => Ok(None),
        Err(error) if error.errno() == libc::ENODATA => {
            Err(engine::Error::invalid("index", index, "below gid_tbl_len").into())
        }
        Err(error) => Err(error.into()),
    }
}

fn check_table_query(flags: u32, entry_size: usize) -> Result<(), Error> {
    match (flags, entry_size) {
        (0, size) if size >= size_of::<ibv_gid_entry>() => Ok(()),
        (0, size) => Err(engine::Error::invalid("entry_size", size as u64, "the size of struct ibv_gid_entry").into()),
        (flags, _) => Err(engine::Error::invalid("flags", flags, "0").into()),
    }
}

export! {
    /// For programs built before the structure grew.
    "IBVERBS_1.1" fn ibv_query_port(context: *mut ibv_context, port_num: u8, attr: *mut ibv_port_attr) -> OrErrno {
        output_sized(attr, offset_of!(ibv_port_attr, port_cap_flags2), attributes(context, port_num)?, "port_attr")
    }

    "IBVERBS_1.16" fn ibv_query_port_speed(context: *mut ibv_context, port_num: u32, speed: *mut u64) -> OrErrno {
        *output(speed, "port_speed")? = (link_of(port(context, port_num)?).megabits_per_second() / 100).into();
        Ok(())
    }

    "IBVERBS_1.1" fn ibv_query_gid(context: *mut ibv_context, port_num: u8, index: c_int, gid: *mut ibv_gid) -> OrMinusOne {
        *output(gid, "gid")? = gid_entry(port(context, port_num)?, index.into())?.unwrap_or_default().gid;
        Ok(())
    }

    fn ibv_query_gid_type(context: *mut ibv_context, port_num: u8, index: u32, kind: *mut u32) -> OrMinusOne {
        let port = port(context, port_num)?;
        *output(kind, "type")? = gid_entry(port, index.into())?.filter(|entry| entry.gid_type == GID_ROCE_V2).map_or(GID_IB, |_| SYSFS_GID_ROCE_V2);
        Ok(())
    }

    "IBVERBS_1.11" fn _ibv_query_gid_ex(context: *mut ibv_context, port_num: u32, index: u32, entry: *mut ibv_gid_entry, flags: u32, size: usize) -> OrErrno {
        check_table_query(flags, size)?;
        let found = gid_entry(port(context, port_num)?, index.into())?;
        output_sized(entry, size, found.ok_or(Error::Silent(libc::ENODATA))?, "entry")
    }

    "IBVERBS_1.11" fn _ibv_query_gid_table(context: *mut ibv_context, entries: *mut ibv_gid_entry, most: usize, flags: u32, size: usize) -> OrNegativeErrno<isize> {
        check_table_query(flags, size)?;
        let mut table = Vec::new();
        for number in Port::FIRST..=inherited(context)?.settings().device().ports {
            let port = port(context, number)?;
            table.extend(port.table().iter().map(|(index, entry)| describe_gid(port, *index as u32, entry)));
        }
        engine::Error::at_most("the number of GIDs", table.len() as u64, most as u64, "max_entries")?;
        for (place, entry) in table.iter().enumerate() {
            output_sized(entries.wrapping_byte_add(place * size), size, *entry, "entries")?;
        }
        Ok(table.len() as isize)
    }

    "IBVERBS_1.1" fn ibv_query_pkey(context: *mut ibv_context, port_num: u8, index: c_int, pkey: *mut u16) -> OrMinusOne {
        *output(pkey, "pkey")? = port(context, port_num)?.pkey(count("index", index)?)?.to_be();
        Ok(())
    }

    "IBVERBS_1.5" fn ibv_get_pkey_index(context: *mut ibv_context, port_num: u8, pkey: u16) -> OrMinusOne<c_int> {
        let index = port(context, port_num)?.pkeys().into_iter().position(|key| key == u16::from_be(pkey));
        index.map(|index| index as c_int).ok_or(Error::Silent(libc::ENOENT))
    }
}

operations! {
    control_path;
    fn ibv_query_port_ex(context: *mut ibv_context, port_num: u8, attr: *mut ibv_port_attr, size: usize) -> OrErrno {
        output_sized(attr, size, attributes(context, port_num)?, "port_attr")
    }
}
