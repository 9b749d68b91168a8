//! Finds out whether the loader will bring the library into a program.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::fs::MetadataExt;

use object::elf::{DF_1_PIE, DT_FLAGS_1, ET_EXEC, FileHeader64, PT_INTERP};
use object::read::elf::{Dyn, FileHeader, ProgramHeader};
use object::{NativeEndian, ReadCache};
use rustix::fs::{StatVfsMountFlags, statvfs};
use rustix::process::{getgid, getuid};

/// Why the program will see no device, if that is so.
pub fn blindness(program: &OsStr) -> Option<&'static str> {
    let path = which::which(program).ok()?;
    let found = path.metadata().ok()?;
    let changes_user = found.mode() & libc::S_ISUID != 0 && found.uid() != getuid().as_raw();
    let changes_group = found.mode() & libc::S_ISGID != 0 && found.gid() != getgid().as_raw();
    let honours_bits = || {
        !statvfs(&path).is_ok_and(|it| it.f_flag.contains(StatVfsMountFlags::NOSUID))
            && rustix::thread::no_new_privs() != Ok(true)
    };
    if (changes_user || changes_group) && honours_bits() {
        Some(
            "is setuid or setgid, so the loader ignores softfabric's library and it will see no device. Run a copy without those bits",
        )
    } else {
        is_static(File::open(path).ok()?)?.then_some(
            "is statically linked, so softfabric cannot replace its RDMA libraries and it will see no device. The programs that it starts will",
        )
    }
}

/// `None` if it is no program of this machine's kind.
fn is_static(file: File) -> Option<bool> {
    let (data, endian) = (&ReadCache::new(file), NativeEndian::default());
    let header = FileHeader64::<NativeEndian>::parse(data).ok()?;
    let segments = header.program_headers(endian, data).ok()?;
    // The loader has no interpreter either, but it is a library.
    let mut tags = segments.iter().filter_map(|segment| segment.dynamic(endian, data).ok()?).flatten();
    let is_program = header.e_type(endian) == ET_EXEC
        || tags.any(|tag| tag.d_tag(endian) == DT_FLAGS_1 && tag.d_val(endian) & DF_1_PIE.0 != 0);
    Some(is_program && segments.iter().all(|segment| segment.p_type(endian) != PT_INTERP))
}
