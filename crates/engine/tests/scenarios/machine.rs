//! A small model of programs and of the kernel's paging.

use pagefit_engine::Abilities;
use pagefit_types::hints::Hint;
use pagefit_types::journal::Entry;
use pagefit_types::memory::{Advice, Origin, Segment, SkipReason, StoreLoop};
use pagefit_types::{Address, Bytes, PageSizes, Range};
use std::collections::BTreeSet;
use std::time::Duration;

pub const PAGES: PageSizes = PageSizes { base: Bytes::kib(4), huge: Bytes::mib(2) };
/// The pages in a block.
pub const FULL: u64 = 512;

/// Each count is of base pages.
#[derive(Clone, Copy, Debug, Default)]
pub struct Block {
    /// Those that it would hold without huge pages, and how many of them hold only zeros.
    pub touched: u64,
    pub zeros: u64,
    pub resident: u64,
    pub huge: bool,
    pub by_pagefit: bool,
    /// Whether the kernel still holds a huge page that is only partly mapped.
    pub is_partial: bool,
    /// How often pagefit has made it huge.
    pub collapses: u32,
}

/// A mapping, which several processes may have.
#[derive(Clone, Debug)]
pub struct Region {
    pub range: Range,
    pub origin: Origin,
    pub blocks: Vec<Block>,
    /// Some blocks, with the seconds in each second that they would stall between them on small pages.
    pub heat: Vec<(std::ops::Range<usize>, f64)>,
    /// Whether samples tell only the mapping.
    pub is_inexact: bool,
    pub advice: Option<Advice>,
    pub has_lazy_free: bool,
    pub is_forked: bool,
    /// A stack, or memory without permissions.
    pub is_unsuitable: bool,
    /// A file is not read before that.
    pub has_had_a_lead: bool,
    pub fill: Option<Fill>,
}

/// A write in order, of `run` blocks at a time with `gap` blocks between them.
#[derive(Clone, Copy, Debug)]
pub struct Fill {
    pub pages_per_second: f64,
    pub run: usize,
    pub gap: usize,
    pub writes_zeros: bool,
    pub descending: bool,
    /// Whether each run is one loop, whose bounds its registers show.
    pub is_counted: bool,
    pub since: Duration,
    pub done: u64,
}

impl Fill {
    pub fn new(since: Duration) -> Self {
        Self {
            pages_per_second: 250_000.0,
            run: 1,
            gap: 0,
            writes_zeros: false,
            descending: false,
            is_counted: false,
            since,
            done: 0,
        }
    }
}

impl Region {
    pub fn new(index: usize, blocks: usize) -> Self {
        let range = Range::at(Address((index as u64 + 1) << 36), PAGES.huge * blocks as u64);
        let (heat, is_inexact, advice, has_lazy_free, is_forked, is_unsuitable, fill) =
            Default::default();
        let (origin, blocks) = (Origin::Anonymous, vec![Block::default(); blocks]);
        Self {
            range,
            origin,
            blocks,
            heat,
            is_inexact,
            advice,
            has_lazy_free,
            is_forked,
            is_unsuitable,
            has_had_a_lead: false,
            fill,
        }
    }

    pub fn share(&mut self) {
        let segment = Segment { id: self.range.start.0, base: self.range.start };
        self.origin = Origin::Shared { name: "/dev/zero".into(), segment };
    }

    pub fn back_with_a_file(&mut self, refusal: Option<SkipReason>) {
        let segment = Segment { id: self.range.start.0, base: self.range.start };
        self.origin = Origin::Mapped { path: "/index".into(), segment, refusal };
    }

    pub fn at(&self, block: usize) -> Address {
        self.range.start + PAGES.huge * block as u64
    }

    pub fn span(&self, blocks: std::ops::Range<usize>) -> Range {
        Range::new(self.at(blocks.start), self.at(blocks.end))
    }

    pub fn index(&self, at: Address) -> usize {
        (at.since(self.range.start) / PAGES.huge) as usize
    }

    /// Has the program use the first `pages` of a block.
    pub fn touch(&mut self, block: usize, pages: u64, is_always: bool) {
        let (is_eager, block) = (
            self.advice.map_or(is_always, |advice| advice == Advice::Large),
            &mut self.blocks[block],
        );
        block.huge |= is_eager && block.resident == 0;
        block.touched = block.touched.max(pages);
        block.resident = if block.huge { FULL } else { block.resident.max(pages) };
    }

