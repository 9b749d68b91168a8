//! Sending and receiving on rsockets, and direct writes to mapped buffers.

use std::ffi::{c_int, c_void};

use libc::{iovec, msghdr, off_t, sockaddr, socklen_t};
use rsocket::{Call, Received, Step, socket};
use sys::Span;

use super::{array, blocking, read_address, span, write_address};
use crate::failure::Error;
use crate::guard::{OrMinusOne, export};

unsafe fn spans<'a>(iov: *const iovec, count: usize) -> Result<Vec<Span<'a>>, Error> {
    if count > libc::UIO_MAXIOV as usize {
        return Err(Error::Silent(libc::EINVAL));
    }
    if iov.is_null() && count != 0 {
        return Err(Error::Silent(libc::EFAULT));
    }
    // SAFETY: by the crate's pointer rules the list has that many entries.
    (0..count).map(|index| unsafe { *iov.add(index) }).map(|entry| span(entry.iov_base, entry.iov_len)).collect()
}

unsafe fn send(
    fd: c_int,
    from: &[Span<'_>],
    flags: c_int,
    to: (*const sockaddr, socklen_t),
    call: &mut Call,
) -> Result<Step<usize>, Error> {
    let to = (!to.0.is_null() && to.1 != 0).then(|| read_address(to.0, to.1)).transpose()?;
    Ok(socket(fd)?.send(from, to, flags, call)?)
}

fn receive(fd: c_int, to: &[Span<'_>], flags: c_int, call: &mut Call) -> Result<Step<usize>, Error> {
    Ok(socket(fd)?.receive(to, flags, call)?.map(|received| received.length))
}

/// As in librdmacm, a stream gives its peer as the source.
unsafe fn receive_from(
    fd: c_int,
    to: &[Span<'_>],
    flags: c_int,
    (address, length): (*mut sockaddr, *mut socklen_t),
    call: &mut Call,
) -> Result<Step<Received>, Error> {
    let socket = socket(fd)?;
    let step = socket.receive(to, flags, call)?;
    if let (Step::Done(received), false) = (&step, address.is_null()) {
        write_address(received.source.or_else(|| socket.peer_address().ok()), address, length)?;
    }
    Ok(step)
}

const NOWHERE: (*const sockaddr, socklen_t) = (std::ptr::null(), 0);

export! {
    cancellable;
    "RDMACM_1.0" fn rsend(fd: c_int, buf: *const c_void, len: usize, flags: c_int) -> isize {
        blocking("rsend", |call| send(fd, &[span(buf, len)?], flags, NOWHERE, call))
    }

    "RDMACM_1.0" fn rsendto(fd: c_int, buf: *const c_void, len: usize, flags: c_int, dest_addr: *const sockaddr, addrlen: socklen_t) -> isize {
        blocking("rsendto", |call| send(fd, &[span(buf, len)?], flags, (dest_addr, addrlen), call))
    }

    "RDMACM_1.0" fn rsendmsg(fd: c_int, msg: *const msghdr, flags: c_int) -> isize {
        blocking("rsendmsg", |call| {
            // SAFETY: by the crate's pointer rules it is null or a header.
            let message = unsafe { msg.as_ref() }.ok_or(Error::Silent(libc::EFAULT))?;
            if !message.msg_control.is_null() && message.msg_controllen != 0 {
                return Err(Error::Silent(libc::EOPNOTSUPP));
            }
            let to = (message.msg_name.cast_const().cast(), message.msg_namelen);
            send(fd, &spans(message.msg_iov, message.msg_iovlen)?, flags, to, call)
        })
    }

    "RDMACM_1.0" fn rwrite(fd: c_int, buf: *const c_void, count: usize) -> isize {
        blocking("rwrite", |call| send(fd, &[span(buf, count)?], 0, NOWHERE, call))
    }

    "RDMACM_1.0" fn rwritev(fd: c_int, iov: *const iovec, iovcnt: c_int) -> isize {
        blocking("rwritev", |call| send(fd, &spans(iov, iovcnt as usize)?, 0, NOWHERE, call))
    }

    "RDMACM_1.0" fn rrecv(fd: c_int, buf: *mut c_void, len: usize, flags: c_int) -> isize {
        blocking("rrecv", |call| receive(fd, &[span(buf, len)?], flags, call))
    }

    "RDMACM_1.0" fn rrecvfrom(fd: c_int, buf: *mut c_void, len: usize, flags: c_int, src_addr: *mut sockaddr, addrlen: *mut socklen_t) -> isize {
        blocking("rrecvfrom", |call| {
            Ok(receive_from(fd, &[span(buf, len)?], flags, (src_addr, addrlen), call)?.map(|received| received.length))
        })
    }

    "RDMACM_1.0" fn rrecvmsg(fd: c_int, msg: *mut msghdr, flags: c_int) -> isize {
        blocking("rrecvmsg", |call| {
            let message = &mut array(msg, 1)?[0];
            let source = (message.msg_name.cast(), &raw mut message.msg_namelen);
            let step = receive_from(fd, &spans(message.msg_iov, message.msg_iovlen)?, flags, source, call)?;
            Ok(step.map(|received| {
                (message.msg_controllen, message.msg_flags) = (0, if received.is_truncated { libc::MSG_TRUNC } else { 0 });
                received.length
            }))
        })
    }

    "RDMACM_1.0" fn rread(fd: c_int, buf: *mut c_void, count: usize) -> isize {
        blocking("rread", |call| receive(fd, &[span(buf, count)?], 0, call))
    }

    "RDMACM_1.0" fn rreadv(fd: c_int, iov: *const iovec, iovcnt: c_int) -> isize {
        blocking("rreadv", |call| receive(fd, &spans(iov, iovcnt as usize)?, 0, call))
    }

    "RDMACM_1.0" fn riowrite(fd: c_int, buf: *const c_void, count: usize, offset: off_t, flags: c_int) -> isize {
        blocking("riowrite", |call| Ok(socket(fd)?.write_mapped(span(buf, count)?, offset as u64, flags, call)?))
    }
}

export! {
    "RDMACM_1.0" fn riomap(fd: c_int, buf: *mut c_void, len: usize, prot: c_int, _flags: c_int, offset: off_t) -> OrMinusOne<isize> {
        let length = u32::try_from(len).ok().filter(|_| prot & !libc::PROT_WRITE == 0 && offset >= -1);
        let (address, length) = (buf as u64, length.ok_or(Error::Silent(libc::EINVAL))?);
        let offset = if offset == -1 { address } else { offset as u64 };
        // SAFETY: the program lends the buffer until it unmaps it or closes the socket.
        let memory = unsafe { engine::Memory::new(address, length.into()) };
        socket(fd)?.map(memory, (address, length), offset, prot == libc::PROT_WRITE)?;
        Ok(offset as isize)
    }

    "RDMACM_1.0" fn riounmap(fd: c_int, buf: *mut c_void, len: usize) -> OrMinusOne {
        Ok(socket(fd)?.unmap(buf as u64, len.try_into().map_err(|_| Error::Silent(libc::EINVAL))?)?)
    }
}
