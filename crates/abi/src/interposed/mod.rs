//! The C library functions that this library interposes. Each calls the C library's own, at most with another path or
//! netlink family, or after saying which memory is about to go. A wait passes over an adopted agent.

mod device;
mod dlopen;
mod glob;
pub(crate) mod memory;
mod netlink;
mod paths;
mod raw_stat;
mod wait;

/// `dlsym` is not safe in a signal handler or after `fork`, so every symbol is looked up when the library is loaded.
#[used]
#[unsafe(link_section = ".init_array")]
static ON_LOAD: extern "C" fn() = {
    extern "C" fn find_all() {
        paths::find_all();
        glob::find_all();
        netlink::find_all();
        memory::find_all();
        wait::find_all();
        // SAFETY: it takes no argument. A name that was not found must not show in the program's next call.
        unsafe { libc::dlerror() };
    }
    find_all
};
