//! The exact planner beside the paper's greedy algorithm: bytes chosen, and time from addresses.

use pagefit_planner::{cover, greedy};
use pagefit_types::histogram::Histogram;
use pagefit_types::plan::Translation;
use pagefit_types::{Address, Bytes, Percent, Tlb};
use std::time::Instant;

/// Maps two numbers from 0 to 1 to an offset in GiB.
type Shape = fn(f64, f64) -> f64;
type Planner = fn(&Histogram, &[Bytes], usize, u64) -> Vec<Translation>;

const SHAPES: [(&str, Shape); 4] = [
    ("even, 2 GiB", |a, _| 2.0 * a),
    ("even, 32 GiB", |a, _| 32.0 * a),
    ("power law, 32 GiB", |a, _| 32.0 * a.powi(8)),
    ("600 tables", |a, b| {
        (600.0 * a * a).floor() * 0.037 + b * 0.02 / (1.0 + 600.0 * a * a).floor().sqrt()
    }),
];

fn main() {
    let tlb = Tlb::preset("neoverse-n1").unwrap();
    let coverage: Percent = "99".parse().unwrap();
    let mut state = 1_u64;
    let mut random = || {
        state =
            state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (state >> 11) as f64 / (1_u64 << 53) as f64
    };
    println!("| samples | shape | greedy | pagefit | bytes | greedy's time | pagefit's time |");
    println!("| --- | --- | --- | --- | --- | --- | --- |");
    for millions in [1, 10] {
        for (name, shape) in SHAPES {
            let offsets =
                (0..millions * 1_000_000).map(|_| shape(random(), random()) * f64::from(1 << 30));
            let addresses: Vec<Address> =
                offsets.map(|at| Address((1 << 40) + at as u64)).collect();
            let (mut bytes, mut times) = ([Bytes::ZERO; 2], [const { Vec::new() }; 2]);
            for _ in 0..5 {
                for (i, planner) in [greedy as Planner, cover].into_iter().enumerate() {
                    let start = Instant::now();
                    let samples = Histogram::of(addresses.iter().copied(), tlb.sizes[0]);
                    let chosen = planner(
                        &samples,
                        tlb.sizes,
                        tlb.entries as usize,
                        coverage.of(samples.total()),
                    );
                    times[i].push(start.elapsed().as_secs_f64());
                    bytes[i] = chosen.iter().map(|t| t.size).sum();
                }
            }
            let [theirs, ours] = times.map(|mut runs| {
                runs.sort_by(f64::total_cmp);
                format!("{:.2} s ({:.2} to {:.2})", runs[2], runs[0], runs[4])
            });
            let change = 100.0 * (bytes[1].share_of(bytes[0]) - 1.0);
            println!(
                "| {millions}M | {name} | {} | {} | {change:+.1}% | {theirs} | {ours} |",
                bytes[0], bytes[1]
            );
        }
    }
}
