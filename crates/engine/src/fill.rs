//! A program's way through memory that it fills in order, and the huge pages that wait ahead of it.

use crate::constants::{LOOK_AHEAD, MAX_LEAD, POLL_STARTING, SETTLE, STALLED};
use crate::space::AddressSpace;
use crate::{Change, Outcome};
use pagefit_types::memory::{Content, SkipReason};
use pagefit_types::{Address, Bytes, PageSizes, Range};
use std::time::Duration;

pub struct Fill {
    /// The prefaulted blocks that the program has not yet left, in its order.
    pub lead: Vec<Address>,
    /// The block after them.
    pub next: Address,
    descending: bool,
    /// How many blocks the lead should have.
    wanted: usize,
    /// The blocks in a row that could not be prefaulted.
    missed: i64,
    /// Whether it has been seen to write anything but zeros.
    pub writes_data: bool,
    /// When it was last seen in a new block, and how long it had taken for each.
    moved: Duration,
    pub pace: Option<Duration>,
    /// When to look where it is. None just after a look, until the lead has been topped up.
    pub look: Option<Duration>,
}

impl Fill {
    /// One that has reached the block `at`.
    pub fn new(at: Address, descending: bool, now: Duration) -> Self {
        // The program is in one block, and the other is ready for it.
        let wanted = 2;
        let (lead, missed, writes_data, pace) = Default::default();
        Self {
            lead,
            next: at,
            descending,
            wanted,
            missed,
            writes_data,
            moved: now,
            pace,
            look: Some(now),
        }
    }

    /// The block `n` places beyond `next`, in the direction of the fill.
    pub fn beyond(&self, n: i64, size: Bytes) -> Address {
        let step = if self.descending { -n } else { n };
        Address(self.next.0.wrapping_add_signed(step * size.0 as i64))
    }

    /// Whether a look could find the fill in this block.
    pub fn covers(&self, at: Address, size: Bytes) -> bool {
        (-1 - self.lead.len() as i64..LOOK_AHEAD).any(|n| self.beyond(n, size) == at)
    }

    pub fn has_stalled(&self, now: Duration) -> bool {
        now > self.moved + self.pace.unwrap_or(POLL_STARTING.1) * STALLED + SETTLE
    }

    /// A few looks in the time that its lead lasts leave time to replace what has been used. The
    /// program is in the first block already.
    pub fn look_later(&mut self, now: Duration) {
        let lasts = self.pace.unwrap_or_default() * self.lead.len().saturating_sub(1).max(1) as u32;
        self.look = Some(now + (lasts.max(now - self.moved) / 4).max(POLL_STARTING.0));
    }

    /// The page at which the fill enters each block of the lead, and the blocks beyond.
    pub fn entrances(&self, pages: PageSizes) -> Vec<Address> {
        let blocks =
            self.lead.iter().copied().chain((0..LOOK_AHEAD).map(|n| self.beyond(n, pages.huge)));
        blocks
            .map(|at| at + (pages.huge.saturating_sub(pages.base)) * self.descending.into())
            .collect()
    }

    fn lengthen_lead(&mut self, size: Bytes) {
        self.wanted = (2 * self.wanted).min((MAX_LEAD / size) as usize).max(self.wanted);
    }

    /// Takes what those pages hold. Returns the blocks of data that the program has left.
    pub fn observe(&mut self, seen: &[Content], size: Bytes, now: Duration) -> Vec<Address> {
        let (in_lead, beyond) = seen.split_at(self.lead.len().min(seen.len()));
        let overtaken = beyond.iter().take_while(|&&content| content != Content::Absent).count();
        let left = match overtaken {
            0 => in_lead.iter().rposition(|&content| content == Content::Data).unwrap_or(0),
            _ => self.lead.len(),
        };
        if overtaken > 0 && left > 0 {
            self.lengthen_lead(size);
        }
        if let Some(pace) = (now - self.moved).checked_div((left + overtaken) as u32) {
            // A look that passes no lead may only be catching up with an old scan.
            (self.moved, self.pace) = (now, if left > 0 { Some(pace) } else { self.pace });
        }
        self.writes_data |= seen[..in_lead.len() + overtaken].contains(&Content::Data);
        // It may be further on still, as after a long scan.
        let look = (overtaken as i64 == LOOK_AHEAD).then_some(now);
        (self.next, self.look) = (self.beyond(overtaken as i64, size), look);
        let left = self.lead.drain(..left).zip(in_lead);
        left.filter(|(_, content)| **content == Content::Data).map(|(at, _)| at).collect()
    }

    /// Takes what became of prefaulting `next`. Returns whether to go on.
    pub fn book(&mut self, outcome: Outcome, size: Bytes) -> bool {
        if outcome.is_err() && self.missed == 0 && !self.lead.is_empty() {
            self.lengthen_lead(size);
        }
        self.lead.extend(outcome.is_ok().then_some(self.next));
        self.missed = if outcome.is_ok() { 0 } else { self.missed + 1 };
        self.next = self.beyond(1, size);
        // The program may have come first, which does not affect the next block.
        matches!(outcome, Ok(_) | Err(SkipReason::Busy)) && self.missed < LOOK_AHEAD
    }

    /// The blocks that the lead lacks, up to a length of `most`, as far as a plan calls them hot if `only_planned`.
    pub fn top_up(&self, space: &AddressSpace, most: usize, only_planned: bool) -> Vec<Change> {
        let size = space.pages.huge;
        let Some(vma) = space.vma(self.beyond(-1, size)).filter(|vma| vma.may_be_prefaulted())
        else {
            return Vec::new();
        };
        let is_free =
            |&at: &Address| vma.range.inner(size).contains(at) && space.block(at).is_none();
        let is_wanted = |&at: &Address| {
            !only_planned || !Range::at(at, size).overlapping(&vma.planned, |r| *r).is_empty()
        };
        let count = self.wanted.min(most).saturating_sub(self.lead.len());
        let blocks = (0..count as i64).map(|n| self.beyond(n, size));
        blocks.take_while(|at| is_free(at) && is_wanted(at)).map(Change::Prefault).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fill_that_wins_a_race_with_a_prefault_gets_a_longer_lead_once() {
        let mut fill = Fill::new(Address(0), false, Duration::ZERO);
        let (won, lost) = (Ok(Bytes::mib(2)), Err(SkipReason::Busy));
        let wanted = [lost, won, lost, lost, won].map(|outcome| {
            fill.book(outcome, Bytes::mib(2));
            fill.wanted
        });
        assert_eq!(wanted, [2, 2, 4, 4, 4]);
    }
}
