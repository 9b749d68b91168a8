//! The tools that stand between a program and its calls: `--trace`, faults on calls, and the search for objects that
//! are never freed. While none of them is on, a call pays one load and one branch.

mod decode;
pub mod leaks;

use std::cell::Cell;
use std::ffi::c_int;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub use decode::Argument;
use engine::{Faults, Injector};
use sys::PerProcess;

use crate::guard::{CancellationHeld, Convention, guard, set_errno};

/// Cleared by the first call, if that finds no tool on.
static MAY_BE_WATCHED: AtomicBool = AtomicBool::new(true);

thread_local! {
    /// The next call is the one that [`call`] is making.
    static IS_PASSING: Cell<bool> = const { Cell::new(false) };
    /// The errno of the latest call that failed.
    pub static FAILURE: Cell<Option<c_int>> = const { Cell::new(None) };
}

struct Tools {
    traces: bool,
    injector: Injector,
}

/// A forked child counts its own calls. A bad spec is reported when the device is opened.
fn tools() -> &'static Tools {
    static TOOLS: PerProcess<OnceLock<Tools>> = PerProcess::new();
    TOOLS.get().get_or_init(|| {
        let (traces, faults) = (engine::is_set("SOFTFABRIC_TRACE"), Faults::from_environment().unwrap_or_default());
        let injector = Injector::new(faults);
        MAY_BE_WATCHED.store(traces || injector.fails_calls(), Relaxed);
        Tools { traces, injector }
    })
}

#[inline(always)]
pub fn may_be_watched() -> bool {
    MAY_BE_WATCHED.load(Relaxed)
}

/// Runs a tool's own work, which must not disturb the program.
fn aside<T>(work: impl FnOnce() -> T) -> Option<T> {
    let (_held, errno) = (CancellationHeld::new(), std::io::Error::last_os_error().raw_os_error());
    let outcome = catch_unwind(AssertUnwindSafe(work)).ok();
    set_errno(errno.unwrap_or(0));
    outcome
}

/// Makes a call through `again`, which is the entry point itself. `None` for that second entry, which just does the work.
pub fn call<R: Convention<C: Copy + 'static>>(
    name: &'static str,
    arguments: &[Argument<'_>],
    again: impl FnOnce() -> R::C,
) -> Option<R::C> {
    let (before, injected) = if IS_PASSING.take() { None } else { aside(|| begin(name, arguments)) }?;
    FAILURE.set(None);
    let result = match injected {
        Err(error) => guard::<R>(name, || Err(error.into())),
        Ok(()) => {
            IS_PASSING.set(may_be_watched());
            again()
        }
    };
    if let Some(before) = before {
        aside(|| trace(name, &before, arguments, &Argument::new("", &result), FAILURE.get()));
    }
    Some(result)
}

/// Arguments are decoded first, as the call may free or change them.
fn begin(name: &'static str, arguments: &[Argument<'_>]) -> (Option<String>, engine::Result<()>) {
    let Tools { traces, injector } = tools();
    let injected = injector.call(name);
    if injected.is_err() {
        decode::blame_first_request(arguments);
    }
    (traces.then(|| decode::inputs(name, arguments)), injected)
}

/// For a call that blocks, and returns -1 with errno on failure.
pub fn returned(name: &'static str, arguments: &[Argument<'_>], result: &Argument<'_>) {
    let failure = std::io::Error::last_os_error().raw_os_error().filter(|_| result.as_int() < 0);
    aside(|| tools().traces.then(|| trace(name, &decode::inputs(name, arguments), arguments, result, failure)));
}

fn trace(name: &str, inputs: &str, arguments: &[Argument<'_>], result: &Argument<'_>, failure: Option<c_int>) {
    let outcome = match (name, result.as_int(), failure) {
        // A program spins on these.
        ("ibv_poll_cq", 0, _) | ("ibv_start_poll" | "ibv_next_poll", 2, None) | (.., Some(libc::EAGAIN)) => return,
        (.., Some(errno)) => engine::errno_name(errno).map_or(format!(" (errno {errno})"), |name| format!(" ({name})")),
        (.., None) => decode::outputs(name, arguments, result),
    };
    let line = format!("softfabric[{}]: {name}({inputs}){}{outcome}\n", std::process::id(), decode::result(result));
    // Rust's own stderr takes a lock, which a forked child could find held.
    // SAFETY: the descriptor is borrowed for one write, and never closed.
    let _ = std::mem::ManuallyDrop::new(unsafe { <std::fs::File as std::os::fd::FromRawFd>::from_raw_fd(2) })
        .write_all(line.as_bytes());
}
