//! The request that each task makes of the host, and what follows from its reply.

use crate::constants::*;
use crate::cost::Heat;
use crate::process::Task;
use crate::service::{Context, Pending, Service};
use crate::{Change, Goal, Memory, Pid, Reply, Request};
use crate::{Sampled, Start, VmaFlags};
use pagefit_types::profile::Kind;
use std::time::Duration;

impl Service {
    pub fn begin(&mut self, task: Task, pid: Pid, context: &mut Context) -> Option<Request> {
        let (now, slowdown) = (context.now, self.slowdown(context.now));
        let code = self.settings.code.is_some() || self.settings.goal == Goal::Record;
        let extra = match task {
            // Hints choose anew what to do with the room that they have reserved.
            Task::Hint => self.process_mut(pid)?.hints.reserved,
            Task::Prefault => self.ledger().loan,
            _ => Memory::NONE,
        };
        let room = match task {
            // What gives memory back must not bring collapses with it.
            Task::Change if !self.time_in_debt(now).is_zero() => Memory::NONE,
            _ => self.room(context.available, extra),
        };
        let (budget, is_scarce) = (self.ledger().cap.added, self.has_scarce_pages());
        let keeps_journal = self.settings.start != Start::Launched && self.changes_memory();
        let (limit, member) = (self.stall_limit(), self.members.get_mut(&pid)?);
        let process = member.process.as_mut()?;
        process.cancel(task);
        process.last_tasks.retain(|&last| last != task);
        let request = match task {
            Task::Scan => {
                process.scanned_size = Some(member.usage.size());
                // A recording has each process's view of shared memory.
                let mut skip = self.shared.owned_by_others(&member.usage);
                skip.retain(|_| self.settings.goal != Goal::Record);
                Request::Scan { skip, leads: process.scan_leads(), code }
            }
            Task::Flags => Request::Flags,
            Task::Sample => {
                process.slowdown = slowdown;
                Request::Sample { slowdown, code, timer: process.space.totals.wasted > budget }
            }
            Task::Inspect => Request::Inspect(process.due_for_inspection(now)?),
            Task::Estimate => process.estimate(budget, now)?,
            Task::InspectCode => Request::InspectCode(process.code.due_for_inspection(now)?),
            Task::Prefault => {
                let request = process.follow_fills(room, is_scarce, now);
                process.want(task, if request.is_some() { now } else { process.next_look() });
                request?
            }
            Task::Change => {
                self.news = self.news.or((process
                    .queue
                    .iter()
                    .take(1)
                    .any(|c| matches!(c, Change::Split(_))))
                .then_some(now));
                Request::Change {
                    changes: process.take_batch(room, self.settings.hold_back.is_some(), now)?,
                    limit: limit.unwrap_or(BATCH.max(self.throttle.checks)),
                }
            }
            Task::Hint if self.standing.leaving.is_some() => process.withdraw_hints(),
            Task::Hint => process.choose_hints(room, self.settings.start == Start::Launched),
            Task::Probe => process.demotion.probe(&process.space, now),
            Task::SaveJournal => {
                Request::SaveJournal(Some(process.journal()).filter(|_| keeps_journal)?)
            }
        };
        if let Request::Change { changes, .. } = &request {
            self.reserved = changes.iter().map(|&change| process.cost_of(change)).sum();
        }
        Some(request)
    }

    fn observe_samples(&mut self, pid: Pid, sampled: Sampled, now: Duration) -> Option<()> {
        let (half_life, is_recording) =
            (self.shares_budgets.then_some(SHARED_HALF_LIFE), self.settings.goal == Goal::Record);
        let process = self.members.get_mut(&pid)?.process.as_mut()?;
        self.time_budget.cpu += (sampled.cpu.as_secs_f64() - process.report.cpu_seconds).max(0.0);
        let (since, mut for_others) =
            (process.observe_sampler(&sampled, half_life, now), Vec::new());
        for sample in &sampled.samples {
            process.report.samples += u64::from(sample.kind != Kind::Instruction);
            if sample.kind == Kind::Instruction {
                process.code.add(sample, process.space.pages.huge);
            }
            if is_recording {
                process.lead_to_file(sample.address, now);
                process.recorder.add(sample, &process.space, &process.code, &process.report);
            } else if sample.kind == Kind::Miss {
                process.misses = process.misses.plus(Heat::of_sample(sample.seconds()));
                match self.shared.redirect(pid, &process.space, *sample) {
                    Some(redirected) => for_others.push(redirected),
                    None => process.add_miss(sample, since, now),
                }
            } else if sample.kind == Kind::Access && !sample.inexact && process.abilities.hints {
                process.demotion.note_use(sample.address);
            }
        }
        process.want(Task::InspectCode, process.code.next_inspection());
        if is_recording
            && !sampled.samples.is_empty()
            && process.recorder.needs_flags(&process.space)
        {
            process.want(Task::Flags, now);
        }
        for (owner, sample) in for_others {
            self.process_mut(owner)
                .into_iter()
                .for_each(|owner| owner.add_miss(&sample, since, now));
        }
        Some(())
    }

