//! Finds the waste in the huge pages that the kernel or the program made, and stops it growing.
//!
//! Pages of zeros stand for the untouched ones, but a table in use can hold zeros too. So they count
//! against the budget only in a mapping that is mostly waste, that is cold, or whose samples avoid
//! them. `planning.rs` then splits the huge pages that the budget does not cover.
//!
//! Before Linux 6.7 a scan does not say which blocks are huge, so zeros are found only where THP is
//! on `always`. Waste is stopped only once it exists, so a program can still reach a brief peak.
//! `time` and `VmHWM` can miss that peak, but a cgroup's `memory.peak` shows it.

use crate::constants::*;
use crate::inspection::in_turn;
use crate::process::{Process, Task};
use crate::space::{Block, Vma};
use crate::{Abilities, Change, Request};
use pagefit_types::memory::{Advice, Content, SkipReason, Waste};
use pagefit_types::{Address, Bytes, Range};
use std::time::Duration;

impl Block {
    /// Whether a split would free any of its waste, and none has failed to.
    fn may_return(&self, abilities: &Abilities) -> bool {
        let size = if abilities.split_frees { self.wasted() } else { self.waste.freed };
        size > Bytes::ZERO && self.skipped.is_none_or(|reason| reason != SkipReason::Busy)
    }

    /// What the kernel holds for it.
    fn charged(&self) -> Bytes {
        self.resident + self.waste.freed
    }

    /// What was freed counts too, since khugepaged would fill it again.
    fn is_sparse(&self) -> bool {
        !self.ours && self.waste.total() * 4 >= self.charged() * 3
    }

    /// Whether its zeros have lasted, and are not those of a table that is being filled.
    pub fn has_settled(&self, vma: &Vma) -> bool {
        self.inspections > if vma.history.is_bloated && self.is_sparse() { 1 } else { 2 }
    }

    /// Whether it is known how much of it is waste.
    fn is_known(&self, huge: Bytes) -> bool {
        self.ours || self.inspections > 0 || self.resident < huge
    }

    fn observe_waste(&mut self, waste: Option<Waste>, sees_freed: bool, now: Duration) {
        let is_filling = waste.is_some_and(|waste| waste.zeros < self.waste.zeros);
        let seen = waste.unwrap_or_default();
        self.waste = if sees_freed { seen } else { Waste { freed: self.waste.freed, ..seen } };
        self.is_filling |= is_filling;
        if is_filling || self.next_inspection <= now {
            self.inspections = if is_filling { 1 } else { self.inspections + 1 };
            // A dense block can still be freed and faulted in again between two scans.
            let is_dense = waste == Some(Waste::default());
            let steps = if is_dense { u32::MAX } else { 2 * (self.inspections - 1) };
            self.next_inspection = now + back_off(RETRY_BLOCK, steps);
        }
    }
}

impl Process {
    /// Whether the kernel gives it large pages at its faults, by a setting or by its own advice.
    pub fn may_bloat(&self) -> bool {
        self.abilities.is_always || self.space.totals.others > Bytes::ZERO
    }

    /// Whether waste must go at once, whatever that costs.
    pub fn is_short_of_memory(&self) -> bool {
        self.is_near_limit
            && self.may_reclaim
            && self.space.blocks.iter().any(|block| block.may_return(&self.abilities))
    }

    pub fn has_unused_zeros(&self, vma: &Vma) -> bool {
        let blocks = self.space.blocks_in(vma.range);
        let is_cold = || {
            self.is_sampled
                && self.watched > HALF_LIFE.as_secs_f64() / 2.0
                && blocks.iter().fold(vma.history.heat.count(), |n, b| n + b.heat.count()) <= CHANCE
        };
        vma.history.is_bloated || vma.history.zero_reads.are_avoided() || is_cold()
    }

    fn private_vmas(&self) -> impl Iterator<Item = &Vma> {
        let all = self.space.vmas.iter().filter(|_| self.may_reclaim);
        all.filter(|vma| vma.segment.is_none() && !vma.is_unsuitable)
    }

    /// The blocks that may hold large pages which pagefit did not make.
    fn candidates(&self) -> impl Iterator<Item = &Block> {
        let pages = self.space.pages;
        self.private_vmas().flat_map(move |vma| {
            let advice = vma.history.advice.or(vma.history.own_choice);
            let is_eager =
                advice.map_or(self.abilities.is_always, |advice| advice == Advice::Large);
            let is_stopped = vma.history.advice == Some(Advice::Small);
            self.space.blocks_in(vma.range).iter().filter(move |block| {
                let may_be_left = self.abilities.sees_freed
                    && block.inspections == 0
                    && block.resident < pages.huge;
                !block.ours
                    && !block.is_worth_inspecting(pages)
                    && (block.huge
                        || is_eager
                        || may_be_left
                        || is_stopped && !block.is_known(pages.huge))
            })
        })
    }

