//! Checks berth's credentials, and the node role and its access entry.

use aws_sdk_eks::types::AuthenticationMode;

use super::{CheckStatus, Report};
use crate::{clients::Clients, launch_environment::Cluster, node_class::instance_profile};

pub async fn check_credentials(report: &mut Report, clients: &Clients) -> Option<()> {
    let sts = aws_sdk_sts::Client::new(&clients.config);
    let identity = clients.call("sts:GetCallerIdentity", sts.get_caller_identity().send()).await;
    let fix = "in the cluster, install the Pod Identity agent and restart berth's pods; elsewhere, set AWS_PROFILE";
    let identity = identity.map_err(|error| report.add_finding("credentials", CheckStatus::Failed, error, fix)).ok()?;
    report.add_success("credentials", identity.arn().unwrap_or_default());
    Some(())
}

/// `fix` applies if the instance profile `name` is missing. `None` if its role is unknown.
pub async fn check_node_role(
    report: &mut Report,
    clients: &Clients,
    cluster: &Cluster,
    name: &str,
    fix: &str,
) -> Option<()> {
    // A private cluster may not reach IAM, which the scaler needs only for a class with a `role`.
    let profile =
        report.record_error("node role", CheckStatus::Warning, instance_profile::find(clients, name).await)?;
    let Some(role) = profile.and_then(|profile| profile.roles.into_iter().next()).map(|role| role.arn) else {
        report.add_finding(
            "node role",
            CheckStatus::Failed,
            format_args!("there is no instance profile {name} with a role"),
            fix,
        );
        return None;
    };
    report.add_success("node role", &role);
    check_access_entry(report, clients, cluster, &role).await;
    Some(())
}

async fn check_access_entry(report: &mut Report, clients: &Clients, cluster: &Cluster, role: &str) -> Option<()> {
    const SUBJECT: &str = "access entry";
    if cluster.authentication == Some(AuthenticationMode::ConfigMap) {
        let fix = format_args!("see that kube-system/aws-auth maps {role} to system:bootstrappers and system:nodes");
        report.add_finding(
            SUBJECT,
            CheckStatus::Warning,
            "the cluster has no access entries, and aws-auth is not checked",
            fix,
        );
        return None;
    }
    let request = clients.eks.describe_access_entry().cluster_name(&cluster.name).principal_arn(role);
    let kind = match clients.call("eks:DescribeAccessEntry", request.send()).await {
        Err(error) if error.code == "ResourceNotFoundException" => None,
        response => report.record_error(SUBJECT, CheckStatus::Warning, response)?.access_entry?.r#type,
    };
    let create =
        format!("aws eks create-access-entry --cluster-name {} --principal-arn {role} --type EC2_LINUX", cluster.name);
    match kind.as_deref() {
        Some("EC2_LINUX") => report.add_success(SUBJECT, "the node role has one of type EC2_LINUX"),
        Some(other) => {
            let fix = format_args!("delete it, then: {create}");
            report.add_finding(
                SUBJECT,
                CheckStatus::Failed,
                format_args!("that of the node role is of type {other}"),
                fix,
            );
        }
        None if cluster.authentication == Some(AuthenticationMode::ApiAndConfigMap) => {
            report.add_finding(
                SUBJECT,
                CheckStatus::Warning,
                "the node role has none, so nodes join only if aws-auth maps it",
                create,
            );
        }
        None => report.add_finding(SUBJECT, CheckStatus::Failed, "the node role has none, so no node can join", create),
    }
    Some(())
}
