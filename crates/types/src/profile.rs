//! Where a program's translation misses fall.

use crate::allocation::{Allocation, Maker, Provider};
use crate::code::CodeMapping;
use crate::histogram::{Histogram, HistogramBuilder};
use crate::memory::SkipReason;
pub use crate::sample::{Kind, Sample};
use crate::stored::{self, StoredError, require};
use crate::text::file_name;
use crate::{Address, Bytes, PageSizes, Range};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::cmp::Reverse;
use std::collections::BTreeMap;

pub const FORMAT: &str = "pagefit-profile";
pub const VERSION: u32 = 1;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
pub struct Function {
    /// Demangled. Without a symbol, it is the offset in the file.
    pub name: String,
    pub file: String,
}

/// Names a mapping by what survives address randomisation.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum Name {
    Heap,
    /// The zero-filled data that follows a file's last segment, which starts at `offset`.
    File {
        path: String,
        offset: Bytes,
    },
    /// `order` counts the process's large anonymous mappings as they appeared.
    Anonymous {
        order: u32,
    },
    /// Shared memory, by the name that the kernel gives it.
    Shared {
        name: String,
    },
    /// A file, a stack, or addresses whose mapping an imported file does not name.
    Other {
        name: String,
    },
}

impl std::fmt::Display for Name {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Heap => f.write_str("heap"),
            Self::File { path, .. } => write!(f, "data of {}", file_name(path)),
            Self::Anonymous { order } => write!(f, "anonymous #{order}"),
            Self::Shared { name } => write!(f, "shared {}", name.trim_end_matches(" (deleted)")),
            Self::Other { name } => f.write_str(name),
        }
    }
}

/// A process, as a plan recognises the one that it was made from.
#[derive(Clone, Copy, Debug, Default)]
pub struct ProcessId<'a> {
    pub pid: u32,
    pub program: &'a str,
    /// As [`Region::instance`], where it is known.
    pub instance: Option<&'a str>,
}

/// One mapping of one process, at its fullest, with the samples that fell in it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Region {
    pub program: String,
    /// The process's name, where that is not its program's, as when it was reached by a link.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub known_as: Option<String>,
    pub pid: u32,
    /// Tells the process from others that have its pid, in another container or at another time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub instance: Option<String>,
    pub name: Name,
    pub range: Range,
    /// The address and resident bytes of each block in use, at its fullest. An imported profile has none.
    pub blocks: Vec<(Address, Bytes)>,
    /// How much of that was in huge pages already.
    pub huge: Bytes,
    /// Why it can have no large pages, if so.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub barred: Option<SkipReason>,
    pub samples: Vec<Sample>,
}

impl Region {
    pub fn process_name(&self) -> &str {
        self.known_as.as_deref().unwrap_or(file_name(&self.program))
    }

    /// What its memory is called where nothing more is known of it.
    pub fn maker(&self) -> Maker {
        let provider = match self.name {
            Name::Heap => Provider::Malloc,
            Name::File { .. } => Provider::Static,
            Name::Anonymous { .. } => Provider::Mapping,
            Name::Shared { .. } | Name::Other { .. } => Provider::Shared,
        };
        Maker {
            program: self.process_name().into(),
            provider,
            name: self.name.to_string(),
            ..Maker::default()
        }
    }

    /// Gives the share of one of its samples that counts as being in small pages.
    pub fn small_share(&self) -> impl Fn(&Sample) -> f64 + use<> {
        let overall = 1.0 - self.huge.share_of(self.resident());
        move |sample| sample.huge.map_or(overall, |is_huge| f64::from(u8::from(!is_huge)))
    }

    /// Puts the blocks in order, with each once and at its fullest.
    pub fn keep_fullest_blocks(&mut self) {
        self.blocks.sort_by_key(|&(at, resident)| (at, Reverse(resident)));
        self.blocks.dedup_by_key(|block| block.0);
    }

    pub fn resident(&self) -> Bytes {
        self.blocks.iter().map(|&(_, bytes)| bytes).sum()
    }

