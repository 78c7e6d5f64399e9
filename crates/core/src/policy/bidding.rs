//! What a process's memory is worth beside that of others, and what it gives back first.

use super::promote::{GAIN, POOL};
use super::{Area, Block, Frontier, Reason, Space};
use crate::division::{Bid, Share};
use crate::plan::{PlannedRegion, Translation};
use crate::{Address, Bytes, Range};
use std::time::Duration;

/// A pool's samples are drawn towards its mapping's mean, by as much as this many more would.
const PRIOR: f64 = 4.0;

impl Block {
    /// Whether a share of the budget could make it huge.
    fn can_bid(&self) -> bool {
        use Reason::{LazilyFreed, Numa, OptedOut, Quota, Refused, Shared, Userfaultfd};
        let barring = [Shared, OptedOut, LazilyFreed, Refused, Quota, Numa, Userfaultfd];
        !self.huge && !self.reason.is_some_and(|reason| barring.contains(&reason))
    }
}

impl Space {
    /// Runs of neighbouring blocks, each with the stall rate of one of them.
    fn pools<'a>(&'a self, area: &'a Area) -> impl Iterator<Item = (&'a [Block], f64)> {
        let blocks = self.blocks_in(area.range);
        let each = |total: f64| total / blocks.len() as f64;
        let count = each(blocks.iter().map(|b| b.count).sum());
        let stall = each(blocks.iter().map(|b| b.stall).sum());
        let (spread, watched) = (each(area.stall), self.watched.max(1.0));
        blocks.chunks(POOL).map(move |pool| {
            let found: f64 = pool.iter().map(|b| b.count).sum();
            let heat = (found + PRIOR) / (count * pool.len() as f64 + PRIOR);
            (pool, (stall * heat + spread) / watched)
        })
    }

    pub fn bids(&self, now: Duration) -> Vec<Bid> {
        let (size, least, mut bids) = (self.pages.huge, self.break_even(now), Vec::new());
        for area in self.areas.iter().filter(|area| area.barred(size).is_none()) {
            for (pool, rate) in self.pools(area) {
                // Full blocks need none of one budget, so they must not wait for it with the others.
                let mut kinds = [Bid::default(); 4];
                for block in pool {
                    let rate = if self.is_planned(area, block) { rate.max(least) } else { rate };
                    if block.ours || block.can_bid() && rate >= least {
                        let added = block.debt + size.saturating_sub(block.resident);
                        let bid = &mut kinds[2 * usize::from(block.ours) + added.0.min(1) as usize];
                        // Shared memory that is huge already is not up for division.
                        if !block.ours || area.segment.is_none() {
                            bid.cost = bid.cost + Share { added, huge: size };
                        }
                        (bid.gain, bid.is_held) = (bid.gain + GAIN * rate, block.ours);
                    }
                }
                bids.extend(kinds.into_iter().filter(|bid| bid.is_held || bid.gain > 0.0));
            }
        }
        bids
    }

    /// The memory in pagefit's huge pages that it could split again.
    pub fn returnable_bytes(&self) -> Bytes {
        let blocks = self.private_areas().flat_map(|area| self.blocks_in(area.range));
        self.pages.huge * blocks.filter(|block| block.ours).count() as u64
    }

    /// The huge pages to split: the coldest that make up `excess`, and those of each pool that has
    /// had no sample since `cold`.
    pub fn choose_returns(&self, excess: Bytes, cold: Duration, now: Duration) -> Vec<Address> {
        let mut held = Vec::new();
        for area in self.private_areas() {
            for (pool, rate) in self.pools(area) {
                let is_cold = pool.iter().map(|b| b.seen).chain([area.seen]).all(|at| at < cold);
                let own = pool.iter().filter(|block| block.ours && block.retry <= now);
                held.extend(own.map(|block| (!is_cold, rate + block.stall, block.at)));
            }
        }
        held.sort_by(|a, b| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)));
        let count = excess.0.div_ceil(self.pages.huge.0) as usize;
        held.iter().enumerate().take_while(|(i, h)| *i < count || !h.0).map(|(_, h)| h.2).collect()
    }

    /// Records that a huge page could not be split, and should not be tried again for a while.
    pub fn stays_huge(&mut self, at: Address, now: Duration) {
        self.block_mut(at).set_back(now);
    }

    /// How much of a plan's hot range a fill has before it.
    pub fn planned_ahead(&self, frontier: &Frontier) -> Bytes {
        let block = Range::at(frontier.witness, self.pages.huge);
        let planned = self.area_at(block.start).map_or(&[][..], |area| &area.planned);
        block.overlapping(planned, |range| *range).first().map_or(Bytes::ZERO, |hot| {
            if frontier.descending {
                block.end.since(hot.start)
            } else {
                hot.end.since(block.start)
            }
        })
    }

    pub fn forget_plan(&mut self) {
        self.areas.iter_mut().for_each(|area| area.planned.clear());
    }

    /// Its mappings as a plan has them, with pagefit's huge pages as their hot parts. None is said
    /// to fill, since that would lift the budget.
    pub fn as_planned(&self, program: &str) -> (Vec<PlannedRegion>, Vec<Translation>) {
        let size = self.pages.huge;
        let region = |area: &Area| {
            let blocks = self.blocks_in(area.range);
            PlannedRegion {
                program: program.into(),
                pid: 0,
                instance: None,
                name: area.name.clone(),
                range: area.range,
                resident: blocks.iter().map(|block| block.resident).sum(),
                fills: false,
                hot: Range::merge(blocks.iter().filter(|b| b.ours).map(|b| Range::at(b.at, size))),
            }
        };
        let translation = |b: &Block| Translation { start: b.at, size, samples: b.count as u64 };
        let regions = self.areas.iter().map(region).filter(|r| r.resident > Bytes::ZERO);
        (regions.collect(), self.blocks.iter().filter(|b| b.ours).map(translation).collect())
    }
}
