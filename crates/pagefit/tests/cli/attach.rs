//! `attach`, `--undo` and `top`, on servers that are already running. Their owner needs
//! `--pause-threads` to change them.

use crate::support::{Stage, is_full, is_root, require};
use pagefit_linux::process::{ProcDir, descendants};
use pagefit_linux::{Pid, signals};
use pagefit_types::profile::Profile;
use serde_json::Value;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

const MIB: u64 = 1 << 20;

/// A background process that does not outlive its test.
struct Running(Child);

impl Running {
    fn start(stage: &Stage, command: &str) -> Self {
        let mut command = stage.command(&format!("exec {command}"));
        Self(command.stdout(Stdio::piped()).spawn().unwrap())
    }

    /// Starts a scenario of `service`, and waits until it is ready.
    fn server(stage: &Stage, command: &str) -> Self {
        let mut server = Self::start(stage, command);
        BufReader::new(server.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        server
    }

    fn attach(&self, stage: &Stage, flags: &str) -> Self {
        Self::start(
            stage,
            &format!(
                "pagefit attach --pause-threads {} --stall-limit 50ms {flags} 2>/dev/null",
                self.pid()
            ),
        )
    }

    fn pid(&self) -> Pid {
        Pid(self.0.id() as i32)
    }

    fn folder(&self) -> ProcDir {
        ProcDir::open(Path::new("/"), self.pid()).unwrap()
    }

    /// The huge memory of it and of each descendant, by the kernel's own count.
    fn huge(&self) -> Vec<u64> {
        let top = self.folder();
        let huge = |folder: ProcDir| {
            let text = folder.text("smaps_rollup").unwrap_or_default();
            let lines =
                text.lines().filter(|l| l.starts_with("AnonHuge") || l.starts_with("ShmemPmd"));
            lines.map(|l| l.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() << 10).sum()
        };
        [top].into_iter().chain(descendants(Path::new("/"), self.pid())).map(huge).collect()
    }

    fn await_huge(&self, mib: &[u64]) {
        let wanted: Vec<u64> = mib.iter().map(|mib| mib * MIB).collect();
        eventually(|| self.huge() == wanted, || format!("{:?} is not {wanted:?}", self.huge()));
    }

    /// Asks it to end, which it must do well. Returns what it printed.
    fn end(mut self) -> String {
        signals::send(self.pid(), libc::SIGTERM, None);
        let out = self.0.stdout.take().map(|out| std::io::read_to_string(out).unwrap());
        assert!(self.0.wait().unwrap().success(), "{out:?}");
        out.unwrap_or_default()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn eventually(holds: impl Fn() -> bool, complaint: impl Fn() -> String) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !holds() {
        assert!(Instant::now() < deadline, "{}", complaint());
        std::thread::sleep(Duration::from_millis(50));
    }
}

fn undo(stage: &Stage, server: &Running) -> Value {
    stage.json(&format!("pagefit attach --pause-threads {} --undo --json", server.pid()))
}

#[test]
fn a_server_is_tried_tuned_and_put_back() {
    let stage = Stage::tunable(&["service"]);
    let server = Running::server(&stage, "service private");
    let pid = server.pid();
    let answer =
        stage.json(&format!("pagefit attach --pause-threads {pid} --dry-run --for 1500ms --json"));
    assert_eq!((&answer["would_help"], server.huge()), (&true.into(), vec![0]));
    assert!(
        stage
            .ok(&format!("pagefit attach --pause-threads {pid} --undo"))
            .0
            .contains("nothing to undo")
    );

    let tuner = server.attach(&stage, "");
    server.await_huge(&[64]);
    // Another user has other journals.
    for (journals, flag) in
        [("journals", "--undo"), ("journals", "--for 1s"), ("other", "--for 1s")]
    {
        let second =
            format!("PAGEFIT_JOURNALS={journals} pagefit attach --pause-threads {pid} {flag}");
        assert!(stage.fails(&second, 1).contains("another pagefit"));
    }
    assert!(tuner.end().contains("64 MiB of 128 MiB on huge pages"));
    assert_eq!(server.huge(), [64 * MIB]);

    assert_eq!((&undo(&stage, &server)["split"], server.huge()), (&(64 * MIB).into(), vec![0]));
    server.end();
    assert_eq!(stage.ok("ls journals").0, "");
}

#[test]
fn a_dry_run_passes_its_budgets_on_and_does_not_judge_an_idle_server() {
    let stage = Stage::tunable(&["service"]);
    stage.require_perf();
    let server = Running::server(&stage, "service private");
    let dry_run = format!("pagefit attach {} --dry-run --for 1500ms", server.pid());
    let said = stage.ok(&format!("{dry_run} --huge-budget 45%")).0;
    assert!(said.ends_with(" --huge-budget 45%\n"), "{said}");
    signals::send(server.pid(), libc::SIGSTOP, None);
    assert!(stage.ok(&dry_run).0.contains("it was idle"));
}

#[test]
fn attach_measures_the_gain_against_blocks_that_it_holds_back_for_a_while() {
    let stage = Stage::paced(&["service"]);
    let server = Running::server(&stage, "service large");
    let tuner = Running::start(
        &stage,
        &format!(
            "pagefit attach --pause-threads {} --stall-limit 250ms --json 2>/dev/null",
            server.pid()
        ),
    );
    eventually(
        || (400 * MIB..512 * MIB).contains(&server.huge()[0]),
        || "nothing was held back".into(),
    );
    server.await_huge(&[512]);
    std::thread::sleep(Duration::from_secs(2));
    let summary: Value = serde_json::from_str(&tuner.end()).unwrap();
    let share =
        |key: &str| summary["processes"][0][key].as_f64().unwrap_or_else(|| panic!("{summary}"));
    assert!(share("stalled_before") >= share("stalled_after") && share("stalled_after") > 20.0);
    server.end();
}

#[test]
fn roots_undo_says_that_the_owner_has_something_to_undo() {
    require(is_root(), "it needs root");
    let stage = Stage::tunable(&["service"]).by_default();
    let server = Running::server(&stage, "service private hints");
    let (pid, usual) = (server.pid(), "env -u PAGEFIT_JOURNALS pagefit");
    stage.ok(&format!("{usual} apply --pause-threads hints --pid {pid} --huge-budget 16M"));
    let undo = format!("pagefit attach {pid} --undo");
    let done = stage.command_as_caller(&format!("PAGEFIT_JOURNALS=roots {undo}")).output().unwrap();
    let said = String::from_utf8_lossy(&done.stderr);
    assert!(!done.status.success() && said.contains(&format!("'#65534' {undo}")), "{said}");
    stage.ok(&format!("{usual} attach --pause-threads {pid} --undo"));
    assert_eq!(server.huge(), [0]);
    server.end();
}

#[test]
fn journals_are_in_the_users_state_folder_at_any_login_and_old_ones_are_found() {
    require(is_root(), "it needs root");
    let stage = Stage::tunable(&["service"]);
    let server = Running::server(&stage, "service private hints");
    stage.ok("mkdir home other; echo user:x:65534:65534::$PWD/home:/bin/sh >passwd");
    let login = |command: &str| {
        let user = "setpriv --reuid=65534 --regid=65534 --clear-groups env -u PAGEFIT_JOURNALS";
        let script =
            format!("unshare -m sh -c 'mount --bind passwd /etc/passwd && {user} {command}'");
        let done = stage.command_as_caller(&script).output().unwrap();
        assert!(done.status.success(), "{command}: {done:?}");
    };
    let apply =
        format!("pagefit apply --pause-threads hints --pid {} --huge-budget 16M", server.pid());
    let elsewhere = "HOME=$PWD/other XDG_STATE_HOME=$PWD/other XDG_RUNTIME_DIR=$PWD/other";
    for (setting, in_state) in [(elsewhere, "1\n"), ("PAGEFIT_JOURNALS=/tmp/pagefit-65534", "0\n")]
    {
        login(&format!("{setting} {apply}"));
        assert_eq!(server.huge(), [16 * MIB]);
        assert_eq!(stage.ok("find home/.local/state/pagefit -type f | wc -l").0, in_state);
        login(&format!("pagefit attach --pause-threads {} --undo", server.pid()));
        assert_eq!(server.huge(), [0]);
    }
    server.end();
}

#[test]
fn undo_works_after_a_kill_and_says_what_a_fork_holds() {
    let stage = Stage::tunable(&["service"]);
    let server = Running::server(&stage, "service private");
    let tuner = server.attach(&stage, "");
    server.await_huge(&[64]);
    drop(tuner);
    signals::send(server.pid(), libc::SIGUSR1, None);
    server.await_huge(&[64, 64]);
    let held = undo(&stage, &server);
    assert_eq!((&held["split"], &held["forked"]), (&0.into(), &(64 * MIB).into()));
    signals::send(server.pid(), libc::SIGUSR1, None);
    server.await_huge(&[64]);
    assert_eq!((&undo(&stage, &server)["split"], server.huge()), (&(64 * MIB).into(), vec![0]));
    server.end();
}

#[test]
fn undo_takes_back_what_apply_did() {
    let stage = Stage::tunable(&["service"]);
    let server = Running::server(&stage, "service private hints");
    stage.ok(&format!(
        "pagefit apply --pause-threads hints --pid {} --huge-budget 16M",
        server.pid()
    ));
    assert_eq!((&undo(&stage, &server)["split"], server.huge()), (&(16 * MIB).into(), vec![0]));
    server.end();
}

#[test]
fn the_budget_holds_over_many_visits() {
    let stage = Stage::tunable(&["service"]);
    let server = Running::server(&stage, "service gappy");
    let (pid, budget) = (server.pid(), "--budget 256K");
    stage.ok("pagefit plan hints -o plan");
    for _ in 0..2 {
        stage.ok(&format!("pagefit apply --pause-threads hints --pid {pid} {budget}"));
        stage.ok(&format!("pagefit attach --pause-threads {pid} --plan plan {budget} --for 600ms"));
        assert_eq!(server.huge(), [8 * MIB]);
    }
    server.end();
}

#[test]
fn undo_leaves_the_huge_pages_that_the_program_has_asked_for() {
    let stage = Stage::tunable(&["service"]);
    let server = Running::server(&stage, "service gappy");
    let pid = server.pid();
    stage.ok(&format!("pagefit apply --pause-threads hints --pid {pid} --budget 256K"));
    stage.ok(&format!("kill -USR1 {pid}; until grep -q ' hg' /proc/{pid}/smaps; do :; done"));
    let undone = undo(&stage, &server);
    assert_eq!((&undone["split"], &undone["wanted"]), (&0.into(), &(8 * MIB).into()));
    server.end();
}

#[test]
fn nothing_is_added_to_a_file_in_dev_shm() {
    let stage = Stage::tunable(&["service"]);
    let server = Running::server(&stage, "service gappy /dev/shm/pagefit-test-$$");
    let said = stage
        .ok(&format!("pagefit apply --pause-threads hints --pid {} --budget 50%", server.pid()))
        .0;
    assert!(said.contains("on tmpfs") && server.huge() == [0], "{said}");
    server.end();
}

#[test]
fn a_thread_is_not_taken_for_its_process() {
    let stage = Stage::tunable(&["service"]);
    let server = Running::server(&stage, "service busy");
    let (pid, threads) = (server.pid(), server.folder().threads());
    let said = stage.fails(&format!("pagefit attach --pause-threads {}", threads[1]), 1);
    assert!(said.contains(&format!("a thread of process {pid}")), "{said}");
    server.end();
}

#[test]
fn ctrl_z_never_leaves_a_thread_paused() {
    let stage = Stage::tunable(&["service", "deny"]);
    let server = Running::server(&stage, "service private");
    // The kernel ignores SIGTSTP in a group that no shell could continue.
    let record = format!(
        "exec deny perf_event_open errno pagefit record --pause-threads -o p --pid {}",
        server.pid()
    );
    let recorder = stage.command(&record).process_group(0).stderr(Stdio::null()).spawn().unwrap();
    let (recorder, folder) = (Running(recorder), server.folder());
    let is_traced = || !folder.text("status").unwrap().contains("TracerPid:\t0");
    for _ in 0..50 {
        let deadline = Instant::now() + Duration::from_secs(60);
        while !is_traced() {
            assert!(Instant::now() < deadline);
        }
        signals::send(recorder.pid(), libc::SIGTSTP, None);
        eventually(|| recorder.folder().stat().unwrap().state == 'T', || "it runs on".into());
        assert!(!is_traced());
        signals::send(recorder.pid(), libc::SIGCONT, None);
    }
    drop(recorder);
    server.end();
}

#[test]
fn a_thread_that_often_sleeps_is_sampled_seldom_and_still_judged_and_tuned() {
    let stage = Stage::paced(&["service"]);
    stage.require_perf();
    let server = Running::server(&stage, "service requests hot");
    std::thread::sleep(Duration::from_millis(300));
    let record =
        format!("pagefit record --source timer --json -o p --for 6s --pid {}", server.pid());
    let verdict = stage.json(&record);
    let profile = Profile::from_json(&std::fs::read(stage.path("p")).unwrap()).unwrap();
    let rate = profile.miss_count() as f64 / profile.cpu_seconds;
    eprintln!("{rate} a second; {verdict}");
    // A steady clock gives ten misses a second for each percent of time that waits.
    let stalled = verdict["stalled"].as_f64().unwrap();
    assert!(stalled > 25.0 && rate < 7.0 * stalled, "{rate} a second; {verdict}");
    let tuner = server.attach(&stage, "");
    server.await_huge(&[64]);
    tuner.end();
    server.end();
}

#[test]
fn a_child_that_starts_later_is_tuned_and_put_back() {
    let stage = Stage::tunable(&["service"]);
    let server = Running::server(&stage, "service parent");
    let tuner = server.attach(&stage, "");
    std::thread::sleep(Duration::from_millis(300));
    signals::send(server.pid(), libc::SIGUSR1, None);
    server.await_huge(&[0, 64]);
    tuner.end();
    assert_eq!((&undo(&stage, &server)["split"], server.huge()), (&(64 * MIB).into(), vec![0, 0]));
    server.end();
}

#[test]
fn shared_memory_is_tuned_once_for_all_its_workers() {
    let stage = Stage::tunable(&["service"]);
    let server = Running::server(&stage, "service shared");
    let tuner = server.attach(&stage, "--json");
    server.await_huge(&[0, 64, 64]);
    let summary: Value = serde_json::from_str(&tuner.end()).unwrap();
    assert_eq!(summary["huge"], 64 * MIB, "{summary}");
    assert_eq!(undo(&stage, &server)["shared"], 64 * MIB);
    server.end();
}

#[test]
fn misaligned_shared_memory_is_named_with_its_fix() {
    let stage = Stage::tunable(&["service"]);
    let server = Running::server(&stage, "service shared misaligned");
    for flag in ["--dry-run", ""] {
        let said =
            stage.ok(&format!("pagefit attach --pause-threads {} --for 2s {flag}", server.pid())).0;
        assert!(said.contains("boundary") && said.contains("shmem_enabled"), "{said}");
    }
    server.end();
}

#[test]
fn a_save_copies_no_huge_page_and_those_it_tore_are_mended() {
    Stage::tunable(&["service"]).ok(
        "service saver >ready & until [ -s ready ]; do sleep 0.1; done; pagefit attach --pause-threads $! --stall-limit 50ms; wait $!",
    );
}

#[test]
fn the_stall_limit_sets_the_pace() {
    let stage = Stage::paced(&["service"]);
    let server = Running::server(&stage, "service private hints");
    stage.ok("pagefit plan hints -o plan");
    let attach = |limit| {
        format!(
            "pagefit attach --pause-threads {} --plan plan --for 1s --stall-limit {limit}",
            server.pid()
        )
    };
    // No collapse is that quick, so each quarter of a second has at most one.
    let said = stage.ok(&attach("0.05ms")).0;
    assert!(
        (2 * MIB..=10 * MIB).contains(&server.huge()[0]) && said.contains("it is queued"),
        "{said}"
    );
    stage.ok(&attach("250ms"));
    assert!(server.huge()[0] > 10 * MIB);
    server.end();
}

#[test]
fn a_server_in_other_namespaces_is_tuned_and_its_functions_are_named() {
    let stage = Stage::tunable(&["service"]);
    stage.require_namespaces();
    // Its program lies on a file system that only it can see.
    let inside = "mkdir own; mount -t tmpfs none own; cp service own/; exec own/service private";
    let server = Running::server(
        &stage,
        &format!("unshare -rmpnf --kill-child --mount-proc sh -ec '{inside}'"),
    );
    stage.ok(&format!(
        "pagefit record -o p --pid {} --for 1s && grep -q follow_ring p",
        server.pid()
    ));
    let tuner = server.attach(&stage, "");
    server.await_huge(&[0, 64]);
    tuner.end();
    assert_eq!(undo(&stage, &server)["split"], 64 * MIB);
}

#[test]
fn the_owner_of_a_filtered_server_is_told_why_it_cannot_be_tuned() {
    let stage = Stage::tunable(&["service", "deny"]);
    let server = Running::server(&stage, "deny madvise kill service private");
    let attach = format!("pagefit attach --pause-threads {} --stall-limit 50ms", server.pid());
    assert!(stage.fails(&attach, 1).contains("filters its own"));
    server.end();
}

#[test]
fn root_tunes_another_users_filtered_server() {
    require(is_root(), "it needs root");
    let stage = Stage::tunable(&["service", "deny"]);
    let server = Running::server(&stage, "deny madvise kill service private");
    let attach = format!("pagefit attach {} --stall-limit 50ms", server.pid());
    let mut tuner = stage.command_as_caller(&format!("PAGEFIT_JOURNALS=roots exec {attach}"));
    let tuner = Running(tuner.stdout(Stdio::piped()).spawn().unwrap());
    server.await_huge(&[64]);
    tuner.end();
    server.end();
}

#[test]
fn the_owner_must_ask_for_threads_to_be_paused() {
    let stage = Stage::tunable(&["service", "deny"]).by_default();
    let server = Running::server(&stage, "service private hints");
    let pid = server.pid();
    for command in [
        format!("pagefit attach {pid}"),
        format!("pagefit apply hints --pid {pid}"),
        format!("deny perf_event_open errno pagefit record -o p --pid {pid}"),
        "deny perf_event_open errno pagefit record -o p -- touch ran".into(),
    ] {
        let said = stage.fails(&command, 1);
        assert!(said.contains("--pause-threads"), "{said}");
    }
    assert!(server.huge() == [0] && !stage.path("ran").exists());
    server.end();
}

#[test]
fn root_tunes_and_undoes_without_ptrace_or_samples() {
    require(is_root(), "it needs root");
    let stage = Stage::tunable(&["service", "deny"]);
    let server = Running::server(&stage, "service gappy");
    for (flags, mib) in [("--for 2s --budget 50%", 64), ("--undo", 0)] {
        let attach = format!("pagefit attach {} --stall-limit 250ms {flags}", server.pid());
        let denied = format!("PAGEFIT_JOURNALS=roots deny ptrace,perf_event_open kill {attach}");
        let done = stage.command_as_caller(&denied).output().unwrap();
        assert!(done.status.success() && server.huge() == [mib * MIB], "{done:?}");
    }
    server.end();
}

#[test]
fn apply_keeps_to_the_stall_limit_and_says_when_its_process_has_ended() {
    let stage = Stage::tunable(&["service"]);
    let server = Running::server(&stage, "service private hints");
    // No collapse is that quick, so each quarter of a second has at most one.
    let apply = format!("pagefit apply hints --pause-threads --pid {}", server.pid());
    let began = Instant::now();
    let mut applying = Running::start(&stage, &format!("{apply} --stall-limit 0.05ms 2>&1"));
    eventually(|| server.huge()[0] > 0, || "nothing was collapsed".into());
    std::thread::sleep(Duration::from_millis(500));
    let blocks = server.huge()[0] / (2 * MIB);
    assert!(u128::from(blocks) <= 1 + began.elapsed().as_millis() / 250, "{blocks} blocks");
    drop(server);
    let said = std::io::read_to_string(applying.0.stdout.take().unwrap()).unwrap();
    assert!(!applying.0.wait().unwrap().success() && said.contains("has ended"), "{said}");
}

#[test]
fn a_reused_pid_is_neither_tuned_nor_undone() {
    let stage = Stage::tunable(&["service"]);
    stage.require_namespaces();
    let script = r#"
        service private >first & old=$!; until [ -s first ]; do sleep 0.1; done
        pagefit attach --pause-threads $old & tuner=$!
        until grep -q "AnonHugePages: *[1-9]" /proc/$old/smaps_rollup; do sleep 0.1; done
        while kill -STOP $tuner; sleep 0.1; ! grep -q "TracerPid:.0" /proc/$old/status; do kill -CONT $tuner; sleep 0.1; done
        kill -9 $old; wait $old
        echo $((old - 1)) >/proc/sys/kernel/ns_last_pid
        service private >second & [ $! = $old ] || exit 1
        until [ -s second ]; do sleep 0.1; done
        kill -CONT $tuner; wait $tuner
        grep -q "AnonHugePages: *0" /proc/$old/smaps_rollup && pagefit attach --pause-threads $old --undo"#;
    let said = stage.ok(&format!("unshare -rpf --mount-proc bash -c '{script}'")).0;
    assert!(said.contains("nothing to undo"), "{said}");
}

#[test]
fn a_busy_threaded_program_is_unharmed_by_many_cycles() {
    let stage = Stage::tunable(&["service", "deny"]);
    let server = Running::server(&stage, "service busy");
    let (pid, cycles) = (server.pid(), if is_full() { 1000 } else { 100 });
    stage.ok(&format!("pagefit record -o p --pid {pid} --for 2s && pagefit plan p -o plan"));
    let mut changed = 0;
    for cycle in 0..3 * cycles {
        if cycle >= cycles && changed > cycles / 4 {
            break;
        }
        // On busy cores, so short an attach ends before it has begun. Longer ones make up for that.
        let millis = (5 + cycle % 23) << (3 * (cycle / cycles));
        let filter = ["", "deny perf_event_open errno"][cycle % 2];
        let attach = format!(
            "{filter} pagefit attach --pause-threads {pid} --plan plan --for {millis}ms --json"
        );
        changed += usize::from(stage.json(&attach)["processes"][0]["collapsed"].as_u64() > Some(0));
        if cycle % 10 == 9 {
            // This one is killed with a thread in its hands, and undo follows at once.
            let tuner = server.attach(&stage, "--plan plan");
            let (folder, deadline) = (server.folder(), Instant::now() + Duration::from_secs(1));
            let is_paused = |&thread: &Pid| folder.thread_stat(thread).unwrap().state == 't';
            while !folder.threads().iter().any(is_paused) && Instant::now() < deadline {}
            drop(tuner);
            undo(&stage, &server);
        }
    }
    assert!(changed > cycles / 4, "only {changed} cycles changed anything");
    server.end();
}

macro_rules! scenarios {
    ($($name:ident: $scenario:literal, $flags:literal, $says:literal;)*) => {$(
        #[test]
        fn $name() {
            let stage = Stage::tunable(&["memory"]);
            let scope = stage.capabilities()["yama_ptrace_scope"].as_i64();
            require(scope <= Some(0), "Yama lets only root attach");
            let attach = format!("pagefit attach --pause-threads $! --stall-limit 50ms {} >&2", $flags);
            stage.says(&format!("memory {} & sleep 0.2; {attach}; wait $!", $scenario), $says);
        }
    )*};
}

scenarios! {
    a_sparse_arena_stays_within_budget: "sparse", "", "would exceed --budget";
    freed_memory_stays_free: "freed", "", "on huge pages";
    lazily_freed_memory_is_not_taken_back: "lazy", "", "MADV_FREE";
    stacks_are_left_alone: "threads", "", "on huge pages";
    a_range_that_opted_out_stays_out: "opt-out-range", "", "opted out";
    no_mapping_is_split_in_a_vast_process: "vast", "", "on huge pages";
    scarce_huge_pages_follow_the_heat: "scarce", "--huge-budget 32M", "on huge pages";
    a_debugged_child_is_skipped: "debugged", "", "a debugger is attached";
}

#[test]
fn top_puts_the_process_that_would_gain_first_and_shows_names_as_text() {
    let stage = Stage::paced(&["service", "pattern", "memory", "deny"]);
    stage.require_namespaces();
    stage.require_perf();
    let script = r#"
        name=$(printf "hot\033[2J"); cp service "$name"
        "./$name" private >ready & until [ -s ready ]; do sleep 0.1; done
        sleep 60 | memory hold >idle & until [ -s idle ]; do sleep 0.1; done
        pagefit top --for 1500ms --json >json; pagefit top --for 1s >table
        deny perf_event_open errno pagefit top --for 300ms --json >blind
        ! grep -q "AnonHugePages: *[1-9]" /proc/[0-9]*/smaps_rollup"#;
    stage.says(&format!("unshare -rpf --mount-proc bash -ec '{script}'"), "perf events are denied");
    let column = |file: &str, key: &str| {
        let rows = stage.json(&format!("cat {file}"))["processes"].as_array().unwrap().clone();
        Value::from_iter(rows.iter().map(|row| row[key].clone()))
    };
    assert_eq!(column("json", "would_help"), serde_json::json!([true, false]));
    assert_eq!(column("blind", "would_help"), serde_json::json!([null, null]));
    assert_eq!(column("blind", "name"), column("json", "name"));
    assert!(stage.ok("cat table").0.contains("yes     hot\\u{1b}[2J\n"));
}

#[test]
fn a_server_that_forks_to_save_is_left_on_small_pages_unless_a_flag_asks() {
    let stage = Stage::tunable(&["service"]);
    for (flag, stays) in [("", 0), ("--keep", 64)] {
        let server = Running::server(&stage, "service writer");
        let tuner = server.attach(&stage, &format!("--json {flag}"));
        for huge in [&[64][..], &[0, 64]] {
            server.await_huge(huge);
            signals::send(server.pid(), libc::SIGUSR1, None);
        }
        server.await_huge(&[64]);
        let summary: Value = serde_json::from_str(&tuner.end()).unwrap();
        let forks = summary["processes"].as_array().unwrap().iter().any(|own| own["forks"] == true);
        assert_eq!((forks, server.huge()), (true, vec![stays * MIB]));
        server.end();
    }
}

/// What `pagefit status` says of a tuner's one service.
fn status(stage: &Stage, tuner: &Running) -> Value {
    let all = stage.json("pagefit status --json")["tuners"].take();
    let own = all.as_array().unwrap().iter().find(|own| own["pid"] == tuner.pid().0);
    own.map_or(Value::Null, |own| own["services"][0].clone())
}

#[test]
fn the_status_gives_what_is_done_and_how_long_the_rest_will_take() {
    let stage = Stage::tunable(&["service"]);
    let server = Running::server(&stage, "service private");
    let slow =
        format!("pagefit attach --pause-threads {} --stall-limit 0.2ms 2>/dev/null", server.pid());
    let tuner = Running::start(&stage, &slow);
    eventually(
        || status(&stage, &tuner)["seconds_left"].as_f64() > Some(3.0),
        || "no time is given".into(),
    );
    tuner.end();
    let tuner = server.attach(&stage, "");
    eventually(|| status(&stage, &tuner)["huge"] == 64 * MIB, || "it is not huge".into());
    let (found, said) = (status(&stage, &tuner), stage.ok("pagefit status").0);
    assert_eq!(
        (&found["pids"][0], &found["left_small"]["reason"]),
        (&server.pid().0.into(), &"cold".into())
    );
    assert!(
        said.contains(&format!("service ({}): settled\n    64 MiB of 128 MiB", server.pid())),
        "{said}"
    );
    assert!(
        stage
            .ok(&format!("pagefit doctor {}", server.pid()))
            .0
            .contains("pagefit attach is tuning it")
    );
    let pid = tuner.pid();
    drop(tuner);
    assert!(!stage.ok("pagefit status").0.contains(&format!("({pid})")));
    server.end();
}

#[test]
fn the_status_and_top_name_the_run_that_tunes_a_program() {
    let stage = Stage::tunable(&["service"]);
    stage.require_namespaces();
    let script = r#"
        name=$(printf "hot\033[2J"); cp service "$name"
        pagefit run -- "./$name" private >ready &
        until pagefit status | grep -q "hot.u{1b}"; do sleep 0.1; done
        pagefit status; pagefit top --for 200ms"#;
    let said = stage.ok(&format!("unshare -rpf --mount-proc bash -ec '{script}'")).0;
    assert!(
        said.starts_with("pagefit run (") && said.contains("tuned: run  hot\\u{1b}[2J\n"),
        "{said}"
    );
}

#[test]
fn a_unit_or_a_cgroup_is_tuned_and_put_back_and_no_other() {
    let stage = Stage::paced(&["service"]);
    stage.require_namespaces();
    let script = r#"
        for name in db db.service.service; do
            service private >ready & until [ -s ready ]; do sleep 0.1; done; rm ready
            echo 0::/system.slice/$name.service/inner >$name
            mount --no-canonicalize --bind $name /proc/$!/cgroup; all="$all $!"
        done
        huge() { for pid in $all; do grep AnonHuge /proc/$pid/smaps_rollup | tr -dc 0-9; echo; done; }
        for target in "--unit db" "--cgroup /sys/fs/cgroup/system.slice/db.service/"; do
            pagefit attach --pause-threads $target --stall-limit 50ms >&2 &
            until [ $(huge | head -1) = 65536 ]; do sleep 0.1; done
            kill $!; wait $!; huge
            pagefit attach --pause-threads $target --undo >&2; huge
        done
        ! pagefit attach --unit d"#;
    let (sizes, said) = stage.ok(&format!("unshare -rpf --mount-proc bash -ec '{script}'"));
    assert_eq!(sizes, "65536\n0\n0\n0\n".repeat(2));
    assert!(
        said.contains("attach --unit db --undo") && said.contains("no process runs in unit d\n"),
        "{said}"
    );
}

#[test]
fn the_doctor_gives_postgresql_its_steps_and_its_own_way_beside_them() {
    let stage = Stage::tunable(&["service"]);
    let pool = pagefit_linux::thp::hugetlb_pool(Path::new("/"));
    require(
        pool.is_some_and(|pool| pool.1.0 <= 64 * MIB),
        "it needs HugeTLB pages of 64 MiB or less",
    );
    let (reserved, page) = pool.unwrap();
    stage.ok("cp service postgres");
    for (command, ways) in [
        ("postgres shared misaligned", 2),
        ("service shared misaligned", 1),
        ("postgres shared", 0),
    ] {
        let server = Running::server(&stage, command);
        let report = stage.json(&format!("pagefit doctor --json {}", server.pid()));
        assert_eq!(report["ways"].as_array().unwrap().len(), ways, "{report}");

        assert_eq!(
            report
                .to_string()
                .contains(&format!("vm.nr_hugepages = {}'", reserved + 64 * MIB / page.0 + 1)),
            ways == 2
        );
        server.end();
    }
    assert!(stage.fails("pagefit doctor 99999999", 1).contains("no running program"));
}

#[test]
fn each_of_200_forked_workers_is_tuned() {
    require(is_full(), "it takes 3 GiB, and is for make test-full");
    let stage = Stage::paced(&["service"]);
    let server = Running::server(&stage, "service pool");
    let tuner = server.attach(&stage, "");
    let tuned = || server.huge().iter().filter(|&&size| size >= 14 * MIB).count();
    for least in [50, 200] {
        eventually(|| tuned() >= least, || format!("only {} are tuned", tuned()));
    }
    eprintln!("{}", tuner.end());
    server.end();
}

#[test]
fn a_file_on_any_tmpfs_is_tuned() {
    let stage = Stage::tunable(&["service"]);
    stage.require_namespaces();
    let inside = "mkdir cache; mount -t tmpfs none cache; exec service shared-file cache/table";
    let server = Running::server(&stage, &format!("unshare -rm sh -ec '{inside}'"));
    let tuner = server.attach(&stage, "");
    server.await_huge(&[64]);
    tuner.end();
    server.end();
}
