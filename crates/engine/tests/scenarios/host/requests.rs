//! What the simulated host finds in its processes' memory, and how it changes that.

use super::super::machine::*;
use super::*;
use pagefit_engine::*;
use pagefit_types::code::Occupancy;
use pagefit_types::journal::Entry;
use pagefit_types::memory::{Advice, Content, Origin, Residency, SkipReason, Waste};
use pagefit_types::profile::{Kind, Sample};
use pagefit_types::{Address, Bytes, Range};
use std::time::Duration;

impl Host {
    pub(super) fn usage(&mut self, pid: Pid) -> Usage {
        let process = self.processes.get_mut(&pid).unwrap();
        let [anonymous, shared, files] = *self.sizes.entry(pid).or_insert_with(|| {
            let mut sizes = [Bytes::ZERO; 3];
            for region in process.regions.iter().map(|&i| &self.regions[i]) {
                sizes[match region.origin {
                    Origin::Shared { .. } => 1,
                    Origin::Mapped { .. } => 2,
                    _ => 0,
                }] += region.resident();
            }
            sizes
        });
        let is_replaced = std::mem::take(&mut process.is_replaced);
        Usage {
            pid,
            anonymous,
            shared,
            files,
            is_job: process.is_job,
            is_replaced,
            inherited: None,
        }
    }

    pub(super) fn flags(&self, pid: Pid) -> Vec<VmaFlags> {
        let process = &self.processes[&pid];
        let flags = |&Region { range, advice, has_lazy_free, .. }: &Region| VmaFlags {
            start: range.start,
            advice,
            is_opted_out: process.has_opted_out,
            has_lazy_free,
        };
        process.regions.iter().map(|&i| flags(&self.regions[i])).collect()
    }

    fn find(&self, pid: Pid, at: Address) -> Option<(usize, usize)> {
        let &i =
            self.processes[&pid].regions.iter().find(|&&i| self.regions[i].range.contains(at))?;
        Some((i, self.regions[i].index(at)))
    }

    pub(super) fn serve(&mut self, pid: Pid, request: Request, took: Duration) -> Reply {
        let process = self.processes.get_mut(&pid).unwrap();
        let identity =
            || Identity { program: "/bin/program".into(), name: "program".into(), instance: None };
        match request {
            Request::Watch if process.is_closed => {
                return Reply::Refused { identity: identity(), why: "closed".into() };
            }
            Request::Watch => {
                (process.watches, process.sampled, process.cpu) =
                    (process.watches + 1, None, Duration::ZERO);
                let journal = process.journal.iter().copied().collect();
                return Reply::Watched {
                    identity: identity(),
                    age: process.age,
                    abilities: self.abilities.clone(),
                    journal,
                };
            }
            Request::Scan { skip, code, leads } => {
                for &i in &process.regions {
                    let region = &mut self.regions[i];
                    region.has_had_a_lead |= leads.iter().any(|lead| lead.overlaps(region.range));
                }
                let scan = self.scan(pid, &skip, code);
                self.now += self.scan_delay;
                return Reply::Scanned(scan);
            }
            Request::Sample { slowdown, code, .. } => {
                return Reply::Sampled(self.sample(pid, slowdown, code));
            }
            Request::Inspect(blocks) => {
                return Reply::Inspected(
                    blocks.iter().take(64).map(|&at| self.inspect(pid, at)).collect(),
                );
            }
            Request::Peek(pages) => {
                return Reply::Peeked(pages.iter().map(|&at| self.peek(pid, at)).collect());
            }
            Request::Loops => {
                let regions = process.regions.iter().map(|&i| &self.regions[i]);
                let faulting = regions.filter_map(|region| {
                    region.running_loop().filter(|&(at, _)| !region.blocks[at].huge)
                });
                let seen =
                    faulting.filter(|_| self.has_sampler && self.rng.f64() >= self.flakiness);
                return Reply::Loops(seen.map(|(_, found)| found).collect());
            }
            Request::InspectCode(regions) => {
                let occupancy = |at: &Address| {
                    let i = (at.since(TEXT) / PAGES.huge) as usize;
                    let huge = process.text.mapped.contains(&i)
                        || process.text.follows && process.text.cached.contains(&i);
                    let clusters = process.text.regions.get(i)?.0;
                    Some(Occupancy { clusters, resident: Bytes::kib(64) * clusters.into(), huge })
                };
                return Reply::CodeInspected(regions.iter().map(occupancy).collect());
            }
            Request::Change { changes, limit } => {
                return self.change(pid, &changes[..self.batch_size(&changes, limit)], took);
            }
            Request::Hint { hints, awaited } => {
                process.journal.retain(|entry| entry.hint().is_none());
                process.journal.extend(
                    awaited.into_iter().map(|at| Entry::Collapsed { at, added: Bytes::ZERO }),
                );
                process.journal.extend(hints.iter().map(|&hint| Entry::Hinted(hint)));
                process.hints.clone_from(&hints);
                return Reply::Hinted(Some(hints));
            }
            Request::MarkIdle(blocks) => process.marked = blocks,
            Request::ReadIdle => {
                let marked = std::mem::take(&mut process.marked);
                let is_used = |(i, block): (usize, usize)| {
                    self.regions[i]
                        .heat
                        .iter()
                        .any(|(blocks, stall)| blocks.contains(&block) && *stall > 0.0)
                };
                let touched = marked
                    .into_iter()
                    .map(|at| (at, self.find(pid, at).is_some_and(is_used)))
                    .collect();
                return Reply::Idle { touched, is_short: self.is_short };
            }
            Request::SaveJournal(blocks) => {
                process.journal.retain(|entry| entry.block().is_none());
                process
                    .journal
                    .extend(blocks.into_iter().map(|(at, added)| Entry::Collapsed { at, added }));
            }
            Request::Estimate { blocks, pages } => {
                let blocks =
                    blocks.iter().take(ESTIMATED).map(|&at| self.estimate(pid, at)).collect();
                return Reply::Estimated {
                    blocks,
                    pages: pages.iter().map(|&at| self.content(pid, at)).collect(),
                };
            }
            Request::Flags => {}
        }
        Reply::Nothing
    }

