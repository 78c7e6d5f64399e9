//! The buffers into which the kernel writes one perf event's records, as in perf_event_open(2).

use perf_event_open_sys::bindings as abi;
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::{io, ptr};

/// The flags of an AUX record whose trace was truncated, or has gaps.
pub const AUX_CUT: u64 = (abi::PERF_AUX_FLAG_TRUNCATED | abi::PERF_AUX_FLAG_PARTIAL) as u64;
/// SPE dropped a sample, because it was still following the one before.
pub const AUX_COLLISION: u64 = abi::PERF_AUX_FLAG_COLLISION as u64;

struct Map {
    start: *mut u8,
    length: usize,
}

impl Map {
    fn new(fd: &OwnedFd, offset: usize, length: usize) -> io::Result<Self> {
        // With write access, the kernel overwrites nothing that has not been read.
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping, at an address of the kernel's choosing.
        let start =
            unsafe { mmap(ptr::null_mut(), length, access, MapFlags::SHARED, fd, offset as u64)? };
        Ok(Self { start: start.cast(), length })
    }

    /// Moves what lies between `tail` and `head` to `out`. The ring begins `skip` bytes in.
    fn take(&self, skip: usize, head: &AtomicU64, tail: &AtomicU64, out: &mut Vec<u8>) {
        let (end, at) = (head.load(Ordering::Acquire), tail.load(Ordering::Relaxed));
        let size = self.length - skip;
        let (from, length) = ((at % size as u64) as usize, (end - at).min(size as u64) as usize);
        let first = length.min(size - from);
        out.clear();
        for (from, length) in [(from, first), (0, length - first)] {
            // SAFETY: this lies within the ring, where the kernel does not write before the tail
            // has passed.
            out.extend_from_slice(unsafe {
                std::slice::from_raw_parts(self.start.add(skip + from), length)
            });
        }
        tail.store(end, Ordering::Release);
    }
}

// SAFETY: a mapping belongs to the whole process, and only its one owner uses this one.
unsafe impl Send for Map {}

impl Drop for Map {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing borrows it.
        _ = unsafe { munmap(self.start.cast(), self.length) };
    }
}

pub struct Ring {
    fd: OwnedFd,
    /// The hardware's own output. It is unmapped first, as it was mapped last.
    trace: Option<Map>,
    records: Map,
    copied: Vec<u8>,
}

/// What one look into a ring found.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Haul {
    pub any: bool,
    /// Whether the kernel dropped samples, for want of room or because they came too fast.
    pub lost: bool,
}

impl Haul {
    pub fn and(self, other: Self) -> Self {
        Self { any: self.any || other.any, lost: self.lost || other.lost }
    }
}

/// A field of the first page, which the kernel shares.
macro_rules! shared {
    ($map:expr, $field:ident) => {
        // SAFETY: the field is aligned, lives as long as the mapping, and is used atomically.
        unsafe {
            AtomicU64::from_ptr(&raw mut (*$map.start.cast::<abi::perf_event_mmap_page>()).$field)
        }
    };
}

impl Ring {
    /// The sizes are powers of two. `trace` is that of the AUX area, or zero.
    pub(crate) fn new(fd: OwnedFd, records: usize, trace: usize) -> io::Result<Self> {
        let page = rustix::param::page_size();
        let records = Map::new(&fd, 0, page + records.max(page))?;
        let map_trace = || {
            let length = trace.max(2 * page);
            shared!(records, aux_offset).store(records.length as u64, Ordering::Relaxed);
            shared!(records, aux_size).store(length as u64, Ordering::Relaxed);
            Map::new(&fd, records.length, length)
        };
        let trace = (trace > 0).then(map_trace).transpose()?;
        Ok(Self { fd, trace, records, copied: Vec::new() })
    }

    pub fn set_period(&self, period: u64) {
        // SAFETY: the ioctl reads one `u64`.
        unsafe { libc::ioctl(self.fd.as_raw_fd(), abi::PERIOD as _, &period) };
    }

    /// Stopping an event makes the hardware hand over what it has buffered.
    pub fn set_enabled(&self, enabled: bool) {
        let request = if enabled { abi::ENABLE } else { abi::DISABLE };
        // SAFETY: the ioctl takes a plain integer.
        unsafe { libc::ioctl(self.fd.as_raw_fd(), request as _, 0) };
    }

