//! The report's table of allocations, and the changes that it suggests.

use super::Page;
use super::tables::{share, table};
use crate::allocations::{advised, callers, limits, percent};
use crate::output::text;
use maud::{Markup, html};

pub fn changes(page: &Page) -> Markup {
    html! {
        @if advised(page.allocations).next().is_some() {
            section #changes {
                h2 { "What to change" }
                ol { @for (number, row, change) in advised(page.allocations) {
                    li value=(number) { strong { (text(&row.name)) } ": " (text(change)) "." }
                } }
            }
        }
    }
}

pub fn draw(page: &Page) -> Markup {
    let noun = page.profile.noun();
    let rows = page.allocations.iter().zip(1..page.allocations.len() + 1).map(|(row, number)| {
        let functions = row.functions.iter().map(|(name, part)| format!("{} ({part:.0}%)", text(name)));
        let functions = Vec::from_iter(functions).join(", ");
        html! {
            td.name {
                (number) ". " (text(&row.name))
                @for note in callers(row).into_iter().chain(row.barred.map(|why| why.describe().into())) {
                    div.muted { (text(&note)) }
                }
            }
            (share(row.share, 100.0))
            td.number { (percent(row.gain)) }
            td.number { (row.size) }
            td.number { (percent(row.density)) }
            td.number { (row.added) }
            td.number { (percent(Some(row.huge_already))) }
            td.name { code { (functions) } }
        }
    });
    html! {
        (table(&["allocation", noun, ">gain", ">size", ">in use", ">adds", ">huge already", "in the functions"], rows))
        p.muted {
            "The gain is an estimate, in percent of the CPU time, and the next columns say what huge pages throughout would add. "
            "Where memory is huge already, the wait is for the cache and not for the TLB. "
            (limits(page.profile, page.allocations).unwrap_or_default())
        }
    }
}
