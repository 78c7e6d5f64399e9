//! The process that keeps pagefit's pid, and stands in for the program there.

use super::{Verdict, exit_now, guard, has_own_group};
use crate::Pid;
use crate::process::ProcDir;
use crate::signals::{self, Signal, SignalSet, Status};
use rustix::process::{self as proc, DumpableBehavior};
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

/// A tuner that has not answered by then is not asked again.
const ANSWER: Duration = Duration::from_secs(1);
/// Runs in the tuner, and tells the supervisor whether a signal reached the tuner too. If it did, it
/// went to the whole process group. The kernel signals a group's newest members first, so ours is
/// already here.
pub(super) fn witness(mut socket: UnixStream) {
    let mut question = [[0; 4]; 2];
    while socket.read_exact(question.as_flattened_mut()).is_ok() {
        let [number, sender] = question.map(i32::from_ne_bytes);
        let seen =
            SignalSet::of(&[number]).take(Duration::ZERO).is_some_and(|s| s.sender.0 == sender);
        _ = socket.write_all(&[u8::from(seen)]);
    }
}

struct Supervisor {
    program: Pid,
    witness: UnixStream,
    guard: Option<(Pid, io::PipeWriter)>,
}

pub(super) fn run(first_tuner: Pid, program: Pid, witness: UnixStream, verdict: Verdict) -> ! {
    _ = witness.set_read_timeout(Some(ANSWER));
    let guard = guard::start(first_tuner, program).ok();
    // The program waits for this, so that no moment exists at which it runs unguarded.
    super::write_own_pid(&witness);
    let mut supervisor = Supervisor { program, witness, guard };
    let (mut tuner, mut tuner_status) = (Some(first_tuner), Status::Exited(1));
    loop {
        while let Ok(Some((pid, status))) =
            signals::wait(None, libc::WEXITED | libc::WSTOPPED | libc::WNOHANG)
        {
            match status {
                Status::Stopped(number) if pid == program => supervisor.stop(number),
                Status::Stopped(_) if Some(pid) == tuner => supervisor.continue_tuner(pid),
                Status::Stopped(_) => {}
                _ if Some(pid) == tuner => (tuner, tuner_status) = (None, status),
                _ if pid != program => _ = supervisor.guard.take_if(|guard| guard.0 == pid),
                _ if verdict == Verdict::Program => supervisor.end_as(status),
                _ => {
                    let last =
                        tuner.and_then(|pid| signals::wait(Some(pid), libc::WEXITED).ok()?);
                    supervisor.end_as(last.map_or(tuner_status, |(_, status)| status))
                }
            }
        }
        match SignalSet::all().take(Duration::from_secs(3600)) {
            Some(Signal { sender, value, .. }) if sender == first_tuner => {
                value.into_iter().for_each(|number| supervisor.stop(number as i32));
            }
            Some(signal) if signal.number != libc::SIGCHLD => supervisor.pass_on(signal),
            _ => {}
        }
    }
}

impl Supervisor {
    fn went_to_group(&mut self, signal: Signal) -> bool {
        let question = [signal.number, signal.sender.0].map(i32::to_ne_bytes);
        let mut answer = [0];
        let asked = self
            .witness
            .write_all(question.as_flattened())
            .and_then(|()| self.witness.read_exact(&mut answer));
        if asked.is_ok() {
            return answer == [1];
        }
        // A late answer would be taken for the next one. The failed write raises SIGPIPE.
        _ = self.witness.shutdown(std::net::Shutdown::Both);
        SignalSet::of(&[libc::SIGPIPE]).take(Duration::ZERO);
        signal.sender == Pid(0)
            && [libc::SIGINT, libc::SIGQUIT, libc::SIGTSTP, libc::SIGWINCH].contains(&signal.number)
    }

    /// Shells wait for the tuner at each call, and the caller waits for its summary.
    fn continue_tuner(&mut self, tuner: Pid) {
        signals::send(tuner, libc::SIGCONT, None);
        // Asking takes the signal, which would otherwise hide the next one to the group.
        let (number, sender) = (libc::SIGCONT, Pid::this());
        self.went_to_group(Signal { number, sender, value: None, from_descriptor: false });
    }

    fn pass_on(&mut self, signal: Signal) {
        let (own, program) = (Pid::this(), self.program);
        match self.went_to_group(signal) {
            // It has had the signal, or has left a group that it would have left without pagefit too.
            true if program.group() == own.group() || own.group() != own => {}
            true if has_own_group(program) => signals::send(Pid(-program.0), signal.number, None),
            _ => signals::send(program, signal.number, signal.value),
        }
    }

    /// Stops with the program's signal. Raising it first, blocked, closes the race with SIGCONT:
    /// one that came earlier has woken the program, and one that comes later cancels the stop.
    fn stop(&self, number: i32) {
        let is_stopped =
            || ProcDir::of(self.program).ok()?.stat().filter(|s| "Tt".contains(s.state));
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

    /// Ends this process as another ended, but without a second core dump.
    fn end_as(&self, status: Status) -> ! {
        if let Some((guard, _)) = self.guard {
            signals::send(guard, libc::SIGKILL, None);
            _ = signals::wait(Some(guard), libc::WEXITED);
        }
        if let Status::Killed(number) = status {
            _ = proc::set_dumpable_behavior(DumpableBehavior::NotDumpable);
            signals::set_ignored(number, false);
            signals::send(Pid::this(), number, None);
            SignalSet::of(&[number]).unblock();
        }
        exit_now(status.code())
    }
}
