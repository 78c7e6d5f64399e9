//! The one allocator: it gives the budgets to the claims that gain most for each byte.
//!
//! A service runs it over its blocks of data, shared memory and code. Where services share budgets,
//! the scheduler first runs it over all their claims, and each service gets what its claims won.
//!
//! Huge pages that exist make claims too. One that loses is split, and that is the only way in which
//! a page makes room for a hotter one, or a shrunken budget is met.

use pagefit_types::Bytes;
use pagefit_types::journal::Entry;
use serde::{Deserialize, Serialize};
use std::{iter::Sum, ops};

/// An amount of each budget.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Memory {
    /// Resident memory that pagefit adds.
    pub added: Bytes,
    /// Memory that it puts in huge pages.
    pub huge: Bytes,
}

impl Memory {
    pub const NONE: Self = Self { added: Bytes::ZERO, huge: Bytes::ZERO };
    pub const ALL: Self = Self { added: Bytes::MAX, huge: Bytes::MAX };

    /// What a line of a journal holds.
    pub fn of(entry: &Entry, huge: Bytes) -> Self {
        match *entry {
            Entry::Collapsed { added, .. } | Entry::Shared { added, .. } => Self { added, huge },
            _ => Self::NONE,
        }
    }

    fn each(self, other: Self, join: fn(Bytes, Bytes) -> Bytes) -> Self {
        Self { added: join(self.added, other.added), huge: join(self.huge, other.huge) }
    }

    pub fn min(self, other: Self) -> Self {
        self.each(other, Bytes::min)
    }

    pub fn max(self, other: Self) -> Self {
        self.each(other, Bytes::max)
    }

    pub fn times(self, count: u64) -> Self {
        Self { added: self.added * count, huge: self.huge * count }
    }

    /// How many of it fit in `room`.
    pub fn count_in(self, room: Self) -> u64 {
        let fit = |own: Bytes, room: Bytes| room.0.checked_div(own.0).unwrap_or(u64::MAX);
        fit(self.added, room.added).min(fit(self.huge, room.huge))
    }
}

impl ops::Add for Memory {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        self.each(other, ops::Add::add)
    }
}

/// It stops at zero.
impl ops::Sub for Memory {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        self.each(other, Bytes::saturating_sub)
    }
}

impl Sum for Memory {
    fn sum<I: Iterator<Item = Self>>(iter: I) -> Self {
        iter.fold(Self::NONE, ops::Add::add)
    }
}

/// Some huge pages that are alike.
#[derive(Clone, Copy, Debug)]
pub struct Claim {
    /// The CPU seconds that each should save in a second.
    pub gain: f64,
    pub cost: Memory,
    pub count: u64,
    /// An index into the caps.
    pub owner: usize,
}

/// Returns the index of each claim, best first, with the number of its pages that fit both the
/// `total` and its owner's cap. A claim's price is its share of each budget, so the scarcer one rules.
pub fn allocate(claims: &[Claim], caps: &[Memory], total: Memory) -> Vec<(usize, u64)> {
    let value = |claim: &Claim| {
        let share = |cost: Bytes, all: Bytes| cost.share_of(all + Bytes(1));
        let price = share(claim.cost.added, total.added) + share(claim.cost.huge, total.huge);
        claim.gain / price.max(1e-30)
    };
    let mut ranked: Vec<(f64, usize)> = claims.iter().map(value).zip(0..).collect();
    ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
    let (mut caps, mut left) = (caps.to_vec(), total);
    let grant = |(_, i): (f64, usize)| {
        let Claim { cost, count, owner, .. } = claims[i];
        let count = count.min(cost.count_in(left.min(caps[owner])));
        (left, caps[owner]) = (left - cost.times(count), caps[owner] - cost.times(count));
        (i, count)
    };
    ranked.into_iter().map(grant).collect()
}
