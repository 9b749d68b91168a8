//! Finds the FPDUs in a stream that arrives in pieces of any length.

use wire::iwarp::{Cause, LENGTH_BYTES, Segment, fpdu_bytes, open_fpdu};

/// An FPDU that lies within one piece is not copied.
#[derive(Default)]
pub struct Deframer {
    partial: Vec<u8>,
}

fn length_of(start: &[u8]) -> usize {
    start.first_chunk().map_or(LENGTH_BYTES, |&field| fpdu_bytes(field))
}

impl Deframer {
    /// Hands over each segment that `bytes` complete, once its CRC is found good. An error ends the stream.
    #[inline]
    pub fn feed<E: From<Cause>>(
        &mut self,
        mut bytes: &[u8],
        mut take: impl FnMut(Segment<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        while !self.partial.is_empty() && !bytes.is_empty() {
            let (more, rest) = bytes.split_at(bytes.len().min(length_of(&self.partial) - self.partial.len()));
            self.partial.extend_from_slice(more);
            bytes = rest;
            if self.partial.len() == length_of(&self.partial) {
                take(Segment::parse(open_fpdu(&self.partial)?)?)?;
                self.partial.clear();
            }
        }
        while let Some((fpdu, rest)) = bytes.split_at_checked(length_of(bytes)) {
            take(Segment::parse(open_fpdu(fpdu)?)?)?;
            bytes = rest;
        }
        self.partial.extend_from_slice(bytes);
        Ok(())
    }

    pub fn is_between_fpdus(&self) -> bool {
        self.partial.is_empty()
    }
}
