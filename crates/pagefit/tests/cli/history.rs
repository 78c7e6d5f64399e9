//! What `run` keeps of a command for its next run.

use crate::support::Stage;

const RUN: &str = "pagefit run --quiet";
const COUNT: &str = "find cache -type f 2>/dev/null | wc -l";

/// Replaces what was learnt by a long run that gained more than any could.
const EXAGGERATE: &str =
    r#"sed -i -E 's/"secs":[0-9]+/"secs":1000/; s/"gain":[^,]+/"gain":1e9/' cache/pagefit/runs/*"#;

#[test]
fn a_later_run_makes_dense_memory_huge_unless_history_is_off() {
    let stage = Stage::paced(&["memory"]);
    let collapsed = |flags: &str| {
        let summary = stage.json(&format!("pagefit run {flags} --json -- memory unread 2>&1"));
        let mib = summary["processes"][0]["collapsed"].as_u64().unwrap() >> 20;
        assert!(mib == 0 || summary["notes"].to_string().contains("last run"), "{summary}");
        mib
    };
    assert_eq!((collapsed("--no-history"), stage.ok(COUNT).0.trim()), (0, "0"));
    assert_eq!(collapsed(""), 0);
    stage.ok(EXAGGERATE);
    assert_eq!(collapsed("--no-history"), 0);
    assert!(collapsed("") > 32);
    // That run gained nothing, and the next one knows.
    assert_eq!(collapsed(""), 0);
}

#[test]
fn a_run_that_a_signal_ends_is_not_remembered() {
    let stage = Stage::tunable(&["memory"]);
    let after = |last: &str| {
        stage.ok(&format!("{RUN} -- sh -c 'memory unread; {last}'; {COUNT}")).0.trim().to_owned()
    };
    assert_eq!([after("kill $$"), after("exit 1")], ["0", "1"]);
}

#[test]
fn a_wrong_guess_keeps_to_the_budget() {
    let stage = Stage::tunable(&["memory", "budgets", "fills"]);
    let run = format!("{RUN} -- sh -c 'exec $JOB'");
    stage.ok(&format!("JOB='memory hot' {run} && {EXAGGERATE} && JOB='budgets sparse' {run}"));
    stage.ok(&format!("{EXAGGERATE} && JOB='fills runs' {run}"));
}

#[test]
fn each_command_is_remembered_apart_and_none_by_its_words() {
    let stage = Stage::tunable(&["memory"]);
    stage.ok(&format!("{RUN} -- true"));
    assert_eq!(stage.ok(COUNT).0.trim(), "0", "a small program leaves nothing");
    let digests = ["one-secret", "two-secrets", "one-secret"].map(|script| {
        stage.ok(&format!("echo 'exec memory unread' >{script}; {RUN} -- sh {script}"));
        let entry = stage.ok("cat $(ls -t cache/pagefit/runs/* | head -1)").0;
        assert!(!entry.contains("secret"), "{entry}");
        serde_json::from_str::<serde_json::Value>(&entry).unwrap()["command"].clone()
    });
    assert!(digests[0] != digests[1] && digests[0] == digests[2], "{digests:?}");
}

#[test]
fn a_damaged_or_unwritable_cache_changes_nothing() {
    let stage = Stage::tunable(&["memory"]);
    let run = format!("{RUN} -- memory unread");
    stage.ok(&run);
    for damage in [
        "echo '{' >$f",
        "sed -i 's/\"peak\":[0-9]*/\"peak\":0/' $f",
        "rm $f; mkfifo $f",
        "chmod 0 cache",
    ] {
        let said = stage.ok(&format!("f=$(echo cache/pagefit/runs/*); {damage}; {run}")).1;
        assert_eq!(said, "", "{damage}");
    }
    stage.ok("chmod 700 cache");
}
