//! MPA's framing without markers: a length, a DDP segment, padding to four bytes, and a CRC32C of all that.

use crc_fast::{CrcAlgorithm, Digest};

use super::Cause;

pub const LENGTH_BYTES: usize = 2;
const CRC_BYTES: usize = 4;
/// The largest payload that we put in one segment. With any header it stays under 64,768 B, the longest that MPA lets a
/// sender make.
pub const MAX_PAYLOAD: u32 = 63 << 10;

/// The length of the FPDU that starts with these two bytes.
#[inline]
pub fn fpdu_bytes(length_field: [u8; LENGTH_BYTES]) -> usize {
    (LENGTH_BYTES + usize::from(u16::from_be_bytes(length_field))).next_multiple_of(4) + CRC_BYTES
}

/// Checks a whole FPDU, and returns the segment in it.
#[inline]
pub fn open_fpdu(fpdu: &[u8]) -> Result<&[u8], Cause> {
    let (covered, crc) = fpdu.split_last_chunk::<CRC_BYTES>().ok_or(Cause::CRC)?;
    let (length, rest) = covered.split_first_chunk().ok_or(Cause::CRC)?;
    let is_intact = crc_fast::checksum(CrcAlgorithm::Crc32Iscsi, covered) as u32 == u32::from_le_bytes(*crc);
    rest.get(..u16::from_be_bytes(*length).into()).filter(|_| is_intact).ok_or(Cause::CRC)
}

/// The CRC of an FPDU that is being built.
pub struct Crc(Digest);

impl Crc {
    /// `head` starts with the length field.
    #[inline]
    pub fn new(head: &[u8]) -> Self {
        let mut crc = Self(Digest::new(CrcAlgorithm::Crc32Iscsi));
        crc.update(head);
        crc
    }

    #[inline]
    pub fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    /// Appends the padding and the CRC.
    #[inline]
    pub fn finish(mut self, out: &mut Vec<u8>) {
        let padding = &[0; 3][..(self.0.get_amount().wrapping_neg() % 4) as usize];
        if !padding.is_empty() {
            self.update(padding);
            out.extend_from_slice(padding);
        }
        out.extend_from_slice(&(self.0.finalize() as u32).to_le_bytes());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_crc_is_that_of_iscsi_with_its_low_byte_first() {
        let mut trailer = Vec::new();
        Crc::new(&[0; 32]).finish(&mut trailer);
        assert_eq!(trailer, [0xaa, 0x36, 0x91, 0x8a]);
    }
}
