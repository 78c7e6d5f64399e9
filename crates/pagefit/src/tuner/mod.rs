//! The control loop: follows a family of processes, and gives each large one a [`Target`].

mod changer;
mod pace;
mod recorder;
mod service;
mod sharing;
mod summary;
mod target;
mod tripwire;

pub use changer::{Changer, Journaling};
pub use service::{Service, Throttle};
pub use summary::{MappingOutcome, Outcome, Summary, full_name};

use pace::Pace;
use pagefit_core::plan::Plan;
use pagefit_core::policy::Allowance;
use pagefit_core::profile::{Profile, Region};
use pagefit_core::{Budget, Bytes};
use pagefit_linux::launch::Job;
use pagefit_linux::process::{self, Folder};
use pagefit_linux::signals::{SignalSet, Status};
use pagefit_linux::{Capabilities, Pid, Process};
use pagefit_sample::sampler::Source;
use pagefit_sample::symbols::Sites;
use sharing::Sharing;
use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::Path;
use std::time::{Duration, Instant};
use target::{Context, Target};

/// The TLB reaches about this far with base pages, so a smaller process has nothing to gain.
pub const WORTH_WATCHING: Bytes = Bytes::mib(8);
/// A new process is left alone this long, since it may be between `vfork` and `exec`.
const SETTLE: Duration = Duration::from_millis(10);
const SHORTEST_SLEEP: Duration = Duration::from_micros(200);
const LONGEST_SLEEP: Duration = Duration::from_millis(25);
/// The tuner sleeps for as long as the programs take to grow by this much.
const GROWTH_PER_TICK: Bytes = Bytes::kib(256);
/// Shared memory is weighed this often, since that costs more.
const WEIGH_SHARED: Duration = Duration::from_millis(500);
/// A service is looked at this often at least, and looked over for new processes at most.
const SERVICE_SLEEP: Duration = Duration::from_millis(640);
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
    Record(Source),
}

/// Whom the tuner follows.
pub enum Family {
    /// This process's own descendants.
    Launched,
    /// A running process and its descendants.
    Of(Folder),
    /// These, without their descendants.
    Only(Vec<Folder>),
}

/// What the targets have in common.
#[derive(Default)]
struct Commons {
    sharing: Sharing,
    sites: Sites,
    service: Option<Service>,
}

struct Member {
    folder: Folder,
    anonymous: Bytes,
    shared: Bytes,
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
    commons: Commons,
    census: Pace,
    weighing: Pace,
    weighing_shared: Pace,
    /// What processes that have ended added to shared memory.
    lasting_debt: Bytes,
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
    regions: Vec<Region>,
    sites: Sites,
}

