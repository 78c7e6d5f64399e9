//! Hands the queued changes to the host in batches, and books what became of them.

use crate::constants::*;
use crate::process::{Process, Task};
use crate::service::{Context, Service};
use crate::space::Block;
use crate::{Abilities, Change, Failure, Memory, Outcome, Pid, Reply, Start};
use pagefit_types::Bytes;
use pagefit_types::memory::SkipReason;
use std::time::Duration;

impl Block {
    /// Whether pagefit could split it, and knows what that would free. What is added to a block often
    /// comes into use, which only an inspection shows.
    pub fn may_be_split(&self, abilities: &Abilities) -> bool {
        abilities.split
            && !self.is_shared
            && (self.inspections > 0 || !self.is_worth_inspecting(abilities.pages))
    }
}

impl Process {
    /// Whether it frees waste in a huge page that pagefit did not make.
    pub fn is_of_others(&self, change: Change) -> bool {
        matches!(change, Change::Trim { .. } | Change::SplitPartial(_))
            && self.space.block(change.address()).is_some_and(|block| block.wasted() > Bytes::ZERO)
    }

    pub fn cost_of(&self, change: Change) -> Memory {
        match change {
            Change::Collapse { at, most, .. } if self.hints.awaits(at) => {
                Memory { added: most, huge: Bytes::ZERO }
            }
            Change::Prefault(_) => {
                Memory { added: self.space.pages.huge, huge: self.space.pages.huge }
            }
            Change::Collapse { most, .. } | Change::CollapseFile { most, .. } => {
                Memory { added: most, huge: self.space.pages.huge }
            }
            _ => Memory::NONE,
        }
    }

    /// Whether its queue can wait, since nothing in it gives memory back.
    pub fn only_takes_memory(&self) -> bool {
        self.queue.iter().all(|&change| self.cost_of(change) != Memory::NONE)
    }

    /// The next changes that fit in `room`. One that does not is dropped, and the next plan reconsiders it.
    pub fn take_batch(
        &mut self,
        mut room: Memory,
        holds_back: bool,
        now: Duration,
    ) -> Option<Vec<Change>> {
        let holds_back = holds_back && self.may_hold_back();
        let (mut batch, mut until_control) = (Vec::new(), self.trial.until_control());
        while batch.len() < MAX_BATCH
            && let Some(&change) = self.queue.front()
        {
            let (cost, block) = (self.cost_of(change), self.space.block(change.address()));
            let is_collapse = matches!(change, Change::Collapse { .. });
            let is_subject =
                is_collapse && holds_back && block.is_some_and(|b| self.trial.takes(b));
            if is_subject && until_control == 0 && !batch.is_empty() {
                break;
            }
            self.queue.pop_front();
            // It may have waited for long, and a scan may have shown other memory there since.
            let is_stale = match change {
                Change::Collapse { .. } => block.is_none_or(|block| block.huge),
                Change::Split(_) => block.is_none_or(|block| !block.ours),
                _ => false,
            };
            if cost.count_in(room) == 0 || is_stale {
                continue;
            } else if is_subject && until_control == 0 {
                self.space.update(change.address(), |block| self.trial.hold_back(block, now));
                until_control = self.trial.until_control();
            } else {
                (room, until_control) = (room - cost, until_control - u32::from(is_subject));
                batch.push(change);
            }
        }
        (!batch.is_empty()).then_some(batch)
    }

    fn book_split(&mut self, change: Change, outcome: Outcome, now: Duration) {
        let (size, is_whole) = (self.space.pages.huge, !matches!(change, Change::SplitPartial(_)));
        let is_ours = !self.is_of_others(change);
        self.note_size();
        self.space.update(change.address(), |block| {
            if let Ok(resident) = outcome {
                let freed = std::mem::take(&mut block.waste).freed
                    + block.resident.saturating_sub(resident);
                self.report.returned += freed * (!is_ours).into();
                block.added = block.added.saturating_sub(block.resident.saturating_sub(resident));
                block.skipped =
                    Some(if resident < size { SkipReason::Sparse } else { SkipReason::Cold });
                // A block that has no memory left is dropped by the next scan.
                block.resident = resident.max(Bytes(1));
                (block.huge, block.ours, block.hint_rank, block.arm) = Default::default();
            }
            // What khugepaged joins again must not stay for ever longer.
            let has_failed = !is_ours && outcome.is_err();
            if has_failed {
                block.skipped = Some(SkipReason::Busy);
            }
            if has_failed || is_ours && is_whole {
                block.back_off(now);
            }
        });
        if !is_ours {
            return;
        }
        // The kernel splits no page that a forked child shares.
        self.partly_mapped
            .extend((!is_whole && outcome == Err(SkipReason::Shared)).then_some(change.address()));
        let total = if matches!(change, Change::Demote(_)) {
            &mut self.report.demoted
        } else {
            &mut self.report.split
        };
        *total += size * outcome.is_ok().into();
        self.want(Task::SaveJournal, now);
    }

