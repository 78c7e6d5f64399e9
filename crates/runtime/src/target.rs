//! One process that the engine watches, and how it is read.

use crate::Shared;
use crate::alarms::Alarms;
use crate::guard::Guard;
use crate::guard::mapping_at;
use crate::journal::Journal;
use crate::standing_hints::Hints;
use crate::warming::Warming;
use pagefit_engine::{Abilities, CodeVma, Reply, Sampled, Scan};
use pagefit_import::naming::Landmarks;
use pagefit_import::symbols::Sites;
use pagefit_linux::backend::{Backend, Starter};
use pagefit_linux::maps::Mapping;
use pagefit_linux::process::Stat;
use pagefit_linux::thp::Mode;
use pagefit_linux::waste::{self, Estimator};
use pagefit_linux::{Capabilities, Process};
use pagefit_sample::sampler::{Layout, Needs, Sampler, Source, Subject};
use pagefit_sample::stores::store_loops;
use pagefit_types::journal::Entry;
use pagefit_types::memory::{Content, Origin, SkipReason, StoreLoop};
use pagefit_types::profile::{Kind, Sample};
use pagefit_types::{Address, Bytes, PageSizes, Range};
use std::rc::Rc;
use std::time::{Duration, Instant};

/// One inspection ends after this long, so that other work gets its turn.
const INSPECTION: Duration = Duration::from_millis(4);

pub struct Target {
    pub process: Process,
    pub backend: Backend,
    pub pages: PageSizes,
    pub guard: Guard,
    pub alarms: Alarms,
    pub warming: Warming,
    /// How long the last collapse took.
    pub collapse_time: Duration,
    pub hints: Option<Hints>,
    /// Its own, and the one that takes the changes to shared memory.
    pub journals: Option<(Rc<Journal>, Rc<Journal>)>,
    /// Its code, data files and shared memory at the last scan, which is what the engine's changes are about.
    pub scanned: Vec<Mapping>,
    /// Whether pagefit started it, so that it is nobody's live service.
    is_launched: bool,
    layout: Layout,
    estimator: Estimator,
    sampler: Option<Sampler>,
    /// When it was opened, and when it was last seen.
    stats: Option<(Stat, Stat)>,
}

/// Numbers the place at `ip` in a mapping of code.
fn site(code: &Mapping, ip: Address, process: &Process, sites: &mut Sites) -> Option<u32> {
    match code.inode {
        0 if code.name.starts_with("[v") => sites.labelled(&code.name),
        0 => sites.generated(process.pid().0 as u32, ip),
        inode => {
            let offset = (code.offset + ip.since(code.range.start)).0;
            sites.in_file(&code.name, inode, offset, || process.dir.mapped_file(code))
        }
    }
}

fn code_vma(mapping: &Mapping) -> CodeVma {
    let Mapping { range, offset, inode, .. } = *mapping;
    let is_open =
        if inode == 0 { mapping.is_private_data() } else { &mapping.permissions == b"r-xp" };
    CodeVma { range, offset, inode, name: mapping.name.clone(), is_open }
}

impl Target {
    pub fn new(
        mut process: Process,
        capabilities: &Capabilities,
        starter: Starter,
        is_trusted: bool,
    ) -> Self {
        let pages = capabilities.thp.pages;
        Self {
            is_launched: matches!(starter, Starter::Pagefit(_)),
            backend: Backend::new(&mut process, capabilities, starter),
            pages,
            guard: Guard::new(capabilities, is_trusted),
            alarms: Alarms::default(),
            warming: Warming::default(),
            collapse_time: Duration::MAX,
            hints: capabilities.hints.then(|| Hints::open(&process, pages)).flatten(),
            journals: None,
            scanned: Vec::new(),
            layout: Layout::default(),
            estimator: Estimator::new(&capabilities.thp),
            sampler: None,
            stats: process.dir.stat().map(|stat| (stat.clone(), stat)),
            process,
        }
    }

    pub fn keep_journals(&mut self, own: Rc<Journal>, top: Rc<Journal>) {
        self.hints
            .iter_mut()
            .for_each(|hints| hints.standing.extend(own.entries().iter().filter_map(Entry::hint)));
        self.journals = Some((own, top));
    }

