//! What is known of one address space: its mappings, their blocks, and the heat of each.

use super::Reason;
use super::demote::Usage;
use crate::hints::Hint;
use crate::plan::{Plan, PlannedRegion, RegionIndex, Translation};
use crate::profile::{Kind, Name, ProcessId, Sample};
use crate::{Address, Bytes, PageSizes, Range};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// Samples lose half their weight in this time, so that a new phase takes over.
const HALF_LIFE: Duration = Duration::from_secs(4);
/// The same where it bids for its pages. It is sampled sparsely, and must not lose them in a lull.
const LONG_HALF_LIFE: Duration = Duration::from_secs(16);

/// A piece of shared memory, as one process maps it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment {
    /// The same in every process that maps it.
    pub id: u64,
    /// Where its first byte is, or would be if it were mapped whole.
    pub base: Address,
}

impl Segment {
    pub fn offset_of(self, at: Address) -> Bytes {
        Bytes(at.0.wrapping_sub(self.base.0))
    }

    pub fn address_of(self, offset: Bytes) -> Address {
        Address(self.base.0.wrapping_add(offset.0))
    }

    /// A huge page of it can be mapped only where its offset and its address agree.
    pub fn barred(self, huge: Bytes) -> Option<Reason> {
        (self.base.align_down(huge) != self.base).then_some(Reason::Misaligned)
    }
}

/// Where a mapping came from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Origin {
    Heap,
    File { path: String, offset: Bytes },
    Anonymous,
    Shared { name: String, segment: Segment },
}

impl Origin {
    pub fn segment(&self) -> Option<Segment> {
        match self {
            Self::Shared { segment, .. } => Some(*segment),
            _ => None,
        }
    }
}

/// Sticky advice that pagefit gave a mapping.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Advice {
    Large,
    Small,
}

/// A mapping with room for at least one huge page.
#[derive(Clone, Debug)]
pub struct Area {
    /// Stays the same while the mapping grows and shrinks.
    pub id: u32,
    pub name: Name,
    pub range: Range,
    pub segment: Option<Segment>,
    pub advice: Option<Advice>,
    /// Set once the program is known to have made its own choice of pages here.
    pub own_choice: Option<Advice>,
    /// Whether it holds memory given up with `MADV_FREE`, which a collapse would take back.
    pub lazily_freed: bool,
    /// Whether the program handles its faults, so that no page may be added to it.
    pub has_userfaultfd: bool,
    /// Whether it has become a stack or lost its permissions, and is listed only to be counted.
    pub is_unsuitable: bool,
    /// The parts that a saved plan calls hot, and whether it says that the mapping fills.
    pub planned: Vec<Range>,
    pub(super) fills: bool,
    /// The sizes that it gives them and the rest, best first, where the kernel takes hints.
    pub sized: Vec<Hint>,
    /// Until when its samples are taken to be of first touches, which the plan has allowed for.
    pub(super) filling: Duration,
    /// Decayed count of the samples that fell somewhere in it, and the seconds they stand for.
    pub(super) count: f64,
    pub(super) stall: f64,
    /// When the last of them came.
    pub(super) seen: Duration,
}

impl Area {
    /// Whether its pages count against a file system's size. A full one gives the program SIGBUS.
    pub fn has_quota(&self) -> bool {
        matches!(&self.name, Name::Shared { name } if name.starts_with("/dev/shm/"))
    }

    /// Why it can have no huge pages, if so.
    pub fn barred(&self, huge: Bytes) -> Option<Reason> {
        if self.own_choice == Some(Advice::Small) {
            return Some(Reason::OptedOut);
        } else if self.is_unsuitable {
            return Some(Reason::Unsuitable);
        }
        self.segment?.barred(huge)
    }
}

/// What a scan found in one huge-page-sized block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Residency {
    pub at: Address,
    pub resident: Bytes,
    /// None on kernels that do not tell.
    pub huge: Option<bool>,
}

