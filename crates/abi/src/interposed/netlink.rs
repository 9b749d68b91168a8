//! The calls that make an RDMA netlink socket and send on it. A send is looked at only after the kernel has refused it, so
//! other sockets pay one comparison.

use std::ffi::{c_int, c_void};
use std::os::fd::BorrowedFd;

use intercept::interpose::NextSymbol;
use intercept::netlink;
use libc::{iovec, msghdr, sockaddr, socklen_t};

use super::device::describe_devices;
use crate::guard::{OrMinusOne, guard_uncancellable};

const NETLINK_RDMA: c_int = 20;

/// Each function's body is given the result of the hidden definition, called with the arguments in brackets.
macro_rules! socket_calls {
    ($(fn $name:ident = $text:literal ($($arg:ident: $type:ty),*) -> $c:ty: [$($passed:expr),*] |$result:ident| $body:expr;)+) => {
        $(mod $name {
            use super::*;

            pub static NEXT: NextSymbol = NextSymbol::new($text, None);

            #[unsafe(no_mangle)]
            unsafe extern "C-unwind" fn $name($($arg: $type),*) -> $c {
                type Call = unsafe extern "C-unwind" fn($($type),*) -> $c;
                // SAFETY: the C library defines the name with this signature.
                let $result = unsafe { std::mem::transmute::<*mut c_void, Call>(NEXT.get())($($passed),*) };
                $body
            }
        })+

        pub fn find_all() {
            $($name::NEXT.get();)+
        }
    };
}

socket_calls! {
    fn socket = c"socket" (family: c_int, kind: c_int, protocol: c_int) -> c_int:
        [family, kind, if is_rdma(family, protocol) { libc::NETLINK_USERSOCK } else { protocol }] |fd| {
            if fd >= 0 && is_rdma(family, protocol) {
                netlink::adopt(fd);
            }
            fd
        };
    fn send = c"send" (fd: c_int, bytes: *mut c_void, length: usize, flags: c_int) -> isize:
        [fd, bytes, length, flags] |sent| if is_request(fd, sent) { answer(fd, &[iovec { iov_base: bytes, iov_len: length }]) } else { sent };
    fn sendto = c"sendto" (fd: c_int, bytes: *mut c_void, length: usize, flags: c_int, to: *const sockaddr, size: socklen_t) -> isize:
        [fd, bytes, length, flags, to, size] |sent| if is_request(fd, sent) { answer(fd, &[iovec { iov_base: bytes, iov_len: length }]) } else { sent };
    fn sendmsg = c"sendmsg" (fd: c_int, message: *const msghdr, flags: c_int) -> isize:
        [fd, message, flags] |sent| if is_request(fd, sent) { answer(fd, buffers_of(message)) } else { sent };
}

fn is_rdma(family: c_int, protocol: c_int) -> bool {
    (family, protocol) == (libc::AF_NETLINK, NETLINK_RDMA)
}

#[inline]
fn is_request(fd: c_int, sent: isize) -> bool {
    if sent >= 0 || std::io::Error::last_os_error().raw_os_error() != Some(libc::ECONNREFUSED) {
        return false;
    }
    let is_adopted = netlink::is_adopted(fd);
    sys::set_errno(libc::ECONNREFUSED);
    is_adopted
}

fn buffers_of<'a>(message: *const msghdr) -> &'a [iovec] {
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
fn answer(fd: c_int, buffers: &[iovec]) -> isize {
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
