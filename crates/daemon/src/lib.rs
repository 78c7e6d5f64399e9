//! Finds a machine's services and gives them to the engine, within shared budgets. See docs/reference/daemon.md.
//!
//! Samples are shared only within a service. A huge page that a fork shares cannot be split, and
//! the budgets no longer count it once the parent has ended.
#![forbid(unsafe_code)]

mod admission;
pub mod config;
mod discovery;
mod error;
mod guard;
mod http;
mod identity;
pub mod metrics;
mod plans;
pub mod pods;
mod rules;
mod survey;
mod values;

pub use error::Error;

use config::Config;
use discovery::Discovery;
use guard::{Guard, Look};
use http::Board;
use identity::Identity;
use pagefit_engine::{Action, Departure, Event, Limits, Memory, Scheduling, ServiceId};
use pagefit_linux::{cgroup, process, root};
use pagefit_runtime::Runtime;
use pagefit_runtime::journal::Journals;
use pagefit_runtime::status::{LeftAlone, State, Tuned};
use pagefit_runtime::undo::Undo;
use pagefit_types::Budget;
use pagefit_types::Bytes;
use pagefit_types::plan::Plan;
use plans::Plans;
use pods::Pods;
use rules::{Mode, Rule};
use std::collections::BTreeMap;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;
use survey::Survey;
use tracing::{error, info, warn};

pub const PRESSURE: &str = "/proc/pressure/memory";
/// How often new processes are looked for: usually, and while a restart is expected.
const LOOK: (Duration, Duration) = (Duration::from_millis(200), Duration::from_millis(4));
/// After a service with a plan has ended, a restart is expected for this long.
const RESTART: Duration = Duration::from_secs(10);
/// The loop comes round at least this often.
const LONGEST_SLEEP: Duration = Duration::from_secs(5);
/// A service that was given up is tried again after this many intervals, or if it was no better, the second.
const BACK_OFF: (u32, u32) = (60, 720);

/// What the daemon knows of a service that the engine has.
struct Service {
    identity: Identity,
    label: String,
    plan_name: Option<String>,
    /// That with which it was admitted.
    mode: Mode,
    limits: Limits,
    guard: Option<Guard>,
    /// The last obstacle that was logged.
    told: Option<String>,
}

impl Service {
    /// Why it is leaving. Only the daemon knows what its guard found.
    fn explain(&self, why: Departure) -> String {
        let objection = self.guard.as_ref().and_then(Guard::objection);
        objection.filter(|_| why == Departure::Deselected).unwrap_or(describe(why).into())
    }
}

/// A service that was given up.
struct BackOff {
    until: Duration,
    /// What it was left with.
    wasted: Bytes,
    why: String,
}

#[derive(Default)]
struct Troubles {
    is_pressed: bool,
    is_config_refused: bool,
    is_save_failing: bool,
}

pub struct Daemon {
    config: Config,
    runtime: Runtime,
    services: BTreeMap<ServiceId, Service>,
    backed_off: BTreeMap<Identity, BackOff>,
    /// The busy services that the last round did not take on.
    left_alone: Vec<LeftAlone>,
    /// How many services a guard has found to be worse on huge pages.
    reverted: u32,
    discovery: Discovery,
    survey: Survey,
    /// The waste that the services which have left gave back.
    returned: Bytes,
    plans: Plans,
    journals: Rc<Journals>,
    _lock: Option<std::fs::File>,
    pods: Option<Pods>,
    board: Board,
    troubles: Troubles,
    next_round: Duration,
    next_look: Duration,
    metrics_due: Option<Duration>,
    /// When the metrics were last made, and the daemon's CPU time by then.
    spent: (Duration, Duration),
    expects_restart: Duration,
}

fn describe(why: Departure) -> &'static str {
    match why {
        Departure::Ended => "it has ended",
        Departure::Stopped => "the daemon is stopping",
        Departure::NothingToGain => "it has nothing to gain",
        Departure::Obstructed => "it cannot be sampled or tuned",
        Departure::NoBetter => "huge pages did not help it",
        Departure::Displaced => "other services gain more",
        Departure::Deselected => "its settings have changed",
    }
}

impl Daemon {
    pub fn new(
        config: Config,
        state: &Path,
        pods: Option<Pods>,
        runtime: Runtime,
    ) -> Result<Self, Error> {
        let (plans, journals) = (Plans::open(state)?, Rc::new(Journals::open()?));
        let mut daemon = Self {
            plans,
            // Two daemons would each spend the budgets.
            _lock: (journals.folder() != state)
                .then(|| plans::lock(journals.folder()))
                .transpose()?,
            journals,
            board: Board::serve(config.listen)?,
            survey: Survey::new(runtime.capabilities()),
            returned: Bytes::ZERO,
            config,
            runtime,
            services: BTreeMap::new(),
            backed_off: BTreeMap::new(),
            left_alone: Vec::new(),
            reverted: 0,
            discovery: Discovery::default(),
            pods,
            troubles: Troubles::default(),
            next_round: Duration::ZERO,
            next_look: Duration::ZERO,
            metrics_due: None,
            spent: (Duration::ZERO, process::own_cpu_time()),
            expects_restart: Duration::ZERO,
        };
        daemon.configure_engine();
        daemon.runtime.publish_as("daemon");
        Ok(daemon)
    }

