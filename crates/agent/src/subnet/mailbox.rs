//! Carries messages of any length between the agent and a program's open port.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;

use rustix::fs::MemfdFlags;
use rustix::io::Errno;
use serde::{Deserialize, Serialize};
use sys::ParentOnly;

use super::{Envelope, MAX_MESSAGE};
use crate::socket;

const MAX_INLINE: usize = 2048;
/// How much may wait for a program that does not read.
const BACKLOG_BYTES: usize = 2 * MAX_MESSAGE;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Body {
    Inline(Vec<u8>),
    /// This many bytes, in a file that comes with the message.
    InFile(usize),
}

impl Body {
    pub fn pack(bytes: &[u8]) -> io::Result<(Self, Option<OwnedFd>)> {
        if bytes.len() <= MAX_INLINE {
            return Ok((Self::Inline(bytes.to_vec()), None));
        }
        let mut file =
            File::from(sys::above_standard_streams(rustix::fs::memfd_create("softfabric-mad", MemfdFlags::CLOEXEC)?)?);
        file.write_all(bytes)?;
        Ok((Self::InFile(bytes.len()), Some(file.into())))
    }

    pub fn unpack(self, file: Option<OwnedFd>, most: usize) -> io::Result<Vec<u8>> {
        match (self, file) {
            (Self::Inline(bytes), _) => Ok(bytes),
            (Self::InFile(length), Some(file)) if length <= most => {
                let mut bytes = vec![0; length];
                File::from(file).read_exact_at(&mut bytes, 0).map(|()| bytes)
            }
            _ => Err(Errno::PROTO.into()),
        }
    }
}

/// The agent's end. It never blocks.
pub(super) struct Mailbox {
    socket: ParentOnly,
    backlog: VecDeque<(Envelope, Vec<u8>)>,
    bytes: usize,
    /// Something has been posted since the last flush.
    pub has_news: bool,
}

impl Mailbox {
    pub fn new(socket: OwnedFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&socket, true)?;
        Ok(Self { socket: socket.into(), backlog: VecDeque::new(), bytes: 0, has_news: false })
    }

    /// Keeps it for the next [`Self::flush`]. False if there is no room for it.
    pub fn post(&mut self, envelope: Envelope, mad: Vec<u8>) -> bool {
        if self.bytes + mad.len() > BACKLOG_BYTES {
            return false;
        }
        self.bytes += mad.len();
        self.backlog.push_back((envelope, mad));
        self.has_news = true;
        true
    }

    pub fn is_behind(&self) -> bool {
        !self.backlog.is_empty()
    }

    pub fn flush(&mut self) {
        self.has_news = false;
        while let Some((envelope, mad)) = self.backlog.front() {
            let sent = Body::pack(mad).and_then(|(body, file)| {
                socket::send(&self.socket, &(envelope, body), file.as_ref().map(AsFd::as_fd).as_slice())
            });
            if sent.is_err_and(|error| error.kind() != ErrorKind::BrokenPipe) {
                return;
            }
            self.bytes -= mad.len();
            self.backlog.pop_front();
        }
    }
}
