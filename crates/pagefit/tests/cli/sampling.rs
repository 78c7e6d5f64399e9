//! The timer sampler against programs whose hot ranges are known.

use crate::support::{Stage, tunable};
use pagefit_core::Range;
use pagefit_core::profile::Profile;
use pagefit_sample::text::{Content, read};

/// The share of the misses that fell in the ranges that the program calls hot.
fn precision(stage: &Stage, filter: &str, command: &str) -> f64 {
    stage.ok(&format!("PATTERN_RANGES=hot {filter} pagefit record -o profile -- {command}"));
    let Content::Hints(hot) = read(&std::fs::read(stage.path("hot")).unwrap()[..]).unwrap().content
    else {
        panic!()
    };
    let profile = Profile::from_json(&std::fs::read(stage.path("profile")).unwrap()).unwrap();
    assert!(profile.miss_count() > 100, "{command}: {} misses", profile.miss_count());
    let misses = profile.regions.iter().flat_map(|region| region.misses(profile.pages.huge));
    misses.filter(|&at| hot.iter().any(|range: &Range| range.contains(at))).count() as f64
        / profile.miss_count() as f64
}

#[test]
fn misses_fall_on_the_hot_ranges_by_perf_and_by_ptrace() {
    let stage = tunable!("pattern", "deny");
    for filter in ["", "deny perf_event_open errno"] {
        // A twentieth of the skewed reads are cold. The shell makes the program a child.
        for (command, least) in [
            ("pattern stream 512 60", 0.9),
            ("sh -c 'pattern chase 512 15; true'", 0.9),
            ("pattern skewed 512 60", 0.85),
        ] {
            let share = precision(&stage, filter, command);
            eprintln!("{filter} {command}: {share:.3}");
            assert!(share >= least, "{filter} {command}: {share}");
        }
    }
}

#[test]
fn record_changes_nothing_and_tells_a_gain_from_none() {
    let stage = tunable!("memory", "pattern");
    assert_eq!(stage.json("pagefit record --json -o p -- memory untouched")["would_help"], true);
    for command in [
        "true",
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

#[test]
fn a_plans_claim_holds_on_a_separate_run() {
    let stage = tunable!("pattern");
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
