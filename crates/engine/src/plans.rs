//! Finds a saved plan's memory in a process, and makes a plan from the huge pages that one has.

use crate::Settings;
use crate::process::{Process, Task};
use crate::space::{Block, Vma};
use pagefit_types::hints::{Hint, rank_of};
use pagefit_types::plan::{Plan, PlannedRegion, RegionIndex, Translation};
use pagefit_types::{Bytes, Range};
use std::time::Duration;

impl Process {
    /// Marks the blocks that the settings call hot. A plan that was made from this very process, or
    /// from bare addresses, is taken at its addresses.
    pub fn follow(&mut self, settings: &Settings, now: Duration) {
        if settings.plan.is_none() && settings.ranges.is_empty() {
            return;
        }
        let (pages, hints) = (self.space.pages, self.abilities.hints);
        let sized_before = self.space.vmas.iter().filter(|vma| !vma.sized.is_empty()).count();
        self.forget_plan();
        let (mut ranked, mut found) = (settings.ranges.clone(), 0);
        self.size_ranges(&ranked);
        if let Some(plan) = &settings.plan {
            let (vmas, index) = (&mut self.space.vmas, RegionIndex::of(plan));
            let is_its_own = plan
                .is_for(self.report.id(), |range| !range.overlapping(vmas, |v| v.range).is_empty());
            self.report.planned.is_exact = is_its_own;
            // The smaller translations are left to the hints, where there are any.
            let large = plan.large().filter(|t| is_its_own && (!hints || t.size >= pages.huge));
            ranked.extend(large.map(Translation::range));
            let named = Range::merge(plan.large().filter(|_| is_its_own).map(Translation::range));
            for vma in vmas {
                let is_named = !vma.range.overlapping(&named, |r| *r).is_empty();
                if is_its_own {
                    found += usize::from(is_named || plan.has_names());
                    if hints && (is_named || plan.region_at(vma.range).is_some()) {
                        vma.sized = plan.hints_for(vma.range, vma.range, pages);
                    }
                } else if let Some(region) =
                    index.find(&self.report.program, &vma.name, vma.range.size())
                {
                    (vma.planned, vma.fills, found) =
                        (region.hot_in(vma.range), region.fills, found + 1);
                    if hints && vma.segment.is_none() {
                        vma.sized = plan.hints_in(region, vma.range, pages);
                        vma.planned = Range::merge(
                            vma.sized.iter().filter(|h| h.size >= pages.huge).map(|h| h.range),
                        );
                    }
                }
            }
            let code = plan.code.as_ref().filter(|_| settings.code.is_some());
            let has_code = code.is_some_and(|code| self.code.follow(code, pages.huge));
            self.report.planned_mappings =
                self.report.planned_mappings.max(found + usize::from(has_code));
            self.report.has_planned_code |= has_code;
        }
        self.mark_planned(&ranked);
        let planned = self.space.vmas.iter().filter(|vma| !vma.planned.is_empty());
        for middle in
            Vec::from_iter(planned.map(|vma| vma.range.start + vma.range.size().scale(0.5)))
        {
            self.lead_to_file(middle, now);
        }
        // A small size would override the program's own advice, so that must be known.
        if self.space.vmas.iter().filter(|vma| !vma.sized.is_empty()).count() > sized_before {
            self.want(Task::Flags, now);
        }
    }

    /// A stretched range takes the blocks whose middles it covers. Exact ones must cover a block whole.
    fn mark_planned(&mut self, exact: &[Range]) {
        let (size, merged) = (self.space.pages.huge, Range::merge(exact.iter().copied()));
        let stretched = self.space.vmas.iter().flat_map(|vma| &vma.planned);
        let half = size.scale(0.5);
        let stretched =
            Vec::from_iter(stretched.map(|r| (Range::new(r.start - half, r.end - half), 0)));
        let whole = |range: Range| {
            range
                .overlapping(&merged, |r| *r)
                .first()
                .map_or(range, |m| m.inner(size))
                .intersect(range.outer(size))
        };
        let ranked = exact
            .iter()
            .zip(0..)
            .map(|(&range, i)| (whole(range), u16::try_from(i).unwrap_or(u16::MAX)));
        for (range, rank) in ranked.chain(stretched) {
            let span = self.space.span(range);
            self.space.blocks[span]
                .iter_mut()
                .for_each(|block| _ = block.planned.get_or_insert(rank));
        }
        for vma in &mut self.space.vmas {
            vma.planned.extend(vma.range.overlapping(&merged, |r| *r));
        }
    }

    /// Gives each range the largest size that it holds, for hints.
    fn size_ranges(&mut self, ranges: &[Range]) {
        let sizes = self.space.pages.with_groups();
        for (i, &range) in ranges.iter().enumerate().filter(|_| self.abilities.hints) {
            let size =
                sizes.into_iter().rfind(|&size| !range.inner(size).is_empty()).unwrap_or(sizes[0]);
            let (rank, blocks) = (rank_of(i, ranges.len()), range.inner(size.min(sizes[2])));
            let first = self.space.vmas.partition_point(|vma| vma.range.end <= range.start);
            for vma in self.space.vmas[first..].iter_mut().take_while(|v| v.range.start < range.end)
            {
                vma.sized.push(Hint::new(rank, size, blocks));
                // The ends would be rounded to the nearest huge page.
                vma.sized.extend(
                    (size >= sizes[2] && blocks != range).then(|| Hint::new(rank, sizes[1], range)),
                );
            }
        }
    }

    pub fn forget_plan(&mut self) {
        self.space
            .vmas
            .iter_mut()
            .for_each(|vma| (vma.planned, vma.sized, vma.fills) = Default::default());
        self.space.blocks.iter_mut().for_each(|block| block.planned = None);
    }

    /// Its mappings, with pagefit's huge pages as their hot parts.
    pub fn as_plan(&self) -> Plan {
        let size = self.space.pages.huge;
        let region = |vma: &Vma| {
            let blocks = self.space.blocks_in(vma.range);
            PlannedRegion {
                program: self.report.program.clone(),
                pid: 0,
                instance: None,
                name: vma.name.clone(),
                range: vma.range,
                resident: blocks.iter().map(|block| block.resident).sum(),
                fills: false,
                hot: Range::merge(blocks.iter().filter(|b| b.ours).map(|b| Range::at(b.at, size))),
            }
        };
        let regions = self.space.vmas.iter().map(region).filter(|r| r.resident > Bytes::ZERO);
        let ours = self.space.blocks.iter().filter(|block| block.ours);
        let samples = |block: &Block| (block.heat.stall / self.sample_weight()) as u64;
        let translations = ours.map(|b| Translation { start: b.at, size, samples: samples(b) });
        Plan::of_tuning(
            self.abilities.tlb.clone(),
            self.space.pages,
            regions.collect(),
            translations.collect(),
        )
    }
}
