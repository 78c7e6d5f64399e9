//! Carries the policy's choices out on one process, checking each against fresh facts first.

use super::pace::Pace;
use super::{Outcome, root};
use pagefit_core::policy::{Advice, Allowance, Frontier, Reason, Space, Step};
use pagefit_core::{Address, Bytes, PageSizes, Range};
use pagefit_linux::backend::{Backend, Batch};
use pagefit_linux::maps::{self, Mapping};
use pagefit_linux::remote::RemoteError;
use pagefit_linux::{Capabilities, Process, limits, process};
use std::io;
use std::time::{Duration, Instant};

/// A batch ends after this long, which bounds how long one thread is held.
const BATCH: Duration = Duration::from_millis(8);
/// A call that takes this long has waited for compaction.
const SLOW: Duration = Duration::from_millis(100);
const MAX_FRONTIERS: usize = 16;

pub struct Changer {
    pub process: Process,
    pub backend: Backend,
    pub space: Space,
    pub outcome: Outcome,
    pages: PageSizes,
    start: Instant,
    /// The room under the memory limits, and when to read it again.
    headroom: (Bytes, Duration),
    /// Nothing is tried until this is due, after trouble that is not one block's own.
    rest: Pace,
    troubles: u32,
    /// When `smaps` may be read again, and how often it has been.
    smaps: (Pace, u32),
    /// The machine's count of lazy frees when it was.
    lazy_frees: Option<u64>,
}

/// Collapses blocks, lifting for the moment any advice by which pagefit stopped bloat there.
fn collapse(
    batch: &mut Batch,
    space: &mut Space,
    range: Range,
) -> Result<Result<(), Reason>, RemoteError> {
    let Some(area) =
        space.area_at_mut(range.start).filter(|area| area.advice == Some(Advice::Small))
    else {
        return batch.collapse(range);
    };
    batch.advise(area.range, Advice::Large)?;
    // If the rest fails, the next look for bloat finds the mapping open and stops it again.
    area.advice = Some(Advice::Large);
    let result = batch.collapse(range);
    if batch.advise(area.range, Advice::Small)? {
        area.advice = Some(Advice::Small);
    }
    result
}

impl Changer {
    pub fn new(
        process: Process,
        capabilities: &Capabilities,
        descendant: bool,
        start: Instant,
    ) -> Self {
        let pages = capabilities.thp.pages;
        Self {
            backend: Backend::new(&process, capabilities, descendant),
            space: Space::new(pages, start.elapsed()),
            outcome: Outcome::new(&process.folder),
            process,
            pages,
            start,
            headroom: (Bytes::ZERO, Duration::ZERO),
            rest: Pace::default(),
            troubles: 0,
            smaps: (Pace::default(), 0),
            lazy_frees: None,
        }
    }

    pub fn now(&self) -> Duration {
        self.start.elapsed()
    }

    /// Reads the mappings and what they hold.
    pub fn scan(&mut self) -> io::Result<Vec<Mapping>> {
        let mappings = self.process.mappings()?;
        let tunable = maps::tunable(&mappings, self.pages.huge);
        let mut found = Vec::new();
        for (range, _) in &tunable {
            self.process.scan(*range, self.pages, &|| self.space.leads(), &mut found)?;
        }
        // An exit or an exec during the scan makes everything look empty.
        if self.process.is_current() {
            self.space.observe_mappings(tunable);
            self.space.observe_blocks(&found, self.now());
        }
        Ok(mappings)
    }

    /// Brings the outcome up to date. What the program sheds as it ends does not count.
    pub fn take_stock(&mut self, size: Bytes) {
        if size.share_of(self.outcome.resident) >= 0.9 {
            self.outcome.describe(&self.space);
        }
    }

    fn headroom(&mut self) -> Bytes {
        if self.now() >= self.headroom.1 {
            let cgroups = self.process.folder.text("cgroup").unwrap_or_default();
            let room = limits::headroom(root(), &cgroups);
            // No program fills a gigabyte in 50 ms.
            let fresh = Duration::from_millis(if room > Bytes::mib(1024) { 50 } else { 0 });
            self.headroom = (room, self.now() + fresh);
        }
        self.headroom.0
    }

    /// Rests for longer after each trouble in a row.
    fn back_off(&mut self, began: Duration) {
        self.rest.done(began, self.now(), Duration::from_millis(100 << self.troubles.min(8)), 20);
        self.troubles += 1;
    }

    fn obstructed(&mut self, error: RemoteError) {
        if error == RemoteError::NotNow {
            self.rest.next = self.now() + Duration::from_millis(2);
            self.outcome.unreachable = true;
        } else {
            self.outcome.obstacle = Some(error.to_string());
            self.back_off(self.now());
        }
    }

