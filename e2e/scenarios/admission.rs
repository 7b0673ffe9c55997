//! The webhook behind the real API server, with a scripted scaler on its socket.

use std::{io::Write, net::TcpStream};

use anyhow::{Context, Result, ensure};
use berth_api::{ipc::ScalerStatus, labels};
use berth_e2e::{NAMESPACE, ZONES, kubelets::build_foreign_node, manifests::apply_merge_patch};
use berth_runtime::ipc;
use futures::{SinkExt, channel::mpsc};
use k8s_openapi::api::core::v1::PodSpec;
use serde_json::{Value, json};

use crate::harness::{
    Scenario, build_deployment, build_options, build_pod, get_label, get_node_name, retry_until_ok, wait_until,
};

fn build_spread_pod(name: &str) -> Value {
    let mut pod = build_pod(name, "100m", "64Mi");
    pod["spec"]["topologySpreadConstraints"] =
        json!([{"maxSkew": 1, "topologyKey": labels::ZONE, "whenUnsatisfiable": "ScheduleAnyway"}]);
    pod
}

/// Builds a pod with both a zone spread and a zone affinity, which the webhook denies.
pub fn build_conflicting_pod(name: &str) -> Value {
    let mut pod = build_spread_pod(name);
    let term = json!({"matchExpressions": [{"key": labels::ZONE, "operator": "In", "values": [ZONES[0]]}]});
    pod["spec"]["affinity"] =
        json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}});
    pod
}

async fn get_pod_spec(cluster: &Scenario, app: &str) -> Result<PodSpec> {
    cluster.list_pods(&format!("app={app}")).await?.pop().and_then(|pod| pod.spec).context("there is no such pod")
}

async fn list_gates(cluster: &Scenario, app: &str) -> Result<Vec<String>> {
    Ok(get_pod_spec(cluster, app).await?.scheduling_gates.into_iter().flatten().map(|gate| gate.name).collect())
}

#[tokio::test]
async fn admission_keeps_pods_schedulable_and_stored_objects_editable() -> Result<()> {
    let cluster = Scenario::start_without_berth(build_options(&[])).await?;
    let mut node = build_foreign_node("own", ZONES[0]);
    node["metadata"]["labels"]["type"] = json!("virtual-kubelet");
    cluster.apply(node).await?;
    cluster.apply(build_deployment(build_conflicting_pod("stored"), 1)).await?;
    cluster.wait_until_running("app=stored", 1).await?;
    cluster.start_webhook().await?;

    let scaler_status =
        ScalerStatus { can_launch: true, zones: ZONES.map(String::from).into(), ..ScalerStatus::default() };
    let checks_with_scaler = async {
        cluster.wait_for_admission(|pod| pod.spec.as_ref().is_some_and(|spec| spec.node_selector.is_some())).await?;
        check_pods_for_other_nodes(&cluster).await?;
        check_replicas_reuse_admission_result(&cluster).await?;
        let mut gated = build_spread_pod("gated");
        gated["spec"]["schedulingGates"] = json!([{"name": "example.com/queue"}]);
        cluster.apply(gated).await?;
        assert_eq!(list_gates(&cluster, "gated").await?, ["example.com/queue", labels::ZONE_GATE]);
        anyhow::Ok(())
    };
    tokio::select! {
        result = ipc::serve(&cluster.replicas()[0].socket, tokio::sync::watch::channel(scaler_status).1, drop) => result?,
        outcome = checks_with_scaler => outcome?,
    }

    check_stored_objects_stay_editable(&cluster).await?;
    check_webhook_selectors(&cluster).await?;
    check_idle_connections_are_closed(&cluster).await?;
    retry_until_ok("the webhook to lift its gate, and only that", async || {
        let gates = list_gates(&cluster, "gated").await?;
        ensure!(gates == ["example.com/queue"], "{gates:?}");
        ensure!(cluster.webhook().sum_metric("berth_overdue_gates_lifted_total").await? == 1.0, "it is not counted");
        Ok(())
    })
    .await?;
    check_graceful_shutdown(&cluster).await
}

async fn check_pods_for_other_nodes(cluster: &Scenario) -> Result<()> {
    let (mut daemon, mut bound, mut virtual_pod) =
        (build_deployment(build_spread_pod("daemon"), 1), build_spread_pod("bound"), build_spread_pod("virtual"));
    daemon["kind"] = json!("DaemonSet");
    daemon["spec"].as_object_mut().unwrap().remove("replicas");
    bound["spec"]["nodeName"] = json!("own");
    virtual_pod["spec"]["nodeSelector"] = json!({"type": "virtual-kubelet"});
    cluster.apply(json!({"apiVersion": "v1", "kind": "List", "items": [daemon, bound, virtual_pod]})).await?;
    for pod in cluster.wait_until_running("app in (daemon, bound, virtual)", 3).await? {
        assert_eq!(get_label(&pod, labels::QOS), "Burstable", "the webhook did not see the pod");
    }
    Ok(())
}