    fn budgets(&self) -> Memory {
        let memory = process::machine_memory(root()).unwrap_or_default();
        Memory { added: self.config.budget.of(memory), huge: self.config.huge_budget.of(memory) }
    }

    fn configure_engine(&mut self) {
        let Config { services, interval, .. } = self.config;
        self.runtime.send(Event::Reconfigured(Scheduling {
            budgets: self.budgets(),
            services,
            interval,
        }));
    }

    /// An invalid config leaves the old one in force.
    pub fn reload(&mut self, config: Result<Config, Error>) {
        self.troubles.is_config_refused = config.is_err();
        match config {
            Err(cause) => error!("{cause}\nthe old settings stay in force"),
            Ok(mut config) => {
                if std::mem::replace(&mut config.listen, self.config.listen) != config.listen {
                    warn!("the change to listen takes a restart");
                }
                self.config = config;
                self.backed_off.clear();
                self.match_again();
                self.update_services();
                self.configure_engine();
                info!("reloaded the settings");
            }
        }
        self.next_round = self.runtime.now();
    }

    fn is_pressed(&self, file: &str) -> bool {
        cgroup::pressure(Path::new(file))
            .is_some_and(|share| share > 100.0 * self.config.pressure.fraction())
    }

    /// What the settings and the pressure on memory allow a service that was admitted in this mode.
    fn limits(&self, who: &Identity, mode: Mode, guard: Option<&Guard>) -> Limits {
        let treatment = self.treatment(who);
        let wanted = self.config.rule(who).and_then(Rule::guard).filter(|_| mode == Mode::Tune);
        let is_vouched_for = wanted.as_ref() == guard.map(|guard| &guard.settings)
            && guard.and_then(Guard::objection).is_none();
        let is_kept_small = guard.is_some_and(|guard| !guard.allows_huge);
        Limits {
            least_for_prefault: Bytes::ZERO,
            budget: treatment.budget,
            huge_budget: if is_kept_small {
                Some(Budget::Fixed(Bytes::ZERO))
            } else {
                treatment.huge_budget
            },
            stall_limit: treatment.stall_limit.or(Some(self.config.stall_limit)),
            cold_after: Some(self.config.cold_after),
            splits_vms: treatment.splits_vms,
            is_pressed: self.troubles.is_pressed
                || self.is_pressed(&format!("{}{}/memory.pressure", cgroup::MOUNT, who.cgroup)),
            is_selected: treatment.mode == mode && is_vouched_for,
        }
    }

    fn advance_guards(&mut self) {
        for (&id, Service { label, guard, .. }) in &mut self.services {
            let Some(guard) = guard.as_mut().filter(|guard| guard.result.is_none()) else {
                continue;
            };
            let pids = self
                .runtime
                .service(id)
                .into_iter()
                .flat_map(|service| service.members())
                .map(|dir| dir.pid)
                .collect();
            let status = self.runtime.status(id);
            match guard.advance(Look { pids, huge: status.returnable, queued: status.queued }) {
                Some(Ok(outcome)) => {
                    info!("{label}: its guard measured {outcome}");
                    self.reverted += u32::from(outcome.verdict == pagefit_trial::Verdict::Worse);
                }
                Some(Err(cause)) => warn!("{label}: its guard gave no verdict: {cause}"),
                None => {}
            }
        }
    }

    fn publish(&mut self) {
        let describe = |(&id, service): (&ServiceId, &Service)| {
            let (tuned, guard) = (self.runtime.describe(id), service.guard.as_ref());
            let state = match tuned.state {
                _ if service.mode != Mode::Tune => State::Observing,
                State::Tuning if guard.is_some_and(|guard| guard.result.is_none()) => {
                    State::Measuring
                }
                state => state,
            };
            Tuned {
                name: service.label.clone(),
                state,
                measured: guard.and_then(Guard::outcome),
                ..tuned
            }
        };
        self.runtime.publish(self.services.iter().map(describe).collect(), self.left_alone.clone());
    }

    fn update_services(&mut self) {
        let is_pressed = self.is_pressed(PRESSURE);
        if std::mem::replace(&mut self.troubles.is_pressed, is_pressed) != is_pressed {
            info!(
                "{}",
                if is_pressed {
                    "memory is short: backing off"
                } else {
                    "memory is no longer short"
                }
            );
        }
        for (id, limits) in Vec::from_iter(
            self.services
                .iter()
                .map(|(&id, s)| (id, self.limits(&s.identity, s.mode, s.guard.as_ref()))),
        ) {
            self.drop_strangers(id);
            let Some(service) = self.services.get_mut(&id) else { continue };
            if std::mem::replace(&mut service.limits, limits) != limits {
                self.runtime.send(Event::Limited { service: id, limits });
            }
            if let Some(why) =
                self.runtime.status(id).obstacle.filter(|why| service.told.as_ref() != Some(why))
            {
                warn!("{}: {}", service.label, service.told.insert(why));
            }
        }
    }

