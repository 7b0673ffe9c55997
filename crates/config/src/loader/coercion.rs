//! Coerces values to the types in the schema, and removes unknown keys.

use std::fmt;

use serde_json::Value;

use super::schema::Schema;
use crate::input::{check_quantity_unit, normalize_name, parse_boolean};
use berth_api::resources::Resource;

/// An ignored limit costs money, so an unknown key in this section is an error.
const STRICT_SECTION: &str = "limits";

pub struct Violation {
    pub path: Vec<String>,
    kind: ViolationKind,
}

enum ViolationKind {
    Unknown,
    UnknownLimit,
    InvisibleCharacter(char),
    Misspelled { suggestion: String },
    BelowMinimum(f64),
    AboveMaximum(f64),
    InvalidUnit(String),
}

impl Violation {
    pub fn is_fatal(&self) -> bool {
        !matches!(self.kind, ViolationKind::Unknown)
    }
}

impl fmt::Display for Violation {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let name = self.path.join(".");
        match &self.kind {
            ViolationKind::Unknown => write!(formatter, "unknown setting {name:?} is ignored"),
            ViolationKind::UnknownLimit => write!(formatter, "unknown limit {name:?} would not be enforced"),
            ViolationKind::InvisibleCharacter(character) => write!(
                formatter,
                "the key {name:?} contains U+{:04X}, which YAML does not read as a space; indent with ASCII spaces",
                u32::from(*character)
            ),
            ViolationKind::Misspelled { suggestion } if *suggestion == name => {
                write!(formatter, "write {name} as nested keys, without dots")
            }
            ViolationKind::Misspelled { suggestion } => {
                write!(formatter, "unknown setting {name:?}: did you mean {suggestion}?")
            }
            ViolationKind::BelowMinimum(minimum) => {
                write!(formatter, "bad value for {name}: it must be at least {minimum}")
            }
            ViolationKind::AboveMaximum(maximum) => {
                write!(formatter, "bad value for {name}: it must be at most {maximum}")
            }
            ViolationKind::InvalidUnit(cause) => write!(formatter, "bad value for {name}: {cause}"),
        }
    }
}

pub fn coerce_to_schema(values: &mut Value, root: Schema) -> Vec<Violation> {
    let mut visitor = SchemaVisitor { root, violations: Vec::new() };
    visitor.visit(values, root, &[]);
    visitor.violations
}

struct SchemaVisitor<'a> {
    root: Schema<'a>,
    violations: Vec<Violation>,
}

impl SchemaVisitor<'_> {
    fn visit(&mut self, value: &mut Value, schema: Schema, path: &[String]) {
        match value {
            Value::Object(entries) => entries.retain(|name, value| {
                let path = [path, std::slice::from_ref(name)].concat();
                if let Some(character) = name.chars().find(|character| is_invisible(*character)) {
                    self.violations.push(Violation { kind: ViolationKind::InvisibleCharacter(character), path });
                    return false;
                }
                let known = schema.entry(name);
                match known {
                    Some(schema) => self.visit(value, schema, &path),
                    None => self.violations.push(Violation { kind: self.classify_unknown_key(&path, schema), path }),
                }
                known.is_some()
            }),
            Value::Array(items) => {
                for (index, item) in items.iter_mut().enumerate() {
                    self.visit(item, schema.item(), &[path, &[index.to_string()]].concat());
                }
            }
            scalar => {
                if let Some(converted) = coerce_scalar(scalar, schema) {
                    *scalar = converted;
                }
                let kind =
                    check_range(scalar, schema).or_else(|| check_unit(path, scalar).map(ViolationKind::InvalidUnit));
                self.violations.extend(kind.map(|kind| Violation { path: path.to_vec(), kind }));
            }
        }
    }

    fn classify_unknown_key(&self, path: &[String], section: Schema) -> ViolationKind {
        // The root's descendants exclude list items, so an item's key is compared with its siblings.
        match suggest_setting(path, self.root).or_else(|| suggest_setting(&path[path.len() - 1..], section)) {
            Some(suggestion) => ViolationKind::Misspelled { suggestion },
            None if path[0] == STRICT_SECTION => ViolationKind::UnknownLimit,
            None => ViolationKind::Unknown,
        }
    }
}

