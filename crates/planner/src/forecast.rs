//! Plans for the misses that the samples stand for, not only for the samples.
//!
//! Whatever the distribution, each gap between neighbouring samples holds the same expected
//! share of unseen misses. So the hot memory is the union of the narrow gaps, and a few thousand
//! samples outline a table of a million pages.
//!
//! That memory is tiled in the fewest bytes that the TLB's entries allow. The coverage that a plan
//! claims comes from planning on four fifths of the samples and testing on the rest.

use pagefit_types::histogram::Histogram;
use pagefit_types::plan::Translation;
use pagefit_types::{Address, Bytes, Range};

/// How many sampled pages on each side set the local spacing.
const NEIGHBOURS: usize = 8;
/// A gap this many times the local spacing is a hole. Chance makes one in e^12 so wide.
const HOLE: f64 = 12.0;
/// Bounds the output for a thinly sampled, vast address space.
const MAX_TRANSLATIONS: usize = 1 << 20;

/// A range, and the expected misses in each of its bytes.
#[derive(Clone, Copy)]
struct Piece {
    range: Range,
    density: f64,
}

/// The memory that is expected to take the misses.
pub struct HotSet {
    pieces: Vec<Piece>,
}

impl HotSet {
    /// Finds the densest memory that holds `coverage` of the misses. Memory with fewer than
    /// `floor` expected misses in a byte is left out.
    pub fn find(samples: &Histogram, page: Bytes, coverage: f64, floor: f64) -> Self {
        let pages: Vec<(Address, u64)> = samples.blocks(page).collect();
        let mut pieces: Vec<(Piece, u64)> = Vec::with_capacity(pages.len());
        for (i, &(at, count)) in pages.iter().enumerate() {
            let before = &pages[i.saturating_sub(NEIGHBOURS)..=i];
            let after = &pages[i..pages.len().min(i + NEIGHBOURS + 1)];
            let local = spacing(before).min(spacing(after));
            let gap = pages.get(i + 1).map_or(Bytes::MAX, |next| next.0.since(at));
            let beyond = spacing(&pages[i + 1..pages.len().min(i + NEIGHBOURS + 2)]);
            // The denser side decides, so that a table does not leak into thin noise beside it.
            // Two sides must agree, or a chance cluster would cut holes in a table.
            let (near, far) = (spacing(before).min(beyond), spacing(before).max(beyond));
            let usual = if far.is_finite() && far < HOLE * near { far } else { near };
            let bridged = count < 8 && usual.is_finite() && (gap.0 as f64) < HOLE * usual;
            let size = if bridged { gap } else { page };
            let spread = if count > 2 { page.0 as f64 / count as f64 } else { local };
            let piece = Piece { range: Range::at(at, size), density: 1.0 / spread };
            pieces.push((piece, count));
        }
        let mut densities: Vec<(f64, u64)> = pieces.iter().map(|(p, n)| (p.density, *n)).collect();
        densities.sort_unstable_by(|a, b| b.0.total_cmp(&a.0));
        let mut wanted = coverage * samples.total() as f64;
        let last = densities.iter().find(|(_, count)| {
            wanted -= *count as f64;
            wanted <= 0.0
        });
        // Local estimates are noisy: without slack the cut would leave holes in an even table.
        let cut = last.map_or(0.0, |(density, _)| density / 2.0).max(floor);
        Self { pieces: pieces.into_iter().map(|(p, _)| p).filter(|p| p.density >= cut).collect() }
    }

    /// Covers the set in the fewest bytes that `entries` translations allow. If even the largest
    /// size needs more, they are all returned: they still shorten every walk. Best first.
    pub fn tile(&self, samples: &Histogram, sizes: &[Bytes], entries: usize) -> Vec<Translation> {
        let ranges = Range::merge(self.pieces.iter().map(|p| p.range));
        let pages = ranges.iter().map(|r| r.size()).sum::<Bytes>() / sizes[0];
        let sizes = if pages <= entries as u64 { &sizes[..1] } else { sizes };
        let all = Range::new(Address(0), Address(1 << 57));
        let attempt = |price: f64| {
            let mut tiles = Vec::new();
            lay(&ranges, all, sizes, price, &mut tiles);
            tiles
        };
        // The price of an entry, in bytes, rises until the tiles fit. Other memory competes for
        // the TLB, so it is never under two pages.
        let mut tiles = attempt(sizes[sizes.len() - 1].0 as f64 * 2.0);
        let twice = |size: Bytes| f64::from(size.0.ilog2() + 1);
        let (mut low, mut high) = (twice(sizes[0]), twice(sizes[sizes.len() - 1]));
        for _ in 0..if tiles.len() < entries { 8 } else { 0 } {
            let middle = (low + high) / 2.0;
            match attempt(f64::exp2(middle)) {
                finer if finer.len() <= entries => (tiles, high) = (finer, middle),
                _ => low = middle,
            }
        }
        let mut ranked: Vec<(f64, Translation)> = tiles
            .into_iter()
            .map(|tile| {
                let seen = samples.within(tile);
                let pieces = tile.overlapping(&self.pieces, |p| p.range);
                // What was seen decides; the neighbourhood ranks the tiles that saw little.
                let nearby = pieces.first().map_or(0.0, |p| p.density * tile.size().0 as f64);
                let expected = seen as f64 + nearby / (1.0 + nearby);
                (expected, Translation { start: tile.start, size: tile.size(), samples: seen })
            })
            .collect();
        ranked.sort_by(|a, b| b.0.total_cmp(&a.0));
        ranked.into_iter().map(|(_, translation)| translation).collect()
    }
}

/// The mean distance between these pages, leaving out the widest gap, which may be a hole.
fn spacing(pages: &[(Address, u64)]) -> f64 {
    if pages.len() < 4 {
        return f64::INFINITY;
    }
    let widest = pages.windows(2).map(|w| w[1].0.since(w[0].0)).max().unwrap_or_default();
    let rest = pages[pages.len() - 1].0.since(pages[0].0).saturating_sub(widest);
    // Of eight even gaps the widest takes a third, so the other seven run a quarter short.
    rest.0 as f64 / (pages.len() - 2) as f64 * 4.0 / 3.0
}

/// Covers the parts of `ranges` in `within` at the least cost: bytes, plus `price` an entry.
fn lay(
    ranges: &[Range],
    within: Range,
    sizes: &[Bytes],
    price: f64,
    tiles: &mut Vec<Range>,
) -> f64 {
    let Some((&size, smaller)) = sizes.split_last() else { return f64::INFINITY };
    let (whole, mut cost, mut done) = (size.0 as f64 + price, 0.0, Address(0));
    for range in ranges {
        let span = range.intersect(within).outer(size);
        for at in Range::new(span.start.max(done), span.end).steps(size) {
            if tiles.len() >= MAX_TRANSLATIONS {
                return cost;
            }
            let (block, mark) = (Range::at(at, size), tiles.len());
            let inside = block.overlapping(ranges, |r| *r);
            let full = inside.len() == 1 && inside[0].intersect(block) == block;
            let parts =
                if full { f64::INFINITY } else { lay(inside, block, smaller, price, tiles) };
            if whole <= parts {
                tiles.truncate(mark);
                tiles.push(block);
            }
            cost += whole.min(parts);
        }
        done = span.end;
    }
    cost
}
