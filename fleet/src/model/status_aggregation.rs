//! Combines the status of an object's copies into its status on the hub.

use berth_api::quantity::Quantity;
use berth_workload_rules::Health;
use itertools::Itertools;
use serde_json::{Map, Value, json};

use super::{
    object::HubObject,
    propagated_object::{OBSERVED_GENERATION, PropagatedObject},
};

/// Conditions that hold for the whole if they hold for any copy. Any other must hold for all.
const ABNORMAL_CONDITIONS: [&str; 11] = [
    "Degraded",
    "Error",
    "Failed",
    "FailureTarget",
    "InvalidSpec",
    "Paused",
    "Reconciling",
    "ReplicaFailure",
    "ScalingLimited",
    "Stalled",
    "UpdateInProgress",
];
const SUCCESS_CONDITIONS: [&str; 4] = ["Complete", "Completed", "Succeeded", "SuccessCriteriaMet"];
const FAILURE_CONDITIONS: [&str; 2] = ["Failed", "FailureTarget"];
const COUNTERS: [&str; 10] = [
    "active",
    "currentHealthy",
    "desiredHealthy",
    "disruptionsAllowed",
    "expectedPods",
    "failed",
    "ready",
    "succeeded",
    "suspended",
    "terminating",
];

/// What is known about the clusters that are to have a copy.
#[derive(Clone, Copy, Default)]
pub struct DeliveryState {
    /// Whether each has a copy.
    pub is_complete: bool,
    /// Whether each copy has the latest revision.
    pub is_up_to_date: bool,
}

/// Returns the status for `object` on the hub: that of the least healthy of `copies`, with the counts, conditions and
/// addresses of all. A run ends only with its last copy, and succeeds only if every cluster has a copy that succeeded.
pub fn aggregate_status(object: &HubObject, copies: &[&PropagatedObject], delivery: DeliveryState) -> Option<Value> {
    let has_status = |copy: &PropagatedObject| copy.get_status().as_object().is_some_and(|fields| !fields.is_empty());
    let reported =
        copies.iter().filter(|copy| has_status(copy)).map(|copy| (copy.get_health(object), copy.get_status()));
    let is_finished = |health: Health| object.is_batch() && health.is_terminal();
    let (healths, statuses): (Vec<_>, Vec<_>) =
        reported.sorted_by_key(|(health, _)| (is_finished(*health), *health)).unzip();
    let worst_health = *healths.first()?;
    let is_missing_copies = !delivery.is_complete || statuses.len() < copies.len();
    let is_job = object.key.kind.as_tuple() == ("batch", "Job");
    let is_waiting = worst_health == Health::Succeeded && is_missing_copies;
    if is_waiting && !is_job {
        return None;
    }

    let mut status = merge_values("", &statuses);
    let has_succeeded = worst_health == Health::Succeeded && !is_waiting;
    if let Some(conditions) = status.get_mut("conditions").and_then(Value::as_array_mut) {
        let is_any_of = |condition: &Value, names: &[&str]| names.iter().any(|name| condition["type"] == *name);
        let is_run = object.is_batch() || object.is_unverified && healths.contains(&Health::Succeeded);
        conditions.retain(|condition| {
            let is_early_success = is_run && !has_succeeded && is_any_of(condition, &SUCCESS_CONDITIONS);
            let is_early_failure =
                object.is_batch() && worst_health != Health::Failed && is_any_of(condition, &FAILURE_CONDITIONS);
            condition["status"] != "True" || !is_early_success && !is_early_failure
        });
    }
    if is_job {
        enforce_job_invariants(&mut status, &object.status, has_succeeded);
    }

    // A copy's generation is independent of the hub object's.
    let is_observed = delivery.is_up_to_date && copies.iter().all(|copy| copy.is_observed);
    let generation =
        if is_observed { json!(object.metadata.generation) } else { object.status[OBSERVED_GENERATION].clone() };
    replace_observed_generation(&mut status, &generation);
    for condition in status.get_mut("conditions").and_then(Value::as_array_mut).into_iter().flatten() {
        replace_observed_generation(condition, &generation);
    }
    // The API server would drop an empty list, and the status would never compare equal.
    status.as_object_mut()?.retain(|field, value| field != "conditions" || *value != json!([]));
    Some(status)
}

