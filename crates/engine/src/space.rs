//! What is known of one address space: its mappings, and their blocks that hold memory.

use crate::constants::{RETRY_BLOCK, back_off};
use crate::cost::{Heat, ZeroReads};
use crate::{Scan, VmaFlags};
use pagefit_types::hints::Hint;
use pagefit_types::memory::{Advice, Origin, Residency, Segment, SkipReason, Waste};
use pagefit_types::profile::Name;
use pagefit_types::{Address, Bytes, PageSizes, Range};
use std::time::Duration;

/// A mapping with room for at least one huge page.
#[derive(Clone, Debug)]
pub struct Vma {
    /// It stays the same while the mapping grows and shrinks.
    pub id: u32,
    pub name: Name,
    pub range: Range,
    pub segment: Option<Segment>,
    /// Why the last scan found that its shared memory or file can have no huge pages.
    refusal: Option<SkipReason>,
    /// Whether it has become a stack or lost its permissions, and is listed only to be counted.
    pub is_unsuitable: bool,
    pub history: History,
    /// What a saved plan says: the hot parts, the sizes for hints, and whether the mapping fills.
    pub planned: Vec<Range>,
    pub sized: Vec<Hint>,
    pub fills: bool,
}

/// What has been learnt of a mapping. It is forgotten when another may have taken its place.
#[derive(Clone, Copy, Debug, Default)]
pub struct History {
    /// pagefit's advice, and the program's.
    pub advice: Option<Advice>,
    pub own_choice: Option<Advice>,
    /// Whether pagefit has lifted its advice for a collapse, which may have left it lifted.
    pub was_lifted: bool,
    pub has_lazy_free: bool,
    /// Whether its large pages were found to be mostly waste.
    pub is_bloated: bool,
    pub zero_reads: ZeroReads,
    /// When advice that failed may be given again.
    pub retry: Duration,
    /// The samples that fell somewhere in it, and when the last of them came.
    pub heat: Heat,
    pub sampled: Duration,
}

impl Vma {
    /// Why it can have no huge pages, if so.
    pub fn barred(&self) -> Option<SkipReason> {
        let opted_out = self.history.own_choice == Some(Advice::Small);
        let unsuitable = self.is_unsuitable.then_some(SkipReason::Unsuitable);
        opted_out.then_some(SkipReason::OptedOut).or(unsuitable).or(self.refusal)
    }

    /// Why it is not read, if it is a data file.
    pub fn file_refusal(&self) -> Option<SkipReason> {
        self.refusal.filter(|_| self.is_file())
    }

    pub fn is_file(&self) -> bool {
        matches!(self.name, Name::Other { .. })
    }

    /// Advice, or hints from a plan, give the faults themselves the right size.
    pub fn may_be_prefaulted(&self) -> bool {
        self.is_open() && self.sized.is_empty() && self.history.advice.is_none()
    }

    /// Whether it is private, and the program has made no choice of pages for it.
    pub fn is_open(&self) -> bool {
        self.segment.is_none() && self.history.own_choice.is_none() && !self.is_unsuitable
    }
}

