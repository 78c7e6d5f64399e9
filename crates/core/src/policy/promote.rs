//! Which blocks repay a huge page.

use super::hinting::rank_for;
use super::{Area, Block, Reason, Space};
use crate::{Address, Bytes, Range};
use std::time::Duration;

/// The seconds that it takes to collapse one byte: 0.75 s per GiB.
const COLLAPSE_COST: f64 = 0.75 / (1u64 << 30) as f64;
/// The share of a stall that a huge page removes. Random reads over 1 GiB show 0.3 to 0.5.
pub(super) const GAIN: f64 = 0.4;
/// A process is expected to run this long yet, plus six times its age.
const HORIZON: f64 = 2.0;
/// The time that it ran unwatched counts up to this.
const LONG_LIVED: Duration = Duration::from_secs(600);
/// Samples are too few to judge a block alone, so this many neighbours share theirs.
pub(super) const POOL: usize = 32;
/// A block with this many samples is hot in its own right.
const OWN: f64 = 2.5;

/// Without samples, a block that is this full is collapsed. The budget pays for the rest of it.
const DENSE: f64 = 7.0 / 8.0;

/// Under `--huge-budget`, blocks have this long to show their own heat.
const SURVEY: Duration = Duration::from_secs(3);

/// What the budgets leave.
#[derive(Clone, Copy, Debug)]
pub struct Allowance {
    /// The whole of `--budget`, and the part of it that is unspent.
    pub budget: Bytes,
    pub added: Bytes,
    /// How far it is overdrawn, which happens when the program shrinks.
    pub excess: Bytes,
    /// How far the program is below its own peak. Filling ahead may borrow this for a moment.
    pub slack: Bytes,
    /// What is left of `--huge-budget`, if there is one.
    pub huge: Option<Bytes>,
}

impl Allowance {
    /// Charges one huge page of `size` that adds `added`, or says which budget forbids it.
    pub fn spend(&mut self, size: Bytes, added: Bytes) -> Result<(), Reason> {
        if added > self.added {
            return Err(Reason::Sparse);
        } else if self.huge.is_some_and(|left| left < size) {
            return Err(Reason::HugeBudget);
        }
        self.added = self.added.saturating_sub(added);
        self.huge = self.huge.map(|left| left.saturating_sub(size));
        Ok(())
    }
}

struct Candidate {
    index: usize,
    /// Stalled seconds a second.
    rate: f64,
    added: Bytes,
}

impl Space {
    /// The stall rate at which a collapse repays itself.
    pub(super) fn break_even(&self, now: Duration) -> f64 {
        let horizon =
            HORIZON + 6.0 * (now - self.born + self.head_start.min(LONG_LIVED)).as_secs_f64();
        COLLAPSE_COST * self.pages.huge.0 as f64 / (GAIN * horizon)
    }

    pub(super) fn is_planned(&self, area: &Area, block: &Block) -> bool {
        let middle = Range::at(block.at + self.pages.huge.scale(0.5), Bytes(1));
        !middle.overlapping(&area.planned, |r| *r).is_empty()
    }

    /// The memory that collapsing a block is expected to add. Where a plan says that the mapping
    /// fills, a block that is seen filling adds nothing in the end.
    pub fn expected_addition(&self, at: Address, resident: Bytes) -> Bytes {
        let on_course = self.area_at(at).zip(self.block(at)).is_some_and(|(area, block)| {
            let still_filling = block.growth > Bytes::ZERO && block.growth < block.resident;
            area.fills && still_filling && resident >= self.pages.huge.scale(1.0 / 32.0)
        });
        if on_course { Bytes::ZERO } else { self.pages.huge.saturating_sub(resident) }
    }

