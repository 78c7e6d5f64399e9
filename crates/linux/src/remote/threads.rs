//! Chooses the threads that can be paused without their noticing.

use super::{Access, Paused, RemoteError, arch};
use crate::{Pid, Process};
use pagefit_types::Address;
use std::{collections::HashMap, time::Duration};

/// Each look reads this many threads, so thousands of idle ones cost no more than a few.
const PER_LOOK: usize = 32;

#[derive(Default)]
pub struct Threads {
    all: Vec<Pid>,
    /// Those that were running when last seen.
    busy: Vec<Pid>,
    /// Those that the last list added, until they are looked at. They may not last for their turn.
    new: Vec<Pid>,
    cursor: usize,
    /// How often each had blocked when last seen.
    switches: HashMap<Pid, u64>,
}

impl Threads {
    /// Reads the list of threads again.
    pub fn refresh(&mut self, process: &Process) {
        let all = process.dir.threads();
        self.new = all.iter().rev().copied().filter(|&t| !self.exists(t)).take(PER_LOOK).collect();
        self.all = all;
        self.all.sort_unstable();
        self.switches.retain(|thread, _| self.all.binary_search(thread).is_ok());
    }

    pub fn exists(&self, thread: Pid) -> bool {
        self.all.binary_search(&thread).is_ok()
    }

    /// The recently busy threads, and the next few of the others.
    fn next_few(&mut self) -> Vec<Pid> {
        let count = self.all.len();
        let mut few: Vec<Pid> =
            (0..count.min(PER_LOOK)).map(|i| self.all[(self.cursor + i) % count]).collect();
        self.cursor = (self.cursor + PER_LOOK) % count.max(1);
        few.retain(|thread| !self.new.contains(thread));
        few.splice(..0, self.new.drain(..));
        few.retain(|thread| !self.busy.contains(thread));
        self.busy.iter().copied().take(PER_LOOK).chain(few).collect()
    }

    /// Threads that are on a CPU or waiting for one.
    pub fn running(&mut self, process: &Process) -> Vec<Pid> {
        let mut few = self.next_few();
        few.retain(|&thread| process.dir.thread_stat(thread).is_some_and(|s| s.state == 'R'));
        self.busy.clone_from(&few);
        few
    }

    /// Those that [`Self::running`] last found.
    pub fn busy(&self) -> &[Pid] {
        &self.busy
    }

    /// Whether a running thread may be stopped. Where an interrupted call cannot be mended, it
    /// must not have blocked since it was last asked about. Pagefit's own stops count as
    /// blocking, so the first question after one is answered with no.
    pub fn is_quiet(&mut self, process: &Process, thread: Pid) -> bool {
        if arch::MENDS_CALLS {
            return true;
        }
        let status = process.dir.text(&format!("task/{thread}/status")).unwrap_or_default();
        let Some(now) = crate::number(&status, "voluntary_ctxt_switches") else { return false };
        self.switches.insert(thread, now) == Some(now)
    }

    fn stays_quiet(&mut self, process: &Process, thread: Pid) -> bool {
        self.is_quiet(process, thread) || {
            std::thread::sleep(Duration::from_millis(1));
            self.is_quiet(process, thread)
        }
    }

    /// Threads that could make a call, best first. One that sleeps on a futex is best, since the
    /// program goes on meanwhile. One in another wait is last,
    /// since it is likely to be waiting for work.
    fn callers(&mut self, process: &Process) -> Vec<Pid> {
        let mut ranked = Vec::new();
        for thread in self.next_few() {
            let call = process.dir.text(&format!("task/{thread}/syscall")).unwrap_or_default();
            let mut words = call.split_whitespace();
            let call = words.next().unwrap_or("");
            let arguments: Vec<u64> =
                words.filter_map(|word| Some(word.parse::<Address>().ok()?.0)).collect();
            let rank = match call.parse::<i64>() {
                Ok(number) if !arch::is_restartable(number, &arguments) => continue,
                Ok(libc::SYS_futex) => 0,
                Ok(_) => 2,
                Err(_) if call == "running" && self.stays_quiet(process, thread) => 1,
                Err(_) => continue,
            };
            ranked.push((rank, thread));
        }
        ranked.sort_unstable();
        let awake = |&thread: &Pid| {
            process
                .dir
                .thread_stat(thread)
                .is_some_and(|s| "RS".contains(s.state) && !s.is_kernel_worker)
        };
        ranked.into_iter().map(|(_, thread)| thread).filter(awake).take(3).collect()
    }

    /// The best of those that can be paused, ready to make calls.
    pub fn borrow_one<'a>(
        &mut self,
        process: &'a Process,
        access: Access,
    ) -> Result<Paused<'a>, RemoteError> {
        let mut outcome = Err(RemoteError::NotNow);
        // Only the thread that a killed pagefit left in the stub can show that it is out again.
        let user = access.stubs.and_then(|stubs| arch::Diversion::user(process, stubs));
        let mut callers = self.callers(process);
        let is_running =
            |thread: &Pid| process.dir.thread_stat(*thread).is_some_and(|s| s.state == 'R');
        callers.extend(
            user.map(|(thread, _)| thread)
                .filter(|t| is_running(t) && self.stays_quiet(process, *t)),
        );
        for thread in callers {
            outcome = Paused::new(process, thread, access)
                .and_then(|mut paused| paused.divert(access).map(|()| paused));
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }
}
