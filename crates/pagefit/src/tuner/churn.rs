//! Spares a family's brief processes, such as a build's compilers, once it has had a few.
//!
//! Watching one costs more than its data could gain. The code that they share gains from the few
//! that are still watched.

use pagefit_core::Bytes;
use std::time::Duration;

/// A process that ends before it reaches either of these was brief.
const LONG: Duration = Duration::from_secs(1);
const LARGE: Bytes = Bytes::mib(64);
/// So many brief processes in a row make a churn.
const PROOF: u32 = 2;
/// Each further one halves the share that is watched, so many times.
const HALVINGS: u32 = 6;

#[derive(Default)]
pub struct Churn {
    brief_in_a_row: u32,
    spared_in_a_row: u32,
}

pub fn is_brief(age: Duration, size: Bytes) -> bool {
    age < LONG && size < LARGE
}

impl Churn {
    pub fn is_on(&self) -> bool {
        self.brief_in_a_row >= PROOF
    }

    /// A watched process has ended, or a spared one has proved not to be brief.
    pub fn observe(&mut self, was_brief: bool) {
        self.brief_in_a_row = if was_brief { self.brief_in_a_row.saturating_add(1) } else { 0 };
    }

    /// Whether the next process is left alone for as long as it is brief.
    pub fn spares_next(&mut self) -> bool {
        let halvings = (self.brief_in_a_row.saturating_sub(PROOF) + 3).min(HALVINGS);
        let spares = self.is_on() && self.spared_in_a_row + 1 < 1 << halvings;
        self.spared_in_a_row = if spares { self.spared_in_a_row + 1 } else { 0 };
        spares
    }
}
