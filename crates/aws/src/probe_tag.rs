//! The tag that identifies an instance of `berth doctor --launch` and holds its lifetime.

use aws_sdk_ec2::types as ec2;
use berth_api::launch::NodeTemplate;
use jiff::Timestamp;

use crate::tags;

/// The tag of the instance, and the label and the taint of its Node. The value is the lifetime in minutes.
pub const PROBE_KEY: &str = "berth.dev/probe-minutes";

/// The lifetime in minutes, if `node` is that of a probe.
pub fn get_lifetime_minutes(node: &NodeTemplate) -> Option<u64> {
    node.labels.get(PROBE_KEY)?.parse().ok()
}

pub fn is_probe(instance: &ec2::Instance) -> bool {
    tags::get_value(instance.tags(), PROBE_KEY).is_some()
}

pub fn is_expired(instance: &ec2::Instance) -> Option<bool> {
    let minutes: i64 = tags::get_value(instance.tags(), PROBE_KEY)?.parse().ok()?;
    Some((Timestamp::now().as_second() - instance.launch_time()?.secs()) / 60 >= minutes)
}
