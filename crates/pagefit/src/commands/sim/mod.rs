//! `pagefit sim`

mod study;
mod tracing;

use crate::files::Destination;
use crate::output::{self, VERSION, failure};
use crate::page::schemes;
use crate::page_maps::{self, open, unusable};
use crate::{cli, tlbs};
use anyhow::Result;
use pagefit_linux::thp;
use pagefit_sim::{
    Counts, Event, Geometry, Model, PageMap, Placement, Predictions, Promoted, Report, Touches,
    TraceError,
};
use pagefit_types::histogram::{Histogram, HistogramBuilder};
use pagefit_types::{Address, Bytes, Percent, Range};
use schemars::JsonSchema;
use serde::Serialize;
use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use study::{Layout, Outcome, Step};

#[derive(Serialize, JsonSchema)]
pub struct Versioned<'a> {
    version: u32,
    /// The flags that the result depends on.
    setting: &'a str,
    #[serde(flatten)]
    report: &'a Report,
    /// The code that `--code` made huge.
    #[serde(skip_serializing_if = "Option::is_none")]
    promoted: Option<Promoted>,
    /// What `--plan` changes.
    #[serde(skip_serializing_if = "Option::is_none")]
    planned: Option<&'a Outcome>,
}

/// The flags that a result depends on, so that saved ones can be told apart.
fn setting(options: &cli::Sim) -> String {
    let placement = options.placement.as_ref().and_then(clap::ValueEnum::to_possible_value);
    let parts = [
        Some(format!("TLB {}", output::text(&options.tlb.to_string_lossy()))),
        (options.scale > 1).then(|| format!("scaled by {}", options.scale)),
        options.page_size.map(|size| format!("all pages of {size}")),
        placement.map(|policy| format!("{} placement", policy.get_name())),
        options.migrated.map(|size| format!("{size} migrated")),
        options.code_threshold.map(|threshold| format!("code threshold {threshold}")),
        options.pad.then(|| "padded".into()),
        options.host_pages.as_ref().map(|_| "nested".into()),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

fn check_placement(options: &cli::Sim) -> Result<()> {
    use cli::Placement::{Eager, Ideal, Ranger};
    if options.free.is_some() && !matches!(options.placement, Some(Ideal | Eager)) {
        Err(failure("only the ideal and eager placements use --free", "leave it out"))
    } else if options.migrated.is_some() && !matches!(options.placement, Some(Ranger)) {
        Err(failure("only the ranger placement uses --migrated", "leave it out"))
    } else {
        Ok(())
    }
}

fn check_sizes(geometry: &Geometry, map: &PageMap) -> Result<()> {
    let base = Bytes(1 << geometry.base_shift());
    match map.runs().iter().find(|run| run.size < base) {
        Some(run) => Err(failure(
            format!("the pages are as small as {}, and this TLB's smallest is {base}", run.size),
            "choose another --tlb, or give a larger --page-size",
        )),
        None => Ok(()),
    }
}

fn ranges(path: Option<&Path>) -> Result<Vec<Range>> {
    let read = |path| pagefit_sim::read_ranges(open(path)?).map_err(|error| unusable(path, error));
    Ok(path.map(read).transpose()?.unwrap_or_default())
}

fn page_map(options: &cli::Sim, traced: Option<PageMap>, free: Vec<Range>) -> Result<PageMap> {
    let map = match (options.page_size, &options.pages, &options.host_pages) {
        (Some(size), ..) => return Ok(PageMap::uniform(size)),
        (_, Some(path), Some(_)) => page_maps::load_with_frames(path)?,
        (_, Some(path), None) => page_maps::load(path)?,
        (_, None, _) => traced.expect("the parser asks for a layout"),
    };
    let room: Bytes = free.iter().map(|range| range.size()).sum();
    let placement = match options.placement {
        None => return Ok(map),
        Some(cli::Placement::Ideal) => Placement::Ideal(free),
        Some(cli::Placement::Eager) => Placement::Eager(free),
        Some(cli::Placement::Ingens) => Placement::Ingens,
        Some(cli::Placement::Ranger) => Placement::Ranger(options.migrated.unwrap_or(Bytes::MAX)),
    };
    pagefit_sim::place(&map, &placement).ok_or_else(|| {
        let needed: Bytes = map.stretches().into_iter().map(Range::size).sum();
        let cause = format!("{room} of free memory cannot hold the program's {needed}");
        failure(cause, "list the free ranges as they were before the program started")
    })
}

/// With the first stage's answer for an address that only the second lacks.
fn describe_gap(map: &PageMap, at: Address) -> String {
    let run = map.overlapping(Range::at(at, Bytes(1))).first();
    match run.and_then(|run| Some(run.frame? + at.since(run.range.start))) {
        Some(physical) => format!("{at}, whose guest-physical {physical} is not in --host-pages"),
        None => at.to_string(),
    }
}

fn check_match(counts: &Counts, map: &PageMap, tolerance: Percent) -> Result<()> {
    let (unmapped, mapped) = (counts.unmapped, counts.accesses + counts.fetches);
    let all = unmapped + mapped;
    match counts.first_unmapped {
        Some(first) if mapped == 0 || unmapped as f64 > tolerance.fraction() * all as f64 => {
            let or = if mapped > 0 { ", or raise --tolerate" } else { "" };
            Err(failure(
                format!(
                    "the page tables do not map {unmapped} of the trace's {all} events; the first is number {}, at {}",
                    first.event,
                    describe_gap(map, first.address)
                ),
                format!("take both from one run of one process{or}"),
            ))
        }
        _ if counts.accesses == 0 => {
            Err(failure("the trace has no data access", "record a longer one"))
        }
        _ => Ok(()),
    }
}

fn unreadable(path: &Path, error: TraceError) -> anyhow::Error {
    let fix = match error {
        TraceError::Forked(_) => "record it with valgrind --child-silent-after-fork=yes",
        TraceError::Truncated(_) => {
            "record it to its end, from a program that does not exec; to use a part of lackey's output, remove its == lines"
        }
        _ => return unusable(path, error),
    };
    failure(format!("cannot read {}: {error}", path.display()), fix)
}

fn check_rereading(options: &cli::Sim, trace: &Path) -> Result<()> {
    let flags = [
        ("--code", options.code.is_some()),
        ("--plan", options.plan.is_some()),
        ("--sweep", options.sweep.is_some()),
    ];
    let is_stream = trace == Path::new("-") || trace.metadata().is_ok_and(|found| !found.is_file());
    match flags.into_iter().find(|flag| flag.1 && is_stream) {
        Some((flag, _)) => {
            Err(failure(format!("{flag} reads the trace twice"), "save the trace in a file"))
        }
        None => Ok(()),
    }
}

/// Reads the trace once ahead, to see which code it uses.
fn promote(options: &cli::Sim, trace: &Path, mut code: Vec<Range>) -> Result<Option<Promoted>> {
    let Some(threshold) = options.code_threshold else { return Ok(None) };
    code.sort_unstable();
    let mut touches = Touches::default();
    pagefit_sim::read_batches(open(trace)?, |events| touches.add(events, &code))
        .map_err(|error| unreadable(trace, error))?;
    Ok(Some(touches.promoted(&code, threshold, options.pad)))
}

/// The outer error is one of writing the misses.
fn simulate(
    options: &cli::Sim,
    path: &Path,
    map: &PageMap,
    model: &mut Model,
    (mut misses, mut counts): (Option<&mut dyn Write>, Option<&mut HistogramBuilder>),
) -> io::Result<Result<Report>> {
    let mut written = Ok(());
    let mut missed = |event: Event| {
        if let Some(counts) = &mut counts {
            counts.add(event.address(), 1);
        }
        if let Some(out) = &mut misses
            && written.is_ok()
        {
            written = writeln!(out, "{}", event.address());
        }
    };
    let visit = |events: &[Event]| model.run(events, &mut missed);
    let source: Result<Box<dyn Read>> = if path == Path::new("-") {
        Ok(Box::new(io::stdin()))
    } else {
        open(path).map(|file| Box::new(file) as _)
    };
    let read =
        |source| pagefit_sim::read_batches(source, visit).map_err(|error| unreadable(path, error));
    let report = source.and_then(read).map(|()| model.report());
    written.map(|()| {
        report
            .and_then(|report| check_match(&report.counts, map, options.tolerate).map(|()| report))
    })
}

fn table(
    report: &Report,
    promoted: Option<Promoted>,
    geometry: &Geometry,
    setting: &str,
) -> String {
    let Counts { accesses, misses, unmapped, instructions, code_misses, .. } = report.counts;
    let rate = 1000.0 * misses as f64 / accesses as f64;
    let mut text = format!("modelled: {setting}\n");
    text += &format!("{misses} misses in {accesses} accesses, {rate:.2} in 1000 accesses\n");
    for (&size, count) in &report.counts.misses_by_size {
        let parts = if geometry.holds(size) { "" } else { ", which this TLB holds only in parts" };
        text += &format!("  {count} on {size}{parts}\n");
    }
    if instructions > 0 {
        let first = report.counts.code_first_level_misses;
        text += &format!(
            "  {code_misses} more for the code of {instructions} instructions, which miss the first level {first} times\n"
        );
    }
    if let Some(Promoted { regions, coverage }) = promoted {
        text += &format!("  {} huge pages of code hold {coverage:.1}% of them\n", regions.len());
    }
    text.extend((unmapped > 0).then(|| format!("  {unmapped} events were not mapped\n")));
    let rows = report.schemes.iter().map(|scheme| {
        let overhead = scheme.overhead.map_or("-".into(), |percent| format!("{percent:.2}%"));
        vec![scheme.name.into(), scheme.walks.to_string(), scheme.cycles.to_string(), overhead]
    });
    text += &output::table(&["scheme", ">walks waited for", ">cycles", ">overhead"], rows);
    if let Some((Predictions { right, wrong, withheld }, loads)) =
        report.predictions.zip(report.unsafe_loads)
    {
        text += &format!("SpOT: {right} right, {wrong} wrong, {withheld} withheld; ");
        text += &format!("unsafe loads are {loads:.1}% of the instructions\n");
    }
    text + &match report.contiguity {
        Some(contiguity) => format!("{contiguity}\n"),
        None => {
            "SpOT and the other schemes need a page map with frames, which only root can read\n"
                .into()
        }
    }
}

/// Models every step in one more pass over the trace.
fn compare(
    steps: Vec<Step>,
    trace: &Path,
    geometry: &Geometry,
    before: &Report,
) -> Result<Vec<Outcome>> {
    let mut models = Vec::from_iter(steps.iter().map(|step| Model::new(geometry, &step.map, None)));
    let visit = |events: &[Event]| models.iter_mut().for_each(|model| model.run(events, drop));
    pagefit_sim::read_batches(open(trace)?, visit).map_err(|error| unreadable(trace, error))?;
    let outcome = |(step, model): (Step, Model)| Outcome::new(step, &model.report(), before);
    Ok(steps.into_iter().zip(models).map(outcome).collect())
}

fn check_plan(step: Step, misses: &Histogram) -> Result<Step> {
    let mut large = step.large.iter().flatten().peekable();
    if misses.total() > 0 && large.peek().is_some() && large.all(|&own| misses.within(own) == 0) {
        let cause = format!("the large pages of {} hold none of this trace's misses", step.name);
        let fix =
            "addresses change from run to run, so plan from what this trace gives with --misses";
        return Err(failure(cause, fix));
    }
    Ok(step)
}

/// Returns the trace in a file that has no name, so that nothing is left behind.
fn trace_command(options: &cli::Sim, saves: &[Destination]) -> Result<(File, PathBuf, PageMap)> {
    let file = tempfile::tempfile().map_err(|error| {
        failure(format!("cannot keep the trace: {error}"), "set TMPDIR to a folder of your own")
    })?;
    let path = PathBuf::from(format!("/proc/self/fd/{}", file.as_raw_fd()));
    let is_for_machines = options.output.json || options.sweep.is_some();
    let stdout = if is_for_machines { io::stderr().into() } else { Stdio::inherit() };
    let map = tracing::trace(&options.command, &file, stdout)?;
    if let [trace, pages] = saves {
        trace.save(|out| io::copy(&mut File::open(&path)?, out).map(drop))?;
        pages.save(|out| write!(out, "{map}"))?;
    }
    Ok((file, path, map))
}

pub fn sim(mut options: cli::Sim) -> Result<()> {
    let geometry = tlbs::geometry(&options.tlb)?.scaled(options.scale);
    if options.print_geometry {
        return output::print(&geometry.to_toml());
    }
    check_placement(&options)?;
    let base = Bytes(1 << geometry.base_shift());
    let setting = setting(&options);
    options.page_size = options.page_size.or(options.sweep.as_ref().map(|_| base));
    options.trace.iter().try_for_each(|trace| check_rereading(&options, trace))?;
    if matches!(options.sweep, Some(cli::Sweep::HugeBudget(_))) {
        tlbs::for_planning(&options.tlb)?;
    }
    let cli::Sim { trace, pages, host_pages, free, code, plan, .. } = &options;
    let files = [trace, pages, host_pages, free, code, plan];
    let inputs =
        files.into_iter().filter_map(|path| path.as_deref()).chain([options.tlb.as_path()]);
    let inputs = inputs.chain(options.command.iter().map(Path::new));
    let mut outputs = BTreeSet::new();
    let mut destination = |path: &Path| match outputs.insert(std::path::absolute(path)?) {
        true => Destination::new(path)?.spares(inputs.clone()),
        false => Err(failure(
            format!("{} is named for two outputs", path.display()),
            "choose another name",
        )),
    };
    let misses = options.misses.as_deref().map(&mut destination).transpose()?;
    let plot = options.plot.as_deref().map(&mut destination).transpose()?;
    let saves = options.save.iter().flat_map(|name| {
        [".trace", ".pages"].map(|kind| {
            destination(OsString::from_iter([name.as_os_str(), kind.as_ref()]).as_ref())
        })
    });
    let saves = saves.collect::<Result<Vec<_>>>()?;
    let (free, code) = (ranges(free.as_deref())?, ranges(code.as_deref())?);
    let layout = plan.as_deref().map(Layout::load).transpose()?;

    let host = host_pages.as_deref().map(page_maps::load).transpose()?;
    let (_kept, trace, traced) = match trace {
        Some(trace) => (None, trace.clone(), None),
        None => {
            check_sizes(
                &geometry,
                &PageMap::uniform(options.page_size.unwrap_or(thp::base_page())),
            )?;
            trace_command(&options, &saves).map(|own| (Some(own.0), own.1, Some(own.2)))?
        }
    };
    let mut map = page_map(&options, traced, free)?;
    let promoted = promote(&options, &trace, code)?;
    if let Some(promoted) = &promoted {
        map = promoted.apply(&map);
    }
    host.iter().chain([&map]).try_for_each(|map| check_sizes(&geometry, map))?;
    let mut model = Model::new(&geometry, &map, host.as_ref());
    let mut counts =
        (plan.is_some() || options.sweep.is_some()).then(|| HistogramBuilder::new(base));
    let progress = output::working("simulating");
    let report = match misses {
        None => simulate(&options, &trace, &map, &mut model, (None, counts.as_mut()))??,
        Some(misses) => {
            let mut result = Ok(());
            let saved = misses.save(|out| {
                let sinks = (Some(out), counts.as_mut());
                result = simulate(&options, &trace, &map, &mut model, sinks)?.map(drop);
                result.as_ref().copied().map_err(|_| io::ErrorKind::InvalidData.into())
            });
            result.and(saved).map(|()| model.report())?
        }
    };
    let mut outcomes = Vec::new();
    if let Some(counts) = counts.map(HistogramBuilder::finish) {
        let sweep = options.sweep.iter();
        let mut steps =
            Vec::from_iter(sweep.flat_map(|own| study::steps(own, &map, &counts, &geometry)));
        if let Some((layout, path)) = layout.zip(plan.as_ref()) {
            steps.push(check_plan(
                layout.step(path.display().to_string(), &map, &geometry),
                &counts,
            )?);
        }
        steps.iter().try_for_each(|step| check_sizes(&geometry, &step.map))?;
        outcomes = compare(steps, &trace, &geometry, &report)?;
    }
    drop(progress);
    if let Some(plot) = plot {
        let schemes = report.schemes.iter().filter(|_| options.sweep.is_none());
        let bars = schemes.map(|own| (own.name, own.cycles, own.overhead));
        let steps = outcomes.iter().map(|own| (&*own.name, own.walk_cycles, own.overhead));
        let drawn = schemes::draw(&Vec::from_iter(bars.chain(steps)), &setting);
        plot.save(|out| writeln!(out, "{}", drawn.into_string()))?;
    }
    let (report, planned) = (&report, outcomes.first());
    output::print(&if let Some(sweep) = &options.sweep {
        output::note(&format!("modelled: {setting}"));
        if let cli::Sweep::PageSize(sizes) = sweep {
            for size in sizes.iter().filter(|&&size| !geometry.holds(size)) {
                output::note(&format!("warning: this TLB holds a page of {size} only in parts"));
            }
        }
        if outcomes.iter().all(|own| own.large == Some(Bytes::ZERO)) {
            output::note("no budget is used, since so small a program hardly misses; try --scale");
        }
        study::csv(sweep, &outcomes)?
    } else if options.output.json {
        output::json(&Versioned { version: VERSION, setting: &setting, report, promoted, planned })?
    } else {
        let gain = planned.map(|outcome| format!("{outcome}\n")).unwrap_or_default();
        table(report, promoted, &geometry, &setting) + &gain
    })
}
