//! Tests of the built command on real processes. Where they run as root, they drop to an
//! ordinary user, since root takes a simpler path.

mod align;
mod attach;
mod code;
mod commands;
mod conduct;
mod files;
mod hardware;
mod imports;
mod perf_file;
mod sampling;
mod sim;
mod snapshot;
mod support;
mod tuning;
