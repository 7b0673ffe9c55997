//! The kubelet features that a pod requires.

use k8s_openapi::api::core::v1::PodSpec;

/// Variants are spelled as in a Node's `status.declaredFeatures`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::EnumString)]
pub(crate) enum NodeFeature {
    RestartAllContainersOnContainerExits,
    UserNamespacesHostNetworkSupport,
}

pub(crate) fn infer_features(spec: &PodSpec) -> Vec<NodeFeature> {
    let containers = spec.containers.iter().chain(spec.init_containers.iter().flatten());
    let mut restart_rules = containers.flat_map(|container| container.restart_policy_rules.iter().flatten());
    let features = [
        (
            restart_rules.any(|rule| rule.action == "RestartAllContainers"),
            NodeFeature::RestartAllContainersOnContainerExits,
        ),
        (
            spec.host_network == Some(true) && spec.host_users == Some(false),
            NodeFeature::UserNamespacesHostNetworkSupport,
        ),
    ];
    features.into_iter().filter_map(|(is_used, feature)| is_used.then_some(feature)).collect()
}
