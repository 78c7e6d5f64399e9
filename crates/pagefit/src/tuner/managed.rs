//! A tuner that the daemon runs beside others, within a share of the machine's budgets.

use super::budget::spendable;
use super::members::Member;
use super::pace::Stopwatch;
use super::service::PERIOD;
use super::{Family, Goal, Patron, Service, Target, Tuner};
use pagefit_core::division::{Bid, Share};
use pagefit_core::plan::Plan;
use pagefit_core::policy::Allowance;
use pagefit_core::{Budget, Bytes};
use pagefit_linux::Pid;
use pagefit_linux::process::Folder;
use std::collections::BTreeMap;
use std::time::Duration;

/// Further processes of one service are left alone.
pub const MAX_MEMBERS: usize = 256;
/// A start is over once nothing has grown for so long, or at the latest after the second.
const STARTED: Duration = Duration::from_secs(10);
const LONGEST_START: Duration = Duration::from_secs(600);
/// The stall limit until then, while a service has few requests to be late for.
const STARTING_STALL: Duration = Duration::from_millis(100);

/// What the daemon lets a tuner do.
#[derive(Clone, Copy)]
pub struct Mandate {
    /// It takes no more than the first, and gives back what it has beyond the second.
    pub most: Share,
    pub keep: Share,
    pub budget: Budget,
    pub huge_budget: Option<Budget>,
    pub stall_limit: Duration,
    pub cold_after: Duration,
}

impl Tuner {
    /// Without a `service` it only observes. With a `plan` it is brisk until the start is over.
    /// `belongs` is asked about each process once its memory is open.
    pub fn managed(
        belongs: impl Fn(&Folder) -> bool + 'static,
        service: Option<Service>,
        plan: Option<Plan>,
    ) -> Self {
        let family = Family::Chosen { belongs: Box::new(belongs), is_starting: plan.is_some() };
        let (budget, plan) = (Budget::Fixed(Bytes::ZERO), plan.map(Box::new));
        let code_threshold = Some(pagefit_core::code::Threshold::OFF);
        let tuner = Self::new(
            Goal::Fit { budget, huge_budget: Some(budget), plan, code_threshold },
            family,
        );
        let mut tuner = service.into_iter().fold(tuner, Self::with_service);
        tuner.commons.patron = Patron::Daemon;
        tuner
    }

    pub fn admit(&mut self, folder: Folder) {
        let now = self.start.elapsed();
        if self.members.len() < MAX_MEMBERS {
            self.members.entry(folder.pid).or_insert_with(|| Member::new(folder, now, now));
            (self.weighing.next, self.weighing_shared.next) = (now, now);
        }
    }

    pub fn pids(&self) -> impl Iterator<Item = Pid> {
        self.members.keys().copied()
    }

    pub fn has_ended(&self) -> bool {
        let Family::Chosen { belongs, .. } = &self.family else { return false };
        !self.members.values().any(|member| belongs(&member.folder))
    }

    /// Lets every process go, as no longer the daemon's.
    pub fn release(self) {
        for Member { folder, .. } in self.members.values() {
            self.commons.service.iter().for_each(|service| service.journals.unmark(folder));
        }
    }

    /// Drops the processes that have ended, or changed their user, cgroup or program.
    pub fn drop_strangers(&mut self) {
        let Family::Chosen { belongs, .. } = &self.family else { return };
        let (own, strangers): (BTreeMap<_, _>, _) =
            std::mem::take(&mut self.members).into_iter().partition(|(_, m)| belongs(&m.folder));
        self.members = own;
        strangers.into_values().for_each(|mut member| self.retire(&mut member));
    }

    pub fn is_starting(&self) -> bool {
        matches!(self.family, Family::Chosen { is_starting: true, .. })
    }

    /// For how long it has not grown by a tenth.
    pub fn steady_for(&self) -> Duration {
        self.start.elapsed().saturating_sub(self.grown.0)
    }

    fn end_start(&mut self, now: Duration) {
        if self.resident() > self.grown.1.scale(1.1) {
            self.grown = (now, self.resident());
        }
        if let (Family::Chosen { is_starting, .. }, Goal::Fit { plan, .. }) =
            (&mut self.family, &mut self.goal)
            && *is_starting
            && now > LONGEST_START.min(self.grown.0 + STARTED)
        {
            (*is_starting, *plan) = (false, None);
            self.members.values_mut().flat_map(|m| &mut m.target).for_each(Target::settle);
        }
    }

