//! `pagefit align`, and `pagefit doctor PROGRAM`, which says what it would do.

use crate::cli;
use crate::files::{self, Destination};
use crate::output::{self, VERSION, failure};
use anyhow::Result;
use pagefit_elf::{Aligned, Elf, ElfError, Obstacle, Padding, Text};
use pagefit_linux::coalesce;
use pagefit_linux::root;
use pagefit_linux::thp::{Thp, base_page};
use pagefit_types::{Bytes, PageSizes};
use schemars::JsonSchema;
use serde::Serialize;
use std::fs::{self, File};
use std::io::{BufReader, Seek};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Alignment")]
struct Outcome {
    /// The code that is laid out for huge pages in the copy.
    eligible: Bytes,
    /// How much larger the copy is.
    added: Bytes,
    /// The read-only data that serves as padding.
    data_made_executable: Bytes,
}

impl From<&Aligned> for Outcome {
    fn from(copy: &Aligned) -> Self {
        let Aligned { added, data_made_executable, .. } = *copy;
        Self { eligible: copy.text.eligible(), added, data_made_executable }
    }
}

#[derive(Serialize, JsonSchema)]
pub struct Diagnosis {
    version: u32,
    path: String,
    /// The size of a huge page.
    huge_page: Bytes,
    #[serde(flatten)]
    text: Text,
    /// The code that is laid out for huge pages.
    eligible: Bytes,
    /// What `align` would give, unless it refuses.
    aligned: Option<Outcome>,
    /// What it would give with `--over-data`.
    over_data: Option<Outcome>,
    /// Why it refuses.
    refusal: Option<String>,
    /// The flags that leave room for padding.
    linker_flags: String,
}

#[derive(Serialize, JsonSchema)]
pub struct Written {
    version: u32,
    /// The size of the code.
    size: Bytes,
    #[serde(flatten)]
    outcome: Outcome,
}

/// With these the code has huge pages of addresses to itself, so that `align` can pad it.
fn linker_flags(pages: PageSizes) -> String {
    format!("-Wl,-z,max-page-size={:#x},-z,separate-code", pages.huge.0)
}

fn refusal(path: &Path, error: &ElfError, pages: PageSizes) -> anyhow::Error {
    let fix = match error {
        ElfError::Fixed(_) => format!("link it with {}", linker_flags(pages)),
        ElfError::Malformed(_) => "install or build it again".into(),
        _ => "name a 64-bit executable or shared library; for a script, its interpreter".into(),
    };
    failure(format!("cannot use {}: {error}", path.display()), fix)
}

/// A bare name that is not in this folder is looked for in PATH.
fn locate(name: &Path) -> PathBuf {
    let path = std::env::var_os("PATH").filter(|_| name.components().count() == 1);
    let mut places = path.iter().flat_map(std::env::split_paths).map(|folder| folder.join(name));
    places.find(|place| !name.exists() && place.is_file()).unwrap_or_else(|| name.into())
}

fn open(path: &Path) -> Result<(File, Elf, PageSizes)> {
    let pages = Thp::read(root(), base_page()).pages;
    // Opening a pipe would wait for its writer.
    if fs::metadata(path).is_ok_and(|found| !found.is_file()) {
        return Err(refusal(path, &ElfError::NotElf, pages));
    }
    let file = File::open(path).map_err(|error| {
        let cause = format!("cannot read {}: {error}", path.display());
        failure(cause, "check the name, PATH and its permissions")
    })?;
    let elf = Elf::read(&file).map_err(|error| refusal(path, &error, pages))?;
    Ok((file, elf, pages))
}

fn share(part: Bytes, code: Bytes) -> String {
    format!("{part} ({:.0}%)", (100 * part.0 / code.0))
}

