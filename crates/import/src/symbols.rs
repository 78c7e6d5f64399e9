//! Names the code that made each sampled access.

use object::{Object, ObjectSegment, ObjectSymbol, ReadCache, SymbolKind};
use pagefit_types::profile::{Function, Profile, file_name};
use std::collections::HashMap;
use std::fs::File;

/// Samples at further places in the code go unnamed.
const MAX_SITES: usize = 1 << 17;
/// Templates make names of any length.
const MAX_NAME: usize = 400;

/// One file of code, and the sampled places in it by their offsets.
struct Code {
    path: String,
    file: Option<File>,
    sites: HashMap<u64, u32>,
}

/// Numbers the sampled places while a recording runs, and names them when it is over. Files stay
/// open meanwhile, since a process and its container may be gone by then.
#[derive(Default)]
pub struct Sites {
    codes: Vec<Code>,
    by_identity: HashMap<(String, u64), usize>,
    count: usize,
}

/// The GNU build id of an ELF file.
pub fn build_id(file: &File) -> Option<Vec<u8>> {
    Some(object::File::parse(&ReadCache::new(file)).ok()?.build_id().ok()??.to_vec())
}

/// Where Debian and others install the symbols of a stripped file.
fn debug_file(file: &File) -> Option<File> {
    let hex: String = build_id(file)?.iter().map(|byte| format!("{byte:02x}")).collect();
    let (folder, name) = hex.split_at_checked(2)?;
    File::open(format!("/usr/lib/debug/.build-id/{folder}/{name}.debug")).ok()
}

fn demangle(name: &str) -> String {
    let brief = cpp_demangle::DemangleOptions::new().no_params().no_return_type();
    let from_rust = rustc_demangle::try_demangle(name).ok().map(|name| format!("{name:#}"));
    let from_cpp = || cpp_demangle::Symbol::new(name).ok()?.demangle_with_options(&brief).ok();
    let demangled = from_rust.or_else(|| name.starts_with("_Z").then(from_cpp)?);
    demangled.as_deref().unwrap_or(name).chars().take(MAX_NAME).collect()
}

/// The functions that hold these file offsets.
fn names(file: &File, offsets: impl Iterator<Item = u64>) -> Option<HashMap<u64, String>> {
    let debug = debug_file(file);
    let (own, debug) = (ReadCache::new(file), debug.as_ref().map(ReadCache::new));
    let elf = object::File::parse(&own).ok()?;
    let debug = debug.as_ref().and_then(|debug| object::File::parse(debug).ok());
    let all =
        elf.symbols().chain(elf.dynamic_symbols()).chain(debug.iter().flat_map(|d| d.symbols()));
    let mut symbols: Vec<_> =
        all.filter(|s| s.kind() == SymbolKind::Text && s.size() > 0).collect();
    symbols.sort_by_key(ObjectSymbol::address);
    let name = |offset: u64| {
        let address = elf.segments().find_map(|segment| {
            let (start, size) = segment.file_range();
            offset.checked_sub(start).filter(|&into| into < size)?.checked_add(segment.address())
        })?;
        let symbol = symbols[..symbols.partition_point(|s| s.address() <= address)].last()?;
        let name = symbol.name().ok().filter(|_| address - symbol.address() < symbol.size())?;
        Some((offset, demangle(name)))
    };
    Some(offsets.filter_map(name).collect())
}

impl Sites {
    /// Numbers a place in a file. `open` is asked once for each file.
    pub fn in_file(
        &mut self,
        path: &str,
        inode: u64,
        offset: u64,
        open: impl FnOnce() -> Option<File>,
    ) -> Option<u32> {
        let index = *self.by_identity.entry((path.to_owned(), inode)).or_insert_with(|| {
            self.codes.push(Code { path: path.into(), file: open(), sites: HashMap::new() });
            self.codes.len() - 1
        });
        let sites = &mut self.codes[index].sites;
        if !sites.contains_key(&offset) && self.count < MAX_SITES {
            sites.insert(offset, self.count as u32);
            self.count += 1;
        }
        sites.get(&offset).copied()
    }

    /// Numbers code that has no file, such as the kernel's, by a label in brackets.
    pub fn labelled(&mut self, label: &str) -> Option<u32> {
        self.in_file(label, 0, 0, || None)
    }

    /// Lists the profile's functions, and points its samples at those in place of the sites.
    pub fn resolve(self, profile: &mut Profile) {
        let (mut of_site, mut numbers) = (vec![0; self.count], HashMap::new());
        for Code { path, file, sites } in self.codes {
            let names = file.and_then(|file| names(&file, sites.keys().copied()));
            let mut sites: Vec<(u64, u32)> = sites.into_iter().collect();
            sites.sort_unstable();
            for (offset, site) in sites {
                let name = match names.as_ref().and_then(|names| names.get(&offset)) {
                    Some(name) => name.clone(),
                    None if path.starts_with('[') => path.clone(),
                    None => format!("{}+{offset:#x}", file_name(&path)),
                };
                let function = Function { name, file: path.clone() };
                of_site[site as usize] = *numbers.entry(function).or_insert_with_key(|function| {
                    profile.functions.push(function.clone());
                    profile.functions.len() as u32 - 1
                });
            }
        }
        for sample in profile.regions.iter_mut().flat_map(|region| &mut region.samples) {
            sample.function = sample.function.map(|site| of_site[site as usize]);
        }
    }
}

/// The label of code that a compiler made at run time.
pub const GENERATED: &str = "[generated code]";

#[cfg(test)]
mod tests {
    use super::demangle;

    #[test]
    fn names_are_demangled_and_plain_ones_are_left() {
        assert_eq!(demangle("_ZN5Table4findEm"), "Table::find");
        assert_eq!(demangle("_ZN4core3fmt5write17h0123456789abcdefE"), "core::fmt::write");
        assert_eq!(demangle("f"), "f");
    }
}
