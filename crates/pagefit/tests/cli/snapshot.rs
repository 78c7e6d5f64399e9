//! `snapshot record` and `prefetch`, mostly without BPF. The lab tests a real VMM.

use crate::support::{Stage, is_root, require};
use serde_json::{Value, json};

const EVICT: &str = "dd if=memory iflag=nocache count=0 status=none";
const RECORD: &str = "pagefit snapshot record memory -o set";

fn stage() -> Stage {
    let stage = Stage::tunable(&["vmm", "deny"]);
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
    let long = [json!([96, 160]), json!([256, 240])];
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
fn no_read_is_lost_to_a_collapse_of_the_file() {
    let stage = stage();
    let alone = stage.ok("cat memory >/dev/null; vmm collapsing memory").0;
    require(alone.contains("collapsed"), "this kernel or file system cannot collapse the file");
    stage.ok(&format!("{RECORD} -- vmm collapsing memory"));
    assert_eq!(other_runs(&stage), Vec::<Value>::new());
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
fn reads_that_start_at_once_give_their_own_size_and_stop_no_thread() {
    let stage = stage();
    // The second use of a page must not undo the first.
    for command in ["vmm hasty memory", "sh -c 'vmm hasty memory; vmm hasty memory'"] {
        let answer = stage.json(&format!("deny ptrace kill {RECORD} --json -- {command}"));
        assert_eq!(answer["bytes"], 32 << 20, "{command}: {answer}");
    }
}

#[test]
fn what_fault_around_adds_is_said() {
    let stage = stage();
    let answer = stage.json(&format!("{RECORD} --json -- vmm scattered memory"));
    assert_eq!((&answer["bytes"], &answer["runs"]), (&json!(32 << 16), &json!(32)));
    assert!(answer["warnings"].to_string().contains("about 1.9 MiB of the set may be"), "{answer}");
}

#[test]
fn a_vmm_that_is_never_seen_gives_its_reads_and_a_warning_about_its_writes() {
    let stage = stage();
    stage.says(&format!("{RECORD} -- vmm hidden memory"), "only wrote may be missing");
    assert_eq!(stage.json("cat set")["runs"], json!([[96, 160], [256, 240]]));
}

#[test]
fn bpf_gives_every_page_in_its_exact_order() {
    require(is_root(), "it needs root");
    let stage = stage();
    let has_event = "mount -t tracefs none /mnt && test -e /mnt/events/filemap/mm_filemap_fault";
    let probe = stage.command_as_caller(&format!("unshare -m sh -c '{has_event}'")).status();
    require(probe.unwrap().success(), "it needs tracefs and Linux 6.11");
    let record = format!("{RECORD} -- vmm hidden memory 2>&1 | grep 'by bpf'");
    assert!(stage.command_as_caller(&record).output().unwrap().status.success());
    let singles = (0..200).map(|i| [16000 - 70 * i, 1]);
    let runs = Vec::from_iter(singles.chain([[96, 160], [256, 240]]));
    assert_eq!(stage.json("cat set")["runs"], json!(runs));
}

#[test]
fn a_vmm_that_runs_already_is_followed() {
    let stage = stage();
    stage.require_namespaces();
    let script = format!(
        "await() {{ until grep -qs $1 $2; do sleep 0.1; done; }}
        mkfifo calls; vmm lasting memory <calls >out & vmm=$!; exec 3>calls
        {RECORD} --for 60s 2>log 3>&- & await recording log
        echo >&3; await sum out; kill $!; wait $! && exec 3>&- && wait $vmm"
    );
    std::fs::write(stage.path("script"), script).unwrap();
    stage.ok("unshare -rmpf --mount-proc bash script");
    assert_eq!(other_runs(&stage), Vec::<Value>::new());
    assert!(!stage.ok("cat log").0.contains("warning"));
}

#[test]
fn prefetch_reads_the_set_and_no_more() {
    let stage = recorded();
    let answer = stage.json("pagefit snapshot prefetch memory set --json");
    assert_eq!((&answer["runs"], &answer["unused"]), (&json!(202), &Value::Null));
    // khugepaged, or a machine that reclaims ahead of need, may change the cache meanwhile.
    let once_in_8 = |script: &str| {
        let each = format!("{EVICT}; pagefit snapshot prefetch memory set {script} && exit");
        stage.ok(&format!("for i in $(seq 8); do {each}; done; false"));
    };
    once_in_8(">/dev/null && [ $(vmm cached memory) = 600 ]");
    once_in_8("-- vmm prefetched memory >out");
    stage.ok("vmm recorded memory | cmp - out");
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
        ("sed -i 's/\\[96,160]/[96,159]/' s", "do not match their checksum"),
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
