//! Attaches a pinned BPF policy, and fills its map. See kernel/bpf/cost_benefit.c.

use super::{bpf, open};
use std::ffi::CString;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

const MAP_UPDATE_ELEM: i32 = 2;
const OBJ_PIN: i32 = 6;
const OBJ_GET: i32 = 7;
const RAW_TRACEPOINT_OPEN: i32 = 17;
const LRU_HASH: u64 = 9;

#[repr(C)]
pub struct Key {
    pub address: u64,
    pub cookie: u32,
    pub order: u32,
}

#[repr(C)]
pub struct Entry {
    /// The bytes that the whole plan wants in huge pages.
    pub wanted: u64,
    /// The misses that a huge page here saves, in thousandths of the plan's mean.
    pub benefit: u32,
    pub order: u16,
    pub is_whole: u16,
}

pub struct Benefits {
    map: OwnedFd,
    pub capacity: u64,
}

fn c_path(path: &Path) -> io::Result<CString> {
    Ok(CString::new(path.as_os_str().as_bytes())?)
}

fn pinned(path: &Path) -> io::Result<OwnedFd> {
    let path = c_path(path)?;
    // SAFETY: the path is a C string, and the result is a new descriptor.
    unsafe { open(OBJ_GET, [path.as_ptr() as u64]) }
}

/// Puts a pinned program on the kernel's hook, for as long as the file `link` exists.
pub fn attach(program: &Path, link: &Path) -> io::Result<()> {
    if link.exists() {
        return Ok(());
    }
    let (program, link) = (pinned(program)?, c_path(link)?);
    let hook = [c"coalesce_size".as_ptr() as u64, program.as_raw_fd() as u64];
    // SAFETY: both names are C strings, and the first result is a new descriptor.
    unsafe {
        let attached = open(RAW_TRACEPOINT_OPEN, hook)?;
        bpf(OBJ_PIN, &mut [link.as_ptr() as u64, attached.as_raw_fd() as u64]).map(drop)
    }
}

impl Benefits {
    /// Fails with `InvalidData` if something else is pinned there.
    pub fn open(path: &Path) -> io::Result<Self> {
        let map = pinned(path)?;
        let info = std::fs::read_to_string(format!("/proc/self/fdinfo/{}", map.as_raw_fd()))?;
        let number = |key| crate::number(&info, key).unwrap_or(0);
        let shape = [number("key_size"), number("value_size")];
        if shape != [size_of::<Key>() as u64, size_of::<Entry>() as u64]
            || number("map_type") != LRU_HASH
        {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "it is not the policy's map"));
        }
        Ok(Self { map, capacity: number("max_entries") })
    }

    pub fn insert(&self, key: &Key, entry: &Entry) -> io::Result<()> {
        let (key, entry) = (std::ptr::from_ref(key) as u64, std::ptr::from_ref(entry) as u64);
        // SAFETY: `open` checked that the kernel reads just a `Key` and an `Entry`.
        unsafe { bpf(MAP_UPDATE_ELEM, &mut [self.map.as_raw_fd() as u64, key, entry]) }.map(drop)
    }
}
