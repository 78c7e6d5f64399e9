//! Remote calls on arm64.
//!
//! No branch here reaches everywhere without spoiling a register, so the stub ends in
//! `rt_sigreturn`, on a frame laid out as arch/arm64/kernel/signal.c reads it.

use super::{GET, RemoteError, SET, Snapshot, poke, query, register_set};
use crate::{Pid, Process};
use pagefit_types::{Address, Bytes, Range};
use std::io;

pub const AUDIT_ARCH: u32 = 0xc000_00b7;

/// The kernel overwrites a call's first argument before a tracer can see it, so a call that a
/// stop cut short cannot be repeated. Only threads that are making none are stopped.
pub const MENDS_CALLS: bool = false;

/// Whether a thread that is blocked in this call can be stopped without its noticing. The call
/// starts afresh, so it must have no relative timeout, and no signal may be meant to end it.
pub fn is_restartable(call: i64, arguments: &[u64]) -> bool {
    let absolute =
        |operation: u64| operation as i32 & libc::FUTEX_CMD_MASK == libc::FUTEX_WAIT_BITSET;
    call == libc::SYS_futex
        && matches!(arguments, &[_, operation, _, timeout, ..] if timeout == 0 || absolute(operation))
}

const SP: usize = 31;
const PC: usize = 32;
const PSTATE: usize = 33;
const BRANCH_TYPE: u64 = 3 << 10;

const PTRACE_GETSIGMASK: u32 = 0x420a;
const NT_ARM_SVE: u32 = 0x405;
const NT_ARM_SSVE: u32 = 0x40b;
const NT_ARM_ZA: u32 = 0x40c;
const NT_ARM_GCS: u32 = 0x410;
const FPSIMD_MAGIC: u64 = 0x4650_8001;
const SVE_MAGIC: u64 = 0x5356_4501;
/// The words that a signal frame keeps for its records, and that come before them.
const RECORDS: usize = 512;
const HEAD: usize = 74;

/// `svc #0; mov x8, #__NR_rt_sigreturn; svc #0`
const STUB: [u64; 2] = [0xd280_1168_d400_0001, 0xd400_0001];

const CLONE_STUB: Bytes = Bytes(16);

/// Writes the stub for `clone`: the parent goes on to the end of the [`Diversion`], and the child
/// exits. Returns where the child's system call instruction is.
pub fn prepare_clones(thread: Pid, stubs: Address) -> io::Result<Address> {
    let code = [
        0xb5ff_ff80_d400_0001, // svc #0; cbnz x0, STUB + 4
        0xd280_0000_d280_0ba8, // exit: mov x8, #__NR_exit; mov x0, #0
        0x17ff_fffd_d400_0001, // svc #0; b exit
    ];
    poke(thread, stubs + CLONE_STUB, &code)?;
    Ok(stubs + CLONE_STUB + Bytes(16))
}

#[derive(Clone, Copy)]
pub struct Registers([u64; 34]);

impl Registers {
    pub fn get(thread: Pid) -> Result<Self, RemoteError> {
        let mut words = [0; 34];
        let size = register_set(GET, thread, libc::NT_PRSTATUS as u32, &mut words)?;
        if size == size_of_val(&words) { Ok(Self(words)) } else { Err(RemoteError::Unsupported) }
    }

    pub fn set(mut self, thread: Pid) -> io::Result<()> {
        register_set(SET, thread, libc::NT_PRSTATUS as u32, &mut self.0).map(drop)
    }

    pub fn ip(&self) -> Address {
        Address(self.0[PC])
    }

    pub fn stack(&self) -> Address {
        Address(self.0[SP])
    }

    /// The same, but about to make this call at `site`.
    pub fn aimed(mut self, site: Address, number: i64, arguments: [u64; 3]) -> Self {
        let r = &mut self.0;
        r[..3].copy_from_slice(&arguments);
        (r[8], r[PC], r[PSTATE]) = (number as u64, site.0, r[PSTATE] & !BRANCH_TYPE);
        self
    }

    pub fn result(&self) -> i64 {
        self.0[0] as i64
    }

    pub fn snapshot(&self) -> Option<Snapshot> {
        Some(Snapshot { ip: self.ip(), general: *self.0.first_chunk()?, ..Snapshot::default() })
    }

