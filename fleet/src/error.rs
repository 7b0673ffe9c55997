//! The errors of the fleet's commands.

use std::io;

#[derive(Debug, thiserror::Error)]
pub enum FleetError {
    #[error("cannot {0}")]
    Request(&'static str, #[source] Box<kube::Error>),
    #[error("{0}")]
    FailedPrecondition(String),
    #[error("cannot serve metrics")]
    Metrics(#[source] io::Error),
    #[error("lost the leader election Lease; another process may be the leader")]
    LeaseLost,
    #[error("a background task of the leader exited")]
    TaskExited,
}

/// Returns a function that wraps a failed request, where `operation` completes "cannot ...".
pub fn wrap_error(operation: &'static str) -> impl FnOnce(kube::Error) -> FleetError {
    move |error| FleetError::Request(operation, error.into())
}
