//! The daemon's figures, in Prometheus's text format.

use crate::guard::Guard;
use crate::rules::Mode;
use crate::{Daemon, Service, Troubles};
use pagefit_engine::{Memory, Status};
use pagefit_linux::process;
use pagefit_trial::Kind;
use pagefit_types::Bytes;
use prometheus_client::metrics::{family::Family, gauge::Gauge};
use prometheus_client::registry::Registry;
use std::sync::atomic::AtomicU64;

type Gauges = Family<Vec<(&'static str, String)>, Gauge<f64, AtomicU64>>;
type Figure = fn(&Service, &Status) -> f64;

const OF_SERVICES: [(&str, &str, Figure); 8] = [
    ("processes", "Its processes that are followed", |_, s| s.processes as f64),
    ("resident_bytes", "Its anonymous and shared memory, and its tunable files", |_, s| {
        s.resident.0 as f64
    }),
    ("huge_bytes", "Its memory that pagefit put in huge pages", |_, s| s.held.huge.0 as f64),
    ("added_bytes", "The resident memory that this added", |_, s| s.held.added.0 as f64),
    ("gain_cores", "An estimate of the CPU that this saves", |_, s| s.gain),
    ("unmet_gain_cores", "An estimate of what more huge pages would save", |_, s| s.unmet_gain),
    ("pressed", "Above 0 while it is short of memory", |own, _| own.limits.is_pressed.into()),
    ("obstructed", "Above 0 if it cannot be tuned; the log says why", |_, s| {
        s.obstacle.is_some().into()
    }),
];

fn labels(name: String, mode: Mode) -> Vec<(&'static str, String)> {
    vec![("name", name), ("mode", if mode == Mode::Tune { "tune" } else { "observe" }.into())]
}

impl Daemon {
    pub(crate) fn metrics(&mut self) -> String {
        let (now, used) = (self.runtime.now(), process::own_cpu_time());
        let (then, before) = std::mem::replace(&mut self.spent, (now, used));
        let cpu = (used - before).div_duration_f64((now - then).max(self.config.interval));
        let mut registry = Registry::with_prefix("pagefit");
        let services =
            Vec::from_iter(self.services.iter().map(|(&id, own)| (own, self.runtime.status(id))));
        let (budgets, held) = (self.budgets(), services.iter().map(|s| s.1.held).sum::<Memory>());
        let Troubles { is_pressed, is_config_refused, is_save_failing } = self.troubles;
        let is_cut_off = self.pods.as_ref().is_some_and(|pods| !pods.is_current());
        let mut wasteful = Vec::from_iter(
            self.survey.services().into_iter().map(|(who, found)| (found.wasted, who)),
        );
        let wasted: Bytes = wasteful.iter().map(|service| service.0).sum();
        let returned = services.iter().fold(self.returned, |sum, s| sum + s.1.returned);
        for (name, help, value) in [
            ("added_budget_bytes", "The memory that pagefit may add", budgets.added.0 as f64),
            ("huge_budget_bytes", "The memory that it may make huge", budgets.huge.0 as f64),
            ("added_bytes", "The memory that it has added", held.added.0 as f64),
            ("huge_bytes", "The memory that it has made huge", held.huge.0 as f64),
            (
                "wasted_bytes",
                "An estimate of the memory that only huge pages keep resident",
                wasted.0 as f64,
            ),
            (
                "returned_bytes",
                "The waste that it has given back since it started",
                returned.0 as f64,
            ),
            ("processes", "The processes on the machine", self.discovery.count() as f64),
            ("cpu_cores", "The daemon's own CPU in the last interval", cpu),
            (
                "reverted",
                "The services that a guard found worse on huge pages, since it started",
                self.reverted.into(),
            ),
            ("plans", "The plans that it remembers", self.plans.count() as f64),
            ("pressed", "1 while the machine is short of memory", is_pressed.into()),
            ("config_refused", "1 if the last reload was refused", is_config_refused.into()),
            ("save_failing", "1 if the last plan could not be saved", is_save_failing.into()),
            ("kubernetes_failing", "1 while the pods cannot be read", is_cut_off.into()),
        ] {
            let gauge = Gauge::<f64, AtomicU64>::default();
            gauge.set(value);
            registry.register(name, help, gauge);
        }
        for (name, help, figure) in OF_SERVICES.into_iter().filter(|_| !services.is_empty()) {
            let family = Gauges::default();
            for (service, status) in &services {
                let labels = labels(service.label.clone(), service.mode);
                family.get_or_create(&labels).inc_by(figure(service, status));
            }
            registry.register(format!("service_{name}"), help, family);
        }
        let (family, mut any_measured) = (Gauges::default(), false);
        for (service, _) in &services {
            let Some(outcome) = service.guard.as_ref().and_then(Guard::outcome) else { continue };
            let own = if outcome.measure == Kind::Latency { "latency" } else { "work" };
            for (measure, change) in
                [(own, outcome.change), ("work_per_cpu_second", outcome.change_per_cpu_second)]
            {
                let bounds = change
                    .into_iter()
                    .flat_map(|c| [("mean", c.mean), ("low", c.low), ("high", c.high)]);
                for (bound, percent) in bounds {
                    let mut labels = labels(service.label.clone(), service.mode);
                    labels.extend([("measure", measure.into()), ("bound", bound.into())]);
                    family.get_or_create(&labels).set(percent / 100.0);
                    any_measured = true;
                }
            }
        }
        if any_measured {
            registry.register(
                "service_measured_change_ratio",
                "What its guard measured, from small pages to huge ones",
                family,
            );
        }
        wasteful.sort_by(|a, b| b.cmp(a));
        let family = Gauges::default();
        for (wasted, who) in wasteful.iter().take(self.config.services) {
            let labels =
                labels(who.label(self.workload_of(who).as_deref()), self.treatment(who).mode);
            family.get_or_create(&labels).inc_by(wasted.0 as f64);
        }
        if !wasteful.is_empty() {
            registry.register("service_wasted_bytes", "Its part of the waste", family);
        }
        let mut text = String::new();
        _ = prometheus_client::encoding::text::encode(&mut text, &registry);
        text
    }
}
