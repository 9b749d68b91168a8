//! Scalable endpoints, their contexts, and shared contexts.

use std::ptr::null_mut;

use provider::{Endpoint, Role, Terms};

use super::endpoint::open_endpoint;
use super::*;

/// Attributes that are absent leave the terms as they are, and so do capabilities of zero.
unsafe fn with_transmit(terms: &Terms, attributes: *const fi_tx_attr) -> Terms {
    present(attributes).map_or(terms.clone(), |tx| Terms { transmit_flags: tx.op_flags, ..with_caps(terms, tx.caps) })
}

unsafe fn with_receive(terms: &Terms, attributes: *const fi_rx_attr) -> Terms {
    present(attributes).map_or(terms.clone(), |rx| Terms { receive_flags: rx.op_flags, ..with_caps(terms, rx.caps) })
}

fn with_caps(terms: &Terms, caps: u64) -> Terms {
    Terms { caps: if caps == 0 { terms.caps } else { caps }, ..terms.clone() }
}

unsafe fn open_on(
    domain: *mut fid_domain,
    role: Role,
    terms: Terms,
    handle: (*mut *mut fid_ep, fid),
) -> Result<(), Error> {
    let opened = inner(domain)?;
    open_endpoint(handle, (opened.fabric.version(), terms), |terms| {
        Ok((Endpoint::new(&opened.domain, terms, role, None)?, null_mut()))
    })
}

unsafe fn open_context(
    sep: *mut fid_ep,
    (role, index): (Role, c_int),
    terms: impl FnOnce(&Terms) -> Terms,
    handle: (*mut *mut fid_ep, fid),
) -> Result<(), Error> {
    if handle::class_of(sep.cast())? != CLASS_EP {
        return Err(handle::wrong_class());
    }
    let (opened, index) = (inner(sep)?, crate::verbs::count("index", index)? as usize);
    open_endpoint(handle, (opened.version, terms(&opened.terms)), |terms| {
        Ok((opened.endpoint.open_context(role, index, terms)?, null_mut()))
    })
}

operations! {
    control_path;
    fn fi_scalable_ep(domain: *mut fid_domain, info: *const fi_info, sep: *mut *mut fid_ep, context: *mut c_void) -> Status {
        open_on(domain, Role::Scalable, info::terms_of(input(info, "info")?)?, (sep, header(CLASS_SEP, context)))
    }

    fn fi_tx_context(sep: *mut fid_ep, index: c_int, attributes: *const fi_tx_attr, ep: *mut *mut fid_ep, context: *mut c_void) -> Status {
        open_context(sep, (Role::Transmit, index), |terms| with_transmit(terms, attributes), (ep, header(CLASS_TX_CTX, context)))
    }

    fn fi_rx_context(sep: *mut fid_ep, index: c_int, attributes: *const fi_rx_attr, ep: *mut *mut fid_ep, context: *mut c_void) -> Status {
        open_context(sep, (Role::Receive, index), |terms| with_receive(terms, attributes), (ep, header(CLASS_RX_CTX, context)))
    }

    fn fi_stx_context(domain: *mut fid_domain, attributes: *const fi_tx_attr, stx: *mut *mut fid_ep, context: *mut c_void) -> Status {
        open_on(domain, Role::SharedTransmit, with_transmit(&inner(domain)?.terms, attributes), (stx, header(CLASS_STX_CTX, context)))
    }

    fn fi_srx_context(domain: *mut fid_domain, attributes: *const fi_rx_attr, srx: *mut *mut fid_ep, context: *mut c_void) -> Status {
        open_on(domain, Role::SharedReceive, with_receive(&inner(domain)?.terms, attributes), (srx, header(CLASS_SRX_CTX, context)))
    }
}
