//! `pagefit attach --undo`

use crate::cli;
use crate::journal::{Journal, Journals};
use crate::output::{self, VERSION, failure};
use crate::tuner::{Changer, Throttle, root};
use anyhow::Result;
use pagefit_core::journal::Entry;
use pagefit_core::policy::Advice;
use pagefit_core::{Address, Bytes, Range};
use pagefit_linux::backend::Batch;
use pagefit_linux::remote::{self, RemoteError};
use pagefit_linux::{Capabilities, Process, process};
use serde::Serialize;
use std::time::{Duration, Instant};

/// It gives up after this long without a thread that can make the changes.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Default, Serialize)]
struct Report {
    version: u32,
    /// Read back from the kernel.
    split: Bytes,
    /// What was in small pages again already, or has been freed or moved.
    gone: Bytes,
    /// The mappings whose advice was turned round.
    readvised: Bytes,
    /// What stays huge, by reason.
    forked: Bytes,
    pinned: Bytes,
    shared: Bytes,
}

/// Makes a change for each item, at the throttle's pace.
fn paced<T: Copy>(
    mut items: &[T],
    changer: &mut Changer,
    throttle: &mut Throttle,
    change: impl Fn(&mut Batch, T) -> Result<bool, RemoteError>,
) -> Result<(), RemoteError> {
    let mut progress = changer.now();
    while !items.is_empty() && changer.process.is_current() {
        std::thread::sleep(throttle.next.saturating_sub(changer.now()));
        changer.backend.threads.refresh(&changer.process);
        let (began, timer, left) = (changer.now(), Instant::now(), items.len());
        let (mut batch, mut result) = (changer.backend.batch(&changer.process), Ok(true));
        while let [first, rest @ ..] = items
            && result.is_ok()
            && (items.len() == left || timer.elapsed() < throttle.limit)
        {
            result = change(&mut batch, *first);
            items = if result.is_ok() { rest } else { items };
        }
        drop(batch);
        match result {
            _ if items.len() < left => {
                progress = changer.now();
                throttle.done(began, progress);
            }
            Err(RemoteError::NotNow) if began < progress + PATIENCE => {
                throttle.next = began + throttle.limit
            }
            _ => _ = result?,
        }
    }
    Ok(())
}

fn huge_in(process: &Process) -> Bytes {
    process.detailed_mappings().unwrap_or_default().iter().map(|mapping| mapping.huge).sum()
}

/// The kernel has no call that removes advice, so the opposite is given where ours still stands.
fn opposites(entries: &[Entry], process: &Process) -> Vec<(Range, Advice)> {
    let advised = |entry: &Entry| matches!(entry, Entry::Advised(..));
    let mappings = entries.iter().any(advised).then(|| process.detailed_mappings().ok()).flatten();
    let opposite = |range: Range, now: Advice| {
        let is_ours = |entry: &Entry| matches!(*entry, Entry::Advised(ours, given) if given == now && ours.overlaps(range));
        entries
            .iter()
            .any(is_ours)
            .then_some((range, if now == Advice::Large { Advice::Small } else { Advice::Large }))
    };
    mappings.into_iter().flatten().filter_map(|m| opposite(m.range, m.advice?)).collect()
}

/// Returns the blocks that stay huge.
fn split(
    mut blocks: Vec<Address>,
    changer: &mut Changer,
    capabilities: &Capabilities,
    throttle: &mut Throttle,
    report: &mut Report,
) -> Result<Vec<Address>, RemoteError> {
    let (pages, exact, all) = (capabilities.thp.pages, capabilities.pagemap_scan, blocks.len());
    // Before Linux 6.7 a scan does not say which blocks are huge, and only smaps' total does.
    let may_be_huge = |changer: &Changer, at: Address| {
        changer.space.block(at).is_some_and(|b| b.huge || !exact && b.resident == pages.huge)
    };
    let is_forked = |process: &Process, at: Address| {
        process.fill(at, pages).is_ok_and(|f| f.borrowed > Bytes::ZERO)
    };
    changer.scan()?;
    blocks.retain(|&at| may_be_huge(changer, at));
    let (before, tried) = ((!exact).then(|| huge_in(&changer.process)), blocks.len());
    paced(&blocks, changer, throttle, |batch, at| batch.split(Range::at(at, pages.base)))?;
    changer.scan()?;
    blocks.retain(|&at| may_be_huge(changer, at) && (exact || is_forked(&changer.process, at)));
    let most = pages.huge * (tried - blocks.len()) as u64;
    let split =
        before.map_or(most, |before| before.saturating_sub(huge_in(&changer.process)).min(most));
    report.split += split;
    report.gone += (pages.huge * (all - blocks.len()) as u64).saturating_sub(split);
    for &at in &blocks {
        *if is_forked(&changer.process, at) { &mut report.forked } else { &mut report.pinned } +=
            pages.huge;
    }
    Ok(blocks)
}

