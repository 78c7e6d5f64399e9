//! Would pagefit help the program in a profile?

use pagefit_planner::{self as planner, Request};
use pagefit_types::Bytes;
use pagefit_types::memory::SkipReason;
use pagefit_types::profile::{Kind, Profile, Region, Sample};
use schemars::JsonSchema;
use serde::Serialize;
use std::collections::BTreeMap;

/// Prefaulting removes about this share of the small faults' time. The pages must still be cleared.
const FAULTS_REMOVED: f64 = 0.5;
/// The percentage of CPU time that is worth saving.
const WORTHWHILE_GAIN: f64 = 5.0;
/// A smaller percentage of waiting could not give that much on most machines.
const NOTABLE: f64 = 3.0 * WORTHWHILE_GAIN;
/// A sample and this many on either side of it show how dense the misses are there.
const NEIGHBOURS: usize = 4;
/// Fewer seconds of CPU time than this tell nothing.
const IDLE: f64 = 0.05;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Finding {
    Gain,
    NoGain,
    /// There is a gain once the operator has made a change.
    NeedsFix,
    Idle,
    /// Enough of its time is unknown to hide a gain.
    Unknown,
}

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Verdict {
    /// Whether huge pages should save 5% of the CPU time. For samples that cannot tell misses, it is whether `hot` exceeds `tlb_reach`.
    pub would_help: bool,
    /// With `needs-fix`, most of the waiting is in memory that needs `fix` first. `idle` hardly ran. `unknown` shows no gain, but 15% or more of its time is unknown.
    pub finding: Finding,
    /// Why, in a sentence.
    pub reason: String,
    /// What the operator can change to remove the reason.
    pub fix: Option<&'static str>,
    /// The sampler.
    pub source: String,
    /// How long it was sampled.
    pub seconds: f64,
    /// The number of samples that count as misses.
    pub misses: usize,
    /// The percentage of CPU time spent waiting for random accesses to memory in small pages.
    pub stalled: f64,
    /// The percentage that the sampler could not attribute.
    pub unknown: f64,
    /// The percentage spent in page faults that `run` can avoid. It is zero for a running process.
    pub faulting: f64,
    /// The percentage that making the huge pages would take. It is zero for a running process.
    pub converting: f64,
    /// An estimate of the percentage that huge pages save after that.
    pub gain: f64,
    /// The memory in use, in sampled data files too.
    pub resident: Bytes,
    /// The memory that a plan would put in huge pages.
    pub hot: Bytes,
    /// The memory that the TLB covers with small pages.
    pub tlb_reach: Bytes,
}

impl Verdict {
    /// The part of the gain that comes from faults that are spared.
    pub fn gain_by_faults(&self) -> f64 {
        self.faulting * FAULTS_REMOVED
    }
    /// What comes before the reason.
    pub fn headline(&self) -> &'static str {
        match self.finding {
            Finding::Gain => "pagefit would probably help",
            Finding::NoGain => "pagefit would probably not help",
            Finding::NeedsFix => "pagefit could help after a fix",
            Finding::Idle | Finding::Unknown => "pagefit cannot tell whether it would help",
        }
    }
}

/// One sampled miss.
pub struct Miss<'a> {
    pub region: &'a Region,
    pub sample: &'a Sample,
    /// The share of it that is in small pages, and the seconds that huge pages would take off that.
    pub small: f64,
    pub removable: f64,
}

/// Each miss counts as one of random reads over as much memory as would give the same density. Where
/// that fits the TLB's `reach`, the wait is for the cache alone, and a huge page saves nothing.
pub fn misses(profile: &Profile, reach: Bytes) -> Vec<Miss<'_>> {
    let mut calibration = profile.calibration.clone().unwrap_or_default();
    let first = calibration.removed(reach * 2);
    calibration.removed.retain(|point| point.0 > reach * 2);
    calibration.removed.splice(..0, [(reach, 0.0), (reach * 2, first)]);
    let (mut counts, mut all) = (BTreeMap::<u32, u64>::new(), Vec::new());
    for region in &profile.regions {
        *counts.entry(region.pid).or_default() += profile.placed_in(region).count() as u64;
    }
    for region in &profile.regions {
        let (mut misses, small_share) =
            (Vec::from_iter(profile.placed_in(region)), region.small_share());
        misses.sort_by_key(|miss| miss.0);
        let gaps = Vec::from_iter(misses.windows(2).map(|pair| pair[1].0.since(pair[0].0)));
        all.extend(misses.into_iter().enumerate().map(|(i, (_, sample))| {
            let mut near =
                gaps[i.saturating_sub(NEIGHBOURS)..gaps.len().min(i + NEIGHBOURS)].to_vec();
            near.sort_unstable();
            // Random gaps have a median of ln 2 times their mean.
            let gap = near
                .get(near.len() / 2)
                .map_or(Bytes::ZERO, |gap| gap.scale(std::f64::consts::LOG2_E));
            let (small, share) =
                (small_share(sample), calibration.removed(gap * counts[&region.pid]));
            Miss { region, sample, small, removable: sample.seconds() * small * share }
        }));
    }
    all
}

