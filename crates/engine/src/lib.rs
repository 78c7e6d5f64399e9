//! Every decision of pagefit, as one state machine: events in, and actions out.
//!
//! The engine reads no clock and no file, and makes no system call. So the same events always give
//! the same actions, whether they come from Linux, from a simulation or from a saved trace.
//!
//! | to learn | read |
//! | --- | --- |
//! | why a block became huge | `planning.rs` |
//! | which huge pages of others are waste | `bloat.rs` |
//! | what is counted against the budgets | `ledger.rs` |
//! | what the engine and its host say to each other | `protocol.rs` |
//! | what is done when | `service.rs` and `tasks.rs` |
//! | where a number comes from | `constants.rs` |
#![forbid(unsafe_code)]

mod allocator;
mod bloat;
mod changes;
mod claims;
mod code;
mod constants;
mod cost;
mod demotion;
mod describing;
mod fill;
mod hints;
mod inspection;
mod ledger;
mod loops;
mod planning;
mod plans;
mod polling;
mod pool;
mod prefault;
mod process;
mod protocol;
mod recorder;
mod report;
mod scheduler;
mod service;
mod settings;
mod sharing;
mod siblings;
mod space;
mod standing;
mod standing_hints;
mod tasks;
mod throttle;
mod time_budget;
mod trial;
pub mod verdict;

pub use allocator::Memory;
pub use constants::WORTH_WATCHING;
pub use protocol::*;
pub use report::*;
pub use settings::*;
pub use throttle::Throttle;

use constants::NEVER;
use cost::CostModel;
use pagefit_types::Bytes;
use pagefit_types::memory::SkipReason;
use pagefit_types::profile::Calibration;
use service::{Context, Service};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

pub struct Engine {
    costs: CostModel,
    services: BTreeMap<ServiceId, Service>,
    /// When each service next has work, and what it held after its last.
    timers: BTreeSet<(Duration, ServiceId)>,
    states: BTreeMap<ServiceId, (Duration, Memory)>,
    /// What all of them hold.
    held: Memory,
    /// With when the services are next reviewed.
    scheduling: Option<(Scheduling, Duration)>,
    reports: BTreeMap<ServiceId, Report>,
}

impl Engine {
    pub fn new(calibration: Calibration) -> Self {
        let (services, timers, states, held, scheduling, reports) = Default::default();
        Self {
            costs: CostModel::new(calibration),
            services,
            timers,
            states,
            held,
            scheduling,
            reports,
        }
    }

    /// When it next needs [`Event::Timeout`], unless another event comes first.
    pub fn next_timeout(&self) -> Option<Duration> {
        let review = self.scheduling.filter(|_| !self.services.is_empty()).map(|(_, due)| due);
        self.timers
            .first()
            .map(|timer| timer.0)
            .filter(|&due| due != NEVER)
            .into_iter()
            .chain(review)
            .min()
    }

    pub fn calibration(&self) -> &Calibration {
        &self.costs.calibration
    }

    pub fn status(&self, service: ServiceId) -> Option<Status> {
        self.services.get(&service).map(Service::status)
    }

    /// The reason that keeps most of its memory in small pages, with that size. It looks at every block.
    pub fn left_small(&self, service: ServiceId) -> Option<(SkipReason, Bytes)> {
        let mut sizes: BTreeMap<_, Bytes> = BTreeMap::new();
        for process in self.services.get(&service)?.processes() {
            process
                .small_blocks()
                .for_each(|(reason, size)| *sizes.entry(reason).or_default() += size);
        }
        sizes.into_iter().max_by_key(|&(_, size)| size)
    }

    /// Of a service that has been released.
    pub fn take_report(&mut self, service: ServiceId) -> Option<Report> {
        self.reports.remove(&service)
    }

