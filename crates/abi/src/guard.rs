//! The C boundary: one guard for every entry point, and the macros that define entry points through it.
//!
//! The body of an entry point returns `Result<_, Error>`. Its declared return type is a [`Convention`], which turns the
//! result into what C expects. Every failure, a panic included, is reported and sets errno.

use std::ffi::c_int;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};

use sys::{set_errno, uncancellable};

use crate::failure::{Error, report};

/// How a C function tells success from failure.
pub trait Convention {
    /// What the body returns on success.
    type Value;
    /// What C receives.
    type C;
    fn success(value: Self::Value) -> Self::C;
    fn failure(errno: c_int) -> Self::C;
}

/// The successful result of a function that returns an integer. `()` stands for 0.
pub trait Integer {
    type C: From<i16>;
    fn into_c(self) -> Self::C;
}

impl Integer for () {
    type C = c_int;
    fn into_c(self) -> c_int {
        0
    }
}

impl Integer for c_int {
    type C = Self;
    fn into_c(self) -> Self {
        self
    }
}

impl Integer for isize {
    type C = Self;
    fn into_c(self) -> Self {
        self
    }
}

macro_rules! conventions {
    ($($(#[$doc:meta])* $name:ident<T $(: $bound:ident)? $(= $default:ty)?>: $value:ty => $c:ty,
        $success:expr, $failure:expr;)+) => {$(
        $(#[$doc])*
        pub struct $name<T $(= $default)?>(PhantomData<T>);

        impl<T $(: $bound)?> Convention for $name<T> {
            type Value = $value;
            type C = $c;
            #[inline(always)]
            fn success(value: $value) -> $c {
                $success(value)
            }
            fn failure(errno: c_int) -> $c {
                $failure(errno)
            }
        }
    )+};
}

conventions! {
    /// A pointer, or NULL.
    OrNull<T>: *mut T => *mut T, std::convert::identity, |_| std::ptr::null_mut();
    /// An integer, or -1.
    OrMinusOne<T: Integer = ()>: T => T::C, T::into_c, |_| (-1).into();
    /// An integer, or the errno itself.
    OrErrno<T: Integer = ()>: T => T::C, T::into_c, |errno| (errno as i16).into();
    /// An integer, or the errno negated.
    OrNegativeErrno<T: Integer = ()>: T => T::C, T::into_c, |errno: c_int| (-errno as i16).into();
    /// A value of a function that C does not expect to fail.
    OrZero<T: Default>: T => T, std::convert::identity, |_| T::default();
}

/// No result.
pub type Void = OrZero<()>;

/// Runs the body of the data-path call `call`. Success costs nothing beyond the body.
#[inline(always)]
pub fn guard<R: Convention>(call: &'static str, body: impl FnOnce() -> Result<R::Value, Error>) -> R::C {
    let attempt = AssertUnwindSafe(|| match body() {
        Ok(value) => R::success(value),
        Err(error) => R::failure(fail(call, error)),
    });
    catch_unwind(attempt).unwrap_or_else(|_| R::failure(fail(call, Error::Panic)))
}

/// As [`guard`], for a control-path call: the system calls within it are not cancellation points.
#[inline]
pub fn guard_uncancellable<R: Convention>(call: &'static str, body: impl FnOnce() -> Result<R::Value, Error>) -> R::C {
    // Hundreds of entry points share a few copies of this, which keeps the library small and quick to build.
    #[inline(never)]
    fn run<R: Convention>(call: &'static str, body: &mut dyn FnMut() -> Result<R::Value, Error>) -> R::C {
        uncancellable(|| guard::<R>(call, body))
    }
    let mut body = Some(body);
    run::<R>(call, &mut || body.take().expect("it is called once")())
}

/// Fails the call `call` with an injected fault.
pub fn inject<R: Convention>(call: &'static str, error: engine::Error) -> R::C {
    guard::<R>(call, || Err(error.into()))
}

#[cold]
#[inline(never)]
fn fail(call: &'static str, error: Error) -> c_int {
    let errno = error.errno();
    // A panic while reporting must not reach C either, and has nowhere else to be told.
    let _ = catch_unwind(AssertUnwindSafe(move || uncancellable(|| report(call, &error))));
    intercept::hook::record_failure(errno);
    set_errno(errno);
    errno
}

/// Puts a symbol into a version node of `build.rs`. It must expand in the module that defines the symbol.
macro_rules! symbol_version {
    ($name:ident) => {};
    ($name:ident $version:literal) => {
        #[cfg(not(test))]
        std::arch::global_asm!(concat!(".symver ", stringify!($name), ",", stringify!($name), "@@@", $version));
    };
}
pub(crate) use symbol_version;

/// Starts an entry point. It passes the call to [`intercept::hook`] while calls are traced or have faults injected.
macro_rules! hooked {
    ($name:ident($($arg:ident: $type:ty),*) -> $convention:ty) => {
        #[cold]
        #[inline(never)]
        #[allow(clippy::too_many_arguments, reason = "they are those of the C function")]
        fn hooked($($arg: $type),*) -> Option<<$convention as $crate::guard::Convention>::C> {
            let arguments = [$(intercept::Argument::new(stringify!($arg), &$arg)),*];
            let fail = $crate::guard::inject::<$convention>;
            // SAFETY: these are the arguments that the program gave to the same function.
            unsafe { intercept::hook::call(stringify!($name), &arguments, &|| $name($($arg),*), fail) }
        }
        if intercept::hook::may_be_active() && let Some(result) = hooked($($arg),*) {
            return result;
        }
    };
}
pub(crate) use hooked;

/// Runs the body of an entry point, which is where the program's promise about its pointers is taken.
macro_rules! trusting {
    ($body:block) => {{
        #[allow(unused_unsafe, reason = "some bodies follow no pointer, or have a block for another precondition")]
        // SAFETY: the arguments are the program's, so the crate's pointer rules hold for them.
        unsafe {
            $body
        }
    }};
}
pub(crate) use trusting;

/// Defines exported functions. The version may be left out.
///
/// ```text
/// export! {
///     "IBVERBS_1.1" fn ibv_dealloc_pd(pd: *mut ibv_pd) -> OrErrno { ...; Ok(()) }
/// }
/// ```
///
/// With `cancellable;` first, the functions are unguarded and return plain C types, so that `pthread_cancel` can unwind
/// through them. Such a body blocks while it owns nothing that needs dropping, and does all other work inside
/// [`guard_uncancellable`].
macro_rules! export {
    (cancellable; $($(#[$meta:meta])* $($version:literal)? fn $name:ident($($arg:ident: $type:ty),* $(,)?) -> $c:ty
        $body:block)+) => {$(
        $(#[$meta])*
        #[unsafe(no_mangle)]
        pub(crate) unsafe extern "C-unwind" fn $name($($arg: $type),*) -> $c {
            let result = $crate::guard::trusting!($body);
            if intercept::hook::may_be_active() {
                let arguments = [$(intercept::Argument::new(stringify!($arg), &$arg)),*];
                let result = intercept::Argument::new("", &result);
                // SAFETY: these are the arguments that the program gave, and the result that it gets.
                unsafe { intercept::hook::after_blocking_call(stringify!($name), &arguments, &result) };
            }
            result
        }
        $crate::guard::symbol_version!($name $($version)?);
    )+};
    ($($(#[$meta:meta])* $($version:literal)? fn $name:ident($($arg:ident: $type:ty),* $(,)?) -> $convention:ty
        $body:block)+) => {$(
        $(#[$meta])*
        #[unsafe(no_mangle)]
        pub(crate) unsafe extern "C" fn $name($($arg: $type),*) -> <$convention as $crate::guard::Convention>::C {
            $crate::guard::hooked!($name($($arg: $type),*) -> $convention);
            $crate::guard::guard_uncancellable::<$convention>(stringify!($name), || $crate::guard::trusting!($body))
        }
        $crate::guard::symbol_version!($name $($version)?);
    )+};
}
pub(crate) use export;

/// Defines functions for the tables that the inline functions of a header call through. Name each as the program
/// knows it (`ibv_post_send`), for that name starts its stderr line.
///
/// Start with `data_path;` or `control_path;`. Only the latter defers cancellation.
macro_rules! operations {
    (data_path; $($functions:tt)+) => { $crate::guard::operations!(@guard $($functions)+); };
    (control_path; $($functions:tt)+) => { $crate::guard::operations!(@guard_uncancellable $($functions)+); };
    (@$guard:ident $($(#[$meta:meta])* fn $name:ident($($arg:ident: $type:ty),* $(,)?) -> $convention:ty
        $body:block)+) => {$(
        $(#[$meta])*
        pub(crate) unsafe extern "C" fn $name($($arg: $type),*) -> <$convention as $crate::guard::Convention>::C {
            $crate::guard::hooked!($name($($arg: $type),*) -> $convention);
            $crate::guard::$guard::<$convention>(stringify!($name), || $crate::guard::trusting!($body))
        }
    )+};
}
pub(crate) use operations;

#[cfg(test)]
mod tests {
    use super::*;

    fn errno() -> Option<c_int> {
        std::io::Error::last_os_error().raw_os_error()
    }

    #[test]
    fn each_convention_picks_its_failure_value_and_sets_errno() {
        assert!(guard::<OrNull<u8>>("call", || Err(Error::Silent(11))).is_null());
        assert_eq!(errno(), Some(11));
        assert_eq!((guard::<OrMinusOne>("call", || Err(Error::Silent(12))), errno()), (-1, Some(12)));
        assert_eq!((guard::<OrErrno>("call", || Err(Error::Silent(13))), errno()), (13, Some(13)));
        assert_eq!((guard::<OrNegativeErrno<isize>>("call", || Err(Error::Silent(14))), errno()), (-14, Some(14)));
        assert_eq!((guard::<Void>("call", || Err(Error::Silent(15))), errno()), ((), Some(15)));
    }

    #[test]
    fn a_panic_becomes_eio() {
        operations! {
            control_path;
            fn faulty() -> OrErrno { panic!("on purpose") }
        }
        // SAFETY: the function takes no pointers.
        assert_eq!(unsafe { faulty() }, libc::EIO);
    }
}
