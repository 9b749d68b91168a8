//! Lends a larger stack to a thread of the program's that has little left. The smallest has 12 KiB, and opening the device,
//! resolving a name or writing a backtrace takes several times that.

use std::cell::{Cell, RefCell};
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::ptr;

use rustix::mm::{MprotectFlags, mprotect};

use crate::Scratch;
use crate::arch::call_on_stack;

const ENOUGH: usize = 128 << 10;
const LENT: usize = 512 << 10;

/// The lowest address of the calling thread's stack, or zero if it cannot be had.
fn stack_limit() -> usize {
    thread_local! {
        static LIMIT: Cell<Option<usize>> = const { Cell::new(None) };
    }
    let limit = LIMIT.get().unwrap_or_else(|| {
        let (mut attributes, mut low) = (MaybeUninit::uninit(), ptr::null_mut());
        // SAFETY: the attributes are used only once they have been filled in.
        unsafe {
            if libc::pthread_getattr_np(libc::pthread_self(), attributes.as_mut_ptr()) == 0 {
                libc::pthread_attr_getstack(attributes.as_ptr(), &mut low, &mut 0);
                libc::pthread_attr_destroy(attributes.as_mut_ptr());
            }
        }
        low.addr()
    });
    LIMIT.set(Some(limit));
    limit
}

/// Runs `action` where the stack has room for it. It must have no cancellation point, or have cancellation deferred.
#[inline]
pub fn with_enough_stack<T>(action: impl FnOnce() -> T) -> T {
    let (mut action, mut outcome) = (Some(action), None);
    run(&mut || outcome = action.take().map(|action| action()));
    outcome.expect("the action has run")
}

/// This is not generic, because hundreds of calls use it.
#[inline(never)]
fn run(action: &mut dyn FnMut()) {
    crate::per_thread! {
        static SPARE: Option<Scratch> = None;
    }
    extern "C" fn enter(action: &mut &mut dyn FnMut()) {
        action();
    }
    // On any other stack, a lent one among them, the difference is far larger.
    let is_short = (&raw const action).addr().wrapping_sub(stack_limit()) < ENOUGH;
    let lend = || SPARE.with(RefCell::take).or_else(new_stack);
    let Some(lent) = is_short.then(lend).flatten() else { return action() };
    let mut outcome = Ok(());
    let mut caught: &mut dyn FnMut() = &mut || outcome = catch_unwind(AssertUnwindSafe(&mut *action));
    // SAFETY: nothing else uses the mapping, and it outlasts the call. No panic leaves `caught`.
    unsafe { call_on_stack(&mut caught, enter, lent.extent().address as usize + LENT) };
    SPARE.with(|spare| spare.replace(Some(lent)));
    outcome.unwrap_or_else(|panic| resume_unwind(panic));
}

fn new_stack() -> Option<Scratch> {
    let stack = Scratch::new(LENT).ok()?;
    // SAFETY: the mapping is new. Its lowest page becomes the guard.
    let guarded =
        unsafe { mprotect(stack.extent().address as *mut _, rustix::param::page_size(), MprotectFlags::empty()) };
    guarded.ok().and(Some(stack))
}
