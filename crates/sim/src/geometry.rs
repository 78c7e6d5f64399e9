//! The hardware that is modelled, as a TOML file describes it.

use pagefit_types::tlb::CodeTlb;
use pagefit_types::{Bytes, Tlb, text};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

const MAX_ENTRIES: u32 = 1 << 20;
const MAX_WAYS: u32 = 4096;
const MAX_ARRAYS: usize = 16;
/// Scaling leaves an array this many entries, since stacks and loops do not shrink with the data.
const FEWEST_ENTRIES: u32 = 4;

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct GeometryError(String);

/// A power of two, written like `"2M"`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Size(Bytes);

impl Size {
    pub fn shift(self) -> u8 {
        self.0.0.ilog2() as u8
    }
}

impl TryFrom<String> for Size {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.parse::<Bytes>().map_err(|error| error.to_string())? {
            size if size.0.is_power_of_two() && (12..=34).contains(&size.0.ilog2()) => {
                Ok(Self(size))
            }
            size => Err(format!("{size} is not a power of two from 4K to 16G")),
        }
    }
}

impl From<Size> for String {
    fn from(size: Size) -> Self {
        size.0.to_string()
    }
}

/// A cache's size, in whole units of 4 KiB.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Capacity(Bytes);

impl Capacity {
    fn at_most(size: Bytes) -> Self {
        Self(Bytes((size.0 / 4096).max(1) * 4096))
    }

    pub fn bytes(self) -> Bytes {
        self.0
    }
}

impl TryFrom<String> for Capacity {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.parse::<Bytes>().map_err(|error| error.to_string())? {
            size if (Bytes::kib(4)..=Bytes::mib(1024)).contains(&size) => Ok(Self::at_most(size)),
            size => Err(format!("the cache may be 4K to 1G, not {size}")),
        }
    }
}

