//! Runs the operator's command that measures a service.

use crate::interrupts::Interrupts;
use crate::output::failure;
use anyhow::Result;
use pagefit_trial::{MOST_TEXT, PATIENCE};
use pagefit_types::text;
use std::ffi::OsStr;
use std::io::Seek;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

/// The number on its last line.
pub fn probe(script: &OsStr, period: Duration, interrupts: &Interrupts) -> Result<f64> {
    let (mut file, mut command) = (tempfile::tempfile()?, Command::new("sh"));
    command.arg("-c").arg(script).stdin(Stdio::null()).stdout(file.try_clone()?).process_group(0);
    let mut child = interrupts.spawn(&mut command)?;
    let end = Instant::now() + period + PATIENCE;
    let mut waited = Ok(());
    while waited.is_ok() && child.try_wait()?.is_none() {
        waited = match end.checked_duration_since(Instant::now()) {
            Some(left) => interrupts.pause(left),
            None => Err(failure(
                "the probe has not ended in time",
                "make it shorter, or raise --period",
            )),
        };
    }
    if waited.is_err() {
        pagefit_linux::signals::send(pagefit_linux::Pid(-(child.id() as i32)), libc::SIGKILL, None);
    }
    let status = child.wait()?;
    waited?;
    file.rewind()?;
    let printed = text::read_to_string(file, MOST_TEXT).unwrap_or_default();
    let last = printed.lines().map(str::trim).rfind(|line| !line.is_empty()).unwrap_or_default();
    let fix = "run it by hand; it must end with 0, and its last line must be one number";
    match last.parse::<f64>() {
        _ if !status.success() => Err(failure(format!("the probe failed ({status})"), fix)),
        Ok(number) if number.is_finite() => Ok(number),
        _ => Err(failure(format!("the probe printed {last:?}, which is no number"), fix)),
    }
}
