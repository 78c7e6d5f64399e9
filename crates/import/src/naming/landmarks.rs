//! What a process's list of mappings says about its memory, with no stack to go by.

use crate::symbols;
use pagefit_linux::maps::{self, Mapping};
use pagefit_linux::process::ProcDir;
use pagefit_types::allocation::Provider;
use pagefit_types::memory::Origin;
use pagefit_types::profile::file_name;
use pagefit_types::{Address, Bytes, Range};
use std::collections::BTreeMap;
use std::fs::File;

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

#[derive(Default)]
pub struct Landmarks {
    /// The first of [`Provider`]'s allocators and runtimes that it has loaded.
    pub(super) provider: Option<Provider>,
    /// The mappings that it has named with `prctl`, by their starts.
    named: BTreeMap<Address, (Range, String)>,
    /// Each file that has a large `.bss`, by the start of its writable mapping, with that mapping.
    files: BTreeMap<Address, (Option<File>, Mapping)>,
}

impl Landmarks {
    /// Takes all of a process's mappings.
    pub fn observe(&mut self, process: &ProcDir, all: &[Mapping]) {
        self.provider =
            all.iter().filter(|m| m.is_code()).filter_map(|m| provider_of(&m.name)).min();
        for (below, mapping) in
            all.iter().zip(all.iter().skip(1)).filter(|pair| pair.1.range.size() >= LEAST)
        {
            if let Some(name) =
                mapping.name.strip_prefix("[anon:").and_then(|name| name.strip_suffix(']'))
            {
                self.named.insert(mapping.range.start, (mapping.range, name.into()));
            } else if let Some(Origin::File { .. }) = maps::origin(mapping, below) {
                self.files
                    .entry(below.range.start)
                    .or_insert_with(|| (process.mapped_file(below), below.clone()));
            }
        }
    }

    /// Its large variables and its named mappings, by their starts.
    pub(super) fn names(&self) -> BTreeMap<Address, (Range, String, Provider)> {
        let variables = self.files.iter().flat_map(|(&start, (file, own))| {
            file.as_ref()
                .and_then(|file| symbols::variables(file, &own.name, (start, own.offset), LEAST))
                .unwrap_or_default()
        });
        let variables = variables.map(|(range, name)| (range, name, Provider::Static));
        let named =
            self.named.values().map(|(range, name)| (*range, name.clone(), Provider::Mapping));
        variables.chain(named).map(|name| (name.0.start, name)).collect()
    }
}
