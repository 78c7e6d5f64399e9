//! Wakes the engine when a process that was at rest begins to grow.
//!
//! Polling alone notices a burst of first touches up to a whole sleep late, and by then thousands
//! of small pages have been faulted in that must be copied.

use pagefit_linux::Pid;
use pagefit_linux::perf::FaultAlarm;
use pagefit_linux::remote::Threads;
use std::collections::BTreeMap;

const FAULTS: u64 = 64;
const MAX_ALARMS: usize = 8;

#[derive(Default)]
pub struct Alarms {
    alarms: BTreeMap<Pid, FaultAlarm>,
    is_set: bool,
}

impl Alarms {
    /// Sets it once after each spell of growth. Faults that add no memory thus raise it only once.
    pub fn update(&mut self, resized: bool, threads: &Threads) {
        if resized {
            self.is_set = false;
        } else if !self.is_set && !threads.busy().is_empty() {
            let busy = &threads.busy()[..threads.busy().len().min(MAX_ALARMS)];
            self.alarms.retain(|thread, _| busy.contains(thread));
            for &thread in busy {
                if !self.alarms.contains_key(&thread) {
                    self.alarms.extend(FaultAlarm::open(thread, FAULTS).map(|a| (thread, a)));
                }
            }
            self.alarms.values_mut().for_each(FaultAlarm::set);
            self.is_set = true;
        }
    }
}
