//! The bars of `pagefit sim`, as an SVG file of their own.

use maud::{Markup, html};

const LABELS: f64 = 140.0;
const LONGEST: f64 = 340.0;
const ROW: usize = 28;

/// A bar has a name, its cycles and their overhead.
pub fn draw(bars: &[(&str, u64, Option<f64>)], setting: &str) -> Markup {
    let most = bars.iter().map(|bar| bar.1).max().unwrap_or(0).max(1);
    let height = ROW * (bars.len() + 3);
    html! {
        svg xmlns="http://www.w3.org/2000/svg" role="img" width="720" height=(height) font-family="sans-serif" font-size="14" {
            title { "Modelled cycles waited for page walks" }
            rect width="100%" height="100%" fill="white" {}
            text x="10" y="24" font-weight="bold" { "Cycles waited for page walks (modelled)" }
            text x="10" y=(height - 14) font-size="12" { (setting) }
            @for (row, &(name, cycles, overhead)) in bars.iter().enumerate() {
                @let (top, length) = (ROW * row + 42, LONGEST * cycles as f64 / most as f64);
                text x=(LABELS - 8.0) y=(top + 15) text-anchor="end" { (name) }
                rect x=(LABELS) y=(top) width=(format!("{length:.1}")) height="20" fill="#3b6ea5" {}
                text x=(format!("{:.1}", LABELS + length + 6.0)) y=(top + 15) {
                    (cycles)
                    @if let Some(percent) = overhead { (format!(", {percent:.2}% overhead")) }
                }
            }
        }
    }
}
