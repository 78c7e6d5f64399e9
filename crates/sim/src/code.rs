//! What a threshold and padding would do to the code of a trace.

use crate::{Event, Kind, PageMap};
use pagefit_types::code::{CLUSTERS, Threshold};
use pagefit_types::{Address, Bytes, Range};
use schemars::JsonSchema;
use serde::Serialize;
use std::collections::BTreeMap;

const HUGE: Bytes = Bytes::mib(2);

/// What the fetches of a trace touch, by region.
#[derive(Default)]
pub struct Touches {
    /// A bit for each cluster, and the instructions.
    regions: BTreeMap<Address, (u32, u64)>,
    instructions: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, JsonSchema)]
pub struct Promoted {
    pub regions: Vec<Address>,
    /// The percentage of the instructions that lie in them.
    pub coverage: f64,
}

impl Touches {
    /// `code` is in address order.
    pub fn add(&mut self, events: &[Event], code: &[Range]) {
        for event in events.iter().filter(|event| event.kind() == Kind::Fetch) {
            let at = event.address();
            self.instructions += event.detail();
            if !Range::at(at, Bytes(1)).overlapping(code, |&range| range).is_empty() {
                let region = self.regions.entry(at.align_down(HUGE)).or_default();
                region.0 |= 1 << (at.0 % HUGE.0 * u64::from(CLUSTERS) / HUGE.0);
                region.1 += event.detail();
            }
        }
    }

    /// The regions that reach the threshold. One that the code fills in part needs `padding`, and
    /// then only that share of the threshold.
    pub fn promoted(&self, code: &[Range], threshold: Threshold, padding: bool) -> Promoted {
        let (mut regions, mut covered) = (Vec::new(), 0);
        for (&at, &(clusters, instructions)) in &self.regions {
            let region = Range::at(at, HUGE);
            let parts = region.overlapping(code, |&range| range).iter();
            let filled = parts.map(|part| part.intersect(region).size()).max().unwrap_or(HUGE);
            let scaled = u64::from(clusters.count_ones()) * HUGE.0 / filled.0;
            if (padding || filled == HUGE) && threshold.is_met_by(scaled as u32) {
                regions.push(at);
                covered += instructions;
            }
        }
        Promoted { regions, coverage: 100.0 * covered as f64 / self.instructions.max(1) as f64 }
    }
}

impl Promoted {
    /// The map with a huge page for each region.
    pub fn apply(&self, map: &PageMap) -> PageMap {
        map.with_pages(&Vec::from_iter(self.regions.iter().map(|&at| Range::at(at, HUGE))), HUGE)
    }
}
