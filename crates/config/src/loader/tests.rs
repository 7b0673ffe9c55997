use std::io::Write;

use proptest::{prelude::*, test_runner::RngSeed};

use super::*;
use berth_api::{price::Price, quantity::Quantity, scalar::ConfigDuration};

/// Loads a file, which messages call `values.yaml`, and then the assignments.
fn try_load(file: impl AsRef<[u8]>, assignments: &[&str]) -> Result<LoadedSettings, String> {
    let mut values = tempfile::NamedTempFile::new().unwrap();
    values.write_all(file.as_ref()).unwrap();
    let normalize_path = |text: &str| text.replace(values.path().to_str().unwrap(), "values.yaml");
    let assignments: Vec<_> = assignments.iter().map(ToString::to_string).collect();
    match load_settings(&[values.path().to_owned()], &assignments) {
        Ok(loaded) => {
            Ok(LoadedSettings { warnings: loaded.warnings.iter().map(|text| normalize_path(text)).collect(), ..loaded })
        }
        Err(error) => {
            let cause = std::error::Error::source(&error).map(|cause| format!(": {cause}")).unwrap_or_default();
            Err(normalize_path(&format!("{error}{cause}")))
        }
    }
}

fn load_valid_settings(file: impl AsRef<[u8]>, assignments: &[&str]) -> Settings {
    let loaded = try_load(file, assignments).unwrap();
    assert_eq!(loaded.warnings, [""; 0]);
    loaded.settings
}

#[test]
fn the_defaults_round_trip() {
    assert_eq!(load_valid_settings(serde_json::to_string(&Settings::default()).unwrap(), &[]), Settings::default());
}

#[test]
fn indentation_with_unicode_spaces_is_rejected() {
    let spaces = ('\u{80}'..='\u{3000}').filter(|character| character.is_whitespace());
    for space in spaces.chain(['\u{200b}', '\u{2060}', '\u{feff}']) {
        for file in [
            format!("limits:\n{space}{space}hourlyCost: 0.3\n"),
            format!("limits:\n  {space}hourlyCost: 0.3\n"),
            format!("scaleDown:\n{space} consolidate: false\n"),
            format!("nodeLabels:\n {space}team: a\n"),
        ] {
            let error = try_load(&file, &[]).unwrap_err();
            assert!(error.starts_with("values.yaml:2: "), "{file:?}: {error}");
        }
    }
    assert!(try_load("limits:\n\u{a0}\u{a0}hourlyCost: 0.3\n", &[]).unwrap_err().contains("contains U+00A0"));
    assert_eq!(load_valid_settings("#\u{a0}a comment\nlimits:\n  nodes: 3\n", &[]).limits.nodes, Some(3));
}

#[test]
fn an_empty_file_warns_since_it_may_be_a_failed_export() {
    assert_eq!(try_load("# nothing\n", &[]).unwrap().warnings, ["values.yaml holds no settings"]);
}

#[test]
fn the_command_line_wins_over_a_file_and_null_restores_the_default() {
    let file = "dedicatedNodes: false\nlimits:\n  nodes: 5\n  cpu: 40\n  gpus: 2\n";
    let settings = load_valid_settings(file, &["limits.nodes=7,dedicatedNodes=null", "limits.gpus="]);
    assert_eq!((settings.limits.nodes, settings.limits.cpu, settings.limits.gpus), (Some(7), Some(40), None));
    assert!(settings.dedicated_nodes);
}

#[test]
fn assignments_are_read_as_helm_and_luna_users_type_them() {
    let settings = load_valid_settings(
        "aws: {}",
        &[
            "binSelectPodCpuThreshold=3.0,binSelectPodMemoryThreshold=2G",
            r"binPackingNodeTypeRegexp=^m\d{1,2}a.*$",
            "labels=a=b,c=d,placeNodeSelector=true",
            r"podAnnotations=e=f\,limits=h",
            r"nodeLabels.example\.com/team=007",
            "nodeTaints[0].key=batch,nodeTaints[0].effect=NoSchedule",
            "scaleDown.nodeUnneededDuration=90s,",
        ],
    );
    assert_eq!(settings.bin_select_pod_cpu_threshold, Quantity::from_units(3));
    assert_eq!(settings.bin_select_pod_memory_threshold, Quantity::from_units(2_000_000_000));
    assert_eq!(settings.bin_packing_node_type_regexp.unwrap().as_str(), r"^m\d{1,2}a.*$");
    assert_eq!(settings.labels.to_string(), "a=b,c=d");
    assert_eq!(settings.pod_annotations.to_string(), "e=f,limits=h");
    assert!(settings.place_node_selector);
    assert_eq!(settings.node_labels["example.com/team"], "007");
    assert_eq!(settings.node_taints[0].key, "batch");
    assert_eq!(settings.scale_down.node_unneeded_duration, ConfigDuration::seconds(90));
}

