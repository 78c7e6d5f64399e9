//! The heat map: a band for each of the most sampled mappings, with addresses down and time across.

use super::{Page, process};
use crate::output::text;
use maud::{Markup, html};
use pagefit_types::profile::Region;
use pagefit_types::{Address, Bytes, Range};

const BANDS: usize = 8;
const ROWS: f64 = 56.0;
const LEAST_ROWS: u64 = 3;
const ROW_PIXELS: u64 = 6;
const MOST_COLUMNS: usize = 96;
/// The number of colours, as in the style sheet.
const LEVELS: u32 = 6;

struct Band<'a> {
    region: &'a Region,
    range: Range,
    row_size: Bytes,
    /// By row, and then by column.
    cells: Vec<Vec<u32>>,
}

/// The part of a region that holds memory or samples, so that a vast reservation is not all blank.
fn used(page: &Page, region: &Region) -> Range {
    let blocks = region.blocks.iter().flat_map(|b| [b.0, b.0 + page.profile.pages.huge - Bytes(1)]);
    let all = blocks.chain(page.profile.misses_in(region));
    let (low, high) =
        all.fold((Address(u64::MAX), Address(0)), |(low, high), at| (low.min(at), high.max(at)));
    Range::new(low, high + Bytes(1)).outer(page.profile.pages.base)
}

fn bands<'a>(page: &'a Page, columns: usize, end_us: u64) -> Vec<Band<'a>> {
    let shown: Vec<_> =
        page.ranked().into_iter().take(BANDS).map(|(r, _)| (r, used(page, r))).collect();
    // Roots keep a small hot mapping visible beside a vast one.
    let weight = |range: Range| (range.size().0 as f64).sqrt();
    let total: f64 = shown.iter().map(|(_, range)| weight(*range)).sum();
    let band = |(region, range): (&'a Region, Range)| {
        let (size, rows) =
            (range.size().0.max(1), ((ROWS * weight(range) / total) as u64).max(LEAST_ROWS));
        let row_size = Bytes(size.div_ceil(rows));
        let mut cells = vec![vec![0; columns]; rows as usize];
        for (at, sample) in page.profile.placed_in(region) {
            let column = (sample.time_us as f64 / (end_us as f64 + 1.0) * columns as f64) as usize;
            cells[(at.since(range.start) / row_size).min(rows - 1) as usize]
                [column.min(columns - 1)] += 1;
        }
        Band { region, range, row_size, cells }
    };
    shown.into_iter().map(band).collect()
}

pub fn draw(page: &Page) -> Markup {
    let (profile, noun) = (page.profile, page.profile.noun());
    let end_us =
        profile.regions.iter().flat_map(|r| &r.samples).map(|s| s.time_us).max().unwrap_or(0);
    // With too few samples in a cell, the map would show chance.
    let columns = if end_us == 0 { 1 } else { (profile.miss_count() / 250).clamp(8, MOST_COLUMNS) };
    let (bands, seconds) = (bands(page, columns, end_us), end_us as f64 / 1e6);
    let density = |band: &Band, count: u32| f64::from(count) / band.row_size.0 as f64;
    let most = bands
        .iter()
        .map(|b| density(b, b.cells.iter().flatten().copied().max().unwrap_or(0)))
        .fold(0.0, f64::max);
    let level = |band: &Band, count| {
        LEVELS.saturating_sub((most / density(band, count)).log(3.0) as u32).max(1)
    };
    let time = |column: usize| {
        format!(
            "{:.*} s",
            if seconds < 5.0 { 2 } else { 1 },
            seconds * column as f64 / columns as f64
        )
    };
    html! {
        p.muted {
            "Each band is a mapping, with its lowest address at the top. "
            @if end_us > 0 { "Time runs to the right. " } @else { "These samples have no times. " }
            @if page.ranked().len() > BANDS { "Only the " (BANDS) " most sampled are drawn." }
        }
        @for band in &bands {
            figure.band {
                figcaption {
                    strong { (text(&band.region.name.to_string())) }
                    span.muted { (process(band.region.process_name(), band.region.pid)) }
                    span.muted { (band.range.size()) " from " code { (band.range.start) } }
                }
                @let rows = band.cells.len() as u64;
                svg role="img" aria-label={ (noun) " by address and time" } height=(rows * ROW_PIXELS)
                    viewBox={ "0 0 " (columns) " " (rows) } preserveAspectRatio="none" {
                    @for (row, cells) in band.cells.iter().enumerate() {
                        @for (column, &count) in cells.iter().enumerate().filter(|cell| *cell.1 > 0) {
                            rect class={ "heat" (level(band, count)) } x=(column) y=(row) width="1" height="1" {
                                title {
                                    (count) " in " (band.row_size) " from " (band.range.start + band.row_size * row as u64)
                                    @if end_us > 0 { ", at " (time(column)) }
                                }
                            }
                        }
                    }
                }
            }
        }
        @if end_us > 0 {
            div.ticks.muted { @for quarter in 0..=4 { span { (format!("{:.*} s", usize::from(seconds < 20.0) + usize::from(seconds < 2.0), seconds * f64::from(quarter) / 4.0)) } } }
        }
        p.legend.muted {
            "fewer "
            @for level in 1..=LEVELS { span class={ "swatch heat" (level) } {} }
            " more " (noun) " for each byte; a step is three times as many"
        }
    }
}
