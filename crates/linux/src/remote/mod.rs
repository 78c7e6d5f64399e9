//! Brief ptrace stops: to read a thread's registers, or to have it call `madvise`.
//!
//! At every moment the thread is in a state from which it carries on correctly by itself, so
//! pagefit can be killed anywhere in here. Three things keep that true:
//!
//! - A call runs from a stub that ends by restoring the thread, written before it is entered.
//! - Stops are never consumed (`WNOWAIT`), so a signal that was on its way is still delivered.
//! - With `TRACESYSGOOD`, the signal left over from a system call stop is not a valid one.

#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
mod arch;
mod threads;

pub use threads::Threads;

use crate::maps::Mapping;
use crate::signals::{self, Deferred, SignalSet, Status};
use crate::{Pid, Process, check};
use pagefit_core::{Address, Bytes, Range};
use std::{io, time::Duration};

const PTRACE_GET_RSEQ_CONFIGURATION: u32 = 0x420f;
const PTRACE_GET_SYSCALL_USER_DISPATCH_CONFIG: u32 = 0x4211;
const INTERRUPTED: i32 = libc::SIGTRAP | libc::PTRACE_EVENT_STOP << 8;
const AT_SYSCALL: i32 = libc::SIGTRAP | 0x80;
/// The stubs go in this much of the vDSO's tail, after all that is executed or loaded.
const STUB_AREA: Bytes = Bytes(192);

/// Why a thread could not be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RemoteError {
    /// It was exiting, stopped, taking a signal or somewhere delicate. A later try may work.
    #[error("no thread could be paused safely")]
    NotNow,
    #[error("ptrace is not permitted")]
    Denied,
    #[error("a debugger is attached to it")]
    Traced,
    #[error("it filters its own system calls, and might be killed for one of pagefit's")]
    Filtered,
    #[error("it is not a 64-bit program with a vDSO")]
    Unsupported,
}

impl From<io::Error> for RemoteError {
    fn from(_: io::Error) -> Self {
        Self::NotNow
    }
}

/// A thread's general registers, in the order of their instruction encoding.
#[derive(Clone, Copy, Debug, Default)]
pub struct Snapshot {
    pub ip: Address,
    pub general: [u64; 32],
    /// Whether it is returning from a page fault, which is no TLB stall. Only x86 tells.
    pub faulted: bool,
}

/// x86 sets this flag in the state that it saves for a fault.
pub(crate) const RESUME_FLAG: u64 = 1 << 16;

/// Makes a request that takes no pointer into this process.
fn request(what: u32, thread: Pid, address: u64, data: u64) -> io::Result<()> {
    // SAFETY: callers pass requests that treat both arguments as plain values.
    check(unsafe { libc::syscall(libc::SYS_ptrace, what, thread.0, address, data) }).map(drop)
}

/// Makes a request that fills `size_of::<[u64; N]>()` bytes, given that size as its address.
fn query<const N: usize>(what: u32, thread: Pid) -> io::Result<[u64; N]> {
    let mut words = [0; N];
    // SAFETY: the kernel writes at most the size that it is given.
    check(unsafe { libc::syscall(libc::SYS_ptrace, what, thread.0, 8 * N, words.as_mut_ptr()) })?;
    Ok(words)
}

/// Reads or writes a register set, and returns its size in bytes.
fn register_set(what: u32, thread: Pid, set: u32, words: &mut [u64]) -> io::Result<usize> {
    let mut buffer =
        libc::iovec { iov_base: words.as_mut_ptr().cast(), iov_len: size_of_val(words) };
    // SAFETY: the kernel stays within the buffer that the `iovec` describes.
    check(unsafe { libc::syscall(libc::SYS_ptrace, what, thread.0, u64::from(set), &mut buffer) })?;
    Ok(buffer.iov_len)
}

const GET: u32 = libc::PTRACE_GETREGSET as _;
const SET: u32 = libc::PTRACE_SETREGSET as _;

fn poke(thread: Pid, at: Address, words: &[u64]) -> io::Result<()> {
    (at.0..)
        .step_by(8)
        .zip(words)
        .try_for_each(|(at, &word)| request(libc::PTRACE_POKETEXT as _, thread, at, word))
}

/// Lets a thread go from `stop`, with the signal that it was about to take, if any.
pub(crate) fn detach(thread: Pid, stop: i32) {
    let signal = if stop < 0x80 { stop } else { 0 };
    _ = request(libc::PTRACE_DETACH as _, thread, 0, signal as u64);
}

/// Where the stubs go in a process with these mappings.
pub fn stub_area(mappings: &[Mapping]) -> Option<Address> {
    mappings.iter().rfind(|m| m.name == "[vdso]").map(|m| m.range.end - STUB_AREA)
}

