//! Lists the cluster's pod templates, namespaces and mutating webhooks.

use std::{collections::BTreeMap, fmt};

use anyhow::{Context, Result};
use berth_api::{node::Labels, partial_pod::Partial};
use berth_runtime::pagination;
use k8s_openapi::{
    api::{
        admissionregistration::v1::MutatingWebhookConfiguration,
        apps::v1::{DaemonSet, Deployment, ReplicaSet, StatefulSet},
        batch::v1::{CronJob, Job},
        core::v1::{Namespace, Pod, PodSpec, PodTemplateSpec, ReplicationController},
    },
    apimachinery::pkg::apis::meta::v1::OwnerReference,
};
use kube::{
    Api, Client, ResourceExt,
    api::{ApiResource, DynamicObject, ListParams, ObjectMeta},
};
use serde::Deserialize;

/// The objects that the preflight checks inspect.
pub struct ExistingObjects {
    /// The labels of each namespace, by name.
    pub namespaces: BTreeMap<String, Labels>,
    pub workloads: Vec<ExistingWorkload>,
    pub webhook_configurations: Vec<MutatingWebhookConfiguration>,
}

pub struct ExistingWorkload {
    pub kind: String,
    pub namespace: String,
    pub name: String,
    pub pod_meta: ObjectMeta,
    pub pod: PodSpec,
}

impl fmt::Display for ExistingWorkload {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {}/{}", self.kind, self.namespace, self.name)
    }
}

/// The kinds whose pod templates are read. Any other controller is inferred from its pods.
fn list_controller_kinds() -> [ApiResource; 7] {
    [
        ApiResource::erase::<Deployment>(&()),
        ApiResource::erase::<StatefulSet>(&()),
        ApiResource::erase::<DaemonSet>(&()),
        ApiResource::erase::<ReplicaSet>(&()),
        ApiResource::erase::<ReplicationController>(&()),
        ApiResource::erase::<Job>(&()),
        ApiResource::erase::<CronJob>(&()),
    ]
}

/// Whether `object` is terminating, or has a controller whose template is read instead.
fn should_skip(object: &impl ResourceExt) -> bool {
    let is_read = |owner: &OwnerReference| {
        list_controller_kinds().iter().any(|it| it.kind == owner.kind && it.api_version == owner.api_version)
    };
    object.meta().deletion_timestamp.is_some() || find_controller(object).is_some_and(is_read)
}

fn find_controller(object: &impl ResourceExt) -> Option<&OwnerReference> {
    object.owner_references().iter().find(|owner| owner.controller == Some(true))
}

impl ExistingWorkload {
    /// Returns `None` if `object` will create no pod.
    pub fn from_controller(kind: &str, object: &DynamicObject) -> Option<Self> {
        let spec = &object.data["spec"];
        let is_old_revision = kind == "ReplicaSet" && find_controller(object).is_some() && spec["replicas"] == 0;
        let mut conditions = object.data["status"]["conditions"].as_array().into_iter().flatten();
        let is_finished =
            conditions.any(|it| (it["type"] == "Complete" || it["type"] == "Failed") && it["status"] == "True");
        if should_skip(object) || is_old_revision || is_finished {
            return None;
        }
        let template = if kind == "CronJob" { &spec["jobTemplate"]["spec"]["template"] } else { &spec["template"] };
        let Partial(PodTemplateSpec { metadata, spec }) = Partial::<PodTemplateSpec>::deserialize(template).ok()?;
        let pod_meta = ObjectMeta { namespace: object.namespace(), ..metadata? };
        Some(Self {
            kind: kind.to_owned(),
            namespace: object.namespace()?,
            name: object.name_any(),
            pod_meta,
            pod: spec?,
        })
    }

    /// Nothing recreates a pod without a controller, and the owner of a mirror pod is its Node.
    pub fn from_pod(Partial(pod): Partial<Pod>) -> Option<Self> {
        let owner = find_controller(&pod).filter(|owner| owner.kind != "Node" && !should_skip(&pod))?;
        let (kind, name) = (owner.kind.clone(), owner.name.clone());
        Some(Self { kind, namespace: pod.namespace()?, name, pod_meta: pod.metadata, pod: pod.spec? })
    }
}

impl ExistingObjects {
    pub async fn fetch(config: kube::Config) -> Result<Self> {
        let (client, all) = (Client::try_from(config)?, ListParams::default());
        let namespaces = Api::<Namespace>::all(client.clone()).list(&all).await.context("cannot list namespaces")?;
        let webhook_configurations = Api::<MutatingWebhookConfiguration>::all(client.clone());
        let webhook_configurations = webhook_configurations.list(&all).await.context("cannot list webhooks")?.items;

        let mut workloads = Vec::new();
        for kind in list_controller_kinds() {
            let api = Api::<DynamicObject>::all_with(client.clone(), &kind);
            let listed = pagination::for_each(&api, &all, |it| {
                workloads.extend(ExistingWorkload::from_controller(&kind.kind, &it))
            });
            listed.await.with_context(|| format!("cannot list {}", kind.plural))?;
        }
        let pods = Api::all(client);
        pagination::for_each(&pods, &all, |pod| workloads.extend(ExistingWorkload::from_pod(pod)))
            .await
            .context("cannot list pods")?;
        let namespaces = namespaces.iter().map(|it| (it.name_any(), it.labels().clone())).collect();
        Ok(Self { namespaces, workloads, webhook_configurations })
    }
}
