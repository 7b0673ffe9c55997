use berth_api::partial_pod::Partial;
use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment, StatefulSet},
    core::v1::PersistentVolumeClaim,
    policy::v1::PodDisruptionBudget,
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::*;
use crate::trace::{
    Controller, Trace, read_trace,
    tests::{describe_steps, list_workloads},
};

#[derive(Default)]
struct TestRecording {
    recorder: Recorder,
    now: Timestamp,
    text: String,
}

impl TestRecording {
    fn send<K: DeserializeOwned>(&mut self, build_event: fn(Box<K>) -> WatchEvent<K>, name: &str, mut object: Value)
    where
        ResourceEvent: From<WatchEvent<K>>,
    {
        let is_namespaced = object["metadata"].get("namespace").is_none();
        let metadata = json!({"name": name, "uid": name, "namespace": is_namespaced.then_some("shop"), "creationTimestamp": self.now});
        json_patch::merge(&mut object, &json!({"metadata": metadata}));
        self.recorder.handle_event(&build_event(serde_json::from_str(&object.to_string()).unwrap()).into(), self.now);
    }

    fn apply<K: DeserializeOwned>(&mut self, name: &str, object: Value)
    where
        ResourceEvent: From<WatchEvent<K>>,
    {
        self.send::<K>(WatchEvent::Applied, name, object);
    }

    /// `owner` is an API version, a kind and a name.
    fn apply_pod(&mut self, name: &str, owner: Option<[&str; 3]>, patch: Value) {
        let owners = owner.map(|[version, kind, name]| {
            json!([{"apiVersion": version, "kind": kind, "name": name, "uid": name, "controller": true}])
        });
        let mut pod = json!({"metadata": {"ownerReferences": owners}, "spec": {"nodeName": "node", "containers": [{"name": "main"}]}});
        json_patch::merge(&mut pod, &patch);
        self.apply::<Partial<Pod>>(name, pod);
    }

    fn apply_replica(&mut self, name: &str, hash: &str, cpu: &str) {
        let containers = json!([{"name": "main", "resources": {"requests": {"cpu": cpu}}}]);
        let patch = json!({"metadata": {"labels": {"pod-template-hash": hash}}, "spec": {"containers": containers}});
        self.apply_pod(name, Some(["apps/v1", "ReplicaSet", &format!("web-{hash}")]), patch);
    }

    fn delete_pod(&mut self, name: &str) {
        self.send::<Partial<Pod>>(WatchEvent::Deleted, name, json!({}));
    }

    /// Writes the changes, and lets a second pass.
    fn advance(&mut self) {
        self.text += &self.recorder.take_lines(self.now).unwrap();
        self.now += Duration::from_secs(1);
    }

    fn finish(&mut self) -> Trace {
        self.text += &self.recorder.take_last_lines(self.now).unwrap();
        let (trace, warnings) = read_trace(&self.text).unwrap();
        assert_eq!(warnings, []);
        trace
    }

    /// The steps without those that every recording has.
    fn finish_as_steps(&mut self) -> Vec<String> {
        let is_common = |step: &String| ["Wait", "StartMeasurement", "End"].iter().any(|word| step.contains(word));
        describe_steps(&self.finish()).into_iter().filter(|step| !is_common(step)).collect()
    }
}

#[test]
fn a_deployment_is_recorded_by_its_changes_and_not_by_those_of_its_pods() {
    let mut recording = TestRecording::default();
    recording.apply_replica("a", "1", "1");
    recording.apply::<Deployment>("web", json!({"spec": {"replicas": 1}}));
    recording.advance();
    recording.delete_pod("a");
    recording.advance();
    recording.apply_replica("b", "1", "1");
    recording.apply::<Deployment>("web", json!({"spec": {"replicas": 5}}));
    recording.advance();
    recording.apply_replica("c", "2", "1");
    recording.advance();
    recording.apply_replica("evicted-during-the-rollout", "1", "1");
    recording.advance();
    recording.apply_replica("d", "3", "2");
    recording.advance();
    recording.send::<Deployment>(WatchEvent::Deleted, "web", json!({}));
    let expected = [
        "0ns apply shop/web ×1",
        "2s scale shop/web ×5",
        "3s rollout shop/web",
        "5s apply shop/web ×5",
        "6s delete shop/web",
    ];
    assert_eq!(recording.finish_as_steps(), expected);
}

