//! Address handles and multicast groups.

use std::ffi::c_int;

use engine::{Address, AddressAttributes, AddressHandle, CompletionFlags, Port};
use wire::Gid;

use super::*;
use crate::c::*;
use crate::failure::Error;
use crate::guard::{OrErrno, OrMinusOne, OrNegativeErrno, OrNull, export};

const NO_VLAN: u16 = 0xffff;

objects! {
    ibv_ah: "ah" => AddressHandle;
}

impl From<ibv_gid> for Gid {
    fn from(gid: ibv_gid) -> Self {
        // SAFETY: both members are plain bytes.
        Self(unsafe { gid.raw })
    }
}

impl From<&ibv_ah_attr> for AddressAttributes {
    fn from(attr: &ibv_ah_attr) -> Self {
        Self {
            destination: attr.grh.dgid.into(),
            flow_label: attr.grh.flow_label,
            source_index: attr.grh.sgid_index,
            hop_limit: attr.grh.hop_limit,
            traffic_class: attr.grh.traffic_class,
            lid: attr.dlid,
            service_level: attr.sl,
            path_bits: attr.src_path_bits,
            static_rate: attr.static_rate,
            is_global: attr.is_global != 0,
            port: attr.port_num,
        }
    }
}

impl From<AddressAttributes> for ibv_ah_attr {
    fn from(address: AddressAttributes) -> Self {
        let AddressAttributes { flow_label, hop_limit, traffic_class, static_rate, .. } = address;
        Self {
            grh: ibv_global_route {
                dgid: ibv_gid { raw: address.destination.0 },
                flow_label,
                sgid_index: address.source_index,
                hop_limit,
                traffic_class,
            },
            dlid: address.lid,
            sl: address.service_level,
            src_path_bits: address.path_bits,
            static_rate,
            is_global: address.is_global.into(),
            port_num: address.port,
        }
    }
}

fn create(pd: *mut ibv_pd, attributes: AddressAttributes) -> Result<*mut ibv_ah, Error> {
    let (domain, context) = domain_of(pd)?;
    Ok(hand_out(ibv_ah { context, pd, handle: 0 }, AddressHandle::new(domain, attributes)?))
}

fn way_back(port: u8, wc: *mut ibv_wc, grh: *mut ibv_grh) -> Result<AddressAttributes, Error> {
    Port::check_number(port.into())?;
    let wc = input(wc, "wc")?;
    if wc.wc_flags & u32::from(CompletionFlags::GRH.bits()) == 0 {
        if wc.slid != 0 {
            return Ok(AddressAttributes { lid: wc.slid, service_level: wc.sl, port, ..Default::default() });
        }
        return Err(
            engine::Error::Rule("the completion has no IBV_WC_GRH: it must be that of a received datagram").into()
        );
    }
    Ok(AddressAttributes {
        lid: wc.slid,
        service_level: if is_roce() { 0 } else { wc.sl },
        ..AddressAttributes::reply_to(input(grh.cast(), "grh")?)?
    })
}

export! {
    "IBVERBS_1.1" fn ibv_create_ah(pd: *mut ibv_pd, attr: *mut ibv_ah_attr) -> OrNull<ibv_ah> {
        create(pd, input(attr, "attr")?.into())
    }

    "IBVERBS_1.1" fn ibv_init_ah_from_wc(_context: *mut ibv_context, port_num: u8, wc: *mut ibv_wc, grh: *mut ibv_grh, attr: *mut ibv_ah_attr) -> OrMinusOne {
        *output(attr, "ah_attr")? = way_back(port_num, wc, grh)?.into();
        Ok(())
    }

    "IBVERBS_1.1" fn ibv_create_ah_from_wc(pd: *mut ibv_pd, wc: *mut ibv_wc, grh: *mut ibv_grh, port_num: u8) -> OrNull<ibv_ah> {
        create(pd, way_back(port_num, wc, grh)?)
    }

    "IBVERBS_1.1" fn ibv_destroy_ah(ah: *mut ibv_ah) -> OrErrno {
        destroy(ah, |_| Ok(()))
    }

    "IBVERBS_1.1" fn ibv_resolve_eth_l2_from_gid(_context: *mut ibv_context, attr: *mut ibv_ah_attr, mac: *mut [u8; 6], vlan: *mut u16) -> OrNegativeErrno<c_int> {
        let to = Address::new(input(attr, "attr")?.into())?.attributes().destination;
        if !Port::get().is_local(to) {
            return Err(engine::Error::Unsupported("the hardware addresses of other hosts, which it leaves to the kernel").into());
        }
        *output(mac, "eth_mac")? = Port::get().mac;
        output(vlan, "vid").into_iter().for_each(|vlan| *vlan = NO_VLAN);
        Ok(0)
    }

    "IBVERBS_1.1" fn ibv_attach_mcast(qp: *mut ibv_qp, gid: *const ibv_gid, _lid: u16) -> OrErrno {
        Ok(inner(qp)?.pair.attach((*input(gid, "gid")?).into())?)
    }

    "IBVERBS_1.1" fn ibv_detach_mcast(qp: *mut ibv_qp, gid: *const ibv_gid, _lid: u16) -> OrErrno {
        Ok(inner(qp)?.pair.detach((*input(gid, "gid")?).into())?)
    }
}
