//! `run --trace`: one line on stderr for each call, with its arguments and result.

mod decode;

use std::ffi::c_int;
use std::fs::File;
use std::io::Write;
use std::mem::ManuallyDrop;
use std::os::fd::FromRawFd;

pub use decode::{Argument, inputs};

/// Writes the line for a call that has returned. `inputs` is what [`inputs`] gave before the call.
pub fn write_line(name: &str, inputs: &str, arguments: &[Argument<'_>], result: &Argument<'_>, failure: Option<c_int>) {
    let outcome = match (name, result.as_int(), failure) {
        // Programs poll in a loop, so a line for each empty poll would bury the rest.
        ("ibv_poll_cq", 0, _) | ("ibv_start_poll" | "ibv_next_poll", 2, None) | (.., Some(libc::EAGAIN)) => return,
        (.., Some(errno)) => engine::errno_name(errno).map_or(format!(" (errno {errno})"), |name| format!(" ({name})")),
        (.., None) => decode::outputs(name, arguments, result),
    };
    let line = format!("softfabric[{}]: {name}({inputs}){}{outcome}\n", std::process::id(), decode::result(result));
    // Rust's own stderr takes a lock, which a forked child could find held.
    // SAFETY: the descriptor is borrowed for one write, and never closed.
    let _ = ManuallyDrop::new(unsafe { File::from_raw_fd(libc::STDERR_FILENO) }).write_all(line.as_bytes());
}
