//! Memory that peers access with RDMA reads, writes and atomics, and the address and key that they need for it.

use std::fmt;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;

use engine::{Memory, OwnedRegion};
use sys::FileWindow;
use wire::Rkey;

use crate::atomic_copy::{self, WORD};
use crate::{Device, Error, Result};

/// What peers may do to [`Exposed`] memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Access {
    /// Reads only.
    Read,
    /// Reads, writes and atomics.
    ReadWrite,
}

/// Memory that peers may access at any moment until it is dropped. It therefore cannot be borrowed as a slice, and a
/// copy may see only part of a write by a peer or another thread. Each aligned 8-byte word is copied atomically, and the
/// last word of a write becomes visible after the rest.
///
/// It holds one descriptor, through which peers on this host map it and then need no system call.
///
/// ```
/// use softfabric::{Access, Device};
///
/// let memory = Device::private()?.expose(4096, Access::ReadWrite)?;
/// memory.write_at(8, b"abc");
/// let mut copy = [0; 4];
/// memory.read_at(7, &mut copy);
/// assert_eq!(&copy, b"\0abc");
/// # Ok::<(), softfabric::Error>(())
/// ```
pub struct Exposed {
    // Fields drop in this order: the region must be deregistered before its memory is unmapped.
    _region: OwnedRegion,
    window: FileWindow,
    _file: OwnedFd,
    remote: Remote,
    _device: Device,
}

impl Exposed {
    pub(crate) fn new(device: &Device, length: usize, access: Access) -> Result<Self> {
        use engine::Access as Flags;
        let flags = match access {
            Access::Read => Flags::REMOTE_READ,
            Access::ReadWrite => Flags::REMOTE_READ | Flags::REMOTE_WRITE | Flags::REMOTE_ATOMIC,
        };
        let size = length.max(1).div_ceil(WORD).saturating_mul(WORD);
        let (window, file) = FileWindow::create(size).map_err(Error::system("make shared memory"))?;
        let (address, length) = (window.address(), length as u64);
        // SAFETY: the mapping outlives the region, and the only references to it are to atomics.
        let memory = unsafe { Memory::new(address, length) };
        let region = OwnedRegion::new(&device.0.domain, memory, address, flags | Flags::LOCAL_WRITE)?;
        let remote = Remote { address, length, key: region.rkey().0 };
        Ok(Self { _region: region, window, _file: file, remote, _device: device.clone() })
    }

    /// The address, length and key that a peer needs to access this memory.
    pub fn remote(&self) -> Remote {
        self.remote
    }

    /// Copies out from `offset`.
    ///
    /// # Panics
    /// If the range passes the end.
    pub fn read_at(&self, offset: usize, to: &mut [u8]) {
        self.check_range(offset, to.len());
        atomic_copy::read(self.words(), offset, to);
    }

    /// Copies in at `offset`. Several threads may do so at once.
    ///
    /// # Panics
    /// If the range passes the end.
    pub fn write_at(&self, offset: usize, from: &[u8]) {
        self.check_range(offset, from.len());
        atomic_copy::write(self.words(), offset, from);
    }

    fn check_range(&self, offset: usize, length: usize) {
        let is_inside = self.remote.part(offset as u64, length as u64).is_some();
        assert!(is_inside, "{length} bytes at {offset} pass the end of {} exposed bytes", self.remote.length);
    }

    fn words(&self) -> &[AtomicU64] {
        let first = std::ptr::with_exposed_provenance(self.window.address() as usize);
        // SAFETY: the mapping lives as long as `self`, starts on a page boundary and covers whole words. The program
        // reaches it only through these atomics.
        unsafe { std::slice::from_raw_parts(first, (self.remote.length as usize).div_ceil(WORD)) }
    }
}

impl fmt::Debug for Exposed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Exposed").field(&self.remote).finish()
    }
}

/// A range of a peer's memory. Its owner checks every access, so a wrong one only fails the request.
///
/// ```
/// use softfabric::Remote;
///
/// let whole = Remote { address: 0x1000, length: 64, key: 7 };
/// assert_eq!(Remote::from_bytes(&whole.to_bytes()), Some(whole));
/// assert_eq!(whole.part(8, 56).map(|part| part.address), Some(0x1008));
/// assert_eq!(whole.part(8, 57), None);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Remote {
    /// Where it starts, as its owner registered it.
    pub address: u64,
    /// How many bytes it has.
    pub length: u64,
    /// The rkey.
    pub key: u32,
}

impl Remote {
    /// `length` bytes from `offset`, if they lie inside.
    #[inline]
    pub fn part(self, offset: u64, length: u64) -> Option<Self> {
        (offset.checked_add(length)? <= self.length).then_some(Self {
            address: self.address.wrapping_add(offset),
            length,
            ..self
        })
    }

    /// The address, length and key, in that order and big-endian. It fits a connection's private data.
    pub fn to_bytes(self) -> [u8; 20] {
        let bytes = [&self.address.to_be_bytes()[..], &self.length.to_be_bytes(), &self.key.to_be_bytes()].concat();
        std::array::from_fn(|index| bytes[index])
    }

    /// Reads what [`Self::to_bytes`] made, from the start of `bytes`. `None` if they are too few.
    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (address, rest) = bytes.split_first_chunk()?;
        let (length, rest) = rest.split_first_chunk()?;
        let key = u32::from_be_bytes(*rest.first_chunk()?);
        Some(Self { address: u64::from_be_bytes(*address), length: u64::from_be_bytes(*length), key })
    }

    /// The address and key for an access of `length` bytes, which must fit in the range.
    #[inline]
    pub(crate) fn for_access(self, length: usize) -> Result<engine::Remote> {
        if length as u64 > self.length {
            return Err(Error::invalid(format!("{length} bytes do not fit a remote range of {}", self.length)));
        }
        Ok(engine::Remote { address: self.address, rkey: Rkey(self.key) })
    }
}
