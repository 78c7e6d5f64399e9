//! Collapses a file's pages through a mapping of pagefit's own.
//!
//! The huge pages that it makes are charged to pagefit's cgroup, and not to the program's.

use crate::advice::{COLLAPSE, reason_for};
use crate::thp::base_page;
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

/// Maps one huge page of a file, aligned, and gives each advice to so much of its start.
fn advise(
    file: &File,
    (offset, huge): (Bytes, Bytes),
    access: ProtFlags,
    advice: &[(i32, Bytes)],
) -> Result<(), SkipReason> {
    let size = huge.0 as usize;
    let (none, private) = (ProtFlags::empty(), MapFlags::PRIVATE);
    // SAFETY: this maps fresh addresses, and nothing else uses them until they are unmapped below.
    let room = unsafe { mmap_anonymous(std::ptr::null_mut(), 2 * size, none, private) };
    let room = room.map_err(|_| SkipReason::MemoryLimit)?;
    let at = room.map_addr(|address| address.next_multiple_of(size));
    // SAFETY: it lies within that room, and is never read, so a truncated file raises no signal.
    let mapped = unsafe { mmap(at, size, access, private | MapFlags::FIXED, file, offset.0) };
    let give = |&(advice, length): &(i32, Bytes)| {
        // SAFETY: as above, and the callers' advice changes no content.
        crate::check(unsafe { libc::madvise(at, length.min(huge).0 as usize, advice) }).map(drop)
    };
    let result = mapped.map_err(io::Error::from).and_then(|_| advice.iter().try_for_each(give));
    // SAFETY: nothing refers to the room.
    _ = unsafe { munmap(room, 2 * size) };
    result.map_err(reason_for)
}

/// Whether the kernel collapses this file's pages where they are mapped as data. It checks that
/// before it looks for a whole huge page in the range, so a call for one base page changes nothing.
pub(crate) fn may_collapse(file: &File, huge: Bytes) -> bool {
    advise(file, (Bytes::ZERO, huge), ProtFlags::READ, &[(COLLAPSE, base_page())]).is_ok()
}

/// Collapses one huge page of a file's code in the page cache.
///
/// The kernel then drops the small mappings of each process that has it aligned, and their next
/// fault maps the huge page. So no thread is paused while the file is read and copied.
pub fn collapse_file(file: &File, offset: Bytes, huge: Bytes) -> Result<(), SkipReason> {
    // Before Linux 6.8, only an executable mapping can be collapsed.
    let code = ProtFlags::READ | ProtFlags::EXEC;
    advise(file, (offset, huge), code, &[(libc::MADV_POPULATE_READ, huge), (COLLAPSE, huge)])
}
