//! Regions for samples whose mappings are not known.

use pagefit_types::histogram::Histogram;
use pagefit_types::profile::{Kind, Name, Profile, Region, Sample};
use pagefit_types::{Bytes, PageSizes, Range};

/// Files do not say their page sizes, so they are taken to be the usual ones.
pub const PAGES: PageSizes = PageSizes { base: Bytes::kib(4), huge: Bytes::mib(2) };
/// An imported profile keeps at most this many samples, evenly drawn.
pub const KEPT: usize = 250_000;
const MAX_CLUSTERS: usize = 256;

/// A region of which only the samples are known. Its range takes in their huge pages.
pub fn region(pid: u32, program: &str, name: Name, samples: Vec<Sample>) -> Region {
    let addresses = || samples.iter().map(|sample| sample.address);
    let (low, high) =
        (addresses().min().unwrap_or_default(), addresses().max().unwrap_or_default());
    Region {
        program: program.into(),
        known_as: None,
        pid,
        instance: None,
        name,
        range: Range::new(low, high + Bytes(1)).outer(PAGES.huge),
        blocks: Vec::new(),
        huge: Bytes::ZERO,
        barred: None,
        samples,
    }
}

/// Splits samples at the wide gaps between their addresses.
pub fn clusters(pid: u32, program: &str, mut samples: Vec<Sample>) -> Vec<Region> {
    samples.sort_by_key(|sample| sample.address);
    let split = |gap: Bytes| samples.chunk_by(move |a, b| b.address.since(a.address) < gap);
    let mut gaps = std::iter::successors(Some(Bytes::mib(256)), |&gap| Some(gap * 4));
    let gap = gaps.find(|&gap| split(gap).count() <= MAX_CLUSTERS).unwrap_or(Bytes::MAX);
    let describe = |cluster: &[Sample]| {
        let name = format!("memory from {}", cluster[0].address.align_down(PAGES.huge));
        region(pid, program, Name::Other { name }, cluster.to_vec())
    };
    split(gap).map(describe).collect()
}

/// A profile of bare counts, with no times.
pub fn profile(source: &str, counts: &Histogram) -> Profile {
    let step = counts.total().div_ceil(KEPT as u64).max(1);
    let (mut samples, mut owed) = (Vec::new(), step / 2);
    for (at, count) in counts.blocks(counts.exact_from(PAGES.base)) {
        samples.extend((0..(owed + count) / step).map(|_| Sample::new(at, 0, Kind::Miss)));
        owed = (owed + count) % step;
    }
    Profile { regions: clusters(0, "", samples), ..Profile::new(source, PAGES) }
}
