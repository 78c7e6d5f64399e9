//! What a service asks of the allocator.

use crate::allocator::Claim;
use crate::{Change, Memory, Pid};

/// The claims of a service, each with the change that it leads to if it wins or loses.
#[derive(Default)]
pub struct Claims {
    pub claims: Vec<Claim>,
    pub changes: Vec<(Pid, Change)>,
    /// The CPU seconds in a second that pagefit's pages save, and that more of them would.
    pub gain: f64,
    pub unmet_gain: f64,
    /// The part of both that is in data files.
    pub gain_in_files: f64,
}

impl Claims {
    pub fn push(&mut self, gain: f64, cost: Memory, pid: Pid, change: Change) {
        self.claims.push(Claim { gain, cost, count: 1, owner: 0 });
        self.changes.push((pid, change));
    }

    /// What the huge pages among them hold.
    pub fn held(&self) -> Memory {
        let all = self.claims.iter().zip(&self.changes);
        all.filter(|(_, (_, change))| matches!(change, Change::Split(_)))
            .map(|(claim, _)| claim.cost)
            .sum()
    }
}
