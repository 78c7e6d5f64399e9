//! Finds a machine's services and gives them to the engine, within shared budgets. See docs/daemon.md.
#![forbid(unsafe_code)]

mod admission;
pub mod config;
mod discovery;
mod error;
mod http;
mod identity;
mod metrics;
mod plans;
pub mod pods;
mod survey;

pub use error::Error;

use config::{Config, Mode};
use discovery::Discovery;
use http::Board;
use identity::Identity;
use pagefit_engine::{Action, Departure, Event, Limits, Memory, Scheduling, ServiceId};
use pagefit_linux::{cgroup, process, root};
use pagefit_runtime::Runtime;
use pagefit_runtime::journal::Journals;
use pagefit_types::Bytes;
use pagefit_types::plan::Plan;
use plans::Plans;
use pods::Pods;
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
    /// The last obstacle that was logged.
    told: Option<String>,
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
    /// The services that were given up, until when, and the waste that they had then.
    backed_off: BTreeMap<Identity, (Duration, Bytes)>,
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
    fn limits(&self, who: &Identity, mode: Mode) -> Limits {
        let treatment = self.treatment(who);
        Limits {
            least_for_prefault: Bytes::ZERO,
            budget: treatment.budget,
            huge_budget: treatment.huge_budget,
            stall_limit: Some(self.config.stall_limit),
            cold_after: Some(self.config.cold_after),
            splits_vms: treatment.splits_vms,
            is_pressed: self.troubles.is_pressed
                || self.is_pressed(&format!("{}{}/memory.pressure", cgroup::MOUNT, who.cgroup)),
            is_selected: treatment.mode == mode,
        }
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
            self.services.iter().map(|(&id, s)| (id, self.limits(&s.identity, s.mode))),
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
        let Some(Service { identity, label, plan_name, .. }) = self.services.remove(&id) else {
            return;
        };
        info!("{label}: left, since {}", describe(why));
        if let Some((service, report)) = self.runtime.remove(id) {
            self.returned += report.returned;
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
                self.back_off(identity, BACK_OFF.1);
            }
            Departure::NothingToGain | Departure::Obstructed | Departure::Displaced => {
                self.back_off(identity, BACK_OFF.0)
            }
        }
    }

    /// Does what is due, and returns how long to sleep.
    pub fn step(&mut self) -> Duration {
        let now = self.runtime.now();
        if now >= self.next_round {
            self.journals.sweep();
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
        }
        for notice in self.runtime.take_notices() {
            sleep = Duration::ZERO;
            match notice {
                Action::SavePlan { service, plan } => self.save_plan(service, &plan),
                Action::Release { service, why } => self.release(service, why),
                Action::Withdraw { service, why, huge: huge @ Bytes(1..) } => {
                    self.services.get(&service).inspect(|s| {
                        info!("{}: giving back {huge}, since {}", s.label, describe(why))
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

    /// Brings the journals up to date. The huge pages stay.
    pub fn stop(mut self) {
        self.runtime.stop();
    }
}
