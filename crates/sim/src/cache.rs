//! One level of a TLB.

use pagefit_core::{Address, Bytes};
use std::num::NonZeroU32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub sets: NonZeroU32,
    pub ways: NonZeroU32,
}

impl Shape {
    /// None unless the entries make whole sets.
    pub fn new(entries: u32, ways: u32) -> Option<Self> {
        let ways = NonZeroU32::new(ways).filter(|ways| entries.is_multiple_of(ways.get()))?;
        Some(Self { sets: NonZeroU32::new(entries / ways)?, ways })
    }
}

/// A translation's set is chosen by its number in its own size, and the least recently used goes.
pub struct Cache {
    shape: Shape,
    /// Each set's tags, newest first. Zero is an empty way.
    tags: Vec<u64>,
}

impl Cache {
    pub fn new(shape: Shape) -> Self {
        Self { shape, tags: vec![0; shape.sets.get() as usize * shape.ways.get() as usize] }
    }

    /// Returns whether it held the translation, as it does afterwards.
    pub fn touch(&mut self, address: Address, size: Bytes) -> bool {
        let (shift, ways) = (size.0.trailing_zeros(), self.shape.ways.get() as usize);
        let tag = address.align_down(size).0 | u64::from(shift);
        let set = ((address.0 >> shift) % u64::from(self.shape.sets.get())) as usize;
        let set = &mut self.tags[set * ways..][..ways];
        let found = set.iter().position(|&held| held == tag);
        set.copy_within(..found.unwrap_or(ways - 1), 1);
        set[0] = tag;
        found.is_some()
    }
}
