//! What rsockets exchange: private data, messages, table entries and the headers of datagrams.

use std::net::{IpAddr, SocketAddr};

use wire::{Qpn, Rkey};
use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

const VERSION: u8 = 1;
const BIG_ENDIAN: u8 = 1;
const HAS_IOMAP: u8 = 2;
pub const IS_BIG_ENDIAN: bool = cfg!(target_endian = "big");

/// Each side has a table that its peer writes. It starts with this many [`Target`]s, and goes on with [`Mapping`]s.
pub const TARGET_SLOTS: usize = 2;

/// A range of the peer's memory. In a table it has the byte order of the table's owner.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Target {
    pub address: u64,
    pub key: u32,
    pub length: u32,
}

impl Target {
    pub fn at(self, offset: u64) -> engine::Remote {
        engine::Remote { address: self.address.wrapping_add(offset), rkey: Rkey(self.key) }
    }

    pub fn swapped_if(self, swap: bool) -> Self {
        let Self { address, key, length } = self;
        if swap {
            Self { address: address.swap_bytes(), key: key.swap_bytes(), length: length.swap_bytes() }
        } else {
            self
        }
    }
}

/// A range that `riomap` has given an offset.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Mapping {
    pub offset: u64,
    pub target: Target,
}

impl Mapping {
    pub fn swapped_if(self, swap: bool) -> Self {
        Self { offset: if swap { self.offset.swap_bytes() } else { self.offset }, target: self.target.swapped_if(swap) }
    }
}

/// The private data of a request and of its reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Greeting {
    pub is_big_endian: bool,
    /// How many data messages the sender of the greeting can take.
    pub credits: u16,
    pub mappings: u16,
    /// Its length counts [`Target`]s, not bytes.
    pub table: Target,
    /// Where the first bytes go.
    pub buffer: Target,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct GreetingLayout {
    version: u8,
    flags: u8,
    credits: U16,
    reserved: [u8; 3],
    mappings: u8,
    targets: [TargetLayout; 2],
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct TargetLayout(U64, U32, U32);

impl Greeting {
    pub fn to_bytes(self) -> Vec<u8> {
        let layout = GreetingLayout {
            version: VERSION,
            flags: HAS_IOMAP | if self.is_big_endian { BIG_ENDIAN } else { 0 },
            credits: self.credits.into(),
            reserved: [0; 3],
            mappings: encode_count(self.mappings),
            targets: [self.table, self.buffer]
                .map(|to| TargetLayout(to.address.into(), to.key.into(), to.length.into())),
        };
        layout.as_bytes().to_vec()
    }

    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let (layout, _) = GreetingLayout::ref_from_prefix(bytes).ok()?;
        let [table, buffer] =
            layout.targets.map(|to| Target { address: to.0.get(), key: to.1.get(), length: to.2.get() });
        (layout.version == VERSION && table.length != 0).then(|| Self {
            is_big_endian: layout.flags & BIG_ENDIAN != 0,
            credits: layout.credits.get(),
            mappings: if layout.flags & HAS_IOMAP == 0 { 0 } else { decode_count(layout.mappings) },
            table,
            buffer,
        })
    }
}

/// A count of mappings travels in one byte: up to 128 as it is, and above that in units of 256.
fn encode_count(count: u16) -> u8 {
    if count <= 128 { count as u8 } else { 128 | count.div_ceil(256).min(127) as u8 }
}

fn decode_count(byte: u8) -> u16 {
    if byte <= 128 { byte.into() } else { u16::from(byte & 127) << 8 }
}

/// The nearest count of mappings that a greeting can carry.
pub fn round_mappings(count: u32) -> u16 {
    decode_count(encode_count(count.try_into().unwrap_or(u16::MAX)))
}

/// The immediate data of a write or, on iWARP, the four bytes of the send that follows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Message {
    /// This many bytes have been written to the receive buffer.
    Data(u32),
    /// The count of data messages may rise to this. The table may hold a new [`Target`].
    Credits(u16),
    /// The table's mapping of this index has changed.
    Mapped(u16),
    Disconnect,
    /// No more data will come.
    Shutdown,
    Other(u32),
}

const OPERATION_SHIFT: u32 = 29;

impl Message {
    pub fn to_bits(self) -> u32 {
        let (operation, value) = match self {
            Self::Data(length) => (0, length),
            Self::Credits(limit) => (4, limit.into()),
            Self::Mapped(index) => (6, index.into()),
            Self::Disconnect => (7, 0),
            Self::Shutdown => (7, 2),
            Self::Other(bits) => return bits,
        };
        operation << OPERATION_SHIFT | value
    }

    pub fn from_bits(bits: u32) -> Self {
        match (bits >> OPERATION_SHIFT, bits & ((1 << OPERATION_SHIFT) - 1)) {
            (0, length) => Self::Data(length),
            (4, limit) => Self::Credits(limit as u16),
            (6, index) => Self::Mapped(index as u16),
            (7, 0) => Self::Disconnect,
            (7, 2) => Self::Shutdown,
            _ => Self::Other(bits),
        }
    }
}

