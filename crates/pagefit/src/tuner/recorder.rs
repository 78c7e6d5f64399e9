//! Gathers the regions of a profile as mappings come and go.

use super::Outcome;
use pagefit_core::policy::{Advice, Space};
use pagefit_core::profile::{Region, Sample, file_name};
use pagefit_core::{Address, Bytes, Range};
use pagefit_linux::Process;
use pagefit_linux::maps::Mapping;
use pagefit_sample::symbols::{GENERATED, Sites};
use std::collections::{BTreeMap, HashSet};

/// Beyond this many, regions that are gone and drew no sample are forgotten.
const MAX_REGIONS: usize = 2048;

#[derive(Default)]
pub struct Recorder {
    /// By area id.
    regions: BTreeMap<u32, Region>,
    /// The executable mappings, in address order.
    pub code: Vec<Mapping>,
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

    /// Numbers the place in the code at `ip`.
    pub fn site(&self, ip: Address, process: &Process, sites: &mut Sites) -> Option<u32> {
        match Range::at(ip, Bytes(1)).overlapping(&self.code, |mapping| mapping.range).first()? {
            code if code.inode == 0 && code.name.starts_with("[v") => sites.labelled(&code.name),
            code if code.inode == 0 => sites.labelled(GENERATED),
            code => {
                let offset = (code.offset + ip.since(code.range.start)).0;
                sites.in_file(&code.name, code.inode, offset, || process.folder.mapped_file(code))
            }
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

    pub fn finish(self) -> Vec<Region> {
        self.regions.into_values().filter(|region| !region.blocks.is_empty()).collect()
    }
}
