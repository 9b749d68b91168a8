//! Fabrics, domains and memory regions.

use std::sync::Arc;

use libc::iovec;
use provider::{Buffer, Domain, Region, Terms, Version};

use super::*;

/// Each object that is opened on a fabric holds a clone, so the reference count says whether the fabric is in use.
#[derive(Clone)]
pub struct Fabric(Arc<Version>);

impl Fabric {
    pub fn version(&self) -> Version {
        *self.0
    }

    pub fn check_unused(&self) -> provider::Result<()> {
        provider::Error::unused("fabric", Arc::strong_count(&self.0) - 1, "domains, event queues or passive endpoints")
    }
}

pub struct OpenDomain {
    pub domain: Domain,
    pub fabric: Fabric,
    /// Shared contexts take from these what their own attributes leave out.
    pub terms: Terms,
}

objects! {
    fid_fabric: "fabric" => Fabric;
    fid_domain: "domain" => OpenDomain;
    fid_mr: "mr" => Region;
}

table! {
    FABRIC: fi_ops_fabric {
        domain: fi_domain,
        passive_ep: endpoint::fi_passive_ep,
        eq_open: events::fi_eq_open,
        wait_open: fi_wait_open,
        trywait: handle::fi_trywait,
        domain2: fi_domain2,
    }
    DOMAIN: fi_ops_domain {
        av_open: addresses::fi_av_open,
        cq_open: completions::fi_cq_open,
        endpoint: endpoint::fi_endpoint,
        scalable_ep: contexts::fi_scalable_ep,
        cntr_open: counter::fi_cntr_open,
        poll_open: fi_poll_open,
        stx_ctx: contexts::fi_stx_context,
        srx_ctx: contexts::fi_srx_context,
        query_atomic: atomic::fi_query_atomic,
        query_collective: endpoint::fi_collective,
        endpoint2: fi_endpoint2,
    }
    REGIONS: fi_ops_mr { reg: fi_mr_reg, regv: fi_mr_regv, regattr: fi_mr_regattr }
}

absent! {
    fi_wait_open: "wait sets";
    fi_poll_open: "poll sets";
    fi_domain2: "flags on a domain";
    fi_endpoint2: "flags on an endpoint";
}

unsafe fn register(domain: *mut fid, attributes: &fi_mr_attr, flags: u64, mr: *mut *mut fid_mr) -> Result<(), Error> {
    // Any region that peers may write can take a counter, so the notice that this one will changes nothing.
    provider::Error::only_flags(flags, RMA_EVENT)?;
    let [piece] = input_list(attributes.mr_iov, attributes.iov_count, "iov")? else {
        return Err(provider::Error::rule("a region is one buffer (mr_iov_limit)").into());
    };
    if attributes.offset != 0 {
        return Err(provider::Error::rule("the offset is reserved, and must be 0").into());
    }
    // SAFETY: by registering it, the program gives the range over until it closes the region.
    let buffer = unsafe { Buffer::new(piece.iov_base as usize, piece.iov_len) };
    let (domain, place) = (&inner(domain.cast::<fid_domain>())?.domain, output(mr, "mr")?);
    let region = Region::new(domain, buffer, attributes.access, attributes.requested_key)?;
    *place =
        hand_out(fid_mr { fid: header(CLASS_MR, attributes.context), key: region.key, ..Default::default() }, region);
    Ok(())
}

operations! {
    control_path;
    fn fi_fabric(attributes: *const fi_fabric_attr, fabric: *mut *mut fid_fabric, context: *mut c_void) -> Status {
        let api_version = input(attributes, "attr")?.api_version;
        let whole = fid_fabric { fid: header(CLASS_FABRIC, context), ops: FABRIC, api_version };
        open(fabric, whole, || Ok(Fabric(Arc::new(Version(api_version)))))
    }

    fn fi_domain(fabric: *mut fid_fabric, info: *const fi_info, domain: *mut *mut fid_domain, context: *mut c_void) -> Status {
        let (fabric, terms) = (inner(fabric)?.clone(), info::terms_of(input(info, "info")?)?);
        let whole = fid_domain { fid: header(CLASS_DOMAIN, context), ops: DOMAIN, mr: REGIONS };
        open(domain, whole, || Ok(OpenDomain { domain: Domain::new(&terms)?, fabric, terms }))
    }

    fn fi_mr_reg(domain: *mut fid, buffer: *mut c_void, length: usize, access: u64, offset: u64, requested_key: u64, flags: u64, mr: *mut *mut fid_mr, context: *mut c_void) -> Status {
        let mr_iov = &iovec { iov_base: buffer, iov_len: length };
        register(domain, &fi_mr_attr { mr_iov, iov_count: 1, access, offset, requested_key, context, ..Default::default() }, flags, mr)
    }

    fn fi_mr_regv(domain: *mut fid, mr_iov: *const iovec, iov_count: usize, access: u64, offset: u64, requested_key: u64, flags: u64, mr: *mut *mut fid_mr, context: *mut c_void) -> Status {
        register(domain, &fi_mr_attr { mr_iov, iov_count, access, offset, requested_key, context, ..Default::default() }, flags, mr)
    }

    /// Without `FI_HMEM` and authorization keys, the fields after the context mean nothing.
    fn fi_mr_regattr(domain: *mut fid, attributes: *const fi_mr_attr, flags: u64, mr: *mut *mut fid_mr) -> Status {
        register(domain, input(attributes, "attr")?, flags, mr)
    }
}