#[test]
fn a_list_is_written_with_or_without_braces() {
    let schema = serde_json::json!({"properties": {"zones": {"type": "array"}, "a": {}}});
    for argument in ["zones={x,y},a=1", "zones=x, y,a=1", "zones[1]=y,zones[0]=x,a=1"] {
        let values = set_flag::parse(&[argument.to_owned()], Schema::new(&schema)).unwrap();
        assert_eq!(values, serde_json::json!({"zones": ["x", "y"], "a": "1"}), "{argument}");
    }
}

#[test]
fn equivalent_encodings_and_notations_give_the_same_settings() {
    let clean =
        "dedicatedNodes: false\nlimits:\n  hourlyCost: 12.5\n  nodes: 8\nnodeLabels:\n  country: 'no'\n  tier: '1'\n";
    let expected = load_valid_settings(clean, &[]);
    assert_eq!(expected.limits.hourly_cost, Some(Price::from_micros(12_500_000)));

    let utf16 = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let forms = [
        format!("\u{feff}{}", clean.replace('\n', "\r\n")).into_bytes(),
        utf16,
        [b"# caf\xe9\n", clean.as_bytes()].concat(),
        format!("---\n# values\n---\n{clean}---\n").into_bytes(),
        clean.replace("limits:", "---\nlimits:").into_bytes(),
        clean.replace('\'', "").replace("false", "no").into_bytes(),
        clean.replace("false", "\"False\"").replace('8', "'8'").replace("12.5", "'12.5'").into_bytes(),
        clean.replace('8', "8.0").into_bytes(),
        clean.replace("  nodes: 8", "  <<: {nodes: 8}").into_bytes(),
        format!("{clean}aws:\nscaleDown: {{}}\n").into_bytes(),
    ];
    for form in forms {
        assert_eq!(load_valid_settings(&form, &[]), expected, "{}", String::from_utf8_lossy(&form));
    }
}

#[test]
fn an_unknown_setting_only_causes_a_warning() {
    let loaded =
        try_load("azure:\n  useSpot: true\naws:\n  fargateProfile: x\n", &["aws.clusterName=prod,colour=red"]).unwrap();
    assert_eq!(loaded.settings.aws.cluster_name, "prod");
    let mut warnings = loaded.warnings;
    warnings.sort();
    assert_eq!(
        warnings,
        [
            r#"--set: unknown setting "colour" is ignored"#,
            r#"values.yaml:1: unknown setting "azure" is ignored"#,
            r#"values.yaml:4: unknown setting "aws.fargateProfile" is ignored"#,
        ]
    );
}