    /// The sparse blocks of a mapping that looks mostly waste, until that has been confirmed.
    fn sparse_blocks(&self, vma: &Vma, budget: Bytes) -> Vec<&Block> {
        let known =
            self.space.blocks_in(vma.range).iter().filter(|b| b.is_known(self.space.pages.huge));
        let sparse = Vec::from_iter(known.clone().filter(|block| block.is_sparse()));
        let waste: Bytes = sparse.iter().map(|block| block.waste.total()).sum();
        // A fill in order leaves one part-used block at each end.
        let is_bloated =
            sparse.len() > 2 && waste * 2 > known.map(Block::charged).sum() && waste * 4 > budget;
        if is_bloated && !vma.history.is_bloated { sparse } else { Vec::new() }
    }

    pub fn estimate(&mut self, budget: Bytes, now: Duration) -> Option<Request> {
        let mut pages = std::mem::take(&mut self.sampled_pages);
        pages.retain(|_| self.may_reclaim && self.space.totals.wasted > budget);
        // A fill in order makes each block look sparse in its turn, and old looks must not add up.
        let again = self.private_vmas().filter(|_| now >= self.retry);
        let again =
            again.flat_map(|vma| self.sparse_blocks(vma, budget).into_iter().take(RECHECKED));
        let due = in_turn(self.candidates().filter(|block| block.next_inspection <= now));
        let blocks = Vec::from_iter(again.map(|block| block.at).chain(due));
        if blocks.is_empty() && pages.is_empty() {
            self.want(Task::Estimate, self.next_estimate());
            return None;
        }
        Some(Request::Estimate { blocks, pages })
    }

    fn next_estimate(&self) -> Duration {
        self.candidates().map(|block| block.next_inspection).min().unwrap_or(NEVER)
    }

    /// Returns whether it found waste that is still to be judged.
    pub fn observe_waste(
        &mut self,
        blocks: &[Address],
        seen: &[Option<Waste>],
        budget: Bytes,
        now: Duration,
    ) -> bool {
        let mut any_new = false;
        for (&at, &waste) in blocks.iter().zip(seen) {
            self.space.update(at, |block| {
                block.observe_waste(waste, self.abilities.sees_freed, now);
                any_new |= block.may_return(&self.abilities)
                    && block.inspections <= 3
                    && !block.is_filling;
            });
        }
        self.stop_bloat(&blocks[..seen.len().min(blocks.len())], budget, now);
        self.want(Task::Estimate, self.next_estimate());
        any_new && self.space.totals.wasted > budget
    }

    /// Takes what the sampled pages hold.
    pub fn observe_reads(&mut self, pages: &[Address], contents: &[Content]) {
        for i in 0..self.space.vmas.len() {
            let range = self.space.vmas[i].range;
            let blocks = self.space.blocks_in(range);
            let zeros: Bytes = blocks.iter().filter(|b| b.is_others()).map(|b| b.waste.zeros).sum();
            let share = zeros.share_of(blocks.iter().map(|block| block.resident).sum());
            let own =
                pages.iter().zip(contents).filter(|(at, _)| share > 0.0 && range.contains(**at));
            own.for_each(|(_, &content)| self.space.vmas[i].history.zero_reads.add(content, share));
        }
    }

    fn stop_bloat(&mut self, read_together: &[Address], budget: Bytes, now: Duration) {
        let is_bloated = |vma: &&Vma| {
            let sparse = self.sparse_blocks(vma, budget);
            sparse.iter().filter(|block| read_together.contains(&block.at)).count() > 2
        };
        let bloated: Vec<Range> =
            self.private_vmas().filter(is_bloated).map(|vma| vma.range).collect();
        for range in bloated {
            self.space
                .vma_mut(range.start)
                .into_iter()
                .for_each(|vma| vma.history.is_bloated = true);
        }
        self.review_advice(now);
    }

    /// Stops the bloated mappings, and opens again those that have come to be mostly full blocks. Advice
    /// is for a mapping's exact range, so it is chosen anew after each scan.
    pub fn review_advice(&mut self, now: Duration) {
        let size = self.space.pages.huge;
        self.queue.retain(|change| {
            !matches!(change, Change::Advise { from, to, .. } if [*from, Some(*to)].contains(&Some(Advice::Small)))
        });
        for i in 0..self.space.vmas.len() {
            let Vma { range, history, .. } = self.space.vmas[i];
            if !history.is_bloated && history.advice != Some(Advice::Small) {
                continue;
            }
            let blocks = self.space.blocks_in(range);
            let is_full = |b: &&Block| b.resident == size && b.is_known(size) && !b.is_sparse();
            let is_dense = blocks.iter().filter(is_full).count() * 2 > blocks.len();
            self.space.vmas[i].history.is_bloated = !is_dense;
            let to = match (is_dense, history.advice, history.own_choice) {
                (true, Some(Advice::Small), _) => Advice::Large,
                (true, ..) | (_, Some(Advice::Small), _) | (_, None, Some(Advice::Small)) => {
                    continue;
                }
                (false, ..) => Advice::Small,
            };
            if self.abilities.advise && history.retry <= now {
                self.queue.push_front(Change::Advise { range, from: history.advice, to });
            }
        }
    }
}
