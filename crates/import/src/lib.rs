//! Reads the samples that other tools and the hardware write, and names functions and allocations.
#![forbid(unsafe_code)]

pub mod naming;
pub mod perf_data;
pub mod spe;
pub mod symbols;
pub mod text;
pub mod unnamed;
mod unwinding;

/// A miss takes about this long to walk, where the hardware does not say. Random reads over 1 GiB
/// on a Zen 3 are that much slower in base pages.
const WALK_NS: f64 = 20.0;
/// Turns the cycles of a walk into time. The true clock is not known.
const NOMINAL_GHZ: f64 = 3.0;
/// The timer weighs whole stalls, of which a walk is about this share.
const WALK_SHARE: f64 = 0.4;

/// The stalled nanoseconds that a hardware sample stands for, if it is one in `period`.
pub fn stall_ns(period: u64, walk_cycles: Option<u16>) -> Option<u32> {
    let walk = walk_cycles.map_or(WALK_NS, |cycles| f64::from(cycles) / NOMINAL_GHZ);
    (period > 0).then(|| (period as f64 * walk / WALK_SHARE) as u32)
}

/// The running time that a sampled miss of the instruction TLB stands for: as much as would gain its walks.
pub fn running_ns(period: u64) -> u32 {
    (period as f64 * WALK_NS / pagefit_types::code::CODE_REMOVED) as u32
}
