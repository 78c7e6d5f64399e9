//! Pays for the first touch of a huge page, so that the process which gets it next does not.
//!
//! A VM's host may back memory only once it is touched. That takes milliseconds for a huge page,
//! and a collapse would hold its process up meanwhile. The kernel hands out first the page that
//! the same CPU freed last.

use pagefit_types::{Address, Bytes, Range};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};
use std::ptr;

/// Takes pages of this size, which the kernel clears, and frees them. A failure costs only speed.
pub fn warm_pages(size: Bytes, count: usize) {
    let (length, access) = ((count + 1) * size.0 as usize, ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: a new mapping, written only inside its bounds and unmapped at the end.
    unsafe {
        let Ok(map) = mmap_anonymous(ptr::null_mut(), length, access, MapFlags::PRIVATE) else {
            return;
        };
        if madvise(map, length, Advice::LinuxHugepage).is_ok() {
            for page in
                Range::at(Address(map as u64).align_up(size), size * count as u64).steps(size)
            {
                (page.0 as *mut u8).write_volatile(1);
            }
        }
        _ = munmap(map, length);
    }
}
