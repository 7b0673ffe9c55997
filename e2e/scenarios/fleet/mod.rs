//! A hub and two members, on three real API servers. The cases of one file share a fleet.

mod access;
mod aggregation;
mod capacity;
mod chart;
mod command;
mod failover;
mod operators;
mod propagation;
mod relocation;
mod upgrade;

use std::ops::Deref;

use anyhow::{Context, Result, ensure};
use berth_api::fleet::{ScheduleGroup, labels};
use berth_e2e::{Fleet, Sandbox, Server, ZONES, kubelets::build_foreign_node, manifests::apply_merge_patch};
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, GroupVersionKind},
};
use serde_json::{Value, json};

use crate::harness::{SandboxPermit, build_deployment, build_options, build_pod, retry_until_ok, wait_until};

/// A fleet whose members run no berth until a case starts one. A failed test shows the end of the hub's log.
struct TestHub {
    fleet: Fleet,
    _permit: SandboxPermit,
}

impl TestHub {
    /// Starts the fleet, with a policy that groups by the label `team`.
    async fn start(settings: &[&str]) -> Result<Self> {
        let permit = SandboxPermit::acquire().await?;
        let hub = Self { fleet: Fleet::start(build_options(settings), 2, &[]).await?, _permit: permit };
        hub.start_controller().await?;
        hub.apply(build_policy("teams", "team", json!({}))).await?;
        Ok(hub)
    }

    /// Terminates `leader`, and starts another controller with `flag`.
    async fn restart_leader_with_flag(&self, leader: &Server, flag: &str) -> Result<Server> {
        leader.terminate().await?;
        let next = self.create_standby_controller(flag.trim_start_matches('-'), &[flag.to_owned()])?;
        next.restart().await?;
        Ok(next)
    }

    /// Adds a node with `resources`, and waits until the Cluster's status has it.
    async fn add_node(&self, member: usize, name: &str, resources: Value) -> Result<()> {
        let mut node = build_foreign_node(name, ZONES[0]);
        for field in ["capacity", "allocatable"] {
            json_patch::merge(&mut node["status"][field], &resources);
        }
        self.members()[member].apply(node).await?;
        let cluster = build_object("cluster.elotl.co/v1alpha1", "Cluster", &Fleet::get_member_name(member));
        wait_until("the hub to observe the node", async || {
            let status = &self.get_object(&cluster).await?["status"];
            Ok(status["capacityResources"][name].is_object() && status["nodeTaints"][name].is_null())
        })
        .await
    }

    /// Joins `member` again with `flags`.
    async fn rejoin(&self, member: usize, flags: &[&str]) -> Result<String> {
        self.run_berth(&[&["fleet", "join", &Fleet::get_member_name(member)], flags].concat()).await
    }

    /// Installs on the hub a namespaced custom kind with any fields, and returns its CRD.
    async fn install_crd(&self, group: &str, kind: &str) -> Result<Value> {
        let plural = format!("{}s", kind.to_lowercase());
        let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
        let crd = apply_merge_patch(
            build_object("apiextensions.k8s.io/v1", "CustomResourceDefinition", &format!("{plural}.{group}")),
            json!({"spec": {
                "group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural},
                "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}],
            }}),
        );
        self.apply(&crd).await?;
        self.kubectl(&["wait", "--for=condition=Established", "crd", get_name(&crd)]).await?;
        Ok(crd)
    }

    async fn get_object(&self, object: &Value) -> Result<Value> {
        find_object(self.client(), object).await?.context("the object is not on the hub")
    }

    /// Returns the indices of the members that have `object`.
    async fn list_members_with(&self, object: &Value) -> Result<Vec<usize>> {
        let mut indices = Vec::new();
        for (index, member) in self.members().iter().enumerate() {
            indices.extend(find_object(member.client(), object).await?.map(|_| index));
        }
        Ok(indices)
    }

    async fn wait_until_only_on(&self, members: &[usize], object: &Value) -> Result<()> {
        retry_until_ok(&format!("{} {} to be on {members:?}", object["kind"], object["metadata"]["name"]), async || {
            let indices = self.list_members_with(object).await?;
            ensure!(
                indices == members,
                "the object is on {indices:?}, and the groups are {:#?}",
                self.list_groups().await?
            );
            Ok(())
        })
        .await
    }

