//! JSON streams to trees. The YAML parser reads JSON too, but several times slower.

use std::{borrow::Cow, fmt};

use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};

use super::tree::{DocumentSink, ListItems, MAX_VALUES, ManifestError, Tree, TreeField, TreeValue};

pub enum JsonError {
    /// The text is not JSON, though it may be YAML.
    Syntax(ManifestError),
    Content(ManifestError),
}

pub fn parse<'a>(text: &'a str, sink: DocumentSink<'_, 'a>) -> Result<(), JsonError> {
    let mut json = serde_json::Deserializer::from_str(text);
    let mut builder = Builder { text, sink, offset: 0, value_count: 0, fields: Vec::new(), error: None };
    while json.end().is_err() {
        builder.value_count = 0;
        let document = Seed { builder: &mut builder, role: ValueRole::Document }.deserialize(&mut json);
        let document = document.map_err(|error| match builder.error.take() {
            Some(error) => JsonError::Content(error),
            None => {
                let offset = text.split_inclusive('\n').take(error.line().saturating_sub(1)).map(str::len).sum();
                JsonError::Syntax(ManifestError::new(offset, format!("invalid JSON: {error}")))
            }
        })?;
        (builder.sink)(document).map_err(JsonError::Content)?;
    }
    Ok(())
}

struct Builder<'s, 'a> {
    text: &'a str,
    sink: DocumentSink<'s, 'a>,
    /// The byte offset of the last string. serde_json reports no offsets, but borrows its strings from `text`.
    offset: usize,
    value_count: usize,
    /// The fields of all unfinished maps, so that each map is allocated once.
    fields: Vec<TreeField<'a>>,
    error: Option<ManifestError>,
}

impl Builder<'_, '_> {
    fn abort_with<E: Error>(&mut self, error: ManifestError) -> E {
        self.error = Some(error);
        E::custom("stopped")
    }
}

#[derive(Clone, Copy, PartialEq)]
enum ValueRole {
    Document,
    ListItems,
    Other,
}

struct Seed<'b, 's, 'a> {
    builder: &'b mut Builder<'s, 'a>,
    role: ValueRole,
}

impl<'s, 'a> Seed<'_, 's, 'a> {
    fn child(&mut self, role: ValueRole) -> Seed<'_, 's, 'a> {
        Seed { builder: self.builder, role }
    }

    fn build_scalar<E>(self, text: impl Into<Cow<'a, str>>) -> Result<Tree<'a>, E> {
        Ok(Tree { offset: self.builder.offset, value: TreeValue::Text(text.into()) })
    }
}

impl<'a> DeserializeSeed<'a> for Seed<'_, '_, 'a> {
    type Value = Tree<'a>;

    fn deserialize<D: Deserializer<'a>>(self, json: D) -> Result<Tree<'a>, D::Error> {
        self.builder.value_count += 1;
        if self.builder.value_count > MAX_VALUES {
            return Err(self.builder.abort_with(ManifestError::too_many_values(self.builder.offset)));
        }
        json.deserialize_any(self)
    }
}

impl<'a> Visitor<'a> for Seed<'_, '_, 'a> {
    type Value = Tree<'a>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value")
    }

    fn visit_unit<E>(self) -> Result<Tree<'a>, E> {
        Ok(Tree { offset: self.builder.offset, value: TreeValue::Null })
    }

    fn visit_bool<E>(self, value: bool) -> Result<Tree<'a>, E> {
        self.build_scalar(if value { "true" } else { "false" })
    }

    fn visit_i64<E>(self, value: i64) -> Result<Tree<'a>, E> {
        self.build_scalar(value.to_string())
    }

    fn visit_u64<E>(self, value: u64) -> Result<Tree<'a>, E> {
        self.build_scalar(value.to_string())
    }

    fn visit_f64<E>(self, value: f64) -> Result<Tree<'a>, E> {
        self.build_scalar(value.to_string())
    }

    fn visit_str<E>(self, text: &str) -> Result<Tree<'a>, E> {
        self.build_scalar(text.to_owned())
    }

    fn visit_borrowed_str<E>(self, text: &'a str) -> Result<Tree<'a>, E> {
        self.builder.offset = text.as_ptr().addr() - self.builder.text.as_ptr().addr();
        self.build_scalar(text)
    }

    fn visit_seq<S: SeqAccess<'a>>(mut self, mut sequence: S) -> Result<Tree<'a>, S::Error> {
        let (offset, values_before) = (self.builder.offset, self.builder.value_count);
        let mut items = ListItems::default();
        while let Some(item) = sequence.next_element_seed(self.child(ValueRole::Other))? {
            if self.role == ValueRole::Other {
                items.buffered.push(item);
            } else {
                let value_count = self.builder.value_count - values_before;
                items
                    .emit_or_buffer(item, value_count, self.builder.sink)
                    .map_err(|error| self.builder.abort_with(error))?;
                self.builder.value_count = values_before;
            }
        }
        Ok(Tree { offset, value: TreeValue::List(items.buffered.into()) })
    }

    fn visit_map<M: MapAccess<'a>>(mut self, mut map: M) -> Result<Tree<'a>, M::Error> {
        let first = self.builder.fields.len();
        while let Some(Tree { offset, value: TreeValue::Text(key) }) =
            map.next_key_seed(self.child(ValueRole::Other))?
        {
            let role = if self.role == ValueRole::Document && key == "items" {
                ValueRole::ListItems
            } else {
                ValueRole::Other
            };
            let value = map.next_value_seed(self.child(role))?.value;
            self.builder.fields.push((key, Tree { offset, value }));
        }
        let offset = self.builder.fields.get(first).map_or(self.builder.offset, |(_, field)| field.offset);
        Ok(Tree { offset, value: TreeValue::Map(self.builder.fields.drain(first..).collect()) })
    }
}
