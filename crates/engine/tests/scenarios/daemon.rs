//! Services that share budgets.

use crate::host::*;
use crate::machine::*;
use crate::tuning::with_budget;
use pagefit_engine::*;
use pagefit_types::Bytes;
use pagefit_types::plan::Plan;

/// Each service has one process of 128 MiB, which stalls so much.
fn machine(scheduling: Scheduling, stalls: &[f64]) -> Host {
    let mut host = Host::new(1);
    host.send(Event::Reconfigured(scheduling));
    for (service, &stall) in (0..).zip(stalls) {
        host.spawn(service as Pid, service).age = secs(600);
        host.map(service as Pid, 64, FULL, stall);
        host.add(service, daemon());
    }
    host
}

fn huge(host: &Host) -> Vec<usize> {
    host.regions.iter().map(Region::huge).collect()
}

fn released(host: &Host) -> Vec<(u32, Departure)> {
    let release = |action: &Action| {
        if let Action::Release { service, why } = *action { Some((service.0, why)) } else { None }
    };
    host.notices.iter().filter_map(release).collect()
}

fn saved(host: &Host) -> Vec<Plan> {
    let plan = |action: &Action| {
        if let Action::SavePlan { plan, .. } = action { Some(*plan.clone()) } else { None }
    };
    host.notices.iter().filter_map(plan).collect()
}

#[test]
fn the_budget_goes_to_the_greater_gain_moves_with_it_and_is_never_exceeded() {
    let mut host = machine(scheduling(Bytes::mib(96)), &[0.02, 0.6]);
    host.run(secs(120));
    assert_eq!(huge(&host), [0, 48]);
    (host.regions[0].heat[0].1, host.regions[1].heat[0].1) = (0.6, 0.02);
    host.run(secs(180));
    assert_eq!((huge(&host), host.peak.huge), (vec![48, 0], Bytes::mib(96)));
}

#[test]
fn equals_keep_what_they_have_and_so_does_a_service_in_a_lull() {
    let mut host = machine(scheduling(Bytes::mib(128)), &[0.4, 0.4]);
    host.run(secs(60));
    let before = huge(&host);
    for load in [0.0, 1.0].repeat(30) {
        host.process(0).load = load;
        host.run(secs(if load > 0.0 { 50 } else { 10 }));
    }
    assert_eq!((before.iter().sum::<usize>(), huge(&host)), (64, before.clone()));
    assert!(!host.changes().any(|change| matches!(change, Change::Split(_))));
}

/// B3.
#[test]
fn a_change_of_load_is_not_taken_for_an_effect() {
    for (after, stall) in [(1, 0.9), (3, 0.9), (8, 0.9), (3, 0.05)] {
        let mut host = machine(scheduling(Bytes::MAX), &[0.25]);
        host.run(secs(after));
        host.regions[0].heat[0].1 = stall;
        host.run(secs(300));
        assert_eq!((huge(&host), released(&host)), (vec![64], vec![]));
        let gain = host.status(0).gain / stall;
        assert!((0.15..0.7).contains(&gain), "{gain}");
    }
}

#[test]
fn a_service_that_huge_pages_do_not_help_gives_them_back() {
    let mut host = machine(scheduling(Bytes::MAX), &[0.6]);
    host.removed = 0.0;
    host.run(secs(300));
    let (gain, left) =
        (host.engine.status(ServiceId(0)).map(|status| status.gain), released(&host));
    assert!(
        left == [(0, Departure::NoBetter)] && huge(&host) == [0]
            || gain.is_some_and(|gain| gain < 0.1),
        "{gain:?}"
    );

    // Here the blocks that are held back stall least.
    let mut host = machine(scheduling(Bytes::MAX), &[0.1]);
    for _ in 0..600 {
        let huge = (0..64).filter(|&i| host.regions[0].blocks[i].huge).map(|i| (i..i + 1, 0.01));
        host.regions[0].heat = huge.chain([(0..64, 0.1)]).collect();
        host.run(ms(100));
    }
    assert_eq!((huge(&host), released(&host)), (vec![0], vec![(0, Departure::NoBetter)]));
    assert!(
        host.notices.iter().any(|n| matches!(
            n,
            Action::Withdraw { why: Departure::NoBetter, huge: Bytes(1..), .. }
        ))
    );
    assert!(host.process(0).journal.is_empty());
}

