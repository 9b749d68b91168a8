//! The one context and the default protection and XRC domains that all ids of a process share.
//!
//! As in librdmacm, the domains go with the last id, and the context stays valid for good. But it lets go of the device, with
//! its threads and descriptors, while nothing uses it.

use std::ffi::c_int;
use std::sync::Mutex;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering::*};
use std::{io, ptr};

use ctypes::*;
use sys::{PerProcess, Unpoisoned};

use crate::failure::Error;
use crate::guard::{OrNull, Void, export};
use crate::verbs::*;

/// The result of a verb that has said why it failed, and left the cause in errno.
pub(super) fn made<T>(pointer: *mut T) -> Result<*mut T, Error> {
    if pointer.is_null() {
        return Err(Error::Silent(io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO)));
    }
    Ok(pointer)
}

/// An object that is made on first use. A failure is not remembered.
type Shared<T> = PerProcess<Mutex<AtomicPtr<T>>>;

static CONTEXT: Shared<ibv_context> = PerProcess::new();
static DOMAIN: Shared<ibv_pd> = PerProcess::new();
static XRC_DOMAIN: Shared<ibv_xrcd> = PerProcess::new();
static IDS: PerProcess<AtomicUsize> = PerProcess::new();

/// Counts an id for as long as it lives.
pub(super) struct IdCount(());

impl IdCount {
    pub fn new() -> Self {
        IDS.get().fetch_add(1, SeqCst);
        Self(())
    }
}

impl Drop for IdCount {
    fn drop(&mut self) {
        IDS.get().fetch_sub(1, SeqCst);
    }
}

/// Follows the end of any object. Freeing the domain comes back here, and then finds the lock taken.
pub(crate) fn release_if_unused() {
    let Some(domain) = (IDS.get().load(SeqCst) == 0).then(|| DOMAIN.get().try_lock().ok()).flatten() else { return };
    let is_freed = |pd| destroy::<ibv_pd>(pd, |pd| pd.domain.destroy()).is_ok();
    if IDS.get().load(SeqCst) == 0 && !domain.load(Relaxed).is_null() && is_freed(domain.load(Relaxed)) {
        domain.store(ptr::null_mut(), Relaxed);
    }
    if let Ok(xrcd) = XRC_DOMAIN.get().try_lock()
        && IDS.get().load(SeqCst) == 0
        && !xrcd.load(Relaxed).is_null()
        && destroy(xrcd.load(Relaxed), |domain| domain.close()).is_ok()
    {
        xrcd.store(ptr::null_mut(), Relaxed);
    }
    if let Ok(context) = inner(CONTEXT.get().locked().load(Relaxed)) {
        context.suspend_if_unused();
    }
}

fn shared<T: 'static>(slot: &Shared<T>, make: impl FnOnce() -> Result<*mut T, Error>) -> Result<*mut T, Error> {
    let slot = slot.get().locked();
    if slot.load(Relaxed).is_null() {
        slot.store(make()?, Relaxed);
        intercept::leak_check::untrack(slot.load(Relaxed));
    }
    Ok(slot.load(Relaxed))
}

pub(super) fn context() -> Result<*mut ibv_context, Error> {
    // SAFETY: the list has one device, and is freed after its last use.
    shared(&CONTEXT, || unsafe {
        let list = made(ibv_get_device_list(ptr::null_mut()))?;
        let context = made(ibv_open_device(*list));
        ibv_free_device_list(list);
        context
    })
}

pub(super) fn default_domain() -> Result<*mut ibv_pd, Error> {
    // SAFETY: the context is open.
    shared(&DOMAIN, || made(unsafe { ibv_alloc_pd(context()?) }))
}

/// It has no file, so it is this process's alone.
pub(super) fn default_xrc_domain() -> Result<*mut ibv_xrcd, Error> {
    shared(&XRC_DOMAIN, || {
        let context = context()?;
        Ok(hand_out(ibv_xrcd { context }, inner(context)?.open_xrc_domain(None, engine::XrcOpening::ANY)?))
    })
}

type List = [*mut ibv_context; 2];

export! {
    "RDMACM_1.0" fn rdma_get_devices(num_devices: *mut c_int) -> OrNull<*mut ibv_context> {
        let context = context();
        release_if_unused();
        output(num_devices, "num_devices").into_iter().for_each(|count| *count = context.is_ok().into());
        Ok(Box::into_raw(Box::<List>::new([context?, ptr::null_mut()])).cast())
    }

    "RDMACM_1.0" fn rdma_free_devices(list: *mut *mut ibv_context) -> Void {
        if !list.is_null() {
            // SAFETY: it came from `rdma_get_devices`.
            drop(unsafe { Box::from_raw(list.cast::<List>()) });
        }
        Ok(())
    }
}
