//! The kernel's RDMA netlink, `NETLINK_RDMA`, answered inside the program.
//!
//! The program gets a real netlink socket of the family `NETLINK_USERSOCK`, on which every call works as it expects, except
//! that no kernel takes what it sends. When a send has failed for that reason, the answers are sent to its socket.

mod message;
mod requests;
mod resources;

use std::ffi::c_int;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd, RawFd};

use rustix::net::netlink::{self, SocketAddrNetlink};
use rustix::net::{self, AddressFamily, SendFlags, SocketFlags, SocketType};

use crate::Describe;

const F_SETSIG: c_int = 10;
const F_GETSIG: c_int = 11;
/// The signal that such a socket would send under `O_ASYNC`. The C library reserves it, so no program sets it.
const MARK: c_int = 33;

/// Makes a new socket of the family `NETLINK_USERSOCK` stand for one of `NETLINK_RDMA`.
pub fn adopt(fd: RawFd) {
    // SAFETY: the command takes no pointer.
    unsafe { libc::syscall(libc::SYS_fcntl, fd, F_SETSIG, MARK) };
}

/// Whether [`adopt`] was given this socket, or one that it duplicates. It may run in a signal handler.
pub fn is_adopted(fd: RawFd) -> bool {
    // SAFETY: the command takes no pointer.
    unsafe { libc::syscall(libc::SYS_fcntl, fd, F_GETSIG) == MARK.into() }
}

/// Answers what the program has tried to send on `socket`.
pub fn answer(socket: BorrowedFd<'_>, sent: &[u8], describe: Describe) -> io::Result<()> {
    let program = SocketAddrNetlink::try_from(net::getsockname(socket)?)?;
    let answers =
        message::requests(sent).flat_map(|request| request.answer(program.pid(), requests::serve(&request, describe)));
    let mut answers = answers.collect::<Vec<_>>().into_iter().peekable();
    let kernel =
        net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, Some(netlink::USERSOCK))?;
    let kernel: OwnedFd = sys::above_standard_streams(kernel)?;
    let to = SocketAddrNetlink::new(program.pid(), 0);
    while answers.next_if(|answer| net::sendto(&kernel, answer, SendFlags::DONTWAIT, &to).is_ok()).is_some() {}
    if answers.peek().is_some() {
        // The socket is full. The thread ends when the program has read the rest, or has closed the socket.
        let kernel = sys::Descriptor::from(kernel);
        let send_rest =
            move || _ = answers.try_for_each(|answer| net::sendto(&kernel, &answer, SendFlags::empty(), &to).map(drop));
        sys::spawn_thread("softfabric-nl", send_rest)?;
    }
    Ok(())
}