    fn save_plan(&mut self, id: ServiceId, plan: &Plan) {
        let Some(name) = self.services.get(&id).and_then(|service| service.plan_name.as_ref())
        else {
            return;
        };
        let saved = self.plans.save(name, plan);
        let was_failing = std::mem::replace(&mut self.troubles.is_save_failing, saved.is_err());
        if let Err(cause) = saved {
            (!was_failing).then(|| warn!("cannot save the plan {name}: {cause}"));
            self.runtime.send(Event::PlanLost(id));
        }
    }

    fn release(&mut self, id: ServiceId, why: Departure) {
        let Some(mut service) = self.services.remove(&id) else { return };
        // A verdict is only about the settings that it was reached with.
        let wanted = self.config.rule(&service.identity).and_then(Rule::guard);
        service.guard.take_if(|guard| Some(&guard.settings) != wanted.as_ref());
        let (words, Service { identity, label, plan_name, guard, .. }) =
            (service.explain(why), service);
        info!("{label}: left, since {words}");
        let why = match guard
            .as_ref()
            .filter(|guard| why == Departure::Deselected && guard.objection().is_some())
        {
            Some(guard) if guard.outcome().is_some() => Departure::NoBetter,
            Some(_) => Departure::Obstructed,
            None => why,
        };
        if let Some((service, report)) = self.runtime.remove(id) {
            self.returned += report.returned;
            self.survey.forget(|who| *who == identity && report.returned > Bytes::ZERO);
            service.release();
        }
        match why {
            Departure::Ended if plan_name.as_ref().is_some_and(|name| self.plans.has(name)) => {
                (self.expects_restart, self.next_look) =
                    (self.runtime.now() + RESTART, Duration::ZERO);
            }
            Departure::Ended | Departure::Stopped | Departure::Deselected => {}
            Departure::NoBetter => {
                plan_name.inspect(|name| self.plans.forget(name));
                self.back_off(identity, BACK_OFF.1, words);
            }
            Departure::NothingToGain | Departure::Obstructed | Departure::Displaced => {
                self.back_off(identity, BACK_OFF.0, words)
            }
        }
    }

    /// Does what is due, and returns how long to sleep.
    pub fn step(&mut self) -> Duration {
        let now = self.runtime.now();
        if now >= self.next_round {
            self.journals.sweep();
            self.advance_guards();
            self.update_services();
            self.resume();
            self.admit();
            self.next_round = self.runtime.now() + self.config.interval;
            self.metrics_due.get_or_insert(self.next_round);
        }
        if self.plans.count() > 0 && now >= self.next_look {
            self.admit_starting();
            self.next_look =
                self.runtime.now() + if now < self.expects_restart { LOOK.1 } else { LOOK.0 };
        }
        let mut sleep = self.runtime.step();
        // The metrics wait until the engine has seen what the round admitted.
        if self.metrics_due.take_if(|due| !sleep.is_zero() || now >= *due).is_some() {
            let metrics = self.metrics();
            self.board.post(metrics);
            self.publish();
        }
        for notice in self.runtime.take_notices() {
            sleep = Duration::ZERO;
            match notice {
                Action::SavePlan { service, plan } => self.save_plan(service, &plan),
                Action::Release { service, why } => self.release(service, why),
                Action::Withdraw { service, why, huge: huge @ Bytes(1..) } => {
                    self.services.get(&service).inspect(|s| {
                        info!("{}: giving back {huge}, since {}", s.label, s.explain(why))
                    });
                }
                _ => {}
            }
        }
        self.board.beat();
        let wake = if self.plans.count() > 0 {
            self.next_round.min(self.next_look)
        } else {
            self.next_round
        };
        sleep.min(wake.saturating_sub(self.runtime.now())).min(LONGEST_SLEEP)
    }

    /// Brings the journals up to date. The huge pages stay, but for those of processes that fork to save.
    pub fn stop(mut self) {
        self.runtime.stop();
        for (id, Service { label, limits, .. }) in std::mem::take(&mut self.services) {
            let processes =
                self.runtime.remove(id).map(|(_, report)| report.processes).unwrap_or_default();
            if processes.iter().any(|process| process.forks) {
                info!(
                    "{label}: giving back its huge pages, since it forks and they would waste memory"
                );
                let limit = limits.stall_limit.unwrap_or(self.config.stall_limit);
                Undo::new(self.runtime.capabilities(), limit)
                    .leave_forking(&processes, &self.journals);
            }
        }
    }
}