#[derive(Clone, Debug, Default)]
pub struct Block {
    pub at: Address,
    pub resident: Bytes,
    /// What it gained between the last two scans, and when it last gained much.
    pub growth: Bytes,
    pub filled: Duration,
    pub huge: bool,
    /// Whether pagefit made it huge.
    pub ours: bool,
    /// Whether it is in shared memory or a data file, and whether in the latter.
    pub is_shared: bool,
    pub is_file: bool,
    /// Until when it is left to the fill that it was prefaulted for.
    pub lent: Duration,
    /// The memory in it that pagefit added, and that the program is not known to use.
    pub added: Bytes,
    pub skipped: Option<SkipReason>,
    /// Its place in a plan, of which zero is the best.
    pub planned: Option<u16>,
    /// Its rank among the hints, once it has been found to repay a huge page.
    pub hint_rank: Option<u16>,
    /// Whether a write after a fork has split pagefit's huge page. The kernel then keeps all of that
    /// page beside the copies, until it is short of memory.
    pub was_copied: bool,
    /// Whether it may be a block that `mremap` has moved, with what was added to that.
    pub may_be_moved: bool,
    /// Since when scans have not found it.
    pub missing: Option<Duration>,
    pub heat: Heat,
    /// When it was last sampled or made huge.
    pub sampled: Duration,
    pub arm: Option<Arm>,
    pub was_held_back: bool,
    pub failures: u32,
    pub retry: Duration,
    /// In large pages that pagefit did not make, at the last estimate.
    pub waste: Waste,
    /// Whether an estimate has found fewer zeros than the one before.
    pub is_filling: bool,
    /// The inspections or estimates since it last changed, and when the next is due.
    pub inspections: u32,
    pub next_inspection: Duration,
}

impl Block {
    /// Whether it is a private huge page that pagefit did not make.
    pub fn is_others(&self) -> bool {
        self.huge && !self.ours && !self.is_shared
    }

    pub fn wasted(&self) -> Bytes {
        self.waste.freed + self.waste.zeros * self.is_others().into()
    }

    /// Each failure doubles the wait, so a block that keeps being split costs ever less.
    pub fn back_off(&mut self, now: Duration) {
        self.retry = now + back_off(RETRY_BLOCK, self.failures);
        self.failures += 1;
    }
}

/// Sums over the blocks. Those of data files count only in the last two.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub resident: Bytes,
    pub huge: Bytes,
    pub added: Bytes,
    /// The private memory in pagefit's huge pages, and in those of the program or the kernel.
    pub ours: Bytes,
    pub others: Bytes,
    pub wasted: Bytes,
    pub files: Bytes,
    pub small_files: Bytes,
}

impl Totals {
    fn join(&mut self, block: &Block, join: fn(Bytes, Bytes) -> Bytes) {
        let count = |total: &mut Bytes, holds: bool| {
            *total = if holds { join(*total, block.resident) } else { *total }
        };
        count(&mut self.resident, !block.is_file);
        count(&mut self.huge, block.huge && !block.is_file);
        count(&mut self.files, block.is_file);
        count(&mut self.small_files, block.is_file && !block.huge);
        count(&mut self.ours, block.ours && !block.is_shared);
        count(&mut self.others, block.is_others());
        self.wasted = join(self.wasted, block.wasted());
        self.added = join(self.added, block.added);
    }
}

pub struct AddressSpace {
    pub pages: PageSizes,
    /// Both are in address order. The totals follow only the changes made by [`Self::update`].
    pub vmas: Vec<Vma>,
    pub blocks: Vec<Block>,
    pub totals: Totals,
    /// What was added to blocks that have vanished, until those that appeared have been inspected.
    pub moved: Bytes,
    /// The size of the data files that have drawn no sample yet.
    pub unread: Bytes,
    next_id: u32,
    next_order: u32,
}

/// What a scan has shown to have become of pagefit's huge pages.
#[derive(Default)]
pub struct Findings {
    /// Where part of one was freed, unmapped or protected. The kernel keeps all of it allocated.
    pub partly_mapped: Vec<Address>,
    pub any_lost: bool,
    /// Those that have been split and are still whole, as after a write to a page that a fork shares.
    pub copied: Bytes,
    /// Whether pagefit's advice may no longer stand, as when a huge page has appeared despite it.
    pub advice_is_stale: bool,
}

impl AddressSpace {
    pub fn new(pages: PageSizes) -> Self {
        let (vmas, blocks, totals) = Default::default();
        Self {
            pages,
            vmas,
            blocks,
            totals,
            moved: Bytes::ZERO,
            unread: Bytes::ZERO,
            next_id: 0,
            next_order: 0,
        }
    }

    pub fn span(&self, range: Range) -> std::ops::Range<usize> {
        let first = |at: Address| self.blocks.partition_point(|b| b.at < at);
        first(range.start)..first(range.end)
    }

