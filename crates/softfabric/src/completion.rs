//! Posted requests and their completions.

use std::fmt;

use crate::queues::WaitFor;
use crate::{Buffer, Connection, Peer, Result};

/// Tells the requests of one connection apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RequestId(pub(crate) u64);

/// What a request did, with the buffer that it had taken.
#[derive(Debug)]
#[non_exhaustive]
pub enum Done {
    /// A message has been sent.
    Sent(Buffer),
    /// A message has arrived. It is the whole of the buffer's length.
    Received(Buffer),
    /// A datagram has arrived from this sender.
    ReceivedFrom(Buffer, Box<Peer>),
    /// The peer has written this many bytes with immediate data, which used up a receive. Its buffer is empty, and has the
    /// [`immediate`](Buffer::immediate) data.
    PeerWrote(Buffer, u32),
    /// The peer's memory has been written.
    Written(Buffer),
    /// The peer's memory has been read into the buffer.
    Read(Buffer),
    /// An atomic has run. This is what the word was before.
    Fetched(u64),
}

impl Done {
    /// The buffer, which only an atomic lacks.
    #[inline]
    pub fn into_buffer(self) -> Option<Buffer> {
        match self {
            Self::Sent(buffer) | Self::Received(buffer) | Self::Written(buffer) | Self::Read(buffer) => Some(buffer),
            Self::ReceivedFrom(buffer, _) | Self::PeerWrote(buffer, _) => Some(buffer),
            Self::Fetched(_) => None,
        }
    }

    pub(crate) fn into_value(self) -> Option<u64> {
        if let Self::Fetched(value) = self { Some(value) } else { None }
    }
}

/// The end of a request. Receives end in the order that they were posted, and so do all other requests.
#[derive(Debug)]
#[non_exhaustive]
pub struct Completion {
    /// Which request it was.
    pub id: RequestId,
    /// Its result. An error holds the buffer too.
    pub outcome: Result<Done>,
}

/// A request in flight. Unless you [`wait`](Self::wait) for it, its completion comes from
/// [`Connection::next_completion`], [`Connection::try_next`] or [`Connection::poll`].
pub struct Pending<'c, T> {
    pub(crate) connection: &'c mut Connection,
    pub(crate) id: RequestId,
    pub(crate) result: fn(Done) -> Option<T>,
}

impl<T> Pending<'_, T> {
    /// The id that its completion will have.
    #[inline]
    pub fn id(&self) -> RequestId {
        self.id
    }

    /// Blocks until this request ends. The completions of others are kept for later, and so is its own after a timeout.
    #[inline]
    pub fn wait(self) -> Result<T> {
        let done = self.connection.wait_for(WaitFor::Request(self.id))?.outcome?;
        Ok((self.result)(done).expect("a request ends as the kind that it is"))
    }
}

impl<T> fmt::Debug for Pending<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Pending").field(&self.id).finish()
    }
}
