//! Results to standard output, and messages to standard error.

use anyhow::{Result, anyhow};
use comfy_table::{CellAlignment, Table, presets};
use indicatif::{ProgressBar, ProgressStyle};
use pagefit_types::Bytes;
use pagefit_types::text::shorten;
use serde::Serialize;
use std::fmt::Display;
use std::io::{self, Write};
use std::time::Duration;

/// The version of every `--json` object.
pub const VERSION: u32 = 1;

/// The most characters in either part of an error. Only input that it repeats makes one longer.
const MAX_MESSAGE: usize = 2000;

/// An error that says what happened and what to do.
pub fn failure(what: impl Display, fix: impl Display) -> anyhow::Error {
    let [what, fix] = [what.to_string(), fix.to_string()].map(|part| shorten(&part, MAX_MESSAGE));
    anyhow!("{what}\n  fix: {fix}")
}

/// Makes a name safe for a terminal: control and direction characters are shown as escapes.
pub fn text(name: &str) -> String {
    let hidden = |c: char| {
        c.is_control()
            || matches!(c, '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    name.chars()
        .map(|c| if hidden(c) { c.escape_default().to_string() } else { c.to_string() })
        .collect()
}

/// One word of a shell command that the user may copy.
pub fn word(name: &str) -> String {
    text(&shlex::try_quote(name).unwrap_or_default())
}

/// Prints a message. A closed standard error is no reason to fail.
pub fn note(message: &str) {
    let safe: Vec<String> = message.split('\n').map(text).collect();
    _ = io::stderr().write_all((safe.join("\n") + "\n").as_bytes());
}

pub fn print(result: &str) -> Result<()> {
    let mut out = io::stdout().lock();
    let written = out.write_all(result.as_bytes()).and_then(|()| out.flush());
    written.map_err(|error| {
        failure(format!("cannot write the result: {error}"), "check where standard output leads")
    })
}

pub fn json(value: &impl Serialize) -> Result<String> {
    Ok(serde_json::to_string(value)? + "\n")
}

/// Lays rows out in columns. A header that starts with `>` aligns its column to the right.
pub fn table(headers: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table
        .load_preset(presets::NOTHING)
        .set_header(headers.iter().map(|h| h.trim_start_matches('>')));
    table.add_rows(
        rows.into_iter().map(|row| row.iter().map(|cell| text(cell)).collect::<Vec<_>>()),
    );
    for (column, header) in table.column_iter_mut().zip(headers) {
        column.set_padding((0, 2));
        if header.starts_with('>') {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt() + "\n"
}

/// What huge pages have cost. The figure is an upper bound.
pub fn extra_memory(added: Bytes) -> String {
    match added {
        Bytes::ZERO => "with no extra memory".into(),
        _ => format!("with up to {added} of extra memory"),
    }
}

/// Shows on a terminal that work goes on, until it is dropped.
pub fn working(what: &'static str) -> ProgressBar {
    let style = ProgressStyle::with_template("{spinner} {msg}, {elapsed}");
    let spinner = ProgressBar::new_spinner().with_message(what);
    style.into_iter().for_each(|style| spinner.set_style(style));
    spinner.enable_steady_tick(Duration::from_millis(250));
    spinner
}
