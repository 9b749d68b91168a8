//! The objects that a pair of threads works with. Real libraries differ in these, and a link may treat each differently.

use super::THREADS;
use super::memory::Backing;

/// What both threads of a pair have in common, and what each side has chosen for itself.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// The queue pairs that take turns. They divide the memory, so the fewer they are, the longer a message can be.
    pub connections: usize,
    /// Further queue pairs on the same queues, which are connected and never used.
    pub idle_connections: usize,
    pub sides: [Objects; 2],
}

#[derive(Clone, Copy, Debug)]
pub struct Objects {
    pub backing: Backing,
    /// Sends complete on one completion queue, and receives on another.
    pub has_two_cqs: bool,
    pub shares_receives: bool,
}

impl Shape {
    pub fn draw(seed: u64, thread: usize) -> Self {
        let mut random = fastrand::Rng::with_seed(!(seed * THREADS as u64 + thread as u64));
        let backings = [Backing::Private, Backing::Private, Backing::OnDemand, Backing::Memfd, Backing::File];
        Self {
            connections: random.choice([1, 2, 2, 16]).unwrap(),
            idle_connections: random.choice([0, 0, 0, 32]).unwrap(),
            sides: [(); 2].map(|()| Objects {
                backing: random.choice(backings).unwrap(),
                has_two_cqs: random.bool(),
                shares_receives: random.u32(..3) == 0,
            }),
        }
    }

    /// What a run with this shape has covered.
    pub fn names(&self, side: usize) -> [String; 5] {
        let Objects { backing, has_two_cqs, shares_receives } = self.sides[side];
        [
            format!("{}-connections", self.connections),
            format!("{}-idle", self.idle_connections),
            format!("{backing:?}-memory"),
            (if has_two_cqs { "two-cqs" } else { "one-cq" }).into(),
            (if shares_receives { "shared-receives" } else { "own-receives" }).into(),
        ]
    }
}