impl From<Capacity> for String {
    fn from(capacity: Capacity) -> Self {
        format!("{} KiB", capacity.0.0 >> 10)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase", try_from = "String")]
pub enum Serves {
    Data,
    Code,
    #[default]
    Both,
}

impl TryFrom<String> for Serves {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.to_ascii_lowercase().as_str() {
            "data" => Ok(Self::Data),
            "code" => Ok(Self::Code),
            "both" => Ok(Self::Both),
            _ => Err(format!("{} is not \"data\", \"code\" or \"both\"", text::quote(text))),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Array {
    #[serde(default)]
    pub serves: Serves,
    pub sizes: Vec<Size>,
    pub entries: u32,
    pub ways: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Walk {
    /// The page-walk caches of each stage, from the top table down.
    pub cache_entries: [u32; 3],
    /// The translations of guest-physical addresses that a nested walk can reuse.
    pub nested_entries: u32,
}

impl Default for Walk {
    fn default() -> Self {
        Self { cache_entries: [2, 4, 32], nested_entries: 16 }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Timing {
    pub cycles_per_instruction: f64,
    /// The last-level cache, which data and page tables share.
    pub cache: Capacity,
    /// What a walk pays for an entry in that cache.
    pub cache_cycles: u32,
    /// What a walk or an access pays for anything else.
    pub memory_cycles: u32,
}

impl Default for Timing {
    fn default() -> Self {
        let cache = Capacity(Bytes::mib(32));
        Self { cycles_per_instruction: 0.5, cache, cache_cycles: 40, memory_cycles: 200 }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Spot {
    pub entries: u32,
    pub ways: u32,
    pub penalty_cycles: u32,
    /// Shorter contiguous mappings teach the table nothing.
    pub least_pages: u32,
}

impl Default for Spot {
    fn default() -> Self {
        Self { entries: 32, ways: 4, penalty_cycles: 20, least_pages: 32 }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Ranges {
    pub entries: u32,
    pub least_pages: u32,
}

impl Default for Ranges {
    fn default() -> Self {
        Self { entries: 32, least_pages: 8 }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Geometry {
    pub first: Vec<Array>,
    #[serde(default)]
    pub second: Vec<Array>,
    #[serde(default)]
    pub walk: Walk,
    #[serde(default)]
    pub timing: Timing,
    #[serde(default)]
    pub spot: Spot,
    #[serde(default)]
    pub ranges: Ranges,
}

fn check_sets(what: &str, entries: u32, ways: u32) -> Result<(), String> {
    if !(1..=MAX_ENTRIES).contains(&entries) || !(1..=MAX_WAYS).contains(&ways) {
        Err(format!("{what}: entries must be 1 to {MAX_ENTRIES}, and ways 1 to {MAX_WAYS}"))
    } else if !entries.is_multiple_of(ways) {
        Err(format!("{what}: {entries} entries do not make whole sets of {ways} ways"))
    } else {
        Ok(())
    }
}

fn check_level(name: &str, arrays: &[Array]) -> Result<(), String> {
    if arrays.len() > MAX_ARRAYS {
        return Err(format!("there are over {MAX_ARRAYS} of [[{name}]]"));
    }
    for (index, array) in arrays.iter().enumerate() {
        let what = format!("[[{name}]] number {}", index + 1);
        check_sets(&what, array.entries, array.ways)?;
        let competes = |other: &Array| {
            (other.serves == array.serves || [other.serves, array.serves].contains(&Serves::Both))
                && other.sizes.iter().any(|size| array.sizes.contains(size))
        };
        if array.sizes.is_empty() {
            return Err(format!("{what} has no sizes"));
        } else if arrays[..index].iter().any(competes) {
            return Err(format!("{what} holds a size that an earlier one holds"));
        }
    }
    Ok(())
}

impl Geometry {
    pub fn from_toml(text: &str) -> Result<Self, GeometryError> {
        let geometry: Self = text::from_toml(text).map_err(|e| GeometryError(e.to_string()))?;
        geometry.check().map_err(GeometryError)?;
        Ok(geometry)
    }

    pub fn to_toml(&self) -> String {
        toml::to_string(self).unwrap_or_default()
    }

    fn check(&self) -> Result<(), String> {
        check_level("first", &self.first)?;
        check_level("second", &self.second)?;
        check_sets("[spot]", self.spot.entries, self.spot.ways)?;
        let small = [self.walk.nested_entries, self.ranges.entries];
        if self.first.is_empty() {
            Err("there is no [[first]]".into())
        } else if self.base_shift() > 16 {
            Err("the smallest size must be 4K to 64K".into())
        } else if self.walk.cache_entries.iter().chain(&small).any(|&entries| entries > MAX_WAYS) {
            Err(format!("[walk] and [ranges] may have at most {MAX_WAYS} entries in a cache"))
        } else if !(0.01..=100.0).contains(&self.timing.cycles_per_instruction) {
            Err("[timing]: cycles_per_instruction must be 0.01 to 100".into())
        } else {
            Ok(())
        }
    }

    /// The log of the base page size.
    pub fn base_shift(&self) -> u8 {
        self.first.iter().flat_map(|array| &array.sizes).min().map_or(12, |size| size.shift())
    }

    /// Whether some array has entries of just this size.
    pub fn holds(&self, size: Bytes) -> bool {
        self.first.iter().chain(&self.second).any(|array| array.sizes.contains(&Size(size)))
    }

    fn arrays_for_data(&self) -> impl DoubleEndedIterator<Item = &Array> {
        self.first.iter().chain(&self.second).filter(|array| array.serves != Serves::Code)
    }

    /// The sizes that it holds for data, smallest first.
    pub fn data_sizes(&self) -> Vec<Bytes> {
        let sizes = self.arrays_for_data().flat_map(|array| &array.sizes).map(|size| size.0);
        BTreeSet::from_iter(sizes).into_iter().collect()
    }

    /// What the planner needs of it. The huge page is the first size of 2 MiB or more, or the largest.
    pub fn tlb(&self) -> Tlb {
        let sizes = self.data_sizes().leak();
        let base = Bytes(1 << self.base_shift());
        let huge = sizes.iter().find(|&&size| size >= Bytes::mib(2)).or(sizes.last());
        let (base, huge) = (Size(base), Size(*huge.unwrap_or(&base)));
        let last_level = |size| {
            let array = self.arrays_for_data().rfind(|array| array.sizes.contains(&size));
            array.map_or(0, |array| array.entries)
        };
        let for_huge_code = |array: &&Array| {
            array.serves != Serves::Data
                && array.sizes.contains(&huge)
                && !array.sizes.contains(&base)
        };
        let code =
            CodeTlb { huge_entries: self.first.iter().find(for_huge_code).map(|a| a.entries) };
        Tlb {
            name: "custom",
            entries: last_level(huge),
            base_entries: last_level(base),
            sizes,
            code,
        }
    }

    /// docs/research/simulator.md says which of these figures are confirmed.
    pub fn preset(tlb: Tlb) -> Self {
        use Serves::{Both, Code, Data};
        let array = |serves, sizes: &[Bytes], entries, ways| Array {
            serves,
            sizes: sizes.iter().copied().map(Size).collect(),
            entries,
            ways,
        };
        let all = tlb.sizes;
        let (small, huge) = all.split_at(all.partition_point(|&size| size < Bytes::mib(2)));
        let unified = |data, code| vec![array(Data, all, data, data), array(Code, all, code, code)];
        let split = |code| {
            let huge_code = tlb.code.huge_entries.unwrap_or(8);
            vec![
                array(Data, small, 64, 4),
                array(Data, huge, 32, 4),
                array(Code, small, code, 8),
                array(Code, huge, huge_code, 8),
            ]
        };
        let shared = |ways| vec![array(Both, all, tlb.entries, ways)];
        let by_kind =
            |ways, code| vec![array(Data, all, tlb.entries, ways), array(Code, all, code, 8)];
        let by_size = |ways, huge_ways| {
            vec![
                array(Both, small, tlb.base_entries, ways),
                array(Both, huge, tlb.entries, huge_ways),
            ]
        };
        let (first, second) = match tlb.name {
            "neoverse-n1" | "generic-arm" => (unified(48, 48), shared(5)),
            "neoverse-n2" => (unified(44, 48), shared(5)),
            "neoverse-n3" => (unified(48, 32), by_size(6, 4)),
            "neoverse-v1" => (unified(40, 48), shared(8)),
            "neoverse-v2" => (unified(48, 48), shared(8)),
            "neoverse-v3" => (unified(96, 48), shared(8)),
            "ampereone" => (unified(64, 64), by_kind(6, 768)),
            "apple-m" => (unified(160, 192), shared(12)),
            "zen2" | "zen3" => (unified(64, 64), by_kind(16, 512)),
            "zen4" => (unified(72, 64), by_kind(24, 512)),
            "zen5" => (unified(96, 64), by_kind(16, 2048)),
            "broadwell" => (split(128), shared(6)),
            "icelake" => (split(128), by_size(16, 8)),
            "sapphire-rapids" => (split(256), by_size(16, 8)),
            _ => (split(128), shared(12)),
        };
        let (walk, timing, spot, ranges) = Default::default();
        Self { first, second, walk, timing, spot, ranges }
    }

    /// For a program whose data is `factor` times smaller than the one it stands for.
    pub fn scaled(mut self, factor: u32) -> Self {
        for array in self.first.iter_mut().chain(&mut self.second) {
            let entries = (array.entries / factor).max(FEWEST_ENTRIES.min(array.entries));
            array.ways = array.ways.min(entries);
            array.entries = entries / array.ways * array.ways;
        }
        for entries in &mut self.walk.cache_entries {
            *entries = entries.div_ceil(factor);
        }
        self.timing.cache = Capacity::at_most(Bytes(self.timing.cache.0.0 / u64::from(factor)));
        self
    }
}
