//! Unwinds the stacks of a running command's page faults.

use super::event::Fields;
use super::history::History;
use super::machine::{Machine, Mapped};
use crate::symbols::Sites;
use crate::unwinding::{Binary, Registers, Unwinder};
use pagefit_linux::first_touches::{DRAIN, Fault, FirstTouches};
use pagefit_types::{Address, Bytes};
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};

/// Libraries can take up most of these before the program's own code is reached.
const MAX_FRAMES: usize = 24;
/// A touch this near to the last one, by the same code, says nothing new.
const NEAR: Bytes = Bytes::kib(256);
/// A long recording keeps every other touch each time that it has this many.
const MAX_TOUCHES: usize = 1 << 22;

/// A page's first touch.
#[derive(Clone, Copy, Debug)]
pub struct Touch {
    /// In nanoseconds.
    pub time: u64,
    pub pid: u32,
    pub address: Address,
    /// An index into [`Touches::stacks`].
    pub stack: u32,
}

#[derive(Default)]
pub struct Touches {
    pub all: Vec<Touch>,
    /// The numbers of their sites, innermost first.
    pub stacks: Vec<Vec<u32>>,
    pub sites: Sites,
    /// When each process began a new address space, and the process that it is a copy of.
    pub starts: Vec<(u64, u32, Option<u32>)>,
}

#[derive(Default)]
struct Stacks {
    history: History,
    machine: Machine,
    unwinder: Unwinder,
    binaries: HashMap<(Rc<str>, u64), Option<Binary>>,
    numbers: HashMap<Vec<u32>, u32>,
    touches: Touches,
    /// How many touches there have been, and how often they have been halved.
    thinning: (u64, u32),
}

impl Stacks {
    /// It ends where nothing says how to go on, since a guess could name the wrong caller.
    fn unwind(&mut self, fault: &Fault) -> Vec<u32> {
        let (mut registers, mut at, mut stack) = (Registers::of(fault), fault.ip, Vec::new());
        while stack.len() < MAX_FRAMES
            && let Some((code, _)) = self.machine.find(fault.pid, Address(at))
        {
            let Mapped { name, inode, offset, range, .. } = code;
            if !name.starts_with('/') {
                stack.extend(self.touches.sites.generated(fault.pid, Address(at)));
                break;
            }
            let (offset, open) =
                ((*offset + Address(at).since(range.start)).0, || self.history.open(code));
            let Some(site) = self.touches.sites.in_file(name, *inode, offset, open) else { break };
            let binary = self
                .binaries
                .entry((name.clone(), *inode))
                .or_insert_with(|| Binary::read(&open()?));
            let caller = binary.as_ref().and_then(|binary| {
                self.unwinder.step(binary, offset, stack.is_empty(), &mut registers, fault)
            });
            stack.push(site);
            // The call itself lies before the address that it returns to.
            let Some(call) = caller.and_then(|caller| caller.checked_sub(1)) else { break };
            at = call;
        }
        stack
    }

    fn keep(&mut self, touch: Touch) {
        let (all, (count, halvings)) = (&mut self.touches.all, &mut self.thinning);
        let is_like = |last: &Touch| {
            (last.pid, last.stack) == (touch.pid, touch.stack)
                && last.address.0.abs_diff(touch.address.0) < NEAR.0
        };
        if all.last().is_some_and(is_like) {
            return;
        }
        *count += 1;
        all.extend((count.trailing_zeros() >= *halvings).then_some(touch));
        if all.len() >= MAX_TOUCHES {
            (*all, *halvings) = (all.iter().copied().step_by(2).collect(), *halvings + 1);
        }
    }

    fn drain(&mut self, source: &mut FirstTouches) {
        let mut faults = source.drain(|kind, flags, body, time| {
            _ = self.history.note(kind, flags, Fields(body), time)
        });
        faults.sort_by_key(|fault| fault.time);
        let mut changes = self.history.take_changes().into_iter().peekable();
        for fault in faults.iter().map(Some).chain([None]) {
            let is_earlier =
                |change: &(u64, _, _)| fault.is_none_or(|fault| change.0 <= fault.time);
            while let Some((time, pid, change)) = changes.next_if(is_earlier) {
                self.touches
                    .starts
                    .extend(change.new_address_space().map(|from| (time, pid, from)));
                self.machine.apply(pid, change);
            }
            if let Some(fault @ &Fault { time, pid, address, .. }) = fault {
                let (sites, count) = (self.unwind(fault), self.numbers.len() as u32);
                let stack = *self.numbers.entry(sites).or_insert_with_key(|sites| {
                    self.touches.stacks.push(sites.clone());
                    count
                });
                self.keep(Touch { time, pid, address: Address(address).untagged(), stack });
            }
        }
    }
}

/// A thread that does so, since the rings fill sooner than a scan of a large process ends.
pub struct Collector {
    stop: mpsc::Sender<()>,
    thread: JoinHandle<Touches>,
}

impl Collector {
    pub fn start(mut source: FirstTouches) -> Option<Self> {
        let (stop, stopped) = mpsc::channel();
        let collect = move || {
            let (mut stacks, mut goes_on) = (Stacks::default(), true);
            while goes_on {
                goes_on = stopped.recv_timeout(DRAIN) == Err(RecvTimeoutError::Timeout);
                stacks.drain(&mut source);
            }
            stacks.touches
        };
        Some(Self { stop, thread: thread::Builder::new().spawn(collect).ok()? })
    }

    pub fn finish(self) -> Touches {
        drop(self.stop);
        self.thread.join().unwrap_or_default()
    }
}
