//! What the program's own threads are doing, as `/proc` shows it.

use std::ffi::c_long;
use std::fs;
use std::os::fd::RawFd;

use rustix::thread::Pid;

/// The system calls that wait for any of several descriptors.
const WAITS: &[c_long] = &[
    libc::SYS_ppoll,
    libc::SYS_pselect6,
    libc::SYS_epoll_pwait,
    libc::SYS_epoll_pwait2,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_poll,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_select,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_epoll_wait,
];

/// Whether a thread of this process sleeps in a read of this descriptor, or in a wait that may include it.
pub fn sleeps_on(thread: Pid, fd: RawFd) -> bool {
    let read = |name| fs::read_to_string(format!("/proc/self/task/{thread}/{name}")).unwrap_or_default();
    let call = read("syscall");
    let mut words = call.split(' ');
    let Some(number) = words.next().and_then(|number| number.parse().ok()) else { return false };
    let is_waiting = WAITS.contains(&number) || number == libc::SYS_read && words.next() == Some(&format!("{fd:#x}"));
    is_waiting && read("status").contains("State:\tS")
}

/// How many threads the process has apart from ours.
pub fn program_threads() -> usize {
    let is_ours =
        |task: &fs::DirEntry| fs::read(task.path().join("comm")).is_ok_and(|name| name.starts_with(b"softfabric"));
    fs::read_dir("/proc/self/task").into_iter().flatten().flatten().filter(|task| !is_ours(task)).count()
}

/// Asks that the calling thread may take the core from one that spins as soon as it wakes. Linux grants that from 6.12 on.
pub fn ask_for_short_slices() {
    let attributes = libc::sched_attr {
        size: size_of::<libc::sched_attr>() as u32,
        sched_policy: libc::SCHED_OTHER as u32,
        sched_flags: 0,
        sched_nice: rustix::process::getpriority_process(None).unwrap_or(0),
        sched_priority: 0,
        sched_runtime: 100_000,
        sched_deadline: 0,
        sched_period: 0,
    };
    // SAFETY: the call only reads the structure, whose size it is told.
    unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0) };
}
