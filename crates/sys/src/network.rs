//! The interfaces, addresses, routes and neighbours of the calling thread's network namespace, through rtnetlink.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use netlink_packet_core::{
    Emitable, ErrorBuffer, NLM_F_ACK, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NLMSG_NOOP,
    NetlinkBuffer, NetlinkHeader, NlasIterator, Parseable,
};
use netlink_packet_route::AddressFamily as Family;
use netlink_packet_route::address::{AddressAttribute, AddressMessage};
use netlink_packet_route::link::{LinkFlags, LinkHeader};
use netlink_packet_route::neighbour::{NeighbourAddress, NeighbourAttribute, NeighbourMessage, NeighbourState};
use netlink_packet_route::route::{RouteAddress, RouteAttribute, RouteMessage, RouteVia};
use procfs_core::FromRead;
use procfs_core::net::RouteEntries;
use rustix::io::{Errno, retry_on_intr};
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

use crate::ParentOnly;

/// The kernel puts no more than this in one datagram of a dump.
const BUFFER_BYTES: usize = 32 << 10;
/// A dump that a change has interrupted may lack entries, so it is repeated.
const DUMP_ATTEMPTS: usize = 8;

#[derive(Clone, Debug, Default)]
pub struct Interface {
    pub index: u32,
    pub name: String,
    pub mtu: u32,
    pub mac: [u8; 6],
    pub is_up: bool,
    pub has_carrier: bool,
    pub is_loopback: bool,
    /// Whether a next hop must answer ARP or neighbour discovery before packets reach it.
    pub resolves_neighbours: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Network {
    pub interfaces: Vec<Interface>,
    /// Each with its interface's index.
    pub addresses: Vec<(IpAddr, u32)>,
    /// The name of the interface that has the IPv4 default route.
    pub default_interface: Option<String>,
}

impl Network {
    pub fn read() -> io::Result<Self> {
        let routes = || RouteEntries::from_file("/proc/thread-self/net/route").map_or(Vec::new(), |routes| routes.0);
        let default_interface = crate::with_enough_stack(routes)
            .into_iter()
            .find(|route| route.destination.is_unspecified())
            .map(|route| route.iface);
        Ok(Self {
            interfaces: dump(libc::RTM_GETLINK, &LinkHeader::default(), parse_interface)?,
            addresses: dump(libc::RTM_GETADDR, &AddressMessage::default(), parse_address)?,
            default_interface,
        })
    }

    pub fn interface(&self, index: u32) -> Option<&Interface> {
        self.interfaces.iter().find(|interface| interface.index == index)
    }

    pub fn interface_of(&self, ip: IpAddr) -> Option<&Interface> {
        self.interface(self.addresses.iter().find(|address| address.0 == ip)?.1)
    }
}

/// Reads only the attributes that we need, so that one which a newer kernel has changed cannot hide the interface.
fn parse_interface(payload: &[u8]) -> Option<Interface> {
    let header = LinkHeader::parse(payload).ok()?;
    let mut interface = Interface {
        index: header.index,
        is_up: header.flags.contains(LinkFlags::Up),
        has_carrier: header.flags.intersects(LinkFlags::LowerUp),
        is_loopback: header.flags.contains(LinkFlags::Loopback),
        resolves_neighbours: !header.flags.intersects(LinkFlags::Loopback | LinkFlags::Noarp | LinkFlags::Pointopoint),
        ..Interface::default()
    };
    for attribute in NlasIterator::new(payload.get(header.buffer_len()..)?).map_while(Result::ok) {
        let value = attribute.value();
        match attribute.kind() {
            libc::IFLA_IFNAME => interface.name = String::from_utf8_lossy(value).trim_end_matches('\0').into(),
            libc::IFLA_MTU => interface.mtu = u32::from_ne_bytes(value.try_into().ok()?),
            libc::IFLA_ADDRESS => interface.mac = value.try_into().unwrap_or_default(),
            _ => {}
        }
    }
    Some(interface)
}

fn parse_address(payload: &[u8]) -> Option<(IpAddr, u32)> {
    let (message, mut own) = (AddressMessage::parse(payload).ok()?, None);
    for attribute in &message.attributes {
        match *attribute {
            // On a point-to-point link `Address` is the far end, and `Local` is ours.
            AddressAttribute::Local(ip) => own = Some(ip),
            AddressAttribute::Address(ip) => own = own.or(Some(ip)),
            _ => {}
        }
    }
    Some((own?, message.header.index))
}

/// The host on the link to which a packet goes first.
#[derive(Clone, Copy, Debug)]
pub struct NextHop {
    pub ip: IpAddr,
    pub interface: u32,
}

impl NextHop {
    /// `scope` is the interface of a link-local destination.
    pub fn towards(source: IpAddr, destination: IpAddr, scope: Option<u32>) -> io::Result<Self> {
        let (mut question, bits) = (RouteMessage::default(), if destination.is_ipv4() { 32 } else { 128 });
        question.header.address_family = family_of(destination);
        (question.header.destination_prefix_length, question.header.source_prefix_length) = (bits, bits);
        question.attributes =
            vec![RouteAttribute::Destination(destination.into()), RouteAttribute::Source(source.into())];
        question.attributes.extend(scope.map(RouteAttribute::Oif));
        let routes = ask(libc::RTM_GETROUTE, 0, &question, |payload| RouteMessage::parse(payload).ok())?;
        let mut hop = Self { ip: destination, interface: 0 };
        for attribute in &routes.first().ok_or(Errno::PROTO)?.attributes {
            match *attribute {
                RouteAttribute::Oif(index) => hop.interface = index,
                RouteAttribute::Gateway(RouteAddress::Inet(ip)) => hop.ip = ip.into(),
                RouteAttribute::Gateway(RouteAddress::Inet6(ip)) | RouteAttribute::Via(RouteVia::Inet6(ip)) => {
                    hop.ip = ip.into()
                }
                _ => {}
            }
        }
        Ok(hop)
    }

