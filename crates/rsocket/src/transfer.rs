//! The calls that move data.

use std::ffi::c_int;
use std::net::SocketAddr;

use engine::Memory;
use libc::{MSG_ERRQUEUE, MSG_FASTOPEN, MSG_OOB, MSG_PEEK, MSG_TRUNC, MSG_WAITALL};
use rustix::io::Errno;
use sys::Span;

use crate::connection::Connection;
use crate::memory::{skip, total_length};
use crate::options::Options;
use crate::protocol::{Mapping, Target};
use crate::socket::{Inner, Kind};
use crate::{Call, Result, Socket, Step};

/// The result of a receive.
#[derive(Clone, Copy, Default)]
pub struct Received {
    pub length: usize,
    /// A stream gives none.
    pub source: Option<SocketAddr>,
    /// Whether the end of a datagram did not fit.
    pub is_truncated: bool,
}

/// As on Linux, a flag that means nothing to the call is ignored.
fn check_flags(flags: c_int) -> Result<()> {
    if flags & (MSG_OOB | MSG_ERRQUEUE | MSG_FASTOPEN) == 0 { Ok(()) } else { Err(Errno::OPNOTSUPP.into()) }
}

/// The connection if it takes data, or `None` while it is being made.
fn writable(inner: &mut Inner) -> Result<Option<&mut Connection>> {
    match inner.stream()?.connection()? {
        Some(connection) if !connection.can_write => Err(Errno::PIPE.into()),
        Some(connection) if !connection.is_up => Err(connection.error.take().unwrap_or(Errno::CONNRESET).into()),
        connection => Ok(connection),
    }
}

impl Socket {
    /// As `sendmsg`. A stream ignores `to`.
    pub fn send(
        &self,
        from: &[Span<'_>],
        to: Option<SocketAddr>,
        flags: c_int,
        call: &mut Call,
    ) -> Result<Step<usize>> {
        check_flags(flags)?;
        let length = total_length(from);
        self.until(
            call,
            |options| options.patience(flags, options.send_timeout),
            |inner, done| {
                if let Kind::Datagram(datagram) = &mut inner.kind {
                    let to = to.or(datagram.connected).ok_or(Errno::DESTADDRREQ)?;
                    self.ensure_bound(datagram, &inner.options)?;
                    return Ok(datagram.send(&self.service, from, to)?.then_some(length));
                }
                let Some(connection) = writable(inner)? else { return Ok(None) };
                connection.send(from, done)?;
                Ok((*done == length).then_some(length))
            },
        )
    }

    /// As `recvmsg`.
    pub fn receive(&self, to: &[Span<'_>], flags: c_int, call: &mut Call) -> Result<Step<Received>> {
        check_flags(flags)?;
        let (room, peeks) = (total_length(to), flags & MSG_PEEK != 0);
        self.until(
            call,
            |options| options.patience(flags, options.receive_timeout),
            |inner, done| {
                if let Kind::Datagram(datagram) = &mut inner.kind {
                    let Some((source, bytes)) = datagram.arrived.front() else { return Ok(None) };
                    sys::copy(&[Span::source(bytes)], to);
                    let length = if flags & MSG_TRUNC == 0 { bytes.len().min(room) } else { bytes.len() };
                    let received = Received { length, source: Some(*source), is_truncated: bytes.len() > room };
                    datagram.arrived.drain(..usize::from(!peeks));
                    return Ok(Some(received));
                }
                let Some(connection) = inner.stream()?.connection()? else { return Ok(None) };
                let mut length = *done;
                if connection.has_data() {
                    length += connection.peek(&skip(to, *done));
                    if !peeks {
                        connection.consume(length - *done);
                        *done = length;
                    }
                }
                if let Some(errno) = connection.error.take_if(|_| length == 0 && room != 0) {
                    return Err(errno.into());
                }
                let is_enough = length == room || (length != 0 && (peeks || flags & MSG_WAITALL == 0));
                Ok((is_enough || !connection.can_read || !connection.is_up)
                    .then(|| Received { length, ..Received::default() }))
            },
        )
    }

    /// As `riowrite`.
    pub fn write_mapped(&self, from: Span<'_>, offset: u64, flags: c_int, call: &mut Call) -> Result<Step<usize>> {
        check_flags(flags)?;
        self.until(
            call,
            |options: &Options| options.patience(flags, options.send_timeout),
            |inner, done| {
                let Some(connection) = writable(inner)? else { return Ok(None) };
                connection.write_mapped(from, offset, done)?;
                Ok((*done == from.len()).then_some(*done))
            },
        )
    }

    /// As `riomap`, for `memory`, which is the `length` bytes at `address`.
    pub fn map(&self, memory: Memory, (address, length): (u64, u32), offset: u64, is_writable: bool) -> Result<()> {
        self.await_acceptance()?;
        let mut inner = self.lock();
        let connection = inner.stream()?.established().ok_or(Errno::NOTCONN)?;
        let mapping = Mapping { offset, target: Target { address, key: 0, length } };
        connection.mappings.add(&self.service.domain, memory, mapping, is_writable)?;
        connection.announce_mappings()
    }

    /// As `riounmap`.
    pub fn unmap(&self, address: u64, length: u32) -> Result<()> {
        self.lock().stream()?.established().ok_or(Errno::INVAL)?.mappings.remove(address, length)
    }
}
