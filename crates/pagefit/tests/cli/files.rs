//! `plan`, and the files that the commands read and write.

use crate::support::Stage;
use serde_json::json;

const MISSES: &str = "printf '0x7f0000200000 31\\n7f0000201008\\n0x7f00003ff000\\n0x7f0000a00000\\nffff800008000000\\n' > misses";

fn with_saved_files() -> Stage {
    let stage = Stage::with(&[]);
    std::fs::write(stage.path("profile"), include_bytes!("../data/profile-v1.json")).unwrap();
    std::fs::write(stage.path("plan"), include_bytes!("../data/plan-v1.json")).unwrap();
    stage
}

#[test]
fn a_miss_list_is_planned_in_the_fewest_bytes() {
    let stage = Stage::with(&[]);
    let plan = stage.json(&format!("{MISSES}; pagefit plan misses --entries 2 --coverage 100 --sizes 4K,64K,2M,32M --format json"));
    let expected = json!([
        {"start": "0x7f0000200000", "size": 2097152, "samples": 3},
        {"start": "0x7f0000a00000", "size": 4096, "samples": 1},
    ]);
    assert_eq!((&plan["translations"], &plan["skipped"]), (&expected, &json!(1)));
    let (hints, warning) =
        stage.ok("pagefit plan - --entries 1 --coverage 100 --sizes 4K,2M --format hints < misses");
    assert_eq!(hints, "0x7f0000200000-0x7f0000400000\n");
    assert!(warning.contains("cannot reach 100%"), "{warning}");
}

#[test]
fn version_1_files_open_whole() {
    let stage = with_saved_files();
    let plan = stage.json("pagefit plan profile --tlb skylake --json");
    assert!(
        plan["samples"].as_u64() > Some(50) && plan["bytes"].as_u64() > Some(24 << 20),
        "{plan}"
    );
    stage.ok("pagefit run --plan plan -- true");
}

#[test]
fn empty_truncated_and_foreign_files_are_named_with_place_and_cause() {
    let stage = with_saved_files();
    for (command, code, own, other) in [
        ("plan bad", 1, "profile", "plan"),
        ("run --plan bad -- true", 125, "plan", "profile"),
        ("apply bad --pid $$", 1, "plan", "profile"),
    ] {
        for (make, cause) in [
            ("true", "empty"),
            (&format!("head -c 300 {own}"), "cut short"),
            (&format!("cat {other}"), "not a pagefit-"),
            (&format!("sed 's/\"version\":1/\"version\":9/' {own}"), "version 9"),
            ("echo '{\"a\": 1}'", "other JSON"),
            ("head -c 999 pagefit", "binary"),
            ("printf 'some\\nwords\\n'", "is not a hex address"),
            ("echo 140000000000000", "looks decimal"),
            ("echo '0x7f3a10204 -> 1,000'", "thousands separator"),
            ("yes 'gzip 71 3.5: 1 page-faults: 7f3a1' | head -3", "-F addr"),
        ] {
            let message = stage.fails(&format!("{make} > bad; pagefit {command}"), code);
            assert!(
                message.contains("bad: line ") && message.contains(cause),
                "{command}: {message}"
            );
        }
    }
}

#[test]
fn a_failure_never_costs_an_existing_file() {
    let stage = with_saved_files();
    stage.ok("cp profile kept");
    stage.fails("pagefit plan kept -o ./kept", 1);
    stage.fails("pagefit plan missing -o kept", 1);
    stage.fails("pagefit record -o kept -- no-such-program", 1);
    stage.fails("pagefit record -o kept -- cat kept", 1);
    stage.fails("chmod -w kept; pagefit plan profile -o kept", 1);
    stage.ok("cmp profile kept && ! ls .pagefit*");
}
