//! Keeps changes within the stall limit, over all the processes of a service.

use crate::constants::STALL_PERIOD;
use std::time::Duration;

#[derive(Clone, Copy, Debug, Default)]
pub struct Throttle {
    /// When the rest ends after the last batch that changed anything, and after the last of all.
    pub last: Duration,
    pub next: Duration,
}

impl Throttle {
    /// One change cannot be cut short, so a batch seldom takes just the limit. The rest after it is
    /// in proportion to what it took, up to ten seconds.
    pub fn charge(&mut self, began: Duration, stall: Duration, limit: Duration) {
        self.next =
            self.next.max(began + STALL_PERIOD.mul_f64(stall.div_duration_f64(limit).min(40.0)));
    }
}
