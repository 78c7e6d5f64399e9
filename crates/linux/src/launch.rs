//! Starts a program so that whoever started pagefit sees the program.
//!
//! ```text
//! shell ── supervisor ── tuner ── program
//! ```
//!
//! The supervisor keeps pagefit's pid. It passes signals on, stops when the program stops, and
//! ends as the program ended. The tuner is the program's parent, because Yama lets only an
//! ancestor trace. It never reaps the program: that falls to the supervisor when the tuner is
//! gone, so the status arrives even if the tuner is killed.

use crate::process::Folder;
use crate::signals::{self, Signal, SignalSet, Status};
use crate::{Pid, check};
use rustix::process::{self as proc, DumpableBehavior};
use std::ffi::{CString, OsString};
use std::io::{self, Read, Write};
use std::os::fd::IntoRawFd;
use std::os::unix::{ffi::OsStrExt, net::UnixStream};
use std::{fs::File, path::Path, time::Duration};

/// Whose exit status becomes pagefit's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Program,
    Tuner,
}

/// The running program, as the tuner sees it.
pub struct Job {
    pub program: Pid,
    supervisor: Folder,
}

#[derive(Debug, thiserror::Error)]
#[error("cannot run {program:?}: {cause}\n  fix: {}", self.fix())]
pub struct LaunchError {
    program: OsString,
    cause: io::Error,
}

impl LaunchError {
    fn fix(&self) -> &'static str {
        match self.cause.kind() {
            io::ErrorKind::NotFound if self.program.as_bytes().contains(&b'/') => {
                "check the path, and a script's #! line"
            }
            io::ErrorKind::NotFound => {
                "check the name and PATH; a program in this folder needs ./ before it"
            }
            _ => "check that the file is a program that you may execute",
        }
    }

    /// The status that `env` gives for this failure.
    pub fn code(&self) -> i32 {
        if self.cause.kind() == io::ErrorKind::NotFound { 127 } else { 126 }
    }
}

/// Keeps a standard stream that arrived closed from being taken by a file that pagefit opens.
/// The program still finds it closed.
pub fn hold_closed_streams() {
    while let Ok(null) = File::options().read(true).write(true).open("/dev/null") {
        if std::os::fd::AsRawFd::as_raw_fd(&null) > 2 {
            break;
        }
        _ = null.into_raw_fd();
    }
}

/// Closes the inherited descriptors except `keep`, so that a pipe closes when the program's end
/// of it does. Those that pagefit opened are close-on-exec, which tells them apart.
fn release_descriptors(keep: &[i32]) {
    let entries = std::fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let open: Vec<i32> =
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    for fd in open.into_iter().filter(|fd| !keep.contains(fd)) {
        // SAFETY: nothing in this process owns a descriptor that is not close-on-exec.
        unsafe {
            if libc::fcntl(fd, libc::F_GETFD) == 0 {
                libc::close(fd);
            }
        }
    }
    hold_closed_streams();
}

/// The command, and the signal state that it must start with.
struct Launch<'a> {
    command: &'a [OsString],
    mask: SignalSet,
    ignores_children: bool,
}

impl Launch<'_> {
    /// Becomes the program. Returns only if that fails.
    fn exec(&self) -> io::Error {
        let arguments: Vec<CString> =
            self.command.iter().filter_map(|a| CString::new(a.as_bytes()).ok()).collect();
        let pointers: Vec<_> =
            arguments.iter().map(|a| a.as_ptr()).chain([std::ptr::null()]).collect();
        signals::set_ignored(libc::SIGCHLD, self.ignores_children);
        self.mask.restore();
        // SAFETY: `pointers` is a null-terminated list of C strings that outlive the call.
        unsafe { libc::execvp(pointers[0], pointers.as_ptr()) };
        io::Error::last_os_error()
    }

    fn failure(&self, cause: io::Error) -> LaunchError {
        LaunchError { program: self.command[0].clone(), cause }
    }

    /// Runs the program in place of this process, when there can be no tuner.
    fn untuned(&self, cause: &io::Error) -> LaunchError {
        _ = writeln!(io::stderr(), "pagefit: not tuned: the tuner could not start ({cause})");
        self.failure(self.exec())
    }
}

fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: `start` runs before any second thread exists, so the child may do anything.
    check(unsafe { libc::fork() }).map(|pid| (pid != 0).then_some(Pid(pid)))
}

fn exit_now(code: i32) -> ! {
    // SAFETY: ends the process without running anything that it inherited.
    unsafe { libc::_exit(code) }
}