    async fn get_copy(&self, member: usize, object: &Value) -> Result<Value> {
        find_object(self.members()[member].client(), object).await?.context("the object is not on the member")
    }

    /// Waits until each member has a copy with its count in `replicas`, all ready, or has no copy for `None`.
    async fn wait_for_replicas(&self, workload: &Value, replicas: [Option<u64>; 2]) -> Result<()> {
        retry_until_ok(&format!("{} to run {replicas:?}", workload["metadata"]["name"]), async || {
            for (member, expected) in self.members().iter().zip(replicas) {
                let copy = find_object(member.client(), workload).await?;
                let counts = copy.map(|copy| (copy["spec"]["replicas"].as_u64(), count_ready_replicas(&copy)));
                ensure!(
                    counts == expected.map(|count| (Some(count), count)),
                    "{counts:?} in {:#?}",
                    self.list_groups().await?
                );
            }
            Ok(())
        })
        .await
    }

    async fn list_groups(&self) -> Result<Vec<ScheduleGroup>> {
        let listed = Api::<DynamicObject>::all_with(self.client(), &ScheduleGroup::api_resource())
            .list(&Default::default())
            .await?;
        listed.into_iter().map(|group| Ok(serde_json::from_value(group.data)?)).collect()
    }

    /// Waits until the group of `object` has a condition with `reason`, and returns its message.
    async fn wait_for_condition(&self, object: &Value, reason: &str) -> Result<String> {
        let name = &object["metadata"]["name"];
        retry_until_ok(&format!("the group of {name} to be {reason}"), async || {
            let contains_object = |group: &ScheduleGroup| {
                group.object_refs.iter().any(|reference| *name == reference.name && object["kind"] == reference.kind)
            };
            let conditions = self
                .list_groups()
                .await?
                .into_iter()
                .find(contains_object)
                .context("the object has no group")?
                .conditions;
            let found = conditions.iter().find(|condition| condition.reason == reason);
            found.map(|condition| condition.message.clone()).with_context(|| format!("{conditions:#?}"))
        })
        .await
    }

    /// Waits until the Events, which are recorded asynchronously, contain all of `texts`.
    async fn wait_for_events(&self, texts: &[&str]) -> Result<()> {
        retry_until_ok(&format!("Events with {texts:?}"), async || {
            let events = self.kubectl(&["get", "events", "-A"]).await?;
            ensure!(texts.iter().all(|text| events.contains(text)), "{events}");
            Ok(())
        })
        .await
    }

    async fn delete(&self, object: &Value) -> Result<()> {
        Ok(build_api(self.client(), object)?.delete(get_name(object), &Default::default()).await.map(drop)?)
    }

    /// Deletes the hub's workloads, and waits until no member has a pod and the hub has no group with a workload.
    async fn delete_workloads(&self) -> Result<()> {
        self.kubectl(&["delete", "deployments,statefulsets,jobs,services", "--selector=test-owned"]).await?;
        wait_until("all pods to be deleted", async || {
            let pods =
                futures::future::try_join_all(self.members().iter().map(|member| member.list_pods("app"))).await?;
            let mut groups = self.list_groups().await?.into_iter();
            Ok(pods.iter().all(Vec::is_empty)
                && groups.all(|group| group.placement.targets.iter().all(|target| target.workloads.is_empty())))
        })
        .await
    }

    /// Waits until a reconcile cycle that started after all previous applies has propagated to `member`.
    async fn wait_for_reconcile(&self, member: usize) -> Result<()> {
        let marker = pin_to_member(build_object("v1", "ConfigMap", &format!("marker-{}", fastrand::u32(..))), member);
        self.apply(&marker).await?;
        wait_until("the marker to be propagated", async || Ok(self.get_copy(member, &marker).await.is_ok())).await?;
        self.delete(&marker).await?;
        wait_until("the marker to be deleted", async || Ok(self.get_copy(member, &marker).await.is_err())).await
    }
}

impl Deref for TestHub {
    type Target = Fleet;

    fn deref(&self) -> &Fleet {
        &self.fleet
    }
}

impl Drop for TestHub {
    fn drop(&mut self) {
        println!(
            "--- fleet ---\n{}\n--- all logs are in {} ---",
            self.controller().read_log_tail(40),
            self.dir().display()
        );
    }
}

fn get_name(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap()
}

