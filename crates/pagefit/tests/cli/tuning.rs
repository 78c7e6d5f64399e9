//! What `run` makes huge, and what it leaves. The programs check their own memory.

use crate::support::{Stage, is_root, require, thp_is_always};

macro_rules! scenarios {
    ($($name:ident: $script:literal, $says:literal;)*) => {$(
        #[test]
        fn $name() {
            Stage::paced(&["memory", "fills", "budgets", "obstacles", "deny"]).says($script, $says);
        }
    )*};
}

scenarios! {
    hot_memory_gets_huge_pages_and_cold_does_not: "pagefit run -- memory hot", "too few TLB misses";
    dense_memory_needs_no_samples: "deny perf_event_open errno pagefit run -- memory planned 64", "64 MiB of";
    without_samples_a_sparse_arena_stays_within_budget: "deny perf_event_open errno pagefit run -- budgets sparse", "would exceed --budget";
    pauses_give_samples_where_perf_is_denied: "deny perf_event_open errno pagefit run --pause-threads --json -- memory hot", "timer (ptrace)";
    it_tunes_where_perf_is_punished: "deny perf_event_open,process_madvise kill pagefit run -- memory planned 64", "on huge pages";
    a_program_whose_main_thread_has_exited_is_tuned: "pagefit run -- obstacles main-exits", "of 128 MiB on huge";
    a_buffer_above_a_guard_is_no_stack: "pagefit run -- obstacles guarded", "on huge pages";
    added_memory_stays_counted_when_its_mapping_is_protected: "pagefit run --budget 8M -- budgets sealed", "would exceed --budget";
    it_tunes_where_looking_into_processes_is_punished: "deny kcmp,get_robust_list,process_vm_writev,sched_setaffinity kill pagefit run -- obstacles guarded", "on huge pages";
    a_new_phase_is_followed: "pagefit run -- memory phases", "128 MiB of";
    scarce_huge_pages_follow_the_heat: "pagefit run --huge-budget 32M -- memory scarce", "on huge pages";
    huge_pages_that_others_made_count_against_the_cap: "pagefit run --huge-budget 48M -- memory crowded", "--huge-budget is used up";
    the_summary_takes_no_credit_for_the_programs_own_huge_pages: "pagefit run --huge-budget 48M -- memory crowded", "32 MiB would be huge without it";
    children_of_scripts_are_tuned: "pagefit run -- sh -c '(sleep 0.2; exec memory hot) & wait $!'", "memory (";
    a_child_of_another_program_is_named_with_its_fix: "deny perf_event_open errno pagefit run -- perl -e 'system @ARGV' memory untouched", "or give --pause-threads";
    pauses_reach_such_a_child: "pagefit run --pause-threads -- perl -e 'exit !!system @ARGV' memory hot", "memory (";
    filling_ahead_into_holes_stays_within_budget: "pagefit run -- fills runs", "on huge pages";
    sparse_arena_stays_within_budget: "pagefit run -- budgets sparse", "would exceed --budget";
    added_memory_is_remembered_across_mremap_fork_and_free: "pagefit run --budget 16M -- budgets forgetful", "on huge pages";
    forked_children_do_not_multiply_the_budget: "pagefit run --pause-threads -- budgets family", "smaller processes";
    lazily_freed_memory_is_not_taken_back: "pagefit run -- budgets lazy", "MADV_FREE";
    freed_memory_stays_free: "pagefit run -- budgets freed", "on huge pages";
    nothing_shared_is_collapsed_until_the_child_ends: "pagefit run -- obstacles shared", "on huge pages";
    stacks_are_left_alone_among_thousands_of_threads: "pagefit run -- obstacles threads", "on huge pages";
    a_range_that_opted_out_stays_out: "pagefit run -- obstacles opt-out-range", "opted out";
    a_process_that_opted_out_stays_out: "pagefit run -- obstacles opt-out", "opted out";
    no_mapping_is_split_in_a_vast_process: "pagefit run -- obstacles vast", "on huge pages";
    a_programs_own_filter_is_not_provoked: "pagefit run --pause-threads -- deny madvise kill memory untouched", "filters its own";
    an_inherited_filter_on_madvise_is_not_provoked: "deny madvise kill pagefit run -- memory untouched", "denies madvise";
    without_ptrace_the_program_still_runs: "deny ptrace kill pagefit run -- memory untouched", "ptrace is";
    without_any_sampler_the_program_still_runs: "deny ptrace,perf_event_open errno pagefit run -- memory untouched", "ptrace is";
    a_debugged_program_is_skipped: "pagefit run --pause-threads -- obstacles debugged", "a debugger is attached";
    an_undumpable_program_is_skipped: "pagefit run -- obstacles undumpable", "undumpable";
}

