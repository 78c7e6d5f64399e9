//! Names places in code, and variables, by their symbols and debug information.

use object::{Object, ObjectSegment, ObjectSymbol, ReadCache, SymbolKind};
use pagefit_linux::thp::base_page;
use pagefit_types::allocation::Frame;
use pagefit_types::profile::{Function, Profile};
use pagefit_types::text::file_name;
use pagefit_types::{Address, Bytes, Range, text};
use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::{ffi::OsStrExt, fs::MetadataExt};
use std::path::{Path, PathBuf};

/// Samples at further places in the code go unnamed.
const MAX_SITES: usize = 1 << 17;
/// Templates make names of any length.
const MAX_NAME: usize = 400;
const MAX_PERF_MAP: Bytes = Bytes::mib(256);

/// One file of code, and the sampled places in it by their offsets.
struct Code {
    path: String,
    /// For generated code, its process.
    inode: u64,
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

/// The symbols of a stripped file: where Debian and others install them, or where its debug link
/// points. One of another build would give wrong names.
fn debug_file(file: &File, path: &str) -> Option<File> {
    let id = build_id(file)?;
    let hex: String = id.iter().map(|byte| format!("{byte:02x}")).collect();
    let (folder, name) = hex.split_at_checked(2)?;
    let mut places = vec![PathBuf::from(format!("/usr/lib/debug/.build-id/{folder}/{name}.debug"))];
    if let Ok(Some((link, _))) = object::File::parse(&ReadCache::new(file)).ok()?.gnu_debuglink() {
        let (folder, link) = (Path::new(path).parent()?, OsStr::from_bytes(link));
        places.extend([folder.join(link), folder.join(".debug").join(link)]);
    }
    let mut found = places.iter().filter(|place| place.is_file()).flat_map(File::open);
    found.find(|debug| build_id(debug).as_ref() == Some(&id))
}

/// For each loaded part of a file: its offset, its size there, and the address that it was linked for.
pub(crate) struct Segments(Vec<(u64, u64, u64)>);

impl Segments {
    pub fn of<'a>(elf: &impl Object<'a>) -> Self {
        Self(
            elf.segments()
                .map(|part| (part.file_range().0, part.file_range().1, part.address()))
                .collect(),
        )
    }

    pub fn address_of(&self, offset: u64) -> Option<u64> {
        self.0.iter().find_map(|&(start, size, address)| {
            offset.checked_sub(start).filter(|&into| into < size)?.checked_add(address)
        })
    }
}

/// Symbols of one kind, with their addresses and their names as they are stored, in address order.
fn symbols_of(
    file: &File,
    debug: Option<&File>,
    kind: SymbolKind,
) -> Option<(Segments, Vec<(Range, String)>)> {
    let (own, debug) = (ReadCache::new(file), debug.map(ReadCache::new));
    let elf = object::File::parse(&own).ok()?;
    let debug = debug.as_ref().and_then(|debug| object::File::parse(debug).ok());
    let all =
        elf.symbols().chain(elf.dynamic_symbols()).chain(debug.iter().flat_map(|d| d.symbols()));
    let named = all.filter(|s| s.kind() == kind && s.size() > 0).filter_map(|symbol| {
        Some((
            Range::at(Address(symbol.address()), Bytes(symbol.size())),
            symbol.name().ok()?.to_owned(),
        ))
    });
    let mut symbols = Vec::from_iter(named);
    symbols.sort_by_key(|symbol| symbol.0.start);
    Some((Segments::of(&elf), symbols))
}

/// The variables of `least` or more, counted from the start of a mapping of the file's data from `offset`.
pub(crate) fn variables(
    file: &File,
    path: &str,
    offset: Bytes,
    least: Bytes,
) -> Option<Vec<(Range, String)>> {
    let (segments, symbols) = symbols_of(file, debug_file(file, path).as_ref(), SymbolKind::Data)?;
    // A mapping begins on a page, which may also hold the end of the segment before.
    let page = Range::at(Address(offset.0), base_page());
    let holds =
        |part: &&(u64, u64, u64)| Range::at(Address(part.0), Bytes(part.1.max(1))).overlaps(page);
    let &(in_file, _, linked) = segments.0.iter().rfind(holds)?;
    let start = Address(linked.wrapping_sub(in_file).wrapping_add(offset.0));
    let large =
        symbols.into_iter().filter(|(range, _)| range.size() >= least && range.start >= start);
    Some(
        large
            .map(|(range, name)| {
                (Range::at(Address(range.start.since(start).0), range.size()), demangle(&name))
            })
            .collect(),
    )
}

