//! The HTML page.

use serde_json::{Value, json};

use crate::{build_controller, run_plan_command, serialize_list};

fn render_page(objects: &[Value]) -> String {
    let output = run_plan_command(&["-o", "html", "-f", "-", "--validate=warn"], serialize_list(objects));
    assert!(output.stdout.starts_with("<!DOCTYPE html>"), "{}", output.stderr);
    output.stdout
}

fn build_deployment(namespace: &str, name: &str, replicas: u32, cpu: &str) -> Value {
    let mut deployment = build_controller("Deployment", "app", replicas, cpu);
    deployment["metadata"] = json!({"namespace": namespace, "name": name});
    deployment
}

#[test]
fn the_page_draws_each_node_and_its_costs_sum_to_the_total() {
    let objects = [
        build_deployment("shop", "web", 3, "3"),
        build_deployment("search", "index", 2, "500m"),
        build_controller("DaemonSet", "agent", 0, "100m"),
    ];
    let (page, plan) = (render_page(&objects), crate::plan_objects(&objects));
    assert_eq!(page.matches(r#"class="node""#).count(), plan["nodes"].as_array().unwrap().len());

    let table = page.split("Cost by namespace").nth(1).unwrap().split("</table>").next().unwrap();
    let row = regex::Regex::new(r"<th>([^<]+)</th><td class=.bar.>.*?<td>\$([\d.]+)</td>").unwrap();
    let (labels, dollars): (Vec<_>, Vec<f64>) =
        row.captures_iter(table).map(|row| (row[1].to_owned(), row[2].parse::<f64>().unwrap())).unzip();
    assert_eq!(labels, ["shop", "search", "DaemonSets", "Idle capacity"]);
    assert!((dollars.iter().sum::<f64>() - plan["hourlyCost"].as_f64().unwrap() * 730.0).abs() < 0.03, "{dollars:?}");
}

#[test]
fn names_stay_text() {
    let name = "\"><script>alert(1)</script>\u{202e}";
    let page = render_page(&[build_deployment(name, name, 1, "1"), build_deployment("default", name, 1, "9000")]);
    assert!(!page.contains("<script") && !page.contains('\u{202e}'), "{page}");
    assert!(page.contains(r"<th>&quot;&gt;&lt;script&gt;alert(1)&lt;/script&gt;\u{202e}</th>"), "{page}");
}
