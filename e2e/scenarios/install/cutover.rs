//! berth is installed in a cluster that has another autoscaler, and takes over one namespace.

use anyhow::{Result, ensure};
use berth_api::labels;
use berth_e2e::{NAME, NAMESPACE, Port, ZONES, kubelets::build_foreign_node};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{
    build_elastic_workload, get_finalizers,
    hook::{UNSCHEDULABLE_HOOKS, run_helm_with_hook},
};
use crate::{
    admission::build_conflicting_pod,
    harness::{
        Scenario, build_deployment, build_options, build_pod, get_label, get_node_name, get_phase, retry_until_ok,
    },
    recorders::CountRangeRecorder,
};

/// Nothing listens on `port`, so this webhook mutates no pod.
fn build_conflicting_webhook(port: &Port, namespace_selector: Value) -> Value {
    json!({
        "apiVersion": "admissionregistration.k8s.io/v1", "kind": "MutatingWebhookConfiguration",
        "metadata": {"name": "elotl-luna"},
        "webhooks": [{
            "name": "pods.example.com", "admissionReviewVersions": ["v1"], "sideEffects": "None",
            "failurePolicy": "Ignore", "timeoutSeconds": 1, "clientConfig": {"url": format!("https://{port}")},
            "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]}],
            "namespaceSelector": namespace_selector,
        }],
    })
}

fn set_legacy_namespace(mut object: Value) -> Value {
    object["metadata"]["namespace"] = json!("legacy");
    object
}

#[tokio::test]
async fn the_check_stops_a_harmful_install_and_one_namespace_moves_to_berths_nodes() -> Result<()> {
    let (cluster, port) =
        (Scenario::start_without_berth(build_options(&[UNSCHEDULABLE_HOOKS])).await?, Port::reserve()?);
    let (chart, values) = (cluster.chart().display().to_string(), cluster.dir().join("values.yaml"));
    std::fs::write(&values, cluster.helm(&["get", "values", "-n", NAMESPACE, NAME, "-o=yaml"]).await?)?;
    cluster.helm(&["uninstall", "--no-hooks", "-n", NAMESPACE, NAME]).await?;
    let install = ["upgrade", "--install", NAME, &chart, "--values", values.to_str().unwrap()];

    cluster.add_node(build_foreign_node("old", ZONES[0])).await?;
    cluster.kubectl(&["create", "namespace", "legacy"]).await?;
    cluster.apply(build_deployment(build_pod("web", "500m", "256Mi"), 3)).await?;
    cluster.apply(set_legacy_namespace(build_deployment(build_conflicting_pod("torn"), 1))).await?;
    cluster.wait_until_running("app in (web, torn)", 4).await?;
    cluster.apply(build_conflicting_webhook(&port, json!({}))).await?;

    let (installed, output_text) = run_helm_with_hook(&cluster, &install).await?;
    assert!(!installed && output_text.contains("Deployment legacy/torn") && !output_text.contains("default/web"));
    assert!(output_text.contains("MutatingWebhookConfiguration elotl-luna, in default"));
    cluster.kubectl(&["get", "mutatingwebhookconfiguration", NAME]).await.unwrap_err();

    // To Helm this is an upgrade of the failed release, which is checked all the same.
    cluster.apply(build_conflicting_webhook(&port, json!({"matchLabels": {labels::NAMESPACE_NAME: "legacy"}}))).await?;
    let scoped_install = [&install[..], &["--set=namespaces={default}"]].concat();
    let (installed, output_text) = run_helm_with_hook(&cluster, &scoped_install).await?;
    assert!(installed && output_text.lines().all(|line| line.starts_with("ok ")));
    // This upgrade would wait for the hook if the check ran.
    cluster.helm(&[&scoped_install[..], &["-n", NAMESPACE, "--set=limits.nodes=9", "--timeout=30s"]].concat()).await?;

    cluster.install(&["namespaces=default"]).await?;
    cluster.start_berth().await?;
    cluster.apply(set_legacy_namespace(build_pod("large", "12", "1Gi"))).await?;
    cluster.apply(set_legacy_namespace(build_elastic_workload("torn"))).await?;
    check_webhook_matches_registration(&cluster).await?;

    let is_running = |pod: &Pod| get_phase(pod) == "Running" && pod.metadata.deletion_timestamp.is_none();
    let running = CountRangeRecorder::start(&cluster, "app=web", is_running).await?;
    cluster.kubectl(&["rollout", "restart", "deployment/web"]).await?;
    cluster.kubectl(&["rollout", "status", "deployment/web", "--timeout=3m"]).await?;
    for pod in cluster.wait_until_running("app=web", 3).await? {
        assert_eq!(get_label(&cluster.get_node_of(&pod).await?, labels::TENANCY), "shared");
    }
    assert!(running.get_min() >= 3);

    // The scaler did not modify the other namespace or the other node.
    assert!(
        cluster.list_launched_nodes().await?.iter().all(|node| node.count_pods("web") > 0),
        "a node was launched for another pod"
    );
    assert_eq!(get_node_name(&cluster.list_pods("app=large").await?[0]), None);
    let old = cluster.get_node_of(&cluster.wait_until_running("app=torn", 1).await?[0]).await?;
    assert!(old.name_any() == "old" && old.finalizers().is_empty() && old.spec.unwrap_or_default().taints.is_none());
    assert_eq!(get_finalizers(&cluster, "elasticworkloads").await?, "");
    Ok(())
}

async fn check_webhook_matches_registration(cluster: &Scenario) -> Result<()> {
    let get_ignored_count =
        async || cluster.webhook().sum_metric(r#"berth_admissions_total{hook="validate",result="ignored""#).await;
    let assert_not_mutated = async || {
        for object in [build_conflicting_pod("plain"), build_deployment(build_conflicting_pod("template"), 1)] {
            let dry_run = ["create", "--dry-run=server", "-o=json", "-f", "-"];
            let admitted =
                cluster.kubectl_with_input(&dry_run, &set_legacy_namespace(object).to_string()).await.unwrap();
            assert!(!admitted.contains("berth.dev/"), "{admitted}");
        }
    };
    assert_not_mutated().await;
    assert_eq!(get_ignored_count().await?, 0.0, "the API server called berth");

    let everywhere =
        ["pods.berth.dev", "workloads.berth.dev"].map(|name| json!({"name": name, "namespaceSelector": null}));
    let patch = json!({"webhooks": everywhere}).to_string();
    cluster.kubectl(&["patch", "validatingwebhookconfiguration", NAME, "-p", &patch]).await?;
    retry_until_ok("the webhook itself to ignore both", async || {
        assert_not_mutated().await;
        ensure!(get_ignored_count().await? >= 2.0, "it has not been called");
        Ok(())
    })
    .await
}
