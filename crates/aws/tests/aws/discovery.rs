use std::sync::Arc;

use berth_api::price::Price;
use berth_cloudprovider::catalog::Catalog;
use berth_e2e::aws::{BootOutcome, Scope};

use super::*;

/// The price of the instance, without its disk.
fn get_instance_price(catalog: &Catalog, name: &str, zone: usize, capacity_type: CapacityType) -> Option<String> {
    Some((catalog.get(name)?.get_price(ZONES[zone], capacity_type)? - catalog.disk_price).to_string())
}

#[tokio::test]
async fn the_clusters_name_gives_the_catalog_that_plan_uses() {
    let account = start_account_with(InstanceTypeSpec::built_in()).await;
    let settings = build_settings(&account, &["nodeArchitecture=amd64+arm64", "aws.isBottlerocketImage=true"]);
    let mut expected = Catalog::offline(&InstanceTypeSpec::built_in(), &ZONES, &settings)
        .with_disk_price(Price::from_micros(80_000), &settings);
    let mut found = Catalog::clone(&try_connect(&account, settings).await.unwrap().get_catalog());
    for catalog in [&mut expected, &mut found] {
        catalog.types.sort_by(|a, b| a.name.cmp(&b.name));
        catalog
            .types
            .iter_mut()
            .for_each(|each| each.offerings.retain(|offering| offering.capacity_type == CapacityType::OnDemand));
    }
    assert_eq!(
        (&found.region, &found.zones, found.types.len()),
        (&expected.region, &expected.zones, expected.types.len())
    );
    assert_eq!(found.disk_price.to_string(), "0.008767");
    assert_eq!(ZONES.map(|zone| &found.zone_ids[zone]), ["use1-az3", "use1-az2", "use1-az1"]);
    found.types.iter().zip(&expected.types).for_each(|(found, expected)| assert_eq!(found, expected));
}

#[tokio::test]
async fn only_offered_and_bootable_types_have_offerings() {
    let account = start_account().await;
    account.update_faults(|faults| {
        faults.page_size = 2;
        faults.not_offered.push(Scope { types: "c6a.large".into(), ..Scope::zone(ZONES[1]) });
    });
    let amd64 = connect(&account, &[]).await.get_catalog();
    let on_demand = |zone| get_instance_price(&amd64, "c6a.large", zone, CapacityType::OnDemand);
    assert_eq!([0, 1, 2].map(on_demand), [Some("0.0765".into()), None, Some("0.0765".into())]);
    assert_eq!(get_instance_price(&amd64, "m7g.large", 0, CapacityType::OnDemand), None);
    assert_eq!(amd64.get("m1.small").unwrap().offerings, []);
    assert_eq!(amd64.get("m7g.large").unwrap().list_price.to_string(), "0.0816");

    let arm64 = connect(&account, &["nodeArchitecture=arm64"]).await.get_catalog();
    assert_eq!(get_instance_price(&arm64, "m7g.large", 0, CapacityType::OnDemand).unwrap(), "0.0816");
    assert_eq!(get_instance_price(&arm64, "a1.large", 0, CapacityType::OnDemand), None);
}

#[tokio::test]
async fn prices_come_from_the_account_and_fall_back_to_the_built_in_catalog() {
    let dollar = |spec| InstanceTypeSpec { usd_per_hour: Price::from_dollars(1), ..spec };
    let account = start_account_with(list_test_instance_types().into_iter().map(dollar).collect()).await;
    let live = connect(&account, &["aws.discounts.c6a=25"]).await.get_catalog();
    assert_eq!(get_instance_price(&live, "c6a.large", 0, CapacityType::OnDemand).unwrap(), "0.75");
    assert_eq!(get_instance_price(&live, "c5.metal", 0, CapacityType::OnDemand).unwrap(), "1");
    assert_eq!(
        [0, 1, 2].map(|zone| get_instance_price(&live, "c6a.large", zone, CapacityType::Spot).unwrap()),
        ["0.4", "0.45", "0.5"]
    );

    account.update_faults(|faults| {
        faults.failing_actions.insert("pricing:GetProducts", "AccessDeniedException");
        faults.failing_actions.insert("ec2:DescribeSpotPriceHistory", "UnauthorizedOperation");
    });
    let aws = connect(&account, &["spotPriceRatioEstimate=0.2", "aws.refreshPeriod=20ms"]).await;
    assert_eq!(get_instance_price(&aws.get_catalog(), "c6a.large", 0, CapacityType::OnDemand).unwrap(), "0.0765");
    assert_eq!(get_instance_price(&aws.get_catalog(), "c6a.large", 0, CapacityType::Spot).unwrap(), "0.0153");
    let advised = connect(&account, &["aws.useSpotAdvisor=true"]).await.get_catalog();
    assert_eq!(get_instance_price(&advised, "c6a.large", 0, CapacityType::Spot).unwrap(), "0.034425");

    account.update_faults(|faults| faults.failing_actions.clear());
    wait_until(async || {
        get_instance_price(&aws.get_catalog(), "c6a.large", 0, CapacityType::OnDemand).filter(|price| price == "1")
    })
    .await;
}