    fn scan(&self, pid: Pid, skip: &[u64], code: bool) -> Scan {
        let (process, mut scan) = (&self.processes[&pid], Scan::default());
        for region in process.regions.iter().map(|&i| &self.regions[i]) {
            let (mut origin, mut is_read) = (region.origin.clone(), true);
            if let Origin::Mapped { refusal, .. } = &mut origin {
                *refusal = if region.has_had_a_lead { *refusal } else { Some(SkipReason::Cold) };
                is_read = refusal.is_none();
            }
            match region.is_unsuitable {
                true => scan.unsuitable.push(region.range),
                false => scan.mappings.push((region.range, origin)),
            }
            let read = region.blocks.iter().enumerate().filter(|_| {
                is_read && region.origin.segment().is_none_or(|s| !skip.contains(&s.id))
            });
            let seen = |(i, block): (usize, &Block)| Residency {
                at: region.at(i),
                resident: PAGES.base * block.resident,
                huge: Some(block.huge),
            };
            scan.blocks.extend(read.filter(|(_, block)| block.resident > 0).map(seen));
        }
        let range = Range::at(TEXT, PAGES.huge * process.text.regions.len() as u64);
        let text = CodeVma {
            range,
            offset: Bytes::ZERO,
            inode: 7,
            name: "/bin/program".into(),
            is_open: true,
        };
        scan.code.extend((code && !range.is_empty()).then_some(text));
        Scan {
            is_near_limit: self.refusal == Some(SkipReason::MemoryLimit),
            runs_a_vm: process.runs_a_vm,
            ..scan
        }
    }

