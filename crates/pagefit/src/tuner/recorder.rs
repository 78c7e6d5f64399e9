//! Gathers the regions of a profile as mappings come and go.

use super::{Outcome, WORTH_WATCHING};
use pagefit_core::code::{CodeMapping, Occupancy};
use pagefit_core::policy::{Advice, Reason, Space};
use pagefit_core::profile::{Name, Region, Sample, file_name};
use pagefit_core::{Address, Bytes, Range};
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
    /// The large mappings of files, with their paths, and by start those that drew samples.
    files: Vec<(Range, String)>,
    sampled_files: BTreeMap<(Address, String), Region>,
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

fn region_of(process: &Outcome, name: Name, range: Range) -> Region {
    Region {
        program: process.program.clone(),
        known_as: (process.full_name() != file_name(&process.program))
            .then(|| process.name.clone()),
        pid: process.pid.0 as u32,
        instance: process.instance.clone(),
        name,
        range,
        blocks: Vec::new(),
        huge: Bytes::ZERO,
        barred: None,
        samples: Vec::new(),
    }
}

impl Recorder {
    /// Returns the files' mappings that are large enough to miss. They cannot be tuned, but a
    /// verdict must know if the time goes there.
    pub fn observe_files(
        &mut self,
        mappings: &[Mapping],
        huge: Bytes,
    ) -> impl Iterator<Item = Range> {
        let is_data_file = |m: &&Mapping| m.inode != 0 && !m.is_code() && !m.is_shared_memory();
        let large = mappings
            .iter()
            .filter(is_data_file)
            .filter(|m| m.range.size() >= huge.max(WORTH_WATCHING));
        self.files = large.map(|m| (m.range, m.name.clone())).collect();
        self.files.iter().map(|file| file.0)
    }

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
                blocks: blocks.iter().map(|b| (b.at, b.resident)).collect(),
                huge: pages.huge * blocks.iter().filter(|b| b.huge).count() as u64,
                barred: area.barred(pages.huge),
                ..region_of(process, area.name.clone(), area.range)
            };
            match self.regions.get_mut(&area.id) {
                Some(known) => {
                    known.range = Range::new(
                        known.range.start.min(region.range.start),
                        known.range.end.max(region.range.end),
                    );
                    known.huge = known.huge.max(region.huge);
                    known.blocks.extend(region.blocks);
                    known.keep_fullest_blocks();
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

    pub fn add(&mut self, space: &Space, process: &Outcome, samples: &[Sample]) {
        for sample in samples {
            if let Some(region) =
                space.area_at(sample.address).and_then(|area| self.regions.get_mut(&area.id))
            {
                region.samples.push(*sample);
            } else if let [(range, name)] =
                Range::at(sample.address, Bytes(1)).overlapping(&self.files, |file| file.0)
            {
                let region =
                    self.sampled_files.entry((range.start, name.clone())).or_insert_with(|| {
                        Region {
                            barred: Some(Reason::Unsuitable),
                            ..region_of(process, Name::Other { name: name.clone() }, *range)
                        }
                    });
                region.range.end = region.range.end.max(range.end);
                region.samples.push(*sample);
            }
        }
    }

    pub fn finish(self) -> Recorded {
        let regions = self.regions.into_values().filter(|region| !region.blocks.is_empty());
        (
            regions.chain(self.sampled_files.into_values()).collect(),
            self.code.into_values().collect(),
        )
    }
}
