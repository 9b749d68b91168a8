//! The other process, as it is reached without the engine.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::sync::{Barrier, OnceLock};

use super::THREADS;

pub struct Peer {
    socket: UnixStream,
    threads: Barrier,
    child: Option<Child>,
    /// Opened at its first use, when the child has certainly finished its `exec`.
    child_memory: OnceLock<File>,
}

impl Peer {
    /// Starts it as a child, with its end of the socket as standard input.
    pub fn start(command: &mut Command) -> Self {
        let (ours, theirs) = UnixStream::pair().unwrap();
        let child = command.stdin(OwnedFd::from(theirs)).spawn().unwrap();
        Self { child: Some(child), ..Self::parent(ours) }
    }

    pub fn parent(socket: UnixStream) -> Self {
        Self { socket, threads: Barrier::new(THREADS), child: None, child_memory: OnceLock::new() }
    }

    /// Returns what the other process passed.
    pub fn exchange<const N: usize>(&self, numbers: [u64; N]) -> [u64; N] {
        let mut bytes = numbers.map(u64::to_ne_bytes);
        let mut socket = &self.socket;
        let result = socket.write_all(bytes.as_flattened()).and_then(|()| socket.read_exact(bytes.as_flattened_mut()));
        result.expect("the other process has ended");
        bytes.map(u64::from_ne_bytes)
    }

    /// Returns once every worker thread of both processes has called it.
    pub fn barrier(&self) {
        if self.threads.wait().is_leader() {
            self.exchange([0]);
        }
        self.threads.wait();
    }

    /// `None` in the child, as Yama may keep it out of its parent's memory.
    pub fn read_memory(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        let pid = self.child.as_ref()?.id();
        let memory = self.child_memory.get_or_init(|| File::open(format!("/proc/{pid}/mem")).unwrap());
        let mut bytes = vec![0; length];
        memory.read_exact_at(&mut bytes, address).unwrap();
        Some(bytes)
    }

    pub fn finish(self) {
        if let Some(mut child) = self.child {
            let status = child.wait().unwrap();
            assert!(status.success(), "the other process ended with {status}");
        }
    }
}
