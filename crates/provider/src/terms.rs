//! What the provider offers, given what a program asks for: the choices of an `fi_info`, apart from its sizes.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use engine::{Port, Settings};

use crate::flags::*;
use crate::{Error, Result};

const PRIMARY: u64 = MSG | TAGGED | RMA | ATOMIC | DIRECTED_RECV;
const MESSAGE_DIRECTIONS: u64 = SEND | RECV;
const MEMORY_DIRECTIONS: u64 = READ | WRITE | REMOTE_READ | REMOTE_WRITE;
const SECONDARY: u64 = MULTI_RECV | SOURCE | FENCE | LOCAL_COMM | REMOTE_COMM | REMOTE_CQ_DATA;
/// Keys are the engine's, and it checks a range when it is registered.
const MR_NEEDS: u32 = MR_PROV_KEY | MR_ALLOCATED;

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

/// As hints, zero and `None` leave the choice to the provider.
#[derive(Clone, Debug, Default)]
pub struct Terms {
    /// `enum fi_ep_type`.
    pub endpoint_type: u32,
    pub caps: u64,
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
    Port::get().gids.iter().map(|entry| entry.gid.ip()).find(suits).filter(|_| !settings.local_only).unwrap_or(loopback)
}

impl Terms {
    pub const TRANSMIT_CAPS: u64 = MSG | TAGGED | RMA | ATOMIC | SEND | READ | WRITE | FENCE;
    pub const RECEIVE_CAPS: u64 = PRIMARY | RECV | REMOTE_READ | REMOTE_WRITE | MULTI_RECV | SOURCE;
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
        Self { mr_mode: MR_NEEDS | MR_VIRT_ADDR, ..Self::default() }
    }

    /// What meets these hints, best first.
    pub fn offers(&self, version: Version) -> Result<Vec<Self>> {
        let settings = Settings::from_environment()?;
        let types = [EP_RDM, EP_MSG].into_iter().filter(|&offered| [0, offered].contains(&self.endpoint_type));
        Ok(types.filter_map(|endpoint_type| self.offer(endpoint_type, version, &settings)).collect())
    }

    fn offer(&self, endpoint_type: u32, version: Version, settings: &Settings) -> Option<Self> {
        let rma_mode = match self.mr_mode {
            MR_BASIC => Some(MR_BASIC),
            0 if version < Version::new(1, 5) => Some(MR_BASIC),
            mode => (mode & MR_NEEDS == MR_NEEDS).then_some(mode & (MR_NEEDS | MR_VIRT_ADDR)),
        };
        let mut possible = PRIMARY | MESSAGE_DIRECTIONS | MEMORY_DIRECTIONS | SECONDARY;
        if rma_mode.is_none() {
            possible &= !(RMA | ATOMIC);
        }
        if endpoint_type == EP_MSG {
            possible &= !(DIRECTED_RECV | SOURCE);
        }
        if self.caps & !possible != 0
            || self.order & !Self::ORDER != 0
            || self.transmit_flags & !TRANSMIT_FLAGS != 0
            || self.receive_flags & !RECEIVE_FLAGS != 0
        {
            return None;
        }
        let kinds = match self.caps & PRIMARY {
            0 => PRIMARY,
            DIRECTED_RECV => MSG | TAGGED,
            _ => 0,
        };
        let caps = with_directions((self.caps | kinds | SECONDARY) & possible);
        let or = |asked, default| if asked == 0 { default } else { asked };
        let (source, address_format) = self.choose_source(settings)?;
        Some(Self {
            endpoint_type,
            caps,
            order: Self::ORDER,
            tag_format: if self.tag_format == 0 { 0xaaaa_aaaa_aaaa_aaaa } else { self.tag_format },
            mr_mode: rma_mode.filter(|&mode| caps & (RMA | ATOMIC) != 0 || mode == MR_BASIC).unwrap_or(0),
            // What the provider always does serves a program that asks for less.
            threading: or(self.threading, THREAD_SAFE),
            control_progress: or(self.control_progress, PROGRESS_AUTO),
            data_progress: or(self.data_progress, PROGRESS_AUTO),
            resource_management: or(self.resource_management, RM_ENABLED),
            av_type: or(self.av_type, AV_TABLE),
            address_format,
            source: Some(source),
            ..*self
        })
    }

    /// `None` if the addresses and their format do not go together, or cannot be had on this host.
    fn choose_source(&self, settings: &Settings) -> Option<(SocketAddr, u32)> {
        let ipv6 = match self.address_format {
            0 | SOCKADDR => self.source.or(self.destination).is_some_and(|address| address.is_ipv6()),
            SOCKADDR_IN => false,
            SOCKADDR_IN6 => true,
            _ => return None,
        };
        let source = match (self.source, self.destination) {
            (Some(source), _) => source,
            (None, Some(destination)) => (engine::cm::source_for(destination.ip()).ok()?, 0).into(),
            (None, None) => (own_address(settings, ipv6), 0).into(),
        };
        let is_here = source.ip().is_unspecified() || Port::get().is_local(source.ip().into());
        let is_one_family = self.destination.iter().chain([&source]).all(|address| address.is_ipv6() == ipv6);
        (is_here && is_one_family).then_some((source, if ipv6 { SOCKADDR_IN6 } else { SOCKADDR_IN }))
    }

    pub(crate) fn kind(&self) -> Result<EndpointKind> {
        match self.endpoint_type {
            EP_RDM => Ok(EndpointKind::Connectionless),
            EP_MSG => Ok(EndpointKind::Connected),
            _ => Err(Error::Unsupported("endpoints other than FI_EP_RDM and FI_EP_MSG")),
        }
    }

    /// Where an endpoint on these terms binds.
    pub(crate) fn source_or_default(&self, settings: &Settings) -> SocketAddr {
        self.source.unwrap_or_else(|| (own_address(settings, self.address_format == SOCKADDR_IN6), 0).into())
    }
}
