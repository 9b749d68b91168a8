//! MPA's request and reply, which are the first bytes of a connection in each direction.

const KEY_BYTES: usize = 16;
const FIXED_BYTES: usize = KEY_BYTES + 4;
const MAX_PRIVATE: usize = 512;

const MARKERS: u8 = 0x80;
const CRC: u8 = 0x40;
const REJECTED: u8 = 0x20;
const ENHANCED: u8 = 0x10;
/// Each depth has two flags above it.
const HIGH: u16 = 0x8000;
const LOW: u16 = 0x4000;
const DEPTH: u16 = LOW - 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Request,
    Reply,
}

impl Role {
    fn key(self) -> &'static [u8; KEY_BYTES] {
        match self {
            Self::Request => b"MPA ID Req Frame",
            Self::Reply => b"MPA ID Rep Frame",
        }
    }
}

/// The empty messages by which the active side can say that it is ready to receive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Readiness {
    pub send: bool,
    pub write: bool,
    pub read: bool,
}

/// What revision 2 puts before the private data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Enhanced {
    /// How many reads and atomics the frame's sender serves at once, and how many it issues.
    pub ird: u16,
    pub ord: u16,
    /// Present if either side may send first.
    pub readiness: Option<Readiness>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    pub role: Role,
    pub revision: u8,
    pub wants_markers: bool,
    pub wants_crc: bool,
    pub is_rejection: bool,
    pub enhanced: Option<Enhanced>,
    pub private: Vec<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FrameError {
    #[error("its first bytes are not an MPA frame's: it does not speak iWARP")]
    Key,
    #[error("its MPA revision is {0}, not 1 or 2")]
    Revision(u8),
    #[error("its MPA frame cannot have {0} B of private data")]
    Length(usize),
}

impl Frame {
    /// How many more bytes a frame that starts with `bytes` has at least. Data that is no MPA frame is rejected at its
    /// first wrong byte.
    pub fn missing(role: Role, bytes: &[u8]) -> Result<usize, FrameError> {
        if bytes.iter().zip(role.key()).any(|(seen, expected)| seen != expected) {
            return Err(FrameError::Key);
        }
        let Some(&[_, revision, high, low]) = bytes.get(KEY_BYTES..FIXED_BYTES) else {
            return Ok(FIXED_BYTES - bytes.len());
        };
        match usize::from(u16::from_be_bytes([high, low])) {
            _ if !matches!(revision, 1 | 2) => Err(FrameError::Revision(revision)),
            length if length > MAX_PRIVATE => Err(FrameError::Length(length)),
            length => Ok((FIXED_BYTES + length).saturating_sub(bytes.len())),
        }
    }

    /// `None` until `bytes` hold the whole frame.
    pub fn parse(role: Role, bytes: &[u8]) -> Result<Option<Self>, FrameError> {
        let (0, Some(&[flags, revision, high, low])) = (Self::missing(role, bytes)?, bytes.get(KEY_BYTES..FIXED_BYTES))
        else {
            return Ok(None);
        };
        let (mut private, mut enhanced) = (&bytes[FIXED_BYTES..][..u16::from_be_bytes([high, low]).into()], None);
        if revision == 2 && flags & ENHANCED != 0 {
            let (&[a, b, c, d], rest) = private.split_first_chunk().ok_or(FrameError::Length(private.len()))?;
            let (ird, ord) = (u16::from_be_bytes([a, b]), u16::from_be_bytes([c, d]));
            let kinds = Readiness { send: ird & LOW != 0, write: ord & HIGH != 0, read: ord & LOW != 0 };
            let readiness = (ird & HIGH != 0).then_some(kinds);
            (private, enhanced) = (rest, Some(Enhanced { ird: ird & DEPTH, ord: ord & DEPTH, readiness }));
        }
        let [wants_markers, wants_crc, is_rejection] = [MARKERS, CRC, REJECTED].map(|flag| flags & flag != 0);
        Ok(Some(Self { role, revision, wants_markers, wants_crc, is_rejection, enhanced, private: private.to_vec() }))
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut data = Vec::new();
        if let Some(Enhanced { ird, ord, readiness }) = self.enhanced {
            let kinds = readiness.unwrap_or_default();
            for (depth, high, low) in [(ird, readiness.is_some(), kinds.send), (ord, kinds.write, kinds.read)] {
                data.extend((depth & DEPTH | (u16::from(high) * HIGH) | (u16::from(low) * LOW)).to_be_bytes());
            }
        }
        data.extend(&self.private);
        let flags = [
            (self.wants_markers, MARKERS),
            (self.wants_crc, CRC),
            (self.is_rejection, REJECTED),
            (self.enhanced.is_some(), ENHANCED),
        ];
        let flags = flags.into_iter().map(|(is_set, flag)| u8::from(is_set) * flag).sum();
        [&self.role.key()[..], &[flags, self.revision], &(data.len() as u16).to_be_bytes(), &data].concat()
    }
}
