//! The leader's cache of the hub and its members. The reconcile loop owns it, so it needs no locks.

mod member_cache;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use kube::api::DynamicObject;
use rustc_hash::FxHashMap;
use tokio::sync::{mpsc, watch};

pub use self::member_cache::{AppliedRevision, ConnectionState, MemberCache};
use crate::{
    discovery::ResourceKinds,
    model::{GroupKind, HubObject, ObjectKey},
    object_store::ObjectStore,
};

/// How long after startup reconciliation waits for optional kinds to sync: non-core kinds that were never propagated.
const OPTIONAL_KIND_SYNC_TIMEOUT: Duration = Duration::from_secs(15);

pub type StateUpdate = Box<dyn FnOnce(&mut ControllerState) + Send>;
pub type UpdateReceiver = mpsc::UnboundedReceiver<StateUpdate>;

#[derive(Default)]
pub struct ControllerState {
    /// The propagatable kinds that the hub currently serves.
    pub served_kinds: ResourceKinds,
    /// The kinds that are watched on the members. The hub persists this list before a new kind is propagated.
    pub propagated_kinds: watch::Sender<ResourceKinds>,
    pub objects: FxHashMap<GroupKind, ObjectStore<ObjectKey, Arc<HubObject>>>,
    pub policies: ObjectStore<String, DynamicObject>,
    pub workload_rules: ObjectStore<String, DynamicObject>,
    pub clusters: ObjectStore<String, DynamicObject>,
    pub schedule_groups: ObjectStore<String, DynamicObject>,
    pub members: BTreeMap<String, MemberCache>,
}

impl ControllerState {
    pub fn set_served_kinds(&mut self, kinds: ResourceKinds) {
        self.objects.retain(|group_kind, _| kinds.contains_key(group_kind));
        for group_kind in kinds.keys() {
            self.objects.entry(group_kind.clone()).or_default();
        }
        self.served_kinds = kinds;
    }

    pub fn get_object(&self, key: &ObjectKey) -> Option<&Arc<HubObject>> {
        self.objects.get(&key.kind)?.items.get(key)
    }

    /// Returns the objects of `kind` in the core API group.
    pub fn list_core_objects(&self, kind: &str) -> impl Iterator<Item = &Arc<HubObject>> + use<'_> {
        self.objects.get(&GroupKind::new("", kind)).into_iter().flat_map(|store| store.items.values())
    }

    /// Whether the hub's caches have synced, so that an object that is not cached does not exist.
    pub fn has_synced(&self, uptime: Duration) -> bool {
        let propagated_kinds = self.propagated_kinds.borrow();
        let is_required = |kind: &GroupKind| {
            uptime < OPTIONAL_KIND_SYNC_TIMEOUT || kind.group.is_empty() || propagated_kinds.contains_key(kind)
        };
        [&self.policies, &self.workload_rules, &self.clusters, &self.schedule_groups]
            .iter()
            .all(|store| store.has_synced)
            && !self.objects.is_empty()
            && self.objects.iter().all(|(kind, store)| store.has_synced || !is_required(kind))
    }
}
