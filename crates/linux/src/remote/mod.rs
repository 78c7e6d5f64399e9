//! All that pagefit does by ptrace.
//!
//! By default a program is stopped only at its `exec`, to make its [`Helper`]. A running thread is
//! paused, to read its registers or have it call `madvise`, only where the user has asked for that:
//! the stop can land in a system call, and not every call can then be finished as if it had not.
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
mod helper;
mod spin;
mod threads;
mod wrappers;

pub use helper::Helper;
pub(crate) use spin::Spin;
pub use threads::Threads;
pub use wrappers::{Wrappers, can_make_a_helper};

use crate::maps::Mapping;
use crate::signals::{self, Deferred, SignalSet, Status, Watchdog};
use crate::{Pid, Process, check};
use pagefit_types::{Address, Bytes, Range};
use std::{cell::RefCell, io, time::Duration};

const PTRACE_GET_SYSCALL_INFO: u32 = 0x420e;
const PTRACE_GET_RSEQ_CONFIGURATION: u32 = 0x420f;
const PTRACE_GET_SYSCALL_USER_DISPATCH_CONFIG: u32 = 0x4211;
const INTERRUPTED: i32 = libc::SIGTRAP | libc::PTRACE_EVENT_STOP << 8;
const AT_SYSCALL: i32 = libc::SIGTRAP | 0x80;
/// The stubs go in this much of the vDSO's tail, after all that is executed or loaded.
const STUB_AREA: Bytes = Bytes(192);
/// A task that has not stopped after this long is given up, as it may be frozen. A collapse that
/// waits for compaction takes less.
const DEADLINE: Duration = Duration::from_secs(5);

thread_local! {
    /// Threads that were given up. They can be let go only once they have stopped.
    static STRAYS: RefCell<Vec<Pid>> = const { RefCell::new(Vec::new()) };
}

/// Why a thread could not be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RemoteError {
    /// It was exiting, stopped, taking a signal or somewhere delicate. A later try may work.
    #[error("no thread could be paused safely")]
    NotNow,
    #[error("ptrace is not permitted")]
    Denied,
    #[error("it could be changed only by pausing one of its threads")]
    NoHelper,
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
    /// Whether x86's string instructions go towards lower addresses.
    pub descends: bool,
}

/// x86 sets this flag in the state that it saves for a fault.
pub(crate) const RESUME_FLAG: u64 = 1 << 16;
pub(crate) const DIRECTION_FLAG: u64 = 1 << 10;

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

/// The signal that a thread in this stop was about to take, or zero.
fn signal_of(stop: i32) -> u64 {
    if stop < 0x80 { stop as u64 } else { 0 }
}

/// Whether a thread in this stop is about to be stopped by a signal, or has been.
fn is_job_control(stop: i32) -> bool {
    [libc::SIGSTOP, libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU].contains(&(stop & 0xff))
}

/// Lets a thread go from `stop`, with that signal. It fails if the thread has been killed since.
pub(crate) fn detach(thread: Pid, stop: i32) -> bool {
    request(libc::PTRACE_DETACH as _, thread, 0, signal_of(stop)).is_ok()
}

/// What a system call returned.
fn answer(result: i64) -> io::Result<u64> {
    u64::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result as i32))
}

/// The two stops of a system call: with its number and first arguments, and with its result.
#[derive(PartialEq, Eq)]
enum SyscallStop {
    Entry(i64, [u64; 3]),
    Exit(i64),
}

impl SyscallStop {
    fn read(thread: Pid) -> io::Result<Self> {
        // A `struct ptrace_syscall_info`, whose first word holds the kind and the architecture.
        let [head, _, _, first, a, b, c] = query(PTRACE_GET_SYSCALL_INFO, thread)?;
        match (head as u8, (head >> 32) as u32) {
            (1, arch::AUDIT_ARCH) => Ok(Self::Entry(first as i64, [a, b, c])),
            (2, _) => Ok(Self::Exit(first as i64)),
            _ => Err(io::ErrorKind::Unsupported.into()),
        }
    }
}

/// Waits for a traced task to stop or end. None at the deadline, or once it `is_lost`. Waits are
/// counted and not timed, so that it does not matter if pagefit was frozen too.
fn next_stop(
    task: Pid,
    options: i32,
    spin: Spin,
    mut is_lost: impl FnMut() -> bool,
) -> Option<Status> {
    const WAIT: Duration = Duration::from_millis(20);
    let mut waited = Duration::ZERO;
    loop {
        match signals::wait(Some(task), options | libc::WEXITED | libc::WNOHANG).ok()? {
            Some((_, status)) => return Some(status),
            None if spin.lasts() => {}
            None if waited >= DEADLINE => return None,
            None if SignalSet::of(&[libc::SIGCHLD]).take(WAIT).is_some() => {}
            None if is_lost() => return None,
            None => waited += WAIT,
        }
    }
}