#[derive(Clone, Debug, Default)]
pub struct Block {
    pub at: Address,
    pub resident: Bytes,
    pub huge: bool,
    /// Whether pagefit made it huge.
    pub ours: bool,
    /// Memory in it that pagefit added and the program is not known to use.
    pub debt: Bytes,
    pub reason: Option<Reason>,
    /// What it gained between the last two scans.
    pub(super) growth: Bytes,
    /// Whether pagefit's huge page came apart with nothing freed, as writes after a fork make it.
    /// The kernel then keeps all of that page beside the copies, until it is short of memory.
    pub(super) torn: bool,
    /// Its rank among the hints, once it has been found to repay a huge page.
    pub(super) wanted: Option<u16>,
    /// Since when scans have not found it.
    pub(super) missed: Option<Duration>,

    /// Decayed count of samples, and the seconds that they stand for.
    pub(super) count: f64,
    pub(super) stall: f64,
    /// When the last came, or it was made huge.
    pub(super) seen: Duration,
    /// Memory that pagefit added on a plan's word, and has not yet seen used.
    pub(super) vouched: Bytes,
    /// Whether it may hold the debt of a block that vanished.
    pub(super) suspect: bool,
    pub(super) setbacks: u32,
    pub(super) retry: Duration,
    /// Zero-filled memory at the last look, the number of looks, and when the next is due.
    pub(super) waste: Bytes,
    pub(super) looks: u32,
    pub(super) next_look: Duration,
}

impl Block {
    /// Each setback doubles the wait, so a block that keeps coming apart costs ever less.
    pub(super) fn set_back(&mut self, now: Duration) {
        self.retry = now + Duration::from_millis(250 << self.setbacks.min(10));
        self.setbacks += 1;
    }
}

pub struct Space {
    pub(super) pages: PageSizes,
    pub(super) areas: Vec<Area>,
    pub(super) blocks: Vec<Block>,
    pub(super) born: Duration,
    /// How long the process had run by then.
    pub head_start: Duration,
    /// Whether its cap on huge pages is a share of a machine's, which is often more than it needs.
    pub is_rationed: bool,
    /// Whether nothing samples most of its time. Dense memory then counts as hot, since it adds nothing.
    pub is_unsampled: bool,
    /// When it last passed a quarter more than its size the time before, and that size.
    grown: (Duration, Bytes),
    /// The decayed time over which the samples were gathered.
    pub(super) watched: f64,
    /// The debt of vanished blocks, until the suspects have been looked at.
    pub(super) stray_debt: Bytes,
    /// Set once a mapping fails to fill as the plan said it would.
    pub(super) plan_was_wrong: bool,
    cooled: Option<Duration>,
    pub(super) strays: Vec<Address>,
    /// The blocks where part of pagefit's huge page has been freed, unmapped or protected. The
    /// kernel keeps all of that page allocated until something splits it.
    pub partly_mapped: BTreeSet<Address>,
    /// Whether the kernel takes hints. The next three are empty otherwise.
    pub(super) hinting: bool,
    /// The hints that an earlier pagefit left.
    pub(super) bequeathed: Vec<Hint>,
    pub(super) awaited: Vec<Address>,
    /// The blocks that would be hinted as huge if there were room, in address order.
    pub(super) refused: Vec<Address>,
    pub(super) usage: BTreeMap<Address, Usage>,
    /// Whether an earlier pagefit handed it to the BPF policy, which may promote anything.
    pub(super) is_delegated: bool,
    next_id: u32,
    next_order: u32,
}

impl Space {
    pub fn new(pages: PageSizes, now: Duration) -> Self {
        let (areas, blocks, strays) = (Vec::new(), Vec::new(), Vec::new());
        Self {
            pages,
            areas,
            blocks,
            born: now,
            head_start: Duration::ZERO,
            is_rationed: false,
            is_unsampled: false,
            grown: (now, Bytes::ZERO),
            watched: 0.0,
            stray_debt: Bytes::ZERO,
            plan_was_wrong: false,
            cooled: None,
            strays,
            partly_mapped: BTreeSet::new(),
            hinting: false,
            bequeathed: Vec::new(),
            awaited: Vec::new(),
            refused: Vec::new(),
            usage: BTreeMap::new(),
            is_delegated: false,
            next_id: 0,
            next_order: 0,
        }
    }

    pub fn pages(&self) -> PageSizes {
        self.pages
    }

    pub fn areas(&self) -> &[Area] {
        &self.areas
    }

