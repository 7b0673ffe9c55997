//! Corrupted manifests cause no panic, and each error names the file and the line.

use berth_config::Settings;
use proptest::{
    prelude::*,
    sample::{Index, select},
    test_runner::RngSeed,
};

use super::*;

const EXAMPLES: [&str; 4] = [
    include_str!("../../../../manifests/examples/elastic-workload.yaml"),
    include_str!("../../../../manifests/examples/gpu-job.yaml"),
    include_str!("../../../../manifests/examples/rejected.yaml"),
    include_str!("../../../../manifests/examples/zone-affinity.yaml"),
];

fn generate_manifest() -> impl Strategy<Value = String> {
    let as_json = |yaml| serde_json::to_string_pretty(&serde_saphyr::from_multiple::<serde_json::Value>(yaml).unwrap());
    select(EXAMPLES.into_iter().flat_map(|yaml| [yaml.to_owned(), as_json(yaml).unwrap()]).collect::<Vec<_>>())
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 500, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_corrupted_manifest_is_loaded_or_rejected_with_a_line_number(
        manifest in generate_manifest(),
        edits in prop::collection::vec(
            (any::<Index>(), 0..12_usize, r#"(\n|  |: |- |---\n|&a |\*a|<<: |null|99999999999|items|[\[\]{}"',#|!?\t\ré0-]){0,3}"#),
            1..4,
        ),
    ) {
        let mut text: Vec<char> = manifest.chars().collect();
        for (offset, removed_count, inserted) in edits {
            let offset = offset.index(text.len());
            text.splice(offset..text.len().min(offset + removed_count), inserted.chars());
        }
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, String::from_iter(text)).unwrap();
        for validate in [ValidationMode::Strict, ValidationMode::Warn] {
            let files = ManifestArgs { filename: vec![file.path().into()], recursive: false, validate };
            if let Err(error) = files.load_objects(AdmissionSimulator { settings: &Settings::default(), all_opted_in: true }) {
                let error = error.to_string();
                let line = error.strip_prefix(&format!("{}:", file.path().display())).and_then(|it| it.split_once(": "));
                prop_assert!(line.is_some_and(|(line, _)| line.parse::<usize>().is_ok()), "{}", error);
            }
        }
    }
}
