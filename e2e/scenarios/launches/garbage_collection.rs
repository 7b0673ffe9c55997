//! berth garbage-collects its orphaned instances, Nodes and launch templates, and nothing else.

use std::time::Duration;

use berth_api::labels;
use berth_e2e::kubelets::{STOPPED, build_foreign_node};
use kube::ResourceExt;

use super::*;
use crate::harness::build_pod;

/// Launches an instance without berth. It has no user data, so it never joins.
async fn launch_untracked_instance(cluster: &Scenario, tags: &[(&str, &str)]) -> Result<String> {
    let aws = cluster.aws();
    let mut query = format!("Action=RunInstances&InstanceType=c6a.xlarge&ImageId={}", aws.list_instances()[0].image);
    query += "&TagSpecification.1.ResourceType=instance";
    for ((key, value), index) in tags.iter().zip(1..) {
        query += &format!("&TagSpecification.1.Tag.{index}.Key={key}&TagSpecification.1.Tag.{index}.Value={value}");
    }
    reqwest::Client::builder().no_proxy().build()?.post(aws.url()).body(query).send().await?.error_for_status()?;
    Ok(aws.list_instances().pop().unwrap().id)
}

#[tokio::test]
async fn orphaned_instances_are_collected_but_not_after_a_partial_listing() -> Result<()> {
    let cluster = start_with_instance_types(&EQUIVALENT_TYPES, &[]).await?;
    let aws = cluster.aws();
    cluster.apply(build_pod("first", "3", "1Gi")).await?;
    cluster.wait_until_running("app=first", 1).await?;
    reset_cluster(&cluster).await?;
    let unused_template = aws.list_template_names().remove(0);
    cluster.apply(build_pod("kept", "3", "2Gi")).await?;
    cluster.wait_until_running("app=kept", 1).await?;

    aws.update_faults(|faults| (faults.page_size, faults.later_pages_fail) = (1, true));
    let orphan =
        launch_untracked_instance(&cluster, &[("berth.dev/cluster", "sandbox"), ("berth.dev/launch", "forgotten")])
            .await?;
    launch_untracked_instance(&cluster, &[("berth.dev/cluster", "other"), ("berth.dev/launch", "theirs")]).await?;
    launch_untracked_instance(&cluster, &[("kubernetes.io/cluster/sandbox", "owned")]).await?;
    // A Node of berth's whose instance no longer exists.
    let mut stale_node = serde_json::to_value(build_foreign_node("ghost", "us-east-1a"))?;
    let kept = cluster.list_nodes().await?.remove(0);
    stale_node["metadata"]["labels"] = serde_json::to_value(kept.labels())?;
    stale_node["metadata"]["finalizers"] = serde_json::json!([labels::TERMINATION_FINALIZER]);
    stale_node["spec"]["providerID"] = "aws:///us-east-1a/i-0dead".into();
    stale_node["metadata"]["annotations"][STOPPED] = "true".into();
    cluster.apply(stale_node).await?;
    // This pod prevents the Node's removal as empty.
    let mut protected_pod = build_pod("holder", "100m", "1Mi");
    protected_pod["spec"]["nodeName"] = "ghost".into();
    protected_pod["metadata"]["annotations"]["pod.elotl.co/do-not-evict"] = "true".into();
    cluster.apply(protected_pod).await?;
    cluster.apply(build_foreign_node("foreign", "us-east-1a")).await?;

    let list_instance_ids = || Vec::from_iter(list_live_instances(&cluster).into_iter().map(|instance| instance.id));
    let mut expected = list_instance_ids();
    wait_for_garbage_collection(&cluster).await?;
    wait_for_garbage_collection(&cluster).await?;
    assert_eq!((list_instance_ids(), cluster.list_nodes().await?.len()), (expected.clone(), 3));

    aws.update_faults(|faults| faults.later_pages_fail = false);
    expected.retain(|id| *id != orphan);
    wait_until("the orphan and the ghost to go", async || {
        Ok(list_instance_ids() == expected && cluster.list_nodes().await?.len() == 2)
    })
    .await?;

    aws.backdate(Duration::from_secs(3600));
    cluster.scaler().restart().await?;
    wait_until("the unused template to go", async || Ok(!aws.list_template_names().contains(&unused_template))).await?;
    wait_for_garbage_collection(&cluster).await?;
    let nodes: Vec<_> = cluster.list_nodes().await?.iter().map(ResourceExt::name_any).collect();
    assert_eq!((list_instance_ids(), nodes), (expected, vec!["foreign".into(), kept.name_any()]));
    Ok(())
}