fn take_back(
    mut changer: Changer,
    journal: &Journal,
    capabilities: &Capabilities,
    throttle: &mut Throttle,
    report: &mut Report,
) -> Result<(), RemoteError> {
    let entries = journal.entries();
    let collapsed = |entry: &Entry| if let Entry::Collapsed(at) = *entry { Some(at) } else { None };
    let shared = entries.iter().filter(|entry| matches!(entry, Entry::Shared { .. }));
    report.shared += capabilities.thp.pages.huge * shared.count() as u64;
    let stay = split(
        entries.iter().filter_map(collapsed).collect(),
        &mut changer,
        capabilities,
        throttle,
        report,
    )?;
    _ = journal.retain(|entry| collapsed(entry).is_none_or(|at| stay.binary_search(&at).is_ok()));
    let opposites = opposites(&entries, &changer.process);
    paced(&opposites, &mut changer, throttle, |batch, (range, advice)| {
        batch.advise(range, advice)
    })?;
    report.readvised += opposites.iter().map(|(range, _)| range.size()).sum();
    _ = journal.retain(|entry| !matches!(entry, Entry::Advised(..)));
    Ok(())
}

fn describe(report: &Report, capabilities: &Capabilities) -> String {
    let if_split = |holds: bool| if holds { report.split } else { Bytes::ZERO };
    let lines = [
        (report.gone, "was in small pages again already, or has been freed or moved"),
        (
            report.forked,
            "stays huge while a forked process shares it; undo again when that has ended",
        ),
        (report.pinned, "stays huge: it is locked in memory, or pinned by a device"),
        (
            report.shared,
            "of shared memory stays huge until it is removed: the kernel splits no page that several processes map",
        ),
        (
            report.readvised,
            "of mappings got the opposite of pagefit's advice: the kernel cannot remove advice",
        ),
        (
            if_split(!capabilities.split_frees),
            "keeps the memory that was added to it: only Linux 6.12 and later free that",
        ),
        (
            if_split(capabilities.thp.is_always()),
            "may be made huge again by the kernel itself: huge pages are set to always",
        ),
    ];
    let listed = lines.iter().filter(|line| line.0 > Bytes::ZERO);
    listed.map(|(size, why)| format!("  {size} {why}\n")).collect()
}

pub fn undo(options: cli::Attach) -> Result<()> {
    remote::prepare();
    let (pid, start) = (options.pid, Instant::now());
    let (top, journals) = (super::open(pid)?, Journals::open()?);
    let capabilities = Capabilities::probe(root());
    let (mut report, mut found) = (Report { version: VERSION, ..Report::default() }, false);
    let mut throttle = Throttle::new(options.stall_limit);
    // The named process stays locked, so that no attach begins meanwhile.
    let lock = journals.take_or_explain(&top.folder)?;
    let below = process::descendants(root(), pid).into_iter().flat_map(Process::open);
    for process in std::iter::once(top).chain(below) {
        let member = process.pid();
        let has_own =
            member != pid && journals.path(&process.folder).is_some_and(|path| path.exists());
        let own = has_own.then(|| journals.take_or_explain(&process.folder)).transpose()?;
        let Some(journal) =
            own.as_ref().or((member == pid).then_some(&lock)).filter(|j| !j.entries().is_empty())
        else {
            continue;
        };
        found = true;
        super::attach::check_access(&process, &capabilities)?;
        let (folder, changer) =
            (process.folder.try_clone()?, Changer::new(process, &capabilities, false, start));
        let failed = take_back(changer, journal, &capabilities, &mut throttle, &mut report).err();
        if let Some(error) = failed.filter(|_| folder.stat().is_some_and(|stat| stat.state != 'Z'))
        {
            return Err(failure(
                format!("cannot change process {member}: {error}"),
                "undo again, or use sudo",
            ));
        }
    }
    if options.output.json {
        output::print(&output::json(&report)?)
    } else if found {
        let rest = describe(&report, &capabilities);
        output::print(&format!("process {pid}: {} is back in small pages\n{rest}", report.split))
    } else {
        output::print(&format!(
            "process {pid}: nothing to undo. Only your own attach and apply count, not another user's or pagefit run's.\n"
        ))
    }
}