fn build_api(client: Client, object: &Value) -> Result<Api<DynamicObject>> {
    let types: kube::core::TypeMeta = serde_json::from_value(object.clone())?;
    let resource = ApiResource::from_gvk(&GroupVersionKind::try_from(types)?);
    Ok(match &*resource.kind {
        "Cluster" | "SchedulePolicy" | "ClusterRole" | "Namespace" | "CustomResourceDefinition" => {
            Api::all_with(client, &resource)
        }
        _ => Api::namespaced_with(client, object["metadata"]["namespace"].as_str().unwrap_or("default"), &resource),
    })
}

async fn find_object(client: Client, object: &Value) -> Result<Option<Value>> {
    match build_api(client, object)?.get(get_name(object)).await {
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(None),
        found => Ok(Some(json!(found?))),
    }
}

fn count_ready_replicas(workload: &Value) -> u64 {
    workload["status"]["readyReplicas"].as_u64().unwrap_or(0)
}

/// Returns the number of ready, non-terminating pods of `app` on `member`.
async fn count_ready_pods(member: &Sandbox, app: &str) -> Result<usize> {
    let pods = member.list_pods(&format!("app={app}")).await?.into_iter();
    let conditions =
        pods.filter(|pod| pod.metadata.deletion_timestamp.is_none()).filter_map(|pod| pod.status?.conditions);
    Ok(conditions.flatten().filter(|condition| condition.type_ == "Ready" && condition.status == "True").count())
}

fn build_object(api_version: &str, kind: &str, name: &str) -> Value {
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}})
}

fn with_spec(object: Value, spec: Value) -> Value {
    apply_merge_patch(object, json!({"spec": spec}))
}

fn with_label(object: Value, key: &str, value: &str) -> Value {
    apply_merge_patch(object, json!({"metadata": {"labels": {key: value, "test-owned": "yes"}}}))
}

fn pin_to_member(object: Value, member: usize) -> Value {
    apply_merge_patch(
        object,
        json!({"metadata": {"labels": {"test-owned": "yes"}, "annotations": {labels::PINNED_CLUSTER: Fleet::get_member_name(member)}}}),
    )
}

fn build_list<'a>(objects: impl IntoIterator<Item = &'a Value>) -> Value {
    json!({"apiVersion": "v1", "kind": "List", "items": Vec::from_iter(objects)})
}

/// Returns a policy that matches the objects that have `label`, and groups them by it.
fn build_policy(name: &str, label: &str, extra_spec: Value) -> Value {
    let selectors = json!({"labelSelectors": [{"matchExpressions": [{"key": label, "operator": "Exists"}]}]});
    let spec = apply_merge_patch(json!({"resourceSelectors": selectors, "groupBy": {"labelKey": label}}), extra_spec);
    apply_merge_patch(build_object("policy.elotl.co/v1alpha1", "SchedulePolicy", name), json!({"spec": spec}))
}

/// Returns the part of a policy that prefers the first member.
fn build_member_order() -> Value {
    let order = json!([{"key": labels::CLUSTER_NAME, "operator": "In", "values": ["member-1", "member-2"]}]);
    json!({"orderedClusterSelector": {"matchExpressions": order}})
}

/// Returns a Deployment that is not opted in, and that no policy matches yet.
fn build_test_deployment(name: &str, cpu: &str, replicas: usize) -> Value {
    build_deployment(
        apply_merge_patch(build_pod(name, cpu, "64Mi"), json!({"metadata": {"labels": {"elotl-luna": null}}})),
        replicas,
    )
}

/// Returns a Deployment in the group `name`.
fn build_team_deployment(name: &str, cpu: &str, replicas: usize) -> Value {
    with_label(build_test_deployment(name, cpu, replicas), "team", name)
}

fn with_replicas(workload: &Value, replicas: usize) -> Value {
    apply_merge_patch(workload.clone(), json!({"spec": {"replicas": replicas}}))
}

fn build_claim(name: &str) -> Value {
    let spec = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}});
    apply_merge_patch(build_object("v1", "PersistentVolumeClaim", name), json!({"spec": spec}))
}

fn build_service(name: &str, spec: Value) -> Value {
    apply_merge_patch(
        build_object("v1", "Service", name),
        json!({"spec": apply_merge_patch(json!({"selector": {"app": name}, "ports": [{"port": 80}]}), spec)}),
    )
}
