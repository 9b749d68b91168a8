//! What the provider offers, given what a program asks for: the choices of an `fi_info`, apart from its sizes.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use engine::{Port, Settings};

use crate::flags::*;
use crate::limits::MAX_CONTEXTS;
use crate::{Error, Result};

const PRIMARY: u64 = MSG | TAGGED | RMA | ATOMIC | DIRECTED_RECV;
/// These change what operations cost or what addresses mean, so they are given only when asked for.
const ON_REQUEST: u64 = RMA_EVENT | NAMED_RX_CTX;
const MESSAGE_DIRECTIONS: u64 = SEND | RECV;
const MEMORY_DIRECTIONS: u64 = READ | WRITE | REMOTE_READ | REMOTE_WRITE;
const SECONDARY: u64 = MULTI_RECV | SOURCE | FENCE | LOCAL_COMM | REMOTE_COMM | REMOTE_CQ_DATA;
/// The provider needs none of these, and uses each that the program allows. The first two save work on each access.
const MR_PREFERRED: u32 = MR_PROV_KEY | MR_ALLOCATED | MR_VIRT_ADDR;

pub(crate) const TRANSMIT_FLAGS: u64 =
    COMPLETION | INJECT | INJECT_COMPLETE | TRANSMIT_COMPLETE | DELIVERY_COMPLETE | MATCH_COMPLETE;
pub(crate) const RECEIVE_FLAGS: u64 = COMPLETION | MULTI_RECV;

/// The version of libfabric's interface that a program was written for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u32);

impl Version {
    /// Releases of one major version only add fields at the ends of structures, where zero offers nothing.
    pub const NEWEST: Self = Self::new(2, 0xff);

