//! One watched process: its tasks, and what the replies to them mean.

use crate::code::Code;
use crate::constants::*;
use crate::cost::{CostModel, Heat};
use crate::demotion::Demotion;
use crate::fill::Fill;
use crate::loops::Loops;
use crate::recorder::Recorder;
use crate::space::{AddressSpace, Block, Totals, Vma};
use crate::standing_hints::Hints;
use crate::trial::Trial;
use crate::{Abilities, Change, Goal, Memory, ProcessReport, Sampled, Scan, Settings, Start};
use pagefit_types::code::Occupancy;
use pagefit_types::journal::Entry;
use pagefit_types::memory::{Advice, SkipReason};
use pagefit_types::profile::Sample;
use pagefit_types::{Address, Bytes, Range};
use std::collections::VecDeque;
use std::time::Duration;

/// What can be due for a process. Of two that are due at the same time, the first comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Task {
    Prefault,
    Scan,
    Flags,
    Sample,
    Inspect,
    Estimate,
    InspectCode,
    Change,
    Hint,
    Probe,
    SaveJournal,
}

impl Task {
    pub const ALL: [Self; 11] = {
        use Task::*;
        [
            Prefault,
            Scan,
            Flags,
            Sample,
            Inspect,
            Estimate,
            InspectCode,
            Change,
            Hint,
            Probe,
            SaveJournal,
        ]
    };
}

pub struct Process {
    pub report: ProcessReport,
    pub abilities: Abilities,
    pub space: AddressSpace,
    /// For each task, when it is wanted, and when it has rested enough to run.
    wanted: [Duration; Task::ALL.len()],
    rested: [Duration; Task::ALL.len()],
    /// Those that are left before it is let go.
    pub last_tasks: Vec<Task>,
    /// When it was first watched, and how long it had run by then.
    pub since: Duration,
    pub prior_age: Duration,
    /// Its size at the last scan, and the most that its blocks have held.
    pub scanned_size: Option<Bytes>,
    largest_scan: Bytes,
    /// The most that they have held without what pagefit added.
    largest_own: Bytes,
    /// What an earlier pagefit did, until a scan has checked it.
    pub inherited: Vec<Entry>,
    /// Blocks that drew samples although no scan had found them.
    pub leads: Vec<Address>,
    /// Whether the waste in huge pages that pagefit did not make is taken back.
    pub may_reclaim: bool,
    pub is_near_limit: bool,
    /// Pages that drew samples, until an estimate has seen whether they hold zeros.
    pub sampled_pages: Vec<Address>,
    /// Whether samples stand for most of its time.
    pub is_sampled: bool,
    /// When samples were last taken, and when the sampler needs its next call.
    pub last_sampled: Option<Duration>,
    /// By how much its sampler was last told to slow down.
    pub slowdown: u32,
    pub sampler_due: Duration,
    pub is_bursting: bool,
    /// The seconds over which the samples were gathered, the CPU time in those, and all its misses.
    pub watched: f64,
    pub cpu: f64,
    pub misses: Heat,
    /// What is left of those and of each block's heat, when they next decay.
    kept: f64,
    pub queue: VecDeque<Change>,
    /// Where a partly mapped huge page is to be split after the next scan.
    pub partly_mapped: Vec<Address>,
    /// The batches in a row that failed for a reason that is not one block's own.
    pub failures: u32,
    pub retry: Duration,
    pub fills: Vec<Fill>,
    pub loops: Loops,
    /// The prefaulted blocks that are to be inspected, and until when no more are made.
    pub passed: Vec<Address>,
    pub prefault_rest: Duration,
    /// The most that the small faults of one block can have cost it, once that has been seen.
    pub fault_time: Option<Duration>,
    /// Its major faults so far, and when they last rose.
    major_faults: (u64, Option<Duration>),
    pub trial: Trial,
    pub code: Code,
    pub hints: Hints,
    pub demotion: Demotion,
    pub recorder: Recorder,
}

