//! The pid that the caller started stands for the program: signals, the terminal, service managers.

use crate::support::{Stage, text};
use pagefit_linux::process::{ProcDir, descendants};
use pagefit_linux::{Pid, signals};
use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let end = Instant::now() + Duration::from_secs(20);
    while !holds() {
        assert!(Instant::now() < end, "never: {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}

/// Starts a job that leads a process group, and that prints a pid first.
fn start(stage: &Stage, command: &str) -> (Child, ProcDir) {
    let mut command = stage.command(&format!("exec {command}"));
    command.process_group(0).stdout(Stdio::piped()).stderr(Stdio::null());
    let (mut child, mut line) = (command.spawn().unwrap(), String::new());
    BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
    let program = ProcDir::open(Path::new("/"), Pid(line.trim().parse().unwrap())).unwrap();
    (child, program)
}

const SLEEPER: &str = "sh -c 'echo $$; exec sleep 60'";

#[test]
fn death_by_a_signal_is_passed_on_as_such() {
    let stage = Stage::with(&[]).by_default();
    for signal in [libc::SIGTERM, libc::SIGKILL, libc::SIGSEGV] {
        let output =
            stage.output(&format!("ulimit -c 0; exec pagefit run -- sh -c 'kill -{signal} $$'"));
        assert_eq!(output.status.signal(), Some(signal));
    }
}

#[test]
fn a_signal_arrives_once_whether_sent_to_pagefit_or_to_its_group() {
    let stage = Stage::with(&["conduct"]).by_default();
    for (sign, signal) in [(1, libc::SIGTERM), (1, 40), (-1, 40)] {
        let mut command =
            stage.command(&format!("exec pagefit run -q -- conduct listener {signal}"));
        let mut child = command.process_group(0).stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stdout.take().unwrap()).lines().map(Result::unwrap);
        assert_eq!(lines.next().unwrap(), "ready");
        signals::send(Pid(sign * child.id() as i32), signal, None);
        assert_eq!(lines.next().unwrap(), "caught 1");
        assert!(child.wait().unwrap().success());
    }
}

#[test]
fn stop_continue_and_kill_act_on_the_program() {
    let stage = Stage::with(&[]).by_default();
    for command in ["run --", "run -q --", "record -o profile --pause-threads --"] {
        let (mut child, program) = start(&stage, &format!("pagefit {command} {SLEEPER}"));
        let started = ProcDir::open(Path::new("/"), Pid(child.id() as i32)).unwrap();
        let are = |state| [&program, &started].iter().all(|p| p.stat().unwrap().state == state);
        // The short stops end just as pagefit notices them.
        for pause in (0..40).step_by(2) {
            signals::send(started.pid, libc::SIGSTOP, None);
            std::thread::sleep(Duration::from_millis(pause));
            if pause % 10 == 0 {
                eventually("both are stopped", || are('T'));
            }
            signals::send(started.pid, libc::SIGCONT, None);
            eventually("both sleep again", || are('S'));
        }
        let all = descendants(Path::new("/"), started.pid);
        child.kill().unwrap();
        eventually("all have ended", || all.iter().all(ProcDir::has_ended) && program.has_ended());
        assert_eq!(child.wait().unwrap().signal(), Some(libc::SIGKILL));
    }
}

#[test]
fn a_kill_in_the_first_moments_leaves_no_program() {
    let stage = Stage::with(&[]).by_default();
    for step in 0..100 {
        let mut command = stage.command("echo; exec pagefit run -q -- sleep 60");
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        let mut output = child.stdout.take().unwrap();
        output.read_exact(&mut [0]).unwrap();
        std::thread::sleep(Duration::from_micros(50 * step));
        child.kill().unwrap();
        let reader = std::thread::spawn(move || output.read_to_end(&mut Vec::new()).unwrap());
        eventually("nothing holds its output", || reader.is_finished());
        child.wait().unwrap();
    }
}

#[test]
fn a_stop_of_the_program_shows_in_the_started_pid() {
    let stage = Stage::with(&[]).by_default();
    let job = "sh -c 'trap \"kill -STOP $$\" CONT; echo $$; while :; do :; done'";
    let (mut child, program) = start(&stage, &format!("pagefit run -- {job}"));
    let started = ProcDir::open(Path::new("/"), Pid(child.id() as i32)).unwrap();
    for signal in [libc::SIGSTOP, libc::SIGCONT, libc::SIGCONT] {
        signals::send(started.pid, signal, None);
        let is_stopped = |process: &&ProcDir| process.stat().unwrap().state == 'T';
        eventually("both are stopped", || [&program, &started].iter().all(is_stopped));
    }
    child.kill().unwrap();
    child.wait().unwrap();
}

#[test]
fn kill_acts_on_the_program_after_the_tuner_has_gone() {
    let stage = Stage::with(&[]).by_default();
    let (mut child, program) = start(&stage, &format!("pagefit run -- {SLEEPER}"));
    let tuner = program.stat().unwrap().parent;
    signals::send(tuner, libc::SIGKILL, None);
    eventually("it has a new parent", || program.stat().unwrap().parent != tuner);
    child.kill().unwrap();
    eventually("the program has ended", || program.has_ended());
    child.wait().unwrap();
}

#[test]
fn a_signal_to_the_group_reaches_a_job_that_made_its_own() {
    let stage = Stage::with(&[]).by_default();
    for signal in [libc::SIGKILL, libc::SIGUSR1] {
        let (mut child, inner) = start(&stage, &format!("pagefit run -- timeout 60 {SLEEPER}"));
        eventually("it sleeps", || {
            inner.stat().is_some_and(|s| s.name == "sleep" && s.state == 'S')
        });
        let send = |signal| signals::send(Pid(-(child.id() as i32)), signal, None);
        for (signal, state) in [(libc::SIGSTOP, 'T'), (libc::SIGCONT, 'S')] {
            send(signal);
            eventually("the child of timeout follows", || inner.stat().unwrap().state == state);
        }
        send(signal);
        eventually("the child of timeout has ended", || inner.has_ended());
        child.wait().unwrap();
    }
}

#[test]
fn a_signal_to_a_group_that_the_program_would_have_left_passes_it_by() {
    let job = "timeout 20 sh -c 'kill -USR1 -$0; sleep 0.2' $$";
    let script = format!("trap : USR1; pagefit run -q -- {job}; exit");
    let stage = Stage::with(&[]).by_default();
    assert!(stage.command(&script).process_group(0).status().unwrap().success());
}

#[test]
fn job_control_works_at_a_terminal() {
    let stage = Stage::with(&["conduct"]).by_default();
    for job in ["conduct reader", "conduct reader leading"] {
        stage.ok(&format!("conduct terminal {job} && conduct terminal pagefit run -- {job}"));
        stage.ok(&format!("PIPELINE=1 conduct terminal pagefit run -- {job}"));
    }
}

#[test]
fn timeout_gets_its_input_at_a_terminal() {
    let job = "pagefit run -- timeout 20 sh -c 'read a; echo got \\$a'";
    let stage = Stage::with(&[]).by_default();
    for rest in ["", "| cat"] {
        let shell = format!("SHELL=/bin/bash script -qec \"set -m; {job} {rest}; exit\" /dev/null");
        let shown = stage.ok(&format!("echo line | {shell}")).0;
        assert!(shown.contains("got line") && shown.contains("nothing to tune"), "{shown}");
    }
}

#[test]
fn under_a_service_manager_the_program_has_the_started_pid_and_is_tuned() {
    let stage = Stage::tunable(&["conduct"]).by_default();
    for variable in ["NOTIFY_SOCKET=@notify", "LISTEN_PID=$$"] {
        let script = format!("{variable} exec pagefit run -- sh -c 'echo $$; exec conduct alone'");
        let mut command = stage.command(&script);
        let child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let (pid, output) = (child.id(), child.wait_with_output().unwrap());
        assert_eq!((text(&output.stdout), output.status.code()), (format!("{pid}\n"), Some(0)));
        assert!(text(&output.stderr).contains("on huge pages"), "{}", text(&output.stderr));
    }
}

#[test]
fn under_a_service_manager_an_unreached_child_gets_the_advice_for_run() {
    let stage = Stage::tunable(&["memory"]).by_default();
    let run = "NOTIFY_SOCKET=@notify pagefit run -- perl -e 'system @ARGV' memory untouched";
    stage.says(run, "put pagefit run directly before");
}

#[test]
fn a_daemon_outlives_the_command_that_forked_it() {
    let stage = Stage::with(&[]).by_default();
    let daemon = "pagefit run -- sh -c 'setsid sleep 60 >&- & echo $!'";
    let (mut child, daemon) = start(&stage, daemon);
    assert!(child.wait().unwrap().success());
    eventually("it sleeps", || daemon.stat().is_some_and(|s| s.name == "sleep" && s.state == 'S'));
    assert!(daemon.text("status").unwrap().contains("TracerPid:\t0\n"));
    signals::send(daemon.pid, libc::SIGKILL, None);
}

#[test]
fn a_quiet_run_holds_no_stream_that_the_program_has_closed() {
    let stage = Stage::with(&[]).by_default();
    for flags in ["--quiet", "--quiet --summary summary"] {
        let script = format!("exec pagefit run {flags} -- sh -c 'exec >&- 2>&-; read line'");
        let mut command = stage.command(&script);
        let mut child = command.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        let mut errors = child.stderr.take().unwrap();
        let reader = std::thread::spawn(move || errors.read_to_end(&mut Vec::new()).unwrap());
        eventually("standard error has closed", || reader.is_finished());
        assert!(child.try_wait().unwrap().is_none());
        child.wait().unwrap();
    }
}