#[test]
fn each_pod_that_runs_to_completion_has_its_own_run_time() {
    let mut recording = TestRecording::default();
    let (job, spark) = (Some(["batch/v1", "Job", "report"]), Some(["spark.io/v1", "Application", "etl"]));
    let build_patch = |node: Option<&str>| json!({"spec": {"restartPolicy": "Never", "nodeName": node}});
    recording.advance();
    recording.apply_pod("long", job, build_patch(None));
    recording.apply_pod("never-bound", job, build_patch(None));
    recording.advance();
    recording.apply_pod("long", job, build_patch(Some("node")));
    recording.apply_pod("short", spark, build_patch(Some("node")));
    recording.delete_pod("short");
    (0..3).for_each(|_| recording.advance());
    ["long", "never-bound"].into_iter().for_each(|name| recording.delete_pod(name));
    let trace = recording.finish();
    let pods = list_workloads(&trace).into_iter().map(|it| (it.controller.clone(), it.behavior.run_duration));
    let job = Controller::Job { completions: 1 };
    let expected =
        [(job.clone(), Some(Duration::from_secs(3))), (job, None), (Controller::Workflow, Some(Duration::ZERO))];
    assert_eq!(pods.collect_vec(), expected);
    assert_eq!(describe_steps(&trace).iter().filter(|step| step.starts_with("5s delete shop/never-bound")).count(), 1);
    assert_eq!(recording.text.matches(r#""type":"template""#).count(), 1);
    assert!(recording.recorder.workloads.is_empty() && recording.recorder.pods.is_empty());
}

#[test]
fn the_pods_of_an_unknown_owner_are_grouped_by_their_spec() {
    let mut recording = TestRecording::default();
    let owner = Some(["db.example.com/v1", "Database", "orders"]);
    ["a", "b"].into_iter().for_each(|name| recording.apply_pod(name, owner, json!({})));
    recording.apply_pod("proxy", owner, json!({"spec": {"priority": 5}}));
    recording.apply_pod("bare", None, json!({}));
    recording.apply_pod("mirror", None, json!({"metadata": {"annotations": {labels::MIRROR_POD: ""}}}));
    recording.apply_pod("queued", None, json!({"spec": {"schedulingGates": [{"name": "kueue.x-k8s.io/admission"}]}}));
    let trace = recording.finish();
    let workloads = list_workloads(&trace).into_iter().map(|it| (it.replicas, it.controller == Controller::None));
    assert_eq!(workloads.sorted().collect_vec(), [(1, false), (1, true), (2, false)]);
}

#[test]
fn objects_that_a_new_list_lacks_are_deleted() {
    let mut recording = TestRecording::default();
    let node_labels = json!({labels::INSTANCE_TYPE: "m5.large", labels::EKS_CAPACITY_TYPE: "SPOT"});
    recording.apply::<Node>("node", json!({"metadata": {"namespace": null}}));
    recording.apply::<PodDisruptionBudget>("web", json!({"spec": {"minAvailable": "50%"}}));
    recording.advance();
    for _ in 0..2 {
        recording.apply::<Node>("node", json!({"metadata": {"namespace": null, "labels": node_labels}}));
        recording.apply::<PodDisruptionBudget>("web", json!({"spec": {"minAvailable": "50%"}}));
    }
    recording.advance();
    for event in [WatchEvent::<Node>::ListStarted, WatchEvent::ListFinished] {
        recording.recorder.handle_event(&event.into(), recording.now);
    }
    let trace = recording.finish();
    let [node] = &trace.recorded_nodes[..] else { panic!("{}", recording.text) };
    assert_eq!(node.offering.capacity_type, CapacityType::Spot);
    assert_eq!((node.registration_offset, node.deletion_offset), (Duration::ZERO, Some(Duration::from_secs(2))));
    assert_eq!(recording.text.matches("applyBudget").count(), 1);
}

#[test]
fn a_stateful_set_has_the_zones_of_its_volumes_and_a_daemon_set_its_own_affinity() {
    let mut recording = TestRecording::default();
    let build_terms = |key, values| json!({"nodeSelectorTerms": [{"matchExpressions": [{"key": key, "operator": "In", "values": values}]}]});
    let build_affinity = |terms| json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}});
    recording.apply::<StatefulSet>("db", json!({"spec": {"replicas": 2, "volumeClaimTemplates": [{}]}}));
    for (name, zones) in [("db-0", json!(["a", "b"])), ("db-1", json!(["b"]))] {
        let volumes = json!([{"name": "data", "persistentVolumeClaim": {"claimName": name}}]);
        recording.apply_pod(name, Some(["apps/v1", "StatefulSet", "db"]), json!({"spec": {"volumes": volumes}}));
        recording.apply::<PersistentVolumeClaim>(name, json!({"spec": {"volumeName": name}}));
        let spec = json!({"nodeAffinity": {"required": build_terms("topology.ebs.csi.aws.com/zone", zones)}});
        recording.apply::<PersistentVolume>(name, json!({"metadata": {"namespace": null}, "spec": spec}));
    }
    let affinity = build_affinity(build_terms("gpu", json!(["true"])));
    recording.apply::<DaemonSet>("db", json!({"spec": {"template": {"spec": {"affinity": affinity}}}}));
    let patch = json!({"spec": {"affinity": build_affinity(build_terms("metadata.name", json!(["node"])))}});
    recording.apply_pod("db-x", Some(["apps/v1", "DaemonSet", "db"]), patch);
    let trace = recording.finish();
    let [daemon_set, stateful_set] = list_workloads(&trace)[..] else { panic!("{}", recording.text) };
    assert_eq!(json!(daemon_set.template)["spec"]["affinity"], affinity);
    assert_eq!(json!(stateful_set.volume_zones), json!({"1": "b"}));
}

