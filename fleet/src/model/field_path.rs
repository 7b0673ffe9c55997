//! The `fieldPath` of an override.

use std::str::FromStr;

use serde::Serialize;
use serde_json::{Map, Value};

const MAX_SEGMENTS: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(untagged)]
enum PathSegment {
    Field(String),
    Index(usize),
}

/// A path such as `spec.ports[0].port` or `metadata.labels['example.com/tier']`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct FieldPath(Vec<PathSegment>);

/// No message contains a field's value, which may be a Secret's data.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum FieldPathError {
    #[error("expected {expected} at character {column}")]
    Syntax { expected: &'static str, column: usize },
    #[error("the path has more than {MAX_SEGMENTS} segments")]
    TooDeep,
    #[error("the parent of {0:?} is not a map")]
    NotAMap(String),
    #[error("there is no list item at index {0}")]
    MissingItem(usize),
}

impl FromStr for FieldPath {
    type Err = FieldPathError;

    fn from_str(text: &str) -> Result<Self, FieldPathError> {
        let mut segments = Vec::new();
        let mut remaining = text.strip_prefix('.').unwrap_or(text);
        while segments.is_empty() || !remaining.is_empty() {
            let column = text[..text.len() - remaining.len()].chars().count() + 1;
            let (segment, suffix) = parse_segment(remaining, segments.is_empty())
                .map_err(|expected| FieldPathError::Syntax { expected, column })?;
            segments.push(segment);
            remaining = suffix;
        }
        if segments.len() > MAX_SEGMENTS { Err(FieldPathError::TooDeep) } else { Ok(Self(segments)) }
    }
}

/// Returns the leading segment of `text` and the unparsed suffix, or a description of the expected token.
fn parse_segment(text: &str, is_first: bool) -> Result<(PathSegment, &str), &'static str> {
    for (opening, closing) in [("['", "']"), ("[\"", "\"]")] {
        if let Some(quoted) = text.strip_prefix(opening) {
            let (name, suffix) = quoted.split_once(closing).filter(|(name, _)| !name.is_empty()).ok_or("['a key']")?;
            return Ok((PathSegment::Field(name.to_owned()), suffix));
        }
    }
    if let Some(bracketed) = text.strip_prefix('[').filter(|_| !is_first) {
        const EXPECTED: &str = "[a number] or ['a key']";
        let (index, suffix) = bracketed.split_once(']').ok_or(EXPECTED)?;
        return Ok((PathSegment::Index(index.parse().map_err(|_| EXPECTED)?), suffix));
    }
    let text = if is_first { text } else { text.strip_prefix('.').ok_or("a dot or a bracket")? };
    let is_delimiter = |character: char| ".[]'\"".contains(character) || character.is_whitespace();
    let (name, suffix) = text.split_at(text.find(is_delimiter).unwrap_or(text.len()));
    if name.is_empty() { Err("the name of a field") } else { Ok((PathSegment::Field(name.to_owned()), suffix)) }
}

impl FieldPath {
    pub(super) fn from_fields<'a>(fields: impl IntoIterator<Item = &'a str>) -> Self {
        Self(fields.into_iter().map(|name| PathSegment::Field(name.to_owned())).collect())
    }

    /// Whether the path is in the type, or in metadata other than labels and annotations.
    pub(super) fn changes_identity(&self) -> bool {
        let get_field = |index: usize| match self.0.get(index)? {
            PathSegment::Field(name) => Some(name.as_str()),
            PathSegment::Index(_) => None,
        };
        match get_field(0) {
            Some("metadata") => !matches!(get_field(1), Some("labels" | "annotations")),
            field => matches!(field, Some("apiVersion" | "kind")),
        }
    }

    /// Returns the value at this path in `root`. Inserts missing map entries as null, but not missing list items.
    pub fn get_or_insert<'a>(&self, root: &'a mut Value) -> Result<&'a mut Value, FieldPathError> {
        self.0.iter().try_fold(root, |value, segment| match segment {
            PathSegment::Index(index) => value.get_mut(index).ok_or(FieldPathError::MissingItem(*index)),
            PathSegment::Field(name) => {
                if value.is_null() {
                    *value = Map::new().into();
                }
                let fields = value.as_object_mut().ok_or_else(|| FieldPathError::NotAMap(name.clone()))?;
                Ok(fields.entry(name).or_insert(Value::Null))
            }
        })
    }

    /// Sets this path in `root` to `value`. Nova's values are all strings, so a string that replaces a number or a
    /// boolean is parsed as that type.
    pub fn set_value(&self, root: &mut Value, value: &Value) -> Result<(), FieldPathError> {
        let target = self.get_or_insert(root)?;
        let has_target_type =
            |parsed: &Value| target.is_number() && parsed.is_number() || target.is_boolean() && parsed.is_boolean();
        let coerced = value.as_str().and_then(|text| text.parse().ok()).filter(has_target_type);
        *target = coerced.unwrap_or_else(|| value.clone());
        Ok(())
    }
}
