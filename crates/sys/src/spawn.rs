//! Starts processes that the host program never notices: no signal goes to them or comes from them.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr;

use crate::pthread::without_signals;
use crate::threads::{is_real_time, shared_cores};

struct SpawnRequest {
    /// The result of `posix_spawn`. It is not passed as the child's exit status, because a tool such as Valgrind may
    /// replace that.
    errno: c_int,
    arguments: Vec<*mut c_char>,
    cores: libc::cpu_set_t,
    actions: MaybeUninit<libc::posix_spawn_file_actions_t>,
    attributes: MaybeUninit<libc::posix_spawnattr_t>,
}

extern "C" fn intermediate_child(request: *mut c_void) -> c_int {
    // SAFETY: the parent is suspended until this returns, so nothing else touches its `SpawnRequest`.
    unsafe {
        let request = &mut *request.cast::<SpawnRequest>();
        libc::sched_setaffinity(0, size_of::<libc::cpu_set_t>(), &request.cores);
        if is_real_time() {
            libc::sched_setscheduler(0, libc::SCHED_OTHER, &std::mem::zeroed());
        }
        let (arguments, environment) = (request.arguments.as_ptr(), [ptr::null_mut()]);
        request.errno = libc::posix_spawn(
            ptr::null_mut(),
            *arguments,
            request.actions.as_ptr(),
            request.attributes.as_ptr(),
            arguments,
            environment.as_ptr(),
        );
    }
    0
}

/// Starts a program in a session of its own, with `input` as standard input and an empty environment.
///
/// It is started by a short-lived child that has no exit signal, so the host gets no SIGCHLD and its `wait` sees nothing.
pub fn spawn_detached(arguments: &[&CStr], input: BorrowedFd<'_>) -> io::Result<()> {
    let mut request = SpawnRequest {
        errno: 0,
        cores: shared_cores(),
        arguments: arguments.iter().map(|argument| argument.as_ptr().cast_mut()).chain([ptr::null_mut()]).collect(),
        actions: MaybeUninit::uninit(),
        attributes: MaybeUninit::uninit(),
    };
    let mut stack = vec![0_u128; 16 * 1024];
    let (mut all, mut none) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each structure is initialised before use and destroyed after. The child shares our memory while we are
    // suspended, as with `vfork`, on a stack of its own and with signals blocked.
    unsafe {
        let (actions, attributes) = (request.actions.as_mut_ptr(), request.attributes.as_mut_ptr());
        libc::posix_spawn_file_actions_init(actions);
        libc::posix_spawn_file_actions_adddup2(actions, input.as_raw_fd(), 0);
        for output in [1, 2] {
            libc::posix_spawn_file_actions_addopen(actions, output, c"/dev/null".as_ptr(), libc::O_WRONLY, 0);
        }
        libc::posix_spawnattr_init(attributes);
        libc::sigfillset(all.as_mut_ptr());
        libc::sigemptyset(none.as_mut_ptr());
        libc::posix_spawnattr_setsigdefault(attributes, all.as_ptr());
        libc::posix_spawnattr_setsigmask(attributes, none.as_ptr());
        let flags = c_int::from(libc::POSIX_SPAWN_SETSID) | libc::POSIX_SPAWN_SETSIGDEF | libc::POSIX_SPAWN_SETSIGMASK;
        libc::posix_spawnattr_setflags(attributes, flags as _);
        let outcome = without_signals(|| {
            let top = stack.as_mut_ptr_range().end.cast();
            let child =
                libc::clone(intermediate_child, top, libc::CLONE_VM | libc::CLONE_VFORK, (&raw mut request).cast());
            if child < 0 || libc::waitpid(child, ptr::null_mut(), libc::__WALL) < 0 {
                return Err(io::Error::last_os_error());
            }
            Ok(())
        });
        libc::posix_spawn_file_actions_destroy(request.actions.as_mut_ptr());
        libc::posix_spawnattr_destroy(request.attributes.as_mut_ptr());
        outcome?;
    }
    match request.errno {
        0 => Ok(()),
        errno => Err(io::Error::from_raw_os_error(errno)),
    }
}

/// Closes what a detached program inherited beyond its standard streams. Call it before opening anything.
pub fn close_inherited_descriptors() -> io::Result<()> {
    let names: Vec<_> = std::fs::read_dir("/proc/self/fd")?.flatten().map(|entry| entry.file_name()).collect();
    for fd in names.iter().filter_map(|name| name.to_str()?.parse::<c_int>().ok()).filter(|&fd| fd > 2) {
        // SAFETY: nothing in this process owns them. The directory's own is closed already, which is harmless.
        unsafe { libc::close(fd) };
    }
    Ok(())
}
