//! The control loop: follows a family of processes, and gives each large one a [`Target`].

mod changer;
mod pace;
mod recorder;
mod summary;
mod target;
mod tripwire;

pub use changer::Changer;
pub use summary::{Outcome, Summary};

use pace::Pace;
use pagefit_core::plan::Plan;
use pagefit_core::policy::Allowance;
use pagefit_core::profile::Region;
use pagefit_core::{Budget, Bytes};
use pagefit_linux::launch::Job;
use pagefit_linux::process::{self, Folder};
use pagefit_linux::signals::{SignalSet, Status};
use pagefit_linux::{Capabilities, Pid, Process};
use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant};
use target::Target;

/// The TLB reaches about this far with base pages, so a smaller process has nothing to gain.
const WORTH_WATCHING: Bytes = Bytes::mib(8);
/// A new process is left alone this long, since it may be between `vfork` and `exec`.
const SETTLE: Duration = Duration::from_millis(10);
const SHORTEST_SLEEP: Duration = Duration::from_micros(200);
const LONGEST_SLEEP: Duration = Duration::from_millis(25);
/// The tuner sleeps for as long as the programs take to grow by this much.
const GROWTH_PER_TICK: Bytes = Bytes::kib(256);
/// The summary keeps the largest this many processes.
const MAX_OUTCOMES: usize = 256;

pub enum Goal {
    Fit {
        budget: Budget,
        huge_budget: Option<Budget>,
        plan: Option<Box<Plan>>,
    },
    /// Huge pages wherever there is memory.
    Everywhere,
    /// Sample, and change nothing.
    Record,
}

/// Whom the tuner follows.
pub enum Family {
    /// This process's own descendants.
    Launched,
    /// A running process and its descendants.
    Of(Folder),
}

struct Member {
    folder: Folder,
    anonymous: Bytes,
    /// Its least size since it was first seen. A forked child shares that much with its parent.
    inherited: Bytes,
    /// When to try next to make it a target.
    next_try: Duration,
    target: Option<Target>,
    denied: Option<Outcome>,
}

pub struct Tuner {
    goal: Goal,
    family: Family,
    /// Probed when first needed, so that a short program never waits for it.
    capabilities: LazyCell<Capabilities>,
    start: Instant,
    members: BTreeMap<Pid, Member>,
    census: Pace,
    newest_pid: Option<Pid>,
    /// When the members were last weighed, and how long to sleep before the next time.
    weighed: Duration,
    sleep: Duration,
    peak_resident: Bytes,
    outcomes: Vec<Outcome>,
    regions: Vec<Region>,
}

/// All that a tuner learned.
pub struct Findings {
    pub capabilities: LazyCell<Capabilities>,
    pub elapsed: Duration,
    pub peak_resident: Bytes,
    /// Largest first.
    pub outcomes: Vec<Outcome>,
    pub regions: Vec<Region>,
}

pub fn root() -> &'static Path {
    Path::new("/")
}

impl Tuner {
    pub fn new(goal: Goal, family: Family) -> Self {
        process::raise_descriptor_limit();
        Self {
            goal,
            family,
            capabilities: LazyCell::new(|| Capabilities::probe(root())),
            start: Instant::now(),
            members: BTreeMap::new(),
            census: Pace::default(),
            newest_pid: None,
            weighed: Duration::ZERO,
            sleep: SHORTEST_SLEEP,
            peak_resident: Bytes::ZERO,
            outcomes: Vec::new(),
            regions: Vec::new(),
        }
    }

    /// Works until the job's program has ended.
    pub fn follow(&mut self, job: &Job) -> Status {
        // A planned program is known to be large, and the probes are quickest before it is busy.
        if matches!(self.goal, Goal::Fit { plan: Some(_), .. }) {
            LazyCell::force(&self.capabilities);
        }
        loop {
            if let Some(status) = job.poll() {
                return status;
            }
            let signal = SignalSet::of(&[libc::SIGCHLD]).take(self.tick());
            if signal.is_some_and(|signal| signal.from_descriptor) {
                self.sleep = SHORTEST_SLEEP;
            }
        }
    }

    /// Whether any member is still there.
    pub fn has_members(&self) -> bool {
        self.members.values().any(|m| m.folder.stat().is_some_and(|s| s.state != 'Z'))
    }

    /// Does what is due, and returns how long to sleep.
    pub fn tick(&mut self) -> Duration {
        let now = self.start.elapsed();
        self.take_census(now);
        let growth = self.weigh_members(now);
        let elapsed = now - std::mem::replace(&mut self.weighed, now);
        let until_grown = elapsed.mul_f64(GROWTH_PER_TICK.share_of(growth + Bytes::kib(1)));
        self.sleep = until_grown.min(self.sleep * 9 / 8).clamp(SHORTEST_SLEEP, LONGEST_SLEEP);
        let mut wake = now + self.sleep;
        let mut allowance = self.allowance();
        for member in self.members.values_mut() {
            if let Some(target) = &mut member.target {
                wake = wake.min(target.step(
                    &self.goal,
                    &self.capabilities,
                    member.anonymous,
                    &mut allowance,
                ));
            }
        }
        // Many members make a tick slow, and then it is not run back to back.
        let floor = SHORTEST_SLEEP.max(Duration::from_micros(100) * self.members.len() as u32);
        wake.saturating_sub(self.start.elapsed()).max(floor)
    }

