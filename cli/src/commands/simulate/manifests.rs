//! Reads the manifests of `berth simulate -f`.

use std::{cell::RefCell, path::PathBuf, sync::Arc};

use anyhow::{Result, anyhow};
use berth_api::{node_class::EC2NodeClass, node_overlay::NodeOverlay, node_pool::NodePool};
use berth_cloudprovider::catalog::Catalog;
use berth_config::Settings;
use berth_scheduling::Defaults;
use berth_simulator::{
    NodePoolSet,
    trace::{ManifestSeed, Operation},
};
use kube::ResourceExt;

use crate::manifest::{
    pools::PoolSet,
    reader::{ManifestError, ManifestFile, Object, Tree, decode_seed, visit_objects},
};

#[derive(Clone, Default)]
pub struct ManifestSet {
    operations: Vec<Operation>,
    defaults: Defaults,
    pools: PoolSet,
    node_classes: Vec<EC2NodeClass>,
    node_overlays: Vec<NodeOverlay>,
}

impl ManifestSet {
    pub fn with_files(mut self, paths: &[PathBuf]) -> Result<Self> {
        for file in ManifestFile::read_all(paths, false)? {
            let mut add_object = |tree: &Tree, kind: &str| {
                if !self.add_object(tree, kind)? {
                    tracing::warn!(
                        "{}",
                        file.describe(&tree.build_error(format!("the simulation leaves out this {kind}")))
                    );
                }
                Ok(())
            };
            let parsed = file.parse(&mut |document| visit_objects(&document, None, &mut add_object));
            parsed.map_err(|error| anyhow!(file.describe(&error)))?;
        }
        Ok(self)
    }

    /// Returns `false` for an object that would affect a cluster, and that is not simulated.
    fn add_object(&mut self, tree: &Tree, kind: &str) -> Result<bool, ManifestError> {
        let errors = RefCell::default();
        let object = Object::read(tree, kind, &errors);
        if let Some(error) = errors.take().into_iter().next() {
            return Err(error);
        }
        let Defaults { limit_ranges, runtime_classes, priority_classes } = &mut self.defaults;
        match object? {
            Object::Workload(_) | Object::Pod(_) | Object::Irrelevant if ManifestSeed::KINDS.contains(&kind) => {
                self.operations.push(decode_seed(tree, ManifestSeed { kind }, &errors)?);
            }
            Object::LimitRange(range) => {
                limit_ranges.entry(range.namespace().unwrap_or_else(|| "default".into())).or_default().push(range)
            }
            Object::RuntimeClass(class) => drop(runtime_classes.insert(class.name_any(), class)),
            Object::PriorityClass(class) => drop(priority_classes.insert(class.name_any(), class)),
            Object::NodePool(manifest) => self.pools.insert(*manifest),
            Object::NodeClass(class) => self.node_classes.push(*class),
            Object::NodeOverlay(overlay) => self.node_overlays.push(overlay),
            Object::Irrelevant | Object::Namespace(_) => {}
            _ => return Ok(false),
        }
        errors.take().into_iter().next().map_or(Ok(true), Err)
    }

    /// Karpenter serves every pod.
    pub fn has_karpenter_pool(&self) -> bool {
        self.pools.manifests.values().any(|manifest| manifest.is_karpenters)
    }

    /// Karpenter's pools are converted to berth's.
    pub fn build_node_pools(&self, catalog: &Catalog, settings: &Settings) -> NodePoolSet {
        let objects = self.pools.manifests.values().map(|manifest| {
            let mut spec = manifest.spec.clone();
            spec.template
                .spec
                .node_class_ref
                .take_if(|_| manifest.pool.as_ref().is_ok_and(|pool| pool.node_class.is_none()));
            NodePool::new(&manifest.name, spec)
        });
        let class_catalogs =
            self.pools.build_class_catalogs(&self.node_classes, &self.node_overlays, catalog, settings);
        NodePoolSet { objects: objects.collect(), class_catalogs: class_catalogs.into() }
    }

    /// The operations that apply the manifests, with the API server's defaults in their pod templates.
    pub fn list_operations(&self) -> Result<Vec<Operation>> {
        let mut operations = self.operations.clone();
        for operation in &mut operations {
            if let Operation::Apply(workload) = operation
                && let Some(spec) = &mut Arc::make_mut(&mut workload.template).spec
            {
                self.defaults
                    .apply(&workload.key.namespace, spec)
                    .map_err(|reason| anyhow!("{}: {reason}", workload.key))?;
            }
        }
        Ok(operations)
    }
}
