//! The engine on the simulated host. No test here starts a process, or reads a clock or a file.

mod bloat;
mod code;
mod daemon;
mod files;
mod fills;
mod hazards;
mod hints;
mod history;
mod host;
mod machine;
mod plans;
mod properties;
mod services;
mod tuning;
mod verdicts;
