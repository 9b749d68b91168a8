//! The `never-freed` check of `run --check`: tracks the handles that a program holds, and reports those left at exit.

use std::collections::HashMap;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use engine::check::{self, Kind, Site};
use sys::PerProcess;

struct Handle {
    c_type: &'static str,
    /// Leaks are reported in the order in which the handles were created.
    serial: u64,
    created_at: Site,
}

#[derive(Default)]
struct Handles {
    by_address: HashMap<usize, Handle>,
    last_serial: u64,
}

static HANDLES: PerProcess<Mutex<Handles>> = PerProcess::new();

fn handles() -> MutexGuard<'static, Handles> {
    HANDLES.get().lock().unwrap_or_else(PoisonError::into_inner)
}

/// The status that the program passed to `exit`, or -1 until then.
static EXIT_STATUS: AtomicI32 = AtomicI32::new(-1);

/// The report comes from a destructor of this library, because that runs after the `atexit` handlers and after the
/// destructors of the libraries that use it. Any of those may still free handles.
#[used]
#[unsafe(link_section = ".fini_array")]
static DESTRUCTOR: extern "C" fn() = report_leaks;

extern "C" fn record_exit_status(status: i32, _: usize) {
    EXIT_STATUS.store(status & 0xff, Relaxed);
}

extern "C" fn report_leaks() {
    // A program that fails is not expected to free its handles, and its own exit status must stand.
    if EXIT_STATUS.load(Relaxed) != 0 {
        return;
    }
    crate::isolated(|| {
        // If a signal's handler called `exit`, this very thread may hold the lock.
        let held = HANDLES.peek().and_then(|handles| handles.try_lock().ok());
        let mut leaked = Vec::from_iter(held.into_iter().flat_map(|mut held| std::mem::take(&mut held.by_address)));
        leaked.sort_by_key(|(_, handle)| handle.serial);
        for (address, Handle { c_type, created_at, .. }) in leaked {
            check::find(
                Kind::NeverFreed,
                address as u64,
                format_args!("the {c_type} at {address:#x} is still there at exit"),
                &[("made", &created_at)],
            );
        }
        if check::owes_exit_status() {
            sys::exit_at_once(check::EXIT_STATUS);
        }
    });
}

/// Starts tracking a handle that is about to be given to the program.
pub fn track<C>(handle: *mut C) {
    static EXIT_HANDLER: Once = Once::new();
    if !check::is_on() {
        return;
    }
    EXIT_HANDLER.call_once(|| sys::on_exit(record_exit_status));
    let c_type = std::any::type_name::<C>().rsplit("::").next().unwrap_or_default();
    // Events are not tracked, because another thread may be handling one whenever the program exits.
    if Kind::NeverFreed.is_enabled() && c_type != "rdma_cm_event" {
        let (created_at, mut handles) = (Site::here(), handles());
        handles.last_serial += 1;
        let serial = handles.last_serial;
        handles.by_address.insert(handle.addr(), Handle { c_type, serial, created_at });
    }
}

/// Stops tracking a handle that has been freed, or that the library keeps for itself.
pub fn untrack<C>(handle: *mut C) {
    if Kind::NeverFreed.is_enabled() {
        handles().by_address.remove(&handle.addr());
    }
}
