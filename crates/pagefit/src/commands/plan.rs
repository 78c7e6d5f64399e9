//! `pagefit plan`

use crate::cli::{self, Budgets, Format};
use crate::files::Destination;
use crate::output::{self, failure};
use crate::samples::Samples;
use crate::tlbs;
use anyhow::Result;
use pagefit_linux::coalesce::{Coalescing, Switch};
use pagefit_linux::root;
use pagefit_linux::thp::{self, Thp};
use pagefit_planner::Request;
use pagefit_types::code::{CodePlan, Threshold};
use pagefit_types::plan::{Plan, Translation};
use pagefit_types::text::file_name;
use pagefit_types::{Bytes, Range, Tlb};
use schemars::JsonSchema;
use serde::Serialize;
use std::collections::BTreeMap;
use std::path::Path;

/// The table lists this many ranges.
const LISTED: usize = 20;

#[derive(Serialize, JsonSchema)]
pub struct Report<'a> {
    #[serde(flatten)]
    plan: &'a Plan,
    /// The entries of the input that no process can map. A saved plan has neither this field nor the next.
    skipped: u64,
    /// With `--check`, the percentage of that recording's misses that the plan covers.
    #[serde(skip_serializing_if = "Option::is_none")]
    checked_coverage: Option<f64>,
}

/// A request for a preset and its sizes, or else for this machine.
pub fn request(tlb: Option<Tlb>, Budgets { budget, huge_budget }: Budgets) -> Request {
    let mut request = Request::for_tlb(tlb.unwrap_or_else(pagefit_linux::cpu::tlb));
    if tlb.is_none() {
        let pages = Thp::read(root(), thp::base_page()).pages;
        request.sizes = match Coalescing::read(root()).filter(|c| c.switch() != Switch::Never) {
            Some(_) => pages.with_groups().to_vec(),
            None => vec![pages.base, pages.huge],
        };
    }
    Request { budget, huge_budget, ..request }
}

fn check(plan: &Plan, path: &Path) -> Result<f64> {
    let coverage = Samples::load(path, None)?.coverage_by(plan);
    coverage.ok_or_else(|| {
        failure(
            format!("cannot check against {}: it holds no misses", path.display()),
            "record a longer run",
        )
    })
}

/// Joins neighbours of one size: (range, size, samples), most samples first.
pub fn runs(plan: &Plan) -> Vec<(Range, Bytes, u64)> {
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

fn table(Report { plan, checked_coverage, .. }: &Report, are_ranks: bool) -> String {
    let runs = runs(plan);
    let row = |&(range, size, samples): &(Range, Bytes, u64)| {
        let region = plan.region_at(range);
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
        &["range", ">pages", ">size", ">samples", "mapping"],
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
    let counts = if counts.is_empty() { "no pages".into() } else { counts.join(", ") };
    text +=
        &format!("\n{counts}: {} for {} TLB entries ({})\n", plan.bytes, plan.entries, plan.tlb);
    if are_ranks {
        text += "hints have no counts, so the shares only follow their order and sizes";
    } else {
        text += &format!("covers {:.2}% of the {} samples", plan.coverage, plan.samples);
        text.extend(
            plan.expected_coverage
                .map(|share| format!(", and should cover {share:.0}% of unseen misses")),
        );
    }
    text.extend(
        checked_coverage.map(|share| format!("\ncovers {share:.1}% of the other recording")),
    );
    if plan.translations.len() > plan.entries as usize {
        text += "\nthat is more than the TLB holds, but each large page still shortens a miss; --entries caps them";
    }
    text + "\n" + &plan.code.as_ref().map(code_table).unwrap_or_default()
}

/// A row for each file, if any code is planned.
fn code_table(CodePlan { threshold, samples, regions }: &CodePlan) -> String {
    let mut files: BTreeMap<&str, (usize, u64)> = BTreeMap::new();
    for region in regions {
        let file = files.entry(&region.path).or_default();
        *file = (file.0 + 1, file.1 + region.samples);
    }
    let rows = files.into_iter().map(|(path, (count, own))| {
        let share = format!("{:.1}%", 100.0 * own as f64 / *samples as f64);
        vec![count.to_string(), share, path.into()]
    });
    let table = output::table(&[">huge pages", ">instructions", "code"], rows);
    let text = format!(
        "\n{table}of {samples} instruction samples, at a threshold of {threshold} clusters\n"
    );
    if regions.is_empty() { String::new() } else { text }
}

pub fn plan(options: cli::Plan) -> Result<()> {
    let tlb = options.tlb.as_deref().map(tlbs::for_planning).transpose()?;
    let (mut request, name) = (request(tlb, options.budgets), options.input.profile.display());
    (request.entries, request.coverage) = (options.entries, options.coverage);
    request.code_threshold = options.code.code_threshold;
    request.sizes = options.sizes.map_or(request.sizes, |sizes| sizes.0);
    let inputs = [options.input.profile.as_path()].into_iter().chain(options.check.as_deref());
    let inputs = inputs.chain(options.tlb.as_deref());
    let destination =
        options.path.as_deref().map(|path| Destination::new(path)?.spares(inputs)).transpose()?;
    let samples = Samples::load(&options.input.profile, options.input.pid)?;
    let (plan, skipped, are_ranks) = (samples.plan(&request), samples.skipped, samples.are_ranks);
    let barred = samples.mostly_barred();
    drop(samples);
    if request.code_threshold.is_some_and(|threshold| threshold != Threshold::OFF)
        && plan.code.iter().all(|code| code.regions.is_empty())
    {
        output::note("warning: no code reaches --code-threshold within the budgets");
    }
    let covered: u64 = plan.translations.iter().map(|t| t.samples).sum();
    if plan.samples == 0 {
        output::note(&format!("warning: {name} holds no misses, so no data gets large pages"));
    } else if let Some(reason) = barred.filter(|_| plan.large().next().is_none()) {
        output::note(&format!(
            "warning: most misses fall where no large page can go: {}",
            reason.describe()
        ));
    } else if plan.translations.is_empty() && plan.code.iter().all(|c| c.regions.is_empty()) {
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
        Format::Table => table(&report, are_ranks),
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