    /// Looks for new processes and threads, if the machine has started any.
    fn take_census(&mut self, now: Duration) {
        if !self.census.is_due(now) {
            return;
        }
        let newest = process::newest_pid(root());
        if newest.is_none() || newest != self.newest_pid || self.members.is_empty() {
            self.newest_pid = newest;
            let found = match &self.family {
                Family::Launched => process::descendants(root(), Pid::this()),
                Family::Of(top) if top.stat().is_none() => Vec::new(),
                Family::Of(top) => process::descendants(root(), top.pid)
                    .into_iter()
                    .chain(top.try_clone())
                    .collect(),
            };
            for folder in found.into_iter().filter(|folder| folder.pid != Pid::this()) {
                let (pid, next_try) = (folder.pid, now + SETTLE);
                let new = Member {
                    folder,
                    anonymous: Bytes::ZERO,
                    inherited: Bytes::MAX,
                    next_try,
                    target: None,
                    denied: None,
                };
                self.members
                    .entry(pid)
                    .or_insert(new)
                    .target
                    .iter_mut()
                    .for_each(Target::refresh_threads);
            }
        }
        self.census.done(now, self.start.elapsed(), Duration::from_millis(10), 50);
    }

    /// Reads each member's size, and starts or ends its target. Returns how much they grew.
    fn weigh_members(&mut self, now: Duration) -> Bytes {
        let mut growth = Bytes::ZERO;
        for (pid, mut member) in std::mem::take(&mut self.members) {
            let size = member.folder.anonymous();
            if size.is_err() || member.target.as_ref().is_some_and(|t| !t.is_current()) {
                self.retire(&mut member);
                member.next_try = now + SETTLE;
            }
            let Ok(size) = size else { continue };
            member.inherited = member.inherited.min(size);
            growth += size.saturating_sub(std::mem::replace(&mut member.anonymous, size));
            if member.target.is_none() && size >= WORTH_WATCHING && now >= member.next_try {
                member.next_try = now + Duration::from_secs(1);
                match member.folder.try_clone().and_then(Process::open) {
                    Ok(process) => {
                        let descendant = matches!(self.family, Family::Launched);
                        member.target =
                            Some(Target::new(process, &self.capabilities, descendant, self.start));
                    }
                    Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => {
                        member.denied = Some(Outcome::denied(&member.folder, size));
                    }
                    Err(_) => {}
                }
            }
            self.members.insert(pid, member);
        }
        self.peak_resident = self.peak_resident.max(self.resident());
        growth
    }

    /// The family's anonymous memory, counting once what forks share.
    fn resident(&self) -> Bytes {
        let gained = self.members.values().map(|m| m.anonymous.saturating_sub(m.inherited)).sum();
        self.members.values().map(|m| m.anonymous).fold(gained, Bytes::max)
    }

    fn retire(&mut self, member: &mut Member) {
        self.outcomes.extend(member.denied.take());
        if let Some((outcome, regions)) = member.target.take().map(Target::finish) {
            self.outcomes.push(outcome);
            self.regions.extend(regions);
        }
        self.outcomes.sort_by_key(|outcome| std::cmp::Reverse(outcome.resident));
        self.outcomes.truncate(MAX_OUTCOMES);
    }

    /// What the budgets leave, over the whole family.
    fn allowance(&self) -> Allowance {
        let (budget, huge_budget) = match self.goal {
            Goal::Fit { budget, huge_budget, .. } => (budget, huge_budget),
            _ => (Budget::Fixed(Bytes::MAX), None),
        };
        let targets = || self.members.values().filter_map(|m| m.target.as_ref());
        let debt: Bytes = targets().map(|target| target.debt).sum();
        let promoted = targets().map(|target| target.promoted).sum();
        let can_repay = targets().next().is_some() && self.capabilities.split_frees;
        let own = self.resident().saturating_sub(debt);
        // A tenth of a percentage stays unspent, since a peak is never known exactly.
        let budget = budget.of(own.scale(0.9));
        let huge = huge_budget.map(|cap| cap.of(own).saturating_sub(promoted));
        Allowance {
            budget,
            added: budget.saturating_sub(debt),
            excess: debt.saturating_sub(budget),
            slack: if can_repay {
                self.peak_resident.saturating_sub(self.resident() + budget)
            } else {
                Bytes::ZERO
            },
            huge,
        }
    }

    pub fn finish(mut self) -> Findings {
        for mut member in std::mem::take(&mut self.members).into_values() {
            self.retire(&mut member);
        }
        let Self { capabilities, peak_resident, outcomes, regions, .. } = self;
        Findings { capabilities, elapsed: self.start.elapsed(), peak_resident, outcomes, regions }
    }
}
