//! The buffers that `riomap` has registered on either side of a connection.

use std::collections::BTreeSet;
use std::sync::Arc;

use engine::{Access, Domain, Memory, OwnedRegion};
use rustix::io::Errno;

use crate::Result;
use crate::protocol::{Mapping, Target};

struct Mapped {
    mapping: Mapping,
    _region: OwnedRegion,
}

impl Mapped {
    fn is(&self, address: u64, length: u32) -> bool {
        (self.mapping.target.address, self.mapping.target.length) == (address, length)
    }
}

#[derive(Default)]
pub struct Mappings {
    /// One for each entry of the peer's table.
    writable: Vec<Option<Mapped>>,
    /// Those that the peer cannot write, and never hears of.
    private: Vec<Mapped>,
    /// The entries of the peer's table that are out of date.
    changed: BTreeSet<usize>,
    peers: Vec<Mapping>,
}

impl Mappings {
    pub fn new(own: usize, peers: usize) -> Self {
        Self { writable: (0..own).map(|_| None).collect(), peers: vec![Mapping::default(); peers], ..Self::default() }
    }

    /// `mapping` lacks only its key.
    pub fn add(&mut self, domain: &Arc<Domain>, memory: Memory, mut mapping: Mapping, is_writable: bool) -> Result<()> {
        let free = || self.writable.iter().position(Option::is_none).ok_or(Errno::NOMEM);
        let index = is_writable.then(free).transpose()?;
        let access = if is_writable { Access::LOCAL_WRITE | Access::REMOTE_WRITE } else { Access::empty() };
        let region = OwnedRegion::new(domain, memory, mapping.target.address, access)?;
        mapping.target.key = region.rkey().0;
        let mapped = Mapped { mapping, _region: region };
        match index {
            Some(index) => self.writable[index] = Some(mapped),
            None => self.private.push(mapped),
        }
        self.changed.extend(index);
        Ok(())
    }

    pub fn remove(&mut self, address: u64, length: u32) -> Result<()> {
        if let Some(index) =
            self.writable.iter().position(|slot| slot.as_ref().is_some_and(|it| it.is(address, length)))
        {
            self.writable[index] = None;
            return Ok(());
        }
        let index = self.private.iter().position(|mapped| mapped.is(address, length)).ok_or(Errno::INVAL)?;
        self.private.swap_remove(index);
        Ok(())
    }

    pub fn has_changes(&self) -> bool {
        !self.changed.is_empty()
    }

    /// An index of the peer's table, and what belongs there.
    pub fn next_change(&mut self) -> Option<(usize, Mapping)> {
        let index = self.changed.pop_first()?;
        Some((index, self.writable[index].as_ref().map(|mapped| mapped.mapping).unwrap_or_default()))
    }

    /// The peer does not say when it unmaps a buffer, so a new mapping replaces those whose offsets it takes.
    pub fn learn(&mut self, index: usize, new: Mapping) {
        let covers = |one: Mapping, other: Mapping| other.offset.wrapping_sub(one.offset) < one.target.length.into();
        let overlapping = self.peers.iter_mut().filter(|old| covers(**old, new) || covers(new, **old));
        overlapping.for_each(|old| *old = Mapping::default());
        self.peers.get_mut(index).into_iter().for_each(|entry| *entry = new);
    }

    /// The rest of the peer's mapping that holds `offset`.
    pub fn find(&self, offset: u64) -> Option<Target> {
        self.peers.iter().find_map(|&Mapping { offset: start, target }| {
            let into = u32::try_from(offset.checked_sub(start)?).ok().filter(|&into| into < target.length)?;
            Some(Target { address: target.at(into.into()).address, length: target.length - into, ..target })
        })
    }
}
