//! Runs the engine on Linux: carries out its actions, and tells it what came of them.
//!
//! Nothing here chooses what to change or when. It reads, checks each change's guard, and acts.
#![forbid(unsafe_code)]

mod alarms;
mod batch;
mod cache;
pub mod calibration;
mod data_files;
mod error;
mod executor;
mod guard;
mod hints;
mod history;
pub mod journal;
mod service;
mod standing_hints;
pub mod status;
pub mod switch;
mod target;
pub mod trace;
pub mod undo;
mod warming;

pub use error::{END_THE_OTHER, Error};
pub use hints::Delegation;
pub use history::History;
pub use service::{Journaling, MAX_MEMBERS, Service, Tree, tunable_size};

use pagefit_engine::{Action, Engine, Event, Goal, Report, ServiceId, Settings, Status};
use pagefit_import::naming::{self, Landmarks};
use pagefit_import::perf_data::stacks::Touches;
use pagefit_import::symbols::Sites;
use pagefit_linux::launch::Wake;
use pagefit_linux::process::{self, ProcDir, own_cpu_time};
use pagefit_linux::signals::{self, SignalSet};
use pagefit_linux::thp::Mode;
use pagefit_linux::{Capabilities, Consent, Pid, first_touches, remote, root};
use pagefit_sample::sampler::Source;
use pagefit_types::journal::Entry;
use pagefit_types::profile::{Calibration, Circumstances, Profile};
use status::{LeftAlone, LeftSmall, Publisher, State, Tuned};
use std::cell::LazyCell;
use std::collections::{BTreeMap, VecDeque};
use std::convert::Infallible;
use std::time::{Duration, Instant, SystemTime};

/// What the machine allows. It is found when first needed, so that a short program never waits for it.
pub type Probed = LazyCell<Capabilities, Box<dyn FnOnce() -> Capabilities>>;

/// How often the status is published. A command that ends sooner never pays for that.
const PUBLISH: Duration = Duration::from_secs(1);

/// What all targets have in common.
struct Shared {
    capabilities: Probed,
    start: Instant,
    sites: Sites,
    /// Of the processes that are recorded.
    landmarks: Landmarks,
    demand: hints::Demand,
}

pub struct Runtime {
    engine: Engine,
    shared: Shared,
    services: BTreeMap<ServiceId, Service>,
    queue: VecDeque<Action>,
    /// The actions that are for the caller: plans to save, and services that leave.
    notices: Vec<Action>,
    trace: Option<trace::Writer>,
    /// With when the status is next due.
    publisher: Option<(Publisher, Duration)>,
    next_id: u32,
    /// The CPU time that the last sleep took, which counts as the next action's.
    waking: Duration,
}

/// What the engine learnt of a command's one service.
pub struct Findings {
    pub report: Report,
    pub capabilities: Probed,
    pub elapsed: Duration,
    /// Whether pagefit started the processes itself.
    pub is_launched: bool,
    /// Why the process could not be handed to the BPF policy.
    pub error: Option<Error>,
    sites: Sites,
    landmarks: Landmarks,
    /// When it began, on the clock of first touches.
    began: Duration,
}

impl Runtime {
    pub fn new(calibration: Calibration, consent: Consent) -> Self {
        process::raise_descriptor_limit();
        let probe = move || Capabilities::probe(root()).with(consent);
        let (sites, landmarks, demand) = Default::default();
        Self {
            engine: Engine::new(calibration),
            shared: Shared {
                capabilities: LazyCell::new(Box::new(probe)),
                start: Instant::now(),
                sites,
                landmarks,
                demand,
            },
            services: BTreeMap::new(),
            queue: VecDeque::new(),
            notices: Vec::new(),
            trace: None,
            publisher: None,
            next_id: 0,
            waking: Duration::ZERO,
        }
    }

    /// It must come before the first event.
    pub fn trace(&mut self, trace: Option<trace::Writer>) {
        self.trace = trace;
        self.trace.iter_mut().for_each(|trace| trace.begin(self.engine.calibration()));
    }

    pub fn now(&self) -> Duration {
        self.shared.start.elapsed()
    }

    pub fn capabilities(&self) -> &Capabilities {
        &self.shared.capabilities
    }

    pub fn status(&self, id: ServiceId) -> Status {
        self.engine.status(id).unwrap_or_default()
    }

    /// From now on `pagefit status` shows its work, under the name of this command.
    pub fn publish_as(&mut self, command: &'static str) {
        self.publisher = Some((Publisher::new(command), self.now() + PUBLISH));
    }

