//! Builds JSON Patches whose operations always apply. One that does not fails the pod's creation, even with
//! `failurePolicy: Ignore`.

use std::collections::BTreeMap;

use berth_api::node::Labels;
use json_patch::jsonptr::Token;
use serde::Serialize;

pub const LABELS: &str = "/metadata/labels";
pub const NODE_SELECTOR: &str = "/spec/nodeSelector";
pub const TOLERATIONS: &str = "/spec/tolerations";
pub const ANNOTATIONS: &str = "/metadata/annotations";
pub const SCHEDULING_GATES: &str = "/spec/schedulingGates";

/// The serialised operations. Paths consist of berth's own constants, so only values need escaping.
#[derive(Debug, Default)]
pub struct JsonPatch(Vec<u8>);

impl JsonPatch {
    /// Fits a typical patch without reallocation.
    const INITIAL_CAPACITY: usize = 512;

    /// Returns `None` if the patch has no operations.
    pub fn as_json(&self) -> Option<&[u8]> {
        Some(&self.0[..]).filter(|json| !json.is_empty())
    }

    /// Sets each key of the map at `path` to its value, or removes it for `None`. Skips the entries that `current`
    /// already satisfies.
    pub fn edit_map<'a>(
        &mut self,
        path: &'static str,
        current: Option<&Labels>,
        entries: impl IntoIterator<Item = (&'static str, Option<&'a str>)>,
    ) {
        let Some(current) = current else {
            let map: BTreeMap<_, _> = entries.into_iter().filter_map(|(key, value)| Some((key, value?))).collect();
            if !map.is_empty() {
                self.set_value(&[path], Some(map));
            }
            return;
        };
        for (key, value) in entries {
            if current.get(key).map(String::as_str) != value {
                self.set_value(&[path, "/", Token::new(key).encoded()], value);
            }
        }
    }

    pub fn append_item<T: Serialize>(&mut self, path: &'static str, current: &Option<Vec<T>>, item: T) {
        match current {
            Some(_) => self.set_value(&[path, "/-"], Some(item)),
            None => self.set_value(&[path], Some([item])),
        }
    }

    pub fn remove_item(&mut self, path: &'static str, index: usize) {
        self.set_value(&[path, "/", &index.to_string()], None::<()>);
    }

    /// Appends an operation that adds `value`, or removes the existing one for `None`. The parts of `path` are
    /// concatenated.
    pub fn set_value(&mut self, path: &[&str], value: Option<impl Serialize>) {
        let json = &mut self.0;
        json.reserve(Self::INITIAL_CAPACITY.saturating_sub(json.len()));
        // Reopens the array, if it has been started.
        let separator = if json.pop() == Some(b']') { "," } else { "[" };
        let operation = if value.is_some() { r#"{"op":"add","path":""# } else { r#"{"op":"remove","path":""# };
        [separator, operation].iter().chain(path).for_each(|text| json.extend_from_slice(text.as_bytes()));
        json.push(b'"');
        if let Some(value) = value {
            json.extend_from_slice(br#","value":"#);
            serde_json::to_writer(&mut *json, &value).expect("every map has string keys, so serialisation cannot fail");
        }
        json.extend_from_slice(b"}]");
    }
}
