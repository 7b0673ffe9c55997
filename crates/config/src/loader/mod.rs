//! Reads settings as Helm reads values: files first, then `--set`, with later values taking precedence.
//!
//! The JSON schema of [`Settings`] supplies the known names and their types, so a new field needs no code here.

mod coercion;
mod docs;
mod file;
mod schema;
mod set_flag;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use serde_json::{Map, Value};

pub use self::docs::render_reference;
use self::schema::Schema;
use super::Settings;

#[derive(Debug)]
pub struct LoadedSettings {
    pub settings: Settings,
    /// One for each unknown setting, which is ignored.
    pub warnings: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {path}")]
    Read { path: PathBuf, source: std::io::Error },
    #[error("--set {argument}: {cause}")]
    Assignment { argument: String, cause: &'static str },
    #[error("{origin}: {problem}")]
    Setting { origin: String, problem: String },
}

pub fn load_settings(files: &[PathBuf], assignments: &[String]) -> Result<LoadedSettings, Error> {
    let mut warnings = Vec::new();
    if files.is_empty() && assignments.is_empty() {
        return Ok(LoadedSettings { settings: Settings::default(), warnings });
    }
    let schema = schema::generate::<Settings>();
    let schema = Schema::new(&schema);

    let mut layers = files.iter().map(|path| file::read(path)).collect::<Result<Vec<_>, _>>()?;
    let empty = layers.iter().filter(|layer| layer.values.as_object().is_some_and(Map::is_empty));
    warnings.extend(empty.map(|layer| format!("{} holds no settings", layer.format_origin(&[]))));
    layers.push(Layer { values: set_flag::parse(assignments, schema)?, source: Source::CommandLine });

    let mut merged = Value::Object(Map::new());
    for layer in &mut layers {
        for violation in coercion::coerce_to_schema(&mut layer.values, schema) {
            let (origin, problem) = (layer.format_origin(&violation.path), violation.to_string());
            if violation.is_fatal() {
                return Err(Error::Setting { origin, problem });
            }
            warnings.push(format!("{origin}: {problem}"));
        }
        merge(&mut merged, &layer.values);
    }
    let settings = serde_path_to_error::deserialize(merged).map_err(|error| locate_error(&layers, &error))?;
    Ok(LoadedSettings { settings, warnings })
}

/// The values of one file, or of the command line.
struct Layer {
    values: Value,
    source: Source,
}

enum Source {
    File { path: PathBuf, text: String },
    CommandLine,
}

impl Layer {
    fn format_origin(&self, setting: &[String]) -> String {
        match &self.source {
            Source::CommandLine => "--set".to_owned(),
            Source::File { path, text } => file::format_origin(path, file::find_line(text, setting)),
        }
    }

    fn contains_setting<'a>(&'a self, setting: &[String]) -> bool {
        let child =
            |values: &'a Value, name: &String| values.get(name).or_else(|| values.get(name.parse::<usize>().ok()?));
        setting.iter().try_fold(&self.values, child).is_some()
    }
}

/// Maps merge, other values replace, and null restores the default.
fn merge(base: &mut Value, overlay: &Value) {
    let Value::Object(entries) = overlay else { return base.clone_from(overlay) };
    if !base.is_object() {
        *base = Value::Object(Map::new());
    }
    for (name, value) in entries {
        match base.as_object_mut() {
            Some(base) if value.is_null() => _ = base.remove(name),
            _ => merge(&mut base[name], value),
        }
    }
}

fn locate_error(layers: &[Layer], error: &serde_path_to_error::Error<serde_json::Error>) -> Error {
    let setting: Vec<String> = (error.path().iter())
        .map_while(|segment| match segment {
            serde_path_to_error::Segment::Map { key } => Some(key.clone()),
            serde_path_to_error::Segment::Seq { index } => Some(index.to_string()),
            _ => None,
        })
        .collect();
    let origin =
        layers.iter().rfind(|layer| layer.contains_setting(&setting)).map(|layer| layer.format_origin(&setting));
    Error::Setting {
        origin: origin.unwrap_or_else(|| "settings".to_owned()),
        problem: format!("bad value for {}: {}", error.path(), error.inner()),
    }
}