    pub fn journal(&self) -> Vec<Entry> {
        self.journals.as_ref().map(|(own, _)| own.entries()).unwrap_or_default()
    }

    pub fn abilities(&self, capabilities: &Capabilities) -> Abilities {
        let (thp, tlb) = (&capabilities.thp, capabilities.tlb);
        Abilities {
            pages: thp.pages,
            tlb: (tlb.name.into(), tlb.entries),
            tlb_reach: thp.pages.base * tlb.base_entries.into(),
            code_tlb: tlb.code,
            collapse: capabilities.makes_huge_pages(),
            // Only a first touch says which node a page belongs on.
            prefault: capabilities.makes_huge_pages()
                && capabilities.prefault
                && !capabilities.several_nodes
                // Before Linux 6.7 a fill that takes huge faults looks like one that needs help.
                && (capabilities.pagemap_scan || thp.huge != Some(Mode::Always)),
            split: capabilities.advise,
            split_frees: capabilities.split_frees,
            sees_freed: self.estimator.sees_freed(),
            // 6.7's `PAGEMAP_SCAN` is the nearest feature that can be probed.
            remaps: capabilities.pagemap_scan,
            advise: capabilities.advise && self.backend.can_advise(),
            hints: self.hints.is_some(),
            is_always: thp.is_always(),
            // While 2 MiB pages are enabled, advice for an mTHP size would bring 2 MiB faults too.
            needs_advice: thp.needs_advice() && !capabilities.makes_huge_pages(),
        }
    }

    pub fn refresh_threads(&mut self) {
        self.backend.threads.refresh(&self.process);
    }

    pub fn is_bursting(&self) -> bool {
        self.sampler.as_ref().is_some_and(|sampler| sampler.deadline().is_some())
    }

    pub fn scan(
        &mut self,
        skip: &[u64],
        leads: &[Range],
        code: bool,
        landmarks: Option<&mut Landmarks>,
    ) -> Option<Scan> {
        let (mut all, huge) = (self.process.mappings().ok()?, self.pages.huge);
        let mut scan =
            Scan { mappings: self.guard.tunable(&self.process, &all), ..Scan::default() };
        let is_roomy = |m: &&Mapping| !m.range.inner(huge).is_empty();
        let is_unsuitable = |m: &&Mapping| {
            m.is_anonymous() && m.range.overlapping(&scan.mappings, |t| t.0).is_empty()
        };
        // Such a mapping matters only where the engine knows of memory in it.
        let known = all
            .iter()
            .filter(is_roomy)
            .filter(is_unsuitable)
            .filter(|m| !m.range.overlapping(leads, |r| *r).is_empty());
        scan.unsuitable = known.map(|mapping| mapping.range).collect();
        self.guard.files.judge(&self.process.dir, (&mut scan.mappings, &all), leads);
        let is_recorded = landmarks.is_some();
        // A verdict must know how much of a refused file is huge already.
        let is_of_use = |origin: &Origin| match origin {
            Origin::Mapped { refusal: Some(why), .. } => is_recorded && *why != SkipReason::Cold,
            _ => true,
        };
        let read = scan.mappings.iter().filter(|(_, origin)| {
            is_of_use(origin) && origin.segment().is_none_or(|s| !skip.contains(&s.id))
        });
        let mut read =
            Vec::from_iter(read.map(|mapping| mapping.0).chain(scan.unsuitable.iter().copied()));
        read.sort_unstable();
        for range in read {
            self.process.scan(range, self.pages, leads, &mut scan.blocks).ok()?;
        }
        scan.code = all.iter().filter(|mapping| code && mapping.is_code()).map(code_vma).collect();
        let may_waste = scan.blocks.iter().any(|block| block.huge != Some(false));
        scan.is_near_limit =
            (self.hints.is_some() || may_waste) && self.guard.headroom(&self.process) < huge * 2;
        scan.runs_a_vm = waste::runs_a_vm(&all);
        // An exit or an exec during the scan makes everything look empty.
        self.process.is_current().then_some(())?;

        landmarks.into_iter().for_each(|known| known.observe(&self.process.dir, &all));
        let readable = all.iter().filter(|m| m.is_private_data() || m.is_anonymous_data());
        self.layout = Layout {
            sampled: scan.mappings.iter().map(|mapping| mapping.0).collect(),
            readable: readable.map(|m| m.range).collect(),
            blocks: scan.blocks.clone(),
        };
        all.retain(|mapping| mapping.is_code() || mapping.segment().is_some());
        self.scanned = all;
        self.guard.notice_opt_in(&self.process, &self.backend);
        Some(scan)
    }