/// What pausing a process's threads depends on.
#[derive(Clone, Copy)]
pub struct Access {
    pub stubs: Option<Address>,
    /// How many seccomp filters it is known to share with pagefit, which has tried them.
    pub shared_filters: u64,
}

/// A stop can itself cause a call, to restart or finish one, so this is asked before any.
fn check_filters(status: &str, shared: u64) -> Result<(), RemoteError> {
    match crate::number(status, "Seccomp") {
        None | Some(0) => Ok(()),
        Some(2) if crate::number(status, "Seccomp_filters") == Some(shared) => Ok(()),
        Some(_) => Err(RemoteError::Filtered),
    }
}

/// Why no thread of a process could be paused, as far as can be told without trying.
pub fn foreseen(process: &Process) -> Result<(), RemoteError> {
    let status = process.folder.text("status")?;
    check_filters(&status, 0)?;
    match crate::number(&status, "TracerPid") {
        Some(1..) => Err(RemoteError::Traced),
        // Opening a process's memory takes the same permission as tracing it.
        _ if !process.can_read() => Err(RemoteError::Denied),
        _ => Ok(()),
    }
}

/// A paused thread. Dropping it lets the thread go on as it was.
pub struct Paused<'a> {
    process: &'a Process,
    thread: Pid,
    stubs: Address,
    stop: i32,
    saved: Option<arch::Registers>,
    diverted: Option<arch::Diversion>,
    /// Ctrl-Z would otherwise leave the thread paused, with its locks, until `fg`.
    _job_control: Deferred,
}

impl<'a> Paused<'a> {
    /// Pauses a thread. SIGCHLD must be blocked and not ignored: see [`prepare`].
    pub fn new(process: &'a Process, thread: Pid, access: Access) -> Result<Self, RemoteError> {
        let stubs = access.stubs.ok_or(RemoteError::Unsupported)?;
        let status = || process.folder.text(&format!("task/{thread}/status"));
        check_filters(&status()?, access.shared_filters)?;
        let options = libc::PTRACE_O_TRACESYSGOOD | libc::PTRACE_O_TRACEEXIT;
        let _job_control = SignalSet::of(&[libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU]).defer();
        if !process.is_current() {
            return Err(RemoteError::NotNow);
        } else if let Err(error) = request(libc::PTRACE_SEIZE as _, thread, 0, options as u64) {
            let status = status()?;
            let exiting = crate::field(&status, "VmRSS").is_none()
                || error.raw_os_error() == Some(libc::ESRCH);
            return Err(match crate::number(&status, "TracerPid") {
                _ if exiting => RemoteError::NotNow,
                Some(1..) => RemoteError::Traced,
                _ => RemoteError::Denied,
            });
        }
        let (stop, saved, diverted) = (INTERRUPTED, None, None);
        let mut paused = Self { process, thread, stubs, stop, saved, diverted, _job_control };
        request(libc::PTRACE_INTERRUPT as _, thread, 0, 0)?;
        paused.wait(INTERRUPTED)?;
        if !process.is_current()
            || process.folder.file(&format!("task/{thread}"), rustix::fs::OFlags::PATH).is_err()
        {
            return Err(RemoteError::NotNow);
        }
        let mut registers = arch::Registers::get(thread)?;
        registers.mend_interrupted_call(process, thread, stubs)?;
        paused.saved = Some(registers);
        Ok(paused)
    }

    /// Waits for the next stop, and fails unless it is the expected one.
    fn wait(&mut self, expected: i32) -> Result<(), RemoteError> {
        let options = libc::WEXITED | libc::WSTOPPED | libc::WNOHANG | libc::WNOWAIT;
        loop {
            match signals::wait(Some(self.thread), options) {
                Ok(Some((_, Status::Trapped(stop)))) => {
                    self.stop = stop;
                    return if stop == expected { Ok(()) } else { Err(RemoteError::NotNow) };
                }
                // A thread that calls `exec` takes over its leader's id.
                Err(_) if self.thread != self.process.pid() => self.thread = self.process.pid(),
                Ok(Some((_, Status::Exited(_) | Status::Killed(_)))) | Err(_) => break,
                Ok(_) => {
                    // A leader that exits first, or that another thread's `exec` replaces, is
                    // never reported.
                    let quiet =
                        SignalSet::of(&[libc::SIGCHLD]).take(Duration::from_millis(20)).is_none();
                    if quiet && self.is_lost() {
                        break;
                    }
                }
            }
        }
        // A dead thread holds up its process until the tracer reaps it.
        if self.thread != self.process.pid() {
            _ = signals::wait(Some(self.thread), libc::WEXITED | libc::WNOHANG);
        }
        self.diverted = None;
        Err(RemoteError::NotNow)
    }

