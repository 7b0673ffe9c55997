//! A thousand nodes are launched and removed within EC2's rate limits, and none is leaked.

use std::time::{Duration, Instant};

use super::*;
use crate::harness::{build_deployment, build_pod, retry_with_timeout};

const NODE_COUNT: usize = 1000;
const TIMEOUT: Duration = Duration::from_secs(900);

#[tokio::test]
#[ignore = "takes minutes"]
async fn long_a_thousand_nodes() -> Result<()> {
    // A scheduler with a thousand pods to bind may leave a new node empty for a while.
    let cluster = start_with_instance_types(
        &EQUIVALENT_TYPES,
        &[
            "limits.hourlyCost=200",
            "launch.sweepPeriod=10s",
            "launch.visibilityDelay=5m",
            "scaleDown.nodeUnneededDuration=1m",
        ],
    )
    .await?;
    let (aws, start) = (cluster.aws(), Instant::now());
    cluster.apply(build_deployment(build_pod("burst", "3", "1Gi"), NODE_COUNT)).await?;
    let check_instance_count = async |count: usize| {
        cluster.scaler().check().unwrap();
        let live_count = list_live_instances(&cluster).len();
        ensure!(live_count == count, "{live_count} are alive");
        Ok(())
    };
    retry_with_timeout(TIMEOUT, "the instances", async || check_instance_count(NODE_COUNT).await).await?;
    println!(
        "{NODE_COUNT} instances after {:.1?}, in {} fleets",
        start.elapsed(),
        aws.list_calls("ec2:CreateFleet").len()
    );
    retry_with_timeout(TIMEOUT, "the pods to run", async || {
        cluster.scaler().check().unwrap();
        let running = cluster.scaler().sum_metric("berth_pod_running_seconds_count").await?;
        ensure!(running >= NODE_COUNT as f64, "{running} run");
        Ok(())
    })
    .await?;
    println!("all pods Running after {:.1?}", start.elapsed());
    cluster.wait_until_running("app=burst", NODE_COUNT).await?;

    let start = Instant::now();
    cluster.kubectl(&["delete", "deployment/burst"]).await?;
    retry_with_timeout(TIMEOUT, "every instance to go", async || check_instance_count(0).await).await?;
    println!("none left after {:.1?}, in {} calls", start.elapsed(), aws.list_calls("ec2:TerminateInstances").len());
    retry_with_timeout(TIMEOUT, "every node to go", async || check_no_nodes(&cluster).await).await?;

    assert_eq!(aws.list_instances().len(), NODE_COUNT);
    assert_eq!(aws.list_calls("").into_iter().find(|call| call.error.is_some()).map(|call| call.action), None);
    Ok(())
}
