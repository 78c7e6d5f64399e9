//! `-v`, `--trace` and `replay`.

use crate::support::Stage;

#[test]
fn verbose_logs_each_decision_with_its_numbers_and_a_quiet_run_too() {
    let stage = Stage::tunable(&["memory"]);
    let log = stage.ok("cp memory $'a\\e[2J'; pagefit run -vv --quiet -- ./a*J hot").1;
    for words in ["watching", "a\\u{1b}[2J", "µs a second", "pagefit: collapse 0x", "added=0 B"] {
        assert!(log.contains(words) && !log.contains('\x1b'), "no {words:?} in\n{log}");
    }
    let log = stage.ok("PAGEFIT_LOG=debug pagefit run --no-history -- memory hot").1;
    assert!(log.contains("pagefit: collapse 0x") && !log.contains("µs a second"), "{log}");
    assert!(!stage.ok("pagefit run -- memory hot").1.contains("collapse 0x"));
}

#[test]
fn a_trace_of_run_or_attach_replays_to_the_same_actions() {
    let stage = Stage::tunable(&["memory", "service"]);
    let attach = "service private >ready & until [ -s ready ]; do sleep 0.1; done
        pagefit attach --pause-threads --stall-limit 250ms --for 1500ms --trace trace $!; kill $!";
    for script in ["pagefit run --trace trace -- sh -c 'memory hot; memory fresh-dense'", attach] {
        stage.ok(script);
        assert!(stage.ok("pagefit replay trace").0.contains("gave the same"));
        let actions = stage.ok("pagefit replay trace --actions").0;
        assert!(
            actions.lines().all(|line| serde_json::from_str::<serde_json::Value>(line).is_ok())
        );
        assert!(actions.contains("\"Collapse\"") && stage.ok("stat -c %a trace").0 == "600\n");
    }
}

#[test]
fn a_trace_that_is_damaged_or_not_this_pagefits_is_refused_with_the_cause() {
    let stage = Stage::tunable(&["memory"]);
    stage.ok("pagefit run --trace trace -- memory hot");
    let whole = std::fs::read(stage.path("trace")).unwrap();
    let text = String::from_utf8(zstd::decode_all(&whole[..]).unwrap()).unwrap();
    let edited =
        |from: &str, to: &str| zstd::encode_all(text.replacen(from, to, 1).as_bytes(), 1).unwrap();
    let mut flipped = whole.clone();
    flipped[whole.len() - 9] ^= 4;
    for (content, cause) in [
        (Vec::new(), "not a pagefit trace"),
        (text.clone().into_bytes(), "not a pagefit trace"),
        (edited("pagefit-trace", "other"), "not a pagefit trace"),
        (edited("\"version\":\"", "\"version\":\"9"), "made by pagefit 9"),
        (edited("Polled", "Pulled"), "line 4 "),
        (edited("\"Watch\"", "\"Flags\""), "decides otherwise"),
        (whole[..whole.len() - 9].to_vec(), "cut short"),
        (flipped, "damaged"),
    ] {
        std::fs::write(stage.path("bad"), content).unwrap();
        let message = stage.fails("pagefit replay bad", 1);
        assert!(message.contains(cause), "no {cause:?} in {message}");
    }
}

#[test]
fn a_trace_replaces_no_input_and_a_full_disk_does_not_end_the_tuning() {
    let stage = Stage::tunable(&["memory"]);
    assert!(
        stage
            .fails("cp memory own; pagefit run --trace ./own -- ./own hot", 125)
            .contains("overwrite")
    );
    assert!(
        stage.fails("pagefit run --trace no/trace -- touch ran", 125).contains("no such folder")
    );
    assert!(!stage.path("ran").exists());
    stage.says("pagefit run --trace /dev/full -- memory hot", "warning: the trace");
}