    pub(super) fn private_areas(&self) -> impl Iterator<Item = &Area> {
        self.areas.iter().filter(|area| area.segment.is_none())
    }

    pub fn blocks(&self) -> &[Block] {
        &self.blocks
    }

    pub fn blocks_in(&self, range: Range) -> &[Block] {
        &self.blocks[self.span(range)]
    }

    pub(super) fn span(&self, range: Range) -> std::ops::Range<usize> {
        let first = |at: Address| self.blocks.partition_point(|b| b.at < at);
        first(range.start)..first(range.end)
    }

    fn area_index(&self, at: Address) -> Option<usize> {
        let i = self.areas.partition_point(|a| a.range.end <= at);
        self.areas.get(i).filter(|a| a.range.contains(at)).map(|_| i)
    }

    pub fn area_at(&self, at: Address) -> Option<&Area> {
        self.area_index(at).map(|i| &self.areas[i])
    }

    pub fn area_at_mut(&mut self, at: Address) -> Option<&mut Area> {
        self.area_index(at).map(|i| &mut self.areas[i])
    }

    pub fn block(&self, at: Address) -> Option<&Block> {
        self.blocks.binary_search_by_key(&at, |b| b.at).ok().map(|i| &self.blocks[i])
    }

    pub(super) fn block_mut(&mut self, at: Address) -> &mut Block {
        let i = self.blocks.binary_search_by_key(&at, |b| b.at).unwrap_or_else(|i| {
            self.blocks.insert(i, Block { at, ..Block::default() });
            i
        });
        &mut self.blocks[i]
    }

    /// The blocks worth a look where a mapping is too vast to scan whole.
    pub fn leads(&self) -> Vec<Range> {
        let known = self.blocks.iter().map(|b| b.at).chain(self.strays.iter().copied());
        Range::merge(known.map(|at| Range::at(at - self.pages.huge, self.pages.huge * 3)))
    }

    /// Takes the current mappings, in address order.
    pub fn observe_mappings(&mut self, mappings: Vec<(Range, Origin)>) {
        let old = std::mem::take(&mut self.areas);
        // The kernel places mappings from the top down, so that is the order they appeared in.
        for (range, origin) in mappings.into_iter().rev() {
            let overlapping = range.overlapping(&old, |a| a.range).iter();
            let alike = overlapping.filter(|a| a.segment == origin.segment());
            let earlier = alike.max_by_key(|a| a.range.intersect(range).size());
            let area = match earlier {
                Some(area) if self.areas.last().is_none_or(|last| last.id != area.id) => {
                    // A choice of pages belongs to the exact mapping: any change splits it off.
                    let own_choice = area.own_choice.filter(|_| area.range == range);
                    Area { range, own_choice, is_unsuitable: false, ..area.clone() }
                }
                _ => self.new_area(range, origin, earlier.and_then(|a| a.advice)),
            };
            self.areas.push(area);
        }
        self.areas.reverse();
    }

    fn new_area(&mut self, range: Range, origin: Origin, advice: Option<Advice>) -> Area {
        let segment = origin.segment();
        let name = match origin {
            Origin::Shared { name, .. } => Name::Shared { name },
            Origin::Heap => Name::Heap,
            Origin::File { path, offset } => Name::File { path, offset },
            Origin::Anonymous => {
                self.next_order += 1;
                Name::Anonymous { order: self.next_order }
            }
        };
        self.next_id += 1;
        let (id, planned) = (self.next_id, Vec::new());
        Area {
            id,
            name,
            range,
            segment,
            advice,
            own_choice: None,
            lazily_freed: false,
            has_userfaultfd: false,
            is_unsuitable: false,
            planned,
            fills: false,
            sized: Vec::new(),
            filling: Duration::ZERO,
            count: 0.0,
            stall: 0.0,
            seen: Duration::ZERO,
        }
    }

    /// Looks each mapping up in a saved plan. Returns how many were found. A plan that was made
    /// from this very process, or from bare addresses, is taken at its addresses.
    pub fn follow(&mut self, plan: &Plan, process: ProcessId) -> usize {
        let found = self.locate(plan, process);
        // The smaller translations are then left to the hints.
        for area in self.areas.iter_mut().filter(|a| self.hinting && a.segment.is_none()) {
            let huge = area.sized.iter().filter(|hint| hint.size >= self.pages.huge);
            area.planned = Range::merge(huge.map(|hint| hint.range));
        }
        found
    }

