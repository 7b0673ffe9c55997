use std::time::Duration;

use berth_cloudprovider::catalog::{Catalog, InstanceTypeSpec};
use berth_config::Settings;
use itertools::Itertools;
use serde_json::{Value, json};

use super::*;

const RECORDING: &str = r#"{"format":"berth-recording","version":1,"startTime":"2026-03-02T09:00:00Z"}
{"at":0,"type":"applyNode","node":"a","instanceType":"m5.large","zone":"us-east-1a","capacityType":"spot"}
{"at":0,"type":"template","id":0,"pod":{"spec":{"containers":[{"name":"main"}]}}}
{"at":0,"type":"apply","workload":"shop/web","controller":{"kind":"Deployment","strategy":{},"minReadySeconds":0},"replicas":2,"template":0}
{"at":0,"type":"apply","workload":"shop/old","controller":{"kind":"Job"},"replicas":1,"template":0}
{"at":0,"type":"synced"}
{"at":5,"type":"apply","workload":"shop/new","controller":{"kind":"Job"},"replicas":1,"template":0}
{"at":6,"type":"observe","workload":"shop/web","startupSeconds":3,"gpuInstanceType":"g5.xlarge","volumeZones":[[0,"us-east-1b"]]}
{"at":7,"type":"scale","workload":"shop/web","replicas":3}
{"at":8,"type":"finish","workload":"shop/old","runSeconds":8}
{"at":9,"type":"finish","workload":"shop/new","runSeconds":2.5}
{"at":10,"type":"deleteNode","node":"a"}
{"at":12,"type":"end"}
"#;

/// One line for each step.
pub fn describe_steps(trace: &Trace) -> Vec<String> {
    let describe_step = |Step { offset, operation }: &Step| match operation {
        Operation::Apply(it) => match it.behavior.run_duration {
            Some(duration) => format!("{offset:?} apply {} ×{} for {duration:?}", it.key, it.replicas),
            None => format!("{offset:?} apply {} ×{}", it.key, it.replicas),
        },
        Operation::Scale(key, replicas) => format!("{offset:?} scale {key} ×{replicas}"),
        Operation::Rollout(key) => format!("{offset:?} rollout {key}"),
        Operation::Delete(key) => format!("{offset:?} delete {key}"),
        Operation::ApplyBudget(_) => format!("{offset:?} apply budget"),
        other => format!("{offset:?} {other:?}"),
    };
    trace.steps.iter().map(describe_step).collect()
}

pub fn list_workloads(trace: &Trace) -> Vec<&Workload> {
    trace
        .steps
        .iter()
        .filter_map(|it| if let Operation::Apply(it) = &it.operation { Some(&**it) } else { None })
        .collect()
}

fn build_create_step(kind: &str, spec: Value, container: Value) -> Value {
    let mut object = json!({"kind": kind, "metadata": {"name": "web"}, "spec": spec});
    let restart_policy = if kind == "Job" { "Never" } else { "Always" };
    object["spec"]["template"] = json!({"spec": {"restartPolicy": restart_policy, "containers": [container]}});
    json!({"at": 0, "action": "create", "object": object})
}

/// The first step is on line 2, and each step has one line.
fn build_document(steps: &[Value]) -> String {
    format!("{{\"name\": \"test\", \"steps\": [\n{}\n]}}", steps.iter().join(",\n"))
}

#[test]
fn a_document_has_every_action_and_the_run_time_of_its_jobs() {
    let steps = [
        build_create_step("Deployment", json!({"replicas": 2}), json!({"command": ["sleep", "5"]})),
        build_create_step("Job", json!({"parallelism": 4}), json!({"command": ["sh", "-c", "sleep 18"]})),
        json!({"at": 0, "action": "wait_until_running", "timeout": 120}),
        json!({"at": 45, "action": "start_measurement"}),
        json!({"at": 50.5, "action": "scale", "name": "web", "replicas": 1}),
        json!({"at": 50, "action": "rollout", "name": "web"}),
        json!({"at": 60, "action": "end"}),
    ];
    let expected = [
        "0ns apply default/web ×2",
        "0ns apply default/web.job ×4 for 18s",
        "0ns WaitUntilRunning(120s)",
        "45s StartMeasurement",
        "50.5s scale default/web ×1",
        "50.5s rollout default/web",
        "60s End",
    ];
    assert_eq!(describe_steps(&read_trace(&build_document(&steps)).unwrap().0), expected);
}

