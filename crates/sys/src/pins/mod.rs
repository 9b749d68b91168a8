//! Follows what becomes of the pages of registered memory.
//!
//! A card pins them, so that memory which is mapped later at the same address is out of a peer's reach. We cannot, so a
//! call that may take pages away is made under a [`Hold`]: it keeps every copy off the regions that it touches, and then
//! records what the kernel did. That runs inside allocators and signals' handlers. So it never allocates or frees, and
//! the lock is held only with signals blocked.

mod coverage;
mod pages;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::*};

use arrayvec::ArrayVec;
use coverage::Coverage;
use intrusive_collections::{Bound, KeyAdapter, RBTree, RBTreeAtomicLink, intrusive_adapter};
pub use pages::Change;
use pages::Pages;

use crate::blocked::{self, Blocked};
use crate::{Backoff, Extent, Guard, Inspection, Lock, PerProcess, arch};

/// Pins are sorted by size into classes that are this many bits apart, so that a search knows how far back one can start.
const CLASS_BITS: u32 = 2;
const MAX_OWNERS: usize = 8;

/// How a pin's memory may be touched. With none of these, the processor may.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct State {
    /// A copy must first ask [`Pin::wait_while_held`] and [`Pin::is_whole`].
    pub may_have_lost: bool,
    /// Some pages lack the access that they were registered with.
    pub is_protected: bool,
}

/// A pin, as its owner knows it.
#[derive(Clone, Copy)]
pub struct Label {
    pub key: u32,
    pub access: u32,
}

/// Neither call may allocate.
pub trait Owner: Send + Sync {
    /// Makes the copies that begin from now on keep to `state`.
    fn publish(&self, label: Label, state: State);

    /// Waits for the copies that began before that.
    fn wait_for_copies(&self);
}

struct Node {
    link: RBTreeAtomicLink,
    pages: Pages,
    owner: Arc<dyn Owner>,
    label: Label,
    /// How many holds had begun before it was made.
    born: AtomicU64,
    holds: AtomicU32,
}

intrusive_adapter!(ByClassAndStart = Arc<Node>: Node { link: RBTreeAtomicLink });

impl KeyAdapter<'_> for ByClassAndStart {
    type Key = (u32, u64);

    fn get_key(&self, node: &Node) -> Self::Key {
        (node.class(), node.pages.range.start)
    }
}

impl Node {
    /// It is no longer than two to the power of its class times [`CLASS_BITS`].
    fn class(&self) -> u32 {
        (u64::BITS - (self.pages.range.end - self.pages.range.start - 1).leading_zeros()).div_ceil(CLASS_BITS)
    }

    fn publish(&self, is_held: bool) {
        let state = State { may_have_lost: is_held || self.pages.has_lost(), is_protected: self.pages.is_protected() };
        self.owner.publish(self.label, state);
    }
}

#[derive(Default)]
struct Tree {
    nodes: RBTree<ByClassAndStart>,
    /// A bit for each class that has been used.
    classes: u64,
    holds_begun: u64,
}

impl Tree {
    fn overlapping(&self, range: &Range<u64>) -> impl Iterator<Item = &Node> {
        (0..u64::BITS).filter(|class| self.classes >> class & 1 != 0).flat_map(move |class| {
            let first = (class, range.start.saturating_sub(2_u64.saturating_pow(class * CLASS_BITS)));
            let nodes = self.nodes.range(Bound::Included(&first), Bound::Excluded(&(class, range.end)));
            nodes.filter(move |node| node.pages.range.end > range.start)
        })
    }
}

struct Pins {
    tree: Lock<Tree>,
    coverage: Coverage,
    /// A child that runs no `pthread_atfork` handlers lacks this page, unless it shares our memory and so our regions.
    own_page: Option<Guard>,
}

impl Default for Pins {
    fn default() -> Self {
        Self { tree: Lock::default(), coverage: Coverage::default(), own_page: Guard::new().ok() }
    }
}

static PINS: PerProcess<Pins> = PerProcess::new();

