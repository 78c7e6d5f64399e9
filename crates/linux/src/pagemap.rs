//! Which pages of a process are resident, huge, or its own.
//!
//! The formats are those of Documentation/admin-guide/mm/pagemap.rst.

use crate::Process;
use crate::idle::Frame;
use crate::process::ProcDir;
use pagefit_types::code::{CLUSTERS, Occupancy};
use pagefit_types::memory::{Content, Fill, Residency};
use pagefit_types::{Address, Bytes, PageSizes, Range};
use rustix::fs::OFlags;
use std::io;
use std::os::{fd::AsRawFd, unix::fs::FileExt};

const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FILE: u64 = 1 << 61;
const GUARD: u64 = 1 << 58;
const EXCLUSIVE: u64 = 1 << 56;
const FRAME: u64 = (1 << 55) - 1;

/// `_IOWR('f', 16, struct pm_scan_arg)`, from Linux 6.7.
const PAGEMAP_SCAN: u32 = 0xc060_6610;
const PAGE_IS_PRESENT: u64 = 1 << 3;
const PAGE_IS_PFNZERO: u64 = 1 << 5;
const PAGE_IS_HUGE: u64 = 1 << 6;
/// One scan call holds the process's mmap lock, so it returns after this many pages.
const PAGES_PER_CALL: u64 = 32768;
/// Without `PAGEMAP_SCAN` empty address space costs as much to read as full.
const VAST: Bytes = Bytes::mib(16 << 10);

#[repr(C)]
#[derive(Default)]
struct ScanArgs {
    size: u64,
    flags: u64,
    start: u64,
    end: u64,
    walk_end: u64,
    vec: u64,
    vec_len: u64,
    max_pages: u64,
    category_inverted: u64,
    category_mask: u64,
    category_anyof_mask: u64,
    return_mask: u64,
}

fn is_zero(bytes: &[u8]) -> bool {
    bytes.iter().fold(0, |any, byte| any | byte) == 0
}

/// A few of these pages. An odd step cannot fall in with a program's power-of-two stride.
fn few_of(pages: &[Address]) -> impl ExactSizeIterator<Item = &Address> {
    pages.iter().rev().step_by(13)
}

impl ProcDir {
    /// Whether the address space that it has now holds a private copy of the page at `at`.
    pub(crate) fn has_copied(&self, at: Address) -> bool {
        let (mut entry, offset) = ([0; 8], at.0 / crate::thp::base_page().0 * 8);
        let read = self
            .file(&self.live("pagemap"), OFlags::RDONLY)
            .and_then(|f| f.read_exact_at(&mut entry, offset));
        let entry = u64::from_ne_bytes(entry);
        read.is_ok() && entry & (PRESENT | SWAPPED) != 0 && entry & FILE == 0
    }
}

impl Process {
    /// Calls `visit` with each run of resident pages, and whether it is huge.
    pub fn resident_runs(
        &self,
        range: Range,
        mut visit: impl FnMut(Range, bool),
    ) -> io::Result<()> {
        let mut runs = [[0_u64; 3]; 512];
        let mut start = range.start.0;
        while start < range.end.0 {
            let mut args = ScanArgs {
                size: size_of::<ScanArgs>() as u64,
                start,
                end: range.end.0,
                vec: runs.as_mut_ptr() as u64,
                vec_len: runs.len() as u64,
                max_pages: PAGES_PER_CALL,
                category_inverted: PAGE_IS_PFNZERO,
                category_mask: PAGE_IS_PRESENT | PAGE_IS_PFNZERO,
                return_mask: PAGE_IS_HUGE,
                ..ScanArgs::default()
            };
            // SAFETY: `args` has the kernel's layout, and `runs` has room for `vec_len` results.
            let count = crate::check(unsafe {
                libc::ioctl(self.pagemap.as_raw_fd(), PAGEMAP_SCAN as _, &mut args)
            })?;
            for &[from, to, categories] in &runs[..count as usize] {
                visit(Range::new(Address(from), Address(to)), categories & PAGE_IS_HUGE != 0);
            }
            if args.walk_end <= start {
                break;
            }
            start = args.walk_end;
        }
        Ok(())
    }

    fn entries(&self, range: Range, page: Bytes) -> io::Result<Vec<u64>> {
        let mut raw = vec![0; (range.size() / page) as usize * 8];
        self.pagemap.read_exact_at(&mut raw, range.start.0 / page.0 * 8)?;
        Ok(raw.as_chunks().0.iter().map(|&entry| u64::from_ne_bytes(entry)).collect())
    }

