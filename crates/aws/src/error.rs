use std::{error, fmt, iter, time::Duration};

use aws_sdk_ec2::error::{ProvideErrorMetadata, SdkError};
use backon::{ExponentialBuilder, Retryable};
use berth_cloudprovider::CloudError;
use itertools::Itertools;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The setting `name` is invalid, or refers to a resource that the account lacks.
    #[error("{name}: {problem}")]
    Setting { name: &'static str, problem: String },
    #[error(transparent)]
    Call(#[from] CallError),
}

impl Error {
    pub(crate) fn setting(name: &'static str, problem: impl fmt::Display) -> Self {
        Self::Setting { name, problem: problem.to_string() }
    }

    pub(crate) fn is_transient(&self) -> bool {
        matches!(self, Self::Call(call) if call.transient)
    }
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{action} failed: {}", [code, message].into_iter().filter(|part| !part.is_empty()).join(": "))]
pub struct CallError {
    pub action: &'static str,
    /// Empty if AWS did not respond.
    pub code: String,
    pub message: String,
    /// Whether the same call may succeed later, or may even have taken effect.
    pub transient: bool,
}

impl CallError {
    pub(crate) fn new<E>(action: &'static str, error: &SdkError<E>) -> Self
    where
        E: error::Error + ProvideErrorMetadata + 'static,
    {
        let SdkError::ServiceError(response) = error else {
            let causes = iter::successors(Some(error as &dyn error::Error), |cause| cause.source());
            let transient = !matches!(error, SdkError::ConstructionFailure(_));
            return Self { action, code: String::new(), message: causes.map(|c| c.to_string()).join(": "), transient };
        };
        let (code, status) = (error.code().unwrap_or_default(), response.raw().status());
        // A response without an error code comes from a proxy or load balancer, not from the service.
        let transient =
            status.is_server_error() || status.as_u16() == 429 || code.is_empty() || is_transient_code(code);
        let message = error.message().map_or_else(|| format!("status {status}"), str::to_owned);
        Self { action, code: code.to_owned(), message, transient }
    }

    pub(crate) fn is_access_denied(&self) -> bool {
        self.code == "UnauthorizedOperation" || self.code.starts_with("AccessDenied")
    }

    /// Converts to an error of the setting `name` if the error code is `code`.
    pub(crate) fn map_code_to_setting(self, code: &str, name: &'static str, problem: impl fmt::Display) -> Error {
        if self.code == code { Error::setting(name, problem) } else { self.into() }
    }
}

/// Whether `code` means throttling or a temporary service failure.
pub(crate) fn is_transient_code(code: &str) -> bool {
    let codes = ["RequestLimitExceeded", "InternalError", "InternalFailure", "ServiceUnavailable", "Unavailable"];
    codes.contains(&code) || code.contains("Throttl")
}

/// Retries `attempt` after transient errors, in addition to the SDK's retries. For the calls that startup depends on.
pub(crate) async fn retry_transient<T, F: Future<Output = Result<T, Error>>>(
    attempt: impl FnMut() -> F,
) -> Result<T, Error> {
    let backoff = ExponentialBuilder::new().with_min_delay(Duration::from_millis(200)).with_jitter();
    attempt.retry(backoff).when(Error::is_transient).await
}

impl From<Error> for CloudError {
    fn from(error: Error) -> Self {
        if error.is_transient() { Self::Transient(error.to_string()) } else { Self::Rejected(error.to_string()) }
    }
}

impl From<CallError> for CloudError {
    fn from(error: CallError) -> Self {
        Error::from(error).into()
    }
}
