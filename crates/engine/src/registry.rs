//! Objects by slot. A slot is part of a number that peers hold, so a freed one rests a while before it is reused.

use std::collections::VecDeque;
use std::sync::Arc;

use sys::Lock;

use crate::{Error, Result};

/// How many freed slots wait before the oldest is reused.
const RESTING: usize = 256;

pub struct Registry<T> {
    what: &'static str,
    most: usize,
    slots: Lock<Slots<T>>,
}

struct Slots<T> {
    objects: Vec<Option<Arc<T>>>,
    free: VecDeque<usize>,
}

impl<T> Registry<T> {
    pub fn new(what: &'static str, most: usize) -> Self {
        Self { what, most, slots: Lock::new(Slots { objects: Vec::new(), free: VecDeque::new() }) }
    }

    /// Makes an object in a free slot.
    pub fn add(&self, make: impl FnOnce(usize) -> Result<T>) -> Result<Arc<T>> {
        let mut slots = self.slots.lock();
        let slot = if slots.free.len() < RESTING && slots.objects.len() < self.most {
            slots.objects.push(None);
            slots.objects.len() - 1
        } else {
            slots.free.pop_front().ok_or(Error::Exhausted { what: self.what, most: self.most })?
        };
        let object = Arc::new(make(slot).inspect_err(|_| slots.free.push_front(slot))?);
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

    pub fn all(&self) -> Vec<Arc<T>> {
        self.slots.lock().objects.iter().flatten().cloned().collect()
    }
}
