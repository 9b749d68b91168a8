//! What management datagrams (MADs) of every class share.

use zerocopy::network_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::Qpn;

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
}
