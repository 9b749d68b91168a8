//! Runs the shared structures under loom, which tries every order in which weakly ordered cores could see their accesses.
//!
//! The sources are compiled again here, against loom's atomics in `sync`. A thread stands for a process.
#![allow(dead_code, reason = "each structure has more calls than its ordering needs tested")]

#[path = "../../src/completions.rs"]
mod completions;
mod completions_tests;
#[path = "../../src/hazards.rs"]
mod hazards;
#[path = "../../src/key_record.rs"]
mod key_record;
#[path = "../../src/lane.rs"]
mod lane;
mod lane_tests;
#[path = "../../src/lock.rs"]
mod lock;
mod lock_tests;
#[path = "../../src/receives.rs"]
mod receives;
mod receives_tests;
#[path = "../../src/ring.rs"]
mod ring;
mod ring_tests;
#[path = "../../src/set.rs"]
mod set;
mod sync;

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use completions::CqLive;
use hazards::{Hazards, KeyScope};
use key_record::{KeyKind, KeyRecord, MrEntry, key_slot};
use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::thread;
use set::SharedSet;
use softfabric_shm::ProcessId;
use sync::Zeroed;
use sys::Extent;
use verbs::Access;
use wire::Rkey;

const HAZARD_SLOTS: usize = 2;
const MAX_LANE_SLOTS: usize = 2;
const MAX_PROCESSES: usize = 2;
const RING_SLOTS: usize = 2;
const RKEY: Rkey = Rkey(0x100);

/// Runs two sides at once on what `make` gives, in every order.
fn race<T: 'static>(make: fn() -> T, first: fn(&T), second: fn(&T)) {
    race_and_check(make, first, second, |_, (), ()| ());
}

/// As [`race`], and gives `check` what the sides have returned.
fn race_and_check<T: 'static, A: 'static, B: 'static>(
    make: fn() -> T,
    first: fn(&T) -> A,
    second: impl Fn(&T) -> B + Copy + Send + Sync + 'static,
    check: impl Fn(&T, A, B) + Clone + Send + Sync + 'static,
) {
    // Loom remembers only the last load of each atomic, so which orders it finds depends on the side that starts.
    for is_swapped in [false, true] {
        let (mut model, check) = (loom::model::Builder::new(), check.clone());
        model.preemption_bound = Some(3);
        model.check(move || {
            let shared = Arc::new(make());
            let other = shared.clone();
            if is_swapped {
                let thread = thread::spawn(move || first(&other));
                let second = second(&shared);
                check(&shared, thread.join().unwrap(), second);
            } else {
                let thread = thread::spawn(move || second(&other));
                let first = first(&shared);
                check(&shared, first, thread.join().unwrap());
            }
        });
    }
}

/// As [`race_and_check`], with `victim` killed before each of its stores in turn. `check` gets `None` from a killed one.
fn race_and_kill<T: 'static, A: 'static, B: 'static>(
    make: fn() -> T,
    survivor: fn(&T) -> A,
    victim: fn(&T) -> B,
    check: fn(&T, A, Option<B>),
) {
    for stores in 0.. {
        let was_killed = std::sync::Arc::new(AtomicBool::new(false));
        let note = was_killed.clone();
        race_and_check(
            make,
            survivor,
            move |shared| sync::kill_after(stores, || victim(shared)),
            move |shared, first, second| {
                note.fetch_or(second.is_none(), Relaxed);
                check(shared, first, second);
            },
        );
        if !was_killed.load(Relaxed) {
            return assert_ne!(stores, 0, "the victim makes no store");
        }
    }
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
fn memory_is_never_written_after_its_key_has_been_withdrawn() {
    race(
        || {
            // A slot's first use has a fence of its own, which would hide a weak one in the others.
            let hazards = Hazards::zeroed();
            drop(hazards.enter(ProcessId::from_bits(2), 0, KeyScope::ANY_KEY, 0));
            (published(), hazards, UnsafeCell::new(0))
        },
        |(record, hazards, memory)| {
            record.withdraw();
            hazards.wait(|hazard| hazard.may_touch(RKEY.0), |_| true);
            memory.with_mut(|_| ());
        },
        |(record, hazards, memory)| {
            let _hazard = hazards.enter(ProcessId::from_bits(2), 0, KeyScope::key(RKEY.0), 0).unwrap();
            if record.read().is_some() {
                memory.with_mut(|_| ());
            }
        },
    );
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
