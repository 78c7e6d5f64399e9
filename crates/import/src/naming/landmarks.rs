//! What a process's list of mappings says about its memory, with no stack to go by.

use crate::symbols;
use pagefit_linux::maps::{self, Mapping};
use pagefit_linux::process::ProcDir;
use pagefit_types::allocation::Provider;
use pagefit_types::memory::Origin;
use pagefit_types::text::file_name;
use pagefit_types::{Address, Bytes, Range};
use std::collections::{BTreeMap, HashMap};

/// A smaller variable or mapping cannot matter to the TLB by itself.
const LEAST: Bytes = Bytes::mib(1);

/// The allocator or the runtime that a library or a program is part of.
pub fn provider_of(path: &str) -> Option<Provider> {
    let starts = [
        ("libjvm.", Provider::Jvm),
        ("libjemalloc.", Provider::Jemalloc),
        ("libmimalloc.", Provider::Mimalloc),
        ("libpython3", Provider::Python),
        ("python3", Provider::Python),
    ];
    let named = starts.into_iter().find(|(start, _)| file_name(path).starts_with(start));
    named.map(|found| found.1).or(path.contains("/numpy/").then_some(Provider::Numpy))
}

/// A large variable, or a mapping that the program has named with `prctl`.
pub(super) type Landmark = (Range, String, Provider);

/// What is known of one process.
#[derive(Default)]
pub(super) struct Known {
    /// The first of [`Provider`]'s allocators and runtimes that it has loaded.
    pub provider: Option<Provider>,
    by_start: BTreeMap<Address, Landmark>,
}

impl Known {
    pub fn at(&self, at: Address) -> Option<&Landmark> {
        let below = self.by_start.range(..=at).next_back();
        below.map(|found| found.1).filter(|found| found.0.contains(at))
    }
}

#[derive(Default)]
pub struct Landmarks {
    pub(super) processes: HashMap<u32, Known>,
    /// By file and offset of a writable mapping: the variables, counted from that mapping's start.
    variables: HashMap<(String, u64, Bytes), Vec<(Range, String)>>,
}

impl Landmarks {
    /// Takes all of a process's mappings. A name lasts until other memory has its addresses.
    pub fn observe(&mut self, process: &ProcDir, all: &[Mapping]) {
        let known = self.processes.entry(process.pid.0 as u32).or_default();
        known.provider =
            all.iter().filter(|m| m.is_code()).filter_map(|m| provider_of(&m.name)).min();
        known.by_start.retain(|_, own| own.0.overlapping(all, |m| m.range).is_empty());
        let mut add = |own: Landmark| _ = known.by_start.insert(own.0.start, own);
        for (below, mapping) in
            all.iter().zip(all.iter().skip(1)).filter(|pair| pair.1.range.size() >= LEAST)
        {
            if let Some(name) =
                mapping.name.strip_prefix("[anon:").and_then(|name| name.strip_suffix(']'))
            {
                add((mapping.range, name.into(), Provider::Mapping));
            } else if let Some(Origin::File { path, offset }) = maps::origin(mapping, below) {
                let read =
                    || symbols::variables(&process.mapped_file(below)?, &below.name, offset, LEAST);
                let variables = self.variables.entry((path, below.inode, offset));
                for (range, name) in variables.or_insert_with(|| read().unwrap_or_default()) {
                    let start = below.range.start + Bytes(range.start.0);
                    add((Range::at(start, range.size()), name.clone(), Provider::Static));
                }
            }
        }
    }
}
