//! Finds the pod set of a pod by its labels.

use std::collections::BTreeMap;

use berth_api::node::Labels;
use rustc_hash::FxHashMap;

/// A namespace, followed by the values of a selector's labels.
type SelectorValues = Vec<String>;

/// Maps selectors to `T`. A lookup takes one probe for each distinct list of label keys.
#[derive(Clone, Debug, PartialEq)]
pub struct PodSetIndex<T> {
    indices_by_keys: BTreeMap<Vec<String>, FxHashMap<SelectorValues, usize>>,
    entries: Vec<T>,
}

impl<T> Default for PodSetIndex<T> {
    fn default() -> Self {
        Self { indices_by_keys: BTreeMap::new(), entries: Vec::new() }
    }
}

impl<T> PodSetIndex<T> {
    /// An empty `selector` matches no pod.
    pub fn insert(&mut self, namespace: &str, selector: &Labels, entry: T) {
        if !selector.is_empty() {
            let values = [namespace.to_owned()].into_iter().chain(selector.values().cloned()).collect();
            let indices = self.indices_by_keys.entry(selector.keys().cloned().collect()).or_default();
            indices.entry(values).or_insert(self.entries.len());
            self.entries.push(entry);
        }
    }

    /// Returns the first inserted entry whose selector matches a pod with `labels` in `namespace`.
    pub fn find_entry(&self, namespace: &str, labels: &Labels) -> Option<&T> {
        let indices = self.indices_by_keys.iter().filter_map(|(keys, indices)| {
            let values: Vec<_> = keys.iter().map(|key| labels.get(key).cloned()).collect::<Option<_>>()?;
            indices.get(&[vec![namespace.to_owned()], values].concat())
        });
        indices.min().map(|index| &self.entries[*index])
    }
}
