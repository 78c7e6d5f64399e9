//! The control loop: follows a family of processes, and gives each large one a [`Target`].

mod budget;
mod changer;
mod churn;
mod code;
mod code_summary;
mod findings;
mod managed;
mod members;
mod pace;
mod patron;
mod recorder;
mod schedule;
mod service;
mod sharing;
mod summary;
mod target;
mod tripwire;

pub use changer::{Changer, Journaling, Undone};
pub use code::Code;
pub use code_summary::CodeOutcome;
pub use findings::Findings;
pub use managed::{MAX_MEMBERS, Mandate};
pub use service::{Service, Throttle};
pub use summary::{MappingOutcome, Outcome, Summary, full_name};

use changer::Demand;
use churn::Churn;
use members::Member;
use pace::Pace;
use pagefit_core::code::{CodeMapping, Threshold};
use pagefit_core::plan::Plan;
use pagefit_core::profile::Region;
use pagefit_core::{Budget, Bytes};
use pagefit_linux::launch::{Job, Wake};
use pagefit_linux::process::{self, Folder};
use pagefit_linux::signals::{SignalSet, Status};
use pagefit_linux::{Capabilities, Pid, remote};
use pagefit_sample::sampler::Source;
use pagefit_sample::symbols::Sites;
use patron::Patron;
use sharing::Sharing;
use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant};
use target::{Context, Target};

/// The TLB reaches about this far with base pages, so a smaller process has nothing to gain.
pub const WORTH_WATCHING: Bytes = Bytes::mib(8);
/// A new process is left alone this long, since it may be between `vfork` and `exec`.
const SETTLE: Duration = Duration::from_millis(10);
const SHORTEST_SLEEP: Duration = Duration::from_micros(200);
const LONGEST_SLEEP: Duration = Duration::from_millis(25);
/// The same, while there are only brief processes that it spares.
const CHURN_SLEEP: Duration = Duration::from_millis(100);
/// The tuner sleeps for as long as the programs take to grow by this much.
const GROWTH_PER_TICK: Bytes = Bytes::kib(256);
/// A service is looked at this often at least, and looked over for new processes at most.
const SERVICE_SLEEP: Duration = Duration::from_millis(640);

pub enum Goal {
    Fit {
        budget: Budget,
        huge_budget: Option<Budget>,
        plan: Option<Box<Plan>>,
        /// None for the core's own.
        code_threshold: Option<Threshold>,
    },
    /// Huge pages wherever there is memory.
    Everywhere,
    /// Sample, and change nothing.
    Record(Source),
}

impl Goal {
    fn is_only_for_data(&self) -> bool {
        match self {
            Self::Fit { code_threshold, .. } => *code_threshold == Some(Threshold::OFF),
            Self::Everywhere => true,
            Self::Record(_) => false,
        }
    }
}

/// Whom the tuner follows.
pub enum Family {
    /// What pagefit started.
    Launched(Box<Job>),
    /// A running process and its descendants.
    Of(Folder),
    /// These, without their descendants.
    Only(Vec<Folder>),
    /// Those that the daemon admits.
    Chosen { belongs: Box<dyn Fn(&Folder) -> bool>, is_starting: bool },
}

impl Family {
    /// Whether others started it. It is then looked at seldom, even if it is only recorded.
    fn is_service(&self) -> bool {
        !matches!(self, Self::Launched(_) | Self::Chosen { is_starting: true, .. })
    }
}

/// What the targets have in common.
#[derive(Default)]
struct Commons {
    sharing: Sharing,
    sites: Sites,
    demand: Demand,
    service: Option<Service>,
    patron: Patron,
}

impl Commons {
    fn only_observes(&self) -> bool {
        self.patron == Patron::Daemon && self.service.is_none()
    }
}

/// What the machine allows, found when it is first needed.
pub type Probed = LazyCell<Capabilities, Box<dyn FnOnce() -> Capabilities>>;

