//! Why a block becomes huge, or stops being so. All of that reasoning is in this file.
//!
//! 1. Samples give each block a stall, in seconds a second. Most have too few, so `pool.rs` judges
//!    each with its neighbours.
//! 2. The cost model says what share of that a huge page removes. That is the block's gain.
//! 3. A small block makes a claim if its gain repays the collapse while the process is likely to run.
//!    So does one that needs no samples: it is in a plan, it holds hot code, a fork split it, it
//!    was held back from a collapse that it had won, or it is dense, and either an earlier run of the
//!    command gained enough, or nothing can sample the process and the block has lasted a while.
//!    A block of a data file must also be wholly in use, so that its huge page adds nothing to the page cache.
//! 4. Each of pagefit's huge pages makes a claim too, for the most that it could be gaining. So does
//!    one that the kernel or the program made, for the waste that `bloat.rs` has found in it.
//! 5. The allocator ranks the claims by gain for each byte. Small blocks that win are collapsed, and
//!    huge ones that lose are split. Only a gain that is beyond chance can make a huge page lose.
//!
//! The one other way to a huge page is `prefault.rs`, for blocks that are still empty.

use crate::claims::Claims;
use crate::constants::{
    DENSE, HORIZON, INCUMBENCY, LEAST_WATCHED, MAX_POOLS, NEVER, POOL, SETTLED,
};
use crate::cost::{CostModel, horizon};
use crate::hints::rank_for;
use crate::pool::Pool;
use crate::process::Process;
use crate::service::Service;
use crate::space::Block;
use crate::{Change, Goal, Memory};
use pagefit_types::Bytes;
use pagefit_types::code::CODE_REMOVED;
use pagefit_types::memory::{Advice, SkipReason};
use std::time::Duration;

/// What the blocks of one process are judged by.
struct Terms {
    now: Duration,
    /// The share of a stall that a huge page removes.
    removed: f64,
    /// The gain that repays a collapse.
    break_even: f64,
    /// The same before the command's expected end, if it has run before.
    break_even_by_end: f64,
    /// The seconds over which the samples were gathered, and those that one stands for.
    watched: f64,
    weight: f64,
    /// Blocks this full need no samples, once they were filled that long ago.
    dense: Bytes,
    settling: Duration,
    /// Memory that has had no sample since then is cold.
    cold: Duration,
    /// Whether all that was added fits the budget, with what prefaulting may borrow.
    may_borrow: bool,
    /// Whether waste is taken back from huge pages that pagefit did not make.
    reclaims: bool,
    spares_shared: bool,
    /// Whether the service finds all that it needs of its files in the page cache.
    is_cached: bool,
    /// The stall in each private byte, by the samples of other processes.
    by_siblings: f64,
}

impl Terms {
    fn has_lasted(&self, block: &Block) -> bool {
        self.now >= block.filled + self.settling
    }

    /// The gain that a block is credited with, whatever its samples say.
    fn presumed(&self, block: &Block) -> f64 {
        match block.planned {
            Some(rank) => self.break_even * (1.0 + 1.0 / (1.0 + f64::from(rank))),
            None if block.was_copied
                || block.was_held_back
                || block.resident >= self.dense && self.has_lasted(block) && !block.is_file =>
            {
                self.break_even
            }
            None => 0.0,
        }
    }

    /// The gain of a block that is huge already, from the stall that is left in it.
    fn realised(&self, stall: f64) -> f64 {
        stall / self.watched * self.removed / (1.0 - self.removed)
    }
}

impl Process {
    /// There is little code and the user has asked for it, so what repays its copy comes before any data. Generated code
    /// is private memory, and is claimed as data is.
    fn claim_code(&mut self, terms: &Terms, claims: &mut Claims) {
        let huge = self.space.pages.huge;
        let least = terms.break_even * (terms.now - self.since).as_secs_f64() / CODE_REMOVED;
        self.code.skip_colder_than(least);
        for (at, is_file, seconds, resident) in self.code.wanted(least) {
            let most = huge.saturating_sub(resident);
            if !is_file {
                self.space.update(at, |block| block.planned = Some(0));
            } else {
                claims.push(
                    1.0 + seconds,
                    Memory { added: most, huge },
                    self.report.pid,
                    Change::CollapseFile { at, most },
                );
            }
        }
    }

