//! Finds the family's processes, weighs them, and starts and ends their targets.

use super::churn::is_brief;
use super::pace::Stopwatch;
use super::target::Target;
use super::{
    CHURN_SLEEP, Changer, Family, Goal, Journaling, Outcome, Patron, SERVICE_SLEEP, SETTLE, Tuner,
    WORTH_WATCHING, root,
};
use pagefit_core::Bytes;
use pagefit_linux::backend::Starter;
use pagefit_linux::launch::TUNER;
use pagefit_linux::process::{self, Folder};
use pagefit_linux::remote::RemoteError;
use pagefit_linux::{Pid, Process};
use std::fs::File;
use std::io::ErrorKind;
use std::time::Duration;

/// Shared memory is weighed this often, since that costs more.
const WEIGH_SHARED: Duration = Duration::from_millis(500);
const NESTED: &str = "it is left to the inner pagefit that started it";
/// The summary keeps the largest this many processes.
const MAX_OUTCOMES: usize = 256;

pub struct Member {
    pub folder: Folder,
    pub anonymous: Bytes,
    pub shared: Bytes,
    /// What it may share with its parent: at most its least size since it was first seen.
    pub inherited: Bytes,
    /// When to try next to make it a target.
    next_try: Duration,
    met: Duration,
    /// Whether it is left alone while it is brief. That is decided when it is first worth watching.
    is_spared: Option<bool>,
    pub target: Option<Target>,
    denied: Option<Outcome>,
    /// Under `run`. A service's journal holds its claim.
    claim: Option<File>,
}

impl Member {
    pub fn new(folder: Folder, met: Duration, next_try: Duration) -> Self {
        Self {
            folder,
            anonymous: Bytes::ZERO,
            shared: Bytes::ZERO,
            inherited: Bytes::MAX,
            next_try,
            met,
            is_spared: None,
            target: None,
            denied: None,
            claim: None,
        }
    }

    pub fn outcome(&self) -> Option<&Outcome> {
        self.target.as_ref().map(Target::outcome).or(self.denied.as_ref())
    }
}

impl Tuner {
    /// Looks for new processes and threads, if the machine has started any.
    pub(super) fn take_census(&mut self, now: Duration) {
        if !self.census.is_due(now) {
            return;
        }
        let watch = Stopwatch::start(now, self.family.is_service());
        let newest = process::newest_pid(root());
        if newest.is_none() || newest != self.newest_pid || self.members.is_empty() {
            self.newest_pid = newest;
            let found = match &self.family {
                Family::Launched(job) => job.processes(),
                Family::Only(all) => all.iter().flat_map(Folder::try_clone).collect(),
                Family::Chosen { .. } => {
                    self.members.values().flat_map(|member| member.folder.try_clone()).collect()
                }
                Family::Of(top) if top.stat().is_none() => Vec::new(),
                Family::Of(top) => process::descendants(root(), top.pid)
                    .into_iter()
                    .chain(top.try_clone())
                    .collect(),
            };
            for folder in found.into_iter().filter(|folder| folder.pid != Pid::this()) {
                // What was running before the tuner has long since settled.
                let is_old = self.weighed.is_zero() && !matches!(self.family, Family::Launched(_));
                let (pid, next_try) = (folder.pid, if is_old { now } else { now + SETTLE });
                self.members
                    .entry(pid)
                    .or_insert(Member::new(folder, now, next_try))
                    .target
                    .iter_mut()
                    .for_each(Target::refresh_threads);
            }
        }
        let (least, ratio) = match self.family.is_service() {
            true => (SERVICE_SLEEP / 2, 1000),
            false if self.churn.is_on() => (CHURN_SLEEP / 2, 50),
            false => (SETTLE, 50),
        };
        self.census.done(watch.stop(self.start.elapsed()), least, ratio);
    }

    /// Workers that were forked before the tuner came have had time to fill memory of their own.
    fn divide_inherited(&mut self) {
        let are_several = self.members.len() > 1;
        for Member { folder, inherited, .. } in self.members.values_mut().filter(|_| are_several) {
            if let Some(size) = folder.anonymous().ok().filter(|&size| size >= WORTH_WATCHING) {
                *inherited = size.saturating_sub(folder.proportional().unwrap_or_default());
            }
        }
    }

