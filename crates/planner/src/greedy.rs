//! The greedy algorithm of Elastic Translations (MICRO 2024), kept as the baseline.

use pagefit_types::Bytes;
use pagefit_types::histogram::Histogram;
use pagefit_types::plan::Translation;
use std::cmp::Reverse;

/// Takes the fewest entries of the smallest size that reaches `target`. Then it swaps the
/// weakest of them for entries of smaller sizes, for as long as `entries` still reach it.
///
/// `sizes` is ascending. If nothing reaches the target, the largest size covers what it can.
pub fn greedy(
    samples: &Histogram,
    sizes: &[Bytes],
    entries: usize,
    target: u64,
) -> Vec<Translation> {
    let mut chosen: Vec<Translation> = Vec::new();
    let mut best = None;
    let mut sizes = sizes;
    loop {
        let missing = target.saturating_sub(chosen.iter().map(|t| t.samples).sum());
        let room = entries - chosen.len();
        let mut found = None;
        for (level, &size) in sizes.iter().enumerate() {
            let (picked, covered) = heaviest(samples, size, &chosen, room, missing);
            if covered >= missing {
                found = Some((level, picked));
                break;
            } else if best.is_none() && level + 1 == sizes.len() {
                return picked;
            }
        }
        let Some((level, picked)) = found else { break };
        chosen.extend(picked);
        let bytes: Bytes = chosen.iter().map(|t| t.size).sum();
        if best.as_ref().is_none_or(|(least, _)| bytes < *least) {
            best = Some((bytes, chosen.clone()));
        }
        if level == 0 {
            break;
        }
        chosen.pop();
        sizes = &sizes[..level];
    }
    best.map(|(_, chosen)| chosen).unwrap_or_default()
}

/// Up to `room` of the heaviest blocks outside `taken`, stopping once they hold `missing`.
fn heaviest(
    samples: &Histogram,
    size: Bytes,
    taken: &[Translation],
    room: usize,
    missing: u64,
) -> (Vec<Translation>, u64) {
    let taken = crate::Range::merge(taken.iter().map(Translation::range));
    let mut blocks: Vec<Translation> = samples
        .blocks(size)
        .map(|(start, samples)| Translation { start, size, samples })
        .filter(|t| t.range().overlapping(&taken, |r| *r).is_empty())
        .collect();
    let key = |t: &Translation| (Reverse(t.samples), t.start);
    if blocks.len() > room {
        blocks.select_nth_unstable_by_key(room, key);
        blocks.truncate(room);
    }
    blocks.sort_unstable_by_key(key);
    let mut covered = 0;
    blocks.retain(|t| {
        let needed = covered < missing;
        covered += if needed { t.samples } else { 0 };
        needed
    });
    (blocks, covered)
}
