//! Remote calls on x86-64.

use super::{GET, RemoteError, SET, Snapshot, poke, register_set};
use crate::{Pid, Process};
use pagefit_types::{Address, Bytes, Range};
use rustix::fs::{FileType, OFlags};
use std::io;

pub const AUDIT_ARCH: u32 = 0xc000_003e;

/// Whether [`Registers::mend_interrupted_call`] hides a stop from a thread in a system call.
pub const MENDS_CALLS: bool = true;

/// Whether a thread that is blocked in this call can be stopped without its noticing.
pub fn is_restartable(call: i64, arguments: &[u64]) -> bool {
    match call {
        // These would start their timeouts over.
        libc::SYS_epoll_wait | libc::SYS_epoll_pwait => {
            arguments.get(3).is_some_and(|&ms| (ms as i32) < 0)
        }
        libc::SYS_rt_sigtimedwait => arguments.get(2) == Some(&0),
        _ => [
            libc::SYS_futex,
            libc::SYS_read,
            libc::SYS_poll,
            libc::SYS_ppoll,
            libc::SYS_select,
            libc::SYS_pselect6,
            libc::SYS_nanosleep,
            libc::SYS_clock_nanosleep,
            libc::SYS_restart_syscall,
            libc::SYS_wait4,
            libc::SYS_waitid,
            libc::SYS_pause,
            libc::SYS_rt_sigsuspend,
            libc::SYS_accept,
            libc::SYS_accept4,
        ]
        .contains(&call),
    }
}

/// Calls that a stop ends with `EINTR` before they have done anything: see signal(7).
const INTERRUPTIBLE: &[i64] = &[
    libc::SYS_epoll_wait,
    libc::SYS_epoll_pwait,
    libc::SYS_epoll_pwait2,
    libc::SYS_semop,
    libc::SYS_semtimedop,
    libc::SYS_rt_sigtimedwait,
    libc::SYS_io_getevents,
    libc::SYS_io_uring_enter,
    libc::SYS_accept,
    libc::SYS_accept4,
    libc::SYS_connect,
    libc::SYS_read,
    libc::SYS_readv,
    libc::SYS_recvfrom,
    libc::SYS_recvmsg,
    libc::SYS_recvmmsg,
    libc::SYS_write,
    libc::SYS_writev,
    libc::SYS_sendto,
    libc::SYS_sendmsg,
    libc::SYS_sendmmsg,
    libc::SYS_sendfile,
    libc::SYS_splice,
    libc::SYS_getrandom,
];

// Indices into the kernel's `user_regs_struct`.
const R11: usize = 6;
const R10: usize = 7;
const RAX: usize = 10;
const RCX: usize = 11;
const RDX: usize = 12;
const RSI: usize = 13;
const RDI: usize = 14;
const CALL: usize = 15;
const RIP: usize = 16;
const FLAGS: usize = 18;
const RSP: usize = 19;
const IN_ENCODING_ORDER: [usize; 16] =
    [RAX, RCX, RDX, 5, RSP, 4, RSI, RDI, 9, 8, R10, R11, 3, 2, 1, 0];

const NO_CALL: u64 = u64::MAX;
const ERESTARTSYS: i64 = -512;
const ERESTARTNOHAND: i64 = -514;
const ERESTART_RESTARTBLOCK: i64 = -516;
const SYSCALL: [u8; 2] = [0x0f, 0x05];
const RED_ZONE: u64 = 128;

/// Code that moves the rest of a transfer that a stop cut short, and returns as if it had been
/// one call, with its offset among the stubs. Threads run it after pagefit has let go, so it
/// never changes: the arguments are on their stack, and the buffer's advance is the count.
fn finisher(buffer: usize) -> (Bytes, Vec<u8>) {
    let (offset, operand) = if buffer == RSI { (Bytes(96), 0xf0) } else { (Bytes(128), 0xf8) };
    let code: [&[u8]; 8] = [
        &SYSCALL,
        &[0x48, 0x85, 0xc0, 0x79, 0x02, 0x31, 0xc0], // test rax, rax; jns +2; xor eax, eax
        &[0x48, 0x01, operand],                      // add rax, buffer
        &[0x5f, 0x5e, 0x5a, 0x59],                   // pop rdi; pop rsi; pop rdx; pop rcx
        &[0x48, 0x29, operand],                      // sub rax, buffer
        &[0x41, 0x53, 0x9d],                         // push r11; popf
        &[0x48, 0x8d, 0xa4, 0x24, 0x80, 0, 0, 0],    // lea rsp, [rsp + RED_ZONE]
        &[0xff, 0xe1],                               // jmp rcx
    ];
    (offset, code.concat())
}

#[derive(Clone, Copy)]
pub struct Registers([u64; 27]);

