//! Carries the policy's choices out on one process, checking each against fresh facts first.

mod advice;
mod checking;
mod code;
mod delegating;
mod demoting;
mod filling;
mod hinting;
mod returning;
mod undoing;

pub use code::hindrance;
pub use demoting::Demand;
pub use undoing::Undone;

use super::pace::{Chore, Pace};
use super::sharing::Sharing;
use super::{Outcome, Patron, root};
use crate::journal::Journal;
use checking::{Checks, Nodes};
use demoting::Round;
use hinting::Hints;
use pagefit_core::journal::Entry;
use pagefit_core::policy::{Advice, Allowance, Area, Origin, Reason, Segment, Space};
use pagefit_core::{Address, Bytes, PageSizes, Range};
use pagefit_linux::backend::{Backend, Batch, Starter};
use pagefit_linux::hints::Hinter;
use pagefit_linux::maps::Mapping;
use pagefit_linux::remote::RemoteError;
use pagefit_linux::stacks::Stacks;
use pagefit_linux::thp::Mode;
use pagefit_linux::{Capabilities, Process, limits};
use std::collections::BTreeSet;
use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

/// A batch ends after this long, which bounds how long one thread is held.
const BATCH: Duration = Duration::from_millis(8);
/// A batch also ends once warming its pages has taken this long. A longer one warms none.
const WARMING: Duration = Duration::from_millis(20);
/// A call that takes this long has waited for compaction.
const SLOW: Duration = Duration::from_millis(100);

pub struct Changer {
    pub process: Process,
    pub backend: Backend,
    pub space: Space,
    pub outcome: Outcome,
    /// The longest that a batch of changes should take.
    pub batch: Duration,
    /// All the time spent writing files out and warming pages, which stalls no one.
    pub aside: Duration,
    pub(super) patron: Patron,
    journals: Option<Journaling>,
    /// What the journal held at first, until a scan has checked it.
    inherited: Vec<Entry>,
    /// An upper bound, since another process may already have had the pages that this one lacked.
    pub added_to_shared: Bytes,
    /// The same by segment, until the family takes it over.
    pub shared_debts: Vec<(u64, Bytes)>,
    /// The most memory that a scan has found.
    largest_scan: Bytes,
    pages: PageSizes,
    start: Instant,
    /// The room under the memory limits, and when to read it again.
    headroom: (Bytes, Duration),
    /// Nothing is tried until this is due, after trouble that is not one block's own.
    rest: Pace,
    troubles: u32,
    checks: Checks,
    stacks: Stacks,
    /// Whether the kernel gives huge pages to every mapping. The pagefit kernel spares small ones.
    is_always: bool,
    may_compact: bool,
    may_prefault: bool,
    hints: Option<Hints>,
    round: Round,
}

/// Where the changes are written down.
pub struct Journaling {
    pub own: Rc<Journal>,
    /// Takes those to shared memory, which outlast the process that they were made through.
    pub family: Rc<Journal>,
}