    pub fn describe(&self, id: ServiceId) -> Tuned {
        let status = self.status(id);
        Tuned {
            name: status.name,
            pids: self.services.get(&id).map(Service::watched).unwrap_or_default(),
            state: if status.is_leaving { State::GivingBack } else { State::Tuning },
            resident: status.resident,
            huge: status.huge,
            added: status.held.added,
            returned: status.returned,
            gain_cores: status.gain,
            unmet_gain_cores: status.unmet_gain,
            measured: None,
            queued: status.queued,
            seconds_left: status.time_left.as_secs_f64(),
            left_small: self.engine.left_small(id).map(|(reason, size)| LeftSmall { reason, size }),
            obstacle: status.obstacle,
        }
    }

    pub fn publish(&mut self, services: Vec<Tuned>, left_alone: Vec<LeftAlone>) {
        if let Some((publisher, _)) = &mut self.publisher {
            publisher.publish(services, left_alone);
        }
    }

    /// A command's one service is described in a thousandth of a core at most.
    fn publish_if_due(&mut self, id: ServiceId) {
        if self.publisher.as_ref().is_some_and(|(_, due)| self.now() >= *due) {
            let began = own_cpu_time();
            self.publish(vec![self.describe(id)], Vec::new());
            let next = self.now() + PUBLISH.max((own_cpu_time() - began) * 1000);
            self.publisher.iter_mut().for_each(|(_, due)| *due = next);
        }
    }

    pub fn has(&self, pid: Pid) -> bool {
        self.services.values().any(|service| service.has(pid))
    }

    pub fn service(&mut self, id: ServiceId) -> Option<&mut Service> {
        self.services.get_mut(&id)
    }

    pub fn send(&mut self, event: Event) {
        let (now, mut actions) = (self.now(), Vec::new());
        self.trace.iter_mut().for_each(|trace| trace.event(now, &event));
        self.engine.handle(now, event, &mut actions);
        self.trace.iter_mut().for_each(|trace| trace.actions(&actions));
        self.queue.extend(actions);
    }

    pub fn add(&mut self, mut service: Service, settings: Settings) -> ServiceId {
        (service.is_recorded, service.tunes_code) =
            (settings.goal == Goal::Record, settings.code.is_some());
        let id = ServiceId(self.next_id);
        self.next_id += 1;
        let mut journal = service.journaling.as_ref().map(|j| j.top.entries()).unwrap_or_default();
        journal.retain(|entry| matches!(entry, Entry::Shared { .. }));
        let held = service.held(&self.shared.capabilities);
        self.services.insert(id, service);
        self.send(Event::Added { service: id, settings: Box::new(settings), journal, held });
        id
    }

    /// The engine takes any split of a whole block for a fork's, and only a parent can have forked.
    fn take_report(&mut self, id: ServiceId) -> Option<Report> {
        let mut report = self.engine.take_report(id)?;
        for process in report.processes.iter_mut().filter(|process| process.forks) {
            process.forks =
                ProcDir::open(root(), Pid(process.pid)).is_ok_and(|dir| dir.has_had_children());
        }
        Some(report)
    }

    /// Closes a service that the engine has released.
    pub fn remove(&mut self, id: ServiceId) -> Option<(Service, Report)> {
        self.services.remove(&id).zip(self.take_report(id))
    }

