//! The extra care that a running service gets: paced changes, a journal, and long rests.

use crate::journal::{Journal, Journals};
use pagefit_core::division::did_not_help;
use pagefit_core::profile::{Kind, Sample};
use pagefit_linux::process::Folder;
use std::io;
use std::rc::Rc;
use std::time::Duration;

/// The stall limit is for each period of this length.
pub const PERIOD: Duration = Duration::from_millis(250);

/// Spaces out batches of changes, over a whole family of processes.
pub struct Throttle {
    pub limit: Duration,
    pub next: Duration,
}

impl Throttle {
    pub fn new(limit: Duration) -> Self {
        Self { limit, next: Duration::ZERO }
    }

    /// One change cannot be cut short, so a batch seldom takes just the limit. The rest makes up
    /// for that.
    pub fn done(&mut self, began: Duration, ended: Duration) {
        let used = (ended - began).div_duration_f64(self.limit).clamp(0.5, 40.0);
        self.next = began + PERIOD.mul_f64(used);
    }
}

pub struct Service {
    pub throttle: Throttle,
    pub journals: Rc<Journals>,
    /// That of the process that the user named.
    pub top: Rc<Journal>,
}

impl Service {
    pub fn journal(&self, process: &Folder) -> io::Result<Rc<Journal>> {
        if self.journals.path(process).is_some_and(|path| path == self.top.path()) {
            return Ok(self.top.clone());
        }
        self.journals.take(process).map(Rc::new)
    }
}

/// Moves a time up to a multiple of `period`, so that the chores of many processes share a wake-up.
pub fn on_the_beat(time: Duration, period: Duration) -> Duration {
    period.saturating_mul(time.div_duration_f64(period).ceil() as u32)
}

/// A stretch of a process's CPU time, and how much of it waited for scattered memory.
#[derive(Clone, Copy, Default)]
struct Stretch {
    cpu: f64,
    stalled: f64,
    misses: usize,
}

impl Stretch {
    /// In percent, if enough was seen for it to be within a tenth or so.
    fn share(self) -> Option<f64> {
        (self.misses >= 100 && self.cpu >= 0.5)
            .then(|| (100.0 * self.stalled / self.cpu).min(100.0))
    }
}

/// The time before ends when this share of the memory has been changed.
const STEP: f64 = 0.1;

/// Compares the time before most of the changes with the time after them.
#[derive(Default)]
pub struct Effect {
    before: Stretch,
    after: Stretch,
    /// The CPU time at the last look, once sampling has begun.
    cpu: Option<f64>,
    /// The share of memory that had been changed when `after` began.
    changed: f64,
    /// Whether it had huge pages before it could be seen without them.
    pub is_blind: bool,
}

impl Effect {
    /// Takes the samples since the last look, the CPU time so far, and the share of memory changed.
    pub fn observe(&mut self, samples: &[Sample], cpu: f64, changed: f64) {
        if self.cpu.is_none() && samples.is_empty() {
            return;
        }
        let Some(earlier) = self.cpu.replace(cpu) else { return };
        if changed > self.changed + STEP {
            (self.after, self.changed) = (Stretch::default(), changed);
        }
        let stretch = if self.changed == 0.0 { &mut self.before } else { &mut self.after };
        stretch.cpu += cpu - earlier;
        for miss in samples.iter().filter(|sample| sample.kind == Kind::Miss) {
            (stretch.stalled, stretch.misses) =
                (stretch.stalled + miss.seconds(), stretch.misses + 1);
        }
    }

    /// The share of memory that may be changed, if more would spoil the comparison.
    pub fn room(&self) -> Option<f64> {
        (!self.is_blind && self.before.share().is_none()).then_some(STEP)
    }

    pub fn is_no_better(&self) -> bool {
        let shares = self.before.share().zip(self.after.share());
        !self.is_blind
            && self.after.misses >= 1000
            && shares.is_some_and(|(a, b)| did_not_help(a, b))
    }

    pub fn shares(&self) -> (Option<f64>, Option<f64>) {
        (self.before.share(), self.after.share())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use pagefit_core::Address;

    /// After a second with 30% of waiting, and then these with half of the memory changed.
    fn effect(misses: usize, seconds: f64) -> Effect {
        let miss = Sample { weight_ns: Some(1_000_000), ..Sample::new(Address(0), 0, Kind::Miss) };
        let mut effect = Effect::default();
        effect.observe(&[miss], 0.0, 0.0);
        effect.observe(&[miss; 300], 1.0, 0.0);
        effect.observe(&vec![miss; misses], 1.0 + seconds, 0.5);
        effect
    }

    #[test]
    fn huge_pages_are_judged_only_on_many_samples_and_a_true_baseline() {
        assert!(effect(3100, 10.0).is_no_better());
        assert!(!effect(2400, 10.0).is_no_better());
        assert!(!effect(310, 1.0).is_no_better());
        assert!(!Effect { is_blind: true, ..effect(3100, 10.0) }.is_no_better());
    }
}
