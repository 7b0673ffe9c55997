//! The simulated kubelets do what the other scenarios rely on.

use anyhow::Result;
use berth_e2e::kubelets::{READY_AFTER, STOP_AFTER, STOPPED, build_foreign_node};
use serde_json::json;

use crate::harness::{BERTH, Scenario, build_options, build_pod, get_phase};

#[tokio::test]
async fn eks_and_the_kubelets_have_the_version_of_the_api_server() -> Result<()> {
    let cluster = Scenario::start(&[]).await?;
    let version = cluster.client().apiserver_version().await?;
    let minor: u32 = version.minor.parse()?;

    // Only nodes of 1.36 and later declare the feature that this rule needs.
    let mut restarting = build_pod("restarting", "1", "1Gi");
    if minor >= 36 {
        let rule = json!({"action": "RestartAllContainers", "exitCodes": {"operator": "In", "values": [42]}});
        restarting["spec"]["containers"][0]["restartPolicy"] = "Never".into();
        restarting["spec"]["containers"][0]["restartPolicyRules"] = json!([rule]);
    }
    cluster.apply(restarting).await?;
    let status = cluster.get_node_of(&cluster.wait_until_running("app=restarting", 1).await?[0]).await?.status.unwrap();
    assert_eq!(status.node_info.unwrap().kubelet_version, version.git_version);

    let output = cluster
        .command(BERTH.as_ref())
        .args(["doctor", "--only=aws", "--set=aws.clusterName=sandbox"])
        .output()
        .await?;
    let report = String::from_utf8(output.stdout)?;
    assert!(output.status.success() && report.contains(&format!("Kubernetes 1.{minor} ")), "{report}");
    Ok(())
}

#[tokio::test]
async fn pods_start_terminate_and_are_rejected_as_on_a_real_node() -> Result<()> {
    let cluster = Scenario::start_without_berth(build_options(&[])).await?;
    cluster.apply(build_foreign_node("own", "us-east-1a")).await?;

    let mut slow = build_pod("slow", "6", "1Gi");
    slow["metadata"]["annotations"] = json!({READY_AFTER: "never", STOP_AFTER: "never"});
    cluster.apply(slow).await?;
    cluster.wait_until_running("app=slow", 1).await?;
    cluster.wait_for("condition=Ready=false", "pod/slow").await?;
    cluster.kubectl(&["annotate", "--overwrite", "pod/slow", &format!("{READY_AFTER}=0s")]).await?;
    cluster.wait_for("condition=Ready", "pod/slow").await?;

    cluster.kubectl(&["delete", "pod/slow", "--wait=false", "--grace-period=600"]).await?;
    let mut forced = build_pod("forced", "4", "1Gi");
    forced["spec"]["nodeName"] = "own".into();
    cluster.apply(forced).await?;
    cluster.wait_for("jsonpath={.status.reason}=OutOfcpu", "pod/forced").await?;
    assert_eq!(get_phase(&cluster.list_pods("app=slow").await?[0]), "Running", "a terminating pod keeps its resources");
    cluster.kubectl(&["delete", "pod/slow", "--grace-period=1"]).await?;

    cluster.kubectl(&["create", "job", "once", "--image=busybox", "--", "sleep", "1"]).await?;
    cluster.wait_for("condition=Complete", "job/once").await?;

    cluster.kubectl(&["annotate", "node/own", &format!("{STOPPED}=true")]).await?;
    cluster.wait_for("condition=Ready=Unknown", "node/own").await?;
    Ok(())
}