/// Lets go each thread that was given up and has stopped since. Call it now and then.
pub fn release_strays() {
    let is_awaited = |&thread: &Pid| match signals::wait(Some(thread), PEEK) {
        Ok(None) => true,
        Ok(Some((_, Status::Trapped(stop)))) => !detach(thread, stop),
        _ => false,
    };
    STRAYS.with_borrow_mut(|strays| strays.retain(is_awaited));
}

pub(crate) fn is_stray(thread: Pid) -> bool {
    STRAYS.with_borrow(|strays| strays.contains(&thread))
}

/// Finds an exit or a ptrace stop, and leaves it to be found again.
pub(crate) const PEEK: i32 = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT;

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
    let status = process.dir.text(&process.dir.live("status"))?;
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
    /// None until it has stopped, and once it is lost.
    stop: Option<i32>,
    saved: Option<arch::Registers>,
    diverted: Option<arch::Diversion>,
    /// A new program has none, so a signal can be passed on in the middle of a call.
    may_have_handlers: bool,
    /// Ctrl-Z would otherwise leave the thread paused, with its locks, until `fg`.
    _job_control: Deferred,
    /// So would SIGSTOP.
    _watchdog: Watchdog,
}

impl<'a> Paused<'a> {
    fn unstopped(process: &'a Process, thread: Pid, access: Access) -> Result<Self, RemoteError> {
        let stubs = access.stubs.ok_or(RemoteError::Unsupported)?;
        let status = process.dir.text(&format!("task/{thread}/status"))?;
        check_filters(&status, access.shared_filters)?;
        let _job_control = SignalSet::of(&[libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU]).defer();
        let (stop, saved, diverted, _watchdog) = (None, None, None, Watchdog::new());
        Ok(Self {
            process,
            thread,
            stubs,
            stop,
            saved,
            diverted,
            may_have_handlers: true,
            _job_control,
            _watchdog,
        })
    }

    /// Takes a process from the stop at its `exec` to the end of that call, ready to make others.
    fn at_exec(process: &'a Process, access: Access) -> Result<Self, RemoteError> {
        let mut paused = Self::unstopped(process, process.pid(), access)?;
        paused.may_have_handlers = false;
        paused.run_to_return()?;
        let saved = paused.saved.insert(arch::Registers::get(paused.thread)?);
        paused.diverted = Some(arch::Diversion::new(process, paused.thread, paused.stubs, saved)?);
        Ok(paused)
    }

    /// Pauses a running thread. SIGCHLD must be blocked and not ignored: see [`prepare`].
    pub fn new(process: &'a Process, thread: Pid, access: Access) -> Result<Self, RemoteError> {
        let status = || process.dir.text(&format!("task/{thread}/status"));
        let options = libc::PTRACE_O_TRACESYSGOOD | libc::PTRACE_O_TRACEEXIT;
        let is_worker = process.dir.thread_stat(thread).is_none_or(|stat| stat.is_kernel_worker);
        if !process.is_current() || is_worker || is_stray(thread) {
            return Err(RemoteError::NotNow);
        }
        let mut paused = Self::unstopped(process, thread, access)?;
        if let Err(error) = request(libc::PTRACE_SEIZE as _, thread, 0, options as u64) {
            let status = status()?;
            let exiting = crate::field(&status, "VmRSS").is_none()
                || error.raw_os_error() == Some(libc::ESRCH);
            return Err(match crate::number(&status, "TracerPid") {
                _ if exiting => RemoteError::NotNow,
                Some(1..) => RemoteError::Traced,
                _ => RemoteError::Denied,
            });
        }
        // This fails if the thread has called `exec` since, which the wait sees to.
        _ = request(libc::PTRACE_INTERRUPT as _, thread, 0, 0);
        paused.wait(INTERRUPTED)?;
        if !process.is_current()
            || process.dir.file(&format!("task/{thread}"), rustix::fs::OFlags::PATH).is_err()
        {
            return Err(RemoteError::NotNow);
        }
        let mut registers = arch::Registers::get(thread)?;
        registers.mend_interrupted_call(process, thread, paused.stubs)?;
        paused.saved = Some(registers);
        Ok(paused)
    }

    /// Waits for the next stop, and fails unless it is the expected one.
    fn wait(&mut self, expected: i32) -> Result<(), RemoteError> {
        // A leader that exits first, or that another thread's `exec` replaces, is never reported.
        let mut found = next_stop(self.thread, libc::WNOWAIT, Spin::begin(), || self.is_lost());
        // A thread that calls `exec` takes over its leader's id.
        if signals::wait(Some(self.thread), PEEK).is_err() && self.thread != self.process.pid() {
            self.thread = self.process.pid();
            _ = request(libc::PTRACE_INTERRUPT as _, self.thread, 0, 0);
            found = next_stop(self.thread, libc::WNOWAIT, Spin::default(), || self.is_lost());
        }
        match found {
            Some(Status::Trapped(stop)) => {
                self.stop = Some(stop);
                return if stop == expected { Ok(()) } else { Err(RemoteError::NotNow) };
            }
            // A dead thread holds up its process until the tracer reaps it.
            Some(_) if self.thread != self.process.pid() => {
                _ = signals::wait(Some(self.thread), libc::WEXITED | libc::WNOHANG)
            }
            Some(_) => {}
            None if self.is_lost() => {}
            None => STRAYS.with_borrow_mut(|strays| strays.push(self.thread)),
        }
        (self.stop, self.diverted) = (None, None);
        Err(RemoteError::NotNow)
    }

