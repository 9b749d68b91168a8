//! The structures that the drop-in library shares with C, under their C names.
//!
//! A C enum is a plain integer here, for a program may pass any value. A pointer to a type that the library never looks
//! into is `*mut c_void`. `Default` gives all zeroes.

#![allow(non_camel_case_types)]

use std::ffi::{c_char, c_int, c_uint, c_void};

/// Defines C structures and unions, and records their layouts for the test in `layout`.
///
/// Where the headers that the test compiles against differ from a definition, `=> Origin::…` after the type's name or
/// `=> Field::…` after a field says how.
macro_rules! c_types {
    (headers $($header:literal),+; $($kind:ident $name:ident $(=> $origin:path $(where $($place:literal),+)?)? {
        $($(#[$doc:meta])* $field:ident: $type:ty $(=> $note:expr)?,)+
    })+) => {
        $(
            #[repr(C)]
            #[derive(Clone, Copy)]
            pub $kind $name {
                $($(#[$doc])* pub $field: $type,)+
            }

            impl Default for $name {
                fn default() -> Self {
                    // SAFETY: zero is a value of every C type: integers, raw and optional pointers, and their aggregates.
                    unsafe { std::mem::zeroed() }
                }
            }
        )+

        #[test]
        fn every_field_lies_where_the_c_compiler_puts_it() {
            use $crate::layout::*;
            check(module_path!(), &[$($header),+], &[$(Layout {
                name: concat!(stringify!($kind), " ", stringify!($name)),
                origin: [$($origin $(($($place),+))?,)? Origin::Tagged][0],
                size: size_of::<$name>(),
                align: align_of::<$name>(),
                members: &[$(Member {
                    name: stringify!($field),
                    note: [$($note,)? Field::Same][0],
                    offset: std::mem::offset_of!($name, $field),
                    size: size_of::<$type>(),
                }),+],
            }),+]);
        }
    };
}

mod address;
mod af_ib;
mod cm;
mod completion;
mod context;
mod convert;
mod device;
mod fabric;
mod fabric_arguments;
mod fabric_calls;
mod kernel;
#[cfg(test)]
mod layout;
mod memory;
mod queue;
mod request;
pub mod sockaddr;
mod umad;

pub use address::*;
pub use af_ib::*;
pub use cm::*;
pub use completion::*;
pub use context::*;
pub use device::*;
pub use fabric::*;
pub use fabric_arguments::*;
pub use fabric_calls::*;
pub use kernel::*;
pub use memory::*;
pub use queue::*;
pub use request::*;
pub use umad::*;
