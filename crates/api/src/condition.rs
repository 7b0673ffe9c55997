//! The conditions in a status.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};

/// Kubernetes allows 32,768.
const MAX_MESSAGE_BYTES: usize = 30_000;

/// Builds a condition. It keeps its `lastTransitionTime` from `previous_conditions` if its status is unchanged.
pub fn build_condition(
    previous_conditions: &[Condition],
    condition_type: &str,
    is_true: bool,
    reason: &str,
    message: &str,
    now: Timestamp,
) -> Condition {
    let status = if is_true { "True" } else { "False" };
    let unchanged = previous_conditions.iter().find(|it| it.type_ == condition_type && it.status == status);
    Condition {
        type_: condition_type.to_owned(),
        status: status.to_owned(),
        reason: reason.to_owned(),
        message: message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)].to_owned(),
        last_transition_time: unchanged.map_or(Time(now), |it| it.last_transition_time.clone()),
        observed_generation: None,
    }
}
