//! Looks up how a range of this process's memory is mapped, and maps the files that back a peer's regions.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::ptr;

use procfs_core::FromBufRead;
use procfs_core::process::{MMPermissions, MMapPath, MemoryMap, MemoryMaps};
use rustix::fs::{FileType, Mode, OFlags};
use rustix::mm::{Advice, MapFlags, ProtFlags};

use crate::probe::probe_range;
use crate::{Extent, ParentOnly, Span};

/// Why a range cannot be registered. Each names the first address at fault.
#[derive(Debug)]
pub enum RangeFault {
    Unmapped(u64),
    Unreadable(u64),
    ReadOnly(u64),
    /// `/proc/self/maps` could not be read.
    Unknown(io::Error),
}

/// The part of a file that a range maps, shared and writable.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Backing {
    /// A name by which another process of this user can open the file.
    pub path: PathBuf,
    pub device: u64,
    pub inode: u64,
    pub offset: u64,
}

/// What lies behind a range.
#[derive(Debug, Default)]
pub struct Inspection {
    /// Present if peers can map it too.
    pub backing: Option<Backing>,
    pub is_shared: bool,
    /// Part of it is a file that anybody may truncate, after which touching it raises SIGBUS.
    pub may_shrink: bool,
    /// Part of it is a mapping of a GPU's driver, to which the kernel does not copy.
    pub is_of_gpu: bool,
}

/// The kernel's `procmap_query`.
#[derive(Default)]
#[repr(C)]
struct Query {
    size: u64,
    query_flags: u64,
    query_address: u64,
    area: Area,
    name_size: u32,
    build_id_size: u32,
    name_address: u64,
    build_id_address: u64,
}

/// One virtual memory area, which is one line of `/proc/self/maps`. The layout is part of [`Query`].
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Area {
    start: u64,
    end: u64,
    flags: u64,
    page_size: u64,
    offset: u64,
    inode: u64,
    major: u32,
    minor: u32,
}

/// `/proc/self/maps` belongs to the main thread, and is empty if that thread has ended before the others.
const MAPS: &str = "/proc/thread-self/maps";
const READABLE: u64 = 1;
const WRITABLE: u64 = 2;
const SHARED: u64 = 8;
const PROCMAP_QUERY: u32 = 0xc068_6611;
/// How the kernel starts the name of a System V shared memory segment.
const SYSTEM_V_PREFIX: &[u8] = b"/SYSV";

const GPU_FILES: [&[u8]; 3] = [b"/dev/nvidia", b"/dev/dri/", b"/dev/kfd"];

/// Finds the area that holds `address`, and puts its file's path in `name`. From Linux 6.11 on, an ioctl looks it up.
/// Older kernels can only list every area.
fn area_at(maps: &File, address: u64, name: &mut Vec<u8>) -> io::Result<Option<Area>> {
    queried_area_at(maps.as_fd(), address, name).or_else(|_| listed_area_at(maps, address, name))
}

fn queried_area_at(maps: BorrowedFd<'_>, address: u64, name: &mut Vec<u8>) -> io::Result<Option<Area>> {
    name.clear();
    name.reserve(libc::PATH_MAX as usize);
    let mut query = Query {
        size: size_of::<Query>() as u64,
        query_address: address,
        name_size: name.capacity() as u32,
        name_address: name.as_mut_ptr() as u64,
        ..Query::default()
    };
    // SAFETY: the query has the kernel's layout, and points at a buffer of the size that it gives.
    if unsafe { libc::ioctl(maps.as_raw_fd(), PROCMAP_QUERY as _, &raw mut query) } == 0 {
        // SAFETY: the kernel wrote that many bytes, the last of them a NUL.
        unsafe { name.set_len(query.name_size.saturating_sub(1) as usize) };
        return Ok(Some(query.area));
    }
    match io::Error::last_os_error() {
        error if error.kind() == io::ErrorKind::NotFound => Ok(None),
        error => Err(error),
    }
}

/// Searches the text of the maps file, whose lines are sorted by address.
///
/// Parsing a line costs as much as the kernel's printing it, so this parses only the last line of each batch until it
/// has the batch that holds `address`. It reads no further than that batch.
fn listed_area_at(mut maps: &File, address: u64, name: &mut Vec<u8>) -> io::Result<Option<Area>> {
    const LINES_PER_BATCH: usize = 16;
    maps.rewind()?;
    let mut lines = BufReader::new(maps).split(b'\n');
    loop {
        let batch = lines.by_ref().take(LINES_PER_BATCH).collect::<io::Result<Vec<_>>>()?;
        let Some(last) = batch.last() else { return Ok(None) };
        let ends_before = |line: &Vec<u8>| parse_line(line).is_ok_and(|map| map.address.1 <= address);
        if ends_before(last) {
            continue;
        }
        let map = parse_line(&batch[batch.partition_point(ends_before)])?;
        match &map.pathname {
            MMapPath::Path(path) => name.extend_from_slice(path.as_os_str().as_bytes()),
            MMapPath::Vsys(_) => name.extend_from_slice(SYSTEM_V_PREFIX),
            _ => {}
        }
        return Ok((map.address.0 <= address).then(|| Area::from(&map)));
    }
}

