//! `pagefit show`

use crate::cli;
use crate::files::Destination;
use crate::output::{self, VERSION, failure};
use crate::page_maps;
use anyhow::Result;
use pagefit_linux::maps::Mapping;
use pagefit_linux::root;
use pagefit_linux::thp::{self, Thp};
use pagefit_linux::waste::{Estimator, SAMPLES};
use pagefit_linux::{Pid, Process};
use pagefit_sim::Contiguity;
use pagefit_types::memory::Advice;
use pagefit_types::{Address, Bytes, GROUP, PageSizes, Range};
use schemars::JsonSchema;
use serde::Serialize;
use std::collections::BTreeMap;

/// The table lists at most this many mappings, of at least this size.
const LISTED: (usize, Bytes) = (40, Bytes::mib(1));

#[derive(Serialize, JsonSchema)]
struct Row {
    start: Address,
    end: Address,
    name: String,
    resident: Bytes,
    /// An estimate. Null if its memory may not be read.
    wasted: Option<Bytes>,
    /// The resident memory by page size.
    sizes: BTreeMap<u64, Bytes>,
    /// `huge` or `small`, if `madvise` has asked for either.
    advice: Option<&'static str>,
    /// Only root may see it.
    contiguity: Option<Contiguity>,
}

#[derive(Serialize, JsonSchema)]
pub struct Report {
    version: u32,
    pid: Pid,
    program: String,
    resident: Bytes,
    huge: Bytes,
    wasted: Option<Bytes>,
    /// Of all its mappings together.
    contiguity: Option<Contiguity>,
    /// With `--guest-pages`, of that process of its guest, through both stages.
    #[serde(skip_serializing_if = "Option::is_none")]
    guest: Option<Contiguity>,
    mappings: Vec<Row>,
}

/// Also adds the runs' sizes to `all`.
fn contiguity(
    process: &Process,
    range: Range,
    page: Bytes,
    all: &mut Vec<Bytes>,
) -> Option<Contiguity> {
    let mut sizes = Vec::new();
    process.contiguous_runs(range, page, |run, _| sizes.push(run.size()))?;
    all.extend(&sizes);
    Some(Contiguity::of(sizes))
}

fn row(process: &Process, mapping: Mapping, pages: PageSizes, runs: &mut Vec<Bytes>) -> Row {
    let sizes = [
        (pages.base, mapping.resident.saturating_sub(mapping.huge + mapping.folded_small)),
        (pages.base * GROUP, mapping.folded_small),
        (pages.huge, mapping.huge.saturating_sub(mapping.folded_huge)),
        (pages.huge * GROUP, mapping.folded_huge),
        (mapping.kernel_page, mapping.hugetlb),
    ];
    Row {
        start: mapping.range.start,
        end: mapping.range.end,
        resident: mapping.resident + mapping.hugetlb,
        wasted: None,
        sizes: sizes
            .into_iter()
            .filter(|s| s.1 > Bytes::ZERO)
            .map(|(size, bytes)| (size.0, bytes))
            .collect(),
        advice: mapping.advice.map(|advice| if advice == Advice::Large { "huge" } else { "small" }),
        contiguity: contiguity(process, mapping.range, pages.base, runs),
        name: mapping.name,
    }
}

fn table(report: &Report) -> String {
    let mut listed: Vec<&Row> =
        report.mappings.iter().filter(|row| row.resident >= LISTED.1).collect();
    listed.sort_by_key(|row| std::cmp::Reverse(row.resident));
    listed.truncate(LISTED.0);
    let cells = |row: &&Row| {
        let sizes: Vec<String> = row
            .sizes
            .iter()
            .rev()
            .map(|(&size, bytes)| {
                format!("{:.0}% {}", 100.0 * bytes.share_of(row.resident), Bytes(size))
            })
            .collect();
        let contiguity = row.contiguity.as_ref().map_or("-".into(), |c| {
            format!("{}, up to {}; 99% in {}", c.runs, c.largest, c.for_99)
        });
        let name = if row.name.is_empty() { "anonymous" } else { &row.name };
        let advice = row.advice.map(|advice| format!(" (advised {advice})")).unwrap_or_default();
        vec![
            Range::new(row.start, row.end).to_string(),
            row.resident.to_string(),
            row.wasted.map_or("?".into(), |size| size.to_string()),
            sizes.join(", "),
            contiguity,
            format!("{name}{advice}"),
        ]
    };
    let mut text = format!(
        "{} ({}): {} resident, {} in huge pages{}\n",
        output::text(&report.program),
        report.pid,
        report.resident,
        report.huge,
        report
            .wasted
            .filter(|&size| size > Bytes::ZERO)
            .map(|size| format!(", about {size} wasted by huge pages"))
            .unwrap_or_default()
    );
    if !listed.is_empty() {
        text += &output::table(
            &["range", ">resident", ">wasted", "pages", "contiguous runs", "mapping"],
            listed.iter().map(cells),
        );
    }
    if listed.len() < report.mappings.len() {
        text += &format!(
            "{} smaller mappings are listed by --json\n",
            report.mappings.len() - listed.len()
        );
    }
    text.extend(report.contiguity.map(|found| format!("{found}\n")));
    text.extend(
        report.guest.map(|found| format!("its guest's process, in both stages: {found}\n")),
    );
    if listed.iter().any(|row| row.contiguity.is_none()) {
        text += "contiguity needs root, since the kernel hides frame numbers from others\n";
    }
    text
}

pub fn show(options: cli::Show) -> Result<()> {
    let (process, thp) = (super::open(options.pid)?, Thp::read(root(), thp::base_page()));
    let pages = thp.pages;
    let mut mappings = process.detailed_mappings().unwrap_or_default();
    if mappings.is_empty() {
        return Err(failure(
            format!("process {} has no memory: it has ended, or is a kernel thread", options.pid),
            "give the pid of a running program",
        ));
    }
    mappings.retain(|m| m.resident + m.hugetlb > Bytes::ZERO);
    if let Some(path) = &options.pages {
        let destination = Destination::new(path)?.spares(options.guest_pages.as_deref())?;
        let map = page_maps::of_process(&process, &mappings, pages)?;
        destination.save(|out| write!(out, "{map}"))?;
    }
    let through = |path| page_maps::through_vmm(&process, &mappings, pages, path, &options);
    let guest = options.guest_pages.as_deref().map(through).transpose()?;
    // More samples than for a total, since they are divided among the mappings.
    let wasted = Estimator::new(&thp).mappings(&process, &mappings, 4 * SAMPLES);
    let mut runs = Vec::new();
    let mut report = Report {
        version: VERSION,
        pid: options.pid,
        program: process.dir.program().unwrap_or_default(),
        resident: mappings.iter().map(|m| m.resident + m.hugetlb).sum(),
        huge: mappings.iter().map(|m| m.huge + m.hugetlb).sum(),
        wasted: wasted.as_ref().map(|all| all.iter().map(|waste| waste.total()).sum()),
        contiguity: None,
        guest: guest.and_then(|map| map.contiguity()),
        mappings: mappings.into_iter().map(|m| row(&process, m, pages, &mut runs)).collect(),
    };
    report
        .mappings
        .iter_mut()
        .zip(wasted.into_iter().flatten())
        .for_each(|(row, waste)| row.wasted = Some(waste.total()));
    report.contiguity = (!runs.is_empty()).then(|| Contiguity::of(runs));
    output::print(&if options.output.json { output::json(&report)? } else { table(&report) })
}
