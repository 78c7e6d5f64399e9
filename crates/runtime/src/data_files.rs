//! Remembers which of a process's mapped files must stay in small pages.

use pagefit_linux::data_file::{self, QUIET};
use pagefit_linux::maps::Mapping;
use pagefit_linux::process::ProcDir;
use pagefit_types::memory::{Origin, Segment, SkipReason};
use pagefit_types::{Bytes, Range};
use std::collections::BTreeMap;
use std::time::Instant;

pub struct DataFiles {
    huge: Bytes,
    is_trusted: bool,
    /// What the last check of each mapping found, and when.
    checked: BTreeMap<Segment, (Option<SkipReason>, Instant)>,
}

impl DataFiles {
    pub fn new(huge: Bytes, is_trusted: bool) -> Self {
        Self { huge, is_trusted, checked: BTreeMap::new() }
    }

    pub fn check(&mut self, process: &ProcDir, mapping: &Mapping) {
        let refusal = data_file::check(process, mapping, self.huge, self.is_trusted).err();
        self.checked.extend(mapping.segment().map(|segment| (segment, (refusal, Instant::now()))));
    }

    /// A file that has never been checked counts as cold.
    pub fn refusal(&self, segment: Segment) -> Option<SkipReason> {
        self.checked.get(&segment).map_or(Some(SkipReason::Cold), |known| known.0)
    }

    /// Gives each data file of a scan its refusal. It checks those in which the engine has `leads`, once in
    /// each time that a file can fall quiet. So a file that draws no misses is never opened.
    pub fn judge(
        &mut self,
        process: &ProcDir,
        (tunable, all): (&mut [(Range, Origin)], &[Mapping]),
        leads: &[Range],
    ) {
        let before = std::mem::take(&mut self.checked);
        for (range, origin) in tunable {
            let Origin::Mapped { segment, refusal, .. } = origin else { continue };
            let known = before.get(segment).copied();
            self.checked.extend(known.map(|known| (*segment, known)));
            // A lead takes in the blocks on either side, which may be another mapping's.
            let inside = range.inner(self.huge);
            let inside = Range::new(inside.start + self.huge, inside.end - self.huge);
            if !inside.overlapping(leads, |lead| *lead).is_empty()
                && known.is_none_or(|(_, when)| when.elapsed() >= QUIET)
            {
                range.overlapping(all, |m| m.range).iter().for_each(|m| self.check(process, m));
            }
            *refusal = self.refusal(*segment);
        }
    }
}
