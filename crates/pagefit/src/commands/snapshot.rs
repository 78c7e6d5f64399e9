//! `pagefit snapshot record` and `pagefit snapshot prefetch`

use super::exit_for;
use crate::cli::{SnapshotPrefetch, SnapshotRecord};
use crate::files::{self, Destination};
use crate::output::{self, VERSION, failure};
use anyhow::Result;
use pagefit_linux::Pid;
use pagefit_linux::launch::{self, Options, Wake};
use pagefit_linux::process::{descendants, everyone};
use pagefit_linux::root;
use pagefit_linux::signals::{SignalSet, Status};
use pagefit_snapshot::{MemoryFile, Method, Recorder, Recording, SnapshotError};
use pagefit_types::Bytes;
use pagefit_types::working_set::WorkingSet;
use schemars::JsonSchema;
use serde::Serialize;
use std::ffi::OsString;
use std::path::Path;
use std::time::{Duration, Instant};

/// A cause of error gets a warning if it concerns more than this share of the set or the file.
const NOTABLE: f64 = 0.1;

#[derive(Serialize, JsonSchema)]
pub struct Recorded {
    version: u32,
    /// The size of the working set.
    bytes: Bytes,
    /// The number of its contiguous parts.
    runs: usize,
    /// The size of the memory file.
    size: Bytes,
    /// `bpf` or `pagemap`.
    method: &'static str,
    /// Why the set may be wrong.
    warnings: Vec<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct Prefetched {
    version: u32,
    /// What was read.
    bytes: Bytes,
    /// The number of its contiguous parts.
    runs: usize,
    seconds: f64,
    /// `bpf` or `fadvise`.
    method: Option<&'static str>,
    /// Why the working set was not used.
    unused: Option<String>,
}

fn refusal(verb: &str, path: &Path, error: &SnapshotError) -> anyhow::Error {
    failure(format!("cannot {verb} {}: {error}", path.display()), error.fix())
}

fn counted(runs: usize) -> String {
    format!("{runs} run{}", if runs == 1 { "" } else { "s" })
}

fn record_command(
    memory: &MemoryFile,
    command: &[OsString],
) -> Result<(Recording, Status), SnapshotError> {
    // The cache must be ready before the command starts.
    let mut recorder = Recorder::start(memory)?;
    let mut job = launch::start(command, Options::WATCHED).unwrap_or_else(|e| exit_for(&e));
    loop {
        let sleep = recorder.step(|| descendants(root(), Pid::this()));
        if let Some(Wake::Ended(Some(status))) = job.wait(sleep) {
            return Ok((recorder.finish()?, status));
        }
    }
}

fn record_for(memory: &MemoryFile, duration: Duration) -> Result<Recording, SnapshotError> {
    let stop = SignalSet::of(&[libc::SIGINT, libc::SIGTERM, libc::SIGHUP]);
    stop.block();
    let mut recorder = Recorder::start(memory)?;
    let mut sleep = recorder.step(|| everyone(root()));
    output::note(&format!("recording for {duration:?}, or until Ctrl-C: call the VM now"));
    let start = Instant::now();
    while start.elapsed() < duration && stop.take(sleep).is_none() {
        sleep = recorder.step(|| everyone(root()));
    }
    recorder.finish()
}

fn warnings(recording: &Recording, status: Status) -> Vec<String> {
    let mut found = Vec::new();
    if status != Status::Exited(0) {
        let code = status.code();
        found
            .push(format!("the command ended with status {code}, so this may not be a whole call"));
    }
    let Recording { ref set, at_start: held, fault_around, margins, uncached, .. } = *recording;
    if recording.may_lack_writes {
        found.push("the VMM ended before its page tables could be read in full, so pages that it only wrote may be missing\n  fix: record with sudo, or keep the VMM running a moment longer".into());
    }
    if margins.share_of(set.bytes()) > NOTABLE {
        found.push(format!("about {margins} of the set may be unused, since the kernel maps {fault_around} around each read\n  fix: for an exact set, write the page size to /sys/kernel/debug/fault_around_bytes as root while you record"));
    }
    if uncached.share_of(set.stamp.size) > NOTABLE {
        found.push(format!("{uncached} of the file left the page cache, so the set may hold read-ahead and lack some reads\n  fix: record where the whole file fits in free memory"));
    }
    if held.share_of(set.bytes()) > NOTABLE {
        found.push(format!("{held} of the set was in use before the recording\n  fix: stop the other VMs that use this file, and record again"));
    }
    found
}

pub fn record(options: SnapshotRecord) -> Result<()> {
    let refused = |error| refusal("record", &options.memory_file, &error);
    let memory = MemoryFile::open(&options.memory_file).map_err(refused)?;
    let inputs = options.command.iter().map(Path::new).chain([&*options.memory_file]);
    let destination = Destination::new(&options.path)?.spares(inputs)?;
    if files::is_large_and_foreign(&options.path) {
        let cause =
            format!("saving would overwrite {}, which is no working set", options.path.display());
        return Err(failure(cause, "choose another name, or remove that file"));
    }
    super::check_proc()?;
    let (recording, status) = match options.duration {
        Some(duration) => record_for(&memory, duration).map(|r| (r, Status::Exited(0))),
        None => record_command(&memory, &options.command),
    }
    .map_err(refused)?;
    let set = &recording.set;
    destination.save_json(set)?;

    let answer = Recorded {
        version: VERSION,
        bytes: set.bytes(),
        runs: set.runs.len(),
        size: set.stamp.size,
        method: if recording.by_bpf { "bpf" } else { "pagemap" },
        warnings: warnings(&recording, status),
    };
    if options.output.json {
        return output::print(&output::json(&answer)?);
    }
    answer.warnings.iter().for_each(|warning| output::note(&format!("warning: {warning}")));
    let Recorded { bytes, runs, size, method, .. } = answer;
    output::note(&format!(
        "The working set is {bytes} of {size}, in {} (by {method}).\nnext: pagefit snapshot prefetch MEMORY_FILE WORKING_SET -- CMD",
        counted(runs)
    ));
    Ok(())
}

fn usable_set(memory: &MemoryFile, options: &SnapshotPrefetch) -> Result<WorkingSet> {
    let set = files::load_working_set(&options.working_set)?;
    memory.check(&set).map_err(|error| {
        let [saved, file] = [&options.working_set, &options.memory_file].map(|p| p.display());
        failure(format!("{saved} is stale for {file}: {error}"), error.fix())
    })?;
    Ok(set)
}

fn warn(error: &anyhow::Error) {
    output::note(&format!("warning: nothing is prefetched: {error}"));
}

/// Becomes the command, whatever is wrong with the files.
fn prefetch_beside(memory: Result<MemoryFile>, options: &SnapshotPrefetch) -> ! {
    match memory.and_then(|memory| Ok((usable_set(&memory, options)?, memory))) {
        Ok((set, memory)) => launch::in_background(|| _ = memory.request(&set)),
        Err(error) => warn(&error),
    }
    exit_for(&launch::exec(&options.command))
}

pub fn prefetch(options: SnapshotPrefetch) -> Result<()> {
    let (start, refused) = (Instant::now(), |error| refusal("read", &options.memory_file, &error));
    let memory = MemoryFile::open(&options.memory_file).map_err(refused);
    if !options.command.is_empty() {
        prefetch_beside(memory, &options);
    }
    let memory = memory?;
    // A script that restores the VM next must go on, so a useless set is no failure.
    let set = usable_set(&memory, &options).inspect_err(warn);
    let loaded = set.as_ref().ok().map(|set| memory.load(set));
    let method = loaded.transpose().map_err(|error| refused(error.into()))?;
    let answer = Prefetched {
        version: VERSION,
        bytes: set.as_ref().map_or(Bytes::ZERO, WorkingSet::bytes),
        runs: set.as_ref().map_or(0, |set| set.runs.len()),
        seconds: start.elapsed().as_secs_f64(),
        method: method.map(|method| if method == Method::Bpf { "bpf" } else { "fadvise" }),
        unused: set.err().map(|error| error.to_string()),
    };
    let Prefetched { bytes, runs, seconds, .. } = answer;
    output::print(&match answer.unused {
        _ if options.output.json => output::json(&answer)?,
        None => format!("{bytes} in {} is loaded, after {:.0} ms.\n", counted(runs), 1e3 * seconds),
        Some(_) => String::new(),
    })
}
