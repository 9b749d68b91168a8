//! Handles and other pointers that come from C. Each handle is a C structure followed by the object behind it.
//!
//! The functions here turn the program's pointers into references, on the strength of the crate's pointer rules.

use std::alloc::Layout;
use std::cell::UnsafeCell;
use std::collections::VecDeque;
use std::ffi::c_int;
use std::sync::Mutex;

use intercept::leak_check;
use sys::{Generation, Lock, LockGuard, PerProcess, Unpoisoned};

use crate::failure::Error;

/// How many destroyed handles keep their memory, so that a late use of one is recognised.
const REMEMBERED: usize = 64;

/// A C structure that programs hold by pointer.
pub(crate) trait Object: Sized {
    const NAME: &'static str;
    /// Where it lies in `Whole`.
    const OFFSET: usize = 0;
    /// The extended structure that holds it.
    type Whole;
    type Inner;
}

macro_rules! objects {
    ($($c:ty $(, in $whole:ty)?: $name:literal => $inner:ty;)+) => {$(
        impl $crate::verbs::Object for $c {
            const NAME: &'static str = $name;
            type Whole = $crate::verbs::objects!(@first $($whole,)? $c);
            type Inner = $inner;
        }
    )+};
    (@first $first:ty $(, $rest:ty)?) => { $first };
}
pub(crate) use objects;

#[repr(C)]
struct Handle<C: Object> {
    whole: C::Whole,
    generation: Generation,
    inner: C::Inner,
}

#[inline(always)]
fn handle_of<C: Object>(pointer: *mut C) -> Result<*mut Handle<C>, Error> {
    if pointer.is_null() { Err(Error::Null(C::NAME)) } else { Ok(pointer.wrapping_byte_sub(C::OFFSET).cast()) }
}

pub(crate) fn hand_out<C: Object>(whole: C::Whole, inner: C::Inner) -> *mut C {
    let handle = Box::into_raw(Box::new(Handle::<C> { whole, generation: Generation::current(), inner }));
    let pointer = handle.wrapping_byte_add(C::OFFSET).cast();
    leak_check::track(pointer);
    pointer
}

/// The object behind a handle.
///
/// # Safety
///
/// `pointer` must be null or a handle from [`hand_out`] that is not destroyed while the borrow lasts.
#[inline(always)]
pub(crate) unsafe fn inner<'a, C: Object>(pointer: *mut C) -> Result<&'a C::Inner, Error> {
    let handle = handle_of(pointer)?;
    // SAFETY: the handle came from `hand_out`. The C part, which the program may write, is not borrowed.
    let (generation, inner) = unsafe { ((*handle).generation, &(*handle).inner) };
    if generation.is_current() { Ok(inner) } else { Err(unusable(generation, C::NAME)) }
}

#[cold]
fn unusable(generation: Generation, name: &'static str) -> Error {
    if generation.is_inherited() { engine::Error::Forked.into() } else { Error::Destroyed(name) }
}

/// As [`inner`], even in a forked child. The caller must keep to private memory, and take no lock.
///
/// # Safety
///
/// As for [`inner`], and the handle must not have been destroyed.
pub(crate) unsafe fn inherited<'a, C: Object>(pointer: *mut C) -> Result<&'a C::Inner, Error> {
    let handle = handle_of(pointer)?;
    // SAFETY: the handle came from `hand_out`, and `fork` copied it. The C part is not borrowed.
    Ok(unsafe { &(*handle).inner })
}

/// As [`inner`], where NULL is allowed.
///
/// # Safety
///
/// As for [`inner`].
pub(crate) unsafe fn optional<'a, C: Object>(pointer: *mut C) -> Result<Option<&'a C::Inner>, Error> {
    (!pointer.is_null()).then(|| inner(pointer)).transpose()
}

/// Frees a handle if `end` allows. A forked child that tidies up what it inherited succeeds, and changes nothing.
///
/// # Safety
///
/// `pointer` must be null or a handle from [`hand_out`], whose object nothing else borrows.
pub(crate) unsafe fn destroy<C: Object>(
    pointer: *mut C,
    end: impl FnOnce(&C::Inner) -> engine::Result<()>,
) -> Result<(), Error> {
    static DESTROYED: PerProcess<Mutex<VecDeque<(usize, Layout)>>> = PerProcess::new();
    let handle = handle_of(pointer)?;
    match inner(pointer) {
        Err(Error::Engine(engine::Error::Forked)) => return Ok(()),
        found => end(found?)?,
    }
    leak_check::untrack(pointer);
    // SAFETY: the handle came from `hand_out`, and the program gives it up. Its generation keeps `inner` from further use.
    unsafe {
        (*handle).generation = Generation::NONE;
        (&raw mut (*handle).inner).drop_in_place();
    }
    let mut destroyed = DESTROYED.get().locked();
    destroyed.push_back((handle.expose_provenance(), Layout::new::<Handle<C>>()));
    if let Some((oldest, layout)) = (destroyed.len() > REMEMBERED).then(|| destroyed.pop_front()).flatten() {
        // SAFETY: it was a box of that layout. Its C part needs no dropping.
        unsafe { std::alloc::dealloc(std::ptr::with_exposed_provenance_mut(oldest), layout) };
    }
    drop(destroyed);
    crate::rdmacm::device::release_if_unused();
    Ok(())
}

