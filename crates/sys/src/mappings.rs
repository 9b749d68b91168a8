//! Looks up how a range of this process's memory is mapped.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Seek};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use procfs_core::FromBufRead;
use procfs_core::process::{MMPermissions, MMapPath, MemoryMap, MemoryMaps};
use rustix::fs::StatFs;

use crate::mapped_files::find_sealed;
use crate::probe::probe_range;
use crate::{Extent, ParentOnly};

/// Why a range cannot be registered. An address is the first at fault.
#[derive(Debug)]
pub enum RangeFault {
    Unmapped(u64),
    Unreadable(u64),
    ReadOnly(u64),
    /// It is mapped, but no page can be had there.
    NoPage(u64),
    /// The pages do not fit into the machine's memory.
    NoMemory,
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

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileId {
    pub device: u64,
    pub inode: u64,
}

impl FileId {
    /// No file system has device zero.
    pub fn of_segment(id: i32) -> Self {
        Self { device: 0, inode: id as u64 }
    }

    pub(crate) fn is_segment(self) -> bool {
        self.device == 0
    }
}

/// A shared mapping, whose pages belong to a file or to a System V segment.
#[derive(Debug)]
pub struct SharedPart {
    pub range: Range<u64>,
    /// Where the file's first byte would lie.
    pub origin: u64,
    pub file: FileId,
}

/// What lies behind a range.
#[derive(Debug, Default)]
pub struct Inspection {
    /// Present if peers can map it too.
    pub backing: Option<Backing>,
    /// In the order of their addresses.
    pub shared: Vec<SharedPart>,
    /// Part of it may be written and not read.
    pub is_write_only: bool,
    /// A shared part's file, if its pages are written back to a disk.
    pub on_disk: Option<PathBuf>,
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
    let mut found = Inspection::default();
    while address < end {
        let area = area_at(address, &mut name).map_err(RangeFault::Unknown)?.ok_or(RangeFault::Unmapped(address))?;
        if area.flags & (READABLE | if write { WRITABLE } else { 0 }) == 0 {
            return Err(RangeFault::Unreadable(address));
        } else if write && area.flags & WRITABLE == 0 {
            return Err(RangeFault::ReadOnly(address));
        }
        let file = match name.starts_with(SYSTEM_V_PREFIX) {
            true => FileId::of_segment(area.inode as i32),
            false => FileId { device: rustix::fs::makedev(area.major, area.minor), inode: area.inode },
        };
        let (is_shared, origin) = (area.flags & SHARED != 0, area.start.wrapping_sub(area.offset));
        found.shared.extend(is_shared.then_some(SharedPart { range: area.start..area.end, origin, file }));
        found.is_write_only |= area.flags & READABLE == 0;
        found.is_of_gpu |= GPU_FILES.iter().any(|its| name.starts_with(its));
        // Anonymous and System V shared memory keep their size, and a program does not outlive its own code.
        let keeps_size =
            [&b"/dev/zero"[..], SYSTEM_V_PREFIX, b"/anon_hugepage"].iter().any(|its| name.starts_with(its));
        if area.inode != 0 && !keeps_size && crate::module_at(address as usize).is_none() {
            let (is_memfd, path) = (name.starts_with(b"/memfd:"), Path::new(OsStr::from_bytes(&name)));
            if is_shared && write && !is_memfd && is_on_disk(path) {
                found.on_disk = Some(path.to_owned());
            }
            let sealed = is_memfd.then(|| find_sealed(file)).flatten();
            found.may_shrink |= sealed.is_none();
            let is_whole = address == range.address && area.end >= end;
            let path = sealed.filter(|_| is_whole && area.flags & (SHARED | WRITABLE) == SHARED | WRITABLE);
            let (FileId { device, inode }, offset) = (file, address.wrapping_sub(origin));
            found.backing = path.map(|path| Backing { path, device, inode, offset });
        }
        address = area.end;
    }
    Ok(found)
}

/// Whether it is tmpfs, ramfs or hugetlbfs. Those write nothing back, and never give an inode's number to another file.
pub fn keeps_files_in_memory(system: &StatFs) -> bool {
    [0x0102_1994, 0x8584_58f6, 0x9584_58f6].contains(&(system.f_type as u32))
}

/// The file may have been deleted, so its directory is asked.
fn is_on_disk(file: &Path) -> bool {
    let system = file.parent().and_then(|directory| rustix::fs::statfs(directory).ok());
    system.is_some_and(|system| !keeps_files_in_memory(&system))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{FileWindow, Span};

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
        let ((memory, _file), mut byte) = (FileWindow::create(8192).unwrap(), [0]);
        let range = Extent { address: memory.address() + 5000, length: 10 };
        let window = FileWindow::open(&Mappings::open().inspect(range, true).unwrap().backing.unwrap(), 10).unwrap();
        window.span(1, 1).unwrap().fill(Span::source(&[9]));
        Span::sink(&mut byte).fill(memory.span(5001, 1).unwrap());
        assert_eq!(byte, [9]);
    }
}
