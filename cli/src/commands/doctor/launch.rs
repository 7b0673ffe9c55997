//! `berth doctor --launch`: launches one node, resolves a name on it, and removes it.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use berth_api::launch::LaunchRequest;
use berth_aws::{
    Aws,
    doctor::{CheckStatus, Finding, PROBE_KEY},
};
use berth_cloudprovider::{CloudError, CloudProvider};
use berth_config::Settings;
use itertools::Itertools;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, ListParams, PostParams},
};
use tokio::{
    signal::unix::{SignalKind, signal},
    time::{sleep, timeout},
};

use super::probe_pod::{self, DNS_NAME, ProbePodState};
use crate::process::listen_for_shutdown;

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// For the retries of one call to AWS or Kubernetes.
const CALL_TIMEOUT: Duration = Duration::from_mins(2);
/// For an instance to be listed, and then to shut down.
const TERMINATION_TIMEOUT: Duration = Duration::from_mins(10);

#[derive(clap::Args)]
pub struct ProbeArgs {
    /// The image of the pod that resolves a name; it needs sh and nslookup
    #[arg(
        long,
        value_name = "IMAGE",
        requires = "launch",
        default_value = "public.ecr.aws/docker/library/busybox:stable"
    )]
    probe_image: String,
    /// How long that pod may take to start and finish
    #[arg(long, value_name = "DURATION", requires = "launch", default_value = "4m")]
    probe_timeout: humantime::Duration,
}

#[derive(Clone, Copy)]
enum ProbeStage {
    Preflight,
    Launch,
    Join,
    Ready,
    Pod,
    Dns,
    Removal,
}

impl ProbeStage {
    fn get_subject_and_fix(self) -> (&'static str, &'static str) {
        match self {
            Self::Preflight => {
                ("probe: preflight", "allow listing and deleting Nodes, and creating pods in kube-system")
            }
            Self::Launch => ("probe: launch", "check the aws.* setting, permission or quota that the message names"),
            Self::Join => (
                "probe: join",
                "check that the kubeconfig is of aws.clusterName, the access entry, routes, network ACLs and aws.userData",
            ),
            Self::Ready => {
                ("probe: ready", "check that the network plugin runs on new nodes and tolerates every taint")
            }
            Self::Pod => ("probe: pod", "check that pods get addresses, and that nodes can pull --probe-image"),
            Self::Dns => ("probe: dns", "check CoreDNS, kube-proxy, and that the security groups allow UDP port 53"),
            Self::Removal => ("probe: removal", "remove what has the tag or the label berth.dev/probe-minutes"),
        }
    }

    fn build_finding(self, result: Result<String>) -> Finding {
        let (subject, fix) = self.get_subject_and_fix();
        match result {
            Ok(detail) => Finding { subject, verdict: CheckStatus::Ok, detail, fix: String::new() },
            Err(error) => {
                Finding { subject, verdict: CheckStatus::Failed, detail: format!("{error:#}"), fix: fix.into() }
            }
        }
    }
}

struct Probe<'a> {
    args: ProbeArgs,
    settings: Arc<Settings>,
    aws: Aws,
    request: LaunchRequest,
    nodes: Api<Node>,
    pods: Api<Pod>,
    report: &'a mut dyn FnMut(Finding),
    stage: ProbeStage,
}