    fn claim_blocks(&mut self, terms: &Terms, claims: &mut Claims) {
        let (size, pid) = (self.space.pages.huge, self.report.pid);
        let pool_size = POOL.max(self.space.blocks.len().div_ceil(MAX_POOLS));
        self.trial.hot = Bytes::ZERO;
        for i in 0..self.space.vmas.len() {
            let span = self.space.span(self.space.vmas[i].range);
            let has_waste = terms.reclaims && self.has_unused_zeros(&self.space.vmas[i]);
            let (vma, blocks) = (&self.space.vmas[i], &mut self.space.blocks[span]);
            // Some samples tell only which mapping they fell in.
            let resident: Bytes = blocks.iter().map(|block| block.resident).sum();
            let (spread, is_barred) = (
                vma.history.heat.at_least() / resident.0 as f64
                    + if vma.segment.is_none() { terms.by_siblings } else { 0.0 },
                vma.barred().is_some() || terms.spares_shared && vma.segment.is_some(),
            );
            let lift = (vma.history.advice == Some(Advice::Small)).then_some(vma.range);
            let (pools, before) =
                (Pool::all(blocks, pool_size, terms.weight), claims.gain + claims.unmet_gain);
            for (blocks, pool) in blocks.chunks_mut(pool_size).zip(pools) {
                let is_cold = vma.history.sampled < terms.cold
                    && blocks.iter().all(|b| b.sampled < terms.cold);
                for block in blocks {
                    let (at, spread) = (block.at, spread * block.resident.0 as f64);
                    if block.ours {
                        claims.gain += terms.realised(block.heat.stall + spread);
                    }
                    let gain_if_huge = |block: &Block| {
                        let stall = pool.at_most(block.heat);
                        match self.is_sampled {
                            true => {
                                INCUMBENCY
                                    * (terms.realised(stall + spread) + terms.presumed(block))
                            }
                            // Nothing could show that another block is better.
                            false => 1.0,
                        }
                    };
                    if block.retry > terms.now
                        || block.is_held_back()
                        || block.ours && terms.may_borrow && block.lent > terms.now
                    {
                        continue;
                    } else if terms.reclaims && block.waste.freed > Bytes::ZERO {
                        self.queue.push_front(Change::SplitPartial(at));
                    } else if terms.reclaims
                        && self.abilities.split_frees
                        && block.wasted() > Bytes::ZERO
                    {
                        let added = block.wasted();
                        let trim = Change::Trim { at, least: added.scale(0.5) };
                        if self.is_near_limit && (has_waste || added * 4 >= size) {
                            self.queue.push_front(trim);
                        } else if has_waste && block.has_settled(vma) {
                            claims.push(
                                gain_if_huge(block),
                                Memory { added, huge: Bytes::ZERO },
                                pid,
                                trim,
                            );
                        }
                    } else if block.ours && block.may_be_split(&self.abilities) {
                        let gain = gain_if_huge(block);
                        let added =
                            if self.abilities.split_frees { block.added } else { Bytes::ZERO };
                        match is_cold {
                            true => self.queue.push_back(Change::Split(at)),
                            false => claims.push(
                                gain,
                                Memory { added, huge: size },
                                pid,
                                Change::Split(at),
                            ),
                        }
                    } else if !block.huge && !is_barred {
                        let (most, presumed) =
                            (size.saturating_sub(block.resident), terms.presumed(block));
                        self.trial.hot += size * (pool.at_least(block.heat) + spread > 0.0).into();
                        let [least, likely, at_most] =
                            [Pool::at_least, Pool::likely, Pool::at_most].map(|stall| {
                                let stall =
                                    if is_cold { 0.0 } else { stall(&pool, block.heat) + spread };
                                terms.removed * stall / terms.watched + presumed
                            });
                        if likely < terms.break_even || self.demotion.is_demoted(at) {
                            block.skipped = match terms.dense {
                                _ if block.is_file => Some(SkipReason::Cold),
                                Bytes::MAX => Some(SkipReason::Cold),
                                dense if block.resident >= dense && !terms.has_lasted(block) => {
                                    None
                                }
                                _ => Some(SkipReason::Sparse),
                            };
                        } else if block.is_file && (most > Bytes::ZERO || !terms.is_cached) {
                            block.skipped = Some(SkipReason::Uncached);
                        } else if block.growth > Bytes::ZERO && most * 16 > size {
                            // It is still filling, and each page that is touched makes it cheaper.
                            block.skipped = Some(SkipReason::Sparse);
                        } else {
                            let huge = if self.hints.awaits(at) { Bytes::ZERO } else { size };
                            let sampled = block.heat.stall
                                + vma.history.heat.stall * block.resident.share_of(resident);
                            claims.unmet_gain += terms.removed * sampled / terms.watched;
                            let is_late = presumed == 0.0 && at_most < terms.break_even_by_end;
                            claims.push_guess(
                                if is_late { (0.0, 0.0) } else { (least, likely) },
                                Memory { added: most, huge },
                                pid,
                                Change::Collapse { at, most, lift },
                            );
                        }
                    }
                }
            }
            if vma.is_file() {
                claims.gain_in_files += claims.gain + claims.unmet_gain - before;
            }
        }
    }

