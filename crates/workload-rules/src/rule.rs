//! A compiled WorkloadRule.

use std::fmt;

use berth_api::workload_rule::{Lifecycle, WorkloadRuleSpec};
use itertools::Itertools;
use serde_json::Value;

use crate::{
    Location, PodSet,
    expression::{Expression, Scope},
    pod_set::{CompiledPodSet, parse_count},
};

const MAX_POD_SET_RULES: usize = 32;
const MAX_POD_SETS: usize = 1000;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{context}: {message}")]
pub struct RuleError {
    /// The field of the rule, or the part of the object, that is invalid.
    pub context: String,
    pub message: String,
}

impl RuleError {
    pub fn new(context: impl fmt::Display, message: impl fmt::Display) -> Self {
        Self { context: context.to_string(), message: message.to_string() }
    }
}

/// In ascending order of progress.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Health {
    Failed,
    NotReady,
    /// The status has no readiness signal, as with a ConfigMap.
    Unknown,
    Ready,
    Succeeded,
}

impl Health {
    pub fn is_terminal(self) -> bool {
        matches!(self, Self::Failed | Self::Succeeded)
    }

    /// Interprets the conventional conditions and phases of `status`.
    pub fn from_conventions(status: &Value) -> Self {
        let has_state = |names: &[&str]| {
            let mut phases = ["phase", "state"].into_iter().filter_map(|field| status[field].as_str());
            get_condition(status, names) == Some(true)
                || phases.any(|phase| names.iter().any(|name| name.eq_ignore_ascii_case(phase)))
        };
        match get_condition(status, &["Ready", "Available"]) {
            _ if has_state(&["Failed", "Error"]) => Self::Failed,
            _ if has_state(&["Succeeded", "Complete", "Completed"]) => Self::Succeeded,
            Some(true) => Self::Ready,
            Some(false) => Self::NotReady,
            None => Self::Unknown,
        }
    }
}

/// Whether any condition of these `types` is true. Returns `None` if `status` has no such condition.
pub fn get_condition(status: &Value, types: &[&str]) -> Option<bool> {
    let conditions = status["conditions"].as_array()?.iter();
    let matching = conditions.filter(|condition| types.iter().any(|name| condition["type"] == *name));
    matching.map(|condition| condition["status"] == "True").max()
}

/// The pods of one object.
#[derive(Debug)]
pub struct CustomWorkload {
    /// `spec.replicas`, if the rule is scalable. It multiplies the count of each pod set.
    pub replicas: Option<u32>,
    pub pod_sets: Vec<PodSet>,
}

#[derive(Debug)]
pub struct Rule {
    pub spec: WorkloadRuleSpec,
    base: Option<Expression>,
    pod_sets: Vec<CompiledPodSet>,
    suspended: Option<Expression>,
    ready: Option<Expression>,
    succeeded: Option<Expression>,
    failed: Option<Expression>,
}

pub(crate) fn compile_expression(field: &str, text: &str) -> Result<Expression, RuleError> {
    text.parse().map_err(|message| RuleError::new(field, message))
}

pub(crate) fn compile_path(field: &str, text: &str) -> Result<Expression, RuleError> {
    let path = Some(compile_expression(field, text)?).filter(Expression::is_path);
    path.ok_or_else(|| RuleError::new(field, "expected a path, such as spec.template"))
}

