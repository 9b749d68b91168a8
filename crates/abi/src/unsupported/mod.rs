//! Symbols that programs bind at load, for features that this device does not have.

/// Exports functions that fail with `$error` whatever their arguments, which C lets a callee ignore.
macro_rules! refuse {
    ($error:expr; $($version:literal $convention:ty: $($name:ident),+;)+) => {
        $crate::guard::export! { $($($version fn $name() -> $convention { Err($error) })+)+ }
    };
}

mod providers;
mod vendors;
mod verbs;
