//! Huge pages for code.

use crate::host::*;
use crate::machine::*;
use crate::plans::{apply, plan};
use crate::tuning::{capped, with_budget};
use pagefit_engine::*;
use pagefit_types::Bytes;
use pagefit_types::code::{CodePlan, CodeSkipReason, PlannedCode};
use pagefit_types::profile::Calibration;

/// Two hot regions, one that is too little used, and one that hardly runs.
fn program() -> Host {
    let mut host = Host::new(1);
    host.map(1, 32, FULL, 0.5);
    host.process(1).text = Text {
        regions: vec![(24, 0.3), (32, 0.5), (7, 0.2), (32, 0.0)],
        follows: true,
        ..Text::default()
    };
    host
}

fn tuned(mut host: Host, settings: Settings) -> (Text, Option<CodeReport>) {
    host.add(0, Settings { code: Some("8".parse().unwrap()), ..settings });
    host.run(secs(10));
    let report = host.finish(0).processes.remove(0).code;
    (host.process(1).text.clone(), report)
}

fn reasons(report: &Option<CodeReport>) -> Vec<CodeSkipReason> {
    report.iter().flat_map(|report| &report.left_small).map(|part| part.reason).collect()
}

#[test]
fn code_is_left_alone_unless_it_is_asked_for() {
    let mut host = program();
    host.add(0, run());
    host.run(secs(5));
    assert!(host.process(1).text.cached.is_empty() && host.finish(0).processes[0].code.is_none());
}

#[test]
fn hot_regions_at_the_threshold_are_collapsed_and_mapped_whole() {
    for follows in [true, false] {
        let mut host = program();
        host.process(1).text.follows = follows;
        let (text, report) = tuned(host, run());
        assert_eq!((text.cached, text.mapped.len()), ([0, 1].into(), if follows { 0 } else { 2 }));
        assert_eq!(reasons(&report), [CodeSkipReason::Threshold]);
        let CodeReport { huge, collapsed, added, samples, samples_on_huge, left_small } =
            report.unwrap();
        assert_eq!((huge, collapsed, added), (Bytes::mib(4), Bytes::mib(4), Bytes::kib(512)));
        assert_eq!(
            (samples_on_huge + left_small[0].samples, left_small[0].path.as_deref()),
            (samples, Some("/bin/program"))
        );
    }
}

#[test]
fn a_region_that_runs_too_seldom_to_repay_its_copy_stays_small() {
    let mut host = program();
    host.process(1).text.regions[3].1 = 0.01;
    host.process(1).text.regions[1].1 = 0.4;
    host.collapse_time = ms(30);
    host.engine = Engine::new(Calibration { collapse: 15.0, ..Calibration::default() });
    let (text, report) = tuned(host, run());
    assert_eq!(text.cached, [0, 1].into());
    assert!(reasons(&report).contains(&CodeSkipReason::Cold));
}

#[test]
fn code_shares_the_budgets_with_data_and_comes_first() {
    let (text, report) = tuned(program(), with_budget(Bytes::kib(256), run()));
    assert_eq!(
        (text.cached, reasons(&report)),
        ([1].into(), vec![CodeSkipReason::Budget, CodeSkipReason::Threshold])
    );
    let (text, report) = tuned(program(), capped(2, run()));
    assert!(text.cached.len() == 1 && reasons(&report).contains(&CodeSkipReason::HugeBudget));
}

#[test]
fn a_region_that_the_kernel_refuses_is_given_up() {
    let mut host = program();
    host.process(1).text.is_refused = true;
    host.add(0, Settings { code: Some("8".parse().unwrap()), ..run() });
    host.run(secs(600));
    assert!((8..16).contains(
        &host.changes().filter(|change| matches!(change, Change::CollapseFile { .. })).count()
    ));
    assert_eq!(reasons(&host.finish(0).processes[0].code)[0], CodeSkipReason::Unsupported);
}

#[test]
fn a_plans_regions_need_no_samples_in_a_file_of_the_same_size() {
    for (mapped, cached) in [(8, vec![2]), (10, vec![])] {
        let region = PlannedCode {
            path: "/usr/program".into(),
            mapped: Bytes::mib(mapped),
            offset: Bytes::mib(4),
            clusters: 9,
            samples: 9,
        };
        let code =
            Some(CodePlan { threshold: "8".parse().unwrap(), samples: 9, regions: vec![region] });
        let (mut host, plan) = (program(), pagefit_types::plan::Plan { code, ..plan(&[4], &[]) });
        host.has_sampler = false;
        host.add(
            0,
            with_budget(
                Bytes::mib(2),
                Settings {
                    code: Some("8".parse().unwrap()),
                    plan: Some(plan),
                    ..apply(Vec::new())
                },
            ),
        );
        host.run(secs(1));
        let report = host.engine.take_report(ServiceId(0)).unwrap().processes.remove(0);
        assert_eq!(
            (report.has_planned_code, Vec::from_iter(host.process(1).text.cached.clone())),
            (mapped == 8, cached)
        );
    }
}
