//! The errors of calls to the API server or the cloud.

use berth_autoscaler::action::ActionError;
use berth_cloudprovider::CloudError;

#[derive(Debug, thiserror::Error)]
pub enum CallError {
    #[error(transparent)]
    Kubernetes(#[from] kube::Error),
    #[error(transparent)]
    Cloud(#[from] CloudError),
    #[error(transparent)]
    Json(#[from] serde_json::Error),
    #[error(transparent)]
    Solver(#[from] tokio::task::JoinError),
    #[error("a PodDisruptionBudget refused the eviction")]
    EvictionRefused,
    #[error("this scaler is no longer the leader")]
    NotLeading,
    #[error("the call timed out")]
    TimedOut,
}

/// Whether the object had changed or gone.
pub fn is_stale(error: &kube::Error) -> bool {
    matches!(error, kube::Error::Api(status) if status.is_conflict() || status.is_not_found())
}

impl From<CallError> for ActionError {
    fn from(error: CallError) -> Self {
        match &error {
            CallError::Kubernetes(cause) if is_stale(cause) => Self::Stale(error.to_string()),
            // Another eviction has spent the budget, which the watch will show.
            CallError::EvictionRefused => Self::Stale(error.to_string()),
            _ => Self::Failed(error.to_string()),
        }
    }
}
