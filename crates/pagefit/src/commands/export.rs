//! `pagefit export`

use crate::cli::{self, Exported};
use crate::files::Destination;
use crate::output;
use crate::samples::Samples;
use anyhow::Result;
use pagefit_types::{Address, Bytes};

/// Access counts number pages of this size, whatever the machine's.
const PAGE: Bytes = Bytes::kib(4);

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
    if format == Exported::Profile {
        return destination.save_json(&profile);
    }
    let placed = profile.regions.iter().flat_map(|region| profile.placed_in(region));
    let mut misses: Vec<(u64, Address)> = placed.map(|(at, sample)| (sample.time_us, at)).collect();
    misses.sort_by_key(|miss| miss.0);
    destination.save(|out| misses.iter().try_for_each(|(_, at)| writeln!(out, "{at}")))
}
