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

/// Binds a port on one address, or else on every address of both families. Sockets that are `shared` form a group.
pub fn listen(address: Option<IpAddr>, port: u16, shared: bool) -> io::Result<OwnedFd> {
    let (socket, address) = match socket(AddressFamily::INET6) {
        Ok(socket) => {
            sockopt::set_ipv6_v6only(&socket, false)?;
            set_option(&socket, libc::IPPROTO_IPV6, libc::IPV6_RECVPKTINFO, 1)?;
            set_option(&socket, libc::IPPROTO_IPV6, libc::IPV6_RECVTCLASS, 1)?;
            // Some sandboxes lack this option. Datagrams then show no flow label.
            let _ = set_option(&socket, libc::IPPROTO_IPV6, libc::IPV6_FLOWINFO, 1);
            (
                socket,
                match address {
                    Some(IpAddr::V4(ip)) => ip.to_ipv6_mapped().into(),
                    address => address.unwrap_or(Ipv6Addr::UNSPECIFIED.into()),
                },
            )
        }
        Err(Errno::AFNOSUPPORT) => {
            let socket = socket(AddressFamily::INET)?;
            set_option(&socket, libc::IPPROTO_IP, libc::IP_PKTINFO, 1)?;
            (socket, address.unwrap_or(Ipv4Addr::UNSPECIFIED.into()))
        }
        Err(error) => return Err(error.into()),
    };
    set_option(&socket, libc::IPPROTO_IP, libc::IP_RECVTOS, 1)?;
    sockopt::set_socket_reuseport(&socket, shared)?;
    // See `set_membership`. This is the default everywhere but for IPv4 groups on an IPv6 socket.
    set_option(&socket, libc::IPPROTO_IP, libc::IP_MULTICAST_ALL, 1)?;
    sockopt::set_socket_recv_buffer_size(&socket, SOCKET_BUFFER_BYTES)?;
    // GRO is only an optimisation, so a kernel without it is fine.
    let _ = set_option(&socket, libc::IPPROTO_UDP, libc::UDP_GRO, 1);
    rustix::net::bind(&socket, &SocketAddr::new(address, port))?;
    Ok(socket)
}

/// Says whether arrivals show their hop limit. A socket or a sandbox that lacks either option shows none for that family.
pub fn set_hop_limits_shown(socket: impl AsFd, are_shown: bool) {
    for (level, name) in [(libc::IPPROTO_IP, libc::IP_RECVTTL), (libc::IPPROTO_IPV6, libc::IPV6_RECVHOPLIMIT)] {
        let _ = set_option(&socket, level, name, c_int::from(are_shown));
    }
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

/// What the routing table says of a destination.
#[derive(Clone, Copy, Debug)]
pub struct Route {
    pub source: IpAddr,
    pub mtu: Option<u32>,
}

impl Route {
    /// Asks by connecting a UDP socket, which sends nothing. `interface` is the scope of link-local addresses.
    pub fn find(source: Option<IpAddr>, to: SocketAddr, interface: u32) -> io::Result<Self> {
        let socket = socket(if to.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 })?;
        if let Some(source) = source {
            rustix::net::bind(&socket, &scoped(SocketAddr::new(source, 0), interface))?;
        }
        rustix::net::connect(&socket, &scoped(to, interface))?;
        let mtu = if to.is_ipv4() { sockopt::ip_mtu(&socket) } else { sockopt::ipv6_mtu(&socket) };
        Ok(Self { source: SocketAddr::try_from(rustix::net::getsockname(&socket)?)?.ip(), mtu: mtu.ok() })
    }
}

/// The fields of an IP header that a sender chooses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct IpFields {
    /// The DSCP, above the two bits of ECN.
    pub traffic_class: u8,
    /// IPv6 only.
    pub flow_label: u32,
    /// Absent where the system chooses it, and on arrival unless [`set_hop_limits_shown`] has asked for it.
    pub hop_limit: Option<u8>,
}

impl IpFields {
    const ECN: u8 = 0b11;
    const ECT_0: u8 = 0b10;
    const FLOW_LABEL: u32 = 0xf_ffff;

    /// The ECN bits of `traffic_class` are replaced, as they belong to the transport.
    pub fn new(traffic_class: u8, flow_label: u32, is_ecn_capable: bool) -> Self {
        let ecn = if is_ecn_capable { Self::ECT_0 } else { 0 };
        Self {
            traffic_class: traffic_class & !Self::ECN | ecn,
            flow_label: flow_label & Self::FLOW_LABEL,
            hop_limit: None,
        }
    }

