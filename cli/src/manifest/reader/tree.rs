//! One object of a YAML or JSON file, as a tree with the byte offset of each value.

use std::{borrow::Cow, fmt, rc::Rc};

/// Values in one object, aliases expanded. The largest CustomResourceDefinitions have a fifth of this.
pub const MAX_VALUES: usize = 250_000;
/// Values in those items of a List that do not name their kind, as the API server itself lists them.
const MAX_BUFFERED_VALUES: usize = 5_000_000;
/// Levels of nesting, which is serde_json's limit too.
pub const MAX_DEPTH: usize = 128;

/// An error message and its byte offset in the file.
#[derive(Debug)]
pub struct ManifestError {
    pub offset: Option<usize>,
    pub message: String,
}

pub type Result<T> = std::result::Result<T, ManifestError>;

impl ManifestError {
    pub fn new(offset: usize, message: impl fmt::Display) -> Self {
        Self { offset: Some(offset), message: message.to_string() }
    }

    pub fn too_many_values(offset: usize) -> Self {
        Self::new(offset, format!("an object may hold at most {MAX_VALUES} values, with its aliases expanded"))
    }
}

impl fmt::Display for ManifestError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for ManifestError {}

impl serde::de::Error for ManifestError {
    fn custom<T: fmt::Display>(message: T) -> Self {
        Self { offset: None, message: message.to_string() }
    }
}

#[derive(Clone, Debug)]
pub struct Tree<'a> {
    /// A byte offset in the file. For a field it is that of the key.
    pub offset: usize,
    pub value: TreeValue<'a>,
}

/// Scalars stay text: only the field that holds one knows whether `1.10` is a number or a version.
#[derive(Clone, Debug)]
pub enum TreeValue<'a> {
    Null,
    Text(Cow<'a, str>),
    List(Rc<[Tree<'a>]>),
    Map(Rc<[TreeField<'a>]>),
}

pub type TreeField<'a> = (Cow<'a, str>, Tree<'a>);

impl<'a> Tree<'a> {
    pub fn is_null(&self) -> bool {
        matches!(self.value, TreeValue::Null)
    }

    pub fn is_empty(&self) -> bool {
        self.as_text().is_none_or(str::is_empty) && self.items().is_empty() && self.fields().is_empty()
    }

    pub fn as_text(&self) -> Option<&str> {
        match &self.value {
            TreeValue::Text(text) => Some(text),
            _ => None,
        }
    }

    pub fn items(&self) -> &[Tree<'a>] {
        match &self.value {
            TreeValue::List(items) => items,
            _ => &[],
        }
    }

    pub fn fields(&self) -> &[TreeField<'a>] {
        match &self.value {
            TreeValue::Map(fields) => fields,
            _ => &[],
        }
    }

    /// The field's value, unless it is absent or null.
    pub fn get(&self, key: &str) -> Option<&Tree<'a>> {
        self.fields().iter().find(|(name, value)| name == key && !value.is_null()).map(|(_, value)| value)
    }

    pub fn find(&self, path: &[&str]) -> Option<&Tree<'a>> {
        path.iter().try_fold(self, |tree, key| tree.get(key))
    }

    pub fn build_error(&self, message: impl fmt::Display) -> ManifestError {
        ManifestError::new(self.offset, message)
    }

    /// Formats this value for an error message.
    pub fn describe(&self) -> String {
        match &self.value {
            TreeValue::Null => "nothing".into(),
            TreeValue::Text(text) => format!("\"{:.60}\"", text.escape_debug().to_string()),
            TreeValue::List(_) => "a list".into(),
            TreeValue::Map(_) => "a map".into(),
        }
    }
}

/// Receives each document of a file. List items that have a `kind` are streamed first, and are omitted
/// from their document, so that a large List is never in memory as a whole.
pub type DocumentSink<'s, 'a> = &'s mut dyn FnMut(Tree<'a>) -> Result<()>;

/// The items of one List.
#[derive(Default)]
pub struct ListItems<'a> {
    /// The items without a `kind`, which is derived from that of the List.
    pub buffered: Vec<Tree<'a>>,
    buffered_value_count: usize,
}

impl<'a> ListItems<'a> {
    /// Passes `item` to `sink` if it has a `kind`, and buffers it otherwise. `values` is its value count.
    pub fn emit_or_buffer(&mut self, item: Tree<'a>, values: usize, sink: DocumentSink<'_, 'a>) -> Result<()> {
        if item.get("kind").is_some() {
            return sink(item);
        }
        self.buffered_value_count += values;
        if self.buffered_value_count > MAX_BUFFERED_VALUES {
            return Err(item
                .build_error(format!("the items that lack a \"kind\" may hold at most {MAX_BUFFERED_VALUES} values")));
        }
        self.buffered.push(item);
        Ok(())
    }
}

/// Parses `text` as kubectl does, by YAML 1.1: `0644` is octal, and `3.0` is 3.
pub fn parse_integer(text: &str) -> Option<i64> {
    let prefixed = [("0x", 16), ("0o", 8), ("0", 8)];
    let digits = |prefix| text.strip_prefix(prefix).filter(|digits| !digits.starts_with(['+', '-']));
    let in_radix = |(prefix, radix)| i64::from_str_radix(digits(prefix)?, radix).ok();
    prefixed.into_iter().find_map(in_radix).or_else(|| text.parse().ok()).or_else(|| {
        text.replace('_', "").parse::<f64>().ok().filter(|number| number.fract() == 0.0).map(|number| number as i64)
    })
}