    fn book(&mut self, change: Change, outcome: Outcome, holds_back: bool, now: Duration) {
        let (at, size) = (change.address(), self.space.pages.huge);
        match (self.report.pid, outcome) {
            (_, Err(SkipReason::Cold)) if matches!(change, Change::SplitPartial(_)) => {}
            (pid, Err(SkipReason::Busy)) if matches!(change, Change::Prefault(_)) => {
                tracing::debug!(pid, "could not {change}: the program got there first")
            }
            (pid, Err(reason)) => tracing::debug!(pid, "could not {change}: {}", reason.describe()),
            (pid, Ok(added)) if self.cost_of(change) != Memory::NONE => {
                tracing::debug!(pid, %added, "{change}")
            }
            (pid, Ok(resident)) => tracing::debug!(pid, %resident, "{change}"),
        }
        if let (Change::Collapse { lift: Some(_), .. }, Some(vma)) =
            (change, self.space.vma_mut(at))
        {
            vma.history.was_lifted = true;
        }
        if let Change::Prefault(at) = change {
            self.book_prefault(at, outcome, now);
        }
        match (change, outcome) {
            (Change::Collapse { .. } | Change::Prefault(_), Ok(added)) => {
                let is_shared = self.space.block(at).is_some_and(|block| block.is_shared);
                if holds_back && matches!(change, Change::Collapse { .. }) {
                    self.space.update(at, |block| self.trial.enrol(block, now));
                }
                self.space.made_huge(at, if is_shared { Bytes::ZERO } else { added }, now);
                self.hints.arrived(at, size);
                self.report.added_to_shared += added * is_shared.into();
                let is_ahead = matches!(change, Change::Prefault(_));
                self.space.update(at, |block| block.lent = now + LOAN * is_ahead.into());
                *if is_ahead {
                    &mut self.report.filled_ahead
                } else {
                    &mut self.report.collapsed
                } += size;
            }
            (Change::Collapse { .. }, Err(reason)) => {
                _ = self.space.update(at, |block| {
                    // The pagefit kernel can make room in the background, where a collapse could not.
                    let may_pass = matches!(
                        reason,
                        SkipReason::Fragmented | SkipReason::Busy | SkipReason::Hinted
                    );
                    block.hint_rank = block.hint_rank.filter(|_| may_pass);
                    // The mapping has changed or gone, and the next scan says which.
                    if reason != SkipReason::Unsuitable {
                        block.skipped = Some(reason);
                    }
                    block.back_off(now);
                })
            }
            (Change::Prefault(_), Err(_)) => {}
            (Change::CollapseFile { .. } | Change::Remap(_), _) => {
                self.code.book(change, outcome, now);
                self.want(Task::InspectCode, self.code.next_inspection());
            }
            (
                Change::Split(_)
                | Change::Trim { .. }
                | Change::SplitPartial(_)
                | Change::Demote(_),
                _,
            ) => self.book_split(change, outcome, now),
            (Change::Advise { range, to, .. }, Ok(_)) => {
                self.space.vma_mut(at).into_iter().for_each(|vma| {
                    (vma.history.advice, vma.history.own_choice) = (Some(to), None);
                });
                self.report.note_advice(range, to);
            }
            (Change::Advise { .. }, Err(_)) => self
                .space
                .vma_mut(at)
                .into_iter()
                .for_each(|vma| vma.history.retry = now + RETRY_BLOCK),
        }
    }

    /// Waits longer after each batch in a row that failed for a reason that is not one block's own.
    fn back_off(&mut self, took: Duration, now: Duration) {
        let least = back_off(RETRY_PROCESS.least, self.failures.min(8));
        (self.retry, self.failures) =
            (now + Rest { least, ..RETRY_PROCESS }.after(took), self.failures + 1);
    }
}

