//! TCP that never blocks and never raises SIGPIPE.

use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd};
use std::time::Duration;
use std::{io, mem};

use arrayvec::ArrayVec;
use rustix::io::{Errno, Result};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, Shutdown, SocketFlags, SocketType, sockopt};

use crate::{ParentOnly, Span, above_standard_streams};

/// The longest list that [`Socket::send_spans`] sends at once.
const MAX_SPANS: usize = 256;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
/// A host that has vanished is noticed after this long and as long again.
const KEEPALIVE: Duration = Duration::from_secs(30);
const KEEPALIVE_PROBES: u32 = 3;

/// Is shown the bytes that a socket has sent and received.
pub trait Tap: Send + Sync {
    fn see(&self, is_outgoing: bool, bytes: &[u8]);
}

pub struct Socket(ParentOnly, Option<Box<dyn Tap>>);

/// A full or an empty buffer is no error.
fn unless_blocked<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(Errno::AGAIN | Errno::INTR) => Ok(None),
        outcome => outcome.map(Some),
    }
}

impl Socket {
    /// Connections that linger on the port do not keep it from being bound.
    pub fn bind(address: SocketAddr, ipv6_only: bool) -> Result<Self> {
        let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
        let socket =
            Self(above_standard_streams(net::socket_with(family, SocketType::STREAM, FLAGS, None)?)?.into(), None);
        if address.is_ipv6() {
            sockopt::set_ipv6_v6only(&socket, ipv6_only)?;
        }
        // Accepted sockets inherit these.
        sockopt::set_tcp_nodelay(&socket, true)?;
        sockopt::set_socket_keepalive(&socket, true)?;
        sockopt::set_tcp_keepidle(&socket, KEEPALIVE)?;
        sockopt::set_tcp_keepintvl(&socket, KEEPALIVE / KEEPALIVE_PROBES)?;
        sockopt::set_tcp_keepcnt(&socket, KEEPALIVE_PROBES)?;
        // Asked for any port, the kernel could give two reusing sockets the same one.
        sockopt::set_socket_reuseaddr(&socket, address.port() != 0)?;
        net::bind(&socket, &address)?;
        sockopt::set_socket_reuseaddr(&socket, true)?;
        Ok(socket)
    }

    pub fn with_tap(self, tap: Option<Box<dyn Tap>>) -> Self {
        Self(self.0, tap)
    }

    #[inline]
    fn show(&self, is_outgoing: bool, bytes: &[u8]) {
        self.1.iter().for_each(|tap| tap.see(is_outgoing, bytes));
    }

    pub fn address(&self) -> Result<SocketAddr> {
        net::getsockname(self)?.try_into()
    }

    /// Accepted sockets inherit it. TCP keeps the two bits of ECN to itself.
    pub fn set_traffic_class(&self, class: u8) -> Result<()> {
        // An IPv6 socket may carry IPv4 too.
        if self.address()?.is_ipv6() {
            sockopt::set_ipv6_tclass(self, class.into())?;
        }
        sockopt::set_ip_tos(self, class)
    }

    pub fn listen(&self) -> Result<()> {
        net::listen(self, libc::SOMAXCONN)
    }

    pub fn accept(&self) -> Result<Option<(Self, SocketAddr)>> {
        let Some((socket, from)) = unless_blocked(net::acceptfrom_with(self, FLAGS))? else { return Ok(None) };
        Ok(Some((Self(above_standard_streams(socket)?.into(), None), from.ok_or(Errno::CONNABORTED)?.try_into()?)))
    }

    /// Begins to connect. The socket becomes writable when that has ended, and a send then tells how.
    pub fn connect(&self, to: SocketAddr) -> Result<()> {
        net::connect(self, &to).or_else(|errno| if errno == Errno::INPROGRESS { Ok(()) } else { Err(errno) })
    }

    /// Returns how many bytes the kernel took.
    #[inline]
    pub fn send(&self, bytes: &[u8]) -> Result<usize> {
        let sent = unless_blocked(net::send(self, bytes, SendFlags::NOSIGNAL))?.unwrap_or_default();
        self.show(true, &bytes[..sent]);
        Ok(sent)
    }

    pub fn send_spans<'a>(&self, spans: impl Iterator<Item = Span<'a>>) -> Result<usize> {
        if self.1.is_some() {
            let mut joined = Vec::new();
            spans.for_each(|span| span.append_to(&mut joined));
            return self.send(&joined);
        }
        let vector = |span: Span<'_>| libc::iovec { iov_base: span.address() as *mut _, iov_len: span.len() };
        // `collect` would keep a second copy on the stack.
        let mut vectors = ArrayVec::<_, MAX_SPANS>::new();
        vectors.extend(spans.take(MAX_SPANS).map(vector));
        // SAFETY: all zeroes are an empty message.
        let mut message: libc::msghdr = unsafe { mem::zeroed() };
        (message.msg_iov, message.msg_iovlen) = (vectors.as_mut_ptr(), vectors.len() as _);
        // SAFETY: the kernel only reads the spans. This is the raw system call, as libc's is a cancellation point.
        let sent = unsafe {
            libc::syscall(libc::SYS_sendmsg, self.as_fd().as_raw_fd(), &raw const message, libc::MSG_NOSIGNAL)
        };
        let errno = |_| Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO);
        unless_blocked(usize::try_from(sent).map_err(errno)).map(Option::unwrap_or_default)
    }

    /// `None` if nothing has come, and no bytes at the end of the stream.
    #[inline]
    pub fn receive<'a>(&self, buffer: &'a mut [u8]) -> Result<Option<&'a [u8]>> {
        let length = unless_blocked(net::recv(self, &mut *buffer, RecvFlags::empty()))?;
        Ok(length.map(|(length, _)| &buffer[..length]).inspect(|bytes| self.show(false, bytes)))
    }

    /// Ends the stream after what has been sent.
    pub fn finish(&self) {
        let _ = net::shutdown(self, Shutdown::Write);
    }

    /// Has closing reset the connection, which frees its pair of addresses at once.
    pub fn reset_on_close(&self) {
        let _ = sockopt::set_socket_linger(self, Some(Duration::ZERO));
    }
}

impl AsFd for Socket {
    #[inline]
    fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
        self.0.unverified()
    }
}