/// Merges the `values` of `field`, of which the first takes precedence.
fn merge_values(field: &str, values: &[&Value]) -> Value {
    let items = || values.iter().filter_map(|value| value.as_array()).flatten();
    let texts = || values.iter().filter_map(|value| value.as_str());
    match values[0] {
        first if values.len() == 1 => first.clone(),
        Value::Number(_) if is_counter(field) => {
            values.iter().filter_map(|it| it.as_u64()).fold(0, u64::saturating_add).into()
        }
        Value::String(_) if matches!(field, "completionTime" | "lastScheduleTime") => texts().max().into(),
        Value::String(_) if matches!(field, "startTime" | "lastSuccessfulTime") => texts().min().into(),
        Value::Array(_) if field == "conditions" => merge_conditions(items()),
        Value::Array(_) if field == "ingress" => items().unique().cloned().collect(),
        Value::Array(_) if field == "active" => items().cloned().collect(),
        Value::Array(first) if first.iter().all(|item| item["name"].is_string()) => {
            let merge_item = |item: &Value| {
                let others =
                    values[1..].iter().filter_map(|it| it.as_array()?.iter().find(|it| it["name"] == item["name"]));
                merge_values("", &[item].into_iter().chain(others).collect_vec())
            };
            first.iter().map(merge_item).collect()
        }
        Value::Object(_) if matches!(field, "hard" | "used") => sum_quantities(values),
        Value::Object(first) => {
            // Another copy adds only what a status omits when it is zero or empty.
            let is_additive = |name: &&String| is_counter(name) || matches!(name.as_str(), "conditions" | "ingress");
            let other_names = values.iter().filter_map(|it| it.as_object()).flat_map(Map::keys).filter(is_additive);
            let merge_field = |name: &String| {
                (name.clone(), merge_values(name, &values.iter().filter_map(|value| value.get(name)).collect_vec()))
            };
            first.keys().chain(other_names).unique().map(merge_field).collect()
        }
        first => first.clone(),
    }
}

/// Matches status fields such as `readyReplicas`, `desiredNumberScheduled`, `numberReady` and `succeeded`.
fn is_counter(field: &str) -> bool {
    field.ends_with("eplicas")
        || field.ends_with("NumberScheduled")
        || field.starts_with("number")
        || COUNTERS.contains(&field)
}

/// Returns the worst condition of each type.
fn merge_conditions<'a>(conditions: impl Iterator<Item = &'a Value>) -> Value {
    let is_bad = |condition: &Value| {
        ABNORMAL_CONDITIONS.iter().any(|name| condition["type"] == *name) == (condition["status"] == "True")
    };
    let mut merged: Vec<&Value> = Vec::new();
    for condition in conditions {
        match merged.iter_mut().find(|other| other["type"] == condition["type"]) {
            Some(other) if is_bad(condition) && !is_bad(other) => *other = condition,
            Some(_) => {}
            None => merged.push(condition),
        }
    }
    merged.into_iter().cloned().collect()
}

/// Sums the resource lists of a ResourceQuota.
fn sum_quantities(lists: &[&Value]) -> Value {
    let entries = lists.iter().filter_map(|list| list.as_object()).flatten();
    let amounts = entries.filter_map(|(name, text)| Some((name, text.as_str()?.parse::<Quantity>().ok()?)));
    let totals = amounts.into_grouping_map().sum();
    totals.into_iter().map(|(name, total)| (name.clone(), total.to_string())).collect()
}

/// The API server rejects a Job status whose counters decrease or whose start time changes, as after a relocation.
fn enforce_job_invariants(status: &mut Value, previous: &Value, has_succeeded: bool) {
    for counter in ["failed", "succeeded"] {
        if previous[counter].as_u64() > status[counter].as_u64() {
            status[counter] = previous[counter].clone();
        }
    }
    if previous["startTime"].is_string() {
        status["startTime"] = previous["startTime"].clone();
    }
    if !has_succeeded && let Some(fields) = status.as_object_mut() {
        fields.remove("completionTime");
    }
}

fn replace_observed_generation(parent: &mut Value, generation: &Value) {
    if let Some(fields) = parent.as_object_mut()
        && let Some(previous) = fields.remove(OBSERVED_GENERATION)
        && !generation.is_null()
    {
        let is_converted = previous.is_string() && generation.is_number();
        let generation = if is_converted { generation.to_string().into() } else { generation.clone() };
        fields.insert(OBSERVED_GENERATION.to_owned(), generation);
    }
}
