//! A socket's registered memory.

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use engine::{Access, Domain, Memory, OwnedRegion, Sge};
use smallvec::SmallVec;
use sys::{Descriptor, FileWindow, Span};
use zerocopy::{FromBytes, IntoBytes};

use crate::Result;
use crate::protocol::Target;

/// Zeroed shared memory, which a peer on this host maps and then writes without a system call.
pub struct Registered {
    // Fields drop in this order: the region goes before its memory.
    region: OwnedRegion,
    window: FileWindow,
    length: usize,
    _file: Descriptor,
}

impl Registered {
    pub fn new(domain: &Arc<Domain>, length: usize, access: Access) -> Result<Self> {
        let (window, file): (_, OwnedFd) =
            FileWindow::create(length).map_err(engine::Error::system("make shared memory"))?;
        // SAFETY: the mapping outlives the region, and is reached only through spans.
        let memory = unsafe { Memory::new(window.address(), length as u64) };
        let region = OwnedRegion::new(domain, memory, window.address(), access | Access::LOCAL_WRITE)?;
        Ok(Self { region, window, length, _file: file.into() })
    }

    pub fn span(&self, range: Range<usize>) -> Span<'_> {
        assert!(range.start <= range.end && range.end <= self.length);
        // SAFETY: the range lies in the mapping, to which no reference exists.
        unsafe { Span::new(self.window.address() as usize + range.start, range.len()) }
    }

    pub fn read<T: FromBytes + IntoBytes>(&self, offset: usize) -> T {
        let mut value = T::new_zeroed();
        Span::sink(value.as_mut_bytes()).fill(self.span(offset..offset + size_of::<T>()));
        value
    }

    pub fn entry(&self, range: Range<usize>) -> Sge {
        Sge {
            address: self.window.address() + range.start as u64,
            length: range.len() as u32,
            lkey: self.region.lkey(),
        }
    }

    pub fn target(&self, range: Range<usize>) -> Target {
        let Sge { address, length, .. } = self.entry(range);
        Target { address, key: self.region.rkey().0, length }
    }
}

pub fn total_length(buffers: &[Span<'_>]) -> usize {
    buffers.iter().map(|buffer| buffer.len()).sum()
}

/// What is left of `buffers` after their first `count` bytes.
pub fn skip<'a>(buffers: &[Span<'a>], mut count: usize) -> SmallVec<[Span<'a>; 4]> {
    let rest = buffers.iter().map(|buffer| {
        let (skipped, rest) = buffer.split(count);
        count -= skipped.len();
        rest
    });
    rest.filter(|rest| !rest.is_empty()).collect()
}
