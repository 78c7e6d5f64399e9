//! Blocked signals and child status changes, taken one at a time.

use crate::Pid;
use std::{io, mem::zeroed, ptr, time::Duration};

#[derive(Clone, Copy)]
pub struct SignalSet(libc::sigset_t);

/// A signal that was taken from the pending set.
#[derive(Clone, Copy)]
pub struct Signal {
    pub number: i32,
    pub sender: Pid,
    /// What `sigqueue` sent with it.
    pub value: Option<usize>,
    /// Whether a descriptor raised it, in place of SIGIO.
    pub from_descriptor: bool,
}

/// Restores a signal mask when it is dropped.
pub struct Deferred(SignalSet);

impl Drop for Deferred {
    fn drop(&mut self) {
        self.0.restore();
    }
}

impl SignalSet {
    pub fn of(numbers: &[i32]) -> Self {
        // SAFETY: all zeros is the empty set, and `sigaddset` only writes to it.
        unsafe {
            let mut set = zeroed();
            numbers.iter().for_each(|&number| _ = libc::sigaddset(&mut set, number));
            Self(set)
        }
    }

    pub fn all() -> Self {
        let mut set = Self::of(&[]);
        // SAFETY: the set is ours to write.
        unsafe { libc::sigfillset(&mut set.0) };
        set
    }

    fn mask(&self, how: i32) -> Self {
        let mut old = Self::of(&[]);
        // SAFETY: both sets are valid.
        unsafe { libc::pthread_sigmask(how, &self.0, &mut old.0) };
        old
    }

    /// Blocks these signals in this thread, and returns the mask from before.
    pub fn block(&self) -> Self {
        self.mask(libc::SIG_BLOCK)
    }

    /// Blocks these signals for as long as the result lives.
    pub fn defer(&self) -> Deferred {
        Deferred(self.block())
    }

    pub fn unblock(&self) {
        self.mask(libc::SIG_UNBLOCK);
    }

    pub fn restore(&self) {
        self.mask(libc::SIG_SETMASK);
    }

    /// Waits for one of these signals, which must be blocked.
    pub fn take(&self, timeout: Duration) -> Option<Signal> {
        let timeout = libc::timespec {
            tv_sec: timeout.as_secs() as _,
            tv_nsec: timeout.subsec_nanos().into(),
        };
        // SAFETY: the pointers are valid, and every field of a `siginfo_t` is a plain integer.
        unsafe {
            let mut info: libc::siginfo_t = zeroed();
            let number = libc::sigtimedwait(&self.0, &mut info, &timeout);
            let value =
                (info.si_code == libc::SI_QUEUE).then(|| info.si_value().sival_ptr as usize);
            let from_descriptor = info.si_code == libc::SI_SIGIO;
            (number > 0).then(|| Signal {
                number,
                sender: Pid(info.si_pid()),
                value,
                from_descriptor,
            })
        }
    }
}

/// Continues this process if it is stopped while it holds another's thread.
pub(crate) struct Watchdog(Option<libc::timer_t>);

impl Watchdog {
    /// How long that thread waits at most.
    const PERIOD: libc::timespec = libc::timespec { tv_sec: 0, tv_nsec: 200_000_000 };

    pub(crate) fn new() -> Self {
        let setting = libc::itimerspec { it_interval: Self::PERIOD, it_value: Self::PERIOD };
        // SAFETY: all zeros is a valid `sigevent`, and the pointers are valid.
        unsafe {
            let (mut event, mut timer): (libc::sigevent, _) = (zeroed(), ptr::null_mut());
            (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_SIGNAL, libc::SIGCONT);
            if libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut timer) != 0 {
                return Self(None);
            }
            libc::timer_settime(timer, 0, &setting, ptr::null_mut());
            Self(Some(timer))
        }
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        // SAFETY: the timer is ours, and is not used again.
        self.0.map(|timer| unsafe { libc::timer_delete(timer) });
    }
}

/// Makes a signal ignored, or gives it its default action. Returns whether it was ignored.
pub fn set_ignored(number: i32, ignored: bool) -> bool {
    // SAFETY: no handler is installed.
    unsafe {
        libc::signal(number, if ignored { libc::SIG_IGN } else { libc::SIG_DFL }) == libc::SIG_IGN
    }
}

pub fn send(to: Pid, number: i32, value: Option<usize>) {
    // SAFETY: the value is passed on as an integer, and never read through.
    unsafe {
        match value {
            Some(value) => libc::sigqueue(
                to.0,
                number,
                libc::sigval { sival_ptr: ptr::without_provenance_mut(value) },
            ),
            None => libc::kill(to.0, number),
        }
    };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Exited(i32),
    Killed(i32),
    Stopped(i32),
    /// A ptrace stop: the signal, with the event in the next byte.
    Trapped(i32),
    Continued,
}

impl Status {
    /// The number that a shell would give.
    pub fn code(self) -> i32 {
        match self {
            Self::Exited(code) => code,
            Self::Killed(signal) | Self::Stopped(signal) | Self::Trapped(signal) => 128 + signal,
            Self::Continued => 0,
        }
    }
}

/// `waitid` on one child or tracee, or on any.
pub fn wait(pid: Option<Pid>, options: i32) -> io::Result<Option<(Pid, Status)>> {
    let (kind, id) = pid.map_or((libc::P_ALL, 0), |pid| (libc::P_PID, pid.0 as u32));
    // SAFETY: `info` is valid, and its fields are plain integers that stay zero if unset.
    let (pid, code, status) = unsafe {
        let mut info: libc::siginfo_t = zeroed();
        crate::check(libc::waitid(kind, id, &mut info, options | libc::__WALL))?;
        (info.si_pid(), info.si_code, info.si_status())
    };
    let status = match code {
        libc::CLD_EXITED => Status::Exited(status),
        libc::CLD_KILLED | libc::CLD_DUMPED => Status::Killed(status),
        libc::CLD_STOPPED => Status::Stopped(status),
        libc::CLD_TRAPPED => Status::Trapped(status),
        _ => Status::Continued,
    };
    Ok((pid != 0).then_some((Pid(pid), status)))
}

/// Waits for a child to end. Also returns the peak resident memory of the largest process that
/// it was or waited for, and the CPU time of them all.
pub fn wait_and_measure(
    child: std::process::Child,
) -> io::Result<(std::process::ExitStatus, pagefit_types::Bytes, Duration)> {
    let time = |t: libc::timeval| Duration::new(t.tv_sec as u64, t.tv_usec as u32 * 1000);
    let mut status = 0;
    // SAFETY: both pointers are valid, and all zeros is a valid `rusage`.
    let usage = unsafe {
        let mut usage: libc::rusage = zeroed();
        crate::check(libc::wait4(child.id() as i32, &mut status, 0, &mut usage))?;
        usage
    };
    Ok((
        std::os::unix::process::ExitStatusExt::from_raw(status),
        pagefit_types::Bytes::kib(usage.ru_maxrss as u64),
        time(usage.ru_utime) + time(usage.ru_stime),
    ))
}

/// Tries something in a throw-away child, since a seccomp filter may kill for it. `attempt` may
/// only make system calls: other threads may hold locks.
pub(crate) fn works(attempt: impl FnOnce() -> bool) -> bool {
    // SAFETY: the child makes only system calls before it exits.
    let child = unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 });
            libc::_exit(i32::from(!attempt()));
        }
        child
    };
    child > 0
        && wait(Some(Pid(child)), libc::WEXITED)
            .is_ok_and(|s| s == Some((Pid(child), Status::Exited(0))))
}
