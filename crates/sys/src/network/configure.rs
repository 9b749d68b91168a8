//! Changes a network namespace, which needs `CAP_NET_ADMIN` there.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use netlink_packet_core::{DefaultNla, ErrorBuffer, NLM_F_ACK, NLM_F_CREATE, NLM_F_REPLACE, NetlinkBuffer};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::RecvFlags;
use zerocopy::IntoBytes;

use super::{IfAddrMsg, IfInfoMsg, NdMsg, RtMsg, address_attribute, family_of, join, send, socket};

const VETH_INFO_PEER: u16 = 1;
const IFLA_BR_MCAST_SNOOPING: u16 = 23;

/// A new interface.
pub struct End {
    pub index: u32,
    pub name: String,
    pub mtu: u32,
}

impl End {
    fn describe(&self, flags: i32, more: impl IntoIterator<Item = DefaultNla>) -> Vec<u8> {
        let own =
            [DefaultNla::new(libc::IFLA_IFNAME, format!("{}\0", self.name).into()), number(libc::IFLA_MTU, self.mtu)];
        let header = IfInfoMsg { index: self.index, flags, change: flags as u32, ..IfInfoMsg::default() };
        join(header.as_bytes(), &Vec::from_iter(own.into_iter().chain(more)))
    }
}

fn number(kind: u16, value: u32) -> DefaultNla {
    DefaultNla::new(kind, value.to_ne_bytes().into())
}

fn link_kind(kind: &str, data: DefaultNla) -> DefaultNla {
    let parts =
        [DefaultNla::new(libc::IFLA_INFO_KIND, kind.into()), DefaultNla::new(libc::IFLA_INFO_DATA, join(&[], &[data]))];
    DefaultNla::new(libc::IFLA_LINKINFO, join(&[], &parts))
}

/// It acts on the namespace of the thread that made it, whichever uses it. Only one thread may at a time.
pub struct Configuration(OwnedFd);

impl Configuration {
    pub fn open() -> io::Result<Self> {
        Ok(Self(socket()?))
    }

    fn change(&self, kind: u16, flags: u16, body: &[u8]) -> io::Result<()> {
        send(self.0.as_fd(), kind, NLM_F_ACK | flags, body)?;
        let mut answer = [0; 1024];
        let (length, _) = retry_on_intr(|| rustix::net::recv(&self.0, &mut answer, RecvFlags::empty()))?;
        let message = NetlinkBuffer::new_checked(&answer[..length]).or(Err(Errno::PROTO))?;
        let code = ErrorBuffer::new_checked(message.payload()).or(Err(Errno::PROTO))?.code();
        code.map_or(Ok(()), |code| Err(io::Error::from_raw_os_error(-code.get())))
    }

    /// It floods multicast, as nothing on it would ask who has joined.
    pub fn add_bridge(&self, bridge: &End) -> io::Result<()> {
        let kind = link_kind("bridge", DefaultNla::new(IFLA_BR_MCAST_SNOOPING, vec![0]));
        self.change(libc::RTM_NEWLINK, NLM_F_CREATE, &bridge.describe(libc::IFF_UP, [kind]))
    }

    /// Adds a veth pair with one end on a bridge. The other is down, and in another namespace.
    pub fn add_veth(
        &self,
        bridge: u32,
        near: &End,
        far: &End,
        mac: [u8; 6],
        namespace: BorrowedFd<'_>,
    ) -> io::Result<()> {
        let place = [
            DefaultNla::new(libc::IFLA_ADDRESS, mac.into()),
            number(libc::IFLA_NET_NS_FD, namespace.as_raw_fd() as u32),
        ];
        let kind = link_kind("veth", DefaultNla::new(VETH_INFO_PEER, far.describe(0, place)));
        self.change(
            libc::RTM_NEWLINK,
            NLM_F_CREATE,
            &near.describe(libc::IFF_UP, [kind, number(libc::IFLA_MASTER, bridge)]),
        )
    }

    pub fn set_up(&self, index: u32) -> io::Result<()> {
        let header = IfInfoMsg { index, flags: libc::IFF_UP, change: libc::IFF_UP as u32, ..IfInfoMsg::default() };
        self.change(libc::RTM_SETLINK, 0, header.as_bytes())
    }

    pub fn add_address(&self, index: u32, ip: IpAddr, prefix_bits: u8) -> io::Result<()> {
        let header = IfAddrMsg { family: family_of(ip), prefix_bits, index, ..IfAddrMsg::default() };
        self.change(
            libc::RTM_NEWADDR,
            NLM_F_CREATE,
            &join(header.as_bytes(), &[address_attribute(libc::IFA_LOCAL, ip)]),
        )
    }

    /// Has every IPv4 address count as being on this link.
    pub fn add_default_route(&self, index: u32) -> io::Result<()> {
        let header = RtMsg {
            family: libc::AF_INET as u8,
            table: libc::RT_TABLE_MAIN,
            protocol: libc::RTPROT_BOOT,
            scope: libc::RT_SCOPE_LINK,
            kind: libc::RTN_UNICAST,
            ..RtMsg::default()
        };
        self.change(libc::RTM_NEWROUTE, NLM_F_CREATE, &join(header.as_bytes(), &[number(libc::RTA_OIF, index)]))
    }

    /// Neither ARP nor time changes the entry.
    pub fn set_neighbour(&self, index: u32, ip: IpAddr, mac: [u8; 6]) -> io::Result<()> {
        let header = NdMsg { family: family_of(ip), index, state: libc::NUD_PERMANENT, ..NdMsg::default() };
        let attributes = [address_attribute(libc::NDA_DST, ip), DefaultNla::new(libc::NDA_LLADDR, mac.into())];
        self.change(libc::RTM_NEWNEIGH, NLM_F_CREATE | NLM_F_REPLACE, &join(header.as_bytes(), &attributes))
    }
}
