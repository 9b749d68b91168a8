//! The C library's calls that can take pages away from a region. `intercept::pages` works out which.

use std::ffi::{c_int, c_long, c_void};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use intercept::pages::{self, Allocator};
use libc::off_t;

type Pointer = *mut c_void;

/// Has `pages` look at a call by its number and arguments.
macro_rules! system_call {
    ($number:ident, $call:ident $(, $argument:expr)*) => {
        pages::around(libc::$number, &[$($argument as usize),*], || $call() as isize) as _
    };
}

static SAW_MUNMAP: AtomicBool = AtomicBool::new(false);
static IS_FINDING_FREE: AtomicBool = AtomicBool::new(false);

// The variadic `mremap` and `syscall` get their integers where these signatures do, on x86-64 and on ARM.
interpose! {
    extern "C":
    fn munmap(address: Pointer, length: usize) -> c_int = |call| {
        SAW_MUNMAP.store(true, Relaxed);
        system_call!(SYS_munmap, call, address, length)
    };
    fn mmap(address: Pointer, length: usize, access: c_int, flags: c_int, fd: c_int, offset: off_t) -> Pointer
        = |call| system_call!(SYS_mmap, call, address, length, access, flags);
    fn mmap64(address: Pointer, length: usize, access: c_int, flags: c_int, fd: c_int, offset: off_t) -> Pointer
        = |call| system_call!(SYS_mmap, call, address, length, access, flags);
    fn mremap(address: Pointer, old: usize, new: usize, flags: c_int, to: Pointer) -> Pointer
        = |call| system_call!(SYS_mremap, call, address, old, new, flags, to);
    fn madvise(address: Pointer, length: usize, advice: c_int) -> c_int
        = |call| system_call!(SYS_madvise, call, address, length, advice);
    fn mprotect(address: Pointer, length: usize, access: c_int) -> c_int
        = |call| system_call!(SYS_mprotect, call, address, length, access);
    fn pkey_mprotect(address: Pointer, length: usize, access: c_int, key: c_int) -> c_int
        = |call| system_call!(SYS_pkey_mprotect, call, address, length);
    fn shmat(id: c_int, address: Pointer, flags: c_int) -> Pointer = |call| system_call!(SYS_shmat, call, id, address, flags);
    fn shmdt(address: Pointer) -> c_int = |call| system_call!(SYS_shmdt, call, address);
    fn brk(end: Pointer) -> c_int = |call| system_call!(SYS_brk, call, end);
    fn sbrk(change: isize) -> Pointer = |call| {
        if change >= 0 { call() } else { system_call!(SYS_brk, call, pages::program_break().wrapping_add_signed(change)) }
    };
    fn syscall(number: c_long, a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> isize = |call| {
        // UCX and libfabric patch the entries of the other functions, and then make the calls through this one.
        if number == libc::SYS_munmap {
            SAW_MUNMAP.store(true, Relaxed);
        }
        pages::around(number, &[a, b, c, d, e], call)
    };
    fn malloc_trim(pad: usize) -> c_int = |call| pages::around_trim(call);
    fn realloc(block: Pointer, size: usize) -> Pointer = |call| {
        // SAFETY: the block is null or the program's allocator's.
        if sys::pins::are_in_use() { unsafe { allocator().around_realloc(block, size, call) } } else { call() }
    };
    fn free(block: Pointer) -> () = |call| {
        // Looking `free` up may itself free a message of the loader's, which is then left.
        if !next::free.is_found() {
            if IS_FINDING_FREE.swap(true, Relaxed) {
                return;
            }
            next::free.get();
        }
        // SAFETY: as above.
        if sys::pins::are_in_use() { unsafe { allocator().around_free(block, call) } } else { call() }
    };
}

fn allocator() -> Allocator {
    Allocator::with_free(next::free.get())
}

/// Whether the program's calls come here. They do not if the library was opened with `dlopen`, and not preloaded.
pub(crate) fn is_effective() -> bool {
    static IS_EFFECTIVE: LazyLock<bool> = LazyLock::new(|| {
        SAW_MUNMAP.store(false, Relaxed);
        // SAFETY: that is the signature of `munmap`, which refuses an empty range.
        unsafe {
            let found = libc::dlsym(libc::RTLD_DEFAULT, c"munmap".as_ptr());
            std::mem::transmute::<Pointer, unsafe extern "C" fn(usize, usize) -> c_int>(found)(0, 0);
        }
        SAW_MUNMAP.load(Relaxed)
    });
    *IS_EFFECTIVE
}
