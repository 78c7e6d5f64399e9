//! Gathers the regions of a profile as mappings come and go.

use crate::code::Code;
use crate::space::AddressSpace;
use crate::{CodeVma, ProcessReport, Report};
use pagefit_types::code::{CodeMapping, Occupancy};
use pagefit_types::memory::SkipReason;
use pagefit_types::profile::{Kind, Name, Region, Sample};
use pagefit_types::text::file_name;
use pagefit_types::{Address, Bytes, Range};
use std::collections::{BTreeMap, BTreeSet};

/// Beyond this many, regions that are gone and drew no sample are forgotten.
const MAX_REGIONS: usize = 2048;

#[derive(Default)]
pub struct Recorder {
    /// By the id of their mapping.
    regions: BTreeMap<u32, Region>,
    /// The executable mappings that drew samples, by start and inode.
    code: BTreeMap<(Address, u64), CodeMapping>,
    /// How many mappings there were when their flags were last asked for.
    checked: usize,
}

fn region_of(process: &ProcessReport, name: Name, range: Range) -> Region {
    Region {
        program: process.program.clone(),
        known_as: (process.full_name() != file_name(&process.program))
            .then(|| process.name.clone()),
        pid: process.pid as u32,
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
    /// Whether there are new mappings, which the program may have opted out.
    pub fn needs_flags(&mut self, space: &AddressSpace) -> bool {
        std::mem::replace(&mut self.checked, space.vmas.len()) != space.vmas.len()
    }

    /// Keeps all that each mapping ever spanned, with each block at its fullest.
    pub fn observe(&mut self, space: &AddressSpace, process: &ProcessReport) {
        for vma in &space.vmas {
            let (blocks, barred) = (space.blocks_in(vma.range), vma.barred());
            let new = || Region { barred, ..region_of(process, vma.name.clone(), vma.range) };
            let region = self.regions.entry(vma.id).or_insert_with(new);
            // A file's refusal and an opt-out are found later, and can end.
            let is_news =
                vma.is_file() || [barred, region.barred].contains(&Some(SkipReason::OptedOut));
            region.barred = if is_news { barred } else { region.barred };
            region.range = Range::new(
                region.range.start.min(vma.range.start),
                region.range.end.max(vma.range.end),
            );
            region.huge =
                region.huge.max(blocks.iter().filter(|b| b.huge).map(|b| b.resident).sum());
            region.blocks.extend(blocks.iter().map(|block| (block.at, block.resident)));
            region.keep_fullest_blocks();
        }
        if self.regions.len() > MAX_REGIONS + space.vmas.len() {
            let live = BTreeSet::from_iter(space.vmas.iter().map(|vma| vma.id));
            self.regions.retain(|id, region| !region.samples.is_empty() || live.contains(id));
        }
    }

    /// Keeps each region of code at its fullest.
    pub fn observe_code(&mut self, vma: &CodeVma, at: Address, seen: Occupancy) {
        if let Some(known) = self.code.get_mut(&(vma.range.start, vma.inode)) {
            let kept = known.regions.entry(at).or_default();
            *kept = std::cmp::max_by_key(*kept, seen, |region| region.resident);
        }
    }

    pub fn add(
        &mut self,
        sample: &Sample,
        space: &AddressSpace,
        code: &Code,
        process: &ProcessReport,
    ) {
        if sample.kind == Kind::Instruction {
            let Some(&CodeVma { range, offset, inode, ref name, .. }) = code.vma(sample.address)
            else {
                return;
            };
            let known = self.code.entry((range.start, inode)).or_insert_with(|| CodeMapping {
                pid: process.pid as u32,
                path: (inode != 0).then(|| name.clone()),
                range,
                offset,
                regions: BTreeMap::new(),
                samples: Vec::new(),
            });
            known.range.end = known.range.end.max(range.end);
            known.samples.push(*sample);
        } else if let Some(region) =
            space.vma(sample.address).and_then(|vma| self.regions.get_mut(&vma.id))
        {
            let block = space
                .block(sample.address.align_down(space.pages.huge))
                .filter(|_| !sample.inexact);
            region.samples.push(Sample { huge: block.map(|block| block.huge), ..*sample });
        }
    }

    pub fn finish(self, report: &mut Report) {
        let is_used = |region: &Region| match region.name {
            Name::Other { .. } => !region.samples.is_empty(),
            _ => !region.blocks.is_empty(),
        };
        report.regions.extend(self.regions.into_values().filter(is_used));
        report.code.extend(self.code.into_values());
    }
}
