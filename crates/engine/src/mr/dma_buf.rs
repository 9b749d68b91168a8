//! Memory that a descriptor stands for: a dma-buf, or any file that can be mapped.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::FileType;
use sys::cuda::Blocks;
use sys::pins::{self, Change, Scope};
use sys::{Extent, FileWindow, ParentOnly, Span};

use crate::error::{Error, Result};

/// The file systems of dma-bufs since Linux 5.3, and before it.
const DMA_BUF_SYSTEMS: [u64; 2] = [0x444d_4142, 0x0904_1934];

/// Pages that the program can export as a descriptor. Without a driver no true dma-buf can be made, so that is a memfd.
pub struct Exportable {
    window: FileWindow,
    file: ParentOnly,
    length: u64,
}

impl Drop for Exportable {
    fn drop(&mut self) {
        let range = self.window.address()..self.window.address() + self.length;
        pins::holding(Scope::Range(range.clone()), |hold| hold.record(range, Change::Unmapped));
    }
}

impl Exportable {
    pub fn new(length: usize) -> Result<Self> {
        if length == 0 {
            return Err(Error::invalid("the length", 0, "at least 1"));
        }
        let size = length.checked_next_multiple_of(sys::page_size()).ok_or(Error::NoMemory)?;
        let (window, file) = FileWindow::create(size).map_err(Error::system("make memory that can be exported"))?;
        Ok(Self { window, file: file.into(), length: length as u64 })
    }

    pub fn extent(&self) -> Extent {
        Extent { address: self.window.address(), length: self.length }
    }

    pub(crate) fn span(&self, offset: u64, length: u32) -> Option<Span<'_>> {
        self.window.span(offset, length).filter(|_| offset + u64::from(length) <= self.length)
    }

    pub fn export(&self) -> Result<OwnedFd> {
        self.file.as_fd().try_clone_to_owned().map_err(Error::system("duplicate a descriptor"))
    }
}

/// How a part of a dma-buf is reached.
pub(super) enum Attachment {
    /// Through our own mapping. The kernel does not copy to one of a true dma-buf, whose pages are its driver's.
    Mapped { window: FileWindow, is_file: bool },
    /// It is GPU memory, which cannot be mapped and does not say where it lies. Its iova is its pointer.
    AtIova(Blocks),
}

impl Attachment {
    pub fn new(file: BorrowedFd<'_>, (offset, length, iova): (u64, u64, u64), writes: bool) -> Result<Self> {
        let status = rustix::fs::fstat(file).map_err(Error::system("look at the dma-buf's descriptor"))?;
        let is_dma_buf =
            rustix::fs::fstatfs(file).is_ok_and(|system| DMA_BUF_SYSTEMS.contains(&(system.f_type as u64)));
        let is_file = !is_dma_buf && FileType::from_raw_mode(status.st_mode).is_file();
        if !is_dma_buf && !is_file {
            return Err(Error::Rule("the descriptor is neither a dma-buf nor a file"));
        } else if length == 0 {
            return Err(Error::invalid("the length", 0, "at least 1"));
        } else if !(offset ^ iova).is_multiple_of(sys::page_size() as u64) {
            return Err(Error::Rule("the iova must lie as far into its page as the offset does"));
        } else if is_file || status.st_size != 0 {
            Error::at_most(
                "the range's end",
                offset.saturating_add(length),
                status.st_size as u64,
                "the dma-buf's size",
            )?;
        }
        if is_dma_buf && let Some(blocks) = Blocks::find(Extent { address: iova, length }).map_err(Error::Gpu)? {
            return Ok(Self::AtIova(blocks));
        }
        match FileWindow::of(file, offset, length, writes) {
            Ok(window) => Ok(Self::Mapped { window, is_file }),
            Err(error) if is_file => Err(Error::System("map the file", error)),
            Err(_) => Err(Error::Unsupported("a dma-buf that cannot be mapped, unless its iova is its CUDA pointer")),
        }
    }
}