/// Blocks the C library's own signals too, so no cancellation comes meanwhile. It has nothing to drop when one then does.
fn uninterrupted<T: Copy>(action: impl FnOnce() -> T) -> T {
    let mask = |set: u64| {
        let mut before = 0_u64;
        let arguments = [libc::SIG_SETMASK as usize, (&raw const set).addr(), (&raw mut before).addr(), 8, 0, 0];
        // SAFETY: both sets have the size that is given.
        unsafe { arch::system_call(libc::SYS_rt_sigprocmask, arguments) };
        before
    };
    let (before, result) = (mask(u64::MAX), action());
    mask(before);
    result
}

/// A range whose pages are followed until this is dropped.
pub struct Pin(Arc<Node>, &'static Pins);

impl Pin {
    /// The range is not empty. Of one that `is_on_demand`, it is only known whether any page has gone.
    pub fn new(
        (memory, found): (Extent, Inspection),
        (writes, is_on_demand): (bool, bool),
        owner: Arc<dyn Owner>,
        label: Label,
    ) -> Self {
        let (pages, (link, born, holds)) = (Pages::new(memory, found, writes, is_on_demand), Default::default());
        let (node, pins) = (Arc::new(Node { link, pages, owner, label, born, holds }), PINS.get());
        node.publish(false);
        pins.coverage.count(&node.pages.range, 1);
        uninterrupted(|| {
            let mut tree = pins.tree.lock();
            node.born.store(tree.holds_begun, Relaxed);
            tree.classes |= 1 << node.class();
            tree.nodes.insert(node.clone());
        });
        Self(node, pins)
    }

    /// A call that holds it from now on waits for the caller's copy.
    pub fn wait_while_held(&self) {
        let (is_held, mut backoff) = (|| self.0.holds.load(SeqCst) != 0, Backoff::default());
        while is_held() {
            let _blocked = blocked::on(Blocked::ByHold);
            while is_held() {
                backoff.wait();
            }
        }
    }

    /// Whether this part still has all the pages that it had.
    pub fn is_whole(&self, part: Extent) -> bool {
        self.0.pages.are_whole(&(part.address..part.address.saturating_add(part.length)))
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let Self(node, pins) = &*self;
        let remove = || {
            let mut tree = pins.tree.lock();
            // SAFETY: the node has been in this tree since `new`. It outlives the lock, as `self` has it too.
            node.holds.load(SeqCst) == 0
                && unsafe { tree.nodes.cursor_mut_from_ptr(Arc::as_ptr(node)) }.remove().is_some()
        };
        while !uninterrupted(remove) {
            self.wait_while_held();
        }
        pins.coverage.count(&node.pages.range, -1);
    }
}

/// The first address of a range whose page has a pin, or the first whose page has none. It takes no lock.
#[inline]
pub fn find(range: &Range<u64>, is_pinned: bool) -> Option<u64> {
    match PINS.peek() {
        Some(pins) => pins.coverage.find(range, is_pinned),
        None => (!is_pinned && !range.is_empty()).then_some(range.start),
    }
}

/// Whether this process has ever had a pin.
#[inline]
pub fn are_in_use() -> bool {
    PINS.peek().is_some()
}

/// The pins that a call may concern.
#[derive(Clone)]
pub enum Scope {
    Range(Range<u64>),
    /// Those on the System V segment that is attached at this address.
    Segment(u64),
}

impl Scope {
    #[inline]
    pub fn range(&self) -> Range<u64> {
        match *self {
            Self::Range(ref range) => range.clone(),
            Self::Segment(address) => address..u64::MAX,
        }
    }
}

/// Keeps copies off the pins that were in a scope when it began. One that comes later is of the memory that came later.
pub struct Hold {
    /// Absent if there were none.
    pins: Option<&'static Pins>,
    scope: Scope,
    number: u64,
}

/// Runs `call` under a hold. That costs next to nothing where there is no pin.
#[inline]
pub fn holding<T: Copy>(scope: Scope, call: impl FnOnce(&Hold) -> T) -> T {
    let is_concerned = |pins: &&Pins| {
        pins.coverage.find(&scope.range(), true).is_some() && pins.own_page.as_ref().is_none_or(Guard::is_here)
    };
    match PINS.peek().filter(is_concerned) {
        None => call(&Hold { pins: None, scope, number: 0 }),
        Some(pins) => uninterrupted(|| {
            let hold = Hold::begin(pins, scope);
            let result = call(&hold);
            hold.end();
            result
        }),
    }
}

impl Hold {
    #[inline(never)]
    fn begin(pins: &'static Pins, scope: Scope) -> Self {
        let (mut tree, mut owners) = (pins.tree.lock(), ArrayVec::<Arc<dyn Owner>, MAX_OWNERS>::new());
        let hold = Self { pins: Some(pins), scope, number: tree.holds_begun };
        tree.holds_begun += 1;
        hold.each(&tree, |node| {
            node.holds.fetch_add(1, SeqCst);
            node.publish(true);
            if !owners.iter().any(|known| Arc::ptr_eq(known, &node.owner)) {
                owners.try_push(node.owner.clone()).unwrap_or_else(|full| full.element().wait_for_copies());
            }
        });
        drop(tree);
        // A pin that is held stays, so none of these is its owner's last reference.
        owners.iter().for_each(|owner| owner.wait_for_copies());
        hold
    }

    fn each(&self, tree: &Tree, visit: impl FnMut(&Node)) {
        let is_held = |node: &&Node| {
            node.born.load(Relaxed) <= self.number
                && match self.scope {
                    Scope::Range(_) => true,
                    Scope::Segment(address) => node.pages.segments_at(address).next().is_some(),
                }
        };
        tree.overlapping(&self.scope.range()).filter(is_held).for_each(visit);
    }

    /// Whether it concerns no pin, so that nothing need be recorded.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.pins.is_none()
    }

    #[inline]
    pub fn record(&self, range: Range<u64>, change: Change) {
        if let Some(pins) = self.pins {
            self.apply(pins, &range, change);
        }
    }

    #[inline(never)]
    fn apply(&self, pins: &Pins, range: &Range<u64>, change: Change) {
        self.each(&pins.tree.lock(), |node| {
            if range.start.max(node.pages.range.start) < range.end.min(node.pages.range.end) {
                node.pages.apply(range, change);
            }
        });
    }

    #[inline(never)]
    fn end(self) {
        let Some(pins) = self.pins else { return };
        self.each(&pins.tree.lock(), |node| {
            node.publish(node.holds.load(Relaxed) > 1);
            node.holds.fetch_sub(1, SeqCst);
        });
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;

    /// The keys that were said to have maybe lost pages, and those that were said not to.
    #[derive(Default)]
    struct Log(Mutex<Vec<(u32, bool)>>);

    impl Owner for Log {
        fn publish(&self, label: Label, state: State) {
            self.0.lock().unwrap().push((label.key, state.may_have_lost));
        }

        fn wait_for_copies(&self) {}
    }

    #[test]
    fn a_call_concerns_the_pins_of_every_size_that_were_there_when_it_began() {
        let (log, page, base) = (Arc::new(Log::default()), crate::page_size() as u64, 1 << 40);
        let at = |first: u64, count: u64| Extent { address: base + first * page, length: count * page };
        let pin = |memory, key| {
            Pin::new((memory, Inspection::default()), (true, false), log.clone(), Label { key, access: 0 })
        };
        let pins = [pin(at(0, 1), 0), pin(at(63, 1), 1), pin(at(65, 2), 2), pin(at(0, 5000), 3)];
        let (range, mut later) = (|part: Extent| part.address..part.address + part.length, None);
        log.0.lock().unwrap().clear();
        holding(Scope::Range(range(at(63, 3))), |hold| {
            later = Some(pin(at(63, 1), 4));
            hold.record(range(at(63, 2)), Change::Unmapped);
        });
        let said = [(1, true), (2, true), (3, true), (4, false), (1, true), (2, false), (3, true)];
        assert_eq!(*log.0.lock().unwrap(), said);
        assert_eq!(Vec::from_iter((0..5000).filter(|&index| !pins[3].is_whole(at(index, 1)))), [63, 64]);
        assert!(later.unwrap().is_whole(at(63, 1)));
    }
}
