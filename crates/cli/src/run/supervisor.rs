//! The command stays as the parent of a cluster, and as its program's in two cases. With `--check` or `--require-rdma`, it
//! judges the run when that has ended. And process 1 adopts every orphan, the agent among them, so a program in that place
//! would never see its last child end.
//!
//! Both stay in one process group, so signals from the terminal reach both. Other signals are forwarded to the program.
//! If a signal kills the program, the supervisor dies of the same one.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::{io, ptr};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Resource, Rlimit, Signal};

/// These act on the supervisor itself, so that a shell sees its job stop and go on.
const JOB_CONTROL: [c_int; 4] = [libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU, libc::SIGCONT];

/// While this lasts, a thread and those that it starts take signals only by [`Self::next`].
#[derive(Clone, Copy)]
pub struct Signals {
    awaited: libc::sigset_t,
    before: libc::sigset_t,
    on_child: libc::sighandler_t,
}

pub struct Caught {
    pub signal: c_int,
    /// The process that sent it, or zero for one of an outer PID namespace. `None` if the terminal or the kernel did.
    pub sender: Option<libc::pid_t>,
}

impl Signals {
    pub fn block() -> Self {
        let (mut awaited, mut before) = (MaybeUninit::uninit(), MaybeUninit::zeroed());
        // SAFETY: each set is written before it is read.
        unsafe {
            libc::sigfillset(awaited.as_mut_ptr());
            JOB_CONTROL.into_iter().for_each(|signal| _ = libc::sigdelset(awaited.as_mut_ptr(), signal));
            libc::sigprocmask(libc::SIG_BLOCK, awaited.as_ptr(), before.as_mut_ptr());
            // While SIGCHLD is ignored, the kernel discards a child's exit status.
            let on_child = libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            Self { awaited: awaited.assume_init(), before: before.assume_init(), on_child }
        }
    }

    /// It may be called between `fork` and `exec`.
    pub fn restore(&self) {
        // SAFETY: both values came from the same calls.
        unsafe {
            libc::signal(libc::SIGCHLD, self.on_child);
            libc::sigprocmask(libc::SIG_SETMASK, &self.before, ptr::null_mut());
        }
    }

    pub fn next(&self) -> Caught {
        loop {
            // SAFETY: zeroes are a valid `siginfo_t`, and one that a process has sent holds that one's id.
            unsafe {
                let mut info: libc::siginfo_t = std::mem::zeroed();
                if let signal @ 1.. = libc::sigwaitinfo(&self.awaited, &mut info) {
                    return Caught { signal, sender: (info.si_code <= 0).then(|| info.si_pid()) };
                }
            }
        }
    }
}

/// Sends any signal, where rustix knows only those with names. A negative `process` stands for a group.
pub fn kill(process: libc::pid_t, signal: c_int) {
    // SAFETY: it has no precondition.
    unsafe { libc::kill(process, signal) };
}

/// A child that has ended, and how.
pub fn reap() -> Option<(libc::pid_t, ExitStatus)> {
    let (pid, status) = rustix::process::wait(rustix::process::WaitOptions::NOHANG).ok()??;
    Some((pid.as_raw_nonzero().get(), ExitStatus::from_raw(status.as_raw())))
}

/// Returns in the child. The parent ends as `conclude` says, once the child has. The process must have one thread.
pub fn fork(conclude: impl FnOnce(ExitStatus) -> ExitStatus) -> io::Result<()> {
    let (signals, (parent_watch, parent_end)) = (Signals::block(), io::pipe()?);
    // SAFETY: there is one thread.
    match unsafe { libc::fork() } {
        ..0 => return Err(io::Error::last_os_error()),
        0 => drop(parent_end),
        child => end_as(conclude(supervise(child, &signals))),
    }
    signals.restore();
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    // The parent may have died before that call, and from another PID namespace only its pipe shows it.
    let has_died =
        rustix::event::poll(&mut [PollFd::new(&parent_watch, PollFlags::IN)], Some(&Timespec::default()))? != 0;
    if has_died { die_of(libc::SIGKILL) } else { Ok(()) }
}

fn supervise(child: libc::pid_t, signals: &Signals) -> ExitStatus {
    loop {
        // The others are adopted orphans. One SIGCHLD may stand for several.
        if let Some((_, status)) = std::iter::from_fn(reap).find(|&(ended, _)| ended == child) {
            return status;
        }
        // What the terminal sent, or the program itself sent to its group, has reached the program already.
        let Caught { signal, sender } = signals.next();
        if sender.is_some_and(|sender| sender != child) || matches!(signal, libc::SIGHUP | libc::SIGALRM) {
            kill(child, signal);
        }
    }
}

pub fn end_as(status: ExitStatus) -> ! {
    match status.signal() {
        Some(signal) => die_of(signal),
        None => std::process::exit(status.code().unwrap_or(super::OWN_FAILURE)),
    }
}

/// Ends this process by a signal, and leaves no core of its own. Process 1 cannot die that way, and exits with the
/// status that a shell would give.
pub fn die_of(signal: c_int) -> ! {
    let _ = rustix::process::setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) });
    let mut only = MaybeUninit::uninit();
    // SAFETY: the set is written before it is read.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::sigemptyset(only.as_mut_ptr());
        libc::sigaddset(only.as_mut_ptr(), signal);
        libc::sigprocmask(libc::SIG_UNBLOCK, only.as_ptr(), ptr::null_mut());
        libc::raise(signal);
    }
    std::process::exit(128 + signal)
}