/// `procfs_core` accepts only UTF-8. A file whose name is altered here is still found through an open descriptor.
fn parse_line(line: &[u8]) -> io::Result<MemoryMap> {
    let maps = MemoryMaps::from_buf_read(String::from_utf8_lossy(line).as_bytes()).map_err(io::Error::other)?;
    maps.into_iter().next().ok_or(io::ErrorKind::InvalidData.into())
}

impl From<&MemoryMap> for Area {
    fn from(map: &MemoryMap) -> Self {
        let flags =
            [(MMPermissions::READ, READABLE), (MMPermissions::WRITE, WRITABLE), (MMPermissions::SHARED, SHARED)];
        Self {
            start: map.address.0,
            end: map.address.1,
            flags: flags.iter().filter(|(permission, _)| map.perms.contains(*permission)).map(|(_, flag)| flag).sum(),
            page_size: 0,
            offset: map.offset,
            inode: map.inode,
            major: map.dev.0 as u32,
            minor: map.dev.1 as u32,
        }
    }
}

/// This process's mappings. Opening their file costs several times as much as a query, so it is kept where the kernel
/// answers queries. The default keeps nothing.
#[derive(Default)]
pub struct Mappings(Option<ParentOnly>);

impl Mappings {
    pub fn open() -> Self {
        let maps = File::open(MAPS).ok().filter(|maps| queried_area_at(maps.as_fd(), 0, &mut Vec::new()).is_ok());
        Self(maps.map(|maps| OwnedFd::from(maps).into()))
    }

    /// Checks that a range is mapped with the access that it needs, and finds the file behind it if peers could map it too.
    /// No page is touched.
    pub fn inspect(&self, range: Extent, write: bool) -> Result<Inspection, RangeFault> {
        if let Some(maps) = &self.0 {
            match inspect(range, write, |address, name| queried_area_at(maps.as_fd(), address, name)) {
                // The program may have closed it.
                Err(RangeFault::Unknown(_)) => {}
                outcome => return outcome,
            }
        }
        match File::open(MAPS) {
            Ok(maps) => inspect(range, write, |address, name| area_at(&maps, address, name)),
            Err(_) => probe_range(range, write).map(|()| Inspection { may_shrink: true, ..Inspection::default() }),
        }
    }
}

fn inspect(
    range: Extent,
    write: bool,
    area_at: impl Fn(u64, &mut Vec<u8>) -> io::Result<Option<Area>>,
) -> Result<Inspection, RangeFault> {
    let end = range.address.checked_add(range.length).ok_or(RangeFault::Unmapped(range.address))?;
    let (mut address, mut name) = (range.address, Vec::new());
    let mut found = Inspection { is_shared: true, ..Inspection::default() };
    while address < end {
        let area = area_at(address, &mut name).map_err(RangeFault::Unknown)?.ok_or(RangeFault::Unmapped(address))?;
        if area.flags & READABLE == 0 {
            return Err(RangeFault::Unreadable(address));
        }
        if write && area.flags & WRITABLE == 0 {
            return Err(RangeFault::ReadOnly(address));
        }
        found.is_shared &= area.flags & SHARED != 0;
        found.is_of_gpu |= GPU_FILES.iter().any(|its| name.starts_with(its));
        // Anonymous and System V shared memory keep their size, and a program does not outlive its own code.
        let keeps_size =
            [&b"/dev/zero"[..], SYSTEM_V_PREFIX, b"/anon_hugepage"].iter().any(|its| name.starts_with(its));
        if area.inode != 0 && !keeps_size && crate::module_at(address as usize).is_none() {
            let sealed = name.starts_with(b"/memfd:").then(|| find_sealed(area, address)).flatten();
            found.may_shrink |= sealed.is_none();
            let is_whole = address == range.address && area.end >= end;
            found.backing = sealed.filter(|_| is_whole && area.flags & (SHARED | WRITABLE) == SHARED | WRITABLE);
        }
        address = area.end;
    }
    Ok(found)
}

