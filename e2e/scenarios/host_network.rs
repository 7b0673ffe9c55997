//! `deployment.hostNetwork`, for clusters whose API server cannot reach pod addresses.

use anyhow::Result;
use berth_e2e::{NAME, NAMESPACE};

use crate::harness::{Scenario, build_options};

#[tokio::test]
async fn pods_on_the_host_network_roll_without_a_spare_node() -> Result<()> {
    let cluster = Scenario::start_without_berth(build_options(&["deployment.hostNetwork=true"])).await?;
    let fields = "-o=jsonpath={.spec.template.spec.hostNetwork} {.spec.strategy.rollingUpdate.maxSurge}";
    assert_eq!(cluster.kubectl(&["get", "deployment", NAME, "--namespace", NAMESPACE, fields]).await?, "true 0");
    Ok(())
}
