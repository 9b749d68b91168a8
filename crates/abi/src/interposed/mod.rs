//! The C library functions that this library interposes. Each calls the C library's own, at most with another path or
//! netlink family. A wait passes over an adopted agent, and `memory` follows the calls that take pages away.

macro_rules! c_name {
    ($text:expr) => {
        match std::ffi::CStr::from_bytes_with_nul(concat!($text, "\0").as_bytes()) {
            Ok(name) => name,
            Err(_) => unreachable!(),
        }
    };
}

/// Defines each function as `$around`, which is given a closure that calls the hidden definition. A `where` changes one
/// argument for that call. Cancellation points need an ABI that unwinds.
macro_rules! interpose {
    (extern $abi:literal: $(
        fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty
            = |$call:ident $(where $changed:ident = ($value:expr))?| $around:expr;
    )+) => {
        mod next {
            use intercept::interpose::NextSymbol;

            $(#[expect(non_upper_case_globals, reason = "named as its function")]
            pub(super) static $name: NextSymbol = NextSymbol::new(c_name!(stringify!($name)), None);)+
        }

        pub(super) fn find_all() {
            $(next::$name.get();)+
        }

        $(#[unsafe(no_mangle)]
        unsafe extern $abi fn $name($($argument: $type),*) -> $result {
            type Hidden = unsafe extern $abi fn($($type),*) -> $result;
            let $call = || {
                $(let $changed = $value;)?
                // SAFETY: the hidden definition has this signature, and gets the program's own pointers.
                unsafe { std::mem::transmute::<*mut std::ffi::c_void, Hidden>(next::$name.get())($($argument),*) }
            };
            $around
        })+
    };
}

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
        memory::hook();
        wait::find_all();
        // SAFETY: it takes no argument. A name that was not found must not show in the program's next call.
        unsafe { libc::dlerror() };
    }
    find_all
};
