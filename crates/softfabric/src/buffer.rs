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
pub struct Buffer(Box<Inner>);

struct Inner {
    // Fields drop in this order: the region goes before its memory.
    _region: OwnedRegion,
    bytes: Bytes,
    /// The first `length` bytes, as a request names them.
    entry: Sge,
    capacity: u32,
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
        Ok(Self(Box::new(Inner { bytes, entry, capacity: length as u32, _region: region, device: device.clone() })))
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

    #[inline]
    pub(crate) fn entry(&self) -> Sge {
        self.0.entry
    }

    /// Reads one word, while requests may be filling others.
    pub(crate) fn word_at(&self, offset: usize) -> u64 {
        assert!(offset + 8 <= self.capacity());
        // SAFETY: checked to lie inside. No reference covers the other bytes.
        unsafe { self.0.bytes.0.cast::<u8>().add(offset).cast::<u64>().read_unaligned() }
    }

    #[inline]
    pub(crate) fn check_device(&self, device: &Device) -> Result<()> {
        if std::sync::Arc::ptr_eq(&self.0.device.0, &device.0) {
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
