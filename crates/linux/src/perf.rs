//! Software events on one thread, as in perf_event_open(2): a clock that samples its user
//! registers, and an alarm on its page faults.

use crate::remote::{RESUME_FLAG, Snapshot};
use crate::{Pid, check};
use pagefit_core::Address;
use perf_event_open_sys::bindings as abi;
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{io, ptr, time::Duration};

/// For each register that perf returns, its number in instructions. The IP is 32, the flags 33.
#[cfg(target_arch = "x86_64")]
const LAYOUT: (u64, &[usize]) =
    (0xff_03ff, &[0, 3, 1, 2, 6, 7, 5, 4, 32, 33, 8, 9, 10, 11, 12, 13, 14, 15]);
#[cfg(target_arch = "aarch64")]
const LAYOUT: (u64, &[usize]) = (0x1_ffff_ffff, &{
    let (mut numbers, mut i) = ([0; 33], 0);
    while i < 33 {
        (numbers[i], i) = (i, i + 1);
    }
    numbers
});

const F_SETSIG: i32 = 10;

/// Holds over 100 ms of samples at 1 kHz.
const RING: usize = 32 << 10;

fn software_event(counter: u32, period: u64) -> abi::perf_event_attr {
    let mut attr = abi::perf_event_attr::default();
    (attr.type_, attr.config) = (abi::PERF_TYPE_SOFTWARE, counter.into());
    attr.size = abi::PERF_ATTR_SIZE_VER3;
    attr.__bindgen_anon_1.sample_period = period;
    attr.set_exclude_kernel(1);
    attr.set_exclude_hv(1);
    attr
}

/// Opens the clock's event. It allocates nothing, so a forked probe may call it.
pub(crate) fn open(thread: Pid, period: Duration) -> io::Result<OwnedFd> {
    let mut attr = software_event(abi::PERF_COUNT_SW_CPU_CLOCK, period.as_nanos() as u64);
    (attr.sample_type, attr.sample_regs_user) = (abi::PERF_SAMPLE_REGS_USER.into(), LAYOUT.0);
    open_event(thread, attr)
}

fn open_event(thread: Pid, attr: abi::perf_event_attr) -> io::Result<OwnedFd> {
    // SAFETY: `attr` is valid for the size that it states, and the new descriptor is ours.
    unsafe {
        let fd = libc::syscall(
            libc::SYS_perf_event_open,
            &attr,
            thread.0,
            -1,
            -1,
            u64::from(abi::PERF_FLAG_FD_CLOEXEC),
        );
        Ok(OwnedFd::from_raw_fd(check(fd)? as i32))
    }
}

/// Signals this process once, when a thread has taken some page faults. It then costs the thread
/// nothing until it is set again. The signal is SIGCHLD, the only one that is never passed on to
/// a program.
pub struct FaultAlarm {
    fd: OwnedFd,
    faults: u64,
    /// The count at which it next rings, or last rang.
    rings_at: u64,
}

impl FaultAlarm {
    pub fn open(thread: Pid, faults: u64) -> io::Result<Self> {
        let mut attr = software_event(abi::PERF_COUNT_SW_PAGE_FAULTS, faults);
        attr.set_disabled(1);
        // The kernel patches its own code, on every CPU, when the first such event opens and when
        // the last one closes. One that stays open spares it that for each process.
        static KEPT: OnceLock<Option<OwnedFd>> = OnceLock::new();
        KEPT.get_or_init(|| open_event(Pid(0), attr).ok());
        let fd = open_event(thread, attr)?;
        // SAFETY: each command takes a plain integer.
        unsafe {
            check(libc::fcntl(fd.as_raw_fd(), F_SETSIG, libc::SIGCHLD))?;
            check(libc::fcntl(fd.as_raw_fd(), libc::F_SETOWN, Pid::this().0))?;
            check(libc::fcntl(fd.as_raw_fd(), libc::F_SETFL, libc::O_ASYNC))?;
        }
        Ok(Self { fd, faults, rings_at: 0 })
    }

