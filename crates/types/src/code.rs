//! Which code repays a huge page, by the occupancy threshold of the code superpages paper.
//!
//! A *region* is one aligned huge page's worth of addresses, and a *cluster* a 32nd of that.

use crate::sample::Sample;
use crate::tlb::CodeTlb;
use crate::{Address, Bytes, Range};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::str::FromStr;

pub const CLUSTERS: u32 = 32;
/// Regions that would crowd a small array of huge entries need this many clusters. Below it, the
/// paper saw Skylake slow down again.
const CROWDING: u32 = 28;
/// A region repays its copy once it has run for this many seconds, since it will run on.
pub const LEAST_SECONDS: f64 = 0.004;
/// The share of the time in some code that its huge page is taken to save. It is the least that
/// translating instructions cost any program in the code superpages paper.
pub const CODE_REMOVED: f64 = 0.016;

/// How many of a region's clusters must have been touched.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
pub struct Threshold(u32);

impl Threshold {
    pub const OFF: Self = Self(CLUSTERS + 1);

    pub fn for_tlb(tlb: CodeTlb) -> Self {
        Self(if tlb.huge_entries.is_some() { 16 } else { 8 })
    }

    pub fn is_met_by(self, clusters: u32) -> bool {
        self < Self::OFF && clusters >= self.0
    }
}

impl FromStr for Threshold {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.parse() {
            Ok(clusters @ 1..=CLUSTERS) => Ok(Self(clusters)),
            _ if text.eq_ignore_ascii_case("off") => Ok(Self::OFF),
            _ => Err("give a number of clusters from 1 to 32, or off"),
        }
    }
}

impl std::fmt::Display for Threshold {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        if *self >= Self::OFF { f.write_str("off") } else { self.0.fmt(f) }
    }
}

/// Why code stayed in small pages.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "kebab-case")]
#[schemars(rename = "CodeReason")]
pub enum CodeSkipReason {
    Partial,
    Misaligned,
    Protected,
    Cold,
    Threshold,
    Budget,
    HugeBudget,
    OptedOut,
    Unreadable,
    Unsupported,
    NoMemory,
    Busy,
}

impl CodeSkipReason {
    pub fn describe(self) -> &'static str {
        match self {
            Self::Partial => "it fills no whole huge page",
            Self::Misaligned => "its address and its offset in the file are not aligned alike",
            Self::Protected => "it is generated, and shared or write-protected",
            Self::Cold => "it had not run for long enough",
            Self::Threshold => "less of it is used than --code-threshold asks",
            Self::Budget => "mapping all of it would exceed --budget",
            Self::HugeBudget => "--huge-budget is used up",
            Self::OptedOut => "the program opted out of huge pages",
            Self::Unreadable => "its file is deleted, or closed to you",
            Self::Unsupported => {
                "the kernel refused; it needs large folios or READ_ONLY_THP_FOR_FS, and no writer"
            }
            Self::NoMemory => "no huge page was free, or memory is near its limit",
            Self::Busy => "its pages were in use, or it was still queued",
        }
    }
}

/// How much of a region a process has in its page tables.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Occupancy {
    /// How many of its 32 parts the process has mapped.
    pub clusters: u32,
    pub resident: Bytes,
    pub huge: bool,
}

/// The region that holds `at`, if a mapping of `range` could have a huge page there. `offset` is
/// that of a file's mapping.
pub fn region_of(
    at: Address,
    range: Range,
    offset: Option<Bytes>,
    huge: Bytes,
) -> Result<Address, CodeSkipReason> {
    let is_in_step = |offset: Bytes| range.start.0.wrapping_sub(offset.0).is_multiple_of(huge.0);
    if range.size() >= huge && !offset.is_none_or(is_in_step) {
        Err(CodeSkipReason::Misaligned)
    } else if range.inner(huge).contains(at) {
        Ok(at.align_down(huge))
    } else {
        Err(CodeSkipReason::Partial)
    }
}

/// Says of each region, given hottest first, whether it should be huge.
pub fn admit(
    regions: impl IntoIterator<Item = Occupancy>,
    tlb: CodeTlb,
    threshold: Threshold,
) -> impl Iterator<Item = bool> {
    let mut entries = tlb.huge_entries.unwrap_or(u32::MAX);
    regions.into_iter().map(move |region| {
        let least = if entries > 0 { threshold } else { threshold.max(Threshold(CROWDING)) };
        let admitted = least.is_met_by(region.clusters);
        entries = entries.saturating_sub((admitted || region.huge).into());
        admitted
    })
}

/// One executable mapping of one process, with the instruction samples that fell in it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CodeMapping {
    pub pid: u32,
    /// Null for generated code.
    pub path: Option<String>,
    pub range: Range,
    pub offset: Bytes,
    /// By address, each block that drew samples and could be huge.
    pub regions: BTreeMap<Address, Occupancy>,
    pub samples: Vec<Sample>,
}

/// A region of a file.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct PlannedCode {
    pub path: String,
    /// The size of the file's mapping, which tells one build from another.
    pub mapped: Bytes,
    pub offset: Bytes,
    pub clusters: u32,
    pub samples: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CodePlan {
    /// As `--code-threshold`, where 33 is off.
    pub threshold: Threshold,
    /// All the instruction samples of the recording.
    pub samples: u64,
    /// Hottest first.
    pub regions: Vec<PlannedCode>,
}

/// The regions of files that should be huge, over all the processes. None without samples.
pub fn plan(
    code: &[CodeMapping],
    huge: Bytes,
    tlb: CodeTlb,
    threshold: Threshold,
) -> Option<CodePlan> {
    let mut found: BTreeMap<(&str, Bytes, Bytes), (u32, u64, f64)> = BTreeMap::new();
    for (mapping, path) in code.iter().filter_map(|m| Some((m, m.path.as_deref()?))) {
        for sample in &mapping.samples {
            let region = region_of(sample.address, mapping.range, Some(mapping.offset), huge).ok();
            let Some((at, seen)) = region.and_then(|at| mapping.regions.get_key_value(&at)) else {
                continue;
            };
            let offset = Bytes(mapping.offset.0.saturating_add(at.since(mapping.range.start).0));
            let sum = found.entry((path, mapping.range.size(), offset)).or_default();
            *sum = (sum.0.max(seen.clusters), sum.1 + 1, sum.2 + sample.seconds());
        }
    }
    let hot = found.into_iter().filter(|(_, sum)| sum.2 >= LEAST_SECONDS);
    let mut regions: Vec<PlannedCode> = hot
        .map(|((path, mapped, offset), (clusters, samples, _))| PlannedCode {
            path: path.into(),
            mapped,
            offset,
            clusters,
            samples,
        })
        .collect();
    regions.sort_by_key(|region| std::cmp::Reverse(region.samples));
    let seen = regions.iter().map(|r| Occupancy { clusters: r.clusters, ..Occupancy::default() });
    let mut admitted = admit(seen.collect::<Vec<_>>(), tlb, threshold);
    regions.retain(|_| admitted.next() == Some(true));
    let samples = code.iter().map(|mapping| mapping.samples.len() as u64).sum();
    (samples > 0).then_some(CodePlan { threshold, samples, regions })
}
