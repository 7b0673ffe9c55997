use std::{fs, process::Stdio};

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::{Viewer, assert_contains_all};
use crate::harness::{BERTH, Scenario, build_deployment, build_pod, retry_until_ok};

#[tokio::test]
async fn a_killed_recording_has_no_private_fields_and_replays() -> Result<()> {
    let cluster = Scenario::start(&[]).await?;
    let mut pod = build_pod("web", "500m", "512Mi");
    pod["spec"]["containers"][0]["env"] = json!([{"name": "PASSWORD", "value": "hunter2"}]);
    cluster.apply(build_deployment(pod, 2)).await?;
    cluster.wait_until_running("app=web", 2).await?;
    cluster.kubectl(&["create", "poddisruptionbudget", "web", "--selector=app=web", "--min-available=1"]).await?;

    let (viewer, path) = (Viewer::new(&cluster).await?, cluster.dir().join("trace.jsonl"));
    let mut recorder = viewer.build_command(&["record"]).arg(&path).stderr(Stdio::null()).spawn()?;
    let wait_for_record = async |record: &str| {
        retry_until_ok(record, async || {
            let text = fs::read_to_string(&path)?;
            ensure!(text.contains(record), "{text}");
            Ok(text)
        })
        .await
    };
    wait_for_record(r#""type":"synced""#).await?;
    cluster.kubectl(&["scale", "deployment/web", "--replicas=3"]).await?;
    let mut template = build_pod("report", "100m", "64Mi");
    (template["spec"]["restartPolicy"], template["spec"]["containers"][0]["command"]) =
        ("Never".into(), json!(["sleep", "3"]));
    let template = json!({"metadata": {"labels": template["metadata"]["labels"]}, "spec": template["spec"]});
    cluster.apply(json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "report"}, "spec": {"template": template}})).await?;
    let text = wait_for_record(r#""type":"finish""#).await?;
    recorder.kill().await?;
    assert_contains_all(
        &text,
        &[r#""type":"scale","workload":"default/web","replicas":3"#, "applyBudget", "applyNode"],
    );
    assert!(
        ["hunter2", "PASSWORD", "image", "sleep", "berth.dev/"].iter().all(|private| !text.contains(private)),
        "{text}"
    );

    let output =
        cluster.command(BERTH.as_ref()).args(["simulate", "--all", "-o=json", "--trace"]).arg(&path).output().await?;
    assert_contains_all(String::from_utf8(output.stderr)?, &["the recording was interrupted"]);
    let report: Value = serde_json::from_slice(&output.stdout)?;
    // berth launched the recorded node too, so the replay has the same one.
    assert_eq!(report["instanceTypes"][0]["instanceType"], report["recorded"]["instanceTypes"][0]["instanceType"]);
    assert_eq!(report["hourlyCost"][0], report["recorded"]["hourlyCost"][0]);
    assert_eq!((&report["latencySeconds"]["count"], &report["unscheduled"]), (&json!(2), &json!([])));
    Ok(())
}