#[test]
fn an_invalid_file_is_rejected_with_its_line_and_cause() {
    let cases = [
        ("\ndedicatedNode: false", r#"values.yaml:2: unknown setting "dedicatedNode": did you mean dedicatedNodes?"#),
        ("placeBoundPvc: false", "did you mean placeBoundPVC?"),
        ("scale_down: {}", "did you mean scaleDown?"),
        ("limit:\n  nodes: 3", "did you mean limits?"),
        ("limits:\nhourlyCost: 3", r#"values.yaml:2: unknown setting "hourlyCost": did you mean limits.hourlyCost?"#),
        ("limits:\ncpu: 3", "did you mean limits.cpu?"),
        ("aws:\n  dedicatedNodes: false", "did you mean dedicatedNodes?"),
        ("limits.nodes: 3", "write limits.nodes as nested keys"),
        ("limits:\n  nodes: 3\n  budget: 5", r#"values.yaml:3: unknown limit "limits.budget" would not be enforced"#),
        ("limits:\n  nodes: many", "values.yaml:2: bad value for limits.nodes: "),
        ("limits:\n  nodes: -1", "limits.nodes: it must be at least 0"),
        ("spotPriceRatioEstimate: 50", "spotPriceRatioEstimate: it must be at most 1"),
        ("binSelectPodMemoryThreshold: 8GB", r#"binSelectPodMemoryThreshold: "8GB" has the unknown unit "GB""#),
        ("scaleDown:\n  nodeUnneededDuration: 300", "values.yaml:2: bad value for scaleDown.nodeUnneededDuration"),
        ("dedicatedNodes: true\ndedicatedNodes: false", "values.yaml:2: not a file of settings in YAML: duplicate"),
        ("limits:\n\tnodes: 3", "values.yaml:2: not a file of settings in YAML: tabs"),
        ("limits:\n  nodes: 3\n---\nlimits:\n  nodes: x", "values.yaml:5: bad value for limits.nodes"),
        ("nodeTaints:\n- {key: a, effect: NoExecute}\n- key: b\n  effect: Never", "values.yaml:4: bad value"),
        ("nodeTaints:\n- key: a\n  valeu: b", r#"values.yaml:3: unknown setting "nodeTaints.0.valeu": did you mean"#),
        ("binSelectPodMemoryThreshold: 8", r#"memory "8" means 8 bytes; did you mean 8Mi or 8Gi?"#),
        ("binPackingNodeMemory: 512m", "means 0.512 bytes"),
        ("aws:\n  diskSize: 100", r#"values.yaml:2: bad value for aws.diskSize: ephemeral-storage "100" means"#),
        ("binSelectPodCpuThreshold: 2Gi", "has a unit of memory"),
        ("binPackingNodeCpu: 4G", "has a unit of memory"),
        ("nodeResources: {cpu: 3}", "a node's cpu follows from its type"),
        ("nodeResources: {example.com/fuse: 0.5}", "must be a whole number"),
        ("labels: <b>team=web</b>", "bad value for labels"),
        ("- a list", "values.yaml:1: not a file of settings in YAML"),
    ];
    for (file, expected) in cases {
        let error = try_load(file, &[]).unwrap_err();
        assert!(error.contains(expected), "{file:?} gave {error:?}");
    }
}

#[test]
fn a_file_past_a_limit_is_rejected() {
    let level = |index: usize| format!("k{index}: &k{index} [{}]\n", format!("*k{},", index - 1).repeat(10));
    let aliases = format!("k0: &k0 x\n{}", (1..30).map(level).collect::<String>());
    for (file, expected) in [
        (aliases, "values.yaml:7: "),
        (format!("a: {}", "[".repeat(100_000)), "values.yaml:1: "),
        (" ".repeat(5 << 20), "4 MiB"),
    ] {
        let error = try_load(file, &[]).unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn an_invalid_assignment_is_rejected_by_name() {
    let cases = [
        ("dedicatedNodes", "--set dedicatedNodes: expected name=value"),
        ("dedicatedNodes=maybe", "--set: bad value for dedicatedNodes: "),
        ("limits.hourlycost=5", "did you mean limits.hourlyCost?"),
        ("limits..nodes=5", "a name is empty"),
        ("nodeTaints[99999999999].key=a", "expected a small number"),
    ];
    for (assignment, expected) in cases {
        let error = try_load("dedicatedNodes: true", &[assignment]).unwrap_err();
        assert!(error.contains(expected), "{assignment:?} gave {error:?}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn an_assignment_error_names_the_set_flag(
        assignment in r"(limits|labels|nodeTaints|nodeLabels|null|[a1é ,.=\\\[\]{}]){0,12}",
    ) {
        if let Err(error) = load_settings(&[], &[assignment]) {
            prop_assert!(error.to_string().starts_with("--set"), "{error}");
        }
    }

    #[test]
    fn a_rejected_file_is_named(
        file in r"(limits|nodes|nodeTaints|key|nodeResources|aws|diskSize|: |\n|\n  |- |---\n|&a |\*a|<<|[1é,\[\]{}?]){0,16}",
    ) {
        if let Err(error) = try_load(&file, &[]) {
            prop_assert!(error.starts_with("values.yaml"), "{error}");
        }
    }
}

/// `UPDATE_DOCS=1 cargo test` rewrites the tables.
#[test]
fn the_manual_lists_every_setting() {
    const GENERATED_MARKER: &str = "<!-- The tables below are generated from the types in crates/config. -->\n";
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/settings.md");
    let manual = std::fs::read_to_string(path).unwrap();
    let expected =
        format!("{}{GENERATED_MARKER}{}", manual.split_once(GENERATED_MARKER).unwrap().0, render_reference());
    if std::env::var_os("UPDATE_DOCS").is_some() {
        return std::fs::write(path, expected).unwrap();
    }
    assert!(manual == expected, "docs/settings.md is out of date: run this test with UPDATE_DOCS=1");
}
