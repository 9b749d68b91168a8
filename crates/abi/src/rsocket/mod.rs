//! rsockets: the calls of `<rdma/rsocket.h>`.

mod control;
mod polling;
mod transfer;

use std::ffi::c_int;
use std::net::SocketAddr;

use libc::{sockaddr, socklen_t};
use rsocket::{Call, Step};
use sys::Span;

use crate::failure::Error;
use crate::guard::{OrMinusOne, guard_uncancellable};
use crate::rdmacm::sockaddr::stored;

/// Runs a call that may sleep. It sleeps outside the guard, so that a thread can be cancelled there. A call that has moved
/// some bytes returns their count, whatever ends it.
fn blocking(name: &'static str, mut attempt: impl FnMut(&mut Call) -> Result<Step<usize>, Error> + Copy) -> isize {
    let (mut call, mut woken) = (Call::default(), Ok(()));
    loop {
        let mut sleep = None;
        let result = guard_uncancellable::<OrMinusOne<isize>>(name, || {
            let step = woken.map_err(|errno| rsocket::Error::Socket(errno).into()).and_then(|()| attempt(&mut call));
            let result = match step {
                Ok(Step::Sleep(wanted)) => {
                    sleep = Some(wanted);
                    return Ok(0);
                }
                Ok(Step::Done(count)) => Ok(count as isize),
                Err(_) if call.transferred() != 0 => Ok(call.transferred() as isize),
                Err(error) => Err(error),
            };
            call.finish();
            result
        });
        match sleep {
            Some(sleep) => woken = sleep.wait(),
            None => return result,
        }
    }
}

/// One of the program's buffers. Like the kernel, it uses no more than 2 GiB at a time.
unsafe fn span<'a, T>(start: *const T, length: usize) -> Result<Span<'a>, Error> {
    if start.is_null() && length != 0 {
        return Err(Error::Silent(libc::EFAULT));
    }
    let start = if start.is_null() { std::ptr::dangling::<u8>() as usize } else { start as usize };
    // SAFETY: by the crate's pointer rules the buffer is the call's to use.
    Ok(unsafe { Span::new(start, length.min(c_int::MAX as usize)) })
}

/// One of the program's arrays.
unsafe fn array<'a, T>(start: *mut T, count: usize) -> Result<&'a mut [T], Error> {
    match count {
        0 => Ok(&mut []),
        _ if start.is_null() => Err(Error::Silent(libc::EFAULT)),
        // SAFETY: by the crate's pointer rules it has that many elements.
        _ => Ok(unsafe { std::slice::from_raw_parts_mut(start, count) }),
    }
}

unsafe fn read_address(address: *const sockaddr, length: socklen_t) -> Result<SocketAddr, Error> {
    if (length as usize) < size_of::<libc::sockaddr_in>() {
        return Err(Error::Silent(libc::EINVAL));
    }
    let (mut storage, _) = stored(None);
    span(&raw mut storage, size_of_val(&storage))?.fill(span(address, length as usize)?);
    let address = crate::rdmacm::sockaddr::read((&raw const storage).cast(), "addr");
    match address.map_err(|_| Error::Silent(libc::EAFNOSUPPORT))? {
        address if length < stored(Some(address)).1 => Err(Error::Silent(libc::EINVAL)),
        address => Ok(address),
    }
}

/// Writes as much of the address as fits, and its whole length.
unsafe fn write_address(address: Option<SocketAddr>, to: *mut sockaddr, length: *mut socklen_t) -> Result<(), Error> {
    let (length, (storage, needed)) = (&mut array(length, 1)?[0], stored(address));
    span(to, *length as usize)?.fill(span(&raw const storage, needed as usize)?);
    *length = needed;
    Ok(())
}
