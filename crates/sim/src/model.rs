//! Runs a trace through the TLBs, the walker and the schemes.

use crate::cache::Slot;
use crate::layout::Layout;
use crate::memory::Memory;
use crate::report::{Counts, Report, Unmapped};
use crate::schemes::Schemes;
use crate::tlb::Level;
use crate::walk::Walker;
use crate::{Contiguity, Event, Geometry, Kind, PageMap};
use pagefit_core::{Address, Bytes};

const SHORTCUTS: usize = 1024;

/// Where the first level last held a 4 KiB page. It saves the search, and changes no result.
#[derive(Clone, Copy)]
struct Shortcut {
    page: u64,
    slot: Slot,
    tag: u64,
}

/// A miss fills both levels.
pub struct Model {
    geometry: Geometry,
    layout: Layout,
    contiguity: Option<Contiguity>,
    first: Level,
    second: Level,
    /// For data and for code.
    shortcuts: Box<[[Shortcut; SHORTCUTS]; 2]>,
    memory: Memory,
    walker: Walker,
    /// None without frames.
    schemes: Option<Schemes>,
    block: u64,
    events: u64,
    counts: Counts,
    misses_by_shift: [u64; 64],
}

impl Model {
    /// With a `host`, the frames of `map` are guest-physical addresses, and walks are nested.
    pub fn new(geometry: &Geometry, map: &PageMap, host: Option<&PageMap>) -> Self {
        let through = host.map(|host| map.through(host));
        let whole = through.as_ref().unwrap_or(map);
        let unused = Shortcut { page: u64::MAX, slot: Slot::default(), tag: 0 };
        Self {
            geometry: geometry.clone(),
            layout: Layout::new(geometry, map, host, whole),
            contiguity: whole.contiguity(),
            first: Level::new(&geometry.first),
            second: Level::new(&geometry.second),
            shortcuts: Box::new([[unused; SHORTCUTS]; 2]),
            memory: Memory::new(geometry),
            walker: Walker::new(geometry),
            schemes: whole.has_frames().then(|| Schemes::new(geometry, whole)),
            block: 0,
            events: 0,
            counts: Counts::default(),
            misses_by_shift: [0; 64],
        }
    }

    /// Returns whether it was a data access that took a page walk.
    #[inline]
    pub fn step(&mut self, event: Event) -> bool {
        let (address, code) = (event.address().0, event.kind() == Kind::Fetch);
        let shortcut = self.shortcuts[usize::from(code)][(address >> 12) as usize % SHORTCUTS];
        let mut walked = false;
        self.events += 1;
        if shortcut.page != address >> 12 || !self.first.slots.reuse(shortcut.slot, shortcut.tag) {
            let Some(took_walk) = self.translate(event) else { return false };
            walked = took_walk;
        }
        if code {
            self.block = address;
            self.counts.fetches += 1;
            self.counts.instructions += event.detail();
        } else {
            self.counts.accesses += 1;
            self.counts.loads += u64::from(event.kind() == Kind::Load);
            self.counts.memory_stalls += u64::from(self.memory.stalls(address));
        }
        walked
    }

    /// None if the page tables do not map it.
    #[inline(never)]
    fn translate(&mut self, event: Event) -> Option<bool> {
        let (address, code, counts) =
            (event.address().0, event.kind() == Kind::Fetch, &mut self.counts);
        let Some(span) = self.layout.find(address) else {
            counts.unmapped += 1;
            counts
                .first_unmapped
                .get_or_insert(Unmapped { event: self.events, address: Address(address) });
            self.block = if code { address } else { self.block };
            return None;
        };
        let (held, hit) = self.first.touch(address, span.shift, code);
        if let Some((slot, tag)) = held {
            let page = address >> 12;
            self.shortcuts[usize::from(code)][page as usize % SHORTCUTS] =
                Shortcut { page, slot, tag };
        }
        if hit {
            return Some(false);
        }
        *if code { &mut counts.code_first_level_misses } else { &mut counts.first_level_misses } +=
            1;
        if let Some(schemes) = &mut self.schemes {
            schemes.first_level_miss(address, span, code);
        }
        if self.second.touch(address, span.shift, code).1 {
            return Some(false);
        }
        let cost = self.walker.walk(address, span, &mut self.memory);
        if code {
            counts.code_misses += 1;
            counts.code_walk_cycles += cost.cycles;
            return Some(false);
        }
        counts.misses += 1;
        counts.walk_references += cost.references;
        counts.walk_cycles += cost.cycles;
        self.misses_by_shift[span.shift as usize] += 1;
        if let Some(schemes) = &mut self.schemes {
            schemes.data_walk(self.block + event.detail(), span, cost.cycles);
        }
        Some(true)
    }

    pub fn report(&self) -> Report {
        let by_size = (0..).zip(self.misses_by_shift).filter(|&(_, misses)| misses > 0);
        let misses_by_size = by_size.map(|(shift, misses)| (Bytes(1 << shift), misses)).collect();
        let counts = Counts { misses_by_size, ..self.counts.clone() };
        Report::new(&self.geometry, counts, self.contiguity, self.schemes.as_ref())
    }
}