    /// The samples of one kind, each with its address. Inexact ones are dealt evenly over the
    /// resident blocks in which they can have fallen.
    pub fn placed(&self, kind: Kind, huge: Bytes) -> impl Iterator<Item = (Address, &Sample)> {
        let misses = self.samples.iter().filter(move |s| s.kind == kind);
        misses.enumerate().map(move |(i, sample)| {
            let first = self.blocks.partition_point(|&(at, _)| at + huge <= sample.address);
            let blocks = &self.blocks[first..];
            if !sample.inexact || blocks.is_empty() {
                return (sample.address, sample);
            }
            // Multiples of the golden ratio spread evenly however few are taken.
            let position = (i as f64 * 0.618_033_988_749_895).fract() * blocks.len() as f64;
            (blocks[position as usize].0 + huge.scale(position.fract()), sample)
        })
    }
}

/// What huge pages save and cost on one machine.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Calibration {
    /// For random reads over so much memory, the share of their time that huge pages remove. The
    /// sizes ascend.
    pub removed: Vec<(Bytes, f64)>,
    /// The seconds that it takes to collapse a GiB.
    pub collapse: f64,
}

/// For a machine that has not been calibrated: what random reads over 1 GiB showed on a Zen 3.
impl Default for Calibration {
    fn default() -> Self {
        Self { removed: vec![(Bytes::mib(1024), 1.0 / 3.0)], collapse: 0.75 }
    }
}

impl Calibration {
    /// The share for this much memory, between the two nearest sizes by their logarithms.
    pub fn removed(&self, size: Bytes) -> f64 {
        let above = self.removed.partition_point(|point| point.0 < size);
        let share = match (self.removed[..above].last(), self.removed.get(above)) {
            (Some(low), Some(high)) => {
                low.1 + (high.1 - low.1) * size.share_of(low.0).ln() / high.0.share_of(low.0).ln()
            }
            (low, high) => low.or(high).map_or(0.0, |point| point.1),
        };
        if share.is_nan() { 0.0 } else { share.clamp(0.0, 1.0) }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Profile {
    /// `pagefit-profile`.
    pub format: String,
    pub version: u32,
    /// The sampler that took it.
    pub source: String,
    pub command: Vec<String>,
    pub pages: PageSizes,
    pub seconds: f64,
    /// The CPU time that the recorded processes used meanwhile.
    pub cpu_seconds: f64,
    /// The part of that which the sampler could not attribute.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub unknown_seconds: f64,
    /// The part that went to small faults on blocks that they filled. An estimate, made
    /// only for a command that pagefit started.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fault_seconds: Option<f64>,
    /// Of the machine that it was recorded on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub calibration: Option<Calibration>,
    /// The most anonymous and shared memory that its processes held at once. Zero if unknown.
    pub peak_resident: Bytes,
    /// The kind of sample that stands for misses: accesses do, if the sampler cannot tell.
    #[serde(default, skip_serializing_if = "Kind::is_miss")]
    pub basis: Kind,
    /// The mappings.
    pub regions: Vec<Region>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub functions: Vec<Function>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub code: Vec<CodeMapping>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub allocations: Vec<Allocation>,
    /// Whether the stacks of first touches were sampled.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_stacks: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub circumstances: Option<Circumstances>,
}

/// Where and when a profile was recorded, and by which version.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Circumstances {
    pub cpu: String,
    pub kernel: String,
    pub thp: String,
    /// As in RFC 3339.
    pub date: String,
    pub pagefit: String,
}

fn is_zero(seconds: &f64) -> bool {
    *seconds == 0.0
}

impl Profile {
    /// One with nothing in it yet.
    pub fn new(source: &str, pages: PageSizes) -> Self {
        Self {
            format: FORMAT.into(),
            version: VERSION,
            source: source.into(),
            command: Vec::new(),
            pages,
            seconds: 0.0,
            cpu_seconds: 0.0,
            unknown_seconds: 0.0,
            fault_seconds: None,
            calibration: None,
            peak_resident: Bytes::ZERO,
            basis: Kind::Miss,
            regions: Vec::new(),
            functions: Vec::new(),
            code: Vec::new(),
            allocations: Vec::new(),
            has_stacks: false,
            circumstances: None,
        }
    }

