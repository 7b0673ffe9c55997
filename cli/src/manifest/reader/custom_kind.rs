//! WorkloadRules, and the objects of the custom kinds that they describe.

use std::{cell::RefCell, sync::Arc};

use berth_api::{node::Labels, workload_rule::WorkloadRuleSpec};
use berth_workload_rules::{Location, PodSet, Rule, RuleSet, Segment};
use itertools::Itertools;
use k8s_openapi::{api::core::v1::PodTemplateSpec, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use serde_json::Value;

use super::{
    decode::decode,
    object::Object,
    tree::{ManifestError, Result, Tree, TreeValue},
    validation,
    workload::{Kind, ObjectId, WorkloadTemplate},
};

type ValidationErrors = RefCell<Vec<ManifestError>>;

pub struct CustomObject {
    pub id: ObjectId,
    pub meta: ObjectMeta,
    /// If the kind is scalable, the factor of each pod set's `replicas`.
    pub replicas: Option<u32>,
    /// Each with the labels that identify its pods.
    pub pod_sets: Vec<(WorkloadTemplate, Labels)>,
}

impl Object {
    /// Like [`Self::read`], but also reads WorkloadRules and the kinds that `rules` describe.
    pub fn read_with_rules(tree: &Tree, kind: &str, rules: &RuleSet, errors: &ValidationErrors) -> Result<Self> {
        let api_version = tree.get("apiVersion").and_then(Tree::as_text).unwrap_or_default();
        let (group, _) = api_version.split_once('/').unwrap_or_default();
        match rules.find_rule(group, kind) {
            _ if (group, kind) == ("berth.dev", "WorkloadRule") => read_rule(tree, errors),
            Some(Ok(rule)) if rule.spec.pod_sets.is_empty() => Ok(match Self::read(tree, kind, errors)? {
                Self::Skipped(_) => Self::Irrelevant,
                object => object,
            }),
            Some(Ok(rule)) if let Some(object) = read_custom_object(tree, kind, rule, errors)? => {
                Ok(Self::Custom(object))
            }
            _ => Self::read(tree, kind, errors),
        }
    }
}

fn get_required_field<'t, 'a>(tree: &'t Tree<'a>, kind: &str, key: &str) -> Result<&'t Tree<'a>> {
    tree.get(key).ok_or_else(|| tree.build_error(format!("this {kind} lacks {key:?}; check the indentation")))
}

fn read_rule(tree: &Tree, errors: &ValidationErrors) -> Result<Object> {
    let specified = get_required_field(tree, "WorkloadRule", "spec")?;
    let spec: WorkloadRuleSpec = decode(specified, errors)?;
    Ok(Object::Rule(Arc::new(Rule::new(&spec).map_err(|error| specified.build_error(error))?)))
}

/// Returns `None` if `rule` cannot tell which pods the object runs.
fn read_custom_object(tree: &Tree, kind: &str, rule: &Rule, errors: &ValidationErrors) -> Result<Option<CustomObject>> {
    let workload = rule.read_workload(&convert_to_json(tree)?);
    let Some(workload) = workload.map_err(|error| tree.build_error(format!("this {kind} is invalid: {error}")))? else {
        return Ok(None);
    };
    let meta: ObjectMeta = decode(get_required_field(tree, kind, "metadata")?, errors)?;
    let id = ObjectId::from_metadata(Kind::Custom(kind.into()), &meta);
    if id.name.is_empty() {
        return Err(tree.build_error(format!("this {kind} has no metadata.name; check the indentation")));
    }
    let read_pod_set = |PodSet { name, count, template, template_location, selector, .. }| {
        let template: PodTemplateSpec = match template_location.and_then(|location| find_subtree(tree, &location)) {
            Some(original) => decode(original, errors)?,
            None => decode(&convert_to_tree(&template, tree.offset), errors)?,
        };
        Ok((WorkloadTemplate::from_pod_set(&id, &meta, &name, count, template, &selector), selector))
    };
    let pod_sets = workload.pod_sets.into_iter().map(read_pod_set).collect::<Result<_>>()?;
    Ok(Some(CustomObject { id, meta, replicas: workload.replicas, pod_sets }))
}

fn find_subtree<'t, 'a>(root: &'t Tree<'a>, location: &Location) -> Option<&'t Tree<'a>> {
    location.0.iter().try_fold(root, |parent, segment| match segment {
        Segment::Field(name) => parent.get(name),
        Segment::Index(index) => parent.items().get(*index),
    })
}

/// Every scalar becomes a string, which a rule interprets by its use.
fn convert_to_json(tree: &Tree) -> Result<Value> {
    match &tree.value {
        TreeValue::Null => Ok(Value::Null),
        TreeValue::Text(text) => Ok(Value::from(&**text)),
        TreeValue::List(items) => items.iter().map(convert_to_json).try_collect(),
        TreeValue::Map(fields) => {
            validation::check_duplicate_keys(fields)?;
            fields.iter().map(|(key, value)| Ok((key.to_string(), convert_to_json(value)?))).collect()
        }
    }
}

/// Every node gets `offset`.
fn convert_to_tree(value: &Value, offset: usize) -> Tree<'_> {
    let value = match value {
        Value::Null => TreeValue::Null,
        Value::String(text) => TreeValue::Text(text.into()),
        Value::Bool(_) | Value::Number(_) => TreeValue::Text(value.to_string().into()),
        Value::Array(items) => TreeValue::List(items.iter().map(|item| convert_to_tree(item, offset)).collect()),
        Value::Object(fields) => {
            TreeValue::Map(fields.iter().map(|(key, field)| (key.into(), convert_to_tree(field, offset))).collect())
        }
    };
    Tree { offset, value }
}
