use berth_cloudprovider::{InstanceState, LaunchFailureReason};
use berth_e2e::aws::{CallStage, InstanceState as Ec2State, Notice, Scope};
use futures::future::join_all;

use super::*;

fn list_failure_reasons(result: &LaunchResult) -> Vec<(LaunchFailureReason, &str)> {
    result.errors.iter().map(|error| (error.reason, error.instance_type.as_deref().unwrap_or("all"))).collect()
}

#[tokio::test]
async fn a_launch_is_one_call_once_its_template_exists() {
    let account = start_account().await;
    let aws = connect(&account, &[]).await;
    let known = account.list_calls("").len();
    join_all([1, 2, 3].map(|count| launch_nodes(&aws, build_intent(count, &["c6a.large"])))).await;
    let actions: Vec<_> = account.list_calls("").drain(known..).map(|call| call.action).collect();
    assert_eq!(actions, ["ec2:CreateLaunchTemplate", "ec2:CreateFleet", "ec2:CreateFleet", "ec2:CreateFleet"]);
    assert_eq!(list_live_instance_ids(&account).len(), 6);
}

#[tokio::test]
async fn instances_are_tagged_encrypted_and_require_imds_v2() {
    let account = start_account().await;
    let mut settings = build_settings(&account, &["aws.isBottlerocketImage=true", "aws.securityGroupTags.Name=nodes"]);
    let special_characters = r#"a&b=<"c">, $(d) é"#;
    settings.aws.tags.insert("cost centre".into(), special_characters.into());
    let disk = r#"[{"DeviceName": "/dev/xvdb", "Ebs": {"SnapshotId": "snap-1", "Encrypted": false}}]"#;
    settings.aws.block_device_mappings = disk.parse().unwrap();
    let aws = try_connect(&account, settings).await.unwrap();
    let intent = LaunchIntent { capacity_type: CapacityType::Spot, ..build_intent(1, &["m6a.large", "c6a.large"]) };
    launch_nodes(&aws, intent.clone()).await;

    let [instance] = &account.list_instances()[..] else { unreachable!() };
    assert_eq!(
        (&*instance.tags["cost centre"], &*instance.tags["kubernetes.io/cluster/prod"]),
        (special_characters, "owned")
    );
    assert!(instance.requires_imds_v2);
    let [listed] = &aws.list_instances().await.unwrap()[..] else { unreachable!() };
    assert_eq!((&listed.launch, &listed.revision), (&intent.launch, &aws.get_revision(&intent.node).unwrap()));
    assert_eq!(
        (listed.capacity_type, &*listed.instance_type, &*listed.zone),
        (CapacityType::Spot, "c6a.large", ZONES[0])
    );

    let ec2 = aws_sdk_ec2::Client::new(&build_sdk_config(account.url()));
    let versions = ec2
        .describe_launch_template_versions()
        .launch_template_name(&account.list_template_names()[0])
        .send()
        .await
        .unwrap();
    let data = versions.launch_template_versions()[0].launch_template_data().unwrap();
    let disks = data.block_device_mappings().iter().map(|disk| {
        let ebs = disk.ebs().unwrap();
        assert_eq!(ebs.delete_on_termination, Some(true));
        (disk.device_name().unwrap(), ebs.snapshot_id(), ebs.encrypted.unwrap(), ebs.volume_size)
    });
    assert_eq!(
        Vec::from_iter(disks),
        [("/dev/xvdb", Some("snap-1"), false, Some(80)), ("/dev/xvda", None, true, None)]
    );
    assert_eq!(data.metadata_options().unwrap().http_put_response_hop_limit, Some(1));
    assert_eq!(data.tag_specifications()[0].resource_type().unwrap().as_str(), "network-interface");
    assert_eq!(data.security_group_ids(), ["sg-00000000000000002"]);
}

#[tokio::test]
async fn a_fleet_falls_back_to_later_types_and_reports_each_failure() {
    let account = start_account().await;
    let aws = connect(&account, &[]).await;
    account.update_faults(|faults| {
        faults.capacity.push((Scope::types("m6a."), 2));
        faults.vcpu_quotas.push((Scope::types("c"), 3));
    });
    let result = launch_nodes(&aws, build_intent(5, &["m6a.large", "c6a.large"])).await;
    let types: Vec<_> = result.instances.iter().map(|instance| &instance.instance_type).collect();
    assert_eq!(types, ["m6a.large", "m6a.large", "c6a.large"]);
    assert_eq!(
        list_failure_reasons(&result),
        [(LaunchFailureReason::Capacity, "m6a.large"), (LaunchFailureReason::Quota, "c6a.large")]
    );
    let message = &result.errors[1].message;
    assert!(message.contains("Running On-Demand Standard (A, C, D, H, I, M, R, T, Z) instances"), "{message}");
}

