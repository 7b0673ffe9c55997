//! YAML streams to trees: anchors, aliases and merge keys, within limits.

use rustc_hash::{FxHashMap, FxHashSet};
use serde_saphyr::granit_parser::{self, Event, Marker, Parser, ScalarStyle, StrInput};

use super::tree::{DocumentSink, ListItems, MAX_DEPTH, MAX_VALUES, ManifestError, Result, Tree, TreeField, TreeValue};

/// The maximum number of values that the aliases of one file expand to.
const MAX_ALIASED_VALUES: usize = 10_000_000;
/// A long string counts as several values, which bounds the memory that aliases can expand to.
const BYTES_PER_VALUE: usize = 64;

pub fn parse<'a>(text: &'a str, sink: DocumentSink<'_, 'a>) -> Result<()> {
    let parser = Parser::new_from_str_with_options(text, granit_parser::options! { emit_comments: false });
    let mut builder = Builder {
        text,
        parser,
        sink,
        anchors: FxHashMap::default(),
        value_count: 0,
        aliased_value_count: 0,
        max_depth: 0,
    };
    loop {
        match builder.next_event()? {
            (Event::StreamEnd { .. }, _) => return Ok(()),
            (event, offset) if event.is_node() => {
                let document = builder.parse_node(event, offset, 0, true)?;
                (builder.sink)(document)?;
                builder.anchors.clear();
                builder.value_count = 0;
            }
            _ => {}
        }
    }
}

struct AnchoredValue<'a> {
    value: TreeValue<'a>,
    value_count: usize,
    height: usize,
}

struct Builder<'s, 'a> {
    text: &'a str,
    parser: Parser<'a, StrInput<'a>>,
    sink: DocumentSink<'s, 'a>,
    anchors: FxHashMap<usize, AnchoredValue<'a>>,
    /// Values in the current object.
    value_count: usize,
    aliased_value_count: usize,
    /// The greatest depth within the tree being built.
    max_depth: usize,
}

