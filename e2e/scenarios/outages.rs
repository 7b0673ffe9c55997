//! No node is launched for a pod that is not stored, and pods run while parts of berth are down.

use anyhow::Result;
use berth_api::labels;
use berth_e2e::kubelets::build_foreign_node;

use crate::harness::{Scenario, build_pod, get_example, get_label, wait_until};

#[tokio::test]
async fn a_dry_run_launches_nothing_and_pods_run_without_the_socket_or_berth() -> Result<()> {
    let cluster = Scenario::start(&[]).await?;
    let dry_run = ["apply", "--dry-run=server", "-o=yaml", "-f", "-"];
    cluster.kubectl_with_input(&dry_run, get_example("large-pod")?).await?;
    let mutated = cluster.kubectl_with_input(&dry_run, get_example("gpu-job")?).await?;
    assert!(mutated.contains("berth.dev/mode: dedicated"), "the dry run did not reach the webhook:\n{mutated}");
    // By the time a later pod runs, the scaler has dealt with the dry runs.
    cluster.apply(build_pod("stored", "100m", "64Mi")).await?;
    cluster.wait_until_running("app=stored", 1).await?;
    assert_eq!(cluster.aws().list_instances().len(), 1);
    assert_eq!(cluster.aws().list_calls("ec2:CreateFleet").len(), 1);

    // A new webhook finds no socket to dial.
    std::fs::remove_file(&cluster.replicas()[0].socket)?;
    cluster.start_webhook().await?;
    cluster.apply(build_pod("unannounced", "4", "1Gi")).await?;
    let [unannounced] = &cluster.wait_until_running("app=unannounced", 1).await?[..] else { unreachable!() };
    assert_eq!(get_label(unannounced, labels::TENANCY), "dedicated");
    assert_eq!(unannounced.spec.as_ref().unwrap().node_selector, None, "the webhook reached the scaler");
    assert_eq!(cluster.aws().list_instances().len(), 2);

    cluster.servers().for_each(|server| server.kill());
    cluster.apply(build_foreign_node("own", "us-east-1a")).await?;
    cluster.apply(build_pod("unaided", "7", "1Gi")).await?;
    cluster.apply(build_pod("waiting", "12", "1Gi")).await?;
    let [unaided] = &cluster.wait_until_running("app=unaided", 1).await?[..] else { unreachable!() };
    assert_eq!(get_label(unaided, labels::TENANCY), "");

    cluster.start_berth().await?;
    cluster.wait_until_running("app=waiting", 1).await?;
    assert_eq!(cluster.aws().list_instances().len(), 3);
    Ok(())
}

#[tokio::test]
async fn a_scaler_whose_watches_have_failed_counts_as_unsynced() -> Result<()> {
    let cluster = Scenario::start(&[]).await?;
    cluster.api_server().kill();
    // A scaler that has lost its Lease exits, and then gives no status.
    let is_unready =
        async || Ok(cluster.scaler().check_readiness().await.is_err_and(|error| error.to_string().contains("503")));
    wait_until("/readyz to answer 503", is_unready).await
}