#[tokio::test]
async fn errors_of_one_subnet_or_zone_are_recognised_by_their_message() {
    let account = start_account().await;
    let aws = connect(&account, &[]).await;
    for (code, message, expected) in [
        ("InvalidParameterValue", "Not enough free addresses in subnet subnet-1", LaunchFailureReason::Subnet),
        (
            "InvalidParameterValue",
            "There aren't sufficient free Ipv4 addresses or prefixes",
            LaunchFailureReason::Subnet,
        ),
        ("VolumeTypeNotAvailableInZone", "gp3 is not available", LaunchFailureReason::Capacity),
        ("InvalidParameterValue", "The instance profile is invalid", LaunchFailureReason::Configuration),
    ] {
        account.update_faults(|faults| faults.launch_errors = vec![(Scope::default(), code, message)]);
        assert_eq!(
            list_failure_reasons(&launch_nodes(&aws, build_intent(1, &["c6a.large"])).await),
            [(expected, "c6a.large")],
            "{message}"
        );
    }
}

#[tokio::test]
async fn an_instance_that_ec2_terminates_at_launch_is_listed_with_its_reason() {
    let account = start_account().await;
    let aws = connect(&account, &[]).await;
    account.update_faults(|faults| faults.denies_default_key = true);
    let ids = get_instance_ids(&launch_nodes(&aws, build_intent(1, &["c6a.large"])).await);
    wait_until(async || (account.list_instances()[0].state == Ec2State::Terminated).then_some(())).await;
    assert_eq!(
        Vec::from_iter(aws.list_instances().await.unwrap().iter().map(|it| it.state)),
        [InstanceState::ShuttingDown]
    );
    let reason = aws.get_termination_reason(&ids[0]).await.unwrap().unwrap();
    assert_eq!((reason.reason, reason.instance_type), (LaunchFailureReason::Configuration, None));
    assert!(reason.message.contains("Client.InvalidKMSKey.InvalidState"), "{}", reason.message);
    assert_eq!(aws.terminate_instances(&ids).await, []);
    assert_eq!(aws.list_instances().await.unwrap(), []);
}

#[tokio::test]
async fn an_unlaunchable_type_does_not_affect_other_types() {
    let account = start_account().await;
    let aws = connect(&account, &[]).await;
    account.update_faults(|faults| faults.not_offered.push(Scope::types("m6a.")));
    assert_eq!(
        list_failure_reasons(&launch_nodes(&aws, build_intent(1, &["m6a.large"])).await),
        [(LaunchFailureReason::Capacity, "m6a.large")]
    );
    assert_eq!(
        list_failure_reasons(&launch_nodes(&aws, build_intent(1, &["m7g.large", "c6a.large"])).await),
        [(LaunchFailureReason::Capacity, "m7g.large")]
    );
}

#[tokio::test]
async fn fleet_errors_and_call_errors_are_classified_alike() {
    let account = start_account().await;
    let aws = connect(&account, &[]).await;
    for (code, expected) in [
        ("InsufficientInstanceCapacity", LaunchFailureReason::Capacity),
        ("UnfulfillableCapacity", LaunchFailureReason::Capacity),
        ("Unsupported", LaunchFailureReason::Capacity),
        ("VcpuLimitExceeded", LaunchFailureReason::Quota),
        ("MaxSpotInstanceCountExceeded", LaunchFailureReason::Quota),
        ("MaxFleetCountExceeded", LaunchFailureReason::Quota),
        ("InsufficientFreeAddressesInSubnet", LaunchFailureReason::Subnet),
        ("AuthFailure.ServiceLinkedRoleCreationNotPermitted", LaunchFailureReason::SpotUnavailable),
        ("RequestLimitExceeded", LaunchFailureReason::Throttled),
        ("InternalError", LaunchFailureReason::Throttled),
        ("UnauthorizedOperation", LaunchFailureReason::Configuration),
        ("InvalidAMIID.NotFound", LaunchFailureReason::Configuration),
        ("SomethingNew", LaunchFailureReason::Configuration),
    ] {
        account.update_faults(|faults| faults.fleet_errors.push_back(code));
        assert_eq!(
            list_failure_reasons(&launch_nodes(&aws, build_intent(1, &["c6a.large"])).await),
            [(expected, "c6a.large")],
            "{code}"
        );

        account.update_faults(|faults| _ = faults.failing_actions.insert("ec2:CreateFleet", code));
        let actual =
            match aws.launch_instances(&aws.build_launch_request(build_intent(1, &["c6a.large"])).unwrap()).await {
                Ok(result) => result.errors[0].reason,
                Err(CloudError::Transient(_)) => LaunchFailureReason::Throttled,
                Err(CloudError::Rejected(_)) => LaunchFailureReason::Configuration,
            };
        assert_eq!(actual, expected, "{code}");
        account.update_faults(|faults| faults.failing_actions.clear());
    }
    assert_eq!(list_live_instance_ids(&account), [""; 0]);
}

