//! Watches the machine, and runs a tuner for each service that is worth one. See docs/daemon.md.

mod admission;
mod census;
pub mod config;
mod http;
mod identity;
mod metrics;
mod plans;
pub mod pods;
mod ward;

use crate::journal::Journals;
use crate::output::note;
use crate::tuner::root;
use anyhow::Result;
use census::Census;
use config::{Config, Mode};
use http::Board;
use identity::Identity;
use metrics::Troubles;
use pagefit_core::Bytes;
use pagefit_core::division::{Share, divide};
use pagefit_linux::{cgroup, process};
use plans::Plans;
use pods::Pods;
use std::collections::BTreeMap;
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant};
use ward::Ward;

pub const PRESSURE: &str = "/proc/pressure/memory";
/// How often new processes are looked for: usually, and while one is expected.
const GLANCE: Duration = Duration::from_millis(200);
const CLOSE_GLANCE: Duration = Duration::from_millis(4);
/// The loop comes round at least this often.
const LONGEST_SLEEP: Duration = Duration::from_secs(5);

pub struct Daemon {
    config: Config,
    wards: Vec<Ward>,
    /// The services that were given up, and until when.
    resting: BTreeMap<Identity, Duration>,
    census: Census,
    plans: Plans,
    journals: Rc<Journals>,
    _lock: Option<std::fs::File>,
    pods: Option<Pods>,
    board: Board,
    troubles: Troubles,
    start: Instant,
    next_round: Duration,
    /// When the metrics were last made, and the daemon's CPU time by then.
    spent: (Duration, Duration),
    /// Until when a restarted service is expected.
    vigil: Duration,
}

impl Daemon {
    pub fn new(config: Config, state: &Path, pods: Option<Pods>) -> Result<Self> {
        let (plans, journals) = (Plans::open(state)?, Rc::new(Journals::open()?));
        Ok(Self {
            plans,
            // Two daemons would each spend the budgets.
            _lock: (journals.folder() != state)
                .then(|| plans::lock(journals.folder()))
                .transpose()?,
            journals,
            board: Board::serve(config.listen)?,
            config,
            wards: Vec::new(),
            resting: BTreeMap::new(),
            census: Census::default(),
            pods,
            troubles: Troubles::default(),
            start: Instant::now(),
            next_round: Duration::ZERO,
            spent: (Duration::ZERO, process::own_cpu_time()),
            vigil: Duration::ZERO,
        })
    }

    fn now(&self) -> Duration {
        self.start.elapsed()
    }

    /// An invalid config leaves the old one in force.
    pub fn reload(&mut self, config: Result<Config>) {
        self.troubles.is_config_refused = config.is_err();
        match config {
            Err(error) => note(&format!("error: {error}\nthe old settings stay in force")),
            Ok(mut config) => {
                if std::mem::replace(&mut config.listen, self.config.listen) != config.listen {
                    note("warning: the change to listen takes a restart");
                }
                self.config = config;
                self.resting.clear();
                note("reloaded the settings");
            }
        }
        self.next_round = self.now();
    }

    fn budgets(&self) -> Share {
        let memory = process::machine_memory(root()).unwrap_or_default();
        Share { added: self.config.budget.of(memory), huge: self.config.huge_budget.of(memory) }
    }

    fn feel_pressure(&mut self) {
        let limit = 100.0 * self.config.pressure.fraction();
        let is_over = |file: &Path| cgroup::pressure(file).is_some_and(|share| share > limit);
        let is_pressed = is_over(Path::new(PRESSURE));
        if std::mem::replace(&mut self.troubles.is_pressed, is_pressed) != is_pressed {
            note(if is_pressed {
                "memory is short: backing off"
            } else {
                "memory is no longer short"
            });
        }
        for ward in &mut self.wards {
            let own = format!("{}{}/memory.pressure", cgroup::MOUNT, ward.identity.cgroup);
            ward.is_pressed = is_pressed || is_over(Path::new(&own));
        }
    }

    fn divide(&mut self) {
        let now = self.now();
        let bidders: Vec<_> = self.wards.iter_mut().map(|w| w.bid(&self.config, now)).collect();
        let shares = divide(&bidders, self.budgets());
        self.wards.iter_mut().zip(shares).for_each(|(ward, share)| ward.receive(share));
    }

    /// Saves a plan each time that it has grown by a tenth, so none is spoilt as a service ends.
    fn remember(&mut self) {
        let is_due = |ward: &&mut Ward| {
            ward.treatment.mode == Mode::Tune
                && !ward.tuner.is_starting()
                && ward.held.huge > ward.remembered.scale(1.1)
        };
        for ward in self.wards.iter_mut().filter(is_due) {
            let plan = ward.tuner.as_plan().filter(|plan| plan.bytes > Bytes::ZERO);
            let Some((name, plan)) = ward.plan_name.as_ref().zip(plan) else { continue };
            let saved = self.plans.save(name, &plan);
            let was_failing = std::mem::replace(&mut self.troubles.is_save_failing, saved.is_err());
            match saved {
                Ok(()) => ward.remembered = ward.held.huge,
                Err(error) if !was_failing => note(&format!("warning: {error}")),
                Err(_) => {}
            }
        }
    }

    fn tell_obstacles(&mut self) {
        for ward in &mut self.wards {
            if let Some(why) = ward.obstacle().filter(|&why| ward.told.as_deref() != Some(why)) {
                note(&format!("warning: {}: {why}", ward.label));
                ward.told = Some(why.into());
            }
        }
    }

    fn round(&mut self) {
        self.journals.sweep();
        self.judge();
        self.dismiss();
        self.resume();
        self.admit_busy();
        self.feel_pressure();
        self.divide();
        self.remember();
        self.tell_obstacles();
        let metrics = self.metrics();
        self.board.post(metrics);
        self.next_round = self.now() + self.config.interval;
    }

    /// The tuners take turns, and each has only what the others leave. So the budgets hold even
    /// while one has yet to give back what a division took from it.
    fn step_wards(&mut self) {
        let mut budgets = None;
        for i in 0..self.wards.len() {
            if self.now() >= self.wards[i].due {
                let others = self.wards.iter().enumerate().filter(|(other, _)| *other != i);
                let others = others.map(|(_, ward)| ward.held).sum();
                let room = budgets.get_or_insert_with(|| self.budgets()).saturating_sub(others);
                let sleep = self.wards[i].step(&self.config, room);
                self.wards[i].due = self.now() + sleep;
            }
        }
    }

    /// Does what is due, and returns how long to sleep.
    pub fn step(&mut self) -> Duration {
        if self.now() >= self.next_round {
            self.round();
        }
        let mut wake = self.next_round;
        if self.plans.count() > 0 {
            if self.admit_starting() {
                self.vigil = Duration::ZERO;
                self.feel_pressure();
                self.divide();
            }
            wake =
                wake.min(self.now() + if self.now() < self.vigil { CLOSE_GLANCE } else { GLANCE });
        }
        self.step_wards();
        self.dismiss();
        self.board.beat();
        let wake = self.wards.iter().map(|ward| ward.due).fold(wake, Duration::min);
        wake.saturating_sub(self.now()).min(LONGEST_SLEEP)
    }
}