    /// The blocks in small pages that are hot enough. Marks the others as cold.
    fn candidates(&mut self, scarce: bool, now: Duration) -> Vec<Candidate> {
        // The first few samples would otherwise look like a high rate.
        let (least, watched) = (self.break_even(now), self.watched.max(0.25));
        let (mut found, mut cold) = (Vec::new(), Vec::new());
        for area in self.areas.iter().filter(|a| a.barred(self.pages.huge).is_none()) {
            let span = self.span(area.range);
            let blocks = &self.blocks[span.clone()];
            let resident: Bytes = blocks.iter().map(|b| b.resident).sum();
            // Capped, so that one hot block does not make its neighbours look hot.
            let shared = |b: &Block| b.stall * (OWN / b.count).min(1.0);
            let (mut sums, mut counts) = (vec![0.0], vec![0.0]);
            for (i, block) in blocks.iter().enumerate() {
                sums.push(sums[i] + shared(block));
                counts.push(counts[i] + block.count);
            }
            for (i, block) in blocks.iter().enumerate().filter(|(_, b)| !b.huge && b.retry <= now) {
                let (from, to) = (i.saturating_sub(POOL / 2), blocks.len().min(i + POOL / 2));
                let seen = counts[to] - counts[from] >= OWN;
                let pooled = if seen { (sums[to] - sums[from]) / POOL as f64 } else { 0.0 };
                let own = if block.count >= OWN { block.stall } else { 0.0 };
                let spread = area.stall * block.resident.share_of(resident);
                let added = self.expected_addition(block.at, block.resident);
                let trusted = added + block.resident < self.pages.huge && area.sized.is_empty();
                let planned = self.is_planned(area, block) || block.torn || (trusted && !scarce);
                // Scarce pages go by the block's own record, unless the mapping has only a whole one.
                let stall = match scarce {
                    true if area.stall > sums[blocks.len()] => own + spread,
                    true if now < self.last_grown() + SURVEY => own,
                    true => own.max(pooled / 2.0),
                    false => own.max(pooled) + spread,
                };
                let is_dense = block.resident >= self.pages.huge.scale(DENSE);
                let is_vouched = planned && (!scarce || self.is_rationed || block.count > 0.0)
                    || self.is_unsampled && (planned || is_dense);
                let rate = stall / watched + if is_vouched { least } else { 0.0 };
                if rate >= least && !self.is_demoted(block.at) {
                    found.push(Candidate { index: span.start + i, rate, added });
                } else {
                    cold.push(span.start + i);
                }
            }
        }
        let reason = if self.is_unsampled { Reason::Sparse } else { Reason::Cold };
        cold.into_iter().for_each(|i| self.blocks[i].reason = Some(reason));
        found
    }

    /// The blocks to collapse now, best first. Every other block is marked with its reason.
    pub fn choose(&mut self, mut allowance: Allowance, now: Duration) -> Vec<Address> {
        let is_scarce = |left: Bytes| !self.is_rationed || left < self.undecided();
        let (size, scarce) = (self.pages.huge, allowance.huge.is_some_and(is_scarce));
        let mut candidates = self.candidates(scarce, now);
        let value = |c: &Candidate| c.rate / (c.added + size.scale(1.0 / 64.0)).0 as f64;
        candidates.sort_by(|a, b| value(b).total_cmp(&value(a)));
        let mut chosen = Vec::new();
        for Candidate { index, added, rate } in candidates {
            let block = &mut self.blocks[index];
            // Emptier blocks leave a quarter of the budget to memory that is about to be used,
            // and wait until they stop filling, since each page touched makes them cheaper.
            let reserve = if added > size.scale(1.0 / 16.0) {
                allowance.budget.scale(0.25)
            } else {
                Bytes::ZERO
            };
            let filling =
                reserve > Bytes::ZERO && block.growth > Bytes::ZERO && added * 64 > allowance.added;
            let fits = if filling || added + reserve > allowance.added {
                Err(Reason::Sparse)
            } else {
                allowance.spend(size, added)
            };
            // Why the last try failed stands until the next, which may have to wait.
            let is_a_choice =
                |r: &Reason| matches!(r, Reason::Cold | Reason::Sparse | Reason::HugeBudget);
            block.reason = fits.err().or(block.reason.filter(|reason| !is_a_choice(reason)));
            block.wanted = block.wanted.or(fits.ok().map(|()| rank_for(rate)));
            chosen.extend(fits.ok().map(|()| block.at));
        }
        chosen
    }

    /// Every block that holds memory in small pages: what huge pages everywhere would take.
    pub fn choose_all(&self, now: Duration) -> Vec<Address> {
        self.blocks.iter().filter(|b| !b.huge && b.retry <= now).map(|b| b.at).collect()
    }

    /// Huge pages to give up for blocks that `--huge-budget` kept out and that are far hotter.
    pub fn choose_evictions(&self) -> Vec<Address> {
        let (mut waiting, mut holding) = (Vec::new(), Vec::new());
        for area in &self.areas {
            let blocks = self.blocks_in(area.range);
            for block in blocks.iter().filter(|b| !b.huge || area.segment.is_none()) {
                let heat = (block.count + area.count / blocks.len() as f64, block.at);
                if block.ours {
                    holding.push(heat);
                } else if !block.huge && block.reason == Some(Reason::HugeBudget) {
                    waiting.push(heat);
                }
            }
        }
        waiting.sort_by(|a, b| b.0.total_cmp(&a.0));
        holding.sort_by(|a, b| a.0.total_cmp(&b.0));
        // The margin is wide enough that chance does not swap blocks of equal heat.
        let swaps = holding.iter().zip(&waiting).take_while(|(old, new)| new.0 > 3.0 * old.0 + 8.0);
        swaps.map(|(old, _)| old.1).collect()
    }

    /// The memory of the blocks about which samples could still change a decision.
    pub fn undecided(&self) -> Bytes {
        let open = self.areas.iter().filter(|a| a.barred(self.pages.huge).is_none());
        self.pages.huge
            * open.flat_map(|a| self.blocks_in(a.range)).filter(|b| !b.huge).count() as u64
    }
}
