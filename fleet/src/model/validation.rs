//! Validates labels and label selectors as the API server does for built-in kinds.

use std::fmt;

use berth_scheduling::Selector;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement};

pub const MAX_LABEL_LENGTH: usize = 63;
const MAX_PREFIX_LENGTH: usize = 253;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{field}: {message}")]
pub struct FieldError {
    pub field: String,
    pub message: String,
}

impl FieldError {
    pub fn new(field: impl fmt::Display, message: impl fmt::Display) -> Self {
        Self { field: field.to_string(), message: message.to_string() }
    }
}

/// Validates and compiles the `selector` at `field`. An absent selector matches everything.
pub fn compile_selector(field: &str, selector: Option<&LabelSelector>) -> Result<Selector, FieldError> {
    let Some(selector) = selector else { return Ok(Selector::default()) };
    for (key, value) in selector.match_labels.iter().flatten() {
        validate_label_key(&format!("{field}.matchLabels"), key)?;
        validate_label_value(&format!("{field}.matchLabels['{key}']"), value)?;
    }
    for (index, requirement) in selector.match_expressions.iter().flatten().enumerate() {
        validate_requirement(&format!("{field}.matchExpressions[{index}]"), requirement)?;
    }
    Selector::new(Some(selector)).map_err(|error| FieldError::new(field, error))
}

fn validate_requirement(field: &str, requirement: &LabelSelectorRequirement) -> Result<(), FieldError> {
    validate_label_key(&format!("{field}.key"), &requirement.key)?;
    let (operator, values) = (requirement.operator.as_str(), requirement.values.as_deref().unwrap_or_default());
    let (subfield, message) = match (operator, values.is_empty()) {
        ("In" | "NotIn", false) | ("Exists" | "DoesNotExist", true) => {
            return values.iter().try_for_each(|value| validate_label_value(&format!("{field}.values"), value));
        }
        ("In" | "NotIn", true) => ("values", format!("{operator} requires at least one value")),
        ("Exists" | "DoesNotExist", false) => ("values", format!("{operator} takes no values")),
        _ => ("operator", format!("{operator:?} is not In, NotIn, Exists or DoesNotExist")),
    };
    Err(FieldError::new(format!("{field}.{subfield}"), message))
}

fn is_valid_name(text: &str, max_length: usize) -> bool {
    let is_alphanumeric = |character: char| character.is_ascii_alphanumeric();
    let has_valid_characters = text.chars().all(|character| is_alphanumeric(character) || "-_.".contains(character));
    let has_valid_ends = text.starts_with(is_alphanumeric) && text.ends_with(is_alphanumeric);
    has_valid_characters && has_valid_ends && text.len() <= max_length
}

pub fn validate_label_key(field: &str, key: &str) -> Result<(), FieldError> {
    let is_valid = match key.split_once('/') {
        Some((prefix, name)) => is_valid_name(prefix, MAX_PREFIX_LENGTH) && is_valid_name(name, MAX_LABEL_LENGTH),
        None => is_valid_name(key, MAX_LABEL_LENGTH),
    };
    if is_valid { Ok(()) } else { Err(FieldError::new(field, format!("{key:?} is not a valid label key"))) }
}

fn validate_label_value(field: &str, value: &str) -> Result<(), FieldError> {
    let is_valid = value.is_empty() || is_valid_name(value, MAX_LABEL_LENGTH);
    if is_valid { Ok(()) } else { Err(FieldError::new(field, format!("{value:?} is not a valid label value"))) }
}
