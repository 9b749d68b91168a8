//! Brings the C library's calls that can take pages away to `intercept::pages`.
//!
//! Exporting their names would miss the C library's own calls, and would hide its functions from UCX, libfabric and Open
//! MPI, which put jumps at their entries. So we put jumps there too. Theirs may come first, or later replace ours, and
//! they then make the calls through `syscall`, which is interposed.

use std::ffi::{CStr, c_int, c_long, c_void};
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{LazyLock, OnceLock};

use intercept::pages;

type Munmap = unsafe extern "C" fn(*mut c_void, usize) -> c_int;

unsafe extern "C" {
    /// The program break, which each library that replaces `brk` keeps up to date.
    static mut __curbrk: usize;
}

/// Entries of the C library's.
struct Hooks {
    munmap: Munmap,
    brk: usize,
    sbrk: usize,
}

/// `None` inside if there are no jumps of ours.
static HOOKS: OnceLock<Option<Hooks>> = OnceLock::new();
/// Set by a `munmap` of nothing, by which we find out whether calls come here.
static SAW_PROBE: AtomicBool = AtomicBool::new(false);

/// Makes a call, and gives its result as the C library does.
#[inline]
unsafe fn make(number: c_long, arguments: [usize; 6]) -> isize {
    if number == libc::SYS_munmap && arguments[1] == 0 {
        SAW_PROBE.store(true, Relaxed);
    }
    let result = pages::system_call(number, arguments);
    if pages::is_error(result) {
        sys::set_errno(-result as c_int);
        return -1;
    }
    result
}

