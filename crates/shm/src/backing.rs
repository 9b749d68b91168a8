//! Describes the file behind a region, so that peers can map it instead of asking the kernel to copy.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering::Relaxed};

use sys::Backing;

use super::{Arena, Block};

sys::shared_structs! {
    /// Written before the key that points at it. A reader checks the file's identity, so a torn one opens nothing.
    struct Description {
        device: AtomicU64,
        inode: AtomicU64,
        offset: AtomicU64,
        /// Ends at the first zero.
        path: [AtomicU8; 488],
    }
}

impl Arena {
    pub const BACKING_BYTES: usize = size_of::<Description>();

    /// A path that is cut short fails the reader's check, and the region is then copied like any other.
    pub fn describe_backing(&self, block: &Block, backing: &Backing) {
        if let Some(description) = self.at::<Description>(block.offset) {
            description.device.store(backing.device, Relaxed);
            description.inode.store(backing.inode, Relaxed);
            description.offset.store(backing.offset, Relaxed);
            description
                .path
                .iter()
                .zip(backing.path.as_os_str().as_bytes())
                .for_each(|(to, &from)| to.store(from, Relaxed));
        }
    }

    pub fn backing(&self, offset: u32) -> Option<Backing> {
        let description = self.at::<Description>(offset)?;
        let path = description.path.iter().map(|byte| byte.load(Relaxed)).take_while(|&byte| byte != 0).collect();
        Some(Backing {
            path: OsString::from_vec(path).into(),
            device: description.device.load(Relaxed),
            inode: description.inode.load(Relaxed),
            offset: description.offset.load(Relaxed),
        })
    }
}
