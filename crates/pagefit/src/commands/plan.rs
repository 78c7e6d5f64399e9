//! `pagefit plan`

use crate::cli::{self, Format};
use crate::files::{self, Destination, Input};
use crate::output::{self, failure};
use crate::tuner::root;
use anyhow::Result;
use pagefit_core::plan::{Plan, Translation};
use pagefit_core::planner::{self, Request};
use pagefit_core::profile::file_name;
use pagefit_core::{Bytes, Range};
use pagefit_linux::thp::{self, Thp};
use serde::Serialize;
use std::path::Path;

/// The table lists this many ranges.
const LISTED: usize = 20;

#[derive(Serialize)]
struct Report<'a> {
    #[serde(flatten)]
    plan: &'a Plan,
    /// Entries of the input that no process can map.
    skipped: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    checked_coverage: Option<f64>,
}

fn request(options: &cli::Plan) -> Request {
    let mut request = Request::for_tlb(options.tlb.unwrap_or_else(pagefit_linux::cpu::tlb));
    if let Some(sizes) = &options.sizes {
        request.sizes.clone_from(&sizes.0);
    } else if options.tlb.is_none() {
        let pages = Thp::read(root(), thp::base_page()).pages;
        request.sizes = vec![pages.base, pages.huge];
    }
    let cli::Budgets { budget, huge_budget } = options.budgets;
    Request { entries: options.entries, coverage: options.coverage, budget, huge_budget, ..request }
}

fn check(plan: &Plan, path: &Path) -> Result<f64> {
    let coverage = match files::load_samples(path)? {
        Input::Saved(other) => plan.coverage_of(&other),
        Input::Text(import) => {
            let samples = import.content.into_histogram()?;
            let covered: u64 = plan.translations.iter().map(|t| samples.within(t.range())).sum();
            Some(100.0 * covered as f64 / samples.total() as f64)
        }
    };
    coverage.ok_or_else(|| {
        failure(
            format!("cannot check against {}: it holds no misses", path.display()),
            "record a longer run",
        )
    })
}

/// Joins neighbours of one size: (range, size, samples), most samples first.
fn runs(plan: &Plan) -> Vec<(Range, Bytes, u64)> {
    let mut sorted = plan.translations.clone();
    sorted.sort_unstable_by_key(|t| t.start);
    let joined = sorted.chunk_by(|a, b| a.size == b.size && a.range().end == b.start);
    let describe = |run: &[Translation]| {
        (
            Range::at(run[0].start, run[0].size * run.len() as u64),
            run[0].size,
            run.iter().map(|t| t.samples).sum(),
        )
    };
    let mut runs: Vec<(Range, Bytes, u64)> = joined.map(describe).collect();
    runs.sort_by_key(|run| std::cmp::Reverse(run.2));
    runs
}

fn table(Report { plan, checked_coverage, .. }: &Report) -> String {
    let runs = runs(plan);
    let row = |&(range, size, samples): &(Range, Bytes, u64)| {
        let region =
            plan.regions.iter().filter(|r| r.range.overlaps(range)).max_by_key(|r| r.resident);
        let name =
            region.map_or(String::new(), |r| format!("{}: {}", file_name(&r.program), r.name));
        let share = format!("{:.1}%", 100.0 * samples as f64 / plan.samples as f64);
        vec![
            range.to_string(),
            format!("{} x {size}", range.size() / size),
            range.size().to_string(),
            share,
            name,
        ]
    };
    let mut text = output::table(
        &["range", ">translations", ">size", ">samples", "mapping"],
        runs.iter().take(LISTED).map(row),
    );
    if runs.len() > LISTED {
        text += &format!("and {} more ranges; --format json lists them\n", runs.len() - LISTED);
    }
    let count = |size: &Bytes| {
        Some(plan.translations.iter().filter(|t| t.size == *size).count())
            .filter(|&n| n > 0)
            .map(|n| format!("{n} x {size}"))
    };
    let counts: Vec<String> = plan.sizes.iter().rev().filter_map(count).collect();
    let counts = if counts.is_empty() { "no translations".into() } else { counts.join(", ") };
    text +=
        &format!("\n{counts}: {} for {} TLB entries ({})\n", plan.bytes, plan.entries, plan.tlb);
    text += &format!("covers {:.2}% of the {} samples", plan.coverage, plan.samples);
    text.extend(
        plan.expected_coverage
            .map(|share| format!(", and should cover {share:.0}% of unseen misses")),
    );
    text.extend(
        checked_coverage.map(|share| format!("\ncovers {share:.1}% of the other recording")),
    );
    if plan.translations.len() > plan.entries as usize {
        text += "\nthat is more than the TLB holds, but each large page still shortens a miss; --entries caps them";
    }
    text + "\n"
}

pub fn plan(options: cli::Plan) -> Result<()> {
    let (request, name) = (request(&options), options.profile.display());
    let inputs = [options.profile.as_path()].into_iter().chain(options.check.as_deref());
    let destination =
        options.path.as_deref().map(|path| Destination::new(path)?.spares(inputs)).transpose()?;
    let (plan, skipped) = match files::load_samples(&options.profile)? {
        Input::Saved(profile) => (planner::plan_profile(&profile, &request), 0),
        Input::Text(import) => {
            let samples = import.content.into_histogram().map_err(|e| {
                failure(
                    format!("cannot plan from {name}: {e}"),
                    "use the hints as they are, with pagefit apply",
                )
            })?;
            (planner::plan_addresses(&samples, &request), import.skipped)
        }
    };
    if skipped > 0 {
        output::note(&format!("skipped {skipped} kernel or null addresses"));
    }
    let covered: u64 = plan.translations.iter().map(|t| t.samples).sum();
    if plan.samples == 0 {
        output::note(&format!("warning: {name} holds no misses, so no range gets large pages"));
    } else if plan.translations.is_empty() {
        output::note(
            "warning: no range is worth a translation within the budgets, so the plan is empty",
        );
    } else if let Some(wanted) = request.coverage.filter(|wanted| {
        covered < wanted.of(plan.samples)
            && plan.expected_coverage.is_none_or(|share| share < 100.0 * wanted.fraction())
    }) {
        let limit = match (request.entries, request.budget.or(request.huge_budget)) {
            (Some(entries), None) => format!("{entries} entries"),
            _ => "the entries and budgets".into(),
        };
        output::note(&format!(
            "warning: cannot reach {wanted} with {limit}; this plan covers the most it can, {:.2}%",
            plan.coverage
        ));
    }
    let checked_coverage = options.check.as_deref().map(|path| check(&plan, path)).transpose()?;
    let report = Report { plan: &plan, skipped, checked_coverage };
    let text = match if options.output.json { Format::Json } else { options.format } {
        Format::Table => table(&report),
        Format::Json => output::json(&report)?,
        Format::Hints => plan.translations.iter().map(|t| format!("{}\n", t.range())).collect(),
    };
    match destination {
        Some(destination) if options.format == Format::Hints => {
            return destination.save(|out| out.write_all(text.as_bytes()));
        }
        Some(destination) => destination.save_json(&plan)?,
        None => {}
    }
    output::print(&text)
}
