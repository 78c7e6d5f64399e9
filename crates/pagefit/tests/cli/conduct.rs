//! A program behaves under `run` as it does alone, even when pagefit is killed.

use crate::support::{Stage, text};
use pagefit_linux::process::descendants;
use pagefit_linux::{Pid, signals};
use std::io::{BufRead, BufReader};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

#[test]
fn streams_environment_descriptors_and_signal_state_are_the_programs_own() {
    let stage = Stage::with(&[]);
    for script in [
        "printf 'a\\0b' | @ cat",
        "@ printf '%s\\n' $'\\xff' --quiet ''",
        "@ env | grep -v ^_=",
        "@ ls /proc/self/fd 7</dev/null <&-",
        "@ grep -E '^Sig(Blk|Ign)' /proc/self/status",
        "trap '' CHLD PIPE INT; @ grep -E '^Sig(Blk|Ign)' /proc/self/status",
        "ulimit -Sn 99; @ cat /proc/self/limits",
        "@ sh -c 'echo out; echo error >&2; exit 7'",
        "@ yes | head -1; echo ${PIPESTATUS[0]}",
        "@ sh -c '(sleep 0.2; echo orphan) &'",
        "mkfifo f$$; @ sh -c 'exec >&-; read x <f$0' $$ | { cat; echo >f$$; }; rm f*",
    ] {
        assert_eq!(
            stage.output(&script.replace('@', "pagefit run -q --")),
            stage.output(&script.replace('@', "env")),
            "{script}"
        );
    }
}

#[test]
fn death_by_a_signal_is_passed_on_as_such() {
    let stage = Stage::with(&[]);
    for signal in [libc::SIGTERM, libc::SIGKILL, libc::SIGSEGV] {
        let output =
            stage.output(&format!("ulimit -c 0; exec pagefit run -- sh -c 'kill -{signal} $$'"));
        assert_eq!(output.status.signal(), Some(signal));
    }
}

#[test]
fn failures_to_start_give_the_statuses_of_env() {
    let stage = Stage::with(&[]);
    stage.fails("pagefit run -- no-such-program", 127);
    stage.fails("touch plain; pagefit run -- ./plain", 126);
    stage.fails("pagefit run --plan missing -- touch ran", 125);
    stage.fails("pagefit run --summary no/such/folder -- touch ran", 125);
    stage.fails("pagefit run --budget lots -- touch ran", 2);
    assert!(!stage.path("ran").exists());
}

#[test]
fn a_signal_arrives_once_whether_sent_to_pagefit_or_to_its_group() {
    let stage = Stage::with(&["conduct"]);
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
fn job_control_works_at_a_terminal() {
    Stage::with(&["conduct"]).ok("conduct terminal pagefit run -q -- conduct listener 2");
}

#[test]
fn no_call_is_interrupted_or_cut_short() {
    // Recording by ptrace stops threads hundreds of times a second, wherever they are.
    let stage = Stage::tunable(&["conduct", "deny"]);
    assert_eq!(stage.ok("deny perf_event_open errno pagefit record -o p -- conduct calls").1, "");
    stage.says("pagefit run -- conduct calls", "on huge pages");
}

#[test]
fn a_filtered_program_is_never_stopped() {
    Stage::tunable(&["conduct", "deny"])
        .says("pagefit run -- deny restart_syscall kill conduct naps", "filters its own");
}

#[test]
fn exec_from_a_thread_in_the_middle_of_tuning_is_harmless() {
    Stage::tunable(&["conduct", "deny"])
        .ok("deny perf_event_open errno pagefit run --budget 64M -- conduct execs 40");
}

#[test]
fn the_program_survives_the_tuner_being_killed_at_200_moments() {
    let stage = Stage::tunable(&["conduct", "deny"]);
    let expected = stage.ok("conduct churn 5").0;
    let (mut state, mut while_traced) = (1_u64, 0);
    for trial in 0..200 {
        let (filter, threaded) =
            (["", "deny perf_event_open errno"][trial % 2], ["", "threaded"][trial / 2 % 2]);
        let script =
            format!("exec {filter} pagefit run -q --budget 16M -- conduct churn 5 {threaded}");
        let child =
            stage.command(&script).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        std::thread::sleep(Duration::from_micros((state >> 33) % 90_000));
        let supervisor = Pid(child.id() as i32);
        if let [tuner, program, ..] = &descendants(Path::new("/"), supervisor)[..] {
            let is_traced = || program.text("status").is_ok_and(|s| !s.contains("TracerPid:\t0"));
            // Few moments fall in a call by chance, so most trials wait for the next.
            let patience =
                Instant::now() + Duration::from_millis(if trial % 5 > 0 { 20 } else { 0 });
            while !is_traced() && Instant::now() < patience {}
            let aim = Instant::now() + Duration::from_micros((state >> 20) % 300);
            while Instant::now() < aim {}
            while_traced += usize::from(is_traced());
            signals::send(tuner.pid, libc::SIGKILL, None);
        }
        let output = child.wait_with_output().unwrap();
        assert_eq!(
            (text(&output.stdout), output.status.code()),
            (expected.clone(), Some(0)),
            "trial {trial}: {}",
            text(&output.stderr)
        );
    }
    assert!(while_traced >= 20, "only {while_traced} kills fell while a thread was held");
}

#[test]
fn the_program_survives_every_pagefit_process_being_killed() {
    let stage = Stage::with(&["conduct"]);
    let script = "pagefit run -- sh -c 'kill -9 $PPID $(cut -d\" \" -f4 /proc/$PPID/stat); conduct churn 2' | cat";
    assert_eq!(stage.ok(script).0, stage.ok("conduct churn 2").0);
}

#[test]
fn odd_names_reach_the_terminal_as_text() {
    let stage = Stage::with(&["memory"]);
    let summary = stage
        .ok("n=$'a) \\e[2J\\n\\xff'; cp memory \"$n\"; pagefit run -- \"./$n\" planned 16 hot")
        .1;
    assert!(summary.starts_with("pagefit: a) \\u{1b}[2J\\n\u{fffd} ("), "{summary}");
}
