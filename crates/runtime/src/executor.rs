//! Carries out a batch of changes on one process.

use crate::guard::mapping_at;
use crate::guard::{Facts, Guard};
use crate::journal::Journal;
use crate::standing_hints::Hints;
use crate::target::Target;
use crate::warming::LARGEST_WARMED;
use pagefit_engine::{Change, Failure, Outcome, Reply};
use pagefit_linux::backend::Batch;
use pagefit_linux::maps::Mapping;
use pagefit_linux::process::own_cpu_time;
use pagefit_linux::remote::RemoteError;
use pagefit_linux::{Capabilities, Process, text};
use pagefit_types::journal::Entry;
use pagefit_types::memory::{Advice, SkipReason};
use pagefit_types::{Address, Bytes, PageSizes, Range};
use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

/// A batch also ends once warming its pages has taken this long. A longer one warms none.
const WARMING: Duration = Duration::from_millis(20);

/// Why a change was not made.
enum Refusal {
    /// The batch goes on.
    Skipped(SkipReason),
    Unreachable(RemoteError),
    Unjournalled(io::Error),
}

impl From<SkipReason> for Refusal {
    fn from(reason: SkipReason) -> Self {
        Self::Skipped(reason)
    }
}

impl From<RemoteError> for Refusal {
    fn from(error: RemoteError) -> Self {
        Self::Unreachable(error)
    }
}

struct Executor<'a> {
    process: &'a Process,
    batch: Batch<'a>,
    guard: &'a mut Guard,
    facts: Facts,
    scanned: &'a [Mapping],
    journals: Option<&'a (Rc<Journal>, Rc<Journal>)>,
    hints: Option<&'a mut Hints>,
    pages: PageSizes,
    may_prefault: bool,
    /// The time that went to reading memory and writing files out, which stalls no one.
    aside: Duration,
}

pub fn is_forked(process: &Process, pages: PageSizes, at: Address) -> bool {
    process.fill(at, pages).is_ok_and(|fill| fill.borrowed > Bytes::ZERO)
}

/// What is resident in a block that should be small now. The kernel does not say whether a split worked.
pub fn after_split(process: &Process, pages: PageSizes, at: Address) -> Outcome {
    let mut found = Vec::new();
    process.scan(Range::at(at, pages.huge), pages, &[], &mut found).or(Err(SkipReason::Busy))?;
    // Before Linux 6.7 a scan cannot tell, and a fork is the usual cause.
    match found.first() {
        Some(block) if block.huge != Some(false) && is_forked(process, pages, at) => {
            Err(SkipReason::Shared)
        }
        Some(block) if block.huge == Some(true) => Err(SkipReason::Busy),
        block => Ok(block.map_or(Bytes::ZERO, |block| block.resident)),
    }
}