/// Calls `report` after each stage. Whatever has been launched is removed, also after SIGINT, SIGTERM or SIGHUP.
pub async fn run(args: ProbeArgs, settings: Settings, client: Client, report: &mut dyn FnMut(Finding)) -> Result<()> {
    let settings = Arc::new(settings);
    let timeouts = [settings.launch.join_deadline.0, settings.launch.ready_deadline.0, *args.probe_timeout];
    let lifetime = timeouts.into_iter().fold(CALL_TIMEOUT * 2, Duration::saturating_add);
    let prepare = async {
        let aws = Aws::connect(settings.clone()).await?;
        aws.terminate_expired_probes().await?;
        anyhow::Ok((aws.build_probe_request(lifetime)?, aws))
    };
    let (request, aws) = match prepare.await {
        Ok(prepared) => prepared,
        Err(error) => {
            report(ProbeStage::Launch.build_finding(Err(error)));
            return Ok(());
        }
    };
    let (nodes, pods) = (Api::all(client.clone()), Api::namespaced(client, probe_pod::NAMESPACE));
    let mut probe = Probe { args, settings, aws, request, nodes, pods, report, stage: ProbeStage::Preflight };
    if let Err(error) = probe.check_access().await {
        probe.report_result(Err(error));
        return Ok(());
    }

    let (stop, mut hangup) = (listen_for_shutdown()?, signal(SignalKind::hangup())?);
    // A signal does not cancel this call, since only its reply has the id of the instance.
    probe.stage = ProbeStage::Launch;
    let launched = probe.launch_instance().await;
    let instance_id = launched.as_ref().ok().cloned();
    let result = match launched {
        Ok(instance_id) => tokio::select! {
            biased;
            () = stop => None,
            _ = hangup.recv() => None,
            result = probe.check_node(&instance_id) => Some(result),
        },
        Err(error) => Some(Err(error)),
    };
    match result {
        Some(Ok(())) => {}
        Some(Err(error)) => probe.report_result(Err(error)),
        None => {
            let finding = probe.stage.build_finding(Err(anyhow!("interrupted by a signal; removing the instance")));
            (probe.report)(Finding { fix: String::new(), ..finding });
        }
    }
    probe.stage = ProbeStage::Removal;
    let removed = probe.remove_resources(instance_id).await;
    probe.report_result(removed);
    Ok(())
}