    /// `now` is from any fixed moment, and never goes back.
    pub fn handle(&mut self, now: Duration, event: Event, actions: &mut Vec<Action>) {
        match event {
            Event::Added { service, settings, journal, held } => {
                let mut added =
                    Service::new(service, *settings, &journal, self.scheduling.is_some(), now);
                added.standing.came_with = held;
                self.services.insert(service, added);
                self.divide(now);
                self.visit(service, now, actions, |_, _| {});
            }
            Event::Limited { service, limits } => {
                self.visit(service, now, actions, |service, _| {
                    if limits.huge_budget != service.settings.limits.huge_budget {
                        service.standing.limited = now;
                        service.processes_mut().for_each(process::Process::forget_failures);
                    }
                    (service.settings.limits, service.active) = (limits, now);
                    service.hurry(now);
                })
            }
            Event::Reconfigured(scheduling) => self.scheduling = Some((scheduling, now)),
            Event::Woken(service) => {
                self.visit(service, now, actions, |service, _| service.wake(now))
            }
            Event::Polled { service, cpu, is_crowded, usage, segments } => {
                self.visit(service, now, actions, |service, _| {
                    service.pending = None;
                    service.polling.observe_crowding(is_crowded, now);
                    service.observe_poll(cpu, &usage, segments.as_deref(), now);
                })
            }
            Event::Done { service, cpu, reply, flags } => {
                self.visit(service, now, actions, |service, context| {
                    service.finish(cpu, reply, flags, context);
                })
            }
            Event::PlanLost(service) => {
                self.visit(service, now, actions, |service, _| service.standing.saved = Bytes::ZERO)
            }
            Event::Stopping => {
                self.visit_all(now, actions, |service| service.stop(Departure::Stopped))
            }
            Event::Timeout => {}
        }
        if let Some((scheduling, due)) = self.scheduling.as_mut().filter(|(_, due)| now >= *due) {
            *due = now + scheduling.interval;
            scheduler::review(&mut self.services, *scheduling, now, actions);
            self.divide(now);
            self.visit_all(now, actions, |_| {});
        }
        while let Some(&(_, id)) = self.timers.first().filter(|timer| timer.0 <= now) {
            self.visit(id, now, actions, |_, _| {});
        }
    }

    fn divide(&mut self, now: Duration) {
        if let Some((scheduling, _)) = self.scheduling {
            scheduler::divide(&mut self.services, scheduling.budgets, now);
        }
    }

    fn visit_all(&mut self, now: Duration, actions: &mut Vec<Action>, take: fn(&mut Service)) {
        for id in Vec::from_iter(self.services.keys().copied()) {
            self.visit(id, now, actions, |service, _| take(service));
        }
    }

    /// Lets a service take an event, and then begin what is due. It has only what the others leave of
    /// shared budgets, so those hold even while another has yet to give back what it lost.
    fn visit(
        &mut self,
        id: ServiceId,
        now: Duration,
        actions: &mut Vec<Action>,
        take: impl FnOnce(&mut Service, &mut Context),
    ) {
        let Some(service) = self.services.get_mut(&id) else { return };
        let (due, held) = self.states.remove(&id).unwrap_or((NEVER, Memory::NONE));
        self.timers.remove(&(due, id));
        self.held = self.held - held;
        let budgets = self.scheduling.map_or(Memory::ALL, |(scheduling, _)| scheduling.budgets);
        let mut context =
            Context { now, costs: &mut self.costs, available: budgets - self.held, actions };
        take(service, &mut context);
        if let Some(why) = service.has_left() {
            service.stop(why);
        }
        let due = service.step(&mut context);
        if let Some(why) = service.departure {
            Vec::from_iter(service.members.keys().copied())
                .into_iter()
                .for_each(|pid| service.retire(pid, now));
            self.reports.insert(id, std::mem::take(&mut service.report));
            self.services.remove(&id);
            actions.push(Action::Release { service: id, why });
        } else {
            let held = service.held_of_shared_budgets();
            self.held = self.held + held;
            self.states.insert(id, (due, held));
            self.timers.insert((due, id));
        }
    }
}
