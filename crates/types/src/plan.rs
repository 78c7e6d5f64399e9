//! Which ranges get which translation size, and how a plan finds them again in another run.

use crate::code::CodePlan;
use crate::hints::{Hint, LAST_RANK, rank_of};
use crate::profile::{Name, ProcessId, Profile};
use crate::stored::{self, StoredError, require};
use crate::text::file_name;
use crate::{Address, Budget, Bytes, PageSizes, Range};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, HashMap};

pub const FORMAT: &str = "pagefit-plan";
pub const VERSION: u32 = 1;

/// One naturally aligned TLB entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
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
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PlannedRegion {
    pub program: String,
    pub pid: u32,
    /// As in the profile.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub instance: Option<String>,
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
        self.hot.iter().map(|&hot| moved(hot, self.range, mapping)).collect()
    }
}

/// Moves and stretches a part of one mapping onto another.
fn moved(part: Range, from: Range, to: Range) -> Range {
    // Alignment slack changes a mapping's size a little without moving anything in it.
    let ratio = to.size().share_of(from.size());
    let stretch = if (0.97..1.03).contains(&ratio) { 1.0 } else { ratio };
    let moved = |at: Address| to.start + at.since(from.start).scale(stretch);
    Range::new(moved(part.start), moved(part.end)).intersect(to)
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Plan {
    /// `pagefit-plan`.
    pub format: String,
    pub version: u32,
    /// The core that it was made for.
    pub tlb: String,
    /// The TLB entries that it may use.
    pub entries: u32,
    /// The page sizes, smallest first.
    pub sizes: Vec<Bytes>,
    pub samples: u64,
    /// The percentage of those samples that the translations cover.
    pub coverage: f64,
    /// The percentage of unseen misses that they should cover, found on held-back samples.
    pub expected_coverage: Option<f64>,
    /// The memory that the translations cover.
    pub bytes: Bytes,
    pub budget: Option<Budget>,
    pub huge_budget: Option<Budget>,
    /// The pages, which each take one TLB entry. They are best first, at the addresses of the recorded run.
    pub translations: Vec<Translation>,
    /// The mappings. It is empty if the plan came from bare addresses.
    pub regions: Vec<PlannedRegion>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub code: Option<CodePlan>,
}

impl Plan {
    /// For huge pages that were chosen online. They cover the samples that are counted here.
    pub fn of_tuning(
        (tlb, entries): (String, u32),
        pages: PageSizes,
        regions: Vec<PlannedRegion>,
        mut translations: Vec<Translation>,
    ) -> Self {
        translations.sort_by_key(|translation| std::cmp::Reverse(translation.samples));
        Self {
            format: FORMAT.into(),
            version: VERSION,
            tlb,
            entries,
            sizes: vec![pages.base, pages.huge],
            samples: translations.iter().map(|translation| translation.samples).sum(),
            coverage: 100.0,
            expected_coverage: None,
            bytes: translations.iter().map(|translation| translation.size).sum(),
            budget: None,
            huge_budget: None,
            translations,
            regions,
            code: None,
        }
    }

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

    /// The large translations as ranked wishes, in the kernel's sizes.
    fn ranked(&self, pages: PageSizes) -> impl Iterator<Item = (Hint, u64)> {
        let count = self.large().count();
        self.large().enumerate().map(move |(i, t)| {
            let size = pages.with_groups().into_iter().rfind(|&size| size <= t.size);
            let size = size.unwrap_or(pages.base);
            (Hint::new(rank_of(i, count), size, t.range()), t.samples)
        })
    }

    /// The wishes for a recorded range, moved onto `mapping`. The rest of that takes groups of
    /// small pages, which cost no memory, unless the plan was made without that size.
    pub fn hints_for(&self, recorded: Range, mapping: Range, pages: PageSizes) -> Vec<Hint> {
        let own = self.ranked(pages).filter(|(hint, _)| hint.range.overlaps(recorded));
        let own = own.map(|(hint, _)| Hint { range: moved(hint.range, recorded, mapping), ..hint });
        let [base, group, ..] = pages.with_groups();
        let size = if self.sizes.contains(&group) { group } else { base };
        own.chain([Hint::new(LAST_RANK, size, mapping)]).collect()
    }

    /// The same for a region. One that was hot throughout is so again, whatever its size.
    pub fn hints_in(&self, region: &PlannedRegion, mapping: Range, pages: PageSizes) -> Vec<Hint> {
        let mut hints = self.hints_for(region.range, mapping, pages);
        let largest = hints.iter().map(|hint| hint.size).fold(pages.base, Bytes::max);
        if let Some(rest) = hints.last_mut().filter(|_| region.fills && region.is_hot_throughout())
        {
            rest.size = largest;
        }
        hints
    }

    /// For each rank, its samples for each byte as a multiple of the mean of all.
    pub fn benefits(&self, pages: PageSizes) -> Vec<f64> {
        let mut totals = vec![(0, 0); usize::from(LAST_RANK) + 1];
        for (hint, samples) in self.ranked(pages).filter(|(hint, _)| hint.size >= pages.huge) {
            let total = &mut totals[usize::from(hint.rank)];
            *total = (total.0 + samples, total.1 + hint.range.size().0);
        }
        let density = |(samples, bytes): (u64, u64)| samples as f64 / bytes.max(1) as f64;
        let mean = density(totals.iter().fold((0, 0), |all, t| (all.0 + t.0, all.1 + t.1)));
        // A rank with no translation of its own stands for memory that was hot throughout.
        totals
            .into_iter()
            .map(|t| if t.1 > 0 && mean > 0.0 { density(t) / mean } else { 1.0 })
            .collect()
    }

    /// Whether it can find its memory in another run.
    pub fn has_names(&self) -> bool {
        // An imported file says nothing of what is resident, and its other names may be made up.
        self.regions
            .iter()
            .any(|r| !matches!(r.name, Name::Other { .. }) || r.resident > Bytes::ZERO)
    }

    /// Whether its addresses are those of this process: it has nothing else to go by, or was made
    /// from this process, with a mapping that `is_still_there`.
    ///
    /// A plan from `perf.data` or an older pagefit names no instance, and goes by pid and program.
    pub fn is_for(&self, process: ProcessId, is_still_there: impl Fn(Range) -> bool) -> bool {
        let is_its_own = |r: &&PlannedRegion| {
            r.pid == process.pid
                && (r.program.is_empty() || file_name(&r.program) == file_name(process.program))
                && r.instance.as_deref().zip(process.instance).is_none_or(|(a, b)| a == b)
        };
        !self.has_names() || self.regions.iter().filter(is_its_own).any(|r| is_still_there(r.range))
    }

    /// The recorded mapping that a range of the plan lies in.
    pub fn region_at(&self, range: Range) -> Option<&PlannedRegion> {
        self.regions.iter().filter(|r| r.range.overlaps(range)).max_by_key(|r| r.resident)
    }

    /// The percentage of another run's misses that this plan covers, if it has any.
    pub fn coverage_of(&self, other: &Profile) -> Option<f64> {
        let (index, weigh, mut covered) = (RegionIndex::of(self), other.weigher(), 0.0);
        for region in &other.regions {
            let Some(planned) = index.find(&region.program, &region.name, region.range.size())
            else {
                continue;
            };
            let hot = planned.hot_in(region.range);
            let is_hot =
                |at: &Address| !Range::at(*at, Bytes(1)).overlapping(&hot, |r| *r).is_empty();
            covered += other
                .placed_in(region)
                .filter(|(at, _)| is_hot(at))
                .fold(0.0, |sum, miss| sum + weigh(miss.1));
        }
        let total = other.miss_count();
        (total > 0).then(|| (100.0 * covered / total as f64).min(100.0))
    }
}

type BySize<'a> = BTreeMap<Bytes, &'a PlannedRegion>;

fn nearest<'a>(regions: &BySize<'a>, size: Bytes) -> Option<&'a PlannedRegion> {
    let around = regions.range(..size).next_back().into_iter().chain(regions.range(size..).next());
    around.min_by_key(|(found, _)| found.0.abs_diff(size.0)).map(|(_, &region)| region)
}

