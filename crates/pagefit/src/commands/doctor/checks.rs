//! One line of the doctor's findings.

use crate::output::text;
use schemars::JsonSchema;
use serde::Serialize;

#[derive(Serialize, JsonSchema)]
pub struct Check {
    name: &'static str,
    pub ok: bool,
    /// What was found.
    detail: String,
    /// What to do, if it is not `ok`.
    fix: Option<String>,
}

pub fn check(name: &'static str, ok: bool, good: &str, bad: &str, fix: &str) -> Check {
    Check { name, ok, detail: if ok { good } else { bad }.into(), fix: (!ok).then(|| fix.into()) }
}

pub fn list(checks: &[Check]) -> String {
    let mut lines = String::new();
    for Check { name, ok, detail, fix } in checks {
        lines += &format!("{:<4}{name:<15}{}\n", if *ok { "ok" } else { "no" }, text(detail));
        lines.extend(fix.iter().map(|fix| format!("{:<19}fix: {fix}\n", "")));
    }
    lines
}
