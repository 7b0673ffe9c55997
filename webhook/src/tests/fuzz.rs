//! Corrupted reviews: none causes a panic, and every returned patch applies to its pod.

use proptest::{
    prelude::*,
    sample::{Index, select},
    test_runner::{RngSeed, TestCaseResult, TestRunner},
};

use super::{mutation::generate_pods, *};

/// Lists the JSON pointer of every value in `value`.
fn list_pointers(value: &Value) -> Vec<String> {
    let children: Vec<(String, &Value)> = match value {
        Value::Object(map) => {
            map.iter().map(|(key, child)| (key.replace('~', "~0").replace('/', "~1"), child)).collect()
        }
        Value::Array(list) => list.iter().enumerate().map(|(index, child)| (index.to_string(), child)).collect(),
        _ => Vec::new(),
    };
    let descendants = children
        .into_iter()
        .flat_map(|(key, child)| list_pointers(child).into_iter().map(move |suffix| format!("/{key}{suffix}")));
    descendants.chain([String::new()]).collect()
}

fn generate_edge_values() -> impl Strategy<Value = Value> {
    let empty = [json!(null), json!(""), json!([]), json!({}), json!([null]), json!([{}]), json!({"": ""})];
    let extreme = [json!(true), json!(-1), json!(i32::MIN), json!(u64::MAX), json!(1e300), json!("9e999999999")];
    prop_oneof![select(empty.to_vec()), select(extreme.to_vec()), r"\PC{0,8}".prop_map(Value::from)]
}

fn generate_annotations() -> impl Strategy<Value = (String, String)> {
    let names =
        ["family-inclusions", "family-exclusions", "gpu-skus", "type-regexp", "offerings", "max-cost", "max-gpus"];
    let values = r#"(spot|on-demand|m5|1e308|[0-9]{1,25}|\{999\}|[-., $^*+?|()\[\]\\"\n]|\PC){0,6}"#;
    (select(names.to_vec()).prop_map(|name| format!("{}instance-{name}", labels::LUNA_NODE_PREFIX)), values)
}

/// Posts each of `bodies` to both paths. `check` receives each response, or `None` for status 400.
fn fuzz_webhook(bodies: impl Strategy<Value = Vec<u8>>, check: impl Fn(Option<Value>) -> TestCaseResult) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let webhook = runtime.block_on(async { WebhookFixture::new() });
    let _scaler = runtime.block_on(webhook.start_scaler());
    // `PROPTEST_CASES` and `PROPTEST_RNG_SEED` override these values.
    let config = ProptestConfig { cases: 1_000, rng_seed: RngSeed::Fixed(3), ..ProptestConfig::default() };
    let result = TestRunner::new(proptest::test_runner::contextualize_config(config)).run(&bodies, |body| {
        for path in ["/mutate", "/validate"] {
            let (status, response_body) = runtime.block_on(webhook.post(path, body.clone()));
            prop_assert!(matches!(status, StatusCode::OK | StatusCode::BAD_REQUEST), "{status}");
            let response = (status == StatusCode::OK)
                .then(|| serde_json::from_str::<Value>(&response_body).unwrap()["response"].take());
            if let Some(response) = response.as_ref().filter(|response| response.get("patch").is_some())
                && let Ok(review) = serde_json::from_slice::<Value>(&body)
            {
                apply_patch(&review["request"]["object"], response);
            }
            check(response)?;
        }
        Ok(())
    });
    result.unwrap();
}

#[test]
fn corrupted_bytes_cause_no_panic() {
    let corruptions = prop::collection::vec(any::<(Index, u8)>(), 1..3);
    let bodies = (generate_pods(), corruptions).prop_map(|(pod, corruptions)| {
        let mut body = build_create_review(&pod).to_string().into_bytes();
        corruptions.into_iter().for_each(|(index, byte)| *index.get_mut(&mut body) = byte);
        body
    });
    fuzz_webhook(bodies, |_| Ok(()));
}

#[test]
fn edge_values_in_pods_and_workloads_cause_no_panic() {
    let unit = merge_json(json!({"name": "a", "min": 1, "labels": {"a": "b"}}), build_node_affinity(labels::ZONE));
    let reviews = (generate_pods(), 0..4).prop_map(move |(pod, variant)| match variant {
        0 => build_update_review(&build_deployment(&pod), &build_deployment(&pod)),
        1 => build_create_review(&json!({"kind": "ElasticWorkload", "spec": {
            "sourceTarget": {"kind": "Deployment", "name": "web"},
            "elasticUnit": [unit],
        }})),
        _ => build_create_review(&pod),
    });
    let bodies = (reviews, prop::collection::vec((any::<Index>(), generate_edge_values()), 1..3)).prop_map(
        |(mut review, changes)| {
            for (index, value) in changes {
                let pointer = index.get(&list_pointers(&review)).clone();
                *review.pointer_mut(&pointer).unwrap() = value;
            }
            review.to_string().into_bytes()
        },
    );
    fuzz_webhook(bodies, |_| Ok(()));
}

#[test]
fn no_annotation_causes_a_denial_or_a_multiline_warning() {
    let bodies = prop::collection::vec(generate_annotations(), 1..3).prop_map(|annotations| {
        let annotations: Value = annotations.into_iter().collect();
        build_create_review(&build_pod(json!({"metadata": {"annotations": annotations}}))).to_string().into_bytes()
    });
    fuzz_webhook(bodies, |response| {
        let response = response.unwrap();
        prop_assert_eq!(&response["allowed"], true);
        prop_assert!(!response["warnings"][0].as_str().unwrap_or_default().contains(char::is_control));
        Ok(())
    });
}
