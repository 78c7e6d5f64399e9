//! Finds the processes that the settings select, and makes services of them.

use crate::config::{Config, Mode, Treatment};
use crate::identity::Identity;
use crate::pods::{Pod, Pods};
use crate::survey::Findings;
use crate::{BACK_OFF, Daemon, Service};
use pagefit_engine::{Event, Goal, HOLD_BACK, ServiceId, Settings, Start, WORTH_WATCHING};
use pagefit_linux::launch::TUNER;
use pagefit_linux::process::ProcDir;
use pagefit_linux::{Pid, cgroup, root};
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
/// A process up to this age starts from its plan.
const NEW: Duration = Duration::from_secs(30);

/// The eldest of a process's line that is the same service, which is likely to last longest.
fn eldest(who: &Identity, process: &ProcDir) -> Option<ProcDir> {
    let parent = |child: &ProcDir| {
        ProcDir::open(root(), child.stat()?.parent).ok().filter(|parent| who.is_of(parent))
    };
    std::iter::successors(process.try_clone().ok(), parent).take(16).last()
}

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

    /// Returns whether any of its processes is left.
    pub(crate) fn drop_strangers(&mut self, id: ServiceId) -> bool {
        let is_alive = self.runtime.service(id).is_some_and(|service| service.drop_strangers());
        if !is_alive {
            self.runtime.send(Event::Woken(id));
        }
        is_alive
    }

    /// Gives the process back unless it is of a known service. A restarted one must not join what is
    /// left of its predecessor.
    fn join(&mut self, process: ProcDir, who: &Identity) -> Option<ProcDir> {
        let alike = self
            .services
            .iter()
            .filter(|(_, s)| s.identity.file == who.file && s.identity.is_of(&process));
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

    pub(crate) fn back_off(&mut self, who: Identity, intervals: u32) {
        if self.backed_off.len() < MAX_BACKED_OFF {
            let wasted =
                self.survey.services().get(&who).map_or(Bytes::ZERO, |found| found.returnable);
            self.backed_off
                .insert(who, (self.runtime.now() + self.config.interval * intervals, wasted));
        }
    }

    fn adopt(&mut self, identity: Identity, members: Vec<ProcDir>, mode: Mode) -> Option<()> {
        let (top, workload) = (eldest(&identity, members.first()?)?, self.workload_of(&identity));
        let (label, plan_name) =
            (identity.label(workload.as_deref()), identity.plan_name(&top, workload.as_deref()));
        let journal =
            match (mode == Mode::Tune).then(|| self.journals.take_or_explain(&top)).transpose() {
                Ok(journal) => journal,
                Err(error) => {
                    warn!("{label}: {error}");
                    self.back_off(identity, BACK_OFF.0);
                    return None;
                }
            };
        let is_new = top.stat().is_some_and(|stat| stat.age() < NEW)
            && journal.as_ref().is_some_and(|j| j.entries().is_empty());
        let plan = plan_name.as_ref().filter(|_| is_new).and_then(|name| self.plans.load(name));
        let limits = self.limits(&identity, mode);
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
        let (own, hold_back) = (identity.clone(), Some(HOLD_BACK));
        // The hardware sees no misses in huge pages, which would then seem to gain nothing.
        let tree = Tree::Admitted(Box::new(move |process| own.is_of(process)));
        let mut service = pagefit_runtime::Service::new(tree, Some(Source::Timer), journaling);
        [top].into_iter().chain(members).for_each(|process| service.admit(process));
        let code = self.treatment(&identity).code.filter(|_| goal == Goal::Tune);
        let id = self
            .runtime
            .add(service, Settings { plan, code, hold_back, ..Settings::new(goal, start, limits) });
        self.services.insert(id, Service { identity, label, plan_name, mode, limits, told: None });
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
            let is_large = |process: &ProcDir| {
                process.anonymous().is_ok_and(|own| own + process.shared() >= WORTH_WATCHING)
            };
            let Some(process) = open.filter(|p| is_large(p) && !is_under_pagefit(p)) else {
                continue;
            };
            let Some(who) = Identity::of(&process) else { continue };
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
        let members = open.filter(|process| who.is_of(process)).collect();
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
        self.survey.advance(pids, now, may_read);
        let (mut wasteful, huge) =
            (self.survey.services(), self.runtime.capabilities().thp.pages.huge);
        wasteful.retain(|who, found| {
            let Treatment { mode, budget, splits_vms, .. } = self.treatment(who);
            let allowed = budget.of(found.size.saturating_sub(found.wasted)).max(huge);
            mode == Mode::Tune && found.returnable > allowed && (splits_vms || !found.runs_a_vm)
        });
        // What it was left with could not be taken back, but new waste may be.
        self.backed_off.retain(|who, (until, kept)| {
            now < *until && wasteful.get(who).is_none_or(|found| found.returnable <= *kept * 2)
        });
        // Each huge page's worth of waste counts as the least load that is worth a look.
        let mut chosen = BTreeMap::from_iter(busy);
        for Findings { pids, returnable, .. } in wasteful.values() {
            let load = BUSY * returnable.share_of(huge) / pids.len() as f64;
            pids.iter().for_each(|&pid| *chosen.entry(pid).or_default() += load);
        }
        for (who, (load, pids)) in self.group(chosen) {
            let treatment = self.treatment(&who);
            if load >= BUSY && self.has_room_for(&who) && treatment.mode != Mode::Ignore {
                self.adopt_group(who, &pids, treatment.mode);
            }
        }
    }

    /// Takes on the new processes that have a plan.
    pub(crate) fn admit_starting(&mut self) {
        for process in self.discovery.grown(self.runtime.now()) {
            let Some(who) = Identity::of(&process).filter(|_| !is_under_pagefit(&process)) else {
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
