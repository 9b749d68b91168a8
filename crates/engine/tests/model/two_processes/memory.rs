//! Registered memory, which another process may change at any time.

use std::fs::{self, File};
use std::ops::Range;
use std::sync::Arc;
use std::{process, ptr};

use rustix::fs::MemfdFlags;
use rustix::mm::{MapFlags, ProtFlags};
use softfabric_engine::{Access, Domain, Memory, Region};

/// A peer on the same host may map memory that has a file behind it, and reaches the rest through the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backing {
    Private,
    /// Private, and registered for on-demand paging.
    OnDemand,
    Memfd,
    /// An unlinked file in `/dev/shm`.
    File,
}

impl Backing {
    fn file(self) -> Option<File> {
        match self {
            Self::Private | Self::OnDemand => None,
            Self::Memfd => Some(rustix::fs::memfd_create("model", MemfdFlags::CLOEXEC).unwrap().into()),
            Self::File => {
                let path = format!("/dev/shm/model-{}-{:x}", process::id(), fastrand::u64(..));
                let file = File::create_new(&path).unwrap();
                fs::remove_file(path).unwrap();
                Some(file)
            }
        }
    }
}

/// Its pages start as zeros, and stay mapped until the process ends.
pub struct Buffer {
    pub address: u64,
    pub region: Region,
    length: usize,
}

impl Buffer {
    pub fn new(domain: &Arc<Domain>, length: usize, backing: Backing) -> Self {
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        let start = if let Some(file) = backing.file() {
            file.set_len(length as u64).unwrap();
            // The engine finds the file through a descriptor of this process, so that stays open.
            let file = std::mem::ManuallyDrop::new(file);
            // SAFETY: the kernel chooses the address, so nothing is replaced.
            unsafe { rustix::mm::mmap(ptr::null_mut(), length, protection, MapFlags::SHARED, &*file, 0) }
        } else {
            // SAFETY: as above.
            unsafe { rustix::mm::mmap_anonymous(ptr::null_mut(), length, protection, MapFlags::PRIVATE) }
        };
        let address = start.unwrap() as u64;
        let mut access = Access::LOCAL_WRITE | Access::REMOTE_WRITE | Access::REMOTE_READ | Access::REMOTE_ATOMIC;
        access.set(Access::ON_DEMAND, backing == Backing::OnDemand);
        // SAFETY: the pages are never unmapped, and no reference to them is ever made.
        let memory = unsafe { Memory::new(address, length as u64) };
        Self { address, region: Region::new(domain, memory, address, access).unwrap(), length }
    }

    fn pointer(&self, start: usize, length: usize) -> *mut u8 {
        assert!(start + length <= self.length);
        (self.address as usize + start) as *mut u8
    }

    /// No request in flight may write these bytes.
    pub fn load(&self, range: Range<usize>) -> Vec<u8> {
        let mut bytes = vec![0; range.len()];
        // SAFETY: `pointer` checks the bounds.
        unsafe { self.pointer(range.start, range.len()).copy_to_nonoverlapping(bytes.as_mut_ptr(), range.len()) };
        bytes
    }

    /// No request in flight may use these bytes.
    pub fn store(&self, start: usize, bytes: &[u8]) {
        // SAFETY: `pointer` checks the bounds.
        unsafe { self.pointer(start, bytes.len()).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    }
}
