//! Would pagefit help the program in a profile?

use pagefit_core::Bytes;
use pagefit_core::memory::SkipReason;
use pagefit_core::planner::{self, Request};
use pagefit_core::profile::{Kind, Profile, Region};
use serde::Serialize;

/// Huge pages remove about this share of a stall.
const REMOVED: f64 = 1.0 / 3.0;
/// Filling ahead removes about this share of the small faults' time. The pages must still be cleared.
const FAULTS_REMOVED: f64 = 0.5;
/// The percentage of CPU time that is worth saving.
const WORTHWHILE_GAIN: f64 = 5.0;
/// The percentage spent waiting that gives that much.
const WORTHWHILE: f64 = WORTHWHILE_GAIN / REMOVED;
/// Fewer seconds of CPU time than this tell nothing.
const IDLE: f64 = 0.05;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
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

#[derive(Clone, Debug, Serialize)]
pub struct Verdict {
    pub would_help: bool,
    pub finding: Finding,
    pub reason: String,
    /// What the operator can change to remove the reason.
    pub fix: Option<&'static str>,
    pub source: String,
    pub seconds: f64,
    pub misses: usize,
    /// The percentage of CPU time spent waiting for scattered memory in small pages.
    pub stalled: f64,
    /// The percentage that the sampler could not see into.
    pub unknown: f64,
    /// The percentage spent in page faults that `run` can avoid.
    pub faulting: f64,
    /// The percentage of CPU time that huge pages should save. An estimate.
    pub gain: f64,
    pub resident: Bytes,
    /// The memory that a plan would put in huge pages.
    pub hot: Bytes,
    pub tlb_reach: Bytes,
}

impl Verdict {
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

pub const ALIGN_SHARED: &str =
    "echo advise | sudo tee /sys/kernel/mm/transparent_hugepage/shmem_enabled, and restart it once";

/// Judges a profile by what a plan for `request` would cover. Only its budgets are used.
pub fn judge(profile: &Profile, request: &Request) -> Verdict {
    let entries = request.tlb.base_entries;
    let sizes = vec![profile.pages.base, profile.pages.huge];
    let request = Request { sizes, entries: None, coverage: None, ..request.clone() };
    let plan = planner::plan_profile(profile, &request);
    let hot: Bytes = plan.large().map(|t| t.size).sum();
    let percent = |share: &dyn Fn(&Region) -> f64| {
        let waited = |r: &Region| profile.placed_in(r).map(|(_, s)| s.seconds()).sum::<f64>();
        let seconds: f64 = profile.regions.iter().map(|r| waited(r) * share(r)).sum();
        (100.0 * seconds / profile.cpu_seconds.max(0.01)).clamp(0.0, 100.0).abs()
    };
    let stalled = percent(&|r| 1.0 - r.huge.share_of(r.resident()));
    let barred = |reason| percent(&|r| f64::from(u8::from(r.barred == Some(reason))));
    let (misaligned, in_files) = (barred(SkipReason::Misaligned), barred(SkipReason::Unsuitable));
    let unknown =
        (100.0 * profile.unknown_seconds / profile.cpu_seconds.max(0.01)).clamp(0.0, 100.0);
    let reach = profile.pages.base * entries.into();
    let covered = (stalled * plan.coverage / 100.0).min(stalled - misaligned - in_files).max(0.0);
    let fits = plan.coverage >= 50.0 && hot <= reach;
    let is_idle = profile.cpu_seconds < IDLE;
    // Nothing is filled ahead where huge pages are scarce.
    let faults = profile.fault_seconds.filter(|_| request.huge_budget.is_none() && !is_idle);
    let faulting = faults.map_or(0.0, |own| (100.0 * own / profile.cpu_seconds).clamp(0.0, 100.0));
    let by_misses = if fits || is_idle { 0.0 } else { covered * REMOVED };
    let gain = by_misses + faulting * FAULTS_REMOVED;
    let (mut finding, mut fix) = (Finding::NoGain, None);
    let reason = if profile.regions.is_empty() {
        "too little of its memory can be tuned: it is small, or holds only files, stacks and opted-out memory".into()
    } else if profile.basis != Kind::Miss {
        finding = if hot > reach { Finding::Gain } else { Finding::NoGain };
        format!(
            "{hot} of its memory is busy, and the TLB reaches {reach}; these samples cannot tell how much time that costs"
        )
    } else if is_idle {
        finding = Finding::Idle;
        "it was idle, so there is nothing to judge by; try again under load".into()
    } else if by_misses < WORTHWHILE_GAIN && gain >= WORTHWHILE_GAIN {
        finding = Finding::Gain;
        format!(
            "{faulting:.0}% of its time goes to page faults on {} that it fills, and {stalled:.0}% waits for scattered memory",
            profile.filled_small()
        )
    } else if stalled < WORTHWHILE && percent(&|_| 1.0) >= WORTHWHILE {
        "the memory that it waits for is in huge pages already".into()
    } else if covered < WORTHWHILE && misaligned >= (stalled / 2.0).max(1.0) {
        (finding, fix) = (Finding::NeedsFix, Some(ALIGN_SHARED));
        format!(
            "{misaligned:.0}% of its time waits for {}; with the fix it might save {:.0}%",
            SkipReason::Misaligned.describe(),
            misaligned * REMOVED
        )
    } else if covered < WORTHWHILE && in_files >= (stalled / 2.0).max(WORTHWHILE) {
        format!(
            "{in_files:.0}% of its time waits for mapped files, whose pages pagefit cannot change"
        )
    } else if stalled < WORTHWHILE && unknown >= WORTHWHILE {
        finding = Finding::Unknown;
        format!(
            "{stalled:.0}% of its time waits for scattered memory, and the sampler could not see into another {unknown:.0}%; pagefit bench measures the gain"
        )
    } else if stalled < WORTHWHILE {
        format!("only {stalled:.0}% of its time waits for scattered memory")
    } else if fits {
        format!("its hot memory fits the {reach} that the TLB reaches")
    } else if covered < WORTHWHILE {
        format!(
            "{stalled:.0}% of its time waits for memory, but the budgets cover too little of that"
        )
    } else {
        finding = Finding::Gain;
        format!(
            "{covered:.0}% of its time waits for {hot} of scattered memory, and the TLB reaches {reach}"
        )
    };
    Verdict {
        would_help: finding == Finding::Gain,
        finding,
        reason,
        fix,
        source: profile.source.clone(),
        seconds: profile.seconds,
        misses: profile.miss_count(),
        stalled,
        unknown,
        faulting,
        gain,
        resident: profile.peak_resident,
        hot,
        tlb_reach: reach,
    }
}
