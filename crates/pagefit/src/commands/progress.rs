//! The lines in which `attach` tells how far it has come.

use pagefit_engine::Status;
use pagefit_types::Bytes;
use std::time::Duration;

/// Progress is told no more often than this, and a queue that stays empty for as long is at its end.
const TELL: Duration = Duration::from_secs(5);
/// The share of the memory that must have changed size for another line.
const STEP: f64 = 0.05;

#[derive(Default)]
pub struct Progress {
    /// When the last line was told, and what was huge then.
    told: (Duration, Bytes),
    /// When work was last seen in the queue.
    busy: Duration,
    owes_the_end: bool,
}

impl Progress {
    pub fn line(&mut self, status: &Status, now: Duration) -> Option<String> {
        let &Status { huge, resident, returned, queued, time_left, .. } = status;
        if queued > Bytes::ZERO {
            self.busy = now;
        }
        let has_moved = Bytes(huge.0.abs_diff(self.told.1.0)).share_of(resident) >= STEP;
        let is_done = now >= self.busy + TELL;
        if now < self.told.0 + TELL || !(has_moved || is_done && self.owes_the_end) {
            return None;
        }
        (self.told, self.owes_the_end) = ((now, huge), !is_done);
        let mut line = format!("{:>4} s: {huge} of {resident} on huge pages", now.as_secs());
        if returned > Bytes::ZERO {
            line += &format!(", {returned} of waste given back");
        }
        if is_done {
            line += "; nothing more to do for now";
        } else if time_left >= TELL {
            // More may be found while the queue is worked off.
            line += &format!("; at least {} s to go", time_left.as_secs());
        }
        Some(line)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_says_once_that_the_work_is_done() {
        let mut progress = Progress::default();
        let lines = (0..60).filter_map(|second| {
            let left = 12_u64.saturating_sub(second);
            let status = Status {
                resident: Bytes::mib(120),
                huge: Bytes::mib(120 - 10 * left),
                queued: Bytes::mib(10 * left),
                time_left: Duration::from_secs(left),
                ..Status::default()
            };
            progress.line(&status, Duration::from_secs(second))
        });
        assert_eq!(
            Vec::from_iter(lines),
            [
                "   5 s: 50 MiB of 120 MiB on huge pages; at least 7 s to go",
                "  10 s: 100 MiB of 120 MiB on huge pages",
                "  15 s: 120 MiB of 120 MiB on huge pages",
                "  20 s: 120 MiB of 120 MiB on huge pages; nothing more to do for now",
            ]
        );
    }
}