impl<'a> Builder<'_, 'a> {
    fn next_event(&mut self) -> Result<(Event<'a>, usize)> {
        match self.parser.next() {
            Some(Ok((event, span))) => Ok((event, self.get_offset(&span.start))),
            Some(Err(error)) => {
                Err(ManifestError::new(self.get_offset(error.marker()), format!("invalid YAML: {}", error.info())))
            }
            None => Err(ManifestError::new(self.text.len(), "invalid YAML: unexpected end of file")),
        }
    }

    fn get_offset(&self, marker: &Marker) -> usize {
        marker.byte_offset().unwrap_or(marker.index())
    }

    /// `lists_objects` holds for a document and for its `items`.
    fn parse_node(&mut self, event: Event<'a>, offset: usize, depth: usize, lists_objects: bool) -> Result<Tree<'a>> {
        let anchor = event.anchor_id();
        let (values_before, previous_max_depth) = (self.value_count, std::mem::take(&mut self.max_depth));
        self.count_values(1, depth, offset)?;
        let value = match event {
            Event::Scalar { value: text, style: ScalarStyle::Plain { .. }, tag: None, .. }
                if matches!(&*text, "" | "~" | "null" | "Null" | "NULL") =>
            {
                TreeValue::Null
            }
            Event::Scalar { value: text, .. } => {
                self.count_values(text.len() / BYTES_PER_VALUE, depth, offset)?;
                TreeValue::Text(text)
            }
            Event::SequenceStart { .. } => self.parse_sequence(depth, lists_objects && anchor.is_none())?,
            Event::MappingStart { .. } => self.parse_mapping(depth)?,
            Event::Alias { anchor_id: anchor, .. } => self.resolve_alias(anchor, offset, depth)?,
            _ => return Err(ManifestError::new(offset, "invalid YAML: expected a value")),
        };
        if let Some(anchor) = anchor {
            let (value_count, height) = (self.value_count - values_before, self.max_depth - depth);
            self.anchors.insert(anchor, AnchoredValue { value: value.clone(), value_count, height });
        }
        self.max_depth = self.max_depth.max(previous_max_depth);
        Ok(Tree { offset, value })
    }

    fn count_values(&mut self, value_count: usize, depth: usize, offset: usize) -> Result<()> {
        self.value_count += value_count;
        self.max_depth = self.max_depth.max(depth);
        if depth > MAX_DEPTH {
            return Err(ManifestError::new(offset, format!("values may nest at most {MAX_DEPTH} deep")));
        }
        if self.value_count > MAX_VALUES { Err(ManifestError::too_many_values(offset)) } else { Ok(()) }
    }

    fn resolve_alias(&mut self, anchor: usize, offset: usize, depth: usize) -> Result<TreeValue<'a>> {
        let anchored = self
            .anchors
            .get(&anchor)
            .ok_or_else(|| ManifestError::new(offset, "an alias refers to an anchor that contains it"))?;
        let (value, value_count, height) = (anchored.value.clone(), anchored.value_count, anchored.height);
        self.aliased_value_count += value_count;
        if self.aliased_value_count > MAX_ALIASED_VALUES {
            return Err(ManifestError::new(
                offset,
                format!("the aliases of a file may expand to at most {MAX_ALIASED_VALUES} values"),
            ));
        }
        self.count_values(value_count, depth + height, offset)?;
        Ok(value)
    }

    fn parse_sequence(&mut self, depth: usize, lists_objects: bool) -> Result<TreeValue<'a>> {
        let mut items = ListItems::default();
        loop {
            let (event, offset) = self.next_event()?;
            if matches!(event, Event::SequenceEnd { .. }) {
                return Ok(TreeValue::List(items.buffered.into()));
            }
            let values_before = self.value_count;
            let item = self.parse_node(event, offset, depth + 1, false)?;
            if lists_objects {
                items.emit_or_buffer(item, self.value_count - values_before, self.sink)?;
                self.value_count = values_before;
            } else {
                items.buffered.push(item);
            }
        }
    }

    fn parse_mapping(&mut self, depth: usize) -> Result<TreeValue<'a>> {
        let (mut fields, mut merged) = (Vec::new(), Vec::new());
        loop {
            let (event, offset) = self.next_event()?;
            let is_merge_key = match &event {
                Event::MappingEnd { .. } => return Ok(TreeValue::Map(merge_fields(fields, &merged)?.into())),
                Event::Scalar { value: key, style: ScalarStyle::Plain { .. }, .. } => key == "<<",
                _ => false,
            };
            let key = match self.parse_node(event, offset, depth + 1, false)?.value {
                TreeValue::Text(key) => key,
                TreeValue::Null => "null".into(),
                _ => {
                    return Err(ManifestError::new(
                        offset,
                        "a key must be text. If this is a template, render it first",
                    ));
                }
            };
            let (event, value_offset) = self.next_event()?;
            let value = self.parse_node(event, value_offset, depth + 1, depth == 0 && key == "items")?.value;
            match value {
                TreeValue::List(maps) if is_merge_key => merged.extend(maps.iter().cloned()),
                value if is_merge_key => merged.push(Tree { offset, value }),
                value => fields.push((key, Tree { offset, value })),
            }
        }
    }
}

/// A map's own fields win over merged ones, and an earlier merged map over a later one.
fn merge_fields<'a>(mut fields: Vec<TreeField<'a>>, maps: &[Tree<'a>]) -> Result<Vec<TreeField<'a>>> {
    if maps.is_empty() {
        return Ok(fields);
    }
    let mut seen_keys: FxHashSet<_> = fields.iter().map(|(key, _)| key.clone()).collect();
    for map in maps {
        let TreeValue::Map(merged_fields) = &map.value else {
            return Err(map.build_error(format!("<< merges maps, but this is {}", map.describe())));
        };
        fields.extend(merged_fields.iter().filter(|(key, _)| seen_keys.insert(key.clone())).cloned());
    }
    Ok(fields)
}
