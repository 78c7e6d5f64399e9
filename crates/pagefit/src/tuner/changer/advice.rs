//! Gives sticky advice, and takes huge pages back.

use super::{BATCH, Changer, announce, is_forked, split};
use pagefit_core::journal::Entry;
use pagefit_core::policy::{Advice, Allowance, Reason, Space};
use pagefit_core::{Bytes, Range};
use pagefit_linux::Capabilities;
use std::time::{Duration, Instant};

impl Changer {
    pub(super) fn advise(&mut self, mapping: Range, advice: Advice) {
        let entry = Entry::Advised(mapping, advice);
        if !self.rest.is_due(self.now())
            || !announce(self.journals.as_ref(), entry, &mut self.outcome)
        {
            return;
        }
        let result = self.backend.batch(&self.process).advise(mapping, advice);
        match result {
            Ok(true) => {
                self.space
                    .area_at_mut(mapping.start)
                    .into_iter()
                    .for_each(|area| area.advice = Some(advice));
                self.outcome.note_advice(mapping, advice);
            }
            Ok(false) => {}
            Err(error) => self.obstructed(error),
        }
    }

    /// Advises as many as one batch allows.
    fn advise_all(&mut self, mappings: &[Range], advice: Advice) {
        let end = self.start + self.now() + self.batch;
        mappings
            .iter()
            .take_while(|_| Instant::now() < end)
            .for_each(|&mapping| self.advise(mapping, advice));
    }

    /// Advises huge pages for every large mapping. Small ones are left to merge, and collapsed.
    pub fn advise_everywhere(&mut self) {
        let open = self
            .space
            .areas()
            .iter()
            .filter(|a| a.advice.is_none() && a.range.size() >= self.pages.huge * 8);
        self.advise_all(&open.map(|area| area.range).collect::<Vec<_>>(), Advice::Large);
    }

    /// There is no way back: a program's own opt-out, made later, would look the same as ours.
    /// Returns whether it gave any advice.
    fn stop_bloat(&mut self, always: bool, budget: Bytes) -> bool {
        let began = self.now();
        if !self.checks.smaps.0.is_due(began) || !self.rest.is_due(began) {
            return false;
        }
        let mut recounted = Vec::new();
        for mapping in self.space.bloating(always, budget) {
            for at in self.space.due_for_a_recount(mapping) {
                if let Some(waste) = self.process.waste(at, self.pages) {
                    self.space.recount_waste(at, waste);
                }
            }
            recounted.push(mapping);
            if self.now() > began + BATCH * 4 {
                break;
            }
        }
        let guilty = |space: &Space| {
            let mut mappings = space.bloating(always, budget);
            mappings.retain(|mapping| recounted.contains(mapping));
            mappings
        };
        if guilty(&self.space).is_empty() || !self.learn_choices() {
            return false;
        }
        let mappings = guilty(&self.space);
        self.advise_all(&mappings, Advice::Small);
        !mappings.is_empty()
    }

    /// Looks for unused memory in large pages, and gives back what the budgets do not cover.
    /// It makes one batch of changes at most, and returns when that began.
    pub fn trim(&mut self, capabilities: &Capabilities, allowance: &Allowance) -> Option<Duration> {
        // Without advice, the kernel would make its own huge pages again.
        let began = self.now();
        let advises = self.patron.gives_orders_that_last() && self.backend.can_advise();
        let always = capabilities.thp.is_always() && advises;
        for at in self.space.due_for_a_look(always, began) {
            self.space.observe_waste(at, self.process.waste(at, self.pages), began);
            if self.now() > began + BATCH / 2 {
                break;
            }
        }
        let looked = self.now();
        if advises && self.stop_bloat(always, allowance.budget) {
            return Some(looked);
        }
        let wasteful = if capabilities.split_frees {
            self.space.choose_splits(allowance.excess)
        } else {
            Vec::new()
        };
        let evicted = if capabilities.advise { self.space.choose_evictions() } else { Vec::new() };
        let reasons = wasteful
            .iter()
            .map(|&at| (at, Reason::Sparse))
            .chain(evicted.iter().map(|&at| (at, Reason::Cold)));
        let (began, before) = (self.now(), self.outcome.split);
        let partly_mapped = Vec::from_iter(self.space.partly_mapped.iter().copied());
        let mut batch = self.backend.batch(&self.process);
        let may_split = capabilities.advise && self.rest.is_due(began);
        for at in partly_mapped
            .into_iter()
            .take_while(|_| may_split && self.start.elapsed() < began + self.batch)
        {
            // The kernel splits no page that a forked child shares.
            if !is_forked(&self.process, self.pages, at) {
                let Ok(any) = batch.split_remains(at, self.pages) else { break };
                self.space.partly_mapped.remove(&at);
                self.outcome.split += self.pages.huge * u64::from(any);
            }
        }
        for (at, reason) in reasons.take_while(|_| self.start.elapsed() < began + self.batch) {
            match self.rest.is_due(began).then(|| split(&mut batch, &self.process, self.pages, at))
            {
                Some(Ok(true)) => {
                    self.space.declined(at, reason, began);
                    self.outcome.split += self.pages.huge;
                }
                Some(Ok(false)) => self.space.stays_huge(at, began),
                _ => break,
            }
        }
        (self.outcome.split > before).then_some(began)
    }
}
