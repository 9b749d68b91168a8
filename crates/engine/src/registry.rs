//! The bookkeeping that all kinds of object share: tables by slot, limits, and counts of users.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::*};

use sys::{Lock, LockGuard};

use crate::error::{Error, Result};

/// How many freed slots wait before the oldest is reused.
const QUARANTINE: usize = 256;

/// Objects by slot. A slot is part of a number that peers hold, so a freed one is not reused at once.
pub struct Registry<T> {
    what: &'static str,
    most: usize,
    slots: Lock<Slots<T>>,
}

pub struct Slots<T> {
    objects: Vec<Option<Arc<T>>>,
    free: VecDeque<usize>,
}

impl<T> Slots<T> {
    #[inline(always)]
    pub fn get(&self, slot: usize) -> Option<&T> {
        self.objects.get(slot)?.as_deref()
    }
}

impl<T> Registry<T> {
    pub fn new(what: &'static str, most: usize) -> Self {
        Self { what, most, slots: Lock::new(Slots { objects: Vec::new(), free: VecDeque::new() }) }
    }

    /// Makes an object in a free slot.
    pub fn add(&self, make: impl FnOnce(usize) -> Result<Arc<T>>) -> Result<Arc<T>> {
        let mut slots = self.slots.lock();
        let slot = if slots.free.len() < QUARANTINE && slots.objects.len() < self.most {
            slots.objects.push(None);
            slots.objects.len() - 1
        } else {
            slots.free.pop_front().ok_or(Error::Exhausted { what: self.what, most: self.most })?
        };
        let object = make(slot).inspect_err(|_| slots.free.push_front(slot))?;
        slots.objects[slot] = Some(object.clone());
        Ok(object)
    }

    pub fn remove(&self, slot: usize) {
        let mut slots = self.slots.lock();
        if slots.objects[slot].take().is_some() {
            slots.free.push_back(slot);
        }
    }

    pub fn get(&self, slot: usize) -> Option<Arc<T>> {
        self.slots.lock().objects.get(slot)?.clone()
    }

    /// Lends the objects, and keeps any from being added or removed meanwhile.
    #[inline(always)]
    pub fn slots(&self) -> LockGuard<'_, Slots<T>> {
        self.slots.lock()
    }

    pub fn len(&self) -> usize {
        let slots = self.slots.lock();
        slots.objects.len() - slots.free.len()
    }

    pub fn all(&self) -> Vec<Arc<T>> {
        self.slots.lock().objects.iter().flatten().cloned().collect()
    }
}

/// How many objects use this one, and so keep it from being destroyed.
#[derive(Debug, Default)]
pub struct UseCount(AtomicUsize);

impl UseCount {
    pub fn enter(&self) {
        self.0.fetch_add(1, AcqRel);
    }

    pub fn leave(&self) {
        self.0.fetch_sub(1, AcqRel);
    }

    pub fn get(&self) -> usize {
        self.0.load(Acquire)
    }

    pub fn check_none(&self, what: &'static str, users: &'static str) -> Result<()> {
        match self.0.load(Acquire) {
            0 => Ok(()),
            count => Err(Error::InUse { what, count, users }),
        }
    }
}

/// A limit on something that has no table of its own.
pub struct Quota {
    what: &'static str,
    pub most: usize,
    used: AtomicUsize,
}

impl Quota {
    pub fn new(what: &'static str, most: usize) -> Self {
        Self { what, most, used: AtomicUsize::new(0) }
    }

    pub fn take(&self, amount: usize) -> Result<()> {
        let taken = self
            .used
            .fetch_update(AcqRel, Acquire, |used| used.checked_add(amount).filter(|&total| total <= self.most));
        taken.map(drop).map_err(|_| Error::Exhausted { what: self.what, most: self.most })
    }

    pub fn give_back(&self, amount: usize) {
        self.used.fetch_sub(amount, AcqRel);
    }
}
