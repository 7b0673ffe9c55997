use berth_aws::doctor::{CheckStatus, Finding, check_account};
use berth_e2e::aws::Faults;

use super::*;

pub async fn list_problems(account: &SimulatedAws, values: &[&str]) -> Vec<Finding> {
    let findings = check_account(&build_sdk_config(account.url()), &build_settings(account, values)).await;
    findings.into_iter().filter(|finding| finding.verdict != CheckStatus::Ok).collect()
}

#[tokio::test]
async fn a_valid_account_passes_and_is_not_modified() {
    let account = start_account().await;
    launch_nodes(&connect(&account, &[]).await, build_intent(1, &["c6a.large"])).await;
    let before = (list_live_instance_ids(&account), account.list_template_names());
    let problems = list_problems(&account, &["aws.useSpotAdvisor=true"]).await;
    assert!(problems.is_empty(), "{problems:?}");
    assert_eq!((list_live_instance_ids(&account), account.list_template_names()), before);
}

#[tokio::test]
async fn each_fault_is_named_with_its_fix() {
    let account = start_account().await;
    launch_nodes(&connect(&account, &[]).await, build_intent(1, &["c6a.large"])).await;
    let expect = async |values: &[&str], subject: &str, verdict: CheckStatus, fix: &str| {
        let problems = list_problems(&account, values).await;
        let is_expected =
            |found: &Finding| (found.subject, found.verdict) == (subject, verdict) && found.fix.contains(fix);
        assert!(problems.len() == 1 && is_expected(&problems[0]), "{fix}: {problems:?}");
        account.update_faults(|faults| *faults = Faults::default());
    };
    for (value, subject) in [
        ("aws.clusterName=", "settings"),
        ("aws.clusterName=other", "cluster"),
        ("aws.subnetIds={subnet-404}", "subnets"),
        ("aws.amiIdGeneric=ami-404", "images"),
        ("aws.instanceProfile=none", "node role"),
        ("aws.userData=echo", "user data"),
    ] {
        expect(&[value], subject, CheckStatus::Failed, value.split_once('=').unwrap().0).await;
    }
    for action in ["ec2:CreateFleet", "ec2:RunInstances", "ec2:TerminateInstances", "ec2:CreateLaunchTemplate"] {
        account.update_faults(|faults| _ = faults.failing_actions.insert(action, "UnauthorizedOperation"));
        expect(&[], "permissions", CheckStatus::Failed, action).await;
    }
    account.update_faults(|faults| _ = faults.failing_actions.insert("sts:GetCallerIdentity", "InvalidClientTokenId"));
    expect(&[], "credentials", CheckStatus::Failed, "Pod Identity").await;
    account.update_faults(|faults| faults.no_access_entry = true);
    expect(&[], "access entry", CheckStatus::Failed, "aws eks create-access-entry --cluster-name prod").await;
    let full = account.list_subnets().into_iter().take(3).map(|subnet| (subnet.id, 5)).collect();
    account.update_faults(|faults| faults.subnet_address_counts = full);
    expect(&[], "subnets", CheckStatus::Warning, "aws.subnetIds").await;
    account.update_faults(|faults| faults.denies_default_key = true);
    expect(&[], "disk encryption", CheckStatus::Warning, "DiskKeyArn").await;
}

#[tokio::test]
async fn doctor_fails_if_no_zone_has_addresses() {
    let account = start_account().await;
    let full = account.list_subnets().into_iter().map(|subnet| (subnet.id, 11)).collect();
    account.update_faults(|faults| faults.subnet_address_counts = full);
    let found: Vec<_> = list_problems(&account, &[]).await.iter().map(|it| (it.subject, it.verdict)).collect();
    assert_eq!(found, [("subnets", CheckStatus::Failed); 3]);
}