    pub fn blocks_in(&self, range: Range) -> &[Block] {
        &self.blocks[self.span(range)]
    }

    fn vma_index(&self, at: Address) -> Option<usize> {
        let i = self.vmas.partition_point(|vma| vma.range.end <= at);
        self.vmas.get(i).filter(|vma| vma.range.contains(at)).map(|_| i)
    }

    pub fn vma(&self, at: Address) -> Option<&Vma> {
        self.vma_index(at).map(|i| &self.vmas[i])
    }

    pub fn vma_mut(&mut self, at: Address) -> Option<&mut Vma> {
        self.vma_index(at).map(|i| &mut self.vmas[i])
    }

    pub fn block(&self, at: Address) -> Option<&Block> {
        self.blocks.binary_search_by_key(&at, |b| b.at).ok().map(|i| &self.blocks[i])
    }

    /// Changes a block, if there is one.
    pub fn update<T>(&mut self, at: Address, change: impl FnOnce(&mut Block) -> T) -> Option<T> {
        let i = self.blocks.binary_search_by_key(&at, |b| b.at).ok()?;
        self.totals.join(&self.blocks[i], Bytes::saturating_sub);
        let result = change(&mut self.blocks[i]);
        self.totals.join(&self.blocks[i], std::ops::Add::add);
        Some(result)
    }

    /// Records a new huge page of pagefit's, which may be in a block that was empty.
    pub fn made_huge(&mut self, at: Address, added: Bytes, now: Duration) {
        if let Err(i) = self.blocks.binary_search_by_key(&at, |b| b.at) {
            self.blocks.insert(i, Block { at, ..Block::default() });
        }
        let size = self.pages.huge;
        self.update(at, |block| {
            (block.resident, block.added) = (size, (block.added + added).min(size));
            (block.huge, block.ours, block.was_copied, block.skipped) = (true, true, false, None);
            (block.sampled, block.inspections, block.was_held_back) = (now, 0, false);
            block.waste = Waste::default();
            block.next_inspection = now + RETRY_BLOCK;
        });
    }

    /// Another mapping may have taken this one's place, so it starts afresh.
    fn forget(&mut self, vma: usize) {
        let span = self.span(self.vmas[vma].range);
        self.vmas[vma].history = History::default();
        for block in &mut self.blocks[span] {
            (block.heat, block.failures, block.retry, block.skipped) = Default::default();
            (block.inspections, block.next_inspection, block.hint_rank) = Default::default();
        }
    }

    pub fn observe_flags(&mut self, all: &[VmaFlags]) {
        for flags in all {
            let Some(i) = self.vma_index(flags.start) else { continue };
            // Other advice than ours means a new mapping, or a choice made since.
            let History { advice, was_lifted, .. } = &mut self.vmas[i].history;
            if *was_lifted && flags.advice.is_some() {
                *advice = flags.advice;
            } else if advice.is_some_and(|ours| Some(ours) != flags.advice) {
                self.forget(i);
            }
            let history = &mut self.vmas[i].history;
            let own = flags.advice.filter(|_| history.advice.is_none());
            history.own_choice = if flags.is_opted_out { Some(Advice::Small) } else { own };
            history.has_lazy_free = flags.has_lazy_free;
        }
    }