impl Service {
    pub(crate) fn observe_changes(
        &mut self,
        pid: Pid,
        changes: Vec<Change>,
        reply: Reply,
        (began, limit, cpu): (Duration, Duration, Duration),
        Context { now, costs, .. }: &mut Context,
    ) -> Option<()> {
        let (outcomes, stall, aside, checks, failure) = match reply {
            Reply::Changed { outcomes, stall, aside, checks, failure } => {
                (outcomes, stall, aside, checks, failure)
            }
            _ => (Vec::new(), Duration::ZERO, Duration::ZERO, Duration::ZERO, None),
        };
        let (now, holds_back, stall_limit) =
            (*now, self.settings.hold_back.is_some(), self.stall_limit());
        // What held no thread up costs nothing on an idle core. Elsewhere a thread waits for that core,
        // but not while pagefit itself waits for one.
        let work = aside.min(cpu);
        let cost = stall + work.mul_f64(self.polling.crowding);
        let process = self.members.get_mut(&pid)?.process.as_mut()?;
        tracing::trace!(pid, changes = outcomes.len(), ?stall, ?aside, ?cost, "a batch has ended");
        let holds_back = holds_back && process.may_hold_back();
        // The report is from near the peak, which this ends.
        if changes.iter().any(|&change| process.is_of_others(change)) {
            process.describe();
        }
        let (mut collapses, mut trouble, mut remaps) = (0, None, Vec::new());
        for (&change, &outcome) in changes.iter().zip(&outcomes) {
            let before = process.report.returned;
            process.book(change, outcome, holds_back, now);
            self.report.returned += process.report.returned.saturating_sub(before);
            let is_for_data = matches!(change, Change::Collapse { .. } | Change::Prefault(_));
            trouble = trouble.or(outcome.err().filter(|r| {
                is_for_data && matches!(r, SkipReason::Fragmented | SkipReason::MemoryLimit)
            }));
            if let (Change::Collapse { at, .. }, Ok(added)) = (change, outcome) {
                collapses += 1;
                let others = self.shared.book(pid, &process.space, at, added);
                remaps.extend(others.into_iter().filter(|_| !process.abilities.remaps));
            }
        }
        let is_prefault = matches!(changes.first(), Some(Change::Prefault(_)));
        let rest = changes.iter().skip(outcomes.len()).filter(|_| !is_prefault);
        rest.rev().for_each(|&change| process.queue.push_front(change));
        if collapses > 0 && collapses == outcomes.len() {
            costs.time_collapses(collapses, process.space.pages.huge, cost, now);
        }
        // Only a new huge page can wait for compaction, in its warming or in its collapse.
        let is_slow = stall.max(aside) > limit + SLOW
            && changes.iter().take(outcomes.len()).any(|&c| process.cost_of(c) != Memory::NONE);
        let any_made = outcomes.iter().any(Result::is_ok);
        match (trouble.or(is_slow.then_some(SkipReason::Slow)), failure) {
            (_, Some(Failure { cause, is_transient: true })) => {
                process.report.note_transient(cause);
                process.retry = now + CHECK.least;
            }
            (_, Some(Failure { cause, .. })) => {
                process.report.obstacle = Some(cause);
                process.back_off(Duration::ZERO, now);
            }
            (Some(reason), None) => {
                process.report.held_up = Some(reason);
                process.back_off(stall + aside, now);
            }
            (None, None) if any_made => (process.failures, process.report.obstacle) = (0, None),
            (None, None) if outcomes.is_empty() => process.back_off(Duration::ZERO, now),
            (None, None) => {}
        }
        let gib = process.space.pages.huge.share_of(Bytes::mib(1024));
        let collapse = Duration::from_secs_f64(costs.calibration.collapse.min(1e3) * gib);
        let spared =
            process.fault_time.unwrap_or(collapse) * outcomes.iter().flatten().count() as u32;
        if !is_prefault {
            (self.throttle.next, self.throttle.checks) = (now + CHECK.after(checks), checks);
        }
        stall_limit.into_iter().for_each(|limit| self.throttle.charge(began, cost, limit));
        if self.settings.start == Start::Launched {
            if is_prefault {
                self.spend_time_ahead(cost + checks.saturating_sub(CHECK.least), spared, now);
            } else if collapses > 0 {
                self.spend_time(stall, checks + work, now);
            }
        }
        self.throttle.time(began, now, outcomes.len());
        self.throttle.last =
            if any_made { self.throttle.next.max(now) } else { self.throttle.last };
        for (other, at) in remaps {
            self.process_mut(other)
                .into_iter()
                .for_each(|process| process.queue.push_back(Change::Remap(at)));
        }
        Some(())
    }
}
