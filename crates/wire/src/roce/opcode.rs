//! The opcode table: what each packet is, which headers it has, and which services may send it.

/// The top three bits of the opcode byte.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Service {
    #[default]
    Rc = 0x00,
    Uc = 0x20,
    Ud = 0x60,
    Xrc = 0xa0,
}

impl Service {
    pub const ALL: [Self; 4] = [Self::Rc, Self::Uc, Self::Ud, Self::Xrc];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Send,
    Write,
    Read,
    CompareSwap,
    FetchAdd,
    Flush,
    AtomicWrite,
    ReadResponse,
    Ack,
    AtomicAck,
}

impl Kind {
    /// Whether it is for the requester, as opposed to the responder.
    pub const fn is_response(self) -> bool {
        matches!(self, Self::ReadResponse | Self::Ack | Self::AtomicAck)
    }
}

/// Where a packet stands in its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Position {
    First,
    Middle,
    Last,
    Only,
}

impl Position {
    pub const fn new(first: bool, last: bool) -> Self {
        match (first, last) {
            (true, false) => Self::First,
            (false, false) => Self::Middle,
            (false, true) => Self::Last,
            (true, true) => Self::Only,
        }
    }

    pub const fn is_first(self) -> bool {
        matches!(self, Self::First | Self::Only)
    }

    pub const fn is_last(self) -> bool {
        matches!(self, Self::Last | Self::Only)
    }
}

/// The word that a message's last packet may add: an ImmDt or an IETH.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trailer {
    None,
    Immediate,
    Invalidate,
}

pub(super) const FETH: u8 = 1;
pub(super) const RETH: u8 = 1 << 1;
pub(super) const ATOMIC: u8 = 1 << 2;
pub(super) const AETH: u8 = 1 << 3;
pub(super) const ORIGINAL: u8 = 1 << 4;
pub(super) const PAYLOAD: u8 = 1 << 5;

const RELIABLE: &[Service] = &[Service::Rc, Service::Xrc];
const CONNECTED: &[Service] = &[Service::Rc, Service::Xrc, Service::Uc];
const ANY: &[Service] = &Service::ALL;

macro_rules! opcodes {
    ($($name:ident = $number:literal, $kind:ident, $position:ident, $trailer:ident, $parts:expr, $services:ident;)+) => {
        /// The low five bits of the opcode byte.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Opcode { $($name = $number,)+ }

        impl Opcode {
            pub const ALL: &[Self] = &[$(Self::$name),+];

            pub(super) const fn from_bits(bits: u8) -> Option<Self> {
                match bits { $($number => Some(Self::$name),)+ _ => None }
            }

            #[inline]
            pub const fn find(kind: Kind, position: Position, trailer: Trailer) -> Option<Self> {
                match (kind, position, trailer) {
                    $((Kind::$kind, Position::$position, Trailer::$trailer) => Some(Self::$name),)+
                    _ => None,
                }
            }

            pub const fn kind(self) -> Kind {
                match self { $(Self::$name => Kind::$kind,)+ }
            }

            pub const fn position(self) -> Position {
                match self { $(Self::$name => Position::$position,)+ }
            }

            pub const fn trailer(self) -> Trailer {
                match self { $(Self::$name => Trailer::$trailer,)+ }
            }

            #[inline]
            pub fn suits(self, service: Service) -> bool {
                match self { $(Self::$name => $services,)+ }.contains(&service)
            }

            pub(super) const fn has(self, part: u8) -> bool {
                part & match self { $(Self::$name => $parts,)+ } != 0
            }
        }
    };
}

opcodes! {
    SendFirst = 0x00, Send, First, None, PAYLOAD, CONNECTED;
    SendMiddle = 0x01, Send, Middle, None, PAYLOAD, CONNECTED;
    SendLast = 0x02, Send, Last, None, PAYLOAD, CONNECTED;
    SendLastImmediate = 0x03, Send, Last, Immediate, PAYLOAD, CONNECTED;
    SendOnly = 0x04, Send, Only, None, PAYLOAD, ANY;
    SendOnlyImmediate = 0x05, Send, Only, Immediate, PAYLOAD, ANY;
    WriteFirst = 0x06, Write, First, None, RETH | PAYLOAD, CONNECTED;
    WriteMiddle = 0x07, Write, Middle, None, PAYLOAD, CONNECTED;
    WriteLast = 0x08, Write, Last, None, PAYLOAD, CONNECTED;
    WriteLastImmediate = 0x09, Write, Last, Immediate, PAYLOAD, CONNECTED;
    WriteOnly = 0x0a, Write, Only, None, RETH | PAYLOAD, CONNECTED;
    WriteOnlyImmediate = 0x0b, Write, Only, Immediate, RETH | PAYLOAD, CONNECTED;
    ReadRequest = 0x0c, Read, Only, None, RETH, RELIABLE;
    ReadResponseFirst = 0x0d, ReadResponse, First, None, AETH | PAYLOAD, RELIABLE;
    ReadResponseMiddle = 0x0e, ReadResponse, Middle, None, PAYLOAD, RELIABLE;
    ReadResponseLast = 0x0f, ReadResponse, Last, None, AETH | PAYLOAD, RELIABLE;
    ReadResponseOnly = 0x10, ReadResponse, Only, None, AETH | PAYLOAD, RELIABLE;
    Ack = 0x11, Ack, Only, None, AETH, RELIABLE;
    AtomicAck = 0x12, AtomicAck, Only, None, AETH | ORIGINAL, RELIABLE;
    CompareSwap = 0x13, CompareSwap, Only, None, ATOMIC, RELIABLE;
    FetchAdd = 0x14, FetchAdd, Only, None, ATOMIC, RELIABLE;
    SendLastInvalidate = 0x16, Send, Last, Invalidate, PAYLOAD, CONNECTED;
    SendOnlyInvalidate = 0x17, Send, Only, Invalidate, PAYLOAD, CONNECTED;
    Flush = 0x1c, Flush, Only, None, FETH | RETH, RELIABLE;
    AtomicWrite = 0x1d, AtomicWrite, Only, None, RETH | PAYLOAD, RELIABLE;
}
