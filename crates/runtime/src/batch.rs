//! Carries out a batch of changes, and measures how long the process waited for them.
//!
//! A change holds up a thread that touches its block, or that needs the mmap lock. Nearly every such
//! wait is in a page fault, so no more changes can have held a process up than it took faults.
//!
//! A wait in `mmap` or `madvise` takes no fault, so it can be missed.

use crate::executor::{Executor, Refusal};
use crate::guard::mapping_at;
use crate::target::Target;
use crate::warming::LARGEST_WARMED;
use pagefit_engine::{Change, Failure, Outcome, Reply};
use pagefit_linux::Capabilities;
use pagefit_linux::maps::Mapping;
use pagefit_linux::process::own_cpu_time;
use pagefit_linux::remote::RemoteError;
use pagefit_types::Bytes;
use pagefit_types::memory::SkipReason;
use std::time::{Duration, Instant};

/// A batch may last this long, however little its process waits.
const LONGEST: Duration = Duration::from_millis(40);
/// Under a larger stall limit, speed matters more than the wait, and no page is warmed.
const WARMING: Duration = Duration::from_millis(20);
/// The guards of a run are all checked before it begins. So that a program which frees memory just then
/// loses little, a run is at most one part in this many of its memory, and this many blocks.
const RUN: (u64, usize) = (256, 8);

/// How many of the first changes are collapses or prefaults of adjacent blocks, up to `most`. It is at least one.
fn run_length(changes: &[Change], huge: Bytes, most: usize) -> usize {
    let follows = |pair: &&[Change]| match **pair {
        [
            Change::Collapse { at, lift: None, .. },
            Change::Collapse { at: next, lift: None, .. },
        ]
        | [Change::Prefault(at), Change::Prefault(next)] => next == at + huge,
        _ => false,
    };
    1 + changes.windows(2).take_while(follows).take(most.saturating_sub(1)).count()
}