#[test]
fn a_service_with_nothing_to_gain_or_no_samples_is_let_go_after_its_probation() {
    for (has_sampler, why) in [(true, Departure::NothingToGain), (false, Departure::Obstructed)] {
        let mut host = machine(scheduling(Bytes::MAX), &[0.0]);
        host.has_sampler = has_sampler;
        host.run(secs(29));
        assert_eq!((released(&host), host.status(0).obstacle.is_some()), (vec![], !has_sampler));
        host.run(secs(7));
        assert_eq!((released(&host), host.changes().count()), (vec![(0, why)], 0));
    }
}

#[test]
fn the_services_that_gain_least_make_way_and_one_that_is_observed_goes_first() {
    let mut host = machine(Scheduling { services: 2, ..scheduling(Bytes::MAX) }, &[0.3, 0.1, 0.6]);
    host.spawn(3, 3);
    host.map(3, 64, FULL, 0.9);
    host.add(3, Settings { goal: Goal::Observe, ..daemon() });
    host.run(secs(25));
    let Status { gain, unmet_gain, is_leaving, .. } = host.status(3);
    assert!(gain == 0.0 && (0.2..0.31).contains(&unmet_gain) && !is_leaving, "{unmet_gain}");
    host.run(secs(60));
    assert_eq!(
        (huge(&host), released(&host)),
        (vec![64, 0, 64, 0], vec![(3, Departure::Displaced), (1, Departure::Displaced)])
    );
}

#[test]
fn what_has_gone_cold_is_taken_back() {
    let mut host = machine(scheduling(Bytes::MAX), &[0.5]);
    let limits = Limits { cold_after: Some(secs(100)), ..daemon().limits };
    host.send(Event::Limited { service: ServiceId(0), limits });
    host.run(secs(200));
    host.regions[0].heat[0].0 = 0..32;
    host.run(secs(90));
    assert_eq!(huge(&host), [64]);
    host.run(secs(300));
    assert_eq!((huge(&host), host.regions[0].blocks[63].collapses), (vec![32], 1));
}

#[test]
fn under_pressure_nothing_is_taken_and_what_was_added_is_given_back() {
    let mut host = machine(scheduling(Bytes::MAX), &[0.3]);
    let gappy = host.map(0, 8, 480, 0.2);
    host.run(secs(60));
    let limits = Limits { is_pressed: true, ..daemon().limits };
    host.send(Event::Limited { service: ServiceId(0), limits });
    assert_eq!(host.regions[gappy].huge(), 8);
    host.map(0, 8, FULL, 0.3);
    host.run(secs(60));
    assert_eq!(huge(&host), [64, 0, 0]);
    host.send(Event::Limited { service: ServiceId(0), limits: daemon().limits });
    host.run(secs(20));
    assert_eq!(huge(&host), [64, 8, 8]);
}

#[test]
fn a_deselected_service_gives_back_what_it_can_and_is_let_go_in_the_end() {
    for is_forked in [false, true] {
        let mut host = machine(scheduling(Bytes::MAX), &[0.5]);
        host.run(secs(60));
        host.restart();
        host.regions[0].is_forked = is_forked;
        host.send(Event::Reconfigured(scheduling(Bytes::MAX)));
        host.add(
            0,
            Settings { limits: Limits { is_selected: false, ..daemon().limits }, ..daemon() },
        );
        host.run(secs(290));
        assert_eq!(
            (huge(&host), released(&host).len()),
            (vec![if is_forked { 64 } else { 0 }], usize::from(!is_forked))
        );
        host.run(secs(30));
        assert_eq!(released(&host), [(0, Departure::Deselected)]);
    }
}

