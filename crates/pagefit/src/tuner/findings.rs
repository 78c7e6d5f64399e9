//! All that a tuner learned.

use super::{Outcome, Probed};
use pagefit_core::Bytes;
use pagefit_core::code::CodeMapping;
use pagefit_core::plan::Plan;
use pagefit_core::profile::{Profile, Region};
use pagefit_sample::sampler::Source;
use pagefit_sample::symbols::Sites;
use std::time::Duration;

pub struct Findings {
    pub capabilities: Probed,
    pub elapsed: Duration,
    pub peak_resident: Bytes,
    /// Largest first.
    pub outcomes: Vec<Outcome>,
    /// Whether pagefit started the processes itself.
    pub(super) is_launched: bool,
    /// Whether it left a large process alone for being brief.
    pub(super) has_spared: bool,
    /// The plan that it started from.
    pub(super) plan: Option<Box<Plan>>,
    pub(super) regions: Vec<Region>,
    pub(super) code: Vec<CodeMapping>,
    pub(super) sites: Sites,
}

impl Findings {
    /// What a recording found.
    pub fn into_profile(self, source: Source) -> Profile {
        let sampler = self.outcomes.iter().find_map(|outcome| outcome.sampler);
        let mut profile = Profile {
            seconds: self.elapsed.as_secs_f64(),
            cpu_seconds: self.outcomes.iter().fold(0.0, |sum, outcome| sum + outcome.cpu_seconds),
            unknown_seconds: self
                .outcomes
                .iter()
                .fold(0.0, |sum, outcome| sum + outcome.unknown_seconds),
            peak_resident: self.peak_resident,
            basis: source.basis(),
            regions: self.regions,
            code: self.code,
            ..Profile::new(sampler.unwrap_or("timer"), self.capabilities.thp.pages)
        };
        self.sites.resolve(&mut profile);
        profile
    }
}