    fn sample(&mut self, pid: Pid, slowdown: u32, code: bool) -> Sampled {
        let (process, rng, mut samples) =
            (self.processes.get_mut(&pid).unwrap(), &mut self.rng, Vec::new());
        let (since, before) =
            process.sampled.replace((self.now, slowdown)).unwrap_or((self.now, slowdown));
        let cpu = (self.now - since).mul_f64(process.load);
        process.cpu += cpu;
        process.major_faults += u64::from(process.reads_from_disk);
        let heat = process
            .regions
            .iter()
            .flat_map(|&i| self.regions[i].heat.iter().map(move |heat| (i, heat)));
        let small = heat
            .filter(|(_, heat)| self.is_logging && heat.1 > 0.0)
            .map(|(i, (blocks, _))| blocks.len() - self.regions[i].huge_in(blocks.clone()));
        let fitting =
            self.abilities.tlb_reach.share_of(PAGES.huge * small.sum::<usize>() as u64).min(1.0);
        let ticks = (cpu.div_duration_f64(ms(before.into())) + rng.f64()) as u32;
        let sample =
            |at, kind| Sample { weight_ns: Some(before * 1_000_000), ..Sample::new(at, 0, kind) };
        for _ in (0..ticks).filter(|_| self.has_sampler) {
            let (mut left, regions) =
                (rng.f64(), process.regions.iter().map(|&i| &self.regions[i]));
            let mut falls_in = |share: f64| (left < share, left -= share).0;
            let stalled = regions
                .flat_map(|r| r.heat.iter().map(move |heat| (r, heat)))
                .find(|(_, heat)| falls_in(heat.1));
            if let Some((region, block)) =
                stalled.map(|(region, heat)| (region, rng.usize(heat.0.clone())))
            {
                let page = PAGES.base * rng.u64(..region.blocks[block].touched.max(1));
                let at = if region.is_inexact { region.at(0) } else { region.at(block) + page };
                // Hot blocks that fit the TLB between them do not miss it.
                let hit = if region.blocks[block].huge { 1.0 } else { fitting };
                let is_removed = rng.f64() < self.removed * hit;
                let kind = if is_removed { Kind::Access } else { Kind::Miss };
                samples.extend(
                    (!is_removed || self.sees_refills)
                        .then(|| Sample { inexact: region.is_inexact, ..sample(at, kind) }),
                );
            }
            let mut left = rng.f64();
            let running = process
                .text
                .regions
                .iter()
                .position(|region| code && (left < region.1, left -= region.1).0);
            samples
                .extend(running.map(|i| sample(TEXT + PAGES.huge * i as u64, Kind::Instruction)));
        }
        Sampled {
            samples,
            sampler: self.has_sampler.then(|| "timer".into()),
            cpu: process.cpu,
            system: process.cpu / 2,
            minor_faults: process.cpu.as_micros() as u64 / 4,
            major_faults: process.major_faults,
            ..Sampled::default()
        }
    }

    fn inspect(&self, pid: Pid, at: Address) -> Option<Bytes> {
        let (region, block) =
            self.find(pid, at).map(|(i, b)| (&self.regions[i], self.regions[i].blocks[b]))?;
        let blank = block.resident.saturating_sub(block.touched - block.zeros);
        (!region.is_forked && block.resident > 0).then(|| PAGES.base * blank)
    }

    fn estimate(&self, pid: Pid, at: Address) -> Option<Waste> {
        let block = self.find(pid, at).map(|(i, b)| self.regions[i].blocks[b])?;
        let is_large = block.huge || block.is_partial;
        let zeros = self.inspect(pid, at)? * (is_large && block.touched > block.zeros).into();
        let is_left = block.is_partial && self.abilities.sees_freed;
        Some(Waste { zeros, freed: PAGES.base * (FULL - block.resident) * is_left.into() })
    }

    /// A block's data comes first, and then the zeros that the program uses.
    fn content(&self, pid: Pid, at: Address) -> Content {
        let (block, page) =
            (at.align_down(PAGES.huge), at.since(at.align_down(PAGES.huge)) / PAGES.base);
        match self.find(pid, block).map(|(i, b)| self.regions[i].blocks[b]) {
            Some(block) if page < block.touched - block.zeros => Content::Data,
            _ => Content::Zeros,
        }
    }

    /// A block's touched pages are taken to begin at the one that is asked for.
    fn peek(&self, pid: Pid, at: Address) -> Content {
        match self.find(pid, at).map(|(i, b)| self.regions[i].blocks[b]) {
            Some(block) if block.touched > block.zeros => Content::Data,
            Some(block) if block.resident > 0 => Content::Zeros,
            _ => Content::Absent,
        }
    }

    fn change(&mut self, pid: Pid, changes: &[Change], stall: Duration) -> Reply {
        let (failure, before) = (self.failure.clone(), self.is_logging.then(|| self.held()));
        let mut outcomes = Vec::new();
        for &change in changes.iter().filter(|_| failure.is_none()) {
            self.tries += 1;
            let is_flaky = self.rng.f64() < self.flakiness;
            let flake = [SkipReason::Busy, SkipReason::Fragmented, SkipReason::Refused]
                [self.rng.usize(..3)];
            outcomes.push(if is_flaky { Err(flake) } else { self.make(pid, change) });
            if matches!(
                outcomes.last(),
                Some(Err(SkipReason::Fragmented | SkipReason::MemoryLimit))
            ) {
                break;
            }
        }
        if let Some((before, after)) = before.map(|before| (before, self.held())) {
            self.peak.added = self.peak.added.max(if after.added > before.added {
                after.added
            } else {
                Bytes::ZERO
            });
            self.peak.huge =
                self.peak.huge.max(if after.huge > before.huge { after.huge } else { Bytes::ZERO });
            self.stalls.push((self.now - stall, stall));
        }
        let aside = (self.warming_time + self.run_delay) * outcomes.len() as u32;
        Reply::Changed { outcomes, stall, aside, checks: self.check_time, failure }
    }

