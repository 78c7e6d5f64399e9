//! Gathers the regions of a profile as mappings come and go.

use super::Outcome;
use pagefit_core::code::{CodeMapping, Occupancy};
use pagefit_core::policy::{Advice, Space};
use pagefit_core::profile::{Region, Sample, file_name};
use pagefit_core::{Address, Range};
use pagefit_linux::Process;
use pagefit_linux::maps::Mapping;
use pagefit_sample::symbols::{GENERATED, Sites};
use std::collections::{BTreeMap, HashSet};

/// Beyond this many, regions that are gone and drew no sample are forgotten.
const MAX_REGIONS: usize = 2048;

pub type Recorded = (Vec<Region>, Vec<CodeMapping>);

#[derive(Default)]
pub struct Recorder {
    /// By area id.
    regions: BTreeMap<u32, Region>,
    /// The executable mappings that drew samples, by start and inode.
    code: BTreeMap<(Address, u64), CodeMapping>,
}

/// Numbers the place at `ip` in a mapping of code.
pub fn site(code: &Mapping, ip: Address, process: &Process, sites: &mut Sites) -> Option<u32> {
    match code.inode {
        0 if code.name.starts_with("[v") => sites.labelled(&code.name),
        0 => sites.labelled(GENERATED),
        inode => {
            let offset = (code.offset + ip.since(code.range.start)).0;
            sites.in_file(&code.name, inode, offset, || process.folder.mapped_file(code))
        }
    }
}

impl Recorder {
    /// Keeps all that each mapping ever spanned, with each block at its fullest, unless the
    /// program opted it out.
    pub fn observe(&mut self, space: &Space, process: &Outcome) {
        let pages = space.pages();
        for area in space.areas() {
            if area.own_choice == Some(Advice::Small) {
                self.regions.remove(&area.id);
                continue;
            }
            let blocks = space.blocks_in(area.range);
            let region = Region {
                program: process.program.clone(),
                known_as: (process.full_name() != file_name(&process.program))
                    .then(|| process.name.clone()),
                pid: process.pid.0 as u32,
                instance: process.instance.clone(),
                name: area.name.clone(),
                range: area.range,
                blocks: blocks.iter().map(|b| (b.at, b.resident)).collect(),
                huge: pages.huge * blocks.iter().filter(|b| b.huge).count() as u64,
                barred: area.barred(pages.huge),
                samples: Vec::new(),
            };
            match self.regions.get_mut(&area.id) {
                Some(known) => {
                    known.range = Range::new(
                        known.range.start.min(region.range.start),
                        known.range.end.max(region.range.end),
                    );
                    known.huge = known.huge.max(region.huge);
                    known.blocks.extend(region.blocks);
                    known.blocks.sort_by_key(|&(at, resident)| (at, std::cmp::Reverse(resident)));
                    known.blocks.dedup_by_key(|block| block.0);
                }
                None => _ = self.regions.insert(area.id, region),
            }
        }
        if self.regions.len() > MAX_REGIONS + space.areas().len() {
            let live: HashSet<u32> = space.areas().iter().map(|area| area.id).collect();
            self.regions.retain(|id, region| !region.samples.is_empty() || live.contains(id));
        }
    }

    pub fn add_instruction(&mut self, mapping: &Mapping, process: &Process, sample: Sample) {
        let Mapping { range, offset, inode, .. } = *mapping;
        let known = self.code.entry((range.start, inode)).or_insert_with(|| CodeMapping {
            pid: process.pid().0 as u32,
            path: (inode != 0).then(|| mapping.name.clone()),
            range,
            offset,
            regions: BTreeMap::new(),
            samples: Vec::new(),
        });
        known.range.end = known.range.end.max(range.end);
        known.samples.push(sample);
    }

    /// Keeps each region of code at its fullest.
    pub fn observe_code(&mut self, mapping: &Mapping, at: Address, seen: Occupancy) {
        if let Some(known) = self.code.get_mut(&(mapping.range.start, mapping.inode)) {
            let kept = known.regions.entry(at).or_default();
            *kept = std::cmp::max_by_key(*kept, seen, |region| region.resident);
        }
    }

    pub fn add(&mut self, space: &Space, samples: &[Sample]) {
        for sample in samples {
            if let Some(region) =
                space.area_at(sample.address).and_then(|area| self.regions.get_mut(&area.id))
            {
                region.samples.push(*sample);
            }
        }
    }

    pub fn finish(self) -> Recorded {
        let regions = self.regions.into_values().filter(|region| !region.blocks.is_empty());
        (regions.collect(), self.code.into_values().collect())
    }
}
