//! The pod that resolves a name on the probe node.

use anyhow::Result;
use k8s_openapi::api::core::v1::{ContainerState, Node, Pod};
use kube::{Resource, ResourceExt};
use serde_json::json;

/// It exists before berth is installed, and berth's webhook does not cover it.
pub const NAMESPACE: &str = "kube-system";
pub const DNS_NAME: &str = "kubernetes.default.svc.cluster.local";

/// A pod that bypasses the scheduler and satisfies the `restricted` Pod Security level. `node` owns it.
pub fn build_pod(name: &str, image: &str, node: Option<&Node>) -> Result<Pod> {
    // kube-proxy may program the DNS Service a few seconds after the node is Ready.
    let script = format!("for attempt in 1 2 3 4 5 6; do nslookup {DNS_NAME} && exit 0; sleep 5; done; exit 1");
    Ok(serde_json::from_value(json!({
        "metadata": {
            "name": name, "labels": {"app.kubernetes.io/name": "berth-doctor"},
            "ownerReferences": Vec::from_iter(node.and_then(|node| node.owner_ref(&()))),
        },
        "spec": {
            "nodeName": node.map(Node::name_any), "tolerations": [{"operator": "Exists"}],
            "restartPolicy": "Never", "automountServiceAccountToken": false,
            "securityContext": {"runAsNonRoot": true, "runAsUser": 65532, "seccompProfile": {"type": "RuntimeDefault"}},
            "containers": [{
                "name": "probe", "image": image, "command": ["sh", "-c", script],
                "terminationMessagePolicy": "FallbackToLogsOnError",
                "resources": {"requests": {"cpu": "10m", "memory": "32Mi"}, "limits": {"memory": "32Mi"}},
                "securityContext": {
                    "allowPrivilegeEscalation": false, "readOnlyRootFilesystem": true, "capabilities": {"drop": ["ALL"]},
                },
            }],
        },
    }))?)
}

#[derive(Debug, PartialEq)]
pub enum ProbePodState {
    /// With the kubelet's reason, such as `ImagePullBackOff`.
    NotStarted(String),
    Running,
    Resolved,
    /// With the end of the container's output.
    Unresolved(String),
}

pub fn get_state(pod: &Pod) -> ProbePodState {
    let status = pod.status.clone().unwrap_or_default();
    let state = status.container_statuses.into_iter().flatten().find(|it| it.name == "probe").and_then(|it| it.state);
    let describe = |reason: Option<String>, message: Option<String>| {
        let parts = [reason.unwrap_or_else(|| "Pending".into())].into_iter().chain(message);
        ProbePodState::NotStarted(Vec::from_iter(parts).join(": "))
    };
    match state.unwrap_or_default() {
        ContainerState { terminated: Some(end), .. } => match end.exit_code {
            0 => ProbePodState::Resolved,
            1 => ProbePodState::Unresolved(end.message.unwrap_or_default().trim().to_owned()),
            _ => describe(end.reason, end.message),
        },
        ContainerState { running: Some(_), .. } => ProbePodState::Running,
        ContainerState { waiting: Some(waiting), .. } => describe(waiting.reason, waiting.message),
        _ => describe(status.reason, status.message),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_exit_code_of_the_script_counts_as_a_dns_failure() {
        for (state, expected) in [
            (json!({"waiting": {"reason": "ErrImagePull"}}), ProbePodState::NotStarted("ErrImagePull".into())),
            (
                json!({"terminated": {"exitCode": 128, "reason": "StartError"}}),
                ProbePodState::NotStarted("StartError".into()),
            ),
            (
                json!({"terminated": {"exitCode": 1, "message": "timed out\n"}}),
                ProbePodState::Unresolved("timed out".into()),
            ),
        ] {
            let pod = json!({"status": {"containerStatuses": [{"name": "probe", "state": state}]}});
            assert_eq!(get_state(&serde_json::from_value(pod).unwrap()), expected);
        }
    }
}