impl Findings {
    /// What a recording found.
    pub fn into_profile(self, source: Source) -> Profile {
        let sampler = self.outcomes.iter().find_map(|outcome| outcome.sampler);
        let mut profile = Profile {
            seconds: self.elapsed.as_secs_f64(),
            cpu_seconds: self.outcomes.iter().fold(0.0, |sum, outcome| sum + outcome.cpu_seconds),
            peak_resident: self.peak_resident,
            basis: source.basis(),
            regions: self.regions,
            ..Profile::new(sampler.unwrap_or("timer"), self.capabilities.thp.pages)
        };
        self.sites.resolve(&mut profile);
        profile
    }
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
            commons: Commons::default(),
            census: Pace::default(),
            weighing: Pace::default(),
            weighing_shared: Pace::default(),
            lasting_debt: Bytes::ZERO,
            newest_pid: None,
            weighed: Duration::ZERO,
            sleep: SHORTEST_SLEEP,
            peak_resident: Bytes::ZERO,
            outcomes: Vec::new(),
            regions: Vec::new(),
        }
    }

    pub fn with_service(mut self, service: Service) -> Self {
        self.commons.service = Some(service);
        self
    }

    pub fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    /// Works on processes that others started, until they end, the time is up or a signal asks.
    /// `progress` is called between ticks.
    pub fn watch(&mut self, duration: Option<Duration>, mut progress: impl FnMut(&Self)) {
        let (stop, start) =
            (SignalSet::of(&[libc::SIGINT, libc::SIGTERM, libc::SIGHUP]), Instant::now());
        stop.block();
        let left = || duration.map_or(Duration::MAX, |all| all.saturating_sub(start.elapsed()));
        while stop.take(self.tick().min(left())).is_none()
            && !left().is_zero()
            && self.has_members()
        {
            progress(self);
        }
    }

    /// The memory in huge pages at present, and all of it.
    pub fn standing(&self) -> (Bytes, Bytes) {
        let targets = self.members.values().filter_map(|member| member.target.as_ref());
        (targets.map(|target| target.outcome().huge).sum(), self.resident())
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
    fn has_members(&self) -> bool {
        self.members.values().any(|m| m.folder.stat().is_some_and(|s| s.state != 'Z'))
    }

    /// Does what is due, and returns how long to sleep.
    fn tick(&mut self) -> Duration {
        let now = self.start.elapsed();
        self.take_census(now);
        if self.weighing.is_due(now) {
            let growth = self.weigh_members(now);
            let elapsed = now - std::mem::replace(&mut self.weighed, now);
            let until_grown = elapsed.mul_f64(GROWTH_PER_TICK.share_of(growth + Bytes::kib(1)));
            self.sleep = until_grown.min(self.sleep * 9 / 8).clamp(SHORTEST_SLEEP, LONGEST_SLEEP);
        }
        let mut wake = now + self.sleep;
        if self.commons.service.is_some() && now > 2 * SETTLE {
            wake = service::on_the_beat(now + SHORTEST_SLEEP, SERVICE_SLEEP);
        }
        let (goal, allowance) = (&self.goal, &mut self.allowance());
        for member in self.members.values_mut() {
            if let Some(target) = &mut member.target {
                let (capabilities, commons) = (&*self.capabilities, &mut self.commons);
                let context = &mut Context { goal, capabilities, commons, allowance };
                wake = wake.min(target.step(context, member.anonymous, member.shared));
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
                Family::Only(all) => all.iter().flat_map(Folder::try_clone).collect(),
                Family::Of(top) if top.stat().is_none() => Vec::new(),
                Family::Of(top) => process::descendants(root(), top.pid)
                    .into_iter()
                    .chain(top.try_clone())
                    .collect(),
            };
            for folder in found.into_iter().filter(|folder| folder.pid != Pid::this()) {
                // What was running before the tuner has long since settled.
                let is_old = self.weighed.is_zero() && !matches!(self.family, Family::Launched);
                let (pid, next_try) = (folder.pid, if is_old { now } else { now + SETTLE });
                let new = Member {
                    folder,
                    anonymous: Bytes::ZERO,
                    shared: Bytes::ZERO,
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
        let (least, ratio) =
            if self.commons.service.is_some() { (SERVICE_SLEEP / 2, 1000) } else { (SETTLE, 50) };
        self.census.done(now, self.start.elapsed(), least, ratio);
    }

    /// Reads each member's size, and starts or ends its target. Returns how much they grew.
    fn weigh_members(&mut self, now: Duration) -> Bytes {
        let (mut growth, mut ended) = (Bytes::ZERO, false);
        let with_shared = self.weighing_shared.is_due(now);
        for (pid, mut member) in std::mem::take(&mut self.members) {
            let size = member.folder.anonymous();
            if size.is_err() || member.target.as_ref().is_some_and(|t| !t.is_current()) {
                self.retire(&mut member);
                (member.next_try, ended) = (now + SETTLE, true);
            }
            let Ok(size) = size else { continue };
            member.inherited = member.inherited.min(size);
            growth += size.saturating_sub(std::mem::replace(&mut member.anonymous, size));
            if with_shared {
                member.shared = member.folder.shared();
            }
            if member.target.is_none()
                && size + member.shared >= WORTH_WATCHING
                && now >= member.next_try
            {
                member.next_try = now + Duration::from_secs(1);
                match self.target(&member.folder) {
                    Ok(target) => (member.target, member.denied) = (Some(target), None),
                    Err(Some(why)) => {
                        member.denied = Some(Outcome::skipped(&member.folder, size, &why))
                    }
                    Err(None) => {}
                }
            }
            self.members.insert(pid, member);
        }
        let targets = self.members.values_mut().filter_map(|member| member.target.as_mut());
        targets.filter(|_| ended).for_each(Target::reconsider);
        self.peak_resident = self.peak_resident.max(self.resident());
        let (done, is_service) = (self.start.elapsed(), self.commons.service.is_some());
        if with_shared {
            self.weighing_shared.done(now, done, WEIGH_SHARED, if is_service { 1000 } else { 0 });
        }
        if is_service {
            self.weighing.done(now, done, SERVICE_SLEEP / 4, 200);
        }
        growth
    }

    /// Fails with the reason, unless the process has merely ended.
    fn target(&self, folder: &Folder) -> Result<Target, Option<String>> {
        let process = folder.try_clone().and_then(Process::open).map_err(|error| {
            let closed = "its memory is closed to you: it is setuid, undumpable or another user's";
            (error.kind() == ErrorKind::PermissionDenied).then(|| closed.to_owned())
        })?;
        let descendant = matches!(self.family, Family::Launched);
        let mut changer = Changer::new(process, &self.capabilities, descendant, self.start);
        if let Some(service) = &self.commons.service {
            let own = service.journal(folder).map_err(|error| match error.kind() {
                ErrorKind::NotFound => None,
                ErrorKind::WouldBlock => Some("another pagefit is attached to it".to_owned()),
                _ => Some(format!("cannot use its journal: {error}")),
            })?;
            changer.journals = Some(Journaling { own, family: service.top.clone() });
            changer.batch = service.throttle.limit;
            changer.space.head_start = folder.stat().map(|stat| stat.age()).unwrap_or_default();
        }
        Ok(Target::new(changer))
    }

    /// The family's anonymous and shared memory, counting once what its processes share.
    fn resident(&self) -> Bytes {
        let gained = self.members.values().map(|m| m.anonymous.saturating_sub(m.inherited)).sum();
        let shared = self.members.values().map(|m| m.shared).max().unwrap_or_default();
        self.members.values().map(|m| m.anonymous).fold(gained, Bytes::max) + shared
    }

    fn retire(&mut self, member: &mut Member) {
        self.outcomes.extend(member.denied.take());
        if let Some(target) = member.target.take() {
            self.lasting_debt += target.lasting_debt();
            self.commons.sharing.release(member.folder.pid);
            let (outcome, regions) = target.finish(&self.goal);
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
        let debt = targets().map(|target| target.debt).sum::<Bytes>() + self.lasting_debt;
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
        let Self { capabilities, peak_resident, outcomes, regions, commons, .. } = self;
        commons.service.iter().for_each(|service| service.journals.sweep());
        let (elapsed, sites) = (self.start.elapsed(), commons.sites);
        Findings { capabilities, elapsed, peak_resident, outcomes, regions, sites }
    }
}