/// A non-ASCII space or a zero-width character. As indentation it becomes part of the key, which moves to another depth.
fn is_invisible(character: char) -> bool {
    let is_zero_width = matches!(character, '\u{180e}' | '\u{200b}'..='\u{200f}' | '\u{2060}' | '\u{feff}');
    is_zero_width || character.is_whitespace() && !character.is_ascii()
}

fn check_range(scalar: &Value, schema: Schema) -> Option<ViolationKind> {
    let number = scalar.as_f64()?;
    let bound = |keyword| schema.get_keyword_values(keyword).first().and_then(|bound| bound.as_f64());
    let below = bound("minimum").filter(|minimum| number < *minimum).map(ViolationKind::BelowMinimum);
    below.or(bound("maximum").filter(|maximum| number > *maximum).map(ViolationKind::AboveMaximum))
}

fn check_unit(path: &[String], scalar: &Value) -> Option<String> {
    let resource = match path.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        _ if scalar.is_null() => return None,
        ["binSelectPodCpuThreshold" | "binPackingNodeCpu"] => Resource::Cpu,
        ["binSelectPodMemoryThreshold" | "binPackingNodeMemory"] => Resource::Memory,
        ["aws", "diskSize"] => Resource::EphemeralStorage,
        ["nodeResources", name] => match name.into() {
            extended @ Resource::Other(_) => extended,
            _ => return Some(format!("a node's {name} follows from its type")),
        },
        _ => return None,
    };
    check_quantity_unit(&resource, &scalar.as_str().map_or_else(|| scalar.to_string(), str::to_owned))
}

/// Converts `scalar` to a type that `schema` allows: `"3"` to 3, or 3 to `"3"`. `None` if it is left unchanged.
fn coerce_scalar(scalar: &Value, schema: Schema) -> Option<Value> {
    let is_numeric = schema.allows("number") || schema.allows("integer");
    match scalar {
        Value::String(text) if text.is_empty() && schema.allows("null") => Some(Value::Null),
        Value::String(_) if schema.allows("string") => None,
        Value::String(text) if schema.allows("boolean") => parse_boolean(text.trim()).map(Value::Bool),
        Value::String(text) if is_numeric => text.trim().parse().ok().map(Value::Number),
        Value::Number(number) if number.is_f64() && schema.allows("integer") => {
            number.as_f64()?.to_string().parse().ok().map(Value::Number)
        }
        Value::Number(_) if schema.allows("string") && !is_numeric => Some(scalar.to_string().into()),
        Value::Bool(_) if schema.allows("string") && !schema.allows("boolean") => Some(scalar.to_string().into()),
        _ => None,
    }
}

/// A known setting that `path` misspells, or that it names at the wrong depth.
fn suggest_setting(path: &[String], root: Schema) -> Option<String> {
    let (name, section) = path.split_last()?;
    let section: Vec<&str> = section.iter().map(String::as_str).collect();
    let known: Vec<Vec<&str>> = root.list_descendants().into_iter().map(|(path, _)| path).collect();

    let typed = normalize_name(name);
    let tolerance = if typed.len() < 4 { 0 } else { 1 + usize::from(typed.len() >= 8) };
    let misspelt = (known.iter())
        .filter_map(|known| Some((known, known.strip_prefix(section.as_slice())?)))
        .map(|(known, rest)| (strsim::damerau_levenshtein(&typed, &normalize_name(&rest.concat())), known))
        .filter(|(distance, _)| *distance <= tolerance)
        .min()
        .map(|(_, known)| known);

    // A name that several sections have, such as `enabled`, is ambiguous and gets no suggestion, unless it is a limit.
    let misplaced = || {
        let same_name: Vec<_> = known.iter().filter(|known| known.last() == Some(&name.as_str())).collect();
        let suggestion = same_name.iter().find(|known| same_name.len() == 1 || known[0] == STRICT_SECTION)?;
        let suggested_section = &suggestion[..suggestion.len() - 1];
        (suggested_section.starts_with(&section) || section.starts_with(suggested_section)).then_some(*suggestion)
    };
    misspelt.or_else(misplaced).map(|known| known.join("."))
}
