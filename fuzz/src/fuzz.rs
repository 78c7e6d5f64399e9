//! Feeds the parser that `PARSER` names, and then uses what it read.
#![no_main]

use pagefit_elf::{Aligned, Elf, Padding};
use pagefit_engine::verdict;
use pagefit_import::{perf_data, spe, text};
use pagefit_linux::{maps, pmu, process::Stat};
use pagefit_planner::{self as planner, Request};
use pagefit_sample::decode;
use pagefit_types::plan::Plan;
use pagefit_types::profile::Profile;
use pagefit_types::{Bytes, PageSizes, Tlb, journal};
use std::io::Cursor;
use std::sync::LazyLock;

static PARSER: LazyLock<String> = LazyLock::new(|| std::env::var("PARSER").unwrap());

/// Whatever is read must give a profile and a plan that can be saved and read again.
fn plan(profile: &Profile) {
    let request = Request::for_tlb(Tlb::GENERIC);
    Profile::from_json(&serde_json::to_vec(profile).unwrap()).unwrap();
    Plan::from_json(&serde_json::to_vec(&planner::plan_profile(profile, &request)).unwrap())
        .unwrap();
    verdict::judge(profile, &request);
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let text = || String::from_utf8_lossy(bytes);
    match PARSER.as_str() {
        "perf" => perf_data::read(bytes, None).iter().for_each(|read| plan(&read.profile)),
        "spe" => _ = spe::Decoder::default().feed(bytes, drop),
        "text" => {
            _ = pagefit_sim::PageMap::read(bytes);
            _ = pagefit_sim::Geometry::from_toml(&text());
            _ = pagefit_sim::read_trace(bytes, drop);
            if let Ok(text::Import { content: text::Content::Samples(counts), .. }) =
                text::read(bytes)
            {
                planner::plan_addresses(&counts, &Request::for_tlb(Tlb::GENERIC));
            }
        }
        "stored" => {
            Profile::from_json(bytes).iter().for_each(plan);
            _ = Plan::from_json(bytes);
            if let Ok(entries) = journal::parse(&text()) {
                assert_eq!(journal::parse(&journal::write(&entries)), Ok(entries));
            }
        }
        "kernel" => {
            maps::tunable(
                &maps::parse(bytes).unwrap(),
                Bytes::mib(2),
                maps::Mapping::is_stack_above,
            );
            Stat::parse(&text());
            pmu::deposit(&text(), 0x22, &mut [0; 3]);
        }
        "code" => {
            let (before, after) = bytes.split_at(bytes.len().saturating_sub(15).min(64));
            for site in [decode::x86::site, decode::arm64::site] {
                let site = site(before, after, 0x40_0000);
                site.before.iter().chain(&site.at).for_each(|at| _ = at.evaluate(&[!0; 32], &Some));
            }
        }
        "elf" => {
            let pages = PageSizes { base: Bytes::kib(4), huge: Bytes::kib(64) };
            let Ok(elf) = Elf::read(Cursor::new(bytes)) else { return };
            elf.text(pages);
            let small = |copy: &Aligned| copy.added < Bytes::mib(1);
            if let Some(aligned) = elf.aligned(pages, Padding::ReadOnlyData).ok().filter(small) {
                let mut copy = Vec::new();
                aligned.write(bytes, &mut copy).unwrap();
                assert_eq!(copy.len() as u64, bytes.len() as u64 + aligned.added.0);
            }
        }
        other => panic!("no parser is named {other}"),
    }
});
