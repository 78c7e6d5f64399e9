//! Sets of tags, in each of which the least recently used gives way.

use std::ops::Range;

/// No tag has this value.
const EMPTY: u64 = u64::MAX;
/// No set has more ways than this.
const TICK: u64 = 4096;
/// Below this, a time's bits would be those of a subnormal float.
const FIRST_TIME: u64 = 1 << 52;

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
    /// The time of each one's last use, above the low bits of its number. So one minimum finds
    /// the oldest without a branch.
    used: Vec<u64>,
    /// A few bits of each tag's hash, which wide sets are searched by.
    marks: Vec<u8>,
    clock: u64,
}

fn mark(tag: u64) -> u8 {
    (tag.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8
}

/// These numbers have the order of the floats with their bits, for which every CPU has a vector
/// minimum.
fn least(numbers: &[u64]) -> u64 {
    let (rows, rest) = numbers.as_chunks::<4>();
    let lower = |a: f64, b: f64| if a < b { a } else { b };
    let [a, b, c, d] = rows.iter().fold([f64::MAX; 4], |lanes, row| {
        std::array::from_fn(|lane| lower(lanes[lane], f64::from_bits(row[lane])))
    });
    rest.iter().copied().fold(lower(lower(a, c), lower(b, d)).to_bits(), u64::min)
}

impl Slots {
    /// The ways must be above zero, and divide the entries.
    pub fn add(&mut self, entries: u32, ways: u32) -> Sets {
        let (first, end) = (self.tags.len(), self.tags.len() + entries as usize);
        self.tags.resize(end, EMPTY);
        self.marks.resize(end + 7, 0);
        self.used.extend((first..end).map(|slot| FIRST_TIME + slot as u64 % TICK));
        self.clock = FIRST_TIME;
        Sets { first: first as u32, count: entries / ways, ways }
    }

    /// Uses slots in turn while they still hold their tags, and returns how many did.
    #[inline]
    pub fn reuse_all(&mut self, wanted: impl Iterator<Item = (Slot, u64)>) -> usize {
        let (tags, mut clock) = (&self.tags[..], self.clock);
        let used = &mut self.used[..tags.len()];
        for (Slot(slot), _) in wanted.take_while(|&(slot, tag)| tags[slot.0 as usize] == tag) {
            clock += TICK;
            used[slot as usize] = clock + u64::from(slot) % TICK;
        }
        ((clock - std::mem::replace(&mut self.clock, clock)) / TICK) as usize
    }

    fn stamp(&mut self, slot: usize) -> Slot {
        self.clock += TICK;
        self.used[slot] = self.clock + slot as u64 % TICK;
        Slot(slot as u32)
    }

    fn set(sets: Sets, index: u64) -> Range<usize> {
        let count = u64::from(sets.count);
        let set = if count.is_power_of_two() { index & (count - 1) } else { index % count };
        let first = sets.first as usize + set as usize * sets.ways as usize;
        first..first + sets.ways as usize
    }

    /// Compares eight marks at a time, and only then the tags of those that may be equal.
    #[inline]
    pub fn find(&mut self, sets: Sets, index: u64, tag: u64) -> Option<Slot> {
        const ONES: u64 = u64::MAX / 255;
        let (set, wanted) = (Self::set(sets, index), ONES * u64::from(mark(tag)));
        let rows = self.marks[set.start..set.end + 7].as_chunks().0;
        for (row, &marks) in rows.iter().enumerate() {
            let differences = u64::from_le_bytes(marks) ^ wanted;
            let mut equal = differences.wrapping_sub(ONES) & !differences & ONES << 7;
            while equal != 0 {
                let slot = set.start + 8 * row + equal.trailing_zeros() as usize / 8;
                if slot < set.end && self.tags[slot] == tag {
                    return Some(self.stamp(slot));
                }
                equal &= equal - 1;
            }
        }
        None
    }

    #[inline]
    pub fn insert(&mut self, sets: Sets, index: u64, tag: u64) -> Slot {
        let set = Self::set(sets, index);
        let oldest = least(&self.used[set.clone()]);
        let slot = set.start + ((oldest - set.start as u64) % TICK) as usize;
        (self.tags[slot], self.marks[slot]) = (tag, mark(tag));
        self.stamp(slot)
    }

    /// Where the tag is now, and whether it was there before.
    #[inline]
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
