//! The tables of `docs/settings.md`, from the types' own documentation and defaults.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{
    Settings,
    schema::{self, Schema},
};

/// One Markdown table for the top level, and one for each section.
pub fn render_reference() -> String {
    let schema = schema::generate::<Settings>();
    let mut tables = BTreeMap::<&str, String>::new();
    for (path, setting) in Schema::new(&schema).list_descendants() {
        if setting.settings().next().is_none() {
            let section = if path.len() > 1 { path[0] } else { "" };
            tables.entry(section).or_default().push_str(&format_row(&path.join("."), setting));
        }
    }
    let table = |(section, rows): (&str, String)| {
        let title = if section.is_empty() { "Top level".to_owned() } else { format!("`{section}`") };
        format!("\n## {title}\n\n| Name | Default | Meaning |\n|---|---|---|\n{rows}")
    };
    tables.into_iter().map(table).collect()
}

fn format_row(name: &str, setting: Schema) -> String {
    let default = match setting.get_keyword_values("default").first() {
        None | Some(Value::Null) => "unset".to_owned(),
        Some(Value::String(text)) if text.is_empty() => "empty".to_owned(),
        Some(Value::String(text)) => format!("`{text}`"),
        Some(other) => format!("`{other}`"),
    };
    let meaning = setting.get_keyword_values("description").first().and_then(|text| text.as_str()).unwrap_or_default();
    let cell = |text: &str| text.split_whitespace().collect::<Vec<_>>().join(" ").replace('|', "\\|");
    format!("| `{name}` | {} | {} |\n", cell(&default), cell(meaning))
}
