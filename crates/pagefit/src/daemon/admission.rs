//! Decides which processes become services in the daemon's care, and when they leave it.

use super::config::{Mode, Treatment};
use super::identity::Identity;
use super::ward::{Parting, Ward};
use super::{Daemon, pods::Pod};
use crate::output::note;
use crate::tuner::{MAX_MEMBERS, Service, Throttle, Tuner, WORTH_WATCHING, root};
use pagefit_core::Bytes;
use pagefit_linux::launch::TUNER;
use pagefit_linux::process::Folder;
use pagefit_linux::{Pid, cgroup};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

/// A service that uses less of a core is left alone.
const BUSY: f64 = 0.05;
/// So many may be on trial beyond the number that is kept.
const CHALLENGERS: usize = 2;
/// One that was given up is tried again after this many intervals.
const REST: u32 = 60;
const LONG_REST: u32 = 720;
const MAX_RESTING: usize = 1024;
/// A process up to this age starts from its plan.
const NEW: Duration = Duration::from_secs(30);
/// After a service with a plan has ended, its successor is looked for closely for this long.
const VIGIL: Duration = Duration::from_secs(10);

/// The eldest of a process's line that is the same service, which is likely to last longest.
fn eldest(who: &Identity, process: &Folder) -> Option<Folder> {
    let parent = |child: &Folder| {
        Folder::open(root(), child.stat()?.parent).ok().filter(|parent| who.is_of(parent))
    };
    std::iter::successors(process.try_clone().ok(), parent).take(16).last()
}

/// Whether `run`, `record` or `bench` started it. They have their own budgets and baselines.
fn is_under_pagefit(process: &Folder) -> bool {
    let mut line = process.stat().into_iter().chain(process.ancestors().map(|(_, stat)| stat));
    line.any(|stat| stat.name == "pagefit" || stat.name == TUNER)
}

impl Daemon {
    fn pod_of(&self, who: &Identity) -> Option<Pod> {
        self.pods.as_ref()?.get(&cgroup::pod(&who.cgroup)?)
    }

    fn treatment(&self, who: &Identity) -> Treatment {
        // A cgroup outside this namespace has limits that cannot be read.
        if who.cgroup.starts_with("/..") {
            return Treatment::new(Mode::Ignore);
        }
        let is_pod = self.pods.is_some() && cgroup::pod(&who.cgroup).is_some();
        let wish = || self.pod_of(who).map_or(Treatment::new(Mode::Ignore), |pod| pod.wish);
        self.config.treatment(who, is_pod.then(wish))
    }

    /// A restarted service must not join what is left of its predecessor.
    fn ward_of(&mut self, process: &Folder, who: &Identity) -> Option<&mut Ward> {
        let is_like = |w: &&mut Ward| w.identity.file == who.file && w.identity.is_of(process);
        self.wards
            .iter_mut()
            .filter(is_like)
            .filter(|ward| ward.tuner.has_ended())
            .for_each(|ward| ward.tuner.drop_strangers());
        self.dismiss();
        self.wards.iter_mut().find(is_like)
    }

    fn is_cared_for(&self, pid: Pid) -> bool {
        self.wards.iter().any(|ward| ward.tuner.pids().any(|own| own == pid))
    }

    fn has_room_for(&self, who: &Identity) -> bool {
        let staying = self.wards.iter().filter(|ward| ward.parting.is_none()).count();
        staying < self.config.services + CHALLENGERS && !self.resting.contains_key(who)
    }

    fn rest(&mut self, who: Identity, intervals: u32) {
        if self.resting.len() < MAX_RESTING {
            self.resting.insert(who, self.now() + self.config.interval * intervals);
        }
    }

