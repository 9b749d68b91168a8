//! Registered memory that belongs either to the program or to a request in flight, never to both.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use engine::limits::MAX_MESSAGE;
use engine::{Access, Memory, OwnedRegion, Sge};

use crate::{Device, Error, ErrorKind, Result};

/// Bytes that requests can use. A send, write or read covers its length; a receive may fill its capacity, and sets the
/// length to the message's.
///
/// A request takes the buffer, so safe code cannot touch it in flight.
///
/// Buffers can be [chained](Self::chain). A request then gathers from all of them, or scatters to them, in order.
pub struct Buffer(Box<Inner>);

struct Inner {
    // Fields drop in this order: the region goes before its memory.
    _region: OwnedRegion,
    bytes: Bytes,
    /// The first `length` bytes, as a request names them.
    entry: Sge,
    capacity: u32,
    /// The rest of its chain. These have no chain of their own.
    chained: Vec<Buffer>,
    immediate: Option<u32>,
    device: Device,
}

/// A leaked box. While a request has the buffer no reference to these bytes exists, as it would borrow the buffer.
struct Bytes(NonNull<[u8]>);

// SAFETY: it owns its bytes as a box would.
unsafe impl Send for Bytes {}
// SAFETY: as above.
unsafe impl Sync for Bytes {}

impl Bytes {
    fn address(&self) -> u64 {
        self.0.cast::<u8>().as_ptr().expose_provenance() as u64
    }

    fn register(&self, device: &Device, access: Access) -> Result<OwnedRegion> {
        // SAFETY: the bytes outlive the region. Only a request that has taken the buffer names its keys.
        let memory = unsafe { Memory::new(self.address(), self.0.len() as u64) };
        Ok(OwnedRegion::new(&device.0.domain, memory, self.address(), access)?)
    }
}

impl Drop for Bytes {
    fn drop(&mut self) {
        // SAFETY: it is a leaked box that no region covers any more.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

impl Buffer {
    pub(crate) fn new(device: &Device, length: usize) -> Result<Self> {
        engine::Error::at_most("the length", length as u64, MAX_MESSAGE.into(), "the longest message")?;
        // A region has at least one byte.
        let bytes = Bytes(NonNull::from(Box::leak(vec![0_u8; length.max(1)].into_boxed_slice())));
        let region = bytes.register(device, Access::LOCAL_WRITE)?;
        let entry = Sge { address: bytes.address(), length: length as u32, lkey: region.lkey() };
        Ok(Self(Box::new(Inner {
            bytes,
            entry,
            capacity: length as u32,
            chained: Vec::new(),
            immediate: None,
            _region: region,
            device: device.clone(),
        })))
    }

    /// The most that it can hold.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.0.capacity as usize
    }

    /// Changes its length, and leaves its bytes as they are.
    ///
    /// # Panics
    /// If `length` is above the capacity.
    #[inline]
    pub fn set_len(&mut self, length: usize) {
        assert!(length <= self.capacity(), "a length of {length} in a buffer of {} bytes", self.capacity());
        self.0.entry.length = length as u32;
    }

    /// Puts `next` at the end of this buffer's chain. [`Setup::chain_length`](crate::Setup::chain_length) limits the chains
    /// that requests take. As a slice, a buffer is always its own bytes alone.
    #[must_use]
    pub fn chain(mut self, mut next: Self) -> Self {
        let rest = next.unchain();
        self.0.chained.extend(std::iter::once(next).chain(rest));
        self
    }

    /// The buffers that follow this one in its chain.
    #[inline]
    pub fn chained(&self) -> &[Self] {
        &self.0.chained
    }

    /// Takes those buffers off the chain.
    pub fn unchain(&mut self) -> Vec<Self> {
        std::mem::take(&mut self.0.chained)
    }

    /// The sum of the lengths in its chain.
    #[inline]
    pub fn total_len(&self) -> usize {
        self.parts().map(|part| part.len()).sum()
    }

    /// The immediate data that came with the last message that it received.
    #[inline]
    pub fn immediate(&self) -> Option<u32> {
        self.0.immediate
    }

    #[inline]
    pub(crate) fn parts(&self) -> impl Iterator<Item = &Self> {
        std::iter::once(self).chain(self.chained())
    }

    /// Its whole capacity, as a receive names it.
    #[inline]
    pub(crate) fn room(&self) -> Sge {
        Sge { length: self.0.capacity, ..self.0.entry }
    }

    /// Spreads the length of a message over the chain.
    #[inline]
    pub(crate) fn set_received(&mut self, mut length: u32, immediate: Option<u32>) {
        let mut fill = |inner: &mut Inner| {
            inner.entry.length = length.min(inner.capacity);
            length -= inner.entry.length;
        };
        fill(&mut self.0);
        self.0.chained.iter_mut().for_each(|part| fill(&mut part.0));
        self.0.immediate = immediate;
    }

    #[inline]
    pub(crate) fn entry(&self) -> Sge {
        self.0.entry
    }

    /// Reads some bytes, while requests may be filling others.
    pub(crate) fn bytes_at<const N: usize>(&self, offset: usize) -> [u8; N] {
        assert!(offset + N <= self.capacity());
        // SAFETY: checked to lie inside. No reference covers the other bytes.
        unsafe { self.0.bytes.0.cast::<u8>().add(offset).cast::<[u8; N]>().read() }
    }

    #[inline]
    pub(crate) fn check_device(&self, device: &Device) -> Result<()> {
        if self.parts().all(|part| std::sync::Arc::ptr_eq(&part.0.device.0, &device.0)) {
            Ok(())
        } else {
            Err(Error::caused(ErrorKind::InvalidInput, "the buffer is of another Device: open one, and clone it"))
        }
    }

    /// A second registration, through which the peer may write. iWARP needs one for a read. It must be dropped before
    /// the buffer goes back to the program.
    pub(crate) fn open_to_peer(&self) -> Result<OwnedRegion> {
        self.0.bytes.register(&self.0.device, Access::LOCAL_WRITE | Access::REMOTE_WRITE)
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the program has the buffer, so no request does.
        unsafe { &self.0.bytes.0.as_ref()[..self.0.entry.length as usize] }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and the buffer is borrowed uniquely.
        unsafe { &mut self.0.bytes.0.as_mut()[..self.0.entry.length as usize] }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer").field("len", &self.len()).field("capacity", &self.capacity()).finish()
    }
}
