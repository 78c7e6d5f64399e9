//! BPF programs that queue the pages of one inode as faults map them. They need Linux 6.11.
//!
//! They are assembled here, with the offsets that the running kernel gives for its tracepoints'
//! fields. So they need no compiler and no BTF.

use super::{Instruction, bpf, load, open};
use crate::check;
use perf_event_open_sys::{bindings as abi, ioctls};
use rustix::fs::{Mode, OFlags, openat};
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags};
use std::fs::File;
use std::io::{self, Read};
use std::ops::RangeInclusive;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

/// The tracepoints of a fault on one page and of fault-around, each with its last page's field.
const EVENTS: [(&str, &str); 2] =
    [("mm_filemap_fault", "index"), ("mm_filemap_map_pages", "last_index")];
const MAP_CREATE: i32 = 0;
const MAP_LOOKUP_AND_DELETE_ELEM: i32 = 21;
const QUEUE: u64 = 22;
const TRACEPOINT: u32 = 5;
const MAP_PUSH_ELEM: i32 = 87;
/// A GiB of small pages may arrive between two looks.
const CAPACITY: u64 = 1 << 18;

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct FileFault {
    first: u64,
    last: u64,
    /// As the kernel numbers it, which for Btrfs and overlays is not what `stat` says.
    pub device: u32,
    _padding: u32,
}

impl FileFault {
    pub fn pages(&self) -> RangeInclusive<u64> {
        self.first..=self.last
    }
}

/// The programs run for as long as this lives.
pub struct FileFaults {
    queue: OwnedFd,
    _events: Vec<OwnedFd>,
}

/// Where tracefs is not mounted, this makes a mount that nobody else sees.
fn read_format(event: &str) -> io::Result<String> {
    let path = format!("events/filemap/{event}/format");
    std::fs::read_to_string(format!("/sys/kernel/tracing/{path}")).or_else(|_| {
        let context = mount::fsopen("tracefs", FsOpenFlags::FSOPEN_CLOEXEC)?;
        mount::fsconfig_create(&context)?;
        let root =
            mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?;
        let mut file = File::from(openat(root, &path, OFlags::CLOEXEC, Mode::empty())?);
        let mut text = String::new();
        file.read_to_string(&mut text).map(|_| text)
    })
}

/// From a line such as `field:dev_t s_dev; offset:32; size:4; signed:0;`, if the size is right.
fn offset_of(format: &str, name: &str, size: u8) -> Option<i16> {
    let rest = format.split_once(&format!(" {name};\toffset:"))?.1;
    let (offset, rest) = rest.split_once(";\tsize:")?;
    rest.starts_with(&format!("{size};")).then(|| offset.parse().ok())?
}

fn assemble(format: &str, last: &str, inode: u64, queue: &OwnedFd) -> Option<[Instruction; 18]> {
    let field = |name, size| offset_of(format, name, size);
    let (load_8, load_4, store_8) = (0x79, 0x61, 0x7b);
    let (wide, unless_equal, copy, set, add, call, exit) = (0x18, 0x5d, 0xbf, 0xb7, 7, 0x85, 0x95);
    let (event, stack, of_map) = (1, 10, 1);
    Some([
        (load_8, 2, event, field("i_ino", 8)?, 0),
        (wide, 3, 0, 0, inode as i32),
        (0, 0, 0, 0, (inode >> 32) as i32),
        (unless_equal, 2, 3, 12, 0),
        // A `FileFault` on the stack.
        (load_8, 2, event, field("index", 8)?, 0),
        (store_8, stack, 2, -24, 0),
        (load_8, 2, event, field(last, 8)?, 0),
        (store_8, stack, 2, -16, 0),
        (load_4, 2, event, field("s_dev", 4)?, 0),
        (store_8, stack, 2, -8, 0),
        (wide, 1, of_map, 0, queue.as_raw_fd()),
        (0, 0, 0, 0, 0),
        (copy, 2, stack, 0, 0),
        (add, 2, 0, 0, -24),
        (set, 3, 0, 0, 0),
        (call, 0, 0, 0, MAP_PUSH_ELEM),
        // Zero would hide the event from everyone else who traces it.
        (set, 0, 0, 0, 1),
        (exit, 0, 0, 0, 0),
    ])
}

fn attach(tracepoint: u64, program: &OwnedFd) -> io::Result<OwnedFd> {
    let mut attr = abi::perf_event_attr::default();
    (attr.type_, attr.config) = (abi::PERF_TYPE_TRACEPOINT, tracepoint);
    attr.size = abi::PERF_ATTR_SIZE_VER3;
    // SAFETY: `attr` is valid for the size that it states, and the new descriptor is ours. The
    // event is on one CPU, but a program on it runs on all.
    unsafe {
        let flags = abi::PERF_FLAG_FD_CLOEXEC.into();
        let event = check(perf_event_open_sys::perf_event_open(&mut attr, -1, 0, -1, flags))?;
        let event = OwnedFd::from_raw_fd(event);
        check(ioctls::SET_BPF(event.as_raw_fd(), program.as_raw_fd() as u32))?;
        Ok(event)
    }
}

impl FileFaults {
    /// Of every file with this inode number, on any device. It needs CAP_BPF and CAP_PERFMON.
    pub fn of(inode: u64) -> io::Result<Self> {
        let shape = size_of::<FileFault>() as u64 | CAPACITY << 32;
        // SAFETY: these attributes hold no pointer.
        let queue = unsafe { open(MAP_CREATE, [QUEUE, shape]) }?;
        let attach_to = |&(event, last): &(&str, &str)| {
            let format = read_format(event)?;
            let found = assemble(&format, last, inode, &queue).zip(crate::number(&format, "ID"));
            let (code, tracepoint) = found.ok_or(io::ErrorKind::Unsupported)?;
            attach(tracepoint, &load(TRACEPOINT, 0, &code)?)
        };
        Ok(Self { _events: EVENTS.iter().map(attach_to).collect::<io::Result<_>>()?, queue })
    }

    /// The oldest that has not been taken yet.
    pub fn take(&self) -> Option<FileFault> {
        let mut fault = FileFault::default();
        let mut words = [self.queue.as_raw_fd() as u64, 0, &raw mut fault as u64];
        // SAFETY: the queue's values are `FileFault`s.
        unsafe { bpf(MAP_LOOKUP_AND_DELETE_ELEM, &mut words) }.ok().map(|_| fault)
    }
}
