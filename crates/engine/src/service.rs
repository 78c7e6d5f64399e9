//! The processes that share one set of budgets, and the order of the work on them.
//!
//! Each task has a time at which it is due, and the one that has been due longest comes next.

use crate::Extras;
use crate::constants::*;
use crate::cost::CostModel;
use crate::process::{Process, Task};
use crate::sharing::SharedMemory;
use crate::standing::Standing;
use crate::throttle::Throttle;
use crate::{Action, Departure, Goal, Memory, Pid, ProcessReport, Report, Request};
use crate::{ServiceId, Settings, Start, Usage};
use pagefit_types::Bytes;
use pagefit_types::journal::Entry;
use pagefit_types::memory::SkipReason;
use std::collections::BTreeMap;
use std::time::Duration;

/// A process of a service. It is watched once it is large enough to gain.
pub struct Member {
    pub usage: Usage,
    /// What it may share with its parent: at most its least size since it was first seen.
    pub inherited: Bytes,
    pub since: Duration,
    /// When to try to watch it, once it is worth that.
    pub watch: Duration,
    pub is_worth_watching: bool,
    /// Whether it is left alone while it is brief. That is decided when it is first large enough.
    pub is_spared: Option<bool>,
    pub process: Option<Process>,
    pub refused: Option<ProcessReport>,
}

#[derive(Default)]
pub struct Polling {
    pub due: Duration,
    /// When the last poll ended, and how long the wait after it was.
    pub last: Duration,
    pub wait: Duration,
    /// When each costlier part is next due, and those that the poll under way has.
    pub discover: Duration,
    pub shared: Duration,
    pub segments: Duration,
    pub extras: Extras,
    pub has_polled: bool,
    /// The watched processes in a row that were brief, and those that have been spared since.
    pub brief: u32,
    pub spared: u32,
    /// The share of the recent time in which no core was idle.
    pub crowding: f64,
    /// When the service last grew by a tenth, and to what size.
    pub grown: (Duration, Bytes),
}

/// All are in seconds.
#[derive(Default)]
pub struct TimeBudget {
    /// The CPU time of the watched processes, with those that have ended.
    pub cpu: f64,
    /// What collapses have taken from the command's threads.
    pub spent: f64,
    /// What prefaults have taken, less the faults that they spared.
    pub ahead: f64,
}

/// What a service needs of the engine.
pub struct Context<'a> {
    pub now: Duration,
    pub costs: &'a mut CostModel,
    /// What the other services leave of the budgets that they share.
    pub available: Memory,
    pub actions: &'a mut Vec<Action>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Job {
    Poll,
    Watch(Pid),
    Task(Task, Pid),
    Plan,
}

/// What the host is at work on.
pub enum Pending {
    Poll,
    Request { pid: Pid, task: Option<Task>, request: Request, began: Duration },
}

pub struct Service {
    pub id: ServiceId,
    pub settings: Settings,
    pub shares_budgets: bool,
    pub members: BTreeMap<Pid, Member>,
    pub shared: SharedMemory,
    pub polling: Polling,
    pub throttle: Throttle,
    pub time_budget: TimeBudget,
    pub pending: Option<Pending>,
    /// What the batch under way may take, and its part of any budgets that it shares.
    pub reserved: Memory,
    pub grant: Option<Memory>,
    /// The waste in others' huge pages that the last plan spent the budget on.
    pub kept_waste: Bytes,
    pub standing: Standing,
    /// When it last grew by much, or had pages to change. Until then it is sampled closely.
    pub active: Duration,
    /// When it last made a plan, and when it first learnt anything after that.
    planned: Option<Duration>,
    pub news: Option<Duration>,
    /// Why it is doing its last tasks, and then why it has done them.
    stopping: Option<Departure>,
    pub departure: Option<Departure>,
    pub report: Report,
}