/// Judges a profile by what a plan for `request` would cover. Only its budgets are used.
pub fn judge(profile: &Profile, request: &Request) -> Verdict {
    let reach = profile.pages.base * request.tlb.base_entries.into();
    let sizes = vec![profile.pages.base, profile.pages.huge];
    let request = Request { sizes, entries: None, coverage: None, ..request.clone() };
    let plan = planner::plan_profile(profile, &request);
    let hot: Bytes = plan.large().map(|t| t.size).sum();
    let percent =
        |seconds: f64| (100.0 * seconds / profile.cpu_seconds.max(0.01)).clamp(0.0, 100.0).abs();
    // By why it is barred: the time that waits, the part of that in small pages, and what could be saved there.
    let mut times = BTreeMap::<_, [f64; 3]>::new();
    for Miss { region, sample, small, removable } in misses(profile, reach) {
        let ([a, b, c], waited) = (times.entry(region.barred).or_default(), sample.seconds());
        (*a, *b, *c) = (*a + waited, *b + waited * small, *c + removable);
    }
    let total = |keep: &dyn Fn(Option<SkipReason>) -> bool| {
        [0, 1, 2]
            .map(|i| percent(times.iter().filter(|time| keep(*time.0)).map(|time| time.1[i]).sum()))
    };
    let ([waited, stalled, _], [_, open, possible]) =
        (total(&|_| true), total(&|barred| barred.is_none()));
    // The reason that keeps huge pages from the most waiting.
    let reasons = times.keys().copied().flatten();
    let by_reason = reasons.map(|why| (Some(why), total(&|barred| barred == Some(why))));
    let (obstacle, [_, barred, after_fix]) =
        by_reason.max_by(|a, b| a.1[1].total_cmp(&b.1[1])).unwrap_or_default();
    let (cause, fix) =
        (obstacle.map_or("", SkipReason::describe), obstacle.and_then(SkipReason::fix));
    let (unknown, is_idle) = (percent(profile.unknown_seconds), profile.cpu_seconds < IDLE);
    let covered = (stalled * plan.coverage / 100.0).min(open);
    let fits = plan.coverage >= 50.0 && hot <= reach;
    let by_misses = if fits || is_idle { 0.0 } else { possible * covered / open.max(1e-9) };
    // Only a command that pagefit started has a time for faults. Nothing is prefaulted under a cap.
    let faults = profile.fault_seconds.filter(|_| request.huge_budget.is_none() && !is_idle);
    let faulting = faults.map_or(0.0, percent);
    let collapse =
        profile.calibration.clone().unwrap_or_default().collapse * hot.share_of(Bytes::mib(1024));
    let converting = profile.fault_seconds.map_or(0.0, |_| percent(collapse));
    // pagefit collapses nothing that would not repay it.
    let gain = (by_misses - converting).max(0.0) + faulting * FAULTS_REMOVED;

    let (finding, reason) = if profile.regions.is_empty() {
        let small =
            "too little of its memory can be tuned: it is small, or holds only code and stacks";
        (Finding::NoGain, small.into())
    } else if profile.basis != Kind::Miss {
        let busy = format!(
            "{hot} of its memory is busy, and small pages start to slow this CPU at about {reach}; these samples cannot tell how much time that costs"
        );
        (if hot > reach { Finding::Gain } else { Finding::NoGain }, busy)
    } else if is_idle {
        (Finding::Idle, "it was idle, so there is nothing to judge by; try again under load".into())
    } else if gain >= WORTHWHILE_GAIN && faulting * FAULTS_REMOVED > gain / 2.0 {
        let filled = profile.filled_small();
        (
            Finding::Gain,
            format!(
                "huge pages should save about {gain:.0}% of its CPU time, mostly by sparing it page faults on {filled} that it fills"
            ),
        )
    } else if gain >= WORTHWHILE_GAIN {
        (
            Finding::Gain,
            format!(
                "huge pages should save about {gain:.0}% of its CPU time, by speeding up its random accesses to {hot} of memory"
            ),
        )
    } else if stalled < NOTABLE && waited >= NOTABLE {
        (Finding::NoGain, "the memory that it waits for is in huge pages already".into())
    } else if fix.is_some() && barred >= (stalled / 2.0).max(1.0) {
        (
            Finding::NeedsFix,
            format!(
                "it might save {after_fix:.0}% of its CPU time, but the memory that it waits for must stay in small pages ({cause})"
            ),
        )
    } else if barred >= (stalled / 2.0).max(NOTABLE) {
        (
            Finding::NoGain,
            format!("most of the memory that it waits for must stay in small pages ({cause})"),
        )
    } else if stalled < NOTABLE && unknown >= NOTABLE {
        (
            Finding::Unknown,
            format!(
                "it waits for memory in small pages {stalled:.0}% of the time, and the sampler could not see into another {unknown:.0}%; pagefit bench measures the gain"
            ),
        )
    } else if stalled < NOTABLE {
        (
            Finding::NoGain,
            format!("it waits for memory in small pages only {stalled:.0}% of the time"),
        )
    } else if fits {
        (
            Finding::NoGain,
            format!("its busy memory is under {reach}, which this CPU handles well in small pages"),
        )
    } else if covered < NOTABLE {
        (
            Finding::NoGain,
            format!(
                "it waits for memory {stalled:.0}% of the time, but the budgets cover too little of that memory"
            ),
        )
    } else if by_misses >= WORTHWHILE_GAIN {
        (
            Finding::NoGain,
            format!(
                "huge pages would save {by_misses:.0}% of its time, but making them would take {converting:.0}%; a longer run would gain"
            ),
        )
    } else {
        (
            Finding::NoGain,
            format!(
                "it waits for memory {stalled:.0}% of the time, but mostly for the cache, which huge pages do not speed up"
            ),
        )
    };
    Verdict {
        would_help: finding == Finding::Gain,
        finding,
        reason,
        fix: fix.filter(|_| finding == Finding::NeedsFix),
        source: profile.source.clone(),
        seconds: profile.seconds,
        misses: profile.miss_count(),
        stalled,
        unknown,
        faulting,
        converting,
        gain,
        resident: profile.peak_resident + profile.resident_in_files(),
        hot,
        tlb_reach: reach,
    }
}
