//! How requests keep off pages that this process is giving up, or has. `sys::pins` follows the pages themselves.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use shm::{Holder, key_slot};
use sys::pins::{self, Label, State};
use sys::{Blocked, Extent, Unpoisoned};
use verbs::{Access, KeyFault};

use super::Peer;
use super::withdrawal::LONGEST_REQUEST;

/// A thread that has been blocked for this long is waiting for a lock that the caller holds, such as the allocator's.
const LONGEST_BLOCKED: Duration = Duration::from_millis(100);
/// A collector may have suspended a thread in a signal's handler until the caller is done. Looks are counted, about one a
/// millisecond, as the clock runs on while a debugger has stopped both.
const MOST_LOOKS: u32 = 10_000;

impl Peer {
    /// Checks a part of one of this process's regions, once no call is changing its pages. Returns `access` with the
    /// region's kind as it is by then.
    #[cold]
    pub(super) fn access_if_whole(&self, region: usize, access: Access, part: Extent) -> Result<Access, KeyFault> {
        let blocks = self.gpu_blocks.locked().get(&region).cloned();
        let pin = self.pins.locked().get(&region).cloned();
        let is_whole = match (blocks, pin) {
            (Some(blocks), _) => blocks.is_whole(part),
            (None, Some(pin)) => {
                pin.wait_while_held();
                pin.is_whole(part)
            }
            (None, None) => false,
        };
        let kind = self.arena.key_record(region)?.access() & Access::KIND;
        if is_whole { Ok((access - Access::KIND) | kind) } else { Err(KeyFault::Unmapped) }
    }
}

/// The wait for one request.
struct Wait {
    request: u64,
    since: Instant,
    looks: u32,
    is_revoked: bool,
}

impl pins::Owner for Peer {
    fn publish(&self, Label { key, access }: Label, State { may_have_lost, is_protected }: State) {
        let mut access = Access::from_bits_retain(access);
        if may_have_lost || is_protected {
            access |= Access::MAY_FAULT;
        }
        // A region that is paged on demand follows its addresses to whatever is mapped there, as far as that allows.
        if !access.contains(Access::ON_DEMAND) {
            access.set(Access::LOST_PAGES, may_have_lost);
            access |= if is_protected { Access::PROTECTED | Access::OWNER_ONLY } else { Access::empty() };
        }
        self.arena.key_record(key_slot(key)).into_iter().for_each(|record| record.set_access(access));
    }

    fn wait_for_copies(&self) {
        let mut current = None::<Wait>;
        let keep_waiting = |Holder { process, thread, request }| {
            current.take_if(|wait| wait.request != request);
            let wait =
                current.get_or_insert_with(|| Wait { request, since: Instant::now(), looks: 0, is_revoked: false });
            wait.looks += 1;
            if process != self.id {
                // A peer that is stopped or dead must not hold up the program's `free`, and least of all each time.
                wait.is_revoked = wait.is_revoked || self.revoke();
                if wait.since.elapsed() > LONGEST_REQUEST {
                    self.abandoned.store(request, Relaxed);
                }
                return !wait.is_revoked && wait.looks < MOST_LOOKS || self.abandoned.load(Relaxed) != request;
            } else if !Blocked::ByLock.applies_to(thread) {
                wait.since = Instant::now();
            }
            ![0, sys::thread_tag()].contains(&thread)
                && !Blocked::ByHold.applies_to(thread)
                && wait.since.elapsed() < LONGEST_BLOCKED
                && wait.looks < MOST_LOOKS
        };
        self.arena.live.hazards.wait(|_| true, keep_waiting);
    }
}
