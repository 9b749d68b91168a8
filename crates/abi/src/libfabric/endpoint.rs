//! Active and passive endpoints: their options, names and connections.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use provider::limits::MAX_CONNECTION_DATA;
use provider::{Endpoint, EndpointHandle, PassiveEndpoint, Role, Terms, Version};

use super::addresses::{put_address, read_address};
use super::domain::Fabric;
use super::handle::{class_of, wrong_class};
use super::*;
use crate::rdmacm::sockaddr;

pub struct OpenEndpoint {
    pub endpoint: Endpoint,
    pub version: Version,
    /// The contexts of a scalable endpoint take from these what their own attributes leave out.
    pub terms: Box<Terms>,
    /// The handle of the request that it was opened with, or NULL.
    request: *mut fid,
}

impl OpenEndpoint {
    pub fn close(&self) -> provider::Result<()> {
        self.endpoint.close()?;
        // SAFETY: the program gave the request's handle over to this endpoint. Closing fails only for NULL.
        let _ = unsafe { handle::close::<fid>(self.request, |_| Ok(())) };
        Ok(())
    }
}

/// Hands out an endpoint or a context. All have the layout of `fid_ep`, of which `fid_stx` is the start.
pub unsafe fn open_endpoint(
    (ep, head): (*mut *mut fid_ep, fid),
    (version, terms): (Version, Terms),
    make: impl FnOnce(&Terms) -> provider::Result<(Endpoint, *mut fid)>,
) -> Result<(), Error> {
    let whole = fid_ep {
        fid: head,
        ops: CALLS,
        cm: CONNECTIONS,
        msg: messages::untagged_calls(),
        rma: rma::calls(),
        tagged: messages::tagged_calls(),
        atomic: atomic::calls(),
        collective: COLLECTIVES,
    };
    open(ep, whole, || {
        let (endpoint, request) = make(&terms)?;
        Ok(OpenEndpoint { endpoint, version, terms: Box::new(terms), request })
    })?;
    let handle = *output(ep, "ep")?;
    endpoint_of(handle).map(|endpoint| endpoint.set_handle(EndpointHandle(handle as usize)))
}

objects! {
    fid_ep: "ep" => OpenEndpoint;
    fid_pep: "pep" => (Arc<PassiveEndpoint>, Fabric);
}

table! {
    CALLS: fi_ops_ep {
        cancel: fi_cancel,
        getopt: fi_getopt,
        setopt: fi_setopt,
        tx_ctx: contexts::fi_tx_context,
        rx_ctx: contexts::fi_rx_context,
        rx_size_left: fi_size_left,
        tx_size_left: fi_size_left,
    }
    CONNECTIONS: fi_ops_cm {
        setname: fi_setname,
        getname: fi_getname,
        getpeer: fi_getpeer,
        connect: fi_connect,
        listen: fi_listen,
        accept: fi_accept,
        reject: fi_reject,
        shutdown: fi_shutdown,
        join: fi_join,
    }
    COLLECTIVES: fi_ops_collective {
        barrier: fi_collective,
        broadcast: fi_collective,
        alltoall: fi_collective,
        allreduce: fi_collective,
        allgather: fi_collective,
        reduce_scatter: fi_collective,
        reduce: fi_collective,
        scatter: fi_collective,
        gather: fi_collective,
        msg: fi_collective,
        barrier2: fi_collective,
    }
}

absent! {
    fi_size_left: "the room left in a queue";
    fi_join: "multicast";
    fi_collective: "collective operations";
}

#[inline(always)]
pub unsafe fn endpoint_of<'a>(ep: *mut fid_ep) -> Result<&'a Endpoint, Error> {
    Ok(&inner(ep)?.endpoint)
}

/// For the calls that both classes have in their tables.
unsafe fn active<'a>(handle: *mut fid) -> Result<&'a Endpoint, Error> {
    if class_of(handle)? == CLASS_EP { endpoint_of(handle.cast()) } else { Err(wrong_class()) }
}

pub unsafe fn passive<'a>(handle: *mut fid) -> Result<&'a Arc<PassiveEndpoint>, Error> {
    if class_of(handle)? == CLASS_PEP { Ok(&inner(handle.cast::<fid_pep>())?.0) } else { Err(wrong_class()) }
}

unsafe fn request_of<'a>(handle: *mut fid) -> Result<&'a events::OpenRequest, Error> {
    if class_of(handle)? == CLASS_CONNREQ { inner(handle) } else { Err(wrong_class()) }
}

/// Programs pass an empty buffer to learn the length, so this failure is not reported on stderr.
fn check_fit(fits: bool) -> Result<(), Error> {
    if fits { Ok(()) } else { Err(Error::Silent(ETOOSMALL)) }
}

