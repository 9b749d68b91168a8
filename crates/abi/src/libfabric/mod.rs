//! The libfabric provider: one file for each family of calls. libfabric finds it through `fi_prov_ini`, and programs
//! reach the rest through the tables in their handles. It calls nothing in libfabric, so one build serves every version.

use std::ffi::{c_char, c_int, c_void};
use std::time::Duration;

use ctypes::*;
use provider::flags::*;

use crate::failure::Error;
use crate::guard::{OrNegativeErrno, OrZero, operations};
use crate::verbs::{hand_out, inner, input, input_list, objects, output, output_list, present};

/// A table of calls, and room for those that later versions of libfabric add. Their inline functions call some new slots
/// without looking at the table's size.
#[repr(C)]
struct Table<T>(T, [Function; 16]);

/// Defines a table of calls.
macro_rules! table {
    ($($name:ident: $type:ident { $($field:ident: $function:path),+ $(,)? })+) => {$(
        static $name: &$type = {
            static TABLE: Table<$type> = Table(
                $type { size: size_of::<$type>(), $($field: Function($function as *const c_void)),+ },
                [Function(fi_newer_call as *const c_void); 16],
            );
            &TABLE.0
        };
    )+};
}

/// Defines calls that always fail with `FI_ENOSYS`. C lets them ignore their arguments.
macro_rules! absent {
    ($($name:ident: $what:literal;)+) => {
        operations! {
            control_path;
            $(fn $name() -> Count { Err(provider::Error::Unsupported($what).into()) })+
        }
    };
}

absent! {
    fi_newer_call: "this call of a newer libfabric";
}

mod addresses;
mod atomic;
mod completions;
mod contexts;
mod counter;
mod domain;
mod endpoint;
mod events;
mod handle;
mod info;
mod messages;
mod rma;

use handle::{header, open};

type Status = OrNegativeErrno;
type Count = OrNegativeErrno<isize>;

/// An empty queue is the usual answer to a poll, so it is returned as a value and takes no slow path.
const NOTHING_YET: isize = -libc::EAGAIN as isize;
const FAILURE_WAITS: isize = -EAVAIL as isize;

/// A negative timeout means no timeout.
fn timeout_of(milliseconds: c_int) -> Option<Duration> {
    u64::try_from(milliseconds).ok().map(Duration::from_millis)
}

/// Copies as much of `text` as fits beside its NUL.
unsafe fn put_text(text: &[u8], buffer: *mut c_char, room: usize) -> Result<(), Error> {
    if let Some((end, to)) = output_list(buffer.cast::<u8>(), room.min(text.len() + 1), "buf")?.split_last_mut() {
        to.copy_from_slice(&text[..to.len()]);
        *end = 0;
    }
    Ok(())
}

/// Copies as much of `bytes` as fits, and returns how much that is.
unsafe fn put_bytes(bytes: &[u8], buffer: *mut c_void, room: usize) -> Result<usize, Error> {
    let to = output_list(buffer.cast::<u8>(), room.min(bytes.len()), "buf")?;
    to.copy_from_slice(&bytes[..to.len()]);
    Ok(to.len())
}

operations! {
    control_path;
    fn fi_strerror(_queue: *mut fid, number: c_int, _data: *const c_void, buffer: *mut c_char, room: usize) -> OrZero<usize> {
        let text = provider::Fault::from_number(number).map_or(c"not an error number of this provider", provider::Fault::text);
        if buffer.is_null() || room == 0 {
            return Ok(text.as_ptr() as usize);
        }
        put_text(text.to_bytes(), buffer, room).map(|()| buffer as usize)
    }
}
