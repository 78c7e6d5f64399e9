//! What the scheduler knows of a service.

use crate::allocator::Claim;
use crate::claims::Claims;
use crate::{Departure, Memory};
use pagefit_types::Bytes;
use std::collections::BTreeMap;
use std::time::Duration;

#[derive(Default)]
pub struct Standing {
    pub since: Duration,
    /// When its huge budget last changed.
    pub limited: Duration,
    /// The claims of its last plan, with like ones joined, and what it held besides.
    pub claims: Vec<Claim>,
    pub fixed: Option<Memory>,
    /// What the journals held when it was added, until its processes have been scanned.
    pub came_with: Memory,
    pub gain: f64,
    pub unmet_gain: f64,
    /// Both together, with the first counted twice, over the last few minutes.
    pub worth: f64,
    /// When it was last found to have new waste, beyond its budget.
    pub wasteful: Option<Duration>,
    pub leaving: Option<Departure>,
    /// For how many intervals it has been leaving without giving anything back, and what it held then.
    pub stuck: (u32, Bytes),
    /// The size of its huge pages when its plan was last saved.
    pub saved: Bytes,
}

impl Standing {
    pub fn new(now: Duration, saved: Bytes) -> Self {
        Self { since: now, saved, ..Self::default() }
    }

    /// Claims within a factor of two are joined, so that a division costs little for each service.
    pub fn take(&mut self, claims: Claims, held: Memory) {
        self.fixed = Some(held - claims.held());
        let mut joined: BTreeMap<_, Claim> = BTreeMap::new();
        let key = |claim: &Claim| {
            (claim.gain.to_bits() >> 52, claim.cost.added.0.leading_zeros(), claim.cost.huge)
        };
        for alike in claims.claims.chunk_by(|a, b| key(a) == key(b)) {
            let sum = joined.entry(key(&alike[0])).or_insert(Claim {
                gain: 0.0,
                cost: Memory::NONE,
                count: 0,
                owner: 0,
            });
            for claim in alike.iter().filter(|claim| claim.count > 0) {
                (sum.gain, sum.cost, sum.count) =
                    (sum.gain + claim.gain, sum.cost + claim.cost, sum.count + 1);
            }
        }
        let each = |total: Bytes, count: u64| Bytes(total.0.div_ceil(count));
        let mean = |Claim { gain, cost, count, owner }| {
            let cost = Memory { added: each(cost.added, count), huge: each(cost.huge, count) };
            Claim { gain: gain / count as f64, cost, count, owner }
        };
        self.claims = joined.into_values().filter(|sum| sum.count > 0).map(mean).collect();
    }
}
