//! `pagefit export`

use crate::cli::{self, Exported};
use crate::files::Destination;
use crate::samples::Samples;
use crate::{allocations, output, pprof};
use anyhow::Result;
use pagefit_planner::Request;
use pagefit_types::profile::Profile;
use pagefit_types::{Address, Bytes};
use std::io::{self, Write};

/// Access counts number pages of this size, whatever the machine's.
const PAGE: Bytes = Bytes::kib(4);

/// A spreadsheet would take a name such as `=A1`, `-x` or `1e5` for a formula or a number.
fn as_text(name: &str) -> String {
    let is_a_word =
        name.is_empty() || name.starts_with(|first: char| first.is_alphabetic() || first == '_');
    format!("{}{}", if is_a_word { "" } else { "'" }, output::text(name))
}

fn write_csv(profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
    let verdict = allocations::verdict(profile, &Request::for_tlb(pagefit_linux::cpu::tlb()));
    let mut table = csv::Writer::from_writer(out);
    let headers = "allocation,program,callers,function,change,size,resident,added,samples,share,huge_already,gain";
    table.write_record(headers.split(','))?;
    for row in allocations::rows(profile, verdict.as_ref()) {
        let (callers, function) =
            (allocations::callers(&row), row.functions.first().map(|first| first.0.clone()));
        let names = [Some(row.name), Some(row.program), callers, function, row.change];
        let counts = [row.size.0, row.resident.0, row.added.0, row.samples as u64]
            .map(|count| count.to_string());
        let shares = [Some(row.share), Some(row.huge_already), row.gain];
        let shares =
            shares.map(|share| share.map(|share| format!("{share:.1}")).unwrap_or_default());
        table.write_record(
            [&names.map(|name| as_text(&name.unwrap_or_default()))[..], &counts, &shares].concat(),
        )?;
    }
    table.flush()
}

pub fn export(options: cli::Export) -> Result<()> {
    let destination = Destination::new(&options.path)?.spares([&*options.input.profile])?;
    let (profile, counts) = Samples::load(&options.input.profile, options.input.pid)?.into_parts();
    let format = if options.json { Exported::Profile } else { options.format };
    if format == Exported::Counts {
        return destination.save(|out| {
            let mut pages = counts.blocks(counts.exact_from(PAGE));
            pages.try_for_each(|(at, hits)| writeln!(out, "{:#x} -> {hits}", at.0 / PAGE.0))
        });
    }
    let (kept, all) = (profile.miss_count() as u64, counts.total());
    if kept < all {
        output::note(&format!(
            "warning: this is an even draw of {kept} of the {all} samples; --format counts has all"
        ));
    }
    match format {
        Exported::Profile => return destination.save_json(&profile),
        Exported::Pprof => return destination.save(|out| out.write_all(&pprof::encode(&profile))),
        Exported::Csv => return destination.save(|out| write_csv(&profile, out)),
        Exported::Misses | Exported::Counts => {}
    }
    let placed = profile.regions.iter().flat_map(|region| profile.placed_in(region));
    let mut misses: Vec<(u64, Address)> = placed.map(|(at, sample)| (sample.time_us, at)).collect();
    misses.sort_by_key(|miss| miss.0);
    destination.save(|out| misses.iter().try_for_each(|(_, at)| writeln!(out, "{at}")))
}
