//! The queue pairs that share a ring, and what each has yet to hear of its requests.

use std::sync::{Arc, Weak};
use std::time::Duration;

use verbs::Failure;
use wire::{Psn, Qpn};

use crate::link::Owner;

#[derive(Default)]
pub struct Sender {
    /// Absent once the queue pair has let go. The entry is reused when its last slot has gone too.
    owner: Option<Weak<dyn Owner>>,
    pub domain: u32,
    /// The responder of a connection.
    pub responder: Option<Qpn>,
    /// How many slots it has in the ring.
    pub slots: u32,
    /// How many requests have succeeded since it last asked.
    pub served: u32,
    /// What has become of the request after those, if it has not simply succeeded.
    pub setback: Option<Setback>,
    /// Its next request waits for all of those in the ring.
    pub is_fenced: bool,
    has_news: bool,
    /// It is in the list of those that [`Senders::tick`] looks at, and has used the ring since the last look.
    is_watched: bool,
    is_active: bool,
}

#[derive(Clone, Copy)]
pub enum Setback {
    /// That request has been taken back from this offset on, with all that follow it.
    Returned { psn: Psn, offset: u32 },
    /// Its answer could not be put in place.
    Failed(Failure),
    /// The target has been stopped in a turn for this long, and the turn cannot be revoked.
    Stuck(Duration),
}

#[derive(Default)]
pub struct Senders {
    entries: Vec<Sender>,
    free: Vec<usize>,
    with_news: Vec<usize>,
    watched: Vec<usize>,
}

impl std::ops::Index<usize> for Senders {
    type Output = Sender;

    #[inline(always)]
    fn index(&self, index: usize) -> &Sender {
        &self.entries[index]
    }
}

impl std::ops::IndexMut<usize> for Senders {
    #[inline(always)]
    fn index_mut(&mut self, index: usize) -> &mut Sender {
        &mut self.entries[index]
    }
}

impl Sender {
    /// Whether the answers to its requests are still wanted.
    pub fn takes_answers(&self) -> bool {
        self.owner.is_some() && !matches!(self.setback, Some(Setback::Failed(_)))
    }
}

impl Senders {
    pub fn add(&mut self, owner: Weak<dyn Owner>, domain: u32, responder: Option<Qpn>) -> usize {
        let index = self.free.pop().unwrap_or_else(|| {
            self.entries.push(Sender::default());
            self.entries.len() - 1
        });
        let Sender { has_news, is_watched, .. } = self[index];
        self[index] = Sender { owner: Some(owner), domain, responder, has_news, is_watched, ..Sender::default() };
        index
    }

    pub fn remove(&mut self, index: usize) {
        self[index].owner = None;
        self.free_if_unused(index);
    }

    #[inline(always)]
    pub fn free_if_unused(&mut self, index: usize) {
        if self[index].slots == 0 && self[index].owner.is_none() {
            self.free.push(index);
        }
    }

    #[inline(always)]
    pub fn add_slot(&mut self, index: usize) {
        let sender = &mut self.entries[index];
        (sender.slots, sender.is_active) = (sender.slots + 1, true);
        if !std::mem::replace(&mut sender.is_watched, true) {
            self.watched.push(index);
        }
    }

    #[inline(always)]
    pub fn give_news(&mut self, index: usize) {
        if !std::mem::replace(&mut self[index].has_news, true) {
            self.with_news.push(index);
        }
    }

    #[inline(always)]
    pub fn have_news(&self) -> bool {
        !self.with_news.is_empty()
    }

    /// Gives `take` the index and the queue pair of each that has news, and whether it has been idle for a while.
    #[inline(always)]
    pub fn take_news(&mut self, mut take: impl FnMut(usize, Arc<dyn Owner>, bool)) {
        for index in self.with_news.drain(..) {
            let sender = &mut self.entries[index];
            sender.has_news = false;
            sender
                .owner
                .as_ref()
                .and_then(Weak::upgrade)
                .into_iter()
                .for_each(|owner| take(index, owner, !sender.is_watched));
        }
    }

    /// Nobody waits to hear of an unsignalled request, so its queue pair is told here, once that has paused. Returns whether
    /// any is left to look at.
    pub fn tick(&mut self) -> bool {
        let mut watched = std::mem::take(&mut self.watched);
        watched.retain(|&index| {
            let sender = &mut self[index];
            sender.is_watched = std::mem::take(&mut sender.is_active) || sender.slots != 0;
            if !sender.is_watched {
                self.give_news(index);
            }
            self[index].is_watched
        });
        self.watched = watched;
        !self.watched.is_empty()
    }
}
