//! Huge pages for code, under `run`, `attach` and `apply`. The program checks its own mappings.

use crate::support::{Stage, is_root, require};

/// With `program`, which has 4 MiB of eligible code in small pages, and `unaligned`.
fn stage() -> Stage {
    let stage = Stage::tunable(&[]);
    let link = ["cc", "-O2", "-rdynamic", "-fuse-ld=lld", "-o", "unaligned"];
    stage.build(&link, "text.c");
    // Larger writes may get huge pages from the file system itself.
    stage.ok("pagefit align unaligned -o aligned
        for copy in program probe; do dd if=aligned of=$copy bs=4k; done
        chmod +x program probe; sync probe");
    let collapses = stage.output("probe collapse-itself").status.success();
    require(collapses, "this kernel or file system cannot collapse code");
    stage
}

#[test]
fn hot_code_becomes_huge_for_all_its_processes_and_keeps_its_names() {
    let stage = stage();
    stage.ok("pagefit run -- program stays-small");
    let capped =
        stage.ok("pagefit run --code-threshold 8 --huge-budget 1M -- program stays-small").1;
    for reason in ["--huge-budget is used up", "in program: it fills no whole"] {
        assert!(capped.contains(reason), "{capped}");
    }
    let (output, summary) = stage.ok("pagefit run --code-threshold 8 -- program until-huge 4");
    assert!(output.contains("(far_end+0x5"), "{output}");
    assert!(summary.contains("code: 4 MiB on huge pages"), "{summary}");
    stage.ok("for i in $(seq 20); do program is-huge-at-once 4 || exit; done; cmp program aligned");
    stage.ok("cat unaligned >program; cmp program unaligned; program");
}

/// On overlayfs, `sync_file_range` would leave its pages dirty.
#[test]
fn a_file_is_synced_before_its_code_is_collapsed() {
    let stage = stage();
    let traced = "strace -f -o calls -e trace=fdatasync,madvise";
    stage.ok(&format!("{traced} pagefit run --code-threshold 8 -- program until-huge 4"));
    let calls = stage.ok("grep -B2 -A1 MADV_POPULATE_READ calls").0;
    assert!(calls.split("MADV_POPULATE_READ").next().unwrap().contains("fdatasync"), "{calls}");
}

#[test]
fn no_thread_is_paused_for_code() {
    let stage = stage();
    stage.build(&["cc", "-o", "deny"], "deny.c");
    stage.ok("pagefit run --code-threshold 8 -- deny madvise kill program until-huge 4");
}

/// The same, once the code of `program` is on huge pages.
fn collapsed() -> Stage {
    let stage = stage();
    stage.ok("pagefit run --code-threshold 8 -- program until-huge 4");
    stage
}

#[test]
fn gdb_finds_the_same_symbols() {
    let stage = collapsed();
    let commands = "-ex 'break backtrace' -ex run -ex bt";
    let trace = stage.ok(&format!("gdb -batch -ex 'set breakpoint pending on' {commands} --args ./program is-huge-at-once 4")).0;
    assert!(trace.contains(" in far_end ()") && trace.contains(" in main ()"), "{trace}");
    let hit = "-ex starti -ex 'break *(long)&far_end / 4 * 4 + 0x280000' -ex continue";
    let stop = stage.ok(&format!("gdb -batch {hit} ./program; program is-huge-at-once 4")).0;
    assert!(stop.contains("Breakpoint 1, ") && stop.contains("answer 42"), "{stop}");
}

#[test]
fn perf_finds_the_same_symbols() {
    let stage = collapsed();
    stage.require_perf();
    let record = "perf record -qN -e cpu-clock:u -o data -- program runs-huge 4 >/dev/null";
    let report = stage.ok(&format!("{record}; perf report -qi data --sort symbol | head -1")).0;
    assert!(report.contains("far_end"), "{report}");
}

#[test]
fn a_uprobe_in_huge_code_is_hit() {
    let has_uprobes = is_root() && std::fs::exists("/sys/bus/event_source/devices/uprobe").unwrap();
    require(has_uprobes, "uprobes need root and a kernel that has them");
    let stage = collapsed();
    let probed = stage.command_as_caller("program is-probed 4").output().unwrap();
    assert!(probed.status.success(), "{probed:?}");
}

#[test]
fn attach_collapses_a_running_programs_code() {
    let stage = stage();
    stage.ok("program until-huge 4 & sleep 0.2; pagefit attach --pause-threads --code-threshold 8 $! && wait $!");
}

#[test]
fn a_plan_names_code_that_then_needs_no_samples() {
    let stage = stage();
    stage.ok("pagefit record -o profile -- program stays-small");
    let plan = stage.json("pagefit plan profile --json -o plan");
    assert_eq!(plan["code"]["regions"].as_array().unwrap().len(), 2);
    assert!(stage.ok("pagefit plan profile").0.contains("instruction samples"));
    let capped = stage.json("pagefit plan profile --json --huge-budget 2M");
    assert_eq!(capped["code"]["regions"].as_array().unwrap().len(), 1);
    stage.ok(r#"sed -E 's/("mapped": ?)/\11/g' plan >stale"#);
    stage.says("pagefit run --plan stale --huge-budget 0 -- program stays-small", "another build");
    stage.ok("mkdir other; dd if=program of=other/program bs=4k; chmod +x other/program");
    stage.ok("pagefit run --plan plan -- program idle-until-huge 4");
    let ready = "until grep -q 'RssFile:.*[4-9]... kB' /proc/$!/status; do sleep 0.05; done";
    stage.ok(&format!("other/program idle-until-huge 4 & {ready}; pagefit apply --pause-threads plan --pid $! --budget 4M; wait $!"));
}

#[test]
fn code_that_is_out_of_step_is_named_with_its_fix() {
    let stage = Stage::tunable(&[]);
    stage.build(&["cc", "-O2", "-no-pie", "-fuse-ld=lld", "-o", "program"], "text.c");
    for scenario in ["stays-small", "starts-in-fits"] {
        let fix = "are not aligned alike\n      fix: see";
        stage.says(&format!("pagefit run --code-threshold 8 -- program {scenario}"), fix);
    }
}

#[test]
fn most_of_many_brief_processes_are_spared_but_a_long_one_is_not() {
    let stage = Stage::paced(&["text"]);
    let runs = "for i in $(seq 10); do text brief; done; text generated";
    let summary = stage
        .json(&format!("pagefit run --code-threshold 8 --json -- sh -c '{runs}' 2>&1 >/dev/null"));
    let watched = summary["processes"].as_array().unwrap().len();
    assert!((3..=6).contains(&watched), "{summary}");
}

#[test]
fn generated_code_becomes_huge_where_it_runs() {
    Stage::tunable(&["text"]).ok("pagefit run --code-threshold 8 -- text generated");
}