    /// Takes the reply to the request under way.
    pub fn finish(
        &mut self,
        cpu: Duration,
        reply: Reply,
        flags: Option<Vec<VmaFlags>>,
        context: &mut Context,
    ) -> Option<()> {
        let (now, pace, slowdown) = (context.now, self.pace(), self.slowdown(context.now));
        let Pending::Request { pid, task, request, began } = self.pending.take()? else {
            return None;
        };
        self.reserved = Memory::NONE;
        let Some(task) = task else { return self.observe_watch(pid, reply, now) };
        let (cost, is_scarce) = (cpu.mul_f64(self.restraint()), self.has_scarce_pages());
        let (cap, settings, member) =
            (self.ledger().cap, &self.settings, self.members.get_mut(&pid)?);
        let process = member.process.as_mut()?;
        match task {
            Task::Scan => {
                // Prefaulting explains growth, so scans can wait while it keeps up.
                let least = SETTLE * process.is_filling_fast().into();
                process.rest(task, now + pace.scan.after(cost).max(least));
                let calm = if settings.start == Start::Running { slowdown } else { 1 };
                let routine = Rest { least: pace.routine_scan.least * calm, ..pace.routine_scan };
                process.want(task, now + routine.after(cpu));
            }
            Task::Sample if !matches!(reply, Reply::Sampled(_)) => {
                (process.last_sampled, process.sampler_due, process.is_bursting) =
                    (Some(now), NEVER, false)
            }
            Task::Flags => process.rest(task, now + READ_FLAGS.after(cpu)),
            Task::Inspect => process.rest(task, now + pace.inspect.after(cpu)),
            Task::Hint => process.rest(task, now + pace.hint.after(cpu)),
            Task::SaveJournal => process.rest(task, now + RUNNING.scan.after(cpu)),
            _ => {}
        }
        // The flags were read before any change, and after a scan.
        if task != Task::Scan {
            flags.iter().for_each(|flags| process.space.observe_flags(flags));
        }
        match (request, reply) {
            (Request::Scan { skip, .. }, Reply::Scanned(scan)) => {
                process.observe_scan(scan, settings, now);
                process.report.forks |=
                    process.report.copied > cap.added.max(process.space.pages.huge);
                self.shared.observe(&member.usage, &mut process.space, &skip);
                flags.iter().for_each(|flags| process.space.observe_flags(flags));
                process.after_scan(settings, is_scarce, now);
                // Without a plan or an earlier run, only samples could change a choice.
                self.news = self.news.or((settings.plan.is_some()
                    || settings.earlier.is_some()
                    || !process.is_sampled)
                    .then_some(now));
            }
            (_, Reply::Sampled(sampled)) => {
                self.news.get_or_insert(now);
                self.observe_samples(pid, sampled, now);
            }
            (Request::Inspect(blocks), Reply::Inspected(seen)) if task == Task::Prefault => {
                process.observe_zeros(&blocks, &seen, now);
                process.observe_passed(&blocks, seen.len());
            }
            (Request::Inspect(blocks), Reply::Inspected(seen)) => {
                process.observe_zeros(&blocks, &seen, now);
                process.want(task, if seen.len() < blocks.len() { now } else { NEVER });
            }
            (
                Request::Estimate { blocks, pages },
                Reply::Estimated { blocks: seen, pages: contents },
            ) => {
                process.observe_reads(&pages, &contents);
                let any_new = process.observe_waste(&blocks, &seen, cap.added, now);
                self.standing.wasteful = self.standing.wasteful.max(any_new.then_some(now));
                let rest = match any_new {
                    true if process.is_short_of_memory() => URGENT,
                    true => STARTING.estimate,
                    false => pace.estimate,
                };
                process.rest(task, now + rest.after(cpu));
                if process.is_short_of_memory() {
                    self.hurry(now);
                } else if process.space.totals.wasted > cap.added {
                    (self.news, self.active) =
                        (self.news.or(Some(now)), self.active.max(self.throttle.last));
                }
            }
            (_, Reply::Peeked(seen)) => {
                process.observe_entrances(&seen, now);
                self.spend_time_on_fills(cpu);
            }
            (_, Reply::Loops(loops)) => {
                process.loops.observe(loops, &mut process.space);
                self.spend_time_on_fills(cpu);
            }
            // The process has gone, and its fills would be looked for without end.
            (Request::Peek(_), _) => process.fills.clear(),
            (Request::InspectCode(regions), Reply::CodeInspected(seen)) => {
                process.observe_code(&regions, &seen, settings);
                process.want(task, process.code.next_inspection());
                self.news.get_or_insert(now);
            }
            (Request::Change { changes, limit }, reply) => {
                self.observe_changes(pid, changes, reply, (began, limit, cpu), context)?
            }
            (_, Reply::Hinted(standing)) => process.observe_hints(standing),
            (Request::MarkIdle(_), _) => process.want(task, now + ROUND),
            (_, Reply::Idle { touched, is_short }) => process.observe_idle(&touched, is_short, now),
            _ => {}
        }
        Some(())
    }
}
