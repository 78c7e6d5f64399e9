//! Estimates a block's stall from its own samples and from those of its neighbours, its pool.

use crate::cost::Heat;
use crate::space::Block;

/// The stalls are for one block.
pub struct Pool {
    least: f64,
    mean: f64,
    most: f64,
    /// The same without the few blocks that draw many samples.
    most_usual: f64,
    /// How far a block's own samples count against its neighbours', from 0 to 1.
    own_share: f64,
    /// The blocks' squared distances from their mean, and how much of that chance explains.
    scatter: f64,
    chance: f64,
}

impl Pool {
    fn of(blocks: &[Block], weight: f64) -> Self {
        let (mut all, mut capped) = (Heat::default(), Heat::default());
        for block in blocks {
            (all, capped) = (all.plus(block.heat), capped.plus(block.heat.capped()));
        }
        let count = blocks.len() as f64;
        Self {
            least: capped.at_least() / count,
            mean: capped.stall / count,
            most: all.at_most(weight) / count,
            most_usual: capped.at_most(weight) / count,
            // The posterior mean of a Poisson rate has this share under an exponential prior.
            own_share: all.count() / (all.count() + count),
            scatter: blocks.iter().map(|b| (b.heat.stall - all.stall / count).powi(2)).sum(),
            chance: all.variance,
        }
    }

    /// A mapping's pools of `size` blocks, where one sample stands for `weight` seconds.
    pub fn all(blocks: &[Block], size: usize, weight: f64) -> Vec<Self> {
        let mut pools = Vec::from_iter(blocks.chunks(size).map(|own| Self::of(own, weight)));
        // In a large mapping each has too few samples to rule out chance, where together they have
        // plenty. So each is believed up to the median of those that have small blocks, less two
        // standard deviations of its rank.
        let small =
            pools.iter().zip(blocks.chunks(size)).filter(|(_, own)| own.iter().any(|b| !b.huge));
        let mut means = Vec::from_iter(small.map(|(pool, _)| pool.mean));
        if let Some(rank) = (means.len() / 2).checked_sub(means.len().isqrt() + 1) {
            let typical = *means.select_nth_unstable_by(rank, f64::total_cmp).1;
            pools.iter_mut().for_each(|pool| pool.least = pool.least.max(pool.mean.min(typical)));
        }
        // Where neighbours differ only by chance, a block's own samples say nothing more.
        let (scatter, chance) =
            pools.iter().fold((0.0, 0.0), |sum, pool| (sum.0 + pool.scatter, sum.1 + pool.chance));
        let real = if scatter > chance { 1.0 - chance / scatter } else { 0.0 };
        pools.iter_mut().for_each(|pool| pool.own_share = pool.own_share.min(real));
        pools
    }

    /// The stall that is beyond chance, in a block with these samples.
    pub fn at_least(&self, own: Heat) -> f64 {
        own.at_least().max(self.least)
    }

    /// The best guess. Without evidence for the pool it is none, since a lone sample may be misread.
    pub fn likely(&self, own: Heat) -> f64 {
        let share = if self.least > 0.0 { self.own_share } else { 0.0 };
        own.at_least().max(self.least + share * (own.stall - self.least))
    }

    /// The most that the neighbours could have, unless the block's own samples rule that out.
    pub fn at_most(&self, own: Heat) -> f64 {
        self.most.clamp(own.stall, own.at_most(0.0) + self.most_usual)
    }
}
