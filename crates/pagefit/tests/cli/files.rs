//! `plan`, and the files that the commands read and write.

use crate::perf_file::{Random, TABLE};
use crate::support::Stage;
use serde_json::{Value, json};
use std::io::{BufRead, BufReader};
use std::process::Stdio;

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

#[test]
fn every_text_input_reads_the_same_as_windows_saves_it() {
    let stage = with_saved_files();
    stage.ok(&format!(
        "{MISSES}; echo '0x7f3a10204 -> 812' >counts; echo 0x200000-0x400000 >hints
        printf '0x0-0x200000 2M 0x0\\n0x200000-0x201000 4K 0x400000\\n' >pages
        printf 'I  00001000,3\\n L 00200008,8\\n' >trace; pagefit sim --print-geometry >geometry
        pagefit run --summary summary -- true"
    ));
    for (file, command) in [
        ("misses", "export in"),
        ("counts", "export in --format counts"),
        ("hints", "plan in --format hints"),
        ("profile", "plan in --json"),
        ("plan", "report profile --plan in -o -"),
        ("summary", "report profile --summary in -o -"),
        ("pages", "sim trace --pages in --json"),
        ("trace", "sim in --pages pages --json"),
        ("geometry", "sim --tlb in --print-geometry"),
    ] {
        let read = |bytes: Vec<u8>| {
            std::fs::write(stage.path("in"), bytes).unwrap();
            stage.ok(&format!("pagefit {command}")).0
        };
        let plain = std::fs::read_to_string(stage.path(file)).unwrap();
        let marked = format!("\u{feff}{}", plain.replace('\n', "\r\n"));
        let expected = read(plain.into());
        assert!(!expected.is_empty(), "{file}");
        assert_eq!(read(marked.encode_utf16().flat_map(u16::to_le_bytes).collect()), expected);
        assert_eq!(read(marked.into()), expected, "{file}");
    }
}

#[test]
fn what_is_no_address_is_never_dropped_or_taken_for_one() {
    let stage = Stage::with(&[]);
    let columns = "looks like a pid or a count, and column 2, \"7f35c9600110\", like the address";
    for (lines, place, cause) in [
        ("7f3a1020zb40\\n7f3a10204b40", "line 1", "\"7f3a1020zb40\" is not a hex address"),
        ("19827     7f35c9600110\\n19827     7f35c9800110", "line 1", columns),
        ("   71     7f35c9600110\\n   71     7f35c9600110", "line 2", columns),
        ("pid,addr\\n19827,7f35c9600110", "line 2", columns),
    ] {
        let message = stage.fails(&format!("printf '{lines}\\n' | pagefit plan -"), 1);
        assert!(message.contains(place) && message.contains(cause), "{message}");
    }
}

#[test]
fn an_error_shortens_the_input_that_it_repeats() {
    let (stage, long) = (with_saved_files(), "x".repeat(60_000));
    for (content, command) in [
        (format!(r#"{{"format": "{long}"}}"#), "report profile --summary bad -o page"),
        (format!(r#"{{"version": "{long}"}}"#), "plan bad"),
        (long.clone(), "plan bad"),
        (format!("I  1000,3\n{long}\n"), "sim bad --page-size 4K"),
        (format!("{long} = 1"), "sim --tlb bad --print-geometry"),
        (long.clone(), "plan $(cat bad)"),
    ] {
        std::fs::write(stage.path("bad"), content).unwrap();
        let message = stage.fails(&format!("pagefit {command}"), 1);
        assert!(message.len() < 2500 && message.contains("x…x"), "{command}: {}", message.len());
    }
}

/// In quadratic time, either takes over half a minute.
#[test]
fn many_scattered_misses_and_many_mappings_take_little_time() {
    let (stage, mut random) = (with_saved_files(), Random(1));
    let mut miss = || format!("{:#x}\n", TABLE + (random.below(1 << 28) << 12));
    std::fs::write(stage.path("misses"), (0..300_000).map(|_| miss()).collect::<String>()).unwrap();
    assert_eq!(
        stage.json("ulimit -t 10; pagefit report misses -o page --json")["samples"],
        300_000
    );

    let region = |order: u64| {
        let at = |offset: u64| format!("{:#x}", TABLE + (order << 25) + offset);
        let sample = |i: u64| json!({"address": at(i << 18), "time_us": 0, "kind": "miss"});
        json!({
            "program": "p", "pid": 1, "name": {"kind": "anonymous", "order": order},
            "range": {"start": at(0), "end": at(2 << 20)}, "blocks": [[at(0), 2 << 20]], "huge": 0,
            "samples": Vec::from_iter((0..8).map(sample)),
        })
    };
    let mut profile = stage.json("cat profile");
    profile["regions"] = (0..30_000).map(region).collect();
    std::fs::write(stage.path("many"), profile.to_string()).unwrap();
    let plan = stage.json("ulimit -t 10; pagefit plan many --tlb zen5 --json");
    assert!(plan["expected_coverage"].as_f64() > Some(90.0), "{}", plan["expected_coverage"]);
}

#[test]
fn hints_for_a_terabyte_are_planned_whole_and_hottest_first() {
    let stage = Stage::with(&[]);
    let hint = |i: u64| format!("{:#x}-{:#x}\n", TABLE + (i << 25), TABLE + ((i + 1) << 25));
    let hints: String = (0..1 << 15).rev().map(hint).collect();
    std::fs::write(stage.path("hints"), &hints).unwrap();
    assert!(stage.ok("ulimit -t 10; pagefit plan hints --tlb n1 --format hints").0 == hints);
    let message = stage.fails("echo 0x0-0x7f0000000000 | pagefit plan -", 1);
    assert!(message.contains("over 2 TiB"), "{message}");
}

#[test]
fn a_plan_is_taken_at_its_addresses_only_in_the_process_that_it_was_made_from() {
    let stage = Stage::tunable(&["memory"]);
    stage.ok("pagefit record -o p -- memory planned 32 hot && pagefit plan p -o plan");
    let mut holder = stage.command("exec memory hold");
    let mut child = holder.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let range = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    // As in another container: the same program and pid, with a mapping in a recorded place.
    let (mut plan, (start, end)) = (stage.json("cat plan"), range.split_once('-').unwrap());
    let mut twin: Value = plan["regions"][0].clone();
    (twin["pid"], twin["name"]) = (child.id().into(), json!({"kind": "heap"}));
    twin["range"] = json!({"start": start, "end": end});
    plan["regions"].as_array_mut().unwrap().push(twin);
    std::fs::write(stage.path("twin"), plan.to_string()).unwrap();
    let apply = |plan: &str| {
        stage.json(&format!(
            "pagefit apply --pause-threads --stall-limit 250ms {plan} --pid {} --json",
            child.id()
        ))
    };
    // With no instance to go by, it is taken at its addresses, where this process has nothing.
    stage.ok(r#"sed 's/"instance":"[^"]*",//g' twin >nameless"#);
    assert_eq!(apply("nameless")["huge"], 0);
    assert_eq!(apply("twin")["huge"], 64 << 20);
    assert!(child.wait().unwrap().success());
}
