//! The workloads of a group.

use std::sync::Arc;

use super::{
    json::parse_count,
    key::{ELASTIC_WORKLOAD, ObjectKey},
    object::HubObject,
    template::WorkloadTemplate,
};

/// A set of equivalent pods that a group runs.
#[derive(Clone, Debug)]
pub struct GroupWorkload {
    /// The object that specifies the replica count. An ElasticWorkload replaces its source here.
    pub key: ObjectKey,
    pub id: String,
    pub replicas: u32,
    /// The most replicas that an autoscaler in the group allows.
    pub(crate) max_replicas: Option<u32>,
    pub(crate) template: Arc<WorkloadTemplate>,
}

impl GroupWorkload {
    pub fn is_divisible(&self) -> bool {
        self.template.is_divisible
    }

    pub(crate) fn count_pods(&self, replicas: u32) -> u32 {
        replicas.saturating_mul(self.template.pods_per_replica)
    }
}

/// Returns the workloads among `objects`, or the error of the first pod template that cannot be parsed.
pub fn collect_workloads(objects: &[Arc<HubObject>]) -> Result<Vec<GroupWorkload>, String> {
    let mut workloads = Vec::new();
    for object in objects {
        for template in object.templates.clone()? {
            let (key, id) = (object.key.clone(), template.workload_id.clone());
            workloads.push(GroupWorkload { key, id, replicas: template.replicas, max_replicas: None, template });
        }
    }
    for elastic_workload in objects.iter().filter(|object| object.key.kind.as_tuple() == ELASTIC_WORKLOAD) {
        let Some(source) = elastic_workload.get_scale_target() else { continue };
        if let Some(workload) = workloads.iter_mut().find(|workload| workload.key == source) {
            workload.replicas =
                parse_count(&elastic_workload.manifest["spec"]["replicas"]).unwrap_or(workload.replicas);
            workload.key = elastic_workload.key.clone();
        }
    }
    for autoscaler in objects {
        let Some((range, target)) = autoscaler.get_replica_range().zip(autoscaler.get_scale_target()) else { continue };
        let is_scaled = |workload: &&mut GroupWorkload| workload.key == target && workload.is_divisible();
        for workload in workloads.iter_mut().filter(is_scaled).filter(|workload| workload.replicas > 0) {
            workload.replicas = workload.replicas.max(*range.start()).min(*range.end());
            workload.max_replicas = Some(*range.end());
        }
    }
    Ok(workloads)
}
