//! Selects the workloads of a trace that berth would manage, and adapts them for a fair comparison.

use std::{collections::BTreeSet, sync::Arc};

use berth_api::labels;
use berth_cloudprovider::catalog::Catalog;
use berth_config::Settings;
use berth_scheduling::is_opted_in;
use k8s_openapi::api::core::v1::PodTemplateSpec;
use kube::core::ObjectMeta;
use rustc_hash::FxHashMap;

use super::{Controller, ObjectKey, Operation, Trace, Workload};
use crate::NodePoolSet;

const OPT_IN_LABEL: (&str, &str) = ("elotl-luna", "true");
const GPU_MODELS_ANNOTATION: &str = "node.elotl.co/instance-gpu-skus";

/// The workloads of a trace, without its DaemonSets.
#[derive(Default)]
pub struct Selection {
    pub has_opted_in_workload: bool,
    pub not_opted_in: BTreeSet<ObjectKey>,
}

impl Trace {
    /// Makes every pod count as opted in under `settings`. Only without `node_pools` do the pods get the opt-in label,
    /// which lets them use the default pool.
    pub fn opt_in_all(&mut self, settings: &mut Settings, node_pools: &NodePoolSet) {
        let label = node_pools.objects.is_empty().then(|| (OPT_IN_LABEL.0.to_owned(), OPT_IN_LABEL.1.to_owned()));
        settings.labels.0.extend(label.clone().filter(|label| !settings.labels.0.contains(label)));
        (settings.all_pods, settings.namespaces, settings.namespaces_exclude) = (true, Vec::new(), Vec::new());
        self.edit_pod_metadata(
            |workload| (workload.controller != Controller::DaemonSet).then_some(()),
            |meta, ()| {
                meta.labels.get_or_insert_default().extend(label.clone());
                for map in [&mut meta.labels, &mut meta.annotations].into_iter().flatten() {
                    map.remove(labels::IGNORE);
                }
            },
        );
    }

    /// Restricts each pod with GPUs to the model on which it was recorded, so that no saving comes from a downgrade.
    pub fn restrict_gpu_models(&mut self, catalog: &Catalog) {
        let instance_types = std::mem::take(&mut self.gpu_instance_types);
        self.edit_pod_metadata(
            |workload| Some(&catalog.get(instance_types.get(&workload.key)?)?.gpu_model).filter(|it| !it.is_empty()),
            |meta, model| {
                let annotations = meta.annotations.get_or_insert_default();
                annotations.entry(GPU_MODELS_ANNOTATION.into()).or_insert_with(|| model.clone());
            },
        );
    }

    /// Removes the workloads whose pods have not opted in, since the nodes that they need are not simulated.
    pub fn retain_opted_in(&mut self, settings: &Settings) -> Selection {
        let mut selection = Selection::default();
        for step in &mut self.steps {
            let Operation::Apply(workload) = &step.operation else { continue };
            if workload.controller == Controller::DaemonSet {
                continue;
            }
            let namespace = Some(workload.key.namespace.clone());
            if is_opted_in(
                &ObjectMeta { namespace, ..workload.template.metadata.clone().unwrap_or_default() },
                settings,
            ) {
                selection.has_opted_in_workload = true;
            } else {
                selection.not_opted_in.insert(workload.key.clone());
                step.operation = Operation::Delete(workload.key.clone());
            }
        }
        selection
    }

    /// Calls `edit` for each workload for which `select` returns an argument. Shared templates stay shared.
    fn edit_pod_metadata<T: Copy + Eq + std::hash::Hash>(
        &mut self,
        select: impl Fn(&Workload) -> Option<T>,
        edit: impl Fn(&mut ObjectMeta, T),
    ) {
        // Each entry keeps the original alive, so that its address is not reused.
        let mut edited = FxHashMap::<_, [Arc<PodTemplateSpec>; 2]>::default();
        for step in &mut self.steps {
            let Operation::Apply(workload) = &mut step.operation else { continue };
            let Some(argument) = select(workload) else { continue };
            let [_, template] = edited.entry((Arc::as_ptr(&workload.template), argument)).or_insert_with(|| {
                let mut template = PodTemplateSpec::clone(&workload.template);
                edit(template.metadata.get_or_insert_default(), argument);
                [workload.template.clone(), template.into()]
            });
            workload.template = template.clone();
        }
    }
}
