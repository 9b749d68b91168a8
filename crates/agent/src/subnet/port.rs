//! One port: its link, its PortInfo, its partitions and its counters.

use std::ops::RangeInclusive;
use std::time::Instant;

use serde::{Deserialize, Serialize};
use wire::mad::Field;
use wire::mad::attributes::{DEFAULT_PKEY, SUBNET_PREFIX, port_info};
use wire::{Gid, Mtu};

use super::counters::{Counter, PortCounters};
use super::link::{Link, Speed, WIDTHS};
use super::topology::{End, PortSpec};

/// The entries of a port's table of P_Keys.
pub const PKEYS: usize = 32;
/// The bit of a P_Key that makes its holder a full member.
pub const FULL_MEMBER: u16 = 0x8000;
/// About a second, as a power of two of 4.096 µs.
pub(super) const RESPONSE_TIME: u128 = 18;
pub(super) const MTU_4096: u128 = 5;
/// Eight virtual lanes, which opensm's engines for meshes and tori need.
pub const VL_CAP: u8 = 4;

/// Traps, SL mapping, an LED, a system image GUID, extended speeds, the second mask, and a trap when the mask changes.
const CAPABILITIES: u32 = 1 << 3 | 1 << 6 | 1 << 9 | 1 << 11 | 1 << 14 | 1 << 15 | 1 << 22;
/// Path migration, a connection manager, and client reregistration.
const ADAPTER_CAPABILITIES: u32 = 1 << 5 | 1 << 16 | 1 << 25;
const IS_SM: u32 = 1 << 1;
/// Two lanes, HDR and NDR.
pub const CAPABILITIES_2: u16 = 1 << 4 | 1 << 5 | 1 << 10;

