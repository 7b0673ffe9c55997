//! An object on the hub, of any kind.

use std::{ops::RangeInclusive, sync::Arc};

use berth_api::{fleet::ObjectRef, node::Labels, workload_rule::Lifecycle};
use berth_workload_rules::{Health, Location, Rule, RuleSet, may_run_pods};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use serde_json::{Value, json};

use super::{
    hash::hash_json,
    health::compute_health,
    json::{parse_count, take_status},
    key::{ELASTIC_WORKLOAD, GroupKind, HORIZONTAL_POD_AUTOSCALER, ObjectKey, SCALED_OBJECT},
    sanitize::{add_opt_in_labels, remove_hub_specific_fields},
    template::WorkloadTemplate,
};

/// Contains the whole applied manifest, which for a Secret includes its data.
const LAST_APPLIED_ANNOTATION: &str = "kubectl.kubernetes.io/last-applied-configuration";
/// The field manager of the objects that berth installs for its own use. Propagated objects have a different one.
pub const SETUP_FIELD_MANAGER: &str = "berth-fleet-setup";
/// Prefixes of the field managers of system objects.
const SYSTEM_MANAGER_PREFIXES: [&str; 4] =
    ["kube-apiserver", "kube-controller-manager", "api-priority-and-fairness", SETUP_FIELD_MANAGER];
/// Fields by which built-in kinds and most custom resources request persistent storage.
const STORAGE_FIELDS: [&str; 9] = [
    "claimName",
    "volumeClaimPolicies",
    "persistentVolumeClaim",
    "volumeClaimTemplates",
    "volumeClaimTemplate",
    "volumeClaimSpec",
    "dataVolumeClaimSpec",
    "storageClassName",
    "storageClass",
];

/// Does not implement `Debug`, since it may be a Secret.
#[derive(Clone)]
pub struct HubObject {
    pub key: ObjectKey,
    pub api_version: String,
    pub metadata: ObjectMeta,
    /// The user's manifest, without the status and the fields that the hub allocated.
    pub manifest: Value,
    /// A stable hash of `manifest` and the UID.
    pub manifest_hash: u64,
    pub status: Value,
    /// Whether a controller or the hub created it, rather than a user.
    pub is_generated: bool,
    pub has_volumes: bool,
    /// Whether it may run pods that no rule describes.
    pub is_unverified: bool,
    pub(super) health: Health,
    pub(crate) templates: Result<Vec<Arc<WorkloadTemplate>>, String>,
    pub(super) rule: Option<Arc<Rule>>,
    /// The rules by which it was last interpreted.
    rule_set: Option<Arc<RuleSet>>,
    /// The pod labels in `manifest` that are to get the opt-in labels, if its kind has a rule.
    pub(crate) opt_in_locations: Vec<Location>,
    /// The fields of `manifest` that, by its rule, an autoscaler on the member manages.
    pub(crate) autoscaled_locations: Vec<Location>,
}

impl HubObject {
    /// `fields` are the top-level fields other than the type and `metadata`. With `opts_in_pods`, the pod template gets
    /// the labels that opt it in to berth on the members.
    pub fn new(
        kind: &GroupKind,
        api_version: &str,
        mut metadata: ObjectMeta,
        mut fields: Value,
        opts_in_pods: bool,
    ) -> Self {
        let key = ObjectKey::new(kind, &metadata);
        let status = take_status(&mut fields);
        let is_generated = Self::is_generated(&key, &metadata);
        metadata.annotations.get_or_insert_default().remove(LAST_APPLIED_ANNOTATION);
        let mut manifest = if fields.is_object() { fields } else { json!({}) };
        let has_volumes = kind.is_storage() || !kind.is_namespace_or_crd() && requests_storage(&manifest["spec"]);
        manifest["apiVersion"] = api_version.into();
        manifest["kind"] = json!(kind.name);
        manifest["metadata"] = json!({"name": key.name, "annotations": metadata.annotations});
        manifest["metadata"]["labels"] = json!(metadata.labels.clone().unwrap_or_default());
        if let Some(namespace) = &key.namespace {
            manifest["metadata"]["namespace"] = json!(namespace);
        }
        remove_hub_specific_fields(kind, &mut manifest, &metadata.managed_fields.take().unwrap_or_default());
        if opts_in_pods {
            add_opt_in_labels(kind, &mut manifest);
        }
        let health = compute_health(kind, &manifest["spec"], &status);
        let template = WorkloadTemplate::from_built_in_kind(&key, &manifest, &status, health);
        Self {
            templates: template.into_iter().map(|template| template.map(Arc::new)).collect(),
            is_unverified: kind.is_custom() && may_run_pods(&kind.group) && kind.as_tuple() != SCALED_OBJECT,
            health,
            rule: None,
            rule_set: None,
            opt_in_locations: Vec::new(),
            autoscaled_locations: Vec::new(),
            manifest_hash: hash_json(json!([manifest, metadata.uid])),
            api_version: api_version.to_owned(),
            key,
            metadata,
            manifest,
            status,
            is_generated,
            has_volumes,
        }
    }

