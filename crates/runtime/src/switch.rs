//! Moves a service's hot memory back and forth between small pages and huge ones.

use crate::journal::{Journal, Journals};
use crate::undo::Undo;
use crate::{Error, Journaling, Runtime, Service, Tree};
use pagefit_engine::{Goal, Limits, Memory, Settings, Start};
use pagefit_linux::process::{self, ProcDir};
use pagefit_linux::remote::{self, RemoteError};
use pagefit_linux::{Pid, Process, root};
use pagefit_sample::sampler::Source;
use pagefit_types::journal::Entry;
use pagefit_types::{Bytes, Range};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

/// The hot memory is known once no more has become huge for this long. The first block may take the second time.
const SETTLED: Duration = Duration::from_secs(3);
const FIRST: Duration = Duration::from_secs(15);
/// Something may hold a block up for a moment.
const TRIES: usize = 3;

pub struct Switch {
    runtime: Runtime,
    top: ProcDir,
    journals: Rc<Journals>,
    /// It keeps any other pagefit off between the switches too.
    lock: Rc<Journal>,
    limits: Limits,
    /// Whether it changes only what it can take back.
    is_reversible: bool,
    /// Whether the service was seen to fork while it had huge pages.
    pub forks: bool,
    /// The blocks that are switched, in each process.
    hot: BTreeMap<Pid, Vec<Range>>,
}

impl Switch {
    pub fn new(
        runtime: Runtime,
        top: ProcDir,
        limits: Limits,
        is_reversible: bool,
    ) -> Result<Self, Error> {
        let journals = Rc::new(Journals::open()?);
        let lock = Rc::new(journals.take_or_explain(&top)?);
        Ok(Self {
            runtime,
            top,
            journals,
            lock,
            limits,
            is_reversible,
            forks: false,
            hot: BTreeMap::new(),
        })
    }

    pub fn processes(&self) -> Vec<ProcDir> {
        self.top.try_clone().into_iter().chain(process::descendants(root(), self.top.pid)).collect()
    }

    pub fn has_ended(&self) -> bool {
        self.top.has_ended()
    }

    /// What the journals say that pagefit holds at present.
    pub fn held(&self) -> Memory {
        let huge = self.runtime.capabilities().thp.pages.huge;
        self.processes().iter().map(|process| self.journals.held(process, huge)).sum()
    }

    fn journal(&self, process: &ProcDir) -> Option<Rc<Journal>> {
        let path = self.journals.path(process).filter(|path| path.exists())?;
        let own = || self.journals.take(process).ok().map(Rc::new);
        if path == self.lock.path() { Some(self.lock.clone()) } else { own() }
    }

    fn add(&mut self, tree: Tree, goal: Goal, ranges: Vec<Range>) -> pagefit_engine::ServiceId {
        let journaling = Journaling { journals: self.journals.clone(), top: self.lock.clone() };
        let service =
            Service::new(tree, (goal == Goal::Tune).then_some(Source::Auto), Some(journaling));
        let usual = Settings::new(goal, Start::Running, self.limits);

        self.runtime.add(service, Settings { ranges, is_reversible: self.is_reversible, ..usual })
    }

    /// Tunes the service as `attach` does, for `most` at most, and notes what became huge. `sleep`
    /// can end that early.
    pub fn learn<E>(
        &mut self,
        most: Duration,
        mut sleep: impl FnMut(Duration) -> Result<(), E>,
    ) -> Result<(), E> {
        let Ok(top) = self.top.try_clone() else { return Ok(()) };
        let (id, began) = (self.add(Tree::Below(top), Goal::Tune, Vec::new()), self.runtime.now());
        let (mut grown, mut result) = ((began + FIRST - SETTLED, Bytes::ZERO), Ok(()));
        while result.is_ok() && self.runtime.now() < (grown.0 + SETTLED).min(began + most) {
            result = sleep(self.runtime.step().min(SETTLED / 10));
            remote::release_strays();
            // A stray block now and then is no reason to go on.
            let huge = self.runtime.status(id).held.huge;
            if huge > grown.1.scale(1.02) {
                grown = (self.runtime.now(), huge);
            }
        }
        self.runtime.stop();
        let report = self.runtime.remove(id).map(|(_, report)| report).unwrap_or_default();
        self.forks |= report.processes.iter().any(|process| process.forks);
        let size = self.runtime.capabilities().thp.pages.huge;
        for process in self.processes() {
            let entries = self.journal(&process).map(|own| own.entries()).unwrap_or_default();
            let blocks = entries.iter().filter_map(Entry::block).map(|at| Range::at(at, size));
            self.hot.insert(process.pid, Range::merge(blocks));
        }
        self.hot.retain(|_, ranges| !ranges.is_empty());
        result
    }

    /// pagefit's huge pages in private memory, which it can split again.
    pub fn returnable(&self) -> Bytes {
        let entries = self
            .processes()
            .into_iter()
            .filter_map(|process| self.journal(&process))
            .flat_map(|own| own.entries());
        self.runtime.capabilities().thp.pages.huge
            * entries.filter(|entry| entry.block().is_some()).count() as u64
    }

    /// The size of what is switched.
    fn hot(&self) -> Bytes {
        self.hot.values().flatten().map(|range| range.size()).sum()
    }

    /// `sleep` can end it early.
    pub fn make_huge<E>(&mut self, sleep: impl Fn(Duration) -> Result<(), E>) -> Result<(), E> {
        for process in self.processes() {
            let Some(ranges) = self.hot.get(&process.pid).cloned() else { continue };
            let id = self.add(Tree::Only(vec![process]), Goal::Apply, ranges);
            let result = self.runtime.complete_with(id, &sleep);
            self.runtime.stop();
            self.runtime.remove(id);
            result?;
        }
        Ok(())
    }

    pub fn make_small(&mut self) -> Result<(), RemoteError> {
        let limit = self.limits.stall_limit.unwrap_or(SETTLED);
        let mut undo = Undo::new(self.runtime.capabilities(), limit);
        for mut process in self.processes().into_iter().flat_map(Process::open) {
            let Some(journal) = self.journal(&process.dir) else { continue };
            for _ in (0..TRIES).take_while(|_| !journal.entries().is_empty()) {
                let result = undo.take_back(&mut process, &journal);
                result
                    .or_else(|error| if process.dir.has_ended() { Ok(()) } else { Err(error) })?;
            }
        }
        let (shared, is_parent) = (undo.undone.forked + undo.undone.copied, || {
            self.processes().iter().any(ProcDir::has_had_children)
        });
        self.forks |= shared > self.limits.budget.of(self.hot()) && is_parent();
        Ok(())
    }

    /// The share of the hot memory that is on huge pages.
    pub fn huge_share(&self) -> f64 {
        self.returnable().share_of(self.hot().max(Bytes(1)))
    }
}
