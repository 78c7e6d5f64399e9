//! What a service asks of the allocator.

use crate::allocator::{Claim, allocate};
use crate::{Change, Memory, Pid};

/// The claims of a service, each with the change that it leads to if it wins or loses.
#[derive(Default)]
pub struct Claims {
    pub claims: Vec<Claim>,
    /// The best guess at each one's gain. A small block claims only what is beyond chance.
    pub likely: Vec<f64>,
    pub changes: Vec<(Pid, Change)>,
    /// The CPU seconds in a second that pagefit's pages save, and that more of them would.
    pub gain: f64,
    pub unmet_gain: f64,
    /// The part of both that is in data files.
    pub gain_in_files: f64,
}

impl Claims {
    pub fn push(&mut self, gain: f64, cost: Memory, pid: Pid, change: Change) {
        self.push_guess((gain, gain), cost, pid, change);
    }

    pub fn push_guess(
        &mut self,
        (gain, likely): (f64, f64),
        cost: Memory,
        pid: Pid,
        change: Change,
    ) {
        self.claims.push(Claim { gain, cost, count: 1, owner: 0 });
        self.likely.push(likely);
        self.changes.push((pid, change));
    }

    /// The claims decide which huge pages stay, so that equals do not take turns. What those leave
    /// goes to the best guesses.
    pub fn allocate(&self, total: Memory) -> Vec<(usize, u64)> {
        let mut guesses = self.claims.clone();
        for (i, count) in allocate(&self.claims, &[Memory::ALL], total) {
            match self.changes[i].1.is_split() {
                true if count > 0 => guesses[i].gain = f64::INFINITY,
                true => guesses[i].count = 0,
                false => guesses[i].gain = self.likely[i],
            }
        }
        allocate(&guesses, &[Memory::ALL], total)
    }

    /// What the huge pages among them hold.
    pub fn held(&self) -> Memory {
        let all = self.claims.iter().zip(&self.changes);
        all.filter(|(_, (_, change))| matches!(change, Change::Split(_)))
            .map(|(claim, _)| claim.cost)
            .sum()
    }
}
