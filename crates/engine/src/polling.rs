//! Follows the sizes of a service's processes, and decides which of them to watch.

use crate::constants::*;
use crate::process::{Process, Task};
use crate::service::{Member, Polling, Service};
use crate::{Departure, Extras, Goal, Pid, ProcessReport, Reply, Start, Usage};
use pagefit_types::Bytes;
use std::time::Duration;

fn is_brief(age: Duration, size: Bytes) -> bool {
    age < BRIEF.0 && size < BRIEF.1
}

impl Polling {
    pub fn observe_crowding(&mut self, is_crowded: bool, now: Duration) {
        // One look is no more than a sample, however long ago the last one was.
        let weight = (now - self.last).div_duration_f64(POLL_JOBS).min(0.25);
        self.crowding += (f64::from(u8::from(is_crowded)) - self.crowding) * weight;
    }

    fn has_churn(&self) -> bool {
        self.brief >= 2
    }

    /// Once a service has had brief processes, only one in 8 of them is watched, and in time one in
    /// 64. That is enough for the code that they share.
    fn spares_next(&mut self) -> bool {
        let spares = self.has_churn() && self.spared + 1 < 1 << (self.brief + 1).min(6);
        self.spared = if spares { self.spared + 1 } else { 0 };
        spares
    }
}

impl Service {
    /// How many times less a starting service is watched, for want of an idle core. Bloat grows until
    /// it is found, whoever needs the core.
    pub(crate) fn restraint(&self) -> f64 {
        let is_urgent = self.processes().any(Process::may_bloat);
        if is_urgent || !self.is_starting() {
            1.0
        } else {
            1.0 + (CROWDED - 1.0) * self.polling.crowding
        }
    }

    pub(crate) fn wake(&mut self, now: Duration) {
        (self.polling.due, self.polling.wait) = (self.polling.due.min(now), Duration::ZERO);
        // Only a starting service is woken by its growth. Another has a new process.
        if !self.is_starting() {
            self.polling.shared = now;
        }
    }

    pub(crate) fn begin_poll(&mut self, now: Duration) -> Extras {
        let polling = &mut self.polling;
        let segments = now >= polling.segments && polling.has_polled && self.shared.is_changed();
        polling.extras =
            Extras { discover: now >= polling.discover, shared: now >= polling.shared, segments };
        polling.extras
    }

    /// Whether brief processes are left alone. A plan or a cap on huge pages must see every process.
    fn may_spare(&self) -> bool {
        let settings = &self.settings;
        let is_free = settings.plan.is_none() && settings.limits.huge_budget.is_none();
        settings.goal == Goal::Tune && settings.start == Start::Launched && is_free
    }

    pub(crate) fn retire(&mut self, pid: Pid, now: Duration) {
        let may_spare = self.may_spare();
        let Some(member) = self.members.get_mut(&pid) else { return };
        let (process, refused) = (member.process.take(), member.refused.take());
        self.report.has_spared |= member.is_spared == Some(true);
        member.watch = now + SETTLE;
        if let Some(report) =
            process.map(|process| process.finish(&self.settings, &mut self.report)).or(refused)
        {
            if member.is_spared == Some(false) {
                let was_brief = may_spare && is_brief(now - member.since, report.resident);
                self.polling.brief = if was_brief { self.polling.brief + 1 } else { 0 };
            }
            let reports = &mut self.report.processes;
            reports
                .insert(reports.partition_point(|other| other.resident >= report.resident), report);
            reports.truncate(MAX_REPORTS);
        }
        self.shared.release(pid);
    }

    /// Returns by how much it grew, if that should hasten the next poll.
    fn observe_member(&mut self, usage: Usage, now: Duration) -> Bytes {
        let (may_spare, settings, polling) = (self.may_spare(), &self.settings, &mut self.polling);
        // What was running before pagefit has long since settled, and so has what it saw call `exec`.
        let is_new =
            if settings.start == Start::Launched { usage.is_job } else { polling.has_polled };
        let watch = now + SETTLE * is_new.into();
        let member = self.members.entry(usage.pid).or_insert_with(|| Member {
            usage: Usage::default(),
            inherited: Bytes::MAX,
            since: now,
            watch,
            is_worth_watching: false,
            is_spared: None,
            process: None,
            refused: None,
        });
        let (before, size) =
            (std::mem::replace(&mut member.usage, usage), usage.anonymous + usage.shared);
        // What a process has when it is first seen may be its parent's.
        self.report.filled +=
            usage.anonymous.saturating_sub(before.anonymous) * (before.pid == usage.pid).into();
        member.inherited = usage.inherited.unwrap_or(member.inherited).min(usage.anonymous);
        member
            .refused
            .iter_mut()
            .for_each(|report| report.resident = report.resident.max(usage.anonymous));
        // Only their code could gain from jobs being watched while they are brief.
        let is_job = may_spare && usage.is_job && settings.code.is_none();
        if let Some(process) = &mut member.process {
            let counts_shared = settings.goal == Goal::Record || self.shared.has_owner(usage.pid);
            process.report.resident =
                process.report.resident.max(if counts_shared { size } else { usage.anonymous });
            let change = |scanned: Bytes| Bytes(usage.size().0.abs_diff(scanned.0));
            if process
                .scanned_size
                .is_some_and(|scanned| change(scanned) >= process.space.pages.huge)
            {
                process.want(Task::Scan, now);
            }
        } else {
            let is_large = usage.size() >= WORTH_WATCHING || settings.goal == Goal::Apply;
            let mut is_spared =
                || *member.is_spared.get_or_insert_with(|| is_job || polling.spares_next());
            member.is_worth_watching =
                is_large && !(is_spared() && is_brief(now - member.since, size));
            if is_job || polling.has_churn() {
                return Bytes::ZERO;
            }
        }
        usage.anonymous.saturating_sub(before.anonymous)
    }

