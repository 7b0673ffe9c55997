//! Generates workload churn. A failed call is not retried.

use std::{collections::VecDeque, convert::Infallible, time::Duration};

use anyhow::{Result, ensure};
use berth_api::labels;
use berth_e2e::kubelets::RUN_FOR;
use fastrand::Rng;
use k8s_openapi::api::{apps::v1::Deployment, batch::v1::Job, core::v1::Pod};
use kube::{
    Api,
    api::{DeleteParams, Patch, PatchParams},
};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use crate::harness::{Scenario, build_deployment, build_pod, get_phase, retry_until_ok};

const CHURN_PERIOD: Duration = Duration::from_secs(3);
const CALL_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_PROTECTED_PODS: usize = 3;

pub struct Churn<'a> {
    cluster: &'a Scenario,
    rng: Rng,
    /// The protected pods whose creation was confirmed, oldest first.
    pub protected: VecDeque<String>,
    pub protected_pod_count: usize,
}

impl<'a> Churn<'a> {
    pub fn new(cluster: &'a Scenario, rng: Rng) -> Self {
        Self { cluster, rng, protected: VecDeque::new(), protected_pod_count: 0 }
    }

    pub async fn run(&mut self) -> Result<Infallible> {
        for iteration in 0.. {
            // Nodes are consolidated only during a quiet period.
            sleep(if iteration % 20 == 19 { CHURN_PERIOD * 10 } else { CHURN_PERIOD }).await;
            let mut spread = build_pod("spread", "200m", "128Mi");
            spread["spec"]["topologySpreadConstraints"] = json!([{
                "maxSkew": 1, "topologyKey": labels::ZONE, "whenUnsatisfiable": "DoNotSchedule",
                "labelSelector": {"matchLabels": {"app": "spread"}},
            }]);
            let workloads = [(build_pod("web", "400m", "256Mi"), 24), (build_pod("large", "3", "1Gi"), 4), (spread, 6)];
            match workloads.into_iter().nth(self.rng.usize(..5)) {
                Some((pod, max_replicas)) => {
                    let scaled = build_deployment(pod, self.rng.usize(1..=max_replicas));
                    self.apply::<Deployment>(scaled).await;
                }
                None if self.rng.bool() => self.run_job(iteration).await,
                None => self.create_protected_pod().await?,
            }
        }
        unreachable!()
    }

    /// Returns whether the API server confirmed the write.
    async fn apply<K>(&self, object: Value) -> bool
    where
        K: kube::Resource<DynamicType = (), Scope = k8s_openapi::NamespaceResourceScope>,
        K: Clone + std::fmt::Debug + serde::de::DeserializeOwned,
    {
        let (api, name) = (Api::<K>::default_namespaced(self.cluster.client()), &object["metadata"]["name"]);
        let (params, patch) = (PatchParams::apply("soak").force(), Patch::Apply(&object));
        matches!(timeout(CALL_TIMEOUT, api.patch(name.as_str().unwrap(), &params, &patch)).await, Ok(Ok(_)))
    }

    /// The pods of Jobs are protected too.
    async fn run_job(&self, iteration: usize) {
        let mut task = build_pod("task", "1", "256Mi");
        (task["metadata"]["annotations"], task["spec"]["restartPolicy"]) = (json!({RUN_FOR: "15s"}), "Never".into());
        self.apply::<Job>(json!({
            "apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": format!("task-{iteration}")},
            "spec": {"ttlSecondsAfterFinished": 0, "template": {"metadata": task["metadata"], "spec": task["spec"]}},
        }))
        .await;
    }

    async fn create_protected_pod(&mut self) -> Result<()> {
        self.protected_pod_count += 1;
        let name = format!("protected-{}", self.protected_pod_count);
        let mut pod = build_pod(&name, "200m", "128Mi");
        pod["metadata"]["annotations"] = json!({"pod.elotl.co/do-not-evict": "true"});
        if self.apply::<Pod>(pod).await {
            self.protected.push_back(name);
        }
        if self.protected.len() > MAX_PROTECTED_PODS { self.delete_oldest_protected_pod().await } else { Ok(()) }
    }

    /// Deletes the oldest protected pod, which must still be active.
    pub async fn delete_oldest_protected_pod(&mut self) -> Result<()> {
        let (pods, name) = (Api::<Pod>::default_namespaced(self.cluster.client()), self.protected[0].clone());
        let pod =
            retry_until_ok("the API server", async || Ok(timeout(CALL_TIMEOUT, pods.get_opt(&name)).await??)).await?;
        let is_active =
            |pod: &Pod| pod.metadata.deletion_timestamp.is_none() && ["Pending", "Running"].contains(&get_phase(pod));
        ensure!(pod.as_ref().is_some_and(is_active), "the protected pod {name} was ended: {}", json!(pod));
        self.protected.pop_front();
        _ = timeout(CALL_TIMEOUT, pods.delete(&name, &DeleteParams::default())).await;
        Ok(())
    }
}
