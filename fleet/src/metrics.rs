//! The hub's metrics. Every label takes its values from a closed set.

use prometheus::{
    Histogram, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Registry, register_histogram_with_registry,
    register_int_counter_vec_with_registry, register_int_counter_with_registry, register_int_gauge_vec_with_registry,
    register_int_gauge_with_registry,
};

pub struct FleetMetrics {
    pub registry: Registry,
    pub leader: IntGauge,
    pub groups: IntGaugeVec,
    pub clusters: IntGaugeVec,
    pub reservations: IntGauge,
    pub relocations: IntCounter,
    pub tasks: IntCounterVec,
    pub reconcile_duration: Histogram,
}

impl Default for FleetMetrics {
    fn default() -> Self {
        Self::new().expect("the metric names are valid and unique")
    }
}

impl FleetMetrics {
    fn new() -> prometheus::Result<Self> {
        let registry = Registry::new();
        let register_gauge = |name: &str, help: &str| register_int_gauge_with_registry!(name, help, registry);
        let register_state_gauge =
            |name: &str, help: &str| register_int_gauge_vec_with_registry!(name, help, &["state"], registry);
        Ok(Self {
            leader: register_gauge("berth_fleet_leader", "Whether this process is the leader.")?,
            groups: register_state_gauge("berth_fleet_groups", "Groups, by the reason of their Scheduled condition.")?,
            clusters: register_state_gauge("berth_fleet_clusters", "Members, by whether they are reachable.")?,
            reservations: register_gauge("berth_fleet_reservations", "Groups with a capacity reservation.")?,
            relocations: register_int_counter_with_registry!(
                "berth_fleet_moves_total",
                "Groups that were relocated from a cluster.",
                registry
            )?,
            tasks: register_int_counter_vec_with_registry!(
                "berth_fleet_tasks_total",
                "Completed batches of writes to the hub or to a member.",
                &["task", "outcome"],
                registry
            )?,
            reconcile_duration: register_histogram_with_registry!(
                "berth_fleet_pass_duration_seconds",
                "Duration of one reconcile cycle over all groups.",
                registry
            )?,
            registry: registry.clone(),
        })
    }
}