async fn check_replicas_reuse_admission_result(cluster: &Scenario) -> Result<()> {
    let get_reuse_count = async || cluster.webhook().sum_metric("berth_admissions_reused_total").await;
    let (before, mut replica) = (get_reuse_count().await?, build_pod("replica", "10m", "8Mi"));
    replica["spec"]["nodeSelector"] = json!({"type": "virtual-kubelet"});
    // A ReplicaSet creates its first pod alone.
    cluster.apply(build_deployment(replica, 5)).await?;
    for pod in cluster.wait_until_running("app=replica", 5).await? {
        assert_eq!(get_label(&pod, labels::QOS), "Burstable");
        assert!(pod.spec.unwrap().volumes.unwrap()[0].name.starts_with("kube-api-access-"));
    }
    assert!(get_reuse_count().await? - before >= 8.0, "a webhook did not reuse its result for the other four replicas");
    Ok(())
}

async fn check_stored_objects_stay_editable(cluster: &Scenario) -> Result<()> {
    for finalizers in [json!(["example.com/hold"]), Value::Null] {
        let patch = json!({"metadata": {"finalizers": finalizers}}).to_string();
        let name = cluster.kubectl(&["get", "pods", "-l=app=stored", "-o=name"]).await?;
        cluster.kubectl(&["patch", name.trim(), "--type=merge", "-p", &patch]).await?;
    }
    assert_eq!(get_pod_spec(cluster, "stored").await?.node_selector, None);

    let labelled = cluster.kubectl(&["label", "deployment/stored", "team=web"]).await?;
    assert!(labelled.contains("Warning: berth denies the new pods"), "{labelled}");
    let rollout = cluster.kubectl(&["set", "image", "deployment/stored", "main=new"]).await.unwrap_err();
    assert!(rollout.to_string().contains("topologySpreadConstraints"), "{rollout}");
    cluster.apply(build_deployment(build_conflicting_pod("stored"), 0)).await?;
    wait_until("the Deployment to be scaled in", async || Ok(cluster.list_pods("app=stored").await?.is_empty()))
        .await?;
    cluster.kubectl(&["delete", "deployment/stored", "--cascade=foreground"]).await.map(drop)
}