operations! {
    control_path;
    fn fi_endpoint(domain: *mut fid_domain, info: *const fi_info, ep: *mut *mut fid_ep, context: *mut c_void) -> Status {
        let (opened, info) = (inner(domain)?, input(info, "info")?);
        let reserver = passive(info.handle).ok();
        let request = (!info.handle.is_null() && reserver.is_none()).then(|| request_of(info.handle)).transpose()?;
        if request.is_some_and(|request| request.has_endpoint.load(Relaxed)) {
            return Err(provider::Error::State("the request has an endpoint already").into());
        }
        open_endpoint((ep, header(CLASS_EP, context)), (opened.fabric.version(), info::terms_of(info)?), |terms| {
            let endpoint = Endpoint::new(&opened.domain, terms, Role::Whole, request.map(|opened| opened.request.clone()))?;
            reserver.map_or(Ok(()), |reserver| endpoint.inherit(reserver)).inspect_err(|_| _ = endpoint.close())?;
            request.inspect(|request| request.has_endpoint.store(true, Relaxed));
            Ok((endpoint, request.map_or(std::ptr::null_mut(), |_| info.handle)))
        })
    }

    fn fi_passive_ep(fabric: *mut fid_fabric, info: *const fi_info, pep: *mut *mut fid_pep, context: *mut c_void) -> Status {
        let (fabric, terms) = (inner(fabric)?.clone(), info::terms_of(input(info, "info")?)?);
        let whole = fid_pep { fid: header(CLASS_PEP, context), ops: CALLS, cm: CONNECTIONS };
        open(pep, whole, || Ok((PassiveEndpoint::new(terms)?, fabric)))
    }

    fn fi_cancel(handle: *mut fid, context: usize) -> Count {
        if context == 0 {
            return Err(Error::Null("context"));
        }
        active(handle)?.cancel(context);
        Ok(0)
    }

    /// Programs probe for options, so an unknown one is not reported on stderr.
    fn fi_getopt(handle: *mut fid, level: c_int, name: c_int, value: *mut c_void, length: *mut usize) -> Status {
        let number = match (level, name) {
            (OPT_ENDPOINT, OPT_MIN_MULTI_RECV) => active(handle)?.min_multi_receive(),
            (OPT_ENDPOINT, OPT_CM_DATA_SIZE) => MAX_CONNECTION_DATA,
            _ => return Err(Error::Silent(libc::ENOPROTOOPT)),
        };
        check_fit(std::mem::replace(output(length, "optlen")?, size_of::<usize>()) >= size_of::<usize>())?;
        put_bytes(&number.to_ne_bytes(), value, size_of::<usize>()).map(drop)
    }

    fn fi_setopt(handle: *mut fid, level: c_int, name: c_int, value: *const u8, length: usize) -> Status {
        if (level, name) != (OPT_ENDPOINT, OPT_MIN_MULTI_RECV) {
            return Err(Error::Silent(libc::ENOPROTOOPT));
        }
        let bytes = input_list(value, length, "optval")?.try_into().map_err(|_| provider::Error::rule("the option is a size_t"))?;
        active(handle).map(|endpoint| endpoint.set_min_multi_receive(usize::from_ne_bytes(bytes)))
    }

    fn fi_setname(handle: *mut fid, name: *const c_void, length: usize) -> Status {
        let name = read_address(name, length)?;
        Ok(if class_of(handle)? == CLASS_PEP { passive(handle)?.set_name(name) } else { active(handle)?.set_name(name) }?)
    }

    fn fi_getname(handle: *mut fid, name: *mut c_void, length: *mut usize) -> Status {
        let own = if class_of(handle)? == CLASS_PEP { passive(handle)?.name() } else { active(handle)?.name() }?;
        check_fit(put_address(own, name, length)?)
    }

    fn fi_getpeer(handle: *mut fid, name: *mut c_void, length: *mut usize) -> Status {
        check_fit(put_address(active(handle)?.peer()?, name, length)?)
    }

    /// With no address, it is the destination of the endpoint's `fi_info`.
    fn fi_connect(handle: *mut fid, to: *const c_void, data: *const u8, length: usize) -> Status {
        Ok(active(handle)?.connect(sockaddr::read_optional(to.cast())?, input_list(data, length, "param")?)?)
    }

    fn fi_listen(handle: *mut fid) -> Status {
        Ok(passive(handle)?.listen()?)
    }

    fn fi_accept(handle: *mut fid, data: *const u8, length: usize) -> Status {
        Ok(active(handle)?.accept(input_list(data, length, "param")?)?)
    }

    fn fi_reject(_pep: *mut fid, request: *mut fid, data: *const u8, length: usize) -> Status {
        request_of(request)?.request.reject(input_list(data, length, "param")?)?;
        events::close_request(request)
    }

    fn fi_shutdown(handle: *mut fid, _flags: u64) -> Status {
        Ok(active(handle)?.shut_down()?)
    }
}
