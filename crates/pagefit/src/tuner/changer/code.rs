//! Collapses one region of code.

use super::Changer;
use pagefit_core::code::Hindrance;
use pagefit_core::policy::{Allowance, Reason};
use pagefit_core::{Address, Range};
use pagefit_linux::maps::Mapping;
use pagefit_linux::text;

pub fn hindrance(reason: Reason) -> Hindrance {
    match reason {
        Reason::Sparse => Hindrance::Budget,
        Reason::HugeBudget => Hindrance::HugeBudget,
        Reason::OptedOut => Hindrance::OptedOut,
        Reason::Shared => Hindrance::Protected,
        Reason::Refused => Hindrance::Unsupported,
        Reason::Fragmented | Reason::MemoryLimit | Reason::Slow => Hindrance::NoMemory,
        _ => Hindrance::Busy,
    }
}

impl Changer {
    /// Generated code is private memory, so it has the same checks and journal as data.
    pub fn collapse_generated(
        &mut self,
        at: Address,
        allowance: &mut Allowance,
    ) -> Result<(), Hindrance> {
        let area = self.space.block(at).and(self.space.area_at(at)).ok_or(Hindrance::Busy)?;
        if let Some(reason) = area.barred(self.pages.huge) {
            return Err(hindrance(reason));
        }
        self.promote(&[at], allowance);
        match self.space.block(at) {
            Some(block) if block.huge => Ok(()),
            block => Err(block.and_then(|block| block.reason).map_or(Hindrance::Busy, hindrance)),
        }
    }

    /// Makes a region of a file huge in the page cache, from outside the process.
    pub fn collapse_cached(&mut self, mapping: &Mapping, at: Address) -> Result<(), Hindrance> {
        if self.has_opted_out() {
            return Err(Hindrance::OptedOut);
        } else if self.headroom() < self.pages.huge * 2 || self.free_huge_pages() < self.pages.huge
        {
            return Err(Hindrance::NoMemory);
        }
        let offset = mapping.offset + at.since(mapping.range.start);
        let file = self.process.folder.mapped_file(mapping).ok_or(Hindrance::Unreadable)?;
        let began = self.now();
        text::write_out(&file).map_err(hindrance)?;
        self.aside += self.now() - began;
        text::collapse_file(&file, offset, self.pages.huge).map_err(hindrance)
    }

    /// Has the process itself collapse it, which copies nothing if it is huge in the page cache.
    pub fn collapse_mapped(&mut self, mapping: &Mapping, at: Address) -> Result<(), Hindrance> {
        // A library may have been unloaded since, and data must not be collapsed unchecked.
        if !self.process.mappings().is_ok_and(|now| now.contains(mapping)) {
            return Err(Hindrance::Busy);
        } else if self.free_huge_pages() < self.pages.huge {
            return Err(Hindrance::NoMemory);
        }
        match self.backend.batch(&self.process).collapse(Range::at(at, self.pages.huge)) {
            Ok(result) => result.map_err(hindrance),
            Err(_) => Err(Hindrance::Busy),
        }
    }
}
