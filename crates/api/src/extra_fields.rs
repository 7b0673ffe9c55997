//! The fields of Kubernetes 1.32 to 1.38 that k8s-openapi's types, which are those of 1.37, do not have.

pub struct ExtraField {
    pub key: &'static str,
    /// The type of its value, or of its items, if that is an object. Its fields are extra fields too.
    pub value_type: Option<&'static str>,
}

const fn scalar(key: &'static str) -> ExtraField {
    ExtraField { key, value_type: None }
}

const fn object(key: &'static str, value_type: &'static str) -> ExtraField {
    ExtraField { key, value_type: Some(value_type) }
}

/// By type name. `workloadRef` is in 1.35 only; the others are new in 1.38. Types within a `status` are not expanded.
const EXTRA_FIELDS: &[(&str, &[ExtraField])] = &[
    ("PodSpec", &[object("workloadRef", "WorkloadReference"), scalar("podNetwork")]),
    ("WorkloadReference", &[scalar("name"), scalar("podGroup"), scalar("podGroupReplicaKey")]),
    ("PodStatus", &[scalar("extraNodeAllocatableResources"), scalar("volumeStatuses")]),
    ("Container", &[scalar("hostCgroupNamespace")]),
    ("EphemeralContainer", &[scalar("hostCgroupNamespace")]),
    ("SecurityContext", &[object("cgroupOptions", "CgroupOptions")]),
    ("CgroupOptions", &[scalar("mountMode")]),
    ("SeccompProfile", &[object("oci", "SecurityProfileOCI")]),
    ("SecurityProfileOCI", &[scalar("ref"), object("baseProfile", "SecurityProfileOCIBase")]),
    ("SecurityProfileOCIBase", &[scalar("type"), scalar("localhostProfile")]),
    ("PodFailurePolicyRule", &[scalar("name")]),
    ("CSINodeSpec", &[object("driverRegistrations", "CSINodeDriverRegistration")]),
    ("CSINodeDriverRegistration", &[scalar("name"), scalar("nodeID")]),
    ("DeploymentSpec", &[object("scheduling", "DeploymentSchedulingConfiguration")]),
    (
        "DeploymentSchedulingConfiguration",
        &[
            object("schedulingPolicy", "WorkloadPodGroupSchedulingPolicy"),
            object("schedulingConstraints", "WorkloadPodGroupSchedulingConstraints"),
            object("disruptionMode", "WorkloadPodGroupDisruptionMode"),
            object("resourceClaims", "WorkloadPodGroupResourceClaim"),
        ],
    ),
    (
        "WorkloadPodGroupSchedulingPolicy",
        &[
            object("basic", "WorkloadPodGroupBasicSchedulingPolicy"),
            object("gang", "WorkloadPodGroupGangSchedulingPolicy"),
        ],
    ),
    ("WorkloadPodGroupGangSchedulingPolicy", &[scalar("minCount")]),
    ("WorkloadPodGroupSchedulingConstraints", &[object("topology", "WorkloadTopologyConstraint")]),
    ("WorkloadTopologyConstraint", &[scalar("key")]),
    (
        "WorkloadPodGroupDisruptionMode",
        &[object("single", "WorkloadPodGroupSingleDisruptionMode"), object("all", "WorkloadPodGroupAllDisruptionMode")],
    ),
    (
        "WorkloadPodGroupResourceClaim",
        &[scalar("name"), scalar("resourceClaimName"), scalar("resourceClaimTemplateName")],
    ),
];

pub fn list_extra_fields(type_name: &str) -> &'static [ExtraField] {
    EXTRA_FIELDS.iter().find(|(name, _)| *name == type_name).map_or(&[], |(_, fields)| fields)
}
