//! The interfaces, addresses, routes and neighbours of the calling thread's network namespace, through rtnetlink.

mod configure;

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

pub use configure::{Configuration, End};
use netlink_packet_core::{
    DefaultNla, Emitable, ErrorBuffer, NLM_F_ACK, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR,
    NLMSG_NOOP, NetlinkBuffer, NetlinkHeader, NlaBuffer, NlasIterator, parse_ip, parse_u32,
};
use procfs_core::FromRead;
use procfs_core::net::RouteEntries;
use rustix::io::{Errno, retry_on_intr};
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::ParentOnly;

/// The kernel puts no more than this in one datagram of a dump.
const BUFFER_BYTES: usize = 32 << 10;
/// A dump that a change has interrupted may lack entries, so it is repeated.
const DUMP_ATTEMPTS: usize = 8;

// The fixed part of each kind of message, as rtnetlink(7) names it. Attributes follow. netlink-packet-route has these too,
// but takes a twentieth of the whole build.

#[derive(Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct IfInfoMsg {
    family: u16,
    kind: u16,
    index: u32,
    flags: i32,
    change: u32,
}

#[derive(Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct IfAddrMsg {
    family: u8,
    prefix_bits: u8,
    unused: [u8; 2],
    index: u32,
}

#[derive(Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct RtMsg {
    family: u8,
    destination_bits: u8,
    source_bits: u8,
    type_of_service: u8,
    table: u8,
    protocol: u8,
    scope: u8,
    kind: u8,
    flags: u32,
}

#[derive(Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
struct NdMsg {
    family: u8,
    padding: [u8; 3],
    index: u32,
    state: u16,
    unused: [u8; 2],
}

#[derive(Clone, Debug, Default)]
pub struct Interface {
    pub index: u32,
    pub name: String,
    pub mtu: u32,
    pub mac: [u8; 6],
    pub is_up: bool,
    pub has_carrier: bool,
    /// The kernel has acted on the carrier, so packets flow.
    pub is_running: bool,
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
            interfaces: dump(libc::RTM_GETLINK, IfInfoMsg::default().as_bytes(), parse_interface)?,
            addresses: dump(libc::RTM_GETADDR, IfAddrMsg::default().as_bytes(), parse_address)?,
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

/// Cuts a message into its fixed part and its attributes.
fn split<T: FromBytes>(payload: &[u8]) -> Option<(T, impl Iterator<Item = NlaBuffer<&[u8]>>)> {
    let (header, rest) = T::read_from_prefix(payload).ok()?;
    Some((header, NlasIterator::new(rest).map_while(Result::ok)))
}

fn join(header: &[u8], attributes: &[DefaultNla]) -> Vec<u8> {
    let mut body = [header, &vec![0; attributes.buffer_len()]].concat();
    attributes.emit(&mut body[header.len()..]);
    body
}

fn address_attribute(kind: u16, ip: IpAddr) -> DefaultNla {
    match ip {
        IpAddr::V4(ip) => DefaultNla::new(kind, ip.octets().into()),
        IpAddr::V6(ip) => DefaultNla::new(kind, ip.octets().into()),
    }
}

fn parse_interface(payload: &[u8]) -> Option<Interface> {
    let (IfInfoMsg { index, flags, .. }, attributes) = split(payload)?;
    let mut interface = Interface {
        index,
        is_up: flags & libc::IFF_UP != 0,
        has_carrier: flags & libc::IFF_LOWER_UP != 0,
        is_running: flags & libc::IFF_RUNNING != 0,
        is_loopback: flags & libc::IFF_LOOPBACK != 0,
        resolves_neighbours: flags & (libc::IFF_LOOPBACK | libc::IFF_NOARP | libc::IFF_POINTOPOINT) == 0,
        ..Interface::default()
    };
    for attribute in attributes {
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
    let ((IfAddrMsg { index, .. }, attributes), mut own) = (split(payload)?, None);
    for attribute in attributes {
        match attribute.kind() {
            // On a point-to-point link IFA_ADDRESS is the far end, and IFA_LOCAL is ours.
            libc::IFA_LOCAL => own = parse_ip(attribute.value()).ok(),
            libc::IFA_ADDRESS => own = own.or(parse_ip(attribute.value()).ok()),
            _ => {}
        }
    }
    Some((own?, index))
}

/// Returns a route's gateway, if it has one, and its interface.
fn parse_route(payload: &[u8]) -> Option<(Option<IpAddr>, u32)> {
    let (mut gateway, mut interface) = (None, 0);
    for attribute in split::<RtMsg>(payload)?.1 {
        let value = attribute.value();
        match attribute.kind() {
            libc::RTA_OIF => interface = parse_u32(value).ok()?,
            libc::RTA_GATEWAY => gateway = parse_ip(value).ok(),
            // A gateway of the other IP version follows its address family.
            libc::RTA_VIA => gateway = parse_ip(value.get(size_of::<libc::sa_family_t>()..)?).ok(),
            _ => {}
        }
    }
    Some((gateway, interface))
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
        let bits = if destination.is_ipv4() { 32 } else { 128 };
        let header =
            RtMsg { family: family_of(destination), destination_bits: bits, source_bits: bits, ..RtMsg::default() };
        let mut attributes =
            vec![address_attribute(libc::RTA_DST, destination), address_attribute(libc::RTA_SRC, source)];
        attributes.extend(scope.map(|index| DefaultNla::new(libc::RTA_OIF, index.to_ne_bytes().into())));
        let routes = ask(libc::RTM_GETROUTE, 0, &join(header.as_bytes(), &attributes), parse_route)?;
        let &(gateway, interface) = routes.first().ok_or(Errno::PROTO)?;
        Ok(Self { ip: gateway.unwrap_or(destination), interface })
    }

    /// Whether the kernel has its hardware address. Kernels before 5.0 refuse the question.
    pub fn is_resolved(&self) -> io::Result<bool> {
        let header = NdMsg { family: family_of(self.ip), index: self.interface, ..NdMsg::default() };
        let question = join(header.as_bytes(), &[address_attribute(libc::NDA_DST, self.ip)]);
        match ask(libc::RTM_GETNEIGH, 0, &question, |payload| Some(split::<NdMsg>(payload)?.0.state)) {
            Ok(states) => Ok(!matches!(states[..], [libc::NUD_INCOMPLETE | libc::NUD_FAILED | libc::NUD_NONE])),
            Err(Errno::NOENT) => Ok(false),
            Err(errno) => Err(errno.into()),
        }
    }
}

fn family_of(ip: IpAddr) -> u8 {
    (if ip.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 }) as u8
}

