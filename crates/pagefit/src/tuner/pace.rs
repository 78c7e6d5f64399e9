//! Spaces out a chore by what it costs, so that a vast process is looked at less often.

use std::time::Duration;

#[derive(Clone, Copy, Default)]
pub struct Pace {
    pub next: Duration,
}

impl Pace {
    pub fn is_due(self, now: Duration) -> bool {
        now >= self.next
    }

    /// After work from `began` to `ended`, rests for `least`, or `ratio` times as long as it took.
    pub fn done(&mut self, began: Duration, ended: Duration, least: Duration, ratio: u32) {
        self.next = ended + least.max((ended - began) * ratio);
    }
}
