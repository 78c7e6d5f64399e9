//! `attach`, on servers that are already running. Their owner needs `--pause-threads` to change them.

use crate::running::*;
use crate::support::{Stage, is_full, is_root, require};
use pagefit_linux::{Pid, signals};
use pagefit_types::profile::Profile;
use serde_json::Value;
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::time::{Duration, Instant};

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
        (2 * MIB..=10 * MIB).contains(&server.huge()[0]) && said.contains("are paced"),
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
            let stage = Stage::tunable(&["memory", "budgets", "obstacles"]);
            let scope = stage.capabilities()["yama_ptrace_scope"].as_i64();
            require(scope <= Some(0), "Yama lets only root attach");
            let attach = format!("pagefit attach --pause-threads $! --stall-limit 50ms {} >&2", $flags);
            stage.says(&format!("{} & sleep 0.2; {attach}; wait $!", $scenario), $says);
        }
    )*};
}

scenarios! {
    a_sparse_arena_stays_within_budget: "budgets sparse", "", "would exceed --budget";
    freed_memory_stays_free: "budgets freed", "", "on huge pages";
    lazily_freed_memory_is_not_taken_back: "budgets lazy", "", "MADV_FREE";
    stacks_are_left_alone: "obstacles threads", "", "on huge pages";
    a_range_that_opted_out_stays_out: "obstacles opt-out-range", "", "opted out";
    no_mapping_is_split_in_a_vast_process: "obstacles vast", "", "on huge pages";
    scarce_huge_pages_follow_the_heat: "memory scarce", "--huge-budget 32M", "on huge pages";
    a_debugged_child_is_skipped: "obstacles debugged", "", "a debugger is attached";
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
