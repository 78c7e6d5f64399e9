//! The daemon's figures, in Prometheus's text format.
//!
//! A service's labels are `mode` and `name`, which is its unit or pod and its executable. No label
//! holds a pid, and the `services` setting roughly caps how many are listed.

use crate::guard::Guard;
use crate::rules::Mode;
use crate::{Daemon, Service};
use pagefit_engine::{Memory, Status};
use pagefit_linux::process;
use pagefit_trial::Kind;
use pagefit_types::Bytes;
use prometheus_client::metrics::{family::Family, gauge::Gauge};
use prometheus_client::registry::Registry;
use std::sync::atomic::AtomicU64;

type Gauges = Family<Vec<(&'static str, String)>, Gauge<f64, AtomicU64>>;
/// A name, its meaning, and how to get its value.
type Metric<A, B> = (&'static str, &'static str, fn(&A, &B) -> f64);

struct Totals {
    budgets: Memory,
    held: Memory,
    wasted: Bytes,
    returned: Bytes,
    cpu: f64,
}

#[rustfmt::skip]
const OF_THE_MACHINE: [Metric<Daemon, Totals>; 14] = [
    ("added_budget_bytes", "The memory that pagefit may add", |_, t| t.budgets.added.0 as f64),
    ("huge_budget_bytes", "The memory that pagefit may make huge", |_, t| t.budgets.huge.0 as f64),
    ("added_bytes", "The memory that pagefit has added", |_, t| t.held.added.0 as f64),
    ("huge_bytes", "The memory that pagefit has made huge", |_, t| t.held.huge.0 as f64),
    ("wasted_bytes", "An estimate of the memory that huge pages waste, in all that is not ignored", |_, t| t.wasted.0 as f64),
    ("returned_bytes", "The waste that was given back since the daemon started", |_, t| t.returned.0 as f64),
    ("processes", "The processes on the machine", |d, _| d.discovery.count() as f64),
    ("cpu_cores", "The daemon's own CPU in the last interval", |_, t| t.cpu),
    ("reverted", "The services that a guard found worse on huge pages since the daemon started", |d, _| d.reverted.into()),
    ("plans", "The plans that the daemon remembers", |d, _| d.plans.count() as f64),
    ("pressed", "1 while the machine is short of memory", |d, _| d.troubles.is_pressed.into()),
    ("config_refused", "1 if the last reload was refused", |d, _| d.troubles.is_config_refused.into()),
    ("save_failing", "1 if the last plan could not be saved", |d, _| d.troubles.is_save_failing.into()),
    ("kubernetes_failing", "1 while the pods cannot be read", |d, _| d.pods.as_ref().is_some_and(|pods| !pods.is_current()).into()),
];

#[rustfmt::skip]
const OF_SERVICES: [Metric<Service, Status>; 8] = [
    ("service_processes", "The service's processes that are followed", |_, s| s.processes as f64),
    ("service_resident_bytes", "The service's anonymous and shared memory, and its tunable files", |_, s| s.resident.0 as f64),
    ("service_huge_bytes", "The service's memory that pagefit has made huge", |_, s| s.held.huge.0 as f64),
    ("service_added_bytes", "The memory that pagefit has added to the service", |_, s| s.held.added.0 as f64),
    ("service_gain_cores", "An estimate of the CPU that pagefit's huge pages save", |_, s| s.gain),
    ("service_unmet_gain_cores", "An estimate of the CPU that more huge pages would save", |_, s| s.unmet_gain),
    ("service_pressed", "Above 0 while the service is short of memory", |own, _| own.limits.is_pressed.into()),
    ("service_obstructed", "Above 0 if the service cannot be sampled or tuned; the log says why", |_, s| s.obstacle.is_some().into()),
];

const MEASURED: (&str, &str) = (
    "service_measured_change_ratio",
    "What a guard measured, from small pages to huge ones. The label measure is work, latency or \
     work_per_cpu_second. The label bound is mean, or low and high for the 95% interval",
);
const WASTED: (&str, &str) =
    ("service_wasted_bytes", "The service's part of the waste, for those that waste most");
const PREFIX: &str = "pagefit";

/// The name and the meaning of every metric.
pub fn described() -> impl Iterator<Item = (String, &'static str)> {
    let all = OF_THE_MACHINE.map(|m| (m.0, m.1)).into_iter().chain(OF_SERVICES.map(|m| (m.0, m.1)));
    all.chain([MEASURED, WASTED]).map(|(name, help)| (format!("{PREFIX}_{name}"), help))
}

fn labels(name: String, mode: Mode) -> Vec<(&'static str, String)> {
    vec![("name", name), ("mode", if mode == Mode::Tune { "tune" } else { "observe" }.into())]
}

impl Daemon {
    pub(crate) fn metrics(&mut self) -> String {
        let (now, used) = (self.runtime.now(), process::own_cpu_time());
        let (then, before) = std::mem::replace(&mut self.spent, (now, used));
        let cpu = (used - before).div_duration_f64((now - then).max(self.config.interval));
        let mut registry = Registry::with_prefix(PREFIX);
        let services =
            Vec::from_iter(self.services.iter().map(|(&id, own)| (own, self.runtime.status(id))));
        let mut wasteful = Vec::from_iter(
            self.survey.services().into_iter().map(|(who, found)| (found.wasted, who)),
        );
        let totals = Totals {
            budgets: self.budgets(),
            held: services.iter().map(|s| s.1.held).sum(),
            wasted: wasteful.iter().map(|service| service.0).sum(),
            returned: services.iter().fold(self.returned, |sum, s| sum + s.1.returned),
            cpu,
        };
        for (name, help, figure) in OF_THE_MACHINE {
            let gauge = Gauge::<f64, AtomicU64>::default();
            gauge.set(figure(self, &totals));
            registry.register(name, help, gauge);
        }
        for (name, help, figure) in OF_SERVICES.into_iter().filter(|_| !services.is_empty()) {
            let family = Gauges::default();
            for (service, status) in &services {
                let labels = labels(service.label.clone(), service.mode);
                family.get_or_create(&labels).inc_by(figure(service, status));
            }
            registry.register(name, help, family);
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
            registry.register(MEASURED.0, MEASURED.1, family);
        }
        wasteful.sort_by(|a, b| b.cmp(a));
        let family = Gauges::default();
        for (wasted, who) in wasteful.iter().take(self.config.services) {
            let labels =
                labels(who.label(self.workload_of(who).as_deref()), self.treatment(who).mode);
            family.get_or_create(&labels).inc_by(wasted.0 as f64);
        }
        if !wasteful.is_empty() {
            registry.register(WASTED.0, WASTED.1, family);
        }
        let mut text = String::new();
        _ = prometheus_client::encoding::text::encode(&mut text, &registry);
        text
    }
}