/// Becomes readable when an interface or an address changes.
pub struct Watcher(ParentOnly);

impl Watcher {
    pub fn new() -> io::Result<Self> {
        let (socket, groups) = (socket()?, libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR);
        rustix::net::bind(&socket, &SocketAddrNetlink::new(0, groups as u32))?;
        Ok(Self(socket.into()))
    }

    pub fn descriptor(&self) -> &crate::Descriptor {
        &self.0
    }

    /// Empties the socket, and returns whether anything has changed.
    pub fn take_changes(&self) -> io::Result<bool> {
        let (mut header, mut has_changed) = ([0; size_of::<libc::nlmsghdr>()], false);
        loop {
            match rustix::net::recv(&self.0, &mut header, RecvFlags::DONTWAIT) {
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
        Ok(send(self.0.as_fd(), NLMSG_NOOP, NLM_F_ACK, &[])?)
    }
}

fn socket() -> Result<OwnedFd, Errno> {
    rustix::net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)
        .and_then(crate::above_standard_streams)
}

fn send(socket: BorrowedFd<'_>, kind: u16, flags: u16, body: &[u8]) -> Result<(), Errno> {
    let mut header = NetlinkHeader::default();
    let mut bytes = vec![0; header.buffer_len() + body.len()];
    (header.length, header.message_type, header.flags) = (bytes.len() as u32, kind, NLM_F_REQUEST | flags);
    header.emit(&mut bytes);
    bytes[header.buffer_len()..].copy_from_slice(body);
    retry_on_intr(|| rustix::net::send(socket, &bytes, SendFlags::empty())).map(drop)
}

fn dump<T>(kind: u16, body: &[u8], parse: fn(&[u8]) -> Option<T>) -> Result<Vec<T>, Errno> {
    let mut attempts = (0..DUMP_ATTEMPTS).map(|_| ask(kind, NLM_F_DUMP, body, parse));
    attempts.find(|outcome| !matches!(outcome, Err(Errno::INTR))).unwrap_or(Err(Errno::INTR))
}

/// Returns the answers that `parse` understands.
fn ask<T>(kind: u16, flags: u16, body: &[u8], parse: fn(&[u8]) -> Option<T>) -> Result<Vec<T>, Errno> {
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
