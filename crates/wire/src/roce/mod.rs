//! RoCEv2 packets: InfiniBand's transport headers, a payload and the ICRC, inside a UDP datagram.

pub mod cnp;
mod extension;
mod icrc;
mod opcode;
mod packet;

pub use extension::{Aeth, AtomicEth, Deth, Feth, Nak, Reth, Syndrome};
pub use icrc::{Flow, ICRC_BYTES};
pub use opcode::{Kind, Opcode, Position, Service, Trailer};
pub use packet::{Header, Packet, ParseError};

pub const UDP_PORT: u16 = 4791;
