//! Passes on the two signals that the supervisor cannot catch, where the tuner cannot either.

use super::{LOOK, exit_now, fork, has_own_group, stop_with};
use crate::process::ProcDir;
use crate::{Pid, signals};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use std::io;

/// Starts the guard, which acts when the returned pipe closes. It is in a session of its own, so
/// that a signal to the whole process group spares it.
pub(super) fn start(tuner: Pid, program: Pid) -> io::Result<(Pid, io::PipeWriter)> {
    let (alive, holder) = io::pipe()?;
    let (supervisor, tuner, program) =
        (ProcDir::of(Pid::this())?, ProcDir::of(tuner)?, ProcDir::of(program)?);
    let leads = supervisor.pid.group() == supervisor.pid;
    if let Some(guard) = fork()? {
        return Ok((guard, holder));
    }
    drop(holder);
    _ = rustix::process::setsid();
    _ = rustix::thread::set_name(c"pagefit-guard");
    // A signal to the supervisor's group misses the program only once the program has left that.
    let (own_group, has_left) = (Pid(-program.pid.0), || leads && has_own_group(program.pid));
    let look = Timespec::try_from(LOOK).ok().filter(|_| leads);
    let mut closing = [PollFd::new(&alive, PollFlags::IN)];
    while !matches!(poll(&mut closing, look.as_ref()), Ok(1..)) {
        if has_left() && tuner.is_stopped() && supervisor.is_stopped() && !program.is_stopped() {
            stop_with(&supervisor, own_group);
        }
    }
    let is_for_group = has_left() && {
        std::thread::sleep(LOOK);
        tuner.has_ended()
    };
    if !program.has_ended() {
        signals::send(if is_for_group { own_group } else { program.pid }, libc::SIGKILL, None);
    }
    exit_now(0)
}
