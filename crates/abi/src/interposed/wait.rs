//! The calls that wait for any child. An agent that the process has adopted does not count as one.

use std::ffi::{c_int, c_void};

use libc::{id_t, idtype_t, pid_t};

interpose! {
    extern "C-unwind":
    fn wait(status: *mut c_int) -> c_int = |call| ignoring_agents(true, call);
    fn wait3(status: *mut c_int, options: c_int, usage: *mut c_void) -> c_int = |call| ignoring_agents(true, call);
    fn waitpid(pid: pid_t, status: *mut c_int, options: c_int) -> c_int = |call| ignoring_agents(pid == -1, call);
    fn wait4(pid: pid_t, status: *mut c_int, options: c_int, usage: *mut c_void) -> c_int
        = |call| ignoring_agents(pid == -1, call);
    fn waitid(kind: idtype_t, id: id_t, details: *mut c_void, options: c_int) -> c_int
        = |call| ignoring_agents(kind == libc::P_ALL, call);
}

fn ignoring_agents(is_for_any_child: bool, wait: impl FnOnce() -> c_int + Copy) -> c_int {
    if is_for_any_child && sys::has_only_agents_as_children() {
        sys::set_errno(libc::ECHILD);
        return -1;
    }
    wait()
}
