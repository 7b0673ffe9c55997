//! The data that `berth fleet status` shows.

use std::collections::BTreeMap;

use berth_api::fleet::{Cluster, ScheduleGroup, SchedulePolicy};
use futures::future::LocalBoxFuture;
use k8s_openapi::api::coordination::v1::Lease;
use kube::{Api, Client, CustomResourceExt, ResourceExt, api::DynamicObject};
use serde::Serialize;

use crate::{
    client::{CONTROLLER_NAME, NAMESPACE, build_dynamic_api, get_lease_holder},
    error::{FleetError, wrap_error},
    model::CompiledPolicy,
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct FleetStatus {
    /// `None` if the Lease has expired.
    pub leader: Option<String>,
    pub clusters: Vec<Cluster>,
    pub groups: BTreeMap<String, ScheduleGroup>,
    /// The validation error of each invalid policy, by name.
    pub invalid_policies: BTreeMap<String, String>,
}

pub fn fetch_status(hub: Client) -> LocalBoxFuture<'static, Result<FleetStatus, FleetError>> {
    Box::pin(async move {
        let list_objects = async |resource| build_dynamic_api(&hub, &resource, None).list(&Default::default()).await;
        let groups = match list_objects(ScheduleGroup::api_resource()).await {
            Err(kube::Error::Api(status)) if status.code == 404 => {
                let message = "this cluster is not a hub: it does not serve ScheduleGroups";
                return Err(FleetError::FailedPrecondition(message.into()));
            }
            result => result.map_err(wrap_error("list the groups"))?,
        };
        let policies = list_objects(SchedulePolicy::api_resource()).await.map_err(wrap_error("list the policies"))?;
        let clusters = Api::<Cluster>::all(hub.clone()).list(&Default::default()).await;
        let mut clusters = clusters.map_err(wrap_error("list the clusters"))?.items;
        clusters.iter_mut().for_each(|cluster| cluster.metadata.managed_fields = None);
        let lease = Api::<Lease>::namespaced(hub.clone(), NAMESPACE).get_opt(CONTROLLER_NAME).await;
        let parse_group =
            |group: DynamicObject| (group.name_any(), serde_json::from_value(group.data).unwrap_or_default());
        let find_error = |policy: &DynamicObject| {
            let error = CompiledPolicy::from_json(&policy.name_any(), &policy.data["spec"]).err()?;
            Some((policy.name_any(), error.to_string()))
        };
        Ok(FleetStatus {
            leader: lease.map_err(wrap_error("read the Lease"))?.and_then(get_lease_holder),
            clusters,
            groups: groups.into_iter().map(parse_group).collect(),
            invalid_policies: policies.iter().filter_map(find_error).collect(),
        })
    })
}