    /// Sets it, unless it is set already: the kernel would add the settings up.
    pub fn set(&mut self) {
        let mut count = [0; 8];
        if rustix::io::read(&self.fd, &mut count) == Ok(8)
            && u64::from_ne_bytes(count) >= self.rings_at
        {
            self.rings_at += self.faults;
            // SAFETY: the ioctl takes a plain integer.
            unsafe { libc::ioctl(self.fd.as_raw_fd(), abi::REFRESH as _, 1) };
        }
    }
}

pub struct Clock {
    fd: OwnedFd,
    map: *mut abi::perf_event_mmap_page,
    page: usize,
}

impl Clock {
    pub fn open(thread: Pid, period: Duration) -> io::Result<Self> {
        let (fd, page) = (open(thread, period)?, rustix::param::page_size());
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping, at an address of the kernel's choosing.
        let map = unsafe {
            mmap(ptr::null_mut(), page + RING.max(page), access, MapFlags::SHARED, &fd, 0)?
        };
        Ok(Self { fd, map: map.cast(), page })
    }

    pub fn set_period(&self, period: Duration) {
        // SAFETY: the ioctl reads one `u64`.
        unsafe { libc::ioctl(self.fd.as_raw_fd(), abi::PERIOD as _, &(period.as_nanos() as u64)) };
    }

    /// Takes every sample that has arrived.
    pub fn drain(&mut self, mut visit: impl FnMut(&Snapshot)) {
        let size = RING.max(self.page);
        // SAFETY: both fields are aligned, live as long as the mapping, and are used atomically.
        let (head, tail) = unsafe {
            (
                AtomicU64::from_ptr(&raw mut (*self.map).data_head),
                AtomicU64::from_ptr(&raw mut (*self.map).data_tail),
            )
        };
        // SAFETY: the offset is aligned and wraps within the ring, and the kernel does not write
        // between the tail and the head.
        let word = |at: u64| unsafe {
            self.map.byte_add(self.page + at as usize % size).cast::<u64>().read()
        };
        let (end, mut at) = (head.load(Ordering::Acquire), tail.load(Ordering::Relaxed));
        while at < end {
            let header = word(at);
            if header as u32 == abi::PERF_RECORD_SAMPLE
                && word(at + 8) == u64::from(abi::PERF_SAMPLE_REGS_ABI_64)
            {
                let mut snapshot = Snapshot::default();
                for (offset, &number) in (at + 16..).step_by(8).zip(LAYOUT.1) {
                    match snapshot.general.get_mut(number) {
                        Some(register) => *register = word(offset),
                        None if number == 32 => snapshot.ip = Address(word(offset)),
                        None => snapshot.faulted = word(offset) & RESUME_FLAG != 0,
                    }
                }
                visit(&snapshot);
            }
            at += (header >> 48).max(8);
        }
        tail.store(end, Ordering::Release);
    }
}

impl Drop for Clock {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and nothing borrows it.
        _ = unsafe { munmap(self.map.cast(), self.page + RING.max(self.page)) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::capabilities::works;
    use crate::signals::SignalSet;

    /// Takes a few dozen faults, and returns whether the alarm went off.
    fn rings() -> bool {
        let (page, access) = (rustix::param::page_size(), ProtFlags::READ | ProtFlags::WRITE);
        for _ in 0..40 {
            // SAFETY: a new mapping, written only at its start.
            unsafe {
                let map =
                    rustix::mm::mmap_anonymous(ptr::null_mut(), page, access, MapFlags::PRIVATE);
                map.into_iter().for_each(|map| map.cast::<u8>().write_volatile(1));
            }
        }
        let signal = SignalSet::of(&[libc::SIGCHLD]).take(Duration::from_millis(100));
        signal.is_some_and(|signal| signal.from_descriptor)
    }

    #[test]
    fn an_alarm_rings_once_however_often_it_is_set() {
        if !works(|| open(Pid(0), Duration::from_secs(1)).is_ok()) {
            use io::Write;
            return writeln!(io::stderr(), "SKIPPED the fault alarm: perf is denied").unwrap();
        }
        assert!(works(|| {
            SignalSet::of(&[libc::SIGCHLD]).block();
            let Ok(mut alarm) = FaultAlarm::open(Pid(0), 16) else { return false };
            let mut rings_once = || {
                (0..9).for_each(|_| alarm.set());
                rings() && !rings()
            };
            !rings() && rings_once() && rings_once()
        }));
    }
}