/// Becomes `command`, which is not empty. Returns only if that fails.
pub fn exec(command: &[OsString]) -> LaunchError {
    let ignores_children = signals::set_ignored(libc::SIGCHLD, false);
    let launch = Launch { command, mask: SignalSet::of(&[]).block(), ignores_children };
    launch.failure(launch.exec())
}

/// Does `work` in a process that is not our child and has none of the inherited descriptors, so
/// that a program which we become cannot notice it. Call it while there is one thread.
pub fn in_background(work: impl FnOnce()) {
    match fork() {
        Ok(Some(child)) => _ = signals::wait(Some(child), libc::WEXITED),
        Ok(None) => {
            if !matches!(fork(), Ok(Some(_))) {
                release_descriptors(&[]);
                work();
            }
            exit_now(0)
        }
        Err(_) => work(),
    }
}

/// Starts `command`, which is not empty, and returns in the tuner. Call it while there is one
/// thread. The tuner keeps the descriptors in `keep`.
pub fn start(command: &[OsString], verdict: Verdict, keep: &[i32]) -> Result<Job, LaunchError> {
    let ignores_children = signals::set_ignored(libc::SIGCHLD, false);
    let launch = Launch { command, mask: SignalSet::all().block(), ignores_children };
    crate::process::check_namespace(Path::new("/")).map_err(|e| launch.untuned(&e))?;
    let supervisor = Folder::open(Path::new("/"), Pid::this()).map_err(|e| launch.untuned(&e))?;
    let (mut near, far) = UnixStream::pair().map_err(|e| launch.untuned(&e))?;
    _ = proc::set_child_subreaper(Some(proc::getpid()));
    if let Some(tuner) = fork().map_err(|e| launch.untuned(&e))? {
        drop(far);
        let mut pid = [0; 4];
        near.read_exact(&mut pid).map_err(|e| launch.untuned(&e))?;
        release_descriptors(&[]);
        Supervisor { tuner: Some(tuner), program: Pid(i32::from_ne_bytes(pid)), witness: near }
            .run(verdict);
    }
    drop(near);
    _ = proc::set_child_subreaper(Some(proc::getpid()));
    let Ok((mut failures, mut report)) = io::pipe() else { exit_now(1) };
    let Ok(forked) = fork() else { exit_now(1) };
    let Some(program) = forked else {
        // The program reports its own pid, so no moment exists at which it runs unannounced.
        _ = (&far).write_all(&Pid::this().0.to_ne_bytes());
        let cause = launch.exec();
        _ = report.write_all(&cause.raw_os_error().unwrap_or(0).to_ne_bytes());
        exit_now(launch.failure(cause).code());
    };
    drop(report);
    _ = rustix::thread::set_name(c"pagefit-tuner");
    let mut errno = [0; 4];
    if failures.read_exact(&mut errno).is_ok() {
        return Err(launch.failure(io::Error::from_raw_os_error(i32::from_ne_bytes(errno))));
    }
    release_descriptors(keep);
    _ = std::thread::Builder::new().stack_size(64 << 10).spawn(move || witness(far));
    Ok(Job { program, supervisor })
}

/// Tells the supervisor whether a signal reached the tuner too. If it did, it went to the whole
/// process group. The kernel signals a group's newest members first, so ours is already here.
fn witness(mut socket: UnixStream) {
    let mut question = [[0; 4]; 2];
    while socket.read_exact(question.as_flattened_mut()).is_ok() {
        let [number, sender] = question.map(i32::from_ne_bytes);
        let seen =
            SignalSet::of(&[number]).take(Duration::ZERO).is_some_and(|s| s.sender.0 == sender);
        _ = socket.write_all(&[u8::from(seen)]);
    }
}

impl Job {
    /// Reaps orphans and mirrors job control. Returns the program's status once it has ended.
    pub fn poll(&self) -> Option<Status> {
        while let Ok(Some((pid, status))) =
            signals::wait(None, libc::WEXITED | libc::WNOHANG | libc::WNOWAIT)
        {
            if pid == self.program && !matches!(status, Status::Trapped(_)) {
                return Some(status);
            }
            _ = signals::wait(Some(pid), libc::WEXITED | libc::WNOHANG);
            if let Status::Trapped(stop) = status {
                crate::remote::detach(pid, stop);
            }
        }
        let change =
            signals::wait(Some(self.program), libc::WSTOPPED | libc::WCONTINUED | libc::WNOHANG);
        match change.ok()?.filter(|_| self.supervisor.stat().is_some())?.1 {
            Status::Stopped(libc::SIGSTOP) => {
                signals::send(self.supervisor.pid, libc::SIGSTOP, None)
            }
            // A queued signal, because a second stop signal would merge with the terminal's.
            Status::Stopped(number) => {
                signals::send(self.supervisor.pid, libc::SIGRTMAX(), Some(number as usize))
            }
            _ => self.wake_supervisor(),
        }
        None
    }