#[test]
fn an_error_in_a_document_names_its_line_and_cause() {
    let build_deployment =
        |replicas: i64, container| build_create_step("Deployment", json!({"replicas": replicas}), container);
    for (step, expected) in [
        (json!({"at": -1, "action": "end"}), "-1.0 is not a number of seconds from 0 to 366 days"),
        (json!({"at": 1e300, "action": "end"}), "1e300 is not a number of seconds"),
        (json!({"at": 1, "action": "explode"}), "unknown variant `explode`"),
        (json!({"at": 1, "action": "scale", "name": "web"}), "missing field `replicas`"),
        (json!({"at": 1, "action": "rollout", "name": "api"}), r#"the workload "default/api" does not exist"#),
        (json!({"at": 1, "action": "scale", "name": "web", "replicas": 150_001}), "the limit is 150000"),
        (json!({"at": 1, "action": "create", "object": {"kind": "Service"}}), r#"the kind "Service" is none of"#),
        (json!({"at": 1, "action": "create", "object": {"kind": "Job", "metadata": {"name": "a"}}}), "no containers"),
        (build_deployment(-1, json!({})), "asks for -1 pods"),
        (build_deployment(1, json!({"resources": {"requests": {"cpu": "lots"}}})), r#"cpu: "lots" is not a quantity"#),
        (build_create_step("Job", json!({"completions": i32::MAX}), json!({})), "the limit is 150000"),
    ] {
        let error = read_trace(&build_document(&[build_deployment(1, json!({})), step])).unwrap_err().to_string();
        assert!(error.starts_with("3: step 2: ") && error.contains(expected), "{error}");
    }
}

#[test]
fn every_prefix_of_a_document_is_an_error() {
    let text = build_document(&[build_create_step("Deployment", json!({}), json!({}))]);
    for length in 1..text.len() {
        let error = read_trace(&text[..length]).unwrap_err();
        assert!(error.message.contains("truncated") && error.line == text[..length].split('\n').count(), "{error}");
    }
    assert_eq!(read_trace(" \n").unwrap_err().to_string(), "1: the trace is empty");
    assert!(read_trace(&"[".repeat(1 << 20)).is_err());
}

#[test]
fn a_recording_of_version_1_is_read() {
    let (trace, warnings) = read_trace(RECORDING).unwrap();
    let expected = [
        "0ns apply shop/web ×2",
        "0ns apply shop/old ×1",
        "0ns WaitUntilRunning(900s)",
        "0ns StartMeasurement",
        "5s apply shop/new ×1 for 2.5s",
        "7s scale shop/web ×3",
        "8s delete shop/old",
        "12s End",
    ];
    assert_eq!((describe_steps(&trace), warnings), (expected.map(String::from).into(), vec![]));
    let web = list_workloads(&trace)[0];
    assert_eq!((web.behavior.startup_duration.as_secs(), &*web.volume_zones[&0]), (3, "us-east-1b"));
    assert_eq!(trace.recorded_nodes[0].deletion_offset, Some(Duration::from_secs(10)));
}

#[test]
fn a_recording_that_is_cut_anywhere_after_its_initial_state_is_read_with_a_warning() {
    let synced_length = RECORDING.find("synced").unwrap() + r#"synced"}"#.len();
    for length in 0..RECORDING.len() - 1 {
        match read_trace(&RECORDING[..length]) {
            Ok((_, warnings)) => {
                assert!(length >= synced_length && warnings.last().unwrap().message.contains("interrupted"))
            }
            Err(error) => {
                assert!(length < synced_length && (length == 0 || error.message.contains("truncated")), "{error}")
            }
        }
    }
}

#[test]
fn an_error_in_a_recording_names_its_line_and_cause() {
    for (original, replacement, expected) in [
        (r#""version":1"#, r#""version":2"#, "1: the recording has version 2, and this berth reads version 1"),
        ("\n", "\r", "1: a recording must have one JSON object on each line, with LF or CRLF between them"),
        (r#""runSeconds":8"#, r#""runSeconds":"8""#, r#"10: invalid type: string "8", expected a number"#),
        (r#""id":0"#, r#""id":1"#, "4: no earlier template has the id 0"),
        (r#""replicas":3}"#, r#""replicas":3"#, "9: the JSON is truncated at column 57"),
        (r#""replicas":3"#, r#""replicas":x"#, "9: invalid JSON at column 57: expected value"),
        (r#""at":9"#, r#""at":1"#, r#"11: "at" goes back from 8s to 1s"#),
        ("shop/new", "new", r#"7: expected namespace/name, found "new""#),
        (r#""type":"deleteNode""#, r#""type":"end""#, "13: the recording continues after its end"),
    ] {
        assert_eq!(read_trace(&RECORDING.replace(original, replacement)).unwrap_err().to_string(), expected);
    }
    let (_, warnings) = read_trace(&RECORDING.replace(r#""at":12"#, r#""at":610"#)).unwrap();
    assert_eq!(warnings[0].to_string(), "13: nothing was recorded in the 600 s before this line");
}

#[test]
fn only_opted_in_workloads_are_replayed() {
    let (mut trace, mut settings) = (read_trace(RECORDING).unwrap().0, Settings::default());
    let mut unlabelled = trace.clone();
    let selection = unlabelled.retain_opted_in(&settings);
    assert_eq!((selection.has_opted_in_workload, selection.not_opted_in.len()), (false, 3));
    assert!(list_workloads(&unlabelled).is_empty());

    settings.namespaces_exclude.push("shop".into());
    trace.opt_in_all(&mut settings, &Default::default());
    assert!(trace.retain_opted_in(&settings).not_opted_in.is_empty());
    assert!(list_workloads(&trace).iter().map(|workload| Arc::as_ptr(&workload.template)).all_equal());
}

#[test]
fn a_pod_keeps_the_gpu_model_on_which_it_was_recorded() {
    let mut trace = read_trace(RECORDING).unwrap().0;
    trace.restrict_gpu_models(&Catalog::offline(&InstanceTypeSpec::built_in(), &["a"], &Settings::default()));
    let annotations = list_workloads(&trace).into_iter().map(|it| json!(it.template)["metadata"]["annotations"].take());
    assert_eq!(
        annotations.collect_vec(),
        [json!({"node.elotl.co/instance-gpu-skus": "a10g"}), json!(null), json!(null)]
    );
}