    fn locate(&mut self, plan: &Plan, process: ProcessId) -> usize {
        let is_still_there = |range: Range| !range.overlapping(&self.areas, |a| a.range).is_empty();
        if plan.is_for(process, is_still_there) {
            let large = Range::merge(plan.large().map(Translation::range));
            for area in &mut self.areas {
                area.planned = area.range.overlapping(&large, |r| *r).to_vec();
                let is_known = || !area.planned.is_empty() || plan.region_at(area.range).is_some();
                area.sized = match self.hinting && is_known() {
                    true => plan.hints_for(area.range, area.range, self.pages),
                    false => Vec::new(),
                };
            }
            return self
                .areas
                .iter()
                .filter(|area| plan.has_names() || !area.planned.is_empty())
                .count();
        }
        let (index, mut found) = (RegionIndex::of(plan), 0);
        for area in &mut self.areas {
            let region = index.find(process.program, &area.name, area.range.size());
            area.planned = region.map(|r| r.hot_in(area.range)).unwrap_or_default();
            let sized = |r: &PlannedRegion| plan.hints_in(r, area.range, self.pages);
            area.sized = region.filter(|_| self.hinting).map(sized).unwrap_or_default();
            // What is added to shared memory can be neither seen nor given back.
            area.fills =
                !self.plan_was_wrong && area.segment.is_none() && region.is_some_and(|r| r.fills);
            found += usize::from(region.is_some());
        }
        found
    }

    /// Takes a scan of every block that holds memory, in address order.
    pub fn observe_blocks(&mut self, scan: &[Residency], now: Duration) {
        let scan = &*self.with_blocks_in_transit(scan, now);
        let is_gone = |b: &&Block| scan.binary_search_by_key(&b.at, |seen| seen.at).is_err();
        // Blocks that vanish may have been moved by `mremap`, and then turn up whole elsewhere.
        let moved = self.blocks.iter().filter(is_gone).any(|b| b.ours);
        let lost: Bytes = self.blocks.iter().filter(is_gone).map(|b| b.debt).sum();
        self.stray_debt += lost;
        self.partly_mapped
            .extend(self.blocks.iter().filter(is_gone).filter(|b| b.ours).map(|b| b.at));
        let mut old = std::mem::take(&mut self.blocks).into_iter().peekable();
        for seen in scan {
            while old.next_if(|b| b.at < seen.at).is_some() {}
            let whole = seen.resident == self.pages.huge;
            let mut block = old.next_if(|b| b.at == seen.at).unwrap_or_else(|| Block {
                at: seen.at,
                ours: moved && seen.huge == Some(true),
                suspect: whole && self.stray_debt > Bytes::ZERO,
                ..Block::default()
            });
            block.growth = seen.resident.saturating_sub(block.resident);
            if block.growth * 8 >= self.pages.huge {
                // Its samples were of first touches, which will not come again.
                (block.count, block.stall) = (0.0, 0.0);
            }
            block.debt = block.debt.saturating_sub(block.resident.saturating_sub(seen.resident));
            let huge = seen.huge.unwrap_or(block.huge && whole);
            if block.huge && !huge {
                block.set_back(now);
                block.torn = std::mem::take(&mut block.ours);
            }
            if huge {
                self.partly_mapped.remove(&block.at);
            } else if block.torn && !whole {
                self.partly_mapped.insert(block.at);
            }
            block.torn &= whole && !huge;
            (block.resident, block.huge) = (seen.resident, huge);
            self.note_hinted(&mut block, now);
            self.blocks.push(block);
        }
        // A move during this scan shows only in the next.
        if !self.blocks.iter().any(|b| b.suspect) {
            self.stray_debt = lost;
        }
        self.strays.clear();
        let resident: Bytes = scan.iter().map(|seen| seen.resident).sum();
        self.grown = if resident > self.grown.1.scale(1.25) {
            (now, resident)
        } else {
            (self.grown.0, self.grown.1.min(resident))
        };
    }