impl Executor<'_> {
    /// Writes a change down before it is made. If that fails, it must not be made.
    fn announce(&self, entry: Entry) -> Result<(), Refusal> {
        self.journals.map_or(Ok(()), |(own, _)| own.note(entry)).map_err(Refusal::Unjournalled)
    }

    fn collapse_lifting(&mut self, block: Range, lift: Option<Range>) -> Result<(), Refusal> {
        let Some(mapping) = lift else { return Ok(self.batch.collapse(block)??) };
        self.announce(Entry::Advised(mapping, Advice::Large))?;
        self.batch.advise(mapping, Advice::Large)?;
        let result = self.batch.collapse(block);
        // If the mapping has been resized meanwhile, the engine must learn that it is open.
        if self.batch.advise(mapping, Advice::Small) != Ok(true) {
            self.guard.read_flags(self.process, self.batch.backend());
        }
        Ok(result??)
    }

    /// The kernel gives the same errors for an opt-out, a userfaultfd and a block that a fork has left
    /// without a writable page, so the flags must tell which it was.
    fn retry(
        &mut self,
        block: Range,
        lift: Option<Range>,
        reason: SkipReason,
    ) -> Result<(), Refusal> {
        self.facts.mappings =
            self.guard.read_flags(self.process, self.batch.backend()).ok_or(reason)?;
        let mapping = mapping_at(&self.facts.mappings, block.start).ok_or(reason)?;
        if mapping.has_userfaultfd {
            return Err(SkipReason::Userfaultfd.into());
        } else if mapping.advice == Some(Advice::Small) && lift.is_none() {
            return Err(SkipReason::OptedOut.into());
        }
        // Before Linux 6.18 a collapse needs one writable page.
        let may_write =
            reason == SkipReason::Refused && self.may_prefault && mapping.is_private_data();
        let present = self.process.present(block, self.pages.base).unwrap_or_default();
        self.batch.prefault(Range::at(
            *present.first().filter(|_| may_write).ok_or(reason)?,
            self.pages.base,
        ));
        self.collapse_lifting(block, lift)
    }

    fn collapse(
        &mut self,
        at: Address,
        most: Bytes,
        lift: Option<Range>,
        is_ahead: bool,
    ) -> Result<Bytes, Refusal> {
        let (size, block) = (self.pages.huge, Range::at(at, self.pages.huge));
        let segment = mapping_at(self.scanned, at).and_then(Mapping::segment);
        let mapping =
            mapping_at(&self.facts.mappings, at).filter(|m| m.advice == Some(Advice::Small));
        let lift = lift
            .filter(|ours| mapping.is_some_and(|m| m.range.overlaps(*ours)))
            .and(mapping.map(|m| m.range));
        let added =
            self.guard.check_block(self.process, &mut self.facts, at, segment, lift.is_some())?;
        if added > most {
            return Err(SkipReason::Sparse.into());
        } else if is_ahead && added < size {
            // A collapse fails where pages keep arriving.
            return Err(SkipReason::Busy.into());
        } else if segment.is_none() {
            self.announce(Entry::Collapsed { at, added })?;
        }
        if is_ahead {
            // A read from outside fails where a userfaultfd would be asked, and a prefault would ask it.
            let is_readable = self.process.read(at, &mut [0]);
            is_readable.then_some(()).ok_or(SkipReason::Userfaultfd)?;
            // A collapse needs one page.
            self.batch.prefault(Range::at(at, self.pages.base));
        }
        match self.collapse_lifting(block, lift) {
            Err(Refusal::Skipped(reason @ (SkipReason::Refused | SkipReason::MemoryLimit))) => {
                self.retry(block, lift, reason)?
            }
            result => result?,
        }
        if let Some((segment, (_, top))) = segment.zip(self.journals) {
            _ = top.note(Entry::Shared {
                segment: segment.id,
                offset: segment.offset_of(at),
                added,
            });
        }
        (self.facts.headroom, self.facts.free) =
            (self.facts.headroom.saturating_sub(added), self.facts.free.saturating_sub(size));
        Ok(added)
    }

    /// The mapping of code or shared memory at `at`, if it is still the one that the engine knows.
    fn unchanged(&self, at: Address) -> Result<&Mapping, SkipReason> {
        let key = |m: &Mapping| (m.range, m.permissions, m.offset, m.inode);
        let now = mapping_at(&self.facts.mappings, at)
            .filter(|now| mapping_at(self.scanned, at).map(key) == Some(key(now)));
        let mapping = now.ok_or(SkipReason::Busy)?;
        self.guard.check_mapping(&self.facts, mapping).map(|()| mapping)
    }

    /// Makes a region of a file huge in the page cache, from outside the process.
    fn collapse_file(&mut self, at: Address) -> Result<(), SkipReason> {
        let mapping = self.unchanged(at)?;
        let offset = mapping.offset + at.since(mapping.range.start);
        let (file, began) =
            (self.process.dir.mapped_file(mapping).ok_or(SkipReason::Unsuitable)?, Instant::now());
        text::write_out(&file)?;
        self.aside += began.elapsed();
        text::collapse_file(&file, offset, self.pages.huge)
    }

    fn zeros(&mut self, at: Address) -> Option<Bytes> {
        let (began, fill) = (Instant::now(), self.process.fill(at, self.pages).ok()?);
        let zeros = self.process.estimate_zeros(at, fill, self.pages);
        self.aside += began.elapsed();
        zeros
    }

    fn make(&mut self, change: Change) -> Result<Bytes, Refusal> {
        let (process, pages) = (self.process, self.pages);
        let block = Range::at(change.address(), pages.huge);
        let is_own =
            block.overlapping(&self.facts.mappings, |m| m.range).iter().all(Mapping::is_anonymous);

        Ok(match change {
            Change::Split(_)
            | Change::Trim { .. }
            | Change::SplitPartial(_)
            | Change::Demote(_)
                if !is_own =>
            {
                Err(SkipReason::Unsuitable)?
            }
            // Some kernels forget that a page was write-protected when they free it for holding zeros.
            Change::Trim { at, .. } | Change::SplitPartial(at)
                if self.guard.has_userfaultfd(at) =>
            {
                Err(SkipReason::Userfaultfd)?
            }
            Change::Trim { at, least } if self.zeros(at).is_none_or(|zeros| zeros < least) => {
                Err(SkipReason::Busy)?
            }
            Change::Collapse { at, most, lift } => self.collapse(at, most, lift, false)?,
            Change::Prefault(at) => self.collapse(at, pages.huge, None, true)?,
            Change::CollapseFile { at, most } => self.collapse_file(at).map(|()| most)?,
            // A hole that was punched since would be filled, which a quota may not afford.
            Change::Remap(at) if self.unchanged(at)?.has_quota() => Err(SkipReason::Quota)?,
            Change::Remap(at) => {
                self.batch.collapse(Range::at(at, pages.huge))?.map(|()| Bytes::ZERO)?
            }
            Change::Split(at) | Change::Trim { at, .. } => {
                self.hints.iter_mut().for_each(|hints| hints.withdraw(block));
                self.batch
                    .split(Range::at(at, pages.base))?
                    .then_some(())
                    .ok_or(SkipReason::Busy)?;
                match after_split(process, pages, at)? {
                    // A block that the pagefit kernel is moving looks empty, and comes back huge.
                    Bytes::ZERO if self.hints.is_some() => Err(SkipReason::Busy)?,
                    resident => resident,
                }
            }
            Change::SplitPartial(at) if is_forked(process, pages, at) => Err(SkipReason::Shared)?,
            Change::SplitPartial(at) => {
                self.batch.split_remains(at, pages)?.then_some(()).ok_or(SkipReason::Cold)?;
                after_split(process, pages, at)?
            }
            Change::Demote(at) => {
                self.hints
                    .as_ref()
                    .is_some_and(|hints| hints.demote(Range::at(at, pages.huge), pages))
                    .then_some(())
                    .ok_or(SkipReason::Busy)?;
                after_split(process, pages, at)?
            }
            Change::Advise { range, from, to } => {
                let mapping =
                    mapping_at(&self.facts.mappings, range.start).ok_or(SkipReason::Unsuitable)?;
                let stops_own = (mapping.advice, to) == (Some(Advice::Large), Advice::Small);
                (mapping.advice == from || stops_own).then_some(()).ok_or(SkipReason::OptedOut)?;
                self.announce(Entry::Advised(range, to))?;
                self.batch.advise(range, to)?.then_some(Bytes::ZERO).ok_or(SkipReason::Busy)?
            }
        })
    }
}

