//! A validated SchedulePolicy.

use std::{collections::BTreeMap, sync::Arc};

use berth_api::{fleet::PolicySpec, node::Labels};
use berth_scheduling::Selector;
use itertools::Itertools;
use serde_json::Value;

use super::{
    constraints::{ClusterSpread, PlacementConstraints},
    object::HubObject,
    validation::{FieldError, compile_selector, validate_label_key},
};

/// The hub's policies by name, including the invalid ones.
pub type CompiledPolicies = BTreeMap<String, Result<CompiledPolicy, FieldError>>;

#[derive(Debug)]
pub struct CompiledPolicy {
    pub name: String,
    namespace_selector: Selector,
    /// An object must match at least one.
    resource_selectors: Vec<Selector>,
    pub(super) group_label_key: Option<String>,
    pub(super) constraints: Arc<PlacementConstraints>,
}

impl CompiledPolicy {
    pub fn new(name: &str, spec: &PolicySpec) -> Result<Self, FieldError> {
        let resource_selectors = compile_resource_selectors(spec)?;
        let mut constraints = PlacementConstraints::from_cluster_selectors(spec)?;
        let group_label_key = spec.group_by.as_ref().and_then(|group_by| group_by.label_key.clone());
        let group_label_key = group_label_key.filter(|key| !key.is_empty());
        if let Some(key) = &group_label_key {
            validate_label_key("spec.groupBy.labelKey", key)?;
        }
        constraints.spread = spec.spread_constraints.as_ref().map(ClusterSpread::new).transpose()?;
        Ok(Self {
            name: name.to_owned(),
            namespace_selector: compile_selector("spec.namespaceSelector", spec.namespace_selector.as_ref())?,
            resource_selectors,
            group_label_key,
            constraints: constraints.into(),
        })
    }

    /// Deserializes and compiles `spec`.
    pub(crate) fn from_json(name: &str, spec: &Value) -> Result<Self, FieldError> {
        let spec = serde_path_to_error::deserialize(spec)
            .map_err(|error| FieldError::new(format!("spec.{}", error.path()), error.inner()))?;
        Self::new(name, &spec)
    }

    /// `namespace_labels` is `None` if `object` is cluster-scoped.
    pub(super) fn matches(&self, object: &HubObject, namespace_labels: Option<&Labels>) -> bool {
        namespace_labels.is_none_or(|labels| self.namespace_selector.selects(labels))
            && self.resource_selectors.iter().any(|selector| selector.selects(object.labels()))
    }
}

/// Without `resourceSelectors`, a policy matches every object if it has a `namespaceSelector`, and none otherwise.
fn compile_resource_selectors(spec: &PolicySpec) -> Result<Vec<Selector>, FieldError> {
    let Some(selectors) = &spec.resource_selectors else {
        return Ok(spec.namespace_selector.iter().map(|_| Selector::default()).collect());
    };
    let compile = |(index, selector)| {
        compile_selector(&format!("spec.resourceSelectors.labelSelectors[{index}]"), Some(selector))
    };
    selectors.label_selectors.iter().enumerate().map(compile).try_collect()
}