impl Registers {
    pub fn get(thread: Pid) -> Result<Self, RemoteError> {
        let mut words = [0; 27];
        let size = register_set(GET, thread, libc::NT_PRSTATUS as u32, &mut words)?;
        if size == size_of_val(&words) { Ok(Self(words)) } else { Err(RemoteError::Unsupported) }
    }

    pub fn set(mut self, thread: Pid) -> io::Result<()> {
        register_set(SET, thread, libc::NT_PRSTATUS as u32, &mut self.0).map(drop)
    }

    pub fn ip(&self) -> Address {
        Address(self.0[RIP])
    }

    pub fn stack(&self) -> Address {
        Address(self.0[RSP])
    }

    /// The same, but about to make this call at `site`.
    pub fn aimed(mut self, site: Address, number: i64, arguments: [u64; 3]) -> Self {
        let r = &mut self.0;
        [r[RDI], r[RSI], r[RDX]] = arguments;
        (r[RIP], r[RAX], r[CALL]) = (site.0, number as u64, NO_CALL);
        self
    }

    pub fn result(&self) -> i64 {
        self.0[RAX] as i64
    }

    pub fn snapshot(&self) -> Option<Snapshot> {
        let mut general = [0; 32];
        general[..16].copy_from_slice(&IN_ENCODING_ORDER.map(|i| self.0[i]));
        (self.0[CALL] == NO_CALL).then_some(Snapshot {
            ip: self.ip(),
            general,
            faulted: self.0[FLAGS] & super::RESUME_FLAG != 0,
            descends: self.0[FLAGS] & super::DIRECTION_FLAG != 0,
        })
    }

    /// The registers that hold the buffer and the length, if this call should have moved it all.
    fn whole_transfer(&self, process: &Process) -> Option<(usize, usize)> {
        let file = || {
            rustix::fs::fstat(
                process.dir.file(&format!("fd/{}", self.0[RDI] as i32), OFlags::PATH).ok()?,
            )
            .ok()
        };
        let kind = |stat: rustix::fs::Stat| FileType::from_raw_mode(stat.st_mode);
        let whole = match self.0[CALL] as i64 {
            libc::SYS_getrandom => return Some((RDI, RSI)),
            libc::SYS_sendto => true,
            libc::SYS_write => kind(file()?) != FileType::RegularFile,
            libc::SYS_recvfrom => {
                self.0[R10] as i32 == libc::MSG_WAITALL && is_stream(process, self.0[RDI])
            }
            // /dev/zero, full, random and urandom
            libc::SYS_read => file().is_some_and(|s| {
                kind(s) == FileType::CharacterDevice
                    && libc::major(s.st_rdev) == 1
                    && [5, 7, 8, 9].contains(&libc::minor(s.st_rdev))
            }),
            _ => false,
        };
        whole.then_some((RSI, RDX))
    }

    /// Hides the stop from a thread that had just entered a system call.
    pub fn mend_interrupted_call(
        &mut self,
        process: &Process,
        thread: Pid,
        stubs: Address,
    ) -> io::Result<()> {
        if self.result() == -i64::from(libc::EINTR)
            && INTERRUPTIBLE.contains(&(self.0[CALL] as i64))
        {
            // The kernel now restarts the call, unless a signal handler has to run first.
            self.0[RAX] = ERESTARTNOHAND as u64;
            return self.set(thread);
        }
        let done = self.0[RAX];
        let short = |&(_, length): &(usize, usize)| done < self.0[length];
        let transfer = (self.result() > 0).then(|| self.whole_transfer(process)).flatten();
        let Some((buffer, length)) =
            transfer.filter(|t| short(t) && !has_signal_to_handle(process, thread))
        else {
            return Ok(());
        };
        let (offset, code) = finisher(buffer);
        let finish = stubs + offset;
        let r = &mut self.0;
        // A thread that is cut short again in the stub keeps its frame.
        if r[RIP] != finish.0 + SYSCALL.len() as u64 {
            poke(thread, finish, &words_of(&code))?;
            let frame = [r[RDI], r[RSI], r[RDX], r[RIP]];
            r[RSP] -= RED_ZONE + size_of_val(&frame) as u64;
            poke(thread, Address(r[RSP]), &frame)?;
        }
        (r[buffer], r[length]) = (r[buffer] + done, r[length] - done);
        (r[RIP], r[RAX], r[CALL]) = (finish.0, r[CALL], NO_CALL);
        self.set(thread)
    }
}

fn words_of(bytes: &[u8]) -> Vec<u64> {
    let word = |chunk: &[u8]| chunk.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte));
    bytes.chunks(8).map(word).collect()
}

