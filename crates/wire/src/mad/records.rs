//! The records of subnet administration. Most are a key followed by an attribute of subnet management.

use super::attributes::{inform_info, node_info, port_info, sm_info, switch_info};
use super::field::layouts;
use super::{Component, Rule};

/// The values of a selector.
pub const GREATER: u128 = 0;
pub const LESS: u128 = 1;
pub const EXACTLY: u128 = 2;

layouts! {
    lid_key { LID 16, RESERVED 16 Ignored }
    port_key { LID 16, PORT 8, OPTIONS 8 Ignored }
    pkey_key { LID 16, BLOCK 16, PORT 8, RESERVED 24 Ignored }
    guid_key { LID 16, BLOCK 8, RESERVED 8 Ignored, RESERVED_2 32 Ignored }
    forwarding_key { LID 16, BLOCK 16, RESERVED 32 Ignored }
    multicast_key { LID 16, POSITION 4, RESERVED 3 Ignored, BLOCK 9, RESERVED_2 32 Ignored }
    mapping_key { LID 16, IN_PORT 8, OUT_PORT 8, RESERVED 32 Ignored }
    arbitration_key { LID 16, PORT 8, BLOCK 8, RESERVED 32 Ignored }
    subscriber_key { GID 128, NUMBER 16, RESERVED 48 Ignored }

    link { FROM_LID 16, FROM_PORT 8, TO_PORT 8, TO_LID 16, RESERVED 16 Ignored }

    path {
        SERVICE_HIGH 8 Ignored, SERVICE_LOW 56 Ignored, DGID 128, SGID 128, DLID 16, SLID 16, RAW 1,
        RESERVED 3 Ignored, FLOW_LABEL 20 Ignored, HOP_LIMIT 8 Ignored, TRAFFIC_CLASS 8 Ignored, REVERSIBLE 1 AllBits,
        PATHS 7 Ignored, PKEY 16 Partition, QOS_CLASS 12 Ignored, SL 4, MTU_SELECTOR 2 Ignored, MTU 6 Selected,
        RATE_SELECTOR 2 Ignored, RATE 6 SelectedRate, LIFETIME_SELECTOR 2 Ignored, LIFETIME 6 Selected,
        PREFERENCE 8 Ignored, RESERVED_2 48 Ignored,
    }

    /// The source GIDs and then the destination GIDs follow. The components up to `LIFETIME` are those of a path.
    multipath = 0x3a {
        RAW 1, RESERVED 3, FLOW_LABEL 20, HOP_LIMIT 8, TRAFFIC_CLASS 8, REVERSIBLE 1, PATHS 7, PKEY 16, QOS_CLASS 12,
        SL 4, MTU_SELECTOR 2, MTU 6, RATE_SELECTOR 2, RATE 6, LIFETIME_SELECTOR 2, LIFETIME 6, SERVICE_HIGH 8,
        INDEPENDENCE 2, RESERVED_2 6, SOURCES 8, DESTINATIONS 8, SERVICE_LOW 56,
    }

    trace = 0x39 {
        GID_PREFIX 64, GENERATION 16, RESERVED 8, NODE_TYPE 8, NODE 64, CHASSIS 64, ENTRY_GUID 64, EXIT_GUID 64,
        ENTRY_PORT 8, EXIT_PORT 8,
    }

    member {
        MGID 128, PORT_GID 128, QKEY 32, MLID 16, MTU_SELECTOR 2 Ignored, MTU 6 Selected, TRAFFIC_CLASS 8,
        PKEY 16 Partition, RATE_SELECTOR 2 Ignored, RATE 6 SelectedRate, LIFETIME_SELECTOR 2 Ignored,
        LIFETIME 6 Selected, SL 4, FLOW_LABEL 20, HOP_LIMIT 8, SCOPE 4, JOIN_STATE 4 AllBits, PROXY 1 Ignored,
        RESERVED 23 Ignored,
    }

    /// Thirty components of data follow.
    service { SERVICE_ID 64, GID 128, PKEY 16, RESERVED 16 Ignored, LEASE 32 Ignored, KEY 128, NAME 512 }
}