#[test]
fn a_fill_in_order_is_met_by_huge_pages() {
    Stage::paced(&["fills"]).says("pagefit run -- fills fill", "on huge pages");
}

#[test]
fn so_is_one_in_a_small_program_under_the_default_budget() {
    Stage::paced(&["fills"]).says("pagefit run -- fills small-fill", "on huge pages");
}

#[test]
fn a_table_that_is_being_cleared_is_met_by_huge_pages() {
    let stage = Stage::paced(&["loops"]);
    require(cfg!(target_arch = "x86_64"), "loops are decoded only on x86-64");
    stage.require_perf();
    stage.ok("pagefit run -- loops cleared");
}

#[test]
fn loops_that_leave_holes_stay_within_the_budget() {
    Stage::paced(&["loops"]).ok("pagefit run -- loops partly-cleared");
}

#[test]
fn static_and_musl_programs_are_tuned() {
    let stage = Stage::tunable(&[]);
    stage.build(&["cc", "-O2", "-static", "-o", "static"], "memory.c");
    stage.build(&["musl-gcc", "-O2", "-o", "musl"], "memory.c");
    stage.ok("pagefit run -- static hot && pagefit run -- musl hot");
}

#[test]
fn a_builds_brief_jobs_are_not_watched_but_a_long_one_is() {
    let stage = Stage::paced(&["text", "memory"]);
    let build = |last| format!("perl -e 'system qw(text brief) for 1..3; {last}'");
    stage.says(&format!("pagefit run --pause-threads -- {}", build("")), "too brief");
    let long = build("exit !!system qw(memory hot)");
    let summary =
        stage.json(&format!("pagefit run --pause-threads --json -- {long} 2>&1 >/dev/null"));
    assert_eq!(summary["processes"].as_array().unwrap().len(), 1, "{summary}");
}

#[test]
fn an_address_space_that_a_child_borrows_counts_once() {
    let summary =
        Stage::tunable(&["obstacles"]).json("pagefit run --json -- obstacles vforks 2>&1");
    assert_eq!(summary["processes"].as_array().unwrap().len(), 1, "{summary}");
}

#[test]
fn only_one_pagefit_tunes_a_process() {
    let (stage, run) =
        (Stage::tunable(&["memory"]), "pagefit run --huge-budget 16M -- memory capped");
    stage.says(&format!("pagefit run --pause-threads -- {run}"), "left to the inner pagefit");
    let attach =
        "exec 3>in; read pid; pagefit attach --pause-threads $pid --stall-limit 250ms; true";
    stage.says(
        &format!("set -o pipefail; mkfifo in; {run} <in | {{ {attach}; }}"),
        "another pagefit is attached",
    );
}

#[test]
fn a_read_only_table_is_tuned() {
    let done = Stage::tunable(&["obstacles"]).output("pagefit run -- obstacles read-only");
    require(done.status.code() != Some(77), "it needs Linux 6.18");
    assert!(done.status.success(), "{done:?}");
}

#[test]
fn a_go_program_is_tuned() {
    require(!thp_is_always(), "under THP always, Go's heap is huge without pagefit");
    let stage = Stage::tunable(&[]);
    stage.build(&["go", "build", "-o", "table"], "table.go");
    stage.ok("pagefit run -- table");
}

