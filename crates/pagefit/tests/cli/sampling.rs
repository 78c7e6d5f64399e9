//! The timer sampler against programs whose hot ranges are known.

use crate::support::{Stage, require_a_real_core};
use pagefit_import::text::{Content, read};
use pagefit_types::histogram::Histogram;
use pagefit_types::profile::Profile;
use pagefit_types::{Bytes, Range};

/// Records a program that names its hot ranges. Returns its misses, and those ranges.
fn record(stage: &Stage, filter: &str, command: &str) -> (Histogram, Vec<Range>) {
    stage.ok(&format!(
        "PATTERN_RANGES=hot {filter} pagefit record --pause-threads -o profile -- {command}"
    ));
    let file = |name: &str| std::fs::read(stage.path(name)).unwrap();
    let Content::Hints(hot) = read(&file("hot")[..]).unwrap().content else { panic!() };
    let profile = Profile::from_json(&file("profile")).unwrap();
    assert!(profile.miss_count() > 100, "{command}: {} misses", profile.miss_count());
    (profile.histogram(), hot)
}

const SAMPLERS: [&str; 2] = ["", "deny perf_event_open errno"];

#[test]
fn misses_fall_on_random_reads_and_pointer_chasing_but_not_on_sweeps() {
    require_a_real_core();
    let stage = Stage::tunable(&["pattern", "deny"]);
    for filter in SAMPLERS {
        // The shell makes the program a child.
        for command in ["pattern stream 512 60", "sh -c 'pattern chase 512 15; true'"] {
            let (misses, hot) = record(&stage, filter, command);
            let share = misses.within(hot[0]) as f64 / misses.total() as f64;
            eprintln!("{filter} {command}: {share:.3}");
            assert!(share >= 0.9, "{filter} {command}: {share}");
        }
    }
}

#[test]
fn the_most_sampled_blocks_are_the_hot_ones() {
    require_a_real_core();
    let stage = Stage::tunable(&["pattern", "deny"]);
    for filter in SAMPLERS {
        let (misses, hot) = record(&stage, filter, "pattern skewed 256 150");
        let mut blocks: Vec<_> = misses.blocks(Bytes::mib(2)).collect();
        blocks.sort_by_key(|block| std::cmp::Reverse(block.1));
        let right =
            blocks.iter().take(hot.len()).filter(|b| hot.iter().any(|r| r.contains(b.0))).count();
        eprintln!("{filter}: {right} of {}", hot.len());
        assert!(right * 10 >= hot.len() * 9, "{filter}: {right} of {}", hot.len());
    }
}

#[test]
fn record_changes_nothing_and_tells_a_gain_from_none() {
    let stage = Stage::tunable(&["memory", "obstacles", "pattern"]);
    assert_eq!(stage.json("pagefit record --json -o p -- memory untouched")["would_help"], true);
    for command in [
        "true",
        "obstacles opt-out",
        "sh -c 'pattern uniform 2 300 >/dev/null'",
        "sh -c 'pattern sparse 512 60 >/dev/null'",
    ] {
        assert_eq!(
            stage.json(&format!("pagefit record --json -o p -- {command}"))["would_help"],
            false,
            "{command}"
        );
    }
}

/// The verdict on a scenario of `misses`.
fn verdict_on(scenario: &str) -> serde_json::Value {
    let stage = Stage::paced(&["misses"]);
    stage.require_perf();
    stage.json(&format!("pagefit record --source timer --json -o p -- misses {scenario}"))
}

#[test]
fn misses_are_seen_in_brief_threads_and_in_a_crowd() {
    require_a_real_core();
    for scenario in ["requests 30000", "crowd 128"] {
        let verdict = verdict_on(scenario);
        let is_seen = verdict["stalled"].as_f64() > Some(40.0);
        assert!(is_seen && verdict["finding"] == "gain", "{scenario}: {verdict}");
    }
}

#[test]
fn a_load_whose_address_is_lost_gives_no_verdict_and_is_tuned_all_the_same() {
    require_a_real_core();
    let verdict = verdict_on("overwritten");
    assert!(
        verdict["unknown"].as_f64() > Some(40.0) && verdict["finding"] != "no-gain",
        "{verdict}"
    );
    Stage::tunable(&["misses"]).ok("pagefit run -- misses overwritten waits");
}

#[test]
fn threads_that_are_too_brief_to_sample_are_not_taken_for_no_gain() {
    let verdict = verdict_on("requests 500");
    let seen_or_not = verdict["stalled"].as_f64().unwrap() + verdict["unknown"].as_f64().unwrap();
    assert!(seen_or_not > 15.0 && verdict["finding"] != "no-gain", "{verdict}");
}

#[test]
fn misses_in_a_mapped_file_are_named_as_such() {
    let stage = Stage::tunable(&["misses"]);
    let verdict = stage.json("pagefit record --json -o p -- misses file table");
    assert!(verdict["reason"].as_str().unwrap().contains("file"), "{verdict}");
    stage.says("pagefit plan p", "where no large page can go");
}

#[test]
fn record_counts_the_faults_that_filling_ahead_avoids() {
    let stage = Stage::paced(&["memory"]);
    let dense = stage.json("pagefit record --json -o p -- memory fresh-dense");
    assert_eq!(dense["would_help"], true, "{dense}");
    assert!(dense["reason"].as_str().unwrap().contains("page faults"), "{dense}");
    let sparse = stage.json("pagefit record --json -o p -- memory fresh-sparse");
    // Both fill 10 MiB densely at the start, to be noticed.
    let faulting = |verdict: &serde_json::Value| verdict["faulting"].as_f64().unwrap();
    assert!(
        sparse["would_help"] == false && faulting(&sparse) * 8.0 < faulting(&dense),
        "{sparse}"
    );
}

#[test]
fn a_plans_claim_holds_on_a_separate_run() {
    require_a_real_core();
    let stage = Stage::tunable(&["pattern"]);
    for shape in ["uniform", "hot-sparse"] {
        stage.ok(&format!("for p in a b; do pagefit record -o $p -- pattern {shape} 512 60; done"));
        let plan = stage.json("pagefit plan a --check b --json");
        let (claimed, seen) = (
            plan["expected_coverage"].as_f64().unwrap(),
            plan["checked_coverage"].as_f64().unwrap(),
        );
        assert!(
            claimed > 90.0 && (claimed - seen).abs() <= 5.0,
            "{shape}: claimed {claimed}, saw {seen}"
        );
    }
}

#[test]
fn records_json_stands_alone_and_a_failed_command_replaces_no_profile() {
    let stage = Stage::with(&[]);
    stage.require_perf();
    let record = "pagefit record --json -o profile --";
    stage.json(&format!("{record} echo noise 2>errors"));
    assert!(stage.ok("cat errors; cp profile kept").0.contains("noise"));
    assert!(stage.fails(&format!("{record} false"), 1).contains("status 1"));
    stage.ok("cmp profile kept");
}