#[test]
fn a_hung_service_holds_up_no_other() {
    let mut host = machine(scheduling(Bytes::MAX), &[0.5, 0.5]);
    host.run(ms(500));
    host.hung = Some(ServiceId(0));
    let before = huge(&host)[0];
    host.run(secs(30));
    assert_eq!(huge(&host), [before, 64]);
}

#[test]
fn a_restarted_service_gets_its_huge_pages_from_its_plan_and_then_goes_by_samples() {
    let mut host = machine(scheduling(Bytes::MAX), &[0.5]);
    host.regions[0].heat[0].0 = 0..32;
    host.run(secs(60));
    let count = saved(&host).len();
    host.run(secs(60));
    assert_eq!(saved(&host).len(), count);
    host.send(Event::PlanLost(ServiceId(0)));
    host.run(secs(5));
    let plan = saved(&host).pop().unwrap();
    assert_eq!(
        (saved(&host).len(), plan.bytes, &plan.regions[0].hot),
        (count + 1, Bytes::mib(64), &vec![host.regions[0].span(0..32)])
    );

    let mut host = machine(scheduling(Bytes::MAX), &[]);
    host.map(7, 64, 0, 0.0);
    host.regions[0].fill = Some(Fill { pages_per_second: 50_000.0, ..Fill::new(secs(0)) });
    host.add(
        0,
        with_budget(
            Bytes::mib(16),
            Settings { start: Start::Restarted, plan: Some(plan), ..daemon() },
        ),
    );
    host.run(secs(1));
    assert_eq!((huge(&host), host.regions[0].huge_in(0..32)), (vec![32], 32));
    assert!(host.changes().filter(|change| matches!(change, Change::Prefault { .. })).count() > 16);
    let polls = |host: &mut Host, time| {
        host.log.clear();
        host.run(time);
        host.log.iter().filter(|(_, action)| matches!(action, Action::Poll { .. })).count()
    };
    assert!(
        polls(&mut host, secs(9)) > 300
            && polls(&mut host, secs(1)) > 10
            && polls(&mut host, secs(9)) < 30
    );
}

#[test]
fn a_service_of_64_gib_is_tuned_at_once_and_gives_back_at_once() {
    let mut host = machine(scheduling(Bytes::MAX), &[]);
    (host.is_logging, host.collapse_time) = (false, ms(1) / 10);
    host.map(0, 32_768, FULL, 0.0);
    (host.regions[0].heat, host.process(0).age) = (vec![(0..16_384, 0.3)], secs(600));
    host.add(0, daemon());
    host.run(secs(60));
    assert!(
        huge(&host)[0] > 500 && host.regions[0].huge_in(16_384..32_768) == 0,
        "{:?}",
        huge(&host)
    );
    host.run(secs(120));
    assert_eq!(huge(&host), [16_384]);
    host.send(Event::Limited {
        service: ServiceId(0),
        limits: Limits { is_selected: false, ..daemon().limits },
    });
    host.run(secs(7));
    assert!(huge(&host)[0] < 16_300);
    host.run(secs(60));
    assert_eq!((huge(&host), released(&host)), (vec![0], vec![(0, Departure::Deselected)]));
}

#[test]
fn a_service_gets_hints_and_leaves_with_none() {
    let mut host = Host::new(1);
    host.abilities.hints = true;
    host.send(Event::Reconfigured(scheduling(Bytes::MAX)));
    host.spawn(1, 0).age = secs(600);
    host.map(1, 64, FULL, 0.5);
    host.add(0, daemon());
    host.run(secs(60));
    assert!(host.processes[&1].hints.iter().any(|hint| hint.size > PAGES.huge));
    let limits = Limits { is_selected: false, ..daemon().limits };
    host.send(Event::Limited { service: ServiceId(0), limits });
    for _ in 0..600 {
        host.run(ms(50));
        host.promote(1);
    }
    assert_eq!((huge(&host), released(&host)), (vec![0], vec![(0, Departure::Deselected)]));
    assert_eq!(host.processes[&1].hints, []);
}
