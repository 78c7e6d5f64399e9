//! Fills in the report of a process.

use crate::constants::MAX_REPORTED_MAPPINGS;
use crate::cost::{CostModel, Heat};
use crate::process::Process;
use crate::space::{Block, Vma};
use crate::{Goal, Settings};
use crate::{MappingReport, Planned, ProcessReport, Report};
use pagefit_types::Bytes;
use pagefit_types::memory::{Advice, SkipReason};
use std::collections::BTreeMap;

impl Process {
    /// None if it has not been judged, or waits for its turn.
    fn why_small(&self, vma: &Vma, block: &Block) -> Option<SkipReason> {
        // A hint explains a wait, but must not hide trouble such as fragmentation.
        let own = block.skipped.or(self.report.held_up);
        let hinted = self.hints.explain(block.at, self.is_near_limit);
        let hinted = hinted.filter(|&reason| own.is_none() || reason != SkipReason::Hinted);
        vma.barred().or(hinted).or(own)
    }

    /// Why each block stays small, with its memory.
    pub fn small_blocks(&self) -> impl Iterator<Item = (SkipReason, Bytes)> {
        self.space.vmas.iter().flat_map(move |vma| {
            let small = self.space.blocks_in(vma.range).iter().filter(|block| !block.huge);
            let refused = vma.file_refusal().filter(|_| vma.history.heat.at_least() > 0.0);
            let small =
                small.filter_map(move |block| Some((self.why_small(vma, block)?, block.resident)));
            small.chain(refused.map(|reason| (reason, vma.range.size())))
        })
    }

    fn describe_mapping(&self, vma: &Vma, is_counted: impl Fn(&Block) -> bool) -> MappingReport {
        let ((resident, huge, left_small), barred) = (Default::default(), vma.file_refusal());
        let mut mapping = MappingReport {
            name: vma.name.clone(),
            range: vma.range,
            resident,
            huge,
            left_small,
            barred,
        };
        for block in self.space.blocks_in(vma.range).iter().filter(|block| is_counted(block)) {
            mapping.resident += block.resident;
            *match block.huge {
                true => &mut mapping.huge,
                false => {
                    let reason = self.why_small(vma, block).unwrap_or(SkipReason::Waiting);
                    mapping.left_small.entry(reason).or_default()
                }
            } += block.resident;
        }
        mapping
    }

    /// Keeps each hot mapping of a file as it last was near its own peak. Files come and go by themselves.
    pub fn describe_files(&mut self) {
        for vma in self
            .space
            .vmas
            .iter()
            .filter(|vma| vma.is_file() && vma.barred() != Some(SkipReason::Cold))
        {
            let (blocks, files) = (self.space.blocks_in(vma.range), &self.report.files);
            let heat = blocks.iter().map(|block| block.heat).fold(vma.history.heat, Heat::plus);
            let is_hot =
                heat.at_least() > 0.0 || !vma.planned.is_empty() || blocks.iter().any(|b| b.ours);
            let known =
                files.iter().position(|f| f.name == vma.name && f.range.overlaps(vma.range));
            let now = self.describe_mapping(vma, |_| true);
            match known {
                Some(i) if now.resident >= files[i].resident.scale(0.9) => {
                    self.report.files[i] = now
                }
                None if is_hot && files.len() < MAX_REPORTED_MAPPINGS => {
                    self.report.files.push(now)
                }
                _ => {}
            }
        }
    }

    /// Sorts the memory into huge, and small by reason, if the process is near its peak.
    pub fn describe(&mut self) {
        if !self.is_near_peak() {
            return;
        }
        let raised = self.note_size();
        let (space, mut report) = (&self.space, self.report.clone());
        (report.mappings, report.left_small, report.huge_already) = Default::default();
        let mappings = space.vmas.iter().map(|vma| vma.range).collect();
        report.planned =
            Planned { mappings, is_exact: report.planned.is_exact, ..Planned::default() };
        let add = |total: &mut BTreeMap<_, Bytes>, part: &MappingReport| {
            part.left_small.iter().for_each(|(&why, &size)| *total.entry(why).or_default() += size)
        };
        for vma in &space.vmas {
            let (blocks, planned) =
                (space.blocks_in(vma.range), self.describe_mapping(vma, |b| b.planned.is_some()));
            report.planned.huge += planned.huge;
            for (reason, part) in
                vma.planned.iter().filter_map(|part| Some((vma.file_refusal()?, part)))
            {
                *report.planned.left_small.entry(reason).or_default() +=
                    part.intersect(vma.range).size();
            }
            add(&mut report.planned.left_small, &planned);
            if !blocks.is_empty() && !vma.is_file() {
                let is_advised = vma.history.advice == Some(Advice::Large);
                let others = blocks.iter().filter(|b| b.huge && !b.ours && !is_advised);
                report.huge_already += others.map(|block| block.resident).sum();
                let mapping = self.describe_mapping(vma, |_| true);
                add(&mut report.left_small, &mapping);
                report.mappings.push(mapping);
            }
        }
        // The kernel's count of resident memory lags behind the page tables.
        let scanned = space.totals.huge + report.left_small.values().copied().sum();
        (report.huge, report.resident) = (space.totals.huge, report.resident.max(scanned));
        report.added = raised.max(space.totals.added + space.moved) + report.added_to_shared;
        report.mappings.sort_by_key(|mapping| std::cmp::Reverse(mapping.resident));
        report.mappings.truncate(MAX_REPORTED_MAPPINGS);
        self.report = report;
    }

    pub fn finish(mut self, settings: &Settings, all: &mut Report) -> ProcessReport {
        self.describe();
        self.describe_files();
        self.report.files.sort_by_key(|file| std::cmp::Reverse(file.resident));
        let mut report = ProcessReport { wasted: self.space.totals.wasted, ..self.report };
        if settings.goal == Goal::Record {
            self.recorder.finish(all);
        } else if settings.code.is_some() {
            report.code = self.code.report(&self.space);
            report.added += report.code.as_ref().map_or(Bytes::ZERO, |code| code.added);
        }
        // A few times can be chance.
        if report.is_untouched() && report.transient.0 >= 8 {
            report.obstacle.get_or_insert(report.transient.1.clone());
        }
        report
    }

    /// Works out the share of its time that waits for memory now, and that would without pagefit.
    pub fn compare(&mut self, costs: &CostModel) {
        if self.trial.is_precise() && self.misses.count() >= 100.0 && self.cpu >= 0.5 {
            let stall = |blocks: &mut dyn Iterator<Item = &Block>| {
                blocks.map(|b| b.heat.stall).sum::<f64>()
            };
            let ours = stall(&mut self.space.blocks.iter().filter(|b| b.ours))
                / stall(&mut self.space.blocks.iter()).max(1e-9);
            let (after, removed) = ((self.misses.stall / self.cpu).min(1.0), self.removed(costs));
            let saved = after * ours * removed / (1.0 - removed);
            self.report.stalled_before = Some(100.0 * (after + saved) / (1.0 + saved));
            self.report.stalled_after = Some(100.0 * after);
        }
    }
}
