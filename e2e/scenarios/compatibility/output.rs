//! What the binary prints and writes: JSON fields, group hashes, metrics, tags, Events, the Secret and the report.

use std::{collections::BTreeSet, path::Path};

use anyhow::{Result, ensure};
use berth_certs::CertifiedKeyPair;
use berth_e2e::{Fleet, Server, ZONES, kubelets::build_foreign_node, manifests::apply_merge_patch};
use jiff::Timestamp;
use serde_json::{Value, json};
use tokio::process::Command;

use crate::harness::{
    BERTH, SandboxPermit, Scenario, build_deployment, build_options, build_pod, get_example, retry_until_ok,
};

/// Adds the path of every field in `value`, such as `.nodes[].name`.
fn collect_paths(value: &Value, path: String, paths: &mut BTreeSet<String>) {
    for (name, field) in value.as_object().into_iter().flatten() {
        collect_paths(field, format!("{path}.{name}"), paths);
    }
    for item in value.as_array().into_iter().flatten() {
        collect_paths(item, format!("{path}[]"), paths);
    }
    paths.insert(path);
}

/// Fails unless `outputs` together have every field that `fields.txt` lists for `command`.
fn check_fields(command: &str, outputs: &[Value]) -> Result<()> {
    let mut paths = BTreeSet::new();
    outputs.iter().for_each(|output| collect_paths(output, format!("{command} "), &mut paths));
    let expected = include_str!("fixtures/fields.txt").lines().filter(|line| line.split(' ').next() == Some(command));
    ensure!(expected.clone().count() > 0, "fields.txt lists nothing for {command}");
    let missing = Vec::from_iter(expected.filter(|path| !paths.contains(*path)));
    ensure!(missing.is_empty(), "{missing:?} are missing from {}", json!(outputs));
    Ok(())
}

/// Waits until `servers` export each series in `expected`, with any further labels.
async fn wait_for_series(servers: &[&Server], expected: &str) -> Result<()> {
    retry_until_ok("the released metrics", async || {
        let text = futures::future::try_join_all(servers.iter().map(|server| server.metrics())).await?.concat();
        let split_series = |series: &str| -> BTreeSet<String> {
            series.split(['{', ',', '}', ' ']).filter(|part| !part.is_empty()).map(str::to_owned).collect()
        };
        let exported = Vec::from_iter(text.lines().filter(|line| !line.starts_with('#')).map(split_series));
        let is_missing = |series: &&str| !exported.iter().any(|parts| parts.is_superset(&split_series(series)));
        let missing = Vec::from_iter(expected.split_whitespace().filter(is_missing));
        ensure!(missing.is_empty(), "{missing:?} are missing");
        Ok(())
    })
    .await
}

/// Ignores the exit code, which is 1 while a pod is unplaced.
async fn read_json(command: &mut Command) -> Result<Value> {
    let output = command.args(["-o", "json"]).output().await?;
    ensure!(!output.stdout.is_empty(), "{}", String::from_utf8_lossy(&output.stderr));
    Ok(serde_json::from_slice(&output.stdout)?)
}

async fn run_berth(cluster: &Scenario, args: &[&str]) -> Result<Value> {
    read_json(cluster.command(BERTH.as_ref()).args(args).arg("--kubeconfig").arg(cluster.kubeconfig())).await
}

async fn get_data(cluster: &Scenario, object: &str) -> Result<Value> {
    Ok(serde_json::from_str(&cluster.kubectl(&["get", object, "-n=berth-system", "-o=jsonpath={.data}"]).await?)?)
}

#[tokio::test]
async fn plan_keeps_its_fields_and_group_hashes() -> Result<()> {
    let input = Path::new(env!("CARGO_MANIFEST_DIR")).join("../e2e/scenarios/compatibility/fixtures/plan.yaml");
    let plan = read_json(Command::new(BERTH).args(["plan", "-f"]).arg(input)).await?;
    for (workload, expected_group) in [
        ("large", "82f089cec273"),
        ("gpu", "1a12819f2dc6"),
        ("large-spot", "7c738bed4f13"),
        ("every-annotation", "e670d82c5704"),
    ] {
        let node = plan["nodes"].as_array().unwrap().iter().find(|node| node["pods"][0]["workload"] == workload);
        assert_eq!(node.unwrap()["group"], expected_group, "{workload}");
    }
    check_fields("plan", &[plan])
}

