//! The proposals that save page walks for data by using contiguity, all run on the same misses.

use crate::cache::Cache;
use crate::layout::Span;
use crate::spot::{Prediction, Predictor};
use crate::tlb::Level;
use crate::{Geometry, PageMap};
use pagefit_types::{Address, Bytes, Range};

/// The walks that a scheme leaves the program to wait for.
#[derive(Clone, Copy, Default)]
pub struct Exposed {
    pub walks: u64,
    pub cycles: u64,
}

impl Exposed {
    fn add(&mut self, cycles: u64) {
        (self.walks, self.cycles) = (self.walks + 1, self.cycles + cycles);
    }
}

pub struct Schemes {
    pub predictor: Predictor,
    penalty: u64,
    pub spot: Exposed,
    range_tlb: Cache,
    least_range: Bytes,
    pub ranges: Exposed,
    pub segment: Exposed,
    /// Hybrid coalescing has a second level of its own, which holds anchors too.
    anchors: Level,
    pub anchor_distance: Bytes,
    pub hybrid_walks: u64,
}

/// An anchor's entry covers the contiguous pages from its aligned address on.
fn anchored(piece: Range, distance: Bytes) -> Range {
    Range::new(piece.start.align_up(distance).min(piece.end), piece.end)
}

/// The distance with which the fewest entries map everything.
fn best_distance(map: &PageMap) -> Bytes {
    let pieces = map.pieces();
    let entries = |distance: Bytes| -> u64 {
        let of_piece = |&piece: &Range| {
            let wide = anchored(piece, distance);
            let of_run = |run: &crate::Run| {
                let covered = if run.size < distance {
                    run.range.intersect(wide).size()
                } else {
                    Bytes::ZERO
                };
                run.range.size().saturating_sub(covered).0.div_ceil(run.size.0)
            };
            let runs = map.overlapping(piece);
            let needs_anchors = runs.iter().any(|run| run.size < distance);
            runs.iter().map(of_run).sum::<u64>()
                + if needs_anchors { wide.size().0.div_ceil(distance.0) } else { 0 }
        };
        pieces.iter().map(of_piece).sum()
    };
    (13..=34)
        .map(|shift| Bytes(1 << shift))
        .min_by_key(|&distance| entries(distance))
        .unwrap_or_default()
}

impl Schemes {
    pub fn new(geometry: &Geometry, map: &PageMap) -> Self {
        Self {
            predictor: Predictor::new(&geometry.spot),
            penalty: geometry.spot.penalty_cycles.into(),
            spot: Exposed::default(),
            range_tlb: Cache::new(geometry.ranges.entries),
            least_range: Bytes(u64::from(geometry.ranges.least_pages) << geometry.base_shift()),
            ranges: Exposed::default(),
            segment: Exposed::default(),
            anchors: Level::new(&geometry.second),
            anchor_distance: best_distance(map),
            hybrid_walks: 0,
        }
    }

    pub fn first_level_miss(&mut self, address: u64, span: &Span, code: bool) {
        let reach = self.anchor_distance.0.ilog2() as u8;
        let hit = if reach > span.shift
            && anchored(span.piece, self.anchor_distance).contains(Address(address))
        {
            self.anchors.touch_wide(address, span.shift, reach, code)
        } else {
            self.anchors.touch(address, span.shift, code).1
        };
        self.hybrid_walks += u64::from(!hit && !code);
    }

    pub fn data_walk(&mut self, pc: u64, span: &Span, cycles: u64) {
        match self.predictor.miss(pc, span.offset, span.marked) {
            Prediction::Right => {}
            Prediction::Wrong => self.spot.add(cycles + self.penalty),
            Prediction::Withheld => self.spot.add(cycles),
        }
        if span.piece.size() < self.least_range || !self.range_tlb.touch(span.piece.start.0) {
            self.ranges.add(cycles);
        }
        if !span.in_segment {
            self.segment.add(cycles);
        }
    }
}
