//! Real etcd, kube-apiserver, kube-controller-manager and kube-scheduler on loopback.

use std::{
    fs::{File, Permissions},
    io::Write,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use berth_certs::CertifiedKeyPair;
use jiff::Timestamp;
use k8s_openapi::{ByteString, api::core::v1::ServiceAccount};
use kube::{Api, Client, Config, config::Kubeconfig};
use serde_json::json;

use crate::{NAMESPACE, Port, Process, Supervisor, command::run, kubelets, programs::Programs, version::Version};

/// A hub only stores objects. What these plugins would add, demand or call belongs to a member.
pub const HUB_ADMISSION: &str = "--disable-admission-plugins=ServiceAccount,LimitRanger,ResourceQuota,Priority,\
    RuntimeClass,DefaultTolerationSeconds,DefaultStorageClass,DefaultIngressClass,StorageObjectInUseProtection,\
    PersistentVolumeClaimResize,MutatingAdmissionWebhook,ValidatingAdmissionWebhook";
pub const HUB_CONTROLLERS: &str =
    "--controllers=namespace-controller,garbage-collector-controller,ttl-after-finished-controller";

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Cluster,
    /// Has no scheduler, and no controller that makes pods.
    Hub,
}

pub struct ControlPlane {
    pub version: Version,
    pub url: String,
    pub ca: String,
    /// The path of an administrator's kubeconfig.
    pub kubeconfig: PathBuf,
    pub client: Client,
    /// Every request of berth's service account, one JSON event a line.
    pub audit_log: PathBuf,
    pub processes: Vec<Process>,
    _ports: [Port; 3],
}

impl ControlPlane {
    /// Writes keys and data to the scratch directory, and the kubeconfig and the audit log to `dir`.
    pub async fn start(supervisor: &Supervisor, programs: &Programs, dir: &Path, role: Role) -> Result<Self> {
        let scratch_directory = supervisor.scratch();
        let ports = [Port::reserve()?, Port::reserve()?, Port::reserve()?];
        let [api_port, etcd_port, peer_port] = &ports;
        let url = format!("https://{api_port}");
        let token = uuid::Uuid::new_v4().to_string();
        let ca = write_credentials(scratch_directory, &token)?;
        let kubeconfig = dir.join("kubeconfig");
        let client = connect(write_kubeconfig(&kubeconfig, &url, &ca, &token)?).await?;
        let audit_log = dir.join("audit.log");
        write_private(&audit_log, "")?;

        let progress_flag = find_progress_flag(supervisor, &programs.etcd).await?;
        let start_process = |name: &str, program: &Path, flags: &[&str]| {
            let mut command = supervisor.command(program);
            command.current_dir(scratch_directory).args(flags);
            let process = supervisor.create_process(name, command)?;
            process.start().map(|()| process)
        };
        let etcd = start_process(
            "etcd",
            &programs.etcd,
            &[
                &format!("--listen-client-urls=http://{etcd_port}"),
                &format!("--advertise-client-urls=http://{etcd_port}"),
                &format!("--listen-peer-urls=http://{peer_port}"),
                &format!("--initial-advertise-peer-urls=http://{peer_port}"),
                &format!("--initial-cluster=default=http://{peer_port}"),
                "--data-dir=etcd",
                "--unsafe-no-fsync",
                &format!("{progress_flag}=5s"),
            ],
        )?;
        etcd.wait_until_ready(async || Ok(tokio::net::TcpStream::connect(etcd_port.address()).await.map(drop)?))
            .await?;

        let api_server = start_process(
            "kube-apiserver",
            &programs.server_directory.join("kube-apiserver"),
            &[
                &format!("--etcd-servers=http://{etcd_port}"),
                &format!("--secure-port={}", api_port.number()),
                &format!("--audit-log-path={}", audit_log.display()),
                "--audit-policy-file=audit-policy.json",
                "--bind-address=127.0.0.1",
                "--advertise-address=127.0.0.1",
                "--endpoint-reconciler-type=none",
                // Should a user register a webhook or an API behind a cluster IP, the call stays on this machine.
                "--service-cluster-ip-range=127.96.0.0/16",
                "--tls-cert-file=tls.crt",
                "--tls-private-key-file=tls.key",
                "--token-auth-file=tokens.csv",
                "--authorization-mode=RBAC",
                "--allow-privileged",
                if role == Role::Hub { HUB_ADMISSION } else { "--disable-admission-plugins=" },
                "--service-account-issuer=https://kubernetes.default.svc",
                "--service-account-key-file=accounts.pub",
                "--service-account-signing-key-file=accounts.key",
            ],
        )?;
        // Not with the kube client, which logs each failed attempt as an error.
        let trusted = [reqwest::Certificate::from_pem(ca.as_bytes())?];
        let probe_client = reqwest::Client::builder().no_proxy().tls_certs_only(trusted).build()?;
        let probe =
            async || probe_client.get(format!("{url}/readyz")).bearer_auth(&token).send().await?.error_for_status();
        api_server.wait_until_ready(async || Ok(probe().await.map(drop)?)).await?;

        let full = client.apiserver_version().await?.git_version;
        let minor = full.split('.').nth(1).and_then(|minor| minor.parse().ok());
        let version = Version { minor: minor.with_context(|| format!("{full:?} has no minor version"))?, full };

        let kubeconfig_flag = format!("--kubeconfig={}", kubeconfig.display());
        let common_flags = [
            &kubeconfig_flag,
            "--leader-elect=false",
            "--secure-port=0",
            "--kube-api-qps=500",
            "--kube-api-burst=1000",
        ];
        let grace_period_flag = format!("--node-monitor-grace-period={}s", kubelets::HEARTBEAT_INTERVAL.as_secs() * 4);
        let controller_flags = [
            grace_period_flag.as_str(),
            "--root-ca-file=ca.crt",
            "--service-account-private-key-file=accounts.key",
            "--feature-gates=WatchListClient=false",
            if role == Role::Hub { HUB_CONTROLLERS } else { "--controllers=*" },
        ];
        let manager = programs.server_directory.join("kube-controller-manager");
        let controllers =
            start_process("kube-controller-manager", &manager, &[common_flags, controller_flags].concat())?;
        let mut processes = Vec::new();
        if role == Role::Cluster {
            processes.push(start_process(
                "kube-scheduler",
                &programs.server_directory.join("kube-scheduler"),
                &common_flags,
            )?);
            // No pod can be created before its namespace has this account.
            let accounts = Api::<ServiceAccount>::namespaced(client.clone(), "default");
            controllers.wait_until_ready(async || Ok(accounts.get("default").await.map(drop)?)).await?;
        }
        processes.extend([controllers, api_server, etcd]);
        Ok(Self { version, url, ca, kubeconfig, client, audit_log, processes, _ports: ports })
    }

