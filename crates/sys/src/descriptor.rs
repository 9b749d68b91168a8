//! Our descriptors, in a table that belongs to the program.
//!
//! A daemon may close its standard streams, or every descriptor, and open files of its own under the same numbers. So
//! ours keep above 2, and carry a mark by which we tell, before we use or close a number, that it is still ours.

use std::ffi::c_int;
use std::io;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, Ordering::*};
use std::time::Duration;

use rustix::fs::{Mode, OFlags};

const FIRST_NUMBER: RawFd = 3;
const F_SETSIG: c_int = 10;
const F_GETSIG: c_int = 11;
/// The signal that the open file would send under `O_ASYNC`. The C library reserves this one, so no program sets it.
const MARK: c_int = 32;

/// A slot's state is a descriptor's number in the low half, then these flags, then a count of the slot's uses.
const TAKEN: u64 = 1 << 32;
const MARKED: u64 = 1 << 33;
const PARENT_ONLY: u64 = 1 << 34;
const ONE_USE: u64 = 1 << 35;
/// No descriptor has this number, so every call on it fails with EBADF.
const LOST: RawFd = RawFd::MAX;

/// Slots are reused and never freed, so the fork handler walks them without a lock.
static SLOTS: AtomicPtr<Slot> = AtomicPtr::new(ptr::null_mut());

static SHARES_TABLE: AtomicBool = AtomicBool::new(true);

/// For a process that runs no code but ours, and so need not check its descriptors.
pub fn trust_descriptors() {
    SHARES_TABLE.store(false, Relaxed);
}

struct Slot {
    state: AtomicU64,
    next: Option<&'static Slot>,
}

fn number(state: u64) -> RawFd {
    state as RawFd
}

fn slots() -> impl Iterator<Item = &'static Slot> {
    // SAFETY: the pointer is null or comes from a leaked box.
    std::iter::successors(unsafe { SLOTS.load(Acquire).as_ref() }, |slot| slot.next)
}

/// The raw system call, as libc's is a cancellation point.
fn fcntl(fd: RawFd, command: c_int, argument: c_int) -> c_int {
    // SAFETY: the commands that this module uses take no pointer.
    unsafe { libc::syscall(libc::SYS_fcntl, fd, command, argument) as c_int }
}

/// Unlike rustix's, it allows a number that is not open. A fork copies the descriptors before the memory, so the child may
/// have the slot of a descriptor that another thread opened in between.
///
/// # Safety
/// Nothing else may own the number.
unsafe fn close(fd: RawFd) {
    // SAFETY: the call takes no pointer.
    unsafe { libc::syscall(libc::SYS_close, fd) };
}

impl Slot {
    fn take(state: u64) -> &'static Self {
        let claim = |old: u64| (old & TAKEN == 0).then(|| (old & !(ONE_USE - 1)).wrapping_add(ONE_USE) | state);
        slots().find(|slot| slot.state.fetch_update(AcqRel, Acquire, claim).is_ok()).unwrap_or_else(|| {
            loop {
                let next = slots().next();
                let slot: &Self = Box::leak(Box::new(Self { state: AtomicU64::new(state), next }));
                let expected = next.map_or(ptr::null(), ptr::from_ref).cast_mut();
                if SLOTS.compare_exchange(expected, ptr::from_ref(slot).cast_mut(), AcqRel, Relaxed).is_ok() {
                    break slot;
                }
            }
        })
    }

    /// Does nothing if the slot has been reused since it was in `state`.
    fn lose(&self, state: u64) {
        let _ = self.state.compare_exchange(state, state | LOST as u64, AcqRel, Relaxed);
    }

    /// Asks the kernel, and returns the number if it is still ours.
    fn verify(&self) -> Option<RawFd> {
        let state = self.state.load(Acquire);
        if state & TAKEN == 0 || number(state) == LOST {
            return None;
        } else if !SHARES_TABLE.load(Relaxed) {
            return Some(number(state));
        }
        let is_ours = match fcntl(number(state), F_GETSIG, 0) {
            // A sandbox may refuse the question.
            ..0 => io::Error::last_os_error().raw_os_error() != Some(libc::EBADF),
            found => found == MARK || state & MARKED == 0,
        };
        if !is_ours {
            self.lose(state);
        }
        is_ours.then_some(number(state))
    }
}

/// Runs in a forked child, so it makes only async-signal-safe calls.
pub(crate) fn close_parent_only() {
    for slot in slots().filter(|slot| slot.state.load(Relaxed) & PARENT_ONLY != 0) {
        if let Some(fd) = slot.verify() {
            slot.lose(slot.state.load(Relaxed));
            // SAFETY: it is ours, and its owner now finds it lost.
            unsafe { close(fd) };
        }
    }
}

/// Moves a new descriptor off the numbers of the standard streams.
pub fn above_standard_streams(fd: OwnedFd) -> rustix::io::Result<OwnedFd> {
    if fd.as_raw_fd() >= FIRST_NUMBER { Ok(fd) } else { rustix::io::fcntl_dupfd_cloexec(&fd, FIRST_NUMBER) }
}

