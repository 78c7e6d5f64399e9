//! Finds the memory in large pages that the program does not use, and stops it growing.
//!
//! Page tables cannot tell which parts of a large page were touched. Pages that still hold only
//! zeros are the best sign. A dense table can hold zeros too, so the kernel's own huge pages are
//! taken away only where they are mostly zeros, or are cold.

use crate::Change;
use crate::constants::{CHANCE, HALF_LIFE, RETRY_BLOCK, back_off};
use crate::process::{Process, Task};
use crate::space::{Block, Vma};
use pagefit_types::memory::Advice;
use pagefit_types::{Address, Bytes, PageSizes};
use std::time::Duration;

/// This many sparse blocks are read again before their mapping is stopped.
const RECHECKED: usize = 8;

impl Block {
    /// An inspection cannot be sure to find fewer pages of zeros than this.
    pub fn is_worth_inspecting(&self, pages: PageSizes) -> bool {
        self.added > pages.base * 8 || self.may_be_moved
    }

    /// Whether this share of it is zeros. A block of nothing else was probably cleared by the
    /// program, so it proves nothing.
    fn has_zeros(&self, share: f64) -> bool {
        !self.ours && self.zeros < self.resident && self.zeros >= self.resident.scale(share)
    }

    fn is_sparse(&self) -> bool {
        self.has_zeros(0.75)
    }
}

impl Process {
    /// Whether the kernel gives this mapping large pages at its faults, and pagefit could stop that.
    fn is_eager(&self, vma: &Vma) -> bool {
        self.abilities.advise
            && vma.is_open()
            && (self.abilities.is_always || vma.history.advice.is_some())
    }

    /// The sparse blocks of a mapping that is mostly waste, as far as it has been inspected.
    fn sparse_blocks(&self, vma: &Vma, budget: Bytes) -> Vec<&Block> {
        let known = self.space.blocks_in(vma.range).iter().filter(|block| block.inspections > 0);
        let sparse = Vec::from_iter(known.clone().filter(|block| block.is_sparse()));
        let waste: Bytes = sparse.iter().map(|block| block.zeros).sum();
        // A fill in order leaves one part-used block at each end.
        let is_bloated =
            sparse.len() > 2 && waste * 2 > known.map(|b| b.resident).sum() && waste * 4 > budget;
        if is_bloated && vma.history.advice != Some(Advice::Small) { sparse } else { Vec::new() }
    }

    /// The blocks that hold added memory, and those where the kernel made large pages unasked.
    pub fn due_for_inspection(&self, budget: Bytes, now: Duration) -> Option<Vec<Address>> {
        let (pages, mut due, mut again) = (self.space.pages, Vec::new(), Vec::new());
        let has_added = self.space.totals.added + self.space.moved > Bytes::ZERO;
        for vma in self.space.vmas.iter().filter(|vma| has_added || self.is_eager(vma)) {
            let (is_eager, is_stopped) =
                (self.is_eager(vma), vma.history.advice == Some(Advice::Small));
            let is_unasked = |b: &Block| {
                let is_settled =
                    b.inspections > 0 && b.zeros == Bytes::ZERO && b.growth == Bytes::ZERO;
                let is_spared = is_settled || is_stopped && b.resident < pages.huge;
                is_eager && !b.ours && !is_spared
            };
            let is_due = |b: &&Block| {
                b.next_inspection <= now && (b.is_worth_inspecting(pages) || is_unasked(b))
            };
            due.extend(self.space.blocks_in(vma.range).iter().filter(is_due));
            // A fill in order makes each block look sparse in its turn, and old looks must not add up.
            if is_eager && now >= self.retry {
                again.extend(self.sparse_blocks(vma, budget).into_iter().take(RECHECKED));
            }
        }
        // What is growing now comes first, since only that can still be stopped. The rest is spread
        // evenly, so that the first few are a fair sample.
        due.sort_by_key(|b| (b.inspections, b.growth == Bytes::ZERO, b.at.0.reverse_bits()));
        Some(Vec::from_iter(again.into_iter().chain(due).take(1024).map(|block| block.at)))
            .filter(|all| !all.is_empty())
    }

    /// `budget` is given for a routine inspection, after which bloat is dealt with.
    pub fn observe_zeros(
        &mut self,
        blocks: &[Address],
        seen: &[Option<Bytes>],
        budget: Option<Bytes>,
        now: Duration,
    ) {
        for (&at, &zeros) in blocks.iter().zip(seen) {
            let mut moved = self.space.moved;
            let was_repaid = self.space.update(at, |block| {
                let before = block.added;
                if let Some(zeros) = zeros {
                    let found = if std::mem::take(&mut block.may_be_moved) {
                        zeros.min(moved)
                    } else {
                        Bytes::ZERO
                    };
                    (block.zeros, block.added, moved) =
                        (zeros, (block.added + found).min(zeros), moved.saturating_sub(found));
                }
                if block.next_inspection <= now || budget.is_none() {
                    block.next_inspection = now + back_off(RETRY_BLOCK, block.inspections.min(8));
                    block.inspections += 1;
                }
                block.added != before
            });
            self.space.moved = moved;
            if was_repaid == Some(true) {
                self.want(Task::SaveJournal, now);
            }
        }
        if let Some(budget) = budget {
            self.stop_bloat(&blocks[..seen.len().min(blocks.len())], budget);
            if seen.len() < blocks.len() {
                self.want(Task::Inspect, now);
            }
        }
    }

    /// There is no way back from the advice: a program's own opt-out, made later, would look the same.
    fn stop_bloat(&mut self, inspected: &[Address], budget: Bytes) {
        let (size, mut changes) = (self.space.pages.huge, Vec::new());
        for vma in self.space.vmas.iter().filter(|vma| self.is_eager(vma)) {
            let blocks = self.space.blocks_in(vma.range);
            // Later inspections spare a table that was only beginning to fill at the first.
            let is_cold = self.is_sampled
                && self.watched > HALF_LIFE.as_secs_f64() / 2.0
                && blocks.iter().fold(vma.history.heat.count, |n, b| n + b.heat.count) <= CHANCE;
            let is_unused = |b: &&Block| {
                b.inspections > 1 && b.is_sparse()
                    || b.inspections > 2 && is_cold && b.has_zeros(0.25)
            };
            let unused = Vec::from_iter(blocks.iter().filter(is_unused));
            if vma.history.advice == Some(Advice::Small) {
                let can_free = |b: &&&Block| {
                    self.abilities.split_frees && b.resident == size && b.failures == 0
                };
                changes.extend(unused.iter().filter(can_free).map(|block| Change::Trim(block.at)));
                continue;
            }
            let sparse = self.sparse_blocks(vma, budget);
            if sparse.iter().filter(|block| inspected.contains(&block.at)).count() > 2
                || is_cold
                    && unused.len() > 2
                    && unused.iter().map(|block| block.zeros).sum::<Bytes>() > budget
            {
                changes.push(Change::Advise {
                    range: vma.range,
                    from: vma.history.advice,
                    to: Advice::Small,
                });
            }
        }
        self.queue.retain(|change| match change {
            Change::Trim(at) => self.space.block(*at).is_some_and(|block| block.ours),
            _ => !matches!(change, Change::Advise { to: Advice::Small, .. }),
        });
        changes.into_iter().for_each(|change| self.queue.push_front(change));
    }
}
