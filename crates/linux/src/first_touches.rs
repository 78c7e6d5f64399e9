//! Samples the page faults of a command and of all that it starts, each with a copy of its stack.
//!
//! A fault is the first touch of a page, and the one trace of an allocation that an ordinary user can
//! sample without stopping or changing the program. Inherited events need a ring for each CPU.

use crate::Pid;
use crate::perf::{open_event_on, shortest_period, software_event};
use crate::ring::Ring;
use perf_event_open_sys::bindings as abi;
use rustix::process::{Resource, geteuid, getrlimit};
use std::time::Duration;

/// The kernel keeps to this many samples a second. That is one in every few hundred KiB of a fill
/// in base pages, and one in every few huge faults.
const RATE: u64 = 4000;
/// That rate takes a hundred faults to adapt, which can be all the huge ones of a table. So one fault in
/// this many is sampled too, as far as a small ring has room.
const PERIOD: u64 = 3;
/// The most and the least locked memory for each CPU. The most holds 8 KiB of stack in each sample, which
/// is the nearest few dozen frames of most programs.
const ROOM: (u64, u64) = (512 << 10, 64 << 10);
/// The rings are half full after this long.
pub const DRAIN: Duration = Duration::from_millis(4);

/// The frame pointer, on arm64 the link register, the stack pointer and the instruction pointer, as perf orders them.
#[cfg(target_arch = "x86_64")]
const REGISTERS: u64 = 0b111 << 6;
#[cfg(target_arch = "aarch64")]
const REGISTERS: u64 = 0b1111 << 29;

/// One sampled fault.
pub struct Fault<'a> {
    pub pid: u32,
    /// In nanoseconds, on the clock of [`now`].
    pub time: u64,
    pub address: u64,
    pub frame_pointer: u64,
    pub link: u64,
    pub stack_pointer: u64,
    pub ip: u64,
    /// From the stack pointer upwards.
    pub stack: &'a [u8],
}

impl<'a> Fault<'a> {
    fn parse(record: &'a [u8]) -> Option<Self> {
        let (head, rest) = record.split_at_checked(8 * (5 + REGISTERS.count_ones() as usize))?;
        let words = Vec::from_iter(head.as_chunks().0.iter().map(|&word| u64::from_ne_bytes(word)));
        let [ids, time, address, kind, ref registers @ .., size] = words[..] else { return None };
        (kind == u64::from(abi::PERF_SAMPLE_REGS_ABI_64)).then_some(())?;
        let (stack, copied) = rest.split_at_checked(size as usize)?;
        let &[copied, page_size] = copied.as_chunks().0 else { return None };
        // A page that is there already is being copied after a fork, or moved between nodes.
        let copied = (page_size == [0; 8]).then_some(u64::from_ne_bytes(copied))?;
        let [frame_pointer, ref link @ .., stack_pointer, ip] = *registers else { return None };
        let (link, stack) = (link.first().copied().unwrap_or(0), stack.get(..copied as usize)?);
        Some(Self { pid: ids as u32, time, address, frame_pointer, link, stack_pointer, ip, stack })
    }
}

/// The time that the records have.
pub fn now() -> Duration {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    Duration::new(now.tv_sec as u64, now.tv_nsec as u32)
}

fn online_cpus() -> Option<Vec<i32>> {
    let list = std::fs::read_to_string("/sys/devices/system/cpu/online").ok()?;
    let run = |run: &str| {
        let (first, last) = run.split_once('-').unwrap_or((run, run));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    Some(
        list.trim()
            .split(',')
            .map(run)
            .collect::<Option<Vec<_>>>()?
            .into_iter()
            .flatten()
            .collect(),
    )
}

/// The rings count against the same limit as the program's own io_uring, so they take under half of it.
fn room_for(cpus: u64) -> Option<u64> {
    let limit = getrlimit(Resource::Memlock).current.filter(|_| !geteuid().is_root());
    let room = limit.map_or(ROOM.0, |limit| (limit / 2 / cpus).min(ROOM.0));
    (room >= ROOM.1).then(|| 1 << room.ilog2())
}

pub struct FirstTouches {
    samples: Vec<Ring>,
    /// A burst of samples must not crowd out the records of new code, forks and `exec`.
    changes: Vec<Ring>,
}

impl FirstTouches {
    /// They begin at the process's next `exec`. None where perf events are denied, or too little memory may be locked.
    pub(crate) fn open(process: Pid) -> Option<Self> {
        let inherited = |counter, period| {
            let mut attr = software_event(counter, period);
            attr.sample_type = (abi::PERF_SAMPLE_TID | abi::PERF_SAMPLE_TIME).into();
            attr.clockid = libc::CLOCK_MONOTONIC;
            attr.set_use_clockid(1);
            attr.set_inherit(1);
            attr.set_disabled(1);
            attr.set_enable_on_exec(1);
            attr
        };
        let cpus = online_cpus()?;
        let room = room_for(cpus.len() as u64)?;
        let sampling = |period| {
            let mut attr = inherited(abi::PERF_COUNT_SW_PAGE_FAULTS, period);
            let fields =
                abi::PERF_SAMPLE_ADDR | abi::PERF_SAMPLE_REGS_USER | abi::PERF_SAMPLE_STACK_USER;
            attr.sample_type |= u64::from(fields | abi::PERF_SAMPLE_DATA_PAGE_SIZE);
            (attr.sample_regs_user, attr.sample_stack_user) =
                (REGISTERS, (room / 32).min(8 << 10) as u32);
            attr
        };
        let most = Duration::from_secs(1).div_duration_f64(shortest_period()) as u64;
        let mut paced = sampling(RATE.min(most));
        paced.set_freq(1);
        let mut changes = inherited(abi::PERF_COUNT_SW_DUMMY, 1);
        changes.set_mmap(1);
        changes.set_mmap2(1);
        changes.set_comm(1);
        changes.set_comm_exec(1);
        changes.set_task(1);
        changes.set_sample_id_all(1);
        let rings = |attr, size: u64| -> Option<Vec<_>> {
            let ring = |&cpu| Ring::new(open_event_on(process, cpu, attr)?, size as usize, 0);
            cpus.iter().map(ring).map(Result::ok).collect()
        };
        let (changes, mut samples) = (rings(changes, room / 8)?, rings(paced, room / 2)?);
        // Each ring also has a header page, and those take the rest of the least room.
        samples.extend(rings(sampling(PERIOD), room / if room > ROOM.1 { 4 } else { 8 })?);
        Some(Self { samples, changes })
    }

    /// Passes on the records of changes, each with its kind, flags, body and time. Then it returns the
    /// faults, none of which is in code that those and the earlier ones have not told of.
    pub fn drain(&mut self, mut change: impl FnMut(u32, u16, &[u8], u64)) -> Vec<Fault<'_>> {
        let taken = Vec::from_iter(self.samples.iter_mut().map(Ring::records));
        for (kind, flags, body) in self.changes.iter_mut().flat_map(Ring::records) {
            change(
                kind,
                flags,
                body,
                body.last_chunk().map_or(0, |&time| u64::from_ne_bytes(time)),
            );
        }
        let samples =
            taken.into_iter().flatten().filter(|record| record.0 == abi::PERF_RECORD_SAMPLE);
        samples.filter_map(|(.., body)| Fault::parse(body)).collect()
    }
}
