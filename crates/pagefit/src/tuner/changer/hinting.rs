//! Keeps a process's hints on the pagefit kernel as the policy wants them.

use super::{Changer, announce};
use pagefit_core::hints::Hint;
use pagefit_core::journal::Entry;
use pagefit_core::policy::Reason;
use pagefit_core::{Bytes, Range};
use pagefit_linux::hints::{Hinter, MAX_RANGES};
use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::time::Duration;

const RENEWAL: Duration = Duration::from_secs(10);

pub struct Hints {
    pub(super) hinter: Hinter,
    /// What pagefit has given, as far as it knows: a hint also ends with its mapping.
    pub(super) standing: BTreeSet<Hint>,
    /// What is wanted where the program or another tool has a hint of its own, which stands.
    barred: BTreeSet<Hint>,
    /// The planned mappings when the program's own advice was last read.
    checked: Vec<Range>,
    next_renewal: Duration,
}

pub(super) fn clear(hinter: &Hinter, hints: &[Hint]) -> io::Result<()> {
    let ranges = Range::merge(hints.iter().map(|hint| hint.range));
    ranges.chunks(MAX_RANGES).try_for_each(|ranges| hinter.clear(ranges))
}

impl Hints {
    pub fn new(hinter: Hinter) -> Self {
        Self {
            hinter,
            standing: BTreeSet::new(),
            barred: BTreeSet::new(),
            checked: Vec::new(),
            next_renewal: Duration::ZERO,
        }
    }

    /// All are of one size and rank. One that fails is found by halving.
    fn give(&mut self, hints: &[Hint]) -> io::Result<()> {
        let ranges: Vec<Range> = hints.iter().map(|hint| hint.range).collect();
        match self.hinter.give(&ranges, hints[0].kind()) {
            Ok(()) => self.standing.extend(hints),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => return Err(error),
            Err(_) if hints.len() > 1 => {
                return hints.chunks(hints.len().div_ceil(2)).try_for_each(|half| self.give(half));
            }
            Err(error) if error.kind() == ErrorKind::AlreadyExists => self.barred.extend(hints),
            // The mapping has changed since the scan.
            Err(_) => {}
        }
        Ok(())
    }

    /// The kernel sweeps a process as soon as it gets a hint, so one is given again.
    pub(super) fn prompt(&mut self) {
        let mut large = self.standing.iter().filter(|hint| hint.size > Bytes::kib(4));
        if let Some(&hint) = large.next().filter(|&&hint| clear(&self.hinter, &[hint]).is_ok()) {
            self.standing.remove(&hint);
        }
    }
}

impl Changer {
    pub fn is_hinting(&self) -> bool {
        self.hints.is_some()
    }

    /// Asks whose choice each mapping is, when the planned ones have changed.
    fn check_planned_areas(&mut self) {
        let planned = self.space.areas().iter().filter(|area| !area.sized.is_empty());
        let planned: Vec<Range> = planned.map(|area| area.range).collect();
        if self.hints.as_ref().is_some_and(|hints| hints.checked != planned)
            && self.learn_choices()
            && let Some(hints) = &mut self.hints
        {
            hints.checked = planned;
        }
    }

    /// `room` is what `--huge-budget` leaves for the blocks that are not huge yet.
    pub fn update_hints(&mut self, room: Option<Bytes>) {
        self.check_planned_areas();
        let (headroom, now) = (self.headroom(), self.now());
        // A huge page is charged before the small ones that it replaces are freed.
        let is_short = headroom < self.pages.huge * 2;
        let room = if is_short { Some(Bytes::ZERO) } else { room };
        self.outcome.scarcity = if is_short { Reason::MemoryLimit } else { Reason::HugeBudget };
        // Only a program that pagefit started is sure to be watched while it uses the credit.
        let credit = if self.journals.is_none() { headroom.scale(0.25) } else { Bytes::ZERO };
        let Some(hints) = self.hints.as_mut().filter(|_| self.process.is_current()) else { return };
        let wanted: BTreeSet<Hint> = self.space.hints(room, credit).into_iter().collect();
        if now >= hints.next_renewal {
            // One that still stands is refused, and one that was unmapped and mapped again is not.
            for hint in hints.standing.intersection(&wanted) {
                _ = hints.hinter.give(&[hint.range], hint.kind());
            }
            hints.next_renewal = now + RENEWAL;
        }
        let stale: Vec<Hint> = hints.standing.difference(&wanted).copied().collect();
        let mut result = if stale.is_empty() { Ok(()) } else { clear(&hints.hinter, &stale) };
        if result.is_ok() {
            hints.standing.retain(|hint| wanted.contains(hint));
        }
        hints.barred.retain(|hint| wanted.contains(hint));
        let fresh: Vec<Hint> = wanted
            .difference(&hints.standing)
            .filter(|h| !hints.barred.contains(h))
            .copied()
            .collect();

        let journals = self.journals.as_ref();
        let hinted = fresh.iter().map(|&hint| Entry::Hinted(hint));
        let write_down = |entry| announce(journals, entry, &mut self.outcome);
        if self.space.awaited_entries().chain(hinted).all(write_down) {
            let alike = fresh.chunk_by(|a, b| a.kind() == b.kind());
            let mut calls = alike.flat_map(|alike| alike.chunks(MAX_RANGES));
            result = result.and_then(|()| calls.try_for_each(|call| hints.give(call)));
        }
        if let Some(journals) = journals {
            let stands = |e: &Entry| !matches!(e, Entry::Hinted(h) if !hints.standing.contains(h));
            _ = journals.own.retain(stands);
        }
        // What the program sheds as it ends does not count.
        let total: Bytes = hints.standing.iter().map(|hint| hint.range.size()).sum();
        if total.share_of(self.outcome.hinted.values().copied().sum::<Bytes>() + Bytes(1)) >= 0.5 {
            self.outcome.note_hints(&hints.standing);
        }
        if result.is_err_and(|error| error.kind() == ErrorKind::PermissionDenied) {
            self.hints = None;
            self.space.stop_hinting();
        }
    }
}
