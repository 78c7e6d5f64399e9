//! Baselines: the frames that other allocators would have given the same pages.

use crate::{PageMap, Run};
use pagefit_types::{Address, Bytes, Range};
use std::cmp::Reverse;
use std::collections::BTreeSet;

const HUGE: Bytes = Bytes::mib(2);
const BASE: Bytes = crate::page_map::SMALLEST;
/// Beyond any real frame.
const ELSEWHERE: u64 = 1 << 58;

pub enum Placement {
    /// Knows every mapping in advance, and fits each into the free extents as well as can be.
    Ideal(Vec<Range>),
    /// Allocates each mapping whole, in the aligned blocks of a buddy allocator with no top order.
    Eager(Vec<Range>),
    /// Gives a huge page to each block that is 90% in use, wherever one is free.
    Ingens,
    /// Migrates this much memory, to make the largest mappings contiguous.
    Ranger(Bytes),
}

/// Free extents by size.
type Free = BTreeSet<(Bytes, Address)>;

/// The smallest that holds `size`, or else the largest.
fn best_fit(free: &mut Free, size: Bytes) -> Option<Range> {
    let (size, start) = *free.range((size, Address(0))..).next().or(free.last())?;
    free.remove(&(size, start));
    Some(Range::at(start, size))
}

fn add_whole(free: &mut Free, range: Range) {
    free.extend((!range.is_empty()).then(|| (range.size(), range.start)));
}

fn add_buddies(free: &mut Free, mut range: Range) {
    while !range.is_empty() {
        let size = Bytes(1 << range.size().0.ilog2().min(range.start.0.trailing_zeros()));
        free.insert((size, range.start));
        range.start = range.start + size;
    }
}

/// Gives the runs in `range` the frames from `frame` on.
fn moved(map: &PageMap, range: Range, frame: Address) -> impl Iterator<Item = Run> {
    let capped = map.overlapping(range).iter().map(|run| Run { size: run.size.min(HUGE), ..*run });
    let parts = capped.flat_map(move |run| run.cut(range));
    parts.map(move |run| Run { frame: Some(frame + run.range.start.since(range.start)), ..run })
}

fn largest_first(map: &PageMap) -> Vec<Range> {
    let mut stretches = map.stretches();
    stretches.sort_by_key(|stretch| Reverse(stretch.size()));
    stretches
}

fn allocate(map: &PageMap, extents: &[Range], eager: bool) -> Option<Vec<Run>> {
    let (mut free, mut runs) = (Free::new(), Vec::new());
    let add = if eager { add_buddies } else { add_whole };
    extents.iter().for_each(|extent| add(&mut free, extent.inner(BASE)));
    for mut rest in largest_first(map) {
        while !rest.is_empty() {
            let wanted = if eager { Bytes(1 << rest.size().0.ilog2()) } else { rest.size() };
            let extent = best_fit(&mut free, wanted)?;
            let part = Range::at(rest.start, wanted.min(extent.size()));
            runs.extend(moved(map, part, extent.start));
            add(&mut free, Range::new(extent.start + part.size(), extent.end));
            rest.start = part.end;
        }
    }
    Some(runs)
}

fn ingens(map: &PageMap) -> Vec<Run> {
    let mut runs = Vec::new();
    for blocks in Range::merge(map.runs().iter().map(|run| run.range.outer(HUGE))) {
        for block in blocks.steps(HUGE).map(|at| Range::at(at, HUGE)) {
            let parts = || map.overlapping(block).iter().flat_map(|run| run.cut(block));
            if parts().map(|run| run.range.size()).sum::<Bytes>().share_of(HUGE) >= 0.9 {
                let frame = Some(Address(ELSEWHERE + 2 * block.start.0));
                runs.push(Run { range: block, size: HUGE, frame });
            } else {
                runs.extend(parts().map(|run| Run { size: BASE, ..run }));
            }
        }
    }
    runs
}

fn ranger(map: &PageMap, mut budget: Bytes) -> Vec<Run> {
    let mut runs = Vec::new();
    for stretch in largest_first(map) {
        let end = stretch.start + stretch.size().min(budget);
        let cut = map.overlapping(Range::at(end, Bytes(1))).first();
        let done = Range::new(stretch.start, cut.map_or(end, |run| end.align_down(run.size)));
        let rest = Range::new(done.end, stretch.end);
        budget = budget.saturating_sub(done.size());
        runs.extend(moved(map, done, Address(ELSEWHERE + done.start.0)));
        runs.extend(map.overlapping(rest).iter().flat_map(|run| run.cut(rest)));
    }
    runs
}

/// None if the free memory cannot hold the program. Each stretch without a hole is one mapping.
pub fn place(map: &PageMap, placement: &Placement) -> Option<PageMap> {
    Some(PageMap::new(match placement {
        Placement::Ideal(free) => allocate(map, free, false)?,
        Placement::Eager(free) => allocate(map, free, true)?,
        Placement::Ingens => ingens(map),
        Placement::Ranger(budget) => ranger(map, *budget),
    }))
}
