//! Sets of tags, in each of which the least recently used gives way.

/// No tag has this value.
const EMPTY: u64 = u64::MAX;

/// A place for one tag.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Slot(pub u32);

/// One structure's share of a [`Slots`].
#[derive(Clone, Copy)]
pub struct Sets {
    first: u32,
    count: u32,
    ways: u32,
}

#[derive(Clone, Default)]
pub struct Slots {
    tags: Vec<u64>,
    used: Vec<u64>,
    clock: u64,
}

impl Slots {
    /// The ways must be above zero, and divide the entries.
    pub fn add(&mut self, entries: u32, ways: u32) -> Sets {
        let first = self.tags.len();
        self.tags.resize(first + entries as usize, EMPTY);
        self.used.resize(self.tags.len(), 0);
        Sets { first: first as u32, count: entries / ways, ways }
    }

    /// Uses a slot, if it still holds the tag.
    #[inline]
    pub fn reuse(&mut self, slot: Slot, tag: u64) -> bool {
        let held = self.tags[slot.0 as usize] == tag;
        if held {
            self.clock += 1;
            self.used[slot.0 as usize] = self.clock;
        }
        held
    }

    fn set(sets: Sets, index: u64) -> std::ops::Range<usize> {
        let count = u64::from(sets.count);
        let set = if count.is_power_of_two() { index & (count - 1) } else { index % count };
        let first = sets.first as usize + set as usize * sets.ways as usize;
        first..first + sets.ways as usize
    }

    pub fn find(&mut self, sets: Sets, index: u64, tag: u64) -> Option<Slot> {
        let set = Self::set(sets, index);
        let slot = set.start + self.tags[set].iter().position(|&held| held == tag)?;
        self.reuse(Slot(slot as u32), tag).then_some(Slot(slot as u32))
    }

    pub fn insert(&mut self, sets: Sets, index: u64, tag: u64) -> Slot {
        // With the way in its low bits, one minimum finds both without a branch.
        let set = Self::set(sets, index);
        let ages = self.used[set.clone()].iter().zip(0..).map(|(used, way)| used << 12 | way);
        let slot = set.start + (ages.min().unwrap_or(0) & 0xfff) as usize;
        self.clock += 1;
        (self.tags[slot], self.used[slot]) = (tag, self.clock);
        Slot(slot as u32)
    }

    /// Where the tag is now, and whether it was there before.
    pub fn touch(&mut self, sets: Sets, index: u64, tag: u64) -> (Slot, bool) {
        match self.find(sets, index, tag) {
            Some(slot) => (slot, true),
            None => (self.insert(sets, index, tag), false),
        }
    }
}

/// Fully associative, and possibly without any entry.
pub struct Cache(Slots, Option<Sets>);

impl Cache {
    pub fn new(entries: u32) -> Self {
        let mut slots = Slots::default();
        let sets = (entries > 0).then(|| slots.add(entries, entries));
        Self(slots, sets)
    }

    /// Returns whether it held the tag, as it does afterwards.
    pub fn touch(&mut self, tag: u64) -> bool {
        self.1.is_some_and(|sets| self.0.touch(sets, 0, tag).1)
    }
}
