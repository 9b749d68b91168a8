//! The calls that make an RDMA netlink socket and send on it. A send is looked at only after the kernel has refused it, so
//! other sockets pay one comparison.

use std::ffi::{c_int, c_void};
use std::os::fd::BorrowedFd;

use intercept::netlink;
use libc::{iovec, msghdr, sockaddr, socklen_t};

use super::device::describe_devices;
use crate::guard::{OrMinusOne, guard_uncancellable};

const NETLINK_RDMA: c_int = 20;

interpose! {
    extern "C-unwind":
    fn socket(family: c_int, kind: c_int, protocol: c_int) -> c_int
        = |call where protocol = (if is_rdma(family, protocol) { libc::NETLINK_USERSOCK } else { protocol })| {
            let fd = call();
            if fd >= 0 && is_rdma(family, protocol) {
                netlink::adopt(fd);
            }
            fd
        };
    fn send(fd: c_int, bytes: *mut c_void, length: usize, flags: c_int) -> isize
        = |call| or_answer(call(), fd, || [iovec { iov_base: bytes, iov_len: length }]);
    fn sendto(fd: c_int, bytes: *mut c_void, length: usize, flags: c_int, to: *const sockaddr, size: socklen_t) -> isize
        = |call| or_answer(call(), fd, || [iovec { iov_base: bytes, iov_len: length }]);
    fn sendmsg(fd: c_int, message: *const msghdr, flags: c_int) -> isize
        = |call| or_answer(call(), fd, || buffers_of(message));
}

fn is_rdma(family: c_int, protocol: c_int) -> bool {
    (family, protocol) == (libc::AF_NETLINK, NETLINK_RDMA)
}

/// The result of a send, unless the kernel has refused it for being a request to us.
#[inline]
unsafe fn or_answer<B: AsRef<[iovec]>>(sent: isize, fd: c_int, buffers: impl FnOnce() -> B) -> isize {
    if sent >= 0 || std::io::Error::last_os_error().raw_os_error() != Some(libc::ECONNREFUSED) {
        return sent;
    }
    let is_adopted = netlink::is_adopted(fd);
    sys::set_errno(libc::ECONNREFUSED);
    if is_adopted { answer(fd, buffers().as_ref()) } else { sent }
}

unsafe fn buffers_of<'a>(message: *const msghdr) -> &'a [iovec] {
    // SAFETY: the kernel has just read the header and its list.
    unsafe {
        if (*message).msg_iovlen == 0 {
            &[]
        } else {
            std::slice::from_raw_parts((*message).msg_iov, (*message).msg_iovlen)
        }
    }
}

#[cold]
unsafe fn answer(fd: c_int, buffers: &[iovec]) -> isize {
    guard_uncancellable::<OrMinusOne<isize>>("netlink", || {
        let buffers = buffers.iter().filter(|buffer| buffer.iov_len != 0);
        // SAFETY: the kernel has just read these buffers.
        let sent = buffers
            .flat_map(|buffer| unsafe { std::slice::from_raw_parts(buffer.iov_base.cast::<u8>(), buffer.iov_len) });
        let sent: Vec<u8> = sent.copied().collect();
        // SAFETY: the program is in a call on this descriptor.
        let socket = unsafe { BorrowedFd::borrow_raw(fd) };
        netlink::answer(socket, &sent, describe_devices).map_err(engine::Error::system("answer a netlink request"))?;
        Ok(sent.len() as isize)
    })
}
