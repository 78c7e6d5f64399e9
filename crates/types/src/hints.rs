//! Size hints, in the form that the pagefit kernel takes: aligned, apart, and not too many.

use crate::{Address, Bytes, PageSizes, Range};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// The kernel's limit is 4096. The rest is room for the splits that unmapping makes.
pub const MAX_HINTS: usize = 3584;
/// Few ranks let neighbours join, and each rank costs a system call.
pub const LAST_RANK: u16 = 63;

/// A range that should have translations of one size. The lowest rank is served first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Hint {
    pub rank: u16,
    pub size: Bytes,
    /// Whether faults take huge pages for it, which can add memory. They always obey a small size.
    pub at_faults: bool,
    pub range: Range,
}

impl Hint {
    /// One that adds no memory.
    pub fn new(rank: u16, size: Bytes, range: Range) -> Self {
        Self { rank, size, at_faults: false, range }
    }

    /// What the hints of one system call have in common.
    pub fn kind(&self) -> (u16, Bytes, bool) {
        (self.rank, self.size, self.at_faults)
    }
}

/// The rank of an item in a list that is best first. The last rank stays free.
pub fn rank_of(index: usize, count: usize) -> u16 {
    (index * usize::from(LAST_RANK) / count.max(LAST_RANK.into())) as u16
}

/// Gathers wishes that may overlap. The earlier one has the memory.
pub struct Sheet {
    pages: PageSizes,
    /// By start. A size of zero marks memory that is to have no hint.
    taken: BTreeMap<Address, Hint>,
}

impl Sheet {
    pub fn new(pages: PageSizes) -> Self {
        Self { pages, taken: BTreeMap::new() }
    }

    fn gaps(&self, range: Range) -> Vec<Range> {
        let before = self.taken.range(..range.start).next_back();
        let (mut from, mut gaps) = (range.start, Vec::new());
        for (_, hint) in before.into_iter().chain(self.taken.range(range.start..range.end)) {
            gaps.push(Range::new(from, hint.range.start));
            from = from.max(hint.range.end);
        }
        gaps.push(Range::new(from, range.end));
        gaps.retain(|gap| !gap.is_empty());
        gaps
    }

    /// Gives what is free of the range that size, and its unaligned ends smaller ones. The ends
    /// never get base pages, which would only take from them what they may have by chance.
    pub fn wish(&mut self, Hint { rank, size: most, range, at_faults }: Hint) {
        let [base, large @ ..] = self.pages.with_groups();
        let sizes = if most < large[0] { &[base][..] } else { &large[..] };
        for &size in sizes.iter().rev().filter(|&&size| size <= most && !range.is_empty()) {
            let parts = self.gaps(range).into_iter().map(|gap| gap.inner(size));
            for range in parts.filter(|part| !part.is_empty()) {
                self.taken.insert(
                    range.start,
                    Hint { rank, size, range, at_faults: at_faults && size >= self.pages.huge },
                );
            }
        }
    }

    /// Keeps later wishes out of a range.
    pub fn spare(&mut self, range: Range) {
        for range in self.gaps(range) {
            self.taken.insert(range.start, Hint::new(0, Bytes::ZERO, range));
        }
    }

    /// Best first.
    pub fn finish(self) -> Vec<Hint> {
        let mut hints: Vec<Hint> =
            self.taken.into_values().filter(|hint| hint.size > Bytes::ZERO).collect();
        hints.dedup_by(|next, last| {
            let joins = next.range.start == last.range.end && next.kind() == last.kind();
            last.range.end = if joins { next.range.end } else { last.range.end };
            joins
        });
        hints.sort_unstable();
        hints.truncate(MAX_HINTS);
        hints
    }
}

/// What the hints say of one aligned extent, for a policy that looks sizes up by address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    pub range: Range,
    /// The lowest hint in it, and whether that covers all of it.
    pub hint: Hint,
    pub is_whole: bool,
}

/// The extents of each size above the base page that hold a hint, leaving out those that lie in
/// a larger whole one.
pub fn extents(hints: &[Hint], pages: PageSizes) -> Vec<Extent> {
    let mut hints = hints.to_vec();
    hints.sort_unstable_by_key(|hint| hint.range.start);
    let mut found: BTreeMap<Range, Extent> = BTreeMap::new();
    for hint in hints {
        let mut parts = vec![hint.range];
        for &size in pages.with_groups()[1..].iter().rev() {
            for at in std::mem::take(&mut parts).into_iter().flat_map(|p| p.outer(size).steps(size))
            {
                let range = Range::at(at, size);
                let is_whole = hint.range.intersect(range) == range;
                found.entry(range).or_insert(Extent { range, hint, is_whole });
                parts.extend((!is_whole).then_some(hint.range.intersect(range)));
            }
        }
    }
    found.into_values().collect()
}
