//! The chart under real Helm. Its pods are scheduled and admitted for real, and run only as simulated ones.

mod cert_manager;
mod cutover;
mod hook;
mod uninstall;

use anyhow::Result;
use berth_api::labels;
use berth_e2e::{NAME, NAMESPACE, ZONES, kubelets::build_foreign_node};
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

use crate::harness::{BERTH, Scenario, get_example, get_label, get_node_name, wait_until};

#[tokio::test]
async fn the_chart_installs_upgrades_and_uninstalls() -> Result<()> {
    let cluster = Scenario::start(&[]).await?;
    let chart = cluster.chart().display().to_string();
    let upgrade = async |value: &str| {
        cluster.helm(&["upgrade", "-n", NAMESPACE, NAME, &chart, "--reuse-values", "--set", value]).await
    };
    cluster.apply(get_example("small-pods")?).await?;
    cluster.wait_until_running("app=small", 6).await?;
    let notes = cluster.helm(&["get", "notes", "-n", NAMESPACE, NAME]).await?;
    assert!(notes.contains("up to 100 dollars an hour"), "{notes}");

    for (invalid_value, expected) in [
        ("limits.hourlyCots=5", "hourlyCots"),
        ("dedicatedNodes=maybe", "dedicatedNodes"),
        ("aws.clusterName=", "aws.clusterName"),
        ("labels=luna", "key=value"),
    ] {
        let error = upgrade(invalid_value).await.unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }

    cluster.kubectl(&["label", "namespace", NAMESPACE, "pod-security.kubernetes.io/enforce=restricted"]).await?;
    for (name, zone) in [("own-1", ZONES[0]), ("own-2", ZONES[0]), ("own-3", ZONES[1])] {
        cluster.add_node(build_foreign_node(name, zone)).await?;
    }
    let previous_ca = cluster.fetch_webhook_ca().await?;
    cluster.kubectl(&["delete", "--wait=false", "-n", NAMESPACE, &format!("secret/{NAME}-tls")]).await?;
    wait_until("a new CA", async || Ok(cluster.fetch_webhook_ca().await? != previous_ca)).await?;
    cluster.wait_for_admission(|pod| !get_label(pod, labels::TENANCY).is_empty()).await?;
    let ca_certificates = cluster.fetch_webhook_ca().await?;
    upgrade("deployment.replicas=2").await?;
    let replicas = cluster.wait_until_running("app.kubernetes.io/name=berth", 2).await?;
    let (first, second) = (cluster.get_node_of(&replicas[0]).await?, cluster.get_node_of(&replicas[1]).await?);
    assert_ne!(get_label(&first, labels::ZONE), get_label(&second, labels::ZONE));
    assert!(replicas.iter().all(|pod| get_node_name(pod).unwrap().starts_with("own-")));
    check_container_arguments(&replicas[0], &cluster).await?;
    assert_eq!(cluster.fetch_webhook_ca().await?, ca_certificates, "an upgrade keeps the certificates");

    // Either way of opting in reaches the webhook, and any text is a value.
    cluster.install(&["labels=", r#"podAnnotations=example.com/placer=a "b" \\ c"#]).await?;
    cluster.start_berth().await?;

    // Its hook runs here as a simulated pod, which shows that it is scheduled, and cleans up after no webhook.
    cluster.servers().for_each(|server| server.kill());
    cluster.helm(&["uninstall", "-n", NAMESPACE, NAME]).await?;
    let resource_types =
        "mutatingwebhookconfigurations,validatingwebhookconfigurations,secrets,clusterroles,clusterrolebindings";
    assert_eq!(
        cluster.kubectl(&["get", "-A", resource_types, "-l=app.kubernetes.io/name=berth", "-o=name"]).await?,
        ""
    );
    cluster.kubectl(&["get", "crd/launches.berth.dev"]).await?;
    cluster.wait_until_running("app=small", 6).await?;

    // Only a dry run: stored, these would send the API server to a cluster IP.
    let plain = crate::manifests::get_manifest_directory().join("berth.yaml").display().to_string();
    let output_text = cluster.kubectl(&["apply", "--dry-run=server", "--warnings-as-errors", "-f", &plain]).await?;
    assert!(output_text.contains("deployment.apps/berth created"), "{output_text}");
    cert_manager::check_certificate_is_awaited_served_and_reloaded(&cluster).await
}

/// Splits the Deployment `name` into one replica of its own and one of a unit.
fn build_elastic_workload(name: &str) -> Value {
    let source = json!({"apiVersion": "apps/v1", "kind": "Deployment", "name": name, "max": 1});
    json!({
        "apiVersion": "autoscaling.alibabacloud.com/v1beta1", "kind": "ElasticWorkload", "metadata": {"name": name},
        "spec": {"replicas": 2, "sourceTarget": source, "elasticUnit": [{"name": "extra"}]},
    })
}

async fn get_finalizers(cluster: &Scenario, kind: &str) -> Result<String> {
    cluster.kubectl(&["get", "-A", kind, "-o=jsonpath={.items[*].metadata.finalizers[*]}"]).await
}

/// berth reads its settings only once it has understood its whole command line.
async fn check_container_arguments(pod: &Pod, cluster: &Scenario) -> Result<()> {
    let missing_directory = cluster.dir().join("absent").display().to_string();
    for container in &pod.spec.as_ref().unwrap().containers {
        let args = container.args.iter().flatten().map(|arg| arg.replace("/etc/berth", &missing_directory));
        let message = String::from_utf8(cluster.command(BERTH.as_ref()).args(args).output().await?.stderr)?;
        assert!(message.contains(&format!("cannot read {missing_directory}")), "{}: {message}", container.name);
    }
    Ok(())
}
