//! `snapshot record` and `prefetch`, without BPF. The lab tests that, and a real VMM.

use crate::support::{Stage, require};
use serde_json::{Value, json};

const EVICT: &str = "dd if=memory iflag=nocache count=0 status=none";
const RECORD: &str = "pagefit snapshot record memory -o set";

fn stage() -> Stage {
    let stage = Stage::tunable(&["vmm"]);
    stage.ok("head -c 64M /dev/urandom >memory; sync memory; cksum memory >sum");
    let evicts = stage.ok(&format!("{EVICT}; vmm cached memory")).0 == "0\n";
    require(evicts, "the temporary folder is in memory");
    stage
}

fn recorded() -> Stage {
    let stage = stage();
    stage.ok(&format!("{RECORD} -- vmm recorded memory; {EVICT}"));
    stage
}

/// Checks that the set has just what `vmm` uses, in order. Returns its other runs.
fn other_runs(stage: &Stage) -> Vec<Value> {
    let set = stage.json("cat set");
    let singles: Vec<Value> = (0..200).map(|i| json!([16000 - 70 * i, 1])).collect();
    let long = [json!([100, 156]), json!([256, 244])];
    let runs = set["runs"].as_array().unwrap().iter().cloned();
    let (own, others): (Vec<Value>, _) =
        runs.partition(|r| singles.contains(r) || long.contains(r));
    assert_eq!((own.len(), &own[0], &own[200..]), (202, &singles[0], &long[..]));
    others
}

#[test]
fn the_set_has_what_was_used_and_nothing_that_was_read_ahead() {
    let stage = stage();
    stage.ok("cat memory >/dev/null");
    let answer = stage.json(&format!("{RECORD} --json -- sh -c 'vmm recorded memory >&2; true'"));
    assert_eq!((&answer["bytes"], &answer["warnings"]), (&json!(600 * 4096), &json!([])));
    assert_eq!(other_runs(&stage), Vec::<Value>::new());
    stage.ok("cksum memory | cmp - sum");
}

#[test]
fn a_file_is_found_by_any_name() {
    let stage = stage();
    let name = r"$'a\xff\nb'";
    stage.ok(&format!(
        "mv memory {name}; pagefit snapshot record {name} -o set -- vmm recorded {name}"
    ));
    assert_eq!(other_runs(&stage), Vec::<Value>::new());
}

#[test]
fn a_write_before_the_advice_is_kept() {
    let stage = stage();
    stage.ok(&format!("{RECORD} -- vmm hasty memory"));
    let set = stage.json("cat set");
    let runs: Vec<(u64, u64)> = serde_json::from_value(set["runs"].clone()).unwrap();
    assert!(runs.iter().any(|&(first, count)| (first..first + count).contains(&9000)), "{set}");
    // That write read 4 MiB, of which a folio that is mapped cannot be dropped.
    assert!(runs.iter().map(|run| run.1).sum::<u64>() <= 600 + 512, "{set}");
}

#[test]
fn a_vmm_that_runs_on_gets_its_own_advice_back() {
    let stage = stage();
    stage.require_namespaces();
    let called = "until grep -q sum out; do sleep 0.1; done";
    let script = format!(
        "vmm lasting memory >out & vmm=\\$!; {RECORD} --for 60s & {called}; kill \\$!; wait \\$! && wait \\$vmm"
    );
    stage.ok(&format!("unshare -rmpf --mount-proc bash -c \"{script}\""));
    assert_eq!(other_runs(&stage), Vec::<Value>::new());
}

#[test]
fn a_vmm_that_filters_its_calls_is_left_alone_and_the_cost_is_said() {
    let stage = stage();
    stage.build(&["cc", "-o", "deny"], "deny.c");
    stage.says(
        &format!("{RECORD} -- deny ptrace kill vmm plain memory"),
        "also holds what was read",
    );
}

#[test]
fn prefetch_reads_the_set_and_no_more() {
    let stage = recorded();
    let answer = stage.json("pagefit snapshot prefetch memory set --json");
    assert_eq!((&answer["runs"], &answer["unused"]), (&json!(202), &Value::Null));
    // A machine that reclaims ahead of need may take one of the pages away meanwhile.
    let once_in_8 = |script: &str| {
        let each = format!("{EVICT}; pagefit snapshot prefetch memory set {script} && exit");
        stage.ok(&format!("for i in $(seq 8); do {each}; done; false"));
    };
    once_in_8(">/dev/null && [ $(vmm cached memory) = 600 ]");
    once_in_8("-- vmm prefetched memory >out");
    stage.ok("vmm plain memory | cmp - out");
    stage.ok("cp -p memory copy; pagefit snapshot prefetch copy set | grep 'is loaded'");
}

#[test]
fn the_command_takes_the_place_of_pagefit() {
    let stage = recorded();
    let script = "pagefit snapshot prefetch memory set -- sh -c 'echo $$ >pid; exit 7' & wait $!";
    stage.ok(&format!("{script}; [ $? = 7 ] && [ $(cat pid) = $! ]"));
    stage.fails("pagefit snapshot prefetch memory set -- nowhere", 127);
}

#[test]
fn a_stale_or_damaged_set_is_reported_and_the_restore_goes_on() {
    let stage = recorded();
    let faults = [
        ("echo >>m", "bytes, and the recorded one had"),
        ("printf x | dd of=m conv=notrunc status=none", "time of modification"),
        ("head -c 64M /dev/zero >m; touch -r memory m", "its content is not"),
        ("truncate -s 500 s", "cut short"),
        ("sed -i 's/\\[100,156]/[100,157]/' s", "do not match their checksum"),
        ("cp memory s", "not a working set"),
        ("rm s", "No such file"),
        ("mkfifo p; mv p s", "not a regular file"),
    ];
    for (fault, words) in faults {
        stage.ok(&format!("cp -p memory m; cp set s; {fault}"));
        let (output, message) = stage.ok("pagefit snapshot prefetch m s -- echo restored");
        assert!(output == "restored\n" && message.contains(words), "{fault}: {message}");
        let answer = stage.json("pagefit snapshot prefetch m s --json");
        assert!(answer["bytes"] == 0 && answer["unused"].as_str().unwrap().contains("fix: "));
    }
}

#[test]
fn a_recording_that_would_mislead_saves_nothing() {
    let stage = stage();
    stage.ok("echo earlier >set; mkfifo pipe");
    let refusals = [
        (format!("{RECORD} -- true"), "nothing read it"),
        (format!("{RECORD} -- vmm shared memory"), "changed during the recording"),
        ("pagefit snapshot record memory -o memory -- true".into(), "would overwrite"),
        (
            "pagefit snapshot record memory -o /proc/self/cwd/memory -- true".into(),
            "would overwrite",
        ),
        ("pagefit snapshot record set -o memory -- cat set".into(), "is no working set"),
        ("pagefit snapshot record pipe -o set -- true".into(), "not a regular file"),
        ("pagefit snapshot record /usr/bin/env -o set -- true".into(), "as its owner"),
    ];
    for (script, words) in refusals {
        assert!(stage.fails(&script, 1).contains(words), "{script}");
    }
    stage.ok("grep -x earlier set");
}
