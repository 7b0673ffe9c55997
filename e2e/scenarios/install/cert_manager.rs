//! The chart with `certManager.enabled`. The test simulates cert-manager from the chart's Certificate.

use anyhow::{Result, ensure};
use berth_api::labels;
use berth_certs::CertifiedKeyPair;
use berth_e2e::{NAME, NAMESPACE};
use jiff::Timestamp;
use k8s_openapi::ByteString;
use serde_json::{Value, json};

use crate::harness::{Scenario, get_label, retry_until_ok, wait_until};

fn build_crd(kind: &str) -> Value {
    let plural = format!("{}s", kind.to_lowercase());
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.cert-manager.io")},
        "spec": {
            "group": "cert-manager.io", "scope": "Namespaced", "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}],
        },
    })
}

async fn get_object(cluster: &Scenario, args: &[&str]) -> Result<Value> {
    Ok(serde_json::from_str(&cluster.kubectl(&[&["get", "-o=json"], args].concat()).await?)?)
}

/// Issues the Certificate that the registrations name, from a new CA, and injects only that CA.
async fn issue_certificate(cluster: &Scenario) -> Result<CertifiedKeyPair> {
    let ca = CertifiedKeyPair::generate_ca(Timestamp::now())?;
    for kind in ["validatingwebhookconfiguration", "mutatingwebhookconfiguration"] {
        let mut registration = get_object(cluster, &[kind, NAME]).await?;
        let source = registration["metadata"]["annotations"]["cert-manager.io/inject-ca-from"].as_str().unwrap();
        let (namespace, name) = source.split_once('/').unwrap();
        let certificate_spec = &get_object(cluster, &["certificate", name, "-n", namespace]).await?["spec"];
        let serving =
            ca.issue_serving_certificate(certificate_spec["dnsNames"][0].as_str().unwrap(), Timestamp::now())?;
        cluster
            .apply(json!({
                "apiVersion": "v1", "kind": "Secret", "type": "kubernetes.io/tls",
                "metadata": {"name": certificate_spec["secretName"], "namespace": namespace},
                "stringData": {
                    "tls.crt": serving.certificate_pem(), "tls.key": serving.key_pem(), "ca.crt": ca.certificate_pem(),
                },
            }))
            .await?;
        for webhook in registration["webhooks"].as_array_mut().unwrap() {
            webhook["clientConfig"]["caBundle"] = json!(ByteString(ca.certificate_pem().into()));
        }
        cluster.kubectl_with_input(&["replace", "-f", "-"], &registration.to_string()).await?;
    }
    Ok(ca)
}

pub async fn check_certificate_is_awaited_served_and_reloaded(cluster: &Scenario) -> Result<()> {
    cluster.servers().for_each(|server| server.kill());
    for kind in ["Issuer", "Certificate"] {
        cluster.apply(build_crd(kind)).await?;
    }
    retry_until_ok("its kinds to be served", async || cluster.kubectl(&["get", "issuers,certificates"]).await).await?;
    cluster.install(&["certManager.enabled=true"]).await?;
    let forbidden_before = cluster.list_forbidden_requests()?;
    cluster.webhook().start()?;
    wait_until("the webhook to wait", async || Ok(cluster.webhook().read_log().contains("waiting for cert-manager")))
        .await?;
    cluster.webhook().check_readiness().await.unwrap_err();

    let url = format!("{}/readyz", cluster.replicas()[0].webhook_url());
    for _renewal in 0..2 {
        let ca = reqwest::Certificate::from_pem(issue_certificate(cluster).await?.certificate_pem().as_bytes())?;
        let client = reqwest::Client::builder().no_proxy().tls_certs_only([ca]).build()?;
        retry_until_ok("the new certificate", async || Ok(client.get(&url).send().await?.error_for_status()?)).await?;
        cluster.wait_for_admission(|pod| !get_label(pod, labels::QOS).is_empty()).await?;
    }
    cluster.kubectl(&["get", "-n", NAMESPACE, &format!("secret/{NAME}-tls")]).await.unwrap_err();
    ensure!(cluster.list_forbidden_requests()? == forbidden_before, "the webhook tried to write");
    Ok(())
}
