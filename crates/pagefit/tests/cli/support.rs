use serde_json::Value;
use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::sync::{Mutex, MutexGuard};

/// A folder that anyone may use, with pagefit in it. Only one exists at a time: tests that share
/// the cores would starve each other's tuners.
pub struct Stage {
    folder: tempfile::TempDir,
    _turn: MutexGuard<'static, ()>,
}

pub fn is_root() -> bool {
    fs::metadata("/proc/self").unwrap().uid() == 0
}

/// Says why a test did not run, past the harness's capture. Returns true.
pub fn skip(why: &str) -> bool {
    let test = std::thread::current().name().unwrap_or("").to_owned();
    writeln!(std::io::stderr(), "SKIPPED {test}: {why}").is_ok()
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

fn source(name: &str) -> PathBuf {
    let crate_root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let own = crate_root.join("tests/programs").join(name);
    if own.exists() { own } else { crate_root.join("../../bench/programs").join(name) }
}

impl Stage {
    /// Builds these C programs into it.
    pub fn with(programs: &[&str]) -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let turn = TURN.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        let stage = Self { folder: tempfile::tempdir().unwrap(), _turn: turn };
        fs::set_permissions(stage.path(""), Permissions::from_mode(0o777)).unwrap();
        fs::copy(env!("CARGO_BIN_EXE_pagefit"), stage.path("pagefit")).unwrap();
        for name in programs {
            stage.build(&["cc", "-O2", "-pthread", "-o", name], &format!("{name}.c"));
        }
        stage
    }

    /// As [`Self::with`], unless this machine cannot show what tuning does.
    pub fn tunable(programs: &[&str]) -> Option<Self> {
        let stage = Self::with(programs);
        let found = &stage.json("pagefit doctor --json")["capabilities"];
        let fit = found["thp"]["huge"] == "madvise" && found["thp"]["pages"]["base"] == 4096;
        let able = found["collapse"] == true && found["ptrace"] == true;
        (fit && able || !skip("it needs 4 KiB pages, THP on madvise, Linux 6.1 and ptrace"))
            .then_some(stage)
    }

    /// Whether an ordinary user may make namespaces. If not, it says that the test is skipped.
    pub fn has_namespaces(&self) -> bool {
        self.output("unshare -rmpf --mount-proc true").status.success()
            || !skip("user namespaces are off")
    }

    pub fn build(&self, compiler: &[&str], name: &str) {
        let mut command = Command::new(compiler[0]);
        let status = command
            .args(&compiler[1..])
            .arg(source(name))
            .env("CGO_ENABLED", "0")
            .current_dir(self.path(""))
            .status();
        assert!(status.is_ok_and(|s| s.success()), "{compiler:?} failed; `make test` installs it");
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn command_as_caller(&self, script: &str) -> Command {
        let mut command = Command::new("bash");
        let path = format!("{}:/usr/bin:/bin", self.folder.path().display());
        command
            .args(["-c", script])
            .current_dir(self.path(""))
            .env_clear()
            .env("PATH", path)
            .env("PAGEFIT_JOURNALS", self.path("journals"))
            .stdin(Stdio::null());
        command
    }

    pub fn command(&self, script: &str) -> Command {
        let mut command = self.command_as_caller(script);
        if is_root() {
            command.uid(65534).gid(65534);
        }
        command
    }

    pub fn output(&self, script: &str) -> Output {
        self.command("exec timeout -k 1 90 bash -c \"$0\"").arg(script).output().unwrap()
    }

    /// Runs a script that must succeed, and returns its standard output and error.
    pub fn ok(&self, script: &str) -> (String, String) {
        let Output { status, stdout, stderr } = self.output(script);
        assert!(status.success(), "{script}: {status}\n{}", text(&stderr));
        (text(&stdout), text(&stderr))
    }

    /// Runs a script that must fail with `code` and offer a fix, and returns its message.
    pub fn fails(&self, script: &str, code: i32) -> String {
        let output = self.output(script);
        let message = text(&output.stderr);
        assert_eq!(output.status.code(), Some(code), "{script}\n{message}");
        assert!(code == 2 || message.contains("\n  fix: "), "{message}");
        message
    }

    pub fn json(&self, script: &str) -> Value {
        let value: Value = serde_json::from_str(&self.ok(script).0).unwrap();
        assert_eq!(value["version"], 1);
        value
    }

    pub fn says(&self, script: &str, words: &str) {
        let summary = self.ok(script).1;
        assert!(summary.contains(words), "{script}: no {words:?} in\n{summary}");
    }
}

/// The stage for a test that needs a tunable machine, or an early return.
macro_rules! tunable {
    ($($program:literal),*) => {
        match crate::support::Stage::tunable(&[$($program),*]) {
            Some(stage) => stage,
            None => return,
        }
    };
}
pub(crate) use tunable;