    /// Learns which mappings carry the program's own advice or lazily freed memory. That takes
    /// `smaps`, so it is read
    /// only when the answer matters, and ever more rarely. Returns whether it was.
    pub fn learn_choices(&mut self) -> bool {
        let began = self.now();
        if !self.smaps.0.is_due(began) {
            return false;
        }
        let wholly = self.process.has_opted_out().then_some(Advice::Small);
        for mapping in self.process.detailed_mappings().unwrap_or_default() {
            if let Some(area) = self.space.area_at_mut(mapping.range.start) {
                // Other advice than ours means a new mapping, or a choice made since.
                area.advice = area.advice.filter(|&ours| Some(ours) == mapping.advice);
                area.own_choice = wholly.or(mapping.advice.filter(|_| area.advice.is_none()));
                area.lazily_freed = mapping.lazily_freed.share_of(mapping.resident) > 0.02;
            }
        }
        self.smaps.0.done(
            began,
            self.start.elapsed(),
            Duration::from_millis(20 << self.smaps.1.min(12)),
            100,
        );
        self.smaps.1 += 1;
        true
    }

    fn failed(&mut self, at: Address, reason: Reason, began: Duration) {
        self.space.declined(at, reason, self.now());
        match reason {
            Reason::Refused => _ = self.learn_choices(),
            Reason::Fragmented | Reason::MemoryLimit => {
                self.outcome.held_back = Some(reason);
                self.back_off(began);
            }
            _ => {}
        }
    }

    /// Collapses blocks in order for one batch. Returns how many it dealt with.
    pub fn promote(&mut self, blocks: &[Address], allowance: &mut Allowance) -> usize {
        if blocks.is_empty() || !self.rest.is_due(self.now()) {
            return 0;
        }
        if self.smaps.0.is_due(self.now()) {
            let count = Some(process::lazy_frees(root()));
            if std::mem::replace(&mut self.lazy_frees, count) != count
                || self.space.areas().iter().any(|a| a.lazily_freed)
            {
                self.learn_choices();
            }
        }
        let (began, size) = (self.now(), self.pages.huge);
        let mut room = self.headroom();
        let (mut handled, mut failure) = (0, Ok(None));
        let mut batch = self.backend.batch(&self.process);
        for &at in blocks.iter().take_while(|_| self.start.elapsed() < began + BATCH) {
            let Ok(fill) = self.process.fill(at, self.pages) else { break };
            let (added, mut after) = (self.space.expected_addition(at, fill.own), *allowance);
            let verdict = if self.process.is_shared(at, fill, self.pages) {
                Err(Reason::Shared)
            } else if self.space.area_at(at).is_some_and(|area| area.lazily_freed) {
                Err(Reason::LazilyFreed)
            } else if fill.swapped > Bytes::ZERO {
                Err(Reason::Cold)
            } else if room < size * 2 {
                Err(Reason::MemoryLimit)
            } else {
                after.spend(size, added)
            };
            match verdict.map_or_else(
                |reason| Ok(Err(reason)),
                |()| collapse(&mut batch, &mut self.space, Range::at(at, size)),
            ) {
                Ok(Ok(())) => {
                    self.space.promoted(at, added, self.start.elapsed());
                    (*allowance, room) =
                        (after, room.saturating_sub(size.saturating_sub(fill.own)));
                    self.outcome.collapsed += size;
                    (self.troubles, self.outcome.obstacle) = (0, None);
                }
                Ok(Err(reason @ (Reason::Refused | Reason::Fragmented | Reason::MemoryLimit))) => {
                    failure = Ok(Some((at, reason)))
                }
                Ok(Err(reason)) => self.space.declined(at, reason, self.start.elapsed()),
                Err(error) => failure = Err(error),
            }
            handled += usize::from(failure.is_ok());
            if failure != Ok(None) {
                break;
            }
        }
        drop(batch);
        match failure {
            Ok(Some((at, reason))) => self.failed(at, reason, began),
            Ok(None) if self.now() - began > SLOW => self.back_off(began),
            Ok(None) => {}
            Err(error) => self.obstructed(error),
        }
        handled
    }

    /// Whether collapses are on hold, and until when.
    pub fn resting_until(&self) -> Duration {
        self.rest.next
    }

    fn shows_trace(&self, block: Address) -> bool {
        [0.3, 0.8].iter().any(|&part| {
            let page = (block + self.pages.huge.scale(part)).align_down(self.pages.base);
            !self.process.is_blank(page, self.pages.base)
        })
    }

