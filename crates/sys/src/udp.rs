//! UDP in batches: one system call sends many equal datagrams (GSO), and one receives many such runs (GRO).

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;
use std::{mem, ptr};

use libc::c_int;
use rustix::io::Errno;
use rustix::net::addr::SocketAddrArg;
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};

/// The most that one run of datagrams may hold, in bytes and in datagrams.
pub const MAX_RUN_BYTES: usize = 65_000;
pub const MAX_RUN_DATAGRAMS: usize = 64;
const RUNS_PER_CALL: usize = 8;
const BUFFER_BYTES: usize = 1 << 16;
/// The kernel cuts this down to what it allows.
const SOCKET_BUFFER_BYTES: usize = 16 << 20;

fn set_option<T>(socket: impl AsFd, level: c_int, name: c_int, value: T) -> io::Result<()> {
    // SAFETY: the pointer and the length describe `value`.
    match unsafe {
        libc::setsockopt(socket.as_fd().as_raw_fd(), level, name, (&raw const value).cast(), size_of::<T>() as _)
    } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

fn socket(family: AddressFamily) -> Result<OwnedFd, Errno> {
    rustix::net::socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None)
        .and_then(crate::above_standard_streams)
}

/// Binds a port on every address, of both families where the kernel has both. Sockets that are `shared` form a group.
pub fn listen(port: u16, shared: bool) -> io::Result<OwnedFd> {
    let (socket, any) = match socket(AddressFamily::INET6) {
        Ok(socket) => {
            sockopt::set_ipv6_v6only(&socket, false)?;
            set_option(&socket, libc::IPPROTO_IPV6, libc::IPV6_RECVPKTINFO, 1)?;
            (socket, IpAddr::from(Ipv6Addr::UNSPECIFIED))
        }
        Err(Errno::AFNOSUPPORT) => {
            let socket = socket(AddressFamily::INET)?;
            set_option(&socket, libc::IPPROTO_IP, libc::IP_PKTINFO, 1)?;
            (socket, Ipv4Addr::UNSPECIFIED.into())
        }
        Err(error) => return Err(error.into()),
    };
    sockopt::set_socket_reuseport(&socket, shared)?;
    // See `set_membership`. This is the default everywhere but for IPv4 groups on an IPv6 socket.
    set_option(&socket, libc::IPPROTO_IP, libc::IP_MULTICAST_ALL, 1)?;
    sockopt::set_socket_recv_buffer_size(&socket, SOCKET_BUFFER_BYTES)?;
    // GRO is only an optimisation, so a kernel without it is fine.
    let _ = set_option(&socket, libc::IPPROTO_UDP, libc::UDP_GRO, 1);
    rustix::net::bind(&socket, &SocketAddr::new(any, port))?;
    Ok(socket)
}

/// Makes a `SO_REUSEPORT` group pick its socket by the big-endian word at `offset` in each datagram. `(word >> shift) &
/// mask` is looked up in `routes`, which gives the socket's index in the order of binding. Anything else goes to the
/// first socket.
pub fn steer(
    group: impl AsFd,
    offset: u32,
    shift: u32,
    mask: u32,
    routes: impl Iterator<Item = (u32, u32)>,
) -> io::Result<()> {
    use libc::{BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_RSH, BPF_W};
    let step = |code: u32, k, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut program = vec![
        step(BPF_LD | BPF_W | BPF_ABS, offset, 0),
        step(BPF_ALU | BPF_RSH | BPF_K, shift, 0),
        step(BPF_ALU | BPF_AND | BPF_K, mask, 0),
    ];
    program.extend(
        routes.flat_map(|(key, place)| [step(BPF_JMP | BPF_JEQ | BPF_K, key, 1), step(BPF_RET | BPF_K, place, 0)]),
    );
    program.push(step(BPF_RET | BPF_K, 0, 0));
    let program = libc::sock_fprog { len: program.len() as u16, filter: program.as_mut_ptr() };
    set_option(group, libc::SOL_SOCKET, libc::SO_ATTACH_REUSEPORT_CBPF, program)
}

/// Joins or leaves a multicast group on one interface. Every socket on the port then hears it: if only one did, recent
/// kernels would steer its datagrams like any other.
pub fn set_membership(socket: impl AsFd, group: IpAddr, interface: u32, member: bool) -> io::Result<()> {
    let any = &Ipv4Addr::UNSPECIFIED;
    Ok(match (group, member) {
        (IpAddr::V4(group), true) => sockopt::set_ip_add_membership_with_ifindex(socket, &group, any, interface),
        (IpAddr::V4(group), false) => sockopt::set_ip_drop_membership_with_ifindex(socket, &group, any, interface),
        (IpAddr::V6(group), true) => sockopt::set_ipv6_add_membership(socket, &group, interface),
        (IpAddr::V6(group), false) => sockopt::set_ipv6_drop_membership(socket, &group, interface),
    }?)
}