/// Writes a change down before it is made. If that fails, it must not be made.
fn announce(journals: Option<&Journaling>, entry: Entry, outcome: &mut Outcome) -> bool {
    let written = journals.map_or(Ok(()), |journals| journals.own.note(entry));
    written
        .map_err(|error| outcome.obstacle = Some(format!("cannot write its journal: {error}")))
        .is_ok()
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

fn is_forked(process: &Process, pages: PageSizes, at: Address) -> bool {
    process.fill(at, pages).is_ok_and(|fill| fill.borrowed > Bytes::ZERO)
}

/// Returns whether the block is in small pages afterwards. The kernel does not say so itself.
fn split(
    batch: &mut Batch,
    process: &Process,
    pages: PageSizes,
    at: Address,
) -> Result<bool, RemoteError> {
    let mut found = Vec::new();
    // Before Linux 6.7 a scan cannot tell, and a fork is the usual cause.
    Ok(batch.split(Range::at(at, pages.base))?
        && process.scan(Range::at(at, pages.huge), pages, &Vec::new, &mut found).is_ok()
        && !found.iter().any(|block| block.huge.unwrap_or_else(|| is_forked(process, pages, at))))
}

impl Changer {
    pub fn new(
        mut process: Process,
        capabilities: &Capabilities,
        starter: Starter,
        start: Instant,
    ) -> Self {
        let pages = capabilities.thp.pages;
        let mut checks = Checks::default();
        if capabilities.several_nodes {
            let by_mapping = Nodes::ByMapping(Vec::new());
            checks.nodes = if capabilities.move_pages { Nodes::ByPage } else { by_mapping };
        }
        Self {
            backend: Backend::new(&mut process, capabilities, starter),
            space: Space::new(pages, start.elapsed()),
            outcome: Outcome::new(&process.folder),
            process,
            batch: BATCH,
            aside: Duration::ZERO,
            patron: Patron::default(),
            journals: None,
            inherited: Vec::new(),
            shared_debts: Vec::new(),
            added_to_shared: Bytes::ZERO,
            largest_scan: Bytes::ZERO,
            pages,
            start,
            headroom: (Bytes::ZERO, Duration::ZERO),
            rest: Pace::default(),
            troubles: 0,
            checks,
            stacks: Stacks::new(capabilities),
            is_always: capabilities.thp.huge == Some(Mode::Always)
                && capabilities.coalescing.is_none(),
            may_compact: capabilities.thp.may_compact,
            may_prefault: capabilities.prefault,
            hints: None,
            round: Round::default(),
        }
    }

    /// Carries on from what the journal holds, and writes each change down.
    pub fn keep(&mut self, journals: Journaling) {
        self.inherited = journals.own.entries();
        self.space.expect(&self.inherited);
        self.journals = Some(journals);
    }

    /// Uses hints from now on if the kernel takes them, carrying on from those in the journal.
    pub fn start_hinting(&mut self, capabilities: &Capabilities) {
        let hinter = capabilities.hints.then(|| Hinter::open(&self.process, self.pages).ok());
        self.hints = hinter.flatten().map(Hints::new);
        if let Some(hints) = &mut self.hints {
            hints.standing = self.inherited.iter().filter_map(Entry::hint).collect();
            self.space.start_hinting(hints.standing.iter().copied().collect());
        }
    }

    pub fn tidy_journal(&self) {
        if let Some(journals) = self.journals.as_ref().filter(|_| self.inherited.is_empty()) {
            let mut repaid = BTreeSet::new();
            for (old, new) in self.space.repaid(journals.own.entries()) {
                repaid.extend(journals.own.note(new).ok().map(|()| old));
            }
            _ = journals.own.retain(|entry| self.space.bears_out(entry) && !repaid.contains(entry));
        }
    }

    pub fn now(&self) -> Duration {
        self.start.elapsed()
    }

    /// Reads the mappings and what they hold.
    pub fn scan(&mut self) -> io::Result<Vec<Mapping>> {
        self.scan_keeping(|segments| segments.iter().map(|segment| segment.id).collect())
    }

    /// The same, but of the shared memory it reads only the segments that `keep` returns.
    pub fn scan_keeping(
        &mut self,
        keep: impl FnOnce(&[Segment]) -> Vec<u64>,
    ) -> io::Result<Vec<Mapping>> {
        let mappings = self.process.mappings()?;
        let mut tunable = self.stacks.tunable(&self.process, &mappings, self.pages);
        let writes = |range: Range| {
            range.overlapping(&mappings, |m| m.range).iter().all(|m| m.permissions[1] == b'w')
        };
        tunable.retain(|(range, origin)| {
            self.patron.trusts_the_process() || origin.segment().is_none() || writes(*range)
        });
        // What pagefit changed stays counted, whatever has become of its mapping.
        let is_changed = |m: &&Mapping| {
            m.is_anonymous()
                && self.space.blocks_in(m.range).iter().any(|block| block.ours)
                && m.range.overlapping(&tunable, |t| t.0).is_empty()
        };
        let closed = Vec::from_iter(mappings.iter().filter(is_changed).map(|m| m.range));
        tunable.extend(closed.iter().map(|&range| (range, Origin::Anonymous)));
        tunable.sort_by_key(|t| t.0);
        let segments: Vec<Segment> =
            tunable.iter().filter_map(|(_, origin)| origin.segment()).collect();
        let (kept, mut found) = (keep(&segments), Vec::new());
        for (range, _) in
            tunable.iter().filter(|t| t.1.segment().is_none_or(|s| kept.contains(&s.id)))
        {
            self.process.scan(*range, self.pages, &|| self.space.leads(), &mut found)?;
        }
        // An exit or an exec during the scan makes everything look empty.
        if self.process.is_current() {
            self.space.observe_mappings(tunable);
            for range in closed {
                self.space
                    .area_at_mut(range.start)
                    .into_iter()
                    .for_each(|a| a.is_unsuitable = true);
            }
            self.space.observe_blocks(&found, self.now());
            let exact = found.iter().all(|block| block.huge.is_some());
            self.space.resume(&std::mem::take(&mut self.inherited), exact);
            self.tidy_journal();
            self.notice_opt_in();
        }
        Ok(mappings)
    }

    /// Brings the outcome up to date. What the program sheds as it ends does not count. That is
    /// judged by the scan itself, since a size that was read before it may be out of date.
    pub fn take_stock(&mut self) {
        let scanned: Bytes = self.space.blocks().iter().map(|block| block.resident).sum();
        self.largest_scan = self.largest_scan.max(scanned);
        if scanned.share_of(self.largest_scan) >= 0.9 {
            self.outcome.describe(&self.space, self.added_to_shared);
        }
    }

    fn headroom(&mut self) -> Bytes {
        if self.now() >= self.headroom.1 {
            let cgroups = self.process.folder.cgroups().unwrap_or_default();
            let room = limits::headroom(root(), &cgroups);
            // No program fills a gigabyte in 50 ms.
            let fresh = Duration::from_millis(if room > Bytes::mib(1024) { 50 } else { 0 });
            self.headroom = (room, self.now() + fresh);
        }
        self.headroom.0
    }

    /// What may be collapsed. A collapse compacts memory whatever `defrag` says, so where that
    /// forbids it, only the huge pages that are free already count.
    fn free_huge_pages(&self) -> Bytes {
        if self.may_compact { Bytes::MAX } else { limits::free_huge_pages(root(), self.pages) }
    }

    /// Rests for longer after each trouble in a row.
    fn back_off(&mut self, began: Duration) {
        self.rest.done(
            Chore::between(began, self.now()),
            Duration::from_millis(100 << self.troubles.min(8)),
            20,
        );
        self.troubles += 1;
    }

    /// Backs off, and keeps the reason for the hot blocks that must wait.
    fn held_up(&mut self, reason: Reason, began: Duration) {
        self.outcome.held_back = Some(reason);
        self.back_off(began);
    }

    fn obstructed(&mut self, error: RemoteError) {
        if error == RemoteError::NotNow {
            self.rest.next = self.now() + Duration::from_millis(2);
            self.outcome.unreachable += 1;
        } else {
            // Hints get the same done, only later.
            if !(error == RemoteError::NoHelper && self.is_hinting()) {
                self.outcome.obstacle = Some(error.to_string());
            }
            self.back_off(self.now());
        }
    }

    fn failed(&mut self, at: Address, mut reason: Reason, began: Duration) {
        // The kernel gives either of these for a hole that a userfaultfd is to fill.
        if matches!(reason, Reason::Refused | Reason::MemoryLimit) {
            self.learn_choices();
            if self.space.area_at(at).is_some_and(|area| area.has_userfaultfd) {
                reason = Reason::Userfaultfd;
            }
        }
        self.space.declined(at, reason, self.now());
        if matches!(reason, Reason::Fragmented | Reason::MemoryLimit) {
            self.held_up(reason, began);
        }
    }

    /// Maps whole the huge pages that another process made in shared memory, for one batch. That
    /// copies nothing. Returns whether there were any.
    pub fn map_whole(&mut self, sharing: &mut Sharing) -> bool {
        let (began, pid, mut any) = (self.now(), self.process.pid(), false);
        if !self.rest.is_due(began) {
            return false;
        }
        let mut batch = self.backend.batch(&self.process);
        while self.start.elapsed() < began + self.batch
            && let Some((segment, at)) = sharing.next_unmapped(pid, &self.space)
        {
            if let Err(error) = batch.collapse(Range::at(at, self.pages.huge)) {
                drop(batch);
                self.obstructed(error);
                break;
            }
            sharing.strike_off(pid, segment, at);
            any = true;
        }
        any
    }

    /// Collapses blocks in order for one batch. Returns how many it dealt with.
    pub fn promote(&mut self, blocks: &[Address], allowance: &mut Allowance) -> usize {
        if blocks.is_empty() || !self.rest.is_due(self.now()) || !self.refresh_checks() {
            return 0;
        }
        let (began, size) = (self.now(), self.pages.huge);
        let (mut room, mut free) = (self.headroom(), self.free_huge_pages());
        let (mut handled, mut failure) = (0, Ok(None));
        let mut batch = self.backend.batch(&self.process);
        // The time at which the last block was begun tells how long the next will take.
        let (mut last, mut warming) = (began, Duration::ZERO);
        for &at in blocks {
            let now = self.start.elapsed() - warming;
            let end = now + (now - std::mem::replace(&mut last, now));
            if handled > 0 && (end > began + self.batch || warming > WARMING) {
                break;
            }
            // A launched program's time is all that counts, and warming would only add to it.
            // It may be slow, so it comes before the checks.
            if self.journals.is_some() && self.batch <= WARMING {
                let cold = Instant::now();
                batch.warm(size);
                warming += cold.elapsed();
            }
            let Ok(mut fill) = self.process.fill(at, self.pages) else { break };
            let segment = self.space.area_at(at).and_then(|area| area.segment);
            if segment.is_some() {
                fill.own += std::mem::take(&mut fill.borrowed);
            }
            let (added, mut after) = (self.space.expected_addition(at, fill.own), *allowance);
            let area_is = |test: fn(&Area) -> bool| self.space.area_at(at).is_some_and(test);
            let verdict = if self.process.is_shared(at, fill, self.pages) {
                Err(Reason::Shared)
            } else if area_is(|area| area.own_choice == Some(Advice::Small)) {
                Err(Reason::OptedOut)
            } else if area_is(|area| area.lazily_freed) {
                Err(Reason::LazilyFreed)
            } else if fill.own < size && area_is(|area| area.has_userfaultfd) {
                Err(Reason::Userfaultfd)
            } else if added > Bytes::ZERO && area_is(Area::has_quota) {
                Err(Reason::Quota)
            } else if self.checks.nodes.would_move(&self.process, &self.space, at) {
                Err(Reason::Numa)
            } else if fill.swapped > Bytes::ZERO {
                Err(Reason::Cold)
            } else if room < size * 2 {
                Err(Reason::MemoryLimit)
            } else if free < size {
                Err(Reason::Fragmented)
            } else {
                after.spend(size, added)
            };
            let (journals, entry) = (self.journals.as_ref(), Entry::Collapsed { at, added });
            if verdict.is_ok() && segment.is_none() && !announce(journals, entry, &mut self.outcome)
            {
                break;
            }
            let may_write =
                self.may_prefault && segment.is_none() && !area_is(|area| area.has_userfaultfd);
            let block = Range::at(at, size);
            let mut result = verdict.map_or_else(
                |reason| Ok(Err(reason)),
                |()| collapse(&mut batch, &mut self.space, block),
            );
            // Before Linux 6.18 a collapse needs one writable page, and a fork leaves none.
            if result == Ok(Err(Reason::Refused))
                && may_write
                && let Some(&page) =
                    self.process.present(block, self.pages.base).unwrap_or_default().first()
            {
                batch.prefault(Range::at(page, self.pages.base));
                result = collapse(&mut batch, &mut self.space, block);
            }
            match result {
                Ok(Ok(())) => {
                    if let Some(segment) = segment {
                        let (id, offset) = (segment.id, segment.offset_of(at));
                        let entry = Entry::Shared { segment: id, offset, added };
                        _ = journals.map(|journals| journals.family.note(entry));
                        self.added_to_shared += added;
                        self.shared_debts.push((id, added));
                        self.space.promoted(at, size, Bytes::ZERO, self.start.elapsed());
                    } else {
                        self.space.promoted(at, fill.own, added, self.start.elapsed());
                    }
                    (*allowance, room) =
                        (after, room.saturating_sub(size.saturating_sub(fill.own)));
                    self.outcome.collapsed += size;
                    free = free.saturating_sub(size);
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
        self.aside += warming;
        match failure {
            Ok(Some((at, reason))) => self.failed(at, reason, began),
            Ok(None) if self.now() - began > SLOW + self.batch + warming.min(WARMING) => {
                self.held_up(Reason::Slow, began)
            }
            Ok(None) => {}
            Err(error) => self.obstructed(error),
        }
        handled
    }

    /// Whether collapses are on hold, and until when.
    pub fn resting_until(&self) -> Duration {
        self.rest.next
    }
}
