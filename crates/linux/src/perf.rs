//! Software events on one thread, as in perf_event_open(2): a clock that samples its user
//! registers, by time or at each page fault, and an alarm on its page faults.

use crate::remote::{DIRECTION_FLAG, RESUME_FLAG, Snapshot};
use crate::ring::{Haul, Ring};
use crate::{Pid, check};
use pagefit_types::Address;
use perf_event_open_sys::bindings as abi;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::OnceLock;
use std::{io, time::Duration};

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

/// An event that samples user mode only.
pub(crate) fn attributes(pmu: u32, config: u64, period: u64) -> abi::perf_event_attr {
    let mut attr = abi::perf_event_attr::default();
    (attr.type_, attr.config, attr.size) = (pmu, config, abi::PERF_ATTR_SIZE_VER3);
    attr.__bindgen_anon_1.sample_period = period;
    attr.set_exclude_kernel(1);
    attr.set_exclude_hv(1);
    attr
}

pub(crate) fn software_event(counter: u32, period: u64) -> abi::perf_event_attr {
    attributes(abi::PERF_TYPE_SOFTWARE, counter.into(), period)
}

/// Opens the clock's event. It allocates nothing, so a forked probe may call it.
pub(crate) fn open(thread: Pid, period: Duration) -> io::Result<OwnedFd> {
    sample_registers(thread, abi::PERF_COUNT_SW_CPU_CLOCK, period.as_nanos() as u64)
}

fn sample_registers(thread: Pid, counter: u32, period: u64) -> io::Result<OwnedFd> {
    let mut attr = software_event(counter, period);
    (attr.sample_type, attr.sample_regs_user) = (abi::PERF_SAMPLE_REGS_USER.into(), LAYOUT.0);
    open_event(thread, attr)
}

pub(crate) fn open_event(thread: Pid, attr: abi::perf_event_attr) -> io::Result<OwnedFd> {
    open_event_on(thread, -1, attr)
}

/// A `cpu` of -1 stands for all.
pub(crate) fn open_event_on(
    thread: Pid,
    cpu: i32,
    attr: abi::perf_event_attr,
) -> io::Result<OwnedFd> {
    // SAFETY: `attr` is valid for the size that it states, and the new descriptor is ours.
    unsafe {
        let fd = libc::syscall(
            libc::SYS_perf_event_open,
            &attr,
            thread.0,
            cpu,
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

/// The kernel patches its own code, on every CPU, when the first event on page faults opens and when
/// the last one closes. One that stays open spares it that for each of the others.
fn keep_a_fault_event_open() {
    static KEPT: OnceLock<Option<OwnedFd>> = OnceLock::new();
    let mut attr = software_event(abi::PERF_COUNT_SW_PAGE_FAULTS, 0);
    attr.set_disabled(1);
    KEPT.get_or_init(|| open_event(Pid(0), attr).ok());
}

impl FaultAlarm {
    pub fn open(thread: Pid, faults: u64) -> io::Result<Self> {
        let mut attr = software_event(abi::PERF_COUNT_SW_PAGE_FAULTS, faults);
        attr.set_disabled(1);
        keep_a_fault_event_open();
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

/// A clock with this period stays well clear of the kernel's throttle.
pub fn shortest_period() -> Duration {
    let text = std::fs::read_to_string("/proc/sys/kernel/perf_event_max_sample_rate");
    let rate = text.ok().and_then(|text| text.trim().parse::<u32>().ok());
    Duration::from_secs(2) / rate.unwrap_or(100_000).max(1)
}

pub struct Clock(Ring);

impl Clock {
    pub fn open(thread: Pid, period: Duration) -> io::Result<Self> {
        Ring::new(open(thread, period)?, RING, 0).map(Self)
    }

    /// One that ticks at each page fault, until its small ring is full.
    pub fn of_faults(thread: Pid) -> io::Result<Self> {
        keep_a_fault_event_open();
        Ring::new(sample_registers(thread, abi::PERF_COUNT_SW_PAGE_FAULTS, 1)?, 0, 0).map(Self)
    }

    pub fn set_period(&self, period: Duration) {
        self.0.set_period(period.as_nanos() as u64);
    }

    pub fn set_enabled(&self, enabled: bool) {
        self.0.set_enabled(enabled);
    }

    /// Takes every sample that has arrived.
    pub fn drain(&mut self, mut visit: impl FnMut(&Snapshot)) -> Haul {
        self.0.drain(|record| {
            let mut words = record.as_chunks().0.iter().map(|&word| u64::from_ne_bytes(word));
            if words.next() != Some(abi::PERF_SAMPLE_REGS_ABI_64.into()) {
                return;
            }
            let mut snapshot = Snapshot::default();
            for (word, &number) in words.zip(LAYOUT.1) {
                match snapshot.general.get_mut(number) {
                    Some(register) => *register = word,
                    None if number == 32 => snapshot.ip = Address(word),
                    None => {
                        snapshot.faulted = word & RESUME_FLAG != 0;
                        snapshot.descends = word & DIRECTION_FLAG != 0;
                    }
                }
            }
            visit(&snapshot);
        })
    }
}
