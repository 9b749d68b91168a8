//! Our threads, in a process that belongs to the program. They take none of its signals, run as ordinary threads on any
//! of its cores, and do not keep it alive once its own threads have ended.

use std::ffi::c_void;
use std::io;
use std::ptr;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use procfs_core::FromRead;
use procfs_core::process::Stat;
use rustix::fs::{Mode, OFlags};

use crate::{Descriptor, JoinHandle, PerProcess, Unpoisoned};

/// How often the watcher looks for the program's threads.
const WATCH_INTERVAL: Duration = Duration::from_millis(100);

/// The C library ends a process when its last thread ends, and counts ours too. That cannot matter while the main thread
/// runs. Once it has ended, or if we would not hear of that, a watcher compares the kernel's count with this one.
#[derive(Default)]
struct Census {
    starting: usize,
    running: usize,
    /// The main thread runs, and will say when it ends.
    main_will_report: bool,
    has_watcher: bool,
    /// `/proc/self/stat`, open while we have threads, as the program may enter a `chroot`.
    status: Option<Descriptor>,
}

static CENSUS: PerProcess<Mutex<Census>> = PerProcess::new();
static HAS_STARTED_ANY: PerProcess<()> = PerProcess::new();
/// The cores that the process was given, before any of its threads was pinned.
static FIRST_CORES: OnceLock<libc::cpu_set_t> = OnceLock::new();

#[used]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = on_load;

extern "C" fn on_load() {
    FIRST_CORES.get_or_init(own_cores);
    enlist_main_thread();
    // The lookup takes the loader's lock, which a later caller could not wait for while it holds a lock of ours.
    crate::are_stores_revocable();
}

fn enlist_main_thread() {
    extern "C" fn on_main_thread_end(_: *mut c_void) {
        let mut census = CENSUS.get().locked();
        census.main_will_report = false;
        census.start_watcher_if_needed();
    }
    static KEY: OnceLock<Option<libc::pthread_key_t>> = OnceLock::new();
    if rustix::thread::gettid() != rustix::process::getpid() {
        return;
    }
    let key = KEY.get_or_init(|| {
        let mut key = 0;
        // SAFETY: the library is never unloaded, so the function stays.
        (unsafe { libc::pthread_key_create(&mut key, Some(on_main_thread_end)) } == 0).then_some(key)
    });
    // SAFETY: the key exists. Its value is never read, and only has to be other than null.
    let is_set = key.is_some_and(|key| unsafe { libc::pthread_setspecific(key, ptr::dangling()) } == 0);
    CENSUS.get().locked().main_will_report = is_set;
}

impl Census {
    fn start_watcher_if_needed(&mut self) {
        if !self.main_will_report && !self.has_watcher && self.status.is_some() {
            self.has_watcher = start("softfabric-exit", watch).is_ok();
        }
    }

    /// A main thread that has ended stays as a zombie, and the kernel counts it and the watcher.
    fn is_program_over(&self) -> bool {
        let mut text = [0; 1024];
        let length = self.status.as_ref().and_then(|status| rustix::io::pread(status, &mut text, 0).ok());
        Stat::from_read(&text[..length.unwrap_or(0)])
            .is_ok_and(|stat| stat.state == 'Z' && stat.num_threads as usize == self.running + 2)
    }

    fn close_if_empty(&mut self) {
        self.status.take_if(|_| self.starting + self.running == 0);
    }
}

fn watch() {
    loop {
        let mut census = CENSUS.get().locked();
        if census.status.is_none() || census.main_will_report {
            return census.has_watcher = false;
        }
        let is_over = census.is_program_over();
        drop(census);
        if is_over {
            // SAFETY: the C library does the same when a process's last thread ends.
            unsafe { libc::exit(0) };
        }
        std::thread::sleep(WATCH_INTERVAL);
    }
}

/// Counts the calling thread as ours while it lives.
struct Running;

