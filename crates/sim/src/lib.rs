//! Models a core's data TLBs, from a program's address trace and its real page tables.
#![forbid(unsafe_code)]

mod cache;
mod page_map;
mod trace;

pub use cache::Shape;
pub use page_map::{MapError, PageMap};
pub use trace::{HEADER, TraceError, read_trace};

use cache::Cache;
use pagefit_core::{Address, Bytes};
use serde::Serialize;
use std::collections::BTreeMap;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Counts {
    /// Those that the page tables map. The others are left out of everything.
    pub accesses: u64,
    pub unmapped: u64,
    pub first_level_misses: u64,
    /// Of both levels: each is a page walk.
    pub misses: u64,
    pub misses_by_size: BTreeMap<Bytes, u64>,
}

/// Two levels, in which any entry can hold any size. A miss fills both.
pub struct Model<'a> {
    map: &'a PageMap,
    first: Cache,
    second: Cache,
    pub counts: Counts,
}

impl<'a> Model<'a> {
    pub fn new(map: &'a PageMap, first: Shape, second: Shape) -> Self {
        Self {
            map,
            first: Cache::new(first),
            second: Cache::new(second),
            counts: Counts::default(),
        }
    }

    /// Returns whether it took a page walk.
    pub fn access(&mut self, address: Address) -> bool {
        let address = address.untagged();
        let Some(size) = self.map.size_at(address) else {
            self.counts.unmapped += 1;
            return false;
        };
        self.counts.accesses += 1;
        if self.first.touch(address, size) {
            return false;
        }
        self.counts.first_level_misses += 1;
        let missed = !self.second.touch(address, size);
        if missed {
            self.counts.misses += 1;
            *self.counts.misses_by_size.entry(size).or_default() += 1;
        }
        missed
    }
}
