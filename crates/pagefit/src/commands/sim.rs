//! `pagefit sim`

use crate::cli;
use crate::files::Destination;
use crate::output::{self, VERSION, failure};
use anyhow::Result;
use pagefit_sim::{Counts, Model, PageMap, Shape, read_trace};
use serde::Serialize;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufReader, Write};
use std::path::Path;

#[derive(Serialize)]
struct Report {
    version: u32,
    #[serde(flatten)]
    counts: Counts,
}

fn unusable(path: &Path, cause: &dyn Display) -> anyhow::Error {
    failure(
        format!("cannot read {}: {cause}", path.display()),
        "see docs/formats.md for the format",
    )
}

fn open(path: &Path) -> Result<File> {
    File::open(path).map_err(|error| {
        failure(
            format!("cannot read {}: {error}", path.display()),
            "check the path and its permissions",
        )
    })
}

/// The outer error is one of writing the misses.
fn simulate(
    options: &cli::Sim,
    model: &mut Model,
    misses: &mut dyn Write,
) -> io::Result<Result<()>> {
    let mut written = Ok(());
    let visit = |at| {
        if model.access(at) && written.is_ok() {
            written = writeln!(misses, "{at}");
        }
    };
    let read = |file| read_trace(file, visit).map_err(|error| unusable(&options.trace, &error));
    let result = open(&options.trace).and_then(read).and_then(|()| check_match(options, model));
    written.map(|()| result)
}

fn check_match(options: &cli::Sim, model: &Model) -> Result<()> {
    let Counts { accesses, unmapped, .. } = model.counts;
    if unmapped >= accesses {
        let (all, pages) = (accesses + unmapped, options.pages.display());
        return Err(failure(
            format!("{pages} maps only {accesses} of the trace's {all} accesses"),
            "take both from the same process, at the same time",
        ));
    }
    Ok(())
}

pub fn sim(options: cli::Sim) -> Result<()> {
    let (entries, ways) = (options.entries, options.ways);
    let shapes = Shape::new(options.l1_entries, options.l1_entries).zip(Shape::new(entries, ways));
    let (first, second) = shapes.ok_or_else(|| {
        let cause = format!("{entries} entries do not make whole sets of {ways} ways");
        failure(cause, "give --ways that divides --entries")
    })?;
    let map = PageMap::read(BufReader::new(open(&options.pages)?))
        .map_err(|error| unusable(&options.pages, &error))?;
    let mut model = Model::new(&map, first, second);
    if let Some(path) = &options.misses {
        let inputs = [options.trace.as_path(), options.pages.as_path()];
        let mut result = Ok(());
        let saved = Destination::new(path)?.spares(inputs)?.save(|out| {
            result = simulate(&options, &mut model, out)?;
            result.as_ref().copied().map_err(|_| io::ErrorKind::InvalidData.into())
        });
        result.and(saved)?;
    } else {
        simulate(&options, &mut model, &mut io::sink())??;
    }

    let counts = model.counts;
    if options.output.json {
        return output::print(&output::json(&Report { version: VERSION, counts })?);
    }
    let Counts { accesses, unmapped, misses, .. } = counts;
    let rate = 1000.0 * misses as f64 / accesses as f64;
    let mut text = format!("modelled: {misses} misses in {accesses} accesses, {rate:.2} in 1000\n");
    text.extend(counts.misses_by_size.iter().map(|(size, n)| format!("  {n} on {size}\n")));
    text.extend((unmapped > 0).then(|| format!("  {unmapped} accesses were not mapped\n")));
    output::print(&text)
}
