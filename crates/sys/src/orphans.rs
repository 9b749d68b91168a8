//! A container's process 1, like any subreaper, adopts the agent that one of its descendants has started. While it has the
//! device open that agent stays, so a wait for all its children would never end.
//!
//! A process's look at itself neither allocates nor locks, as programs wait for children in signal handlers.

use std::ffi::CStr;
use std::fmt::Write;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};

use arrayvec::ArrayString;
use rustix::fs::{CWD, Mode, OFlags, RawDir};
use rustix::process::Pid;

/// The name that the agent's process gives itself. The kernel keeps no more than these 15 bytes.
pub const AGENT_NAME: &CStr = c"softfabric-agen";

/// Whether a detached program would become this process's child after all.
pub fn adopts_orphans() -> bool {
    // Valgrind does not know that the call sets this, so it must start with a value.
    let mut is_subreaper: libc::c_int = 0;
    // SAFETY: the call writes one `int`.
    unsafe { libc::prctl(libc::PR_GET_CHILD_SUBREAPER, &raw mut is_subreaper, 0_usize, 0_usize, 0_usize) };
    is_subreaper != 0 || std::process::id() == 1
}

/// Whether this process has opened a device, has children, and all of them are agents.
#[inline]
pub fn has_only_agents_as_children() -> bool {
    crate::threads::has_started_any()
        && adopts_orphans()
        && inspect("/proc/self/task").is_some_and(|children| children.agents != 0)
}

/// Whether the process sleeps in a wait that only an agent's end can finish.
pub fn waits_only_for_agents(process: Pid) -> bool {
    inspect(&format!("/proc/{process}/task")).is_some_and(|children| children.agents != 0 && children.is_awaited)
}

#[derive(Default)]
struct Children {
    agents: usize,
    is_awaited: bool,
}

/// `None` if some child is no agent, or `/proc` does not say.
#[cold]
fn inspect(tasks: &str) -> Option<Children> {
    let (tasks, mut room, mut found) = (open(CWD, tasks)?, [MaybeUninit::uninit(); 512], Children::default());
    let mut threads = RawDir::new(&tasks, &mut room);
    while let Some(thread) = threads.next() {
        let (thread, mut list, mut name) = (thread.ok()?, [0; 256], [0; 32]);
        let thread = thread.file_name().to_str().ok()?;
        found.is_awaited |= read(&tasks, format_args!("{thread}/wchan"), &mut name) == Some("do_wait");
        // A thread that has just ended has passed its children on.
        let children = read(&tasks, format_args!("{thread}/children"), &mut list).unwrap_or_default();
        for child in children.split_ascii_whitespace() {
            let name = read(CWD, format_args!("/proc/{child}/comm"), &mut name)?;
            found.agents += (name.trim_end().as_bytes() == AGENT_NAME.to_bytes()).then_some(1)?;
        }
    }
    Some(found)
}

fn open(directory: impl AsFd, path: &str) -> Option<OwnedFd> {
    let file = rustix::fs::openat(directory, path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty());
    file.and_then(crate::above_standard_streams).ok()
}

fn read<'a>(directory: impl AsFd, path: std::fmt::Arguments<'_>, room: &'a mut [u8]) -> Option<&'a str> {
    let mut text = ArrayString::<32>::new();
    text.write_fmt(path).ok()?;
    let length = rustix::io::read(open(directory, &text)?, &mut *room).ok()?;
    str::from_utf8(&room[..length]).ok()
}
