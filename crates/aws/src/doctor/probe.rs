//! The instance that `berth doctor --launch` starts. No scaler lists it, and it has a maximum lifetime.

use std::time::Duration;

use berth_api::{
    launch::{LaunchRequest, NodeTemplate},
    node::{CapacityType, Taint},
};
use berth_cloudprovider::{CloudError, CloudMetadata, CloudProvider, LaunchIntent, catalog::InstanceType};
use itertools::Itertools;
use uuid::Uuid;

use crate::{
    Aws,
    clients::filter,
    discovery::build_default_node_template,
    instances, launch_template,
    probe_tag::{PROBE_KEY, is_expired},
    tags::{self, LAUNCH},
};

/// Enough memory for typical DaemonSets and the probe pod.
const MIN_MEMORY_MIB: u64 = 4 << 10;
const MAX_TYPE_COUNT: usize = 10;

/// Terminates this cluster's probe instances that have outlived their lifetime.
pub(crate) async fn terminate_expired(aws: &Aws) -> Result<(), CloudError> {
    let states = filter("instance-state-name", ["pending", "running", "stopping", "stopped"]);
    let filters = vec![filter("tag-key", [PROBE_KEY]), tags::build_ownership_filter(&aws.settings.aws), states];
    let found = instances::describe(&aws.clients, filters).await?;
    let expired = found.into_iter().filter(|instance| is_expired(instance) == Some(true));
    let ids = expired.filter_map(|instance| instance.instance_id).collect_vec();
    if ids.is_empty() {
        return Ok(());
    }
    tracing::info!(?ids, "terminating expired instances of berth doctor --launch");
    aws.terminate_instances(&ids).await.pop().map_or(Ok(()), |(_, error)| Err(error))
}

impl Aws {
    /// Builds a launch request for one of the cheapest on-demand types. Its Node has none of the labels by which pods
    /// select berth's nodes, or by which the scaler adopts them.
    pub fn build_probe_request(&self, lifetime: Duration) -> Result<LaunchRequest, CloudError> {
        let reject = |message: &str| CloudError::Rejected(message.into());
        let zone = self
            .get_subnet_capacity_by_zone(None)
            .into_iter()
            .filter(|(_, node_count)| *node_count > 0)
            .max_by_key(|(_, node_count)| *node_count);
        let (zone, _) = zone.ok_or_else(|| reject("no subnet has addresses for a node"))?;

        let minutes = lifetime.as_secs().div_ceil(60).to_string();
        let mut node =
            NodeTemplate { labels: self.settings.node_labels.clone(), ..build_default_node_template(&self.settings) };
        node.labels.insert(PROBE_KEY.into(), minutes.clone());
        node.taints.push(Taint::no_schedule(PROBE_KEY, &minutes));

        let (catalog, pattern) = (self.get_catalog(), &self.settings.bin_packing_node_type_regexp);
        let is_eligible = |it: &&InstanceType| {
            it.arch == node.arch && it.gpus() == 0 && pattern.as_ref().is_none_or(|pattern| pattern.matches(&it.name))
        };
        let ranked = catalog.types.iter().filter(is_eligible).filter_map(|it| {
            Some((it.memory_mib < MIN_MEMORY_MIB, it.get_price(&zone, CapacityType::OnDemand)?, it.name.clone()))
        });
        let instance_types = ranked.sorted().take(MAX_TYPE_COUNT).map(|(.., name)| name).collect_vec();
        if instance_types.is_empty() {
            return Err(reject("no on-demand type matches nodeArchitecture and binPackingNodeTypeRegexp"));
        }
        let (launch, zone) = (format!("doctor-{}", Uuid::new_v4().simple()), zone.to_string());
        let mut request = self.build_launch_request(LaunchIntent {
            launch,
            count: 1,
            capacity_type: CapacityType::OnDemand,
            zone,
            instance_types,
            node,
        })?;
        request.tags.insert(PROBE_KEY.into(), minutes);
        Ok(request)
    }

    /// Lists the IDs of the non-terminated instances of `request`.
    pub async fn list_probe_instances(&self, request: &LaunchRequest) -> Result<Vec<String>, CloudError> {
        let launch = request.tags.get(LAUNCH).map_or("", String::as_str);
        let found = instances::list(&self.clients, &self.settings.aws, Some(launch)).await?;
        Ok(found.into_iter().map(|instance| instance.id).collect())
    }

    /// No scaler uses the launch template of a probe.
    pub async fn delete_probe_template(&self, request: &LaunchRequest) -> Result<(), CloudError> {
        Ok(launch_template::delete(&self.clients, &request.template).await?)
    }
}
