//! Accessors for untyped manifests.

use serde_json::Value;

/// Parses a non-negative integer field, saturating at `u32::MAX`.
pub fn parse_count(value: &Value) -> Option<u32> {
    value.as_u64().map(|count| count.try_into().unwrap_or(u32::MAX))
}

/// Removes `status` from `fields` and returns it.
pub fn take_status(fields: &mut Value) -> Value {
    fields.as_object_mut().and_then(|fields| fields.remove("status")).unwrap_or_default()
}
