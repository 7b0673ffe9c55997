//! Invalid input gets a clear error, and does not affect other pods.

use anyhow::{Result, ensure};
use serde_json::json;

use crate::harness::{BERTH, Scenario, build_pod, get_phase, retry_until_ok};

#[tokio::test]
async fn invalid_reviews_annotations_and_settings_do_not_affect_other_pods() -> Result<()> {
    let cluster = Scenario::start(&[]).await?;
    check_invalid_reviews(&cluster).await?;
    check_invalid_settings(&cluster).await?;

    let key = "node.elotl.co/instance-max-cost";
    let mut malformed = build_pod("malformed", "4", "1Gi");
    malformed["metadata"]["annotations"] = json!({key: "cheap"});
    let output_text = cluster.apply(malformed).await?;
    assert!(output_text.lines().any(|line| line.starts_with("Warning:") && line.contains(key)), "{output_text}");
    retry_until_ok("an Event that names the annotation", async || {
        let events = cluster.list_events("malformed").await?;
        ensure!(events.iter().any(|event| event.contains(key)), "{events:?}");
        Ok(())
    })
    .await?;

    cluster.apply(build_pod("sound", "100m", "64Mi")).await?;
    cluster.wait_until_running("app=sound", 1).await?;
    assert_eq!(get_phase(&cluster.list_pods("app=malformed").await?[0]), "Pending");
    assert_eq!(cluster.aws().list_instances().len(), 1);
    cluster.servers().try_for_each(|server| server.check())
}

async fn check_invalid_reviews(cluster: &Scenario) -> Result<()> {
    let ca_certificates = reqwest::Certificate::from_pem_bundle(&cluster.fetch_webhook_ca().await?)?;
    let client = reqwest::Client::builder().no_proxy().tls_certs_only(ca_certificates).http1_only();
    let client = client.pool_max_idle_per_host(0).build()?;
    let oversized = json!({"padding": "x".repeat(8 << 20)}).to_string();
    for route in ["mutate", "validate"] {
        for (body, expected) in [("", 400), ("{\"request\":", 400), ("[]", 400), ("{}", 400), (&oversized, 413)] {
            let url = format!("{}/{route}", cluster.replicas()[0].webhook_url());
            let response = client.post(url).header("content-type", "application/json").body(body.to_owned()).send();
            assert_eq!(response.await?.status(), expected, "{route}: {body:.20}");
        }
    }
    Ok(())
}

async fn check_invalid_settings(cluster: &Scenario) -> Result<()> {
    for subcommand in ["webhook", "scaler"] {
        for invalid_setting in
            ["binSelectPodCpuThreshold=much", "scaleDown.nodeUnneededDuration=soon", "limits.hourlyCots=5"]
        {
            let mut berth = cluster.command(BERTH.as_ref());
            berth.args([subcommand, "--namespace=none", "--metrics-listen=127.0.0.1:0", "--set", invalid_setting]);
            let output = berth.arg("--socket").arg(cluster.dir().join("unused.sock")).output().await?;
            let message = String::from_utf8(output.stderr)?;
            assert_eq!(output.status.code(), Some(2), "{message}");
            assert!(message.contains(invalid_setting.split_once('=').unwrap().0), "{message}");
        }
    }
    Ok(())
}
