//! `pagefit report`

use crate::allocations;
use crate::cli;
use crate::files::{self, Destination, Input};
use crate::output::{self, VERSION, failure};
use crate::page::{self, Page, Tuned};
use crate::samples::Samples;
use anyhow::Result;
use pagefit_types::plan::Plan;
use pagefit_types::{StoredError, text};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use std::borrow::Cow;
use std::path::Path;

#[derive(Serialize, JsonSchema)]
pub struct Report<'a> {
    version: u32,
    /// The web page, if one was saved.
    path: Option<Cow<'a, str>>,
    samples: u64,
    /// An estimate of the percentage of CPU time that huge pages save.
    gain: Option<f64>,
    allocations: Vec<allocations::Row>,
}

fn load_summary(path: &Path) -> Result<Tuned> {
    const FIX: &str =
        "save one with: pagefit run --summary FILE -- CMD, or pagefit attach PID --summary FILE";
    #[derive(Deserialize)]
    struct Stored {
        format: String,
    }
    let decode = |json: &[u8]| -> Result<Result<Tuned, String>, StoredError> {
        match serde_json::from_slice(json) {
            Ok(Stored { format }) => Ok(Err(format!("its format is {}", text::quote(format)))),
            Err(_) => Ok(Ok(serde_json::from_slice(json)?)),
        }
    };
    let what = match files::load(path, None, decode, FIX)? {
        Input::Saved(Ok(summary)) => return Ok(summary),
        Input::Saved(Err(what)) => what,
        _ => "line 1: these are samples".into(),
    };
    Err(failure(format!("cannot read {}: {what}, not a summary", path.display()), FIX))
}

pub fn report(options: cli::Report) -> Result<()> {
    let cli::Input { profile: source, pid } = &options.input;
    let inputs = [Some(&**source), options.plan.as_deref(), options.summary.as_deref()];
    let destination = options
        .path
        .as_deref()
        .map(|path| Destination::new(path)?.spares(inputs.into_iter().flatten()))
        .transpose()?;
    let saved = options.plan.as_deref().map(files::load_plan).transpose()?;
    let tuned = options.summary.as_deref().map(load_summary).transpose()?;
    let tlb = options.tlb.as_deref().map(crate::tlbs::for_planning).transpose()?;
    let (samples, request) =
        (Samples::load(source, *pid)?, super::plan::request(tlb, options.budgets));
    let plan = saved.unwrap_or_else(|| samples.plan(&request));
    let large = Plan { translations: plan.large().cloned().collect(), ..plan.clone() };
    let covered = match options.plan {
        Some(_) => samples.coverage_by(&large).unwrap_or(0.0),
        None => {
            let own: u64 = large.translations.iter().map(|t| t.samples).sum();
            100.0 * own as f64 / plan.samples.max(1) as f64
        }
    };
    let (mut profile, counts) = samples.into_parts();
    if options.plan.is_some() && covered == 0.0 && !large.translations.is_empty() {
        output::note("warning: the plan covers none of these samples; is it another program's?");
    }
    if tuned.as_ref().is_some_and(|tuned| tuned.is_foreign_to(&profile)) {
        output::note("warning: the summary is of other programs than these samples");
    }
    let verdict = allocations::verdict(&profile, &request);
    let rows = allocations::rows(&profile, verdict.as_ref());
    profile.join_overlaps();
    let page = Page {
        file: &source.to_string_lossy(),
        profile: &profile,
        counts: &counts,
        verdict: verdict.as_ref(),
        allocations: &rows,
        plan: &plan,
        covered,
        tuned: tuned.as_ref(),
    };
    destination
        .map(|own| own.save(|out| out.write_all(page::render(&page).as_bytes())))
        .transpose()?;
    let (path, samples) = (options.path.as_deref().map(Path::to_string_lossy), counts.total());
    if options.output.json {
        let gain = verdict.map(|verdict| verdict.gain);
        let result = Report { version: VERSION, path, samples, gain, allocations: rows };
        return output::print(&output::json(&result)?);
    }
    if let Some(path) = path {
        output::note(&format!("{samples} {} drawn in {path}", profile.noun()));
        return Ok(());
    }
    let gain = verdict.map(|verdict| super::record::sentence(&verdict) + "\n");
    output::print(&(gain.unwrap_or_default() + &allocations::describe(&profile, &rows)))
}
