//! The parts of a VM's memory file that one invocation used, in the order in which to read them.

use crate::Bytes;
use crate::stored::{self, StoredError, require};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub const FORMAT: &str = "pagefit-working-set";
const VERSION: u32 = 1;
/// Runs end at multiples of this, so that a long one does not hold up pages that are needed sooner.
pub const LONGEST_RUN: Bytes = Bytes::mib(1);
const SAMPLES: usize = 8;

/// So many pages, from that page of the file on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "(u64, u64)", into = "(u64, u64)")]
pub struct Run {
    pub first: u64,
    pub count: u64,
}

impl From<(u64, u64)> for Run {
    fn from((first, count): (u64, u64)) -> Self {
        Self { first, count }
    }
}

impl From<Run> for (u64, u64) {
    fn from(run: Run) -> Self {
        (run.first, run.count)
    }
}

/// What a copy that keeps its times has in common with the original.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Stamp {
    /// The size of the memory file.
    pub size: Bytes,
    /// Its modification time, in seconds since 1970 and nanoseconds.
    pub modified: (i64, i64),
}

impl Stamp {
    /// Archives and some file systems drop the nanoseconds.
    pub fn has_time_of(self, recorded: Self) -> bool {
        self.modified == recorded.modified || self.modified == (recorded.modified.0, 0)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct WorkingSet {
    /// `pagefit-working-set`.
    format: String,
    version: u32,
    #[serde(flatten)]
    pub stamp: Stamp,
    /// 64-bit FNV-1a of the first page of every nth run, where n is an eighth of the runs, rounded up.
    pub content: String,
    /// The page size.
    pub page: Bytes,
    /// 64-bit FNV-1a of `page` and the runs' numbers, as little-endian 64-bit words.
    checksum: String,
    /// Each run's first page and count, in the order of first use. None crosses a multiple of 1 MiB.
    #[schemars(with = "Vec<(u64, u64)>")]
    pub runs: Vec<Run>,
}

/// 64-bit FNV-1a, in hex. It tells accidents, and is no defence against forgery.
pub fn digest(bytes: impl IntoIterator<Item = u8>) -> String {
    let step = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    format!("{:016x}", bytes.into_iter().fold(0xcbf2_9ce4_8422_2325, step))
}

fn checksum(page: Bytes, runs: &[Run]) -> String {
    let words = runs.iter().flat_map(|run| [run.first, run.count]);
    digest([page.0].into_iter().chain(words).flat_map(u64::to_le_bytes))
}

/// A few pages of the runs, whose content tells one snapshot from another of the same stamp.
pub fn samples(runs: &[Run]) -> impl Iterator<Item = u64> {
    runs.iter().step_by(runs.len().div_ceil(SAMPLES).max(1)).map(|run| run.first)
}

/// Joins pages, given in the order of their use, into runs in the order of their first use.
pub fn group(pages: &[u64], page: Bytes) -> Vec<Run> {
    let mut sorted: Vec<(u64, usize)> = pages.iter().copied().zip(0..).collect();
    sorted.sort_unstable();
    sorted.dedup_by_key(|&mut (number, _)| number);
    let longest = (LONGEST_RUN / page).max(1);
    let mut runs: Vec<(usize, Run)> = sorted
        .chunk_by(|a, b| a.0 + 1 == b.0 && !b.0.is_multiple_of(longest))
        .map(|part| {
            let earliest = part.iter().fold(usize::MAX, |least, &(_, turn)| least.min(turn));
            (earliest, Run { first: part[0].0, count: part.len() as u64 })
        })
        .collect();
    runs.sort_unstable();
    runs.into_iter().map(|(_, run)| run).collect()
}

impl WorkingSet {
    pub fn new(stamp: Stamp, content: String, page: Bytes, runs: Vec<Run>) -> Self {
        let checksum = checksum(page, &runs);
        Self { format: FORMAT.into(), version: VERSION, stamp, content, page, checksum, runs }
    }

    pub fn from_json(json: &[u8]) -> Result<Self, StoredError> {
        let set: Self = stored::decode(json, FORMAT, VERSION)?;
        require(set.checksum.eq_ignore_ascii_case(&checksum(set.page, &set.runs)), || {
            "its runs do not match their checksum".into()
        })?;
        let is_page = set.page.0.is_power_of_two() && set.page <= LONGEST_RUN;
        require(is_page, || format!("{} bytes is no page size", set.page.0))?;
        let (pages, mut sorted) = (set.stamp.size.0.div_ceil(set.page.0), set.runs.clone());
        sorted.sort_unstable();
        let end = sorted.iter().try_fold(0, |end, run| {
            run.first.checked_add(run.count).filter(|_| run.first >= end && run.count > 0)
        });
        require(end.is_some_and(|end| end <= pages), || {
            "its runs are empty, overlap, or lie past the end of the memory file".into()
        })?;
        Ok(set)
    }

    /// Each run's offset and length, within the file.
    pub fn extents(&self) -> impl Iterator<Item = (Bytes, Bytes)> {
        self.runs.iter().map(|run| {
            let offset = self.page * run.first;
            (offset, (self.page * run.count).min(self.stamp.size.saturating_sub(offset)))
        })
    }

    pub fn bytes(&self) -> Bytes {
        self.extents().map(|(_, length)| length).sum()
    }
}
