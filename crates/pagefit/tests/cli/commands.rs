//! `apply`, `show`, `doctor`, `bench`, and `record --pid`.

use crate::support::Stage;
use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

const MIB: u64 = 1 << 20;
const APPLY: &str = "pagefit apply --pause-threads --stall-limit 250ms";

/// A process asleep in `read` with 64 MiB, and that range as a hint.
fn holder(stage: &Stage) -> (Child, String) {
    let mut child = stage
        .command("exec memory hold")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let range = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    (child, range)
}

#[test]
fn hints_are_applied_within_budget_and_show_sees_them() {
    let stage = Stage::tunable(&["memory"]);
    let (mut child, range) = holder(&stage);
    let pid = child.id();
    std::fs::write(
        stage.path("hints"),
        format!("0xff800008000000-0xff800008200000\n{range}\n0x200000-0x400000\n"),
    )
    .unwrap();
    assert_eq!(stage.json(&format!("pagefit show {pid} --json"))["huge"], 0);

    let capped = stage.json(&format!("{APPLY} hints --pid {pid} --huge-budget 16M --json"));
    assert_eq!(
        (&capped["huge"], &capped["left_small"]["huge-budget"]),
        (&(16 * MIB).into(), &(48 * MIB).into())
    );
    assert_eq!((&capped["skipped_kernel"], &capped["skipped_unmapped"]), (&1.into(), &1.into()));

    assert!(stage.ok(&format!("{APPLY} hints --pid {pid}")).0.contains("64 MiB on huge pages"));
    assert_eq!(stage.json(&format!("pagefit show {pid} --json"))["huge"], 64 * MIB);
    assert!(stage.ok(&format!("pagefit show {pid}")).0.contains("100% 2 MiB"));
    assert!(child.wait().unwrap().success());
}

#[test]
fn a_saved_plan_applies_to_another_run() {
    let stage = Stage::tunable(&["memory"]);
    stage.ok("pagefit record -o p -- memory planned 32 hot && pagefit plan p -o plan");
    let (mut child, _) = holder(&stage);
    assert_eq!(stage.json(&format!("{APPLY} plan --pid {} --json", child.id()))["huge"], 64 * MIB);
    assert!(child.wait().unwrap().success());
}

#[test]
fn a_running_process_is_recorded_for_the_time_given() {
    let stage = Stage::tunable(&["memory"]);
    let answer = stage.json("memory planned 64 hot & sleep 0.3; pagefit record -o p --json --pid $! --for 700ms; wait $!");
    assert_eq!(answer["would_help"], true);
    assert!(answer["seconds"].as_f64().unwrap() >= 0.7);
}

#[test]
fn a_process_whose_main_thread_has_exited_is_shown_recorded_and_attached_to() {
    let script = "set -e; obstacles main-exits & p=$!
        until grep -q 'RssAnon:.*13.... kB' /proc/$p/task/*/status; do sleep 0.1; done
        pagefit show $p; pagefit record -o p --pid $p --for 1s
        pagefit attach $p 2>&1 && exit 1
        pagefit attach --pause-threads --stall-limit 50ms $p; wait $p";
    let said = Stage::tunable(&["obstacles"]).ok(script).0;
    for words in [
        "/obstacles (",
        "would probably help",
        "main thread has exited",
        "of 128 MiB on huge pages",
    ] {
        assert!(said.contains(words), "{said}");
    }
}

#[test]
fn forked_workers_count_with_what_they_filled_before_pagefit_came() {
    let start = "memory workers >out & until [ $(wc -l <out) = 4 ]; do sleep 0.1; done";
    let record = "pagefit record -o p --json --for 300ms --pid $!";
    let answer = Stage::tunable(&["memory"]).json(&format!(": >out; {start}; {record}; kill $!"));
    assert!((78..84).contains(&(answer["resident"].as_u64().unwrap() / MIB)), "{answer}");
}

#[test]
fn a_missing_process_is_an_error() {
    let stage = Stage::with(&[]);
    for command in ["show 99999999", "record -o p --pid 99999999", "apply h --pid 99999999"] {
        assert!(
            stage
                .fails(&format!("echo 0x1000-0x2000 > h; pagefit {command}"), 1)
                .contains("99999999")
        );
    }
}

#[test]
fn doctor_names_the_missing_permission() {
    let stage = Stage::with(&["deny"]);
    let report = stage.ok("deny ptrace,perf_event_open kill pagefit doctor").0;
    assert!(
        report.contains("no  ptrace")
            && report.contains("no  perf events")
            && report.contains("cannot tune"),
        "{report}"
    );
}