    /// Appends what each whole block of `range` holds. On kernels before 6.7, a vast range is
    /// read only where `leads` point.
    pub fn scan(
        &self,
        range: Range,
        pages: PageSizes,
        leads: &[Range],
        found: &mut Vec<Residency>,
    ) -> io::Result<()> {
        let range = range.inner(pages.huge);
        let scanned = self.resident_runs(range, |run, huge| {
            for at in run.outer(pages.huge).steps(pages.huge) {
                let resident = run.intersect(Range::at(at, pages.huge)).size();
                match found.last_mut() {
                    Some(last) if last.at == at => {
                        last.resident = (last.resident + resident).min(pages.huge)
                    }
                    _ => found.push(Residency { at, resident, huge: Some(huge) }),
                }
            }
        });
        match scanned {
            Err(error) if matches!(error.raw_os_error(), Some(libc::ENOTTY | libc::EINVAL)) => {
                let parts = if range.size() > VAST { leads } else { &[range] };
                parts
                    .iter()
                    .try_for_each(|part| self.scan_entries(part.intersect(range), pages, found))
            }
            other => other,
        }
    }

    pub(crate) fn scan_entries(
        &self,
        range: Range,
        pages: PageSizes,
        found: &mut Vec<Residency>,
    ) -> io::Result<()> {
        let piece = pages.huge.max(Bytes::mib(64));
        for start in range.steps(piece) {
            let part = Range::at(start, piece).intersect(range);
            let entries = self.entries(part, pages.base)?;
            for (at, block) in
                part.steps(pages.huge).zip(entries.chunks((pages.huge / pages.base) as usize))
            {
                let resident =
                    pages.base * block.iter().filter(|&e| e & PRESENT != 0).count() as u64;
                found.extend((resident > Bytes::ZERO).then_some(Residency {
                    at,
                    resident,
                    huge: None,
                }));
            }
        }
        Ok(())
    }

    /// Reads one block's pages.
    pub fn fill(&self, at: Address, pages: PageSizes) -> io::Result<Fill> {
        let entries = self.entries(Range::at(at, pages.huge), pages.base)?;
        let is_own = |entry: &&u64| *entry & (PRESENT | EXCLUSIVE) == PRESENT | EXCLUSIVE;
        let size = |count: usize| pages.base * count as u64;
        Ok(Fill {
            own: size(entries.iter().filter(is_own).count()),
            borrowed: size(entries.iter().filter(|e| *e & PRESENT != 0 && !is_own(e)).count()),
            swapped: size(entries.iter().filter(|e| *e & SWAPPED != 0).count()),
        })
    }

    /// Whether every page of a block is in its page tables, and is a file's own and no private copy.
    pub fn maps_file_whole(&self, at: Address, pages: PageSizes) -> bool {
        let entries = self.entries(Range::at(at, pages.huge), pages.base);
        entries.is_ok_and(|all| all.iter().all(|entry| entry & (PRESENT | FILE) == PRESENT | FILE))
    }

    /// Whether the page at `at` is a guard marker, as glibc 2.42 puts at the foot of a stack.
    pub fn is_guard(&self, at: Address, page: Bytes) -> bool {
        let entries = self.entries(Range::at(at, page), page);
        entries.is_ok_and(|entries| entries.iter().any(|entry| entry & GUARD != 0))
    }

    /// The pages of a range that are in the page tables.
    pub fn present(&self, range: Range, page: Bytes) -> io::Result<Vec<Address>> {
        let (mut found, piece) = (Vec::new(), page * PAGES_PER_CALL);
        for start in range.steps(piece) {
            let part = Range::at(start, piece).intersect(range);
            let pages = part.steps(page).zip(self.entries(part, page)?);
            found.extend(pages.filter(|(_, entry)| entry & PRESENT != 0).map(|(at, _)| at));
        }
        Ok(found)
    }

    /// Reads one region of code. Before Linux 6.7 it is never found huge.
    pub fn occupancy(&self, at: Address, pages: PageSizes) -> io::Result<Occupancy> {
        let region = Range::at(at, pages.huge);
        let entries = self.entries(region, pages.base)?;
        let present = |entries: &[u64]| entries.iter().filter(|&e| e & PRESENT != 0).count();
        let clusters = entries.chunks(entries.len() / CLUSTERS as usize).filter(|c| present(c) > 0);
        let mut huge = false;
        _ = self.resident_runs(region, |_, is_huge| huge |= is_huge);
        let resident = pages.base * present(&entries) as u64;
        Ok(Occupancy { clusters: clusters.count() as u32, resident, huge })
    }

    /// Whether another process has any of this block's pages. Zero pages do not count, on
    /// kernels that can tell them apart.
    pub fn is_shared(&self, at: Address, fill: Fill, pages: PageSizes) -> bool {
        let mut real = Bytes::ZERO;
        fill.borrowed > Bytes::ZERO
            && (self.resident_runs(Range::at(at, pages.huge), |run, _| real += run.size()).is_err()
                || self.fill(at, pages).is_ok_and(|now| real > now.own))
    }

    /// Whether the page at `at` holds only zeros.
    fn is_blank(&self, at: Address, page: Bytes) -> bool {
        // Most pages of data show that in their first bytes.
        let is_zeros = |content: &mut [u8]| self.read(at, content) && is_zero(content);
        is_zeros(&mut [0; 64]) && is_zeros(&mut vec![0; page.0 as usize])
    }

