//! The curve of misses covered against the memory put in huge pages.

use super::Page;
use maud::{Markup, html};
use pagefit_types::{Address, Bytes};
use std::collections::BTreeMap;

const WIDTH: f64 = 720.0;
const HEIGHT: f64 = 240.0;
const POINTS: usize = 240;

/// The path of the running share, over blocks taken in the given order, of `span` blocks across.
fn path(counts: &[u64], span: f64) -> String {
    let (total, step) =
        (counts.iter().sum::<u64>().max(1) as f64, counts.len().div_ceil(POINTS).max(1));
    let (mut path, mut blocks, mut covered) = (format!("M0 {HEIGHT}"), 0, 0);
    for some in counts.chunks(step) {
        (blocks, covered) = (blocks + some.len(), covered + some.iter().sum::<u64>());
        path += &format!(
            "L{:.1} {:.1}",
            WIDTH * blocks as f64 / span,
            HEIGHT * (1.0 - covered as f64 / total)
        );
    }
    path
}

pub fn draw(page: &Page) -> Markup {
    let (huge, noun) = (page.profile.pages.huge, page.profile.noun());
    let resident = page.profile.regions.iter().flat_map(|region| &region.blocks);
    let mut blocks: BTreeMap<Address, u64> = resident.map(|block| (block.0, 0)).collect();
    blocks.extend(page.counts.blocks(huge));
    let by_address: Vec<u64> = blocks.into_values().collect();
    let mut by_heat = by_address.clone();
    by_heat.sort_unstable_by(|a, b| b.cmp(a));
    // A round end, which four ticks divide evenly.
    let most = (by_heat.len() as u64).max(page.planned_size() / huge).max(4);
    let span = most.next_multiple_of((most.next_power_of_two() / 8).max(4));
    let (x, y) =
        (WIDTH * page.planned_size().share_of(huge * span), HEIGHT * (1.0 - page.covered / 100.0));
    let (total, mut covered) = (page.counts.total(), 0);
    let most_of_them = by_heat.iter().take_while(|&&count| {
        covered += count;
        (covered - count) as f64 <= 0.9 * total as f64
    });
    let needed: Bytes = huge * most_of_them.count() as u64;
    html! {
        p { "Nine tenths of the sampled " (noun) " fall in " (needed) " of " (huge * by_heat.len() as u64) ". "
            @if total < 5 * by_heat.len() as u64 {
                "With so few samples for each huge page, the true curve is flatter than this."
            }
        }
        div.scroll {
            svg.chart role="img" aria-label={ (noun) " covered against memory in huge pages" } viewBox="-52 -14 812 304" {
                @for quarter in 0..=4_u32 {
                    @let (across, down) = (WIDTH * f64::from(quarter) / 4.0, HEIGHT * f64::from(quarter) / 4.0);
                    line.grid x1="0" x2=(WIDTH) y1=(down) y2=(down) {}
                    text x="-8" y=(down + 4.0) text-anchor="end" { (100 - 25 * quarter) "%" }
                    text x=(across) y=(HEIGHT + 20.0) text-anchor="middle" { (huge * (span / 4 * u64::from(quarter))) }
                }
                text x=(WIDTH / 2.0) y=(HEIGHT + 42.0) text-anchor="middle" { "memory in " (huge) " pages" }
                path.blind d=(path(&by_address, span as f64)) {}
                path.best d=(path(&by_heat, span as f64)) {}
                circle.plan cx=(format!("{x:.1}")) cy=(format!("{y:.1}")) r="6" {
                    title { "the plan: " (page.planned_size()) (format!(", {:.1}%", page.covered)) }
                }
            }
        }
        p.legend.muted {
            span.swatch.best {} "most sampled first"
            span.swatch.blind {} "in order of address, as khugepaged goes"
            span.swatch.plan {} "the plan"
        }
    }
}
