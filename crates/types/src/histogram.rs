//! Sample counts by page, in bounded memory.

use crate::{Address, Bytes, Range};

/// Beyond this many sampled pages, the least sampled are counted by their block.
pub const MAX_PAGES: usize = 1 << 20;
/// The size of such a block.
pub const GRAIN: Bytes = Bytes::mib(2);

type Counts = Vec<(Address, u64)>;

/// Sample counts in address order. Those of aligned ranges from [`GRAIN`] up are always exact.
/// Those of smaller ones are too, unless there were over [`MAX_PAGES`]; then they may be low.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Histogram {
    pages: Counts,
    /// By block: the samples whose page is forgotten.
    dust: Counts,
}

/// Gathers samples in memory that grows with the blocks seen rather than with the samples.
pub struct HistogramBuilder {
    page: Bytes,
    most: usize,
    counts: Histogram,
}

/// Sorts counts, and adds up those of one address.
fn compact(counts: &mut Counts) {
    counts.sort_unstable_by_key(|&(at, _)| at);
    counts.dedup_by(|next, last| {
        if next.0 == last.0 {
            last.1 = last.1.saturating_add(next.1);
        }
        next.0 == last.0
    });
}

impl HistogramBuilder {
    pub fn new(page: Bytes) -> Self {
        Self::with_limit(page, MAX_PAGES)
    }

    /// Keeps at most `most` pages apart.
    pub fn with_limit(page: Bytes, most: usize) -> Self {
        Self { page, most, counts: Histogram::default() }
    }

    pub fn add(&mut self, address: Address, count: u64) {
        if count > 0 {
            self.counts.pages.push((address.align_down(self.page), count));
        }
        if self.counts.pages.len() >= 2 * self.most {
            self.compact();
        }
    }

    /// Counts each page of a range. Once there is no room to keep them apart, that takes a step
    /// for each block and not for each page, so the heaviest ranges should come first.
    pub fn add_range(&mut self, range: Range, count: u64) {
        let (range, Histogram { pages, dust }) = (range.outer(self.page), &mut self.counts);
        if pages.len() as u64 + range.size() / self.page <= self.most as u64 {
            pages.extend(range.steps(self.page).map(|at| (at, count)));
        } else {
            let within = |block| range.intersect(Range::at(block, GRAIN)).size() / self.page;
            dust.extend(range.outer(GRAIN).steps(GRAIN).map(|at| (at, count * within(at))));
        }
    }

    fn compact(&mut self) {
        let Histogram { pages, dust } = &mut self.counts;
        compact(pages);
        if pages.len() <= self.most {
            return;
        }
        let mut counts: Vec<u64> = pages.iter().map(|page| page.1).collect();
        let floor = *counts.select_nth_unstable(pages.len() - self.most / 2 - 1).1;
        pages.retain(|&(at, count)| {
            match dust.last_mut() {
                _ if count > floor => {}
                Some(last) if last.0 == at.align_down(GRAIN) => {
                    last.1 = last.1.saturating_add(count)
                }
                _ => dust.push((at.align_down(GRAIN), count)),
            }
            count > floor
        });
        compact(dust);
    }

    pub fn finish(mut self) -> Histogram {
        self.compact();
        compact(&mut self.counts.dust);
        self.counts.pages.shrink_to_fit();
        self.counts
    }
}

/// Sets about one sample in five aside, repeatably. Returns the rest, and those.
fn hold_back(counts: &Counts) -> (Counts, Counts) {
    let (mut kept, mut held) = (Vec::new(), Vec::new());
    let mut state = 0x9e37_79b9_7f4a_7c15_u64;
    for &(at, count) in counts {
        let tossed = if count < 40 { count } else { count % 5 };
        let mut aside = (count - tossed) / 5;
        for _ in 0..tossed {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            aside += u64::from((state >> 33).is_multiple_of(5));
        }
        kept.extend((aside < count).then_some((at, count - aside)));
        held.extend((aside > 0).then_some((at, aside)));
    }
    (kept, held)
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

    /// How many counts it holds.
    pub fn cells(&self) -> usize {
        self.pages.len() + self.dust.len()
    }

    /// Whether some samples are known only by their block.
    pub fn is_coarse(&self) -> bool {
        !self.dust.is_empty()
    }

    /// The smallest size from `page` up at which every count is exact.
    pub fn exact_from(&self, page: Bytes) -> Bytes {
        if self.is_coarse() { page.max(GRAIN) } else { page }
    }

    pub fn total(&self) -> u64 {
        self.pages.iter().chain(&self.dust).fold(0, |sum, page| sum.saturating_add(page.1))
    }

    pub fn within(&self, range: Range) -> u64 {
        let sum = |range: Range, counts: &Counts| -> u64 {
            range.overlapping(counts, |c| Range::at(c.0, Bytes(1))).iter().map(|c| c.1).sum()
        };
        sum(range, &self.pages) + sum(range.inner(GRAIN), &self.dust)
    }

    /// The counts by aligned block of `size`, in address order.
    pub fn blocks(&self, size: Bytes) -> impl Iterator<Item = (Address, u64)> {
        let mut lists = [&self.pages[..], if size >= GRAIN { &self.dust[..] } else { &[] }];
        std::iter::from_fn(move || {
            let at = lists.iter().filter_map(|list| list.first()).map(|c| c.0).min()?;
            let (at, mut sum) = (at.align_down(size), 0);
            for list in &mut lists {
                while let [(first, count), rest @ ..] = *list
                    && first.align_down(size) == at
                {
                    (sum, *list) = (sum + count, rest);
                }
            }
            Some((at, sum))
        })
    }

    /// Sets about one sample in five aside, repeatably. Returns the rest, and those.
    pub fn hold_back(&self) -> (Self, Self) {
        let (pages, dust) = (hold_back(&self.pages), hold_back(&self.dust));
        (Self { pages: pages.0, dust: dust.0 }, Self { pages: pages.1, dust: dust.1 })
    }
}