#[test]
fn a_plan_from_a_smaller_run_needs_no_samples() {
    let stage = Stage::tunable(&["memory"]);
    stage.ok("pagefit record -o p -- memory planned 64 hot && pagefit plan p -o plan");
    let summary = stage.ok("pagefit run --plan plan -- memory planned 192").1;
    assert!(summary.contains("192 MiB of") && !summary.contains("code:"), "{summary}");
    stage.says("cp memory other; pagefit run --plan plan -- other hot", "matched no mapping");
}

#[test]
fn a_plan_from_a_dense_input_keeps_to_the_budget_on_a_sparse_one() {
    let stage = Stage::paced(&["memory"]);
    stage.ok("pagefit record -o p -- memory planned 64 hot && pagefit plan p -o plan");
    stage.ok("pagefit run --plan plan -- memory misplanned");
}

#[test]
fn root_needs_no_ptrace() {
    let stage = Stage::tunable(&["memory", "deny"]);
    let able = is_root() && stage.ok("grep CapBnd /proc/self/status").0.trim().ends_with("ffffff");
    require(able, "it needs root with CAP_SYS_NICE");
    let mut run = stage.command_as_caller("deny ptrace errno pagefit run -q -- memory hot");
    assert!(run.status().unwrap().success());
}

/// Runs in namespaces of its own, where made-up /sys files change nothing for anyone else.
fn in_container(setup: &str, script: &str, says: &str) {
    let stage = Stage::tunable(&["memory"]);
    stage.require_namespaces();
    stage.says(&format!("unshare -rm sh -ec '{setup}; {script}'"), says);
}

#[test]
fn it_tunes_in_a_container_without_sysfs() {
    in_container(
        "mount -t tmpfs none /sys",
        "unshare -pf --mount-proc pagefit run -- memory hot",
        "64 MiB of",
    );
}

#[test]
fn another_namespaces_proc_is_not_trusted() {
    in_container("true", "unshare -pf pagefit run -- memory untouched", "another pid namespace");
}

#[test]
fn thp_on_never_is_respected_unless_a_flag_asks() {
    let setup = "d=/sys/kernel/mm/transparent_hugepage; mount -t tmpfs none $d; echo \"[never]\" > $d/enabled";
    in_container(setup, "pagefit run -- memory untouched", "set to never");
    in_container(setup, "pagefit run --despite-never -- memory hot", "64 MiB of");
}

#[test]
fn where_defrag_forbids_compaction_only_free_huge_pages_are_taken() {
    for (free, scenario, says) in [(0, "untouched", "fragmented"), (40, "hot", "64 MiB of")] {
        let setup = format!(
            "echo \"always [defer] never\" >defrag
            echo Node 0, zone DMA 0 0 0 0 0 0 0 0 0 1 3 >free
            echo Node 0, zone Normal 99 99 99 99 99 99 99 99 99 {free} 0 >>free
            mount --bind defrag /sys/kernel/mm/transparent_hugepage/defrag
            mount --bind free /proc/buddyinfo"
        );
        in_container(&setup, &format!("pagefit run -- memory {scenario}"), says);
    }
}

#[test]
fn a_huge_page_that_is_partly_freed_is_split_at_once_or_by_undo() {
    require(is_root(), "only root can see which pages are part of a huge one");
    let stage = Stage::tunable(&["budgets"]);
    let attach = "pagefit attach --stall-limit 250ms $p";
    let later = format!(
        "set -e; mkfifo in out; budgets pieces <in >out & p=$!; exec 3>in 4<out
        {attach} & read <&4; kill $!; wait $!; echo >&3; read <&4; {attach} --undo; wait $p"
    );
    for script in ["pagefit run -- budgets pieces", "pagefit run -- budgets pieces unmaps", &later]
    {
        let done = stage.command_as_caller(script).output().unwrap();
        assert!(done.status.success(), "{script}: {done:?}");
    }
}

#[test]
fn nothing_is_added_near_a_cgroup_limit() {
    let setup = "d=/sys/fs/cgroup; mount -t tmpfs none $d; mkdir $d/memory
        echo 1000000000 | tee $d/memory.max $d/memory/memory.limit_in_bytes
        echo 990000000 | tee $d/memory.current $d/memory/memory.usage_in_bytes";
    in_container(setup, "pagefit run -- memory untouched", "memory limit");
}
