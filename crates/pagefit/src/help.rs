//! What the command line says of itself: `--help`, and tips for a wrong call.

use crate::cli::{self, Cli};
use clap::error::{ContextKind, ContextValue};
use clap::{CommandFactory, FromArgMatches};
use std::ffi::OsString;

/// The commands, as `--help` lists them.
const GROUPS: [(&str, &[&str]); 4] = [
    ("Speed up a program", &["run", "bench", "doctor"]),
    ("Tune what is running", &["top", "attach", "trial", "status", "show", "daemon"]),
    ("Find what to change in your code", &["record", "report", "diff", "export"]),
    ("Special uses and research", &["plan", "apply", "align", "snapshot", "sim", "replay"]),
];

/// clap has no groups of commands, so the list is written out.
fn command() -> clap::Command {
    let (command, mut list) = (Cli::command(), String::new());
    for (title, names) in GROUPS {
        list += &format!("{title}:\n");
        for own in names.iter().filter_map(|name| command.find_subcommand(name)) {
            list += &format!(
                "  {:<10}{}\n",
                own.get_name(),
                own.get_about().cloned().unwrap_or_default()
            );
        }
        list += "\n";
    }
    let usage = "{about-with-newline}\n{usage-heading} {usage}";
    command.help_template(format!("{usage}\n\n{list}Options:\n{{options}}{{after-help}}"))
}

/// The tip for a first word that is no command.
fn tip(word: &str) -> String {
    match word {
        "undo" => "to take huge pages back: pagefit attach PID --undo".into(),
        _ if cli::pid(word).is_ok() => format!("to tune that process: pagefit attach {word}"),
        _ => format!("to run a program: pagefit run -- {}", word.escape_debug()),
    }
}

pub fn parse(arguments: Vec<OsString>) -> Result<Cli, clap::Error> {
    let first = arguments.get(1).and_then(|word| word.to_str()).map(str::to_owned);
    let matches = command().try_get_matches_from(arguments).map_err(|mut error| {
        if let Some(word) = first.map(ContextValue::String)
            && error.get(ContextKind::InvalidSubcommand) == Some(&word)
        {
            let tips = vec![tip(&word.to_string()).into()];
            error.insert(ContextKind::Suggested, ContextValue::StyledStrs(tips));
        }
        error
    });
    Cli::from_arg_matches(&matches?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn help_lists_each_command_once() {
        let mut listed = Vec::from_iter(GROUPS.iter().flat_map(|group| group.1.iter().copied()));
        let command = Cli::command();
        let mut all = Vec::from_iter(command.get_subcommands().map(clap::Command::get_name));
        listed.sort_unstable();
        all.sort_unstable();
        assert_eq!(listed, all);
    }

    #[test]
    fn a_common_slip_gets_the_command_that_was_meant() {
        for (words, meant) in [
            ("undo 12", "pagefit attach PID --undo"),
            ("./job -x", "pagefit run -- ./job"),
            ("12", "pagefit attach 12"),
            ("sort big.txt", "pagefit run -- sort"),
            ("atach 12", "'attach'"),
            ("run --budget 10 true", "add M, G or %"),
            ("attach 12 --huge-budget 2.5", "add M, G or %"),
        ] {
            let arguments = ["pagefit"].into_iter().chain(words.split(' '));
            let error = parse(arguments.map(OsString::from).collect()).err().unwrap().to_string();
            assert!(error.contains(meant), "{error}");
        }
    }
}