/// What a JIT compiler has told perf of its code, in address order. Anyone can write to that folder, so only root reads another user's.
fn perf_map(pid: u64) -> Option<Vec<(Range, String)>> {
    let path = format!("/tmp/perf-{pid}.map");
    let (found, reader) =
        (std::fs::symlink_metadata(&path).ok()?, std::fs::metadata("/proc/self").ok()?.uid());
    (found.is_file() && (reader == 0 || found.uid() == reader)).then_some(())?;
    let entry = |line: &str| {
        let mut fields = line.trim().splitn(3, ' ');
        let (start, size): (Address, Address) =
            (fields.next()?.parse().ok()?, fields.next()?.parse().ok()?);
        Some((Range::at(start, Bytes(size.0)), fields.next()?.to_owned()))
    };
    let lines = text::read_to_string(File::open(path).ok()?, MAX_PERF_MAP).ok()?;
    let mut entries = Vec::from_iter(lines.lines().filter_map(entry));
    entries.sort();
    entries.dedup();
    // Where code has been replaced, nothing says which ran when.
    let (mut reached, mut is_alone) = (Address(0), Vec::new());
    for (i, (range, _)) in entries.iter().enumerate() {
        is_alone.push(
            range.start >= reached
                && entries.get(i + 1).is_none_or(|next| next.0.start >= range.end),
        );
        reached = reached.max(range.end);
    }
    Some(
        entries
            .into_iter()
            .zip(is_alone)
            .filter_map(|(entry, is_alone)| is_alone.then_some(entry))
            .collect(),
    )
}

fn demangle(name: &str) -> String {
    let brief = cpp_demangle::DemangleOptions::new().no_params().no_return_type();
    let from_rust = rustc_demangle::try_demangle(name).ok().map(|name| format!("{name:#}"));
    let from_cpp = || cpp_demangle::Symbol::new(name).ok()?.demangle_with_options(&brief).ok();
    let demangled = from_rust.or_else(|| name.starts_with("_Z").then(from_cpp)?);
    demangled.as_deref().unwrap_or(name).chars().take(MAX_NAME).collect()
}

/// The frames at an address, innermost first, where debug information has them.
fn inlined(lines: &addr2line::Loader, address: u64, outer: &Frame) -> Option<Vec<Frame>> {
    let (mut found, mut frames) = (lines.find_frames(address).ok()?, Vec::new());
    while let Some(frame) = found.next().ok()? {
        let source = frame
            .location
            .and_then(|at| Some((at.file?.to_owned(), at.line.filter(|&line| line > 0)?)));
        let name = frame.function.and_then(|function| Some(demangle(&function.raw_name().ok()?)));
        frames.push(Frame {
            function: name.unwrap_or(outer.function.clone()),
            source,
            file: outer.file.clone(),
        });
    }
    (!frames.is_empty()).then_some(frames)
}

impl Code {
    /// Each site's number with its frames. There is only its function unless `has_lines`.
    fn frames(self, has_lines: bool) -> Vec<(u32, Vec<Frame>)> {
        let Self { path, inode, file, sites } = self;
        let debug = file.as_ref().and_then(|file| debug_file(file, &path));
        let (segments, symbols) = match &file {
            Some(file) => symbols_of(file, debug.as_ref(), SymbolKind::Text).unzip(),
            None => (None, (path == GENERATED).then(|| perf_map(inode)).flatten()),
        };
        let with_lines = debug.as_ref().or(file.as_ref()).filter(|_| has_lines);
        let lines = with_lines.and_then(|file| {
            addr2line::Loader::new(format!("/proc/self/fd/{}", file.as_raw_fd())).ok()
        });
        let (symbols, mut sites) = (symbols.unwrap_or_default(), Vec::from_iter(sites));
        sites.sort_unstable();
        let frames = |(offset, site): (u64, u32)| {
            let address = segments.as_ref().map_or(Some(offset), |all| all.address_of(offset));
            let symbol = address.map(Address).and_then(|at| {
                symbols[..symbols.partition_point(|s| s.0.start <= at)]
                    .last()
                    .filter(|s| s.0.contains(at))
            });
            let function = match symbol {
                Some((_, name)) => demangle(name),
                None if path.starts_with('[') => path.clone(),
                None => format!("{}+{offset:#x}", file_name(&path)),
            };
            let outer = Frame { function, file: path.clone(), source: None };
            let all =
                lines.as_ref().zip(address).and_then(|(lines, at)| inlined(lines, at, &outer));
            (site, all.unwrap_or(vec![outer]))
        };
        sites.into_iter().map(frames).collect()
    }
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
            self.codes.push(Code { path: path.into(), inode, file: open(), sites: HashMap::new() });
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

    /// Numbers a place in the code that a process made at run time.
    pub fn generated(&mut self, pid: u32, at: Address) -> Option<u32> {
        // A compiler makes new places without end, and must leave some for the files.
        let (pid, at) = if self.count < MAX_SITES / 2 { (pid.into(), at.0) } else { (0, 0) };
        self.in_file(GENERATED, pid, at, || None)
    }

    /// The frames at each site, with their source lines.
    pub fn into_frames(self) -> Vec<Vec<Frame>> {
        let mut all = vec![Vec::new(); self.count];
        let named = self.codes.into_iter().flat_map(|code| code.frames(true));
        named.for_each(|(site, frames)| all[site as usize] = frames);
        all
    }

    /// Lists the profile's functions, and points its samples at those in place of the sites.
    pub fn resolve(self, profile: &mut Profile) {
        let (mut of_site, mut numbers) = (vec![0; self.count], HashMap::new());
        for (site, frames) in self.codes.into_iter().flat_map(|code| code.frames(false)) {
            for Frame { function: name, file, .. } in frames {
                of_site[site as usize] =
                    *numbers.entry(Function { name, file }).or_insert_with_key(|function| {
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
