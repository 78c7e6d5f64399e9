//! Runs a trace through the TLBs, the walker and the schemes.

use crate::cache::Slot;
use crate::layout::{Layout, Span};
use crate::memory::Memory;
use crate::report::{Counts, Report, Unmapped};
use crate::schemes::Schemes;
use crate::tlb::Level;
use crate::walk::Walker;
use crate::{Contiguity, Event, Geometry, Kind, PageMap};
use pagefit_types::Bytes;

const SHORTCUTS: usize = 1024;
const BATCH: usize = 512;

/// Where the first level last held a 4 KiB page. It saves the search, and changes no result.
#[derive(Clone, Copy)]
struct Shortcut {
    page: u64,
    slot: Slot,
    tag: u64,
}

enum Outcome {
    Hit,
    Unmapped,
    Walk(Span),
}

/// How much of a batch the data cache has seen.
#[derive(Default)]
struct Behind {
    events: usize,
    accesses: usize,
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
    /// Those of the batch's data accesses.
    addresses: Box<[u64; BATCH]>,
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
            addresses: Box::new([0; BATCH]),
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
    pub fn step(&mut self, event: Event) -> bool {
        let mut walked = false;
        self.run(&[event], |_| walked = true);
        walked
    }

    /// Gives `walked` each data access that took a page walk. Far faster than `step` for each.
    pub fn run(&mut self, events: &[Event], mut walked: impl FnMut(Event)) {
        for batch in events.chunks(BATCH) {
            self.run_batch(batch, &mut walked);
        }
    }

    /// Each stage takes the whole batch in a tight loop. The data cache has no effect on the TLBs,
    /// so it follows behind, and catches up when a walk needs it.
    fn run_batch(&mut self, events: &[Event], walked: &mut dyn FnMut(Event)) {
        let (mut accesses, mut loads, mut instructions) = (0, 0, 0);
        let (addresses, memory) = (&mut *self.addresses, &self.memory);
        for event in events {
            let code = event.kind() == Kind::Fetch;
            memory.warm(event.address().0);
            addresses[accesses % BATCH] = event.address().0;
            accesses += usize::from(!code);
            loads += u64::from(event.kind() == Kind::Load);
            instructions += event.detail() * u64::from(code);
        }
        self.counts.accesses += accesses as u64;
        self.counts.fetches += (events.len() - accesses) as u64;
        self.counts.loads += loads;
        self.counts.instructions += instructions;

        let (mut at, mut behind) = (0, Behind::default());
        loop {
            at += self.shortcut_hits(&events[at..]);
            let Some(&event) = events.get(at) else { break };
            match self.translate(event) {
                Outcome::Hit => {}
                Outcome::Unmapped => {
                    self.catch_up(&events[..at], &mut behind);
                    self.leave_out(event, self.events + at as u64 + 1);
                    behind.accesses += usize::from(event.kind() != Kind::Fetch);
                    behind.events += 1;
                }
                Outcome::Walk(span) => {
                    self.catch_up(&events[..at], &mut behind);
                    self.walk(event, &span);
                    if event.kind() != Kind::Fetch {
                        walked(event);
                    }
                }
            }
            at += 1;
        }
        self.catch_up(events, &mut behind);
        self.events += events.len() as u64;
    }

    /// How many events in a row hit the first level where their shortcuts say.
    fn shortcut_hits(&mut self, events: &[Event]) -> usize {
        self.first.slots.reuse_all(events.iter().map_while(|event| {
            let (page, code) = (event.address().0 >> 12, event.kind() == Kind::Fetch);
            let shortcut = &self.shortcuts[usize::from(code)][page as usize % SHORTCUTS];
            (shortcut.page == page).then_some((shortcut.slot, shortcut.tag))
        }))
    }

    /// Brings the data cache and the current block to the end of `events`.
    fn catch_up(&mut self, events: &[Event], behind: &mut Behind) {
        let (events, is_code) = (&events[behind.events..], |e: &&Event| e.kind() == Kind::Fetch);
        let accesses = events.len() - events.iter().filter(is_code).count();
        let addresses = &self.addresses[behind.accesses..][..accesses];
        let stalls = addresses.iter().filter(|&&address| self.memory.stalls(address)).count();
        self.counts.memory_stalls += stalls as u64;
        self.block = events.iter().rfind(is_code).map_or(self.block, |event| event.address().0);
        behind.events += events.len();
        behind.accesses += accesses;
    }

    /// Takes an event that the page tables do not map back out of the counts.
    fn leave_out(&mut self, event: Event, number: u64) {
        let counts = &mut self.counts;
        counts.unmapped += 1;
        counts.first_unmapped.get_or_insert(Unmapped { event: number, address: event.address() });
        if event.kind() == Kind::Fetch {
            self.block = event.address().0;
            counts.fetches -= 1;
            counts.instructions -= event.detail();
        } else {
            counts.accesses -= 1;
            counts.loads -= u64::from(event.kind() == Kind::Load);
        }
    }

    fn translate(&mut self, event: Event) -> Outcome {
        let (address, code, counts) =
            (event.address().0, event.kind() == Kind::Fetch, &mut self.counts);
        let Some(span) = self.layout.find(address) else { return Outcome::Unmapped };
        let (held, hit) = self.first.touch(address, span.shift, code);
        if let Some((slot, tag)) = held {
            let page = address >> 12;
            self.shortcuts[usize::from(code)][page as usize % SHORTCUTS] =
                Shortcut { page, slot, tag };
        }
        if hit {
            return Outcome::Hit;
        }
        *if code { &mut counts.code_first_level_misses } else { &mut counts.first_level_misses } +=
            1;
        if let Some(schemes) = &mut self.schemes {
            schemes.first_level_miss(address, span, code);
        }
        match self.second.touch(address, span.shift, code).1 {
            true => Outcome::Hit,
            false => Outcome::Walk(*span),
        }
    }

    fn walk(&mut self, event: Event, span: &Span) {
        let (address, counts) = (event.address().0, &mut self.counts);
        let cost = self.walker.walk(address, span, &mut self.memory);
        if event.kind() == Kind::Fetch {
            counts.code_misses += 1;
            counts.code_walk_cycles += cost.cycles;
            return;
        }
        counts.misses += 1;
        counts.walk_references += cost.references;
        counts.walk_cycles += cost.cycles;
        self.misses_by_shift[span.shift as usize] += 1;
        if let Some(schemes) = &mut self.schemes {
            schemes.data_walk(self.block + event.detail(), span, cost.cycles);
        }
    }

    pub fn report(&self) -> Report {
        let by_size = (0..).zip(self.misses_by_shift).filter(|&(_, misses)| misses > 0);
        let misses_by_size = by_size.map(|(shift, misses)| (Bytes(1 << shift), misses)).collect();
        let counts = Counts { misses_by_size, ..self.counts.clone() };
        Report::new(&self.geometry, counts, self.contiguity, self.schemes.as_ref())
    }
}
