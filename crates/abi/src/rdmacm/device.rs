//! The context, and the default protection and XRC domains, that all ids on one device share.
//!
//! As in librdmacm, the domains go with the last id, and the context stays valid for good. But it lets go of the device, with
//! its threads and descriptors, while nothing uses it. A device that has failed gets a new context.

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

/// Each domain is made on first use. A failure is not remembered.
struct Shared {
    index: usize,
    context: AtomicPtr<ibv_context>,
    domain: AtomicPtr<ibv_pd>,
    xrc_domain: AtomicPtr<ibv_xrcd>,
}

static DEVICES: PerProcess<Mutex<Vec<Shared>>> = PerProcess::new();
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

/// Follows the end of any object. Freeing a domain comes back here, and then finds the lock taken.
pub(crate) fn release_if_unused() {
    unsafe fn free<C: Object>(slot: &AtomicPtr<C>, end: impl FnOnce(&C::Inner) -> engine::Result<()>) {
        if IDS.get().load(SeqCst) == 0 && !slot.load(Relaxed).is_null() && destroy(slot.load(Relaxed), end).is_ok() {
            slot.store(ptr::null_mut(), Relaxed);
        }
    }
    let Some(devices) = (IDS.get().load(SeqCst) == 0).then(|| DEVICES.get().try_lock().ok()).flatten() else { return };
    for Shared { context, domain, xrc_domain, .. } in devices.iter() {
        // SAFETY: the list holds only live handles of this library, and its lock keeps others from freeing them.
        unsafe {
            free(domain, |pd| pd.domain.destroy());
            free(xrc_domain, |domain| domain.close());
            inner(context.load(Relaxed)).into_iter().for_each(|context| context.suspend_if_unused());
        }
    }
}

fn kept<T>(pointer: *mut T) -> *mut T {
    intercept::leak_check::untrack(pointer);
    pointer
}

/// That of the device with this index.
pub(super) fn context(index: usize) -> Result<*mut ibv_context, Error> {
    let mut devices = DEVICES.get().locked();
    let its = devices.iter().filter(|device| device.index == index).map(|device| device.context.load(Relaxed));
    // SAFETY: the list holds only contexts that this library opened, and it never closes them.
    let works = |&context: &_| unsafe { inner::<ibv_context>(context) }.is_ok_and(|context| !context.has_failed());
    if let Some(context) = its.last().filter(works) {
        return Ok(context);
    }
    // SAFETY: the device is one of the list's, or null.
    let context = kept(made(unsafe { ibv_open_device(device_at(index)) })?);
    devices.push(Shared {
        index,
        context: context.into(),
        domain: AtomicPtr::default(),
        xrc_domain: AtomicPtr::default(),
    });
    Ok(context)
}

fn shared<T>(
    context: *mut ibv_context,
    slot: fn(&Shared) -> &AtomicPtr<T>,
    make: impl FnOnce() -> Result<*mut T, Error>,
) -> Result<*mut T, Error> {
    let devices = DEVICES.get().locked();
    let slot = devices.iter().find(|device| device.context.load(Relaxed) == context).map(slot);
    let slot =
        slot.ok_or(engine::Error::Rule("id->verbs is a context of the program's own, which has no default domain"))?;
    if slot.load(Relaxed).is_null() {
        slot.store(kept(make()?), Relaxed);
    }
    Ok(slot.load(Relaxed))
}

pub(super) unsafe fn default_domain(context: *mut ibv_context) -> Result<*mut ibv_pd, Error> {
    // SAFETY: the context is open.
    shared(context, |device| &device.domain, || made(unsafe { ibv_alloc_pd(context) }))
}

/// It has no file, so it is this process's alone.
pub(super) unsafe fn default_xrc_domain(context: *mut ibv_context) -> Result<*mut ibv_xrcd, Error> {
    let open = || Ok(hand_out(ibv_xrcd { context }, inner(context)?.open_xrc_domain(None, engine::XrcOpening::ANY)?));
    shared(context, |device| &device.xrc_domain, open)
}

export! {
    "RDMACM_1.0" fn rdma_get_devices(num_devices: *mut c_int) -> OrNull<*mut ibv_context> {
        let contexts: Result<Vec<_>, _> = present_devices().into_iter().map(context).collect();
        release_if_unused();
        output(num_devices, "num_devices").into_iter().for_each(|count| *count = 0);
        Ok(hand_out_list(&contexts?, num_devices))
    }

    "RDMACM_1.0" fn rdma_free_devices(list: *mut *mut ibv_context) -> Void {
        if !list.is_null() {
            // SAFETY: it came from `rdma_get_devices`.
            drop(unsafe { Box::from_raw(list.cast::<List<ibv_context>>()) });
        }
        Ok(())
    }
}
