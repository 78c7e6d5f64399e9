//! Writes valid inputs for each parser, into a folder of its name under the current one.

#[path = "../../crates/pagefit/tests/cli/perf_file.rs"]
mod perf_file;

// The instrumented code calls into it.
use libfuzzer_sys as _;

fn save(parser: &str, seeds: &[&[u8]]) {
    std::fs::create_dir_all(parser).unwrap();
    for (i, seed) in seeds.iter().enumerate() {
        std::fs::write(format!("{parser}/seed-{i}"), seed).unwrap();
    }
}

fn main() {
    let files: Vec<Vec<u8>> =
        perf_file::recordings().iter().flat_map(|file| [file.as_file(), file.as_pipe()]).collect();
    save("perf", &files.iter().map(Vec::as_slice).collect::<Vec<_>>());
    save("spe", &[&perf_file::spe_load(perf_file::TABLE, true, &mut perf_file::Random(1))]);
    save("text", &[b"title\r\n0x7f0000001000 3\r\n", b"0x7f001 -> 5\n", b"0x1000-0x3000 4K\n"]);
    let profile = include_bytes!("../../crates/pagefit/tests/data/profile-v1.json");
    let plan = include_bytes!("../../crates/pagefit/tests/data/plan-v1.json");
    save("stored", &[profile, plan, b"pagefit-journal 1\ncollapsed 0x200000 0x0\nsmall 0x1 0x2\n"]);
    let own = |name: &str| std::fs::read(format!("/proc/self/{name}")).unwrap();
    save("kernel", &[&own("maps"), &own("smaps")[..2000], &own("stat"), b"config1:0-7,32-35\n"]);
    save("elf", &[&std::fs::read("/bin/true").unwrap()]);
    save("code", &[&own("exe")[4096..4175]]);
}
