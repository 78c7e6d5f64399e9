//! The `pagefit` command.
//!
//! Rust's usual start-up ignores SIGPIPE and reopens closed standard streams, and a program under
//! `pagefit run` would inherit both. So this is a C `main`.
#![cfg_attr(not(test), no_main)]

mod allocations;
mod cli;
mod commands;
mod files;
mod help;
mod interrupts;
mod log;
#[cfg(test)]
mod manual;
mod output;
mod page;
mod page_maps;
mod pprof;
mod samples;
mod summary;
mod tlbs;

use cli::{Cli, Command, Snapshot};
use std::ffi::{CStr, OsStr, OsString, c_char, c_int};
use std::os::unix::ffi::OsStrExt;

/// `run` keeps the lower statuses for the program, as `env` does.
const RUN_FAILED: i32 = 125;

/// # Safety
/// `argv` points to `argc` C strings.
#[cfg_attr(not(test), unsafe(no_mangle))]
#[cfg_attr(test, allow(dead_code))]
unsafe extern "C" fn main(argc: c_int, argv: *const *const c_char) -> c_int {
    // SAFETY: the C runtime passes `argc` valid strings.
    let argument = |i: c_int| unsafe { CStr::from_ptr(*argv.offset(i as isize)) };
    pagefit_linux::launch::hold_closed_streams();
    dispatch((0..argc).map(|i| OsStr::from_bytes(argument(i).to_bytes()).to_owned()).collect())
}

fn dispatch(arguments: Vec<OsString>) -> i32 {
    let Cli { command, verbose } = match help::parse(arguments) {
        Ok(cli) => cli,
        Err(error) => {
            _ = error.print();
            return error.exit_code();
        }
    };
    let is_logging = log::start(verbose);
    let failed = if matches!(command, Command::Run(_)) { RUN_FAILED } else { 1 };
    let result = match command {
        Command::Doctor(options) => match &options.program {
            Some(program) => match program.to_str().and_then(|text| cli::pid(text).ok()) {
                Some(pid) if !program.is_file() => {
                    commands::doctor::process::diagnose(pid, options.output)
                }
                _ => commands::align::diagnose(program, options.output),
            },
            None => commands::doctor::doctor(options.output),
        },
        Command::Align(options) => commands::align::align(options),
        Command::Run(options) => commands::run::run(options, is_logging),
        Command::Record(options) => commands::record::record(options),
        Command::Plan(options) => commands::plan::plan(options),
        Command::Apply(options) => commands::apply::apply(options),
        Command::Attach(options) if options.undo => commands::undo::undo(options),
        Command::Attach(options) => commands::attach::attach(options),
        Command::Trial(options) => commands::trial::trial(options),
        Command::Report(options) => commands::report::report(options),
        Command::Diff(options) => commands::diff::diff(options),
        Command::Export(options) => commands::export::export(options),
        Command::Status(options) => commands::status::status(options),
        Command::Top(options) => commands::top::top(options),
        Command::Daemon(options) => commands::daemon::daemon(options),
        Command::Replay(options) => commands::replay::replay(options),
        Command::Show(options) => commands::show::show(options),
        Command::Sim(options) => commands::sim::sim(options),
        Command::Snapshot(Snapshot::Record(options)) => commands::snapshot::record(options),
        Command::Snapshot(Snapshot::Prefetch(options)) => commands::snapshot::prefetch(options),
        Command::Bench(options) => commands::bench::bench(options),
    };
    result.map_or_else(
        |error| {
            output::note(&format!("error: {error:#}"));
            failed
        },
        |()| 0,
    )
}
