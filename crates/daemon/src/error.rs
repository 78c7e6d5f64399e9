//! Why the daemon cannot start, or cannot take new settings.

use std::io;
use std::net::SocketAddr;
use std::path::PathBuf;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot use {path}: {cause}\n  fix: {fix}")]
    Settings { path: PathBuf, cause: String, fix: String },
    #[error("cannot listen on {0}: {1}\n  fix: set listen to another address, or to \"off\"")]
    Listen(SocketAddr, io::Error),
    #[error(
        "cannot keep the plans in {0}: it must be a folder, not a link, that is yours and that only you may write to\n  fix: use sudo, or give --state such a folder"
    )]
    State(PathBuf),
    #[error("another pagefit daemon uses {0}\n  fix: stop that one first")]
    Second(PathBuf),
    #[error(
        "cannot read the pods of node {0}: {1}\n  fix: run it as in packaging/kubernetes.yaml, whose account may list and watch pods"
    )]
    Pods(String, ApiError),
    #[error(transparent)]
    Runtime(#[from] pagefit_runtime::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Why Kubernetes' API server gave no answer.
#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    #[error("this is no pod; {0} is not set")]
    NoPod(&'static str),
    #[error("{0}: {1}")]
    Account(PathBuf, io::Error),
    #[error(transparent)]
    Http(#[from] ureq::Error),
    #[error(transparent)]
    Json(#[from] serde_json::Error),
}