    fn observe_vmas(&mut self, scan: &Scan) {
        // What pagefit changed stays counted, whatever has become of its mapping.
        let is_changed = |range: &&Range| {
            self.blocks_in(**range).iter().any(|b| b.ours || b.added > Bytes::ZERO)
        };
        let closed =
            scan.unsuitable.iter().filter(is_changed).map(|&r| (r, &Origin::Anonymous, true));
        let mut all =
            Vec::from_iter(scan.mappings.iter().map(|(r, o)| (*r, o, false)).chain(closed));
        // The kernel places mappings from the top down, so that is the order they appeared in.
        all.sort_by_key(|mapping| std::cmp::Reverse(mapping.0));
        let old = std::mem::take(&mut self.vmas);
        for (range, origin, is_unsuitable) in all {
            let alike = range
                .overlapping(&old, |v| v.range)
                .iter()
                .filter(|v| v.segment == origin.segment());
            let earlier = alike.max_by_key(|vma| vma.range.intersect(range).size());
            let mut vma = match earlier {
                Some(vma) if self.vmas.last().is_none_or(|last| last.id != vma.id) => vma.clone(),
                _ => self.new_vma(range, origin, earlier.and_then(|vma| vma.history.advice)),
            };
            // A choice of pages belongs to the exact mapping: any change splits it off.
            vma.history.own_choice = vma.history.own_choice.filter(|_| vma.range == range);
            let refusal = origin.barred(self.pages.huge);
            // While a file had no blocks, its misses were only counted. They say nothing of its parts.
            if vma.file_refusal().is_some() && refusal.is_none() {
                vma.history.heat = Heat::default();
            }
            self.vmas.push(Vma { range, is_unsuitable, refusal, ..vma });
        }
        self.vmas.reverse();
        let unread = self.vmas.iter().filter(|vma| vma.refusal == Some(SkipReason::Cold));
        self.unread = unread.map(|vma| vma.range.size()).sum();
    }

    fn new_vma(&mut self, range: Range, origin: &Origin, advice: Option<Advice>) -> Vma {
        self.next_id += 1;
        self.next_order += u32::from(*origin == Origin::Anonymous);
        let name = match origin.clone() {
            Origin::Shared { name, .. } => Name::Shared { name },
            Origin::Mapped { path, .. } => Name::Other { name: path },
            Origin::Heap => Name::Heap,
            Origin::File { path, offset } => Name::File { path, offset },
            Origin::Anonymous => Name::Anonymous { order: self.next_order },
        };
        let (id, segment, history) =
            (self.next_id, origin.segment(), History { advice, ..History::default() });
        let (planned, sized, fills, is_unsuitable, refusal) = Default::default();
        Vma { id, name, range, segment, refusal, is_unsuitable, history, planned, sized, fills }
    }

    /// Makes the list of blocks that of the scan. Returns those that have vanished.
    fn match_blocks(&mut self, seen: &[Residency]) -> Vec<Block> {
        if self.blocks.iter().map(|b| b.at).eq(seen.iter().map(|seen| seen.at)) {
            return Vec::new();
        }
        let (mut old, mut gone) =
            (std::mem::take(&mut self.blocks).into_iter().peekable(), Vec::new());
        for &Residency { at, .. } in seen {
            gone.extend(std::iter::from_fn(|| old.next_if(|b| b.at < at)));
            let block =
                old.next_if(|b| b.at == at).unwrap_or_else(|| Block { at, ..Block::default() });
            self.blocks.push(block);
        }
        gone.extend(old);
        gone
    }

    /// /proc does not tell a mapping from a later one at its address. One that has lost most of its
    /// memory may be such a one. Returns whether any is still taken to have pagefit's advice.
    fn forget_emptied(&mut self, seen: &[Residency]) -> bool {
        let mut any_advised = false;
        for i in 0..self.vmas.len() {
            let (range, huge, advice) =
                (self.vmas[i].range, self.pages.huge, self.vmas[i].history.advice);
            let now: Bytes = range
                .overlapping(seen, |seen| Range::at(seen.at, huge))
                .iter()
                .map(|seen| seen.resident)
                .sum();
            let before: Bytes = self.blocks_in(range).iter().map(|block| block.resident).sum();
            if now * 2 < before {
                self.forget(i);
                // A new mapping's own opt-out would look the same as pagefit's.
                self.vmas[i].history.advice =
                    advice.filter(|&advice| advice == Advice::Large || now * 16 > before);
                any_advised |= self.vmas[i].history.advice.is_some();
            }
        }
        any_advised
    }

