//! Counts every sample, and keeps an even share of them whole.

use crate::unnamed::{KEPT, PAGES};
use pagefit_types::Address;
use pagefit_types::histogram::HistogramBuilder;
use pagefit_types::profile::Sample;

/// A sample, with what is needed to find its mapping and its function.
#[derive(Clone, Copy)]
pub struct Kept {
    /// In nanoseconds, by perf's clock.
    pub time: u64,
    pub pid: u32,
    pub ip: Address,
    pub sample: Sample,
}

pub struct Pile {
    pub counts: HistogramBuilder,
    pub total: u64,
    /// Each with the lot that it drew. Those whose lot is at most `bar` stay.
    kept: Vec<(u32, Kept)>,
    bar: u32,
    state: u64,
}

impl Pile {
    pub fn new() -> Self {
        let counts = HistogramBuilder::new(PAGES.base);
        Self { counts, total: 0, kept: Vec::new(), bar: u32::MAX, state: 0 }
    }

    pub fn add(&mut self, kept: Kept) {
        self.counts.add(kept.sample.address, 1);
        self.total += 1;
        // Every nth sample could fall in with a loop of the program, so they are drawn by lot.
        self.state = self.state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        let lot = (self.state >> 32) as u32;
        self.kept.extend((lot <= self.bar).then_some((lot, kept)));
        while self.kept.len() > KEPT {
            self.bar /= 2;
            self.kept.retain(|&(lot, _)| lot <= self.bar);
        }
    }

    pub fn take_kept(&mut self) -> Vec<Kept> {
        std::mem::take(&mut self.kept).into_iter().map(|(_, kept)| kept).collect()
    }
}
