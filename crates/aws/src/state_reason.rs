//! The termination reason that EC2 reports for an instance.

use berth_cloudprovider::{LaunchError, LaunchFailureReason};

use crate::{
    CallError,
    clients::{Clients, filter},
    instances,
};

/// `None` for an instance that is running, or that EC2 does not list.
pub async fn describe(clients: &Clients, id: &str) -> Result<Option<LaunchError>, CallError> {
    let found = instances::describe(clients, vec![filter("instance-id", [id])]).await?;
    Ok(found.first().and_then(|instance| {
        let state_reason = instance.state_reason()?;
        let code = state_reason.code().filter(|code| code.starts_with("Client.") || code.starts_with("Server."))?;
        let instance_type = instance.instance_type().map(ToString::to_string);
        let (failure_reason, instance_type, remediation) = match code {
            // EC2 reports a KMS key that the caller may not use with either code.
            _ if code.starts_with("Client.InvalidKMSKey") || code == "Client.InternalError" => {
                (LaunchFailureReason::Configuration, None, "; check that berth's role may use the KMS key of the disks")
            }
            "Client.VolumeLimitExceeded" | "Client.InvalidSnapshot.NotFound" => {
                (LaunchFailureReason::Configuration, None, "")
            }
            "Client.InstanceInitiatedShutdown" => {
                (LaunchFailureReason::NodeFailed, instance_type, "; check aws.userData")
            }
            _ => (LaunchFailureReason::Capacity, instance_type, ""),
        };
        let message =
            format!("instance {id} ended before it joined: {}{remediation}", state_reason.message().unwrap_or(code));
        Some(LaunchError { reason: failure_reason, instance_type, message })
    }))
}
