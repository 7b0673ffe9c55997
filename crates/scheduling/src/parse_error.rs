//! The two kinds of failure in parsing a pod: a value that is invalid, and a field that berth does not support.

use berth_api::resources::ResourceError;

/// A value that the API server would reject.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PodError {
    #[error(transparent)]
    Resource(#[from] ResourceError),
    #[error("{value:?} is not a valid {what}")]
    Unknown { what: &'static str, value: String },
}

impl PodError {
    pub(crate) fn unknown(what: &'static str, value: &str) -> Self {
        Self::Unknown { what, value: value.to_owned() }
    }
}

/// Describes the first unsupported field of an object. Parsing continues with the other fields.
#[derive(Default)]
pub(crate) struct UnsupportedField(pub Option<&'static str>);

impl UnsupportedField {
    /// The parsed value, or `None` after recording `description`.
    pub fn record<T, E>(&mut self, description: &'static str, parsed: Result<T, E>) -> Option<T> {
        self.record_if(parsed.is_err(), description);
        parsed.ok()
    }

    pub fn record_if(&mut self, condition: bool, description: &'static str) {
        self.0 = self.0.or(condition.then_some(description));
    }
}
