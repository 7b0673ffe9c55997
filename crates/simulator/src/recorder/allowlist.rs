//! Copies from a pod the fields that a recording may hold: sizes and scheduling rules. Every other field, including any
//! that Kubernetes adds later, is left out.

use berth_admission::IncomingPod;
use berth_api::{labels, node::Labels};
use berth_scheduling::StampedAffinity;
use itertools::Itertools;
use k8s_openapi::{
    api::core::v1::{
        Affinity, Container, ContainerPort, HostPathVolumeSource, Pod, PodResourceClaim, PodSpec, PodTemplateSpec,
        ResourceRequirements, Volume,
    },
    apimachinery::pkg::apis::meta::v1::LabelSelector,
};
use kube::{ResourceExt, core::ObjectMeta};

/// The annotations that select instance types or that allow or prevent evictions.
const ANNOTATION_PREFIXES: [&str; 6] = [
    "node.elotl.co/instance-",
    labels::IGNORE,
    "pod.elotl.co/do-not-evict",
    "cluster-autoscaler.kubernetes.io/safe-to-evict",
    "karpenter.sh/do-not-disrupt",
    "karpenter.sh/do-not-evict",
];

pub const CONTROLLER_REVISION_LABEL: &str = "controller-revision-hash";
/// The labels that berth's webhook adds, and those that Kubernetes adds to one pod or to those of one revision.
const GENERATED_LABELS: [&str; 15] = [
    labels::TENANCY,
    labels::GROUP,
    labels::QOS,
    labels::USER_NODE_GROUP,
    labels::INJECTED_ARCH,
    labels::TEMPLATE_HASH,
    CONTROLLER_REVISION_LABEL,
    "pod-template-generation",
    "statefulset.kubernetes.io/pod-name",
    "apps.kubernetes.io/pod-index",
    "controller-uid",
    "batch.kubernetes.io/controller-uid",
    "batch.kubernetes.io/job-completion-index",
    labels::ZONE,
    labels::REGION,
];

pub fn build_template(pod: &Pod, spec: &PodSpec) -> PodTemplateSpec {
    let is_allowed_annotation = |key: &str| ANNOTATION_PREFIXES.iter().any(|prefix| key.starts_with(prefix));
    let metadata = ObjectMeta {
        labels: filter_keys(pod.labels(), |key| !GENERATED_LABELS.contains(&key)),
        annotations: filter_keys(pod.annotations(), is_allowed_annotation),
        ..Default::default()
    };
    PodTemplateSpec { metadata: Some(metadata), spec: Some(copy_spec(&revert_admission(pod, spec))) }
}

/// Removes the restrictions that berth's webhook has added, since they depend on the settings and the pools.
fn revert_admission(pod: &Pod, spec: &PodSpec) -> PodSpec {
    let mut spec = IncomingPod { metadata: &pod.metadata, spec, request_uid: "" }.restore_original_spec().into_owned();
    if let Some(stamped) = StampedAffinity::parse(pod.metadata.labels.as_ref(), &spec) {
        let node_affinity = spec.affinity.get_or_insert_default().node_affinity.get_or_insert_default();
        node_affinity.required_during_scheduling_ignored_during_execution = stamped.original;
    }
    if pod.labels().contains_key(labels::GROUP) && !pod.labels().contains_key(labels::USER_NODE_GROUP) {
        spec.node_selector.get_or_insert_default().retain(|key, _| key != labels::TENANCY && key != labels::GROUP);
    }
    spec
}