    /// The first step counts what an earlier pagefit left there, and takes nothing.
    fn adopt(&mut self, who: Identity, members: Vec<Folder>, treatment: Treatment) -> Option<()> {
        let (top, pod) = (eldest(&who, members.first()?)?, self.pod_of(&who));
        let (label, plan_name) = (who.label(pod.as_ref()), who.plan_name(&top, pod.as_ref()));
        let tunes = treatment.mode == Mode::Tune;
        let service = match tunes.then(|| self.journals.take_or_explain(&top)).transpose() {
            Ok(journal) => journal.map(|journal| Service {
                throttle: Throttle::new(self.config.stall_limit),
                journals: self.journals.clone(),
                top: Rc::new(journal),
            }),
            Err(error) => {
                note(&format!("warning: {label}: {error}"));
                self.rest(who, REST);
                return None;
            }
        };
        let is_new = top.stat().is_some_and(|stat| stat.age() < NEW)
            && service.as_ref().is_some_and(|service| service.top.entries().is_empty());
        let plan = plan_name.as_ref().filter(|_| is_new).and_then(|name| self.plans.load(name));
        let is_selected = self.treatment(&who).mode == Mode::Tune;
        let doing = if is_selected {
            "tuning"
        } else if tunes {
            "taking huge pages back from"
        } else {
            "observing"
        };
        let from = if plan.is_some() { ", from its plan" } else { "" };
        note(&format!("{label}: {doing} process {}{from}", top.pid));
        // A start that is short of room should not spoil a good plan.
        let (own, remembered) =
            (who.clone(), plan.as_ref().map_or(Bytes::ZERO, |p| p.bytes.scale(0.5)));
        let mut tuner = Tuner::managed(move |process| own.is_of(process), service, plan);
        [top].into_iter().chain(members).for_each(|process| tuner.admit(process));
        let mut ward = Ward::new(who, (label, plan_name), treatment, tuner, self.now());
        ward.remembered = remembered;
        ward.step(&self.config, Default::default());
        ward.parting = (tunes && !is_selected).then_some(Parting::Deselected);
        self.wards.push(ward);
        Some(())
    }

    /// Sorts processes into services, with their total load. Those of a ward join it.
    fn group(
        &mut self,
        processes: impl IntoIterator<Item = (Pid, f64)>,
    ) -> Vec<(Identity, (f64, Vec<Pid>))> {
        let mut groups: BTreeMap<Identity, (f64, Vec<Pid>)> = BTreeMap::new();
        for (pid, load) in processes {
            let open = (!self.is_cared_for(pid)).then(|| Folder::open(root(), pid).ok()).flatten();
            let is_large = |process: &Folder| {
                process.anonymous().is_ok_and(|own| own + process.shared() >= WORTH_WATCHING)
            };
            let Some(process) = open.filter(|p| is_large(p) && !is_under_pagefit(p)) else {
                continue;
            };
            let Some(who) = Identity::of(&process) else { continue };
            match self.ward_of(&process, &who) {
                Some(ward) => ward.tuner.admit(process),
                None => {
                    let group = groups.entry(who).or_default();
                    group.0 += load;
                    group.1.push(pid);
                }
            }
        }
        let mut groups = Vec::from_iter(groups);
        groups.sort_by(|a, b| b.1.0.total_cmp(&a.1.0));
        groups
    }

    fn adopt_group(&mut self, who: Identity, pids: &[Pid], treatment: Treatment) {
        let open = pids.iter().take(MAX_MEMBERS).filter_map(|&pid| Folder::open(root(), pid).ok());
        let members = open.filter(|process| who.is_of(process)).collect();
        self.adopt(who, members, treatment);
    }

    /// Carries on with the processes that have huge pages in a journal, so that the budgets count
    /// them at once. Those that are no longer to be tuned give them back, unless `attach` made them.
    pub(super) fn resume(&mut self) {
        let open = |pid: Pid| Folder::open(root(), pid).ok();
        let mut pids = self.journals.pids();
        pids.retain(|&pid| {
            !self.is_cared_for(pid) && open(pid).is_some_and(|p| self.journals.has_pages(&p))
        });
        for (who, (_, mut pids)) in self.group(pids.into_iter().map(|pid| (pid, 0.0))) {
            let (treatment, is_resting) = (self.treatment(&who), self.resting.contains_key(&who));
            let is_selected = treatment.mode == Mode::Tune;
            pids.retain(|&pid| {
                is_selected || open(pid).is_some_and(|p| self.journals.is_marked(&p))
            });
            if !is_resting {
                self.adopt_group(who, &pids, Treatment { mode: Mode::Tune, ..treatment });
            }
        }
    }

