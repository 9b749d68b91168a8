//! What management datagrams (MADs) of every class share.

pub mod attributes;
mod field;
pub mod names;
pub mod records;
mod status;

use zerocopy::network_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::Qpn;
pub use field::{Component, Field, Rule};
pub use status::{MadStatus, SaStatus};

pub const MAD_BYTES: usize = 256;
pub type Mad = [u8; MAD_BYTES];

/// The queue pair of the general services interface, which carries every class but subnet management.
pub const GSI_QPN: Qpn = Qpn::new(1);
pub const GSI_QKEY: u32 = 0x8001_0000;

/// The first 24 bytes of a MAD.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct MadHeader {
    pub base_version: u8,
    pub class: u8,
    pub class_version: u8,
    pub method: u8,
    pub status: U16,
    pub class_specific: U16,
    pub transaction: U64,
    pub attribute: U16,
    pub reserved: U16,
    pub modifier: U32,
}

impl MadHeader {
    pub const BASE_VERSION: u8 = 1;
    pub const CLASS_CM: u8 = 7;
    pub const METHOD_SEND: u8 = 3;
    pub const BYTES: usize = size_of::<Self>();

    /// A MAD of this header and zeroes.
    pub fn request(class: u8, method: u8, attribute: u16) -> Vec<u8> {
        let (class_version, mut mad) =
            (if class == class::ADMINISTRATION { sa::VERSION } else { 1 }, vec![0; MAD_BYTES]);
        Self {
            base_version: Self::BASE_VERSION,
            class,
            class_version,
            method,
            attribute: attribute.into(),
            ..Self::default()
        }
        .write(&mut mad);
        mad
    }

    pub fn of(mad: &[u8]) -> Option<Self> {
        Self::read_from_prefix(mad).ok().map(|(header, _)| header)
    }

    /// Overwrites the start of `mad`, which must be long enough.
    pub fn write(&self, mad: &mut [u8]) {
        mad[..Self::BYTES].copy_from_slice(self.as_bytes());
    }

    pub fn is_response(&self) -> bool {
        self.method & method::RESPONSE != 0 || self.method == method::TRAP_REPRESS
    }

    /// The header of the answer to this request.
    pub fn answer(mut self, status: u16) -> Self {
        self.method = method::RESPONSE
            | match self.method {
                method::SET => method::GET,
                method::GET_TRACE_TABLE if self.class == class::ADMINISTRATION => method::GET_TABLE,
                other => other,
            };
        self.status.set(if self.class == class::DIRECTED { status | smp::RETURNING } else { status });
        self
    }
}

pub mod class {
    pub const SUBNET: u8 = 0x01;
    pub const ADMINISTRATION: u8 = 0x03;
    pub const PERFORMANCE: u8 = 0x04;
    pub const DIRECTED: u8 = 0x81;
    /// Vendor classes whose MADs carry an OUI, at [`OUI`].
    pub const WITH_OUI: std::ops::RangeInclusive<u8> = 0x30..=0x4f;
    pub const OUI: super::Field = super::Field::at(37, 3);

    /// Whether it travels on queue pair 0.
    pub fn is_subnet_management(class: u8) -> bool {
        matches!(class, SUBNET | DIRECTED)
    }

    /// How many bytes each RMPP segment repeats. `None` for a class without RMPP.
    pub fn rmpp_headers(class: u8) -> Option<usize> {
        match class {
            ADMINISTRATION => Some(super::sa::DATA),
            0x06 | 0x10 | 0x12 => Some(64),
            _ => WITH_OUI.contains(&class).then_some(40),
        }
    }
}

pub mod method {
    pub const GET: u8 = 0x01;
    pub const SET: u8 = 0x02;
    pub const TRAP: u8 = 0x05;
    pub const REPORT: u8 = 0x06;
    pub const TRAP_REPRESS: u8 = 0x07;
    pub const GET_TABLE: u8 = 0x12;
    pub const GET_TRACE_TABLE: u8 = 0x13;
    pub const GET_MULTI: u8 = 0x14;
    pub const DELETE: u8 = 0x15;
    pub const RESPONSE: u8 = 0x80;
}

/// Field offsets and constants of a subnet management packet.
pub mod smp {
    use super::Field;

    /// The direction bit in the status of a directed route.
    pub const RETURNING: u16 = 0x8000;
    pub const PERMISSIVE_LID: u16 = 0xffff;
    pub const HOP_POINTER: usize = 6;
    pub const HOP_COUNT: usize = 7;
    pub const MAX_HOPS: usize = 63;
    pub const M_KEY: Field = Field::at(24, 8);
    pub const SOURCE_LID: Field = Field::at(32, 2);
    pub const DESTINATION_LID: Field = Field::at(34, 2);
    pub const DATA: usize = 64;
    pub const INITIAL_PATH: usize = 128;
    pub const RETURN_PATH: usize = 192;
}

/// Field offsets and constants of a subnet administration MAD.
pub mod sa {
    use super::Field;

    pub const VERSION: u8 = 2;
    pub const SM_KEY: Field = Field::at(36, 8);
    /// The distance between records, in units of 8 bytes.
    pub const STRIDE: Field = Field::at(44, 2);
    pub const COMPONENT_MASK: Field = Field::at(48, 8);
    pub const DATA: usize = 56;
}