/// Keeps the descriptors that `open` makes off the numbers of the standard streams, where they cannot be moved later.
pub fn avoiding_standard_streams<T>(open: impl FnOnce() -> T) -> T {
    let placeholder = || rustix::fs::open("/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok();
    let _held: Vec<_> = std::iter::from_fn(placeholder).take_while(|fd| fd.as_raw_fd() < FIRST_NUMBER).collect();
    open()
}

/// A descriptor that outlives the call which opened it. Once the program has closed it, every call on it fails with
/// EBADF and dropping it closes nothing.
pub struct Descriptor(&'static Slot);

impl Descriptor {
    pub fn new(fd: OwnedFd) -> rustix::io::Result<Self> {
        above_standard_streams(fd).map(Self::from)
    }

    fn adopt(fd: OwnedFd, flags: u64) -> Self {
        let fd = above_standard_streams(fd).map_or(LOST, IntoRawFd::into_raw_fd);
        // The kernel gave out this number again, so the program has closed whichever of ours had it.
        let states = slots().map(|slot| (slot, slot.state.load(Acquire)));
        states.filter(|(_, state)| number(*state) == fd).for_each(|(slot, state)| slot.lose(state));
        let marked = if fcntl(fd, F_SETSIG, MARK) == 0 { MARKED } else { 0 };
        Self(Slot::take(TAKEN | marked | flags | fd as u64))
    }

    /// Whether the program has left it alone. A program that closes one of ours has usually closed many, so a loss has
    /// all of them checked.
    #[inline]
    pub fn is_intact(&self) -> bool {
        if !self.is_known_lost() && self.0.verify().is_none() {
            slots().for_each(|slot| _ = slot.verify());
        }
        !self.is_known_lost()
    }

    #[inline]
    pub fn is_known_lost(&self) -> bool {
        self.unverified().as_raw_fd() == LOST
    }

    /// For the data path, as it makes no system call. It follows the losses that other descriptors have noticed.
    #[inline]
    pub fn unverified(&self) -> BorrowedFd<'_> {
        // SAFETY: the number is ours while `self` lives, or is one that no descriptor can have.
        unsafe { BorrowedFd::borrow_raw(number(self.0.state.load(Relaxed))) }
    }
}

impl From<OwnedFd> for Descriptor {
    /// It starts out lost if it has a standard stream's number and no other is free.
    fn from(fd: OwnedFd) -> Self {
        Self::adopt(fd, 0)
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.is_intact();
        self.unverified()
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        let fd = self.0.verify();
        self.0.state.store(self.0.state.load(Relaxed) & !(ONE_USE - 1) | LOST as u64, Release);
        // SAFETY: it is ours, and nothing else refers to it.
        fd.into_iter().for_each(|fd| unsafe { close(fd) });
    }
}

/// A descriptor that is closed in a forked child, because its closing tells others that the parent has ended.
pub struct ParentOnly(Descriptor);

impl From<OwnedFd> for ParentOnly {
    fn from(fd: OwnedFd) -> Self {
        crate::fork::watch_for_forks();
        Self(Descriptor::adopt(fd, PARENT_ONLY))
    }
}

impl Deref for ParentOnly {
    type Target = Descriptor;

    #[inline]
    fn deref(&self) -> &Descriptor {
        &self.0
    }
}

impl AsFd for ParentOnly {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// An epoll set that keeps the rules of a [`Descriptor`].
pub struct Poller {
    poll: ManuallyDrop<mio::Poll>,
    fd: Descriptor,
}

impl Poller {
    pub fn new() -> io::Result<Self> {
        let poll = ManuallyDrop::new(avoiding_standard_streams(mio::Poll::new)?);
        // SAFETY: `poll` is never dropped, so its descriptor has no other owner.
        Ok(Self { fd: unsafe { OwnedFd::from_raw_fd(poll.as_raw_fd()) }.into(), poll })
    }

    pub fn registry(&self) -> &mio::Registry {
        self.poll.registry()
    }

    pub fn poll(&mut self, events: &mut mio::Events, timeout: Option<Duration>) -> io::Result<()> {
        if self.fd.is_known_lost() {
            events.clear();
            return Err(rustix::io::Errno::BADF.into());
        }
        self.poll.poll(events, timeout)
    }
}

/// Runs `action` on a thread whose descriptor table is its own, and holds only `kept`. There it has room whatever the
/// program has open, and closing a file drops none of the program's `fcntl` locks, which belong to a table.
///
/// `action` must use no [`Descriptor`], and must close what it opens. Fails where the kernel gives no such table.
pub fn with_own_descriptors<T: Send>(kept: Option<BorrowedFd<'_>>, action: impl FnOnce() -> T + Send) -> io::Result<T> {
    let kept = kept.map(|fd| fd.as_raw_fd() as u32);
    crate::pthread::run_on_new_thread(move || {
        let close_range = |first: u32, last: u32| {
            // SAFETY: the flag gives this thread a table of its own first, in which nothing has an owner.
            unsafe { libc::syscall(libc::SYS_close_range, first, last, libc::CLOSE_RANGE_UNSHARE) == 0 }
        };
        let is_apart = match kept {
            Some(kept) => close_range(kept + 1, u32::MAX) && close_range(0, kept - 1),
            None => close_range(0, u32::MAX),
        };
        // SAFETY: it only copies the table. This serves kernels before 5.9, unless a container's filter refuses it.
        if is_apart || unsafe { libc::unshare(libc::CLONE_FILES) } == 0 {
            Ok(action())
        } else {
            Err(io::Error::last_os_error())
        }
    })?
}
