//! Catches threads at a page fault, to see how far their loops will write.

use crate::decode::loops::store_loop;
use pagefit_linux::perf::Clock;
use pagefit_linux::{Pid, Process};
use pagefit_types::Bytes;
use pagefit_types::memory::StoreLoop;
use std::time::Duration;

/// A thread that fills memory takes many faults in this time, if it has a core.
const WAIT: Duration = Duration::from_micros(30);
/// A loop lies within this much code on either side of its store.
const REACH: usize = 256;

/// It stops no thread, and finds nothing where perf events are denied.
pub fn store_loops(process: &Process, threads: &[Pid], page: Bytes) -> Vec<StoreLoop> {
    let threads = threads.iter().filter(|_| cfg!(target_arch = "x86_64"));
    let clocks = Vec::from_iter(threads.flat_map(|&thread| Clock::of_faults(thread)));
    if !clocks.is_empty() {
        std::thread::sleep(WAIT);
    }
    let find = |mut clock: Clock| {
        let (mut last, mut code) = (None, [0; 2 * REACH]);
        clock.drain(|snapshot| last = Some(*snapshot));
        let (thread, start) = (last?, last?.ip - Bytes(REACH as u64));
        process.read(start, &mut code).then(|| store_loop(&code, start.0, &thread, page))?
    };
    clocks.into_iter().filter_map(find).collect()
}
