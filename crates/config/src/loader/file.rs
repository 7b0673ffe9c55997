//! A file of values in YAML or JSON.

use std::{cmp::Reverse, path::Path};

use serde_json::{Map, Value};
use serde_saphyr::granit_parser::{self, Event, Parser};

use super::{Error, Layer, Source};
use crate::input::read_file;

/// Several times the maximum size of a ConfigMap.
const MAX_BYTES: u64 = 4 << 20;

pub fn read(path: &Path) -> Result<Layer, Error> {
    let text = read_file(path, MAX_BYTES).map_err(|source| Error::Read { path: path.to_owned(), source })?;
    // `no` and `on` stay strings unless the schema requires a boolean.
    let options = serde_saphyr::options! { strict_booleans: true, with_snippet: false };
    let documents: Vec<Option<Map<String, Value>>> =
        serde_saphyr::from_multiple_with_options(&text, options).map_err(|error| Error::Setting {
            origin: format_origin(path, error.location().map(|location| location.line() as usize)),
            problem: format!("not a file of settings in YAML: {error}"),
        })?;

    let mut documents = documents.into_iter().flatten();
    let mut values = Value::Object(documents.next().unwrap_or_default());
    documents.for_each(|later| super::merge(&mut values, &later.into()));
    Ok(Layer { values, source: Source::File { path: path.to_owned(), text } })
}

pub fn format_origin(path: &Path, line: Option<usize>) -> String {
    line.map_or_else(|| path.display().to_string(), |line| format!("{}:{line}", path.display()))
}

/// Returns the line of the deepest key of `setting` in `text`. The last matching document takes precedence.
pub fn find_line(text: &str, setting: &[String]) -> Option<usize> {
    let parser = Parser::new_from_str_with_options(text, granit_parser::options! { emit_comments: false });
    let mut events = parser.map_while(Result::ok).map(|(event, span)| (event, span.start.line()));
    let mut found = Vec::new();
    while let Some((event, _)) = events.next() {
        find_keys(&event, &mut events, setting, &mut found);
    }
    found.into_iter().max().map(|(_, line)| line)
}

/// Consumes the value that starts with `first`. For each key that matches `remaining_path`, appends the number of
/// unmatched path segments and the line to `found`.
fn find_keys<'a>(
    first: &Event,
    events: &mut impl Iterator<Item = (Event<'a>, usize)>,
    remaining_path: &[String],
    found: &mut Vec<(Reverse<usize>, usize)>,
) -> Option<()> {
    let is_map = matches!(first, Event::MappingStart { .. });
    if !is_map && !matches!(first, Event::SequenceStart { .. }) {
        return None;
    }
    for index in 0_usize.. {
        let (start, line) =
            events.next().filter(|(it, _)| !matches!(it, Event::MappingEnd { .. } | Event::SequenceEnd { .. }))?;
        let (name, value) = match start {
            Event::Scalar { value: key, .. } if is_map => (key.into_owned(), events.next()?.0),
            item => (index.to_string(), item),
        };
        let rest = remaining_path.split_first().filter(|(first, _)| **first == name).map(|(_, rest)| rest);
        found.extend(rest.map(|rest| (Reverse(rest.len()), line)));
        find_keys(&value, events, rest.unwrap_or_default(), found);
    }
    None
}