impl Target {
    pub fn change(
        &mut self,
        changes: &[Change],
        limit: Duration,
        capabilities: &Capabilities,
    ) -> Reply {
        let is_recent = self.guard.has_recent_flags();
        let needs_flags = |c: &Change| {
            matches!(c, Change::Advise { .. } | Change::Collapse { lift: Some(_), .. })
                || matches!(c, Change::Trim { .. } | Change::SplitPartial(_)) && !is_recent
        };
        let cpu = own_cpu_time();
        let Ok(facts) = self.guard.gather(
            &self.process,
            &self.backend,
            capabilities,
            changes.iter().any(needs_flags),
        ) else {
            return Reply::Nothing;
        };
        let (checks, began) = (own_cpu_time() - cpu, Instant::now());
        // Without a journal, the time is that of a launched program, which has other work waiting.
        let most_aside = if self.journals.is_some() { WARMING } else { limit };
        let may_warm = limit <= WARMING
            && self.pages.huge <= LARGEST_WARMED
            && facts.headroom > self.pages.huge * 2;
        let mut executor = Executor {
            process: &self.process,
            batch: self.backend.batch(&self.process),
            guard: &mut self.guard,
            facts,
            scanned: &self.scanned,
            journals: self.journals.as_ref(),
            hints: self.hints.as_mut(),
            pages: self.pages,
            may_prefault: capabilities.prefault,

            aside: Duration::ZERO,
        };
        let (mut outcomes, mut failure, mut stall) = (Vec::new(), None, Duration::ZERO);
        for &change in changes {
            // It may be slow, so it comes before the checks.
            let takes_a_page = matches!(change, Change::Collapse { .. } | Change::Prefault(_));
            let cold = Instant::now();
            if may_warm && takes_a_page && self.warming.is_needed() {
                executor.batch.warm(self.pages.huge);
            }
            let warming = cold.elapsed();
            executor.aside += warming;
            let fail = |cause: String, is_transient| Some(Failure { cause, is_transient });
            match executor.make(change) {
                Ok(size) => outcomes.push(Ok(size)),
                Err(Refusal::Skipped(reason)) => outcomes.push(Err(reason)),
                // Hints get the same done, only later.
                Err(Refusal::Unreachable(RemoteError::NoHelper)) if executor.hints.is_some() => {
                    outcomes.push(Err(SkipReason::Hinted))
                }
                Err(Refusal::Unreachable(error)) => {
                    failure = fail(error.to_string(), error == RemoteError::NotNow)
                }
                Err(Refusal::Unjournalled(error)) => {
                    failure = fail(format!("cannot write its journal: {error}"), false)
                }
            }
            // The time of the last change tells how long the next will take.
            let before =
                std::mem::replace(&mut stall, began.elapsed().saturating_sub(executor.aside));
            if takes_a_page {
                self.warming.time(warming.max(stall.saturating_sub(before)));
            }
            let is_short = matches!(
                outcomes.last(),
                Some(Err(SkipReason::Fragmented | SkipReason::MemoryLimit))
            );
            if failure.is_some()
                || is_short
                || stall * 2 > limit + before
                || executor.aside > most_aside
            {
                break;
            }
        }
        Reply::Changed { outcomes, stall, aside: executor.aside, checks, failure }
    }
}
