//! `/mutate` over TLS and HTTP/1.1, beside OPA and beside a handler that only scans the JSON.

mod creation;

use std::{
    fs,
    net::TcpListener,
    num::NonZeroUsize,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use axum::{Router, body::Bytes, http::StatusCode, routing::post};
use berth_certs::CertifiedKeyPair;
use berth_e2e::{Port, Process, Sandbox};
use jiff::Timestamp;
use rustls::sign::SingleCertAndKey;
use serde::de::IgnoredAny;
use serde_json::Value;

use crate::{compute_median, print_header, start_sandbox};

const REVIEWS: [(&str, &str); 2] =
    [("small-pod", include_str!("small-pod.json")), ("large-pod", include_str!("large-pod.json"))];

#[derive(clap::Args)]
pub struct AdmissionArgs {
    /// The `opa` program. The load comes from `h2load`, which must be on the PATH
    #[arg(long, default_value = "opa")]
    opa: PathBuf,
    /// The length of one run
    #[arg(long, default_value = "5")]
    seconds: NonZeroUsize,
    /// Runs for each server and review; the servers take turns, and the median counts
    #[arg(long, default_value = "3")]
    rounds: NonZeroUsize,
    /// Pods to create through the API server, in each round, with the webhook and again without
    #[arg(long, default_value = "200")]
    pods: NonZeroUsize,
    /// A setting of berth's. With `reuseBinSelectNodes=false` it reuses no decision, as if no two pods were alike
    #[arg(long, value_name = "KEY=VALUE")]
    set: Vec<String>,
}

#[tokio::main]
pub async fn run(args: &AdmissionArgs) -> Result<()> {
    let temporary_directory = tempfile::tempdir()?;
    let sandbox = start_sandbox(|options| options.set.clone_from(&args.set)).await?;
    let ca = CertifiedKeyPair::generate_ca(Timestamp::now())?;
    let key_pair = ca.issue_serving_certificate("localhost", Timestamp::now())?;
    let ca_bundle = [ca.certificate_pem().as_bytes(), &sandbox.fetch_webhook_ca().await?].concat();
    let client =
        reqwest::Client::builder().no_proxy().tls_certs_only(reqwest::Certificate::from_pem_bundle(&ca_bundle)?);
    let client = client.build()?;

    let opa_port = Port::reserve()?;
    let opa = start_opa(&sandbox, &args.opa, &opa_port, &key_pair, temporary_directory.path())?;
    let berth_url = format!("{}/mutate", sandbox.replicas()[0].webhook_url());
    let servers =
        [("berth", berth_url), ("OPA", format!("https://{opa_port}/")), ("scan only", start_scanner(&key_pair)?)];

    print_header(&["Review", "Server", "Requests/s", "p99, ms", "berth's rate ÷ this", "berth's p99 ÷ this"]);
    for (review, body) in REVIEWS {
        for (server, url) in &servers[..2] {
            let check_patch_response = async || {
                let response: Value = client.post(url).body(body).send().await?.json().await?;
                ensure!(response["response"]["patch"].is_string(), "{server} answered {response}");
                Ok(())
            };
            opa.wait_until_ready(check_patch_response).await?;
        }
        let file = temporary_directory.path().join(review);
        fs::write(&file, body)?;
        let mut runs = [const { Vec::new() }; 3];
        for _ in 0..args.rounds.get() {
            for ((_, url), runs) in servers.iter().zip(&mut runs) {
                runs.push(run_load_test(url, &file, args.seconds.get()).await?);
            }
        }
        let medians = runs
            .map(|runs| (compute_median(runs.iter().map(|run| run.0)), compute_median(runs.iter().map(|run| run.1))));
        for ((server, _), (rate, p99)) in servers.iter().zip(medians) {
            let (rate_ratio, latency_ratio) = (medians[0].0 / rate, medians[0].1 / p99);
            println!("| {review} | {server} | {rate:.0} | {p99:.2} | {rate_ratio:.2} | {latency_ratio:.3} |");
        }
    }

    print_header(&["Server", "Peak resident, MB"]);
    println!("| berth | {:.1} |\n| OPA | {:.1} |", get_peak_megabytes(sandbox.webhook())?, get_peak_megabytes(&opa)?);
    println!();
    let metrics = sandbox.webhook().metrics().await?;
    let is_shown = |line: &&str| line.starts_with("berth_handovers") || line.starts_with("berth_admissions_reused");
    metrics.lines().filter(is_shown).for_each(|line| println!("    {line}"));
    creation::compare_creation_latency(&sandbox, args.pods.get(), args.rounds.get()).await
}

fn start_opa(
    sandbox: &Sandbox,
    program: &Path,
    port: &Port,
    key_pair: &CertifiedKeyPair,
    temporary_directory: &Path,
) -> Result<Process> {
    let policy = include_str!("policy.rego");
    for (name, text) in
        [("policy.rego", policy), ("tls.crt", key_pair.certificate_pem()), ("tls.key", key_pair.key_pem())]
    {
        fs::write(temporary_directory.join(name), text)?;
    }
    let mut command = sandbox.supervisor().command(program);
    command.current_dir(temporary_directory).args(["run", "--server", "--skip-version-check", "--log-level=error"]);
    command.args([
        "--tls-cert-file=tls.crt",
        "--tls-private-key-file=tls.key",
        &format!("--addr={port}"),
        "policy.rego",
    ]);
    let opa = sandbox.supervisor().create_process("opa", command)?;
    opa.start().context("cannot start OPA; name it with --opa")?;
    Ok(opa)
}

/// Starts the baseline: berth's HTTP server with a handler that only parses the JSON.
fn start_scanner(key_pair: &CertifiedKeyPair) -> Result<String> {
    let scan =
        async |body: Bytes| serde_json::from_slice(&body).map(|IgnoredAny| "{}").or(Err(StatusCode::BAD_REQUEST));
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let url = format!("https://{}/mutate", listener.local_addr()?);
    let key = Arc::new(SingleCertAndKey::from(key_pair.to_certified_key()?));
    tokio::spawn(berth_webhook::serve(
        listener,
        key,
        Router::new().route("/mutate", post(scan)),
        std::future::pending(),
    ));
    Ok(url)
}

/// Requests a second, and the 99th percentile in milliseconds.
async fn run_load_test(url: &str, review: &Path, seconds: usize) -> Result<(f64, f64)> {
    let log = tempfile::NamedTempFile::new()?;
    let mut h2load = tokio::process::Command::new("h2load");
    h2load.args(["--h1", "-c16", "--warm-up-time=1", &format!("-D{seconds}"), "-H", "content-type: application/json"]);
    let output = h2load.arg("-d").arg(review).arg("--log-file").arg(log.path()).arg(url).output().await;
    ensure!(output.context("cannot run h2load, which comes with nghttp2")?.status.success(), "h2load failed");

    let mut milliseconds = Vec::new();
    for line in fs::read_to_string(log.path())?.lines() {
        let [_, status, microseconds] = line.split('\t').collect::<Vec<_>>()[..] else { continue };
        // A request that started during the warm-up has status 0.
        ensure!(matches!(status, "200" | "0"), "{url} answered {status}");
        milliseconds.push(microseconds.parse::<f64>()? / 1e3);
    }
    Ok((milliseconds.len() as f64 / seconds as f64, compute_p99(milliseconds)?))
}

fn compute_p99(mut samples: Vec<f64>) -> Result<f64> {
    samples.sort_by(f64::total_cmp);
    samples.get(samples.len() * 99 / 100).copied().context("no response was received")
}

fn get_peak_megabytes(process: &Process) -> Result<f64> {
    Ok(process.get_resource_usage()?.peak_bytes as f64 / 1e6)
}
