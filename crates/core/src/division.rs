//! Divides a machine's budgets among its services, by gain for each byte.

use crate::Bytes;
use std::{iter::Sum, ops};

/// A huge page that exists counts this much more. It has removed a part of the stall that it is
/// judged by, and the rest is a margin, so that near equals do not take turns.
const INCUMBENCY: f64 = 2.5;

/// An amount of each budget.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Share {
    /// Resident memory that pagefit adds.
    pub added: Bytes,
    /// Memory that it puts in huge pages.
    pub huge: Bytes,
}

impl Share {
    pub const ALL: Self = Self { added: Bytes::MAX, huge: Bytes::MAX };

    fn each(self, other: Self, join: fn(Bytes, Bytes) -> Bytes) -> Self {
        Self { added: join(self.added, other.added), huge: join(self.huge, other.huge) }
    }

    pub fn least(self, other: Self) -> Self {
        self.each(other, Bytes::min)
    }

    pub fn most(self, other: Self) -> Self {
        self.each(other, Bytes::max)
    }

    pub fn saturating_sub(self, other: Self) -> Self {
        self.each(other, Bytes::saturating_sub)
    }

    /// The largest part of it, in both amounts alike, that fits.
    fn within(self, room: Self) -> Self {
        let fits = |own: Bytes, room: Bytes| if own <= room { 1.0 } else { room.share_of(own) };
        let part = fits(self.added, room.added).min(fits(self.huge, room.huge));
        Self { added: self.added.scale(part), huge: self.huge.scale(part) }.least(room)
    }
}

impl ops::Add for Share {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        self.each(other, ops::Add::add)
    }
}

impl Sum for Share {
    fn sum<I: Iterator<Item = Self>>(iter: I) -> Self {
        iter.fold(Self::default(), ops::Add::add)
    }
}

/// Some blocks of like heat.
#[derive(Clone, Copy, Debug, Default)]
pub struct Bid {
    /// The CPU seconds that huge pages there should save in each second.
    pub gain: f64,
    pub cost: Share,
    /// Whether they are pagefit's huge pages already.
    pub is_held: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Bidder {
    pub bids: Vec<Bid>,
    /// Its own budgets.
    pub cap: Share,
}

/// What each may hold. What nobody bid for is split evenly, as room to grow until the next division.
pub fn divide(bidders: &[Bidder], total: Share) -> Vec<Share> {
    let worth = |bid: &Bid| {
        let cost = bid.cost.huge.share_of(total.huge + Bytes(1))
            + bid.cost.added.share_of(total.added + Bytes(1));
        (bid.gain + 1e-12) * if bid.is_held { INCUMBENCY } else { 1.0 } / cost
    };
    let owned =
        bidders.iter().enumerate().flat_map(|(i, b)| b.bids.iter().map(move |bid| (i, bid)));
    let mut ranked: Vec<_> = owned.map(|(i, bid)| (worth(bid), i, bid.cost)).collect();
    ranked.sort_by(|a, b| b.0.total_cmp(&a.0));

    let (mut shares, mut left) = (vec![Share::default(); bidders.len()], total);
    for (_, i, cost) in ranked {
        let given = cost.within(left.least(bidders[i].cap.saturating_sub(shares[i])));
        (shares[i], left) = (shares[i] + given, left.saturating_sub(given));
    }
    let count = bidders.iter().filter(|b| b.cap != Share::default()).count().max(1) as u64;
    let spare = Share { added: Bytes(left.added.0 / count), huge: Bytes(left.huge.0 / count) };
    shares.iter().zip(bidders).map(|(&share, bidder)| (share + spare).least(bidder.cap)).collect()
}

/// Whether huge pages did nothing for a process, from the percentages of its time that waited for
/// memory before and after. One that does little else goes faster, and waits for the same share.
pub fn did_not_help(before: f64, after: f64) -> bool {
    before <= 60.0 && after >= before
}
