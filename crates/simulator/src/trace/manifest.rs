//! Converts the manifest of a workload or of a PodDisruptionBudget to the operation that applies it.

use std::time::Duration;

use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment, StatefulSet},
    batch::v1::Job,
    core::v1::{Pod, PodSpec, PodTemplateSpec},
    policy::v1::PodDisruptionBudget,
};
use kube::core::ObjectMeta;
use serde::{
    Deserialize, Deserializer,
    de::{DeserializeSeed, Error},
};

use super::{
    Controller, ObjectKey, Operation, Seconds, Workload,
    reader::{runs_to_completion, to_count, validate_template},
    record::ControllerRecord,
};

/// Deserializes a manifest of this `kind`.
pub struct ManifestSeed<'a> {
    pub kind: &'a str,
}

impl ManifestSeed<'_> {
    pub const KINDS: [&'static str; 6] =
        ["Deployment", "StatefulSet", "DaemonSet", "Job", "Pod", "PodDisruptionBudget"];
}

impl<'de> DeserializeSeed<'de> for ManifestSeed<'_> {
    type Value = Operation;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Operation, D::Error> {
        let (meta, controller, replicas, template) = match self.kind {
            "Deployment" => {
                let Deployment { metadata, spec, .. } = Deserialize::deserialize(deserializer)?;
                (metadata, ControllerRecord::from(&spec).into(), spec.replicas, spec.template)
            }
            "StatefulSet" => {
                let StatefulSet { metadata, spec, .. } = Deserialize::deserialize(deserializer)?;
                (metadata, ControllerRecord::from(&spec).into(), spec.replicas, spec.template)
            }
            "DaemonSet" => {
                let DaemonSet { metadata, spec, .. } = Deserialize::deserialize(deserializer)?;
                (metadata, Controller::DaemonSet, None, spec.template)
            }
            "Job" => {
                let Job { metadata, spec, .. } = Deserialize::deserialize(deserializer)?;
                let spec = spec.unwrap_or_default();
                let completions = to_count(spec.completions.or(spec.parallelism), 1);
                let parallelism = if spec.suspend == Some(true) { Some(0) } else { spec.parallelism };
                (metadata, Controller::Job { completions }, parallelism, spec.template)
            }
            "Pod" => {
                let Pod { metadata, spec, .. } = Deserialize::deserialize(deserializer)?;
                let (labels, annotations) = (metadata.labels.clone(), metadata.annotations.clone());
                let template_meta = ObjectMeta { labels, annotations, ..Default::default() };
                (metadata, Controller::None, None, PodTemplateSpec { metadata: Some(template_meta), spec })
            }
            "PodDisruptionBudget" => {
                let mut budget = Box::<PodDisruptionBudget>::deserialize(deserializer)?;
                budget.metadata.namespace.get_or_insert_with(|| "default".into());
                return Ok(Operation::ApplyBudget(budget));
            }
            kind => return Err(Error::custom(format!("the kind {kind:?} is none of {}", Self::KINDS.join(", ")))),
        };
        let name = meta.name.ok_or_else(|| Error::missing_field("metadata.name"))?;
        if let Some(replicas) = replicas.filter(|replicas| *replicas < 0) {
            return Err(Error::custom(format!("{name:?} asks for {replicas} pods")));
        }
        validate_template(&template).map_err(|cause| Error::custom(format!("{name:?}: {cause}")))?;
        let key = ObjectKey::from_kind(self.kind, meta.namespace.as_deref(), &name);
        let mut workload = Workload::new(key, controller, to_count(replicas, 1), template.into());
        if let Some(spec) = &workload.template.spec {
            workload.behavior.startup_duration = get_readiness_delay(spec);
            workload.behavior.run_duration = get_sleep_duration(spec).filter(|_| runs_to_completion(spec));
        }
        Ok(Operation::Apply(workload.into()))
    }
}

fn get_readiness_delay(spec: &PodSpec) -> Duration {
    let delays = spec.containers.iter().filter_map(|it| it.readiness_probe.as_ref()?.initial_delay_seconds);
    Seconds::from_field(delays.max()).0
}

/// The argument of `sleep` in the first container's command.
fn get_sleep_duration(spec: &PodSpec) -> Option<Duration> {
    let container = spec.containers.first()?;
    let words = container.command.iter().chain(&container.args).flatten().flat_map(|it| it.split_whitespace());
    let seconds: f64 = words.skip_while(|word| *word != "sleep").nth(1)?.parse().ok()?;
    Seconds::try_from(seconds).ok().map(|seconds| seconds.0)
}
