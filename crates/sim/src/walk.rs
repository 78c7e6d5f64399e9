//! Page walks, native and nested, with their caches.

use crate::Geometry;
use crate::cache::Cache;
use crate::layout::Span;
use crate::memory::{LINE_SHIFT, Memory};
use crate::tlb::tag;

const ADDRESS_BITS: u8 = 48;

/// One stage's radix tree. Page maps do not say where its tables are, so each level's are taken
/// to lie side by side, in the order of the addresses that they map.
struct Stage {
    /// By height above the lowest table, less one.
    caches: Vec<Cache>,
    base_shift: u8,
    /// Where its tables lie, above any address that a page map can hold.
    tables: u64,
}

impl Stage {
    fn new(geometry: &Geometry, number: u64) -> Self {
        let base_shift = geometry.base_shift();
        let levels = (ADDRESS_BITS - base_shift).div_ceil(base_shift - 3) as usize;
        let caches = geometry.walk.cache_entries.iter().rev().take(levels - 1);
        Self { caches: caches.map(|&n| Cache::new(n)).collect(), base_shift, tables: number << 59 }
    }

    /// The addresses of the entries that a walk must read, from the top down.
    fn entries(&mut self, address: u64, shift: u8) -> impl Iterator<Item = u64> + use<> {
        let (base, bits, tables) = (self.base_shift, self.base_shift - 3, self.tables);
        let index = move |height: usize| address >> (base + bits * height as u8);
        let top = self.caches.len();
        let leaf = usize::from(shift.saturating_sub(base) / bits).min(top);
        let cached = (leaf + 1..=top).find(|&height| self.caches[height - 1].touch(index(height)));
        let entry = move |height| tables + ((height as u64) << 55) + index(height) * 8;
        (leaf..cached.unwrap_or(top + 1)).rev().map(entry)
    }
}

#[derive(Clone, Copy, Default)]
pub struct Cost {
    pub references: u64,
    pub cycles: u64,
}

pub struct Walker {
    own: Stage,
    host: Stage,
    nested: Cache,
    /// For an entry in memory, and for one in the cache.
    cycles: [u32; 2],
}

impl Walker {
    pub fn new(geometry: &Geometry) -> Self {
        Self {
            own: Stage::new(geometry, 1),
            host: Stage::new(geometry, 2),
            nested: Cache::new(geometry.walk.nested_entries),
            cycles: [geometry.timing.memory_cycles, geometry.timing.cache_cycles],
        }
    }

    /// A guest's tables are taken to have the host page size of the memory that they map.
    pub fn walk(&mut self, address: u64, span: &Span, memory: &mut Memory) -> Cost {
        let mut cost = Cost::default();
        let mut read = |entry: u64| {
            cost.references += 1;
            cost.cycles += u64::from(self.cycles[usize::from(memory.touch(entry >> LINE_SHIFT))]);
        };
        for entry in self.own.entries(address, span.own_shift) {
            if let Some(shift) = span.host_shift
                && !self.nested.touch(tag(entry, shift))
            {
                self.host.entries(entry, shift).for_each(&mut read);
            }
            read(entry);
        }
        if let Some(shift) = span.host_shift {
            self.host.entries(address.wrapping_add(span.own_offset), shift).for_each(read);
        }
        cost
    }
}
