//! Copies to and from another process's memory through the kernel, with no help from that process.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::sync::atomic::{Ordering::*, fence};

use arrayvec::ArrayVec;
use procfs_core::FromRead;
use procfs_core::process::Stat;
use rustix::io::Errno;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags};

use crate::arch::KEEPS_STORE_ORDER;
use crate::span::last_word_length;
use crate::{MAX_PIECES, Scratch, Span};

/// The kernel moves just under 2 GiB in one call.
const MOST_PER_CALL: usize = 1 << 30;

/// A range in some process's address space.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Extent {
    pub address: u64,
    pub length: u64,
}

impl Extent {
    pub fn overlaps(self, other: Self) -> bool {
        self.address < other.address.saturating_add(other.length)
            && other.address < self.address.saturating_add(self.length)
    }

    /// The first `length` bytes, or as many as there are, and the rest.
    pub fn split(self, length: u64) -> (Self, Self) {
        let length = length.min(self.length);
        (Self { length, ..self }, Self { address: self.address + length, length: self.length - length })
    }
}

impl From<Span<'_>> for Extent {
    fn from(span: Span<'_>) -> Self {
        Self { address: span.address() as u64, length: span.len() as u64 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    ToPeer,
    FromPeer,
}

/// A way into one process's memory.
pub enum PeerMemory {
    /// `process_vm_readv` and `process_vm_writev`: one copy, but a process id can be reused.
    CrossMemory(Pid),
    /// The process's own `/proc/self/mem`: two copies, bound to one address space, and allowed under seccomp.
    File(crate::Descriptor),
}

/// A page that only this process has, at a random address. A peer's copy begins with one byte of it, and the kernel stops
/// at the first range that fails. So a copy reaches nothing in another process that has got our process id, nor after
/// `exec`, nor once the guard has been dropped.
pub struct Guard(Scratch);

impl Guard {
    pub fn new() -> io::Result<Self> {
        let mut random = [0; 8];
        rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())?;
        // These bytes lie at the top of the address space, which has from 39 to 48 bits. The kernel puts neither programs
        // nor their mappings in its second quarter.
        // SAFETY: the call has no precondition.
        let quarter = unsafe { libc::getauxval(libc::AT_RANDOM) }.next_power_of_two() / 4;
        let page = rustix::param::page_size() as u64;
        Scratch::near(quarter + u64::from_ne_bytes(random) % quarter / page * page, 1).map(Self)
    }

    pub fn address(&self) -> u64 {
        self.0.extent().address
    }

    /// False in a child that has its own copy of the memory, however it was forked.
    pub(crate) fn is_here(&self) -> bool {
        crate::is_mapped(self.0.extent())
    }
}

/// The letter for the state of the process or thread that has this directory under `/proc`.
pub fn process_state(directory: impl std::fmt::Display) -> Option<char> {
    crate::uncancellable(|| Stat::from_file(format!("/proc/{directory}/stat"))).ok().map(|stat| stat.state)
}

/// Whether each thread of a process has been seen stopped, by a signal or a debugger, during this call.
pub fn is_stopped(pid: u32) -> bool {
    let is_at_rest = |task: io::Result<std::fs::DirEntry>| {
        let state = task.ok().and_then(|task| process_state(format_args!("{pid}/task/{}", task.file_name().display())));
        matches!(state, Some('T' | 't' | 'Z'))
    };
    crate::uncancellable(|| std::fs::read_dir(format!("/proc/{pid}/task")).is_ok_and(|mut tasks| tasks.all(is_at_rest)))
}