impl Service {
    pub fn new(
        id: ServiceId,
        settings: Settings,
        journal: &[Entry],
        shares_budgets: bool,
        now: Duration,
    ) -> Self {
        // A start that is short of room should not spoil a good plan.
        let saved = settings.plan.as_ref().map_or(Bytes::ZERO, |plan| plan.bytes.scale(0.5));
        Self {
            id,
            settings,
            shares_budgets,
            members: BTreeMap::new(),
            shared: SharedMemory::new(journal),
            polling: Polling::default(),
            throttle: Throttle::default(),
            time_budget: TimeBudget::default(),
            pending: None,
            reserved: Memory::NONE,
            grant: None,
            kept_waste: Bytes::ZERO,
            standing: Standing::new(now, saved),
            active: now,
            planned: None,
            news: None,
            stopping: None,
            departure: None,
            report: Report::default(),
        }
    }

    pub fn processes(&self) -> impl Iterator<Item = &Process> {
        self.members.values().filter_map(|member| member.process.as_ref())
    }

    pub fn processes_mut(&mut self) -> impl Iterator<Item = &mut Process> {
        self.members.values_mut().filter_map(|member| member.process.as_mut())
    }

    pub fn process_mut(&mut self, pid: Pid) -> Option<&mut Process> {
        self.members.get_mut(&pid)?.process.as_mut()
    }

    pub fn is_starting(&self) -> bool {
        self.settings.start != Start::Running
    }

