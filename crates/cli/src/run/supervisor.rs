//! `run` stays as the program's parent in two cases. With `--check`, a finding in any process must fail the whole run.
//! And process 1 adopts every orphan, the agent among them, so a program in that place would never see its last child end.
//!
//! Both stay in one process group, so signals from the terminal reach both. Other signals are forwarded to the program.
//! If a signal kills the program, the supervisor dies of the same one.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::{io, ptr};

use rustix::process::{Resource, Rlimit, Signal};

use super::findings::Findings;

/// These act on the supervisor itself, so that a shell sees its job stop and go on.
const JOB_CONTROL: [c_int; 4] = [libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU, libc::SIGCONT];

/// Returns in the child, which is to become the program. The process must have one thread.
pub fn fork(findings: Option<Findings>) -> io::Result<()> {
    let (parent, mut awaited, mut before) = (rustix::process::getpid(), MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: there is one thread, and each set is written before it is read.
    unsafe {
        libc::sigfillset(awaited.as_mut_ptr());
        JOB_CONTROL.into_iter().for_each(|signal| _ = libc::sigdelset(awaited.as_mut_ptr(), signal));
        libc::sigprocmask(libc::SIG_BLOCK, awaited.as_ptr(), before.as_mut_ptr());
        // While SIGCHLD is ignored, the kernel discards a child's exit status.
        let on_child = libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        match libc::fork() {
            ..0 => return Err(io::Error::last_os_error()),
            0 => {}
            child => supervise(child, awaited.assume_init_ref(), findings),
        }
        libc::signal(libc::SIGCHLD, on_child);
        libc::sigprocmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut());
    }
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    if rustix::process::getppid() == Some(parent) { Ok(()) } else { die_of(libc::SIGKILL) }
}

fn supervise(child: libc::pid_t, awaited: &libc::sigset_t, findings: Option<Findings>) -> ! {
    let mut status = 0;
    // SAFETY: the pointers are to locals, zeroes are a valid `siginfo_t`, and the child's id is ours until it is reaped.
    unsafe {
        loop {
            match libc::waitpid(-1, &mut status, libc::WNOHANG) {
                ended if ended == child => break,
                // An adopted orphan. One SIGCHLD may stand for several.
                1.. => continue,
                _ => {}
            }
            let mut info: libc::siginfo_t = std::mem::zeroed();
            let signal = libc::sigwaitinfo(awaited, &mut info);
            // What the terminal sent, or the program itself sent to its group, has reached the program already.
            let is_ours_alone =
                info.si_code <= 0 && info.si_pid() != child || matches!(signal, libc::SIGHUP | libc::SIGALRM);
            if signal > 0 && is_ours_alone {
                libc::kill(child, signal);
            }
        }
    }
    let status_of_success = findings.map_or(0, |findings| findings.conclude(status == 0));
    match libc::WEXITSTATUS(status) {
        _ if libc::WIFSIGNALED(status) => die_of(libc::WTERMSIG(status)),
        0 => std::process::exit(status_of_success),
        own => std::process::exit(own),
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