/// A kind of record: its attribute, and its components in the order of the mask.
#[derive(Clone, Copy, Debug)]
pub struct Record {
    pub id: u16,
    parts: &'static [&'static [Component]],
}

const fn plain<const N: usize>(bits: usize) -> [Component; N] {
    [Component { bits, rule: Rule::Equal }; N]
}

impl Record {
    pub const NODE: Self = Self { id: 0x11, parts: &[lid_key::COMPONENTS, node_info::COMPONENTS, &plain::<1>(512)] };
    pub const PORT: Self = Self { id: 0x12, parts: &[port_key::COMPONENTS, port_info::COMPONENTS] };
    pub const SWITCH: Self = Self { id: 0x14, parts: &[lid_key::COMPONENTS, switch_info::COMPONENTS] };
    pub const FORWARDING: Self = Self { id: 0x15, parts: &[forwarding_key::COMPONENTS, &plain::<1>(512)] };
    pub const SM: Self = Self { id: 0x18, parts: &[lid_key::COMPONENTS, sm_info::COMPONENTS] };
    pub const LINK: Self = Self { id: 0x20, parts: &[link::COMPONENTS] };
    pub const GUID: Self = Self { id: 0x30, parts: &[guid_key::COMPONENTS, &plain::<8>(64)] };
    pub const SERVICE: Self = Self {
        id: 0x31,
        parts: &[service::COMPONENTS, &plain::<16>(8), &plain::<8>(16), &plain::<4>(32), &plain::<2>(64)],
    };
    pub const PKEY: Self = Self { id: 0x33, parts: &[pkey_key::COMPONENTS, &plain::<1>(512)] };
    pub const PATH: Self = Self { id: 0x35, parts: &[path::COMPONENTS] };
    pub const MEMBER: Self = Self { id: 0x38, parts: &[member::COMPONENTS] };
    pub const MAPPING: Self = Self { id: 0x13, parts: &[mapping_key::COMPONENTS, &plain::<1>(64)] };
    pub const RANDOM_FORWARDING: Self = Self { id: 0x16, ..Self::FORWARDING };
    pub const MULTICAST: Self = Self { id: 0x17, parts: &[multicast_key::COMPONENTS, &plain::<1>(512)] };
    pub const ARBITRATION: Self = Self { id: 0x36, parts: &[arbitration_key::COMPONENTS, &plain::<1>(512)] };
    pub const SUBSCRIPTION: Self = Self { id: 0xf3, parts: &[subscriber_key::COMPONENTS, inform_info::COMPONENTS] };

    pub fn from_id(id: u16) -> Option<Self> {
        let of_nodes =
            [Self::NODE, Self::PORT, Self::SM, Self::LINK, Self::GUID, Self::PKEY, Self::MAPPING, Self::ARBITRATION];
        let of_switches = [Self::SWITCH, Self::FORWARDING, Self::RANDOM_FORWARDING, Self::MULTICAST];
        let others = [Self::SERVICE, Self::PATH, Self::MEMBER, Self::SUBSCRIPTION];
        of_nodes.into_iter().chain(of_switches).chain(others).find(|record| record.id == id)
    }

    pub fn components(self) -> impl Iterator<Item = Component> {
        self.parts.iter().copied().flatten().copied()
    }

    pub fn bytes(self) -> usize {
        self.components().map(|component| component.bits).sum::<usize>() / 8
    }
}

/// A rate code in units of 0.5 Gb/s.
pub fn rate_speed(code: u128) -> Option<u128> {
    const FROM_CODE_2: [u128; 23] =
        [5, 20, 60, 10, 40, 80, 120, 160, 240, 28, 112, 224, 336, 50, 200, 400, 600, 56, 100, 800, 1200, 1600, 2400];
    FROM_CODE_2.get(usize::try_from(code.checked_sub(2)?).ok()?).copied()
}
