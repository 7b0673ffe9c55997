//! Renders the manifest of a hub object for one member.

use berth_api::fleet::labels;
use serde_json::{Value, json};

use super::{field_path::FieldPath, hash::hash_json, object::HubObject, validation::FieldError};

#[derive(Clone, Debug)]
pub struct CompiledOverride {
    /// The field that an error names if the override cannot be applied.
    pub source_field: String,
    pub path: FieldPath,
    pub value: Value,
}

impl CompiledOverride {
    fn from_fields<const N: usize>(fields: [&str; N], value: Value) -> Self {
        Self { source_field: fields.join("."), path: FieldPath::from_fields(fields), value }
    }
}

/// The differences between a hub object and its copy on one cluster.
#[derive(Clone, Debug, Default)]
pub struct ClusterOverrides {
    pub replicas: Option<u32>,
    /// Whether an autoscaler on the member manages the replica count, once the copy exists.
    pub is_autoscaled: bool,
    pub(super) fields: Vec<CompiledOverride>,
}

impl ClusterOverrides {
    /// Sets `path`, which must be a valid [`FieldPath`], unless the policy overrides it too.
    pub(crate) fn set_default(&mut self, path: String, value: Value) {
        if let Ok(parsed) = path.parse() {
            self.fields.insert(0, CompiledOverride { source_field: path, path: parsed, value });
        }
    }

    /// Returns a stable hash that changes whenever the rendered manifest of `object` does.
    pub fn compute_revision(&self, object: &HubObject) -> u64 {
        let fields = Vec::from_iter(self.fields.iter().map(|field| (&field.path, &field.value)));
        hash_json(json!([object.manifest_hash, self.replicas, fields]))
    }

    /// Returns the manifest to apply, with the ownership metadata of the hub `hub_id`.
    pub fn render_manifest(&self, object: &HubObject, hub_id: &str) -> Result<Value, FieldError> {
        let annotate = |key, value| CompiledOverride::from_fields(["metadata", "annotations", key], value);
        let replicas = self.replicas.map(|count| CompiledOverride::from_fields(["spec", "replicas"], json!(count)));
        let ownership = [
            CompiledOverride::from_fields(["metadata", "labels", labels::HUB_ID], json!(hub_id)),
            annotate(labels::COPY_OF, json!(object.key.format_id())),
            annotate(labels::SOURCE_UID, json!(object.metadata.uid)),
            annotate(labels::REVISION, json!(format!("{:x}", self.compute_revision(object)))),
        ];
        let mut manifest = object.manifest.clone();
        for CompiledOverride { source_field, path, value } in replicas.iter().chain(&self.fields).chain(&ownership) {
            path.set_value(&mut manifest, value).map_err(|error| FieldError::new(source_field, error))?;
        }
        Ok(manifest)
    }
}
