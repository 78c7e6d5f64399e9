//! Huge pages for the code in a file.

use crate::advice::{COLLAPSE, reason_for};
use pagefit_types::Bytes;
use pagefit_types::memory::SkipReason;
use rustix::fs::StatVfsMountFlags;
use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};
use std::fs::File;
use std::io;

/// Must come before a collapse: some kernels drop a file's whole cache, dirty pages too, when it
/// has a huge page and is opened for writing.
pub fn write_out(file: &File) -> Result<(), SkipReason> {
    // `sync_file_range` would not do: on overlayfs it succeeds, and writes nothing.
    match file.sync_data() {
        // A file system that cannot be written may not have the call.
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) && is_read_only(file) => Ok(()),
        result => result.map_err(reason_for),
    }
}

fn is_read_only(file: &File) -> bool {
    rustix::fs::fstatvfs(file).is_ok_and(|s| s.f_flag.contains(StatVfsMountFlags::RDONLY))
}

/// Collapses one huge page of a file in the page cache, through a mapping of pagefit's own.
///
/// The kernel then drops the small mappings of each process that has it aligned, and their next
/// fault maps the huge page. So no thread is paused while the file is read and copied.
pub fn collapse_file(file: &File, offset: Bytes, huge: Bytes) -> Result<(), SkipReason> {
    let size = huge.0 as usize;
    let (none, private) = (ProtFlags::empty(), MapFlags::PRIVATE);
    // SAFETY: this maps fresh addresses, and nothing else uses them until they are unmapped below.
    let room = unsafe { mmap_anonymous(std::ptr::null_mut(), 2 * size, none, private) };
    let room = room.map_err(|_| SkipReason::MemoryLimit)?;
    let at = room.map_addr(|address| address.next_multiple_of(size));
    // Before Linux 6.8, only an executable mapping can be collapsed.
    let code = ProtFlags::READ | ProtFlags::EXEC;
    // SAFETY: it lies within that room, and is never read, so a truncated file raises no signal.
    let mapped = unsafe { mmap(at, size, code, private | MapFlags::FIXED, file, offset.0) };
    // SAFETY: as above, and neither advice changes any content.
    let advise = |advice| crate::check(unsafe { libc::madvise(at, size, advice) }).map(drop);
    let result = mapped
        .map_err(io::Error::from)
        .and_then(|_| advise(libc::MADV_POPULATE_READ))
        .and_then(|()| advise(COLLAPSE));
    // SAFETY: nothing refers to the room.
    _ = unsafe { munmap(room, 2 * size) };
    result.map_err(reason_for)
}