impl Target {
    pub fn change(
        &mut self,
        changes: &[Change],
        limit: Duration,
        capabilities: &Capabilities,
    ) -> Reply {
        let is_recent = self.guard.has_recent_flags();
        let needs_flags = |c: &Change| {
            matches!(c, Change::Advise { .. } | Change::Collapse { lift: Some(_), .. })
                || matches!(c, Change::Trim { .. } | Change::SplitPartial(_)) && !is_recent
        };
        let cpu = own_cpu_time();
        // An empty block has no page that was freed lazily.
        let is_ahead = changes.iter().all(|change| matches!(change, Change::Prefault(_)));
        let needs_flags =
            changes.iter().any(needs_flags) || !is_ahead && !self.guard.knows_of_no_lazy_frees();
        let Ok(facts) = self.guard.gather(&self.process, &self.backend, capabilities, needs_flags)
        else {
            return Reply::Nothing;
        };
        // A file may have been written since the scan.
        let is_changed =
            |m: &&Mapping| changes.iter().any(|change| m.range.contains(change.address()));
        for file in facts.mappings.iter().filter(|m| m.is_data_file()).filter(is_changed) {
            self.guard.files.check(&self.process.dir, file);
        }
        // Without a journal, the time is that of a launched program, which has other work waiting.
        let (huge, is_service) = (self.pages.huge, self.journals.is_some());
        let faults =
            || is_service.then(|| self.process.dir.stat()).flatten().map(|stat| stat.minor_faults);
        let (dir, first_faults) = (&self.process.dir, faults());
        let size = dir.anonymous().unwrap_or_default()
            + if is_service { dir.shared_and_files().0 } else { Bytes::ZERO };
        let longest_run = ((size / (huge * RUN.0)) as usize).clamp(1, RUN.1);
        let may_warm = limit <= WARMING
            && huge <= LARGEST_WARMED
            && facts.headroom > huge * (longest_run as u64 + 1);
        let (checks, began) = (own_cpu_time() - cpu, Instant::now());
        let mut executor = Executor {
            process: &self.process,
            batch: self.backend.batch(&self.process),
            guard: &mut self.guard,
            facts,
            scanned: &self.scanned,
            journals: self.journals.as_ref(),
            hints: self.hints.as_mut(),
            pages: self.pages,
            may_prefault: capabilities.prefault,
            aside: Duration::ZERO,
        };
        let (mut outcomes, mut failure, mut is_short) = (Vec::new(), None, false);
        let ([mut busy, mut stall, mut last], mut is_private) = ([Duration::ZERO; 3], true);
        while failure.is_none() && !is_short && outcomes.len() < changes.len() {
            let (done, rest) = (outcomes.len(), &changes[outcomes.len()..]);
            let left = limit.saturating_sub(stall);
            let is_over =
                began.elapsed() > limit.max(LONGEST) || !is_service && executor.aside > limit;
            // The time of the last change tells how long the next will take.
            if done > 0 && (last > left || is_over) {
                break;
            }
            let fitting = left.div_duration_f64(self.collapse_time) as usize;
            let run = &rest[..run_length(rest, huge, fitting.min(longest_run))];
            // It may be slow, so it comes before the checks.
            let takes_pages = matches!(run[0], Change::Collapse { .. } | Change::Prefault(_));
            let cold = executor.batch.elapsed();
            if may_warm && takes_pages && self.warming.is_needed() {
                executor.batch.warm(huge, run.len());
            }
            let warming = executor.batch.elapsed().saturating_sub(cold);
            executor.aside += warming;
            let fail = |cause: String, is_transient| Some(Failure { cause, is_transient });
            for outcome in executor.make_run(run) {
                match outcome {
                    Ok(size) => outcomes.push(Ok(size)),
                    Err(Refusal::Skipped(reason)) => {
                        is_short |=
                            matches!(reason, SkipReason::Fragmented | SkipReason::MemoryLimit);
                        outcomes.push(Err(reason))
                    }
                    // Hints get the same done, only later.
                    Err(Refusal::Unreachable(RemoteError::NoHelper))
                        if executor.hints.is_some() =>
                    {
                        outcomes.push(Err(SkipReason::Hinted))
                    }
                    Err(Refusal::Unreachable(error)) => {
                        failure = fail(error.to_string(), error == RemoteError::NotNow)
                    }
                    Err(Refusal::Unjournalled(error)) => {
                        failure = fail(format!("cannot write its journal: {error}"), false)
                    }
                }
            }
            let before = std::mem::replace(
                &mut busy,
                executor.batch.elapsed().saturating_sub(executor.aside),
            );
            let made = |all: &[Outcome]| all.iter().flatten().count().max(1);
            last = busy.saturating_sub(before) / made(&outcomes[done..]) as u32;
            let has_taken = takes_pages && outcomes[done..].iter().any(Result::is_ok);
            if has_taken {
                self.collapse_time = last;
            }
            // A page that was warmed in vain serves the next change, which then only seems fast.
            if has_taken || !warming.is_zero() {
                self.warming.time(last.max(warming / run.len() as u32));
            }
            // Other processes wait for code and for shared memory too, and a paused thread for everything.
            is_private &=
                run.iter().all(|change| mapping_at(&self.scanned, change.address()).is_none())
                    && !executor.batch.has_paused();
            // The last change's fault may not have been counted yet.
            let taken = first_faults
                .filter(|_| is_private)
                .zip(faults())
                .map(|(first, now)| now.saturating_sub(first) + 1);
            stall = busy
                .mul_f64(taken.map_or(1.0, |taken| taken as f64 / made(&outcomes) as f64).min(1.0));
        }
        // Whatever is tried on a process that has exited fails, for no reason of the memory's own.
        let has_exited = || self.process.dir.program().is_none();
        if outcomes.last().is_some_and(Result::is_err) && has_exited() {
            outcomes.truncate(outcomes.iter().rposition(Result::is_ok).map_or(0, |last| last + 1));
        }
        let aside = executor.aside + busy.saturating_sub(stall);
        Reply::Changed { outcomes, stall, aside, checks, failure }
    }
}
