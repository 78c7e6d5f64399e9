//! What must be true of memory just before it is collapsed. A check that cannot be made refuses.

use crate::data_files::DataFiles;
use pagefit_engine::VmaFlags;
use pagefit_linux::backend::Backend;
use pagefit_linux::maps::Mapping;
use pagefit_linux::stacks::Stacks;
use pagefit_linux::thp::Mode;
use pagefit_linux::{Capabilities, Process, limits, process, root};
use pagefit_types::memory::{Advice, Origin, Segment, SkipReason};
use pagefit_types::{Address, Bytes, PageSizes, Range};
use std::io;
use std::time::{Duration, Instant};

/// A collapse may move this share of a block to another NUMA node, which keeps each node within 2%.
const MAY_MOVE: f64 = 1.0 / 64.0;
/// No program fills so much memory in so short a time, so a limit that far off need not be read again.
const AMPLE: (Bytes, Duration) = (Bytes::mib(1024), Duration::from_millis(50));

/// A split goes by flags of up to this age, since reading them walks every page table.
const RECENT: Duration = Duration::from_millis(250);

pub struct Guard {
    pages: PageSizes,
    stacks: Stacks,
    is_trusted: bool,
    /// Whether the kernel gives huge pages to every mapping. The pagefit kernel spares small ones.
    is_always: bool,
    /// The machine's count of lazy frees when `smaps` last showed none in this process.
    lazy_frees: Option<u64>,
    /// Whether the whole process had opted out then.
    is_opted_out: bool,
    /// The mappings that had a userfaultfd then.
    userfaultfds: Vec<Range>,
    read: Option<Instant>,
    /// What `smaps` showed, until the engine has been told.
    news: Option<Vec<VmaFlags>>,
    headroom: Option<(Bytes, Instant)>,
    pub files: DataFiles,
}

/// What is known at the start of one batch.
pub struct Facts {
    /// With their flags only if `smaps` was read for this batch.
    pub mappings: Vec<Mapping>,
    /// The memory that may be added, and that may be collapsed without compaction where that is forbidden.
    pub headroom: Bytes,
    pub free: Bytes,
    /// Where there are several NUMA nodes and a page's cannot be asked, the mappings that are on one.
    on_one_node: Option<Vec<Address>>,
    has_several_nodes: bool,
    /// The last mapping that was found tunable.
    tunable: Option<(Range, Option<Segment>)>,
}

impl Guard {
    pub fn new(capabilities: &Capabilities, is_trusted: bool) -> Self {
        let is_always =
            capabilities.thp.huge == Some(Mode::Always) && capabilities.coalescing.is_none();
        let (lazy_frees, is_opted_out, userfaultfds, read, news, headroom) = Default::default();
        let (pages, stacks) = (capabilities.thp.pages, Stacks::new(capabilities));
        Self {
            pages,
            stacks,
            is_trusted,
            is_always,
            lazy_frees,
            is_opted_out,
            userfaultfds,
            read,
            news,
            headroom,
            files: DataFiles::new(pages.huge, is_trusted),
        }
    }

    pub fn tunable(&mut self, process: &Process, mappings: &[Mapping]) -> Vec<(Range, Origin)> {
        let mut tunable = self.stacks.tunable(process, mappings, self.pages);
        let may_write = |range: Range| {
            mapping_at(mappings, range.start).is_some_and(|m| m.permissions[1] == b'w')
        };
        tunable.retain(|(range, origin)| {
            self.is_trusted || !matches!(origin, Origin::Shared { .. }) || may_write(*range)
        });
        tunable
    }

    pub fn headroom(&mut self, process: &Process) -> Bytes {
        let known =
            self.headroom.filter(|(room, read)| *room > AMPLE.0 && read.elapsed() < AMPLE.1);
        let read = || {
            (limits::headroom(root(), &process.dir.cgroups().unwrap_or_default()), Instant::now())
        };
        self.headroom.insert(known.unwrap_or_else(read)).0
    }

    fn has_opted_out(process: &Process, backend: &Backend) -> bool {
        process.has_opted_out() || backend.helper().is_some_and(|helper| helper.finds_opt_out())
    }

    fn opts_out(&self, mapping: &Mapping) -> bool {
        self.is_opted_out || mapping.is_exempt && self.is_always
    }

    /// Reads `smaps`, which walks every page table.
    pub fn read_flags(&mut self, process: &Process, backend: &Backend) -> Option<Vec<Mapping>> {
        let count = process::lazy_frees(root());
        self.is_opted_out = Self::has_opted_out(process, backend);
        let mappings = process.detailed_mappings_if_steady().ok()?;
        self.lazy_frees = count.filter(|_| mappings.iter().all(|m| m.lazily_freed == Bytes::ZERO));
        self.read = Some(Instant::now());
        self.userfaultfds =
            mappings.iter().filter(|m| m.has_userfaultfd).map(|m| m.range).collect();
        let flags = |m: &Mapping| {
            let has_lazy_free = m.lazily_freed > Bytes::ZERO;
            VmaFlags {
                start: m.range.start,
                advice: m.advice,
                is_opted_out: self.opts_out(m),
                has_lazy_free,
            }
        };
        self.news = Some(
            mappings.iter().filter(|m| m.range.size() >= self.pages.huge).map(flags).collect(),
        );
        Some(mappings)
    }

    pub fn has_recent_flags(&self) -> bool {
        self.read.is_some_and(|read| read.elapsed() < RECENT)
    }

