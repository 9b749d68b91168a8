//! The message by which a side says why it ends the connection.

use std::fmt;

use crate::WcStatus;

/// A layer, an error type and a code, in four, four and eight bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cause(pub u16);

macro_rules! causes {
    ($($name:ident = $number:literal, $text:literal;)+) => {
        impl Cause {
            $(#[doc = $text] pub const $name: Self = Self($number);)+

            fn text(self) -> &'static str {
                match self.0 {
                    $($number => $text,)+
                    _ => "an unknown cause",
                }
            }
        }
    };
}

causes! {
    LOCAL = 0x0000, "a failure on the side that ended it";
    SOURCE_KEY = 0x0100, "the rkey of a read or an atomic is not valid";
    SOURCE_BOUNDS = 0x0101, "a read or an atomic reaches outside its region";
    ACCESS = 0x0102, "the region or the queue pair does not allow the access";
    SOURCE_DOMAIN = 0x0103, "the rkey of a read or an atomic belongs to another protection domain or queue pair";
    CANNOT_INVALIDATE = 0x0109, "the rkey cannot be invalidated";
    RDMAP_VERSION = 0x0205, "the RDMAP version is not 1";
    OPCODE = 0x0206, "an opcode is unknown or out of place";
    STREAM = 0x0207, "a message is malformed, or an atomic is not aligned";
    PLACEMENT = 0x1000, "the receive's memory could not be written";
    SINK_KEY = 0x1100, "the rkey of a write or of a read's sink is not valid";
    SINK_BOUNDS = 0x1101, "a write or a read's response reaches outside its region";
    SINK_DOMAIN = 0x1102, "the rkey of a write belongs to another protection domain or queue pair";
    TAGGED_VERSION = 0x1104, "the DDP version of a tagged segment is not 1";
    QUEUE = 0x1201, "a message is on the wrong DDP queue";
    NO_BUFFER = 0x1202, "no receive was posted, which iWARP does not retry, or too many reads were outstanding";
    SEQUENCE = 0x1203, "a message's sequence number is not the next";
    OFFSET = 0x1204, "a segment does not follow from the one before it";
    TOO_LONG = 0x1205, "the message is longer than the receive";
    UNTAGGED_VERSION = 0x1206, "the DDP version of an untagged segment is not 1";
    CRC = 0x2002, "an FPDU's CRC is wrong";
    DEPTHS = 0x2006, "the peer wants more outstanding reads than were offered";
    NO_READINESS = 0x2007, "the two sides share no kind of ready-to-receive message";
}

impl Cause {
    /// Remote protection errors and tagged buffer errors.
    pub fn is_about_memory(self) -> bool {
        matches!(self.0 >> 8, 0x01 | 0x11)
    }

    /// What the request that provoked it completes with, if it has not completed yet.
    pub fn status(self) -> WcStatus {
        match self {
            _ if self.is_about_memory() => WcStatus::RemoteAccess,
            Self::LOCAL | Self::PLACEMENT => WcStatus::RemoteOperation,
            _ => WcStatus::RemoteInvalidRequest,
        }
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (layer {}, type {}, code {})", self.text(), self.0 >> 12, self.0 >> 8 & 0xf, self.0 & 0xff)
    }
}

/// Its segment's payload quotes the length and the headers of the segment at fault, as far as `quotes` says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Terminate {
    pub cause: Cause,
    pub quotes: u16,
}

impl Terminate {
    pub const LENGTH_AND_DDP: u16 = 0xc000;
    pub const READ_REQUEST: u16 = 0x2000;
}
