//! `pagefit sim`

use crate::cli;
use crate::files::Destination;
use crate::output::{self, VERSION, failure};
use crate::page::schemes;
use crate::page_maps::{self, open, unusable};
use anyhow::Result;
use pagefit_core::{Bytes, Percent};
use pagefit_sim::{Counts, Geometry, Model, PageMap, Placement, Predictions, Report};
use serde::Serialize;
use std::io::{self, Read, Write};
use std::path::Path;

const MAX_GEOMETRY: Bytes = Bytes::kib(64);

#[derive(Serialize)]
struct Versioned<'a> {
    version: u32,
    #[serde(flatten)]
    report: &'a Report,
}

fn geometry(name: &Path) -> Result<Geometry> {
    let presets = match cli::preset(&name.to_string_lossy()) {
        Ok(tlb) => return Ok(Geometry::preset(tlb)),
        Err(presets) => presets,
    };
    if !name.exists() {
        return Err(failure(format!("{} is neither a preset nor a file", name.display()), presets));
    }
    let mut text = String::new();
    let read = open(name)?.take(MAX_GEOMETRY.0 + 1).read_to_string(&mut text);
    if read.map_err(|error| unusable(name, error))? as u64 > MAX_GEOMETRY.0 {
        return Err(unusable(name, format!("it is over {MAX_GEOMETRY}")));
    }
    Geometry::from_toml(&text).map_err(|error| unusable(name, error))
}

fn page_map(options: &cli::Sim) -> Result<PageMap> {
    let Some(path) = &options.pages else {
        return Ok(PageMap::uniform(options.page_size.unwrap_or(Bytes::kib(4))));
    };
    let map = match options.host_pages {
        Some(_) => page_maps::load_with_frames(path)?,
        None => page_maps::load(path)?,
    };
    let read = |path| pagefit_sim::read_ranges(open(path)?).map_err(|error| unusable(path, error));
    let free = options.free.as_deref().map(read).transpose()?.unwrap_or_default();
    let placement = match options.placement {
        None => return Ok(map),
        Some(cli::Placement::Ideal) => Placement::Ideal(free),
        Some(cli::Placement::Eager) => Placement::Eager(free),
        Some(cli::Placement::Ingens) => Placement::Ingens,
        Some(cli::Placement::Ranger) => Placement::Ranger(options.migrated.unwrap_or(Bytes::MAX)),
    };
    pagefit_sim::place(&map, &placement).ok_or_else(|| {
        let cause = format!("the free memory cannot hold all of {}", path.display());
        failure(cause, "list the free ranges as they were before the program started")
    })
}

fn check_match(counts: &Counts, tolerance: Percent) -> Result<()> {
    let (unmapped, mapped) = (counts.unmapped, counts.accesses + counts.fetches);
    let all = unmapped + mapped;
    match counts.first_unmapped {
        Some(first) if mapped == 0 || unmapped as f64 > tolerance.fraction() * all as f64 => {
            Err(failure(
                format!(
                    "the page tables do not map {unmapped} of the trace's {all} events; the first is number {}, at {}",
                    first.event, first.address
                ),
                "take both from one run of one process, or raise --tolerate",
            ))
        }
        _ if counts.accesses == 0 => {
            Err(failure("the trace has no data access", "record a longer one"))
        }
        _ => Ok(()),
    }
}

/// The outer error is one of writing the misses.
fn simulate(
    options: &cli::Sim,
    path: &Path,
    model: &mut Model,
    mut misses: Option<&mut dyn Write>,
) -> io::Result<Result<Report>> {
    let mut written = Ok(());
    let visit = |event: pagefit_sim::Event| {
        if model.step(event)
            && let Some(out) = &mut misses
            && written.is_ok()
        {
            written = writeln!(out, "{}", event.address());
        }
    };
    let source: Result<Box<dyn Read>> = if path == Path::new("-") {
        Ok(Box::new(io::stdin()))
    } else {
        open(path).map(|file| Box::new(file) as _)
    };
    let read =
        |source| pagefit_sim::read_trace(source, visit).map_err(|error| unusable(path, error));
    let report = source.and_then(read).map(|()| model.report());
    written.map(|()| {
        report.and_then(|report| check_match(&report.counts, options.tolerate).map(|()| report))
    })
}

fn table(report: &Report) -> String {
    let Counts { accesses, misses, unmapped, instructions, code_misses, .. } = report.counts;
    let rate = 1000.0 * misses as f64 / accesses as f64;
    let mut text = format!("modelled: {misses} misses in {accesses} accesses, {rate:.2} in 1000\n");
    text.extend(report.counts.misses_by_size.iter().map(|(size, n)| format!("  {n} on {size}\n")));
    text.extend(
        (instructions > 0)
            .then(|| format!("  {code_misses} more for the code of {instructions} instructions\n")),
    );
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
        None => "SpOT and the other schemes need a page map with frames\n".into(),
    }
}

pub fn sim(options: cli::Sim) -> Result<()> {
    let geometry = geometry(&options.tlb)?.scaled(options.scale);
    let Some(trace) = &options.trace else { return output::print(&geometry.to_toml()) };
    let files = [&options.trace, &options.pages, &options.host_pages, &options.free];
    let inputs =
        files.into_iter().filter_map(|path| path.as_deref()).chain([options.tlb.as_path()]);
    let destination = |path| Destination::new(path)?.spares(inputs.clone());
    let misses = options.misses.as_deref().map(destination).transpose()?;
    let plot = options.plot.as_deref().map(destination).transpose()?;

    let host = options.host_pages.as_deref().map(page_maps::load).transpose()?;
    let mut model = Model::new(&geometry, &page_map(&options)?, host.as_ref());
    let report = match misses {
        None => simulate(&options, trace, &mut model, None)??,
        Some(misses) => {
            let mut result = Ok(());
            let saved = misses.save(|out| {
                result = simulate(&options, trace, &mut model, Some(out))?.map(drop);
                result.as_ref().copied().map_err(|_| io::ErrorKind::InvalidData.into())
            });
            result.and(saved).map(|()| model.report())?
        }
    };
    if let Some(plot) = plot {
        plot.save(|out| writeln!(out, "{}", schemes::draw(&report).into_string()))?;
    }
    output::print(&if options.output.json {
        output::json(&Versioned { version: VERSION, report: &report })?
    } else {
        table(&report)
    })
}
