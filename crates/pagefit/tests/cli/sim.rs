//! `sim`

use crate::support::Stage;
use serde_json::json;

/// Three laps over 2048 pages from 32 MiB on, which is more than the TLB holds.
fn with_a_trace() -> Stage {
    let stage = Stage::with(&[]);
    let accesses = (0..3 * 2048_u64).flat_map(|i| ((32 << 20) + i % 2048 * 4096).to_le_bytes());
    let trace: Vec<u8> = pagefit_sim::HEADER.iter().copied().chain(accesses).collect();
    std::fs::write(stage.path("trace"), trace).unwrap();
    stage.ok("echo 0x2000000-0x2800000 4K >small; echo 0x2000000-0x2800000 2M >huge");
    stage
}

#[test]
fn larger_translations_remove_the_misses_and_a_plan_finds_them() {
    let stage = with_a_trace();
    let small = stage.json("pagefit sim trace --pages small --misses misses --json");
    assert_eq!(small["misses_by_size"], json!({"4096": 3 * 2048}));
    assert_eq!(stage.json("pagefit sim trace --pages huge --json")["misses"], 4);
    let larger = stage.json("pagefit sim trace --pages small --entries 2048 --ways 4 --json");
    assert_eq!(larger["misses"], 2048);
    let plan = "pagefit plan misses --entries 1 --coverage 100 --tlb n1 --format hints";
    assert_eq!(stage.ok(plan).0, "0x2000000-0x4000000\n");
}

#[test]
fn bad_input_names_its_cause_and_leaves_no_output() {
    let stage = with_a_trace();
    stage.ok("head -c 100 trace >cut; echo 0x0-0x1000 4K >other; echo kept >misses");
    for (arguments, cause) in [
        ("cut --pages small", "middle of access 11"),
        ("small --pages small", "does not begin"),
        ("trace --pages other", "maps only 0 of"),
        ("trace --pages none", "cannot read none"),
        ("trace --pages small --ways 7", "whole sets"),
    ] {
        let message = stage.fails(&format!("pagefit sim {arguments} --misses misses"), 1);
        assert!(message.contains(cause), "{message}");
    }
    assert_eq!(stage.ok("cat misses").0, "kept\n");
}