    pub fn pace(&self) -> &'static Pace {
        if self.is_starting() { &STARTING } else { &RUNNING }
    }

    pub fn changes_memory(&self) -> bool {
        !matches!(self.settings.goal, Goal::Observe | Goal::Record)
    }

    /// Scarce huge pages are for memory that is known to be hot.
    pub fn has_scarce_pages(&self) -> bool {
        self.settings.limits.huge_budget.is_some() || self.shares_budgets
    }

    fn block_count(&self) -> usize {
        self.processes().map(|process| process.space.blocks.len()).sum()
    }

    /// By how much sampling is slowed: the longer nothing has changed, the less is left to decide, the
    /// more work is waiting, or the less a command can spare the time.
    pub fn slowdown(&self, now: Duration) -> u32 {
        let (mut small, mut queued, mut samples, mut is_measuring) = (Bytes(1), 0, 0, false);
        for process in self.processes() {
            let totals = process.space.totals;
            small += totals.resident.saturating_sub(totals.huge) + totals.wasted;
            small += totals.small_files + process.space.unread;
            (queued, samples) = (
                queued + process.queue.len() as u64,
                samples.max(process.report.samples.max(process.code.samples)),
            );
            is_measuring |= process.trial.is_under_way();
        }
        // Scarce pages need each block's own heat, where otherwise its neighbours' will do.
        let few = if self.settings.limits.huge_budget.is_some() { 1 } else { FULL_RATE / small };
        let calm = now
            .saturating_sub(self.active)
            .div_duration_f64(CALM * pools(self.block_count()).div_ceil(16) as u32)
            as u64;
        let slowdown = match self.settings.goal {
            // A long recording thins out, so that its size grows with the root of its length.
            Goal::Record => return 1 + (samples / 100_000) as u32,
            _ if is_measuring => queued / POOL as u64,
            _ => calm.max(few).max(queued / POOL as u64).max(self.restraint() as u64),
        };
        let slowdown = slowdown.max((self.processes().count() / FULL_RATE_PROCESSES) as u64);
        let slowest = (self.block_count() as u32 / 4).clamp(STARTING.slowest, self.pace().slowest);
        1 << slowdown.clamp(1, slowest.into()).ilog2()
    }

    fn task_due(
        &self,
        process: &Process,
        task: Task,
        slowdown: u32,
        (is_bursting, is_in_debt): (bool, bool),
    ) -> Duration {
        match task {
            // Their replies must begin nothing more.
            _ if self.stopping.is_some() => {
                if process.last_tasks.contains(&task) {
                    Duration::ZERO
                } else {
                    NEVER
                }
            }
            // All of a service's processes are sampled in one wake-up.
            Task::Sample => process.last_sampled.map_or(process.due(task), |last| {
                // The sampler keeps its old rate until then, and its ring would overflow.
                let period = SAMPLE_PERIOD * slowdown.min(2 * process.slowdown);
                period
                    .saturating_mul((last.as_nanos() / period.as_nanos()) as u32 + 1)
                    .min(process.sampler_due)
            }),
            // A burst of samples would go on for as long as the changes take.
            Task::Change if process.queue.is_empty() || is_bursting => NEVER,
            Task::Change
                if (is_in_debt || process.is_filling_fast()) && process.only_takes_memory() =>
            {
                NEVER
            }
            // The kernel would join again what is split while hints stand.
            Task::Change
                if self.standing.leaving.is_some()
                    && process.abilities.hints
                    && process.hints.any_stands =>
            {
                NEVER
            }
            Task::Change => {
                process.retry.max(self.throttle.next).max(self.planned.unwrap_or_default())
            }
            Task::Prefault if self.settings.limits.stall_limit.is_some() => {
                process.due(task).max(self.throttle.next)
            }
            _ => process.due(task),
        }
    }

    /// As with samples, the longer nothing had changed, the longer the wait after a plan.
    fn plan_rest(&self, planned: Duration) -> Duration {
        let (blocks, calm) = (self.block_count() as u32, planned.saturating_sub(self.active));
        let rest = SAMPLE_PERIOD
            .mul_f64(calm.div_duration_f64(CALM))
            .min(PLAN_REST.1 * blocks)
            .min(LONGEST_PLAN_REST);
        // Half of it, so that a plan follows each round of samples while those come as seldom.
        (rest / 2).max(PLAN_REST.0 * blocks).max(SAMPLE_PERIOD / 4)
    }

    /// Has the next plan made at once, since it may have to give memory back.
    pub fn hurry(&mut self, now: Duration) {
        (self.planned, self.news) = (None, Some(now));
    }

    fn next_job(&self, now: Duration) -> (Duration, Job) {
        let slowdown = self.slowdown(now);
        let holds = (self.processes().any(|p| p.is_bursting), !self.time_in_debt(now).is_zero());
        let mut next = (if self.stopping.is_some() { NEVER } else { self.polling.due }, Job::Poll);
        if let Some(news) = self.news.filter(|_| self.stopping.is_none()) {
            next = next.min((
                self.planned.map_or(news, |last| news.max(last + self.plan_rest(last))),
                Job::Plan,
            ));
        }
        for (&pid, member) in &self.members {
            match &member.process {
                Some(process) => {
                    let jobs = Task::ALL.map(|task| {
                        (self.task_due(process, task, slowdown, holds), Job::Task(task, pid))
                    });
                    next = jobs.into_iter().fold(next, Ord::min);
                }
                None if member.is_worth_watching && self.stopping.is_none() => {
                    next = next.min((member.watch, Job::Watch(pid)))
                }
                None => {}
            }
        }
        next
    }

    /// Begins what is due. Returns when it has more to do, unless the host answers before.
    pub fn step(&mut self, context: &mut Context) -> Duration {
        let (now, service) = (context.now, self.id);
        while self.pending.is_none() && self.departure.is_none() {
            let (due, job) = self.next_job(now);
            let (pid, task, request) = match job {
                _ if self.stopping.is_some() && due == NEVER => {
                    self.departure = self.stopping;
                    break;
                }
                _ if due > now && self.has_applied(now) => {
                    self.stop(Departure::Stopped);
                    continue;
                }
                _ if due > now => return due,
                Job::Poll => {
                    context.actions.push(Action::Poll { service, extras: self.begin_poll(now) });
                    self.pending = Some(Pending::Poll);
                    break;
                }
                Job::Plan => {
                    self.replan(context);
                    continue;
                }
                Job::Watch(pid) => (pid, None, Some(Request::Watch)),
                Job::Task(task, pid) => (pid, Some(task), self.begin(task, pid, context)),
            };
            if let Some(request) = request {
                context.actions.push(Action::Request { service, pid, request: request.clone() });
                self.pending = Some(Pending::Request { pid, task, request, began: now });
            }
        }
        NEVER
    }

    /// Whether `apply` has done all that it can.
    fn has_applied(&self, now: Duration) -> bool {
        let is_done = |p: &Process| {
            let is_idle = p.queue.is_empty()
                && !p.code.is_pending()
                && !p
                    .space
                    .vmas
                    .iter()
                    .any(|v| !v.planned.is_empty() && v.barred() == Some(SkipReason::Cold))
                && p.due(Task::Hint) > now + RUNNING.hint.least;
            is_idle && self.planned.is_some() && self.news.is_none() && p.scanned_size.is_some()
                || p.report.obstacle.is_some()
        };
        let is_stuck = now > self.active.max(self.throttle.last) + PATIENCE;
        let are_done =
            self.members.values().all(|m| m.process.as_ref().map_or(m.refused.is_some(), is_done));
        self.settings.goal == Goal::Apply && self.stopping.is_none() && (are_done || is_stuck)
    }

    /// Leaves only what the report and the journal need.
    pub fn stop(&mut self, why: Departure) {
        let goal = self.settings.goal;
        // A service that goes on may have forked since the last scan.
        let stays = self.changes_memory() && self.settings.start != Start::Launched;
        if self.stopping.replace(why).is_some() {
            return;
        }
        for process in self.processes_mut() {
            process.code.inspect_all();
            let tasks = [
                (Task::Scan, stays),
                (Task::Sample, goal == Goal::Record),
                (Task::InspectCode, true),
                (Task::SaveJournal, process.scanned_size.is_some() && process.inherited.is_empty()),
            ];
            process.last_tasks =
                tasks.into_iter().filter(|task| task.1).map(|task| task.0).collect();
        }
    }

    fn replan(&mut self, Context { now, costs, .. }: &mut Context) {
        let (now, settings) = (*now, &self.settings);
        let since = self.planned.replace(now).map_or(Duration::ZERO, |last| now - last);
        self.news = None;
        let (goal, patience, changes_memory) =
            (settings.goal, settings.hold_back, self.changes_memory());
        if goal == Goal::Record {
            return;
        }
        self.processes_mut().for_each(|process| process.review_trial(patience, costs, now));
        let claims = self.plan(costs, now);
        self.report.gain +=
            (claims.gain + claims.unmet_gain - claims.gain_in_files) * since.as_secs_f64();
        self.report.saved += claims.gain * since.as_secs_f64();
        (self.standing.gain, self.standing.unmet_gain) = (claims.gain, claims.unmet_gain);
        if self.shares_budgets {
            self.standing.take(claims, self.ledger().held);
        }
        let mut queued = 0;
        for process in self.processes_mut() {
            process.decay();
            queued += process.queue.len();
            if !changes_memory {
                process.queue.clear();
                continue;
            }
            process.want(Task::Inspect, if goal == Goal::Tune { now } else { NEVER });
            process
                .want(Task::Estimate, if process.sampled_pages.is_empty() { NEVER } else { now });
            process.want(Task::Hint, if process.abilities.hints { now } else { NEVER });
        }
        // A stray block now and then is no new phase.
        if queued >= 4 && changes_memory {
            self.active = self.active.max(self.throttle.last);
        }
    }

    pub fn stall_limit(&self) -> Option<Duration> {
        let is_urgent = self.settings.start == Start::Restarted
            || self.processes().any(Process::is_short_of_memory);
        self.settings
            .limits
            .stall_limit
            .map(|limit| if is_urgent { limit.max(RESTART_STALL) } else { limit })
    }
}
