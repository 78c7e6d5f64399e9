//! What a run comes to, by the linear model of the SpOT paper: stalls add up, and none overlap.

use crate::schemes::{Exposed, Schemes};
use crate::{Contiguity, Geometry, Predictions};
use pagefit_types::{Address, Bytes};
use schemars::JsonSchema;
use serde::Serialize;
use std::collections::BTreeMap;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, JsonSchema)]
pub struct Unmapped {
    /// Its place in the trace, from 1.
    pub event: u64,
    pub address: Address,
}

/// Events that the page tables do not map are in none but their own. Counts are of data unless
/// their name says code.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, JsonSchema)]
pub struct Counts {
    pub instructions: u64,
    /// Blocks of instructions.
    pub fetches: u64,
    /// Loads and stores.
    pub accesses: u64,
    pub loads: u64,
    /// The events that the page map lacks. No other count includes them.
    pub unmapped: u64,
    pub first_unmapped: Option<Unmapped>,
    /// Of data, as is each count that does not say code.
    pub first_level_misses: u64,
    /// Misses of both levels. Each is a page walk.
    pub misses: u64,
    pub misses_by_size: BTreeMap<Bytes, u64>,
    /// The entries that walks read.
    pub walk_references: u64,
    pub walk_cycles: u64,
    pub code_first_level_misses: u64,
    pub code_misses: u64,
    pub code_walk_cycles: u64,
    /// The cache misses that cost time.
    pub memory_stalls: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
pub struct Scheme {
    pub name: &'static str,
    /// The walks for data that the program waits for.
    pub walks: u64,
    pub cycles: u64,
    /// Those cycles, in percent of the ideal ones. Null for a trace without instructions.
    pub overhead: Option<f64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, JsonSchema)]
pub struct Report {
    #[serde(flatten)]
    pub counts: Counts,
    /// What the trace would take if translation were free.
    pub ideal_cycles: Option<u64>,
    /// Plain paging, and then each proposal. Those, and the fields below, need physical addresses.
    pub schemes: Vec<Scheme>,
    pub contiguity: Option<Contiguity>,
    /// The spacing of hybrid coalescing's anchors.
    pub anchor_distance: Option<Bytes>,
    /// SpOT's guesses. They need instructions in the trace.
    pub predictions: Option<Predictions>,
    /// The loads that run while a prediction is unverified, in percent of the instructions.
    pub unsafe_loads: Option<f64>,
}

impl Report {
    /// All that the trace takes with plain paging.
    pub fn cycles(&self) -> Option<u64> {
        Some(self.ideal_cycles? + self.counts.walk_cycles + self.counts.code_walk_cycles)
    }

    pub(crate) fn new(
        geometry: &Geometry,
        counts: Counts,
        contiguity: Option<Contiguity>,
        proposals: Option<&Schemes>,
    ) -> Self {
        let Counts { instructions, misses, walk_cycles, .. } = counts;
        let ideal = (instructions > 0).then(|| {
            instructions as f64 * geometry.timing.cycles_per_instruction
                + counts.memory_stalls as f64 * f64::from(geometry.timing.memory_cycles)
        });
        let scheme = |name, Exposed { walks, cycles }| Scheme {
            name,
            walks,
            cycles,
            overhead: ideal.map(|ideal| 100.0 * cycles as f64 / ideal),
        };
        let mut schemes = vec![scheme("paging", Exposed { walks: misses, cycles: walk_cycles })];
        let spot = proposals.zip(ideal);
        schemes.extend(spot.map(|(all, _)| scheme("SpOT", all.spot)));
        if let Some(all) = proposals {
            // Its misses are not paging's, so they cost the mean.
            let cycles =
                (all.hybrid_walks as f64 * walk_cycles as f64 / misses.max(1) as f64) as u64;
            schemes.push(scheme("RMM", all.ranges));
            schemes.push(scheme("Direct Segments", all.segment));
            schemes.push(scheme("hybrid coalescing", Exposed { walks: all.hybrid_walks, cycles }));
        }
        let unsafe_loads = spot.map(|(_, ideal)| {
            let loads_a_cycle = counts.loads as f64 / (ideal + walk_cycles as f64);
            100.0 * walk_cycles as f64 * loads_a_cycle / instructions as f64
        });
        Self {
            counts,
            ideal_cycles: ideal.map(|cycles| cycles as u64),
            schemes,
            contiguity,
            anchor_distance: proposals.map(|all| all.anchor_distance),
            predictions: spot.map(|(all, _)| all.predictor.predictions),
            unsafe_loads,
        }
    }
}