    /// From a stop inside a system call, to where the kernel looks for signals on its way out.
    fn run_to_return(&mut self) -> Result<(), RemoteError> {
        request(libc::PTRACE_INTERRUPT as _, self.thread, 0, 0)?;
        request(libc::PTRACE_CONT as _, self.thread, 0, 0)?;
        self.wait(INTERRUPTED)
    }

    fn stack(&self) -> Result<Address, RemoteError> {
        Ok(self.saved.as_ref().ok_or(RemoteError::NotNow)?.stack())
    }

    fn is_lost(&self) -> bool {
        let status = self.process.dir.text(&format!("task/{}/status", self.thread));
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
    fn is_stub_in_use(&self, own_ip: Address) -> bool {
        let Some((thread, stub)) = arch::Diversion::user(self.process, self.stubs) else {
            return false;
        };
        let Ok(call) = self.process.dir.text(&format!("task/{thread}/syscall")) else {
            return false;
        };
        // The last word is where a thread waits. One that runs tells only in its own turn, since an
        // attach while this one is paused could wait for ever behind an `exec`.
        let waits_at = || call.split_whitespace().last()?.parse().ok();
        let ip = if thread == self.thread { Some(own_ip) } else { waits_at() };
        ip.is_none_or(|ip| stub.contains(ip))
    }

    /// Readies the thread for calls.
    pub fn divert(&mut self, access: Access) -> Result<(), RemoteError> {
        let saved = self.saved.as_ref().ok_or(RemoteError::NotNow)?;
        let status = self.process.dir.text(&format!("task/{}/status", self.thread))?;
        check_filters(&status, access.shared_filters)?;
        let dispatched = query::<4>(PTRACE_GET_SYSCALL_USER_DISPATCH_CONFIG, self.thread)
            .is_ok_and(|c| c[0] != 0);
        if dispatched {
            return Err(RemoteError::Filtered);
        } else if self.process.dir.is_frozen()
            || self.is_in_critical_section(saved.ip())
            || self.is_stub_in_use(saved.ip())
        {
            return Err(RemoteError::NotNow);
        }
        self.diverted = Some(arch::Diversion::new(self.process, self.thread, self.stubs, saved)?);
        Ok(())
    }

    /// Has the thread make a system call, and returns what the kernel answered.
    fn call(&mut self, number: i64, arguments: [u64; 3]) -> Result<io::Result<u64>, RemoteError> {
        let usable = matches!(self.stop, Some(INTERRUPTED | AT_SYSCALL));
        let diversion = self.diverted.as_ref().filter(|_| usable).ok_or(RemoteError::NotNow)?;
        diversion.aim(self.thread, number, arguments)?;
        for _entry_and_exit in 0..2 {
            request(libc::PTRACE_SYSCALL as _, self.thread, 0, 0)?;
            while let Err(error) = self.wait(AT_SYSCALL) {
                let passes = |&stop: &i32| !self.may_have_handlers && !is_job_control(stop);
                let signal = signal_of(self.stop.filter(passes).ok_or(error)?);
                request(libc::PTRACE_SYSCALL as _, self.thread, 0, signal)?;
            }
        }
        Ok(answer(arch::Registers::get(self.thread)?.result()))
    }

    pub fn madvise(&mut self, range: Range, advice: i32) -> Result<io::Result<()>, RemoteError> {
        let arguments = [range.start.0, range.size().0, advice as u64];
        Ok(self.call(libc::SYS_madvise, arguments)?.map(drop))
    }
}

impl Drop for Paused<'_> {
    fn drop(&mut self) {
        // The kernel restarts an interrupted call only on its way out of signal handling, so
        // that is where the registers are put back.
        if self.stop == Some(AT_SYSCALL) {
            _ = self.run_to_return();
        }
        if let Some(diversion) = self.diverted.take() {
            // If this fails the stub does the same.
            _ = diversion.undo(self.thread);
        }
        // A thread that another's `exec` has killed stops once more. The `exec` waits for it, and
        // the next attach would wait for the `exec`.
        while let Some(stop) = self.stop.filter(|&stop| !detach(self.thread, stop)) {
            _ = self.wait(stop);
        }
    }
}

/// Readies this process to pause threads. Call it before starting any thread.
pub fn prepare() {
    signals::set_ignored(libc::SIGCHLD, false);
    SignalSet::of(&[libc::SIGCHLD]).block();
}
