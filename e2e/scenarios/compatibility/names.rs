//! Keys, and the wire names of public enums.

use berth_api::{fleet, labels, launch::LaunchFailureReason, node::Taint, price::Price, resources::Resource};
use berth_autoscaler::diagnostics::{ExclusionReason, ExplainStatus, NodeStatus};
use berth_fleet::scheduler::ScheduleStatus;
use berth_scheduling::{Limit, MalformedAnnotation, Qos, UnschedulableReason};
use serde::Serialize;
use serde_json::json;

#[track_caller]
fn assert_names<T: Into<&'static str>>(variants: impl IntoIterator<Item = T>, expected: &str) {
    assert_eq!(Vec::from_iter(variants.into_iter().map(T::into)), Vec::from_iter(expected.split_whitespace()));
}

#[track_caller]
fn assert_json_names(variants: impl Serialize, expected: &str) {
    assert_eq!(json!(variants), json!(Vec::from_iter(expected.split_whitespace())));
}

#[test]
fn label_taint_and_annotation_keys_are_unchanged() {
    for (key, expected) in [
        (labels::TENANCY, "berth.dev/mode"),
        (labels::GROUP, "berth.dev/group"),
        (labels::QOS, "berth.dev/qos"),
        (labels::CAPACITY_TYPE, "berth.dev/market"),
        (labels::RESERVATION_TAINT, "berth.dev/slot"),
        (labels::STARTUP_TAINT, "berth.dev/starting"),
        (labels::ZONE_GATE, "berth.dev/zones"),
        (labels::UNIT, "berth.dev/unit"),
        (labels::RESTORE_REPLICAS_FINALIZER, "berth.dev/hand-back"),
        (labels::INITIALIZING_ANNOTATION, "berth.dev/preparing"),
        (labels::TERMINATION_FINALIZER, "berth.dev/termination"),
        (labels::DISRUPTION_TAINT, "berth.dev/leaving"),
        (labels::SURGE_ANNOTATION, "berth.dev/moving"),
        (labels::IGNORE, "pod.elotl.co/ignore"),
        (labels::COST_ESTIMATE_GATE, "nodecostestimate"),
        (labels::CREATED_BY, "node.elotl.co/created-by"),
        (labels::CREATED_BY_VALUE, "luna"),
        (labels::LUNA_NODE_PREFIX, "node.elotl.co/"),
        (fleet::labels::PINNED_CLUSTER, "nova.elotl.co/cluster"),
        (fleet::labels::SPREAD_ONTO, "nova.elotl.co/spread-onto"),
        (fleet::labels::TARGET_CLUSTER, "nova.elotl.co/target-cluster"),
        (fleet::labels::MATCHING_POLICY, "nova.elotl.co/matching-policy"),
        (fleet::labels::CLUSTER_PREFIX, "nova.elotl.co/cluster."),
        (fleet::labels::HUB_ID, "berth.dev/hub"),
        (fleet::labels::COPY_OF, "berth.dev/copy-of"),
        (fleet::labels::SOURCE_UID, "berth.dev/source-uid"),
        (fleet::labels::REVISION, "berth.dev/revision"),
        (fleet::labels::ADOPT, "berth.dev/adopt"),
        (fleet::labels::DATA_FINALIZER, "berth.dev/data"),
        (fleet::labels::ANY_NODE, "berth.dev/any-node"),
        (fleet::labels::OPT_IN, "elotl-luna"),
        (fleet::labels::OFFER, "berth.dev/offer"),
        (fleet::labels::LEAVING, "berth.dev/leaving"),
        (berth_certs::ROTATE_ANNOTATION, "berth.dev/rotate"),
    ] {
        assert_eq!(key, expected);
    }
}

#[test]
fn label_values_are_unchanged() {
    assert_names([Qos::BestEffort, Qos::Burstable, Qos::Guaranteed], "BestEffort Burstable Guaranteed");
    assert_names(
        [Limit::HourlyCost, Limit::Nodes, Limit::Cpu, Limit::Gpus],
        "limits.hourlyCost limits.nodes limits.cpu limits.gpus",
    );
    use LaunchFailureReason::*;
    assert_names(
        [Capacity, Quota, Subnet, SpotUnavailable, Throttled, Configuration, NodeFailed],
        "capacity quota subnet spot_unavailable throttled configuration node_failed",
    );
}

#[test]
fn unplaced_reasons_are_unchanged() {
    let text = String::new;
    for (reason, expected) in [
        (UnschedulableReason::Annotation(MalformedAnnotation { key: text(), cause: text() }), "Annotation"),
        (UnschedulableReason::Daemon, "Daemon"),
        (UnschedulableReason::Unmodelled(""), "Unmodelled"),
        (UnschedulableReason::NodeSelector(text()), "NodeSelector"),
        (UnschedulableReason::OtherNodes(text()), "OtherNodes"),
        (UnschedulableReason::Resource(Resource::Cpu), "Resource"),
        (UnschedulableReason::Taint(Taint::gpu()), "Taint"),
        (UnschedulableReason::RuntimeClass(text()), "RuntimeClass"),
        (UnschedulableReason::Claim { name: text(), problem: text() }, "Claim"),
        (UnschedulableReason::BoundClaim(text()), "BoundClaim"),
        (UnschedulableReason::VolumeTopology(text()), "VolumeTopology"),
        (UnschedulableReason::NoType(text()), "NoType"),
        (UnschedulableReason::TooLarge { requests: text(), largest: text() }, "TooLarge"),
        (UnschedulableReason::TooCostly(Price::ZERO), "TooCostly"),
        (UnschedulableReason::SpareGpus, "SpareGpus"),
        (UnschedulableReason::DaemonConflict, "DaemonConflict"),
        (UnschedulableReason::Topology(text()), "Topology"),
        (UnschedulableReason::Limit(Limit::Nodes), "Limit"),
    ] {
        assert_eq!(<&str>::from(reason), expected);
    }
}

#[test]
fn schedule_group_reasons_are_unchanged() {
    use ScheduleStatus::*;
    assert_names(
        [
            Placed,
            Split,
            Partial,
            Waiting,
            Reserved,
            InsufficientCapacity,
            ConstraintsViolated,
            HasVolumes,
            Unreachable,
            Invalid,
        ],
        "Placed Split Partial Waiting Reserved Outgrown Misplaced HasVolumes OutOfContact Invalid",
    );
}

#[test]
fn verdicts_are_unchanged() {
    use ExplainStatus::*;
    assert_json_names(
        [Bound, Terminating, Nominated, FitsExistingNode, NodeInFlight, NodePlanned, Gated, NoNode, NotProvisionable],
        "bound terminating nominated has-room node-coming node-planned gated no-node not-served",
    );
    assert_json_names(
        [Foreign, Starting, Disrupted, Removable, Needed, Blocked],
        "foreign starting leaving removable needed held",
    );
}

#[test]
fn node_statuses_and_exclusions_are_unchanged() {
    use ExclusionReason::*;
    use NodeStatus::*;
    assert_json_names([Starting, Open, Cordoned, NotReady, Leaving], "starting open cordoned not-ready leaving");
    let exclusions = [NotOptedIn, Unplaced, Protected, Empty, NotInService, Unpriced];
    let expected = "not-opted-in unplaced protected empty not-in-service unpriced";
    assert_json_names(exclusions, expected);
    assert_names(exclusions, expected);
}
