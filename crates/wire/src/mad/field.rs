//! Attributes as tables of bit fields. One table gives a field's place, its bit in a component mask and how it matches.

use std::ops::Range;

/// How a query's component is compared with a record's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    Equal,
    /// Reserved, or a parameter of the query.
    Ignored,
    /// The record has every bit that the query has.
    AllBits,
    /// Equal but for the membership bit.
    Partition,
    /// As the two-bit selector before it says.
    Selected,
    /// The same, for rate codes, which are not in order of speed.
    SelectedRate,
}

#[derive(Clone, Copy, Debug)]
pub struct Component {
    pub bits: usize,
    pub rule: Rule,
}

/// A big-endian bit field. Bytes that a buffer lacks read as zero, and are not written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Field {
    pub offset: usize,
    pub bits: usize,
    /// Its bit in a component mask.
    pub mask: u64,
}

impl Field {
    /// Whole bytes, outside any table.
    pub const fn at(byte: usize, length: usize) -> Self {
        Self { offset: byte * 8, bits: length * 8, mask: 0 }
    }

    pub const fn nth(components: &[Component], index: usize) -> Self {
        let (mut offset, mut before) = (0, 0);
        while before < index {
            offset += components[before].bits;
            before += 1;
        }
        Self { offset, bits: components[index].bits, mask: 1 << index }
    }

    /// The bytes that it touches.
    pub const fn range(self) -> Range<usize> {
        self.offset / 8..(self.offset + self.bits).div_ceil(8)
    }

    /// For fields of at most 128 bits.
    #[inline]
    pub fn get(self, bytes: &[u8]) -> u128 {
        let whole = self.range().fold(0, |value, at| value << 8 | u128::from(bytes.get(at).copied().unwrap_or(0)));
        whole >> self.slack() & self.ones()
    }

    #[inline]
    pub fn set(self, bytes: &mut [u8], value: impl Into<u128>) {
        let (mut value, mut ones) = ((value.into() & self.ones()) << self.slack(), self.ones() << self.slack());
        for at in self.range().rev() {
            if let Some(byte) = bytes.get_mut(at) {
                *byte = *byte & !(ones as u8) | value as u8;
            }
            (value, ones) = (value >> 8, ones >> 8);
        }
    }

    const fn slack(self) -> usize {
        self.range().end * 8 - self.offset - self.bits
    }

    #[inline]
    fn ones(self) -> u128 {
        u128::MAX >> 128usize.saturating_sub(self.bits)
    }
}

/// Defines a module for each table. A row is `NAME bits`, with a [`Rule`] after it unless that is `Equal`.
macro_rules! layouts {
    ($($(#[$doc:meta])* $table:ident $(= $id:literal)? { $($name:ident $bits:literal $($rule:ident)?),+ $(,)? })+) => {$(
        $(#[$doc])*
        pub mod $table {
            use $crate::mad::{Component, Field, Rule};

            #[allow(non_camel_case_types, clippy::upper_case_acronyms)]
            enum Index { $($name),+ }

            $(pub const ID: u16 = $id;)?
            pub const COMPONENTS: &[Component] = &[$(Component { bits: $bits, rule: [$(Rule::$rule,)? Rule::Equal][0] }),+];
            pub const BYTES: usize = (0 $(+ $bits)+) / 8;
            $(pub const $name: Field = Field::nth(COMPONENTS, Index::$name as usize);)+

            /// Zero but for these fields.
            pub fn with(values: &[(Field, u128)]) -> Vec<u8> {
                let mut bytes = vec![0; BYTES];
                values.iter().for_each(|&(field, value)| field.set(&mut bytes, value));
                bytes
            }
        }
    )+};
}
pub(super) use layouts;

#[cfg(test)]
mod tests {
    use crate::mad::attributes::{inform_info, node_info, notice, port_counters, port_info, switch_info};
    use crate::mad::records::{member, multipath, path};

    #[test]
    fn a_field_across_bytes_leaves_its_neighbours_alone() {
        let mut record = [0xff; path::BYTES];
        path::FLOW_LABEL.set(&mut record, 0x1_2345_u32);
        assert_eq!(record[43..49], [0xff, 0xf1, 0x23, 0x45, 0xff, 0xff]);
        assert_eq!((path::FLOW_LABEL.get(&record), path::SGID.get(&record)), (0x1_2345, u128::MAX));
    }

    #[test]
    fn tables_have_the_sizes_of_the_specification() {
        let sizes =
            [node_info::BYTES, port_info::BYTES, switch_info::BYTES, path::BYTES, member::BYTES, multipath::BYTES];
        assert_eq!(sizes, [40, 64, 20, 64, 52, 24]);
        assert_eq!([notice::BYTES, inform_info::BYTES, port_counters::BYTES], [80, 36, 44]);
    }
}
