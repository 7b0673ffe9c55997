//! Compiles the policies and the workload rules, and keeps their `Valid` condition up to date.

use std::sync::Arc;

use berth_api::{
    condition::build_condition,
    fleet::{PolicyStatus, SchedulePolicy},
    workload_rule::{WorkloadRule, WorkloadRuleSpec},
};
use berth_runtime::event_recorder::EventType;
use berth_workload_rules::{Rule, RuleError, RuleSet};
use futures::FutureExt;
use itertools::Itertools;
use jiff::Timestamp;
use kube::{
    CustomResourceExt, Resource, ResourceExt,
    api::{ApiResource, DynamicObject, Patch},
};
use serde::Deserialize;
use serde_json::json;

use crate::{
    client::build_dynamic_api,
    model::{CompiledPolicies, CompiledPolicy, FieldError, HubObject, compute_digest},
    state::ControllerState,
    write_queue::{WorkKey, WriteQueue},
};

pub fn reconcile_policies(state: &ControllerState, queue: &mut WriteQueue, now: Timestamp) -> CompiledPolicies {
    let mut policies = CompiledPolicies::new();
    for (name, policy) in &state.policies.items {
        let compiled = CompiledPolicy::from_json(name, &policy.data["spec"]);
        let error = compiled.as_ref().err().map(FieldError::to_string);
        sync_validity(policy, SchedulePolicy::api_resource(), WorkKey::Policy, error, queue, now);
        policies.insert(name.clone(), compiled);
    }
    policies
}

/// The built-in rules and the hub's WorkloadRules, which are compiled again only when one changes.
#[derive(Default)]
pub struct CompiledRules {
    rule_set: Arc<RuleSet>,
    /// Of the specs from which `rule_set` was compiled.
    digest: Option<u64>,
    /// For each WorkloadRule, in order of name.
    errors: Vec<Option<String>>,
}

impl CompiledRules {
    /// Interprets each custom object of `state` by the current rules. Of two for one kind, the first by name applies.
    pub fn reconcile(&mut self, state: &mut ControllerState, queue: &mut WriteQueue, opts_in_pods: bool) {
        let rules = state.workload_rules.items.iter().sorted_by_key(|(name, _)| *name).collect_vec();
        let digest = Some(compute_digest(rules.iter().map(|(name, rule)| (name, &rule.data["spec"])).collect_vec()));
        if digest != self.digest {
            let (mut rule_set, mut errors) = (RuleSet::default(), Vec::new());
            for (name, rule) in rules.iter().rev() {
                let spec = WorkloadRuleSpec::deserialize(&rule.data["spec"]).unwrap_or_default();
                let compiled = Rule::new(&spec).map(Arc::new);
                errors.insert(0, compiled.as_ref().err().map(RuleError::to_string));
                rule_set.insert(
                    &spec,
                    compiled.map_err(|it| RuleError::new(format!("the WorkloadRule {name} is invalid"), it)),
                );
            }
            *self = Self { rule_set: rule_set.into(), digest, errors };
        }
        for ((_, rule), error) in rules.into_iter().zip(&self.errors) {
            sync_validity(rule, WorkloadRule::api_resource(), WorkKey::Rule, error.clone(), queue, Timestamp::now());
        }
        for (_, store) in state.objects.iter_mut().filter(|(kind, _)| kind.is_custom()) {
            store.items.values_mut().for_each(|object| HubObject::apply_rules(object, &self.rule_set, opts_in_pods));
        }
    }
}

/// Enqueues an update of the `Valid` condition of `policy`, a SchedulePolicy or a WorkloadRule, if it is outdated.
fn sync_validity(
    policy: &DynamicObject,
    resource: ApiResource,
    build_key: fn(String) -> WorkKey,
    error: Option<String>,
    queue: &mut WriteQueue,
    now: Timestamp,
) {
    let previous = PolicyStatus::deserialize(&policy.data["status"]).unwrap_or_default().conditions;
    let reason = if error.is_some() { "Invalid" } else { "Valid" };
    let mut valid =
        build_condition(&previous, "Valid", error.is_none(), reason, error.as_deref().unwrap_or_default(), now);
    valid.observed_generation = policy.metadata.generation;
    let conditions = [valid];
    if previous == conditions {
        return;
    }
    let name = policy.name_any();
    queue.enqueue(build_key(name.clone()), compute_digest(policy.resource_version()), |context| {
        let patch = Patch::Merge(json!({"status": {"conditions": conditions}}));
        let policy_ref = policy.object_ref(&resource);
        async move {
            build_dynamic_api(&context.hub, &resource, None).patch_status(&name, &Default::default(), &patch).await?;
            if let Some(error) = error {
                context.event_recorder.enqueue_event(policy_ref, EventType::Warning, "InvalidPolicy", &error);
            }
            Ok(())
        }
        .boxed()
    });
}
