//! Page maps, from a file, from a live process, or through a VMM's memory.
//!
//! In a map from a live process, the pagefit kernel's 64 KiB and 32 MiB pages appear as small and
//! huge pages.

use crate::cli;
use crate::output::failure;
use anyhow::Result;
use pagefit_linux::Process;
use pagefit_linux::maps::Mapping;
use pagefit_sim::{PageMap, Run};
use pagefit_types::{Address, Bytes, PageSizes, Range};
use std::fmt::Display;
use std::fs::File;
use std::path::Path;

const FOUR_GIB: Address = Address(1 << 32);
/// Where QEMU's machines begin their RAM, and from what size on they may split it around 4 GiB.
const QEMU_RAM: (Address, Bytes) = if cfg!(target_arch = "aarch64") {
    (Address(1 << 30), Bytes::MAX)
} else {
    (Address(0), Bytes::mib(2816))
};

pub fn unusable(path: &Path, cause: impl Display) -> anyhow::Error {
    failure(
        format!("cannot read {}: {cause}", path.display()),
        "see docs/research/simulator.md for the format",
    )
}

pub fn open(path: &Path) -> Result<File> {
    File::open(path).map_err(|error| {
        failure(
            format!("cannot read {}: {error}", path.display()),
            "check the path and its permissions",
        )
    })
}

pub fn load(path: &Path) -> Result<PageMap> {
    PageMap::read(open(path)?).map_err(|error| unusable(path, error))
}

/// For a first stage, which is useless without the addresses that it leads to.
pub fn load_with_frames(path: &Path) -> Result<PageMap> {
    let map = load(path)?;
    match map.runs().iter().find(|run| run.frame.is_none()) {
        Some(run) => Err(unusable(
            path,
            format!("the line for {} has no frame, which the second stage needs", run.range),
        )),
        None => Ok(map),
    }
}

/// The size of a mapping's huge pages, and where they are. Before Linux 6.7, that is all of a
/// mapping that has any.
fn huge_parts(process: &Process, mapping: &Mapping, pages: PageSizes) -> (Bytes, Vec<Range>) {
    let size = if mapping.hugetlb > Bytes::ZERO { mapping.kernel_page } else { pages.huge };
    let mut huge = Vec::new();
    let scanned =
        process.resident_runs(mapping.range, |run, is_huge| huge.extend(is_huge.then_some(run)));
    if scanned.is_err() && mapping.huge + mapping.hugetlb > Bytes::ZERO {
        huge.push(mapping.range);
    }
    (size, Range::merge(huge))
}

/// Only those, and without frames, which any user may see.
pub fn huge_pages(process: &Process, mappings: &[Mapping], pages: PageSizes) -> PageMap {
    let runs = mappings.iter().flat_map(|mapping| {
        let (size, parts) = huge_parts(process, mapping, pages);
        parts.into_iter().map(move |part| Run { range: part.inner(size), size, frame: None })
    });
    PageMap::new(runs.filter(|run| !run.range.is_empty()).collect())
}

fn add_runs(
    process: &Process,
    mapping: &Mapping,
    pages: PageSizes,
    runs: &mut Vec<Run>,
) -> Option<()> {
    let (size, huge) = huge_parts(process, mapping, pages);
    process.contiguous_runs(mapping.range, pages.base, |range, frame| {
        let mut done = range.start;
        let mut add = |end: Address, size| {
            let frame = Some(frame + done.since(range.start));
            runs.extend((done < end).then_some(Run { range: Range::new(done, end), size, frame }));
            done = end;
        };
        let aligned = frame.0 % size.0 == range.start.0 % size.0;
        let parts = range
            .overlapping(&huge, |&part| part)
            .iter()
            .map(|&part| part.intersect(range).inner(size));
        for part in parts.filter(|part| aligned && !part.is_empty()) {
            add(part.start, pages.base);
            add(part.end, size);
        }
        add(range.end, pages.base);
    })
}

pub fn of_process(process: &Process, mappings: &[Mapping], pages: PageSizes) -> Result<PageMap> {
    let mut runs = Vec::new();
    mappings
        .iter()
        .try_for_each(|mapping| add_runs(process, mapping, pages, &mut runs))
        .ok_or_else(|| {
            failure(
                "the kernel gives frame numbers only to root, and only while the process lives",
                "run this with sudo",
            )
        })?;
    Ok(PageMap::new(runs))
}

/// The guest's RAM is taken to be the VMM's mapping with the most resident memory.
pub fn through_vmm(
    vmm: &Process,
    mappings: &[Mapping],
    pages: PageSizes,
    path: &Path,
    options: &cli::Show,
) -> Result<PageMap> {
    let guest = load_with_frames(path)?;
    let ram = mappings.iter().max_by_key(|mapping| mapping.resident + mapping.hugetlb);
    let own = of_process(vmm, ram.map_or(&[], std::slice::from_ref), pages)?;
    let ram = ram.map(|mapping| mapping.range).unwrap_or_default();
    if options.low_ram.is_none() && ram.size() >= QEMU_RAM.1 {
        return Err(failure(
            format!("a guest's {} of RAM may be split around 4 GiB", ram.size()),
            "give --low-ram: the RAM below 4 GiB, as in the guest's /proc/iomem",
        ));
    }
    let low = Range::at(ram.start, options.low_ram.map_or(ram.size(), |low| low.min(ram.size())));
    let banks =
        [(low, options.ram_start.unwrap_or(QEMU_RAM.0)), (Range::new(low.end, ram.end), FOUR_GIB)];
    let shifted = banks.into_iter().flat_map(|(bank, base)| {
        let runs = own.overlapping(bank).iter().flat_map(move |run| run.cut(bank));
        runs.map(move |run| Run {
            range: Range::at(base + run.range.start.since(bank.start), run.range.size()),
            ..run
        })
    });
    let whole = guest.through(&PageMap::new(shifted.collect()));
    let [found, all] =
        [&whole, &guest].map(|map| map.runs().iter().map(|run| run.range.size()).sum::<Bytes>());
    if found.share_of(all) < 0.9 {
        return Err(failure(
            format!(
                "only {found} of the {all} in {} is resident in the guest's RAM, taken to be {ram}",
                path.display()
            ),
            "check the pid, --ram-start and --low-ram, and save the page map while the process runs",
        ));
    }
    Ok(whole)
}
