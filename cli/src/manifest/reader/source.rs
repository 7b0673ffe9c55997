//! Finding and reading the files that `-f` names.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use berth_config::input::{read_file, read_text};

use super::{
    json::{self, JsonError},
    tree::{self, DocumentSink, ManifestError, Tree},
    yaml,
};

/// The maximum total size of all input files.
const MAX_BYTES: u64 = 2 << 30;
const INPUT_TOO_LARGE: &str = "the input is larger than 2 GiB";

pub struct ManifestFile {
    name: String,
    text: String,
}

impl ManifestFile {
    pub fn from_text(name: &str, text: String) -> Self {
        Self { name: name.into(), text }
    }

    pub fn read_all(paths: &[PathBuf], recursive: bool) -> Result<Vec<Self>> {
        let mut files = Vec::new();
        for path in paths {
            let found = if path.is_dir() { list_manifest_files(path, recursive) } else { Ok(vec![path.clone()]) };
            let found = found.with_context(|| path.display().to_string())?;
            ensure!(
                !found.is_empty(),
                "{} has no .yaml, .yml or .json file; -R reads its subdirectories",
                path.display()
            );
            files.extend(found);
        }
        let known_bytes: u64 = files.iter().filter_map(|file| Some(file.metadata().ok()?.len())).sum();
        ensure!(known_bytes <= MAX_BYTES, INPUT_TOO_LARGE);

        let (mut sources, mut remaining_bytes) = (Vec::new(), MAX_BYTES);
        for file in files {
            let name = if file == Path::new("-") { "standard input".into() } else { file.display().to_string() };
            let text = read_input(&file, remaining_bytes).with_context(|| name.clone())?;
            remaining_bytes = remaining_bytes.saturating_sub(text.len() as u64);
            sources.push(Self { name, text });
        }
        Ok(sources)
    }

    /// Passes each document to `sink`; see [`DocumentSink`].
    pub fn parse<'a>(&'a self, sink: DocumentSink<'_, 'a>) -> tree::Result<()> {
        if !self.text.trim_start().starts_with(['{', '[']) {
            return yaml::parse(&self.text, sink);
        }
        let mut emitted_count = 0;
        let json_error = match json::parse(&self.text, &mut |tree| sink(tree).inspect(|()| emitted_count += 1)) {
            Ok(()) => return Ok(()),
            Err(JsonError::Content(error)) => return Err(error),
            Err(JsonError::Syntax(error)) => error,
        };
        // YAML may start like JSON: with a flow mapping, or with JSON objects separated by `---`.
        let (mut document_count, mut has_sink_failed) = (0, false);
        let mut emit_remaining = |tree: Tree<'a>| {
            document_count += 1;
            if document_count > emitted_count { sink(tree).inspect_err(|_| has_sink_failed = true) } else { Ok(()) }
        };
        let yaml_error = yaml::parse(&self.text, &mut emit_remaining).err();
        let has_json_extension = self.name.ends_with(".json");
        yaml_error.map_or(Ok(()), |error| {
            Err(if !has_sink_failed && (has_json_extension || error.offset < json_error.offset) {
                json_error
            } else {
                error
            })
        })
    }

    /// `file:line: message`
    pub fn describe(&self, error: &ManifestError) -> String {
        let before = &self.text.as_bytes()[..error.offset.unwrap_or(0).min(self.text.len())];
        let count = |ending| before.iter().filter(|byte| **byte == ending).count();
        format!("{}:{}: {error}", self.name, count(b'\n').max(count(b'\r')) + 1)
    }
}

fn list_manifest_files(directory: &Path, recursive: bool) -> Result<Vec<PathBuf>> {
    let mut entries = fs::read_dir(directory)?.collect::<io::Result<Vec<_>>>()?;
    entries.sort_by_key(fs::DirEntry::file_name);
    let mut files = Vec::new();
    for entry in entries {
        let path = entry.path();
        if entry.file_type()?.is_dir() {
            files.extend(if recursive { list_manifest_files(&path, recursive)? } else { Vec::new() });
        } else if path
            .extension()
            .is_some_and(|extension| ["yaml", "yml", "json"].iter().any(|known| extension == *known))
        {
            files.push(path);
        }
    }
    Ok(files)
}

/// Reads at most `limit` bytes of the file at `path` or, for `-`, of standard input.
pub fn read_path(path: &Path, limit: u64) -> io::Result<String> {
    if path == Path::new("-") { read_text(io::stdin(), limit) } else { read_file(path, limit) }
}

fn read_input(path: &Path, remaining_bytes: u64) -> Result<String> {
    let text = read_path(path, remaining_bytes);
    let is_too_large = text.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::FileTooLarge);
    ensure!(!is_too_large, INPUT_TOO_LARGE);
    Ok(text?)
}
