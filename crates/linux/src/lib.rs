//! The Linux interfaces that pagefit reads and drives.

mod advice;
pub mod backend;
pub mod bpf;
pub mod capabilities;
pub mod cgroup;
pub mod coalesce;
pub mod cpu;
pub mod data_file;
pub mod faults;
mod file_map;
pub mod first_touches;
pub mod hints;
pub mod idle;
pub mod latency;
pub mod launch;
pub mod limits;
pub mod maps;
mod numa;
pub mod page_cache;
pub mod pagemap;
pub mod perf;
pub mod pmu;
pub mod process;
pub mod referenced;
pub mod remote;
pub mod ring;
pub mod signals;
pub mod stacks;
pub mod text;
pub mod thp;
pub mod users;
mod warm;
pub mod waste;

pub use capabilities::{Capabilities, Consent};
pub use process::{Pid, Process};

/// Where /proc and /sys are. Tests of the readers give them another folder.
pub fn root() -> &'static std::path::Path {
    std::path::Path::new("/")
}

/// The kernel's release, as `uname -r` gives it.
pub fn release() -> String {
    rustix::system::uname().release().to_string_lossy().into_owned()
}

/// Turns the -1 of a failed C call into its `errno`.
pub(crate) fn check<T: From<i8> + PartialEq>(result: T) -> std::io::Result<T> {
    if result == T::from(-1) { Err(std::io::Error::last_os_error()) } else { Ok(result) }
}

/// The value of a `Key: value` or `key value` line, as /proc and cgroups write them.
pub(crate) fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    let value = |line: &'a str| line.strip_prefix(key)?.strip_prefix([':', ' ']);
    text.lines().find_map(value).map(str::trim)
}

/// The choice that a sysfs file marks, as in `always [madvise] never`.
pub(crate) fn chosen(text: &str) -> Option<&str> {
    Some(text.split_once('[')?.1.split_once(']')?.0)
}

/// The number that starts such a value.
pub(crate) fn number(text: &str, key: &str) -> Option<u64> {
    field(text, key)?.split_whitespace().next()?.parse().ok()
}

/// A value that is a set of bits, in hex.
pub(crate) fn mask(text: &str, key: &str) -> u64 {
    field(text, key).and_then(|bits| u64::from_str_radix(bits, 16).ok()).unwrap_or(0)
}

/// The sum of these counters of /proc/vmstat. One that the kernel lacks counts as zero.
pub(crate) fn vm_events(root: &std::path::Path, names: &[&str]) -> u64 {
    let text = std::fs::read_to_string(root.join("proc/vmstat")).unwrap_or_default();
    names.iter().filter_map(|name| number(&text, name)).sum()
}
