use berth_cloudprovider::InterruptionKind;
use berth_e2e::aws::{InstanceState, Notice};

use super::*;

/// Launches an instance that is not berth's, with one tag.
async fn launch_unmanaged_instance(account: &SimulatedAws, key: &str, value: &str) -> String {
    let image = account.list_instances()[0].image.clone();
    let tag = format!(
        "TagSpecification.1.ResourceType=instance&TagSpecification.1.Tag.1.Key={key}&TagSpecification.1.Tag.1.Value={value}"
    );
    let reply = call_ec2(account, &format!("Action=RunInstances&ImageId={image}&InstanceType=c6a.large&{tag}")).await;
    let id = account.list_instances().pop().unwrap().id;
    assert!(reply.contains(&id), "{reply}");
    id
}

#[tokio::test]
async fn unmanaged_instances_are_neither_listed_nor_terminated() {
    let account = start_account().await;
    let aws = connect(&account, &[]).await;
    let managed = get_instance_ids(&launch_nodes(&aws, build_intent(1, &["c6a.large"])).await);
    let mut unmanaged = Vec::new();
    for (key, value) in
        [("kubernetes.io/cluster/prod", "owned"), ("berth.dev/cluster", "prod-2"), ("berth.dev/cluster", "prod")]
    {
        unmanaged.push(launch_unmanaged_instance(&account, key, value).await);
    }
    assert_eq!(Vec::from_iter(aws.list_instances().await.unwrap().into_iter().map(|instance| instance.id)), managed);
    let failures = aws.terminate_instances(&[&managed[..], &unmanaged, &["i-0gone".into()]].concat()).await;
    assert!(failures.iter().all(|(_, error)| matches!(error, CloudError::Rejected(_))));
    assert_eq!(Vec::from_iter(failures.into_iter().map(|(id, _)| id)), unmanaged);
    assert_eq!(list_live_instance_ids(&account), unmanaged);
}

#[tokio::test]
async fn a_failed_page_fails_the_whole_listing() {
    let account = start_account().await;
    let aws = connect(&account, &[]).await;
    launch_nodes(&aws, build_intent(12, &["c6a.large"])).await;
    account.update_faults(|faults| faults.page_size = 5);
    assert_eq!(aws.list_instances().await.unwrap().len(), 12);
    account.update_faults(|faults| faults.later_pages_fail = true);
    assert!(matches!(aws.list_instances().await, Err(CloudError::Transient(_))));
}

#[tokio::test]
async fn a_protected_instance_does_not_block_other_terminations() {
    let account = start_account().await;
    let aws = connect(&account, &[]).await;
    let ids = get_instance_ids(&launch_nodes(&aws, build_intent(3, &["c6a.large"])).await);
    account.update_faults(|faults| faults.protected_instances.push(ids[1].clone()));
    assert_eq!(Vec::from_iter(aws.terminate_instances(&ids).await.into_iter().map(|(id, _)| id)), ids[1..2]);
    assert_eq!(list_live_instance_ids(&account), ids[1..2]);
}

#[tokio::test]
async fn an_instance_that_is_not_listed_yet_does_not_count_as_gone() {
    let account = start_account().await;
    let aws = connect(&account, &[]).await;
    account.update_faults(|faults| faults.visibility_lag = Duration::from_secs(3600));
    let ids = get_instance_ids(&launch_nodes(&aws, build_intent(1, &["c6a.large"])).await);
    assert!(matches!(aws.terminate_instances(&ids).await[..], [(_, CloudError::Transient(_))]));
}

#[tokio::test]
async fn only_managed_old_unused_templates_are_deleted() {
    let account = start_account().await;
    let earlier = connect(&account, &[]).await;
    let build_group_intent = |group: &str| {
        let mut intent = build_intent(1, &["c6a.large"]);
        intent.node.labels.insert("berth.dev/group".into(), group.into());
        intent
    };
    futures::future::join_all(
        ["unused", "in-use", "used-again"].map(|group| launch_nodes(&earlier, build_group_intent(group))),
    )
    .await;
    call_ec2(&account, "Action=CreateLaunchTemplate&LaunchTemplateName=berth-prod-foreign").await;
    account.backdate(Duration::from_secs(3600));
    launch_nodes(&earlier, build_group_intent("young")).await;

    let aws = connect(&account, &[]).await;
    launch_nodes(&aws, build_group_intent("used-again")).await;
    let name = |group| aws.get_revision(&build_group_intent(group).node).unwrap();
    aws.delete_unused_templates(&[name("in-use")]).await.unwrap();
    let mut kept = [name("in-use"), name("used-again"), name("young"), "berth-prod-foreign".into()];
    kept.sort();
    assert_eq!(account.list_template_names(), kept);
}

#[tokio::test]
async fn interruptions_stay_queued_until_acknowledged_and_other_messages_are_deleted() {
    let account = start_account().await;
    let aws = connect(&account, &[]).await;
    account.notify("i-0", Notice::StateChange(InstanceState::Running));
    let sent = [
        Notice::Interruption,
        Notice::Rebalance,
        Notice::Maintenance,
        Notice::StateChange(InstanceState::ShuttingDown),
    ];
    sent.into_iter().for_each(|message| account.notify("i-1", message));

    let messages = aws.receive_messages().await.unwrap();
    let kinds: Vec<_> = messages.iter().map(|message| message.kind).collect();
    assert_eq!(
        kinds,
        [
            InterruptionKind::Interruption,
            InterruptionKind::Rebalance,
            InterruptionKind::Maintenance,
            InterruptionKind::Stopping
        ]
    );
    assert!(messages.iter().all(|message| message.instance_ids == ["i-1"]));
    assert_eq!(account.count_queued_notices(), 4);
    for message in &messages {
        aws.acknowledge_message(message).await.unwrap();
    }
    assert_eq!(account.count_queued_notices(), 0);
}
