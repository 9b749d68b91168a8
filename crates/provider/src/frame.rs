//! What one send on a connection carries. Numbers are little-endian.
//!
//! | bytes | |
//! | --- | --- |
//! | 1 | [`Kind`] |
//! | 1 | which of the optional fields follow |
//! | 2 | [`Flow`] |
//! | 8, 8, 4 | tag, remote CQ data, request ID; each optional |
//! | the rest | the body |
//!
//! The header is this short so that an 8-byte message with a tag and CQ data fits the 32 bytes that share a cache line
//! with their completion.

use arrayvec::ArrayVec;

use crate::limits::MAX_PIECES;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    /// Carries only its [`Flow`]. It takes no credit, and none is returned for it.
    Credit,
    /// Carries only its [`Flow`], but takes a credit, and so may be sent at any time.
    #[default]
    FlowUpdate,
    /// The body is the message.
    Message,
    /// A long message. The body lists the [`Extent`]s that the receiver is to read once it has matched.
    Rendezvous,
    /// A message whose data stays with its sender, unregistered. The body is its length.
    Announce,
    /// Asks for the announced message that has this request ID. The body is the receive's own request ID.
    Pull,
    /// The two replies to a pull, with the receive's request ID. Their bodies are those of a message and of a
    /// rendezvous. An empty list of extents says that the sender could not register the data.
    PulledBytes,
    PulledExtents,
    /// Follow an RMA write and an RMA read. The body lists the [`Extent`]s, under the keys that the program gave.
    Written,
    Read,
    /// Asks for the rkeys of keys that the target's program chose. The body lists [`Extent`]s.
    LookUp,
    /// The reply to a look-up. The body is an rkey for each extent, or empty if one is not allowed.
    Keys,
    /// The first frame from an endpoint that listens on every address. The body is its port and then those addresses.
    Names,
    /// The body is the operation, the count of [`Extent`]s, those, the operands, and the values to compare.
    Atomic,
    /// Completes the operation that has this request ID. The body is a fault's number or zero, and then any fetched
    /// values.
    Answer,
}

#[rustfmt::skip]
const KINDS: [Kind; 15] = [
    Kind::Credit, Kind::FlowUpdate, Kind::Message, Kind::Rendezvous, Kind::Announce, Kind::Pull, Kind::PulledBytes,
    Kind::PulledExtents, Kind::Written, Kind::Read, Kind::LookUp, Kind::Keys, Kind::Names, Kind::Atomic, Kind::Answer,
];

const HAS_TAG: u8 = 1;
const HAS_DATA: u8 = 1 << 1;
const HAS_REQUEST_ID: u8 = 1 << 2;
const ON_MATCH: u8 = 1 << 3;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    pub kind: Kind,
    pub tag: Option<u64>,
    pub data: Option<u64>,
    /// The sender waits for an [`Kind::Answer`] with this number.
    pub request_id: Option<u32>,
    /// The answer is due when the message has matched, not when it has arrived.
    pub on_match: bool,
}

/// Flow control for the opposite direction. It is written into a frame just before the frame is posted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flow {
    /// How many receive slots have been reposted since the last frame.
    pub credits: u8,
    /// Send only answers, until a frame says otherwise.
    pub pause: bool,
    /// Announce messages and keep their data, until a frame says otherwise.
    pub defer: bool,
    /// This side counts remote accesses, so each RMA must be followed by a frame.
    pub counts_rma: bool,
}

impl Flow {
    #[inline(always)]
    pub fn write(self, frame: &mut [u8]) {
        frame[2..4].copy_from_slice(&[
            self.credits,
            u8::from(self.pause) | u8::from(self.defer) << 1 | u8::from(self.counts_rma) << 2,
        ]);
    }
}

#[inline(always)]
fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    let first;
    (first, *bytes) = bytes.split_first_chunk()?;
    Some(*first)
}

impl Header {
    #[inline(always)]
    pub fn len(&self) -> usize {
        4 + self.tag.map_or(0, |_| 8) + self.data.map_or(0, |_| 8) + self.request_id.map_or(0, |_| 4)
    }

