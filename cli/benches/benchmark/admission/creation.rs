//! What berth adds to the creation of a pod through the real API server.

use std::time::Instant;

use anyhow::Result;
use berth_api::labels;
use berth_e2e::{NAME, Sandbox};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, ResourceExt};
use serde_json::json;

use super::compute_p99;
use crate::{compute_median, print_header};

const WEBHOOK_CONFIGURATION_KINDS: &str = "mutatingwebhookconfiguration,validatingwebhookconfiguration";

/// Alternates the two cases, so that cache warm-up and etcd growth affect both equally.
pub async fn compare_creation_latency(sandbox: &Sandbox, pods: usize, rounds: usize) -> Result<()> {
    let configurations = sandbox.kubectl(&["get", WEBHOOK_CONFIGURATION_KINDS, NAME, "--output=json"]).await?;
    let is_mutated = |pod: &Pod| pod.labels().contains_key(labels::GROUP);
    let (mut with_webhook, mut without_webhook) = (Vec::new(), Vec::new());
    for _ in 0..rounds {
        with_webhook.extend(measure_creation_latency(sandbox, pods).await?);
        sandbox.kubectl(&["delete", WEBHOOK_CONFIGURATION_KINDS, NAME]).await?;
        sandbox.wait_for_admission(|pod| !is_mutated(pod)).await?;
        without_webhook.extend(measure_creation_latency(sandbox, pods).await?);
        sandbox.kubectl_with_input(&["create", "--filename=-"], &configurations).await?;
        sandbox.wait_for_admission(is_mutated).await?;
    }
    let (with_webhook, without_webhook) = (
        (compute_median(with_webhook.clone()), compute_p99(with_webhook)?),
        (compute_median(without_webhook.clone()), compute_p99(without_webhook)?),
    );
    print_header(&["Creating a pod", "Median, ms", "p99, ms"]);
    let added = (with_webhook.0 - without_webhook.0, with_webhook.1 - without_webhook.1);
    for (case, (median, p99)) in
        [("with no webhook", without_webhook), ("through berth", with_webhook), ("berth adds", added)]
    {
        println!("| {case} | {median:.2} | {p99:.2} |");
    }
    Ok(())
}

/// In milliseconds. The pods have a scheduling gate, so that nothing else happens while they are timed.
async fn measure_creation_latency(sandbox: &Sandbox, count: usize) -> Result<Vec<f64>> {
    let pods = Api::<Pod>::default_namespaced(sandbox.client());
    let pod = serde_json::from_value(json!({
        "metadata": {"generateName": "timed-", "labels": {"elotl-luna": "true"}},
        "spec": {
            "schedulingGates": [{"name": "example.com/hold"}],
            "containers": [{"name": "main", "image": "busybox", "resources": {"requests": {"cpu": "200m"}}}],
        },
    }))?;
    let mut milliseconds = Vec::new();
    for _ in 0..count {
        let send_time = Instant::now();
        pods.create(&Default::default(), &pod).await?;
        milliseconds.push(send_time.elapsed().as_secs_f64() * 1e3);
    }
    Ok(milliseconds)
}
