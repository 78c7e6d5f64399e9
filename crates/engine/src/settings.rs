//! What the engine is asked to do. Each command is a preset of these settings.

use crate::Memory;
use pagefit_types::code::Threshold;
use pagefit_types::plan::Plan;
use pagefit_types::{Budget, Bytes, Range};
use serde::{Deserialize, Serialize};
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Goal {
    /// Huge pages where they pay.
    Tune,
    /// Work out what tuning would gain, and change nothing.
    Observe,
    /// Keep every sample, and change nothing.
    Record,
    /// Carry out a plan without samples, and then leave.
    Apply,
}

/// The settings that may change while a service is watched.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    pub budget: Budget,
    /// Prefaulting may add this much, however little the budget comes to.
    pub least_for_prefault: Bytes,
    pub huge_budget: Option<Budget>,
    /// The time that it may wait for changes in each quarter of a second. None for as fast as can be.
    pub stall_limit: Option<Duration>,
    /// Huge pages that have had no miss for this long are split.
    pub cold_after: Option<Duration>,
    /// Whether the waste in a running VM's memory is taken back too.
    pub splits_vms: bool,
    /// While memory is short, nothing is taken, and what was added is given back.
    pub is_pressed: bool,
    /// A service that is not selected gives everything back.
    pub is_selected: bool,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            budget: Budget::DEFAULT,
            least_for_prefault: Bytes::ZERO,
            huge_budget: None,
            stall_limit: None,
            cold_after: None,
            splits_vms: false,
            is_pressed: false,
            is_selected: true,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Settings {
    pub goal: Goal,
    pub limits: Limits,
    pub plan: Option<Plan>,
    /// Addresses that should be huge, best first.
    pub ranges: Vec<Range>,
    /// None leaves code alone.
    pub code: Option<Threshold>,
    pub start: Start,
    /// How long some hot blocks may stay small, to measure what the others gain.
    pub hold_back: Option<Duration>,
    pub earlier: Option<EarlierRun>,
    /// Only what `--undo` can take back is done: nothing to shared memory, to waste or by advice.
    pub is_reversible: bool,
}

/// What a run of the same command found. It changes what is worth a huge page, and never a budget.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct EarlierRun {
    pub length: Duration,
    /// The CPU seconds that huge pages saved or could have saved over all of it.
    pub gain: f64,
    /// The memory that this was spread over. It is more than the peak if memory was freed and taken again.
    pub filled: Bytes,
}

/// The usual value of [`Settings::hold_back`]. A few thousand samples come in that time.
pub const HOLD_BACK: Duration = Duration::from_secs(10);

/// The value of [`Limits::least_for_prefault`] under the default budget. It is the lead of one fill,
/// and a block to spare. With pagefit's own memory, it stays near 8 MiB.
pub const LEAST_FOR_PREFAULT: Bytes = Bytes::mib(6);

/// How a service came to be watched. One that is starting is polled often, and prefaulted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Start {
    /// pagefit started it, and treats all of its life as its start.
    Launched,
    /// It has just restarted. Its start, and its plan, last until it stops growing.
    Restarted,
    Running,
}

impl Settings {
    pub fn new(goal: Goal, start: Start, limits: Limits) -> Self {
        let (plan, ranges, code, hold_back, earlier, is_reversible) = Default::default();
        Self { goal, limits, plan, ranges, code, start, hold_back, earlier, is_reversible }
    }
}

/// Makes the services share budgets, and keeps only those that gain most.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Scheduling {
    pub budgets: Memory,
    pub services: usize,
    pub interval: Duration,
}
