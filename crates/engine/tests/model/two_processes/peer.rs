//! The other process, as it is reached without the engine.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, ExitStatus};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Barrier, OnceLock};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};

use super::{THREADS, TIMEOUT};

pub struct Peer {
    socket: UnixStream,
    threads: Barrier,
    missed_barrier: AtomicBool,
    child: Option<Child>,
    /// Opened at its first use, when the child has certainly finished its `exec`.
    child_memory: OnceLock<Option<File>>,
}

impl Peer {
    /// Starts it as a child, with its end of the socket as standard input.
    pub fn start(command: &mut Command) -> Self {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let child = command.stdin(OwnedFd::from(theirs)).spawn().unwrap();
        Self { child: Some(child), ..Self::parent(ours) }
    }

    pub fn parent(socket: UnixStream) -> Self {
        Self {
            socket,
            threads: Barrier::new(THREADS),
            missed_barrier: false.into(),
            child: None,
            child_memory: OnceLock::new(),
        }
    }

    /// Returns what the other process passed.
    pub fn exchange<const N: usize>(&self, numbers: [u64; N]) -> [u64; N] {
        self.try_exchange(numbers).expect("the other process has ended")
    }

    fn try_exchange<const N: usize>(&self, numbers: [u64; N]) -> Option<[u64; N]> {
        let (mut bytes, mut socket) = (numbers.map(u64::to_ne_bytes), &self.socket);
        socket.write_all(bytes.as_flattened()).and_then(|()| socket.read_exact(bytes.as_flattened_mut())).ok()?;
        Some(bytes.map(u64::from_ne_bytes))
    }

    /// What to poll for its end.
    pub fn end(&self) -> PollFd<'_> {
        PollFd::new(&self.socket, PollFlags::RDHUP)
    }

    pub fn ends_within(&self, timeout: Duration) -> bool {
        let timeout = timeout.try_into().unwrap();
        rustix::io::retry_on_intr(|| rustix::event::poll(&mut [self.end()], Some(&timeout))).unwrap() != 0
    }

    /// Returns once every worker thread of both processes has called it. `None` if the other process has ended instead.
    pub fn barrier(&self) -> Option<()> {
        if self.threads.wait().is_leader() {
            self.missed_barrier.store(self.try_exchange([0]).is_none(), Relaxed);
        }
        self.threads.wait();
        (!self.missed_barrier.load(Relaxed)).then_some(())
    }

    /// `None` in the child, as Yama may keep it out of its parent's memory, and once the child has ended.
    pub fn read_memory(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        let pid = self.child.as_ref()?.id();
        let memory = self.child_memory.get_or_init(|| File::open(format!("/proc/{pid}/mem")).ok());
        let mut bytes = vec![0; length];
        let is_read = memory.as_ref().is_some_and(|memory| memory.read_exact_at(&mut bytes, address).is_ok());
        assert!(is_read || self.ends_within(TIMEOUT), "the memory of the other process cannot be read");
        is_read.then_some(bytes)
    }

    /// `None` in the child.
    pub fn finish(self) -> Option<ExitStatus> {
        Some(self.child?.wait().unwrap())
    }
}
