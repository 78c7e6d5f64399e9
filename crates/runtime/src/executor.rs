//! Carries out changes on one process, each after its guard.

use crate::guard::{Facts, Guard, mapping_at};
use crate::journal::Journal;
use crate::standing_hints::Hints;
use pagefit_engine::{Change, Outcome};
use pagefit_linux::backend::Batch;
use pagefit_linux::maps::Mapping;
use pagefit_linux::remote::RemoteError;
use pagefit_linux::{Process, text};
use pagefit_types::journal::Entry;
use pagefit_types::memory::{Advice, SkipReason};
use pagefit_types::{Address, Bytes, PageSizes, Range};
use std::io;
use std::rc::Rc;
use std::time::Duration;

/// Why a change was not made.
pub enum Refusal {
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

pub struct Executor<'a> {
    pub process: &'a Process,
    pub batch: Batch<'a>,
    pub guard: &'a mut Guard,
    pub facts: Facts,
    pub scanned: &'a [Mapping],
    pub journals: Option<&'a (Rc<Journal>, Rc<Journal>)>,
    pub hints: Option<&'a mut Hints>,
    pub pages: PageSizes,
    pub may_prefault: bool,
    /// The time that went to reading memory and writing files out, which stalls no one.
    pub aside: Duration,
}

/// A block that has passed its guard.
#[derive(Clone, Copy)]
struct Admitted {
    block: Range,
    added: Bytes,
    lift: Option<Range>,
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

    /// Checks the block of a collapse or a prefault, writes it down, and counts what it will take.
    fn admit(&mut self, change: Change) -> Result<Admitted, Refusal> {
        let (at, size) = (change.address(), self.pages.huge);
        let (most, lift, is_ahead) = match change {
            Change::Collapse { most, lift, .. } => (most, lift, false),
            _ => (size, None, true),
        };
        let block = Range::at(at, size);
        let segment = mapping_at(self.scanned, at).and_then(Mapping::segment);
        let mapping =
            mapping_at(&self.facts.mappings, at).filter(|m| m.advice == Some(Advice::Small));
        let lift = lift
            .filter(|ours| mapping.is_some_and(|m| m.range.overlaps(*ours)))
            .and(mapping.map(|m| m.range));
        let added =
            self.guard.check_block(self.process, &mut self.facts, at, segment, lift.is_some())?;
        if added > most {
            // A block that has become empty is being unmapped, as when its program ends.
            return Err(
                if added == size { SkipReason::Unsuitable } else { SkipReason::Sparse }.into()
            );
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
        (self.facts.headroom, self.facts.free) =
            (self.facts.headroom.saturating_sub(added), self.facts.free.saturating_sub(size));
        Ok(Admitted { block, added, lift })
    }

    fn collapse(&mut self, admitted: Admitted) -> Result<Bytes, Refusal> {
        let Admitted { block, lift, .. } = admitted;
        match self.collapse_lifting(block, lift) {
            Err(Refusal::Skipped(reason @ (SkipReason::Refused | SkipReason::MemoryLimit))) => {
                self.retry(block, lift, reason)?
            }
            result => result?,
        }
        Ok(self.note_collapse(admitted))
    }

    /// Shared memory cannot be taken back, so only what succeeded there is written down.
    fn note_collapse(&self, Admitted { block, added, .. }: Admitted) -> Bytes {
        let segment = mapping_at(self.scanned, block.start).and_then(Mapping::segment);
        if let Some((segment, (_, top))) = segment.zip(self.journals) {
            let offset = segment.offset_of(block.start);
            _ = top.note(Entry::Shared { segment: segment.id, offset, added });
        }
        added
    }

    /// Makes one change, or the first so many of some collapses or prefaults of adjacent blocks. Those take one call,
    /// since each call has every CPU drain its lists of pages.
    pub fn make_run(&mut self, run: &[Change]) -> Vec<Result<Bytes, Refusal>> {
        let adjacent = run.iter().filter(|_| run.len() > 1);
        let admitted = Vec::from_iter(adjacent.map_while(|&change| self.admit(change).ok()));
        let Some((first, last)) = admitted.first().zip(admitted.last()) else {
            return vec![self.make(run[0])];
        };
        let whole = self.batch.collapse(Range::new(first.block.start, last.block.end));
        // A failure does not say which blocks it spared, and a second collapse of those costs nothing.
        let mut outcomes = Vec::new();
        for block in admitted {
            let outcome = if whole == Ok(Ok(())) {
                Ok(self.note_collapse(block))
            } else {
                self.collapse(block)
            };
            let is_last =
                matches!(outcome, Err(Refusal::Unreachable(_) | Refusal::Unjournalled(_)));
            outcomes.push(outcome);
            if is_last {
                break;
            }
        }
        outcomes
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
        let (file, began) = (
            self.process.dir.mapped_file(mapping).ok_or(SkipReason::Unsuitable)?,
            self.batch.elapsed(),
        );
        text::write_out(&file)?;
        self.aside += self.batch.elapsed().saturating_sub(began);
        text::collapse_file(&file, offset, self.pages.huge)
    }

    fn zeros(&mut self, at: Address) -> Option<Bytes> {
        let (began, fill) = (self.batch.elapsed(), self.process.fill(at, self.pages).ok()?);
        let zeros = self.process.estimate_zeros(at, fill, self.pages);
        self.aside += self.batch.elapsed().saturating_sub(began);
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
            Change::Collapse { .. } | Change::Prefault(_) => {
                self.admit(change).and_then(|block| self.collapse(block))?
            }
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
            Change::Demote(at) => self
                .hints
                .as_mut()
                .is_some_and(|hints| hints.demote(Range::at(at, pages.huge), pages))
                .then_some(pages.huge)
                .ok_or(SkipReason::Busy)?,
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
