//! Runs the operator's command that measures a service.

use crate::interrupts::Interrupts;
use crate::output::failure;
use anyhow::Result;
use pagefit_linux::{Pid, signals};
use pagefit_trial::{MOST_TEXT, PATIENCE};
use pagefit_types::text;
use std::ffi::OsStr;
use std::fs::File;
use std::io::Seek;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

/// One run of it. Dropping that ends it.
pub struct Probe {
    child: Child,
    output: File,
}

impl Drop for Probe {
    fn drop(&mut self) {
        if self.is_running() {
            signals::send(Pid(-(self.child.id() as i32)), libc::SIGKILL, None);
            _ = self.child.wait();
        }
    }
}

impl Probe {
    pub fn start(script: &OsStr, interrupts: &Interrupts) -> Result<Self> {
        let (output, mut command) = (tempfile::tempfile()?, Command::new("sh"));
        command
            .arg("-c")
            .arg(script)
            .stdin(Stdio::null())
            .stdout(output.try_clone()?)
            .process_group(0);
        Ok(Self { child: interrupts.spawn(&mut command)?, output })
    }

    pub fn is_running(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }

    /// Waits for the number on its last line.
    pub fn number(mut self, period: Duration, interrupts: &Interrupts) -> Result<f64> {
        let end = Instant::now() + period + PATIENCE;
        let late =
            || failure("the probe has not ended in time", "make it shorter, or raise --period");
        while self.is_running() {
            interrupts.pause(end.checked_duration_since(Instant::now()).ok_or_else(late)?)?;
        }
        let status = self.child.wait()?;
        self.output.rewind()?;
        let printed = text::read_to_string(&self.output, MOST_TEXT).unwrap_or_default();
        let last =
            printed.lines().map(str::trim).rfind(|line| !line.is_empty()).unwrap_or_default();
        let fix =
            "run it by hand; it must exit with status 0, and its last line must be one number";
        match last.parse::<f64>() {
            _ if !status.success() => Err(failure(format!("the probe failed ({status})"), fix)),
            Ok(number) if number.is_finite() => Ok(number),
            _ => Err(failure(format!("the probe printed {last:?}, which is no number"), fix)),
        }
    }
}