fn explain(found: &Diagnosis) -> String {
    let Diagnosis { text, huge_page, eligible, .. } = found;
    let mut lines = vec![format!(
        "{} has {} of code, of which {} is laid out for {huge_page} pages.",
        output::text(&found.path),
        text.size,
        share(*eligible, text.size)
    )];
    lines.extend(text.obstacles.iter().map(|obstacle| match obstacle {
        Obstacle::Offset => {
            "  why: its addresses and its offsets in the file differ by other than whole huge pages".into()
        }
        Obstacle::LoadAddress => "  why: it does not ask to be loaded at an aligned address".into(),
    }));
    let rest = text.size.saturating_sub(text.in_whole_regions);
    lines.extend((rest > Bytes::ZERO).then(|| format!("  why: {rest} fills no whole {huge_page}")));
    lines.extend(found.refusal.iter().map(|why| format!("  why: {why}")));
    let mut best = *eligible;
    for (flag, copy) in [("", &found.aligned), (" --over-data", &found.over_data)] {
        let Some(copy) = copy.as_ref().filter(|copy| copy.eligible > best) else { continue };
        let (gives, data) = (share(copy.eligible, text.size), copy.data_made_executable);
        let price = (data > Bytes::ZERO).then(|| format!(", and makes {data} of data executable"));
        let price = price.unwrap_or_default();
        lines.push(format!("  fix: pagefit align{flag} PROGRAM -o COPY gives {gives}{price}"));
        best = copy.eligible;
    }
    if found.aligned.as_ref().is_none_or(|copy| copy.eligible < text.size) {
        let flags = &found.linker_flags;
        lines.push(format!("  fix: for all of it, link with {flags}, and then pagefit align"));
    }
    if !text.obstacles.is_empty() && coalesce::aligns(root()) {
        lines.push(
            "That is for a stock kernel. This one can align position-independent code by itself."
                .into(),
        );
    }
    lines.join("\n") + "\n"
}

pub fn diagnose(name: &Path, options: cli::Output) -> Result<()> {
    let path = locate(name);
    let (_, elf, pages) = open(&path)?;
    let [aligned, over_data] =
        [Padding::Gaps, Padding::ReadOnlyData].map(|p| elf.aligned(pages, p));
    let text = elf.text(pages);
    let found = Diagnosis {
        version: VERSION,
        path: path.display().to_string(),
        huge_page: pages.huge,
        eligible: text.eligible(),
        text,
        aligned: aligned.as_ref().ok().map(Outcome::from),
        over_data: over_data.as_ref().ok().map(Outcome::from),
        refusal: aligned.err().map(|error| error.to_string()),
        linker_flags: linker_flags(pages),
    };
    output::print(&if options.json { output::json(&found)? } else { explain(&found) })
}

pub fn align(options: cli::Align) -> Result<()> {
    let path = locate(&options.program);
    let (mut file, elf, pages) = open(&path)?;
    let padding = if options.over_data { Padding::ReadOnlyData } else { Padding::Gaps };
    let copy = elf.aligned(pages, padding).map_err(|error| refusal(&path, &error, pages))?;
    if files::holds_other_than(&options.path, b"\x7fELF") {
        let cause = format!("{} exists, and is no earlier copy", options.path.display());
        return Err(failure(cause, "name another file, or remove it first"));
    }
    let mode = file.metadata()?.permissions().mode();
    let destination = Destination::new(&options.path)?.spares([path.as_path()])?.with_mode(mode)?;
    file.rewind()?;
    destination.save(|out| copy.write(BufReader::new(&file), out))?;

    if copy.text.eligible() <= elf.text(pages).eligible() {
        output::note("The copy gains nothing over the original; pagefit doctor PROGRAM says why.");
    }
    let written = Written { version: VERSION, size: copy.text.size, outcome: Outcome::from(&copy) };
    if options.output.json {
        return output::print(&output::json(&written)?);
    }
    output::print(&format!(
        "{} of the copy's code is laid out for {} pages. The file grew by {}, and {} of data became executable.\n",
        share(written.outcome.eligible, written.size),
        pages.huge,
        copy.added,
        copy.data_made_executable
    ))
}