    /// What it could give back.
    pub fn returnable(&self) -> Bytes {
        self.targets().map(|target| target.returnable).sum()
    }

    /// What counts against the machine's budgets. Huge pages that others made do not.
    pub fn held(&self) -> Share {
        let shared = self.commons.service.as_ref().map_or(0, |s| s.top.shared_blocks());
        let huge = self.returnable() + self.capabilities.thp.pages.huge * shared as u64;
        Share { added: self.debt(), huge }
    }

    /// The service's own budgets.
    pub fn cap(&self, mandate: &Mandate) -> Share {
        let own = self.resident().saturating_sub(self.debt());
        let huge = mandate.huge_budget.map_or(Bytes::MAX, |cap| cap.of(own));
        Share { added: spendable(mandate.budget, own), huge }
    }

    pub(super) fn granted(&self, mandate: &Mandate) -> Allowance {
        let (cap, held) = (self.cap(mandate), self.held());
        let left = mandate.most.least(cap).saturating_sub(held);
        Allowance {
            budget: cap.added,
            added: left.added,
            excess: held.added.saturating_sub(mandate.keep.added.min(cap.added)),
            slack: Bytes::ZERO,
            huge: Some(left.huge),
        }
    }

    pub fn bids(&self) -> Vec<Bid> {
        self.targets().flat_map(|target| target.space().bids(self.start.elapsed())).collect()
    }

    /// Returns whether there may be more to give back.
    fn give_back(&mut self, mandate: &Mandate) -> bool {
        let keep = mandate.keep.huge.min(self.cap(mandate).huge);
        let (excess, began) = (self.held().huge.saturating_sub(keep), self.start.elapsed());
        let Some(Service { throttle, .. }) = &mut self.commons.service else { return false };
        if began < throttle.next {
            return excess > Bytes::ZERO;
        }
        if excess == Bytes::ZERO && !self.returning.is_due(began) {
            return false;
        }
        let watch = Stopwatch::start(began, true);
        let mut targets = self.members.values_mut().flat_map(|member| &mut member.target);
        let tried = targets.any(|target| target.give_back(excess, mandate.cold_after));
        if tried {
            throttle.done(began, self.start.elapsed());
        } else {
            self.returning.done(watch.stop(self.start.elapsed()), mandate.cold_after / 16, 1000);
        }
        tried
    }

    /// Does what is due, and returns how long to sleep.
    pub fn step(&mut self, mandate: Mandate) -> Duration {
        self.mandate = Some(mandate);
        self.end_start(self.start.elapsed());
        let limit = if self.is_starting() { STARTING_STALL } else { mandate.stall_limit };
        if let Some(service) = &mut self.commons.service {
            service.throttle.limit = limit;
            self.members.values_mut().flat_map(|m| &mut m.target).for_each(|t| t.set_batch(limit));
        }
        let is_returning = self.give_back(&mandate);
        let sleep = self.tick();
        self.outcomes.clear();
        if is_returning { sleep.min(PERIOD / 2) } else { sleep }
    }

    fn largest(&self) -> Option<&Target> {
        self.targets().max_by_key(|target| (target.promoted, target.peak()))
    }

    /// Whether its largest process waits for memory as much as it did without huge pages.
    pub fn is_no_better(&self) -> bool {
        self.largest().is_some_and(Target::is_no_better)
    }

    /// Why a process of it cannot be tuned.
    pub fn obstacle(&self) -> Option<&str> {
        let outcomes = self.members.values().filter_map(Member::outcome);
        outcomes.filter_map(|outcome| outcome.obstacle.as_deref()).next()
    }

    /// The huge pages of its largest process, for the next start.
    pub fn as_plan(&self) -> Option<Plan> {
        let (target, tlb) = (self.largest()?, self.capabilities.tlb);
        let (regions, translations) = target.space().as_planned(&target.outcome().program);
        Some(Plan::of_tuning(tlb, target.space().pages(), regions, translations))
    }
}
