//! FPDUs on their way into a socket.
//!
//! A long payload goes from the program's memory straight to the kernel. What the kernel does not take is copied, so
//! that nothing here refers to a region between calls, and what follows a CRC is what it was computed over.

use std::cell::RefCell;

use rustix::io::Errno;
use sys::Span;
use sys::tcp::Socket;
use wire::iwarp::{Crc, Header};

/// A batch is closed at this size, so that what the CRC has read is still cached when the kernel copies it.
const BATCH_BYTES: usize = 240 << 10;
const BATCH_SPANS: usize = 64;

sys::per_thread! {
    /// Lent to each batch, so that an idle connection holds no buffer.
    static SPARE: Vec<u8> = Vec::new();
}

/// What a socket had no room for.
#[derive(Default)]
pub struct Outbox {
    pub bytes: Vec<u8>,
    taken: usize,
}

impl Outbox {
    /// Returns whether the socket has it all.
    #[inline]
    pub fn flush(&mut self, socket: &Socket) -> Result<bool, Errno> {
        if !self.bytes.is_empty() {
            self.taken += socket.send(&self.bytes[self.taken..])?;
            if self.taken == self.bytes.len() {
                self.taken = 0;
                self.bytes.clear();
            }
        }
        Ok(self.bytes.is_empty())
    }

    pub fn release_memory(&mut self) {
        self.bytes.shrink_to_fit();
    }
}

/// The FPDUs of one system call.
pub struct Batch<'a> {
    staged: Vec<u8>,
    /// Payloads that stay where they are, each with the offset in `staged` before which it goes.
    borrowed: Vec<(usize, Span<'a>)>,
    borrowed_bytes: usize,
}

impl<'a> Batch<'a> {
    #[inline]
    pub fn new() -> Self {
        Self { staged: SPARE.with(RefCell::take), borrowed: Vec::new(), borrowed_bytes: 0 }
    }

    pub fn is_full(&self) -> bool {
        self.staged.len() + self.borrowed_bytes >= BATCH_BYTES || self.borrowed.len() >= BATCH_SPANS
    }

    /// Adds nothing if `fill` fails.
    #[inline]
    pub fn push_copied<E>(
        &mut self,
        header: &Header,
        length: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let start = self.staged.len();
        header.emit(length, &mut self.staged);
        if length != 0 {
            let payload = self.staged.len();
            self.staged.resize(payload + length, 0);
            fill(&mut self.staged[payload..]).inspect_err(|_| self.staged.truncate(start))?;
        }
        Crc::new(&self.staged[start..]).finish(&mut self.staged);
        Ok(())
    }

    pub fn push_borrowed(&mut self, header: &Header, payload: &[Span<'a>]) {
        let (start, length) = (self.staged.len(), payload.iter().map(|span| span.len()).sum());
        header.emit(length, &mut self.staged);
        let mut crc = Crc::new(&self.staged[start..]);
        for &span in payload {
            // SAFETY: these are the bytes of a request under way, which verbs forbids its program to change.
            crc.update(unsafe { span.as_slice() });
            self.borrowed.push((self.staged.len(), span));
        }
        self.borrowed_bytes += length;
        crc.finish(&mut self.staged);
    }

    fn spans(&self) -> impl Iterator<Item = Span<'_>> {
        let (mut start, tail) = (0, self.borrowed.last().map_or(0, |&(offset, _)| offset));
        let pairs = self.borrowed.iter().flat_map(move |&(offset, payload)| {
            [Span::source(&self.staged[std::mem::replace(&mut start, offset)..offset]), payload]
        });
        pairs.chain([Span::source(&self.staged[tail..])])
    }

    /// `outbox` must be empty, and gets the rest. Returns whether there is none.
    #[inline]
    pub fn send(self, socket: &Socket, outbox: &mut Outbox) -> Result<bool, Errno> {
        let mut taken = match self.staged.len() {
            0 => return Ok(true),
            _ if self.borrowed.is_empty() => socket.send(&self.staged)?,
            _ => socket.send_spans(self.spans())?,
        };
        if taken == self.staged.len() + self.borrowed_bytes {
            return Ok(true);
        }
        for span in self.spans() {
            let (gone, rest) = span.split(taken);
            taken -= gone.len();
            rest.append_to(&mut outbox.bytes);
        }
        Ok(false)
    }
}

impl Drop for Batch<'_> {
    #[inline]
    fn drop(&mut self) {
        self.staged.clear();
        SPARE.with(|spare| spare.replace(std::mem::take(&mut self.staged)));
    }
}