#[tokio::test]
async fn spot_limits_exclude_offerings_by_price_and_interruption_rate() {
    let account = start_account().await;
    let values = ["aws.useSpotAdvisor=true", "aws.maxSpotPriceRatio=0.45", "aws.maxSpotInterruptBucket=1"];
    let catalog = connect(&account, &values).await.get_catalog();
    assert_eq!(
        [0, 1, 2].map(|zone| get_instance_price(&catalog, "c6a.large", zone, CapacityType::Spot).is_some()),
        [true, true, false]
    );
    assert_eq!(get_instance_price(&catalog, "c6a.4xlarge", 0, CapacityType::Spot), None);
    assert!(get_instance_price(&catalog, "c6a.4xlarge", 0, CapacityType::OnDemand).is_some());
}

#[tokio::test]
async fn a_new_image_changes_the_revision_and_a_failed_refresh_changes_nothing() {
    let account = start_account().await;
    let aws = connect(&account, &["aws.refreshPeriod=20ms"]).await;
    let node = build_intent(1, &[]).node;
    let (catalog, revision) = (aws.get_catalog(), aws.get_revision(&node).unwrap());
    assert_eq!(connect(&account, &[]).await.get_revision(&node).unwrap(), revision);

    account.update_faults(|faults| {
        faults.image_release = 1;
        faults.failing_actions.insert("ec2:DescribeSubnets", "UnauthorizedOperation");
    });
    let failures = || account.list_calls("ec2:DescribeSubnets").iter().filter(|call| call.error.is_some()).count();
    wait_until(async || (failures() > 1).then_some(())).await;
    assert_eq!(aws.get_revision(&node).unwrap(), revision);

    account.update_faults(|faults| faults.failing_actions.clear());
    wait_until(async || (aws.get_revision(&node).unwrap() != revision).then_some(())).await;
    assert!(Arc::ptr_eq(&catalog, &aws.get_catalog()));
}

#[tokio::test]
async fn every_kind_of_node_joins_as_the_planner_expects() {
    let account = start_account().await;
    let kinds =
        [("c6a.large", Arch::Amd64, false), ("g4dn.xlarge", Arch::Amd64, true), ("m7g.large", Arch::Arm64, false)];
    for values in [
        &["aws.userData=#!/bin/sh"][..],
        &["aws.maxPods=110", "aws.diskSize=200Gi"],
        &["aws.reservedEnis=1"],
        &["aws.isBottlerocketImage=true", "aws.userData=[settings.ntp]"],
        &["aws.isBottlerocketImage=true", "aws.maxPods=20", "aws.diskSize=30Gi"],
    ] {
        let aws = connect(&account, &[values, &["nodeArchitecture=amd64+arm64"]].concat()).await;
        for (name, arch, gpu) in kinds {
            let mut intent = build_intent(1, &[name]);
            intent.node = NodeTemplate { arch, gpu, ..intent.node };
            launch_nodes(&aws, intent.clone()).await;
            let instance = account.list_instances().pop().unwrap();
            assert_eq!((instance.boot, instance.instance_type.as_str()), (BootOutcome::Healthy, name), "{values:?}");
            assert_eq!(instance.node.allocatable, aws.get_catalog().get(name).unwrap().allocatable, "{values:?}");
            assert_eq!(instance.node.taints, intent.node.taints);
            assert_eq!(instance.node.labels["berth.dev/mode"], "shared");
        }
    }
}

#[tokio::test]
async fn startup_taints_are_registered_beside_berths_own() {
    let account = start_account().await;
    let build_node_config =
        |kubelet: &str| format!("apiVersion: node.eks.aws/v1alpha1\nkind: NodeConfig\nspec:\n  kubelet: {kubelet}\n");
    let listed = build_node_config("{config: {registerWithTaints: [{key: cni, value: 'on', effect: NoExecute}]}}");
    let flag = build_node_config("{flags: ['--register-with-taints=cni=on:NoExecute']}");
    let table = "settings.kubernetes.node-taints.cni = ['on:NoExecute']".to_owned();
    let cases = [
        (false, true, String::new()),
        (true, true, String::new()),
        (false, true, listed.clone()),
        (false, false, listed),
        (false, false, flag),
        (true, false, table),
    ];
    for (is_bottlerocket_image, has_setting, user_data) in cases {
        let mut settings = build_settings(&account, &[]);
        (settings.aws.is_bottlerocket_image, settings.aws.user_data) = (is_bottlerocket_image, user_data.clone());
        let revision =
            try_connect(&account, settings.clone()).await.unwrap().get_revision(&build_intent(1, &[]).node).unwrap();
        let taint = Taint { key: "cni".into(), value: "on".into(), effect: berth_api::node::Effect::NoExecute };
        settings.startup_taints.extend(has_setting.then_some(taint));
        launch_nodes(&try_connect(&account, settings).await.unwrap(), build_intent(1, &["c6a.large"])).await;

        let instance = account.list_instances().pop().unwrap();
        let taints = Vec::from_iter(instance.node.taints.iter().map(ToString::to_string));
        assert_eq!(taints, ["berth.dev/starting:NoSchedule", "cni=on:NoExecute"], "{user_data}");
        assert_eq!(instance.tags["berth.dev/revision"], revision, "startupTaints must not make nodes drift");
    }
}