    pub fn observe(&mut self, scan: &mut Scan, now: Duration) -> Findings {
        self.observe_vmas(scan);
        scan.blocks.retain(|seen| self.vma(seen.at).is_some());
        let advice_is_stale = self.forget_emptied(&scan.blocks);
        let gone = self.match_blocks(&scan.blocks);
        // A file and other memory can take turns at one address.
        for vma in &self.vmas {
            let (kind, span) = ((vma.segment.is_some(), vma.is_file()), self.span(vma.range));
            for block in self.blocks[span].iter_mut().filter(|b| (b.is_shared, b.is_file) != kind) {
                *block =
                    Block { at: block.at, is_shared: kind.0, is_file: kind.1, ..Block::default() };
            }
        }
        // A block that `mremap` has moved turns up whole elsewhere, in this scan or the next.
        let lost: Bytes = gone.iter().map(|block| block.added).sum();
        let any_moved = gone.iter().any(|b| b.ours && !b.is_shared);
        // Pieces of it may be left in mappings that are too small to be listed.
        let may_be_left = |b: &&Block| b.ours && !b.is_shared || b.waste.freed > Bytes::ZERO;
        let partly_mapped = Vec::from_iter(gone.iter().filter(may_be_left).map(|b| b.at));
        let mut found =
            Findings { partly_mapped, any_lost: any_moved, advice_is_stale, copied: Bytes::ZERO };
        (self.moved, self.totals) = (self.moved + lost, Totals::default());
        let mut any_may_be_moved = false;
        for (block, seen) in self.blocks.iter_mut().zip(&scan.blocks) {
            let is_whole = seen.resident == self.pages.huge;
            let huge = is_whole && seen.huge.unwrap_or(block.huge);
            if block.resident == Bytes::ZERO {
                (block.ours, block.may_be_moved) =
                    (any_moved && huge && !block.is_shared, is_whole && self.moved > Bytes::ZERO);
            }
            block.growth = seen.resident.saturating_sub(block.resident);
            if block.growth * 8 >= self.pages.huge {
                // Its samples were of first touches, which will not come again.
                (block.heat, block.filled) = (Heat::default(), now);
            }
            if !block.ours && (huge, seen.resident) != (block.huge, block.resident) {
                // The kernel keeps all of a huge page until it is split.
                let is_left = block.is_others() || block.waste.freed > Bytes::ZERO;
                let freed = self.pages.huge.saturating_sub(seen.resident) * is_left.into();
                block.waste = Waste { zeros: Bytes::ZERO, freed };
                (block.inspections, block.next_inspection, block.is_filling) = Default::default();
                block.skipped = block.skipped.filter(|_| !huge);
            }
            if block.huge && !huge {
                block.back_off(now);
                block.was_copied = std::mem::take(&mut block.ours) && !block.is_shared;
                found.any_lost |= block.was_copied;
                found.copied += seen.resident * (block.was_copied && is_whole).into();
            } else if huge && !block.huge && !block.ours {
                let vma = Range::at(block.at, Bytes(1)).overlapping(&self.vmas, |vma| vma.range);
                found.advice_is_stale |=
                    vma.iter().any(|vma| vma.history.advice == Some(Advice::Small));
            }
            found.partly_mapped.extend((block.was_copied && !is_whole).then_some(block.at));
            block.was_copied &= is_whole && !huge;
            (block.resident, block.huge, block.added) =
                (seen.resident, huge, block.added.min(seen.resident));
            any_may_be_moved |= block.may_be_moved;
            self.totals.join(block, std::ops::Add::add);
        }
        self.moved = if any_may_be_moved { self.moved } else { lost };
        found
    }
}

/// A block's part in the trial.
#[derive(Clone, Copy, Debug)]
pub struct Arm {
    pub is_control: bool,
    /// When it joined, the trial's exposure then, and its own stall since.
    pub since: Duration,
    pub joined: f64,
    pub stall: f64,
}