    pub fn has_userfaultfd(&self, at: Address) -> bool {
        !Range::at(at, self.pages.huge).overlapping(&self.userfaultfds, |range| *range).is_empty()
    }

    pub fn take_news(&mut self) -> Option<Vec<VmaFlags>> {
        self.news.take()
    }

    /// Nothing of a process that has opted out is chosen, so no collapse would find that it has
    /// opted in again.
    pub fn notice_opt_in(&mut self, process: &Process, backend: &Backend) {
        if self.is_opted_out && !Self::has_opted_out(process, backend) {
            self.read_flags(process, backend);
        }
    }

    /// Whether no process on the machine has called `MADV_FREE` since this one was found to hold no
    /// such memory.
    pub fn knows_of_no_lazy_frees(&self) -> bool {
        self.lazy_frees.is_some_and(|known| Some(known) == process::lazy_frees(root()))
    }

    /// Unless `needs_flags`, it walks the page tables only the first time, and while the process is
    /// taken to have opted out. The kernel itself obeys a mapping's opt-out.
    pub fn gather(
        &mut self,
        process: &Process,
        backend: &Backend,
        capabilities: &Capabilities,
        needs_flags: bool,
    ) -> io::Result<Facts> {
        let is_fresh = !needs_flags
            && self.read.is_some()
            && !self.is_opted_out
            && !Self::has_opted_out(process, backend);
        let mappings = if is_fresh {
            process.mappings()?
        } else {
            self.read_flags(process, backend).ok_or(io::ErrorKind::NotFound)?
        };
        let has_several_nodes = capabilities.several_nodes;
        // A collapse compacts memory whatever `defrag` says.
        let free = if capabilities.thp.may_compact {
            Bytes::MAX
        } else {
            limits::free_huge_pages(root(), self.pages)
        };
        let on_one_node =
            (has_several_nodes && !capabilities.move_pages).then(|| process.mappings_on_one_node());
        Ok(Facts {
            mappings,
            headroom: self.headroom(process),
            free,
            on_one_node,
            has_several_nodes,
            tunable: None,
        })
    }

    /// What holds for any new huge page in this mapping.
    pub fn check_mapping(&self, facts: &Facts, mapping: &Mapping) -> Result<(), SkipReason> {
        refuse([
            (self.opts_out(mapping), SkipReason::OptedOut),
            (mapping.lazily_freed > Bytes::ZERO, SkipReason::LazilyFreed),
            (facts.headroom < self.pages.huge * 2, SkipReason::MemoryLimit),
            (facts.free < self.pages.huge, SkipReason::Fragmented),
        ])
    }

    /// Returns the memory that collapsing a block would add. `segment` is the shared memory or file that the
    /// engine takes it to be in, and `is_lifted` says that pagefit's own advice does not count.
    pub fn check_block(
        &mut self,
        process: &Process,
        facts: &mut Facts,
        at: Address,
        segment: Option<Segment>,
        is_lifted: bool,
    ) -> Result<Bytes, SkipReason> {
        let (size, block) = (self.pages.huge, Range::at(at, self.pages.huge));
        let end = facts.mappings.partition_point(|mapping| mapping.range.start <= at);
        let holds = |(range, _): &(Range, _)| range.intersect(block) == block;
        facts.tunable = facts.tunable.filter(holds).or_else(|| {
            let near = self.tunable(process, &facts.mappings[end.saturating_sub(2)..end]);
            near.into_iter().map(|(range, origin)| (range, origin.segment())).find(holds)
        });
        facts.tunable.filter(|tunable| tunable.1 == segment).ok_or(SkipReason::Unsuitable)?;
        let (mapping, mut fill) =
            (&facts.mappings[end - 1], process.fill(at, self.pages).or(Err(SkipReason::Busy))?);
        if let Some(segment) = segment.filter(|_| mapping.is_data_file()) {
            self.files.refusal(segment).map_or(Ok(()), Err)?;
            process.maps_file_whole(at, self.pages).then_some(()).ok_or(SkipReason::Uncached)?;
            // The huge page is charged to its cgroup, and the small ones may have been another's.
            facts.headroom = facts.headroom.saturating_sub(size);
        }
        if segment.is_some() {
            fill.own += std::mem::take(&mut fill.borrowed);
        }
        let would_move = || match &facts.on_one_node {
            Some(whole) => !whole.contains(&mapping.range.start),
            None => !process.share_off_node(at, self.pages).is_ok_and(|share| share <= MAY_MOVE),
        };
        refuse([
            (process.is_shared(at, fill, self.pages), SkipReason::Shared),
            (mapping.advice == Some(Advice::Small) && !is_lifted, SkipReason::OptedOut),
            (fill.own < size && mapping.has_userfaultfd, SkipReason::Userfaultfd),
            (fill.own < size && mapping.has_quota(), SkipReason::Quota),
            (facts.has_several_nodes && would_move(), SkipReason::Numa),
            (fill.swapped > Bytes::ZERO, SkipReason::Cold),
        ])?;
        self.check_mapping(facts, mapping).map(|()| size.saturating_sub(fill.own))
    }
}

fn refuse<const N: usize>(checks: [(bool, SkipReason); N]) -> Result<(), SkipReason> {
    checks.into_iter().find(|check| check.0).map_or(Ok(()), |check| Err(check.1))
}

pub fn mapping_at(mappings: &[Mapping], at: Address) -> Option<&Mapping> {
    Range::at(at, Bytes(1)).overlapping(mappings, |mapping| mapping.range).first()
}
