//! Mapped data files.

use super::host::*;
use super::machine::*;
use pagefit_engine::*;
use pagefit_types::memory::{Origin, SkipReason};
use pagefit_types::{Budget, Bytes, Percent};

/// A process that waits for a file of 64 blocks, each with so many pages in use.
fn reader(pages: u64, refusal: Option<SkipReason>) -> Host {
    let mut host = Host::new(1);
    let file = host.map(1, 64, pages, 0.5);
    host.regions[file].back_with_a_file(refusal);
    host
}

fn reasons(host: &mut Host) -> Vec<SkipReason> {
    host.finish(0).processes[0].files[0].left_small.keys().copied().collect()
}

#[test]
fn a_hot_file_becomes_huge_and_is_reported_apart_from_the_memory() {
    for settings in [run(), attach(), daemon()] {
        let mut host = reader(FULL, None);
        let (cold, _) = (host.map(1, 64, FULL, 0.0), host.map(1, 8, FULL, 0.0));
        host.regions[cold].back_with_a_file(None);
        host.add(0, settings);
        host.run(secs(30));
        assert_eq!([host.regions[0].huge(), host.regions[cold].huge()], [64, 0]);
        assert!(!host.regions[cold].has_had_a_lead);
        assert_eq!(
            (host.status(0).huge, host.status(0).resident),
            (Bytes::mib(128), Bytes::mib(144))
        );
        let process = host.finish(0).processes.remove(0);
        let files = Vec::from_iter(process.files.iter().map(|file| (file.range, file.huge)));
        assert_eq!(files, [(host.regions[0].range, Bytes::mib(128))]);
        assert_eq!((process.resident, process.huge), (Bytes::mib(16), Bytes::ZERO));
    }
}

#[test]
fn no_budget_adds_to_the_page_cache() {
    let mut host = reader(FULL - 1, None);
    let limits = Limits { budget: Budget::Fixed(Bytes::mib(64)), ..Limits::default() };
    host.add(0, Settings { limits, ..run() });
    host.run(secs(10));
    assert_eq!((host.tries, reasons(&mut host)), (0, vec![SkipReason::Uncached]));
}

#[test]
fn files_wait_until_the_process_has_stopped_reading_from_disk() {
    let mut host = reader(FULL, None);
    host.process(1).reads_from_disk = true;
    host.add(0, run());
    host.run(secs(60));
    assert_eq!(host.tries, 0);
    host.process(1).reads_from_disk = false;
    host.run(secs(10));
    assert_eq!(host.regions[0].huge(), 64);
}

#[test]
fn a_refused_file_is_not_tried_until_the_refusal_ends() {
    let mut host = reader(FULL, Some(SkipReason::Written));
    host.add(0, run());
    host.run(secs(60));
    assert_eq!(host.tries, 0);
    host.regions[0].back_with_a_file(None);
    host.run(secs(10));
    assert_eq!(host.regions[0].huge(), 64);
}

#[test]
fn misses_from_before_a_file_was_read_do_not_make_all_of_it_hot() {
    for refusal in [None, Some(SkipReason::Written)] {
        let mut host = reader(FULL, refusal);
        host.regions[0].heat = vec![(0..32, 0.9)];
        host.add(0, run());
        host.run(secs(5));
        host.regions[0].back_with_a_file(None);
        host.run(secs(30));
        assert_eq!([0..32, 32..64].map(|half| host.regions[0].huge_in(half)), [32, 0]);
    }
}

#[test]
fn a_file_needs_samples_since_its_huge_pages_are_everyones() {
    let mut host = reader(FULL, None);
    let table = host.map(1, 64, FULL, 0.0);
    host.has_sampler = false;
    host.add(0, run());
    host.run(secs(10));
    assert_eq!([host.regions[0].huge(), host.regions[table].huge()], [0, 64]);
}

#[test]
fn a_huge_budget_counts_files_and_is_a_share_of_them_too() {
    let mut host = reader(FULL, None);
    let huge_budget = Some(Budget::Share(Percent::whole(25)));
    host.add(0, Settings { limits: Limits { huge_budget, ..Limits::default() }, ..run() });
    host.run(secs(10));
    assert_eq!(host.regions[0].huge(), 16);
}

#[test]
fn memory_that_takes_a_files_address_is_private_and_the_file_stays_in_the_report() {
    let mut host = reader(FULL, None);
    host.add(0, run());
    host.run(secs(5));
    host.regions[0].origin = Origin::Anonymous;
    host.regions[0].blocks.fill(Block { touched: FULL, resident: FULL, ..Block::default() });
    host.run(secs(10));
    let process = host.finish(0).processes.remove(0);
    assert_eq!([process.huge, process.files[0].huge], [Bytes::mib(128); 2]);
}

#[test]
fn a_refused_file_does_not_raise_the_huge_budget() {
    let mut host = reader(FULL, Some(SkipReason::Unsupported));
    let table = host.map(1, 64, FULL, 0.4);
    let huge_budget = Some(Budget::Share(Percent::whole(25)));
    host.add(0, Settings { limits: Limits { huge_budget, ..Limits::default() }, ..run() });
    host.run(secs(10));
    assert_eq!(host.regions[table].huge(), 16);
    assert_eq!(host.finish(0).processes[0].files[0].barred, Some(SkipReason::Unsupported));
}

#[test]
fn evicted_huge_pages_leave_the_budget() {
    let mut host = reader(FULL, None);
    host.add(0, attach());
    host.run(secs(30));
    host.regions[0].free(0..48, 0);
    host.run(secs(30));
    assert_eq!(host.status(0).held.huge, Bytes::mib(32));
}

#[test]
fn apply_collapses_a_range_of_a_file_without_samples_or_says_why_not() {
    for refusal in [None, Some(SkipReason::MayLoseWrites)] {
        let mut host = reader(FULL, refusal);
        host.has_sampler = false;
        host.add(0, crate::plans::apply(vec![host.regions[0].span(0..8)]));
        host.run(secs(5));
        let planned = host.engine.take_report(ServiceId(0)).unwrap().processes.remove(0).planned;
        let size = refusal.map_or(planned.huge, |reason| planned.left_small[&reason]);
        assert_eq!(size, Bytes::mib(16));
    }
}