impl Probe<'_> {
    fn report_result(&mut self, result: Result<String>) {
        (self.report)(self.stage.build_finding(result));
    }

    fn complete_stage(&mut self, detail: String, next: ProbeStage) {
        self.report_result(Ok(detail));
        self.stage = next;
    }

    fn get_pod_name(&self) -> String {
        format!("berth-doctor-{}", self.request.token)
    }

    /// Tries the calls to Kubernetes as dry runs, so that nothing is launched that could not be checked or removed.
    async fn check_access(&self) -> Result<()> {
        let (name, deletion) = (self.get_pod_name(), DeleteParams::default().dry_run());
        let pod = probe_pod::build_pod(&name, &self.args.probe_image, None)?;
        self.list_nodes(&[]).await?;
        self.pods.create(&PostParams { dry_run: true, ..Default::default() }, &pod).await.map_err(describe_error)?;
        self.pods.delete_opt(&name, &deletion).await.map_err(describe_error)?;
        self.nodes.delete_opt(&name, &deletion).await.map_err(describe_error)?;
        Ok(())
    }

    /// Returns the id of the instance. A retry has the same client token, and so launches no second instance.
    async fn launch_instance(&mut self) -> Result<String> {
        let response = retry_until_ok(CALL_TIMEOUT, async || match self.aws.launch_instances(&self.request).await {
            Err(error @ CloudError::Transient(_)) => Err(error.into()),
            result => Ok(result),
        });
        let response = response.await??;
        let Some(instance) = response.instances.first() else {
            bail!("{}", response.errors.iter().map(|error| &error.message).unique().join("\n"));
        };
        let LaunchRequest { zone, subnet, .. } = &self.request;
        let detail = format!("{} ({}) in {subnet} of {zone}", instance.id, instance.instance_type);
        self.complete_stage(detail, ProbeStage::Join);
        Ok(instance.id.clone())
    }

    async fn check_node(&mut self, instance_id: &str) -> Result<()> {
        let registration = retry_until_ok(self.settings.launch.join_deadline.0, async || {
            if let Some(node) = self.list_nodes(&[instance_id.to_owned()]).await?.pop() {
                return Ok(Ok(node));
            }
            let reason = self.aws.get_termination_reason(instance_id).await?;
            reason.map(|reason| Err(anyhow!(reason.message))).with_context(|| format!("{instance_id} has no Node"))
        });
        let node = registration.await??;
        let node_name = node.name_any();
        self.complete_stage(format!("{instance_id} registered as {node_name}"), ProbeStage::Ready);

        retry_until_ok(self.settings.launch.ready_deadline.0, async || {
            let status = self.nodes.get(&node_name).await.map_err(describe_error)?.status.unwrap_or_default();
            let ready = status.conditions.into_iter().flatten().find(|it| it.type_ == "Ready").unwrap_or_default();
            let cause = ready.message.or(ready.reason).unwrap_or_else(|| "it has no Ready condition".into());
            ensure!(ready.status == "True", "{node_name} is not Ready: {cause}");
            Ok(())
        })
        .await?;
        self.complete_stage(format!("{node_name} is Ready"), ProbeStage::Pod);

        let name = self.get_pod_name();
        let pod = probe_pod::build_pod(&name, &self.args.probe_image, Some(&node))?;
        let finished = retry_until_ok(*self.args.probe_timeout, async || {
            let current = match self.pods.get_opt(&name).await.map_err(describe_error)? {
                Some(current) => current,
                None => self.pods.create(&PostParams::default(), &pod).await.map_err(describe_error)?,
            };
            match probe_pod::get_state(&current) {
                ProbePodState::NotStarted(reason) => bail!("the pod has not started: {reason}"),
                ProbePodState::Running => bail!("the pod is still running"),
                ProbePodState::Resolved => Ok(Ok(())),
                ProbePodState::Unresolved(output) => {
                    Ok(Err(anyhow!("cannot resolve {DNS_NAME} on {node_name}:\n{output}")))
                }
            }
        });
        let resolved = finished.await?;
        self.complete_stage(format!("{} ran on {node_name}", self.args.probe_image), ProbeStage::Dns);
        resolved?;
        self.complete_stage(format!("{DNS_NAME} resolves"), ProbeStage::Removal);
        Ok(())
    }

    async fn list_nodes(&self, instance_ids: &[String]) -> Result<Vec<Node>> {
        let mut nodes = self.nodes.list(&ListParams::default().labels(PROBE_KEY)).await.map_err(describe_error)?.items;
        nodes.retain(|node| {
            let provider_id = node.spec.as_ref().and_then(|spec| spec.provider_id.as_deref());
            instance_ids.iter().any(|id| provider_id.and_then(|it| it.rsplit('/').next()) == Some(id))
        });
        Ok(nodes)
    }

    /// Attempts each deletion, whether or not an earlier one fails.
    async fn remove_resources(&self, instance_id: Option<String>) -> Result<String> {
        let mut ids = Vec::from_iter(instance_id);
        let terminated = retry_until_ok(TERMINATION_TIMEOUT, async || {
            // The listing also finds an instance whose launch call lost every reply.
            let listed = self.aws.list_probe_instances(&self.request).await;
            ids = ids.iter().chain(listed.iter().flatten()).unique().cloned().collect();
            match self.aws.terminate_instances(&ids).await.pop().map_or(listed, |(_, error)| Err(error)) {
                Err(error @ CloudError::Rejected(_)) => Ok(Err(error)),
                // Until the instance has stopped, its kubelet may still register a Node.
                listed => listed?.is_empty().then_some(Ok(())).context("it is still shutting down"),
            }
        });
        let terminated = terminated.await.and_then(|result| Ok(result?));
        let deleted = retry_until_ok(CALL_TIMEOUT, async || {
            let immediately = DeleteParams::default().grace_period(0);
            self.pods.delete_opt(&self.get_pod_name(), &immediately).await.map_err(describe_error)?;
            for node in self.list_nodes(&ids).await? {
                self.nodes.delete_opt(&node.name_any(), &immediately).await.map_err(describe_error)?;
            }
            Ok(())
        });
        let deleted = deleted.await;
        if let Err(error) = self.aws.delete_probe_template(&self.request).await {
            tracing::warn!(%error, "cannot delete the launch template {}", self.request.template);
        }
        terminated.with_context(|| format!("cannot terminate {}", ids.first().map_or("the instance", |id| id)))?;
        deleted.context("cannot delete the pod and the Node")?;
        Ok(ids.first().map_or_else(|| "EC2 lists no instance".into(), |id| format!("{id} is terminated")))
    }
}

/// The API server's message without the dump of its response.
fn describe_error(error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) => anyhow!(status.message),
        other => other.into(),
    }
}

/// Repeats `attempt` until it succeeds. After `duration`, fails with its last error.
async fn retry_until_ok<T>(duration: Duration, mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    let mut last_error = anyhow!("no response");
    let attempts = async {
        loop {
            match attempt().await {
                Ok(value) => return value,
                Err(error) => last_error = error,
            }
            sleep(POLL_INTERVAL).await;
        }
    };
    let result = timeout(duration, attempts).await;
    result.map_err(|_| last_error.context(format!("timed out after {}", humantime::format_duration(duration))))
}
