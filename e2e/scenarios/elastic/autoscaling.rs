//! The real HorizontalPodAutoscaler controller, on a simulated metrics API.

use std::{collections::HashMap, net::TcpListener, sync::Arc};

use axum::{
    Json, Router,
    extract::{Query, State},
    routing::get,
};
use berth_certs::CertifiedKeyPair;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::api::ListParams;
use rustls::sign::SingleCertAndKey;
use tokio::sync::watch;

use super::*;
use crate::harness::get_label;

const METRICS_API: &str = "metrics.k8s.io/v1beta1";

/// Builds an autoscaler that targets 50m of CPU per pod, with no stabilisation window in either direction.
pub fn build_autoscaler(api_version: &str, kind: &str, name: &str, min_replicas: u32) -> Value {
    let immediate_policy =
        json!({"stabilizationWindowSeconds": 0, "policies": [{"type": "Pods", "value": 99, "periodSeconds": 1}]});
    let cpu = json!({"name": "cpu", "target": {"type": "Utilization", "averageUtilization": 50}});
    json!({
        "apiVersion": "autoscaling/v2", "kind": "HorizontalPodAutoscaler",
        "metadata": {"name": name},
        "spec": {
            "scaleTargetRef": {"apiVersion": api_version, "kind": kind, "name": name},
            "minReplicas": min_replicas, "maxReplicas": 20,
            "metrics": [{"type": "Resource", "resource": cpu}],
            "behavior": {"scaleUp": immediate_policy, "scaleDown": immediate_policy},
        },
    })
}

pub async fn check_autoscaler_scales_all_tiers(cluster: &Scenario) -> Result<()> {
    let (load_sender, millicores) = watch::channel(500);
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let port = listener.local_addr()?.port();
    let ca = CertifiedKeyPair::generate_ca(Timestamp::now())?;
    let key = ca.issue_serving_certificate("localhost", Timestamp::now())?.to_certified_key()?;
    let router = build_metrics_api(Api::default_namespaced(cluster.client()), millicores);
    // This serves for as long as the sandbox runs: a registered but unavailable API stalls the garbage collector.
    tokio::spawn(berth_webhook::serve(listener, Arc::new(SingleCertAndKey::from(key)), router, std::future::pending()));

    register_metrics_api(cluster, port).await?;
    cluster.apply(build_list(&[&build_source("auto", 2), &build_workload("auto", 2, 4)])).await?;
    wait_for_split(cluster, "auto", [2, 0]).await?;
    cluster.apply(build_autoscaler("autoscaling.alibabacloud.com/v1beta1", "ElasticWorkload", "auto", 2)).await?;
    for (millicores, expected_split) in [(500, [4, 6]), (250, [4, 1]), (50, [2, 0])] {
        load_sender.send(millicores)?;
        wait_for_split(cluster, "auto", expected_split).await?;
    }
    Ok(())
}

async fn register_metrics_api(cluster: &Scenario, port: u16) -> Result<()> {
    let service = json!({
        "apiVersion": "v1", "kind": "Service", "metadata": {"name": "metrics"},
        "spec": {"type": "ExternalName", "externalName": "localhost"},
    });
    let api = json!({
        "apiVersion": "apiregistration.k8s.io/v1", "kind": "APIService", "metadata": {"name": "v1beta1.metrics.k8s.io"},
        "spec": {
            "group": "metrics.k8s.io", "version": "v1beta1", "groupPriorityMinimum": 100, "versionPriority": 100,
            "service": {"namespace": "default", "name": "metrics", "port": port}, "insecureSkipTLSVerify": true,
        },
    });
    cluster.apply(build_list(&[&service, &api])).await?;
    cluster.wait_for("condition=Available", "apiservice/v1beta1.metrics.k8s.io").await
}

/// Divides the load evenly among the pods of `auto`. Other cases' pods have no metrics, so no autoscaler scales them.
fn build_metrics_api(pods: Api<Pod>, millicores: watch::Receiver<usize>) -> Router {
    let resource =
        json!({"name": "pods", "singularName": "", "namespaced": true, "kind": "PodMetrics", "verbs": ["list"]});
    let resources =
        json!({"kind": "APIResourceList", "apiVersion": "v1", "groupVersion": METRICS_API, "resources": [resource]});
    let list_pod_metrics = |State(pods): State<Api<Pod>>, Query(query): Query<HashMap<String, String>>| async move {
        let mut pods = pods.list(&ListParams::default().labels(&query["labelSelector"])).await.unwrap().items;
        pods.retain(|pod| get_label(pod, "app") == "auto" && pod.metadata.deletion_timestamp.is_none());
        let cpu = format!("{}m", *millicores.borrow() / pods.len().max(1));
        let to_pod_metrics = |pod: Pod| {
            let containers = json!([{"name": "main", "usage": {"cpu": cpu}}]);
            json!({"metadata": pod.metadata, "timestamp": Timestamp::now(), "window": "1s", "containers": containers})
        };
        let items: Vec<_> = pods.into_iter().map(to_pod_metrics).collect();
        Json(json!({"kind": "PodMetricsList", "apiVersion": METRICS_API, "metadata": {}, "items": items}))
    };
    Router::new()
        .route(&format!("/apis/{METRICS_API}"), get(Json(resources)))
        .route(&format!("/apis/{METRICS_API}/namespaces/default/pods"), get(list_pod_metrics))
        .with_state(pods)
}