/// Finds the area's file among the program's descriptors, if it is sealed against shrinking.
fn find_sealed(area: Area, address: u64) -> Option<Backing> {
    let device = rustix::fs::makedev(area.major, area.minor);
    let entries = std::fs::read_dir(format!("/proc/{}/fd", std::process::id())).ok()?;
    let is_the_file =
        |path: &PathBuf| path.metadata().is_ok_and(|file| (file.dev(), file.ino()) == (device, area.inode));
    let path = entries.flatten().map(|entry| entry.path()).find(is_the_file)?;
    // SAFETY: the call only reads the seals, and fails if the program has closed the descriptor meanwhile.
    let seals = unsafe { libc::fcntl(path.file_name()?.to_str()?.parse().ok()?, libc::F_GET_SEALS) };
    let offset = area.offset + (address - area.start);
    (seals != -1 && seals & libc::F_SEAL_SHRINK != 0).then_some(Backing { path, device, inode: area.inode, offset })
}

/// The id of the System V segment that starts at this address, which is its mapping's inode.
pub fn segment_at(address: u64) -> Option<i32> {
    let (maps, mut name) = (File::open(MAPS).ok()?, Vec::new());
    let area = area_at(&maps, address, &mut name).ok()??;
    (area.start == address && name.starts_with(SYSTEM_V_PREFIX)).then_some(area.inode as i32)
}

/// Faults a range in ahead of its use.
pub fn prefault(range: impl Into<Extent>, write: bool) -> io::Result<()> {
    let range: Extent = range.into();
    let skew = range.address as usize % rustix::param::page_size();
    let advice = if write { Advice::LinuxPopulateWrite } else { Advice::LinuxPopulateRead };
    // SAFETY: populating changes no byte.
    Ok(unsafe { rustix::mm::madvise((range.address as usize - skew) as *mut _, range.length as usize + skew, advice) }?)
}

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
        Ok(Self { base: base as usize, size, skew })
    }

    /// Maps a new anonymous file, which peers can open for as long as the descriptor lives.
    pub fn create(size: usize) -> io::Result<(Self, OwnedFd)> {
        let (file, access) = (crate::shared::sealed_file("exposed", size)?, ProtFlags::READ | ProtFlags::WRITE);
        // SAFETY: the kernel picks the address, so nothing is replaced.
        let base = unsafe { rustix::mm::mmap(ptr::null_mut(), size, access, MapFlags::SHARED, &file, 0)? };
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Segment;
    use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

    #[test]
    fn the_listing_and_the_query_agree() {
        let maps = File::open("/proc/self/maps").unwrap();
        for address in [&raw const maps as u64, parse_line as *const () as u64, 8] {
            let found = [area_at, listed_area_at].map(|find| {
                let mut name = Vec::new();
                let area = find(&maps, address, &mut name).unwrap();
                // Only the query names areas such as `[stack]`.
                let path = Some(name).filter(|name| name.starts_with(b"/"));
                area.map(|area| (area.flags & (READABLE | WRITABLE | SHARED), area.inode, area.offset, path))
            });
            assert_eq!(found[0], found[1]);
            assert_eq!(found[0].is_some(), address != 8);
        }
    }

    #[test]
    fn a_file_name_that_is_not_utf8_does_not_hide_its_mapping() {
        let map = parse_line(b"1000-3000 rw-s 00002000 fe:01 77     /tmp/caf\xe9").unwrap();
        let Area { start, end, flags, offset, inode, major, minor, .. } = Area::from(&map);
        assert_eq!((start, end, flags), (0x1000, 0x3000, READABLE | WRITABLE | SHARED));
        assert_eq!((offset, inode, major, minor), (0x2000, 77, 0xfe, 1));
    }

    #[test]
    fn constants_are_not_writable() {
        let text = Extent::from(Span::source(b"constant"));
        let of_an_ended_thread = std::thread::spawn(Mappings::open).join().unwrap();
        for mappings in [Mappings::default(), of_an_ended_thread] {
            assert!(matches!(mappings.inspect(text, false), Ok(Inspection { backing: None, may_shrink: false, .. })));
            assert!(matches!(mappings.inspect(text, true), Err(RangeFault::ReadOnly(_))));
        }
    }

    #[test]
    fn a_nameless_file_is_found_through_its_descriptor() {
        let (segment, _file) = Segment::<[AtomicU8; 8192]>::create("test").unwrap();
        let range = Extent { address: segment[5000].as_ptr() as u64, length: 10 };
        let window = FileWindow::open(&Mappings::open().inspect(range, true).unwrap().backing.unwrap(), 10).unwrap();
        crate::copy(&[Span::source(&[9])], &[window.span(1, 1).unwrap()]);
        assert_eq!(segment[5001].load(Relaxed), 9);
    }
}