    /// Queues the change that follows from the allocator's answer, and notes why a block stays small.
    fn settle(&mut self, change: Change, (gain, cost): (f64, Memory), skipped: Option<SkipReason>) {
        match change {
            Change::Collapse { at, .. } => {
                _ = self.space.update(at, |block| {
                    // Why the last try failed stands until the next.
                    let is_a_choice = |r: &SkipReason| {
                        matches!(
                            r,
                            SkipReason::Cold
                                | SkipReason::Sparse
                                | SkipReason::HugeBudget
                                | SkipReason::Uncached
                                | SkipReason::Late
                        )
                    };
                    block.skipped = skipped.or(block.skipped.filter(|reason| !is_a_choice(reason)));
                    block.hint_rank = block.hint_rank.or(skipped.is_none().then(|| rank_for(gain)));
                })
            }
            Change::Trim { .. } => {}
            _ => self.code.skip(change.address(), skipped),
        }
        let is_split = change.is_split();
        if is_split == skipped.is_some() && (is_split || self.abilities.collapse) {
            let (pid, gain) = (self.report.pid, 1e6 * gain);
            tracing::trace!(pid, adds = %cost.added, "chose to {change}, whose huge page gains {gain:.0} µs a second");
            // A split comes first, since it makes the room for a collapse.
            if is_split { self.queue.push_front(change) } else { self.queue.push_back(change) }
        }
    }
}

