//! The report's tables.

use super::{Page, process};
use crate::commands::plan::runs;
use crate::output::{extra_memory, text};
use maud::{Markup, html};
use pagefit_engine::full_name;
use pagefit_types::plan::RegionIndex;
use pagefit_types::profile::{Name, ProcessId};
use pagefit_types::text::file_name;
use pagefit_types::{Bytes, Range};

/// A table has at most this many rows.
const LISTED: usize = 20;

/// A header that starts with `>` is that of a column of numbers.
pub fn table(headers: &[&str], rows: impl ExactSizeIterator<Item = Markup>) -> Markup {
    let more = rows.len().saturating_sub(LISTED);
    html! {
        div.scroll { table {
            thead { tr { @for header in headers {
                th.number[header.starts_with('>')] { (header.trim_start_matches('>')) }
            } } }
            tbody { @for row in rows.take(LISTED) { tr { (row) } } }
        } }
        @if more > 0 { p.muted { "and " (more) " more" } }
    }
}

pub fn share(part: f64, whole: f64) -> Markup {
    let percent = 100.0 * part / whole.max(1.0);
    html! { td.share { span { (format!("{percent:.1}%")) } span.bar { span style=(format!("width:{percent:.1}%")) {} } } }
}

/// A size, or a dash where it is not known.
fn known(size: Bytes, is_known: bool) -> Markup {
    html! { td.number { @if is_known { (size) } @else { "–" } } }
}

pub fn mappings(page: &Page) -> Markup {
    let (all, weigh) = (page.profile.miss_count() as f64, page.profile.weigher());
    let rows = page.ranked().into_iter().map(|(region, _)| {
        html! {
            td.name { (text(&region.name.to_string())) @if let Some(reason) = region.barred {
                br; span.muted { "no huge pages: " (reason.describe()) }
            } }
            td.name title=(text(&region.program)) { (process(region.process_name(), region.pid)) }
            td.number title=(region.range) { (region.range.size()) }
            (known(region.resident(), !region.blocks.is_empty()))
            (known(region.huge, !region.blocks.is_empty()))
            (share(page.profile.placed_in(region).map(|(_, sample)| weigh(sample)).sum(), all))
        }
    });
    table(&["mapping", "process", ">size", ">resident", ">already huge", page.profile.noun()], rows)
}

pub fn functions(page: &Page) -> Markup {
    let (profile, mut unknown, weigh) = (page.profile, 0.0, page.profile.weigher());
    let mut counts = Vec::from_iter(profile.functions.iter().map(|function| (0.0, Some(function))));
    for (_, sample) in profile.regions.iter().flat_map(|region| profile.placed_in(region)) {
        *sample.function.map_or(&mut unknown, |index| &mut counts[index as usize].0) +=
            weigh(sample);
    }
    if counts.iter().all(|(count, _)| *count == 0.0) {
        return html! { p.muted { "These samples do not say which code made them." } };
    }
    counts.push((unknown, None));
    counts.retain(|(count, _)| *count > 0.0);
    counts.sort_by(|a, b| b.0.total_cmp(&a.0));
    let nameless =
        counts.iter().take(LISTED).any(|(_, f)| f.is_some_and(|f| f.name.contains("+0x")));
    let rows = counts.iter().map(|&(count, function)| {
        let (name, file) = function.map_or(("unknown", ""), |f| (&f.name, &f.file));
        html! {
            td.name { code { (text(name)) } }
            td.name title=(text(file)) { @if file != name { (text(file_name(file))) } }
            (share(count, profile.miss_count() as f64))
        }
    });
    html! {
        (table(&["function", "file", profile.noun()], rows))
        @if nameless {
            p.muted { "An offset stands where no symbol was found. Install the file's debug symbols, and record again." }
        }
    }
}

pub fn plan(page: &Page) -> Markup {
    let (plan, noun) = (page.plan, page.profile.noun());
    let runs = runs(plan);
    let rows = runs.iter().map(|&(range, size, samples)| {
        html! {
            td { code { (range) } }
            td.name { @if let Some(region) = plan.region_at(range) { (text(&region.name.to_string())) } }
            td.number { (range.size() / size) " × " (size) }
            td.number { (range.size()) }
            (share(samples as f64, plan.samples as f64))
        }
    });
    html! {
        @if plan.translations.is_empty() {
            p { "No range is worth a huge page within the budgets." }
        } @else {
            p {
                (plan.translations.len()) " pages, " (plan.bytes) " in all, for a TLB of "
                (plan.entries) " entries (" (text(&plan.tlb)) "). The large ones cover "
                (format!("{:.1}%", page.covered)) " of these " (noun) "."
                @if let Some(expected) = plan.expected_coverage {
                    (format!(" The whole plan should cover {expected:.0}% of those not sampled."))
                }
            }
            (table(&["range", "mapping", ">pages", ">size", noun], rows))
        }
    }
}

/// How much of a tuned mapping the plan asked large pages for.
fn planned(page: &Page, program: &str, pid: u32, name: &Name, range: Range) -> Bytes {
    let hot = if page
        .plan
        .is_for(ProcessId { pid, program, instance: None }, |own| own.overlaps(range))
    {
        page.plan.large().map(|translation| translation.range()).collect()
    } else {
        RegionIndex::of(page.plan)
            .find(program, name, range.size())
            .map(|region| region.hot_in(range))
            .unwrap_or_default()
    };
    hot.iter().map(|part: &Range| part.intersect(range).size()).sum()
}

pub fn outcome(page: &Page) -> Markup {
    let Some(tuned) = page.tuned else {
        return html! { p.muted {
            "Nothing has been applied. Save a summary with " code { "pagefit run --summary FILE" } " or "
            code { "pagefit attach PID --summary FILE" } ", and give it to "
            code { "pagefit report --summary FILE" } " to see what the kernel did with the plan."
        } };
    };
    let mut mappings: Vec<_> = tuned
        .processes
        .iter()
        .flat_map(|p| p.mappings.iter().chain(&p.files).map(move |m| (p, m)))
        .collect();
    mappings.sort_by_key(|(_, mapping)| std::cmp::Reverse(mapping.resident));
    let huge: Bytes = mappings.iter().map(|(_, mapping)| mapping.huge).sum();
    let rows = mappings.iter().map(|(owner, mapping)| {
        html! {
            td.name { (text(&mapping.name.to_string())) }
            td.name { (process(full_name(&owner.name, &owner.program), owner.pid)) }
            td.number { (mapping.resident) }
            td.number { (planned(page, &owner.program, owner.pid, &mapping.name, mapping.range)) }
            td.number { (mapping.huge) }
            td.name {
                @for (reason, size) in &mapping.left_small { div { (size) ": " (reason.describe()) } }
                @if let Some(reason) = mapping.barred { div { (reason.describe()) } }
            }
        }
    });
    html! {
        p { "Read back from the kernel: " (huge) " on huge pages, " (extra_memory(tuned.added)) ", in "
            (format!("{:.1} s", tuned.seconds)) " of tuning." }
        @for owner in tuned.processes.iter().take(LISTED) { @if let Some(obstacle) = &owner.obstacle {
            p { (process(full_name(&owner.name, &owner.program), owner.pid)) " was not tuned: " (text(obstacle)) "." }
        } }
        @if !mappings.is_empty() {
            (table(&["mapping", "process", ">resident", ">planned", ">huge", "left in small pages"], rows))
        }
    }
}
