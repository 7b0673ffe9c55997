//! An invalid manifest gives an error with the file, the line and the cause, never a different plan.

use serde_json::Value;

use crate::{CommandOutput, WEB_DEPLOYMENT, count_pods, plan_input, run_plan_command};

#[track_caller]
fn assert_rejected(input: &str, line: usize, expected_message: &str) {
    let CommandOutput { exit_code, stdout, stderr } = run_plan_command(&["-f", "-"], input);
    assert!(exit_code == 2 && stdout.is_empty(), "{expected_message}: exit {exit_code}: {stdout}");
    assert!(
        stderr.contains(&format!("standard input:{line}: ")) && stderr.contains(expected_message),
        "{line}, {expected_message}: {stderr}"
    );
}

#[test]
fn errors_name_the_line_and_the_cause() {
    let cases = [
        ("replicas", "replcas", 6, r#"did you mean "replicas"?"#),
        ("requests", "request", 20, r#"did you mean "requests"?"#),
        ("Deployment", "Deploymnet", 2, r#"did you mean "Deployment"?"#),
        ("apps/v1", "extensions/v1beta1", 1, "apps/v1"),
        ("kind: Deployment\n", "", 1, r#"no "kind""#),
        ("  name: web\n", "", 1, "no metadata.name"),
        ("replicas: 3", "replicas: three", 6, "expected a whole number"),
        ("replicas: 3", "replicas: 0+3", 6, "expected a whole number"),
        ("replicas: 3", "replicas: -3", 6, "at least 0"),
        ("replicas: 3", "replicas: {{ .Values.replicas }}", 6, "render it first"),
        ("memory:", "memroy:", 22, r#"did you mean "memory"?"#),
        ("512Mi", "512MB", 22, r#"unknown unit "MB""#),
        ("512Mi", "512m", 22, "did you mean 512Mi or"),
        ("512Mi", "512", 22, "means 512 bytes"),
        ("500m", "500Mi", 21, "a unit of memory"),
        ("500m", "-1", 21, "negative"),
        ("cpu: 500m", "nvidia.com/gpu: 0.5", 21, "whole number"),
        ("512Mi\n", "512Mi\n          limits: {cpu: 100m}\n", 21, "above its limit"),
        ("512Mi\n", "512Mi\n            limits:\n              cpu: 1\n", 23, "check the indentation"),
        ("512Mi\n", "512Mi\n      tolerations: [{operator: exists}]\n", 23, "one of Equal, Exists"),
        ("        app: web", "        app: wbe", 9, "does not match"),
        ("            memory", "          memory", 22, r#"unknown field "memory""#),
        ("  replicas", "replicas", 7, "invalid YAML"),
        ("      containers", "\tcontainers", 16, "invalid YAML"),
    ];
    for (original, replacement, line, expected_message) in cases {
        assert_rejected(&WEB_DEPLOYMENT.replace(original, replacement), line, expected_message);
    }
    assert_rejected(&WEB_DEPLOYMENT.repeat(2), 23, "given twice");
    assert_rejected("Error: no such chart", 1, r#"no "kind""#);
}

fn build_elastic_input(source: &str, units: &str) -> String {
    let header = "apiVersion: autoscaling.alibabacloud.com/v1beta1\nkind: ElasticWorkload\nmetadata: {name: split}";
    format!(
        "{header}\nspec: {{sourceTarget: {{kind: Deployment, name: {source}}}, elasticUnit: [{units}]}}\n---\n{WEB_DEPLOYMENT}"
    )
}

#[test]
fn errors_in_defaults_and_elastic_workloads_are_reported() {
    let build_limit_range =
        |item| format!("apiVersion: v1\nkind: LimitRange\nmetadata: {{name: a}}\nspec:\n  limits:\n  - {item}");
    assert_rejected(&build_limit_range("{type: Container, default: {memory: 512m}}"), 6, "did you mean 512Mi");
    assert_rejected(&build_limit_range("{type: container, default: {memory: 1Gi}}"), 6, "one of Container, Pod");
    let class = "apiVersion: node.k8s.io/v1\nkind: RuntimeClass\nmetadata: {name: a}\noverhead: {podFixed: {cpu: 1Gi}}";
    assert_rejected(class, 4, "a unit of memory");
    assert_rejected(
        &build_elastic_input("web", "{name: a, min: 3, max: 2}"),
        4,
        "spec.elasticUnit[0].min: 3 is above max",
    );
    assert_rejected(
        &build_elastic_input("web", "{name: a}").replace("Workload", "WorkLoad"),
        2,
        r#"mean "ElasticWorkload"?"#,
    );
}

#[test]
fn objects_without_effect_cause_a_warning() {
    let build_autoscaler = |target| {
        let spec = format!("{{minReplicas: 5, maxReplicas: 9, scaleTargetRef: {{{target}}}}}");
        format!("---\napiVersion: autoscaling/v2\nkind: HorizontalPodAutoscaler\nmetadata: {{name: a}}\nspec: {spec}\n")
    };
    let kustomization = "---\napiVersion: kustomize.config.k8s.io/v1beta1\nkind: Kustomization\nresources: [web.yaml]";
    for (input, warning) in [
        (
            build_elastic_input("wbe", "{name: a}"),
            r#"input:1: this scales the Deployment "wbe" of "default", which the input lacks"#,
        ),
        (
            WEB_DEPLOYMENT.to_owned() + &build_autoscaler("kind: StatefulSet, name: web"),
            "input:24: this scales the StatefulSet",
        ),
        (WEB_DEPLOYMENT.to_owned() + kustomization, "input:24: the plan does not follow this Kustomization"),
    ] {
        let CommandOutput { exit_code, stderr, .. } = run_plan_command(&["-f", "-"], input);
        assert!(exit_code == 0 && stderr.contains(warning), "{stderr}");
    }
    let valid = build_elastic_input("web", "{name: a}") + &build_autoscaler("kind: ElasticWorkload, name: split");
    assert_eq!(run_plan_command(&["-f", "-"], valid).stderr, "");
}

#[test]
fn json_errors_have_line_numbers() {
    let json = format!("{:#}", serde_saphyr::from_str::<Value>(WEB_DEPLOYMENT).unwrap());
    let find_line = |word| json.lines().position(|line| line.contains(word)).unwrap() + 1;
    assert_rejected(&json.replace("requests", "request"), find_line("requests"), "unknown field");
    assert_rejected(&json.replace("512Mi", "512MB"), find_line("512Mi"), "unknown unit");
    assert_rejected(&json.replace("\"busybox\",", "\"busybox\""), find_line("busybox") + 1, "invalid");
}

#[test]
fn misindenting_one_line_never_changes_the_plan_silently() {
    let expected = run_plan_command(&["-f", "-"], WEB_DEPLOYMENT).stdout;
    let lines: Vec<&str> = WEB_DEPLOYMENT.lines().collect();
    let unindented = lines.iter().map(|line| line.trim_start()).collect::<Vec<_>>().join("\n");
    let shifted = lines.iter().enumerate().flat_map(|(index, line)| {
        let shifts = [line.trim_start().to_owned(), line.replacen("  ", "", 1), format!("  {line}")];
        shifts.map(|shift| [&lines[..index], &[&shift], &lines[index + 1..]].concat().join("\n"))
    });
    for input in shifted.chain([unindented]) {
        let CommandOutput { exit_code, stdout, stderr } = run_plan_command(&["-f", "-"], &input);
        assert!(stdout == expected || (exit_code == 2 && stderr.contains("standard input:")), "{input}\n{stdout}");
    }
}

#[test]
fn unknown_fields_can_be_warnings() {
    let input = format!("{WEB_DEPLOYMENT}      ofTomorrow: true\n");
    assert_rejected(&input, 23, "ofTomorrow");
    assert_eq!(count_pods(&plan_input(&["--validate=warn"], &input), "nodes", "web"), 3);
    assert!(
        run_plan_command(&["--validate=warn", "-f", "-"], &input).stderr.contains("standard input:23: unknown field")
    );
}

#[test]
fn input_above_a_limit_is_rejected() {
    assert_rejected(&WEB_DEPLOYMENT.replace("replicas: 3", "replicas: 2000000000"), 1, "more than 1000000 pods");
    assert_rejected(&format!("a: {}", "[".repeat(200) + &"]".repeat(200)), 1, "at most 128 deep");
    assert_rejected(&"[".repeat(100_000), 1, "");
    assert_rejected(&format!(r#"{{"a": [{}0]}}"#, "0,".repeat(300_000)), 1, "at most 250000 values");

    let build_level = |index: usize| format!("k{index}: &k{index} [{}]\n", format!("*k{},", index - 1).repeat(10));
    let build_levels = |last| format!("k0: &k0 x\n{}", (1..=last).map(build_level).collect::<String>());
    assert_rejected(&build_levels(30), 7, "at most 250000 values");
    let item = "- {apiVersion: a.example/v1, kind: A, data: *k4}\n";
    let stderr = run_plan_command(&["-f", "-"], format!("{}items:\n{}", build_levels(4), item.repeat(1000))).stderr;
    assert!(stderr.contains("at most 10000000 values"), "{stderr}");

    let items_without_kind = format!("[{}0],", "0,".repeat(200_000)).repeat(26);
    assert_rejected(
        &format!(r#"{{"kind": "PodList", "items": [{items_without_kind}0]}}"#),
        1,
        "at most 5000000 values",
    );
    assert_rejected(&build_elastic_input("web", &"{name: a},".repeat(101)), 4, "at most 100 units");

    // Only the sum of the sizes exceeds the limit, and neither file is read.
    let huge = tempfile::NamedTempFile::new().unwrap();
    huge.as_file().set_len(1100 << 20).unwrap();
    let path = huge.path().to_str().unwrap();
    let stderr = run_plan_command(&["-f", path, path], "").stderr;
    assert!(stderr.contains("larger than 2 GiB") && !stderr.contains(path), "{stderr}");
}

#[test]
fn empty_input_is_an_error_but_an_empty_list_is_not() {
    let CommandOutput { exit_code, stderr, .. } = run_plan_command(&["-f", "-"], "# nothing\n");
    assert!(exit_code == 2 && stderr.contains("no Kubernetes objects"), "{stderr}");
    assert_eq!(plan_input(&[], crate::serialize_list(&[]))["hourlyCost"], 0.0);
}
