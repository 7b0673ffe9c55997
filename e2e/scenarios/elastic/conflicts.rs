//! Invalid manifests, and conflicts with other writers.

use anyhow::Context;

use super::*;
use crate::{harness::wait_until, recorders::wait_for_event};

/// Sets `pointer` to `value`, and returns the denial message. The webhook admits a manifest if the source lookup times
/// out, so this retries.
async fn wait_for_denial(cluster: &Scenario, mut workload: Value, pointer: &str, value: Value) -> String {
    *workload.pointer_mut(pointer).unwrap() = value;
    let denial = retry_until_ok("a denial", async || {
        let dry_run =
            cluster.kubectl_with_input(&["apply", "--dry-run=server", "-f", "-"], &workload.to_string()).await;
        dry_run.err().with_context(|| format!("{workload} was admitted"))
    });
    denial.await.unwrap().to_string()
}

pub async fn check_invalid_specs_are_denied(cluster: &Scenario) -> Result<()> {
    let mut spread = build_deployment(build_pod("invalid", "100m", "16Mi"), 0);
    spread["spec"]["template"]["spec"]["topologySpreadConstraints"] =
        json!([{"maxSkew": 1, "topologyKey": labels::ZONE, "whenUnsatisfiable": "DoNotSchedule"}]);
    cluster.apply(spread).await?;
    let term = json!({"matchExpressions": [{"key": labels::ZONE, "operator": "In", "values": [ZONES[0]]}]});
    let zone_affinity =
        json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}});
    let preference = json!({"weight": 5_000_000_000u64, "preference": term});
    let overflowing_affinity =
        json!({"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [preference]}});

    let cases = [
        ("/spec/elasticUnit/0", json!({"name": "a", "min": 3, "max": 2}), "spec.elasticUnit[0].min"),
        ("/spec/elasticUnit", json!([{"name": "a"}, {"name": "a"}]), "spec.elasticUnit[1].name"),
        ("/spec/elasticUnit/0", json!({"name": "a", "affinity": zone_affinity}), "spec.elasticUnit[0]: topologySpread"),
        ("/spec/sourceTarget/kind", json!("StatefulSet"), "spec.sourceTarget.kind"),
        // A stored number that berth cannot parse would break its watch of every workload.
        ("/spec/replicas", json!(5_000_000_000u64), "spec.replicas"),
        ("/spec/elasticUnit/0", json!({"name": "a", "affinity": overflowing_affinity}), "weight"),
        ("/spec/sourceTarget/max", json!(-1), "spec.sourceTarget.max"),
    ];
    for (pointer, value, field) in cases {
        let message = wait_for_denial(cluster, build_workload("invalid", 0, 1), pointer, value).await;
        assert!(message.contains(field), "{message}");
    }
    Ok(())
}

pub async fn check_blocked_workloads_write_nothing(cluster: &Scenario) -> Result<()> {
    let workload = build_workload("blocked", 3, 2);
    cluster.apply(&workload).await?;
    wait_for_condition(cluster, "blocked", "Accepted", "SourceMissing").await?;
    cluster.apply(build_list(&[&build_source("blocked-unit-extra", 0), &build_source("blocked", 1)])).await?;
    wait_for_condition(cluster, "blocked", "Accepted", "NameTaken").await?;
    cluster.apply(autoscaling::build_autoscaler("apps/v1", "Deployment", "blocked", 1)).await?;
    wait_for_condition(cluster, "blocked", "Accepted", "AutoscalerConflict").await?;
    cluster.kubectl(&["delete", "deployment/blocked-unit-extra"]).await?;
    assert_eq!(get_field(cluster, "deployment/blocked", ".spec.replicas").await?, "1");

    cluster.kubectl(&["delete", "hpa/blocked"]).await?;
    wait_for_split(cluster, "blocked", [2, 1]).await?;
    wait_for_event(cluster, "blocked", &["AutoscalerConflict"]).await?;
    let message = wait_for_denial(cluster, workload, "/spec/sourceTarget/name", json!("other")).await;
    assert!(message.contains("spec.sourceTarget.name"), "{message}");

    let mut competitor = build_workload("blocked", 9, 9);
    competitor["metadata"]["name"] = json!("a-competitor");
    cluster.apply(competitor).await?;
    let message = wait_for_condition(cluster, "a-competitor", "Accepted", "SourceClaimed").await?;
    assert!(message.ends_with("ElasticWorkload blocked"), "{message}");
    cluster.kubectl(&["delete", "ew/a-competitor"]).await?;
    assert_eq!(get_field(cluster, "deployment/blocked", ".spec.replicas").await?, "2");

    let mut invalid = build_workload("blocked", 3, 2);
    invalid["spec"]["elasticUnit"][0]["labels"] = json!({"tier": "not a label"});
    cluster.apply(invalid).await?;
    assert!(wait_for_condition(cluster, "blocked", "Accepted", "WriteRefused").await?.contains("not a label"));
    Ok(())
}

pub async fn check_edits_and_resets_are_reverted(cluster: &Scenario) -> Result<()> {
    let (mut source, clone) = (build_source("synced", 1), "deployment/synced-unit-extra");
    source["metadata"]["labels"] = json!({"team": "web", "app.kubernetes.io/managed-by": "Helm"});
    source["metadata"]["annotations"] = json!({"meta.helm.sh/release-name": "synced"});
    cluster.apply(build_list(&[&source, &build_workload("synced", 3, 2)])).await?;
    wait_for_split(cluster, "synced", [2, 1]).await?;
    let metadata = get_field(cluster, clone, ".metadata").await?;
    assert!(metadata.contains("team") && !metadata.to_lowercase().contains("helm"), "{metadata}");

    let wait_for_field = async |object: &str, path: &str, expected: &str| {
        wait_until(&format!("{path} of {object}"), async || Ok(get_field(cluster, object, path).await? == expected))
            .await
    };
    cluster.kubectl(&["set", "image", clone, "main=edited"]).await?;
    wait_for_field(clone, ".spec.template.spec.containers[0].image", "busybox").await?;
    cluster.kubectl(&["delete", clone]).await?;
    wait_for_field(clone, ".spec.replicas", "1").await?;

    for _ in 0..2 {
        cluster.kubectl_with_input(&["apply", "--field-manager=gitops", "-f", "-"], &source.to_string()).await?;
        wait_for_field("deployment/synced", ".spec.replicas", "2").await?;
    }
    let message = wait_for_condition(cluster, "synced", "Contested", "ReplicasReset").await?;
    assert!(message.starts_with("gitops keeps resetting"), "{message}");
    wait_for_split(cluster, "synced", [2, 1]).await
}
