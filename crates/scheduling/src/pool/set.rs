//! The pools of a cluster, each with the catalog of its node class.

use std::{fmt, sync::Arc};

use berth_api::{
    labels,
    node::{Labels, Taint},
};
use berth_cloudprovider::{NodeClassCatalogs, catalog::Catalog};
use berth_config::Settings;
use itertools::Itertools;

use super::{LabelChoice, Pool, is_offering_label};
use crate::PodInfo;

/// A pool that can launch nodes.
#[derive(Clone)]
pub struct ReadyPool {
    pub pool: Arc<Pool>,
    /// The catalog of its node class. `None` if it uses that of the settings.
    pub catalog: Option<Arc<Catalog>>,
}

impl ReadyPool {
    /// Fails if the pool's class does not exist or is not ready.
    pub fn resolve(pool: Arc<Pool>, class_catalogs: &NodeClassCatalogs) -> Result<Self, String> {
        match &pool.node_class {
            Some(class) if !class_catalogs.classes.contains_key(class) => {
                Err(format!("the EC2NodeClass {class} does not exist"))
            }
            _ => Self::estimate(pool, class_catalogs),
        }
    }

    /// Like [`Self::resolve`], but uses the catalog of the settings for an unknown class.
    pub fn estimate(pool: Arc<Pool>, class_catalogs: &NodeClassCatalogs) -> Result<Self, String> {
        let catalog = pool.node_class.as_ref().and_then(|class| {
            let catalog = class_catalogs.get_catalog(class, &pool.labels)?;
            Some(catalog.map_err(|cause| format!("the EC2NodeClass {class} is not ready: {cause}")))
        });
        Ok(Self { catalog: catalog.transpose()?, pool })
    }
}

impl fmt::Debug for ReadyPool {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.pool.name)
    }
}

/// A pool, with a value for each of its custom labels.
#[derive(Clone, Debug)]
pub struct PoolVariant {
    pub source: ReadyPool,
    /// The labels of its nodes, apart from those that an offering determines.
    pub labels: Labels,
    /// Labels of the instance type that are fixed in advance, because they are topology keys.
    pub(crate) pinned_labels: Labels,
}

impl PartialEq for PoolVariant {
    fn eq(&self, other: &Self) -> bool {
        (&self.labels, &self.pinned_labels) == (&other.labels, &other.pinned_labels)
    }
}

impl PoolVariant {
    pub(crate) fn new(source: &ReadyPool, choice: &LabelChoice) -> Self {
        let (pinned_labels, mut labels): (Labels, Labels) =
            choice.clone().into_iter().partition(|(key, _)| is_offering_label(key));
        labels.extend(source.pool.labels.clone());
        Self { source: source.clone(), labels, pinned_labels }
    }

    /// Iterates over the custom labels.
    pub fn iter_chosen_labels(&self) -> impl Iterator<Item = (&String, &String)> {
        self.labels.iter().filter(|(key, _)| !self.source.pool.labels.contains_key(*key))
    }
}

/// All NodePools of a cluster.
#[derive(Clone, Debug, Default)]
pub struct Pools {
    /// In descending order of weight, and then by name.
    pub(super) ready: Vec<ReadyPool>,
    /// The name of each other pool, and why it launches nothing.
    pub unavailable: Vec<(String, String)>,
    /// The pools from which Karpenter launches nodes.
    pub competitors: Vec<ReadyPool>,
    /// Whether no pod may fall back to the default pool.
    pub(crate) excludes_default_pool: bool,
}

impl Pools {
    /// `pools` has each pool's name, and the pool or why it launches nothing.
    pub fn new(pools: impl IntoIterator<Item = (String, Result<ReadyPool, String>)>) -> Self {
        let (mut all, mut catalogs) = (Self::default(), Vec::<Arc<Catalog>>::new());
        for (name, pool) in pools.into_iter().sorted_by(|left, right| left.0.cmp(&right.0)) {
            match pool {
                Ok(pool) => all.ready.push(pool),
                Err(cause) => all.unavailable.push((name, cause)),
            }
        }
        // Equal catalogs share one allocation, so that a plan indexes them once.
        for catalog in all.ready.iter_mut().filter_map(|pool| pool.catalog.as_mut()) {
            match catalogs.iter().find(|known| Arc::ptr_eq(known, catalog) || *known == catalog) {
                Some(known) => *catalog = known.clone(),
                None => catalogs.push(catalog.clone()),
            }
        }
        all.ready.sort_by_key(|ready| -ready.pool.weight);
        all
    }

    pub fn with_competitors(self, pools: impl IntoIterator<Item = Pool>) -> Self {
        let competitors = pools.into_iter().map(|pool| ReadyPool { pool: pool.into(), catalog: None });
        Self { competitors: competitors.sorted_by(|a, b| a.pool.name.cmp(&b.pool.name)).collect(), ..self }
    }

    pub fn replace_catalogs(&self, get_catalog: impl Fn(&ReadyPool) -> Option<Arc<Catalog>>) -> Self {
        let ready = self
            .ready
            .iter()
            .map(|it| (it.pool.name.clone(), Ok(ReadyPool { catalog: get_catalog(it), ..it.clone() })));
        Self { ready: Self::new(ready).ready, ..self.clone() }
    }

    /// Whether berth has only the default pool.
    pub fn is_empty(&self) -> bool {
        self.ready.is_empty() && self.unavailable.is_empty()
    }

    pub fn list_ready(&self) -> &[ReadyPool] {
        &self.ready
    }

    pub fn get(&self, name: &str) -> Option<&ReadyPool> {
        self.ready.iter().find(|ready| ready.pool.name == name)
    }

    /// Returns the catalog for a node with `node_labels`: that of its pool, or else `default`.
    pub fn get_catalog<'a>(&'a self, node_labels: &Labels, default: &'a Catalog) -> &'a Catalog {
        node_labels.get(labels::NODE_POOL).and_then(|name| self.get(name)?.catalog.as_deref()).unwrap_or(default)
    }

    /// Whether the labels and taints of some pool allow `pod`, whatever its instance types.
    pub fn has_pool_for(&self, pod: &PodInfo) -> bool {
        self.ready.iter().any(|ready| ready.pool.may_launch_for(pod))
    }

    /// Whether a new node with `node_labels` keeps `taint`. Any other taint is expected to be removed.
    pub fn is_permanent_taint(&self, node_labels: &Labels, taint: &Taint, settings: &Settings) -> bool {
        let Some(name) = node_labels.get(labels::NODE_POOL) else { return settings.is_permanent_taint(&taint.key) };
        let is_in = |taints: &[Taint]| taints.iter().any(|it| (&it.key, it.effect) == (&taint.key, taint.effect));
        match self.get(name).map(|ready| &ready.pool) {
            Some(pool) if !pool.has_drifted(node_labels) => is_in(&pool.taints),
            // The template that the node was launched from is unknown.
            pool => !pool.is_some_and(|pool| is_in(&pool.startup_taints)),
        }
    }
}
