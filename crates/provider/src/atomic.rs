//! Which atomic operations exist, and their arithmetic, which follows C's.
//!
//! They run in the target's process, because only there can an element of any size be changed atomically.

use crate::limits::MAX_ATOMIC;
use crate::memory::Buffer;
use crate::{Error, Result, Version};

/// The three families of calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AtomicForm {
    Base,
    Fetch,
    Compare,
}

/// `enum fi_op`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Op {
    Min,
    Max,
    Sum,
    Product,
    LogicalOr,
    LogicalAnd,
    BitOr,
    BitAnd,
    LogicalXor,
    BitXor,
    Read,
    Write,
    SwapIfEqual,
    SwapIfUnequal,
    SwapIfAtMost,
    SwapIfLess,
    SwapIfAtLeast,
    SwapIfGreater,
    SwapMasked,
    /// New in libfabric 2.0. In earlier versions its number marks the end of the list.
    Difference,
}

use Op::*;

#[rustfmt::skip]
const OPS: [Op; 20] = [
    Min, Max, Sum, Product, LogicalOr, LogicalAnd, BitOr, BitAnd, LogicalXor, BitXor, Read, Write,
    SwapIfEqual, SwapIfUnequal, SwapIfAtMost, SwapIfLess, SwapIfAtLeast, SwapIfGreater, SwapMasked, Difference,
];

/// An element, which travels as its bytes read as a little-endian number.
trait Element: Copy + PartialEq {
    const HAS_BITS: bool = false;
    const IS_ORDERED: bool = true;
    fn from_bits(bits: u128) -> Self;
    fn to_bits(self) -> u128;
    fn from_truth(truth: bool) -> Self;
    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    fn is_below(self, other: Self) -> bool;
}

macro_rules! scalars {
    ($($type:ty),+: $has_bits:literal, $plus:path, $minus:path, $times:path) => {$(
        impl Element for $type {
            const HAS_BITS: bool = $has_bits;
            fn from_bits(bits: u128) -> Self {
                Self::from_ne_bytes(*bits.to_le_bytes().first_chunk().expect("no element is longer"))
            }
            fn to_bits(self) -> u128 {
                bits_of(&self.to_ne_bytes())
            }
            fn from_truth(truth: bool) -> Self {
                u8::from(truth) as Self
            }
            fn plus(self, other: Self) -> Self {
                $plus(self, other)
            }
            fn minus(self, other: Self) -> Self {
                $minus(self, other)
            }
            fn times(self, other: Self) -> Self {
                $times(self, other)
            }
            fn is_below(self, other: Self) -> bool {
                self < other
            }
        }
    )+};
}

scalars!(i8, u8, i16, u16, i32, u32, i64, u64, i128, u128: true, Self::wrapping_add, Self::wrapping_sub, Self::wrapping_mul);
scalars!(f32, f64: false, std::ops::Add::add, std::ops::Sub::sub, std::ops::Mul::mul);

/// A complex number: the real part, then the imaginary.
impl<T: Element> Element for [T; 2] {
    const IS_ORDERED: bool = false;
    fn from_bits(bits: u128) -> Self {
        [T::from_bits(bits), T::from_bits(bits >> (8 * size_of::<T>()))]
    }
    fn to_bits(self) -> u128 {
        self[0].to_bits() | self[1].to_bits() << (8 * size_of::<T>())
    }
    fn from_truth(truth: bool) -> Self {
        [T::from_truth(truth), T::from_truth(false)]
    }
    fn plus(self, [re, im]: Self) -> Self {
        [self[0].plus(re), self[1].plus(im)]
    }
    fn minus(self, [re, im]: Self) -> Self {
        [self[0].minus(re), self[1].minus(im)]
    }
    fn times(self, [re, im]: Self) -> Self {
        [self[0].times(re).minus(self[1].times(im)), self[0].times(im).plus(self[1].times(re))]
    }
    fn is_below(self, _: Self) -> bool {
        false
    }
}

fn bits_of(bytes: &[u8]) -> u128 {
    let mut all = [0; 16];
    all[..bytes.len()].copy_from_slice(bytes);
    u128::from_le_bytes(all)
}

/// The element's new value, or `None` if it stays as it is.
fn apply<T: Element>(op: Op, old_bits: u128, operand_bits: u128, compare_bits: u128) -> Option<u128> {
    let [old, operand, compare] = [old_bits, operand_bits, compare_bits].map(T::from_bits);
    let is_true = |value| value != T::from_truth(false);
    let (swap_if, truth) = (|swaps: bool| swaps.then_some(operand_bits), |truth| Some(T::from_truth(truth).to_bits()));
    match op {
        Min => swap_if(operand.is_below(old)),
        Max => swap_if(old.is_below(operand)),
        Sum => Some(old.plus(operand).to_bits()),
        Difference => Some(old.minus(operand).to_bits()),
        Product => Some(old.times(operand).to_bits()),
        LogicalOr => truth(is_true(old) || is_true(operand)),
        LogicalAnd => truth(is_true(old) && is_true(operand)),
        LogicalXor => truth(is_true(old) != is_true(operand)),
        BitOr => Some(old_bits | operand_bits),
        BitAnd => Some(old_bits & operand_bits),
        BitXor => Some(old_bits ^ operand_bits),
        Read => None,
        Write => Some(operand_bits),
        SwapIfEqual => swap_if(compare == old),
        SwapIfUnequal => swap_if(compare != old),
        SwapIfAtMost => swap_if(compare.is_below(old) || compare == old),
        SwapIfLess => swap_if(compare.is_below(old)),
        SwapIfAtLeast => swap_if(old.is_below(compare) || compare == old),
        SwapIfGreater => swap_if(old.is_below(compare)),
        SwapMasked => Some(operand_bits & compare_bits | old_bits & !compare_bits),
    }
}