impl Process {
    pub fn new(
        report: ProcessReport,
        abilities: Abilities,
        age: Duration,
        inherited: Vec<Entry>,
        now: Duration,
    ) -> Self {
        Self {
            report,
            space: AddressSpace::new(abilities.pages),
            wanted: [NEVER; Task::ALL.len()],
            rested: [Duration::ZERO; Task::ALL.len()],
            last_tasks: Vec::new(),
            since: now,
            prior_age: age.min(MAX_PRIOR_AGE),
            scanned_size: None,
            largest_scan: Bytes::ZERO,
            largest_own: Bytes::ZERO,
            leads: inherited.iter().filter_map(Entry::block).collect(),
            may_reclaim: false,
            is_near_limit: false,
            sampled_pages: Vec::new(),
            is_sampled: true,
            last_sampled: None,
            slowdown: 1,
            sampler_due: NEVER,
            is_bursting: false,
            watched: 0.0,
            cpu: 0.0,
            misses: Heat::default(),
            kept: 1.0,
            queue: VecDeque::new(),
            partly_mapped: Vec::new(),
            failures: 0,
            retry: Duration::ZERO,
            fills: Vec::new(),
            loops: Loops::new(),
            passed: Vec::new(),
            prefault_rest: Duration::ZERO,
            fault_time: None,
            major_faults: (0, None),
            trial: Trial::default(),
            code: Code::default(),
            hints: Hints::new(&inherited),
            demotion: Demotion::new(abilities.pages),
            recorder: Recorder::default(),
            inherited,
            abilities,
        }
    }

    pub fn due(&self, task: Task) -> Duration {
        self.wanted[task as usize].max(self.rested[task as usize])
    }

    /// Has a task run by `at`, or as soon after as it has rested.
    pub fn want(&mut self, task: Task, at: Duration) {
        self.wanted[task as usize] = self.wanted[task as usize].min(at);
    }

    pub fn cancel(&mut self, task: Task) {
        self.wanted[task as usize] = NEVER;
    }

    pub fn rest(&mut self, task: Task, until: Duration) {
        self.rested[task as usize] = until;
    }

    pub fn age(&self, now: Duration) -> Duration {
        now - self.since + self.prior_age
    }

    /// What counts against the budgets, shared memory aside.
    pub fn held(&self) -> Memory {
        let (totals, size) = (self.space.totals, self.space.pages.huge);
        let data = Memory { added: totals.added + self.space.moved, huge: totals.ours };
        let inherited = self
            .inherited
            .iter()
            .filter(|entry| entry.block().is_some())
            .map(|entry| Memory::of(entry, size));
        data + inherited.sum() + self.code.held(size) + self.hints.reserved
    }

    /// The share of a stall that a huge page removes: by the calibration, corrected by the trial.
    pub fn removed(&self, costs: &CostModel) -> f64 {
        self.trial.correct(
            costs.calibration.removed(self.space.totals.resident + self.space.totals.files),
        )
    }

    /// Whether it has begun a trial, or has enough hot memory for one and has samples that tell the block.
    pub fn may_hold_back(&self) -> bool {
        let least = self.abilities.tlb_reach * (CONTROLS.1 * u64::from(CONTROLS.0));
        let inexact = || self.space.vmas.iter().map(|vma| vma.history.heat.count()).sum::<f64>();
        self.trial.is_under_way()
            || self.is_sampled && self.trial.hot >= least && inexact() * 2.0 <= self.misses.count()
    }

    /// The trial ends when no block has joined it for `patience`, and none is waiting to.
    pub fn review_trial(&mut self, patience: Option<Duration>, costs: &CostModel, now: Duration) {
        if let Some(patience) = patience.filter(|_| self.trial.is_under_way()) {
            let _process = tracing::debug_span!("trial", pid = self.report.pid).entered();
            let stale = now.saturating_sub(if self.queue.is_empty() { patience } else { NEVER });
            let (reach, weight) = (self.abilities.tlb_reach, self.sample_weight());
            self.trial.review(&mut self.space, reach, weight, stale);
        }
        self.compare(costs);
    }