    fn make(&mut self, pid: Pid, change: Change) -> Outcome {
        let (at, found, process) = (
            change.address(),
            self.find(pid, change.address()),
            self.processes.get_mut(&pid).unwrap(),
        );
        let text = (at.since(TEXT) / PAGES.huge) as usize;
        let (region, i) = match (change, found) {
            (Change::CollapseFile { .. }, _) if process.text.is_refused => {
                return Err(SkipReason::Refused);
            }
            (Change::CollapseFile { most, .. }, _) => {
                return Ok((most, process.text.cached.insert(text)).0);
            }
            (Change::Remap(_), _) => {
                return Ok((Bytes::ZERO, found.is_none() && process.text.mapped.insert(text)).0);
            }
            (_, Some((region, i))) => (&mut self.regions[region], i),
            (_, None) => return Err(SkipReason::Unsuitable),
        };
        let block = &mut region.blocks[i];
        match change {
            Change::Prefault(_) if block.resident > 0 => Err(SkipReason::Busy),
            Change::Collapse { .. } | Change::Prefault(_) => {
                let (added, is_lifted) = (
                    PAGES.base * (FULL - block.resident),
                    matches!(change, Change::Collapse { lift: Some(_), .. }),
                );
                let guards = [
                    (region.is_unsuitable, SkipReason::Unsuitable),
                    (region.is_forked && block.resident > 0, SkipReason::Shared),
                    (
                        process.has_opted_out || region.advice == Some(Advice::Small) && !is_lifted,
                        SkipReason::OptedOut,
                    ),
                    (region.has_lazy_free, SkipReason::LazilyFreed),
                    (
                        matches!(change, Change::Collapse { most, .. } if added > most),
                        SkipReason::Sparse,
                    ),
                ];
                guards
                    .into_iter()
                    .find(|guard| guard.0)
                    .map(|guard| guard.1)
                    .or(self.refusal)
                    .map_or(Ok(()), Err)?;
                process.journal.insert(match region.origin.segment() {
                    Some(segment) => {
                        Entry::Shared { segment: segment.id, offset: segment.offset_of(at), added }
                    }
                    None => Entry::Collapsed { at, added },
                });
                (block.huge, block.by_pagefit, block.resident, block.is_partial) =
                    (true, true, FULL, false);
                block.collapses += 1;
                Ok(added)
            }
            Change::Advise { range, from, to } => {
                let stops_own = (region.advice, to) == (Some(Advice::Large), Advice::Small);
                ((region.advice == from || stops_own) && region.range == range)
                    .then_some(())
                    .ok_or(SkipReason::OptedOut)?;
                region.advice = Some(to);
                process.journal.insert(Entry::Advised(range, to));
                Ok(Bytes::ZERO)
            }
            _ if region.is_forked || region.origin.segment().is_some() => Err(SkipReason::Shared),
            Change::SplitPartial(_) if !block.is_partial => Err(SkipReason::Cold),
            _ => {
                if matches!(change, Change::Split(_)) {
                    process.hints.retain(|hint| !hint.range.contains(change.address()));
                }
                if self.abilities.split_frees && (block.huge || block.is_partial) {
                    (block.touched, block.zeros) = (block.touched - block.zeros, 0);
                    block.resident = block.touched;
                }
                (block.huge, block.is_partial) = (false, false);
                Ok(PAGES.base * block.resident)
            }
        }
    }

    /// The pagefit kernel's worker makes huge each block that is hinted so.
    pub fn promote(&mut self, pid: Pid) {
        let huge = self.processes[&pid].hints.iter().filter(|hint| hint.size >= PAGES.huge);
        for at in Vec::from_iter(huge.flat_map(|hint| hint.range.steps(PAGES.huge))) {
            let (region, i) = self.find(pid, at).unwrap();
            let block = &mut self.regions[region].blocks[i];
            if block.resident == FULL && !block.huge {
                (block.huge, block.by_pagefit) = (true, true);
            }
        }
    }

    /// Splits what the journals list, as `attach --undo` does.
    pub fn undo(&mut self) {
        for (pid, process) in self.processes.clone() {
            process
                .journal
                .iter()
                .filter_map(Entry::block)
                .for_each(|at| _ = self.make(pid, Change::Split(at)));
        }
    }
}
