//! The lock, with holders that die or have it taken from them.

use loom::cell::UnsafeCell;
use softfabric_shm::ProcessId;

use crate::lock::{LockOwner, OwnedLock};
use crate::sync::Zeroed;
use crate::{race, race_and_check};

const DEAD: Process = Process(9);

struct Process(u32);

impl LockOwner for Process {
    fn id(&self) -> ProcessId {
        ProcessId::from_bits(self.0)
    }

    fn is_gone(&self, other: ProcessId) -> bool {
        other == DEAD.id()
    }
}

/// Returns whether it got the lock, which it then never releases.
fn keep(lock: &OwnedLock, process: &Process, serial: u32) -> bool {
    lock.lock_briefly(process, serial).map(std::mem::forget).is_ok()
}

#[test]
fn a_lock_orders_what_its_holders_do() {
    fn hold((lock, data): &(OwnedLock, UnsafeCell<()>), process: u32) {
        if let Ok(_held) = lock.lock_briefly(&Process(process), 0) {
            data.with_mut(|_| ());
        }
    }
    race(|| (OwnedLock::zeroed(), UnsafeCell::new(())), |shared| hold(shared, 1), |shared| hold(shared, 2));
}

#[test]
fn the_old_holder_of_a_broken_lock_does_not_release_its_successors() {
    loom::model(|| {
        let lock = loom::sync::Arc::new(OwnedLock::zeroed());
        let old = lock.lock_briefly(&Process(1), 0).unwrap();
        let other = lock.clone();
        let successor = loom::thread::spawn(move || {
            other.break_if(|_| true);
            // Another thread of the same process: only the serial number tells them apart.
            assert!(keep(&other, &Process(1), 1));
        });
        drop(old);
        successor.join().unwrap();
        assert_eq!(lock.lock_briefly(&Process(2), 0).err(), Some(Process(1).id()));
    });
}

#[test]
fn exactly_one_process_inherits_a_dead_holders_lock() {
    race_and_check(
        || {
            let lock = OwnedLock::zeroed();
            assert!(keep(&lock, &DEAD, 0));
            lock
        },
        |lock| keep(lock, &Process(1), 0),
        |lock| keep(lock, &Process(2), 0),
        |_, first, second| assert_ne!(first, second),
    );
}
