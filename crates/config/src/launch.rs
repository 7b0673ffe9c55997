use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use berth_api::scalar::ConfigDuration;

/// Batching, timeouts and retries of node launches.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct LaunchConfig {
    /// The batch idle duration: while workloads keep arriving, the maximum wait for the next one before provisioning.
    pub batch_idle: ConfigDuration,
    /// The maximum duration of a batch of pending pods.
    pub batch_max: ConfigDuration,
    /// The registration timeout: an instance that has no Node after this duration is replaced.
    pub join_deadline: ConfigDuration,
    /// The initialization timeout: a new Node that is not Ready, or reports no GPU, after this duration is replaced.
    pub ready_deadline: ConfigDuration,
    /// How long a new node waits for its DaemonSet pods, and then how long it stays reserved for its nominated pods.
    pub slot_deadline: ConfigDuration,
    /// The initial backoff after a node fails or AWS rejects a launch. It doubles with each consecutive failure, up to
    /// 32 times this value.
    pub backoff: ConfigDuration,
    /// How many nodes are tried for one pod before berth backs off.
    pub max_attempts: u32,
    /// How long an instance type, zone or subnet is avoided after an insufficient capacity error. After repeated node
    /// failures, up to 8 times this value.
    pub avoid_duration: ConfigDuration,
    /// The interval of garbage collection, which compares instances with Nodes.
    pub sweep_period: ConfigDuration,
    /// The maximum eventual consistency delay before EC2 lists a new instance.
    pub visibility_delay: ConfigDuration,
}

impl Default for LaunchConfig {
    fn default() -> Self {
        Self {
            batch_idle: ConfigDuration::seconds(1),
            batch_max: ConfigDuration::seconds(10),
            join_deadline: ConfigDuration::minutes(15),
            ready_deadline: ConfigDuration::minutes(10),
            slot_deadline: ConfigDuration::seconds(30),
            backoff: ConfigDuration::seconds(30),
            max_attempts: 5,
            avoid_duration: ConfigDuration::minutes(3),
            sweep_period: ConfigDuration::minutes(1),
            visibility_delay: ConfigDuration::minutes(5),
        }
    }
}
