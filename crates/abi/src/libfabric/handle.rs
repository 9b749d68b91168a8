//! The calls that every kind of handle takes, and which go by its class.

use std::os::fd::AsRawFd;

use provider::{EndpointHandle, WaitObject};

use super::*;
use crate::verbs::{Object, destroy};

table! {
    CALLS: fi_ops { close: fi_close, bind: fi_bind, control: fi_control, ops_open: fi_open_ops, tostr: fi_tostr, ops_set: fi_open_ops }
}

absent! {
    fi_open_ops: "extensions";
    fi_tostr: "descriptions of its handles";
}

pub fn header(fclass: usize, context: *mut c_void) -> fid {
    fid { fclass, context, ops: CALLS }
}

/// Makes an object only if there is a place for its handle.
pub unsafe fn open<C: Object<Whole = C>>(
    handle: *mut *mut C,
    whole: C,
    make: impl FnOnce() -> Result<C::Inner, Error>,
) -> Result<(), Error> {
    let place = output(handle, C::NAME)?;
    *place = hand_out(whole, make()?);
    Ok(())
}

/// The class of a handle that came from this provider, and not from another in the same program. Scalable endpoints
/// and contexts count as endpoints.
pub unsafe fn class_of(handle: *const fid) -> Result<usize, Error> {
    match input(handle, "fid")? {
        fid { fclass, ops, .. } if std::ptr::eq(*ops, CALLS) => Ok(match *fclass {
            CLASS_SEP | CLASS_TX_CTX | CLASS_RX_CTX | CLASS_STX_CTX | CLASS_SRX_CTX => CLASS_EP,
            class => class,
        }),
        _ => Err(provider::Error::rule("the handle belongs to another provider").into()),
    }
}

pub fn wrong_class() -> Error {
    provider::Error::rule("the call does not take a handle of this class").into()
}

/// A forked child that tidies up what it inherited succeeds, and changes nothing.
pub unsafe fn close<C: Object>(
    handle: *mut fid,
    end: impl FnOnce(&C::Inner) -> provider::Result<()>,
) -> Result<(), Error> {
    inner(handle.cast::<C>()).map_or(Ok(()), end)?;
    destroy(handle.cast::<C>(), |_| Ok(()))
}

unsafe fn wait_object_of<'a>(handle: *mut fid) -> Result<Option<&'a WaitObject>, Error> {
    Ok(match class_of(handle)? {
        CLASS_CQ => Some(&inner(handle.cast::<fid_cq>())?.queue.wait_object),
        CLASS_CNTR => Some(&inner(handle.cast::<fid_cntr>())?.wait_object),
        CLASS_EQ => Some(&inner(handle.cast::<fid_eq>())?.queue.wait_object),
        _ => None,
    })
}

