//! The syntax of Helm's `--set`: `a.b=c,d={e,f},g[0].h=i`. A backslash escapes `,`, `.` and `=`.

use serde_json::{Map, Value};

use super::{Error, schema::Schema};

/// Limits the length of the list that one index can allocate.
const MAX_INDEX: usize = 1_000;

/// Returns every value as a string, a list of strings or null. Coercion to the schema's types happens later.
pub fn parse(arguments: &[String], root: Schema) -> Result<Value, Error> {
    let mut values = Value::Object(Map::new());
    for argument in arguments {
        let mut rest = Some(argument.as_str());
        while let Some(text) = rest.filter(|text| !text.is_empty()) {
            rest = assign(text, &mut values, root)
                .map_err(|cause| Error::Assignment { argument: argument.clone(), cause })?;
        }
    }
    Ok(values)
}

/// Applies the first assignment in `text` to `values`, and returns the remaining text.
fn assign<'t>(text: &'t str, values: &mut Value, root: Schema) -> Result<Option<&'t str>, &'static str> {
    let equals = find_unescaped(text, '=').next().ok_or("expected name=value")?;
    let (target, schema) = get_or_insert_path(&text[..equals], values, root)?;
    let text = &text[equals + 1..];

    if let Some(list) = text.strip_prefix('{').filter(|_| schema.allows("array") || !schema.allows("string")) {
        let (items, rest) = list.split_once('}').ok_or("the list lacks its closing }")?;
        *target = parse_list(items);
        return Ok(Some(rest.strip_prefix(',').unwrap_or(rest)));
    }
    let end = find_unescaped(text, ',').find(|&comma| is_value_end(&text[..comma], &text[comma + 1..], root));
    *target = match &text[..end.unwrap_or(text.len())] {
        "null" => Value::Null,
        items if schema.allows("array") && !schema.allows("string") => parse_list(items),
        text => unescape(text).into(),
    };
    Ok(end.map(|comma| &text[comma + 1..]))
}

/// Returns the value at the path `key` within `target`, inserted if it is missing, and its schema.
fn get_or_insert_path<'v, 's>(
    key: &str,
    mut target: &'v mut Value,
    mut schema: Schema<'s>,
) -> Result<(&'v mut Value, Schema<'s>), &'static str> {
    for part in split(key.trim(), '.') {
        let mut pieces = part.split('[');
        let name = pieces.next().filter(|name| !name.is_empty()).map(unescape).ok_or("a name is empty")?;
        if !target.is_object() {
            *target = Value::Object(Map::new());
        }
        schema = schema.entry(&name).unwrap_or(Schema::ANY);
        target = &mut target[name];
        for index in pieces {
            let index = index.strip_suffix(']').and_then(|index| index.parse().ok()).filter(|index| *index < MAX_INDEX);
            let index: usize = index.ok_or("expected a small number between [ and ]")?;
            let mut items = target.as_array_mut().map(std::mem::take).unwrap_or_default();
            items.resize(items.len().max(index + 1), Value::Null);
            *target = items.into();
            (target, schema) = (&mut target[index], schema.item());
        }
    }
    Ok((target, schema))
}

/// Whether the comma after `value` starts another assignment. Luna's manual writes `labels='a=b,c=d'` without a
/// backslash, so a value that contains pairs continues until the name of a known setting.
fn is_value_end(value: &str, rest: &str, root: Schema) -> bool {
    let Some((key, _)) = rest.split(',').next().and_then(|next| next.split_once('=')) else { return rest.is_empty() };
    !value.contains('=') || key.trim().split(['.', '[']).next().is_some_and(|name| root.entry(name).is_some())
}

fn parse_list(items: &str) -> Value {
    split(items, ',').map(str::trim).filter(|item| !item.is_empty()).map(unescape).collect()
}

fn find_unescaped(text: &str, separator: char) -> impl Iterator<Item = usize> {
    text.match_indices(separator).map(|(index, _)| index).filter(|index| !text[..*index].ends_with('\\'))
}

fn split(text: &str, separator: char) -> impl Iterator<Item = &str> {
    let mut start = 0;
    find_unescaped(text, separator)
        .chain([text.len()])
        .map(move |end| &text[std::mem::replace(&mut start, end + 1)..end])
}

/// Keeps other backslashes, such as that of `\d` in a regular expression.
fn unescape(text: &str) -> String {
    text.replace("\\,", ",").replace("\\.", ".").replace("\\=", "=").replace("\\\\", "\\")
}