    /// How many of its threads have been running lately, and at least one.
    pub fn busy_threads(&self) -> f64 {
        (self.cpu / self.watched.max(LEAST_WATCHED)).max(1.0)
    }

    /// The seconds that one sample stands for.
    pub fn sample_weight(&self) -> f64 {
        (self.misses.variance + 1e-6) / (self.misses.stall + 1e-3)
    }

    /// The blocks worth reading where a mapping is too vast to read whole.
    pub fn scan_leads(&self) -> Vec<Range> {
        let (size, mut runs) = (self.space.pages.huge, Vec::<Range>::new());
        for at in self.space.blocks.iter().map(|block| block.at).chain(self.leads.iter().copied()) {
            let around = Range::at(at - size, size * 3);
            match runs.last_mut().filter(|last| last.contains(around.start)) {
                Some(last) => last.end = last.end.max(around.end),
                None => runs.push(around),
            }
        }
        Range::merge(runs)
    }

    /// Takes over the changes of an earlier pagefit that the first scan bears out.
    fn resume(&mut self, scan: &Scan, now: Duration) {
        let size = self.space.pages.huge;
        for entry in std::mem::take(&mut self.inherited) {
            match entry {
                Entry::Collapsed { at, added } => {
                    let seen = scan
                        .blocks
                        .binary_search_by_key(&at, |seen| seen.at)
                        .map(|i| scan.blocks[i]);
                    if seen.is_ok_and(|seen| seen.huge.unwrap_or(seen.resident == size)) {
                        self.space.made_huge(at, Bytes::ZERO, now);
                    } else if !self.hints.expect(at) {
                        self.partly_mapped.push(at);
                    }
                    // Memory that was added stays so when its huge page is split.
                    self.space.update(at, |block| {
                        block.added = block.added.max(added).min(block.resident)
                    });
                    self.want(Task::SaveJournal, now);
                }
                Entry::Advised(range, advice) => {
                    let advised =
                        self.space.vmas.iter_mut().filter(|vma| vma.range.overlaps(range));
                    advised.for_each(|vma| {
                        vma.history.was_lifted =
                            vma.history.advice.replace(advice) == Some(Advice::Large)
                    });
                }
                _ => {}
            }
        }
    }

    pub fn observe_scan(&mut self, mut scan: Scan, settings: &Settings, now: Duration) {
        self.keep_blocks_in_transit(&mut scan, now);
        // What a program sheds as it ends does not count, so its report is from near its peak.
        let resident = scan.resident_outside_files(self.space.pages.huge);
        self.note_size();
        if resident < self.largest_scan.scale(0.9) {
            self.describe();
        }
        self.describe_files();
        let found = self.space.observe(&mut scan, now);
        self.report.copied += found.copied;
        self.leads.clear();
        self.resume(&scan, now);
        // The kernel may take long to move a hinted block, which is still pagefit's when it is back.
        self.hints.expected.extend(found.partly_mapped.iter().filter(|_| self.hints.any_stands));
        self.note_promotions(now);
        let partly_mapped = self.partly_mapped.drain(..).chain(found.partly_mapped);
        self.queue.extend(partly_mapped.filter(|_| self.abilities.split).map(Change::SplitPartial));
        for (task, is_needed) in
            [(Task::SaveJournal, found.any_lost), (Task::Flags, found.advice_is_stale)]
        {
            self.want(task, if is_needed { now } else { NEVER });
        }
        self.is_near_limit = scan.is_near_limit;
        self.may_reclaim = settings.goal == Goal::Tune
            && !settings.is_reversible
            && self.abilities.split
            && (!scan.runs_a_vm || settings.limits.splits_vms);
        self.code.observe(scan.code, self.space.pages.huge);
        self.follow(settings, now);
        if settings.goal == Goal::Record {
            self.recorder.observe(&self.space, &self.report);
        }
    }

