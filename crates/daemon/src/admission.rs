//! Finds the processes that the settings select, and makes services of them.

use crate::config::Config;
use crate::guard::Guard;
use crate::identity::Identity;
use crate::pods::{Pod, Pods};
use crate::rules::{Mode, Rule, Treatment};
use crate::survey::Findings;
use crate::{BACK_OFF, BackOff, Daemon, Service};
use pagefit_engine::{Event, Goal, HOLD_BACK, ServiceId, Settings, Start, WORTH_WATCHING};
use pagefit_linux::launch::TUNER;
use pagefit_linux::process::ProcDir;
use pagefit_linux::{Pid, cgroup, root};
use pagefit_runtime::status::LeftAlone;
use pagefit_runtime::{Journaling, MAX_MEMBERS, Tree};
use pagefit_sample::sampler::Source;
use pagefit_types::Bytes;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;
use tracing::{info, warn};

/// A service that uses less of a core is left alone.
const BUSY: f64 = 0.05;
/// So many may be on probation beyond the number that is kept.
const CHALLENGERS: usize = 2;
const MAX_BACKED_OFF: usize = 1024;
/// The status lists this many of the services that are left alone, the busiest first.
const MAX_LISTED: usize = 128;
/// A process up to this age starts from its plan.
const NEW: Duration = Duration::from_secs(30);

/// Whether `run`, `record` or `bench` started it. They have their own budgets and baselines.
fn is_under_pagefit(process: &ProcDir) -> bool {
    let mut line = process.stat().into_iter().chain(process.ancestors().map(|(_, stat)| stat));
    line.any(|stat| stat.name == "pagefit" || stat.name == TUNER)
}

fn pod_of(pods: Option<&Pods>, who: &Identity) -> Option<Pod> {
    pods?.get(&cgroup::pod(&who.cgroup)?)
}

fn treatment(config: &Config, pods: Option<&Pods>, who: &Identity) -> Treatment {
    // A cgroup outside this namespace has limits that cannot be read.
    if who.cgroup.starts_with("/..") {
        return Treatment::new(Mode::Ignore);
    }
    let is_pod = pods.is_some() && cgroup::pod(&who.cgroup).is_some();
    let wish = || pod_of(pods, who).map_or(Treatment::new(Mode::Ignore), |pod| pod.wish);
    config.treatment(who, is_pod.then(wish))
}

impl Daemon {
    pub(crate) fn workload_of(&self, who: &Identity) -> Option<String> {
        Some(pod_of(self.pods.as_ref(), who)?.workload)
    }

    pub(crate) fn treatment(&self, who: &Identity) -> Treatment {
        treatment(&self.config, self.pods.as_ref(), who)
    }

    /// Drops the processes that have ended, or changed their user, cgroup, program or rule. Returns
    /// whether any is left.
    pub(crate) fn drop_strangers(&mut self, id: ServiceId) -> bool {
        let is_alive =
            self.runtime.service(id).zip(self.services.get(&id)).is_some_and(|(service, own)| {
                service.retain(|dir| self.config.is_of(&own.identity, dir))
            });
        if !is_alive {
            self.runtime.send(Event::Woken(id));
        }
        is_alive
    }

    /// Gives the process back unless it is of a known service. A restarted one must not join what is
    /// left of its predecessor.
    fn join(&mut self, process: ProcDir, who: &Identity) -> Option<ProcDir> {
        let alike = self.services.iter().filter(|(_, s)| {
            (s.identity.file, s.identity.rule) == (who.file, who.rule) && s.identity.is_of(&process)
        });
        let Some(id) = Vec::from_iter(alike.map(|(&id, _)| id))
            .into_iter()
            .find(|&id| self.drop_strangers(id))
        else {
            return Some(process);
        };
        self.runtime.service(id)?.admit(process);
        self.runtime.send(Event::Woken(id));
        None
    }

    fn has_room_for(&self, who: &Identity) -> bool {
        let staying =
            self.services.keys().filter(|&&id| !self.runtime.status(id).is_leaving).count();
        staying < self.config.services + CHALLENGERS && !self.backed_off.contains_key(who)
    }

    pub(crate) fn back_off(&mut self, who: Identity, intervals: u32, why: String) {
        if self.backed_off.len() < MAX_BACKED_OFF {
            let wasted =
                self.survey.services().get(&who).map_or(Bytes::ZERO, |found| found.returnable);
            let until = self.runtime.now() + self.config.interval * intervals;
            self.backed_off.insert(who, BackOff { until, wasted, why });
        }
    }

    /// Finds each service's rule among new ones, by its eldest process.
    pub(crate) fn match_again(&mut self) {
        for (&id, Service { identity, .. }) in &mut self.services {
            let Some(service) = self.runtime.service(id) else { continue };
            let eldest = service
                .members()
                .min_by_key(|dir| dir.stat().map_or(Duration::MAX, |stat| stat.started));
            identity.rule =
                eldest.and_then(|dir| self.config.identify(dir)).and_then(|who| who.rule);
        }
        self.survey.forget(|_| true);
    }