    /// What to call its samples. The timer cannot tell a TLB miss from another wait for memory.
    pub fn noun(&self) -> &'static str {
        if self.source.starts_with("timer") { "stalls" } else { self.basis.plural() }
    }
    pub fn from_json(json: &[u8]) -> Result<Self, StoredError> {
        let profile: Self = stored::decode(json, FORMAT, VERSION)?;
        let PageSizes { base, huge } = profile.pages;
        let sane = |size: Bytes| size.0.is_power_of_two() && (1 << 12..=1 << 30).contains(&size.0);
        require(sane(base) && sane(huge) && base < huge, || {
            "\"pages\": the sizes must be powers of two from 4 KiB to 1 GiB".into()
        })?;
        for (i, region) in profile.regions.iter().enumerate() {
            let ordered = region.blocks.is_sorted_by(|a, b| a.0 < b.0);
            let inside = region.blocks.iter().all(|&(at, _)| region.range.contains(at));
            let valid = !region.range.is_empty() && region.range.end.0 < 1 << 57;
            require(ordered && inside && valid, || {
                format!("region {}: its blocks are out of order or outside its range", i + 1)
            })?;
            let known = |s: &Sample| s.function.is_none_or(|f| f < profile.functions.len() as u32);
            require(region.samples.iter().all(known), || {
                format!("region {}: a sample names a function that is not listed", i + 1)
            })?;
            let known =
                |s: &Sample| s.allocation.is_none_or(|a| a < profile.allocations.len() as u32);
            require(region.samples.iter().all(known), || {
                format!("region {}: a sample names an allocation that is not listed", i + 1)
            })?;
        }
        require(profile.allocations.iter().all(|own| own.maker.stack.len() <= 64), || {
            "an allocation has a stack of over 64 frames".into()
        })?;
        for (i, mapping) in profile.code.iter().enumerate() {
            require(!mapping.range.is_empty() && mapping.range.end.0 < 1 << 57, || {
                format!("code mapping {}: its range is empty, or beyond 57 bits", i + 1)
            })?;
        }
        Ok(profile)
    }

    /// The memory in blocks that are full of small pages, and could have been huge from the start.
    pub fn filled_small(&self) -> Bytes {
        let filled = |region: &Region| {
            let full = region.blocks.iter().filter(|block| block.1 == self.pages.huge);
            (self.pages.huge * full.count() as u64).saturating_sub(region.huge)
        };
        let is_open = |r: &&Region| {
            r.barred.is_none() && !matches!(r.name, Name::Shared { .. } | Name::Other { .. })
        };
        self.regions.iter().filter(is_open).map(filled).sum()
    }

    /// Lists the allocations, and points the samples at them. `maker` is given a region with its index,
    /// an address, and the index of the sample there. With no sample, it is asked about a block in the end.
    pub fn name_memory(
        &mut self,
        mut maker: impl FnMut(usize, &Region, Address, Option<usize>) -> Maker,
    ) {
        let (huge, mut numbers) = (self.pages.huge, BTreeMap::new());
        let mut number = |maker: Maker| {
            // One line's arrays can come from the heap and from mappings, and the heap's advice suits both.
            let (count, provider) = (numbers.len() as u32, maker.provider);
            let known = numbers
                .entry(Maker { provider: Provider::Mapping, ..maker })
                .or_insert((count, provider));
            known.1 = provider.max(known.1);
            known.0
        };
        // The resident bytes of each block, by allocation and region, and whether a sample fell there.
        let mut parts = BTreeMap::<(u32, usize), (BTreeMap<Address, Bytes>, bool)>::new();
        for (r, region) in self.regions.iter_mut().enumerate() {
            for &(at, resident) in &region.blocks {
                let owner = number(maker(r, region, at + huge.scale(0.5), None));
                parts.entry((owner, r)).or_default().0.insert(at, resident);
            }
            for s in 0..region.samples.len() {
                let at = region.samples[s].address;
                let owner = number(maker(r, region, at, Some(s)));
                region.samples[s].allocation = Some(owner);
                // It may have been freed since, or lie in a file that says nothing of blocks.
                let (at, part) = (at.align_down(huge), parts.entry((owner, r)).or_default());
                let block = region.blocks.binary_search_by_key(&at, |block| block.0).ok();
                let resident = block
                    .map(|i| region.blocks[i].1)
                    .or(region.blocks.is_empty().then_some(Bytes::ZERO));
                part.0.extend(resident.map(|resident| (at, resident)));
                part.1 |= region.samples[s].kind == self.basis;
            }
        }
        // An array that `realloc` has moved would count at each of its places, so those with samples come first.
        let mut sums = BTreeMap::<(u32, bool, u32), [Bytes; 3]>::new();
        for ((owner, r), (blocks, is_sampled)) in parts {
            let (region, resident) = (&self.regions[r], blocks.values().copied().sum::<Bytes>());
            let is_open = region.barred.is_none() && region.maker().provider != Provider::Shared;
            let small =
                resident.scale(1.0 - region.huge.share_of(region.resident())) * is_open.into();
            let [a, b, c] = sums.entry((owner, is_sampled, region.pid)).or_default();
            (*a, *b, *c) = (*a + huge * blocks.len() as u64, *b + resident, *c + small);
        }
        self.allocations = vec![Allocation::default(); numbers.len()];
        numbers.into_iter().for_each(|(maker, (i, provider))| {
            self.allocations[i as usize].maker = Maker { provider, ..maker }
        });
        let mut sums = Vec::from_iter(sums);
        sums.sort_by_key(|&((_, is_sampled, _), sizes)| (is_sampled, sizes));
        for ((owner, ..), [size, resident, small]) in sums {
            let own = &mut self.allocations[owner as usize];
            (own.size, own.resident, own.small) = (size, resident, small);
        }
    }

