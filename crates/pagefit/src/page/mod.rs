//! The HTML report: one file, with no script and nothing to fetch.
//!
//! All of it goes through `maud`, which escapes every value.

mod allocations;
mod curve;
mod heat;
pub mod schemes;
mod tables;

use crate::allocations::Row;
use crate::output::text;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use pagefit_engine::MappingReport;
use pagefit_engine::verdict::Verdict;
use pagefit_types::Bytes;
use pagefit_types::histogram::Histogram;
use pagefit_types::plan::Plan;
use pagefit_types::profile::{Profile, Region};
use pagefit_types::text::file_name;
use serde::Deserialize;

/// The parts of a saved summary that the page shows.
#[derive(Deserialize)]
pub struct Tuned {
    seconds: f64,
    added: Bytes,
    processes: Vec<TunedProcess>,
}

impl Tuned {
    /// Whether the profile names its programs, and none of them was tuned.
    pub fn is_foreign_to(&self, profile: &Profile) -> bool {
        let mut named =
            profile.regions.iter().map(|r| file_name(&r.program)).filter(|n| !n.is_empty());
        let was_tuned = |name| self.processes.iter().any(|p| file_name(&p.program) == name);
        named.clone().next().is_some() && !self.processes.is_empty() && !named.any(was_tuned)
    }
}

#[derive(Deserialize)]
struct TunedProcess {
    pid: u32,
    name: String,
    program: String,
    obstacle: Option<String>,
    #[serde(default)]
    mappings: Vec<MappingReport>,
    #[serde(default)]
    files: Vec<MappingReport>,
}

pub struct Page<'a> {
    /// The name of the file that the samples came from.
    pub file: &'a str,
    pub profile: &'a Profile,
    pub counts: &'a Histogram,
    pub verdict: Option<&'a Verdict>,
    pub allocations: &'a [Row],
    pub plan: &'a Plan,
    /// The percentage of these samples that the plan's large pages cover.
    pub covered: f64,
    pub tuned: Option<&'a Tuned>,
}

impl Page<'_> {
    /// The regions that have misses, each with their number, most first.
    fn ranked(&self) -> Vec<(&Region, usize)> {
        let counted = self.profile.regions.iter().map(|r| (r, self.profile.misses_in(r).count()));
        let mut ranked: Vec<_> = counted.filter(|(_, count)| *count > 0).collect();
        ranked.sort_by_key(|(_, count)| std::cmp::Reverse(*count));
        ranked
    }

    fn planned_size(&self) -> Bytes {
        self.plan.large().map(|translation| translation.size).sum()
    }

    fn subject(&self) -> String {
        let program = self.ranked().first().map(|(region, _)| region.process_name().to_owned());
        text(&program.filter(|name| !name.is_empty()).unwrap_or(file_name(self.file).into()))
    }
}

fn process(name: &str, pid: u32) -> String {
    match (text(name), pid) {
        (name, 0) => name,
        (name, pid) => format!("{name} ({pid})"),
    }
}

fn heading(page: &Page) -> Markup {
    let Page { profile, counts, .. } = page;
    let samples = profile.noun();
    let mut facts = vec![(counts.total().to_string(), format!("{samples} sampled"))];
    if let Some(verdict) = page.verdict {
        facts.insert(
            0,
            (format!("{:.1}%", verdict.gain), "of CPU time is what huge pages should save".into()),
        );
        facts.push((verdict.resident.to_string(), "resident".into()));
        let stalled = format!("{:.0}%", verdict.stalled);
        facts.extend(
            (verdict.stalled > 0.0)
                .then_some((stalled, "of the time, it waits for memory in small pages".into())),
        );
    }
    if page.planned_size() > Bytes::ZERO {
        let cover = format!("of large pages cover {:.0}% of the {samples}", page.covered);
        facts.push((page.planned_size().to_string(), cover));
    }
    html! {
        header {
            h1 { "Huge pages for " (page.subject()) }
            p.muted {
                (text(page.file)) ", from " (text(&profile.source))
                @if profile.seconds > 0.0 { (format!(", over {:.1} s", profile.seconds)) }
            }
            @if !profile.command.is_empty() { pre { (text(&profile.command.join(" "))) } }
        }
        @if let Some(verdict) = page.verdict {
            p #verdict.helps[verdict.would_help] {
                strong { (verdict.headline()) ": " }
                (verdict.reason) "."
                @if let Some(fix) = verdict.fix { br; "Fix: " (fix) "." }
            }
        }
        dl.facts { @for (value, label) in facts { div { dt { (value) } dd { (label) } } } }
    }
}

pub fn render(page: &Page) -> String {
    let html = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { "pagefit: " (page.subject()) }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body {
                (heading(page))
                @if page.profile.miss_count() == 0 {
                    p { "There is nothing to draw: no sample fell in memory that pagefit can tune. Record for longer, or while the program is busy." }
                } @else {
                    (allocations::changes(page))
                    section #allocations { h2 { "By allocation" } (allocations::draw(page)) }
                    section #heat { h2 { "Where and when" } (heat::draw(page)) }
                    section #mappings { h2 { "By mapping" } (tables::mappings(page)) }
                    section #functions { h2 { "By function" } (tables::functions(page)) }
                    section #curve { h2 { "What memory buys" } (curve::draw(page)) }
                    section #plan { h2 { "The plan" } (tables::plan(page)) }
                }
                section #outcome { h2 { "The outcome" } (tables::outcome(page)) }
            }
        }
    };
    html.into_string()
}
