//! Mappings of our own that only spans reach: of the files behind regions, and of plain memory.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::{io, ptr};

use rustix::fs::{FileType, Mode, OFlags};
use rustix::mm::{Advice, MapFlags, ProtFlags};

use crate::{Backing, Extent, Span, note_mapped_file};

/// Our own mapping of the file behind a peer's region.
pub struct FileWindow {
    base: usize,
    size: usize,
    skew: usize,
}

impl FileWindow {
    pub fn open(backing: &Backing, length: u64) -> io::Result<Self> {
        // The program may hold a lock on the same file.
        crate::with_own_descriptors(None, || Self::map(backing, length))?
    }

    fn map(backing: &Backing, length: u64) -> io::Result<Self> {
        let is_the_file = |file: &rustix::fs::Stat| {
            FileType::from_raw_mode(file.st_mode).is_file()
                && (file.st_dev, file.st_ino) == (backing.device, backing.inode)
                && backing.offset.checked_add(length).is_some_and(|end| end <= file.st_size as u64)
        };
        // Check before opening too: the path may now name a device, and opening a device can have side effects.
        if !is_the_file(&rustix::fs::stat(&backing.path)?) {
            return Err(io::ErrorKind::NotFound.into());
        }
        let file = rustix::fs::open(
            &backing.path,
            OFlags::RDWR | OFlags::CLOEXEC | OFlags::NOCTTY | OFlags::NONBLOCK,
            Mode::empty(),
        )?;
        Some(rustix::fs::fstat(&file)?).filter(is_the_file).ok_or(io::ErrorKind::NotFound)?;
        Self::of(file.as_fd(), backing.offset, length, true)
    }

    pub fn of(file: BorrowedFd<'_>, offset: u64, length: u64, writes: bool) -> io::Result<Self> {
        // The block size is the page size of a file on hugetlbfs.
        let page = (rustix::fs::fstat(file)?.st_blksize as usize).max(rustix::param::page_size());
        let skew = offset as usize % page;
        let size = (length as usize).checked_add(skew).and_then(|size| size.checked_next_multiple_of(page));
        let (size, start) = (size.ok_or(rustix::io::Errno::NOMEM)?, offset - skew as u64);
        let access = if writes { ProtFlags::READ | ProtFlags::WRITE } else { ProtFlags::READ };
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let base = unsafe { rustix::mm::mmap(ptr::null_mut(), size, access, MapFlags::SHARED, file, start)? };
        note_mapped_file(file);
        Ok(Self { base: base as usize, size, skew })
    }

    /// Maps a new anonymous file, which peers can open for as long as the descriptor lives.
    pub fn create(size: usize) -> io::Result<(Self, OwnedFd)> {
        let (file, access) = (crate::shared::sealed_file("exposed", size)?, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let base = unsafe { rustix::mm::mmap(ptr::null_mut(), size, access, MapFlags::SHARED, &file, 0)? };
        note_mapped_file(file.as_fd());
        Ok((Self { base: base as usize, size, skew: 0 }, file))
    }

    pub fn address(&self) -> u64 {
        (self.base + self.skew) as u64
    }

    #[inline]
    pub fn span(&self, offset: u64, length: u32) -> Option<Span<'_>> {
        let start = self.skew.checked_add(offset as usize)?;
        // SAFETY: checked to lie in the mapping, to which no reference exists.
        (start.checked_add(length as usize)? <= self.size)
            .then(|| unsafe { Span::new(self.base + start, length as usize) })
    }
}

impl Drop for FileWindow {
    fn drop(&mut self) {
        // SAFETY: no span outlives `self`.
        let _ = unsafe { rustix::mm::munmap(self.base as *mut _, self.size) };
    }
}

/// Zeroed private memory that only spans reach. Pages cost nothing until written.
pub struct Scratch(FileWindow);

impl Scratch {
    pub fn new(size: usize) -> io::Result<Self> {
        let (access, flags) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE);
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let base = unsafe { rustix::mm::mmap_anonymous(ptr::null_mut(), size, access, flags)? };
        Ok(Self(FileWindow { base: base as usize, size, skew: 0 }))
    }

    /// At this address if it is free, and not inherited by `fork`.
    pub(crate) fn near(address: u64, size: usize) -> io::Result<Self> {
        // SAFETY: without `MAP_FIXED` the address is a hint, so nothing is replaced.
        let base = unsafe {
            rustix::mm::mmap_anonymous(address as _, size, ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE)?
        };
        let scratch = Self(FileWindow { base: base as usize, size, skew: 0 });
        // SAFETY: the range is the new mapping.
        Ok(unsafe { rustix::mm::madvise(base, size, Advice::LinuxDontFork) }.map(|()| scratch)?)
    }

    pub fn extent(&self) -> Extent {
        Extent { address: self.0.base as u64, length: self.0.size as u64 }
    }

    pub fn span(&self, offset: u64, length: u32) -> Option<Span<'_>> {
        self.0.span(offset, length)
    }
}
