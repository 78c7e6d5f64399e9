//! Estimates the memory that is resident only because of huge pages. It keeps no content.
//!
//! Page tables cannot tell which parts of a huge page were touched, so pages of zeros stand for the
//! untouched ones. A block of nothing but zeros was probably cleared by its program, and is no waste.

use crate::idle::FrameFlags;
use crate::maps::Mapping;
use crate::process::machine_memory;
use crate::thp::{Mode, Thp};
use crate::{Process, root};
use pagefit_types::memory::{Residency, Waste};
use pagefit_types::{Address, Bytes, PageSizes};

/// So many blocks put a process's total within a tenth, unless its waste is in a few of them.
pub const SAMPLES: usize = 256;

pub struct Estimator {
    pages: PageSizes,
    is_always: bool,
    /// Whether a block that is not full may hold large pages, of an mTHP size.
    has_smaller: bool,
    flags: Option<FrameFlags>,
}

impl Estimator {
    pub fn new(thp: &Thp) -> Self {
        Self {
            pages: thp.pages,
            is_always: thp.is_always(),
            has_smaller: thp.smaller.iter().any(|size| size.1 == Mode::Always)
                || thp.needs_advice(),
            flags: FrameFlags::open(root()).ok(),
        }
    }

    /// Only root may ask which pages are left of a huge one.
    pub fn sees_freed(&self) -> bool {
        self.flags.is_some()
    }

    /// What the kernel still holds of a huge page that is only partly mapped in this block.
    fn freed(&self, process: &Process, at: Address) -> Option<Bytes> {
        let (flags, pages) = (self.flags.as_ref()?, self.pages);
        let (count, heads) = (pages.huge / pages.base, process.possible_heads(at, pages).ok()?);
        let mut remains = heads.chunk_by(|a, b| a == b).map(|run| run[0]);
        let head = remains.find(|&head| flags.is_head_of(head, count))?;
        let mapped = heads.iter().filter(|&&other| other == head).count() as u64;
        Some(pages.base * (count - mapped))
    }

    /// None if the block is gone, or is shared, swapped or unreadable.
    pub fn block(&self, process: &Process, at: Address) -> Option<Waste> {
        let fill = process.fill(at, self.pages).ok()?;
        let is_full = fill.own == self.pages.huge;
        let freed = (!is_full).then(|| self.freed(process, at)).flatten().unwrap_or_default();
        if !is_full && freed == Bytes::ZERO && !self.has_smaller {
            return Some(Waste::default());
        }
        let zeros = process.estimate_zeros(at, fill, self.pages)?;
        Some(Waste { zeros: if zeros < fill.own { zeros } else { Bytes::ZERO }, freed })
    }

    fn may_waste(&self, block: &Residency) -> bool {
        match block.resident == self.pages.huge {
            true => block.huge.unwrap_or(self.is_always) || self.has_smaller,
            false => self.sees_freed() || self.has_smaller,
        }
    }

    /// The waste in each of these mappings, from about `samples` blocks. None if its memory is closed.
    pub fn mappings(
        &self,
        process: &Process,
        mappings: &[Mapping],
        samples: usize,
    ) -> Option<Vec<Waste>> {
        process.can_read().then_some(())?;
        let (mut blocks, mut wasted) = (Vec::new(), vec![Waste::default(); mappings.len()]);
        // Before Linux 6.7 empty address space is slow to read, and a sanitizer reserves terabytes.
        let most = machine_memory(root()).unwrap_or_default() * 4;
        for mapping in mappings.iter().filter(|mapping| mapping.is_anonymous_data()) {
            let leads = Some(mapping.range).filter(|range| range.size() <= most);
            process.scan(mapping.range, self.pages, leads.as_slice(), &mut blocks).ok()?;
        }
        blocks.retain(|block| self.may_waste(block));
        // Each kind has its own samples, so that a few huge pages do not vanish among many small ones.
        let (full, partial): (Vec<_>, Vec<_>) =
            blocks.into_iter().partition(|block: &Residency| block.resident == self.pages.huge);
        for kind in [full, partial] {
            for (nth, run) in kind.chunks(kind.len().div_ceil(samples).max(1)).enumerate() {
                // A fixed place in each run could fall in with a program's stride.
                let at =
                    run[((nth as u32).wrapping_mul(0x9e37_79b9) as usize * run.len()) >> 32].at;
                let Waste { zeros, freed } = self.block(process, at).unwrap_or_default();
                let holder = mappings.partition_point(|mapping| mapping.range.end <= at);
                wasted[holder].zeros += zeros * run.len() as u64;
                wasted[holder].freed += freed * run.len() as u64;
            }
        }
        Some(wasted)
    }

    /// The same for a whole process.
    pub fn process(&self, process: &Process, samples: usize) -> Option<Bytes> {
        Some(
            self.mappings(process, &process.mappings().ok()?, samples)?
                .into_iter()
                .map(Waste::total)
                .sum(),
        )
    }
}

/// Whether the process runs a KVM guest. Each virtual CPU has a mapping with this name.
pub fn runs_a_vm(mappings: &[Mapping]) -> bool {
    mappings.iter().any(|mapping| mapping.name.starts_with("anon_inode:kvm-vcpu"))
}