    /// Why a busy service is not taken on, if so.
    fn refusal(&self, who: &Identity) -> Option<String> {
        if self.treatment(who).mode == Mode::Ignore {
            Some(match self.config.rule(who) {
                Some(rule) => format!("the rule at line {} ignores it", rule.line),
                None => {
                    "no rule or annotation selects it, and the settings ignore the others".into()
                }
            })
        } else if let Some(BackOff { until, why, .. }) = self.backed_off.get(who) {
            let minutes = until.saturating_sub(self.runtime.now()).as_secs().div_ceil(60);
            Some(format!("it is tried again within {minutes} min; {why}"))
        } else if self.services.values().any(|s| {
            s.identity.rule == who.rule && s.guard.as_ref().is_some_and(|g| g.result.is_none())
        }) {
            Some("it waits while its rule's guard measures another service".into())
        } else {
            let full = format!(
                "the daemon has its {} services; raise services in its settings",
                self.config.services
            );
            (!self.has_room_for(who)).then_some(full)
        }
    }

    fn adopt(&mut self, identity: Identity, members: Vec<ProcDir>, mode: Mode) -> Option<()> {
        // The eldest of its line is likely to last longest.
        let top = identity
            .line(members.first()?)
            .take_while(|dir| self.config.is_of(&identity, dir))
            .last()?;
        let workload = self.workload_of(&identity);
        let (label, plan_name) =
            (identity.label(workload.as_deref()), identity.plan_name(&top, workload.as_deref()));
        let journal =
            match (mode == Mode::Tune).then(|| self.journals.take_or_explain(&top)).transpose() {
                Ok(journal) => journal,
                Err(error) => {
                    warn!("{label}: {error}");
                    self.back_off(identity, BACK_OFF.0, error.to_string());
                    return None;
                }
            };
        let is_new = top.stat().is_some_and(|stat| stat.age() < NEW)
            && journal.as_ref().is_some_and(|j| j.entries().is_empty());
        let plan = plan_name.as_ref().filter(|_| is_new).and_then(|name| self.plans.load(name));
        let is_tuned = mode == Mode::Tune && self.treatment(&identity).mode == mode;
        let guard = self
            .config
            .rule(&identity)
            .and_then(Rule::guard)
            .filter(|_| is_tuned)
            .map(Guard::start);
        let (plan, limits) =
            (plan.filter(|_| guard.is_none()), self.limits(&identity, mode, guard.as_ref()));
        let (goal, doing) = match mode {
            Mode::Tune if limits.is_selected => (Goal::Tune, "tuning"),
            Mode::Tune => (Goal::Tune, "taking huge pages back from"),
            _ => (Goal::Observe, "observing"),
        };
        let (start, from) = if plan.is_some() {
            (Start::Restarted, ", from its plan")
        } else {
            (Start::Running, "")
        };
        info!("{label}: {doing} process {}{from}", top.pid);

        let journaling =
            journal.map(|top| Journaling { journals: self.journals.clone(), top: Rc::new(top) });
        // A guard judges by its own measure, and must be able to take everything back.
        let (own, hold_back, is_reversible) =
            (identity.clone(), guard.is_none().then_some(HOLD_BACK), guard.is_some());
        // The hardware sees no misses in huge pages, which would then seem to gain nothing.
        let tree = Tree::Admitted(Box::new(move |process| own.is_of(process)));
        let mut service = pagefit_runtime::Service::new(tree, Some(Source::Timer), journaling);
        [top].into_iter().chain(members).for_each(|process| service.admit(process));
        let code = self.treatment(&identity).code.filter(|_| goal == Goal::Tune);
        let id = self.runtime.add(
            service,
            Settings { plan, code, hold_back, is_reversible, ..Settings::new(goal, start, limits) },
        );
        self.services
            .insert(id, Service { identity, label, plan_name, mode, limits, guard, told: None });
        Some(())
    }

    /// Sorts processes into services, with their total load. Those of a known service join it.
    fn group(
        &mut self,
        processes: impl IntoIterator<Item = (Pid, f64)>,
    ) -> Vec<(Identity, (f64, Vec<Pid>))> {
        let mut groups: BTreeMap<Identity, (f64, Vec<Pid>)> = BTreeMap::new();
        for (pid, load) in processes {
            let open = (!self.runtime.has(pid)).then(|| ProcDir::open(root(), pid).ok()).flatten();
            let is_large =
                |process: &ProcDir| pagefit_runtime::tunable_size(process) >= WORTH_WATCHING;
            let Some(process) = open.filter(|p| is_large(p) && !is_under_pagefit(p)) else {
                continue;
            };
            let Some(who) = self.config.identify(&process) else { continue };
            if self.join(process, &who).is_some() {
                let group = groups.entry(who).or_default();
                group.0 += load;
                group.1.push(pid);
            }
        }
        let mut groups = Vec::from_iter(groups);
        groups.sort_by(|a, b| b.1.0.total_cmp(&a.1.0));
        groups
    }

