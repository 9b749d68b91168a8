//! Reads attribute files. Programs try files that only some devices have, so a missing one is not reported on stderr.

use std::ffi::{CStr, OsStr, c_char, c_int};
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;

use crate::failure::Error;
use crate::guard::{OrMinusOne, OrZero, export};

/// Reads a file into `buffer` as a C string without its final newline, and returns the string's length.
fn read_attribute(directory: &CStr, file: &CStr, buffer: &mut [u8]) -> Result<c_int, Error> {
    if directory.is_empty() {
        return Err(Error::Silent(libc::ENOENT));
    }
    let path = [directory.to_bytes(), b"/", file.to_bytes()].concat();
    let read = File::open(OsStr::from_bytes(&path)).and_then(|mut file| file.read(buffer));
    let read = read.map_err(|error| Error::Silent(error.raw_os_error().unwrap_or(libc::EIO)))?;
    let length = read - usize::from(buffer[..read].ends_with(b"\n"));
    *buffer.get_mut(length).ok_or(Error::Silent(libc::EOVERFLOW))? = 0;
    Ok(length as c_int)
}

export! {
    "IBVERBS_1.0" fn ibv_get_sysfs_path() -> OrZero<*const c_char> {
        Ok(c"/sys".as_ptr())
    }

    "IBVERBS_1.0" fn ibv_read_sysfs_file(dir: *const c_char, file: *const c_char, buf: *mut u8, size: usize)
        -> OrMinusOne<c_int>
    {
        if dir.is_null() || file.is_null() || buf.is_null() {
            return Err(Error::Null("dir, file or buf"));
        }
        // SAFETY: the caller passes two C strings and a buffer of `size` bytes.
        unsafe { read_attribute(CStr::from_ptr(dir), CStr::from_ptr(file), std::slice::from_raw_parts_mut(buf, size)) }
    }
}
