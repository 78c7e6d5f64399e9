//! Samples access bits: marks some resident pages idle, and sees which are touched again.
//!
//! This finds the pages in use, not those that miss: a page that is read once counts as much as one
//! that is read a million times.
//!
//! Nor can it tell sequential reads from random ones. A page that stays in the TLB looks idle, and
//! a huge page has only one bit. The marks disturb other users of idle page tracking, but not the
//! kernel's reclaim.

use super::subject::{Sink, Subject};
use pagefit_linux::idle::{Frame, IdlePages};
use pagefit_types::Address;
use pagefit_types::profile::{Kind, Sample};
use std::path::Path;
use std::time::Duration;

const INTERVAL: Duration = Duration::from_millis(100);
/// Each interval watches this many pages, whatever the size of the process.
const WATCHED: usize = 1024;

pub struct AccessBits {
    idle: IdlePages,
    /// Each page, its frame, and the frame that holds its bit.
    watched: Vec<(Address, Frame, Frame)>,
    /// How many pages have been drawn.
    drawn: u64,
    last: Duration,
    pub slowdown: u32,
}

impl AccessBits {
    pub fn new(now: Duration) -> Option<Self> {
        let idle = IdlePages::open(Path::new("/")).ok()?;
        Some(Self { idle, watched: Vec::new(), drawn: 0, last: now, slowdown: 1 })
    }

    pub fn due(&self) -> Duration {
        self.last + INTERVAL
    }

    pub fn poll(&mut self, Subject { process, layout, pages, now, .. }: Subject, sink: Sink) {
        let blocks = &layout.blocks;
        for (at, frame, tracked) in self.watched.drain(..) {
            // A page that was freed or moved meanwhile would read as touched.
            if self.idle.was_touched(tracked) && process.frame(at, pages.base) == Some(frame) {
                sink(Sample::new(at, now.as_micros() as u64, Kind::Access), None);
            }
        }
        let all = blocks.len() as u64 * (pages.huge / pages.base);
        let began = std::time::Instant::now();
        for _ in 0..(WATCHED / self.slowdown as usize).min(all as usize) {
            // Multiples of the golden ratio spread evenly however few are taken.
            self.drawn += 1;
            let fraction = u128::from(self.drawn.wrapping_mul(0x9e37_79b9_7f4a_7c15));
            let offset = pages.base * ((fraction * u128::from(all)) >> 64) as u64;
            let block = offset / pages.huge;
            let at = blocks[block as usize].at + offset.saturating_sub(pages.huge * block);
            let watch = || {
                let frame = process.frame(at, pages.base)?;
                let tracked = self.idle.tracked(frame)?;
                self.idle.mark_idle(tracked).then_some((at, frame, tracked))
            };
            self.watched.extend(watch());
        }
        self.last = now + began.elapsed();
    }
}
