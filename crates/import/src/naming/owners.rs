//! Says whose an address is, from a thin sample of first touches.

use pagefit_types::{Address, Bytes, Range};
use std::collections::BTreeMap;

/// How many touches on either side are searched for the same owner's.
const NEIGHBOURS: usize = 8;
/// Unless the touch on its other side agrees, a touch speaks for twice the gaps between its neighbours, within
/// these bounds. What the kernel fills, as in a `read`, has no touches, and must not get its neighbour's name.
const REACH: (Bytes, Bytes) = (Bytes::mib(2), Bytes::mib(32));

/// The nearest of the touches on one side of an address, if it speaks for that: its distance, and its owner.
fn reaching(at: Address, side: impl Iterator<Item = (Address, u32)>) -> Option<(u64, u32)> {
    let near = Vec::from_iter(side.take(NEIGHBOURS));
    let (first, owner) = *near.first()?;
    let own = near.windows(2).take_while(|pair| pair[1].1 == owner);
    let gap = own.map(|pair| pair[0].0.0.abs_diff(pair[1].0.0)).max().unwrap_or(0);
    Some((first.0.abs_diff(at.0), owner))
        .filter(|found| found.0 <= (2 * gap).clamp(REACH.0.0, REACH.1.0))
}

/// The touches of one address space, each with its owner and its place in time.
#[derive(Clone, Default)]
pub struct Owners {
    touches: BTreeMap<Address, (u32, u64)>,
    count: u64,
}

impl Owners {
    /// Nothing tells of a `munmap`. But an older touch between two of one owner's is of memory that has been freed since.
    pub fn add(&mut self, at: Address, owner: u32) {
        fn stale<'a>(
            side: impl Iterator<Item = (&'a Address, &'a (u32, u64))>,
            owner: u32,
        ) -> Vec<Address> {
            let near = Vec::from_iter(side.take(NEIGHBOURS));
            let Some(own) = near.iter().position(|(_, touch)| touch.0 == owner) else {
                return Vec::new();
            };
            near[..own]
                .iter()
                .filter(|(_, touch)| touch.1 < near[own].1.1)
                .map(|(at, _)| **at)
                .collect()
        }
        let (below, above) = (self.touches.range(..at).rev(), self.touches.range(at + Bytes(1)..));
        for at in [stale(below, owner), stale(above, owner)].concat() {
            self.touches.remove(&at);
        }
        self.count += 1;
        self.touches.insert(at, (owner, self.count));
    }

    /// In address order.
    pub fn within(&self, range: Range) -> impl DoubleEndedIterator<Item = (Address, u32)> {
        self.touches
            .range(range.start..range.end.max(range.start))
            .map(|(&at, touch)| (at, touch.0))
    }

    /// Only the touches in `mapping` count.
    pub fn at(&self, at: Address, mapping: Range) -> Option<u32> {
        let below = || self.within(Range::new(mapping.start, at)).rev();
        let above = || self.within(Range::new(at, mapping.end));
        match (below().next(), above().next()) {
            (Some(low), Some(high)) if low.1 == high.1 => Some(low.1),
            _ => reaching(at, below())
                .into_iter()
                .chain(reaching(at, above()))
                .min()
                .map(|found| found.1),
        }
    }

    /// The owner of an array that begins at `start`. The nearest touch may be of the array below.
    pub fn from(&self, start: Address, mapping: Range) -> Option<u32> {
        reaching(start, self.within(Range::new(start, mapping.end))).map(|found| found.1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    const ALL: Range = Range { start: Address(0), end: Address(1 << 40) };

    fn mib(count: u64) -> Address {
        Address(count << 20)
    }

    #[test]
    fn a_touch_does_not_speak_for_distant_memory_or_another_mapping() {
        let mut owners = Owners::default();
        [(100, 1), (300, 1), (500, 2)]
            .into_iter()
            .for_each(|(at, owner)| owners.add(mib(at), owner));
        let found = [50, 90, 200, 400, 499].map(|at| owners.at(mib(at), ALL));
        assert_eq!(found, [None, Some(1), Some(1), None, Some(2)]);
        assert_eq!(owners.at(mib(504), ALL), None);
        assert_eq!(owners.at(mib(110), Range::new(mib(105), mib(250))), None);
        assert_eq!((owners.from(mib(301), ALL), owners.from(mib(499), ALL)), (None, Some(2)));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn memory_that_is_used_again_is_its_last_owners_and_its_neighbours_stay(
            order in Just(Vec::from_iter(0..100_u64)).prop_shuffle(), reuses in 1..6_u32, is_ordered: bool,
        ) {
            let mut owners = Owners::default();
            (0..300).for_each(|at| owners.add(mib(at), at as u32 / 100));
            for owner in 10..10 + reuses {
                for (i, &at) in (0..).zip(&order) {
                    owners.add(mib(100 + if is_ordered { i } else { at }) + Bytes::kib(4) * owner.into(), owner);
                }
            }
            for (from, owner) in [(0, 0), (100, 9 + reuses), (200, 2)] {
                prop_assert!((from + 2..from + 98).all(|at| owners.at(mib(at), ALL) == Some(owner)));
            }
        }
    }
}
