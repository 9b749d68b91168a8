//! Making, connecting and closing rsockets, and their options.

use std::ffi::{c_int, c_void};

use libc::{sockaddr, socklen_t};
use rsocket::{Socket, Step, socket};

use super::{array, blocking, read_address, write_address};
use crate::guard::{OrMinusOne, export};

export! {
    "RDMACM_1.0" fn rsocket(domain: c_int, kind: c_int, protocol: c_int) -> OrMinusOne<c_int> {
        Ok(Socket::open(domain, kind, protocol)?)
    }

    "RDMACM_1.0" fn rbind(fd: c_int, addr: *const sockaddr, addrlen: socklen_t) -> OrMinusOne {
        Ok(socket(fd)?.bind(read_address(addr, addrlen)?)?)
    }

    "RDMACM_1.0" fn rlisten(fd: c_int, _backlog: c_int) -> OrMinusOne {
        Ok(socket(fd)?.listen()?)
    }

    "RDMACM_1.0" fn rshutdown(fd: c_int, how: c_int) -> OrMinusOne {
        Ok(socket(fd)?.shut_down(how)?)
    }

    "RDMACM_1.0" fn rclose(fd: c_int) -> OrMinusOne {
        Ok(rsocket::close(fd)?)
    }

    "RDMACM_1.0" fn rgetpeername(fd: c_int, addr: *mut sockaddr, addrlen: *mut socklen_t) -> OrMinusOne {
        write_address(Some(socket(fd)?.peer_address()?), addr, addrlen)
    }

    "RDMACM_1.0" fn rgetsockname(fd: c_int, addr: *mut sockaddr, addrlen: *mut socklen_t) -> OrMinusOne {
        write_address(Some(socket(fd)?.local_address()?), addr, addrlen)
    }

    "RDMACM_1.0" fn rsetsockopt(fd: c_int, level: c_int, optname: c_int, optval: *const c_void, optlen: socklen_t) -> OrMinusOne {
        let mut value = Vec::new();
        super::span(optval, optlen.min(4096) as usize)?.append_to(&mut value);
        Ok(socket(fd)?.set_option(level, optname, &value)?)
    }

    "RDMACM_1.0" fn rgetsockopt(fd: c_int, level: c_int, optname: c_int, optval: *mut c_void, optlen: *mut socklen_t) -> OrMinusOne {
        let (length, value) = (&mut array(optlen, 1)?[0], socket(fd)?.option(level, optname)?);
        let count = value.len().min(*length as usize);
        array(optval.cast(), count)?.copy_from_slice(&value[..count]);
        *length = count as socklen_t;
        Ok(())
    }

    /// In C it is variadic. On Linux's ABIs an integer argument is passed the same way in either case.
    "RDMACM_1.0" fn rfcntl(fd: c_int, cmd: c_int, arg: c_int) -> OrMinusOne<c_int> {
        Ok(socket(fd)?.fcntl(cmd, arg)?)
    }
}

export! {
    cancellable;
    "RDMACM_1.0" fn raccept(fd: c_int, addr: *mut sockaddr, addrlen: *mut socklen_t) -> c_int {
        blocking("raccept", |call| {
            array(addrlen, usize::from(!addr.is_null()))?;
            match socket(fd)?.accept(call)? {
                Step::Done((new, peer)) if !addr.is_null() => write_address(peer, addr, addrlen).map(|()| Step::Done(new as usize)),
                step => Ok(step.map(|(new, _)| new as usize)),
            }
        }) as c_int
    }

    "RDMACM_1.0" fn rconnect(fd: c_int, addr: *const sockaddr, addrlen: socklen_t) -> c_int {
        blocking("rconnect", |call| Ok(socket(fd)?.connect(read_address(addr, addrlen)?, call)?.map(|()| 0))) as c_int
    }
}