/// An argument that the call reads.
///
/// # Safety
///
/// As for [`present`].
#[inline(always)]
pub(crate) unsafe fn input<'a, T>(pointer: *const T, name: &'static str) -> Result<&'a T, Error> {
    let Some(value) = present(pointer) else { return Err(Error::Null(name)) };
    Ok(value)
}

/// An argument that may be NULL, or a list's next element.
///
/// # Safety
///
/// `pointer` must be null or point at a live value that does not change while the borrow lasts.
#[inline(always)]
pub(crate) unsafe fn present<'a, T>(pointer: *const T) -> Option<&'a T> {
    // SAFETY: null or a live value, by the crate's pointer rules.
    unsafe { pointer.as_ref() }
}

/// An argument that the call writes.
///
/// # Safety
///
/// `pointer` must be null or point at a live value that nothing else uses while the borrow lasts.
#[inline(always)]
pub(crate) unsafe fn output<'a, T>(pointer: *mut T, name: &'static str) -> Result<&'a mut T, Error> {
    // SAFETY: null or a live value, by the crate's pointer rules.
    let Some(value) = (unsafe { pointer.as_mut() }) else { return Err(Error::Null(name)) };
    Ok(value)
}

/// Fills a structure that may be shorter or longer in the program's headers than in ours.
///
/// # Safety
///
/// `pointer` must be null or have room for `size` bytes that nothing else uses.
pub(crate) unsafe fn output_sized<T: Copy>(
    pointer: *mut T,
    size: usize,
    value: T,
    name: &'static str,
) -> Result<(), Error> {
    let to = output_list(pointer.cast::<u8>(), size, name)?;
    to.fill(0);
    // SAFETY: no more is copied than either side has.
    unsafe { to.as_mut_ptr().copy_from_nonoverlapping((&raw const value).cast(), size.min(size_of::<T>())) };
    Ok(())
}

/// An array that the call reads. An empty one may be NULL.
///
/// # Safety
///
/// As for [`present`], with `count` values.
#[inline(always)]
pub(crate) unsafe fn input_list<'a, T>(pointer: *const T, count: usize, name: &'static str) -> Result<&'a [T], Error> {
    match count {
        0 => Ok(&[]),
        _ if pointer.is_null() => Err(Error::Null(name)),
        // SAFETY: the program says that there are that many.
        _ => Ok(unsafe { std::slice::from_raw_parts(pointer, count) }),
    }
}

/// An array that the call writes. An empty one may be NULL.
///
/// # Safety
///
/// As for [`output`], with `count` values.
#[inline(always)]
pub(crate) unsafe fn output_list<'a, T>(
    pointer: *mut T,
    count: usize,
    name: &'static str,
) -> Result<&'a mut [T], Error> {
    match count {
        0 => Ok(&mut []),
        _ if pointer.is_null() => Err(Error::Null(name)),
        // SAFETY: the program says that there is room for that many.
        _ => Ok(unsafe { std::slice::from_raw_parts_mut(pointer, count) }),
    }
}

#[inline(always)]
pub(crate) fn count(what: &'static str, value: c_int) -> Result<u32, Error> {
    u32::try_from(value).map_err(|_| engine::Error::invalid(what, value, "zero or more").into())
}

/// Refuses the bits of a `comp_mask` or the like that are not `known`.
pub(crate) fn only_bits(bits: impl Into<u64>, known: u64, unsupported: &'static str) -> Result<(), Error> {
    if bits.into() & !known == 0 { Ok(()) } else { Err(engine::Error::Unsupported(unsupported).into()) }
}

/// State that one thread holds across several calls, such as from `ibv_wr_start` to `ibv_wr_complete`.
pub(crate) struct Section<T: 'static> {
    held: UnsafeCell<Option<LockGuard<'static, T>>>,
    lock: Lock<T>,
}

#[expect(clippy::mut_from_ref, reason = "the lock, held across calls, is what makes the borrow unique")]
impl<T> Section<T> {
    pub(crate) fn new(value: T) -> Self {
        Self { held: UnsafeCell::new(None), lock: Lock::new(value) }
    }

    /// # Safety
    ///
    /// The borrow must end before the next call of [`Self::current`] or [`Self::end`].
    #[inline]
    pub(crate) unsafe fn begin(&'static self) -> &'static mut T {
        let guard = self.lock.lock();
        // SAFETY: only the thread that holds the lock touches the cell.
        unsafe { (*self.held.get()).insert(guard) }
    }

    /// # Safety
    ///
    /// No other thread may hold the section, and the last borrow from it must have ended.
    #[inline]
    pub(crate) unsafe fn current(&'static self, begun_by: &'static str) -> Result<&'static mut T, Error> {
        // SAFETY: the manual pages allow these calls only on the thread that began the section.
        let Some(guard) = (unsafe { &mut *self.held.get() }) else { return Err(Error::OutsideSection(begun_by)) };
        Ok(guard)
    }

    /// # Safety
    ///
    /// As for [`Self::current`].
    #[inline]
    pub(crate) unsafe fn end(&'static self) {
        // SAFETY: as for `current`.
        drop(unsafe { (*self.held.get()).take() });
    }
}
