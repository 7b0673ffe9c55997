//! The catalogs that plans use.

use std::sync::Arc;

use berth_api::resources::{Resource, Resources};
use berth_cloudprovider::catalog::Catalog;

use crate::{Map, unavailable_offerings::UnavailableOffering};

/// The cloud's catalog, corrected by observed allocatable resources and launch failures.
#[derive(Clone, Default)]
pub struct Catalogs {
    /// Whether `all` lacks an observation.
    is_outdated: bool,
    source: Arc<Catalog>,
    observed_allocatable: Map<String, Resources>,
    unavailable: Vec<UnavailableOffering>,
    /// With the observed allocatable resources. It has the prices of existing nodes.
    pub all: Arc<Catalog>,
    /// `all` without the unavailable offerings.
    pub available: Arc<Catalog>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum CatalogChange {
    Availability,
    /// Prices or resources.
    Types,
}

impl Catalogs {
    pub fn refresh(&mut self, source: &Arc<Catalog>, unavailable: &[UnavailableOffering]) -> Option<CatalogChange> {
        let is_stale = std::mem::take(&mut self.is_outdated) || !Arc::ptr_eq(&self.source, source);
        if is_stale {
            // An observation does not outlast a change of the kubelet's or the disk's settings.
            self.observed_allocatable.retain(|name, _| {
                self.source.get(name).map(|it| &it.allocatable) == source.get(name).map(|it| &it.allocatable)
            });
            let mut catalog = Catalog::clone(source);
            for instance_type in &mut catalog.types {
                for (resource, amount) in
                    self.observed_allocatable.get(&instance_type.name).iter().flat_map(|observed| observed.iter())
                {
                    instance_type.allocatable.set(resource.clone(), amount);
                }
            }
            (self.source, self.all) = (source.clone(), catalog.into());
        }
        let has_changed = is_stale || unavailable != self.unavailable;
        if has_changed {
            self.available = self.all.clone();
            unavailable.iter().for_each(|entry| entry.apply(Arc::make_mut(&mut self.available)));
            self.unavailable = unavailable.to_vec();
        }
        has_changed.then_some(if is_stale { CatalogChange::Types } else { CatalogChange::Availability })
    }

    pub fn get_source(&self) -> &Arc<Catalog> {
        &self.source
    }

    pub fn is_built_from(&self, source: &Arc<Catalog>, unavailable: &[UnavailableOffering]) -> bool {
        !self.is_outdated && Arc::ptr_eq(&self.source, source) && self.unavailable == unavailable
    }

    /// Records the minimum `allocatable` observed for `instance_type`. Returns whether it is below the catalog's value.
    pub fn record_allocatable(&mut self, instance_type: &str, allocatable: &Resources) -> bool {
        let Some(assumed) = self.all.get(instance_type).map(|catalog| &catalog.allocatable) else { return false };
        let is_first = !self.observed_allocatable.contains_key(instance_type);
        let observed_allocatable = self.observed_allocatable.entry(instance_type.to_owned()).or_default();
        let mut is_overestimated = false;
        for resource in [Resource::Cpu, Resource::Memory, Resource::Pods, Resource::EphemeralStorage] {
            let observed = allocatable.get(&resource);
            if !observed.is_zero() && (is_first || observed < observed_allocatable.get(&resource)) {
                is_overestimated |= observed < assumed.get(&resource);
                self.is_outdated |= observed != assumed.get(&resource);
                observed_allocatable.set(resource, observed);
            }
        }
        is_overestimated
    }
}
