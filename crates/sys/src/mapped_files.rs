//! Finds an open descriptor of a mapped memfd. A mapping names only its inode, and a search of the program's descriptors
//! takes as long as there are many. So the descriptor through which it was mapped is remembered, and so is what a search found.

use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::fs::SealFlags;

use crate::FileId;

/// The low half of an inode's number, above its descriptor. Memfds get their numbers in turn, so the latest few thousand
/// each have a place.
static DESCRIPTORS: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];
/// In place of a descriptor, for a file that is not worth a search.
const NONE: RawFd = -1;

fn place(file: FileId) -> &'static AtomicU64 {
    &DESCRIPTORS[file.inode as usize % DESCRIPTORS.len()]
}

fn remember(file: FileId, descriptor: RawFd) {
    place(file).store(file.inode << 32 | u64::from(descriptor as u32), Relaxed);
}

fn recall(file: FileId) -> Option<RawFd> {
    let entry = place(file).load(Relaxed);
    (entry >> 32 == u64::from(file.inode as u32)).then_some(entry as RawFd)
}

/// Says which file has just been mapped. A signal's handler may call it.
pub fn note_mapped_file(descriptor: BorrowedFd<'_>) -> Option<FileId> {
    let status = rustix::fs::fstat(descriptor).ok()?;
    let file = FileId { device: status.st_dev, inode: status.st_ino };
    if status.st_nlink == 0
        && let Ok(seals) = rustix::fs::fcntl_get_seals(descriptor)
    {
        let can_be_sealed = seals.contains(SealFlags::SHRINK) || !seals.contains(SealFlags::SEAL);
        remember(file, if can_be_sealed { descriptor.as_raw_fd() } else { NONE });
    }
    Some(file)
}

/// The name by which another process of this user opens a descriptor.
fn path_of(descriptor: RawFd) -> PathBuf {
    format!("/proc/{}/fd/{descriptor}", std::process::id()).into()
}

/// A name for the memfd, if it is open and sealed against shrinking.
pub(crate) fn find_sealed(file: FileId) -> Option<PathBuf> {
    let is_its = |descriptor: &RawFd| {
        rustix::fs::stat(path_of(*descriptor)).is_ok_and(|its| (its.st_dev, its.st_ino) == (file.device, file.inode))
    };
    let descriptor = match recall(file) {
        Some(NONE) => return None,
        Some(descriptor) if is_its(&descriptor) => descriptor,
        _ => {
            let open = std::fs::read_dir("/proc/thread-self/fd").ok()?.flatten();
            let found = open.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).find(is_its);
            remember(file, found.unwrap_or(NONE));
            found?
        }
    };
    // SAFETY: the call only reads the seals, and fails if the program has closed the descriptor meanwhile.
    let seals = unsafe { libc::fcntl(descriptor, libc::F_GET_SEALS) };
    (seals != -1 && seals & libc::F_SEAL_SHRINK != 0).then(|| path_of(descriptor))
}

#[cfg(test)]
mod tests {
    use std::os::fd::{AsFd, OwnedFd};

    use rustix::fs::MemfdFlags;

    use super::*;

    fn memfd(flags: MemfdFlags) -> (OwnedFd, FileId) {
        let descriptor = rustix::fs::memfd_create("test", flags | MemfdFlags::CLOEXEC).unwrap();
        let file = note_mapped_file(descriptor.as_fd()).unwrap();
        (descriptor, file)
    }

    #[test]
    fn a_sealed_memfd_is_found_while_any_of_its_descriptors_is_open() {
        let (mapped, file) = memfd(MemfdFlags::ALLOW_SEALING);
        let other = mapped.try_clone().unwrap();
        assert_eq!(find_sealed(file), None);
        rustix::fs::fcntl_add_seals(&mapped, SealFlags::SHRINK).unwrap();
        assert_eq!(find_sealed(file), Some(path_of(mapped.as_raw_fd())));
        drop(mapped);
        assert_eq!(find_sealed(file), Some(path_of(other.as_raw_fd())));
        drop(other);
        assert_eq!((find_sealed(file), recall(file)), (None, Some(NONE)));
    }

    #[test]
    fn a_memfd_that_takes_no_seals_is_never_searched_for() {
        let (_descriptor, file) = memfd(MemfdFlags::empty());
        assert_eq!(recall(file), Some(NONE));
    }
}
