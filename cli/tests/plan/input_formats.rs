//! Every common encoding and layout of a manifest gives the same plan.

use std::fs;

use serde_json::{Value, json};

use crate::{WEB_DEPLOYMENT, apply_merge_patch, build_pod, count_pods, plan_input, run_plan_command, serialize_list};

const SERVICE: &str = "apiVersion: v1\nkind: Service\nmetadata: {name: web}\nspec: {ports: [{port: 80}]}\n";

#[test]
fn every_input_format_gives_the_same_plan() {
    let expected = plan_input(&[], WEB_DEPLOYMENT);
    assert_eq!(count_pods(&expected, "nodes", "web"), 3);
    let object: Value = serde_saphyr::from_str(WEB_DEPLOYMENT).unwrap();
    let without_kind = apply_merge_patch(object.clone(), json!({"kind": null, "apiVersion": null}));
    let indented = WEB_DEPLOYMENT.replace('\n', "\n  ");
    let merge_key_yaml = "        resources:\n          limits: &most {cpu: 2, memory: 512Mi}\n          requests:\n            <<: *most\n";
    let texts = [
        ("CRLF", WEB_DEPLOYMENT.replace('\n', "\r\n")),
        ("a byte-order mark", format!("\u{feff}{WEB_DEPLOYMENT}")),
        (
            "helm template",
            format!("---\n# Source: a.yaml\n---\n# Source: b.yaml\n{SERVICE}---\n{WEB_DEPLOYMENT}...\n---\n\n"),
        ),
        ("an unquoted label", WEB_DEPLOYMENT.replace("'true'", "true")),
        ("a number for a quantity", WEB_DEPLOYMENT.replace("500m", "0.5").replace("512Mi", "536870912")),
        ("a quoted number", WEB_DEPLOYMENT.replace("replicas: 3", "replicas: '3'")),
        (
            "nulls",
            WEB_DEPLOYMENT.replace("  name: web\n", "  name: web\n  creationTimestamp: null\n  labels:\n")
                + "status: {}\n",
        ),
        (
            "YAML 1.1",
            format!("{WEB_DEPLOYMENT}      hostPID: no\n      volumes: [{{name: a, secret: {{defaultMode: 0644}}}}]\n"),
        ),
        ("an alias", WEB_DEPLOYMENT.replace("name: web", "name: &name web").replace("app: web", "app: *name")),
        (
            "a merge key",
            WEB_DEPLOYMENT
                .replace("        resources:\n          requests:\n", merge_key_yaml)
                .replace("            memory: 512Mi\n", ""),
        ),
        ("a newer status", format!("{WEB_DEPLOYMENT}status:\n  ofTomorrow: 1\n")),
        (
            "kubectl get -o yaml",
            format!("apiVersion: v1\nitems:\n- {indented}\nkind: List\nmetadata:\n  resourceVersion: ''\n"),
        ),
        ("an object twice", format!("{}---\n{WEB_DEPLOYMENT}", WEB_DEPLOYMENT.replace("replicas: 3", "replicas: 9"))),
        ("JSON", format!("{object:#}")),
        ("a JSON List", serialize_list(std::slice::from_ref(&object))),
        ("a JSON array", json!([object]).to_string()),
        ("a JSON stream", format!("{}\n{object}", serialize_list(&[]))),
        ("JSON in a YAML stream", format!("{object}\n---\n{SERVICE}")),
        ("flow YAML", object.to_string().replace("\"kind\":", "kind: ")),
        (
            "a typed List",
            json!({"apiVersion": "apps/v1", "items": [without_kind], "kind": "DeploymentList"}).to_string(),
        ),
    ];
    let utf16 = format!("\u{feff}{WEB_DEPLOYMENT}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let latin1 = [b"# caf\xe9\n", WEB_DEPLOYMENT.as_bytes()].concat();
    let bytes = [("UTF-16", utf16), ("a comment in Latin-1", latin1)];
    for (description, input) in
        texts.map(|(description, text)| (description, text.into_bytes())).into_iter().chain(bytes)
    {
        println!("{description}");
        assert_eq!(plan_input(&[], input), expected, "{description}");
    }
}

#[test]
fn yaml_that_starts_as_json_is_read_once() {
    let unnamed = apply_merge_patch(build_pod("run", "1"), json!({"metadata": {"name": null, "generateName": "run-"}}));
    assert_eq!(count_pods(&plan_input(&[], format!("{unnamed}\n---\n{unnamed}\n")), "nodes", "run"), 2);
}

#[test]
fn directories_are_read_as_in_kubectl() {
    let directory = tempfile::tempdir().unwrap();
    fs::create_dir(directory.path().join("deeper")).unwrap();
    fs::write(directory.path().join("web.yml"), WEB_DEPLOYMENT).unwrap();
    fs::write(directory.path().join("README.md"), "not: [a manifest").unwrap();
    fs::write(directory.path().join("deeper/deep.json"), build_pod("deep", "1").to_string()).unwrap();
    let path = directory.path().to_str().unwrap();
    let count_by_workload = |plan| ["piped", "web", "deep"].map(|workload| count_pods(&plan, "nodes", workload));
    assert_eq!(count_by_workload(plan_input(&[path], build_pod("piped", "1").to_string())), [1, 3, 0]);
    assert_eq!(count_by_workload(plan_input(&["-R", "-f", path], "")), [0, 3, 1]);

    let missing = run_plan_command(&["-f", &format!("{path}/gone.yaml")], "");
    assert!(missing.exit_code == 2 && missing.stderr.contains("gone.yaml"), "{}", missing.stderr);
}