// A variadic function gets its integers where these signatures do, on x86-64 and on ARM. A thread may be cancelled in any
// of them, so they unwind.
interpose! {
    extern "C-unwind":
    fn syscall(number: c_long, a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> isize = |call| {
        if number == libc::SYS_brk && went_round_brk(a) {
            through_brk(a);
            __curbrk as isize
        } else if pages::may_take_pages(number) { make(number, [a, b, c, d, e, f]) } else { call() }
    };
}

/// Stands in for a function that only makes its system call. The kernel ignores the arguments that it does not have.
unsafe extern "C-unwind" fn plain<const NUMBER: c_long>(
    a: usize,
    b: usize,
    c: usize,
    d: usize,
    e: usize,
    f: usize,
) -> isize {
    make(NUMBER, [a, b, c, d, e, f])
}

unsafe extern "C-unwind" fn mremap(address: usize, old: usize, new: usize, flags: c_int, to: usize) -> isize {
    let to = if flags & (libc::MREMAP_FIXED | libc::MREMAP_DONTUNMAP) == 0 { 0 } else { to };
    make(libc::SYS_mremap, [address, old, new, flags as usize, to, 0])
}

unsafe extern "C-unwind" fn pkey_mprotect(address: usize, length: usize, access: c_int, key: c_int) -> isize {
    let number = if key == -1 { libc::SYS_mprotect } else { libc::SYS_pkey_mprotect };
    make(number, [address, length, access as usize, key as usize, 0, 0])
}

unsafe extern "C-unwind" fn brk(end: usize) -> c_int {
    __curbrk = make(libc::SYS_brk, [end, 0, 0, 0, 0, 0]) as usize;
    if __curbrk < end {
        sys::set_errno(libc::ENOMEM);
        return -1;
    }
    0
}

/// The tag of the thread that is in [`through_brk`]. Allocators move the break under a lock.
static IN_BRK: AtomicUsize = AtomicUsize::new(0);

/// Calls whatever is at the C library's `brk`.
unsafe fn through_brk(end: usize) -> c_int {
    IN_BRK.store(sys::thread_tag(), Relaxed);
    let result = libc::brk(end as *mut c_void);
    IN_BRK.store(0, Relaxed);
    result
}

/// Whether a call that trims the heap may have missed the hook on `brk`, as `sbrk` has a jump of another library's. That is so
/// where UCX and libfabric meet. The latter's cache would keep a region whose pages are gone, and its next request would fail.
unsafe fn went_round_brk(end: usize) -> bool {
    let hides_brk = |hooks: &Hooks| sys::first_opcode(hooks.brk) != sys::first_opcode(hooks.sbrk);
    (1..__curbrk).contains(&end)
        && IN_BRK.load(Relaxed) != sys::thread_tag()
        && HOOKS.get().and_then(Option::as_ref).is_some_and(hides_brk)
}

/// The allocator trims its heap through this. It goes on to whatever is at `brk`, as UCX's makes its call unseen.
unsafe extern "C-unwind" fn sbrk(change: isize) -> isize {
    if __curbrk == 0 {
        brk(0);
    }
    let before = __curbrk;
    let Some(end) = before.checked_add_signed(change) else {
        sys::set_errno(libc::ENOMEM);
        return -1;
    };
    let mut has_failed = false;
    if change != 0 {
        pages::moving_break(before, end, || {
            has_failed = through_brk(end) != 0;
            __curbrk
        });
    }
    if has_failed { -1 } else { before as isize }
}

/// Whether a call of `probe`'s comes here.
fn arrives(probe: impl FnOnce()) -> bool {
    let errno = std::io::Error::last_os_error().raw_os_error();
    SAW_PROBE.store(false, Relaxed);
    probe();
    sys::set_errno(errno.unwrap_or(0));
    SAW_PROBE.load(Relaxed)
}

/// The C library's own definition of a function, whoever hides it.
fn in_c_library(name: &CStr) -> *mut c_void {
    // SAFETY: the names are C strings, and the C library is loaded and stays.
    unsafe { libc::dlsym(libc::dlopen(c"libc.so.6".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD), name.as_ptr()) }
}

/// Puts the jumps in place, if this library came with the program. One that `dlopen` brings would meet running threads,
/// and Valgrind goes on running the code that it has translated.
pub(super) fn hook() {
    // SAFETY: that is the signature of `syscall`, the kernel refuses an empty range, and each stand-in fits its entry.
    HOOKS.get_or_init(|| unsafe {
        type Syscall = unsafe extern "C" fn(c_long, ...) -> c_long;
        let syscall = std::mem::transmute::<*mut c_void, Syscall>(libc::dlsym(libc::RTLD_DEFAULT, c"syscall".as_ptr()));
        if sys::is_under_valgrind() || !arrives(|| _ = syscall(libc::SYS_munmap, 0_usize, 0_usize)) {
            return None;
        }
        let stand_ins: [(&CStr, *const ()); 11] = [
            (c"mmap", plain::<{ libc::SYS_mmap }> as _),
            (c"munmap", plain::<{ libc::SYS_munmap }> as _),
            (c"madvise", plain::<{ libc::SYS_madvise }> as _),
            (c"mprotect", plain::<{ libc::SYS_mprotect }> as _),
            (c"shmat", plain::<{ libc::SYS_shmat }> as _),
            (c"shmdt", plain::<{ libc::SYS_shmdt }> as _),
            (c"remap_file_pages", plain::<{ libc::SYS_remap_file_pages }> as _),
            (c"mremap", mremap as _),
            (c"pkey_mprotect", pkey_mprotect as _),
            (c"brk", brk as _),
            (c"sbrk", sbrk as _),
        ];
        let pairs = stand_ins.map(|(name, stand_in)| (in_c_library(name).addr(), stand_in.addr()));
        sys::redirect(&pairs).ok()?;
        let [_, (munmap, _), .., (brk, _), (sbrk, _)] = pairs;
        Some(Hooks { munmap: std::mem::transmute::<usize, Munmap>(munmap), brk, sbrk })
    });
}

/// Whether both the program's calls and the C library's own come here. It does not wait for the loader's lock.
pub(crate) fn is_effective() -> bool {
    static IS_EFFECTIVE: LazyLock<bool> = LazyLock::new(|| {
        hook();
        HOOKS.get().and_then(Option::as_ref).is_some_and(|hooks| {
            // SAFETY: `munmap` refuses an empty range.
            [hooks.munmap, libc::munmap].into_iter().all(|munmap| arrives(|| _ = unsafe { munmap(ptr::null_mut(), 0) }))
        })
    });
    *IS_EFFECTIVE
}
