//! Finds a service's processes, reads their sizes, and opens those that the engine watches.

use crate::hints::Delegation;
use crate::journal::{ATTACHED, Journal, Journals};
use crate::target::Target;
use crate::{Error, Probed, Shared};
use pagefit_engine::{Extras, Identity, Memory, Reply, Request, Usage, VmaFlags, WORTH_WATCHING};
use pagefit_linux::backend::Starter;
use pagefit_linux::launch::{Job, TUNER};
use pagefit_linux::process::{self, ProcDir};
use pagefit_linux::remote::RemoteError;
use pagefit_linux::{Capabilities, Pid, Process, root};
use pagefit_sample::sampler::Source;
use pagefit_types::Bytes;
use pagefit_types::journal::Entry;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::ErrorKind;
use std::rc::Rc;

/// Further processes that the daemon finds for one service are left alone.
pub const MAX_MEMBERS: usize = 256;

/// Which processes a service has.
pub enum Tree {
    /// What pagefit started.
    Launched(Box<Job>),
    /// A running process and its descendants.
    Below(ProcDir),
    /// Every process for which this holds when it is first seen.
    Matching(Rc<dyn Fn(&ProcDir) -> bool>),
    /// These, without their descendants.
    Only(Vec<ProcDir>),
    /// Those that are admitted, for as long as this holds. They are not trusted: their shared memory
    /// could be another user's.
    Admitted(Box<dyn Fn(&ProcDir) -> bool>),
}

pub struct Journaling {
    pub journals: Rc<Journals>,
    /// That of the first process. It also takes the changes to shared memory, which outlast the
    /// process that they were made through.
    pub top: Rc<Journal>,
}

struct Member {
    dir: ProcDir,
    usage: Usage,
    target: Option<Target>,
    /// Keeps other pagefits off, where no journal does.
    claim: Option<File>,
}

pub struct Service {
    pub tree: Tree,
    /// None takes no samples.
    pub source: Option<Source>,
    pub journaling: Option<Journaling>,
    /// Whether it is only recorded, in which case samples name their functions.
    pub(crate) is_recorded: bool,
    /// Whether its code is tuned, which takes no helper.
    pub(crate) tunes_code: bool,
    pub delegation: Option<Delegation>,
    members: BTreeMap<Pid, Member>,
    /// It changes whenever the machine starts a process or a thread. /proc lists that a moment
    /// later, so this is as of the last two looks.
    newest_pid: [Option<Pid>; 2],
    has_polled: bool,
}

/// The memory of a process that could gain from huge pages.
pub fn tunable_size(dir: &ProcDir) -> Bytes {
    let (anonymous, (shared, files)) =
        (dir.anonymous().unwrap_or_default(), dir.shared_and_files());
    Usage { anonymous, shared, files, ..Usage::default() }.size()
}

fn identify(dir: &ProcDir) -> Identity {
    let name = dir.stat().map(|stat| stat.name).unwrap_or_default();
    Identity { program: dir.program().unwrap_or(name.clone()), name, instance: dir.instance() }
}

impl Service {
    pub fn new(tree: Tree, source: Option<Source>, journaling: Option<Journaling>) -> Self {
        let (is_recorded, tunes_code, delegation, members, newest_pid, has_polled) =
            Default::default();
        Self {
            tree,
            source,
            journaling,
            is_recorded,
            tunes_code,
            delegation,
            members,
            newest_pid,
            has_polled,
        }
    }

    fn insert(&mut self, dir: ProcDir) {
        let usage = Usage { pid: dir.pid.0, ..Usage::default() };
        self.members.entry(dir.pid).or_insert(Member { dir, usage, target: None, claim: None });
    }

    pub fn admit(&mut self, dir: ProcDir) {
        if self.members.len() < MAX_MEMBERS {
            self.insert(dir);
        }
    }

    pub(crate) fn has(&self, pid: Pid) -> bool {
        self.members.contains_key(&pid)
    }

    pub fn members(&self) -> impl Iterator<Item = &ProcDir> {
        self.members.values().map(|member| &member.dir)
    }

    /// The most threads that it may have running. A process shows the state of its first one only.
    pub(crate) fn most_threads(&self) -> usize {
        let stats = self.members().filter_map(ProcDir::stat);
        stats.filter(|s| s.threads > 1 || s.state == 'R').map(|s| s.threads as usize).sum()
    }

    pub(crate) fn watched(&self) -> Vec<Pid> {
        self.members
            .iter()
            .filter(|(_, member)| member.target.is_some())
            .map(|(&pid, _)| pid)
            .collect()
    }

    /// Returns whether any process is left.
    pub fn retain(&mut self, keep: impl Fn(&ProcDir) -> bool) -> bool {
        self.members.retain(|_, member| keep(&member.dir));
        !self.members.is_empty()
    }