impl Running {
    fn new() -> Self {
        let mut census = CENSUS.get().locked();
        (census.starting, census.running) = (census.starting - 1, census.running + 1);
        Self
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let mut census = CENSUS.get().locked();
        census.running -= 1;
        census.close_if_empty();
    }
}

fn own_cores() -> libc::cpu_set_t {
    // SAFETY: zeroes are an empty set, and the kernel writes no more than its size.
    unsafe {
        let mut cores = std::mem::zeroed();
        libc::sched_getaffinity(0, size_of::<libc::cpu_set_t>(), &mut cores);
        cores
    }
}

/// The cores for what the calling thread starts: its own, and those that the process began with.
pub(crate) fn shared_cores() -> libc::cpu_set_t {
    let (mut cores, first) = (own_cores(), FIRST_CORES.get_or_init(own_cores));
    for core in 0..libc::CPU_SETSIZE as usize {
        // SAFETY: the index lies within both sets.
        unsafe { libc::CPU_ISSET(core, first).then(|| libc::CPU_SET(core, &mut cores)) };
    }
    cores
}

pub(crate) fn is_real_time() -> bool {
    // SAFETY: it has no precondition.
    matches!(unsafe { libc::sched_getscheduler(0) }, libc::SCHED_FIFO | libc::SCHED_RR)
}

/// The caller holds the census and `body` begins by taking it, so the thread cannot end before it has been set up. It
/// cannot set itself up, as it might never run behind a real-time caller.
fn start<T: Send + 'static>(name: &str, body: impl FnOnce() -> T + Send + 'static) -> io::Result<JoinHandle<T>> {
    let thread = crate::pthread::spawn(name, body)?;
    // SAFETY: the thread lives, and zeroes are the parameters of the ordinary policy. A refusal changes nothing.
    unsafe {
        libc::pthread_setaffinity_np(thread.id(), size_of::<libc::cpu_set_t>(), &shared_cores());
        if is_real_time() {
            libc::pthread_setschedparam(thread.id(), libc::SCHED_OTHER, &std::mem::zeroed());
        }
    }
    Ok(thread)
}

/// Held by a new thread while it gets ready. Dropping it lets the caller of [`spawn_thread_and_wait`] go on.
pub struct Starting(Arc<OnceLock<()>>);

impl Drop for Starting {
    fn drop(&mut self) {
        let _ = self.0.set(());
    }
}

/// Starts a thread, and returns once it runs. `body` must not need the loader's lock: see `pthread.rs`.
pub fn spawn_thread(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle> {
    spawn_thread_and_wait(name, |starting| {
        drop(starting);
        body();
    })
}

/// As [`spawn_thread`], but returns only once `body` has dropped its argument.
pub fn spawn_thread_and_wait<T: Send + 'static>(
    name: &str,
    body: impl FnOnce(Starting) -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    // A forked child has a main thread of its own.
    enlist_main_thread();
    HAS_STARTED_ANY.get();
    let mut census = CENSUS.get().locked();
    if !census.status.as_ref().is_some_and(Descriptor::is_intact) {
        let status = rustix::fs::open("/proc/self/stat", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty());
        census.status = status.and_then(Descriptor::new).ok();
    }
    let is_ready = Arc::new(OnceLock::new());
    let starting = Starting(is_ready.clone());
    let thread = start(name, move || {
        let _running = Running::new();
        // A thread's first allocation makes its heap, for which the program may leave no address space later.
        drop(std::hint::black_box(Box::new(0_u8)));
        body(starting)
    });
    census.starting += usize::from(thread.is_ok());
    census.close_if_empty();
    census.start_watcher_if_needed();
    drop(census);
    thread.inspect(|_| _ = is_ready.wait())
}

/// A signal's handler may ask.
#[inline]
pub(crate) fn has_started_any() -> bool {
    HAS_STARTED_ANY.peek().is_some()
}
