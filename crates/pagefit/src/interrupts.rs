//! Holds back SIGHUP, SIGINT and SIGTERM while children run, so that the results so far can be given.

use anyhow::Result;
use pagefit_linux::Pid;
use pagefit_linux::signals::{self, SignalSet};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

#[derive(Debug)]
pub struct Interrupted(pub i32);

impl std::fmt::Display for Interrupted {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "interrupted by signal {}", self.0)
    }
}

/// They take effect again when this is dropped.
pub struct Interrupts {
    /// With SIGCHLD.
    blocked: SignalSet,
    before: SignalSet,
}

impl Interrupts {
    pub fn block() -> Self {
        signals::set_ignored(libc::SIGCHLD, false);
        // A signal that is ignored, as in a background job, would still be queued if blocked.
        let is_heeded = |&number: &i32| {
            let was_ignored = signals::set_ignored(number, true);
            signals::set_ignored(number, was_ignored);
            !was_ignored
        };
        let numbers = [libc::SIGHUP, libc::SIGINT, libc::SIGTERM, libc::SIGCHLD]
            .into_iter()
            .filter(is_heeded);
        let blocked = SignalSet::of(&Vec::from_iter(numbers));
        Self { before: blocked.block(), blocked }
    }

    pub fn spawn(&self, command: &mut Command) -> std::io::Result<Child> {
        let before = self.before;
        // SAFETY: setting the signal mask is async-signal-safe.
        unsafe {
            command.pre_exec(move || {
                before.restore();
                Ok(())
            })
        }
        .spawn()
    }

    /// Waits this long, or until a child changes state. It fails with [`Interrupted`].
    pub fn pause(&self, most: Duration) -> Result<()> {
        match self.blocked.take(most) {
            Some(signal) if signal.number != libc::SIGCHLD => {
                anyhow::bail!(Interrupted(signal.number))
            }
            _ => Ok(()),
        }
    }

    /// The same, but for all of the time.
    pub fn sleep(&self, time: Duration) -> Result<()> {
        let end = Instant::now() + time;
        std::iter::from_fn(|| end.checked_duration_since(Instant::now()))
            .try_for_each(|left| self.pause(left))
    }

    /// Returns once the child can be reaped, or fails with [`Interrupted`].
    pub fn wait_for(&self, child: &Child) -> Result<()> {
        let (pid, ended) = (Pid(child.id() as i32), libc::WEXITED | libc::WNOHANG | libc::WNOWAIT);
        loop {
            // The lowest number comes first, so Ctrl-C is seen before the death that it causes.
            match self.blocked.take(Duration::from_secs(3600)) {
                Some(signal) if signal.number != libc::SIGCHLD => {
                    // The terminal has signalled the child too.
                    if signal.sender != Pid(0) {
                        signals::send(pid, signal.number, None);
                    }
                    anyhow::bail!(Interrupted(signal.number));
                }
                _ if signals::wait(Some(pid), ended)?.is_some() => return Ok(()),
                _ => {}
            }
        }
    }
}

impl Drop for Interrupts {
    fn drop(&mut self) {
        self.before.restore();
    }
}