    /// Interprets `object`, which is of a custom kind, by `rules`, unless that has been done.
    pub fn apply_rules(object: &mut Arc<Self>, rules: &Arc<RuleSet>, opts_in_pods: bool) {
        if object.rule_set.as_ref().is_some_and(|applied| Arc::ptr_eq(applied, rules)) {
            return;
        }
        let object = Arc::make_mut(object);
        let (kind, mut manifest) = (&object.key.kind, object.manifest.clone());
        manifest["status"] = object.status.clone();
        let rule = rules.find_rule(&kind.group, &kind.name).cloned().transpose();
        object.rule = rule.clone().ok().flatten();
        let workload = rule.and_then(|rule| rule.map_or(Ok(None), |rule| rule.read_workload(&manifest)));
        object.rule_set = Some(rules.clone());
        object.health = object.rule.as_ref().map_or(Health::Unknown, |rule| rule.compute_health(&manifest));
        object.is_unverified =
            matches!(workload, Ok(None)) && may_run_pods(&kind.group) && kind.as_tuple() != SCALED_OBJECT;
        let pod_sets = workload.iter().flatten().flat_map(|workload| &workload.pod_sets);
        object.autoscaled_locations =
            pod_sets.clone().flat_map(|pod_set| pod_set.autoscaled_locations.clone()).collect();
        object.opt_in_locations =
            pod_sets.filter(|_| opts_in_pods).filter_map(|it| it.labels_location.clone()).collect();
        let lifecycle = object.rule.as_ref().map(|rule| rule.get_lifecycle()).unwrap_or_default();
        object.templates = match workload {
            Ok(Some(workload)) => WorkloadTemplate::from_custom_kind(&object.key, workload, lifecycle, opts_in_pods),
            Ok(None) => Ok(Vec::new()),
            Err(error) => Err(format!("{}: {error}", object.key)),
        };
    }

    /// Whether Kubernetes or a controller created the object with this `key` and `metadata`.
    pub fn is_generated(key: &ObjectKey, metadata: &ObjectMeta) -> bool {
        let managed_fields = metadata.managed_fields.as_deref().unwrap_or_default();
        let mut managers = managed_fields.iter().filter_map(|entry| entry.manager.as_deref()).peekable();
        let is_system_manager =
            |manager: &str| SYSTEM_MANAGER_PREFIXES.iter().any(|prefix| manager.starts_with(prefix));
        let is_system_object = managers.peek().is_some() && managers.all(is_system_manager);
        let has_controller = metadata.owner_references.iter().flatten().any(|owner| owner.controller == Some(true));
        let is_default_account = key.kind.as_tuple() == ("", "ServiceAccount") && &*key.name == "default";
        is_system_object || has_controller || is_default_account && managed_fields.is_empty()
    }

    pub fn labels(&self) -> &Labels {
        const EMPTY: &Labels = &Labels::new();
        self.metadata.labels.as_ref().unwrap_or(EMPTY)
    }

    pub fn finalizers(&self) -> &[String] {
        self.metadata.finalizers.as_deref().unwrap_or_default()
    }

    pub fn get_annotation(&self, key: &str) -> Option<&str> {
        self.metadata.annotations.as_ref()?.get(key).map(String::as_str)
    }

    pub fn is_terminating(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    /// Whether it runs to completion, as a Job or a Pod does.
    pub fn is_batch(&self) -> bool {
        matches!(self.key.kind.as_tuple(), ("", "Pod") | ("batch", "Job"))
            || self.rule.as_ref().is_some_and(|rule| rule.get_lifecycle() == Lifecycle::Batch)
    }

    /// Whether it has run to completion, and so must not run again on another cluster.
    pub fn has_finished(&self) -> bool {
        self.is_batch() && self.health.is_terminal()
    }

    /// Whether it runs to completion, and its status shows that it is running.
    pub(crate) fn is_running_batch(&self) -> bool {
        self.is_batch() && self.health == Health::Ready
    }

    /// Returns the replica counts that this HorizontalPodAutoscaler or ScaledObject allows.
    pub(crate) fn get_replica_range(&self) -> Option<RangeInclusive<u32>> {
        let get_count = |field: &str, default| parse_count(&self.manifest["spec"][field]).unwrap_or(default);
        match self.key.kind.as_tuple() {
            HORIZONTAL_POD_AUTOSCALER => Some(get_count("minReplicas", 1)..=get_count("maxReplicas", u32::MAX)),
            SCALED_OBJECT => Some(get_count("minReplicaCount", 0)..=get_count("maxReplicaCount", 100)),
            _ => None,
        }
    }

    /// Returns the workload that this HorizontalPodAutoscaler, ScaledObject or ElasticWorkload scales.
    pub fn get_scale_target(&self) -> Option<ObjectKey> {
        let target = match self.key.kind.as_tuple() {
            HORIZONTAL_POD_AUTOSCALER | SCALED_OBJECT => &self.manifest["spec"]["scaleTargetRef"],
            ELASTIC_WORKLOAD => &self.manifest["spec"]["sourceTarget"],
            _ => return None,
        };
        let kind_name = target["kind"].as_str().unwrap_or("Deployment");
        let default_group = if kind_name == "ReplicationController" { "" } else { "apps" };
        let group_version = target["apiVersion"].as_str().and_then(|api_version| api_version.split_once('/'));
        let kind = GroupKind::new(group_version.map_or(default_group, |(group, _)| group), kind_name);
        Some(ObjectKey { kind, namespace: self.key.namespace.clone(), name: target["name"].as_str()?.into() })
    }

    pub fn to_object_ref(&self) -> ObjectRef {
        ObjectRef {
            group: self.key.kind.group.to_string(),
            version: self.api_version.rsplit('/').next().unwrap_or_default().to_owned(),
            kind: self.key.kind.name.to_string(),
            name: self.key.name.to_string(),
            namespace: self.key.format_namespace().to_owned(),
        }
    }
}

/// Whether `value` contains one of [`STORAGE_FIELDS`] outside an ephemeral volume.
fn requests_storage(value: &Value) -> bool {
    let is_storage_field = |(name, value): (&String, &Value)| {
        name != "ephemeral" && (STORAGE_FIELDS.contains(&name.as_str()) || requests_storage(value))
    };
    match value {
        Value::Array(items) => items.iter().any(requests_storage),
        Value::Object(fields) => fields.iter().any(is_storage_field),
        _ => false,
    }
}