    /// Returns the room for the body.
    #[inline(always)]
    pub fn write<'a>(&self, frame: &'a mut [u8]) -> &'a mut [u8] {
        let (mut fields, mut at) = (if self.on_match { ON_MATCH } else { 0 }, 4);
        for (field, value) in [(HAS_TAG, self.tag), (HAS_DATA, self.data)] {
            if let Some(value) = value {
                frame[at..at + 8].copy_from_slice(&value.to_le_bytes());
                (fields, at) = (fields | field, at + 8);
            }
        }
        if let Some(request_id) = self.request_id {
            frame[at..at + 4].copy_from_slice(&request_id.to_le_bytes());
            (fields, at) = (fields | HAS_REQUEST_ID, at + 4);
        }
        frame[..2].copy_from_slice(&[self.kind as u8, fields]);
        &mut frame[at..]
    }

    /// Also returns the body.
    #[inline(always)]
    pub fn read(mut frame: &[u8]) -> Option<(Self, Flow, &[u8])> {
        let [kind, fields, credits, wishes] = take(&mut frame)?;
        let header = Self {
            kind: *KINDS.get(usize::from(kind))?,
            tag: if fields & HAS_TAG != 0 { Some(u64::from_le_bytes(take(&mut frame)?)) } else { None },
            data: if fields & HAS_DATA != 0 { Some(u64::from_le_bytes(take(&mut frame)?)) } else { None },
            request_id: if fields & HAS_REQUEST_ID != 0 { Some(u32::from_le_bytes(take(&mut frame)?)) } else { None },
            on_match: fields & ON_MATCH != 0,
        };
        Some((
            header,
            Flow { credits, pause: wishes & 1 != 0, defer: wishes & 2 != 0, counts_rma: wishes & 4 != 0 },
            frame,
        ))
    }
}

/// A range of memory as a peer names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub address: u64,
    pub length: u32,
    pub key: u64,
}

pub type Extents = ArrayVec<Extent, MAX_PIECES>;

impl Extent {
    pub const BYTES: usize = 20;

    pub fn total(list: &[Self]) -> usize {
        list.iter().map(|extent| extent.length as usize).sum()
    }

    pub fn write_list(list: &[Self], to: &mut [u8]) {
        for (extent, to) in list.iter().zip(to.chunks_exact_mut(Self::BYTES)) {
            to[..8].copy_from_slice(&extent.address.to_le_bytes());
            to[8..12].copy_from_slice(&extent.length.to_le_bytes());
            to[12..].copy_from_slice(&extent.key.to_le_bytes());
        }
    }

    pub fn read_list(mut bytes: &[u8]) -> Option<Extents> {
        let mut list = Extents::new();
        while !bytes.is_empty() {
            let address = u64::from_le_bytes(take(&mut bytes)?);
            let (length, key) = (u32::from_le_bytes(take(&mut bytes)?), u64::from_le_bytes(take(&mut bytes)?));
            list.try_push(Self { address, length, key }).ok()?;
        }
        Some(list)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_header_reads_back_and_a_cut_one_is_refused() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let header = Header {
                kind: KINDS[random.usize(..KINDS.len())],
                tag: random.bool().then(|| random.u64(..)),
                data: random.bool().then(|| random.u64(..)),
                request_id: random.bool().then(|| random.u32(..)),
                on_match: random.bool(),
            };
            let (flow, mut frame) = (
                Flow { credits: random.u8(..), pause: random.bool(), defer: random.bool(), counts_rma: random.bool() },
                vec![0; header.len() + 3],
            );
            header.write(&mut frame).copy_from_slice(b"abc");
            flow.write(&mut frame);
            assert_eq!(Header::read(&frame), Some((header, flow, &b"abc"[..])));
            assert_eq!(Header::read(&frame[..random.usize(..header.len())]), None);
        }
    }

    #[test]
    fn a_list_of_extents_is_whole_and_short() {
        let (extent, mut bytes) = (Extent { address: u64::MAX - 1, length: 2, key: 3 }, [0; 5 * Extent::BYTES]);
        Extent::write_list(&[extent; 5], &mut bytes);
        assert_eq!(Extent::read_list(&bytes[..80]).as_deref(), Some(&[extent; 4][..]));
        assert_eq!((Extent::read_list(&bytes[..79]), Extent::read_list(&bytes)), (None, None));
    }
}
