//! Whether the pages of a mapped data file can be made huge, and without harm to the file.
//!
//! A file that is being written is left alone, since a collapse would force early write-backs. One
//! in a chroot that is no mount point is not tried, since its mount cannot be found. ext4, XFS and
//! btrfs align a mapping unless the program chooses its address. overlayfs does not, and pagefit
//! cannot move a mapping.
//!
//! pagefit collapses cached pages, and does not use read-ahead. To read a cached block anew it
//! would have to evict it first, and the program would then wait for the disk on its hottest data.
//! Advice to read all of a mapping in huge pages would bring 2 MiB or more for each random read,
//! with no bound.

use crate::maps::{Mapping, Mount};
use crate::process::ProcDir;
use crate::text;
use pagefit_types::Bytes;
use pagefit_types::memory::SkipReason;
use rustix::fs::{AtFlags, StatxAttributes, StatxFlags, statx};
use std::fs::File;
use std::time::Duration;

/// A file counts as being written for this long after its last change. A write through a mapping
/// sets the file's time only once after each write-back, and by default those are up to 35 s apart.
pub const QUIET: Duration = Duration::from_secs(60);

/// Whether an `open` for writing may drop a file's whole cache, dirty pages too, if it has a huge page.
///
/// That is how `READ_ONLY_THP_FOR_FS` keeps huge pages from a file system without large folios
/// (`do_dentry_open`). Nothing shows that a kernel would, short of losing a write. XFS has large folios
/// in every kernel that can collapse, and Linux 7.3 no longer has the option.
fn may_drop_writes(file_system: &str, release: &str) -> bool {
    let version = release.split(['.', '-']).take(2).map(|part| part.parse().unwrap_or(0_u32));
    !matches!(file_system, "xfs" | "tmpfs") && version.lt([7, 3])
}

fn is_immutable(file: &File) -> bool {
    statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::empty())
        .is_ok_and(|found| found.stx_attributes.contains(StatxAttributes::IMMUTABLE))
}

/// Fails with the reason for which this mapping of a file must stay in small pages at present.
///
/// A process that is not trusted must not choose what is opened, nor have another's shared memory
/// changed. So its file is reached only through the mapping, and not on tmpfs or under an overlay.
pub fn check(
    process: &ProcDir,
    mapping: &Mapping,
    huge: Bytes,
    is_trusted: bool,
) -> Result<(), SkipReason> {
    mapping.as_data_file().and_then(|origin| origin.barred(huge)).map_or(Ok(()), Err)?;
    let mounts = process.mounts();
    // Opening any other file could wait for its server without end.
    let mount = Mount::find(&mounts, mapping.device).filter(Mount::is_local);
    let mount =
        mount.filter(|mount| is_trusted || !["tmpfs", "overlay"].contains(&mount.file_system));
    let mount = mount.ok_or(SkipReason::Unsupported)?;
    let file = if is_trusted { process.mapped_file(mapping) } else { process.file_behind(mapping) };
    let file = file.ok_or(SkipReason::Unreadable)?;
    text::may_collapse(&file, huge).then_some(()).ok_or(SkipReason::Unsupported)?;
    let modified = file.metadata().and_then(|found| found.modified());
    if process.may_write(&mapping.name).or(Err(SkipReason::Unreadable))? {
        // A database maps its file read-only and commits by `write`, which is slower in a huge page.
        Err(SkipReason::Writable)
    } else if modified.or(Err(SkipReason::Unreadable))?.elapsed().is_ok_and(|age| age < QUIET) {
        Err(SkipReason::Written)
    } else if !may_drop_writes(mount.file_system, &crate::release()) {
        Ok(())
    } else if mount.file_system != "overlay" && (mount.is_read_only || is_immutable(&file)) {
        // An overlay's lower files can be written behind its back, and it does not write them out.
        text::write_out(&file)
    } else {
        Err(SkipReason::MayLoseWrites)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_kernels_and_file_systems_that_are_known_to_keep_writes_are_trusted() {
        for release in ["6.12.48+deb13-amd64", "7.2.1", "6.100", "7", "odd"] {
            assert!(may_drop_writes("ext4", release), "{release}");
            assert!(!may_drop_writes("xfs", release), "{release}");
        }
        for release in ["7.3.0-1-generic", "7.10-rc1", "8.0"] {
            assert!(!may_drop_writes("ext4", release), "{release}");
        }
    }
}
