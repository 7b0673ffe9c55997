//! Checks with third-party tools. They need `pip install "moto[server]" cfn-lint`.

use std::{net::TcpListener, process::Stdio};

use serde_json::json;
use tokio::process::Command;

use super::*;

#[tokio::test]
#[ignore = "needs cfn-lint"]
async fn the_cloudformation_template_passes_cfn_lint() {
    let output = Command::new("cfn-lint").arg(policy::TEMPLATE).output().await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
}

#[tokio::test]
#[ignore = "needs moto_server"]
async fn instances_are_launched_described_and_terminated_in_moto() {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string();
    let mut moto = Command::new("moto_server");
    moto.args(["-H", "127.0.0.1", "-p", &port]).stdout(Stdio::null()).stderr(Stdio::null()).kill_on_drop(true);
    let _moto = moto.spawn().unwrap();
    let url = format!("http://127.0.0.1:{port}");
    let config = build_sdk_config(&url);
    let ec2 = aws_sdk_ec2::Client::new(&config);

    let subnets = wait_until(async || ec2.describe_subnets().send().await.ok()?.subnets).await;
    let group = ec2.describe_security_groups().send().await.unwrap().security_groups.unwrap().remove(0);
    let images = ec2.describe_images().owners("amazon").send().await.unwrap().images.unwrap();
    let image = images.iter().find(|image| image.architecture().is_some_and(|arch| arch.as_str() == "x86_64")).unwrap();
    // moto echoes the VPC configuration, and the SDK cannot send the fields that EKS would add.
    let network = json!({
        "vpcId": subnets[0].vpc_id,
        "subnetIds": Vec::from_iter(subnets.iter().map(|subnet| &subnet.subnet_id)),
        "clusterSecurityGroupId": group.group_id,
    });
    let cluster = json!({ "name": "prod", "version": "1.34", "roleArn": "arn:aws:iam::123456789012:role/eks", "resourcesVpcConfig": network });
    let create = reqwest::Client::builder().no_proxy().build().unwrap().post(format!("{url}/clusters")).json(&cluster);
    let routing = "AWS4-HMAC-SHA256 Credential=test/20270101/us-east-1/eks/aws4_request";
    create.header("Authorization", routing).send().await.unwrap().error_for_status().unwrap();

    let mut settings = Settings::default();
    (settings.aws.cluster_name, settings.aws.ami_id_generic) = ("prod".into(), image.image_id.clone().unwrap());
    let aws = Aws::connect_with(&config, Arc::new(settings)).await.unwrap();
    let catalog = aws.get_catalog();
    for known in list_test_instance_types() {
        // moto's types are a copy of EC2's, so they also check how berth reads a type.
        let Some(found) = catalog.get(&known.instance_type) else { continue };
        let expected = berth_cloudprovider::catalog::InstanceType::new(&known, Vec::new(), &Settings::default());
        assert_eq!(
            (&found.allocatable, &found.gpu_model),
            (&expected.allocatable, &expected.gpu_model),
            "{}",
            found.name
        );
    }
    assert_eq!(
        catalog.get("c6a.large").unwrap().get_price(ZONES[0], CapacityType::OnDemand).unwrap().to_string(),
        "0.085267"
    );

    let specs = InstanceTypeSpec::built_in();
    for info in ec2.describe_instance_types().into_paginator().items().send().try_collect().await.unwrap() {
        let name = info.instance_type().unwrap().as_str();
        let expected = info.hypervisor().is_some_and(|hypervisor| hypervisor.as_str() == "xen");
        assert_eq!(berth_cloudprovider::catalog::is_xen(name), expected, "{name}");
        // Types with `max_pods` 10 have 4 interfaces of 3 addresses, which is inferred as 2 of 5.
        if let Some(spec) = specs.iter().find(|it| it.instance_type == name && it.max_pods != 10) {
            let expected = info.network_info().unwrap().ipv4_addresses_per_interface().unwrap();
            assert_eq!(spec.get_pods_per_eni() + 1, expected as u32, "{name}");
        }
    }
    assert_eq!(catalog.get("m1.small").unwrap().offerings, []);

    for capacity_type in [CapacityType::OnDemand, CapacityType::Spot] {
        let intent = LaunchIntent { capacity_type, ..build_intent(2, &["c6a.large"]) };
        let ids = get_instance_ids(&launch_nodes(&aws, intent.clone()).await);
        let listed = aws.list_instances().await.unwrap();
        assert_eq!((ids.len(), listed.len()), (2, 2));
        for instance in listed {
            assert!(ids.contains(&instance.id));
            assert_eq!(
                (instance.capacity_type, &instance.launch, &*instance.zone),
                (capacity_type, &intent.launch, ZONES[0])
            );
        }
        assert_eq!(aws.terminate_instances(&ids).await, []);
        assert_eq!(aws.list_instances().await.unwrap(), []);
    }
    aws.delete_unused_templates(&[]).await.unwrap();
}
