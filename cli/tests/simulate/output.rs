//! The flags, and the table and the JSON.

use serde_json::{Value, json};

use crate::{build_deployment, build_recording, run_berth};

const CATALOG: &str = "\
instance_type,arch,vcpus,memory_mib,nvidia_gpus,gpu_model,max_pods,allocatable_cpu_milli,allocatable_memory_mib,usd_per_hour
c6a.xlarge,amd64,4,8192,0,,58,4000,7168,1
m5.2xlarge,amd64,8,32768,0,,58,7900,30000,4
";

fn build_document() -> String {
    let steps = [
        json!({"at": 0, "action": "create", "object": build_deployment("web", 2, "3")}),
        json!({"at": 3600, "action": "end"}),
    ];
    json!({"name": "hour", "steps": steps}).to_string()
}

fn run_simulate(trace: &str, flags: &str, files: &[(&str, &str)]) -> Result<String, String> {
    let files = [files, &[("trace.json", trace), ("catalog.csv", CATALOG)]].concat();
    run_berth(&format!("simulate --trace trace.json --catalog catalog.csv --boot-seconds 10 {flags}"), &files)
}

fn simulate_to_json(trace: &str, flags: &str, files: &[(&str, &str)]) -> Value {
    serde_json::from_str(&run_simulate(trace, &format!("{flags} -o json"), files).unwrap()).unwrap()
}

#[track_caller]
fn assert_between(value: &Value, min: f64, max: f64) {
    assert!(value.as_f64().is_some_and(|value| (min..=max).contains(&value)), "{value} is not from {min} to {max}");
}

#[test]
fn json_has_the_fixed_fields() {
    let report = simulate_to_json(&build_document(), "--all --zones a,b --seed 7", &[]);
    assert_eq!(
        [&report["nodesLaunched"], &report["evictions"], &report["savedDollars"]],
        [&json!(2), &json!(0), &json!(null)]
    );
    assert_between(&report["dollars"], 1.99, 2.0);
    assert_between(&report["lowerBoundDollars"], 1.49, 1.5);
    assert_between(&report["pendingPodSeconds"], 20.0, 30.0);
    assert_between(&report["latencySeconds"]["p50"], 10.0, 15.0);
    assert_between(&report["latencySeconds"]["p99"], 10.0, 15.0);
}

#[test]
fn a_trace_without_opted_in_pods_is_an_error_that_names_the_flag() {
    let error = run_simulate(&build_document(), "", &[]).unwrap_err();
    assert!(error.contains("no pod of the trace has opted in") && error.contains("--all"), "{error}");
}

#[test]
fn a_truncated_trace_names_its_file_and_line() {
    let error = run_simulate("{\"steps\": [\n{\"at\": 1", "--all", &[]).unwrap_err();
    assert_eq!(error, "error: trace.json:2: the JSON is truncated at column 8\n");
}

#[test]
fn manifests_count_against_the_limit_on_pods() {
    let files = [("huge.json", &*build_deployment("huge", 149_999, "1").to_string())];
    let error = run_simulate(&build_document(), "--all -f huge.json", &files).unwrap_err();
    assert_eq!(error, "error: --filename: this asks for 150001 pods, and the limit is 150000\n");
}

#[test]
fn each_comparison_changes_only_its_own_configuration() {
    let mut agent = build_deployment("agent", 1, "1500m");
    agent["kind"] = "DaemonSet".into();
    agent["spec"].as_object_mut().unwrap().remove("replicas");
    let files = [("agent.json", &*agent.to_string()), ("values.yaml", "limits: {nodes: 1}")];
    let flags = "--all --compare aws.diskPrice=9.125 --compare-config values.yaml --compare-filename agent.json";
    let report = simulate_to_json(&build_document(), flags, &files);
    let [with_disk, limited, with_agent] = &report["comparisons"].as_array().unwrap()[..] else { panic!("{report}") };
    assert_between(&report["dollars"], 1.99, 2.0);
    assert_between(&with_disk["dollars"], 3.98, 4.0);
    assert_eq!((&limited["configuration"], &limited["unscheduled"][0]["count"]), (&json!("values.yaml"), &json!(1)));
    assert_eq!(with_agent["instanceTypes"][0]["instanceType"], "m5.2xlarge");
    assert_eq!(simulate_to_json(&build_document(), "--all -f agent.json", &files)["dollars"], with_agent["dollars"]);
}