#[derive(Clone, Copy)]
struct Datatype {
    size: usize,
    has_bits: bool,
    is_ordered: bool,
    apply: fn(Op, u128, u128, u128) -> Option<u128>,
}

const fn of<T: Element>() -> Option<Datatype> {
    Some(Datatype { size: size_of::<T>(), has_bits: T::HAS_BITS, is_ordered: T::IS_ORDERED, apply: apply::<T> })
}

/// By `enum fi_datatype`. The gaps are the long doubles, whose layout differs between machines.
#[rustfmt::skip]
const DATATYPES: [Option<Datatype>; 16] = [
    of::<i8>(), of::<u8>(), of::<i16>(), of::<u16>(), of::<i32>(), of::<u32>(), of::<i64>(), of::<u64>(),
    of::<f32>(), of::<f64>(), of::<[f32; 2]>(), of::<[f64; 2]>(), None, None, of::<i128>(), of::<u128>(),
];

/// A combination of call, operation and datatype that is offered.
#[derive(Clone, Copy)]
pub struct AtomicOperation {
    pub(crate) form: AtomicForm,
    op: Op,
    datatype: Datatype,
    datatype_number: u8,
}

impl AtomicOperation {
    pub fn new(form: AtomicForm, operation: u32, datatype: u32, version: Version) -> Result<Self> {
        let found = OPS.get(operation as usize).zip(DATATYPES.get(datatype as usize).copied().flatten());
        let offered = found.filter(|&(op, datatype)| {
            let suits_call = match op {
                Read => form == AtomicForm::Fetch,
                SwapIfEqual | SwapIfUnequal | SwapIfAtMost | SwapIfLess | SwapIfAtLeast | SwapIfGreater
                | SwapMasked => form == AtomicForm::Compare,
                _ => form != AtomicForm::Compare,
            };
            let suits_datatype = match op {
                BitOr | BitAnd | BitXor | SwapMasked => datatype.has_bits,
                Min | Max | SwapIfAtMost | SwapIfLess | SwapIfAtLeast | SwapIfGreater => datatype.is_ordered,
                _ => true,
            };
            suits_call && suits_datatype && (*op != Difference || version >= Version::new(2, 0))
        });
        let datatype_number = datatype as u8;
        offered
            .map(|(&op, datatype)| Self { form, op, datatype, datatype_number })
            .ok_or(Error::NoAtomic { operation, datatype })
    }

    pub fn element_size(self) -> usize {
        self.datatype.size
    }

    /// The most elements in one call.
    pub fn max_count(self) -> usize {
        MAX_ATOMIC / self.datatype.size
    }

    /// Only a read has no operands, and leaves the target alone.
    pub fn writes(self) -> bool {
        self.op != Read
    }

    pub(crate) fn fetches(self) -> bool {
        self.form != AtomicForm::Base
    }

    /// The bytes of operands and of values to compare that go with `length` bytes of target.
    pub(crate) fn input_lengths(self, length: usize) -> (usize, usize) {
        (if self.writes() { length } else { 0 }, if self.form == AtomicForm::Compare { length } else { 0 })
    }

    pub(crate) fn encode(self) -> [u8; 3] {
        [self.form as u8, self.op as u8, self.datatype_number]
    }

    pub(crate) fn decode([form, op, datatype]: [u8; 3]) -> Option<Self> {
        let form = *[AtomicForm::Base, AtomicForm::Fetch, AtomicForm::Compare].get(usize::from(form))?;
        Self::new(form, op.into(), datatype.into(), Version::NEWEST).ok()
    }

    /// Runs on each element of `targets` in turn, and appends the old values to `fetched` if the call fetches.
    pub(crate) fn run(self, targets: &[Buffer], operands: &[u8], compares: &[u8], fetched: &mut impl Extend<u8>) {
        let size = self.datatype.size;
        let (mut operands, mut compares) = (operands.chunks(size).map(bits_of), compares.chunks(size).map(bits_of));
        for mut rest in targets.iter().copied() {
            while rest.len() != 0 {
                let element;
                (element, rest) = rest.split(size);
                let (operand, compare) = (operands.next().unwrap_or(0), compares.next().unwrap_or(0));
                let old = element.update(|old| (self.datatype.apply)(self.op, old, operand, compare));
                if self.fetches() {
                    fetched.extend(old.to_le_bytes().into_iter().take(size));
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_difference_exists_from_version_2_on() {
        let difference = |version| AtomicOperation::new(AtomicForm::Base, 19, 0, version);
        assert!(difference(Version::new(1, 22)).is_err());
        assert_eq!((difference(Version::new(2, 0)).unwrap().datatype.apply)(Difference, 3, 5, 0), Some(0xfe));
    }
}