    /// What is resident of the data files that drew samples, in the process that has most.
    pub fn resident_in_files(&self) -> Bytes {
        let mut sizes = BTreeMap::<u32, Bytes>::new();
        let files = self.regions.iter().filter(|r| matches!(r.name, Name::Other { .. }));
        files.for_each(|file| *sizes.entry(file.pid).or_default() += file.resident());
        sizes.into_values().max().unwrap_or_default()
    }

    /// A region's misses, each with its address.
    pub fn placed_in<'a>(
        &self,
        region: &'a Region,
    ) -> impl Iterator<Item = (Address, &'a Sample)> + use<'a> {
        region.placed(self.basis, self.pages.huge)
    }

    pub fn misses_in<'a>(&self, region: &'a Region) -> impl Iterator<Item = Address> + use<'a> {
        self.placed_in(region).map(|(at, _)| at)
    }

    pub fn histogram(&self) -> Histogram {
        Histogram::of(self.regions.iter().flat_map(|r| self.misses_in(r)), self.pages.base)
    }

    /// Gives a miss's weight as a multiple of the mean. One that has none counts as the mean.
    pub fn weigher(&self) -> impl Fn(&Sample) -> f64 + use<> {
        let misses = self.regions.iter().flat_map(|r| &r.samples).filter(|s| s.kind == self.basis);
        let weights = misses.filter_map(|sample| sample.weight_ns.map(u64::from));
        let (count, sum) = weights.fold((0, 0), |(count, sum), weight| (count + 1, sum + weight));
        let mean = sum as f64 / f64::from(count);
        move |sample| sample.weight_ns.filter(|_| sum > 0).map_or(1.0, |w| f64::from(w) / mean)
    }

    /// As [`Self::histogram`], with the same total shared out by the misses' weights.
    pub fn weighted_histogram(&self) -> Histogram {
        let (weigh, mut misses) = (self.weigher(), Vec::new());
        for region in &self.regions {
            misses.extend(self.placed_in(region).map(|(at, sample)| (at, weigh(sample))));
        }
        // What rounding takes from one miss goes to its neighbour, so every range keeps its share.
        misses.sort_by_key(|miss| miss.0);
        let (mut counts, mut carried) = (HistogramBuilder::new(self.pages.base), 0.5);
        for (at, weight) in misses {
            carried += weight;
            counts.add(at, carried as u64);
            carried = carried.fract();
        }
        counts.finish()
    }

    /// Joins the regions that show the same memory, so that each address has one name: a process's
    /// mappings that overlap, as those that the kernel has merged do, and the copies of shared
    /// memory in several processes. The first of them gives its name.
    pub fn join_overlaps(&mut self) {
        let owner = |r: &Region| match &r.name {
            Name::Shared { name } | Name::Other { name } => (0, r.program.clone(), name.clone()),
            _ => (r.pid, r.program.clone(), String::new()),
        };
        self.regions.sort_by_cached_key(|r| (owner(r), r.range.start, Reverse(r.range.end)));
        self.regions.dedup_by(|next, first| {
            let overlaps = first.range.overlaps(next.range) && owner(first) == owner(next);
            if overlaps {
                first.range.end = first.range.end.max(next.range.end);
                first.huge = first.huge.max(next.huge);
                first.blocks.append(&mut next.blocks);
                first.samples.append(&mut next.samples);
            }
            overlaps
        });
        self.regions.iter_mut().for_each(Region::keep_fullest_blocks);
    }

    pub fn miss_count(&self) -> usize {
        self.regions.iter().flat_map(|r| &r.samples).filter(|s| s.kind == self.basis).count()
    }
}