    pub fn sample(
        &mut self,
        source: Option<Source>,
        (slowdown, needs_timer): (u32, bool),
        (code, names): (bool, bool),
        shared: &mut Shared,
    ) -> Sampled {
        let needs =
            Needs { code, each_phase: names && self.is_launched, coldness: shared.demand.is_short };
        let (now, process, backend, layout, pages) =
            (shared.start.elapsed(), &self.process, &mut self.backend, &self.layout, self.pages);
        if self.sampler.is_none() {
            self.sampler =
                source.and_then(|source| Sampler::new(source, &shared.capabilities, now));
        }
        let mut sampled = Sampled::default();
        if let Some((first, last)) = &mut self.stats {
            *last = process.dir.stat().unwrap_or(last.clone());
            sampled.cpu = last.cpu_time.saturating_sub(first.cpu_time);
            sampled.system =
                sampled.cpu.saturating_sub(last.user_time.saturating_sub(first.user_time));
            sampled.minor_faults = last.minor_faults.saturating_sub(first.minor_faults);
            sampled.major_faults = last.major_faults.saturating_sub(first.major_faults);
        }
        let Some(sampler) = &mut self.sampler else { return sampled };
        if sampler.is_buffered() || sampler.due() <= now {
            sampler.poll(
                Subject { process, backend, layout, pages, now, needs },
                &mut |sample, ip| {
                    let place = ip
                        .filter(|_| names)
                        .and_then(|ip| Some((mapping_at(&self.scanned, ip)?, ip)));
                    let function = place
                        .and_then(|(mapping, ip)| site(mapping, ip, process, &mut shared.sites));
                    sampled.samples.extend(
                        (code || sample.kind != Kind::Instruction)
                            .then_some(Sample { function, ..sample }),
                    );
                },
            );
        }
        sampler.set_slowdown(slowdown);
        sampler.needs_timer = needs_timer;
        Sampled {
            sampler: Some(sampler.name().into()),
            unknown: sampler.unknown(),
            is_patchy: sampler.is_patchy(),
            failure: sampler.failure().map(|error| error.to_string()),
            due: if sampler.is_buffered() { sampler.deadline() } else { Some(sampler.due()) },
            is_bursting: sampler.deadline().is_some(),
            ..sampled
        }
    }

    pub fn peek(&self, pages: &[Address]) -> Option<Vec<Content>> {
        pages.iter().map(|&at| self.process.content(at, self.pages.base).ok()).collect()
    }

    pub fn loops(&mut self, capabilities: &Capabilities) -> Vec<StoreLoop> {
        let running = capabilities.perf.then(|| self.backend.threads.running(&self.process));
        store_loops(&self.process, &running.unwrap_or_default(), self.pages.base)
    }

    pub fn inspect(&self, blocks: &[Address]) -> Option<Vec<Option<Bytes>>> {
        let inspect = |at| {
            let fill = self.process.fill(at, self.pages).ok()?;
            Some(self.process.zeros(at, fill, self.pages))
        };
        in_time(blocks).map(inspect).collect()
    }

    pub fn estimate(&self, blocks: &[Address], pages: &[Address]) -> Option<Reply> {
        let blocks = in_time(blocks).map(|at| self.estimator.block(&self.process, at)).collect();
        Some(Reply::Estimated { blocks, pages: self.peek(pages)? })
            .filter(|_| self.process.is_current())
    }
}

/// As many blocks as one inspection has time for. Bloat is judged by three that are read together.
fn in_time(blocks: &[Address]) -> impl Iterator<Item = Address> {
    let (began, all) = (Instant::now(), blocks.iter().enumerate());
    all.take_while(move |(i, _)| *i < 3 || began.elapsed() < INSPECTION).map(|(_, &at)| at)
}
