//! The alarm signals the whole process, so its test runs on the main thread, with no other.

use libtest_mimic::{Arguments, Completion, Failed, Trial};
use pagefit_linux::Pid;
use pagefit_linux::capabilities::Capabilities;
use pagefit_linux::perf::FaultAlarm;
use pagefit_linux::signals::SignalSet;
use rustix::mm::{MapFlags, ProtFlags};
use std::path::Path;
use std::process::ExitCode;
use std::ptr;
use std::time::Duration;

/// Takes a few dozen faults, and returns whether the alarm went off.
fn rings() -> bool {
    let (page, access) = (rustix::param::page_size(), ProtFlags::READ | ProtFlags::WRITE);
    for _ in 0..40 {
        // SAFETY: a new mapping, written only at its start.
        unsafe {
            let map = rustix::mm::mmap_anonymous(ptr::null_mut(), page, access, MapFlags::PRIVATE);
            map.unwrap().cast::<u8>().write_volatile(1);
        }
    }
    let signal = SignalSet::of(&[libc::SIGCHLD]).take(Duration::from_millis(100));
    signal.is_some_and(|signal| signal.from_descriptor)
}

fn rings_once() -> Result<Completion, Failed> {
    if !Capabilities::probe(Path::new("/")).perf {
        return Ok(Completion::ignored_with("perf events are denied"));
    }
    SignalSet::of(&[libc::SIGCHLD]).block();
    let mut alarm = FaultAlarm::open(Pid(0), 16)?;
    assert!(!rings());
    for _ in 0..2 {
        (0..9).for_each(|_| alarm.set());
        assert!(rings() && !rings());
    }
    Ok(Completion::Completed)
}

fn main() -> ExitCode {
    let arguments = Arguments { test_threads: Some(1), ..Arguments::from_args() };
    let trial = Trial::ignorable_test("an_alarm_rings_once_however_often_it_is_set", rings_once);
    libtest_mimic::run(&arguments, vec![trial]).exit_code()
}