    /// Takes the page tables of some regions of code.
    pub fn observe_code(
        &mut self,
        inspected: &[Address],
        seen: &[Option<Occupancy>],
        settings: &Settings,
    ) {
        for (&at, seen) in inspected.iter().zip(seen).filter_map(|(at, seen)| Some((at, (*seen)?)))
        {
            // Before Linux 6.7 only pagefit's own record says what is huge.
            let huge = seen.huge || self.space.block(at).is_some_and(|b| b.huge);
            let seen = Occupancy { huge, ..seen };
            self.code.observe_region(at, seen);
            if let Some(vma) = self.code.vma(at).filter(|_| settings.goal == Goal::Record) {
                self.recorder.observe_code(vma, at, seen);
            }
        }
        if let Some(threshold) = settings.code.filter(|_| self.abilities.collapse) {
            let mut remaps = self.code.judge(inspected, self.abilities.code_tlb, threshold);
            remaps.retain(|&at| !self.queue.contains(&Change::Remap(at)));
            self.queue.extend(remaps.into_iter().map(Change::Remap));
        }
    }

    /// Begins what a scan has given cause for.
    pub fn after_scan(&mut self, settings: &Settings, is_scarce: bool, now: Duration) {
        self.want(Task::InspectCode, self.code.next_inspection());
        self.loops.after_scan(&mut self.space);
        let may_prefault = !is_scarce || settings.plan.is_some();
        if settings.goal == Goal::Tune && settings.start != Start::Running && may_prefault {
            self.find_fills(is_scarce, now);
        }
        // Bloat grows by a huge page at each fault, so it cannot wait for the next plan.
        self.want(Task::Estimate, now);
        self.review_advice(now);
    }

    /// Keeps the peaks, before anything shrinks. Returns by how much pagefit has raised the peak.
    pub fn note_size(&mut self) -> Bytes {
        let Totals { resident, added, .. } = self.space.totals;
        self.largest_scan = self.largest_scan.max(resident);
        self.largest_own = self.largest_own.max(resident.saturating_sub(added));
        self.largest_scan.saturating_sub(self.largest_own)
    }

    pub fn is_near_peak(&self) -> bool {
        self.space.totals.resident >= self.largest_scan.scale(0.9)
    }

    /// Whether it had stopped waiting for the disk when it was last sampled.
    pub fn is_cached(&self) -> bool {
        self.major_faults.1.is_none_or(|read| self.last_sampled >= Some(read + CACHED))
    }

    /// Takes all of a reply but its samples. Returns when the earlier ones were taken.
    pub fn observe_sampler(
        &mut self,
        sampled: &Sampled,
        half_life: Option<Duration>,
        now: Duration,
    ) -> Duration {
        let before = self.last_sampled.replace(now).unwrap_or(now);
        // However slowly it is sampled, a half-life holds about forty samples for each pool.
        let periods = pools(self.space.blocks.len()).max(6) as f64;
        let elapsed = (now - before).div_duration_f64(half_life.unwrap_or(HALF_LIFE));
        self.kept *= 0.5_f64
            .powf(elapsed.min(((now - before).div_duration_f64(SAMPLE_PERIOD)).min(1.0) / periods));
        self.watched += (now - before).as_secs_f64();
        let report = &mut self.report;
        self.cpu += (sampled.cpu.as_secs_f64() - report.cpu_seconds).max(0.0);
        (report.cpu_seconds, report.unknown_seconds) =
            (sampled.cpu.as_secs_f64(), sampled.unknown.as_secs_f64());
        (report.sampler, report.patchy) = (sampled.sampler.clone(), sampled.is_patchy);
        report.minor_faults = sampled.minor_faults;
        if sampled.major_faults > self.major_faults.0 {
            self.major_faults = (sampled.major_faults, Some(now));
        }
        let blocks = (self.space.pages.base * sampled.minor_faults / self.space.pages.huge) as u32;
        self.fault_time = sampled.system.checked_div(blocks).filter(|time| !time.is_zero());
        report.obstacle = sampled.failure.clone().or(report.obstacle.take());
        self.is_sampled =
            report.sampler.is_some() && report.unknown_seconds * 2.0 <= report.cpu_seconds.max(1.0);
        (self.sampler_due, self.is_bursting) = (sampled.due.unwrap_or(NEVER), sampled.is_bursting);
        before
    }

