//! Half an hour of steady load, and half an hour of fluctuating load, evict nothing.

use std::{convert::Infallible, time::Duration};

use anyhow::Result;
use berth_config::ScaleDownConfig;
use berth_e2e::{NAME, NAMESPACE};
use berth_runtime::leader_election;
use jiff::Timestamp;
use k8s_openapi::{api::apps::v1::Deployment, apimachinery::pkg::apis::meta::v1::MicroTime};
use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::json;

use crate::{
    harness::{Scenario, build_options, wait_until},
    recorders::list_evicted_pods,
};

const SEARCH_COUNT_METRIC: &str = "berth_consolidation_duration_seconds_count";

#[tokio::test]
async fn neither_steady_nor_fluctuating_load_evicts_a_pod() -> Result<()> {
    run_scaled_hour(Duration::from_millis(750)).await
}

#[tokio::test]
#[ignore = "takes an hour"]
async fn long_steady_and_fluctuating_load_in_real_time() -> Result<()> {
    run_scaled_hour(Duration::from_secs(60)).await
}

/// Holds the scaler's Lease until every pod exists. Pods that arrive slowly would be planned separately and then
/// consolidated.
async fn start_with_one_plan(cluster: &Scenario) -> Result<()> {
    let hold_lease = async || -> Result<Infallible> {
        loop {
            let spec = json!({"holderIdentity": "test", "renewTime": MicroTime(Timestamp::now())});
            let metadata = json!({"name": NAME, "namespace": NAMESPACE});
            cluster.apply(json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata, "spec": spec})).await?;
            tokio::time::sleep(leader_election::LEASE_DURATION / 5).await;
        }
    };
    let create_pods = async || {
        wait_until("the Lease to be held", async || {
            Ok(cluster.kubectl(&["get", "lease", NAME, "-n", NAMESPACE]).await.is_ok())
        })
        .await?;
        cluster.start_berth().await?;
        cluster.apply(include_str!("../web-200.json")).await?;
        wait_until("every pod to wait", async || {
            let pods = cluster.list_pods("elotl-luna=true").await?;
            Ok(pods.iter().filter(|pod| pod.status.as_ref().is_some_and(|it| it.conditions.is_some())).count() == 200)
        })
        .await
    };
    tokio::select! {
        created = create_pods() => created?,
        Err(error) = hold_lease() => return Err(error),
    }
    cluster.kubectl(&["delete", "lease", NAME, "-n", NAMESPACE]).await.map(drop)
}

/// Runs for 60 times `minute`, with the default scale-down delays scaled in proportion.
async fn run_scaled_hour(minute: Duration) -> Result<()> {
    let defaults = ScaleDownConfig::default();
    let delays = [
        ("nodeUnneededDuration", defaults.node_unneeded_duration),
        ("minNodeAge", defaults.min_node_age),
        ("settleDuration", defaults.settle_duration),
    ];
    let settings = delays
        .map(|(name, delay)| format!("scaleDown.{name}={}ms", delay.0.as_secs() as u128 * minute.as_millis() / 60));
    let cluster = Scenario::start_without_berth(build_options(&settings.each_ref().map(String::as_str))).await?;
    start_with_one_plan(&cluster).await?;
    cluster.wait_until_running("elotl-luna=true", 200).await?;
    let deployments = Api::<Deployment>::default_namespaced(cluster.client());
    let sizes = deployments.list(&Default::default()).await?.into_iter();
    let sizes: Vec<_> = sizes.filter_map(|it| Some((it.name_any(), it.spec.replicas?))).collect();

    let mut clock = tokio::time::interval(minute);
    clock.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    let mut rng = fastrand::Rng::with_seed(1);
    for is_fluctuating in [false, true] {
        let searches = cluster.scaler().sum_metric(SEARCH_COUNT_METRIC).await?;
        let mut extra = vec![0; sizes.len()];
        for _ in 0..30 {
            clock.tick().await;
            // Adds ten pods in one minute, weighted by workload size, and removes them in the next.
            let before = std::mem::replace(&mut extra, vec![0; sizes.len()]);
            if is_fluctuating && before.iter().all(|count| *count == 0) {
                let owners = sizes.iter().enumerate().flat_map(|(index, (_, size))| vec![index; *size as usize]);
                rng.choose_multiple(owners, 10).into_iter().for_each(|index| extra[index] += 1);
            }
            for (index, (name, size)) in sizes.iter().enumerate().filter(|(index, _)| extra[*index] != before[*index]) {
                let patch = Patch::Merge(json!({"spec": {"replicas": size + extra[index]}}));
                deployments.patch_scale(name, &PatchParams::default(), &patch).await?;
            }
        }
        assert_eq!(list_evicted_pods(&cluster)?, [""; 0], "is_fluctuating: {is_fluctuating}");
        assert!(cluster.scaler().sum_metric(SEARCH_COUNT_METRIC).await? > searches, "consolidation never ran");
    }
    Ok(())
}