    /// Whether the kernel has its hardware address. Kernels before 5.0 refuse the question.
    pub fn is_resolved(&self) -> io::Result<bool> {
        let mut question = NeighbourMessage::default();
        (question.header.family, question.header.ifindex) = (family_of(self.ip), self.interface);
        question.attributes.push(NeighbourAttribute::Destination(match self.ip {
            IpAddr::V4(ip) => NeighbourAddress::Inet(ip),
            IpAddr::V6(ip) => NeighbourAddress::Inet6(ip),
        }));
        let state = |payload: &[u8]| NeighbourMessage::parse(payload).ok().map(|entry| entry.header.state);
        match ask(libc::RTM_GETNEIGH, 0, &question, state) {
            Ok(states) => {
                Ok(!matches!(states[..], [NeighbourState::Incomplete | NeighbourState::Failed | NeighbourState::None]))
            }
            Err(Errno::NOENT) => Ok(false),
            Err(errno) => Err(errno.into()),
        }
    }
}

fn family_of(ip: IpAddr) -> Family {
    if ip.is_ipv4() { Family::Inet } else { Family::Inet6 }
}

/// Becomes readable when an interface or an address changes.
pub struct Watcher(ParentOnly);

impl Watcher {
    pub fn new() -> io::Result<Self> {
        let (socket, groups) = (socket()?, libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR);
        rustix::net::bind(&socket, &SocketAddrNetlink::new(0, groups as u32))?;
        Ok(Self(socket.into()))
    }

    /// Empties the socket, and returns whether anything has changed.
    pub fn take_changes(&self) -> io::Result<bool> {
        let (mut header, mut has_changed) = ([0; size_of::<libc::nlmsghdr>()], false);
        loop {
            match rustix::net::recv(self, &mut header, RecvFlags::DONTWAIT) {
                Ok(_) => has_changed |= NetlinkBuffer::new(&header).message_type() != NLMSG_ERROR,
                // Notifications were lost.
                Err(Errno::NOBUFS) => has_changed = true,
                Err(Errno::AGAIN) => return Ok(has_changed),
                Err(errno) => return Err(errno.into()),
            }
        }
    }

    /// Makes it readable with no change, by having the kernel acknowledge an empty request.
    pub fn wake(&self) -> io::Result<()> {
        Ok(send(self.as_fd(), NLMSG_NOOP, NLM_F_ACK, &LinkHeader::default())?)
    }
}

impl AsFd for Watcher {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn socket() -> Result<OwnedFd, Errno> {
    rustix::net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)
        .and_then(crate::above_standard_streams)
}

fn send(socket: BorrowedFd<'_>, kind: u16, flags: u16, body: &impl Emitable) -> Result<(), Errno> {
    let mut header = NetlinkHeader::default();
    let mut bytes = vec![0; header.buffer_len() + body.buffer_len()];
    (header.length, header.message_type, header.flags) = (bytes.len() as u32, kind, NLM_F_REQUEST | flags);
    header.emit(&mut bytes);
    body.emit(&mut bytes[header.buffer_len()..]);
    retry_on_intr(|| rustix::net::send(socket, &bytes, SendFlags::empty())).map(drop)
}

fn dump<T>(kind: u16, body: &impl Emitable, parse: fn(&[u8]) -> Option<T>) -> Result<Vec<T>, Errno> {
    let mut attempts = (0..DUMP_ATTEMPTS).map(|_| ask(kind, NLM_F_DUMP, body, parse));
    attempts.find(|outcome| !matches!(outcome, Err(Errno::INTR))).unwrap_or(Err(Errno::INTR))
}

/// Returns the answers that `parse` understands.
fn ask<T>(kind: u16, flags: u16, body: &impl Emitable, parse: fn(&[u8]) -> Option<T>) -> Result<Vec<T>, Errno> {
    crate::with_enough_stack(|| {
        let (socket, mut buffer, mut answers) = (socket()?, vec![0; BUFFER_BYTES], Vec::new());
        send(socket.as_fd(), kind, flags, body)?;
        loop {
            let (length, _) = retry_on_intr(|| rustix::net::recv(&socket, &mut buffer[..], RecvFlags::empty()))?;
            let mut rest = &buffer[..length];
            while !rest.is_empty() {
                let message = NetlinkBuffer::new_checked(rest).map_err(|_| Errno::PROTO)?;
                match message.message_type() {
                    _ if message.flags() & NLM_F_DUMP_INTR != 0 => return Err(Errno::INTR),
                    NLMSG_DONE => return Ok(answers),
                    NLMSG_ERROR => {
                        let code = ErrorBuffer::new_checked(message.payload()).ok().and_then(|error| error.code());
                        return Err(code.map_or(Errno::PROTO, |code| Errno::from_raw_os_error(-code.get())));
                    }
                    _ => answers.extend(parse(message.payload())),
                }
                rest = rest.get((message.length() as usize).next_multiple_of(4)..).unwrap_or_default();
            }
            if flags & NLM_F_DUMP == 0 {
                return Ok(answers);
            }
        }
    })
}