/// Whether packets pass between the holders of two P_Keys.
#[inline(always)]
pub fn pkeys_match(one: u16, other: u16) -> bool {
    (one ^ other) & !FULL_MEMBER == 0 && (one | other) > FULL_MEMBER
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum PortState {
    Down = 1,
    Init = 2,
    Armed = 3,
    Active = 4,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PhysicalState {
    Polling = 2,
    Disabled = 3,
    LinkUp = 5,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PortAddress {
    /// The first of 2 to the power of `lmc`. Zero until a manager has set it.
    pub lid: u16,
    pub lmc: u8,
    pub prefix: u64,
    pub guid: u64,
}

impl PortAddress {
    /// As it is before any manager has run.
    pub fn of_guid(guid: u64) -> Self {
        Self { guid, prefix: SUBNET_PREFIX, ..Self::default() }
    }

    #[inline]
    pub fn gid(self) -> Gid {
        Gid(self.gid_bits().to_be_bytes())
    }

    #[inline]
    pub(super) fn gid_bits(self) -> u128 {
        u128::from(self.prefix) << 64 | u128::from(self.guid)
    }

    pub fn lids(self) -> RangeInclusive<u16> {
        self.lid.max(1)..=if self.lid == 0 { 0 } else { self.lid | ((1 << self.lmc) - 1) }
    }
}

/// What a port's programs see of it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PortStatus {
    pub address: PortAddress,
    pub state: PortState,
    pub physical_state: PhysicalState,
    pub link: Link,
    pub mtu: Mtu,
    pub sm_lid: u16,
    pub sm_service_level: u8,
    pub subnet_timeout: u8,
    pub capabilities: u32,
    pub pkeys: [u16; PKEYS],
    pub pkey_violations: u16,
}

impl PortStatus {
    /// Of a port that has no cable.
    pub fn of_guid(guid: u64) -> Self {
        Port::new(&PortSpec { guid, ..PortSpec::default() }, Link::default()).status()
    }
}

pub(super) struct Port {
    pub address: PortAddress,
    pub cable: Option<End>,
    /// The most that the port can do, and the most that a fault has left its cable.
    pub best: Link,
    pub degraded_to: Option<Link>,
    /// Present while the link is up.
    pub link: Option<Link>,
    pub state: PortState,
    pub is_pulled: bool,
    /// By a manager, and by `fault port-down`.
    pub is_disabled: bool,
    pub is_held_down: bool,
    /// A fault has removed its device, whose programs hear of that and not of the link.
    pub is_removed: bool,
    pub is_sm: bool,
    pub allows_fdr10: bool,
    /// Those fields of PortInfo that are only stored.
    pub info: [u8; port_info::BYTES],
    /// When a wrong M_Key will have gone unanswered by the manager for so long that the protection ends.
    pub lease_end: Option<Instant>,
    pub pkeys: [u16; PKEYS],
    pub counters: PortCounters,
}

impl Port {
    /// `usual` is what it can do if it has no cable.
    pub fn new(spec: &PortSpec, usual: Link) -> Self {
        use port_info::*;
        let (best, mut info) = (spec.cable.map_or(usual, |(_, link)| link), [0; BYTES]);
        let widths = WIDTHS.into_iter().filter(|&(lanes, _)| lanes <= best.lanes).fold(0, |mask, (_, bit)| mask | bit);
        let speeds = |bit: fn(Speed) -> u8| {
            Speed::all().filter(|&speed| speed <= best.speed).fold(0, |mask, speed| mask | bit(speed))
        };
        for (mask, supported, enabled) in [
            (widths, WIDTH_SUPPORTED, WIDTH_ENABLED),
            (speeds(Speed::plain_bit), SPEED_SUPPORTED, SPEED_ENABLED),
            (speeds(Speed::extended_bit), EXTENDED_SUPPORTED, EXTENDED_ENABLED),
        ] {
            [supported, enabled].into_iter().for_each(|field| field.set(&mut info, mask));
        }
        let lanes = [(VL_CAP, self::VL_CAP.into()), (OPERATIONAL_VLS, 1), (VL_HIGH_CAP, 8), (VL_LOW_CAP, 8)];
        let others = [(DOWN_DEFAULT, PhysicalState::Polling as u128), (NEIGHBOUR_MTU, MTU_4096), (MTU_CAP, MTU_4096)];
        lanes.into_iter().chain(others).for_each(|(field, value)| field.set(&mut info, value));
        Self {
            address: PortAddress::of_guid(spec.guid),
            cable: spec.cable.map(|(end, _)| end),
            best,
            degraded_to: None,
            link: None,
            state: PortState::Down,
            is_pulled: false,
            is_disabled: false,
            is_held_down: false,
            is_removed: false,
            is_sm: false,
            allows_fdr10: true,
            info,
            lease_end: None,
            pkeys: std::array::from_fn(|index| if index == 0 { DEFAULT_PKEY } else { 0 }),
            counters: PortCounters::default(),
        }
    }

    #[inline]
    pub fn get(&self, field: Field) -> u128 {
        field.get(&self.info)
    }

    /// For PortInfo's counters of violations, which stop at their highest value.
    pub fn count(&mut self, field: Field) {
        let count = (self.get(field) as u16).saturating_add(1);
        field.set(&mut self.info, count);
    }

    pub fn sm_lid(&self) -> u16 {
        self.get(port_info::SM_LID) as u16
    }

    pub fn mtu(&self) -> Mtu {
        Mtu::from_code(self.get(port_info::NEIGHBOUR_MTU) as u32).unwrap_or(Mtu::Bytes4096)
    }

    pub fn is_enabled(&self) -> bool {
        !(self.is_pulled || self.is_disabled || self.is_held_down)
    }

    /// The best link that both ports allow.
    pub fn agree_with(&self, other: &Self) -> Option<Link> {
        let ports = [self, other];
        let limits = || ports.into_iter().flat_map(|port| [port.best].into_iter().chain(port.degraded_to));
        let all_enable = |field, bit: u8| ports.iter().all(|port| port.get(field) as u8 & bit != 0);
        let is_wide = |&(lanes, bit): &(u8, u8)| {
            limits().all(|most| lanes <= most.lanes) && all_enable(port_info::WIDTH_ENABLED, bit)
        };
        let is_enabled = |speed: Speed| match speed.extended_bit() {
            0 => {
                all_enable(port_info::SPEED_ENABLED, speed.plain_bit())
                    && (speed != Speed::Fdr10 || self.allows_fdr10 && other.allows_fdr10)
            }
            bit => all_enable(port_info::EXTENDED_ENABLED, bit),
        };
        let speed = Speed::all().rfind(|&speed| limits().all(|most| speed <= most.speed) && is_enabled(speed))?;
        Some(Link { lanes: WIDTHS.into_iter().rfind(is_wide)?.0, speed })
    }

    pub fn set_link(&mut self, link: Option<Link>) {
        (self.link, self.state) = (link, if link.is_some() { PortState::Init } else { PortState::Down });
        self.counters[Counter::LinkDowned] += u64::from(link.is_none());
    }

    pub fn physical_state(&self) -> PhysicalState {
        match self.link {
            Some(_) => PhysicalState::LinkUp,
            None if self.is_disabled => PhysicalState::Disabled,
            None => PhysicalState::Polling,
        }
    }

    pub fn capabilities(&self, is_switch: bool) -> u32 {
        CAPABILITIES | if is_switch { 0 } else { ADAPTER_CAPABILITIES } | if self.is_sm { IS_SM } else { 0 }
    }

    /// The index of its key that lets a packet with this one in.
    pub fn admits(&self, pkey: u16) -> Option<usize> {
        self.pkeys.iter().position(|&own| pkeys_match(own, pkey))
    }

    /// The index of its key for this partition, as a full member if it is one.
    pub fn index_of(&self, partition: u16) -> Option<usize> {
        let find = |key| self.pkeys.iter().position(|&own| own == key && key & !FULL_MEMBER != 0);
        find(partition | FULL_MEMBER).or(find(partition & !FULL_MEMBER))
    }

    pub fn status(&self) -> PortStatus {
        PortStatus {
            address: self.address,
            state: self.state,
            physical_state: self.physical_state(),
            link: self.link.unwrap_or(self.best),
            mtu: self.mtu(),
            sm_lid: self.sm_lid(),
            sm_service_level: self.get(port_info::SM_SL) as u8,
            subnet_timeout: self.get(port_info::SUBNET_TIMEOUT) as u8,
            capabilities: self.capabilities(false),
            pkeys: self.pkeys,
            pkey_violations: self.get(port_info::PKEY_VIOLATIONS) as u16,
        }
    }
}
