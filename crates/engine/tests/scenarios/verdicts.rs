//! What `record` and `top` say of a profile.

use crate::host::*;
use crate::machine::*;
use pagefit_engine::verdict::{Finding, Verdict, judge};
use pagefit_engine::{Goal, Settings};
use pagefit_planner::Request;
use pagefit_types::memory::SkipReason;
use pagefit_types::profile::{Calibration, Kind, Profile};
use pagefit_types::{Bytes, Tlb};

/// Of a mapping of 256 MiB, in which these blocks stall so much.
fn recorded(heat: &[(std::ops::Range<usize>, f64)]) -> Profile {
    let mut host = Host::new(1);
    host.map(1, 128, FULL, 0.0);
    host.regions[0].heat = heat.to_vec();
    host.add(0, Settings { goal: Goal::Record, ..run() });
    host.run(secs(4));
    let report = host.finish(0);
    let (cpu_seconds, peak_resident) = (report.processes[0].cpu_seconds, report.peak_resident);
    let regions = report.regions;
    Profile { cpu_seconds, peak_resident, regions, ..Profile::new("timer", PAGES) }
}

fn verdict(profile: &Profile) -> Verdict {
    judge(profile, &Request::for_tlb(Tlb::preset("zen3").unwrap()))
}

fn says(profile: &Profile, finding: Finding, words: &str) {
    let verdict = verdict(profile);
    assert!(verdict.finding == finding && verdict.reason.contains(words), "{verdict:?}");
    assert_eq!(verdict.would_help, finding == Finding::Gain);
}

/// B11.
#[test]
fn the_gain_is_the_stall_times_what_this_machines_huge_pages_remove() {
    for removed in [0.1, 0.5] {
        let calibration =
            Some(Calibration { removed: vec![(Bytes::mib(32), removed)], collapse: 1e-9 });
        let verdict = verdict(&Profile { calibration, ..recorded(&[(0..128, 0.6)]) });
        assert!(
            (verdict.stalled - 60.0).abs() < 2.0
                && (verdict.gain / 60.0 / removed - 1.0).abs() < 0.1,
            "{verdict:?}"
        );
        assert_eq!((verdict.finding, verdict.resident), (Finding::Gain, Bytes::mib(256)));
    }
}

/// B11.
#[test]
fn stalls_in_a_part_that_fits_the_tlb_bring_no_gain() {
    let verdict = verdict(&recorded(&[(0..1, 0.6), (0..128, 0.2)]));
    assert!(verdict.stalled > 75.0 && (5.0..9.0).contains(&verdict.gain), "{verdict:?}");
    says(&recorded(&[(0..2, 0.6)]), Finding::NoGain, "is under 8 MiB");
}

#[test]
fn a_run_that_is_too_short_to_repay_its_huge_pages_gains_nothing() {
    for (collapse, gain) in [(1.6, 10.0), (6.4, 0.0)] {
        let calibration = Some(Calibration { collapse, ..Calibration::default() });
        let verdict = verdict(&Profile {
            calibration,
            fault_seconds: Some(0.0),
            ..recorded(&[(0..128, 0.6)])
        });
        assert!(
            (verdict.gain - gain).abs() < 1.5
                && verdict.reason.contains("longer run") == (gain == 0.0),
            "{verdict:?}"
        );
    }
}

/// B17 and B18.
#[test]
fn each_lack_of_a_gain_has_its_true_cause() {
    let hot = recorded(&[(0..128, 0.6)]);
    let with = |change: fn(&mut Profile)| {
        let mut profile = hot.clone();
        change(&mut profile);
        profile
    };
    says(&recorded(&[(0..128, 0.05)]), Finding::NoGain, "only 5% of the time");
    says(&with(|p| p.regions.clear()), Finding::NoGain, "too little of its memory");
    says(&with(|p| p.cpu_seconds = 0.04), Finding::Idle, "idle");
    // Older and imported samples do not say whether their page was huge.
    for huge in [Some(true), None] {
        let mut profile = with(|p| p.regions[0].huge = Bytes::mib(256));
        profile.regions[0].samples.iter_mut().for_each(|sample| sample.huge = huge);
        says(&profile, Finding::NoGain, "in huge pages already");
    }
    says(
        &with(|p| p.regions[0].barred = Some(SkipReason::Misaligned)),
        Finding::NeedsFix,
        "might save 2",
    );
    says(
        &with(|p| p.regions[0].barred = Some(SkipReason::Written)),
        Finding::NeedsFix,
        "the file was written",
    );
    says(
        &with(|p| p.regions[0].blocks.iter_mut().for_each(|b| b.1 = Bytes::kib(64))),
        Finding::NoGain,
        "budgets cover too little",
    );
    let by_access = with(|p| {
        p.basis = Kind::Access;
        p.regions[0].samples.iter_mut().for_each(|sample| sample.kind = Kind::Access);
    });
    says(&by_access, Finding::Gain, "cannot tell how much time");
}

/// B15.
#[test]
fn time_that_no_sample_stands_for_is_unknown_and_faults_count_too() {
    let cold = recorded(&[(0..128, 0.02)]);
    says(&Profile { unknown_seconds: 2.0, ..cold.clone() }, Finding::Unknown, "another 50%");
    says(&Profile { unknown_seconds: 0.4, ..cold.clone() }, Finding::NoGain, "only 2%");
    let faulting = Profile { fault_seconds: Some(1.6), ..cold };
    says(&faulting, Finding::Gain, "sparing it page faults");
    assert!((20.0..21.5).contains(&verdict(&faulting).gain));
}