    fn is_lost(&self) -> bool {
        let status = self.process.folder.text(&format!("task/{}/status", self.thread));
        status.is_ok_and(|s| {
            crate::number(&s, "TracerPid") == Some(0)
                || crate::field(&s, "State").is_some_and(|state| state.starts_with('Z'))
        })
    }

    /// The registers, unless the thread was in a system call.
    pub fn snapshot(&self) -> Option<Snapshot> {
        self.saved.as_ref()?.snapshot()
    }

    /// A restartable sequence must be aborted when it is interrupted, which a detour would hide.
    fn is_in_critical_section(&self, ip: Address) -> bool {
        let word = |at: u64| {
            let mut bytes = [0; 8];
            (at > 0xfff && self.process.read(Address(at), &mut bytes))
                .then(|| u64::from_ne_bytes(bytes))
        };
        let section = || {
            let [area, _, _] = query(PTRACE_GET_RSEQ_CONFIGURATION, self.thread).ok()?;
            let descriptor = word(area + 8)?;
            Some(Range::at(
                Address(word(descriptor.checked_add(8)?)?),
                Bytes(word(descriptor.checked_add(16)?)?),
            ))
        };
        section().is_some_and(|section| section.contains(ip))
    }

    /// Whether a thread still needs the stub as it is: its pagefit was killed, or is still at work.
    fn is_stub_in_use(&self, own_ip: Address, access: Access) -> bool {
        let Some((thread, stub)) = arch::Diversion::user(self.process, self.stubs) else {
            return false;
        };
        let Ok(call) = self.process.folder.text(&format!("task/{thread}/syscall")) else {
            return false;
        };
        // The last word is where a thread waits. One that runs must be paused to tell.
        let ip = match call.split_whitespace().last() {
            _ if thread == self.thread => Some(own_ip),
            Some("running") => {
                Paused::new(self.process, thread, access).ok().and_then(|p| Some(p.saved?.ip()))
            }
            word => word.and_then(|word| word.parse().ok()),
        };
        ip.is_none_or(|ip| stub.contains(ip))
    }

    /// Readies the thread for calls.
    pub fn divert(&mut self, access: Access) -> Result<(), RemoteError> {
        let saved = self.saved.as_ref().ok_or(RemoteError::NotNow)?;
        let status = self.process.folder.text(&format!("task/{}/status", self.thread))?;
        check_filters(&status, access.shared_filters)?;
        let dispatched = query::<4>(PTRACE_GET_SYSCALL_USER_DISPATCH_CONFIG, self.thread)
            .is_ok_and(|c| c[0] != 0);
        if dispatched {
            return Err(RemoteError::Filtered);
        } else if self.is_in_critical_section(saved.ip()) || self.is_stub_in_use(saved.ip(), access)
        {
            return Err(RemoteError::NotNow);
        }
        self.diverted = Some(arch::Diversion::new(self.process, self.thread, self.stubs, saved)?);
        Ok(())
    }

    /// Has the thread call `madvise`, and returns what the kernel answered.
    pub fn madvise(&mut self, range: Range, advice: i32) -> Result<io::Result<()>, RemoteError> {
        let usable = self.stop == INTERRUPTED || self.stop == AT_SYSCALL;
        let diversion = self.diverted.as_ref().filter(|_| usable).ok_or(RemoteError::NotNow)?;
        diversion.aim(self.thread, [range.start.0, range.size().0, advice as u64])?;
        for _entry_and_exit in 0..2 {
            request(libc::PTRACE_SYSCALL as _, self.thread, 0, 0)?;
            self.wait(AT_SYSCALL)?;
        }
        Ok(match arch::Registers::get(self.thread)?.result() {
            0 => Ok(()),
            error => Err(io::Error::from_raw_os_error(-error as i32)),
        })
    }
}

impl Drop for Paused<'_> {
    fn drop(&mut self) {
        // The kernel restarts an interrupted call only on its way out of signal handling, so
        // that is where the registers are put back.
        if self.stop == AT_SYSCALL
            && request(libc::PTRACE_INTERRUPT as _, self.thread, 0, 0).is_ok()
            && request(libc::PTRACE_CONT as _, self.thread, 0, 0).is_ok()
        {
            _ = self.wait(INTERRUPTED);
        }
        if let Some(diversion) = self.diverted.take() {
            // If this fails the stub does the same.
            _ = diversion.undo(self.thread);
        }
        detach(self.thread, self.stop);
    }
}

/// Readies this process to pause threads. Call it before starting any thread.
pub fn prepare() {
    signals::set_ignored(libc::SIGCHLD, false);
    SignalSet::of(&[libc::SIGCHLD]).block();
}