impl Service {
    /// Replaces the queued collapses and splits. Returns the claims, for the scheduler.
    pub(crate) fn plan(&mut self, costs: &CostModel, now: Duration) -> Claims {
        let (ledger, mut claims) = (self.ledger(), Claims::default());
        let (goal, limits) = (self.settings.goal, self.settings.limits);
        let waiting = self.processes().map(|process| process.queue.len()).sum();
        // Where services compete, none takes memory without evidence of a gain.
        let trusts_density = goal == Goal::Tune && !self.shares_budgets;
        let (earlier, age) = (self.settings.earlier, now - self.standing.since);
        // A command is likely to end when it did before. Once it has passed that, it begins to age anew.
        let to_end = earlier.map_or(NEVER, |run| {
            run.length.checked_sub(age).unwrap_or_else(|| (age - run.length).mul_f64(HORIZON.1))
        });
        // The mean gain of a block in the earlier run.
        let recalled = |size: Bytes| {
            let run = earlier.filter(|run| run.length > age && limits.huge_budget.is_none())?;
            Some(run.gain * size.share_of(run.filled) / run.length.as_secs_f64())
        };
        let (stays, spares_shared) = (self.standing.leaving.is_none(), self.settings.is_reversible);
        let (by_siblings, is_cached) =
            (self.stalls_by_siblings(), self.processes().all(Process::is_cached));
        let mut has_recalled = false;
        for (process, by_siblings) in self.processes_mut().zip(by_siblings) {
            let size = process.space.pages.huge;
            // Every busy thread soon waits for a block that is being copied.
            let repaying = |time| costs.break_even(size, time, now) * process.busy_threads();
            let is_recalled = recalled(size).is_some_and(|gain| gain > repaying(to_end));
            has_recalled |= is_recalled && process.is_sampled;
            let settling =
                SETTLED.mul_f64(process.busy_threads()).saturating_sub(process.prior_age)
                    * (!is_recalled).into();
            let terms = Terms {
                spares_shared,
                settling,
                is_cached,
                by_siblings,
                reclaims: stays && process.may_reclaim && process.space.totals.wasted > Bytes::ZERO,
                may_borrow: ledger.held.added <= (ledger.cap + ledger.loan).added,
                now,
                removed: process.removed(costs),
                break_even: repaying(horizon(process.age(now))),
                break_even_by_end: repaying(to_end),
                watched: process.watched.max(LEAST_WATCHED),
                weight: process.sample_weight(),
                dense: if trusts_density && (!process.is_sampled || is_recalled) {
                    size.scale(DENSE)
                } else {
                    Bytes::MAX
                },
                cold: limits.cold_after.map_or(Duration::ZERO, |after| now.saturating_sub(after)),
            };
            let mut queue = std::mem::take(&mut process.queue);
            queue.retain(|&c| {
                !matches!(
                    c,
                    Change::Collapse { .. } | Change::CollapseFile { .. } | Change::Split(_)
                ) && !process.is_of_others(c)
            });
            process.queue = queue;
            process.claim_code(&terms, &mut claims);
            process.claim_blocks(&terms, &mut claims);
        }
        self.report.has_recalled |= has_recalled;
        // While memory is short, no small block can win.
        for (claim, (_, change)) in claims.claims.iter_mut().zip(&claims.changes) {
            claim.count = u64::from(!limits.is_pressed || change.is_split());
        }
        if goal == Goal::Observe {
            return claims;
        }
        // What cannot be given back is spent already, unless it has been borrowed.
        let total = self.limit(&ledger) - (ledger.held - claims.held() - ledger.loan);
        let mut left = total;
        self.kept_waste = Bytes::ZERO;
        for (i, count) in claims.allocate(total) {
            let ((pid, change), claim) = (claims.changes[i], &claims.claims[i]);
            left = left - claim.cost.times(count);
            if matches!(change, Change::Trim { .. }) {
                self.kept_waste += claim.cost.added * count;
            }
            let skipped = match count {
                _ if claim.count == 0 => Some(SkipReason::MemoryLimit),
                0 if claim.cost.added > left.added => Some(SkipReason::Sparse),
                0 => Some(SkipReason::HugeBudget),
                _ if claims.likely[i] == 0.0 && !change.is_split() => Some(SkipReason::Late),
                _ => None,
            };
            // `apply` only adds to what is there.
            let stays = goal == Goal::Apply && matches!(change, Change::Split(_));
            self.process_mut(pid)
                .filter(|_| !stays)
                .into_iter()
                .for_each(|p| p.settle(change, (claims.likely[i], claim.cost), skipped));
        }
        let queued = self.processes().map(|process| process.queue.len()).sum::<usize>();
        if queued > waiting {
            let (held, limit) = (ledger.held, self.limit(&ledger));
            tracing::debug!(
                service = self.id.0, changes = queued, huge = %held.huge, added = %held.added, budget = %limit.added,
                "changes are queued; small hot blocks could gain {:.1}% of a core", 100.0 * claims.unmet_gain
            );
        }
        claims
    }
}