pub struct Tuner {
    goal: Goal,
    family: Family,
    /// It takes the place of the goal's budgets.
    mandate: Option<Mandate>,
    /// Probed when first needed, so that a short program never waits for it.
    capabilities: Probed,
    start: Instant,
    members: BTreeMap<Pid, Member>,
    churn: Churn,
    has_spared: bool,
    commons: Commons,
    census: Pace,
    weighing: Pace,
    weighing_shared: Pace,
    forgiving: Pace,
    returning: Pace,
    /// When the family last grew by a tenth, and to what size.
    grown: (Duration, Bytes),
    newest_pid: Option<Pid>,
    /// When the members were last weighed, and how long to sleep before the next time.
    weighed: Duration,
    sleep: Duration,
    peak_resident: Bytes,
    outcomes: Vec<Outcome>,
    regions: Vec<Region>,
    code: Vec<CodeMapping>,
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
            mandate: None,
            capabilities: LazyCell::new(Box::new(|| Capabilities::probe(root()))),
            start: Instant::now(),
            members: BTreeMap::new(),
            churn: Churn::default(),
            has_spared: false,
            commons: Commons::default(),
            census: Pace::default(),
            weighing: Pace::default(),
            weighing_shared: Pace::default(),
            forgiving: Pace::default(),
            returning: Pace::default(),
            grown: Default::default(),
            newest_pid: None,
            weighed: Duration::ZERO,
            sleep: SHORTEST_SLEEP,
            peak_resident: Bytes::ZERO,
            outcomes: Vec::new(),
            regions: Vec::new(),
            code: Vec::new(),
        }
    }

    /// It stops no running thread unless this allows it.
    pub fn with_pauses(mut self, allowed: bool) -> Self {
        let probe = move || Capabilities::probe(root()).with_pauses(allowed);
        self.capabilities = LazyCell::new(Box::new(probe));
        self
    }

    pub fn with_service(mut self, service: Service) -> Self {
        self.commons.sharing.owe(service.top.shared_debts());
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
        // Ctrl-Z waits for the end of a burst of samples, which would otherwise go on and on.
        let mut suspension = None;
        loop {
            suspension.get_or_insert_with(|| SignalSet::of(&[libc::SIGTSTP]).defer());
            let sleep = self.tick().min(left());
            remote::release_strays();
            suspension.take_if(|_| self.targets().all(|target| target.deadline().is_none()));
            if stop.take(sleep).is_some() || left().is_zero() || !self.has_members() {
                return;
            }
            progress(self);
        }
    }

    fn targets(&self) -> impl Iterator<Item = &Target> {
        self.members.values().filter_map(|member| member.target.as_ref())
    }

    /// The memory in huge pages at present, and all of it.
    pub fn standing(&self) -> (Bytes, Bytes) {
        // Sizes are read more often than page tables, which may still show what was freed.
        let all = self.resident();
        (self.targets().map(|target| target.huge).sum::<Bytes>().min(all), all)
    }

    /// Works until the program that pagefit started has ended. Returns its status, if that is known.
    pub fn follow(&mut self) -> Option<Status> {
        // A planned program is known to be large, and the probes are quickest before it is busy.
        if matches!(self.goal, Goal::Fit { plan: Some(_), .. }) {
            LazyCell::force(&self.capabilities);
        }
        let mut sleep = Duration::ZERO;
        while let Family::Launched(job) = &mut self.family {
            match job.wait(sleep) {
                Some(Wake::Ended(status)) => return status,
                Some(Wake::Alarm) => self.sleep = SHORTEST_SLEEP,
                None => {}
            }
            sleep = self.tick();
        }
        None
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
            if self.churn.is_on() && self.targets().next().is_none() {
                self.sleep = CHURN_SLEEP;
            }
        }
        self.forgive(now);
        let mut wake = now + self.sleep;
        if self.family.is_service() && now > 2 * SETTLE {
            wake = service::on_the_beat(now + SHORTEST_SLEEP, SERVICE_SLEEP);
        }
        let (goal, allowance, huge_excess) =
            (&self.goal, &mut self.allowance(), self.huge_excess());
        for member in self.members.values_mut() {
            if let Some(target) = &mut member.target {
                let (capabilities, commons) = (&*self.capabilities, &mut self.commons);
                let context = &mut Context { goal, capabilities, commons, allowance, huge_excess };
                wake = wake.min(target.step(context, member.anonymous, member.shared));
            }
        }
        // Many members make a tick slow, and then it is not run back to back.
        let floor = SHORTEST_SLEEP.max(Duration::from_micros(100) * self.members.len() as u32);
        wake.saturating_sub(self.start.elapsed()).max(floor)
    }

    pub fn finish(mut self) -> Findings {
        for mut member in std::mem::take(&mut self.members).into_values() {
            self.retire(&mut member);
        }
        let Self { capabilities, peak_resident, outcomes, regions, code, commons, .. } = self;
        commons.service.iter().for_each(|service| service.journals.sweep());
        let (elapsed, sites) = (self.start.elapsed(), commons.sites);
        let plan = if let Goal::Fit { plan, .. } = self.goal { plan } else { None };
        let is_launched = matches!(self.family, Family::Launched(_));
        Findings {
            capabilities,
            elapsed,
            peak_resident,
            outcomes,
            is_launched,
            has_spared: self.has_spared,
            plan,
            regions,
            code,
            sites,
        }
    }
}
