//! Each field of the newest pod types is either read or listed here, so a new field forces a decision.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{Container, PodSpec, PodStatus};
use schemars::{JsonSchema, schema_for};

use super::deserializer::DeserializeInPlace;
use crate::extra_fields::list_extra_fields;

/// `ignored_lists` hold keys, separated by whitespace.
#[track_caller]
fn assert_all_fields_covered<T: DeserializeInPlace + JsonSchema>(type_name: &str, ignored_lists: &[&str]) {
    let schema = schema_for!(T);
    let properties = schema.get("properties").unwrap().as_object().unwrap();
    let mut defined: BTreeSet<_> = properties.keys().map(String::as_str).collect();
    for field in list_extra_fields(type_name) {
        assert!(defined.insert(field.key), "k8s-openapi has {type_name}.{}; remove it from EXTRA_FIELDS", field.key);
    }
    let ignored = ignored_lists.iter().flat_map(|list| list.split_whitespace());
    for key in T::FIELDS.iter().map(|field| field.key).chain(ignored) {
        assert!(defined.remove(key), "{type_name}.{key} does not exist, or is both read and ignored");
    }
    assert!(defined.is_empty(), "{type_name} has fields that are neither read nor listed as ignored: {defined:?}");
}

#[test]
fn each_pod_spec_field_is_read_or_listed_as_ignored() {
    let irrelevant =
        "activeDeadlineSeconds automountServiceAccountToken dnsConfig dnsPolicy enableServiceLinks ephemeralContainers
        hostAliases hostIPC hostPID hostname hostnameOverride imagePullSecrets os serviceAccount serviceAccountName
        setHostnameAsFQDN shareProcessNamespace subdomain terminationGracePeriodSeconds";
    let reflected_in_status = "preemptionPolicy readinessGates";
    // These can require a declared node feature that `berth-scheduling` does not infer. docs/planning.md lists them.
    let unsupported = "podNetwork securityContext";
    assert_all_fields_covered::<PodSpec>("PodSpec", &[irrelevant, reflected_in_status, unsupported]);
}

#[test]
fn each_container_field_is_read_or_listed_as_ignored() {
    let irrelevant =
        "args command env envFrom image imagePullPolicy lifecycle livenessProbe readinessProbe resizePolicy
        startupProbe stdin stdinOnce terminationMessagePath terminationMessagePolicy tty volumeDevices workingDir";
    let unsupported = "hostCgroupNamespace securityContext volumeMounts";
    assert_all_fields_covered::<Container>("Container", &[irrelevant, unsupported]);
}

#[test]
fn each_pod_status_field_is_read_or_listed_as_ignored() {
    let irrelevant = "ephemeralContainerStatuses hostIP hostIPs message observedGeneration podIP podIPs reason
        volumeHealth volumeStatuses";
    let deprecated = "resize";
    // A pod that has these also has `resourceClaims` or `extendedResourceClaimStatus`, which are read.
    let device_claims = "extraNodeAllocatableResources nodeAllocatableResourceClaimStatuses resourceClaimStatuses";
    assert_all_fields_covered::<PodStatus>("PodStatus", &[irrelevant, deprecated, device_claims]);
}
