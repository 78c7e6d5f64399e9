//! The one cost model: what a huge page saves, and what it costs to make, both in seconds.

use crate::constants::{AVOIDED, CHANCE, COST_HALF_LIFE, HORIZON};
use pagefit_types::Bytes;
use pagefit_types::memory::Content;
use pagefit_types::profile::Calibration;
use std::time::Duration;

const GIB: Bytes = Bytes::mib(1024);

/// The samples that fell in some memory. Both figures decay.
#[derive(Clone, Copy, Debug, Default)]
pub struct Heat {
    /// The seconds of waiting that they stand for.
    pub stall: f64,
    /// The sum of their squares. One sample stands for more time while sampling is slow.
    pub variance: f64,
}

impl Heat {
    pub fn of_sample(seconds: f64) -> Self {
        Self { stall: seconds, variance: seconds * seconds }
    }

    /// How many samples of equal weight would tell as much.
    pub fn count(self) -> f64 {
        if self.variance > 0.0 { self.stall * self.stall / self.variance } else { 0.0 }
    }

    pub fn plus(self, other: Self) -> Self {
        Self { stall: self.stall + other.stall, variance: self.variance + other.variance }
    }

    pub fn times(self, factor: f64) -> Self {
        // Arithmetic is slow on numbers that have decayed to almost nothing.
        let factor = if self.count() < 1e-6 { 0.0 } else { factor };
        Self { stall: self.stall * factor, variance: self.variance * factor }
    }

    /// As much of it as could be chance. One hot block then cannot make its neighbours look hot.
    pub fn capped(self) -> Self {
        if self.count() > CHANCE { self.times(CHANCE / self.count()) } else { self }
    }

    /// The stall that is beyond chance: two standard deviations below that of the samples.
    pub fn at_least(self) -> f64 {
        if self.count() > 4.0 { self.stall * (1.0 - 2.0 / self.count().sqrt()) } else { 0.0 }
    }

    /// The most stall that so few samples could hide, if each stands for `weight` seconds. It is
    /// about the upper 98% bound of a Poisson count.
    pub fn at_most(self, weight: f64) -> f64 {
        self.stall + 2.0 * self.variance.sqrt() + 4.0 * weight
    }
}

/// How many of a mapping's samples fell on zeros, and how many would if those were used as the rest is.
#[derive(Clone, Copy, Debug, Default)]
pub struct ZeroReads {
    seen: f64,
    expected: f64,
}

impl ZeroReads {
    pub fn add(&mut self, content: Content, share_of_zeros: f64) {
        // Old samples fade, so that a new phase takes over.
        let kept = 1.0 - share_of_zeros / (8.0 * AVOIDED.0);
        self.seen = self.seen * kept + f64::from(u8::from(content == Content::Zeros));
        self.expected = self.expected * kept + share_of_zeros;
    }

    pub fn are_avoided(self) -> bool {
        self.expected >= AVOIDED.0 && self.seen < self.expected * AVOIDED.1
    }
}

#[derive(Clone, Debug)]
pub struct CostModel {
    pub calibration: Calibration,
    /// The seconds that collapsing a GiB takes, by the last few dozen collapses, and when they ended.
    collapse: f64,
    timed: Duration,
}

impl CostModel {
    pub fn new(calibration: Calibration) -> Self {
        Self { collapse: calibration.collapse, calibration, timed: Duration::ZERO }
    }

    /// A time of slow collapses must not rule out all later ones, which alone could show that it is over.
    fn collapse(&self, now: Duration) -> f64 {
        let kept = 0.5_f64.powf((now - self.timed).div_duration_f64(COST_HALF_LIFE));
        self.calibration.collapse + (self.collapse - self.calibration.collapse) * kept
    }

    /// Takes the time of a batch that collapsed `count` blocks of `size`. One wait for compaction
    /// says little of the next, so it counts as four collapses at most.
    pub fn time_collapses(&mut self, count: usize, size: Bytes, took: Duration, now: Duration) {
        let before = self.collapse(now);
        let each = (took.as_secs_f64() / (size * count as u64).share_of(GIB)).min(4.0 * before);
        (self.collapse, self.timed) =
            (before + (each - before) * count as f64 / (count + 32) as f64, now);
    }

    /// The gain, in seconds a second, at which collapsing `size` repays itself within `horizon`.
    pub fn break_even(&self, size: Bytes, horizon: Duration, now: Duration) -> f64 {
        self.collapse(now) * size.share_of(GIB) / horizon.as_secs_f64()
    }
}

/// How much longer a process of this age is expected to run.
pub fn horizon(age: Duration) -> Duration {
    HORIZON.0 + age.mul_f64(HORIZON.1)
}
