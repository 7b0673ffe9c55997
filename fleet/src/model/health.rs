//! Interprets the status of an object whose kind has no rule.

use berth_workload_rules::{Health, get_condition};
use serde_json::Value;

use super::{
    json::parse_count,
    key::{ELASTIC_WORKLOAD, GroupKind},
};

pub fn compute_health(kind: &GroupKind, spec: &Value, status: &Value) -> Health {
    let get_count = |field: &str| parse_count(&status[field]).unwrap_or(0);
    let has_all_replicas = |field: &str| get_count(field) >= parse_count(&spec["replicas"]).unwrap_or(1);
    let conventional = Health::from_conventions(status);
    let is_ready = match kind.as_tuple() {
        ("", "Pod") | ("batch", "Job") if conventional.is_terminal() => return conventional,
        ("apps", "Deployment") => has_all_replicas("updatedReplicas") && has_all_replicas("availableReplicas"),
        ("apps", "StatefulSet" | "ReplicaSet") | ("", "ReplicationController") => has_all_replicas("availableReplicas"),
        ELASTIC_WORKLOAD => has_all_replicas("readyReplicas"),
        ("apps", "DaemonSet") => {
            get_count("observedGeneration") > 0 && get_count("numberReady") >= get_count("desiredNumberScheduled")
        }
        ("batch", "Job") => get_count("ready") > 0 || spec["suspend"] == true,
        ("", "Pod") => get_condition(status, &["Ready"]) == Some(true),
        ("", "PersistentVolumeClaim") if status["phase"] == "Lost" => return Health::Failed,
        ("", "PersistentVolumeClaim") if status["phase"] == "Bound" => true,
        ("", "Service") if spec["type"] == "LoadBalancer" && status["loadBalancer"]["ingress"].is_array() => true,
        _ => return conventional,
    };
    if is_ready { Health::Ready } else { Health::NotReady }
}
