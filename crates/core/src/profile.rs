//! Where a program's translation misses fall.

use crate::stored::{self, StoredError, require};
use crate::{Address, Bytes, PageSizes, Range};
use serde::{Deserialize, Serialize};

pub const FORMAT: &str = "pagefit-profile";
pub const VERSION: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// A data access that missed the TLB, or that a timer found stalled away from its last page.
    Miss,
    /// A data access with no sign of a miss.
    Access,
    Instruction,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    pub address: Address,
    /// Microseconds since the recording began.
    pub time_us: u64,
    pub kind: Kind,
    /// The nanoseconds that this sample stands for, where known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub weight_ns: Option<u32>,
    /// Only the array is known: the access fell at or after `address` in the same mapping.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub inexact: bool,
}

/// Names a mapping by what survives address randomisation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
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
}

impl std::fmt::Display for Name {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Heap => f.write_str("heap"),
            Self::File { path, .. } => write!(f, "data of {}", file_name(path)),
            Self::Anonymous { order } => write!(f, "anonymous #{order}"),
        }
    }
}

/// The last part of a path, which stays the same when a program is installed elsewhere.
pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// One mapping of one process, at its fullest, with the samples that fell in it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Region {
    pub program: String,
    pub pid: u32,
    pub name: Name,
    pub range: Range,
    /// The resident bytes of each huge-page-sized block that has any, in address order.
    pub blocks: Vec<(Address, Bytes)>,
    /// How much of that was in huge pages already.
    pub huge: Bytes,
    pub samples: Vec<Sample>,
}

impl Region {
    pub fn resident(&self) -> Bytes {
        self.blocks.iter().map(|&(_, bytes)| bytes).sum()
    }

    /// The addresses of the misses. Inexact ones are dealt evenly over the resident blocks in
    /// which they can have fallen.
    pub fn misses(&self, huge: Bytes) -> impl Iterator<Item = Address> {
        let misses = self.samples.iter().filter(|s| s.kind == Kind::Miss);
        misses.enumerate().map(move |(i, sample)| {
            let first = self.blocks.partition_point(|&(at, _)| at + huge <= sample.address);
            let blocks = &self.blocks[first..];
            if !sample.inexact || blocks.is_empty() {
                return sample.address;
            }
            // Multiples of the golden ratio spread evenly however few are taken.
            let position = (i as f64 * 0.618_033_988_749_895).fract() * blocks.len() as f64;
            blocks[position as usize].0 + huge.scale(position.fract())
        })
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    pub format: String,
    pub version: u32,
    /// The sampler that took it.
    pub source: String,
    pub command: Vec<String>,
    pub pages: PageSizes,
    pub seconds: f64,
    /// The CPU time that the recorded processes used meanwhile.
    pub cpu_seconds: f64,
    /// The most anonymous memory that they held at once.
    pub peak_resident: Bytes,
    pub regions: Vec<Region>,
}

impl Profile {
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
        }
        Ok(profile)
    }

    pub fn miss_count(&self) -> usize {
        self.regions.iter().flat_map(|r| &r.samples).filter(|s| s.kind == Kind::Miss).count()
    }
}