    fn wake_supervisor(&self) {
        if self.supervisor.stat().is_some() {
            signals::send(self.supervisor.pid, libc::SIGCONT, None);
        }
    }
}

impl Drop for Job {
    /// A program that is killed while stopped is never continued.
    fn drop(&mut self) {
        self.wake_supervisor();
    }
}

struct Supervisor {
    tuner: Option<Pid>,
    program: Pid,
    witness: UnixStream,
}

impl Supervisor {
    fn run(mut self, verdict: Verdict) -> ! {
        let (first_tuner, mut tuner_status) = (self.tuner, Status::Exited(1));
        _ = self.witness.set_read_timeout(Some(Duration::from_secs(1)));
        loop {
            while let Ok(Some((pid, status))) =
                signals::wait(None, libc::WEXITED | libc::WSTOPPED | libc::WNOHANG)
            {
                match status {
                    Status::Stopped(number) if pid == self.program => self.stop(number),
                    Status::Stopped(_) => {}
                    _ if Some(pid) == self.tuner => (self.tuner, tuner_status) = (None, status),
                    _ if pid != self.program => {}
                    _ if verdict == Verdict::Program => end_as(status),
                    _ => {
                        let last = self
                            .tuner
                            .and_then(|tuner| signals::wait(Some(tuner), libc::WEXITED).ok()?);
                        end_as(last.map_or(tuner_status, |(_, status)| status))
                    }
                }
            }
            match SignalSet::all().take(Duration::from_secs(3600)) {
                Some(Signal { sender, value, .. }) if Some(sender) == first_tuner => {
                    value.into_iter().for_each(|number| self.stop(number as i32));
                }
                Some(signal) if signal.number != libc::SIGCHLD && !self.program_has(signal) => {
                    signals::send(self.program, signal.number, signal.value);
                }
                _ => {}
            }
        }
    }

    /// Whether the program got this signal too, as a member of the same process group.
    fn program_has(&mut self, signal: Signal) -> bool {
        let question = [signal.number, signal.sender.0].map(i32::to_ne_bytes);
        let mut answer = [0];
        let asked = self
            .witness
            .write_all(question.as_flattened())
            .and_then(|()| self.witness.read_exact(&mut answer));
        if asked.is_err() {
            // A late answer would be taken for the next one. The failed write raises SIGPIPE.
            _ = self.witness.shutdown(std::net::Shutdown::Both);
            SignalSet::of(&[libc::SIGPIPE]).take(Duration::ZERO);
        }
        let from_terminal = signal.sender == Pid(0)
            && [libc::SIGINT, libc::SIGQUIT, libc::SIGTSTP, libc::SIGWINCH]
                .contains(&signal.number);
        let to_group = if asked.is_ok() { answer == [1] } else { from_terminal };
        // SAFETY: these calls take and return plain integers.
        to_group && unsafe { libc::getpgid(self.program.0) == libc::getpgrp() }
    }

    /// Stops with the program's signal. Raising it first, blocked, closes the race with SIGCONT:
    /// one that came earlier has woken the program, and one that comes later cancels the stop.
    fn stop(&self, number: i32) {
        let is_stopped = || {
            Folder::open(Path::new("/"), self.program)
                .ok()?
                .stat()
                .filter(|s| "Tt".contains(s.state))
        };
        let set = SignalSet::of(&[number]);
        signals::set_ignored(number, false);
        if number == libc::SIGSTOP && is_stopped().is_none() {
            return;
        }
        signals::send(Pid::this(), number, None);
        if is_stopped().is_some() {
            set.unblock();
            set.block();
        } else {
            set.take(Duration::ZERO);
        }
    }
}

/// Ends this process as another ended, but without a second core dump.
fn end_as(status: Status) -> ! {
    if let Status::Killed(number) = status {
        _ = proc::set_dumpable_behavior(DumpableBehavior::NotDumpable);
        signals::set_ignored(number, false);
        signals::send(Pid::this(), number, None);
        SignalSet::of(&[number]).unblock();
    }
    exit_now(status.code())
}