    /// Has the program give back all but `pages` of each block.
    pub fn free(&mut self, blocks: std::ops::Range<usize>, pages: u64) {
        for block in self.blocks[blocks].iter_mut().filter(|block| block.resident > pages) {
            block.is_partial = (block.is_partial || block.huge) && pages > 0;
            (block.touched, block.resident, block.huge) = (block.touched.min(pages), pages, false);
            block.zeros = block.zeros.min(block.touched);
            block.by_pagefit &= pages > 0;
        }
    }

    pub fn advance(&mut self, now: Duration, is_always: bool) {
        while let Some(fill) = self.fill {
            let (nth, within) = ((fill.done / FULL) as usize, fill.done % FULL);
            let (index, wanted) = (
                nth + nth / fill.run * fill.gap,
                ((now - fill.since).as_secs_f64() * fill.pages_per_second) as u64,
            );
            if index >= self.blocks.len() {
                self.fill = None;
            } else if fill.done >= wanted {
                return;
            } else {
                let index = if fill.descending { self.blocks.len() - 1 - index } else { index };
                let step = (wanted - fill.done).min(FULL - within);
                self.touch(index, within + step, is_always);
                self.blocks[index].zeros =
                    if fill.writes_zeros { self.blocks[index].touched } else { 0 };
                self.fill = Some(Fill { done: fill.done + step, ..fill });
            }
        }
    }

    /// The block that a counted loop is in, and the others that it has yet to write.
    pub fn running_loop(&self) -> Option<(usize, StoreLoop)> {
        let Fill { run, gap, descending, done, .. } = self.fill.filter(|fill| fill.is_counted)?;
        let (nth, count) = ((done / FULL) as usize, self.blocks.len());
        let index = nth + nth / run * gap;
        let end = count.min(index - nth % run + run);
        let (at, rest) = match descending {
            _ if index >= count => return None,
            false => (index, index + 1..end),
            true => (count - 1 - index, count - end..count - 1 - index),
        };
        Some((at, StoreLoop { range: self.span(rest), descending }))
    }

    pub fn sum(&self, pages: impl Fn(&Block) -> u64) -> Bytes {
        PAGES.base * self.blocks.iter().map(pages).sum()
    }

    pub fn huge(&self) -> usize {
        self.blocks.iter().filter(|block| block.huge).count()
    }

    pub fn huge_in(&self, blocks: std::ops::Range<usize>) -> usize {
        self.blocks[blocks].iter().filter(|block| block.huge).count()
    }

    pub fn resident(&self) -> Bytes {
        self.sum(|block| block.resident)
    }

    /// What it holds beyond what it would without pagefit, once its loop has ended.
    pub fn added(&self) -> Bytes {
        let ahead = self.running_loop().map(|(_, found)| found.range).unwrap_or_default();
        let ours = self.blocks.iter().enumerate();
        let ours = ours.filter(|&(i, block)| block.by_pagefit && !ahead.contains(self.at(i)));
        PAGES.base * ours.map(|(_, block)| block.resident.saturating_sub(block.touched)).sum()
    }
}

/// A file of code that is mapped in step, with the clusters in use and the share of time in each region.
#[derive(Clone, Debug, Default)]
pub struct Text {
    pub regions: Vec<(u32, f64)>,
    pub cached: BTreeSet<usize>,
    pub mapped: BTreeSet<usize>,
    /// Whether the process sees a collapse in the page cache without being asked to.
    pub follows: bool,
    pub is_refused: bool,
}

pub const TEXT: Address = Address(1 << 30);

#[derive(Clone, Debug, Default)]
pub struct Process {
    pub service: u32,
    /// Indices, in address order.
    pub regions: Vec<usize>,
    pub text: Text,
    pub age: Duration,
    /// The factor on its CPU time and its stalls.
    pub load: f64,
    /// Whether it takes a major fault between any two samples, and how many it has taken.
    pub reads_from_disk: bool,
    pub major_faults: u64,
    pub is_job: bool,
    pub is_closed: bool,
    pub runs_a_vm: bool,
    pub has_opted_out: bool,
    pub is_replaced: bool,
    pub journal: BTreeSet<Entry>,
    pub hints: Vec<Hint>,
    pub marked: Vec<Address>,
    pub watches: u32,
    /// When it was last sampled, at what slowdown, and its CPU time so far.
    pub sampled: Option<(Duration, u32)>,
    pub cpu: Duration,
}

pub fn abilities() -> Abilities {
    Abilities {
        pages: PAGES,
        tlb: ("zen3".into(), 2048),
        tlb_reach: Bytes::mib(4),
        code_tlb: pagefit_types::tlb::CodeTlb { huge_entries: None },

        collapse: true,
        prefault: true,
        split: true,
        split_frees: true,
        sees_freed: false,
        remaps: true,
        advise: true,
        hints: false,
        is_always: false,
        needs_advice: false,
    }
}
