//! Protection, parent, thread and XRC domains.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use ctypes::*;
use engine::{Domain, UseCount, XrcDomain, XrcOpening};

use super::*;
use crate::failure::Error;
use crate::guard::{OrErrno, OrNull, export, operations};

const XRCD_FD_AND_FLAGS: u32 = 0b11;
/// Allocators, their context, and leave to use unprotected memory. Queues lie in shared memory, so none is called on.
const PARENT_OPTIONS: u64 = 0b111;

/// A parent domain is another name for its protection domain.
pub(crate) struct Pd {
    pub domain: Arc<Domain>,
    parent: Option<Parent>,
}

struct Parent {
    thread_domain: Option<Arc<UseCount>>,
}

objects! {
    ibv_pd: "pd" => Pd;
    ibv_td: "td" => Arc<UseCount>;
    ibv_xrcd: "xrcd" => Arc<XrcDomain>;
}

/// A protection domain, and the context that it was made in.
pub(crate) unsafe fn domain_of<'a>(pd: *mut ibv_pd) -> Result<(&'a Arc<Domain>, *mut ibv_context), Error> {
    Ok((&inner(pd)?.domain, input(pd, "pd")?.context))
}

export! {
    "IBVERBS_1.1" fn ibv_alloc_pd(context: *mut ibv_context) -> OrNull<ibv_pd> {
        let domain = inner(context)?.alloc_domain()?;
        Ok(hand_out(ibv_pd { context, handle: domain.handle }, Pd { domain, parent: None }))
    }

    "IBVERBS_1.1" fn ibv_dealloc_pd(pd: *mut ibv_pd) -> OrErrno {
        destroy(pd, |pd| {
            let Some(parent) = &pd.parent else { return pd.domain.destroy() };
            parent.thread_domain.iter().map(|users| &**users).chain([&pd.domain.users]).for_each(UseCount::leave);
            Ok(())
        })
    }
}

operations! {
    control_path;
    fn ibv_alloc_td(context: *mut ibv_context, attr: *mut ibv_td_init_attr) -> OrNull<ibv_td> {
        only_bits(input(attr, "init_attr")?.comp_mask, 0, "options for a thread domain")?;
        Ok(hand_out(ibv_td { context }, Arc::default()))
    }

    fn ibv_dealloc_td(td: *mut ibv_td) -> OrErrno {
        destroy(td, |users| users.check_none("thread domain", "parent domains"))
    }

    fn ibv_alloc_parent_domain(context: *mut ibv_context, attr: *mut ibv_parent_domain_init_attr) -> OrNull<ibv_pd> {
        let attr = input(attr, "attr")?;
        only_bits(attr.comp_mask, PARENT_OPTIONS, "those options for a parent domain")?;
        let (domain, thread_domain) = (inner(attr.pd)?.domain.clone(), optional(attr.td)?.cloned());
        thread_domain.iter().map(|users| &**users).chain([&domain.users]).for_each(UseCount::enter);
        Ok(hand_out(ibv_pd { context, handle: domain.handle }, Pd { domain, parent: Some(Parent { thread_domain }) }))
    }

    fn ibv_open_xrcd(context: *mut ibv_context, attr: *mut ibv_xrcd_init_attr) -> OrNull<ibv_xrcd> {
        let attr = input(attr, "xrcd_init_attr")?;
        only_bits(attr.comp_mask, XRCD_FD_AND_FLAGS.into(), "those options for an XRC domain")?;
        if attr.comp_mask != XRCD_FD_AND_FLAGS {
            return Err(engine::Error::Rule("comp_mask needs IBV_XRCD_INIT_ATTR_FD and IBV_XRCD_INIT_ATTR_OFLAGS").into());
        }
        // SAFETY: the descriptor is only given to `fstat`, which checks it.
        let file = (attr.fd != -1).then(|| unsafe { BorrowedFd::borrow_raw(attr.fd) });
        let has = |flags| attr.oflags & flags == flags;
        let opening = XrcOpening { may_create: has(libc::O_CREAT), may_exist: !has(libc::O_CREAT | libc::O_EXCL) };
        Ok(hand_out(ibv_xrcd { context }, inner(context)?.open_xrc_domain(file, opening)?))
    }

    fn ibv_close_xrcd(xrcd: *mut ibv_xrcd) -> OrErrno {
        destroy(xrcd, |domain| domain.close())
    }
}