    fn adopt_group(&mut self, who: Identity, pids: &[Pid], mode: Mode) {
        let open = pids.iter().take(MAX_MEMBERS).filter_map(|&pid| ProcDir::open(root(), pid).ok());
        let members = open.filter(|process| self.config.is_of(&who, process)).collect();
        self.adopt(who, members, mode);
    }

    /// Carries on with the processes that have huge pages in a journal, so that the budgets count
    /// them at once. Those that are no longer to be tuned give them back, unless `attach` made them.
    pub(crate) fn resume(&mut self) {
        let open = |pid: Pid| ProcDir::open(root(), pid).ok();
        let (mut pids, huge) = (self.journals.pids(), self.runtime.capabilities().thp.pages.huge);
        pids.retain(|&pid| {
            !self.runtime.has(pid)
                && open(pid).is_some_and(|p| self.journals.held(&p, huge).huge > Bytes::ZERO)
        });
        for (who, (_, mut pids)) in self.group(pids.into_iter().map(|pid| (pid, 0.0))) {
            let (treatment, is_backed_off) =
                (self.treatment(&who), self.backed_off.contains_key(&who));
            let is_selected = treatment.mode == Mode::Tune;
            pids.retain(|&pid| {
                is_selected || open(pid).is_some_and(|p| self.journals.is_marked(&p))
            });
            if !is_backed_off {
                self.adopt_group(who, &pids, Mode::Tune);
            }
        }
    }

    /// Takes on the services that waste more than their budget, and then the busy ones.
    pub(crate) fn admit(&mut self) {
        let now = self.runtime.now();
        let busy = self.discovery.sweep(now);
        let pids = (&self.discovery.pids()[..], &Vec::from_iter(busy.iter().map(|b| b.0))[..]);
        let may_read =
            |who: &_| treatment(&self.config, self.pods.as_ref(), who).mode != Mode::Ignore;
        self.survey.advance(pids, now, |process| self.config.identify(process).filter(may_read));
        let (mut wasteful, huge) =
            (self.survey.services(), self.runtime.capabilities().thp.pages.huge);
        wasteful.retain(|who, found| {
            let Treatment { mode, budget, splits_vms, .. } = self.treatment(who);
            let allowed = budget.of(found.size.saturating_sub(found.wasted)).max(huge);
            let is_guarded = self.config.rule(who).and_then(Rule::guard).is_some();
            mode == Mode::Tune
                && !is_guarded
                && found.returnable > allowed
                && (splits_vms || !found.runs_a_vm)
        });
        // What it was left with could not be taken back, but new waste may be.
        self.backed_off.retain(|who, BackOff { until, wasted, .. }| {
            now < *until && wasteful.get(who).is_none_or(|found| found.returnable <= *wasted * 2)
        });
        // Each huge page's worth of waste counts as the least load that is worth a look.
        let mut chosen = BTreeMap::from_iter(busy);
        for Findings { pids, returnable, .. } in wasteful.values() {
            let load = BUSY * returnable.share_of(huge) / pids.len() as f64;
            pids.iter().for_each(|&pid| *chosen.entry(pid).or_default() += load);
        }
        self.left_alone.clear();
        for (who, (_, mut pids)) in self.group(chosen).into_iter().filter(|group| group.1.0 >= BUSY)
        {
            pids.truncate(MAX_MEMBERS);
            match self.refusal(&who) {
                None => self.adopt_group(who.clone(), &pids, self.treatment(&who).mode),
                Some(reason) if self.left_alone.len() < MAX_LISTED => {
                    let name = who.label(self.workload_of(&who).as_deref());
                    self.left_alone.push(LeftAlone { name, pids, reason })
                }
                Some(_) => {}
            }
        }
    }

    /// Takes on the new processes that have a plan.
    pub(crate) fn admit_starting(&mut self) {
        for process in self.discovery.grown(self.runtime.now()) {
            let Some(who) = self.config.identify(&process).filter(|_| !is_under_pagefit(&process))
            else {
                continue;
            };
            let Some(process) = self.join(process, &who) else { continue };
            let is_wanted = self.has_room_for(&who) && self.treatment(&who).mode == Mode::Tune;
            let name =
                is_wanted.then(|| who.plan_name(&process, self.workload_of(&who).as_deref()));
            if name.flatten().is_some_and(|name| self.plans.has(&name)) {
                self.adopt(who, vec![process], Mode::Tune);
                self.expects_restart = Duration::ZERO;
            }
        }
    }
}
