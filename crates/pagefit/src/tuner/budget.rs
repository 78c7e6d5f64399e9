//! Keeps the budgets over the whole family.

use super::pace::Stopwatch;
use super::{Goal, Tuner};
use pagefit_core::journal::Entry;
use pagefit_core::policy::Allowance;
use pagefit_core::{Budget, Bytes};
use pagefit_linux::Process;
use pagefit_linux::maps::Mapping;
use std::collections::BTreeSet;
use std::time::Duration;

/// A tenth of a percentage stays unspent, since a peak is never known exactly.
pub(super) fn spendable(budget: Budget, own: Bytes) -> Bytes {
    budget.of(own.scale(0.9))
}

impl Tuner {
    /// The family's anonymous and shared memory, counting once what its processes share.
    pub(super) fn resident(&self) -> Bytes {
        let gained = self.members.values().map(|m| m.anonymous.saturating_sub(m.inherited)).sum();
        let shared = self.members.values().map(|m| m.shared).max().unwrap_or_default();
        self.members.values().map(|m| m.anonymous).fold(gained, Bytes::max) + shared
    }

    /// Whoever made them, counting once what a forked child may share with its parent.
    fn in_huge_pages(&self) -> Bytes {
        let gained = self.members.values().filter_map(|m| {
            Some(m.target.as_ref()?.found_huge.min(m.anonymous.saturating_sub(m.inherited)))
        });
        let found = self.targets().map(|target| target.found_huge).fold(gained.sum(), Bytes::max);
        found + self.targets().map(|target| target.promoted).sum()
    }

    pub(super) fn debt(&self) -> Bytes {
        let shared = self.commons.sharing.debts.values().copied();
        self.targets().map(|target| target.debt).chain(shared).sum()
    }

    /// How far the family is past `--huge-budget`, with the huge pages that it awaits.
    pub(super) fn huge_excess(&self) -> Bytes {
        let (Goal::Fit { huge_budget: Some(cap), .. }, None) = (&self.goal, self.mandate) else {
            return Bytes::ZERO;
        };
        self.in_huge_pages().saturating_sub(cap.of(self.resident().saturating_sub(self.debt())))
    }

    /// What the budgets leave, over the whole family.
    pub(super) fn allowance(&self) -> Allowance {
        if let Some(mandate) = &self.mandate {
            return self.granted(mandate);
        }
        let (budget, huge_budget) = match self.goal {
            Goal::Fit { budget, huge_budget, .. } => (budget, huge_budget),
            _ => (Budget::Fixed(Bytes::MAX), None),
        };
        let debt = self.debt();
        let can_repay = self.targets().next().is_some() && self.capabilities.split_frees;
        let own = self.resident().saturating_sub(debt);
        let budget = spendable(budget, own);
        let huge = huge_budget.map(|cap| cap.of(own).saturating_sub(self.in_huge_pages()));
        Allowance {
            budget,
            added: budget.saturating_sub(debt),
            excess: debt.saturating_sub(budget),
            slack: if can_repay {
                self.peak_resident.saturating_sub(self.resident() + budget)
            } else {
                Bytes::ZERO
            },
            huge,
        }
    }

    /// Gives the budget back what was added to shared memory that no member maps any more.
    pub(super) fn forgive(&mut self, now: Duration) {
        let holds = || self.commons.patron.bids() && self.held().huge > self.returnable();
        if !self.forgiving.is_due(now) || self.commons.sharing.debts.is_empty() && !holds() {
            return;
        }
        let watch = Stopwatch::start(now, self.family.is_service());
        let mappings = self.members.values().flat_map(|member| {
            member.folder.try_clone().and_then(Process::open).and_then(|p| p.mappings())
        });
        let mapped: BTreeSet<u64> =
            mappings.flatten().filter_map(|m| Mapping::segment(&m)).map(|s| s.id).collect();
        self.commons.sharing.debts.retain(|id, _| mapped.contains(id));
        if let Some(service) = &self.commons.service {
            _ = service.top.retain(
                |entry| !matches!(entry, Entry::Shared { segment, .. } if !mapped.contains(segment)),
            );
        }
        self.forgiving.done(watch.stop(self.start.elapsed()), Duration::from_secs(5), 2000);
    }
}
