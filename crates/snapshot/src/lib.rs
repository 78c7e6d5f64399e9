//! Records the working set of a VM's memory file, and prefetches it. See docs/reference/snapshots.md.
#![forbid(unsafe_code)]

mod capture;
mod memory_file;
mod recorder;

pub use memory_file::{MemoryFile, Method, SnapshotError};
pub use recorder::{Recorder, Recording};
