//! What the protocols have in common: query parameters in, XML out, pages and errors.

use std::{collections::BTreeMap, fmt::Write, str::FromStr};

use axum::http::StatusCode;
use quick_xml::escape::escape;
use serde_json::Value;

pub type ApiResult = Result<Value, ApiError>;

#[derive(Clone, Debug)]
pub struct ApiError {
    pub code: &'static str,
    pub message: String,
}

pub fn fail<T>(code: &'static str, message: impl Into<String>) -> Result<T, ApiError> {
    Err(ApiError { code, message: message.into() })
}

impl ApiError {
    pub fn status(&self) -> StatusCode {
        match self.code {
            "RequestLimitExceeded" => StatusCode::SERVICE_UNAVAILABLE,
            "InternalError" | "InsufficientInstanceCapacity" => StatusCode::INTERNAL_SERVER_ERROR,
            "UnauthorizedOperation" | "AccessDenied" | "AccessDeniedException" => StatusCode::FORBIDDEN,
            "ResourceNotFoundException" | "NoSuchEntity" => StatusCode::NOT_FOUND,
            "DryRunOperation" => StatusCode::PRECONDITION_FAILED,
            _ => StatusCode::BAD_REQUEST,
        }
    }
}

/// Parameters such as `Filter.1.Name`, as a tree.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Parameters {
    value: String,
    children: BTreeMap<String, Self>,
}

impl Parameters {
    const MAX_DEPTH: usize = 16;

    pub fn new(flat: &BTreeMap<String, String>) -> Self {
        let mut root = Self::default();
        for (name, value) in flat {
            let path = name.splitn(Self::MAX_DEPTH, '.');
            path.fold(&mut root, |node, segment| node.children.entry(segment.to_owned()).or_default()).value =
                value.clone();
        }
        root
    }

    pub fn get_child(&self, path: &str) -> Option<&Self> {
        path.split('.').try_fold(self, |node, segment| node.children.get(segment))
    }

    /// Empty if the parameter is absent.
    pub fn get_text(&self, path: &str) -> &str {
        self.get_child(path).map_or("", |node| &node.value)
    }

    pub fn get_required(&self, path: &str) -> Result<&str, ApiError> {
        match self.get_text(path) {
            "" => fail("MissingParameter", format!("The request must contain the parameter {path}")),
            text => Ok(text),
        }
    }

    pub fn parse_number<T: FromStr>(&self, path: &str) -> Result<Option<T>, ApiError> {
        let invalid = |_| fail("InvalidParameterValue", format!("Invalid value '{}' for {path}", self.get_text(path)));
        self.get_child(path).map(|node| node.value.parse().or_else(invalid)).transpose()
    }

    pub fn get_list(&self, path: &str) -> Vec<&Self> {
        let mut items: Vec<_> = self.get_child(path).into_iter().flat_map(|node| &node.children).collect();
        items.sort_by_key(|(index, _)| index.len());
        items.into_iter().map(|(_, item)| item).collect()
    }

    /// Converts to response form: `Tag.1.Key` becomes the `key` of the first item of `tagSet`.
    pub fn to_reply(&self) -> Value {
        let field = |(name, node): (&String, &Self)| {
            let (initial, rest) = name.split_at_checked(1).unwrap_or(("", name));
            let field_name = initial.to_lowercase() + rest;
            match node.children.contains_key("1") {
                true => (field_name + "Set", self.get_list(name).into_iter().map(Self::to_reply).collect()),
                false => (field_name, node.to_reply()),
            }
        };
        if self.children.is_empty() {
            self.value.as_str().into()
        } else {
            Value::Object(self.children.iter().map(field).collect())
        }
    }

    pub fn get_texts(&self, path: &str) -> Vec<&str> {
        self.get_list(path).into_iter().map(|item| item.value.as_str()).collect()
    }
}

/// Returns the page that starts at `token`, and the token of the next page.
///
/// A token is the key of the next item, so an item that is added or removed between pages shifts no other.
pub fn paginate<T>(
    mut items: Vec<T>,
    key: impl Fn(&T) -> String,
    token: &str,
    size: usize,
) -> (Vec<T>, Option<String>) {
    items.drain(..items.partition_point(|item| *key(item) < *token));
    let next_token = items.get(size).map(key);
    items.truncate(size);
    (items, next_token)
}

/// A page of a list that never changes.
pub fn paginate_by_index<T>(items: impl Iterator<Item = T>, token: &str, size: usize) -> (Vec<T>, Option<String>) {
    let (items, next_token) = paginate(items.enumerate().collect(), |(index, _)| format!("{index:08}"), token, size);
    (items.into_iter().map(|(_, item)| item).collect(), next_token)
}

/// `value` as the content of an element, with each member of an array in an element named `item`.
pub fn xml(value: &Value, item: &str) -> String {
    fn element(output: &mut String, name: &str, value: &Value, item: &str) {
        if !value.is_null() {
            _ = write!(output, "<{name}>");
            content(output, value, item);
            _ = write!(output, "</{name}>");
        }
    }
    fn content(output: &mut String, value: &Value, item: &str) {
        match value {
            Value::Object(fields) => fields.iter().for_each(|(name, field)| element(output, name, field, item)),
            Value::Array(members) => members.iter().for_each(|member| element(output, item, member, item)),
            Value::String(text) => output.push_str(&escape(text.as_str())),
            scalar => _ = write!(output, "{scalar}"),
        }
    }
    let mut output = String::new();
    content(&mut output, value, item);
    output
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn lists_keep_their_numeric_order() {
        let flat = (1..=11).map(|index| (format!("Id.{index}"), index.to_string())).collect();
        assert_eq!(Parameters::new(&flat).get_texts("Id").join(" "), "1 2 3 4 5 6 7 8 9 10 11");
    }

    #[test]
    fn text_stays_text_in_xml() {
        let value = json!({ "tagSet": [{ "key": "<a&b>" }], "nextToken": null });
        assert_eq!(xml(&value, "item"), "<tagSet><item><key>&lt;a&amp;b&gt;</key></item></tagSet>");
    }
}
