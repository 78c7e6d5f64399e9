//! Which ranges get which translation size, and how a plan finds them again in another run.

use crate::profile::{Name, Profile, file_name};
use crate::stored::{self, StoredError, require};
use crate::{Address, Budget, Bytes, Range};
use serde::{Deserialize, Serialize};

pub const FORMAT: &str = "pagefit-plan";
pub const VERSION: u32 = 1;

/// One naturally aligned TLB entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Translation {
    pub start: Address,
    pub size: Bytes,
    pub samples: u64,
}

impl Translation {
    pub fn range(&self) -> Range {
        Range::at(self.start, self.size)
    }
}

/// What a plan knows of one mapping.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PlannedRegion {
    pub program: String,
    pub pid: u32,
    pub name: Name,
    /// Where it lay in the recorded run. Other runs use offsets from its start.
    pub range: Range,
    pub resident: Bytes,
    /// Whether the blocks that the program touched ended up nearly full.
    pub fills: bool,
    /// The parts that get large pages, in address order.
    pub hot: Vec<Range>,
}

impl PlannedRegion {
    /// Whether nearly all that the program touched here is hot. Then the whole mapping counts
    /// as hot in another run, however much of it that run uses.
    pub fn is_hot_throughout(&self) -> bool {
        let hot: Bytes = self.hot.iter().map(|r| r.size()).sum();
        hot.share_of(self.resident) >= 0.9
    }

    /// The hot parts, moved and stretched onto `mapping`.
    pub fn hot_in(&self, mapping: Range) -> Vec<Range> {
        if self.fills && self.is_hot_throughout() {
            return vec![mapping];
        }
        // Alignment slack changes a mapping's size a little without moving anything in it.
        let ratio = mapping.size().share_of(self.range.size());
        let stretch = if (0.97..1.03).contains(&ratio) { 1.0 } else { ratio };
        let moved = |at: Address| mapping.start + at.since(self.range.start).scale(stretch);
        self.hot
            .iter()
            .map(|r| Range::new(moved(r.start), moved(r.end)).intersect(mapping))
            .collect()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    pub format: String,
    pub version: u32,
    pub tlb: String,
    pub entries: u32,
    /// Smallest first. The first is the base page.
    pub sizes: Vec<Bytes>,
    pub samples: u64,
    /// The percentage of those samples that the translations cover.
    pub coverage: f64,
    /// The percentage of unseen misses that they should cover, found on held-back samples.
    pub expected_coverage: Option<f64>,
    pub bytes: Bytes,
    pub budget: Option<Budget>,
    pub huge_budget: Option<Budget>,
    /// Best first, at the addresses of the recorded run.
    pub translations: Vec<Translation>,
    /// Empty if the plan came from bare addresses.
    pub regions: Vec<PlannedRegion>,
}

impl Plan {
    pub fn from_json(json: &[u8]) -> Result<Self, StoredError> {
        let plan: Self = stored::decode(json, FORMAT, VERSION)?;
        require(!plan.sizes.is_empty(), || "\"sizes\" is empty".into())?;
        for (i, t) in plan.translations.iter().enumerate() {
            require(t.size.0.is_power_of_two() && t.start.align_down(t.size) == t.start, || {
                format!("translation {}: {} is not aligned to {}", i + 1, t.start, t.size)
            })?;
        }
        for (i, region) in plan.regions.iter().enumerate() {
            let ordered = region.hot.is_sorted_by(|a, b| a.end <= b.start);
            require(ordered && !region.range.is_empty(), || {
                format!("region {}: its ranges are empty or out of order", i + 1)
            })?;
        }
        Ok(plan)
    }

    /// The translations above the base page, best first.
    pub fn large(&self) -> impl Iterator<Item = &Translation> {
        self.translations.iter().filter(|t| t.size > self.sizes[0])
    }

    /// Whether it can find its memory in another run.
    pub fn has_names(&self) -> bool {
        self.regions.iter().any(|region| !matches!(region.name, Name::Other { .. }))
    }

    /// Whether its addresses are those of this process: it has nothing else to go by, or was made
    /// from a process with this pid and a mapping that `is_still_there`.
    pub fn is_for(&self, pid: u32, is_still_there: impl Fn(Range) -> bool) -> bool {
        !self.has_names() || self.regions.iter().any(|r| r.pid == pid && is_still_there(r.range))
    }

    /// The recorded mapping that a range of the plan lies in.
    pub fn region_at(&self, range: Range) -> Option<&PlannedRegion> {
        self.regions.iter().filter(|r| r.range.overlaps(range)).max_by_key(|r| r.resident)
    }

    /// Finds the recorded mapping that a mapping of another run most likely is.
    ///
    /// Sizes change with the input and order with threads, so either will do. Failing both, a
    /// program whose memory was all alike is taken to be so again.
    pub fn find(&self, program: &str, name: &Name, size: Bytes) -> Option<&PlannedRegion> {
        let own = || self.regions.iter().filter(|r| file_name(&r.program) == file_name(program));
        let named = own().filter(|r| match (&r.name, name) {
            (Name::File { path: a, .. }, Name::File { path: b, .. }) => {
                file_name(a) == file_name(b)
            }
            (a, b) => a == b,
        });
        let distance = |r: &PlannedRegion| r.range.size().0.abs_diff(size.0);
        let named = named.min_by_key(|r| distance(r));
        if !matches!(name, Name::Anonymous { .. }) {
            return named;
        }
        let anonymous = || own().filter(|r| matches!(r.name, Name::Anonymous { .. }));
        let same_size = |r: &&PlannedRegion| distance(r) <= size.0 / 100;
        let alike = || {
            let uniform = || anonymous().filter(|r| r.fills && r.is_hot_throughout());
            let total = anonymous().map(|r| r.resident).sum();
            let share = uniform().map(|r| r.resident).sum::<Bytes>().share_of(total);
            uniform().max_by_key(|r| r.resident).filter(|_| share >= 0.9)
        };
        named.filter(same_size).or_else(|| anonymous().find(same_size)).or_else(alike).or(named)
    }

    /// The percentage of another run's misses that this plan covers, if it has any.
    pub fn coverage_of(&self, other: &Profile) -> Option<f64> {
        let mut covered = 0;
        for region in &other.regions {
            let Some(planned) = self.find(&region.program, &region.name, region.range.size())
            else {
                continue;
            };
            let hot = planned.hot_in(region.range);
            let is_hot =
                |at: &Address| !Range::at(*at, Bytes(1)).overlapping(&hot, |r| *r).is_empty();
            covered += other.misses_in(region).filter(is_hot).count();
        }
        let total = other.miss_count();
        (total > 0).then(|| 100.0 * covered as f64 / total as f64)
    }
}