#[test]
fn a_template_has_only_sizes_and_rules() {
    let resources = json!({"requests": {"cpu": "1"}});
    let spread = json!({"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule", "matchLabelKeys": ["pod-template-hash"]});
    let mut merged_spread = spread.clone();
    merged_spread["labelSelector"] =
        json!({"matchExpressions": [{"key": "pod-template-hash", "operator": "In", "values": ["private"]}]});
    let container = json!({
        "name": "main", "resources": resources, "image": "private", "command": ["private"], "args": ["private"],
        "env": [{"name": "private", "value": "private"}], "envFrom": [{"secretRef": {"name": "private"}}],
        "ports": [{"name": "private", "containerPort": 80, "hostPort": 80}], "workingDir": "private",
    });
    let pod = json!({
        "metadata": {
            "name": "private",
            "labels": {"app": "web", "pod-template-hash": "private"},
            "annotations": {"kubectl.kubernetes.io/last-applied-configuration": "private", "karpenter.sh/do-not-disrupt": "true"},
        },
        "spec": {
            "containers": [container], "initContainers": [container], "ephemeralContainers": [container],
            "volumes": [{"name": "private", "secret": {"secretName": "private"}}, {"name": "private", "hostPath": {"path": "private"}}],
            "serviceAccountName": "private", "imagePullSecrets": [{"name": "private"}], "nodeName": "private",
            "nodeSelector": {"disk": "ssd", "node.elotl.co/destiny": "private"},
            "tolerations": [{"key": labels::RESERVATION_TAINT, "value": "private"}],
            "topologySpreadConstraints": [merged_spread],
        },
    });
    let pod: Pod = serde_json::from_value(pod).unwrap();
    let template = json!(allowlist::build_template(&pod, pod.spec.as_ref().unwrap()));
    assert!(!template.to_string().contains("private"), "{template}");
    assert_eq!(
        template["metadata"],
        json!({"labels": {"app": "web"}, "annotations": {"karpenter.sh/do-not-disrupt": "true"}})
    );
    let spec = &template["spec"];
    assert_eq!((&spec["initContainers"][0]["resources"], &spec["nodeSelector"]), (&resources, &json!({"disk": "ssd"})));
    assert_eq!(spec["topologySpreadConstraints"][0]["matchLabelKeys"], spread["matchLabelKeys"]);
}

#[test]
fn the_restrictions_of_the_webhook_are_left_out_and_those_of_the_user_are_kept() {
    let record_selector = |pod_labels: Value| {
        let selector = json!({labels::TENANCY: "shared", labels::ARCH: "arm64"});
        let pod = json!({"metadata": {"labels": pod_labels}, "spec": {"nodeSelector": selector}});
        let pod: Pod = serde_json::from_value(pod).unwrap();
        json!(allowlist::build_template(&pod, pod.spec.as_ref().unwrap()))["spec"]["nodeSelector"].take()
    };
    assert_eq!(record_selector(json!({labels::GROUP: "a", labels::INJECTED_ARCH: "arm64"})), Value::Null);
    let expected = json!({labels::TENANCY: "shared", labels::ARCH: "arm64"});
    assert_eq!(record_selector(json!({labels::GROUP: "a", labels::USER_NODE_GROUP: "true"})), expected);
}