#[tokio::test]
async fn an_exhausted_subnet_is_avoided() {
    let account = start_account().await;
    let [first, second] = [1, 2].map(|index| account.list_subnets()[index].id.clone());
    account.update_faults(|faults| faults.subnet_address_counts = [(first.clone(), 200), (second.clone(), 100)].into());
    let aws = connect(&account, &[]).await;
    assert_eq!(aws.get_subnet_capacity_by_zone(None)[ZONES[0]], 10);

    account.update_faults(|faults| _ = faults.subnet_address_counts.insert(first.clone(), 1));
    assert_eq!(
        list_failure_reasons(&launch_nodes(&aws, build_intent(2, &["c6a.large"])).await),
        [(LaunchFailureReason::Subnet, "c6a.large")]
    );
    assert_eq!(aws.get_subnet_capacity_by_zone(None)[ZONES[0]], 5);
    launch_nodes(&aws, build_intent(1, &["c6a.large"])).await;
    let subnets: Vec<_> = account.list_instances().into_iter().map(|instance| instance.subnet).collect();
    assert_eq!((subnets, aws.get_subnet_capacity_by_zone(None)[ZONES[0]]), (vec![first, second], 4));
}

#[tokio::test]
async fn a_launch_request_reserves_the_addresses_of_its_type() {
    let account = start_account().await;
    let addresses = account.list_subnets().into_iter().map(|subnet| (subnet.id, 1000)).collect();
    account.update_faults(|faults| faults.subnet_address_counts = addresses);
    for (value, name, expected) in [
        ("aws.reservedEnis=0", "c6a.large", (1000 - 10 * 20) / 20),
        ("aws.reservedEnis=0", "c6a.4xlarge", (1000 - 10 * 60) / 20),
        ("aws.addressesPerNode=10", "c6a.4xlarge", (1000 - 10 * 10) / 10),
    ] {
        let aws = connect(&account, &["aws.subnetTags.Name=private-1", value]).await;
        aws.build_launch_request(build_intent(10, &[name])).unwrap();
        assert_eq!(aws.get_subnet_capacity_by_zone(None)[ZONES[0]], expected, "{value} {name}");
    }
}

#[tokio::test]
async fn rebalance_recommendations_can_be_ignored() {
    let account = start_account().await;
    let aws = connect(&account, &["aws.replaceOnRebalance=false"]).await;
    account.notify("i-1", Notice::Rebalance);
    account.notify("i-2", Notice::Interruption);
    let messages = aws.receive_messages().await.unwrap();
    assert_eq!(Vec::from_iter(messages.iter().flat_map(|message| &message.instance_ids)), ["i-2"]);
    assert_eq!(account.count_queued_notices(), 1);
}

#[tokio::test]
async fn a_replay_after_a_restart_and_an_image_change_is_idempotent() {
    let account = start_account().await;
    account.update_faults(|faults| faults.visibility_lag = Duration::from_secs(3600));
    let first = connect(&account, &[]).await;
    let request = first.build_launch_request(build_intent(3, &["c6a.large"])).unwrap();
    tokio::select! {
        _ = account.pause_next_call("ec2:CreateFleet", CallStage::Applied) => {}
        _ = first.launch_instances(&request) => unreachable!(),
    }
    account.update_faults(|faults| faults.image_release = 1);
    let second = connect(&account, &[]).await;
    assert_eq!(get_instance_ids(&second.launch_instances(&request).await.unwrap()), list_live_instance_ids(&account));
    assert_eq!(list_live_instance_ids(&account).len(), 3);
}