/// Whether a handler is about to run, and so would have cut the call short anyway.
fn has_signal_to_handle(process: &Process, thread: Pid) -> bool {
    let status = process.dir.text(&format!("task/{thread}/status")).unwrap_or_default();
    let set = |key: &str| crate::mask(&status, key);
    (set("SigPnd") | set("ShdPnd")) & set("SigCgt") & !set("SigBlk") != 0
}

/// Whether a socket is a byte stream. A short datagram is whole, and must not be added to.
fn is_stream(process: &Process, fd: u64) -> bool {
    let mut protocol = [0; 32];
    let path = format!("/proc/{}/fd/{}", process.pid(), fd as i32);
    rustix::fs::getxattr(path, "system.sockprotoname", &mut protocol).is_ok()
        && (protocol.starts_with(b"TCP") || protocol.starts_with(b"UNIX-STREAM"))
}

const CLONE_STUB: Bytes = Bytes(160);

/// Writes the stub for `clone`: the parent goes on to the end of the [`Diversion`], and the child
/// exits. Returns where the child's system call instruction is.
pub fn prepare_clones(thread: Pid, stubs: Address) -> io::Result<Address> {
    let to_diversion = SYSCALL.len() as i32 - (CLONE_STUB.0 as i32 + 12);
    let code: [&[u8]; 7] = [
        &SYSCALL,
        &[0x48, 0x89, 0xc1, 0xe3, 0x05, 0xe9], // mov rcx, rax; jrcxz exit; jmp ...
        &to_diversion.to_le_bytes(),
        &[0xb8, libc::SYS_exit as u8, 0, 0, 0], // exit: mov eax, SYS_exit
        &[0x31, 0xff],                          // xor edi, edi
        &SYSCALL,
        &[0xeb, 0xf5], // jmp exit
    ];
    poke(thread, stubs + CLONE_STUB, &words_of(&code.concat()))?;
    Ok(stubs + CLONE_STUB + Bytes(19))
}

/// A stub that makes one system call and then puts the thread back. It holds the registers as
/// immediates, because Go's stacks have no room to spare and a signal may use any that is free.
pub struct Diversion {
    stub: Address,
    saved: Registers,
}

/// After the stub's code lies this mark, with the id of the thread that has been sent into it.
const CODE: Bytes = Bytes(80);
const IN_USE: u64 = 0x7066_6974 << 32;

impl Diversion {
    /// The thread that was sent into the stub and not seen to leave, and the stub's range.
    pub fn user(process: &Process, stub: Address) -> Option<(Pid, Range)> {
        let mut bytes = [0; 8];
        let mark = process.read(stub + CODE, &mut bytes).then(|| u64::from_ne_bytes(bytes))?;
        (mark >> 32 == IN_USE >> 32).then_some((Pid(mark as i32), Range::at(stub, CODE)))
    }

    pub fn new(
        _: &Process,
        thread: Pid,
        stub: Address,
        saved: &Registers,
    ) -> Result<Self, RemoteError> {
        let mut resume = saved.0;
        if resume[CALL] != NO_CALL {
            match saved.result() {
                ERESTARTNOHAND..=ERESTARTSYS => {
                    (resume[RAX], resume[RIP]) = (resume[CALL], resume[RIP] - 2)
                }
                ERESTART_RESTARTBLOCK => {
                    (resume[RAX], resume[RIP]) = (libc::SYS_restart_syscall as u64, resume[RIP] - 2)
                }
                _ => {}
            }
        }
        let mut code = SYSCALL.to_vec();
        // None of these instructions changes the flags.
        let moves = [
            (RAX, [0x48, 0xb8]),
            (RCX, [0x48, 0xb9]),
            (RDX, [0x48, 0xba]),
            (RSI, [0x48, 0xbe]),
            (RDI, [0x48, 0xbf]),
            (R11, [0x49, 0xbb]),
        ];
        for (register, opcode) in moves {
            code.extend(opcode.into_iter().chain(resume[register].to_le_bytes()));
        }
        // jmp [rip + 0]
        code.extend([0xff, 0x25, 0, 0, 0, 0].into_iter().chain(resume[RIP].to_le_bytes()));
        code.resize(CODE.0 as usize, 0);
        code.extend((IN_USE | thread.0 as u64).to_ne_bytes());
        poke(thread, stub, &words_of(&code)).map_err(|_| RemoteError::Unsupported)?;
        Ok(Self { stub, saved: *saved })
    }

    pub fn aim(&self, thread: Pid, number: i64, arguments: [u64; 3]) -> io::Result<()> {
        let site = if number == libc::SYS_clone { self.stub + CLONE_STUB } else { self.stub };
        self.saved.aimed(site, number, arguments).set(thread)
    }

    pub fn undo(self, thread: Pid) -> io::Result<()> {
        self.saved.set(thread)?;
        poke(thread, self.stub + CODE, &[0])
    }
}