#[tokio::test]
async fn an_ipv6_cluster_gets_only_nitro_types() {
    let account = start_account().await;
    assert!(
        get_instance_price(&connect(&account, &[]).await.get_catalog(), "m4.large", 0, CapacityType::OnDemand)
            .is_some()
    );
    account.update_faults(|faults| faults.is_ipv6 = true);
    let aws = connect(&account, &[]).await;
    assert_eq!(aws.get_catalog().get("m4.large").unwrap().offerings, []);
    launch_nodes(&aws, build_intent(1, &["c6a.large"])).await;
    assert_eq!(account.list_instances()[0].boot, BootOutcome::Healthy);
}

#[tokio::test]
async fn bottlerocket_gets_the_dns_address_unless_the_user_names_one() {
    let account = start_account().await;
    let own_address = "aws.userData=settings.kubernetes.cluster-dns-ip = '169.254.20.10'";
    for (is_ipv6, value, expected) in [
        (false, "aws.userData=", "10.100.0.10"),
        (true, "aws.userData=", "fd00:10::a"),
        (false, own_address, "169.254.20.10"),
    ] {
        account.update_faults(|faults| faults.is_ipv6 = is_ipv6);
        launch_nodes(
            &connect(&account, &["aws.isBottlerocketImage=true", value]).await,
            build_intent(1, &["c6a.large"]),
        )
        .await;
        let document: toml::Table = account.list_instances().pop().unwrap().user_data.parse().unwrap();
        assert_eq!(document["settings"]["kubernetes"]["cluster-dns-ip"].as_str(), Some(expected));
    }
    let revisions = account.list_instances().into_iter().map(|instance| instance.tags["berth.dev/revision"].clone());
    let [ipv4, ipv6, custom] = &Vec::from_iter(revisions)[..] else { unreachable!() };
    assert!(ipv4 == ipv6 && ipv4 != custom, "only the user's address is a part of the revision");
}

#[tokio::test]
async fn a_pinned_image_needs_no_ssm() {
    let account = start_account().await;
    let pin = format!(
        "aws.amiIdGeneric={}",
        connect(&account, &[]).await.build_launch_request(build_intent(1, &[])).unwrap().image
    );
    let running = connect(&account, &[&pin, "aws.refreshPeriod=20ms"]).await;
    account.update_faults(|faults| _ = faults.failing_actions.insert("ssm:GetParameter", "AccessDeniedException"));
    let count_failures = || account.list_calls("ssm:GetParameter").iter().filter(|call| call.error.is_some()).count();
    wait_until(async || (count_failures() > 1).then_some(())).await;

    let list_offered = |aws: &Aws| {
        ["c6a.large", "g4dn.xlarge"]
            .map(|name| get_instance_price(&aws.get_catalog(), name, 0, CapacityType::OnDemand).is_some())
    };
    assert_eq!(list_offered(&running), [true, true]);
    assert_eq!(list_offered(&connect(&account, &[&pin]).await), [true, false]);
}

#[tokio::test]
async fn private_subnets_are_the_default() {
    let account = start_account().await;
    let [public, first, second] = [0, 1, 2].map(|index| account.list_subnets()[index].id.clone());
    let by_id = format!("aws.subnetIds={{{public}}}");
    for (values, subnet, zones) in
        [(&[][..], &first, 3), (&["aws.subnetTags.Name=*-2"], &second, 3), (&[&by_id], &public, 1)]
    {
        let aws = connect(&account, values).await;
        assert_eq!(
            (&aws.build_launch_request(build_intent(1, &["c6a.large"])).unwrap().subnet, aws.get_catalog().zones.len()),
            (subnet, zones)
        );
    }
}

#[tokio::test]
async fn a_missing_resource_fails_startup_and_names_the_setting() {
    let account = start_account().await;
    let arm_image = connect(&account, &["nodeArchitecture=arm64"]).await;
    let arm_node = NodeTemplate { arch: Arch::Arm64, ..build_intent(1, &[]).node };
    let arm_image = format!(
        "aws.amiIdGeneric={}",
        arm_image.build_launch_request(LaunchIntent { node: arm_node, ..build_intent(1, &[]) }).unwrap().image
    );
    for value in [
        "aws.clusterName=other",
        "aws.subnetIds={subnet-404}",
        "aws.subnetTags.Name=none",
        "aws.securityGroupIds={sg-404}",
        "aws.securityGroupTags.Name=none",
        "aws.amiIdGpu=ami-404",
        &arm_image,
        "aws.imageSsmQueryGeneric=/mine/%s",
        "aws.interruptionQueue=none",
        "aws.userData=echo",
    ] {
        let error = try_connect(&account, build_settings(&account, &[value])).await.err().unwrap().to_string();
        assert!(value.starts_with(error.split_once(": ").unwrap().0), "{value} gave: {error}");
    }
}
