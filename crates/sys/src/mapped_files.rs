//! Remembers through which descriptor each memfd was mapped. A mapping names only its inode, and searching the program's
//! descriptors for that would take as long as there are many.

use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use crate::FileId;

/// By inode. Those of memfds are given out in turn, so the latest few thousand each have a place.
static DESCRIPTORS: [AtomicI32; 1 << 14] = [const { AtomicI32::new(0) }; 1 << 14];

fn place(file: FileId) -> &'static AtomicI32 {
    &DESCRIPTORS[file.inode as usize % DESCRIPTORS.len()]
}

/// Says which file has just been mapped. A signal's handler may call it.
pub fn note_mapped_file(descriptor: BorrowedFd<'_>) -> Option<FileId> {
    let status = rustix::fs::fstat(descriptor).ok()?;
    let file = FileId { device: status.st_dev, inode: status.st_ino };
    if status.st_nlink == 0 {
        place(file).store(descriptor.as_raw_fd(), Relaxed);
    }
    Some(file)
}

/// The number that it had then, or else some other.
pub(crate) fn likely_descriptor(file: FileId) -> RawFd {
    place(file).load(Relaxed)
}
