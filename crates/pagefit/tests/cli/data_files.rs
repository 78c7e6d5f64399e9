//! Huge pages for mapped data files. The program checks its own mappings.

use crate::support::{Stage, require};

/// Larger writes may get huge pages from the file system itself.
const WRITE: &str =
    "yes 0123456789 | dd of=table bs=4k count=32k iflag=fullblock status=none; sync table";
const BACKDATE: &str = "touch -d '1 hour ago' table";

/// With `table`, a file of 128 MiB in small pages that has not been written for an hour.
fn stage() -> Stage {
    let stage = Stage::tunable(&["mapped"]);
    stage.require_perf();
    stage.ok(&format!("{WRITE}; {BACKDATE}"));
    stage
}

fn collapsible() -> Stage {
    let stage = stage();
    let probe = "dd if=table of=probe bs=4k count=512; sync probe; mapped collapse-itself probe";
    require(
        stage.output(probe).status.success(),
        "this kernel cannot collapse files that may be written",
    );
    stage
}

#[test]
fn the_hot_half_of_a_file_becomes_huge_and_the_file_stays_as_it_was() {
    let stage = collapsible();
    let state = "cksum table; stat -c '%y %z %b' table";
    let before = stage.ok(state).0;
    stage.says("pagefit run --summary s -- mapped until-huge table 0.5", "/table: 6");
    let process = &stage.json("cat s")["processes"][0];
    assert!(process["files"][0]["huge"].as_u64().unwrap() >= 64 << 20, "{process}");
    assert_eq!((&process["added"], &process["huge"]), (&0.into(), &0.into()));
    assert_eq!(stage.ok(state).0, before);
}

#[test]
fn a_file_that_is_being_written_is_left_alone() {
    let stage = collapsible();
    stage
        .says("touch table; pagefit run -- mapped stays-small table", "written in the last minute");
}

#[test]
fn so_is_one_that_the_program_has_open_for_writing() {
    let stage = collapsible();
    stage.says("pagefit run -- mapped stays-small table 3<>table", "mode=ro");
    stage.ok("pagefit run -- mapped until-huge table 3<table 4>probe");
}

#[test]
fn a_writable_or_misaligned_mapping_gets_its_reason_and_fix() {
    let stage = stage();
    for (how, fix) in [("writable", "map the file read-only"), ("misaligned", "takes a volume")] {
        let script = format!(
            "pagefit run -- mapped stays-small table {how} | {{ read; pagefit doctor $(pgrep -nf '^mapped stays-small table {how}'); }}"
        );
        let (doctor, summary) = stage.ok(&script);
        assert!(doctor.contains(fix) && summary.contains(fix), "{doctor}\n{summary}");
    }
}

#[test]
fn a_file_on_overlayfs_is_tuned_and_can_then_be_rewritten() {
    let stage = collapsible();
    stage.require_namespaces();
    let mount = "mkdir lower upper work all; mv table lower; mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work none all";
    require(stage.output(&format!("unshare -rm sh -ec '{mount}'; r=$?; mv lower/table .; chmod -R u+rwx work; rm -r lower upper work all; exit $r")).status.success(), "overlayfs is closed to you");
    let rewrite = "printf 9 | dd of=all/table conv=notrunc; cmp -i 1 all/table lower/table; head -c 2 all/table";
    let script = format!(
        "unshare -rm sh -ec '{mount}; pagefit run -- mapped until-huge all/table; {rewrite}'"
    );
    assert_eq!(stage.ok(&script).0, "ready\n91");
}

#[test]
fn record_top_and_the_report_give_a_file_its_own_row() {
    let stage = collapsible();
    stage.require_namespaces();
    let verdict = stage.json("pagefit record --json -o p -- mapped stays-small table");
    assert_eq!(verdict["would_help"], true, "{verdict}");
    let top = "mapped stays-small table | { read; pagefit top --for 1s; }";
    let table = stage.ok(&format!("unshare -rmpf --mount-proc bash -c '{top}'")).0;
    assert!(table.lines().any(|l| l.contains("128 MiB") && l.ends_with("/table")), "{table}");
    let page = stage
        .ok("pagefit plan p -o plan; pagefit run --plan plan --summary s -- mapped until-huge table
        pagefit report p --summary s -o page; cat page")
        .0;
    assert_eq!(stage.json("cat s")["processes"][0]["planned_mappings"], 1);
    assert!(page.split("The outcome").nth(1).unwrap().contains("/table"), "{page}");
}
