use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use berth_api::labels;
use berth_e2e::{NAME, NAMESPACE, ZONES, kubelets::build_foreign_node};
use serde_json::{Value, json};

use super::{Viewer, assert_contains_all};
use crate::{
    harness::{Scenario, build_deployment, build_pod, get_example, get_node_name, retry_until_ok},
    recorders::record_writes,
};

/// Waits until the report covers `pods` pods and `pending` pending pods.
async fn wait_for_report(cluster: &Scenario, pods: usize, pending: usize) -> Result<Value> {
    let get = ["get", "configmap", &format!("{NAME}-shadow"), "-n", NAMESPACE, r"-o=jsonpath={.data.report\.json}"];
    retry_until_ok("the report", async || {
        let report: Value = serde_json::from_str(&cluster.kubectl(&get).await?)?;
        ensure!(report["pods"] == pods && report["pendingPods"] == pending, "{report}");
        Ok(report)
    })
    .await
}

/// Pods that have not opted in, on a node of another autoscaler's.
async fn add_foreign_node_with_pods(
    cluster: &Scenario,
    app: &str,
    capacity_type: &str,
    replicas: usize,
    selector: Value,
) -> Result<()> {
    let mut node = build_foreign_node(app, ZONES[0]);
    let labels = &mut node["metadata"]["labels"];
    labels[labels::INSTANCE_TYPE] = "m5.2xlarge".into();
    (labels["karpenter.sh/capacity-type"], labels["karpenter.sh/nodepool"]) = (capacity_type.into(), app.into());
    cluster.add_node(node).await?;
    let mut pod = build_pod(app, "500m", "512Mi");
    (pod["metadata"]["labels"], pod["spec"]["nodeName"]) = (json!({"app": app}), app.into());
    pod["spec"]["nodeSelector"] = selector;
    cluster.apply(build_deployment(pod, replicas)).await?;
    cluster.wait_until_running(&format!("app={app}"), replicas).await.map(drop)
}