    pub const fn new(major: u32, minor: u32) -> Self {
        Self(major << 16 | minor)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EndpointKind {
    Connectionless,
    Connected,
}

/// The hint that the provider cannot meet, in the words of `fi_info`.
pub type Declined = String;

/// As hints, zero and `None` leave the choice to the provider.
#[derive(Clone, Debug, Default)]
pub struct Terms {
    /// `enum fi_ep_type`.
    pub endpoint_type: u32,
    pub caps: u64,
    /// How many transmit and receive contexts an endpoint has, or `FI_SHARED_CONTEXT`.
    pub contexts: [usize; 2],
    pub order: u64,
    pub transmit_flags: u64,
    pub receive_flags: u64,
    pub tag_format: u64,
    pub mr_mode: u32,
    pub threading: u32,
    pub control_progress: u32,
    pub data_progress: u32,
    pub resource_management: u32,
    pub av_type: u32,
    pub address_format: u32,
    pub source: Option<SocketAddr>,
    pub destination: Option<SocketAddr>,
}

/// Adds the directions that a capability stands for when none is named.
pub(crate) fn with_directions(caps: u64) -> u64 {
    let implied = |kinds, directions| if caps & kinds != 0 && caps & directions == 0 { directions } else { 0 };
    caps | implied(MSG | TAGGED, MESSAGE_DIRECTIONS) | implied(RMA | ATOMIC, MEMORY_DIRECTIONS)
}

/// The address by which peers reach an endpoint that was given none, or the wildcard.
pub(crate) fn own_address(settings: &Settings, ipv6: bool) -> IpAddr {
    let loopback = if ipv6 { Ipv6Addr::LOCALHOST.into() } else { Ipv4Addr::LOCALHOST.into() };
    let suits = |ip: &IpAddr| match ip {
        IpAddr::V4(_) => !ipv6,
        IpAddr::V6(ip) => ipv6 && !ip.is_unicast_link_local(),
    };
    Port::discover().ips().into_iter().find(suits).filter(|_| !settings.local_only).unwrap_or(loopback)
}

impl Terms {
    pub const TRANSMIT_CAPS: u64 = MSG | TAGGED | RMA | ATOMIC | SEND | READ | WRITE | FENCE | NAMED_RX_CTX;
    pub const RECEIVE_CAPS: u64 = PRIMARY | RECV | REMOTE_READ | REMOTE_WRITE | MULTI_RECV | SOURCE | RMA_EVENT;
    pub const DOMAIN_CAPS: u64 = LOCAL_COMM | REMOTE_COMM;
    /// A write may pass a read, as on a card. Nothing waits for an earlier long message, which its receiver reads.
    pub const ORDER: u64 = ORDER_SAS
        | ORDER_SAW
        | ORDER_RAR
        | ORDER_RAW
        | ORDER_WAW
        | ORDER_RMA_RAR
        | ORDER_RMA_RAW
        | ORDER_RMA_WAW
        | ORDER_ATOMIC_RAR
        | ORDER_ATOMIC_RAW
        | ORDER_ATOMIC_WAR
        | ORDER_ATOMIC_WAW;

    /// For a program that gives no hints at all.
    pub fn anything() -> Self {
        Self { mr_mode: MR_PREFERRED, ..Self::default() }
    }

    /// For each type of endpoint that the hints allow, best first, the offer or why there is none.
    pub fn offers(&self, version: Version) -> Result<Vec<Result<Self, Declined>>> {
        let (settings, types) = (Settings::from_environment()?, [EP_RDM, EP_MSG, EP_DGRAM]);
        Ok(match self.endpoint_type {
            0 => types.iter().map(|&offered| self.offer(offered, version, &settings)).collect(),
            asked if types.contains(&asked) => vec![self.offer(asked, version, &settings)],
            asked => vec![Err(format!("ep_attr->type {asked}"))],
        })
    }

    fn offer(&self, endpoint_type: u32, version: Version, settings: &Settings) -> Result<Self, Declined> {
        let (lacking, most_contexts) = match endpoint_type {
            EP_MSG => (DIRECTED_RECV | SOURCE | NAMED_RX_CTX, 1),
            EP_DGRAM => (RMA | ATOMIC | MEMORY_DIRECTIONS | RMA_EVENT, MAX_CONTEXTS),
            _ => (0, MAX_CONTEXTS),
        };
        let possible = (PRIMARY | MESSAGE_DIRECTIONS | MEMORY_DIRECTIONS | SECONDARY | ON_REQUEST) & !lacking;
        for (name, unmet) in [
            ("caps", self.caps & !possible),
            ("msg_order", self.order & !Self::ORDER),
            ("tx_attr->op_flags", self.transmit_flags & !TRANSMIT_FLAGS),
            ("rx_attr->op_flags", self.receive_flags & !RECEIVE_FLAGS),
        ] {
            if unmet != 0 {
                return Err(format!("{name} {unmet:#x}"));
            }
        }
        for (name, count) in ["tx_ctx_cnt", "rx_ctx_cnt"].into_iter().zip(self.contexts) {
            if count > most_contexts && count != SHARED_CONTEXT {
                return Err(format!("ep_attr->{name} {count}, above the limit of {most_contexts}"));
            }
        }
        let kinds = match self.caps & PRIMARY {
            0 => PRIMARY,
            DIRECTED_RECV => MSG | TAGGED,
            _ => 0,
        };
        let caps = with_directions((self.caps | kinds | SECONDARY) & possible);
        let or = |asked, default| if asked == 0 { default } else { asked };
        let (source, address_format) = self
            .choose_source(settings)
            .ok_or("addr_format, src_addr or dest_addr, which do not suit each other or this host")?;
        Ok(Self {
            contexts: self.contexts.map(|count| count.max(1)),
            endpoint_type,
            caps,
            order: Self::ORDER,
            tag_format: if self.tag_format == 0 { 0xaaaa_aaaa_aaaa_aaaa } else { self.tag_format },
            mr_mode: match self.mr_mode {
                MR_BASIC | MR_SCALABLE => self.mr_mode,
                0 if version < Version::new(1, 5) => MR_BASIC,
                mode if caps & (RMA | ATOMIC) != 0 => mode & MR_PREFERRED,
                _ => 0,
            },
            // What the provider always does serves a program that asks for less.
            threading: or(self.threading, THREAD_SAFE),
            control_progress: or(self.control_progress, PROGRESS_AUTO),
            data_progress: or(self.data_progress, PROGRESS_AUTO),
            resource_management: or(self.resource_management, RM_ENABLED),
            // `FI_AV_UNSPEC` says that either type may be opened.
            av_type: self.av_type,
            address_format,
            source: Some(source),
            ..*self
        })
    }

    /// `None` if the addresses and their format do not go together, or cannot be had on this host.
    fn choose_source(&self, settings: &Settings) -> Option<(SocketAddr, u32)> {
        let ipv6 = match self.address_format {
            0 | SOCKADDR | SOCKADDR_IP => self.source.or(self.destination).is_some_and(|address| address.is_ipv6()),
            SOCKADDR_IN => false,
            SOCKADDR_IN6 => true,
            _ => return None,
        };
        let source = match (self.source, self.destination) {
            (Some(source), _) => source,
            (None, Some(destination)) => (engine::cm::source_for(&Port::discover(), destination.ip()).ok()?, 0).into(),
            (None, None) => (own_address(settings, ipv6), 0).into(),
        };
        let is_here = source.ip().is_unspecified() || Port::discover().is_local(source.ip().into());
        let is_one_family = self.destination.iter().chain([&source]).all(|address| address.is_ipv6() == ipv6);
        (is_here && is_one_family).then_some((source, if ipv6 { SOCKADDR_IN6 } else { SOCKADDR_IN }))
    }

    pub(crate) fn kind(&self) -> Result<EndpointKind> {
        match self.endpoint_type {
            EP_RDM | EP_DGRAM => Ok(EndpointKind::Connectionless),
            EP_MSG => Ok(EndpointKind::Connected),
            _ => Err(Error::Unsupported("endpoints other than FI_EP_RDM, FI_EP_MSG and FI_EP_DGRAM")),
        }
    }

    /// Where an endpoint on these terms binds.
    pub(crate) fn source_or_default(&self, settings: &Settings) -> SocketAddr {
        self.source.unwrap_or_else(|| (own_address(settings, self.address_format == SOCKADDR_IN6), 0).into())
    }
}
