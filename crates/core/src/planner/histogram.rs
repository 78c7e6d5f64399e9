//! Sample counts by page.

use crate::{Address, Bytes, Range};

/// Sample counts by base page, in address order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Histogram {
    pages: Vec<(Address, u64)>,
}

/// Gathers samples in memory that grows with the pages seen rather than with the samples.
pub struct HistogramBuilder {
    page: Bytes,
    pages: Vec<(Address, u64)>,
    compact_at: usize,
}

impl HistogramBuilder {
    pub fn new(page: Bytes) -> Self {
        Self { page, pages: Vec::new(), compact_at: 1 << 21 }
    }

    pub fn add(&mut self, address: Address, count: u64) {
        if count > 0 {
            self.pages.push((address.align_down(self.page), count));
        }
        if self.pages.len() >= self.compact_at {
            self.compact();
            self.compact_at = self.compact_at.max(3 * self.pages.len());
        }
    }

    fn compact(&mut self) {
        self.pages.sort_unstable_by_key(|&(at, _)| at);
        self.pages.dedup_by(|next, last| {
            if next.0 == last.0 {
                last.1 = last.1.saturating_add(next.1);
            }
            next.0 == last.0
        });
    }

    pub fn finish(mut self) -> Histogram {
        self.compact();
        Histogram { pages: self.pages }
    }
}

impl Histogram {
    pub fn of(addresses: impl IntoIterator<Item = Address>, page: Bytes) -> Self {
        let mut builder = HistogramBuilder::new(page);
        addresses.into_iter().for_each(|at| builder.add(at, 1));
        builder.finish()
    }

    pub fn pages(&self) -> &[(Address, u64)] {
        &self.pages
    }

    pub fn total(&self) -> u64 {
        self.pages.iter().fold(0, |sum, page| sum.saturating_add(page.1))
    }

    pub fn within(&self, range: Range) -> u64 {
        range.overlapping(&self.pages, |page| Range::at(page.0, Bytes(1))).iter().map(|p| p.1).sum()
    }

    /// The counts by aligned block of `size`, in address order.
    pub fn blocks(&self, size: Bytes) -> impl Iterator<Item = (Address, u64)> {
        self.pages
            .chunk_by(move |a, b| a.0.align_down(size) == b.0.align_down(size))
            .map(move |run| (run[0].0.align_down(size), run.iter().map(|page| page.1).sum()))
    }

    /// Sets about one sample in five aside, repeatably. Returns the rest, and those.
    pub fn hold_back(&self) -> (Self, Self) {
        let (mut kept, mut held) = (Vec::new(), Vec::new());
        let mut state = 0x9e37_79b9_7f4a_7c15_u64;
        for &(at, count) in &self.pages {
            let tossed = if count < 40 { count } else { count % 5 };
            let mut aside = (count - tossed) / 5;
            for _ in 0..tossed {
                state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
                aside += u64::from((state >> 33).is_multiple_of(5));
            }
            kept.extend((aside < count).then_some((at, count - aside)));
            held.extend((aside > 0).then_some((at, aside)));
        }
        (Self { pages: kept }, Self { pages: held })
    }
}
