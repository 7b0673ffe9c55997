//! Workloads: one DaemonSet and many Deployments in a Kubernetes List, generated from a seed or read from a file.

use std::{
    fs::File,
    io::{BufWriter, Write},
    path::Path,
    str::FromStr,
};

use anyhow::{Context, Result, bail, ensure};
use fastrand::Rng;
use serde_json::{Value, json, value::RawValue};

pub const ZONES: [&str; 3] = ["us-east-1a", "us-east-1b", "us-east-1c"];
const ZONE_LABEL: &str = "topology.kubernetes.io/zone";
const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";
const GPU: &str = "nvidia.com/gpu";

/// The pods of one Deployment or DaemonSet.
#[derive(Clone, Default)]
pub struct Service {
    pub name: String,
    pub replicas: u64,
    pub cpu_milli: u64,
    pub memory_mib: u64,
    pub gpus: u64,
    /// The allowed zones, or empty if there is no node affinity.
    pub zones: Vec<String>,
    pub spread: bool,
    pub one_per_host: bool,
}

#[derive(Default)]
pub struct Workload {
    pub daemons: Vec<Service>,
    pub services: Vec<Service>,
}

/// `KIND[-distinct]-PODS[-sSEED]`, such as `web-2k` or `gpu-distinct-500-s7`.
#[derive(Clone)]
pub struct WorkloadSpec {
    pub name: String,
    generate_service: fn(&mut Rng) -> Service,
    /// Each pod has its own Deployment and unique requests.
    distinct: bool,
    pods: u64,
    seed: u64,
}

impl FromStr for WorkloadSpec {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> Result<Self> {
        let mut segments = name.split('-').peekable();
        let generate_service = match segments.next() {
            Some("web") => generate_web_service,
            Some("gpu") => generate_gpu_job,
            _ => bail!("expected a name like web-2k, gpu-8k-s3 or web-distinct-200k"),
        };
        let distinct = segments.next_if_eq(&"distinct").is_some();
        let pods = segments.next().unwrap_or_default().replace('k', "000").parse().context("the number of pods")?;
        let seed =
            segments.next().map_or(Ok(1), |segment| segment.trim_start_matches('s').parse()).context("the seed")?;
        Ok(Self { name: name.into(), generate_service, distinct, pods, seed })
    }
}

impl WorkloadSpec {
    pub fn generate(&self) -> Workload {
        let mut rng = Rng::with_seed(self.seed ^ (self.pods << 24));
        let (mut services, mut remaining_pod_count) = (Vec::new(), self.pods);
        let mut requests_seen = std::collections::HashSet::new();
        while remaining_pod_count > 0 {
            let mut service = Service { name: format!("svc-{}", services.len()), ..(self.generate_service)(&mut rng) };
            service.replicas =
                if self.distinct { 1 } else { service.replicas.min(remaining_pod_count).min(self.pods.div_ceil(5)) };
            if self.distinct {
                service.cpu_milli = rng.u64(service.cpu_milli * 3 / 4..=service.cpu_milli);
                service.memory_mib = rng.u64(service.memory_mib * 3 / 4..=service.memory_mib);
                while !requests_seen.insert((service.cpu_milli, service.memory_mib)) {
                    service.memory_mib += 1;
                }
            }
            remaining_pod_count -= service.replicas;
            services.push(service);
        }
        let agent = Service { name: "node-agent".into(), cpu_milli: 150, memory_mib: 256, ..Service::default() };
        Workload { daemons: vec![agent], services }
    }
}

fn sample_weighted(rng: &mut Rng, choices: &[(u64, u64)]) -> u64 {
    let mut sample = rng.u64(..choices.iter().map(|(_, weight)| weight).sum::<u64>());
    for &(value, weight) in choices {
        if sample < weight {
            return value;
        }
        sample -= weight;
    }
    unreachable!("the sample is below the sum of the weights")
}

/// Most services are small and a few are very large.
fn sample_log_normal(rng: &mut Rng, median: f64, sigma: f64) -> u64 {
    let normal = (-2.0 * (1.0 - rng.f64()).ln()).sqrt() * (std::f64::consts::TAU * rng.f64()).cos();
    (median * (sigma * normal).exp()).round().max(1.0) as u64
}

fn generate_web_service(rng: &mut Rng) -> Service {
    let sizes =
        [(50, 6), (100, 17), (200, 13), (250, 17), (500, 20), (750, 5), (1000, 11), (1500, 4), (2000, 5), (4000, 2)];
    let cpu_milli = sample_weighted(rng, &sizes);
    let mib_per_core = sample_weighted(rng, &[(500, 12), (1000, 16), (2000, 29), (4000, 28), (8000, 15)]);
    let replicas = sample_log_normal(rng, 5.5, 1.15).min(300);
    let spread = replicas >= 3 && rng.u8(..100) < 55;
    let pinned = !spread && rng.u8(..100) < 8;
    Service {
        replicas,
        cpu_milli,
        memory_mib: (cpu_milli * mib_per_core / 1000).next_multiple_of(64),
        zones: pinned.then(|| ZONES[rng.usize(..ZONES.len())].to_owned()).into_iter().collect(),
        spread,
        one_per_host: (2..=30).contains(&replicas) && rng.u8(..100) < 18,
        ..Service::default()
    }
}