/// A socket for sending from one address.
///
/// It stays unconnected and never fragments, which is what makes IPv4 identifications predictable: the datagrams of one
/// run get 0, 1, 2 and so on.
pub struct SendSocket {
    socket: crate::Descriptor,
    interface: u32,
    pub address: SocketAddr,
}

impl SendSocket {
    pub fn new(source: IpAddr, interface: u32) -> io::Result<Self> {
        let socket = socket(if source.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 })?;
        if source.is_ipv4() {
            set_option(&socket, libc::IPPROTO_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_DO)?;
            sockopt::set_ip_multicast_loop(&socket, false)?;
        } else {
            set_option(&socket, libc::IPPROTO_IPV6, libc::IPV6_DONTFRAG, 1)?;
            sockopt::set_ipv6_multicast_loop(&socket, false)?;
            sockopt::set_ipv6_multicast_if(&socket, interface)?;
        }
        sockopt::set_socket_recv_buffer_size(&socket, 0)?;
        sockopt::set_socket_send_buffer_size(&socket, SOCKET_BUFFER_BYTES)?;
        // A blocking send paces the sender to its interface. The timeout is for a neighbour that never answers.
        sockopt::set_socket_timeout(&socket, sockopt::Timeout::Send, Some(Duration::from_millis(10)))?;
        rustix::net::bind(&socket, &scoped(SocketAddr::new(source, 0), interface))?;
        let address = rustix::net::getsockname(&socket)?.try_into()?;
        Ok(Self { socket: socket.into(), interface, address })
    }

    /// Sends `run` as datagrams of `each` bytes, the last perhaps shorter.
    pub fn send(&self, to: SocketAddr, run: &[u8], each: usize) -> io::Result<()> {
        #[repr(C)]
        struct GsoControl(libc::cmsghdr, u16);
        let to = scoped(to, self.interface).as_any();
        let mut piece = libc::iovec { iov_base: run.as_ptr().cast_mut().cast(), iov_len: run.len() };
        // SAFETY: all zeroes is valid for both headers, and everything that the message points at outlives the call. The
        // raw system call, as libc's is a cancellation point.
        unsafe {
            let (mut message, mut control): (libc::msghdr, _) = (mem::zeroed(), GsoControl(mem::zeroed(), each as u16));
            (message.msg_name, message.msg_namelen) = (to.as_ptr().cast_mut().cast(), to.addr_len());
            (message.msg_iov, message.msg_iovlen) = (&raw mut piece, 1);
            if run.len() > each {
                (control.0.cmsg_len, control.0.cmsg_level, control.0.cmsg_type) =
                    (libc::CMSG_LEN(2) as _, libc::IPPROTO_UDP, libc::UDP_SEGMENT);
                (message.msg_control, message.msg_controllen) =
                    ((&raw mut control).cast(), size_of::<GsoControl>() as _);
            }
            if libc::syscall(libc::SYS_sendmsg, self.socket.unverified().as_raw_fd(), &raw const message, 0) < 0 {
                return Err(io::Error::last_os_error());
            }
        }
        Ok(())
    }
}

/// A link-local address means nothing without its interface.
fn scoped(address: SocketAddr, interface: u32) -> SocketAddr {
    match address {
        SocketAddr::V6(address) => SocketAddrV6::new(*address.ip(), address.port(), 0, interface).into(),
        address => address,
    }
}

/// Datagrams that arrived together from one sender.
#[derive(Clone, Copy, Debug)]
pub struct DatagramInfo {
    pub from: SocketAddr,
    pub to: IpAddr,
    length: usize,
    each: usize,
}

impl DatagramInfo {
    /// The kernel merges only datagrams whose checksums it has verified.
    pub fn is_merged(&self) -> bool {
        self.length > self.each
    }
}

#[repr(C)]
struct MessageBuffers {
    from: libc::sockaddr_in6,
    control: [u64; 12],
    piece: libc::iovec,
}

/// Room for what one system call receives.
pub struct ReceiveBatch {
    bytes: Vec<u8>,
    arrived: Vec<DatagramInfo>,
}

impl Default for ReceiveBatch {
    fn default() -> Self {
        Self { bytes: vec![0; RUNS_PER_CALL * BUFFER_BYTES], arrived: Vec::with_capacity(RUNS_PER_CALL) }
    }
}

impl ReceiveBatch {
    /// Takes what is waiting, without blocking. Returns whether there was anything.
    pub fn fill(&mut self, socket: BorrowedFd<'_>) -> bool {
        // After an idle call, more than one datagram is unlikely, and asking for more would delay it by a second look
        // at the socket.
        match self.arrived[..] {
            [] => self.fill_with::<1>(socket),
            _ => self.fill_with::<RUNS_PER_CALL>(socket),
        }
        !self.arrived.is_empty()
    }

