//! Random programs, failures and delays, against what must always hold.

use crate::host::*;
use crate::machine::*;
use crate::tuning::{capped, with_budget};
use fastrand::Rng;
use pagefit_engine::*;
use pagefit_types::Bytes;
use pagefit_types::memory::Advice;
use pagefit_types::profile::Calibration;
use proptest::prelude::*;

/// A few processes with a few mappings each, one of which has opted out.
fn random(seed: u64, services: u32) -> (Host, Rng) {
    let (mut host, mut rng) = (Host::new(seed), Rng::with_seed(!seed));
    (host.flakiness, host.delay) =
        ([0.0, 0.0, 0.1][rng.usize(..3)], ms([0, 2, 300][rng.usize(..3)]));
    (host.has_sampler, host.abilities.split_frees) = (rng.u8(..5) > 0, rng.u8(..5) > 0);
    for pid in 0..3 {
        host.spawn(pid, pid as u32 % services).age = secs(rng.u64(..900));
        for _ in 0..3 {
            let index = host.map(
                pid,
                rng.usize(4..48),
                [0, 16, 256, 490, FULL, FULL][rng.usize(..6)],
                rng.f64().powi(2) / 3.0,
            );
            host.regions[index].is_inexact = rng.u8(..6) == 0;
        }
    }
    host.regions[0].advice = Some(Advice::Small);
    (host, rng)
}

fn mutate(host: &mut Host, rng: &mut Rng) {
    let (now, region) = (host.now, &mut host.regions[rng.usize(..9)]);
    let start = rng.usize(..region.blocks.len());
    let blocks = start..rng.usize(start..region.blocks.len()) + 1;
    match rng.u8(..7) {
        0 => region.heat = vec![(blocks, rng.f64() / 3.0)],
        1 => region.free(blocks, [0, 100][rng.usize(..2)]),
        2 => blocks.for_each(|block| region.touch(block, rng.u64(1..=FULL), false)),
        3 => region.is_forked = !region.is_forked,
        4 => region.has_lazy_free = !region.has_lazy_free,
        // Nothing ends a counted loop early.
        _ if region.running_loop().is_some() => {}
        _ => {
            region.free(0..region.blocks.len(), 0);
            let (run, gap, writes_zeros, descending) =
                (rng.usize(1..12), rng.usize(..3), rng.bool(), rng.bool());
            region.fill = Some(Fill {
                run,
                gap,
                writes_zeros,
                descending,
                is_counted: rng.bool(),
                pages_per_second: 100_000.0,
                ..Fill::new(now)
            });
        }
    }
}

fn collapses(host: &Host) -> u32 {
    host.regions.iter().flat_map(|region| &region.blocks).map(|block| block.collapses).sum()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, rng_seed: prop::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn run_keeps_its_budgets_and_leaves_alone_what_opted_out(seed: u64, added in 0..24_u64, huge in prop::option::of(0..200_u64)) {
        let (mut host, mut rng) = random(seed, 1);
        let settings = with_budget(Bytes::mib(added), run());
        host.add(0, if let Some(huge) = huge { capped(huge, settings) } else { settings });
        for _ in 0..12 {
            host.run(ms(rng.u64(..700)));
            mutate(&mut host, &mut rng);
        }
        prop_assert!(host.peak.added <= Bytes::mib(added), "{}", host.peak.added);
        prop_assert!(host.peak.huge <= huge.map_or(Bytes::MAX, Bytes::mib), "{}", host.peak.huge);
        prop_assert!(host.regions[0].blocks.iter().all(|block| block.collapses == 0));
    }

    #[test]
    fn shared_budgets_hold_over_restarts_and_undo_restores_everything(seed: u64, added in 0..24_u64, huge in 0..200_u64) {
        let (mut host, mut rng) = random(seed, 3);
        let budgets = Memory { added: Bytes::mib(added), huge: Bytes::mib(huge) };
        for _ in 0..3 {
            host.restart();
            host.send(Event::Reconfigured(Scheduling { budgets, ..scheduling(Bytes::ZERO) }));
            (0..3).for_each(|service| host.add(service, with_budget(Bytes::mib(16), daemon())));
            for _ in 0..4 {
                host.run(ms(rng.u64(..6000)));
                mutate(&mut host, &mut rng);
            }
        }
        // Before Linux 6.12 a split frees nothing, and a later pagefit cannot know what was added.
        prop_assert!(host.peak.added <= budgets.added || !host.abilities.split_frees, "{}", host.peak.added);
        prop_assert!(host.peak.huge <= budgets.huge, "{}", host.peak.huge);
        host.regions.iter_mut().for_each(|region| region.is_forked = false);
        host.undo();
        prop_assert_eq!(host.held().huge, Bytes::ZERO);
    }

    #[test]
    fn under_a_steady_load_nothing_flaps(seed: u64, added in 0..24_u64, huge in 0..200_u64, services in 1..=3_u32) {
        let (mut host, _) = random(seed, services);
        let budgets = Memory { added: Bytes::mib(added), huge: Bytes::mib(huge) };
        host.send(Event::Reconfigured(Scheduling { budgets, ..scheduling(Bytes::ZERO) }));
        (0..services).for_each(|service| host.add(service, with_budget(Bytes::mib(16), daemon())));
        host.run(secs(120));
        let settled = collapses(&host);
        host.run(secs(240));
        prop_assert!(collapses(&host) - settled <= 4, "{settled} and then {}", collapses(&host));
    }

    #[test]
    fn the_saved_events_give_the_same_actions_again(seed: u64) {
        let (mut host, mut rng) = random(seed, 1);
        host.add(0, if rng.bool() { run() } else { attach() });
        for _ in 0..3 {
            host.run(ms(300));
            mutate(&mut host, &mut rng);
        }
        let (mut engine, mut actions) = (Engine::new(Calibration::default()), Vec::new());
        for (now, event) in &host.events {
            engine.handle(*now, serde_json::from_str(&serde_json::to_string(event).unwrap()).unwrap(), &mut actions);
        }
        prop_assert!(actions.iter().eq(host.log.iter().map(|entry| &entry.1)));
    }
}
