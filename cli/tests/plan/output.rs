//! The table, the JSON and the exit status.

use serde_json::json;

use crate::{WEB_DEPLOYMENT, build_controller, build_pod, plan_input, run_plan_command, serialize_list};

const CATALOG: &str = "\
instance_type,arch,vcpus,memory_mib,nvidia_gpus,gpu_model,max_pods,allocatable_cpu_milli,allocatable_memory_mib,usd_per_hour
c6a.large,amd64,2,4096,0,,29,2000,3072,0.0765
";

fn with_catalog<T>(text: &str, run: impl FnOnce(&str) -> T) -> T {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    run(file.path().to_str().unwrap())
}

#[test]
fn json_has_the_fixed_fields() {
    let input = format!("{WEB_DEPLOYMENT}---\n{}", build_pod("huge", "9000"));
    let plan = with_catalog(CATALOG, |catalog| plan_input(&["--catalog", catalog, "--zones", "eu-west-1b"], input));
    let node = &plan["nodes"][0];
    assert_eq!((&node["instanceType"], &node["zone"]), (&json!("c6a.large"), &json!("eu-west-1b")));
    assert_eq!(node["pods"], json!([{"namespace": "default", "workload": "web", "count": 3}]));
    assert_eq!(plan["hourlyCost"], 0.0765);
    let unplaced = &plan["unplaced"][0];
    assert_eq!(
        [&unplaced["namespace"], &unplaced["workload"], &unplaced["count"]],
        [&json!("default"), &json!("huge"), &json!(1)]
    );
    assert!(unplaced["reason"].as_str().unwrap().contains("cpu=9000"), "{unplaced}");
}

#[test]
fn the_table_shows_nodes_totals_and_remediations() {
    let input = format!("{WEB_DEPLOYMENT}---\n{}", build_pod("huge", "9000"));
    let table = with_catalog(CATALOG, |catalog| run_plan_command(&["--catalog", catalog, "-f", "-"], input));
    assert_eq!(table.exit_code, 1);
    let expected_fragments = [
        "c6a.large",
        "us-east-1a",
        "0.0765",
        "████████░░  75%",
        "█████░░░░░  50%",
        "web ×3",
        "$0.0765 an hour",
        "$55.84 a month",
        "above the lower bound",
        "huge",
        "lower the requests",
    ];
    for fragment in expected_fragments {
        assert!(table.stdout.contains(fragment), "{fragment} is not in\n{}", table.stdout);
    }
}

#[test]
fn only_limits_that_are_set_apply() {
    let input = serialize_list(&[build_controller("Deployment", "many", 100, "60")]);
    assert!(plan_input(&[], &input)["hourlyCost"].as_f64().unwrap() > 100.0);
    let limited = plan_input(&["--set", "limits.hourlyCost=10"], &input);
    assert!(limited["hourlyCost"].as_f64().unwrap() <= 10.0);
    assert!(limited["unplaced"][0]["reason"].as_str().unwrap().contains("limits.hourlyCost"));
}

#[test]
fn a_catalog_from_a_spreadsheet_gives_the_same_plan() {
    let plan = |text: &str| with_catalog(text, |catalog| plan_input(&["--catalog", catalog], WEB_DEPLOYMENT));
    assert_eq!(plan(&format!("\u{feff}{}", CATALOG.replace('\n', "\r\n"))), plan(CATALOG));
    let invalid = with_catalog(&CATALOG.replace("2000", "2 cores"), |catalog| {
        run_plan_command(&["--catalog", catalog, "-f", "-"], WEB_DEPLOYMENT)
    });
    assert!(invalid.exit_code == 2 && invalid.stderr.contains("line 2"), "{}", invalid.stderr);
}

#[test]
fn equal_nodes_share_a_table_row() {
    let input = serialize_list(&[build_controller("Deployment", "api", 30, "2")]);
    for setting in ["reuseBinSelectNodes=true", "reuseBinSelectNodes=false"] {
        let table = run_plan_command(&["--set", setting, "-f", "-"], &input).stdout;
        let rows = table.lines().filter(|line| line.contains("api ×"));
        let node_counts: Vec<_> = rows.map(|row| row.split_whitespace().next().unwrap()).collect();
        assert_eq!(node_counts, ["10"; 3], "{table}");
    }
}