/// Files match by the last part of their path alone.
fn key(name: &Name) -> Name {
    match name {
        Name::File { path, .. } => Name::File { path: file_name(path).into(), offset: Bytes::ZERO },
        Name::Other { name } => Name::Other { name: file_name(name).into() },
        other => other.clone(),
    }
}

#[derive(Default)]
struct ProgramRegions<'a> {
    named: HashMap<Name, BySize<'a>>,
    anonymous: BySize<'a>,
    /// The resident memory of the anonymous regions, and of those that were dense and hot.
    resident: Bytes,
    uniform: Bytes,
    largest_uniform: Option<&'a PlannedRegion>,
}

/// A plan's regions, arranged for looking up many mappings.
pub struct RegionIndex<'a>(HashMap<&'a str, ProgramRegions<'a>>);

impl<'a> RegionIndex<'a> {
    pub fn of(plan: &'a Plan) -> Self {
        let mut programs: HashMap<_, ProgramRegions> = HashMap::new();
        for region in &plan.regions {
            let (own, size) =
                (programs.entry(file_name(&region.program)).or_default(), region.range.size());
            own.named.entry(key(&region.name)).or_default().entry(size).or_insert(region);
            if matches!(region.name, Name::Anonymous { .. }) {
                own.anonymous.entry(size).or_insert(region);
                own.resident += region.resident;
                if region.fills && region.is_hot_throughout() {
                    own.uniform += region.resident;
                    own.largest_uniform =
                        own.largest_uniform.into_iter().chain([region]).max_by_key(|r| r.resident);
                }
            }
        }
        Self(programs)
    }

    /// Finds the recorded mapping that a mapping of another run most likely is.
    ///
    /// Sizes change with the input and order with threads, so either will do. Failing both, a
    /// program whose memory was all alike is taken to be so again.
    pub fn find(&self, program: &str, name: &Name, size: Bytes) -> Option<&'a PlannedRegion> {
        let own = self.0.get(file_name(program))?;
        let named = own.named.get(&key(name)).and_then(|regions| nearest(regions, size));
        if !matches!(name, Name::Anonymous { .. }) {
            return named;
        }
        let same_size = |r: &&PlannedRegion| r.range.size().0.abs_diff(size.0) <= size.0 / 100;
        let sized = nearest(&own.anonymous, size).filter(same_size);
        let alike = own.largest_uniform.filter(|_| own.uniform.share_of(own.resident) >= 0.9);
        named.filter(same_size).or(sized).or(alike).or(named)
    }
}