    pub(crate) fn observe_poll(
        &mut self,
        cpu: Duration,
        all: &[Usage],
        segments: Option<&[u64]>,
        now: Duration,
    ) {
        let usage_of =
            |pid: &Pid| all.binary_search_by_key(pid, |usage| usage.pid).map(|i| all[i]).ok();
        let gone = Vec::from_iter(
            self.members.keys().copied().filter(|pid| usage_of(pid).is_none_or(|u| u.is_replaced)),
        );
        gone.iter().for_each(|&pid| self.retire(pid, now));
        self.members.retain(|pid, _| usage_of(pid).is_some());
        self.processes_mut()
            .filter(|_| !gone.is_empty())
            .for_each(|process| process.reconsider(now));
        segments.into_iter().for_each(|mapped| self.shared.keep_only(mapped));
        let growth: Bytes = all.iter().map(|&usage| self.observe_member(usage, now)).sum();
        self.departure = self.departure.or(all.is_empty().then_some(Departure::Ended));

        let resident = self.ledger().resident;
        self.report.peak_resident = self.report.peak_resident.max(resident);
        self.report.filled = self.report.filled.max(resident);
        let grown = &mut self.polling.grown;
        if resident > grown.1.scale(1.1) {
            (*grown, self.active) = ((now, resident), now);
        }
        grown.1 = grown.1.min(resident);
        if self.settings.start == Start::Restarted
            && now > (grown.0 + RESTART.0).min(self.standing.since + RESTART.1)
        {
            (self.settings.start, self.settings.plan) = (Start::Running, None);
            self.processes_mut().for_each(Process::forget_plan);
        }
        self.schedule_poll(cpu, resident, growth, now);
    }

    fn schedule_poll(&mut self, cpu: Duration, resident: Bytes, growth: Bytes, now: Duration) {
        let has_only_jobs = self.processes().next().is_none()
            && (self.polling.has_churn() || self.report.has_spared);
        let wait = if !self.is_starting() {
            (SAMPLE_PERIOD * self.slowdown(now)).clamp(POLL_RUNNING.0, POLL_RUNNING.1)
        } else if has_only_jobs && growth == Bytes::ZERO {
            POLL_JOBS
        } else {
            let step = GROWTH_PER_POLL.0.max(resident.scale(GROWTH_PER_POLL.1));
            let until_grown =
                (now - self.polling.last).mul_f64(step.share_of(growth + Bytes::kib(1)));
            until_grown.min(self.polling.wait * 9 / 8).clamp(POLL_STARTING.0, POLL_STARTING.1)
        };
        // A poll serves to begin a scan, so it gets no larger share of the time.
        let rest =
            (cpu.mul_f64(self.restraint()) * STARTING.scan.ratio).min(POLL_JOBS).max(cpu * 2);
        let (discover, is_starting, polling) =
            (self.pace().discover, self.is_starting(), &mut self.polling);
        let Extras { discover: discovered, shared, segments } = polling.extras;
        for (due, was_done, rest) in [
            (&mut polling.discover, discovered, discover),
            (&mut polling.shared, shared, READ_SHARED),
            (&mut polling.segments, segments, LIST_SEGMENTS),
        ] {
            // The first poll also opens the processes, and measures what they share.
            *due = if was_done {
                now + rest.after(if polling.has_polled { cpu } else { Duration::ZERO })
            } else {
                *due
            };
        }
        (polling.last, polling.wait, polling.has_polled) = (now, wait, true);
        polling.due = match is_starting {
            true => now + wait.max(rest),
            // It shares a wake-up with the samples.
            false => wait * (((now + cpu * 100).as_nanos() / wait.as_nanos()) as u32 + 1),
        };
    }

    pub(crate) fn observe_watch(&mut self, pid: Pid, reply: Reply, now: Duration) -> Option<()> {
        let (changes_memory, member) = (self.changes_memory(), self.members.get_mut(&pid)?);
        member.watch = now + BRIEF.0;
        if member.is_spared == Some(true) {
            self.polling.brief = 0;
        }
        let resident = member.usage.anonymous;
        match reply {
            Reply::Refused { identity, why } => {
                member.refused = Some(ProcessReport {
                    obstacle: Some(why),
                    ..ProcessReport::new(pid, identity, resident)
                });
            }
            Reply::Watched { identity, age, mut abilities, journal } => {
                tracing::debug!(pid, program = ?identity.program, %resident, "watching");
                let is_able = abilities.collapse
                    || abilities.advise && (abilities.is_always || abilities.needs_advice);
                abilities.advise &= self.settings.goal == Goal::Tune;
                abilities.hints &= matches!(self.settings.goal, Goal::Tune | Goal::Apply);
                abilities.split &= changes_memory;
                // The scans of a program that pagefit started show when a huge page comes apart.
                abilities.sees_freed &=
                    self.settings.start != Start::Launched || abilities.is_always;
                self.shared.block = abilities.pages.huge;
                let mut process = Process::new(
                    ProcessReport::new(pid, identity, resident),
                    abilities,
                    age,
                    journal,
                    now,
                );
                if is_able
                    || !changes_memory
                    || !process.inherited.is_empty()
                    || process.abilities.hints
                {
                    process.want(Task::Scan, now);
                    process.want(Task::Sample, now);
                    let probes = process.abilities.hints && self.settings.goal == Goal::Tune;
                    process.want(Task::Probe, if probes { now + ROUND } else { NEVER });
                }
                (member.process, member.refused, self.active) = (Some(process), None, now);
            }
            _ => {}
        }
        Some(())
    }
}
