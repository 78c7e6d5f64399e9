//! Measures what huge pages gain in one process, against hot blocks that are held back.
//!
//! The two groups are compared over the same seconds. A change of load moves both alike, where
//! before and after would take it for an effect.
//!
//! Once the rest is huge, the held-back blocks have the TLB to themselves. They would hardly miss if
//! they fitted in it, so a process with little hot memory is not measured.

use crate::constants::{CONTROLS, NO_HELP, PRIOR_ERROR};
use crate::space::{AddressSpace, Arm, Block};
use pagefit_types::Bytes;
use pagefit_types::memory::SkipReason;
use std::time::Duration;

/// The share of a stall that huge pages remove, with its standard error.
#[derive(Clone, Copy, Debug)]
pub struct Effect {
    pub removed: f64,
    error: f64,
}

#[derive(Default)]
pub struct Trial {
    /// The small blocks that the last plan found to be hot.
    pub hot: Bytes,
    enrolled: u32,
    /// When a block last joined.
    joined: Duration,
    /// The mean stall of a block so far. It stands for time, weighted by the load.
    exposure: f64,
    is_over: bool,
    pub effect: Option<Effect>,
}

impl Block {
    pub fn is_held_back(&self) -> bool {
        self.arm.is_some_and(|arm| arm.is_control)
    }
}

/// A group's stall for each unit of exposure, and the square of its relative error. That comes from
/// the spread between its blocks, so it covers both their unequal heat and the chance of sampling.
fn rate(arms: &[Arm], exposure: f64) -> Option<(f64, f64)> {
    let stall: f64 = arms.iter().map(|arm| arm.stall).sum();
    let rate = stall / arms.iter().map(|arm| exposure - arm.joined).sum::<f64>();
    let spread: f64 =
        arms.iter().map(|arm| (arm.stall - rate * (exposure - arm.joined)).powi(2)).sum();
    let count = arms.len() as f64;
    (arms.len() > 1 && stall > 0.0).then(|| (rate, spread * count / (count - 1.0) / stall.powi(2)))
}

impl Trial {
    pub fn is_under_way(&self) -> bool {
        self.enrolled > 0 && !self.is_over
    }

    /// Whether a block that is about to be collapsed joins. One that needs no samples does not.
    pub fn takes(&self, block: &Block) -> bool {
        !self.is_over
            && block.planned.is_none()
            && !block.was_copied
            && block.arm.is_none()
            && !block.was_held_back
    }

    /// Blocks come best first, so the middle one of each few is held back.
    pub fn until_control(&self) -> u32 {
        (CONTROLS.0 + CONTROLS.0 / 2 - 1 - self.enrolled % CONTROLS.0) % CONTROLS.0
    }

    fn join(&mut self, block: &mut Block, is_control: bool, now: Duration) {
        block.arm = Some(Arm { is_control, since: now, joined: self.exposure, stall: 0.0 });
        self.enrolled += 1;
    }

    pub fn enrol(&mut self, block: &mut Block, now: Duration) {
        if self.takes(block) {
            self.join(block, false, now);
            self.joined = now;
        }
    }

    pub fn hold_back(&mut self, block: &mut Block, now: Duration) {
        self.join(block, true, now);
        (block.skipped, block.hint_rank) = (Some(SkipReason::Waiting), None);
    }

    /// Takes a miss that came after `since`, unless it may be from before the block joined.
    pub fn add(&mut self, block: &mut Block, stall: f64, since: Duration) {
        if let Some(arm) = block.arm.as_mut().filter(|arm| arm.since <= since) {
            arm.stall += stall;
            self.exposure += stall / f64::from(self.enrolled);
        }
    }

    /// Weighs the calibration's share against the measured one, each by its precision.
    pub fn correct(&self, calibrated: f64) -> f64 {
        let corrected = self.effect.map_or(calibrated, |Effect { removed, error }| {
            removed + (calibrated - removed) * error.powi(2) / (error.powi(2) + PRIOR_ERROR.powi(2))
        });
        corrected.clamp(NO_HELP, 0.9)
    }

    pub fn shows_no_help(&self) -> bool {
        self.is_over
            && self.effect.is_some_and(|effect| effect.removed + 3.0 * effect.error < NO_HELP)
    }

    /// `reach` is the TLB's, and `weight` the seconds that one sample stands for.
    fn measure(&self, space: &AddressSpace, reach: Bytes, weight: f64) -> Option<Effect> {
        let arms = |is_control: bool| {
            let blocks = space.blocks.iter().filter(|block| block.huge != is_control);
            Vec::from_iter(
                blocks.filter_map(|block| block.arm).filter(|arm| arm.is_control == is_control),
            )
        };
        let group = |arms: &[Arm]| {
            let (rate, spread) = rate(arms, self.exposure)?;
            // A few blocks can agree by chance, but never beyond what their count of samples allows.
            let samples = arms.iter().map(|arm| arm.stall).sum::<f64>() / weight;
            Some((rate, spread.max(1.0 / samples)))
        };
        let controls = arms(true);
        let held_back = Some(space.pages.huge * controls.len() as u64)
            .filter(|&size| size >= reach * CONTROLS.1)?;
        let (huge, small) = (group(&arms(false))?, group(&controls)?);
        // Only this share of their accesses can miss, where nearly all did before.
        let (ratio, missing) = (huge.0 / small.0, 1.0 - reach.share_of(held_back + self.hot));
        let unhelped = ratio * missing / (1.0 - ratio + ratio * missing).max(missing / 2.0);
        Some(Effect {
            removed: 1.0 - unhelped,
            error: ratio.max(0.5) * (huge.1 + small.1).sqrt() / missing,
        })
    }

    /// Ends the trial once it shows a clear gain, or no block has joined since `stale`.
    pub fn review(&mut self, space: &mut AddressSpace, reach: Bytes, weight: f64, stale: Duration) {
        let effect = self.measure(space, reach, weight);
        // It is looked at many times, so the margin is wide.
        let is_clear = effect.is_some_and(|Effect { removed, error }| {
            error < PRIOR_ERROR / 3.0 && removed > 3.0 * error
        });
        if is_clear || self.joined < stale {
            if let Some(Effect { removed, error }) = effect {
                let (removed, margin) = (100.0 * removed, 200.0 * error);
                tracing::debug!(
                    blocks = self.enrolled,
                    "huge pages remove {removed:.0}% ± {margin:.0} of the stall"
                );
            }
            (self.is_over, self.effect) = (true, effect);
            for block in &mut space.blocks {
                block.was_held_back = block.arm.take().is_some_and(|arm| arm.is_control);
            }
        }
    }

    pub fn is_precise(&self) -> bool {
        self.effect.is_some_and(|effect| effect.error < PRIOR_ERROR)
    }
}
