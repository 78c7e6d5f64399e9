//! Finds out how much of what pagefit added has come into use.
//!
//! Page tables cannot tell which parts of a huge page were touched. So what was added stays charged
//! for as long as the block holds that many zeros.

use crate::constants::{RETRY_BLOCK, back_off};
use crate::process::{Process, Task};
use crate::space::Block;
use pagefit_types::{Address, Bytes, PageSizes};
use std::time::Duration;

impl Block {
    /// An inspection cannot be sure to find fewer pages of zeros than this.
    pub fn is_worth_inspecting(&self, pages: PageSizes) -> bool {
        self.added > pages.base * 8 || self.may_be_moved
    }
}

/// What is growing now comes first. The rest is spread evenly, so that the first few are a fair sample.
pub fn in_turn<'a>(due: impl Iterator<Item = &'a Block>) -> impl Iterator<Item = Address> {
    let mut due = Vec::from_iter(due);
    due.sort_by_key(|b| (b.inspections, b.growth == Bytes::ZERO, b.at.0.reverse_bits()));
    due.into_iter().take(1024).map(|block| block.at)
}

impl Process {
    pub fn due_for_inspection(&self, now: Duration) -> Option<Vec<Address>> {
        (self.space.totals.added + self.space.moved > Bytes::ZERO).then_some(())?;
        let is_due =
            |b: &&Block| b.next_inspection <= now && b.is_worth_inspecting(self.space.pages);
        Some(Vec::from_iter(in_turn(self.space.blocks.iter().filter(is_due))))
            .filter(|all| !all.is_empty())
    }

    pub fn observe_zeros(&mut self, blocks: &[Address], seen: &[Option<Bytes>], now: Duration) {
        for (&at, &zeros) in blocks.iter().zip(seen) {
            let mut moved = self.space.moved;
            let was_repaid = self.space.update(at, |block| {
                let before = block.added;
                if let Some(zeros) = zeros {
                    let found = zeros.min(moved) * std::mem::take(&mut block.may_be_moved).into();
                    (block.added, moved) =
                        ((block.added + found).min(zeros), moved.saturating_sub(found));
                }
                block.next_inspection = now + back_off(RETRY_BLOCK, block.inspections.min(8));
                block.inspections += 1;
                block.added != before
            });
            self.space.moved = moved;
            if was_repaid == Some(true) {
                self.want(Task::SaveJournal, now);
            }
        }
    }
}