    /// What the journals of the admitted processes hold.
    pub(crate) fn held(&self, capabilities: &Probed) -> Memory {
        let journals = self.journaling.iter().map(|journaling| &journaling.journals);
        journals
            .flat_map(|journals| {
                self.members.values().map(|m| journals.held(&m.dir, capabilities.thp.pages.huge))
            })
            .sum()
    }

    pub(crate) fn is_bursting(&self) -> bool {
        self.members.values().flat_map(|member| &member.target).any(Target::is_bursting)
    }

    /// Lets every process go, as no longer the daemon's.
    pub fn release(self) {
        for Member { dir, .. } in self.members.values() {
            self.journaling.iter().for_each(|journaling| journaling.journals.unmark(dir));
        }
    }

    pub(crate) fn close(mut self) -> Option<Error> {
        self.members.clear();
        self.journaling.iter().for_each(|journaling| journaling.journals.sweep());
        self.delegation?.error
    }

    fn discover(&mut self) {
        let newest = process::newest_pid(root());
        let [before, last] = self.newest_pid;
        self.newest_pid = [last, newest];
        if before == newest && newest.is_some() {
            return;
        }
        let found = match &mut self.tree {
            Tree::Launched(job) => job.processes(),
            Tree::Only(all) => std::mem::take(all),
            Tree::Matching(matches) => {
                process::everyone(root()).filter(|dir| matches(dir)).collect()
            }
            Tree::Below(top) if top.stat().is_some() => {
                process::descendants(root(), top.pid).into_iter().chain(top.try_clone()).collect()
            }
            Tree::Below(_) | Tree::Admitted(_) => Vec::new(),
        };
        self.members
            .values_mut()
            .flat_map(|member| &mut member.target)
            .for_each(Target::refresh_threads);
        found.into_iter().filter(|dir| dir.pid != Pid::this()).for_each(|dir| self.insert(dir));
    }

    /// The shared memory and the data files that any process maps. The journal forgets the rest.
    fn segments(&self) -> Vec<u64> {
        let mappings = self
            .members
            .values()
            .flat_map(|member| member.dir.try_clone().and_then(Process::open)?.mappings());
        let mut mapped =
            Vec::from_iter(mappings.flatten().filter_map(|mapping| Some(mapping.segment()?.id)));
        mapped.sort_unstable();
        mapped.dedup();
        if let Some(Journaling { top, .. }) = &self.journaling {
            _ = top.retain(|entry| !matches!(entry, Entry::Shared { segment, .. } if mapped.binary_search(segment).is_err()));
        }
        mapped
    }

    pub(crate) fn poll(
        &mut self,
        extras: Extras,
        shared: &Shared,
    ) -> (Vec<Usage>, Option<Vec<u64>>) {
        if extras.discover {
            self.discover();
        }
        // Workers that were forked before pagefit came have had time to fill memory of their own.
        let is_first = !std::mem::replace(&mut self.has_polled, true);
        let measures = is_first
            && self.members.len() > 1
            && matches!(self.tree, Tree::Below(_) | Tree::Matching(_) | Tree::Admitted(_));
        self.members.retain(|&pid, Member { dir, usage, target, .. }| {
            let anonymous = dir.anonymous().unwrap_or_default();
            let was_resized = std::mem::replace(&mut usage.anonymous, anonymous) != anonymous;
            usage.is_replaced = target.take_if(|target| !target.process.is_current()).is_some();
            let proportional =
                (measures && anonymous >= WORTH_WATCHING).then(|| dir.proportional());
            usage.inherited =
                proportional.map(|own| anonymous.saturating_sub(own.unwrap_or_default()));
            if extras.shared {
                (usage.shared, usage.files) = dir.shared_and_files();
            }
            if let Tree::Launched(job) = &self.tree {
                usage.is_job = job.helper(pid).is_none();
                let alarmed =
                    target.as_mut().filter(|_| !self.is_recorded && shared.capabilities.perf);
                alarmed
                    .into_iter()
                    .for_each(|target| target.alarms.update(was_resized, &target.backend.threads));
            }
            anonymous > Bytes::ZERO || !dir.has_ended()
        });
        (
            self.members.values().map(|member| member.usage).collect(),
            extras.segments.then(|| self.segments()),
        )
    }