    pub fn api_server(&self) -> &Process {
        &self.processes[self.processes.len() - 2]
    }

    /// Writes a kubeconfig for the bearer of `token`.
    pub fn write_kubeconfig_for_token(&self, path: &Path, token: &str) -> Result<()> {
        write_kubeconfig(path, &self.url, &self.ca, token).map(drop)
    }
}

/// etcd 3.6 removed the flag's `experimental-` prefix, and 3.7 rejects it.
async fn find_progress_flag(supervisor: &Supervisor, etcd: &Path) -> Result<String> {
    const NAME: &str = "watch-progress-notify-interval";
    let help = run(tokio::process::Command::from(supervisor.command(etcd)).arg("--help"), "").await;
    let help = help.with_context(|| format!("cannot run {}", etcd.display()))?;
    let is_stable = help.split_whitespace().any(|word| word.trim_start_matches('-') == NAME);
    Ok(if is_stable { format!("--{NAME}") } else { format!("--experimental-{NAME}") })
}

/// Writes the API server's certificates, tokens and audit policy. Returns the CA certificate.
fn write_credentials(scratch_directory: &Path, admin_token: &str) -> Result<String> {
    let authority = CertifiedKeyPair::generate_ca(Timestamp::now())?;
    let serving = authority.issue_serving_certificate("kubernetes.default.svc", Timestamp::now())?;
    let accounts = rcgen::KeyPair::generate()?;
    let audit_policy = json!({
        "apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"],
        "rules": [{"level": "Metadata", "userGroups": [format!("system:serviceaccounts:{NAMESPACE}")]}],
    });
    for (name, text) in [
        ("ca.crt", authority.certificate_pem()),
        ("tls.crt", serving.certificate_pem()),
        ("tls.key", serving.key_pem()),
        ("accounts.key", &accounts.serialize_pem()),
        ("accounts.pub", &accounts.public_key_pem()),
        ("tokens.csv", &format!("{admin_token},admin,admin,system:masters\n")),
        ("audit-policy.json", &audit_policy.to_string()),
    ] {
        write_private(&scratch_directory.join(name), text)?;
    }
    Ok(authority.certificate_pem().to_owned())
}

fn write_kubeconfig(path: &Path, url: &str, ca: &str, token: &str) -> Result<Kubeconfig> {
    let name = "berth-sandbox";
    let config = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": name,
        "clusters": [{"name": name, "cluster": {"server": url, "certificate-authority-data": ByteString(ca.into())}}],
        "users": [{"name": name, "user": {"token": token}}],
        "contexts": [{"name": name, "context": {"cluster": name, "user": name}}],
    });
    write_private(path, &format!("{config:#}\n"))?;
    Ok(serde_json::from_value(config)?)
}

async fn connect(kubeconfig: Kubeconfig) -> Result<Client> {
    let mut config = Config::from_custom_kubeconfig(kubeconfig, &Default::default()).await?;
    config.proxy_url = None;
    // Callers get an error, such as that of a blocked eviction, without retries.
    config.default_retry = false;
    Ok(config.try_into()?)
}

pub(crate) fn write_private(path: &Path, text: &str) -> Result<()> {
    let mut file = File::create(path).with_context(|| format!("cannot create {}", path.display()))?;
    file.set_permissions(Permissions::from_mode(0o600))?;
    Ok(file.write_all(text.as_bytes())?)
}