    /// An absent page is not read, since that would fault it in.
    pub fn content(&self, at: Address, page: Bytes) -> io::Result<Content> {
        let is_present = self.entries(Range::at(at, page), page)?.iter().any(|e| e & PRESENT != 0);
        Ok(match is_present {
            false => Content::Absent,
            true if !self.can_read() || self.is_blank(at, page) => Content::Zeros,
            true => Content::Data,
        })
    }

    /// The pages of a block that are its own. None if it is gone, or some of it is shared, swapped
    /// or unreadable. Absent pages must not be read, since that would fault them in.
    fn readable_pages(&self, at: Address, fill: Fill, pages: PageSizes) -> Option<Vec<Address>> {
        if fill.own == Bytes::ZERO
            || fill.swapped > Bytes::ZERO
            || self.is_shared(at, fill, pages)
            || !self.can_read()
        {
            return None;
        }
        let block = Range::at(at, pages.huge);
        let all = block.steps(pages.base).zip(self.entries(block, pages.base).ok()?);
        Some(all.filter(|(_, entry)| entry & EXCLUSIVE != 0).map(|(at, _)| at).collect())
    }

    /// About how much of a block's own memory holds only zeros. It gives all of it only if that is so.
    pub fn estimate_zeros(&self, at: Address, fill: Fill, pages: PageSizes) -> Option<Bytes> {
        let own = self.readable_pages(at, fill, pages)?;
        let blank = few_of(&own).filter(|&&at| self.is_blank(at, pages.base)).count();
        let share = blank as f64 / few_of(&own).len().max(1) as f64;
        let is_nearly_all = share == 1.0 && !own.iter().all(|&at| self.is_blank(at, pages.base));
        Some(pages.base * ((own.len() as f64 * share) as u64 - u64::from(is_nearly_all)))
    }

    /// How much of it does.
    pub fn zeros(&self, at: Address, fill: Fill, pages: PageSizes) -> Option<Bytes> {
        let own = self.readable_pages(at, fill, pages)?;
        if !few_of(&own).any(|&at| self.is_blank(at, pages.base)) {
            return Some(Bytes::ZERO);
        }
        let (mut content, page, mut count) = (Vec::new(), pages.base.0 as usize, 0);
        for run in own.chunk_by(|a, b| *a + pages.base == *b).flat_map(|run| run.chunks(64)) {
            content.resize(run.len() * page, 0);
            self.read(run[0], &mut content).then_some(())?;
            count += content.chunks(page).filter(|page| is_zero(page)).count();
        }
        Some(pages.base * count as u64)
    }

    /// For each of a block's own pages that lies as it would in a huge page, that one's first frame.
    pub(crate) fn possible_heads(&self, at: Address, pages: PageSizes) -> io::Result<Vec<Frame>> {
        let entries = self.entries(Range::at(at, pages.huge), pages.base)?;
        let is_in_step = |&(entry, nth): &(&u64, u64)| {
            entry & (PRESENT | EXCLUSIVE) == PRESENT | EXCLUSIVE
                && (entry & FRAME) % entries.len() as u64 == nth
        };
        Ok(entries
            .iter()
            .zip(0..)
            .filter(is_in_step)
            .map(|(entry, nth)| Frame((entry & FRAME) - nth))
            .collect())
    }

    /// The frame of a resident page. The kernel tells only those who have `CAP_SYS_ADMIN`.
    pub fn frame(&self, at: Address, page: Bytes) -> Option<Frame> {
        let entry = *self.entries(Range::at(at, page), page).ok()?.first()?;
        (entry & PRESENT != 0 && entry & FRAME != 0).then_some(Frame(entry & FRAME))
    }

    /// Each physically contiguous run in `range`, with its physical address. None unless the
    /// caller has `CAP_SYS_ADMIN`, without which the kernel hides frame numbers.
    pub fn contiguous_runs(
        &self,
        range: Range,
        page: Bytes,
        mut visit: impl FnMut(Range, Address),
    ) -> Option<()> {
        let mut parts = Vec::new();
        if range.size() > VAST {
            self.resident_runs(range, |run, _| parts.push(run)).ok()?;
        } else {
            parts.push(range);
        }
        let (mut run, mut first) = (Range::default(), Address(0));
        let piece = Bytes::mib(64);
        let pieces =
            |part: Range| part.steps(piece).map(move |at| Range::at(at, piece).intersect(part));
        for part in Range::merge(parts).into_iter().flat_map(pieces) {
            let entries = part.steps(page).zip(self.entries(part, page).ok()?);
            for (at, entry) in entries.filter(|(_, entry)| entry & PRESENT != 0) {
                let frame = Address(Some(entry & FRAME).filter(|&frame| frame != 0)? * page.0);
                if (at, frame) != (run.end, first + run.size()) {
                    (!run.is_empty()).then(|| visit(run, first));
                    (run.start, first) = (at, frame);
                }
                run.end = at + page;
            }
        }
        (!run.is_empty()).then(|| visit(run, first));
        Some(())
    }
}