    /// Fails with the reason, unless the process has merely ended or is not yet a program of its own.
    fn open(&mut self, pid: Pid, capabilities: &Capabilities) -> Result<Target, Option<String>> {
        let Member { dir, claim, .. } = self.members.get_mut(&pid).ok_or(None)?;
        if capabilities.inspect && dir.borrows_memory() {
            return Err(None);
        }
        let starter = if let Tree::Launched(job) = &self.tree {
            Starter::Pagefit(job.helper(pid))
        } else {
            Starter::Other
        };
        // One pagefit has each address space, or each would spend the whole budget. Of nested runs,
        // that is the innermost.
        if matches!(starter, Starter::Pagefit(_)) && !self.is_recorded && claim.is_none() {
            if dir
                .ancestors()
                .find(|(_, stat)| stat.name == TUNER)
                .is_some_and(|(tuner, _)| tuner != Pid::this())
            {
                return Err(Some("it is left to the inner pagefit that started it".into()));
            }
            *claim = dir.claim().map_err(|_| Some(ATTACHED.to_owned()))?;
        }
        let process = dir.try_clone().and_then(Process::open).map_err(|error| {
            let closed = "its memory is closed to you: it is setuid, undumpable or another user's";
            (error.kind() == ErrorKind::PermissionDenied).then(|| closed.to_owned())
        })?;
        let needs_no_helper = self.is_recorded
            || self.tunes_code
            || capabilities.acts_from_outside()
            || capabilities.may_pause
            || capabilities.hints;
        let is_trusted = match &self.tree {
            // It may have become another program since it was admitted.
            Tree::Admitted(belongs) if !belongs(dir) => return Err(None),
            _ if matches!(starter, Starter::Pagefit(None)) && !needs_no_helper => {
                return Err(Some(RemoteError::NoHelper.to_string()));
            }
            tree => !matches!(tree, Tree::Admitted(_)),
        };
        let mut target = Target::new(process, capabilities, starter, is_trusted);
        if let Some(Journaling { journals, top }) = &self.journaling {
            let is_top = journals.path(dir).is_some_and(|path| path == top.path());
            let own = if is_top { Ok(top.clone()) } else { journals.take(dir).map(Rc::new) };
            let own = own.map_err(|error| match error.kind() {
                ErrorKind::NotFound => None,
                ErrorKind::WouldBlock => Some(ATTACHED.to_owned()),
                _ => Some(format!("cannot use its journal: {error}")),
            })?;
            if !is_trusted {
                journals.mark(dir);
            }
            target.keep_journals(own, top.clone());
        }
        Ok(target)
    }

    fn watch(&mut self, pid: Pid, capabilities: &Capabilities) -> Option<Reply> {
        let (opened, member) = (self.open(pid, capabilities), self.members.get_mut(&pid)?);
        let identity = identify(&member.dir);
        let target = match opened {
            Ok(target) => member.target.insert(target),
            Err(why) => return Some(Reply::Refused { identity, why: why? }),
        };
        let mut abilities = target.abilities(capabilities);
        abilities.collapse &= self.delegation.is_none();
        let age = member
            .dir
            .stat()
            .filter(|_| !matches!(self.tree, Tree::Launched(_)))
            .map(|stat| stat.age());
        Some(Reply::Watched {
            identity,
            age: age.unwrap_or_default(),
            abilities,
            journal: target.journal(),
        })
    }

    /// None if the process has gone.
    pub(crate) fn serve(
        &mut self,
        pid: Pid,
        request: Request,
        shared: &mut Shared,
    ) -> Option<(Reply, Option<Vec<VmaFlags>>)> {
        if request == Request::Watch {
            return Some((self.watch(pid, &shared.capabilities)?, None));
        }
        let target = self.members.get_mut(&pid)?.target.as_mut()?;
        let reply = match request {
            Request::Scan { skip, leads, code } => {
                let landmarks = self.is_recorded.then_some(&mut shared.landmarks);
                Reply::Scanned(target.scan(&skip, &leads, code, landmarks)?)
            }
            Request::Sample { slowdown, code, timer } => Reply::Sampled(target.sample(
                self.source,
                (slowdown, timer),
                (code, self.is_recorded),
                shared,
            )),
            Request::Inspect(blocks) => Reply::Inspected(target.inspect(&blocks)?),
            Request::Estimate { blocks, pages } => target.estimate(&blocks, &pages)?,
            Request::Peek(pages) => Reply::Peeked(target.peek(&pages)?),
            Request::Loops => Reply::Loops(target.loops(&shared.capabilities)),
            Request::InspectCode(regions) => Reply::CodeInspected(
                regions
                    .into_iter()
                    .map(|at| target.process.occupancy(at, target.pages).ok())
                    .collect(),
            ),
            Request::Change { changes, limit } => {
                target.change(&changes, limit, &shared.capabilities)
            }
            Request::Hint { hints, awaited } => Reply::Hinted(match &mut self.delegation {
                Some(delegation) => delegation.hand_over(target, hints, &awaited),
                None => target.hint(hints, &awaited, shared.start.elapsed()),
            }),
            Request::ReadIdle => shared.demand.read(target, shared.start.elapsed()),
            Request::MarkIdle(blocks) => target.mark_idle(&blocks),
            Request::SaveJournal(blocks) => {
                target.journals.iter().for_each(|(own, _)| _ = own.set_blocks(&blocks));
                Reply::Nothing
            }
            Request::Flags | Request::Watch => {
                target.guard.read_flags(&target.process, &target.backend);
                Reply::Nothing
            }
        };
        Some((reply, target.guard.take_news()))
    }
}
