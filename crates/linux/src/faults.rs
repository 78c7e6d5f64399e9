//! What a small page fault costs on this machine.

use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};
use std::ptr;
use std::time::{Duration, Instant};

const PAGES: usize = 256;

/// The time to fault in and free one page of anonymous memory. The best of a few tries leaves out
/// preemption, and memory that a VM's host must first supply.
pub fn cost() -> Duration {
    (0..5).filter_map(|_| time_faults()).min().unwrap_or_default() / PAGES as u32
}

fn time_faults() -> Option<Duration> {
    let page = rustix::param::page_size();
    let (length, access) = (PAGES * page, ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: a new mapping, written only inside its bounds and unmapped at the end.
    unsafe {
        let map = mmap_anonymous(ptr::null_mut(), length, access, MapFlags::PRIVATE).ok()?;
        _ = madvise(map, length, Advice::LinuxNoHugepage);
        let began = Instant::now();
        (0..PAGES).for_each(|i| map.cast::<u8>().add(i * page).write_volatile(1));
        _ = munmap(map, length);
        Some(began.elapsed())
    }
}