pub fn copy_spec(spec: &PodSpec) -> PodSpec {
    let copy_containers = |containers: &Vec<Container>| containers.iter().map(copy_container).collect();
    // Luna's webhook selects its own nodes.
    let is_luna_label = |key: &str| key.split_once('/').is_some_and(|(domain, _)| domain.ends_with(".elotl.co"));
    let tolerations =
        spec.tolerations.iter().flatten().filter(|it| it.key.as_deref() != Some(labels::RESERVATION_TAINT));
    // That a pod has local data matters, but not where.
    let host_path =
        Volume { name: "host".into(), host_path: Some(HostPathVolumeSource::default()), ..Default::default() };
    let claim = PodResourceClaim { name: "device".into(), ..Default::default() };
    let mut spreads = spec.topology_spread_constraints.clone();
    for spread in spreads.iter_mut().flatten() {
        remove_merged_keys(&mut spread.label_selector, &spread.match_label_keys);
    }
    PodSpec {
        containers: copy_containers(&spec.containers),
        init_containers: spec.init_containers.as_ref().map(copy_containers),
        resources: spec.resources.as_ref().map(copy_resources),
        overhead: spec.overhead.clone(),
        priority: spec.priority,
        restart_policy: spec.restart_policy.clone(),
        node_selector: spec
            .node_selector
            .as_ref()
            .and_then(|selector| filter_keys(selector, |key| !is_luna_label(key))),
        affinity: spec.affinity.clone().map(restore_affinity),
        topology_spread_constraints: spreads,
        tolerations: collect_non_empty(tolerations.cloned()),
        host_network: spec.host_network,
        scheduler_name: spec.scheduler_name.clone().filter(|name| name != "default-scheduler"),
        scheduling_group: spec.scheduling_group.as_ref().map(|_| Default::default()),
        resource_claims: spec.resource_claims.iter().flatten().next().map(|_| vec![claim]),
        volumes: spec.volumes.iter().flatten().any(|volume| volume.host_path.is_some()).then(|| vec![host_path]),
        ..Default::default()
    }
}

fn copy_container(container: &Container) -> Container {
    let host_ports = container.ports.iter().flatten().filter(|port| port.host_port.is_some());
    Container {
        name: container.name.clone(),
        resources: container.resources.as_ref().map(copy_resources),
        restart_policy: container.restart_policy.clone(),
        ports: collect_non_empty(host_ports.map(|port| ContainerPort { name: None, ..port.clone() })),
        ..Default::default()
    }
}

fn copy_resources(resources: &ResourceRequirements) -> ResourceRequirements {
    ResourceRequirements { requests: resources.requests.clone(), limits: resources.limits.clone(), claims: None }
}

fn restore_affinity(mut affinity: Affinity) -> Affinity {
    let attracting = affinity.pod_affinity.iter_mut().map(|it| {
        (
            &mut it.required_during_scheduling_ignored_during_execution,
            &mut it.preferred_during_scheduling_ignored_during_execution,
        )
    });
    let repelling = affinity.pod_anti_affinity.iter_mut().map(|it| {
        (
            &mut it.required_during_scheduling_ignored_during_execution,
            &mut it.preferred_during_scheduling_ignored_during_execution,
        )
    });
    for (required, preferred) in attracting.chain(repelling) {
        for term in
            required.iter_mut().flatten().chain(preferred.iter_mut().flatten().map(|it| &mut it.pod_affinity_term))
        {
            remove_merged_keys(&mut term.label_selector, &term.match_label_keys);
            remove_merged_keys(&mut term.label_selector, &term.mismatch_label_keys);
        }
    }
    affinity
}

/// The API server merges `keys` into a pod's `selector`. The values of generated labels differ in a replay.
fn remove_merged_keys(selector: &mut Option<LabelSelector>, keys: &Option<Vec<String>>) {
    let is_merged = |key: &String| keys.iter().flatten().contains(key) && GENERATED_LABELS.contains(&key.as_str());
    if let Some(expressions) = selector.as_mut().and_then(|selector| selector.match_expressions.as_mut()) {
        expressions.retain(|expression| !is_merged(&expression.key));
    }
}

fn filter_keys(map: &Labels, is_allowed: impl Fn(&str) -> bool) -> Option<Labels> {
    collect_non_empty(map.iter().filter(|(key, _)| is_allowed(key)).map(|(key, value)| (key.clone(), value.clone())))
}

fn collect_non_empty<T, C: FromIterator<T>>(items: impl Iterator<Item = T>) -> Option<C> {
    let mut items = items.peekable();
    items.peek().is_some().then(|| items.collect())
}