    /// Takes every record that has arrived: its kind, its flags, and what follows its header.
    pub(crate) fn records(&mut self) -> impl Iterator<Item = (u32, u16, &[u8])> {
        let (head, tail) = (shared!(self.records, data_head), shared!(self.records, data_tail));
        self.records.take(rustix::param::page_size(), head, tail, &mut self.copied);
        let mut rest = &self.copied[..];
        std::iter::from_fn(move || {
            let &[a, b, c, d, e, f, low, high] = rest.first_chunk()?;
            let record = rest.split_off(..usize::from(u16::from_ne_bytes([low, high])).max(8))?;
            Some((u32::from_ne_bytes([a, b, c, d]), u16::from_ne_bytes([e, f]), &record[8..]))
        })
    }

    /// Passes on every sample that has arrived.
    pub fn drain(&mut self, mut visit: impl FnMut(&[u8])) -> Haul {
        let mut haul = Haul::default();
        for (kind, _, body) in self.records() {
            match kind {
                abi::PERF_RECORD_SAMPLE => {
                    haul.any = true;
                    visit(body);
                }
                abi::PERF_RECORD_LOST | abi::PERF_RECORD_THROTTLE => haul.lost = true,
                abi::PERF_RECORD_AUX => {
                    // The flags follow the offset and the size.
                    let flags = body.as_chunks().0.get(2).map_or(0, |&w| u64::from_ne_bytes(w));
                    haul.lost |= flags & (AUX_CUT | AUX_COLLISION) != 0;
                }
                _ => {}
            }
        }
        haul
    }

    /// Takes what the hardware has written to the AUX area.
    pub fn drain_trace(&mut self) -> &[u8] {
        let Some(trace) = &self.trace else { return &[] };
        let (head, tail) = (shared!(self.records, aux_head), shared!(self.records, aux_tail));
        trace.take(0, head, tail, &mut self.copied);
        &self.copied
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::unix::fs::FileExt;

    #[test]
    fn each_way_of_losing_samples_is_noticed() {
        let (file, page) = (tempfile::tempfile().unwrap(), rustix::param::page_size() as u64);
        file.set_len(2 * page).unwrap();
        let mut ring = Ring::new(file.try_clone().unwrap().into(), 1, 0).unwrap();
        // A sample, LOST, THROTTLE, and AUX as truncated, overwritten, partial and collided.
        let aux = [(11, 1, true), (11, 2, false), (11, 4, true), (11, 8, true)];
        let records = [(9, 0, false), (2, 0, true), (5, 0, true)].into_iter().chain(aux);
        for (i, (kind, flags, lost)) in (0_u64..).zip(records) {
            let record = [kind | 32 << 48, 0, 0, flags].map(u64::to_ne_bytes).concat();
            file.write_all_at(&record, page + 32 * i).unwrap();
            file.write_all_at(&(32 * i + 32).to_ne_bytes(), 1024).unwrap();
            assert_eq!(ring.drain(|_| {}), Haul { any: kind == 9, lost }, "{kind}");
        }
    }

    /// No machine without a PMU has an AUX area, so a file plays the kernel's part.
    #[test]
    fn a_trace_that_wraps_round_its_buffer_arrives_whole_and_once() {
        let (file, page) = (tempfile::tempfile().unwrap(), rustix::param::page_size() as u64);
        file.set_len(4 * page).unwrap();
        let mut ring = Ring::new(file.try_clone().unwrap().into(), 1, 1).unwrap();
        // The offsets of aux_head, aux_tail, aux_offset and aux_size in the kernel's header.
        let word = |at: u64| {
            let mut bytes = [0; 8];
            file.read_exact_at(&mut bytes, at).map(|()| u64::from_ne_bytes(bytes)).unwrap()
        };
        assert_eq!((word(1072), word(1080)), (2 * page, 2 * page));
        file.write_all_at(b"abc", 4 * page - 3).unwrap();
        file.write_all_at(b"de", 2 * page).unwrap();
        file.write_all_at(&(6 * page - 3).to_ne_bytes(), 1064).unwrap();
        file.write_all_at(&(6 * page + 2).to_ne_bytes(), 1056).unwrap();
        assert_eq!(ring.drain_trace(), b"abcde");
        assert_eq!((ring.drain_trace(), word(1064)), (&b""[..], 6 * page + 2));
    }
}