    fn fill_with<const RUNS: usize>(&mut self, socket: BorrowedFd<'_>) {
        self.arrived.clear();
        // SAFETY: all zeroes is valid for these structures. Each message points at its own buffers, which
        // outlive the call, and the kernel's lengths bound what is read back.
        unsafe {
            let mut all_buffers: [MessageBuffers; RUNS] = mem::zeroed();
            let mut messages: [libc::mmsghdr; RUNS] = mem::zeroed();
            for ((message, buffers), buffer) in
                messages.iter_mut().zip(&mut all_buffers).zip(self.bytes.chunks_mut(BUFFER_BYTES))
            {
                let header = &mut message.msg_hdr;
                buffers.piece = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
                (header.msg_name, header.msg_namelen) =
                    ((&raw mut buffers.from).cast(), size_of::<libc::sockaddr_in6>() as _);
                (header.msg_control, header.msg_controllen) =
                    ((&raw mut buffers.control).cast(), size_of_val(&buffers.control) as _);
                (header.msg_iov, header.msg_iovlen) = (&raw mut buffers.piece, 1);
            }
            let (socket, flags) = (socket.as_raw_fd(), libc::MSG_DONTWAIT);
            let count = if let [only] = &mut messages[..] {
                let length = libc::syscall(libc::SYS_recvmsg, socket, &raw mut only.msg_hdr, flags);
                only.msg_len = length as _;
                (length >= 0).into()
            } else {
                libc::syscall(libc::SYS_recvmmsg, socket, messages.as_mut_ptr(), RUNS, flags, ptr::null::<()>())
            };
            self.arrived.extend(messages.iter().take(count.max(0) as usize).map(|message| describe(message)));
        }
    }

    pub fn datagrams(&self) -> impl Iterator<Item = (&DatagramInfo, &[u8])> {
        let runs = self.arrived.iter().zip(self.bytes.chunks(BUFFER_BYTES));
        runs.flat_map(|(arrived, buffer)| {
            buffer[..arrived.length].chunks(arrived.each.max(1)).map(move |datagram| (arrived, datagram))
        })
    }
}

/// # Safety
/// The kernel has just filled in the message, whose name has room for either family.
unsafe fn describe(message: &libc::mmsghdr) -> DatagramInfo {
    let (header, length) = (&message.msg_hdr, message.msg_len as usize);
    // SAFETY: the family and each control message's type say what lies there.
    unsafe {
        let name = header.msg_name.cast::<libc::sockaddr_in6>().read();
        let from = match c_int::from(name.sin6_family) {
            libc::AF_INET6 => Ipv6Addr::from(name.sin6_addr.s6_addr).to_canonical(),
            _ => header.msg_name.cast::<libc::sockaddr_in>().read().sin_addr.s_addr.to_ne_bytes().into(),
        };
        let mut arrived = DatagramInfo {
            from: SocketAddr::new(from, u16::from_be(name.sin6_port)),
            to: Ipv4Addr::UNSPECIFIED.into(),
            length,
            each: length,
        };
        let mut next = libc::CMSG_FIRSTHDR(header);
        while let Some(control) = next.as_ref() {
            let data = libc::CMSG_DATA(control);
            match (control.cmsg_level, control.cmsg_type) {
                (libc::IPPROTO_UDP, libc::UDP_GRO) => arrived.each = data.cast::<c_int>().read() as usize,
                (libc::IPPROTO_IPV6, libc::IPV6_PKTINFO) => {
                    arrived.to = Ipv6Addr::from(data.cast::<[u8; 16]>().read()).to_canonical()
                }
                (libc::IPPROTO_IP, libc::IP_PKTINFO) => {
                    arrived.to = data.cast::<libc::in_pktinfo>().read().ipi_addr.s_addr.to_ne_bytes().into()
                }
                _ => {}
            }
            next = libc::CMSG_NXTHDR(header, control);
        }
        arrived
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_reaches_the_socket_that_its_first_word_names() {
        let first = listen(0, true).unwrap();
        let port = SocketAddr::try_from(rustix::net::getsockname(&first).unwrap()).unwrap().port();
        let second = listen(port, true).unwrap();
        steer(&first, 0, 24, 0xff, [(7, 1)].into_iter()).unwrap();
        let send_socket = SendSocket::new(Ipv4Addr::LOCALHOST.into(), 1).unwrap();
        for (byte, socket) in [(7, &second), (9, &first)] {
            send_socket.send((Ipv4Addr::LOCALHOST, port).into(), &[byte; 25], 10).unwrap();
            let mut waiting = [rustix::event::PollFd::new(socket, rustix::event::PollFlags::IN)];
            rustix::event::poll(&mut waiting, Duration::from_secs(10).try_into().ok().as_ref()).unwrap();
            let mut batch = ReceiveBatch::default();
            assert!(batch.fill(socket.as_fd()));
            let seen: Vec<_> =
                batch.datagrams().map(|(arrived, datagram)| (arrived.from, arrived.to, datagram.len())).collect();
            assert_eq!(seen, [10, 10, 5].map(|length| (send_socket.address, Ipv4Addr::LOCALHOST.into(), length)));
        }
    }
}