/// Training and inference jobs: most take one GPU, a few take up to eight, and some take none.
fn generate_gpu_job(rng: &mut Rng) -> Service {
    let gpus = sample_weighted(rng, &[(0, 22), (1, 64), (2, 5), (4, 4), (8, 5)]);
    let cores = match gpus {
        0 => sample_weighted(rng, &[(4, 1), (8, 4), (12, 4), (16, 4), (32, 2)]),
        1 => {
            sample_weighted(rng, &[(1, 1), (2, 1), (3, 2), (4, 5), (6, 4), (8, 6), (11, 6), (12, 4), (16, 4), (24, 1)])
        }
        _ => gpus * rng.u64(4..=11),
    };
    let cpu_milli = cores * 1000 + sample_weighted(rng, &[(0, 6), (200, 2), (400, 1), (700, 1)]);
    let mib_per_core = sample_weighted(rng, &[(1024, 2), (2048, 5), (3072, 3), (4096, 8), (5120, 3), (7168, 2)]);
    let replicas =
        if gpus > 1 { sample_log_normal(rng, 3.0, 1.0) } else { sample_log_normal(rng, 14.0, 1.9).min(2000) };
    let memory_mib = (cores * mib_per_core * rng.u64(85..=110) / 100).next_multiple_of(256);
    Service { replicas, cpu_milli, memory_mib, gpus, ..Service::default() }
}

impl Service {
    pub fn build_manifest(&self, kind: &str) -> Value {
        let selector = json!({"matchLabels": {"app": self.name}});
        let requests = json!({"cpu": format!("{}m", self.cpu_milli), "memory": format!("{}Mi", self.memory_mib)});
        let mut pod =
            json!({"containers": [{"name": "main", "image": "busybox", "resources": {"requests": requests}}]});
        if self.gpus > 0 {
            pod["containers"][0]["resources"]["limits"][GPU] = self.gpus.to_string().into();
        }
        if self.spread {
            pod["topologySpreadConstraints"] = json!([
                {"maxSkew": 1, "topologyKey": ZONE_LABEL, "whenUnsatisfiable": "DoNotSchedule", "labelSelector": selector}
            ]);
        }
        if !self.zones.is_empty() {
            pod["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"] =
                json!([{"matchExpressions": [{"key": ZONE_LABEL, "operator": "In", "values": self.zones}]}]);
        }
        if self.one_per_host {
            pod["affinity"]["podAntiAffinity"][REQUIRED] =
                json!([{"topologyKey": "kubernetes.io/hostname", "labelSelector": selector}]);
        }
        let mut spec =
            json!({"selector": selector, "template": {"metadata": {"labels": {"app": self.name}}, "spec": pod}});
        if kind == "DaemonSet" {
            spec["template"]["spec"]["tolerations"] = json!([{"operator": "Exists"}]);
        } else {
            spec["template"]["metadata"]["labels"]["elotl-luna"] = "true".into();
            spec["replicas"] = self.replicas.into();
        }
        let metadata = json!({"name": self.name, "namespace": "default"});
        json!({"apiVersion": "apps/v1", "kind": kind, "metadata": metadata, "spec": spec})
    }

    fn from_manifest(manifest: &Value) -> Option<Self> {
        let pod = &manifest["spec"]["template"]["spec"];
        let resources = &pod["containers"][0]["resources"];
        let parse_amount = |value: &Value, unit| value.as_str()?.strip_suffix(unit)?.parse().ok();
        let zones = &pod["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"][0]["matchExpressions"][0]["values"];
        Some(Self {
            name: manifest["metadata"]["name"].as_str()?.into(),
            replicas: manifest["spec"]["replicas"].as_u64().unwrap_or(0),
            cpu_milli: parse_amount(&resources["requests"]["cpu"], "m")?,
            memory_mib: parse_amount(&resources["requests"]["memory"], "Mi")?,
            gpus: parse_amount(&resources["limits"][GPU], "").unwrap_or(0),
            zones: serde_json::from_value(zones.clone()).unwrap_or_default(),
            spread: !pod["topologySpreadConstraints"].is_null(),
            one_per_host: !pod["affinity"]["podAntiAffinity"].is_null(),
        })
    }
}

impl Workload {
    pub fn count_pods(&self) -> u64 {
        self.services.iter().map(|service| service.replicas).sum()
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        let mut file = BufWriter::new(File::create(path).with_context(|| path.display().to_string())?);
        let daemons = self.daemons.iter().map(|daemon| daemon.build_manifest("DaemonSet"));
        let manifests = daemons.chain(self.services.iter().map(|service| service.build_manifest("Deployment")));
        write!(file, r#"{{"apiVersion":"v1","kind":"List","items":["#)?;
        for (index, manifest) in manifests.enumerate() {
            write!(file, "{}\n{manifest}", if index > 0 { "," } else { "" })?;
        }
        writeln!(file, "\n]}}")?;
        Ok(file.flush()?)
    }

    /// Reads a file in the format of `write`. Other fields are rejected, because the validator would ignore them.
    pub fn read(path: &Path) -> Result<Self> {
        #[derive(serde::Deserialize)]
        struct List {
            items: Vec<Box<RawValue>>,
        }
        let mut workload = Self::default();
        for item in serde_json::from_slice::<List>(&std::fs::read(path)?)?.items {
            let manifest: Value = serde_json::from_str(item.get())?;
            let kind = if manifest["kind"] == "DaemonSet" { "DaemonSet" } else { "Deployment" };
            let service = Service::from_manifest(&manifest).unwrap_or_default();
            ensure!(service.build_manifest(kind) == manifest, "{} is not of the generated form", manifest["metadata"]);
            if kind == "DaemonSet" { &mut workload.daemons } else { &mut workload.services }.push(service);
        }
        Ok(workload)
    }
}
