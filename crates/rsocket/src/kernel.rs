//! The system calls that take the program's descriptors and options as they come, and the two that a thread sleeps in.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::ptr;

use libc::{epoll_event, pollfd};
use rustix::io::{Errno, Result};

// These are cancellation points, and cancellation unwinds.
unsafe extern "C-unwind" {
    fn read(fd: c_int, buffer: *mut c_void, count: usize) -> isize;
    fn poll(fds: *mut pollfd, count: libc::nfds_t, timeout: c_int) -> c_int;
}

fn checked(result: i64) -> Result<()> {
    if result < 0 { Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)) } else { Ok(()) }
}

/// Takes one count of an eventfd. Like a call on a socket, it goes on after a handler that has `SA_RESTART`.
pub fn read_count(fd: RawFd) -> Result<()> {
    let mut count = 0_u64;
    // SAFETY: the buffer has the 8 bytes.
    checked(unsafe { read(fd, (&raw mut count).cast(), 8) } as i64)
}

/// Sleeps on a list that stays with its thread. No borrow of it is held meanwhile, as the thread may be cancelled.
pub fn sleep_on(list: sys::PerThread<Vec<pollfd>>, milliseconds: c_int) -> Result<()> {
    let (fds, count) = list.with(|list| {
        let mut list = list.borrow_mut();
        (list.as_mut_ptr(), list.len())
    });
    // SAFETY: only this thread reaches the list, and a signal's handler runs only after the kernel has finished with it.
    checked(unsafe { poll(fds, count as _, milliseconds) }.into())
}

pub fn poll_now(fds: &mut [pollfd]) -> Result<()> {
    let mut no_time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the list and the time are valid, and there is no signal mask.
    checked(unsafe {
        libc::syscall(libc::SYS_ppoll, fds.as_mut_ptr(), fds.len(), &raw mut no_time, ptr::null::<u8>(), 0)
    })
}

/// This and the next are raw system calls, because librspreload turns the C library's back into calls of ours.
pub fn epoll_control(epoll: BorrowedFd<'_>, operation: c_int, fd: RawFd, event: Option<epoll_event>) -> Result<()> {
    let event = event.as_ref().map_or(ptr::null(), ptr::from_ref);
    // SAFETY: the event is valid or null, and the kernel checks the descriptors.
    checked(unsafe { libc::syscall(libc::SYS_epoll_ctl, epoll.as_raw_fd(), operation, fd, event) })
}

/// Returns how many events there were.
pub fn epoll_take(epoll: BorrowedFd<'_>, room: &mut [epoll_event]) -> Result<usize> {
    let (events, most) = (room.as_mut_ptr(), room.len().min(c_int::MAX as usize / size_of::<epoll_event>()));
    // SAFETY: the kernel writes no more than `most` events, and there is no signal mask.
    let count =
        unsafe { libc::syscall(libc::SYS_epoll_pwait, epoll.as_raw_fd(), events, most, 0, ptr::null::<u8>(), 0) };
    checked(count).map(|()| count as usize)
}

pub fn set_option(socket: BorrowedFd<'_>, level: c_int, name: c_int, value: &[u8]) -> Result<()> {
    // SAFETY: the kernel reads no more than the value's length.
    checked(
        unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, value.as_ptr().cast(), value.len() as _) }.into(),
    )
}

pub fn option(socket: BorrowedFd<'_>, level: c_int, name: c_int) -> Result<Vec<u8>> {
    let (mut value, mut length) = (vec![0; 256], 256);
    // SAFETY: the kernel writes no more than `length` bytes.
    let result = unsafe { libc::getsockopt(socket.as_raw_fd(), level, name, value.as_mut_ptr().cast(), &mut length) };
    checked(result.into())?;
    value.truncate(length as usize);
    Ok(value)
}