    fn add_lead(&mut self, at: Address) {
        if self.leads.len() < MAX_LEADS {
            self.leads.push(at.align_down(self.space.pages.huge));
        }
    }

    /// Has the host look at a file that it has left unread. Returns whether `at` is in such a one.
    pub fn lead_to_file(&mut self, at: Address, now: Duration) -> bool {
        let Some(refusal) = self.space.vma(at).and_then(Vma::file_refusal) else {
            return false;
        };
        self.add_lead(at);
        self.want(Task::Scan, if refusal == SkipReason::Cold { now } else { NEVER });
        true
    }

    /// Takes a miss in its memory that came after `since`.
    pub fn add_miss(&mut self, sample: &Sample, since: Duration, now: Duration) {
        let (heat, at) =
            (Heat::of_sample(sample.seconds()), sample.address.align_down(self.space.pages.huge));
        if self.lead_to_file(sample.address, now) || sample.inexact {
            let Some(vma) = self.space.vma_mut(sample.address) else { return };
            (vma.history.heat, vma.history.sampled) = (vma.history.heat.plus(heat), now);
            return;
        }
        match self.space.blocks.binary_search_by_key(&at, |block| block.at) {
            // It may be of a first touch, which will not come again.
            Ok(i) if self.space.blocks[i].filled > since => {}
            Ok(i) => {
                let block = &mut self.space.blocks[i];
                (block.heat, block.sampled) = (block.heat.plus(heat), now);
                self.trial.add(block, heat.stall, since);
                if self.space.totals.wasted > Bytes::ZERO
                    && self.sampled_pages.len() < MAX_SAMPLED_PAGES
                {
                    self.sampled_pages.push(sample.address.align_down(self.space.pages.base));
                }
                if self.abilities.hints {
                    self.demotion.note_use(at);
                }
            }
            Err(_) => self.add_lead(at),
        }
    }

    pub fn decay(&mut self) {
        let kept = std::mem::replace(&mut self.kept, 1.0);
        (self.watched, self.cpu, self.misses) =
            (self.watched * kept, self.cpu * kept, self.misses.times(kept));
        self.space.blocks.iter_mut().for_each(|block| block.heat = block.heat.times(kept));
        self.space.vmas.iter_mut().for_each(|vma| vma.history.heat = vma.history.heat.times(kept));
    }

    /// Tries at once the blocks that a fork held up, since a process of the service has ended.
    pub fn reconsider(&mut self, now: Duration) {
        let is_held_up = |b: &&mut Block| b.skipped == Some(SkipReason::Shared) || b.was_copied;
        self.space
            .blocks
            .iter_mut()
            .filter(is_held_up)
            .for_each(|b| (b.retry, b.failures) = (Duration::ZERO, 0));
        self.want(Task::Scan, now);
    }

    /// What was split under other limits need not wait to be made again.
    pub fn forget_failures(&mut self) {
        self.space.blocks.iter_mut().for_each(|b| (b.retry, b.failures) = (Duration::ZERO, 0));
    }

    /// What `--undo` and a later pagefit must know of its private memory.
    pub fn journal(&self) -> Vec<(Address, Bytes)> {
        let is_changed = |b: &&Block| !b.is_shared && (b.ours || b.was_copied);
        let changed =
            self.space.blocks.iter().filter(is_changed).map(|block| (block.at, block.added));
        let queued = self
            .queue
            .iter()
            .filter(|&&c| matches!(c, Change::SplitPartial(_)) && !self.is_of_others(c))
            .map(|c| c.address());
        let others = queued.chain(self.partly_mapped.iter().copied()).chain(self.hints.promised());
        changed.chain(others.map(|at| (at, Bytes::ZERO))).collect()
    }
}