impl PeerMemory {
    /// Moves equally long lists. On a write the last aligned word lands last, and whole.
    ///
    /// Fails with EFAULT where a page is missing, and with ESRCH once the process is gone. `guard` is the address of its
    /// [`Guard`], and ESTALE says that this is no longer there.
    ///
    /// # Safety
    /// The process may be this one, so `remote` must be memory that it has given over to requests.
    #[inline]
    pub unsafe fn transfer(
        &self,
        guard: Option<u64>,
        direction: Direction,
        local: &[Span<'_>],
        remote: &[Extent],
    ) -> io::Result<()> {
        // A program may take any write as a sign that the earlier ones have landed.
        fence(Release);
        // One word, or any read, needs no cutting.
        if let (Self::CrossMemory(pid), [span], [extent]) = (self, local, remote)
            && span.len()
                <= if direction == Direction::ToPeer {
                    last_word_length((extent.address + extent.length) as usize)
                } else {
                    MOST_PER_CALL
                }
        {
            let address = if direction == Direction::ToPeer { span.address() } else { span.writable_address() };
            let moved = cross_memory(
                *pid,
                guard,
                direction,
                &[libc::iovec { iov_base: address as *mut _, iov_len: span.len() }],
                remote,
            )?;
            return if moved == span.len() { Ok(()) } else { Err(Errno::FAULT.into()) };
        }
        self.transfer_lists(guard, direction, local, remote)
    }

    /// Fills `bytes` from that address of the process.
    pub fn read(&self, address: u64, bytes: &mut [u8]) -> io::Result<()> {
        let from = Extent { address, length: bytes.len() as u64 };
        // SAFETY: the kernel only reads there, and fails if it cannot.
        unsafe { self.transfer(None, Direction::FromPeer, &[Span::sink(bytes)], &[from]) }
    }

    fn transfer_lists(
        &self,
        guard: Option<u64>,
        direction: Direction,
        local: &[Span<'_>],
        remote: &[Extent],
    ) -> io::Result<()> {
        let Some(last) = remote.iter().rfind(|extent| extent.length != 0) else { return Ok(()) };
        let total: usize = local.iter().map(|span| span.len()).sum();
        let tail = match direction {
            Direction::ToPeer => last_word_length((last.address + last.length) as usize),
            Direction::FromPeer => 0,
        };
        let mut pieces = ArrayVec::<libc::iovec, { MAX_PIECES + 1 }>::new();
        // The kernel copies each local piece with a string instruction, whose stores are unordered among themselves.
        let mut body = total.saturating_sub(tail);
        for span in local {
            let (before, after) = span.split(body);
            body -= before.len();
            for part in [before, after].into_iter().filter(|part| !part.is_empty()) {
                let address = if direction == Direction::ToPeer { part.address() } else { part.writable_address() };
                pieces.push(libc::iovec { iov_base: address as *mut _, iov_len: part.len() });
            }
        }
        match self {
            // The kernel puts no fence between the pieces of one call.
            Self::CrossMemory(pid) if total <= MOST_PER_CALL && (KEEPS_STORE_ORDER || tail == 0) => {
                match cross_memory(*pid, guard, direction, &pieces, remote)? {
                    moved if moved == total => Ok(()),
                    _ => Err(Errno::FAULT.into()),
                }
            }
            _ => self.transfer_piecewise(guard, direction, &pieces, remote),
        }
    }

    fn transfer_piecewise(
        &self,
        guard: Option<u64>,
        direction: Direction,
        local: &[libc::iovec],
        remote: &[Extent],
    ) -> io::Result<()> {
        let mut extents = remote.iter().copied();
        let mut extent = Extent::default();
        for mut piece in local.iter().copied() {
            while piece.iov_len != 0 {
                while extent.length == 0 {
                    extent = extents.next().ok_or(Errno::INVAL)?;
                }
                let part =
                    libc::iovec { iov_len: piece.iov_len.min(extent.length as usize).min(MOST_PER_CALL), ..piece };
                fence(Release);
                let moved = match self {
                    Self::CrossMemory(pid) => cross_memory(*pid, guard, direction, &[part], &[extent])?,
                    Self::File(file) => through_file(file, direction, part, extent.address)?,
                };
                piece = libc::iovec { iov_base: piece.iov_base.wrapping_add(moved), iov_len: piece.iov_len - moved };
                extent = extent.split(moved as u64).1;
            }
        }
        Ok(())
    }

    /// A copy of one of the process's descriptors. It takes the same permission as cross-memory attach.
    pub fn copy_descriptor(&self, fd: RawFd) -> io::Result<OwnedFd> {
        let Self::CrossMemory(pid) = self else { return Err(Errno::PERM.into()) };
        let process = rustix::process::pidfd_open(*pid, PidfdFlags::empty())?;
        Ok(rustix::process::pidfd_getfd(process, fd, PidfdGetfdFlags::empty())?)
    }
}

#[inline]
fn cross_memory(
    pid: Pid,
    guard: Option<u64>,
    direction: Direction,
    local: &[libc::iovec],
    remote: &[Extent],
) -> io::Result<usize> {
    let call = match direction {
        Direction::ToPeer => libc::process_vm_writev,
        Direction::FromPeer => libc::process_vm_readv,
    };
    let (pid, mut byte) = (pid.as_raw_nonzero().get(), 0_u8);
    let (mut ours, mut theirs) = (ArrayVec::<_, { MAX_PIECES + 2 }>::new(), ArrayVec::<_, { MAX_PIECES + 2 }>::new());
    if let Some(address) = guard {
        ours.push(libc::iovec { iov_base: (&raw mut byte).cast(), iov_len: 1 });
        theirs.push(Extent { address, length: 1 });
    }
    ours.try_extend_from_slice(local).and(theirs.try_extend_from_slice(remote)).map_err(|_| Errno::INVAL)?;
    // SAFETY: the local pieces come from spans, and an `Extent` is laid out as an `iovec`.
    let moved = unsafe { call(pid, ours.as_ptr(), ours.len() as _, theirs.as_ptr().cast(), theirs.len() as _, 0) };
    match (usize::try_from(moved).map_err(|_| io::Error::last_os_error()), guard) {
        (Ok(1), Some(_)) if local.iter().any(|piece| piece.iov_len != 0) => Err(Errno::FAULT.into()),
        (Ok(moved), Some(_)) => Ok(moved - 1),
        (Err(error), Some(_)) if Errno::from_io_error(&error) == Some(Errno::FAULT) => Err(Errno::STALE.into()),
        (outcome, _) => outcome,
    }
}

fn through_file(file: &crate::Descriptor, direction: Direction, local: libc::iovec, address: u64) -> io::Result<usize> {
    let call = match direction {
        Direction::ToPeer => libc::SYS_pwrite64,
        Direction::FromPeer => libc::SYS_pread64,
    };
    // SAFETY: the piece comes from a span. The raw system call, as libc's is a cancellation point.
    match unsafe { libc::syscall(call, file.as_fd().as_raw_fd(), local.iov_base, local.iov_len, address) } {
        0 => Err(Errno::SRCH.into()),
        moved => usize::try_from(moved).map_err(|_| Errno::FAULT.into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_behind_a_guard_that_is_gone_moves_nothing() {
        let (memory, guard, mut target) =
            (PeerMemory::CrossMemory(rustix::process::getpid()), Guard::new().unwrap(), [0]);
        let (address, to) = (guard.address(), Extent::from(Span::sink(&mut target)));
        // SAFETY: the range is this test's array.
        let write =
            |byte| unsafe { memory.transfer(Some(address), Direction::ToPeer, &[Span::source(&[byte])], &[to]) };
        write(1).unwrap();
        drop(guard);
        assert_eq!((write(2).unwrap_err().raw_os_error(), std::hint::black_box(target)), (Some(libc::ESTALE), [1]));
    }

    #[test]
    fn both_ways_carry_uneven_lists_and_report_a_missing_page() {
        let file = std::fs::File::options().read(true).write(true).open("/proc/self/mem").unwrap();
        for memory in [PeerMemory::CrossMemory(rustix::process::getpid()), PeerMemory::File(OwnedFd::from(file).into())]
        {
            // SAFETY: the ranges are this test's vectors, or not mapped.
            let transfer =
                |way, local: &[Span<'_>], remote: &[Extent]| unsafe { memory.transfer(None, way, local, remote) };
            let source: Vec<u8> = (0..100).collect();
            let (mut target, mut back) = (vec![0; 100], vec![0; 100]);
            let (from, to) = (Span::source(&source).split(97), Extent::from(Span::sink(&mut target)).split(13));
            transfer(Direction::ToPeer, &[from.0, from.1], &[to.0, to.1]).unwrap();
            transfer(Direction::FromPeer, &[Span::sink(&mut back)], &[to.0, to.1]).unwrap();
            assert_eq!(back, source);
            let missing = transfer(Direction::ToPeer, &[from.1], &[Extent { address: 8, length: 3 }]);
            assert_eq!(missing.unwrap_err().raw_os_error(), Some(libc::EFAULT));
        }
    }
}
