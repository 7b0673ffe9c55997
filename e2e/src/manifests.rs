//! The chart and the examples, built into the binary, and the chart's files that are generated from the types.

use berth_api::launch::Launch;
use berth_config::Settings;
use include_dir::{Dir, include_dir};
use kube::{CustomResourceExt, ResourceExt};
use schemars::{Schema, generate::SchemaSettings, transform::RecursiveTransform};
use serde_json::{Value, json};

pub static CHART: Dir = include_dir!("$CARGO_MANIFEST_DIR/../manifests/chart");
pub static EXAMPLES: Dir = include_dir!("$CARGO_MANIFEST_DIR/../manifests/examples");

/// The text of `manifests/examples/NAME.yaml`.
pub fn get_example(name: &str) -> anyhow::Result<&'static str> {
    let text = EXAMPLES.get_file(format!("{name}.yaml")).and_then(|file| file.contents_utf8());
    text.ok_or_else(|| anyhow::anyhow!("there is no example named {name}"))
}

/// `base` after a JSON merge patch.
pub fn apply_merge_patch(mut base: Value, patch: Value) -> Value {
    json_patch::merge(&mut base, &patch);
    base
}

/// Each generated file's path in the chart, and its text.
pub fn generate_chart_files() -> anyhow::Result<Vec<(String, String)>> {
    // Draft 7 is the newest that Helm 3 reads.
    let settings = SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true);
    let generator = settings.with_transform(RecursiveTransform(allow_fraction_as_text)).into_generator();
    let mut schema = generator.into_root_schema_for::<Settings>().to_value();
    // Elsewhere an unknown value is only a warning, but a limit that is ignored costs money.
    schema["properties"]["limits"]["additionalProperties"] = false.into();

    let mut files = vec![("values.schema.json".to_owned(), format!("{schema:#}\n"))];
    let crds = vec![
        Launch::crd(),
        berth_api::elastic_workload::ElasticWorkload::crd(),
        berth_api::node_class::EC2NodeClass::crd(),
        berth_api::node_pool::NodePool::crd(),
        berth_api::node_overlay::NodeOverlay::crd(),
    ];
    for crd in crds {
        files.push((format!("crds/{}.yaml", crd.name_any()), serde_saphyr::to_string(&crd)?));
    }
    Ok(files)
}

/// Helm's `--set` passes `0.5` on as a string.
fn allow_fraction_as_text(schema: &mut Schema) {
    if schema.get("type").is_some_and(|kind| kind == "number") {
        schema.insert("type".into(), json!(["number", "string"]));
        schema.insert("pattern".into(), json!(r"^[0-9]*\.?[0-9]+$"));
    }
}
