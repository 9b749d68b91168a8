//! Runs the shared structures under loom, which tries every order in which weakly ordered cores could see their accesses.
//!
//! The sources are compiled again here, against loom's atomics in `sync`. A thread stands for a process.
#![allow(dead_code, reason = "each structure has more calls than its ordering needs tested")]

#[path = "../../src/hazards.rs"]
mod hazards;
#[path = "../../src/key_record.rs"]
mod key_record;
#[path = "../../src/lock.rs"]
mod lock;
#[path = "../../src/ring.rs"]
mod ring;
mod ring_tests;
#[path = "../../src/set.rs"]
mod set;
mod sync;

use std::sync::atomic::Ordering::Relaxed;

use hazards::{Hazards, KeyScope};
use key_record::{KeyKind, KeyRecord, MrEntry, key_slot, lkey_of};
use lock::{LockOwner, OwnedLock};
use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::thread;
use set::SharedSet;
use softfabric_shm::ProcessId;
use sync::Zeroed;
use sys::Extent;
use verbs::{Access, Sge};
use wire::Rkey;

const HAZARD_SLOTS: usize = 2;
const RING_SLOTS: usize = 2;
const RKEY: Rkey = Rkey(0x100);

struct Process(u32);

impl LockOwner for Process {
    fn id(&self) -> ProcessId {
        ProcessId::from_bits(self.0)
    }

    fn is_gone(&self, _: ProcessId) -> bool {
        false
    }
}

/// Runs two sides at once on what `make` gives, in every order.
fn race<T: 'static>(make: fn() -> T, first: fn(&T), second: fn(&T)) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    model.check(move || {
        let shared = Arc::new(make());
        let other = shared.clone();
        let thread = thread::spawn(move || second(&other));
        first(&shared);
        thread.join().unwrap();
    });
}

/// Every field of it tells which region it is.
fn region(number: u32) -> MrEntry {
    let (start, memory) = (number.into(), Extent { address: number.into(), length: 100 * u64::from(number) });
    let (rkey, access) = (Rkey(RKEY.0 + number), Access::LOCAL_WRITE);
    MrEntry { rkey, kind: KeyKind::Region, domain: number, access, start, memory, backing: number }
}

fn published() -> KeyRecord {
    let record = KeyRecord::zeroed();
    record.publish(&region(1));
    record
}

#[test]
fn a_reader_never_sees_parts_of_two_keys() {
    race(
        published,
        |record| record.publish(&region(2)),
        |record| {
            if let Some((seen, _)) = record.read() {
                assert_eq!(format!("{seen:?}"), format!("{:?}", region(seen.domain)));
            }
        },
    );
}

#[test]
fn an_old_lkey_never_opens_the_memory_of_a_new_region() {
    race(
        published,
        |record| record.publish(&region(2)),
        |record| {
            let found = record.plain(&Sge { address: 50, length: 1, lkey: lkey_of(region(1).rkey) }, 1, true);
            assert!(found.is_none_or(|extent| extent.address == 50), "{found:?}");
        },
    );
}

#[test]
fn memory_is_never_written_after_its_key_has_been_withdrawn() {
    race(
        || {
            // A slot's first use has a fence of its own, which would hide a weak one in the others.
            let hazards = Hazards::zeroed();
            drop(hazards.enter(Process(2).id(), 0, KeyScope::ANY_KEY, 0));
            (published(), hazards, UnsafeCell::new(0))
        },
        |(record, hazards, memory)| {
            record.withdraw();
            hazards.wait(|hazard| hazard.may_touch(RKEY.0), |_| true);
            memory.with_mut(|_| ());
        },
        |(record, hazards, memory)| {
            let _hazard = hazards.enter(Process(2).id(), 0, KeyScope::key(RKEY.0), 0).unwrap();
            if record.read().is_some() {
                memory.with_mut(|_| ());
            }
        },
    );
}

#[test]
fn a_lock_orders_what_its_holders_do() {
    fn hold((lock, data): &(OwnedLock, UnsafeCell<()>), process: u32) {
        if let Some(_held) = lock.lock_briefly(&Process(process)) {
            data.with_mut(|_| ());
        }
    }
    race(|| (OwnedLock::zeroed(), UnsafeCell::new(())), |shared| hold(shared, 1), |shared| hold(shared, 2));
}

#[test]
fn a_number_in_a_set_brings_what_was_written_before_it() {
    race(
        || (SharedSet::<2>::zeroed(), sync::AtomicU32::zeroed()),
        |(set, reason)| {
            reason.store(1, Relaxed);
            set.insert(64);
        },
        |(set, reason)| set.drain().for_each(|_| assert_eq!(reason.load(Relaxed), 1)),
    );
}
