//! Remembers which of a process's mapped files must stay in small pages.
//!
//! A file is checked only when the engine wants a huge page in it, so one that is cold is never opened.

use pagefit_linux::data_file::{self, QUIET};
use pagefit_linux::maps::Mapping;
use pagefit_linux::process::ProcDir;
use pagefit_types::Bytes;
use pagefit_types::memory::{Segment, SkipReason};
use std::collections::BTreeMap;
use std::time::Instant;

#[derive(Default)]
pub struct DataFiles {
    /// What the last check of each mapping found, and when.
    checked: BTreeMap<Segment, (Result<(), SkipReason>, Instant)>,
}

impl DataFiles {
    /// Checks a mapping, unless that has been done after `since`.
    pub fn check(
        &mut self,
        process: &ProcDir,
        mapping: &Mapping,
        huge: Bytes,
        since: Instant,
    ) -> Result<(), SkipReason> {
        let segment = mapping.segment().ok_or(SkipReason::Unsuitable)?;
        let known = self.checked.get(&segment).copied().filter(|known| known.1 >= since);
        let found =
            known.unwrap_or_else(|| (data_file::check(process, mapping, huge), Instant::now()));
        self.checked.insert(segment, found);
        found.0
    }

    /// Lets each file be tried again once it may have been left alone for long enough.
    pub fn forget_old(&mut self) {
        self.checked.retain(|_, (_, when)| when.elapsed() < QUIET);
    }

    /// What the last check found. None if there has been none.
    pub fn known(&self, segment: Segment) -> Option<Result<(), SkipReason>> {
        self.checked.get(&segment).map(|known| known.0)
    }
}
