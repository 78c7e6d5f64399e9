//! Knows whether new huge pages are slow to come, as where a VM's host must first back each one.

use pagefit_types::Bytes;
use std::time::Duration;

/// For a moment a warmed page is memory that no budget counts, so none is larger than this.
pub const LARGEST_WARMED: Bytes = Bytes::mib(2);

/// Making a huge page of backed memory takes half of this, and of unbacked memory twice it or more.
const SLOW: Duration = Duration::from_millis(1);
/// Backed and unbacked memory come mixed, so this many pages are warmed after a slow one.
const WARMED: u32 = 16;

#[derive(Default)]
pub struct Warming {
    fast_in_a_row: u32,
}

impl Warming {
    pub fn is_needed(&self) -> bool {
        self.fast_in_a_row < WARMED
    }

    /// Takes the longer of the times that warming a page and collapsing into it took.
    pub fn time(&mut self, took: Duration) {
        self.fast_in_a_row = if took > SLOW { 0 } else { self.fast_in_a_row.saturating_add(1) };
    }
}