async fn check_webhook_selectors(cluster: &Scenario) -> Result<()> {
    let get_ignored_count =
        async || cluster.webhook().sum_metric(r#"berth_admissions_total{hook="mutate",result="ignored""#).await;
    let (before, mut plain) = (get_ignored_count().await?, build_conflicting_pod("plain"));
    plain["metadata"]["labels"] = json!({});
    cluster.kubectl_with_input(&["create", "--dry-run=server", "-f", "-"], &plain.to_string()).await?;
    assert_eq!(get_ignored_count().await?, before, "the API server called berth for a pod that did not opt in");

    for namespace in ["kube-system", NAMESPACE] {
        let dry_run = ["apply", "--dry-run=server", "-o=json", "-n", namespace, "-f", "-"];
        let admitted = cluster.kubectl_with_input(&dry_run, &build_conflicting_pod("system").to_string()).await?;
        assert!(!admitted.contains("berth.dev/"), "{admitted}");
    }
    Ok(())
}

async fn create_https_client_builder(cluster: &Scenario) -> Result<reqwest::ClientBuilder> {
    let ca_certificates = reqwest::Certificate::from_pem_bundle(&cluster.fetch_webhook_ca().await?)?;
    Ok(reqwest::Client::builder().no_proxy().tls_certs_only(ca_certificates))
}

async fn check_idle_connections_are_closed(cluster: &Scenario) -> Result<()> {
    let replica = &cluster.replicas()[0];
    let idle = (0..500).map(|_| TcpStream::connect(replica.admission.address()));
    let mut idle = idle.collect::<Result<Vec<_>, _>>()?;
    // Half of them stop in the middle of a TLS record.
    idle.iter_mut().step_by(2).try_for_each(|connection| connection.write_all(&[0x16, 3, 1, 2]))?;

    let client = create_https_client_builder(cluster).await?.build()?;
    client.get(format!("{}/readyz", replica.webhook_url())).send().await?.error_for_status()?;
    assert!(
        cluster.apply(build_conflicting_pod("denied")).await.unwrap_err().to_string().contains("denied the request")
    );

    idle.iter().try_for_each(|connection| connection.set_nonblocking(true))?;
    let is_closed = |connection: &TcpStream| {
        !connection.peek(&mut [0]).is_err_and(|it| it.kind() == std::io::ErrorKind::WouldBlock)
    };
    wait_until("the webhook to close them", async || Ok(idle.iter().all(is_closed))).await
}

async fn check_graceful_shutdown(cluster: &Scenario) -> Result<()> {
    let replica = &cluster.replicas()[0];
    let request =
        json!({"uid": "1", "kind": {"kind": "Pod"}, "operation": "CREATE", "object": build_conflicting_pod("late")});
    let client = create_https_client_builder(cluster).await?.build()?;
    // The next request reuses this connection, so it cannot lose a race with the listener's closing.
    client.get(format!("{}/healthz", replica.webhook_url())).send().await?.text().await?;
    let (mut body, body_chunks) = mpsc::channel::<std::io::Result<String>>(0);
    let response =
        client.post(format!("{}/validate", replica.webhook_url())).body(reqwest::Body::wrap_stream(body_chunks));

    let stop_midway = async {
        body.send(Ok(r#"{"request":"#.to_owned())).await?;
        let finish = async {
            wait_until("the listener to close", async || Ok(TcpStream::connect(replica.admission.address()).is_err()))
                .await?;
            assert!(replica.webhook.check_readiness().await.is_err(), "it still says that it is ready");
            body.send(Ok(format!("{request}}}"))).await?;
            body.close_channel();
            Ok(())
        };
        tokio::try_join!(replica.webhook.terminate(), finish)
    };
    let (response, (exit, ())) =
        tokio::try_join!(async { Ok(response.send().await?.json::<Value>().await?) }, stop_midway)?;
    assert_eq!(response["response"]["allowed"], false);
    assert!(exit.success(), "{exit}");
    Ok(())
}

fn build_list(items: Vec<Value>) -> Value {
    json!({"apiVersion": "v1", "kind": "List", "items": items})
}

#[tokio::test]
async fn pods_are_scheduled_according_to_volumes_gates_and_priorities() -> Result<()> {
    let cluster = Scenario::start(&[]).await?;
    check_preemption_across_node_groups(&cluster).await?;
    cluster.add_node(build_foreign_node("storage", ZONES[0])).await?;
    check_local_volume(&cluster).await?;
    check_foreign_gate(&cluster).await
}

async fn check_preemption_across_node_groups(cluster: &Scenario) -> Result<()> {
    let class = json!({"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "spare"}, "value": -10});
    let spec = json!({"spec": {"priorityClassName": "spare", "terminationGracePeriodSeconds": 0}});
    cluster
        .apply(build_list(vec![class, build_deployment(apply_merge_patch(build_pod("pause", "3", "1Gi"), spec), 1)]))
        .await?;
    let pause = cluster.wait_until_running("app=pause", 1).await?.remove(0);
    wait_until("the node to open", async || Ok(cluster.kubectl(&["get", "launches", "-o=name"]).await?.is_empty()))
        .await?;
    cluster.apply(build_deployment(build_pod("web", "500m", "128Mi"), 4)).await?;
    for web in cluster.wait_until_running("app=web", 4).await? {
        assert_eq!(get_node_name(&web), get_node_name(&pause));
    }
    Ok(())
}

/// The pod is admitted before its claim and volume exist.
async fn check_local_volume(cluster: &Scenario) -> Result<()> {
    let volumes = json!({"spec": {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}]}});
    let term = json!({"matchExpressions": [{"key": labels::HOSTNAME, "operator": "In", "values": ["storage"]}]});
    let (modes, size) = (json!(["ReadWriteOnce"]), json!({"storage": "1Gi"}));
    let volume = json!({
        "apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "disk"},
        "spec": {
            "accessModes": modes, "capacity": size, "local": {"path": "/mnt/disk"},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}},
        },
    });
    let claim = json!({
        "apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "data"},
        "spec": {"accessModes": modes, "resources": {"requests": size}, "storageClassName": "", "volumeName": "disk"},
    });
    cluster
        .apply(build_list(vec![apply_merge_patch(build_pod("db", "500m", "128Mi"), volumes), volume, claim]))
        .await?;
    assert_eq!(get_node_name(&cluster.wait_until_running("app=db", 1).await?[0]), Some("storage"));
    Ok(())
}

async fn check_foreign_gate(cluster: &Scenario) -> Result<()> {
    let gate = json!({"spec": {"schedulingGates": [{"name": "example.com/queue"}]}});
    cluster.apply(apply_merge_patch(build_pod("queued", "100m", "64Mi"), gate)).await?;
    let term = json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["storage"]}]});
    let required = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}});
    let release = json!({"spec": {"schedulingGates": null, "affinity": {"nodeAffinity": required}}});
    cluster.kubectl(&["patch", "pod/queued", "-p", &release.to_string()]).await?;
    assert_eq!(get_node_name(&cluster.wait_until_running("app=queued", 1).await?[0]), Some("storage"));
    Ok(())
}
