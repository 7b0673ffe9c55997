//! The chart's files agree with the types.

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Result, ensure};
use berth_config::{Settings, loader::load_settings};
use berth_e2e::{NAME, NAMESPACE, tools::HELM};
use k8s_openapi::api::core::v1::ConfigMap;

use crate::harness::create_test_directory;

pub fn get_manifest_directory() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../manifests")
}

pub fn check_generated_file(name: &str, text: &str) -> Result<()> {
    let path = get_manifest_directory().join(name);
    if std::env::var_os("BERTH_REGENERATE").is_some() {
        std::fs::write(&path, text)?;
    }
    let stored = std::fs::read_to_string(path).unwrap_or_default();
    ensure!(stored == text, "manifests/{name} is out of date: run this test with BERTH_REGENERATE=1");
    Ok(())
}

#[test]
fn generated_files_are_current() -> Result<()> {
    berth_e2e::manifests::generate_chart_files()?
        .iter()
        .try_for_each(|(name, text)| check_generated_file(&format!("chart/{name}"), text))
}

#[test]
fn the_charts_defaults_are_berths() -> Result<()> {
    let chart = get_manifest_directory().join("chart");
    let loaded = load_settings(&[chart.join("values.yaml")], &[])?;
    let defaults = Settings::default();
    assert_eq!(loaded.settings, Settings { limits: defaults.limits.with_cluster_defaults(), ..defaults });
    assert_eq!(loaded.warnings, [""; 0]);

    let description = std::fs::read_to_string(chart.join("Chart.yaml"))?;
    assert!(description.contains(concat!("\nappVersion: ", env!("CARGO_PKG_VERSION"), "\n")));
    Ok(())
}

async fn render_chart(args: &[&str]) -> Result<String> {
    let mut helm = Command::new(HELM.fetch_program("helm").await?);
    helm.env_clear().env("HOME", create_test_directory()).current_dir(get_manifest_directory());
    helm.args(["template", NAME, "chart", "--namespace", NAMESPACE, "--set=aws.clusterName=CLUSTER_NAME"]);
    let output = helm.args(args).output()?;
    ensure!(output.status.success(), "{}", String::from_utf8(output.stderr)?);
    Ok(String::from_utf8(output.stdout)?)
}

#[tokio::test]
async fn the_plain_yaml_is_the_chart_with_its_defaults() -> Result<()> {
    let header = "# Generated from the chart. Replace CLUSTER_NAME and the image; docs/install.md has the commands.\n";
    // kubectl would run the hooks at once.
    check_generated_file("berth.yaml", &format!("{header}{}", render_chart(&["--no-hooks"]).await?))
}

#[tokio::test]
async fn lunas_values_mean_the_same_through_helm_as_given_directly() -> Result<()> {
    let values = [
        r"labels=a=b\,c=d",
        "podAnnotations=example.com/a=b",
        "binSelectPodCpuThreshold=3.0",
        "binSelectPodMemoryThreshold=2G",
        "binPackingNodeCpu=4",
        "binPackingNodeMemory=16Gi",
        "binPackingNodeMinPodCount=42",
        "binPackingNodeTypeRegexp=^m.*$",
        "reuseBinSelectNodes=false",
        "placeNodeSelector=true",
        "placeBoundPVC=false",
        "scaleDown.nodeUnneededDuration=10m",
        "spotPriceRatioEstimate=0.4",
        "aws.binPackingZoneSpread=true",
        "aws.useSpotAdvisor=true",
        "aws.maxSpotPriceRatio=0.6",
        "aws.maxSpotInterruptBucket=2",
        r#"aws.blockDeviceMappings=[{"DeviceName": "/dev/xvda"}]"#,
        "aws.userData=[settings.kubernetes]",
        "aws.isBottlerocketImage=true",
        "aws.imageSsmQueryGeneric=/a/%s",
        "aws.imageSsmQueryGenericArm=/b/%s",
        "aws.imageSsmQueryGpu=/c/%s",
        "limits.hourlyCost=2.5",
        "aws.clusterName=prod",
    ];
    for architecture in ["amd64", "arm64", "amd64+arm64", "arm64+amd64", "amd64|arm64", "arm64|amd64"] {
        let set = [&values.map(String::from)[..], &[format!("nodeArchitecture={architecture}")]].concat();
        let flags = set.iter().flat_map(|value| ["--set", value]).chain(["--show-only=templates/settings.yaml"]);
        let installed: ConfigMap = serde_saphyr::from_str(&render_chart(&flags.collect::<Vec<_>>()).await?)?;
        let file = create_test_directory().join("values.yaml");
        std::fs::write(&file, &installed.data.unwrap()["values.yaml"])?;
        let through_helm = load_settings(&[file], &[])?;
        assert_eq!((through_helm.settings, through_helm.warnings), (load_settings(&[], &set)?.settings, vec![]));
    }
    Ok(())
}
