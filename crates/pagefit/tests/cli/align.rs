//! `doctor PROGRAM` and `align`, on programs that are linked in several ways and then run.

use crate::support::Stage;

const HUGE: u64 = 2 << 20;

fn stage() -> Stage {
    let stage = Stage::with(&[]);
    stage.build(&["cc", "-O2", "-fPIC", "-c", "-o", "text.o"], "text.c");
    stage
}

/// The bytes that a run had in whole huge pages of code, in step with their file.
fn eligible_in(output: &str, file: &str) -> u64 {
    let line = output.lines().find(|line| line.contains(" r-xp ") && line.ends_with(file));
    let words: Vec<&str> = line.unwrap().split([' ', '-']).filter(|w| w.len() > 4).collect();
    let [start, end, offset] = [0, 1, 2].map(|i| u64::from_str_radix(words[i], 16).unwrap());
    assert_eq!(start % HUGE, offset % HUGE, "{output}");
    end / HUGE * HUGE - start.next_multiple_of(HUGE)
}

#[test]
fn a_copy_runs_aligned_with_the_same_symbols_and_build_id() {
    let stage = stage();
    let relink =
        stage.json("pagefit doctor sh --json")["linker_flags"].as_str().unwrap().to_owned();
    let lld_relink = format!("-fuse-ld=lld {relink}");
    for (link, flag, regions) in [
        ("-Wl,-z,separate-code", "", 1),
        ("-Wl,-z,separate-code", "--over-data", 4),
        ("-no-pie -Wl,-z,separate-code", "", 1),
        ("-fuse-ld=lld", "", 2),
        ("-fuse-ld=lld -no-pie", "", 2),
        (&relink, "", 3),
        (&lld_relink, "", 3),
    ] {
        stage.ok(&format!("cc -rdynamic -Wl,--build-id {link} text.o -o program; cp program kept"));
        let said = stage.json("pagefit doctor program --json");
        let done = stage.json(&format!("pagefit align {flag} program -o copy --json"));
        let promised = &said[if flag.is_empty() { "aligned" } else { "over_data" }];
        assert_eq!(promised["eligible"], done["eligible"]);
        assert_eq!(done["data_made_executable"] == 0, flag.is_empty());
        assert_eq!(done["eligible"] == done["size"], regions > 2, "{link} {flag}");

        let output = stage.ok("./copy").0;
        assert!(output.contains("answer 42") && output.contains("(far_end+0x5"), "{output}");
        assert_eq!(eligible_in(&output, "/copy"), regions * HUGE, "{link} {flag}");
        let about = |file| {
            stage.ok(&format!(
                "nm {file}; readelf -Wn {file}; objdump -sj.rodata {file} | tail -n+3 | cksum"
            ))
        };
        assert_eq!(about("program"), about("copy"));
        assert_eq!(stage.ok("readelf -Wa copy >/dev/null; strip copy; cmp program kept").1, "");
    }
}

#[test]
fn a_copied_library_is_loaded_aligned() {
    let stage = stage();
    stage.ok("cc -shared -fuse-ld=lld text.o -o first.so; pagefit align first.so -o libtext.so");
    let output = stage.ok("cc -L. -ltext -o program && LD_LIBRARY_PATH=. ./program").0;
    assert!(output.contains("answer 42"), "{output}");
    assert_eq!(eligible_in(&output, "/libtext.so"), 2 * HUGE);
}

#[test]
fn doctor_gives_the_reasons_and_the_fixes() {
    let stage = stage();
    let said = stage.ok("cc -fuse-ld=lld text.o -o program; pagefit doctor program").0;
    for words in
        ["differ by other", "aligned address", "fills no whole", "pagefit align", "max-page"]
    {
        assert!(said.contains(words), "{said}");
    }
    let said = stage.ok("pagefit align program -o copy >/dev/null; pagefit doctor copy").0;
    assert!(!said.contains("differ by other") && !said.contains("align PROGRAM"), "{said}");
    stage.says("pagefit align copy -o again", "gains nothing");
}

#[test]
fn what_cannot_be_copied_is_refused_with_the_reason() {
    let stage = stage();
    stage.ok("cc -fuse-ld=lld text.o -o program; cp program kept; ln program link; mkfifo pipe
        head -c 4M program >short; cat program program >appended; echo true >script");
    for (arguments, reason) in [
        ("program -o link", "would overwrite"),
        ("program -o script", "no earlier copy"),
        ("program -o -", "a file"),
        ("short -o copy", "malformed"),
        ("appended -o copy", "appended"),
        ("text.o -o copy", "neither an executable"),
        ("script -o copy", "not an ELF file"),
        ("pipe -o copy", "not an ELF file"),
        ("missing -o copy", "No such file"),
    ] {
        let message = stage.fails(&format!("pagefit align {arguments}"), 1);
        assert!(message.contains(reason), "{message}");
    }
    stage.ok("cmp program kept && [ ! -e copy ]");
    let mode = stage.ok("chmod 4750 program; pagefit align program -o copy >&2; stat -c%a copy").0;
    assert_eq!(mode, "750\n");
}
