//! Under `--check`, the handles that a program holds, and the verdict when it exits.

use std::collections::HashMap;
use std::sync::Once;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use engine::check::{self, Kind, Site};
use sys::{Lock, PerProcess};

/// By address: the C type, the order of making, and the place.
type Handles = (HashMap<usize, (&'static str, u64, Site)>, u64);

static HANDLES: PerProcess<Lock<Handles>> = PerProcess::new();
/// What `exit` was given, once it has been called.
static STATUS: AtomicI32 = AtomicI32::new(-1);

/// A library's destructors run after `atexit` handlers and those of the libraries that use it, any of which may tidy up.
#[used]
#[unsafe(link_section = ".fini_array")]
static DESTRUCTOR: extern "C" fn() = give_verdict;

extern "C" fn note_status(status: i32, _: usize) {
    STATUS.store(status & 0xff, Relaxed);
}

/// A program that fails has no time for tidying up, and its status says enough.
extern "C" fn give_verdict() {
    if STATUS.load(Relaxed) != 0 {
        return;
    }
    super::aside(|| {
        let mut left = Vec::from_iter(std::mem::take(&mut HANDLES.get().lock().0));
        left.sort_by_key(|&(_, (_, order, _))| order);
        for (address, (kind, _, site)) in left {
            check::find(
                Kind::NeverFreed,
                address as u64,
                format_args!("the {kind} at {address:#x} is still there at exit"),
                ("made", &site),
            );
        }
        if check::owes_exit_status() {
            sys::exit_at_once(check::EXIT_STATUS);
        }
    });
}

pub fn note_made<C>(handle: *mut C) {
    static WATCH: Once = Once::new();
    if !check::is_on() {
        return;
    }
    WATCH.call_once(|| sys::on_exit(note_status));
    let kind = std::any::type_name::<C>().rsplit("::").next().unwrap_or_default();
    // Another thread may be holding an event at any exit.
    if Kind::NeverFreed.is_sought() && kind != "rdma_cm_event" {
        let (site, (handles, count)) = (Site::here(), &mut *HANDLES.get().lock());
        *count += 1;
        handles.insert(handle.addr(), (kind, *count, site));
    }
}

/// For a handle that has been freed, or is the library's own to keep.
pub fn excuse<C>(handle: *mut C) {
    if Kind::NeverFreed.is_sought() {
        HANDLES.get().lock().0.remove(&handle.addr());
    }
}