    pub fn mend_interrupted_call(&mut self, _: &Process, _: Pid, _: Address) -> io::Result<()> {
        Ok(())
    }
}

/// A register set that starts with a `user_sve_header`, if the thread has live data in it.
fn vector_set(thread: Pid, set: u32) -> Option<Vec<u64>> {
    let mut words = vec![0; 1200];
    register_set(GET, thread, set, &mut words).ok()?;
    let (size, in_sve_format) = (words[0] as u32 as usize, words[1] >> 32 & 1 == 1);
    words.truncate(size.div_ceil(16) * 2);
    (size > 16 && (in_sve_format || set == NT_ARM_ZA)).then_some(words)
}

/// Whether the memory under `sp` is the rest of a real stack. A goroutine's lies in the heap.
fn has_room(process: &Process, sp: Address) -> io::Result<bool> {
    let mappings = process.mappings()?;
    let Some(i) = mappings.iter().position(|m| m.range.contains(sp)).filter(|&i| i > 0) else {
        return Ok(false);
    };
    let (stack, below) = (&mappings[i], &mappings[i - 1]);
    Ok((stack.name == "[stack]" || stack.is_stack_above(below))
        && sp.since(stack.range.start) >= Bytes::kib(16))
}

pub struct Diversion {
    stub: Address,
    frame: Address,
    saved: Registers,
    /// Any system call discards the upper parts of the SVE registers.
    sve: Option<Vec<u64>>,
}

impl Diversion {
    /// The stub is the same for every thread, so none has it to itself.
    pub fn user(_: &Process, _: Address) -> Option<(Pid, Range)> {
        None
    }

    pub fn new(
        process: &Process,
        thread: Pid,
        stub: Address,
        saved: &Registers,
    ) -> Result<Self, RemoteError> {
        let mut shadow_stack = [0; 3];
        if register_set(GET, thread, NT_ARM_GCS, &mut shadow_stack).is_ok()
            && shadow_stack[0] & 1 == 1
        {
            return Err(RemoteError::Unsupported);
        }
        let sve = vector_set(thread, NT_ARM_SVE);
        let mut fpsimd = [0; 66];
        register_set(GET, thread, libc::NT_FPREGSET as u32, &mut fpsimd)?;

        let mut frame = vec![0; HEAD];
        // An invalid flag makes the kernel leave the alternate signal stack as it is.
        frame[19] = 4;
        [frame[21]] = query(PTRACE_GETSIGMASK, thread)?;
        frame[39..73].copy_from_slice(&saved.0);
        frame.extend([FPSIMD_MAGIC | 528 << 32, fpsimd[64]].iter().chain(&fpsimd[..64]));
        if let Some(sve) = &sve {
            let length = sve[1] & 0xffff;
            let words = (32 * length + 17 * length / 8).div_ceil(16) as usize * 2;
            frame.extend(
                [SVE_MAGIC | (16 + 8 * words as u64) << 32, length]
                    .iter()
                    .chain(sve.iter().skip(2).take(words)),
            );
        }
        frame.extend([0, 0]);

        let in_sme = vector_set(thread, NT_ARM_SSVE).or(vector_set(thread, NT_ARM_ZA)).is_some();
        if in_sme || frame.len() > HEAD + RECORDS || !has_room(process, Address(saved.0[SP]))? {
            return Err(RemoteError::NotNow);
        }
        let at = (Address(saved.0[SP]) - Bytes(8 * (HEAD + RECORDS) as u64)).align_down(Bytes(16));
        poke(thread, at, &frame)?;
        poke(thread, stub, &STUB).map_err(|_| RemoteError::Unsupported)?;
        Ok(Self { stub, frame: at, saved: *saved, sve })
    }

    pub fn aim(&self, thread: Pid, number: i64, arguments: [u64; 3]) -> io::Result<()> {
        let site = if number == libc::SYS_clone { self.stub + CLONE_STUB } else { self.stub };
        let mut aimed = self.saved.aimed(site, number, arguments);
        aimed.0[SP] = self.frame.0;
        aimed.set(thread)
    }

    pub fn undo(self, thread: Pid) -> io::Result<()> {
        if let Some(mut sve) = self.sve {
            register_set(SET, thread, NT_ARM_SVE, &mut sve)?;
        }
        self.saved.set(thread)
    }
}
