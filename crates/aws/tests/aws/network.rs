//! The default subnets and security groups, in accounts as common tools create them.

use berth_aws::doctor::CheckStatus;
use berth_e2e::aws::{BootOutcome, InstanceState, VpcLayout};

use super::*;

async fn create_account(layout: VpcLayout) -> SimulatedAws {
    let account = start_account().await;
    account.set_layout(layout);
    account
}

/// Launches a node in each zone that is offered, and returns the names of their subnets.
async fn launch_in_all_zones(account: &SimulatedAws, aws: &Aws) -> Vec<&'static str> {
    let mut names = Vec::new();
    for zone in &aws.get_catalog().zones {
        launch_nodes(aws, LaunchIntent { zone: zone.to_string(), ..build_intent(1, &["c6a.large"]) }).await;
        let instance = account.list_instances().pop().unwrap();
        assert_eq!((instance.boot, instance.resolves_names), (BootOutcome::Healthy, true), "{instance:?}");
        assert_eq!(instance.security_groups, account.list_instances()[0].security_groups);
        names.push(account.list_subnets().iter().find(|subnet| subnet.id == instance.subnet).unwrap().name);
    }
    names
}

#[tokio::test]
async fn new_nodes_take_the_network_of_the_existing_ones() {
    // The third zone has no managed node.
    let cases = [(VpcLayout::Eksctl, ["public", "public", "private"]), (VpcLayout::Terraform, ["private"; 3])];
    for (layout, expected) in cases {
        let account = create_account(layout).await;
        assert_eq!(launch_in_all_zones(&account, &connect(&account, &[]).await).await, expected);
        let problems = doctor::list_problems(&account, &[]).await;
        assert!(problems.is_empty(), "{problems:?}");
    }
}

#[tokio::test]
async fn the_policy_of_the_first_release_still_launches_nodes() {
    let account = create_account(VpcLayout::Terraform).await;
    let actions = ["ec2:DescribeRouteTables", "ec2:DescribeVpcEndpoints", "ec2:GetEbsDefaultKmsKeyId"];
    account
        .update_faults(|faults| faults.failing_actions.extend(actions.map(|action| (action, "UnauthorizedOperation"))));
    assert_eq!(launch_in_all_zones(&account, &connect(&account, &[]).await).await, ["private"; 3]);
    let problems = doctor::list_problems(&account, &[]).await;
    let found: Vec<_> = problems.iter().map(|it| (it.subject, it.verdict, it.fix.starts_with("allow ec2:"))).collect();
    assert_eq!(found, [("routes", CheckStatus::Warning, true), ("disk encryption", CheckStatus::Warning, true)]);
}

#[tokio::test]
async fn berths_private_subnet_is_kept_beside_public_managed_nodes() {
    let account = create_account(VpcLayout::Eksctl).await;
    launch_nodes(&connect(&account, &["aws.subnetTags.Name=private"]).await, build_intent(1, &["c6a.large"])).await;
    assert_eq!(launch_in_all_zones(&account, &connect(&account, &[]).await).await[0], "public");
    wait_until(async || account.list_instances().iter().all(|it| it.state == InstanceState::Running).then_some(()))
        .await;
    account.backdate(Duration::from_hours(1));
    assert_eq!(launch_in_all_zones(&account, &connect(&account, &[]).await).await[0], "private");
}

#[tokio::test]
async fn security_groups_of_other_nodes_do_not_make_nodes_drift() {
    let (account, node) = (start_account().await, build_intent(1, &[]).node);
    let before = connect(&account, &[]).await.build_launch_request(build_intent(1, &["c6a.large"])).unwrap();
    account.set_layout(VpcLayout::Terraform);
    let aws = connect(&account, &[]).await;
    assert_ne!(aws.build_launch_request(build_intent(1, &["c6a.large"])).unwrap().template, before.template);
    launch_nodes(&aws, build_intent(1, &["c6a.large"])).await;
    assert_eq!(aws.list_instances().await.unwrap()[0].revision, before.template);
    assert_eq!(aws.get_revision(&node).unwrap(), before.template);
    assert_ne!(
        connect(&account, &["aws.securityGroupTags.Name=nodes"]).await.get_revision(&node).unwrap(),
        before.template
    );
}

#[tokio::test]
async fn doctor_fails_exactly_where_a_node_would_not_join_or_resolve_names() {
    let account = create_account(VpcLayout::Terraform).await;
    for (value, has_vpc_endpoints, expected) in [
        ("aws.subnetTags.Name=intra", false, &["no default route"][..]),
        ("aws.subnetTags.Name=intra", true, &[]),
        ("aws.securityGroupTags.Name=cluster", false, &["UDP port 53"]),
        ("aws.securityGroupTags.Name=control-plane", false, &["TCP port 443", "UDP port 53"]),
    ] {
        account.update_faults(|faults| faults.has_vpc_endpoints = has_vpc_endpoints);
        let problems = doctor::list_problems(&account, &[value]).await;
        assert_eq!(problems.len(), expected.len(), "{value}: {problems:?}");
        for (problem, text) in problems.iter().zip(expected) {
            assert!(problem.verdict == CheckStatus::Failed && problem.detail.contains(text), "{problem:?}");
        }
        launch_nodes(&connect(&account, &[value]).await, build_intent(1, &["c6a.large"])).await;
        let instance = account.list_instances().pop().unwrap();
        assert_eq!(instance.boot == BootOutcome::Healthy && instance.resolves_names, expected.is_empty(), "{value}");
    }
}
