//! Times dependent random reads on base pages and on huge ones.

use crate::backend::COLLAPSE;
use pagefit_core::profile::Calibration;
use pagefit_core::{Bytes, PageSizes};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};
use std::time::{Duration, Instant};

/// The reads range over these sizes. The first is beyond any TLB's reach with base pages.
const SIZES: [Bytes; 3] = [Bytes::mib(32), Bytes::mib(128), LARGEST];
pub const LARGEST: Bytes = Bytes::mib(512);
const READS: usize = 50_000;
const TRIES: usize = 7;

/// The best of a few tries leaves out preemption. The table holds zeros, and each read waits for the last.
fn time_reads(table: &[u64]) -> Duration {
    let mut state = 1_u64;
    let mut once = || {
        let began = Instant::now();
        for _ in 0..READS {
            let at = (state >> 32) as usize & (table.len() - 1);
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1 + table[at]);
        }
        std::hint::black_box(state);
        began.elapsed()
    };
    (0..TRIES).map(|_| once()).min().unwrap_or_default()
}

/// None if the memory or the huge pages cannot be had.
pub fn calibrate(pages: PageSizes) -> Option<Calibration> {
    let (size, huge) = (LARGEST.0 as usize, pages.huge.0 as usize);
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: a new mapping, which is used only inside its bounds and is unmapped at the end.
    unsafe {
        let map =
            mmap_anonymous(std::ptr::null_mut(), size + huge, access, MapFlags::PRIVATE).ok()?;
        let start = map.map_addr(|address| address.next_multiple_of(huge));
        let time_all = || {
            SIZES.map(|part| {
                time_reads(std::slice::from_raw_parts(start.cast(), part.0 as usize / 8))
            })
        };
        let measure = || {
            madvise(start, size, Advice::LinuxNoHugepage).ok()?;
            madvise(start, size, Advice::LinuxPopulateWrite).ok()?;
            let small = time_all();
            madvise(start, size, Advice::LinuxHugepage).ok()?;
            let collapse = |at: usize| {
                let began = Instant::now();
                (libc::madvise(start.byte_add(at), huge, COLLAPSE) == 0).then(|| began.elapsed())
            };
            let mut times = (0..size).step_by(huge).map(collapse).collect::<Option<Vec<_>>>()?;
            times.sort_unstable();
            let removed = small
                .into_iter()
                .zip(time_all())
                .map(|(small, large)| 1.0 - large.div_duration_f64(small));
            let collapse =
                times[times.len() / 2].as_secs_f64() * Bytes::mib(1024).share_of(pages.huge);
            Some(Calibration { removed: SIZES.into_iter().zip(removed).collect(), collapse })
        };
        let measured = measure();
        _ = munmap(map, size + huge);
        measured
    }
}
