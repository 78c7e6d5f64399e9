//! Times dependent random reads on base pages and on huge ones.

use crate::advice::COLLAPSE;
use pagefit_types::profile::Calibration;
use pagefit_types::{Bytes, PageSizes};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};
use std::time::{Duration, Instant};

/// The reads range over these sizes. The first is beyond any TLB's reach with base pages.
const SIZES: [Bytes; 2] = [Bytes::mib(32), Bytes::mib(256)];
/// One table is on base pages, and one on huge pages.
pub const MEMORY: Bytes = Bytes::mib(512);
const READS: usize = 50_000;
const ROUNDS: usize = 15;

/// The table holds zeros, and each read waits for the last.
fn time_reads(table: &[u64], state: &mut u64) -> Duration {
    let began = Instant::now();
    for _ in 0..READS {
        let at = (*state >> 32) as usize & (table.len() - 1);
        *state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1 + table[at]);
    }
    std::hint::black_box(state);
    began.elapsed()
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The two take turns, so that a busy machine slows both. The first pass of a turn fills the caches.
fn removed(small: &[u64], huge: &[u64], size: Bytes) -> f64 {
    let mut state = 1;
    let mut turn =
        |table: &[u64]| [(); 2].map(|()| time_reads(&table[..size.0 as usize / 8], &mut state))[1];
    median((0..ROUNDS).map(|_| 1.0 - turn(huge).div_duration_f64(turn(small))).collect())
}

/// None if the memory or the huge pages cannot be had.
pub fn calibrate(pages: PageSizes) -> Option<Calibration> {
    let (half, huge) = (MEMORY.0 as usize / 2, pages.huge.0 as usize);
    let (length, access) = (2 * half + huge, ProtFlags::READ | ProtFlags::WRITE);
    (huge <= half).then_some(())?;
    // SAFETY: a new mapping, which is used only inside its bounds and is unmapped at the end.
    unsafe {
        let map = mmap_anonymous(std::ptr::null_mut(), length, access, MapFlags::PRIVATE).ok()?;
        let start = map.map_addr(|address| address.next_multiple_of(huge));
        let measure = || {
            madvise(start, 2 * half, Advice::LinuxNoHugepage).ok()?;
            madvise(start, 2 * half, Advice::LinuxPopulateWrite).ok()?;
            madvise(start, half, Advice::LinuxHugepage).ok()?;
            let collapse = |at: usize| {
                // As before a program's collapses.
                crate::warm::warm_pages(pages.huge, 1);
                let began = Instant::now();
                (libc::madvise(start.byte_add(at), huge, COLLAPSE) == 0)
                    .then(|| began.elapsed().as_secs_f64())
            };
            let collapse = median((0..half).step_by(huge).map(collapse).collect::<Option<_>>()?);
            let (large, small) =
                std::slice::from_raw_parts(start.cast(), half / 4).split_at(half / 8);
            // These reads leave the page tables in the cache, where a real program pushes them out. So
            // they give a lower bound, which can raise the usual share but not lower it.
            let usual = |size| Calibration::default().removed(size);
            let removed =
                SIZES.map(|size| (size, removed(small, large, size).max(usual(size)))).into();
            Some(Calibration {
                removed,
                collapse: collapse * Bytes::mib(1024).share_of(pages.huge),
            })
        };
        let measured = measure();
        _ = munmap(map, length);
        measured
    }
}
