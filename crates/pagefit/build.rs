//! Builds the library that `pagefit bench` preloads for its runs with huge pages everywhere.

use std::path::Path;
use std::process::Command;

const SOURCE: &str = "src/commands/bench/everywhere.c";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed={SOURCE}");
    let library = Path::new(&std::env::var("OUT_DIR")?).join("everywhere.so");
    let mut compiler = Command::new(cc::Build::new().try_get_compiler()?.path());
    // Hardening would add calls that only glibc has.
    compiler.args(["-std=gnu11", "-O2", "-U_FORTIFY_SOURCE", "-fno-stack-protector", "-s"]);
    compiler.args(["-shared", "-fPIC", "-nostdlib", SOURCE, "-o"]).arg(library);
    compiler
        .status()?
        .success()
        .then_some(())
        .ok_or_else(|| format!("cannot build {SOURCE}").into())
}
