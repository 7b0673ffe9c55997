//! `berth doctor` as a user runs it.

use anyhow::Result;
use berth_cloudprovider::catalog::InstanceTypeSpec;
use berth_e2e::{
    aws::{AccountConfig, SimulatedAws},
    kubelets::build_foreign_node,
    manifests::apply_merge_patch,
};
use serde_json::json;
use tokio::process::Command;

use crate::harness::{BERTH, Scenario, build_deployment, build_options, build_pod};

#[tokio::test]
async fn the_doctor_sets_its_exit_code_and_prints_the_fix() -> Result<()> {
    let aws = SimulatedAws::start(AccountConfig {
        cluster_name: "prod".into(),
        cluster_endpoint: "https://127.0.0.1".into(),
        cluster_ca: String::new(),
        instance_types: InstanceTypeSpec::built_in()
            .into_iter()
            .filter(|spec| spec.instance_type == "m6i.large")
            .collect(),
        zones: vec!["us-east-1a".into()],
    })
    .await?;
    let dir = tempfile::tempdir()?;
    let kubeconfig = dir.path().join("kubeconfig");
    let run_doctor = async |settings: &[String]| {
        let mut command = Command::new(BERTH);
        command.env_clear().envs(aws.get_environment()).env("KUBECONFIG", &kubeconfig).arg("doctor");
        let output = command.args(settings.iter().flat_map(|setting| ["--set", setting])).output().await.unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        println!("{text}");
        (output.status.code(), text)
    };

    let (status, text) = run_doctor(&aws.get_settings()).await;
    let (account, cluster) = text.split_once("warning  kubernetes").unwrap();
    assert!(status == Some(0) && account.lines().all(|line| line.starts_with("ok ")));
    assert!(cluster.contains("no kubeconfig"));

    aws.update_faults(|faults| faults.no_access_entry = true);
    let (status, text) = run_doctor(&aws.get_settings()).await;
    assert!(
        status == Some(1)
            && text.contains("FAILED   access entry")
            && text.contains("fix: aws eks create-access-entry")
    );

    let (status, text) = run_doctor(&[]).await;
    assert!(status == Some(2) && text.contains("aws.clusterName"));

    std::fs::write(&kubeconfig, "users:\n- name: me\n  user:\n    token: hunter2\n   oops: [\n")?;
    let (status, text) = run_doctor(&aws.get_settings()).await;
    assert!(status == Some(2) && text.contains("no valid kubeconfig") && text.contains("line 5"));
    assert!(!text.contains("hunter2"));
    Ok(())
}

#[tokio::test]
async fn the_doctor_reads_the_mode_of_the_vpc_cni() -> Result<()> {
    let cluster = Scenario::start_without_berth(build_options(&[])).await?;
    let variable = json!({"name": "AWS_VPC_K8S_CNI_CUSTOM_NETWORK_CFG", "value": "true"});
    let (labels, container) = (json!({"app": "aws-node"}), json!({"name": "main", "image": "cni", "env": [variable]}));
    let daemon_set = json!({
        "apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": {"name": "aws-node", "namespace": "kube-system"},
        "spec": {
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": {"containers": [container]}},
        },
    });
    cluster.apply(daemon_set).await?;
    for (count, expected) in [(0, "fix: set aws.reservedEnis=1"), (1, "ok       pod slots")] {
        let mut command = Command::new(BERTH);
        command.env_clear().args(["doctor", "--only=cluster", "--kubeconfig"]).arg(cluster.kubeconfig());
        let text = String::from_utf8(command.arg(format!("--set=aws.reservedEnis={count}")).output().await?.stdout)?;
        assert!(text.contains(expected), "{text}");
    }
    Ok(())
}

#[tokio::test]
async fn the_doctor_fails_while_coredns_has_no_ready_replica() -> Result<()> {
    let cluster = Scenario::start_without_berth(build_options(&[])).await?;
    let run_doctor =
        async || cluster.command(BERTH.as_ref()).args(["doctor", "--set=aws.clusterName=sandbox"]).output().await;
    let namespace = json!({"metadata": {"namespace": "kube-system"}});
    cluster.apply(apply_merge_patch(build_deployment(build_pod("coredns", "100m", "70Mi"), 1), namespace)).await?;
    let output = run_doctor().await?;
    assert!(output.status.code() == Some(1) && String::from_utf8(output.stdout)?.contains("FAILED   coredns"));

    cluster.add_node(build_foreign_node("system", "us-east-1a")).await?;
    cluster.kubectl(&["rollout", "status", "--namespace=kube-system", "--timeout=2m", "deployment/coredns"]).await?;
    let output = run_doctor().await?;
    assert!(output.status.success() && String::from_utf8(output.stdout)?.contains("ok       coredns"));
    Ok(())
}
