//! The calls that wait for any child. An agent that the process has adopted does not count as one.

use std::ffi::{c_int, c_void};

use intercept::interpose::NextSymbol;
use libc::{id_t, idtype_t, pid_t};

/// Each function has the condition under which it waits for any child.
macro_rules! wait_calls {
    ($(fn $name:ident = $text:literal ($($arg:ident: $type:ty),*) if $is_for_any:expr;)+) => {
        $(mod $name {
            use super::*;

            pub static NEXT: NextSymbol = NextSymbol::new($text, None);

            #[unsafe(no_mangle)]
            unsafe extern "C-unwind" fn $name($($arg: $type),*) -> c_int {
                if $is_for_any && sys::has_only_agents_as_children() {
                    sys::set_errno(libc::ECHILD);
                    return -1;
                }
                type Call = unsafe extern "C-unwind" fn($($type),*) -> c_int;
                // SAFETY: the C library defines the name with this signature.
                unsafe { std::mem::transmute::<*mut c_void, Call>(NEXT.get())($($arg),*) }
            }
        })+

        pub fn find_all() {
            $($name::NEXT.get();)+
        }
    };
}

wait_calls! {
    fn wait = c"wait" (status: *mut c_int) if true;
    fn wait3 = c"wait3" (status: *mut c_int, options: c_int, usage: *mut c_void) if true;
    fn waitpid = c"waitpid" (pid: pid_t, status: *mut c_int, options: c_int) if pid == -1;
    fn wait4 = c"wait4" (pid: pid_t, status: *mut c_int, options: c_int, usage: *mut c_void) if pid == -1;
    fn waitid = c"waitid" (kind: idtype_t, id: id_t, details: *mut c_void, options: c_int) if kind == libc::P_ALL;
}