#[tokio::test]
async fn an_idempotency_mismatch_is_resolved_by_the_launch_tag() {
    let account = start_account().await;
    let aws = connect(&account, &[]).await;
    let mut request = aws.build_launch_request(build_intent(2, &["c6a.large"])).unwrap();
    let result = aws.launch_instances(&request).await.unwrap();
    request.tags.insert("added".into(), "by a newer version".into());
    assert_eq!(aws.launch_instances(&request).await.unwrap(), result);
    assert_eq!(account.list_calls("ec2:CreateFleet")[1].error, Some("IdempotentParameterMismatch"));

    // If the first call launched nothing, the request fails once `launch.visibilityDelay` has elapsed.
    let aws = connect(&account, &["launch.visibilityDelay=100ms"]).await;
    account.update_faults(|faults| faults.exhaust_capacity(Scope::default()));
    let mut request = aws.build_launch_request(build_intent(2, &["c6a.large"])).unwrap();
    aws.launch_instances(&request).await.unwrap();
    request.tags.insert("added".into(), "by a newer version".into());
    assert!(matches!(aws.launch_instances(&request).await, Err(CloudError::Transient(_))));
    assert_eq!(
        list_failure_reasons(&retry_transient(async || aws.launch_instances(&request).await).await),
        [(LaunchFailureReason::Throttled, "all")]
    );
}

#[tokio::test]
async fn a_deleted_or_not_yet_visible_template_does_not_fail_a_launch() {
    let account = start_account().await;
    let aws = connect(&account, &[]).await;
    launch_nodes(&aws, build_intent(1, &["c6a.large"])).await;
    call_ec2(&account, &format!("Action=DeleteLaunchTemplate&LaunchTemplateName={}", account.list_template_names()[0]))
        .await;
    account.update_faults(|faults| faults.template_lag = Duration::from_millis(300));
    assert_eq!(launch_nodes(&aws, build_intent(1, &["c6a.large"])).await.instances.len(), 1);
}

#[tokio::test]
async fn a_request_with_an_outdated_template_fails_as_throttled() {
    let account = start_account().await;
    let request = connect(&account, &[]).await.build_launch_request(build_intent(1, &["c6a.large"])).unwrap();
    let result = connect(&account, &["aws.diskSize=100Gi"]).await.launch_instances(&request).await.unwrap();
    assert_eq!(
        (list_failure_reasons(&result), account.list_template_names().len()),
        (vec![(LaunchFailureReason::Throttled, "all")], 0)
    );
}

#[tokio::test]
async fn under_seeded_faults_every_instance_is_reported_once_and_terminated() {
    let runs = (0..8).map(async |seed| {
        let account = start_account().await;
        let aws = connect(&account, &[]).await;
        account.update_faults(|faults| {
            faults.rng.seed(seed);
            (faults.throttling_probability, faults.lost_response_probability, faults.partial_fleet_probability) =
                (0.3, 0.4, 0.4);
            (faults.visibility_lag, faults.page_size) = (Duration::from_millis(300), 5);
        });
        let results =
            join_all((1..=5).map(|count| launch_nodes(&aws, build_intent(count, &["c6a.large", "m6a.large"])))).await;
        let mut launched_ids: Vec<_> = results.iter().flat_map(get_instance_ids).collect();
        launched_ids.sort();
        assert_eq!(launched_ids, list_live_instance_ids(&account), "seed {seed}");
        retry_transient(async || {
            aws.terminate_instances(&launched_ids).await.pop().map_or(Ok(()), |(_, error)| Err(error))
        })
        .await;
        assert_eq!(list_live_instance_ids(&account), [""; 0], "seed {seed}");
    });
    join_all(runs).await;
}

#[tokio::test]
async fn a_thousand_nodes_launch_and_terminate_within_the_rate_limits() {
    let account = start_account().await;
    let aws = connect(&account, &[]).await;
    account.update_faults(|faults| faults.exhaust_capacity(Scope::types("m6a.")));
    assert_eq!(launch_nodes(&aws, build_intent(1000, &["m6a.large"])).await.instances, []);

    // More calls than EC2's burst limit of 50.
    let counts = [10; 50].into_iter().chain([50; 10]);
    join_all(counts.map(|count| launch_nodes(&aws, build_intent(count, &["c6a.large"])))).await;
    let listed: Vec<_> = aws.list_instances().await.unwrap().into_iter().map(|instance| instance.id).collect();
    assert_eq!(listed.len(), 1000);
    assert_eq!(join_all(listed.chunks(1).map(|id| aws.terminate_instances(id))).await.concat(), []);
    assert_eq!(list_live_instance_ids(&account), [""; 0]);
    assert_eq!(account.list_calls("").iter().find_map(|call| call.error), None);
    assert!(account.list_calls("ec2:TerminateInstances").len() <= 10, "the requests were not merged");
}