#[test]
fn a_pool_decides_the_nodes_and_its_class_their_disks() {
    let build_pool = |api_version: &str| {
        let requirements = [json!({"key": "karpenter.sh/capacity-type", "operator": "In", "values": ["spot"]})];
        let class = json!({"group": "karpenter.k8s.aws", "kind": "EC2NodeClass", "name": "large-disk"});
        let startup_taints = [json!({"key": "example.com/starting", "effect": "NoSchedule"})];
        let template =
            json!({"spec": {"requirements": requirements, "nodeClassRef": class, "startupTaints": startup_taints}});
        json!({"apiVersion": api_version, "kind": "NodePool", "metadata": {"name": "spot"}, "spec": {"template": template}}).to_string()
    };
    let disk = json!({"deviceName": "/dev/xvda", "ebs": {"volumeSize": "160Gi"}});
    let spec = json!({"amiSelectorTerms": [{"alias": "al2023@latest"}], "blockDeviceMappings": [disk]});
    let class = json!({"apiVersion": "karpenter.k8s.aws/v1", "kind": "EC2NodeClass", "metadata": {"name": "large-disk"}, "spec": spec});
    let [own, karpenters] = ["berth.dev/v1alpha1", "karpenter.sh/v1"].map(build_pool);
    let files = [("own.json", &*own), ("karpenter.json", &karpenters), ("class.json", &class.to_string())];
    // Spot is half the price. A disk of 80 GiB costs $1 an hour, and with 160 GiB one m5.2xlarge is the cheapest.
    for (flags, dollars, bound) in [("--all -f own.json", 3.0, 2.25), ("-f karpenter.json class.json", 4.0, 3.04)] {
        let report = simulate_to_json(&build_document(), &format!("{flags} --set aws.diskPrice=9.125"), &files);
        assert_between(&report["dollars"], dollars * 0.99, dollars);
        assert_between(&report["lowerBoundDollars"], bound * 0.99, bound);
        assert_eq!((&report["instanceTypes"][0]["capacityType"], &report["unscheduled"]), (&json!("spot"), &json!([])));
    }
}

#[test]
fn a_recording_is_compared_with_its_own_nodes() {
    let report = simulate_to_json(&build_recording("shop", 4, 60), "--all", &[]);
    assert_eq!((&report["recorded"]["dollars"], &report["hourlyCost"][0]), (&json!(16.0), &json!(4.0)));
    assert_between(&report["savedDollars"], 12.7, 13.0);
    assert_eq!(report["namespaces"][0]["namespace"], "shop");
    let table = run_simulate(&build_recording("shop", 4, 60), "--all", &[]).unwrap();
    assert!(table.starts_with("berth would save $9,3") && table.contains("nodes cost $16.00"), "{table}");
}

#[test]
fn no_saving_is_claimed_for_pods_that_berth_did_not_run() {
    let mut opted_in = build_deployment("api", 1, "1");
    opted_in["spec"]["template"]["metadata"]["labels"]["elotl-luna"] = "true".into();
    let files = [("api.json", &*opted_in.to_string()), ("huge.json", &build_deployment("huge", 1, "64").to_string())];
    let partial = simulate_to_json(&build_recording("shop", 4, 60), "-f api.json", &files);
    assert_eq!((&partial["savedDollars"], &partial["notOptedIn"]), (&json!(null), &json!(["shop/web"])));
    let table = run_simulate(&build_recording("shop", 4, 60), "--all -f huge.json", &files).unwrap();
    assert!(table.starts_with("berth would save at most") && table.contains("huge ×1. Why: "), "{table}");
}

#[test]
fn equal_input_gives_equal_output_and_names_stay_text() {
    let recording = build_recording("<script>\u{1b}", 6, 60);
    for format in ["table", "json", "html"] {
        let flags = format!("--all --compare dedicatedNodes=false -o {format}");
        let [first, second] = [(); 2].map(|()| run_simulate(&recording, &flags, &[]).unwrap());
        assert_eq!(first, second);
        assert!(
            !first.contains('\u{1b}') && first.contains(if format == "html" { "&lt;script&gt;" } else { "<script>" })
        );
        assert!(format != "html" || !first.contains("<script"));
    }
}
