//! The metrics of the ElasticWorkload controller. No label contains an object's name.

use std::sync::Arc;

use berth_api::elastic_workload::ElasticWorkload;
use berth_elastic_workload::{ACCEPTED, READY};
use prometheus::{
    Histogram, IntCounterVec, IntGaugeVec, Registry, register_histogram_with_registry as histogram,
    register_int_counter_vec_with_registry as counters, register_int_gauge_vec_with_registry as gauges,
};

pub struct ElasticWorkloadMetrics {
    workloads: IntGaugeVec,
    replicas: IntGaugeVec,
    writes: IntCounterVec,
    pub reconcile_duration: Histogram,
}

impl ElasticWorkloadMetrics {
    pub fn register(registry: &Registry) -> prometheus::Result<Self> {
        Ok(Self {
            workloads: gauges!("berth_elastic_workloads", "ElasticWorkloads.", &["state"], registry)?,
            replicas: gauges!("berth_elastic_replicas", "Desired replicas of ElasticWorkloads.", &["tier"], registry)?,
            writes: counters!("berth_elastic_writes_total", "Writes made for ElasticWorkloads.", &["kind"], registry)?,
            reconcile_duration: histogram!(
                "berth_elastic_reconcile_duration_seconds",
                "Duration of one reconciliation of an ElasticWorkload, including its writes.",
                registry
            )?,
        })
    }

    pub fn record_write(&self, kind: &str) {
        self.writes.with_label_values(&[kind]).inc();
    }

    pub fn update_gauges(&self, workloads: &[Arc<ElasticWorkload>]) {
        let list_statuses = || workloads.iter().filter_map(|workload| workload.status.as_ref());
        let count_conditions = |type_: &str, value: &str| {
            let conditions = list_statuses().flat_map(|status| &status.conditions);
            conditions.filter(|condition| condition.type_ == type_ && condition.status == value).count()
        };
        let (ready, blocked) = (count_conditions(READY, "True"), count_conditions(ACCEPTED, "False"));
        for (state, count) in [("ready", ready), ("blocked", blocked), ("waiting", workloads.len() - ready - blocked)] {
            self.workloads.with_label_values(&[state]).set(count as i64);
        }
        let source_counts =
            list_statuses().filter_map(|status| Some(status.source_target.as_ref()?.tier.desired_replicas));
        let unit_counts =
            list_statuses().flat_map(|status| &status.elastic_units_status).map(|unit| unit.desired_replicas);
        self.replicas.with_label_values(&["source"]).set(source_counts.map(i64::from).sum());
        self.replicas.with_label_values(&["unit"]).set(unit_counts.map(i64::from).sum());
    }
}
