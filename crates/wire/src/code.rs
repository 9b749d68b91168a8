//! One table gives each code its number, name and texts, for the library, its stderr lines and `softfabric explain`.

use std::ffi::CStr;

/// A set of numbered codes.
pub trait Code: Copy + 'static {
    /// Every code, in the table's order.
    const ALL: &'static [Self];

    /// The number that programs and packets carry.
    fn number(self) -> u32;

    /// The constant's name in C.
    fn name(self) -> &'static str;

    /// A few words, as the `*_str` calls return them.
    fn label(self) -> &'static CStr;

    /// What it means, and what usually causes it.
    fn meaning(self) -> &'static str;

    fn from_number(number: u32) -> Option<Self> {
        Self::ALL.iter().copied().find(|code| code.number() == number)
    }
}

/// Defines an enum and its [`Code`] table. A row is `Variant = number, "NAME", c"label", "meaning";`.
macro_rules! codes {
    ($(#[$doc:meta])* $set:ident { $($variant:ident = $number:literal, $name:literal, $label:literal, $meaning:literal;)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
        pub enum $set {
            $(#[doc = $meaning] $variant = $number,)+
        }

        impl $crate::Code for $set {
            const ALL: &'static [Self] = &[$(Self::$variant),+];

            fn number(self) -> u32 {
                self as u32
            }

            fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)+ }
            }

            fn label(self) -> &'static std::ffi::CStr {
                match self { $(Self::$variant => $label,)+ }
            }

            fn meaning(self) -> &'static str {
                match self { $(Self::$variant => $meaning,)+ }
            }
        }

        impl std::fmt::Display for $set {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str($crate::Code::name(*self))
            }
        }
    };
}
pub(crate) use codes;