    /// Adds the fills that the last scan revealed. Where only mTHP sizes are to be had, a
    /// mapping that fills in order is advised instead, since no call makes those afterwards.
    pub fn find_frontiers(&mut self, capabilities: &Capabilities, known: &mut Vec<Frontier>) {
        for mut frontier in self.space.frontiers(self.now()) {
            let Some(area) = self.space.area_at(frontier.witness) else { continue };
            if capabilities.thp.needs_advice() {
                let range = area.range;
                if area.advice.is_none()
                    && self.learn_choices()
                    && self.space.area_at(range.start).is_some_and(|a| a.own_choice.is_none())
                {
                    self.advise(range, Advice::Large);
                }
            } else if capabilities.makes_huge_pages()
                && capabilities.prefault
                && known.len() < MAX_FRONTIERS
                && known.iter().all(|f| f.witness != frontier.witness)
            {
                frontier.leaves_trace = self.shows_trace(frontier.behind(self.pages.huge));
                known.push(frontier);
            }
        }
    }

    /// Moves a frontier on if the fill has arrived. Returns whether it is worth keeping.
    pub fn follow(&mut self, frontier: &mut Frontier, allowance: &mut Allowance) -> bool {
        let (began, size) = (self.now(), self.pages.huge);
        let fill = loop {
            let Ok(fill) = self.process.fill(frontier.witness, self.pages) else { return false };
            match frontier.step(fill, &self.space) {
                Step::Overtaken => {}
                Step::Arrived => break fill,
                Step::Wait => return true,
                Step::Abandon => return false,
            }
        };
        let skipped =
            frontier.leaves_trace && !frontier.window.iter().all(|&at| self.shows_trace(at));
        if skipped || self.process.is_shared(frontier.witness, fill, self.pages) {
            return false;
        }
        let repaid = self.space.repay(&frontier.window);
        allowance.added += repaid.saturating_sub(allowance.excess);
        allowance.excess = allowance.excess.saturating_sub(repaid);
        if !self.rest.is_due(began) {
            return true;
        }
        let (witness, room) = (frontier.witness, self.headroom());
        self.space.advance(frontier, fill, allowance.added, room.scale(0.5), began);
        let (Some(&low), Some(&high)) =
            (frontier.window.iter().min(), frontier.window.iter().max())
        else {
            return true;
        };
        let span = Range::new(low, high + size);
        // The last scan may be stale, and a page must never be faulted into another mapping.
        let mappings = self.process.mappings().unwrap_or_default();
        if !maps::tunable(&mappings, size).iter().any(|(range, _)| range.intersect(span) == span) {
            return false;
        }
        let mut batch = self.backend.batch_in_step(&self.process);
        frontier.window[1..].iter().for_each(|&at| batch.prefault(at));
        let result = batch.collapse(span);
        drop(batch);
        for &at in &frontier.window {
            if result == Ok(Ok(()))
                || self
                    .process
                    .fill(at, self.pages)
                    .is_ok_and(|now| now.own == size && at != witness)
            {
                let used = if at == witness { fill.own } else { Bytes::ZERO };
                let added = if self.space.is_vouched_for(at) {
                    Bytes::ZERO
                } else {
                    size.saturating_sub(used)
                };
                self.space.promoted(at, added, self.now());
                allowance.added = allowance.added.saturating_sub(added);
                self.outcome.filled_ahead += size;
            }
        }
        match result {
            Ok(Ok(()))
                if self.now() - began
                    > SLOW + Duration::from_millis(5) * frontier.window.len() as u32 =>
            {
                self.back_off(began)
            }
            // The fill itself can be in the way of one block. The next is unaffected.
            Ok(Ok(()) | Err(Reason::Busy)) => self.troubles = 0,
            Ok(Err(reason)) => self.failed(witness, reason, began),
            Err(error) => self.obstructed(error),
        }
        matches!(result, Ok(Ok(()) | Err(Reason::Busy)))
    }

    fn advise(&mut self, mapping: Range, advice: Advice) {
        if !self.rest.is_due(self.now()) {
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
        let end = self.start + self.now() + BATCH;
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

    /// Looks for unused memory in large pages, and gives back what the budgets do not cover.
    pub fn trim(&mut self, capabilities: &Capabilities, allowance: &Allowance) {
        let (began, always) = (self.now(), capabilities.thp.is_always());
        for at in self.space.due_for_a_look(always, began) {
            self.space.observe_waste(at, self.process.waste(at, self.pages), began);
            if self.now() > began + BATCH / 2 {
                break;
            }
        }
        if !self.space.bloating(always, allowance.budget).is_empty() && self.learn_choices() {
            self.advise_all(&self.space.bloating(always, allowance.budget), Advice::Small);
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
        let (began, mut batch) = (self.now(), self.backend.batch(&self.process));
        for (at, reason) in reasons.take_while(|_| self.start.elapsed() < began + BATCH) {
            if !self.rest.is_due(began) || batch.split(Range::at(at, self.pages.base)).is_err() {
                break;
            }
            self.space.declined(at, reason, began);
            self.outcome.split += self.pages.huge;
        }
    }
}