    pub fn take_notices(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.notices)
    }

    /// Carries out one action. Returns how long there is nothing to do.
    pub fn step(&mut self) -> Duration {
        let idle = |this: &Self| {
            this.engine.next_timeout().map_or(Duration::MAX, |due| due.saturating_sub(this.now()))
        };
        if self.queue.is_empty() && idle(self).is_zero() {
            self.send(Event::Timeout);
        }
        // In a VM a wake-up costs more than the poll that it is for.
        let began = own_cpu_time().saturating_sub(std::mem::take(&mut self.waking));
        let cpu = || own_cpu_time().saturating_sub(began);
        match self.queue.pop_front() {
            Some(Action::Poll { service, extras }) => {
                let polled = self.services.get_mut(&service).map(|s| s.poll(extras, &self.shared));
                let (usage, segments) = polled.unwrap_or_default();
                let busy = || self.services.get(&service).map_or(0, Service::most_threads);
                let is_crowded = process::is_crowded(busy);
                self.send(Event::Polled { service, cpu: cpu(), is_crowded, usage, segments });
            }
            Some(Action::Request { service, pid, request }) => {
                let answer = self
                    .services
                    .get_mut(&service)
                    .and_then(|s| s.serve(Pid(pid), request, &mut self.shared));
                let (reply, flags) = answer.unwrap_or((pagefit_engine::Reply::Nothing, None));
                self.send(Event::Done { service, cpu: cpu(), reply, flags });
            }
            notice => self.notices.extend(notice),
        }
        if self.queue.is_empty() { idle(self) } else { Duration::ZERO }
    }

    /// Works until the program that pagefit started has ended. Returns its status, if that is known.
    pub fn follow(&mut self, id: ServiceId) -> Option<signals::Status> {
        loop {
            let sleep = self.step().min(Duration::from_secs(3600));
            self.publish_if_due(id);
            let Tree::Launched(job) = &mut self.services.get_mut(&id)?.tree else { return None };
            let before = own_cpu_time();
            let wake = job.wait(sleep);
            self.waking = own_cpu_time().saturating_sub(before);
            match wake {
                Some(Wake::Ended(status)) => return status,
                Some(Wake::Alarm) => self.send(Event::Woken(id)),
                None => {}
            }
        }
    }

    /// Works on processes that others started, until the engine is done with them, the time is up or a
    /// signal asks. `progress` is called before each sleep.
    pub fn watch(
        &mut self,
        id: ServiceId,
        duration: Option<Duration>,
        mut progress: impl FnMut(&Self),
    ) {
        let (stop, start) =
            (SignalSet::of(&[libc::SIGINT, libc::SIGTERM, libc::SIGHUP]), Instant::now());
        stop.block();
        let left = || duration.map_or(Duration::MAX, |all| all.saturating_sub(start.elapsed()));
        // Ctrl-Z waits for the end of a burst of samples, which would otherwise go on and on.
        let mut suspension = None;
        while self.engine.status(id).is_some() && !left().is_zero() {
            suspension.get_or_insert_with(|| SignalSet::of(&[libc::SIGTSTP]).defer());
            let sleep = self.step();
            remote::release_strays();
            suspension.take_if(|_| self.services.values().all(|service| !service.is_bursting()));
            if !sleep.is_zero() {
                self.publish_if_due(id);
                progress(self);
            }
            if self.engine.status(id).is_none() || stop.take(sleep.min(left())).is_some() {
                return;
            }
        }
    }

    /// Works until the engine is done with the service.
    pub fn complete(&mut self, id: ServiceId) {
        let Ok(()) = self.complete_with(id, |time| {
            std::thread::sleep(time);
            Ok::<_, Infallible>(())
        });
    }

    /// The same, but `sleep` can end it early.
    fn complete_with<E>(
        &mut self,
        id: ServiceId,
        sleep: impl Fn(Duration) -> Result<(), E>,
    ) -> Result<(), E> {
        while let (rest, Some(_)) = (self.step(), self.engine.status(id)) {
            remote::release_strays();
            sleep(rest)?;
        }
        Ok(())
    }

    /// Lets the engine finish with every service, and ends the trace.
    pub fn stop(&mut self) {
        self.send(Event::Stopping);
        while !self.queue.is_empty() {
            self.step();
        }
        self.trace = None;
    }

    pub fn finish(mut self, id: ServiceId) -> Findings {
        self.stop();
        let (report, service) =
            (self.take_report(id).unwrap_or_default(), self.services.remove(&id));
        let is_launched =
            service.as_ref().is_some_and(|service| matches!(service.tree, Tree::Launched(_)));
        let (error, elapsed) = (service.and_then(Service::close), self.now());
        let began = first_touches::now().saturating_sub(self.now());
        let Shared { capabilities, sites, landmarks, .. } = self.shared;
        Findings { report, capabilities, elapsed, is_launched, error, sites, landmarks, began }
    }
}

impl Findings {
    /// What a recording found.
    pub fn into_profile(self, source: Source, touches: Option<Touches>) -> Profile {
        let Report { processes, peak_resident, regions, code, .. } = self.report;
        let sampler = processes.iter().find_map(|process| process.sampler.as_deref());
        let mut profile = Profile {
            seconds: self.elapsed.as_secs_f64(),
            cpu_seconds: processes.iter().fold(0.0, |sum, process| sum + process.cpu_seconds),
            unknown_seconds: processes
                .iter()
                .fold(0.0, |sum, process| sum + process.unknown_seconds),
            peak_resident,
            basis: source.basis(),
            regions,
            code,
            has_stacks: touches.is_some(),
            circumstances: Some(Circumstances {
                cpu: pagefit_linux::cpu::name(),
                kernel: pagefit_linux::release(),
                thp: self.capabilities.thp.huge.map_or("none", Mode::name).into(),
                date: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
                pagefit: env!("CARGO_PKG_VERSION").into(),
            }),
            ..Profile::new(sampler.unwrap_or("timer"), self.capabilities.thp.pages)
        };
        self.sites.resolve(&mut profile);
        naming::name(&mut profile, touches.unwrap_or_default(), self.began, &self.landmarks);
        profile
    }
}
