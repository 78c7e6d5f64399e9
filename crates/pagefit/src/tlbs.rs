//! What `--tlb` names: a preset, or a geometry in a TOML file.

use crate::output::failure;
use crate::page_maps::{open, unusable};
use anyhow::Result;
use pagefit_planner::MAX_SIZES;
use pagefit_sim::Geometry;
use pagefit_types::{Bytes, Tlb, text, tlb};
use std::path::Path;

const MAX_GEOMETRY: Bytes = Bytes::kib(64);

fn preset(name: &Path) -> Option<Tlb> {
    Tlb::preset(&name.to_string_lossy())
}

pub fn geometry(name: &Path) -> Result<Geometry> {
    if let Some(tlb) = preset(name) {
        return Ok(Geometry::preset(tlb));
    } else if !name.exists() {
        let names = Vec::from_iter(tlb::PRESETS.iter().map(|preset| preset.name)).join(", ");
        let cause = format!("{} is neither a preset nor a file", name.display());
        return Err(failure(cause, format!("the presets are {names}")));
    }
    let text = text::read_to_string(open(name)?, MAX_GEOMETRY).map_err(|e| unusable(name, e))?;
    Geometry::from_toml(&text).map_err(|error| unusable(name, error))
}

pub fn for_planning(name: &Path) -> Result<Tlb> {
    let tlb = preset(name).map_or_else(|| geometry(name).map(|own| own.tlb()), Ok)?;
    match (1..=MAX_SIZES).contains(&tlb.sizes.len()) {
        true => Ok(tlb),
        false => Err(failure(
            format!(
                "cannot plan for {}: it holds {} sizes of data",
                name.display(),
                tlb.sizes.len()
            ),
            format!("give its arrays from 1 to {MAX_SIZES} sizes in all"),
        )),
    }
}
