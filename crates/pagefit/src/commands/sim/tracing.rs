//! Traces a program under Valgrind, and finds the page map that goes with the trace.
//!
//! No one moment's page tables hold all that a program touches, since it frees memory as it goes.
//! So they are read again whenever the trace has grown into new pages, and the latest look wins.

use super::unreadable;
use crate::output::{self, failure};
use crate::page_maps;
use anyhow::Result;
use pagefit_linux::process::ProcDir;
use pagefit_linux::thp::{self, Thp};
use pagefit_linux::{Pid, Process, root};
use pagefit_sim::{PageMap, Run, TraceError};
use pagefit_types::{Address, Bytes, PageSizes, Range};
use rustix::io::{FdFlags, fcntl_setfd};
use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::process::{Command, Stdio};

/// The page tables are read each time that the touched pages have grown by one part in this many.
const GROWTH: usize = 32;

fn look(pid: u32, pages: PageSizes, with_frames: bool) -> Option<PageMap> {
    let process = ProcDir::open(root(), Pid(pid as i32)).and_then(Process::open).ok()?;
    let mut mappings = process.detailed_mappings().ok()?;
    mappings.retain(|m| m.resident + m.hugetlb > Bytes::ZERO);
    match with_frames {
        true => page_maps::of_process(&process, &mappings, pages).ok(),
        false => Some(page_maps::huge_pages(&process, &mappings, pages)),
    }
}

/// The `touched` pages as they were `seen`. The rest are small, in frames that are not neighbours.
fn complete(seen: &PageMap, touched: &BTreeSet<Address>, base: Bytes) -> PageMap {
    let ranges = Vec::from_iter(touched.iter().map(|&at| Range::at(at, base)));
    let spare = seen.end_of_frames();
    let small = ranges.iter().zip(1..).map(|(&range, number)| Run {
        range,
        size: base,
        frame: spare.map(|frame| frame + base * (2 * number)),
    });
    PageMap::new(small.collect()).under(&seen.around(&ranges))
}

/// Writes the trace to `out`.
pub fn trace(command: &[OsString], out: &File, stdout: Stdio) -> Result<PageMap> {
    let (pages, name) = (Thp::read(root(), thp::base_page()).pages, Path::new(&command[0]));
    let with_frames = look(std::process::id(), pages, true).is_some();
    let (reader, writer) = io::pipe()?;
    fcntl_setfd(&writer, FdFlags::empty())?;
    let mut child = Command::new("valgrind")
        .args(["--tool=lackey", "--trace-mem=yes", "--child-silent-after-fork=yes", "--vgdb=no"])
        .args([&format!("--log-fd={}", writer.as_raw_fd()), "--"])
        .args(command)
        .stdout(stdout)
        .spawn()
        .map_err(|error| {
            failure(format!("cannot start valgrind: {error}"), "install the package valgrind")
        })?;
    drop(writer);
    output::note("tracing it under Valgrind, which is far slower than a plain run");
    let (mut touched, mut looked, mut seen) = (BTreeSet::new(), 0, PageMap::new(Vec::new()));
    let read = pagefit_sim::convert(reader, out, |event| {
        if touched.insert(event.address().align_down(pages.base))
            && touched.len() > looked + looked / GROWTH
        {
            looked = touched.len();
            if let Some(now) = look(child.id(), pages, with_frames) {
                seen = seen.under(&now);
            }
        }
    });
    if read.is_err() {
        child.kill()?;
    }
    let status = child.wait()?;
    read.map_err(|error| match error {
        TraceError::Format(_) if touched.is_empty() => failure(
            format!("Valgrind could not run {}", name.display()),
            "check the command, by running it without pagefit",
        ),
        TraceError::Truncated(_) => failure(
            format!("{} was killed, or became another program", name.display()),
            "name the program itself, and not a wrapper or a script that calls exec",
        ),
        TraceError::Io(_, error) => failure(
            format!("cannot keep the trace: {error}"),
            "set TMPDIR to a folder with more room, or give the program a smaller input",
        ),
        _ => unreadable(name, error),
    })?;
    if !status.success() {
        output::note(&format!("warning: {} ended with {status}", name.display()));
    }
    Ok(complete(&seen, &touched, pages.base))
}