    pub(super) fn admit_busy(&mut self) {
        let now = self.now();
        self.resting.retain(|_, until| now < *until);
        let busy = self.census.sweep(now);
        for (who, (load, pids)) in self.group(busy) {
            let treatment = self.treatment(&who);
            if load >= BUSY && self.has_room_for(&who) && treatment.mode != Mode::Ignore {
                self.adopt_group(who, &pids, treatment);
            }
        }
    }

    /// Takes on the new processes that have a plan. Returns whether there were any.
    pub(super) fn admit_starting(&mut self) -> bool {
        let mut any = false;
        for process in self.census.grown(self.now()) {
            let Some(who) = Identity::of(&process).filter(|_| !is_under_pagefit(&process)) else {
                continue;
            };
            if let Some(ward) = self.ward_of(&process, &who) {
                ward.tuner.admit(process);
                continue;
            }
            let treatment = self.treatment(&who);
            let is_wanted = self.has_room_for(&who) && treatment.mode == Mode::Tune;
            let name = is_wanted.then(|| who.plan_name(&process, self.pod_of(&who).as_ref()));
            if name.flatten().is_some_and(|name| self.plans.has(&name)) {
                any |= self.adopt(who, vec![process], treatment).is_some();
            }
        }
        any
    }

    /// Marks the services that are to give everything back.
    pub(super) fn judge(&mut self) {
        for i in 0..self.wards.len() {
            let treatment = self.treatment(&self.wards[i].identity);
            let ward = &mut self.wards[i];
            ward.tuner.drop_strangers();
            let before = ward.parting;
            if treatment.mode != ward.treatment.mode {
                ward.parting = Some(Parting::Deselected);
            } else if ward.parting.is_none_or(|why| why == Parting::Deselected || ward.is_stuck()) {
                ward.treatment = treatment;
                ward.parting = ward.judge().filter(|_| !ward.is_on_trial(&self.config));
            }
            if let (None, Some(why), Bytes(1..)) = (before, ward.parting, ward.held.huge) {
                note(&format!(
                    "{}: giving back {}, since {}",
                    ward.label,
                    ward.held.huge,
                    why.describe()
                ));
            }
        }
        let is_settled = |w: &&mut Ward| w.parting.is_none() && !w.is_on_trial(&self.config);
        let mut settled: Vec<&mut Ward> = self.wards.iter_mut().filter(is_settled).collect();
        let only_observes = |ward: &Ward| ward.treatment.mode == Mode::Observe;
        settled.sort_by(|a, b| {
            only_observes(a).cmp(&only_observes(b)).then(b.worth.total_cmp(&a.worth))
        });
        for ward in settled.into_iter().skip(self.config.services) {
            ward.parting = Some(Parting::Outbid);
        }
    }

    /// Lets go of the services that have ended, or have given everything back.
    pub(super) fn dismiss(&mut self) {
        while let Some(i) = self.wards.iter().position(Ward::is_done) {
            let Ward { identity, label, plan_name, parting, tuner, .. } = self.wards.swap_remove(i);
            let parting = parting.filter(|_| tuner.pids().next().is_some());
            note(&format!(
                "{label}: left, since {}",
                parting.map_or("it has ended", Parting::describe)
            ));
            tuner.release();
            match parting {
                None if plan_name.as_ref().is_some_and(|name| self.plans.has(name)) => {
                    self.vigil = self.now() + VIGIL
                }
                None | Some(Parting::Deselected) => {}
                Some(Parting::NoBetter) => {
                    plan_name.inspect(|name| self.plans.forget(name));
                    self.rest(identity, LONG_REST);
                }
                Some(Parting::NothingToGain | Parting::Obstructed | Parting::Outbid) => {
                    self.rest(identity, REST)
                }
            }
        }
    }
}