operations! {
    control_path;
    fn fi_close(handle: *mut fid) -> Status {
        match class_of(handle)? {
            CLASS_FABRIC => close::<fid_fabric>(handle, domain::Fabric::check_unused),
            CLASS_DOMAIN => close::<fid_domain>(handle, |opened| opened.domain.close()),
            CLASS_AV => close::<fid_av>(handle, |addresses| addresses.close()),
            CLASS_CQ => close::<fid_cq>(handle, |cq| cq.queue.close()),
            CLASS_CNTR => close::<fid_cntr>(handle, |counter| counter.close()),
            CLASS_EQ => close::<fid_eq>(handle, |eq| eq.queue.check_unused()),
            CLASS_MR => close::<fid_mr>(handle, |region| { region.close(); Ok(()) }),
            CLASS_PEP => close::<fid_pep>(handle, |(listener, _)| { listener.close(); Ok(()) }),
            CLASS_EP => close::<fid_ep>(handle, endpoint::OpenEndpoint::close),
            CLASS_CONNREQ => events::close_request(handle),
            _ => Err(wrong_class()),
        }
    }

    fn fi_bind(handle: *mut fid, to: *mut fid, flags: u64) -> Status {
        let endpoint = || inner(handle.cast::<fid_ep>()).map(|opened| &opened.endpoint);
        let (events, source) = (|| inner(to.cast::<fid_eq>()).map(|eq| &eq.queue), EndpointHandle(handle as usize));
        Ok(match (class_of(handle)?, class_of(to)?) {
            (CLASS_EP, CLASS_CQ) => endpoint()?.bind_queue(&inner(to.cast::<fid_cq>())?.queue, flags),
            (CLASS_EP, CLASS_CNTR) => endpoint()?.bind_counter(inner(to.cast::<fid_cntr>())?, flags),
            (CLASS_EP, CLASS_AV) => endpoint()?.bind_addresses(inner(to.cast::<fid_av>())?),
            (CLASS_EP, CLASS_EQ) => endpoint()?.bind_events(events()?),
            (CLASS_EP, CLASS_EP) => endpoint()?.bind_shared(endpoint::endpoint_of(to.cast())?),
            (CLASS_MR, CLASS_CNTR) => inner(handle.cast::<fid_mr>())?.bind_counter(inner(to.cast::<fid_cntr>())?, flags),
            (CLASS_AV, CLASS_EQ) => inner(handle.cast::<fid_av>())?.bind_events(events()?, source),
            (CLASS_PEP, CLASS_EQ) => inner(handle.cast::<fid_pep>())?.0.bind(events()?, source),
            (CLASS_DOMAIN, CLASS_EQ) => inner(handle.cast::<fid_domain>())?.domain.bind_events(events()?, flags),
            _ => Err(provider::Error::Unsupported("a binding between handles of these classes")),
        }?)
    }

    fn fi_control(handle: *mut fid, command: c_int, argument: *mut c_void) -> Status {
        let endpoint = || inner(handle.cast::<fid_ep>()).map(|opened| &opened.endpoint);
        match (class_of(handle)?, command, wait_object_of(handle)?) {
            (CLASS_EP, ENABLE, _) => endpoint()?.enable()?,
            (CLASS_EP, GETOPSFLAG, _) => {
                let flags = output(argument.cast::<u64>(), "arg")?;
                *flags = endpoint()?.default_flags(*flags)?;
            }
            (CLASS_EP, SETOPSFLAG, _) => endpoint()?.set_default_flags(*input(argument.cast(), "arg")?)?,
            // A region is enabled from the start.
            (CLASS_MR, ENABLE, _) => {}
            (CLASS_PEP, BACKLOG, _) => {
                let backlog = crate::verbs::count("the backlog", *input(argument.cast(), "arg")?)?;
                inner(handle.cast::<fid_pep>())?.0.set_backlog(backlog as usize);
            }
            (_, GETWAITOBJ, Some(wait_object)) => *output(argument.cast(), "arg")? = wait_object.kind,
            (_, GETWAIT, Some(wait_object)) => {
                let descriptor = wait_object.descriptor().ok_or(Error::Silent(libc::ENODATA))?;
                *output(argument.cast(), "arg")? = descriptor.as_raw_fd();
            }
            _ => return Err(provider::Error::Unsupported("this command on a handle of this class").into()),
        }
        Ok(())
    }

    fn fi_trywait(_fabric: *mut fid_fabric, handles: *const *mut fid, count: c_int) -> Status {
        for &handle in input_list(handles, crate::verbs::count("count", count)? as usize, "fids")? {
            let may_sleep = match class_of(handle)? {
                CLASS_CQ => inner(handle.cast::<fid_cq>())?.queue.may_sleep()?,
                CLASS_CNTR => inner(handle.cast::<fid_cntr>())?.may_sleep()?,
                CLASS_EQ => inner(handle.cast::<fid_eq>())?.queue.may_sleep()?,
                _ => return Err(wrong_class()),
            };
            if !may_sleep {
                return Err(Error::Silent(libc::EAGAIN));
            }
        }
        Ok(())
    }
}
