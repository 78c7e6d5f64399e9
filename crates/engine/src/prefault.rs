//! Huge pages ahead of a program that fills memory in order.
//!
//! One huge page costs a fraction of the 512 small faults that it replaces, but only before the first
//! touch. So a few empty blocks ahead of the fill, its lead, are made huge and charged to the budget.
//! Each is inspected when the program has left it, and what was written there is no longer charged.
//! That makes room for the next. So the budget holds whatever the program does, and however late pagefit is.

use crate::constants::{BATCH, FULL, MAX_FILLS, NEVER, RETRY_PROCESS};
use crate::fill::Fill;
use crate::process::{Process, Task};

use crate::{Change, Memory, Outcome, Request};
use pagefit_types::memory::{Advice, Content, SkipReason};
use pagefit_types::{Address, Bytes};
use std::time::Duration;

impl Process {
    /// Adds the fills that the last scan shows: a full block, a growing one, and an empty one. Where
    /// only mTHP sizes are to be had, their mapping is advised, since no call makes those afterwards.
    /// A loop would not keep to a plan, so none is sought where huge pages are scarce.
    pub fn find_fills(&mut self, is_scarce: bool, now: Duration) {
        let (space, size) = (&self.space, self.space.pages.huge);
        let resident = |at: Address| space.block(at).map_or(Bytes::ZERO, |block| block.resident);
        let growing = space.blocks.iter().filter(|block| block.filled == now && !block.huge);
        for (block, descending) in growing.flat_map(|block| [(block, false), (block, true)]) {
            let Some(vma) = space.vma(block.at).filter(|vma| vma.may_be_prefaulted()) else {
                continue;
            };
            let mut fill = Fill::new(block.at, descending, now);
            let is_full = block.resident == size;
            let [behind, here, ahead] =
                [-1, 0, 1].map(|n| fill.beyond(n + i64::from(is_full), size));
            let is_fill = resident(behind) >= size.scale(FULL)
                && resident(here) < size
                && resident(ahead) == Bytes::ZERO;
            let advice = Change::Advise { range: vma.range, from: None, to: Advice::Large };
            if !is_fill || !vma.range.inner(size).contains(ahead) {
                continue;
            } else if self.abilities.needs_advice
                && self.abilities.advise
                && !self.queue.contains(&advice)
            {
                self.queue.push_front(advice);
            } else if self.abilities.prefault
                && self.fills.len() < MAX_FILLS
                && !self.fills.iter().any(|other| other.covers(here, size))
            {
                fill.next = here;
                self.fills.push(fill);
                self.loops.due = if is_scarce { NEVER } else { now };
            }
        }
        self.want(Task::Prefault, self.next_look());
    }

    /// While prefaulting rests, nothing would come of a look at a fill that has no lead.
    pub fn next_look(&self) -> Duration {
        let rest = |fill: &Fill| self.prefault_rest * fill.lead.is_empty().into();
        let looks = self.fills.iter().map(|fill| fill.look.unwrap_or_default().max(rest(fill)));
        let is_due = !self.passed.is_empty() || self.loops.any_runs();
        looks.fold(if is_due { Duration::ZERO } else { self.loops.due }, Duration::min)
    }

    /// Whether a fill would use up its lead during a batch of other changes.
    pub fn is_filling_fast(&self) -> bool {
        let is_fast =
            |fill: &Fill| !fill.lead.is_empty() && fill.pace.is_some_and(|pace| pace < BATCH);
        self.fills.iter().any(is_fast) || self.loops.any_runs()
    }

    /// The fill that was looked at is the first.
    pub fn observe_entrances(&mut self, seen: &[Content], now: Duration) {
        let Some(fill) = self.fills.first_mut() else { return };
        self.passed.extend(fill.observe(seen, self.space.pages.huge, now));
        // A search ends where it runs into memory that was in use before.
        let is_new = self.space.vma(fill.next).is_some() && self.space.block(fill.next).is_none();
        // A lead that is filled with zeros would not be seen to come into use.
        if !fill.writes_data || fill.look.is_some() && !is_new {
            self.fills.remove(0);
        }
    }

    /// A fill has turned sparse if it has left most of a block unused.
    pub fn observe_passed(&mut self, asked: &[Address], answers: usize) {
        let (size, (blocks, rest)) =
            (self.space.pages.huge, asked.split_at(answers.min(asked.len())));
        self.passed.extend(rest);
        if blocks.iter().any(|&at| self.space.block(at).is_some_and(|b| b.added * 4 > size * 3)) {
            self.fills.retain(|fill| fill.look.is_some());
        }
    }

    pub fn book_prefault(&mut self, at: Address, outcome: Outcome, now: Duration) {
        let (size, before) = (self.space.pages.huge, self.fills.len());
        self.fills.retain_mut(|fill| fill.next != at || fill.book(outcome, size));
        let is_refused = outcome.is_err_and(|reason| reason != SkipReason::Busy);
        if self.fills.len() < before || is_refused && self.loops.will_write(at) {
            self.prefault_rest = now + RETRY_PROCESS.least;
        }
    }

    /// What the first fill may have of the blocks that fit. Threads often wait for the slowest of
    /// them, so it leaves each other fill what that lacks of an equal share.
    fn top_up_first(&self, fitting: usize, only_planned: bool) -> Vec<Change> {
        let Some((first, others)) = self.fills.split_first() else { return Vec::new() };
        let in_leads: usize = self.fills.iter().map(|fill| fill.lead.len()).sum();
        let share = ((fitting + in_leads) / self.fills.len()).max(1);
        let lacking = others.iter().map(|fill| fill.top_up(&self.space, share, only_planned).len());
        let all = first.lead.len() + fitting;
        first.top_up(
            &self.space,
            all.saturating_sub(lacking.sum()).max(share.min(all)),
            only_planned,
        )
    }

    /// The next step: inspect what a fill has passed, top up its lead, or look where one is.
    pub fn follow_fills(
        &mut self,
        room: Memory,
        only_planned: bool,
        now: Duration,
    ) -> Option<Request> {
        if !self.passed.is_empty() {
            return Some(Request::Inspect(std::mem::take(&mut self.passed)));
        }
        let size = self.space.pages.huge;
        let fitting = Memory { added: size, huge: size }.count_in(room) as usize;
        let may_prefault = now >= self.retry.max(self.prefault_rest);
        let for_loops = self.loops.follow(&self.space, fitting * usize::from(may_prefault), now);
        if for_loops.is_some() {
            return for_loops;
        }
        // Unless a lead is being filled, no room will come soon. A later scan finds them again.
        if fitting == 0 && self.fills.iter().all(|fill| fill.lead.is_empty()) {
            self.fills.clear();
        }
        self.fills.sort_by_key(|fill| fill.look);
        let fill = self.fills.first_mut().filter(|fill| fill.look.is_none_or(|due| due <= now))?;
        if fill.look.is_some() {
            return Some(Request::Peek(fill.entrances(self.space.pages)));
        } else if fill.has_stalled(now) {
            let fill = self.fills.remove(0);
            self.passed.extend(fill.lead.first());
            if self.abilities.split_frees && room.added < size * 2 {
                let least = size.scale(0.25);
                self.queue.extend(fill.lead.into_iter().map(|at| Change::Trim { at, least }));
            }
            return None;
        }
        fill.look_later(now);
        let changes = self.top_up_first(fitting, only_planned);
        (!changes.is_empty() && may_prefault).then_some(Request::Change { changes, limit: BATCH })
    }
}
