//! Starts the control plane, the simulators and berth.

mod commands;
mod install;

use std::{
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use berth_cloudprovider::catalog::InstanceTypeSpec;
use berth_config::loader::load_settings;
use k8s_openapi::api::core::v1::PodTemplateSpec;
use kube::Client;
use parking_lot::Mutex;
use tokio::task::JoinSet;

use crate::{
    Replica, Server, Supervisor,
    aws::{self, SimulatedAws},
    control_plane::{ControlPlane, Role},
    kubelets, manifests,
    programs::{KUBERNETES_DIRECTORY_VARIABLE, Programs},
    proxy::Proxy,
    shortage, storage,
    tools::HELM,
};

pub const ZONES: [&str; 3] = ["us-east-1a", "us-east-1b", "us-east-1c"];

#[derive(Clone)]
pub struct SandboxOptions {
    /// Where the kubeconfig and the logs go.
    pub dir: PathBuf,
    /// The `berth` binary.
    pub program: PathBuf,
    /// As for `--config`.
    pub config: Vec<PathBuf>,
    /// As for `--set`.
    pub set: Vec<String>,
    /// The instance types that the simulated AWS offers.
    pub instance_types: Vec<InstanceTypeSpec>,
    /// The availability zones, all of one region.
    pub zones: Vec<String>,
    /// The time from an instance's launch to its Node's registration.
    pub boot_duration: Duration,
    /// How many of berth's pods to run.
    pub replicas: usize,
    /// Holds etcd and the Kubernetes programs to run instead of the pinned ones.
    pub kubernetes_directory: Option<PathBuf>,
}

impl SandboxOptions {
    pub fn new(dir: PathBuf, program: PathBuf) -> Self {
        let (instance_types, boot) = (InstanceTypeSpec::built_in(), Duration::from_secs(1));
        let kubernetes_directory = std::env::var_os(KUBERNETES_DIRECTORY_VARIABLE).filter(|it| !it.is_empty());
        Self {
            dir,
            program,
            config: Vec::new(),
            set: Vec::new(),
            instance_types,
            zones: ZONES.map(Into::into).into(),
            boot_duration: boot,
            replicas: 1,
            kubernetes_directory: kubernetes_directory.map(PathBuf::from),
        }
    }

    /// The region of `zones`. Fails unless they are distinct zone names of one region.
    pub fn get_region(&self) -> Result<&str> {
        let first = self.zones.first().context("the sandbox needs at least one zone")?;
        let region = first.trim_end_matches(char::is_alphabetic);
        let is_name = region.ends_with(|it: char| it.is_ascii_digit())
            && region.chars().all(|it| matches!(it, 'a'..='z' | '0'..='9' | '-'));
        ensure!(is_name, "{first:?} is not a zone name such as us-east-1a");
        for (index, zone) in self.zones.iter().enumerate() {
            let is_in_region = matches!(zone.strip_prefix(region).map(str::as_bytes), Some([b'a'..=b'z']));
            ensure!(is_in_region, "{zone:?} is not a zone of the region {region}");
            ensure!(!self.zones[..index].contains(zone), "the zone {zone} is listed twice");
        }
        Ok(region)
    }
}

/// Dropping it kills every process. The fields are declared in drop order.
pub struct Sandbox {
    _simulation: JoinSet<()>,
    replicas: Vec<Replica>,
    /// Balances connections over the replicas, if there are several.
    proxy: Option<Proxy>,
    control_plane: ControlPlane,
    supervisor: Supervisor,
    aws: SimulatedAws,
    kubectl: PathBuf,
    helm: PathBuf,
    options: SandboxOptions,
    /// The Deployment's pod template when the processes' settings were last written.
    pod_template: Mutex<Option<PodTemplateSpec>>,
}

impl Sandbox {
    /// Starts the cluster and installs the chart. berth does not run before `start_berth`.
    pub async fn start(mut options: SandboxOptions) -> Result<Self> {
        load_settings(&options.config, &options.set)?;
        options.get_region()?;
        ensure!(options.replicas > 0, "the sandbox needs at least one replica of berth");
        fs::create_dir_all(&options.dir).with_context(|| format!("cannot create {}", options.dir.display()))?;
        options.dir = options.dir.canonicalize()?;
        let programs = Programs::find(options.kubernetes_directory.as_deref()).await?;
        let (kubectl, helm) = (programs.kubectl.clone(), HELM.fetch_program("helm").await?);

        let supervisor = Supervisor::new(&options.dir)?;
        let control_plane = ControlPlane::start(&supervisor, &programs, &options.dir, Role::Cluster).await?;
        let aws = SimulatedAws::start(aws::AccountConfig {
            cluster_name: "sandbox".into(),
            cluster_endpoint: control_plane.url.clone(),
            cluster_ca: control_plane.ca.clone(),
            instance_types: options.instance_types.clone(),
            zones: options.zones.clone(),
        })
        .await?;
        aws.set_kubernetes_version(format!("1.{}", control_plane.version.minor));
        let replicas: Vec<_> = (0..options.replicas)
            .map(|index| Replica::new(&supervisor, &options.program, &aws, index))
            .collect::<Result<_>>()?;
        let mut simulation = JoinSet::new();
        let (client, version) = (&control_plane.client, control_plane.version.clone());
        simulation.spawn(kubelets::run(client.clone(), version, aws.clone(), options.boot_duration));
        simulation.spawn(shortage::run(client.clone(), aws.clone()));
        simulation.spawn(storage::run(client.clone(), options.zones.clone()));
        storage::create_default_class(client.clone()).await?;
        let proxy = match replicas.len() {
            1 => None,
            _ => Some(Proxy::start(replicas.iter().map(Replica::endpoint).collect()).await?),
        };

        let sandbox = Self {
            _simulation: simulation,
            replicas,
            proxy,
            control_plane,
            supervisor,
            aws,
            kubectl,
            helm,
            options,
            pod_template: Mutex::default(),
        };
        fs::create_dir(sandbox.chart())?;
        manifests::CHART.extract(sandbox.chart())?;
        sandbox.install(&[]).await?;
        Ok(sandbox)
    }

    /// Fails if a part of the control plane has ended.
    pub fn check(&self) -> Result<()> {
        self.control_plane.processes.iter().try_for_each(|process| process.check())
    }

    /// An administrator's client.
    pub fn client(&self) -> Client {
        self.control_plane.client.clone()
    }

    pub fn api_server(&self) -> &crate::Process {
        self.control_plane.api_server()
    }

    pub fn aws(&self) -> &SimulatedAws {
        &self.aws
    }

    pub fn replicas(&self) -> &[Replica] {
        &self.replicas
    }

    pub fn servers(&self) -> impl Iterator<Item = &Server> {
        self.replicas.iter().flat_map(Replica::servers)
    }

    /// The first replica's.
    pub fn webhook(&self) -> &Server {
        &self.replicas[0].webhook
    }

    /// The first replica's.
    pub fn scaler(&self) -> &Server {
        &self.replicas[0].scaler
    }

    /// A process of the control plane, such as `kube-scheduler`.
    pub fn find_component(&self, name: &str) -> Result<&crate::Process> {
        self.control_plane.processes.iter().find(|it| it.name() == name).with_context(|| format!("there is no {name}"))
    }

    pub fn supervisor(&self) -> &Supervisor {
        &self.supervisor
    }

    pub fn dir(&self) -> &Path {
        &self.options.dir
    }

    pub fn kubeconfig(&self) -> &Path {
        &self.control_plane.kubeconfig
    }

    pub fn kubectl_path(&self) -> &Path {
        &self.kubectl
    }

    pub fn get_helm_path(&self) -> &Path {
        &self.helm
    }

    /// Every request that berth has made to the API server, one audit event in JSON a line.
    pub fn audit_log(&self) -> &Path {
        &self.control_plane.audit_log
    }

    pub fn chart(&self) -> PathBuf {
        self.supervisor.scratch().join("chart")
    }
}