    /// Reads each member's size, and starts or ends its target. Returns how much they grew.
    pub(super) fn weigh_members(&mut self, now: Duration) -> Bytes {
        let (mut growth, mut ended) = (Bytes::ZERO, false);
        let is_service = self.family.is_service();
        if is_service && self.weighed.is_zero() && !matches!(self.family, Family::Only(_)) {
            self.divide_inherited();
        }
        let watch = Stopwatch::start(self.start.elapsed(), is_service);
        let with_shared = self.weighing_shared.is_due(now);
        // A cap on huge pages must count every process.
        let may_spare =
            matches!(self.goal, Goal::Fit { plan: None, huge_budget: None, .. }) && !is_service;
        for (pid, mut member) in std::mem::take(&mut self.members) {
            let size = member.folder.anonymous();
            if size.is_err() || member.target.as_ref().is_some_and(|t| !t.is_current()) {
                if let (Some(outcome), Some(false)) = (member.outcome(), member.is_spared) {
                    self.churn.observe(may_spare && is_brief(now - member.met, outcome.resident));
                }
                self.retire(&mut member);
                (member.next_try, ended) = (now + SETTLE, true);
            }
            let Ok(size) = size else { continue };
            member.denied.iter_mut().for_each(|denied| denied.resident = denied.resident.max(size));
            member.inherited = member.inherited.min(size);
            let grown = size.saturating_sub(std::mem::replace(&mut member.anonymous, size));
            // Such as a build's compilers. Only their code could gain from being watched while brief.
            let is_job = may_spare
                && self.goal.is_only_for_data()
                && matches!(&self.family, Family::Launched(job) if job.helper(pid).is_none());
            if member.target.is_some() || !(is_job || self.churn.is_on()) {
                growth += grown;
            }
            if with_shared {
                member.shared = member.folder.shared();
            }
            // A recording must be able to say that the time goes to mapped files.
            let has_files = || {
                with_shared
                    && matches!(self.goal, Goal::Record(_))
                    && member.folder.resident() >= WORTH_WATCHING * 4
            };
            if member.target.is_none()
                && (size + member.shared >= WORTH_WATCHING || has_files())
                && now >= member.next_try
                && !(*member.is_spared.get_or_insert_with(|| is_job || self.churn.spares_next())
                    && is_brief(now - member.met, size + member.shared))
            {
                member.next_try = now + Duration::from_secs(1);
                if member.is_spared == Some(true) {
                    self.churn.observe(false);
                }
                match self.claim(&mut member).and_then(|()| self.target(&member.folder)) {
                    Ok(target) => (member.target, member.denied) = (Some(target), None),
                    Err(Some(why)) => {
                        member.denied = Some(Outcome::skipped(&member.folder, size, &why))
                    }
                    Err(None) => {}
                }
            }
            self.members.insert(pid, member);
        }
        let targets = self.members.values_mut().filter_map(|member| member.target.as_mut());
        targets.filter(|_| ended).for_each(Target::reconsider);
        self.peak_resident = self.peak_resident.max(self.resident());
        let chore = watch.stop(self.start.elapsed());
        if with_shared {
            self.weighing_shared.done(chore, WEIGH_SHARED, if is_service { 1000 } else { 0 });
        }
        if is_service {
            self.weighing.done(chore, SERVICE_SLEEP / 4, 200);
        }
        growth
    }

    /// One tuner has each address space, or each would spend the whole budget. Of nested runs,
    /// that is the innermost.
    fn claim(&self, member: &mut Member) -> Result<(), Option<String>> {
        let is_run =
            matches!(self.family, Family::Launched(_)) && !matches!(self.goal, Goal::Record(_));
        if self.capabilities.inspect && member.folder.borrows_memory() {
            return Err(None);
        } else if is_run && member.claim.is_none() {
            let nearest = member.folder.ancestors().find(|(_, stat)| stat.name == TUNER);
            if nearest.is_some_and(|(tuner, _)| tuner != Pid::this()) {
                return Err(Some(NESTED.into()));
            }
            member.claim =
                member.folder.claim().map_err(|_| Some(crate::journal::ATTACHED.to_owned()))?;
        }
        Ok(())
    }

    /// Whether anything could come of watching a process that has no helper.
    fn has_use_without_a_helper(&self) -> bool {
        let capabilities = &self.capabilities;
        !self.goal.is_only_for_data()
            || capabilities.acts_from_outside()
            || capabilities.may_pause
            || capabilities.hints
    }

    /// Fails with the reason, unless the process has merely ended.
    fn target(&self, folder: &Folder) -> Result<Target, Option<String>> {
        let process = folder.try_clone().and_then(Process::open).map_err(|error| {
            let closed = "its memory is closed to you: it is setuid, undumpable or another user's";
            (error.kind() == ErrorKind::PermissionDenied).then(|| closed.to_owned())
        })?;
        // It may have become another program since it was admitted.
        if matches!(&self.family, Family::Chosen { belongs, .. } if !belongs(folder)) {
            return Err(None);
        }
        let starter = match &self.family {
            Family::Launched(job) => Starter::Pagefit(job.helper(folder.pid)),
            _ => Starter::Other,
        };
        if matches!(starter, Starter::Pagefit(None)) && !self.has_use_without_a_helper() {
            return Err(Some(RemoteError::NoHelper.to_string()));
        }
        let patron = self.commons.patron;
        let mut changer = Changer::new(process, &self.capabilities, starter, self.start);
        if let Some(service) = &self.commons.service {
            let own = service.journal(folder).map_err(|error| match error.kind() {
                ErrorKind::NotFound => None,
                ErrorKind::WouldBlock => Some(crate::journal::ATTACHED.to_owned()),
                _ => Some(format!("cannot use its journal: {error}")),
            })?;
            if patron == Patron::Daemon {
                service.journals.mark(folder);
            }
            changer.keep(Journaling { own, family: service.top.clone() });
            changer.batch = service.throttle.limit;
            changer.space.head_start = folder.stat().map(|stat| stat.age()).unwrap_or_default();
        }
        (changer.patron, changer.space.is_rationed) = (patron, patron.bids());
        if matches!(self.goal, Goal::Fit { .. }) && patron.gives_orders_that_last() {
            changer.start_hinting(&self.capabilities);
        }
        Ok(Target::new(changer, self.family.is_service()))
    }

    pub(super) fn retire(&mut self, member: &mut Member) {
        self.has_spared |= member.is_spared == Some(true);
        self.outcomes.extend(member.denied.take());
        if let Some(target) = member.target.take() {
            self.commons.sharing.release(member.folder.pid);
            let (outcome, (regions, code)) = target.finish(&self.goal);
            self.outcomes.push(outcome);
            self.regions.extend(regions);
            self.code.extend(code);
        }
        self.outcomes.sort_by_key(|outcome| std::cmp::Reverse(outcome.resident));
        self.outcomes.truncate(MAX_OUTCOMES);
    }
}
