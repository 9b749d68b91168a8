//! Address handles and multicast groups.

use std::ffi::c_int;

use ctypes::*;
use engine::{AddressAttributes, AddressHandle, CompletionFlags};

use super::*;
use crate::failure::Error;
use crate::guard::{OrErrno, OrMinusOne, OrNegativeErrno, OrNull, export};

const NO_VLAN: u16 = 0xffff;

objects! {
    ibv_ah: "ah" => AddressHandle;
}

unsafe fn create(pd: *mut ibv_pd, attributes: AddressAttributes) -> Result<*mut ibv_ah, Error> {
    let (domain, context) = domain_of(pd)?;
    Ok(hand_out(ibv_ah { context, pd, handle: 0 }, AddressHandle::new(domain, attributes)?))
}

unsafe fn way_back(
    context: *mut ibv_context,
    port: u8,
    wc: *mut ibv_wc,
    grh: *mut ibv_grh,
) -> Result<AddressAttributes, Error> {
    let own = super::port(context, port)?;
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
        service_level: if is_roce(own) { 0 } else { wc.sl },
        ..own.reply_to(input(grh.cast(), "grh")?)?
    })
}

export! {
    "IBVERBS_1.1" fn ibv_create_ah(pd: *mut ibv_pd, attr: *mut ibv_ah_attr) -> OrNull<ibv_ah> {
        create(pd, input(attr, "attr")?.into())
    }

    "IBVERBS_1.1" fn ibv_init_ah_from_wc(context: *mut ibv_context, port_num: u8, wc: *mut ibv_wc, grh: *mut ibv_grh, attr: *mut ibv_ah_attr) -> OrMinusOne {
        *output(attr, "ah_attr")? = way_back(context, port_num, wc, grh)?.into();
        Ok(())
    }

    "IBVERBS_1.1" fn ibv_create_ah_from_wc(pd: *mut ibv_pd, wc: *mut ibv_wc, grh: *mut ibv_grh, port_num: u8) -> OrNull<ibv_ah> {
        create(pd, way_back(input(pd, "pd")?.context, port_num, wc, grh)?)
    }

    "IBVERBS_1.1" fn ibv_destroy_ah(ah: *mut ibv_ah) -> OrErrno {
        destroy(ah, |_| Ok(()))
    }

    "IBVERBS_1.1" fn ibv_resolve_eth_l2_from_gid(context: *mut ibv_context, attr: *mut ibv_ah_attr, mac: *mut [u8; 6], vlan: *mut u16) -> OrNegativeErrno<c_int> {
        let own = port(context, input(attr, "attr")?.port_num)?;
        let to = own.address(input(attr, "attr")?.into())?.attributes.destination;
        if !own.is_local(to) {
            return Err(engine::Error::Unsupported("the hardware addresses of other hosts, which it leaves to the kernel").into());
        }
        *output(mac, "eth_mac")? = own.mac();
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
