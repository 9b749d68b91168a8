//! Registered memory that is either the program's or a request's, never both.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use engine::limits::MAX_MESSAGE;
use engine::{Access, Memory, Region, Sge};

use crate::{Device, Error, ErrorKind, Result};

/// Bytes that requests can use. A send, write or read covers its length; a receive may fill its capacity, and sets the
/// length to the message's.
///
/// A request takes the buffer, so safe code cannot touch it in flight.
pub struct Buffer(Box<Inner>);

struct Inner {
    /// A leaked box. While a request has the buffer no reference to these bytes exists, as it would borrow the buffer.
    bytes: NonNull<[u8]>,
    /// The first `length` bytes, as a request names them.
    entry: Sge,
    capacity: u32,
    region: Region,
    device: Device,
}

// SAFETY: it owns its bytes as a box would.
unsafe impl Send for Inner {}
// SAFETY: as above.
unsafe impl Sync for Inner {}

/// Ends a registration when it is dropped.
pub(crate) struct Registered(pub Region);

impl Drop for Registered {
    fn drop(&mut self) {
        // Only a bound window could refuse this, and the crate makes none.
        let _ = self.0.destroy();
    }
}

impl Buffer {
    pub(crate) fn new(device: &Device, length: usize) -> Result<Self> {
        engine::Error::at_most("the length", length as u64, MAX_MESSAGE.into(), "the longest message")?;
        // A region has at least one byte.
        let bytes = NonNull::from(Box::leak(vec![0_u8; length.max(1)].into_boxed_slice()));
        let region = register(device, bytes, Access::LOCAL_WRITE).inspect_err(|_| free(bytes))?;
        let entry = Sge { address: address_of(bytes), length: length as u32, lkey: region.lkey() };
        Ok(Self(Box::new(Inner { bytes, entry, capacity: length as u32, region, device: device.clone() })))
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
        unsafe { self.0.bytes.cast::<u8>().add(offset).cast::<u64>().read_unaligned() }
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
    pub(crate) fn open_to_peer(&self) -> Result<Registered> {
        register(&self.0.device, self.0.bytes, Access::LOCAL_WRITE | Access::REMOTE_WRITE).map(Registered)
    }
}

fn address_of(bytes: NonNull<[u8]>) -> u64 {
    bytes.cast::<u8>().as_ptr().expose_provenance() as u64
}

fn register(device: &Device, bytes: NonNull<[u8]>, access: Access) -> Result<Region> {
    // SAFETY: the bytes outlive the region. Only a request that has taken the buffer names its keys.
    let memory = unsafe { Memory::new(address_of(bytes), bytes.len() as u64) };
    Ok(Region::new(&device.0.domain, memory, address_of(bytes), access)?)
}

fn free(bytes: NonNull<[u8]>) {
    // SAFETY: it is a leaked box that no region covers any more.
    drop(unsafe { Box::from_raw(bytes.as_ptr()) });
}

impl Drop for Inner {
    fn drop(&mut self) {
        if self.region.destroy().is_ok() {
            free(self.bytes);
        }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the program has the buffer, so no request does.
        unsafe { &self.0.bytes.as_ref()[..self.0.entry.length as usize] }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and the buffer is borrowed uniquely.
        unsafe { &mut self.0.bytes.as_mut()[..self.0.entry.length as usize] }
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer").field("len", &self.len()).field("capacity", &self.capacity()).finish()
    }
}