#[tokio::test]
async fn shadow_mode_writes_only_its_lease_and_report_and_plan_agrees() -> Result<()> {
    let cluster = Scenario::start(&["shadow.enabled=true", "shadow.allPods=true", "shadow.period=1s"]).await?;
    let viewer = Viewer::new(&cluster).await?;
    add_foreign_node_with_pods(&cluster, "web", "on-demand", 3, Value::Null).await?;
    add_foreign_node_with_pods(&cluster, "batch", "spot", 2, Value::Null).await?;
    add_foreign_node_with_pods(&cluster, "db", "on-demand", 1, json!({"karpenter.sh/nodepool": "db"})).await?;
    wait_for_report(&cluster, 5, 0).await?;

    // Shadow mode ignores objects that berth would deny, mutate, launch nodes for or split.
    cluster.kubectl_with_input(&["apply", "--dry-run=server", "-f", "-"], get_example("rejected")?).await?;
    cluster.apply(build_pod("waiting", "20", "1Gi")).await?;
    let elastic = json!({
        "apiVersion": "autoscaling.alibabacloud.com/v1beta1", "kind": "ElasticWorkload", "metadata": {"name": "web"},
        "spec": {
            "sourceTarget": {"apiVersion": "apps/v1", "kind": "Deployment", "name": "web", "max": 1},
            "replicas": 3, "elasticUnit": [{"name": "more"}],
        },
    });
    cluster.apply(elastic).await?;
    let report = wait_for_report(&cluster, 5, 1).await?;
    assert_eq!(record_writes(&cluster, 2).await?, [], "a report that has not changed was written again");
    let waiting = cluster.list_pods("app=waiting").await?.remove(0);
    assert_eq!((get_node_name(&waiting), waiting.metadata.labels.as_ref().unwrap().len()), (None, 2));

    // By the catalog, m5.2xlarge costs $0.384 and c6a.large $0.0765 on demand. A disk costs $0.008767.
    let list_node_counts = |side: &str| {
        let list_node_counts = report[side]["types"].as_array().unwrap().iter();
        list_node_counts
            .map(|entry| (entry["market"].as_str().unwrap(), entry["nodes"].as_u64().unwrap()))
            .collect::<Vec<_>>()
    };
    assert_eq!(
        [list_node_counts("present"), list_node_counts("planned")],
        [[("on-demand", 1), ("spot", 1)]; 2],
        "{report:#}"
    );
    let on_demand = ["present", "planned"].map(|side| report[side]["types"][0]["hourlyCost"].as_f64().unwrap());
    assert_eq!(on_demand, [0.392767, 0.085267]);
    assert_contains_all(&report["leftOut"], &["unplaced", "default/db: its nodeSelector names karpenter.sh/nodepool"]);
    for side in ["present", "planned"] {
        let cost = cluster.scaler().sum_metric(&format!(r#"berth_shadow_hourly_cost_dollars{{side="{side}""#)).await?;
        assert_eq!(report[side]["hourlyCost"], cost);
    }

    assert_eq!(viewer.run_json(&["plan", "--cluster", "--aws-prices"]).await?, report);
    let summary =
        cluster.kubectl(&["get", "cm", "berth-shadow", "-n", NAMESPACE, "-o=jsonpath={.data.summary}"]).await?;
    assert_contains_all(
        viewer.run_text(&["plan", "--cluster", "--aws-prices"]).await?,
        &[&summary, "would replace 2 nodes by 2"],
    );
    assert_contains_all(viewer.run_text(&["status"]).await?, &["berth is in shadow mode"]);

    let writes: BTreeSet<_> =
        cluster.list_writes()?.into_iter().map(|it| format!("{} {}", it.action, it.name)).collect();
    assert_eq!(Vec::from_iter(writes), ["create leases berth", "patch configmaps berth-shadow", "update leases berth"]);
    assert_eq!(cluster.list_forbidden_requests()?, BTreeSet::new());
    for action in ["ec2:CreateFleet", "ec2:CreateLaunchTemplate", "ec2:TerminateInstances", "sqs:ReceiveMessage"] {
        assert_eq!(cluster.aws().list_calls(action).len(), 0, "{action}");
    }

    // RBAC permits no other writes.
    let kinds = "mutatingwebhookconfigurations,validatingwebhookconfigurations";
    assert_eq!(cluster.kubectl(&["get", kinds, "-o=name"]).await?, "");
    let roles = cluster.kubectl(&["get", "clusterrole,role", NAME, "-n", NAMESPACE, "-o=json"]).await?;
    let roles: Value = serde_json::from_str(&roles)?;
    let rules = roles["items"].as_array().unwrap().iter().flat_map(|role| role["rules"].as_array().unwrap());
    let is_read_verb = |verb: &Value| ["get", "list", "watch"].iter().any(|read| verb == read);
    let write_rules = rules.filter(|rule| !rule["verbs"].as_array().unwrap().iter().all(is_read_verb));
    let writable: BTreeSet<_> =
        write_rules.map(|rule| format!("{} {}", rule["resources"][0], rule["resourceNames"])).collect();
    assert_eq!(
        Vec::from_iter(writable),
        [r#""configmaps" ["berth-shadow"]"#, r#""leases" ["berth"]"#, r#""leases" null"#]
    );

    // Before berth is installed, the cluster knows no Launch, and the settings are the defaults.
    cluster.scaler().kill();
    cluster.helm(&["uninstall", NAME, "--namespace", NAMESPACE, "--no-hooks"]).await?;
    cluster.kubectl(&["delete", "crd", "launches.berth.dev"]).await?;
    assert_contains_all(
        viewer.run_text(&["plan", "--cluster"]).await?,
        &["could replace no node", "default/web has not", "--all"],
    );
    let offline = viewer.run_json(&["plan", "--cluster", "--all"]).await?;
    assert_eq!(offline["planned"]["types"][0], report["planned"]["types"][0]);
    assert_eq!(offline["leftOut"], report["leftOut"]);
    Ok(())
}