impl Rule {
    pub fn new(spec: &WorkloadRuleSpec) -> Result<Self, RuleError> {
        if !crate::is_custom_group(&spec.group) {
            return Err(RuleError::new(
                "spec.group",
                format!("{:?} is not the API group of a custom kind", spec.group),
            ));
        }
        if spec.kinds.is_empty() {
            return Err(RuleError::new("spec.kinds", "must name at least one kind"));
        }
        if spec.pod_sets.len() > MAX_POD_SET_RULES {
            return Err(RuleError::new("spec.podSets", format!("has more than {MAX_POD_SET_RULES} items")));
        }
        let compile = |field, text: &Option<String>| text.as_ref().map(|it| compile_expression(field, it)).transpose();
        let pod_sets = spec.pod_sets.iter().enumerate().map(|(index, pod_set)| CompiledPodSet::new(index, pod_set));
        Ok(Self {
            base: spec.base.as_ref().map(|text| compile_path("spec.base", text)).transpose()?,
            pod_sets: pod_sets.try_collect()?,
            suspended: compile("spec.suspended", &spec.suspended)?,
            ready: compile("spec.ready", &spec.ready)?,
            succeeded: compile("spec.succeeded", &spec.succeeded)?,
            failed: compile("spec.failed", &spec.failed)?,
            spec: spec.clone(),
        })
    }

    pub fn get_lifecycle(&self) -> Lifecycle {
        self.spec.lifecycle.unwrap_or_default()
    }

    fn build_scope<'a>(&'a self, root: &'a Value) -> Scope<'a> {
        let scope = Scope { root, base: Location::from_fields(["spec"]), item: Location::default() };
        match self.base.as_ref().and_then(|path| scope.locate(path).ok()?) {
            Some(base) => Scope { base, ..scope },
            None => scope,
        }
    }

    /// Returns `None` if the rule has pod sets but none applies to `manifest`, so that its pods are unknown. The counts
    /// of a suspended or finished object are zero.
    pub fn read_workload(&self, manifest: &Value) -> Result<Option<CustomWorkload>, RuleError> {
        let scope = self.build_scope(manifest);
        let pod_sets = self.pod_sets.iter().flat_map(|pod_set| pod_set.read_pod_sets(&scope));
        let mut pod_sets: Vec<_> = pod_sets.take(MAX_POD_SETS + 1).try_collect()?;
        if pod_sets.len() > MAX_POD_SETS {
            return Err(RuleError::new("spec", format!("has more than {MAX_POD_SETS} pod sets")));
        }
        if let Some(name) = pod_sets.iter().map(|pod_set| &pod_set.name).duplicates().next() {
            return Err(RuleError::new(format!("pod set {name:?}"), "the name is not unique"));
        }
        let has_finished = self.get_lifecycle() == Lifecycle::Batch && self.compute_health(manifest).is_terminal();
        if has_finished || matches_condition(&scope, &self.suspended) {
            pod_sets.iter_mut().for_each(|pod_set| pod_set.count = 0);
        }
        let replicas = (self.spec.scalable == Some(true)).then(|| parse_count(&manifest["spec"]["replicas"]));
        let replicas = replicas.transpose().map_err(|message| RuleError::new("spec.replicas", message))?;
        Ok((self.pod_sets.is_empty() || !pod_sets.is_empty()).then_some(CustomWorkload { replicas, pod_sets }))
    }

    pub fn compute_health(&self, manifest: &Value) -> Health {
        let scope = self.build_scope(manifest);
        let matches = |condition| matches_condition(&scope, condition);
        match Health::from_conventions(&manifest["status"]) {
            _ if matches(&self.failed) => Health::Failed,
            _ if matches(&self.succeeded) => Health::Succeeded,
            _ if matches(&self.ready) || matches(&self.suspended) => Health::Ready,
            Health::Failed if self.failed.is_none() => Health::Failed,
            Health::Succeeded if self.succeeded.is_none() => Health::Succeeded,
            _ if self.ready.is_some() => Health::NotReady,
            Health::Ready => Health::Ready,
            Health::Unknown if self.pod_sets.is_empty() || self.get_lifecycle() == Lifecycle::Periodic => {
                Health::Unknown
            }
            _ => Health::NotReady,
        }
    }
}

/// A `condition` that is absent, or that cannot be evaluated, is false.
fn matches_condition<'a>(scope: &Scope<'a>, condition: &'a Option<Expression>) -> bool {
    condition.as_ref().is_some_and(|condition| scope.evaluate_condition(condition) == Ok(true))
}