    /// Whether a router has marked the packet in place of dropping it.
    pub fn met_congestion(self) -> bool {
        self.traffic_class & Self::ECN == Self::ECN
    }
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
    pub fn send(&self, to: SocketAddr, fields: IpFields, run: &[u8], each: usize) -> io::Result<()> {
        /// A control message whose value has at most four bytes.
        #[repr(C)]
        struct Control(libc::cmsghdr, [u8; 4]);
        let mut controls = arrayvec::ArrayVec::<Control, 4>::new();
        let mut add = |level, kind, value: &[u8]| {
            // SAFETY: all zeroes is a valid header, and `CMSG_LEN` only computes.
            let (mut control, length) = unsafe { (Control(mem::zeroed(), [0; 4]), libc::CMSG_LEN(value.len() as _)) };
            (control.0.cmsg_len, control.0.cmsg_level, control.0.cmsg_type) = (length as _, level, kind);
            control.1[..value.len()].copy_from_slice(value);
            controls.push(control);
        };
        if run.len() > each {
            add(libc::IPPROTO_UDP, libc::UDP_SEGMENT, &(each as u16).to_ne_bytes());
        }
        if fields.traffic_class != 0 {
            let (level, kind) =
                if to.is_ipv4() { (libc::IPPROTO_IP, libc::IP_TOS) } else { (libc::IPPROTO_IPV6, libc::IPV6_TCLASS) };
            add(level, kind, &c_int::from(fields.traffic_class).to_ne_bytes());
        }
        if let Some(hops) = fields.hop_limit {
            let (level, kind) =
                if to.is_ipv4() { (libc::IPPROTO_IP, libc::IP_TTL) } else { (libc::IPPROTO_IPV6, libc::IPV6_HOPLIMIT) };
            add(level, kind, &c_int::from(hops).to_ne_bytes());
        }
        let has_label = to.is_ipv6() && fields.flow_label != 0;
        if has_label {
            add(libc::IPPROTO_IPV6, libc::IPV6_FLOWINFO, &fields.flow_label.to_be_bytes());
        }
        let name = scoped(to, self.interface).as_any();
        let mut piece = libc::iovec { iov_base: run.as_ptr().cast_mut().cast(), iov_len: run.len() };
        // SAFETY: all zeroes is a valid header, and everything that the message points at outlives the call. The raw
        // system call, as libc's is a cancellation point.
        let sent = unsafe {
            let mut message: libc::msghdr = mem::zeroed();
            (message.msg_name, message.msg_namelen) = (name.as_ptr().cast_mut().cast(), name.addr_len());
            (message.msg_iov, message.msg_iovlen) = (&raw mut piece, 1);
            (message.msg_controllen, message.msg_control) =
                (size_of_val(&controls[..]) as _, controls.as_mut_ptr().cast());
            libc::syscall(libc::SYS_sendmsg, self.socket.unverified().as_raw_fd(), &raw const message, 0)
        };
        match (sent < 0).then(io::Error::last_os_error) {
            // Once any program of the host leases a flow label exclusively, the kernel refuses those that have no lease.
            Some(error) if has_label && error.raw_os_error() == Some(libc::EINVAL) => {
                self.send(to, IpFields { flow_label: 0, ..fields }, run, each)
            }
            error => error.map_or(Ok(()), Err),
        }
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
    pub fields: IpFields,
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
    control: [u64; 20],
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
            fields: IpFields::default(),
            length,
            each: length,
        };
        let mut next = libc::CMSG_FIRSTHDR(header);
        while let Some(control) = next.as_ref() {
            let data = libc::CMSG_DATA(control);
            match (control.cmsg_level, control.cmsg_type) {
                (libc::IPPROTO_UDP, libc::UDP_GRO) => arrived.each = data.cast::<c_int>().read() as usize,
                (libc::IPPROTO_IP, libc::IP_TOS) => arrived.fields.traffic_class = data.read(),
                (libc::IPPROTO_IP, libc::IP_TTL) | (libc::IPPROTO_IPV6, libc::IPV6_HOPLIMIT) => {
                    arrived.fields.hop_limit = Some(data.cast::<c_int>().read() as u8)
                }
                (libc::IPPROTO_IPV6, libc::IPV6_TCLASS) => {
                    arrived.fields.traffic_class = data.cast::<c_int>().read() as u8
                }
                (libc::IPPROTO_IPV6, libc::IPV6_FLOWINFO) => {
                    arrived.fields.flow_label = u32::from_be(data.cast::<u32>().read()) & IpFields::FLOW_LABEL
                }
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
        let first = listen(None, 0, true).unwrap();
        let port = SocketAddr::try_from(rustix::net::getsockname(&first).unwrap()).unwrap().port();
        let second = listen(None, port, true).unwrap();
        steer(&first, 0, 24, 0xff, [(7, 1)].into_iter()).unwrap();
        let send_socket = SendSocket::new(Ipv4Addr::LOCALHOST.into(), 1).unwrap();
        for (byte, socket) in [(7, &second), (9, &first)] {
            send_socket.send((Ipv4Addr::LOCALHOST, port).into(), IpFields::default(), &[byte; 25], 10).unwrap();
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
