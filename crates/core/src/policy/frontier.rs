//! Huge pages ahead of a program that fills memory in order.
//!
//! One huge page costs a tenth of the 512 small faults that it replaces, but only before the
//! first touch. So a few blocks ahead of the fill are made huge on credit from the budget. The
//! block after them, the witness, stays small. When the fill arrives there in order, the credit
//! is repaid and the window moves on. If it never does, the loss is one window.

use super::{Advice, Area, Space};
use crate::{Address, Bytes};
use std::time::Duration;

/// The most memory that one window takes.
const WINDOW: Bytes = Bytes::mib(64);

/// A window that takes longer than this to pass is large enough.
const BRISK: Duration = Duration::from_millis(100);

/// The pages of one block, read just now.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Fill {
    /// Resident, and in no other process.
    pub own: Bytes,
    /// Resident but not the process's alone: shared after a fork, or the kernel's zero page.
    pub borrowed: Bytes,
    pub swapped: Bytes,
    /// The unbroken runs of own pages at its two ends.
    pub low: Bytes,
    pub high: Bytes,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frontier {
    pub witness: Address,
    pub descending: bool,
    /// The blocks made huge on credit.
    pub window: Vec<Address>,
    /// Whether the fill writes something other than zeros, which then shows that it passed.
    pub leaves_trace: bool,
    pub moved: Duration,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    Wait,
    /// The witness has moved to the next block, which needs reading.
    Overtaken,
    /// The fill has reached the witness in order.
    Arrived,
    Abandon,
}

impl Frontier {
    /// The block `n` places further in the direction of the fill.
    fn beyond(&self, n: u64, size: Bytes) -> Address {
        if self.descending { self.witness - size * n } else { self.witness + size * n }
    }

    /// The block that the fill left last.
    pub fn behind(&self, size: Bytes) -> Address {
        if self.descending { self.witness + size } else { self.witness - size }
    }

    /// Judges the witness.
    pub fn step(&mut self, fill: Fill, space: &Space) -> Step {
        let (size, page) = (space.pages.huge, space.pages.base);
        let run = if self.descending { fill.high } else { fill.low };
        if space.area_at(self.witness).is_none_or(|a| !a.range.inner(size).contains(self.witness)) {
            Step::Abandon
        } else if fill.own == size {
            self.witness = self.beyond(1, size);
            Step::Overtaken
        } else if fill.own.saturating_sub(run) > page * 16 || fill.swapped > Bytes::ZERO {
            Step::Abandon
        } else if run >= page * 4 {
            Step::Arrived
        } else {
            Step::Wait
        }
    }
}

impl Space {
    /// The places where the last scan shows a fill in progress, with empty memory ahead.
    pub fn frontiers(&self, now: Duration) -> Vec<Frontier> {
        let size = self.pages.huge;
        let resident = |at: Address| self.block(at).map_or(Bytes::ZERO, |b| b.resident);
        let mut found = Vec::new();
        for block in self.blocks.iter().filter(|b| b.growth > Bytes::ZERO && !b.huge) {
            // Hints from a plan give the faults themselves the right size.
            let open =
                |a: &&Area| a.own_choice.is_none() && a.segment.is_none() && a.sized.is_empty();
            let Some(area) = self.area_at(block.at).filter(open) else { continue };
            for descending in [false, true] {
                let mut frontier = Frontier {
                    witness: block.at,
                    descending,
                    window: Vec::new(),
                    leaves_trace: false,
                    moved: now,
                };
                if block.resident == size {
                    frontier.witness = frontier.beyond(1, size);
                }
                let (behind, ahead) = (frontier.behind(size), frontier.beyond(1, size));
                let free = resident(frontier.witness) < size && resident(ahead) == Bytes::ZERO;
                let roomy =
                    area.range.inner(size).contains(ahead) && area.advice != Some(Advice::Small);
                if resident(behind) == size && free && roomy && !found.contains(&frontier) {
                    found.push(frontier);
                }
            }
        }
        found
    }

    /// Repays the credit of a window that the fill has passed, and returns its amount.
    pub fn repay(&mut self, window: &[Address]) -> Bytes {
        let found =
            window.iter().filter_map(|at| self.blocks.binary_search_by_key(at, |b| b.at).ok());
        let indices: Vec<usize> = found.collect();
        indices.iter().for_each(|&i| self.blocks[i].vouched = Bytes::ZERO);
        indices.into_iter().map(|i| std::mem::take(&mut self.blocks[i].debt)).sum()
    }

    /// Moves a frontier on. Its window becomes the blocks to make huge, from the old witness.
    ///
    /// The window starts at one block and doubles, so the first collapse tests the mapping
    /// before any untouched block is faulted in. The mapping's last block stays a witness.
    /// A plan can lift what is `unspent` of the budget, but not the `limit` of free memory.
    pub fn advance(
        &self,
        frontier: &mut Frontier,
        fill: Fill,
        unspent: Bytes,
        limit: Bytes,
        now: Duration,
    ) {
        let size = self.pages.huge;
        let Some(area) = self.area_at(frontier.witness) else { return };
        let credit = if area.fills { WINDOW } else { (unspent + fill.own).min(WINDOW) }.min(limit);
        let growth = match now < frontier.moved + BRISK {
            true if area.fills => 8,
            true => 2,
            false => 1,
        };
        let most = (credit / size)
            .min(growth * frontier.window.len() as u64)
            .max(u64::from(credit >= size));
        let room = area.range.inner(size);
        let is_free = |at: Address| {
            room.contains(at) && self.block(at).is_none_or(|b| b.resident == Bytes::ZERO)
        };
        let count = (0..most).take_while(|&n| is_free(frontier.beyond(n + 1, size))).count() as u64;
        frontier.window = (0..count).map(|n| frontier.beyond(n, size)).collect();
        (frontier.witness, frontier.moved) = (frontier.beyond(count, size), now);
    }

    /// Whether a saved plan vouches for the memory that filling this block ahead adds.
    pub fn is_vouched_for(&self, at: Address) -> bool {
        self.area_at(at).is_some_and(|area| area.fills)
    }
}