/// The most bytes of a datagram on a queue pair, with its header.
pub const MAX_DATAGRAM: usize = 2048;

/// What starts a datagram on a queue pair: the address of its sender's UDP socket.
pub fn datagram_header(source: SocketAddr) -> Vec<u8> {
    let port = source.port().to_be_bytes();
    match source.ip() {
        IpAddr::V4(ip) => [&[4, 8], &port, &ip.octets()[..]].concat(),
        IpAddr::V6(ip) => [&[6, 24], &port, &[0; 4][..], &ip.octets()].concat(),
    }
}

/// The sender and the payload.
pub fn parse_datagram(bytes: &[u8]) -> Option<(SocketAddr, &[u8])> {
    let (&[version, length, high, low], rest) = bytes.split_first_chunk()?;
    let (ip, payload) = match (version, length) {
        (4, 8) => rest.split_first_chunk::<4>().map(|(ip, payload)| (IpAddr::from(*ip), payload)),
        (6, 24) => rest.get(4..)?.split_first_chunk::<16>().map(|(ip, payload)| (IpAddr::from(*ip), payload)),
        _ => None,
    }?;
    Some((SocketAddr::new(ip, u16::from_be_bytes([high, low])), payload))
}

/// What starts a datagram that goes by UDP, and tells the receiver which queue pair reaches its sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UdpHeader {
    /// An answer has no payload.
    pub is_answer: bool,
    pub qpn: Qpn,
}

const UDP_TAG: [u8; 4] = [0x55; 4];

impl UdpHeader {
    pub fn to_bytes(self, source: IpAddr) -> Vec<u8> {
        let (operation, qpn) = (if self.is_answer { 7 } else { 0 }, self.qpn.get().to_be_bytes());
        match source {
            IpAddr::V4(ip) => [UDP_TAG, [4, operation, 16, 0], qpn, ip.octets()].concat(),
            IpAddr::V6(ip) => [&UDP_TAG[..], &[6, operation, 28, 0], &qpn, &ip.octets()].concat(),
        }
    }

    /// The header and the payload.
    pub fn parse(bytes: &[u8]) -> Option<(Self, &[u8])> {
        let (&[version, operation, length, _], rest) = bytes.strip_prefix(&UDP_TAG)?.split_first_chunk()?;
        let header =
            Self { is_answer: operation != 0, qpn: Qpn::new(u32::from_be_bytes(*rest.first_chunk()?) & 0xff_ffff) };
        matches!((version, length), (4, 16) | (6, 28)).then_some((header, bytes.get(length.into()..)?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_greeting_has_librdmacms_layout() {
        let bytes = [
            [1, 2, 1, 0x80, 0, 0, 0, 0x82],
            [0, 0, 0, 0, 0, 0, 0x10, 0],
            [0, 0, 0, 7, 0, 0, 0, 2],
            [0, 0, 0, 0, 0, 0, 0x20, 0],
            [0, 0, 0, 9, 0, 1, 0, 0],
        ];
        let (table, buffer) =
            (Target { address: 0x1000, key: 7, length: 2 }, Target { address: 0x2000, key: 9, length: 65536 });
        let greeting = Greeting { is_big_endian: false, credits: 384, mappings: 512, table, buffer };
        assert_eq!(greeting.to_bytes(), bytes.as_flattened());
        assert_eq!(Greeting::parse(bytes.as_flattened()), Some(greeting));
        assert_eq!(Greeting::parse(&bytes.as_flattened()[..39]), None);
        assert_eq!(Greeting::parse(&[0; 56]), None);
    }

    #[test]
    fn a_message_has_its_operation_in_the_top_three_bits() {
        use Message::*;
        let cases = [(Data(5), 5), (Credits(3), 0x8000_0003), (Mapped(1), 0xc000_0001), (Disconnect, 0xe000_0000)];
        for (message, bits) in cases.into_iter().chain([(Shutdown, 0xe000_0002), (Other(0xe000_0001), 0xe000_0001)]) {
            assert_eq!((message.to_bits(), Message::from_bits(bits)), (bits, message));
        }
    }

    #[test]
    fn datagram_headers_parse_whole_or_not_at_all() {
        for source in ["10.1.2.3:77", "[fd00::1]:77"].map(|text| text.parse::<SocketAddr>().unwrap()) {
            let header = UdpHeader { is_answer: true, qpn: Qpn::new(0x123456) };
            let (direct, by_udp) = (datagram_header(source), header.to_bytes(source.ip()));
            assert_eq!(parse_datagram(&direct), Some((source, &[][..])));
            assert_eq!(UdpHeader::parse(&by_udp), Some((header, &[][..])));
            assert!((0..direct.len()).all(|cut| parse_datagram(&direct[..cut]).is_none()));
            assert!((0..by_udp.len()).all(|cut| UdpHeader::parse(&by_udp[..cut]).is_none()));
        }
    }
}
