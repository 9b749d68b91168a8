//! The hook at the start of every entry point, which traces calls and injects faults into them. While neither is
//! switched on, it costs a call one load and one branch.

use std::cell::Cell;
use std::ffi::c_int;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use ctypes::{ibv_recv_wr, ibv_send_wr};
use engine::{Faults, Injector};
use sys::PerProcess;

use crate::{Argument, isolated, trace};

/// The first call clears this if it finds that there is nothing to trace or inject.
static MAY_BE_ACTIVE: AtomicBool = AtomicBool::new(true);

thread_local! {
    /// Set while [`call`] re-enters an entry point, so that the inner call is not hooked again.
    static IS_REENTERING: Cell<bool> = const { Cell::new(false) };
    /// The errno of the latest call that failed.
    static FAILURE: Cell<Option<c_int>> = const { Cell::new(None) };
}

struct Config {
    traces: bool,
    injector: Injector,
}

/// A forked child gets a new injector, and so counts its own calls. An invalid fault specification is ignored here,
/// because opening the device reports it.
fn config() -> &'static Config {
    static CONFIG: PerProcess<OnceLock<Config>> = PerProcess::new();
    CONFIG.get().get_or_init(|| {
        let (traces, faults) = (engine::is_set("SOFTFABRIC_TRACE"), Faults::from_environment().unwrap_or_default());
        let injector = Injector::new(faults);
        MAY_BE_ACTIVE.store(traces || injector.fails_calls(), Relaxed);
        Config { traces, injector }
    })
}

/// Whether an entry point must go through [`call`] or [`after_blocking_call`].
#[inline(always)]
pub fn may_be_active() -> bool {
    MAY_BE_ACTIVE.load(Relaxed)
}

/// Notes that the current call failed, so that its trace line shows the errno.
pub fn record_failure(errno: c_int) {
    FAILURE.set(Some(errno));
}

/// Makes the call `name` through `reenter`, which calls the entry point again, or fails it through `fail` if a fault is
/// due. Returns `None` in the re-entered call, which must then do the work itself.
///
/// # Safety
///
/// `arguments` must be valid for the C function `name`, as its manual page describes them, and `reenter` must call it.
#[inline(never)]
pub unsafe fn call<C: Copy + 'static>(
    name: &'static str,
    arguments: &[Argument<'_>],
    reenter: &dyn Fn() -> C,
    fail: fn(&'static str, engine::Error) -> C,
) -> Option<C> {
    let (inputs, injected) = if IS_REENTERING.take() { None } else { isolated(|| before_call(name, arguments)) }?;
    FAILURE.set(None);
    let result = match injected {
        Err(error) => fail(name, error),
        Ok(()) => {
            IS_REENTERING.set(may_be_active());
            reenter()
        }
    };
    if let Some(inputs) = inputs {
        isolated(|| trace::write_line(name, &inputs, arguments, &Argument::new("", &result), FAILURE.get()));
    }
    Some(result)
}

/// Decodes the arguments now, because the call may free or change them, and decides whether to inject a fault.
fn before_call(name: &'static str, arguments: &[Argument<'_>]) -> (Option<String>, engine::Result<()>) {
    let Config { traces, injector } = config();
    let injected = injector.call(name).map_err(engine::Error::from);
    if injected.is_err() {
        set_bad_wr(arguments);
    }
    (traces.then(|| trace::inputs(name, arguments)), injected)
}

/// An injected fault fails a post before its first work request, so `bad_wr` must point at that request.
fn set_bad_wr(arguments: &[Argument<'_>]) {
    fn set<W: 'static>(wr: &Argument<'_>, bad_wr: &Argument<'_>) -> Option<()> {
        // SAFETY: the caller of `call` promises that `bad_wr` is writable, and `pointer` gives none that is null.
        unsafe { bad_wr.pointer::<*mut W>()?.write(wr.pointer()?) };
        Some(())
    }
    if let [_, wr, bad_wr] = arguments {
        set::<ibv_send_wr>(wr, bad_wr).or_else(|| set::<ibv_recv_wr>(wr, bad_wr));
    }
}

/// Traces a blocking call that has just returned, and that fails with -1 and errno. Such a call cannot go through
/// [`call`], because `pthread_cancel` may unwind it.
///
/// # Safety
///
/// `arguments` and `result` must be those of that call of the C function `name`.
pub unsafe fn after_blocking_call(name: &'static str, arguments: &[Argument<'_>], result: &Argument<'_>) {
    let failure = std::io::Error::last_os_error().raw_os_error().filter(|_| result.as_int() < 0);
    let write = || trace::write_line(name, &trace::inputs(name, arguments), arguments, result, failure);
    isolated(|| config().traces.then(write));
}
