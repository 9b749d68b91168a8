//! Where in its GID table a card shows each of a port's addresses.

/// Each field has a bit for each of the first 64 indexes. The port's further addresses follow the last index that is set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GidLayout {
    pub link_local: u64,
    /// The primary IPv4 address.
    pub ipv4: u64,
    /// The entries whose type is RoCE v1. If there are any, each further address has one too, before that for RoCE v2.
    pub version_1: u64,
}

impl Default for GidLayout {
    fn default() -> Self {
        Self { link_local: 0b01, ipv4: 0b10, version_1: 0 }
    }
}

impl GidLayout {
    /// The place among the port's addresses of the one at this index, and whether the entry is for RoCE v1. The link-local
    /// address is at place 0, and the primary one at 1.
    pub fn place_at(&self, index: usize) -> Option<(usize, bool)> {
        let end = (u64::BITS - (self.link_local | self.ipv4).leading_zeros()) as usize;
        let has = |indexes: u64| indexes >> index & 1 != 0;
        match index.checked_sub(end) {
            None if has(self.link_local | self.ipv4) => Some((has(self.ipv4).into(), has(self.version_1))),
            None => None,
            Some(further) if self.version_1 == 0 => Some((2 + further, false)),
            Some(further) => Some((2 + further / 2, further % 2 == 0)),
        }
    }

    /// The index below `length` of the address at this place, for RoCE v2 if it has one for that.
    pub fn index_of(&self, place: usize, length: usize) -> Option<usize> {
        [false, true]
            .into_iter()
            .find_map(|is_v1| (0..length).find(|&index| self.place_at(index) == Some((place, is_v1))))
    }
}