    /// When it last grew by much. What it does with new memory is still to be seen.
    pub fn last_grown(&self) -> Duration {
        self.grown.0
    }

    /// Takes the samples drawn since the last call.
    pub fn observe_samples(&mut self, samples: &[Sample], now: Duration) {
        let elapsed = now - self.cooled.replace(now).unwrap_or(now);
        let half_life = if self.is_rationed { LONG_HALF_LIFE } else { HALF_LIFE };
        let kept = 0.5_f64.powf(elapsed.div_duration_f64(half_life));
        self.watched = self.watched * kept + elapsed.as_secs_f64();
        self.areas
            .iter_mut()
            .for_each(|area| (area.count, area.stall) = (area.count * kept, area.stall * kept));
        for block in &mut self.blocks {
            (block.count, block.stall) = (block.count * kept, block.stall * kept);
        }
        for sample in samples.iter().filter(|s| s.kind == Kind::Miss) {
            let Some(area) = self.area_index(sample.address) else { continue };
            if now < self.areas[area].filling {
                continue;
            }
            let seconds = sample.seconds();
            if !sample.inexact {
                self.note_use(sample.address);
            }
            let at = sample.address.align_down(self.pages.huge);
            match self.blocks.binary_search_by_key(&at, |b| b.at) {
                _ if sample.inexact => {
                    self.areas[area].count += 1.0;
                    self.areas[area].stall += seconds;
                    self.areas[area].seen = now;
                }
                Ok(i) => {
                    self.blocks[i].count += 1.0;
                    self.blocks[i].stall += seconds;
                    self.blocks[i].seen = now;
                }
                Err(_) if self.strays.len() < 4096 => self.strays.push(at),
                Err(_) => {}
            }
        }
    }

    /// Records a new huge page. Of the memory that was not in `used` before, the budget was
    /// charged with `added`, and a plan vouches for the rest.
    pub fn promoted(&mut self, at: Address, used: Bytes, added: Bytes, now: Duration) {
        let size = self.pages.huge;
        self.partly_mapped.remove(&at);
        _ = self.awaited.binary_search(&at).map(|i| self.awaited.remove(i));
        let block = self.block_mut(at);
        (block.huge, block.ours, block.resident, block.reason) = (true, true, size, None);
        block.vouched = size.saturating_sub(used + added);
        (block.debt, block.looks, block.seen) = (block.debt + added, 0, now);
        block.next_look = now + Duration::from_millis(200);
    }

    /// Records that a block is in small pages, and should be left so for a while.
    pub fn declined(&mut self, at: Address, reason: Reason, now: Duration) {
        let block = self.block_mut(at);
        (block.huge, block.ours, block.reason) = (false, false, Some(reason));
        // The kernel can make room in the background, where a collapse could not.
        let may_pass = matches!(reason, Reason::Fragmented | Reason::Slow | Reason::Busy);
        block.wanted = block.wanted.filter(|_| may_pass);
        block.set_back(now);
    }

    /// Tries at once the blocks that a fork held up, since a process of the family has ended.
    pub fn reconsider_shared(&mut self) {
        for block in self.blocks.iter_mut().filter(|b| b.reason == Some(Reason::Shared) || b.torn) {
            (block.retry, block.setbacks) = (Duration::ZERO, 0);
        }
    }

    /// The memory that pagefit added here.
    pub fn debt(&self) -> Bytes {
        self.stray_debt + self.blocks.iter().map(|b| b.debt).sum()
    }

    /// The memory in huge pages, whoever made them.
    pub fn huge_bytes(&self) -> Bytes {
        self.blocks.iter().filter(|b| b.huge).map(|b| b.resident).sum()
    }

    /// The private memory in huge pages that the program or the kernel made.
    pub fn found_huge_bytes(&self) -> Bytes {
        let blocks = self.private_areas().flat_map(|area| self.blocks_in(area.range));
        self.pages.huge * blocks.filter(|b| b.huge && !b.ours).count() as u64
    }

    /// The memory in huge pages that pagefit made.
    pub fn promoted_bytes(&self) -> Bytes {
        self.pages.huge * self.blocks.iter().filter(|b| b.ours).count() as u64
    }
}