#[tokio::test]
async fn a_cluster_keeps_its_secret_metrics_tags_and_json_fields() -> Result<()> {
    let cluster = Scenario::start_without_berth(build_options(&["limits.hourlyCost=1"])).await?;
    let ca = CertifiedKeyPair::generate_ca(Timestamp::now())?;
    let serving = ca.issue_serving_certificate("berth.berth-system.svc", Timestamp::now())?;
    let patch = json!({"stringData": {
        "ca.crt": ca.certificate_pem(), "ca.key": ca.key_pem(),
        "tls.crt": serving.certificate_pem(), "tls.key": serving.key_pem(),
    }});
    let args = ["patch", "secret/berth-tls", "-n=berth-system", "--patch-file=/dev/stdin"];
    cluster.kubectl_with_input(&args, &patch.to_string()).await?;
    let secret = get_data(&cluster, "secret/berth-tls").await?;
    cluster.start_berth().await?;
    assert!(get_data(&cluster, "secret/berth-tls").await? == secret, "the Secret was replaced");
    assert_eq!(cluster.fetch_webhook_ca().await?, ca.certificate_pem().as_bytes());
    assert!(get_data(&cluster, "configmap/berth").await?["values.yaml"].is_string());

    // The failure keeps a Launch in the output of `status`.
    cluster.aws().update_faults(|faults| faults.fleet_errors.push_back("InsufficientInstanceCapacity"));
    cluster.apply(get_example("elastic-workload")?).await?;
    let running = cluster.wait_until_running("app=shop", 6).await?.remove(0);
    cluster.apply(build_pod("over-limit", "90", "1Gi")).await?;
    cluster.apply(build_pod("too-large", "900", "1Gi")).await?;
    wait_for_series(&[cluster.webhook(), cluster.scaler()], include_str!("fixtures/metrics.txt")).await?;

    let tags = cluster.list_launched_nodes().await?.remove(0).instance.tags;
    assert_eq!([&tags["berth.dev/cluster"], &tags["kubernetes.io/cluster/sandbox"]], ["sandbox", "owned"]);
    assert!(["Name", "berth.dev/launch", "berth.dev/revision"].iter().all(|key| tags.contains_key(*key)), "{tags:?}");

    retry_until_ok("the fields of status and explain", async || {
        check_fields("status", &[run_berth(&cluster, &["status"]).await?])?;
        let pod = run_berth(&cluster, &["explain", "pod", running.metadata.name.as_ref().unwrap()]).await?;
        let node = run_berth(&cluster, &["explain", "node", pod["node"]["name"].as_str().unwrap()]).await?;
        check_fields("explain", &[pod, node])
    })
    .await
}

#[tokio::test]
async fn shadow_mode_keeps_its_report_and_metrics() -> Result<()> {
    let cluster = Scenario::start(&["shadow.enabled=true", "shadow.period=1s"]).await?;
    for (name, is_opted_in) in [("compared", "true"), ("excluded", "false")] {
        let labels = json!({"node.kubernetes.io/instance-type": "m5.2xlarge"});
        cluster
            .add_node(apply_merge_patch(build_foreign_node(name, ZONES[0]), json!({"metadata": {"labels": labels}})))
            .await?;
        let changes = json!({"metadata": {"labels": {"elotl-luna": is_opted_in}}, "spec": {"nodeName": name}});
        cluster.apply(build_deployment(apply_merge_patch(build_pod(name, "500m", "512Mi"), changes), 2)).await?;
    }
    retry_until_ok("the fields of the report", async || {
        let data = get_data(&cluster, "configmap/berth-shadow").await?;
        ensure!(data["summary"].is_string() && data["changed"].is_string(), "{data}");
        check_fields("comparison", &[serde_json::from_str(data["report.json"].as_str().unwrap_or_default())?])?;
        check_fields("comparison", &[run_berth(&cluster, &["plan", "--cluster"]).await?])
    })
    .await?;
    let series = r#"berth_shadow_nodes{side="present"} berth_shadow_hourly_cost_dollars{side="planned"}
        berth_shadow_left_out_nodes{cause="not-opted-in"}"#;
    wait_for_series(&[cluster.scaler()], series).await
}

#[tokio::test]
async fn a_hub_keeps_its_event_reasons_metrics_and_json_fields() -> Result<()> {
    let _permit = SandboxPermit::acquire().await?;
    let hub = Fleet::start(build_options(&[]), 1, &[]).await?;
    hub.start_controller().await?;
    for name in ["first", "second"] {
        let selectors = json!({"labelSelectors": [{"matchLabels": {"fleet": "true"}}]});
        let spec = json!({"namespaceSelector": {}, "resourceSelectors": selectors});
        let kind = json!({"apiVersion": "policy.elotl.co/v1alpha1", "kind": "SchedulePolicy"});
        hub.apply(apply_merge_patch(kind, json!({"metadata": {"name": name}, "spec": spec}))).await?;
    }
    let conflicting = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "conflicting"}});
    hub.members()[0].apply(&conflicting).await?;
    for object in [conflicting, build_deployment(build_pod("too-large", "900", "1Gi"), 1)] {
        hub.apply(apply_merge_patch(object, json!({"metadata": {"labels": {"fleet": "true"}}}))).await?;
    }
    retry_until_ok("the released Event reasons", async || {
        let reasons = hub.kubectl(&["get", "events", "-A", "-o=jsonpath={.items[*].reason}"]).await?;
        let expected =
            "SchedulePolicyMatched AddedToScheduleGroup Scheduled FailedScheduling FailedDelivery NeedsAttention";
        ensure!(expected.split(' ').all(|expected| reasons.split(' ').any(|reason| reason == expected)), "{reasons}");
        Ok(())
    })
    .await?;
    let series = r#"berth_fleet_leader berth_fleet_reservations berth_fleet_moves_total
        berth_fleet_pass_duration_seconds_count berth_fleet_groups{state="Placed"}
        berth_fleet_clusters{state="ready"} berth_fleet_clusters{state="out_of_contact"}
        berth_fleet_tasks_total{task="group",outcome="done"} berth_fleet_tasks_total{task="deliver",outcome="failed"}"#;
    wait_for_series(&[hub.controller()], series).await?;
    let status = read_json(Command::new(BERTH).args(["fleet", "status", "--kubeconfig"]).arg(hub.kubeconfig())).await?;
    check_fields("fleet-status", &[status])
}
