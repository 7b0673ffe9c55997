//! Watches a member's capacity, and the objects that were propagated to it.

use std::{collections::BTreeMap, fmt::Debug, future::ready, hash::Hash, sync::Arc};

use berth_api::{fleet::labels, partial_pod::Partial};
use berth_cloudprovider::published_catalog::PublishedCatalog;
use berth_runtime::decode::Decoded;
use berth_scheduling::PodInfo;
use futures::{FutureExt, StreamExt, future, stream::FuturesUnordered};
use k8s_openapi::{
    NamespaceResourceScope,
    api::{
        apps::v1::DaemonSet,
        core::v1::{ConfigMap, Node, Pod},
    },
};
use kube::{
    Api, Resource, ResourceExt,
    api::{DynamicObject, ObjectMeta},
    runtime::watcher::Config,
};
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tracing::warn;

use super::connection::MemberConnection;
use crate::{
    discovery::{ResourceKind, ResourceKinds},
    model::{GroupKind, ObjectKey, PropagatedObject},
    object_store::{ObjectStore, StoreChange, WatchScope, run_informer},
    rbac::grant_legacy_kind_access,
    scheduler::MemberPod,
    state::MemberCache,
};

impl MemberConnection {
    pub async fn watch_capacity(&self) {
        let parse_pod = |Partial(pod): Partial<Pod>| (pod.uid().unwrap_or_default(), MemberPod::new(&pod));
        let trim_node = |mut node: Node| {
            (node.metadata.managed_fields, node.metadata.annotations) = (None, None);
            node.metadata.resource_version = None;
            if let Some(status) = &mut node.status {
                status.images = None;
                status.conditions.iter_mut().flatten().for_each(|condition| condition.last_heartbeat_time = None);
            }
            (node.name_any(), Some(node))
        };
        let parse_daemon_set = |daemon_set: DaemonSet| {
            let (uid, namespace) = (daemon_set.uid().unwrap_or_default(), daemon_set.namespace());
            let template = daemon_set.spec.template;
            let metadata = ObjectMeta { namespace, ..template.metadata.unwrap_or_default() };
            (uid, PodInfo::from_daemon_set(&metadata, &template.spec.unwrap_or_default()).ok().map(Arc::new))
        };
        let parse_catalog = |config_map: ConfigMap| {
            let lease_name = config_map.labels().get(labels::OFFER).cloned().unwrap_or_default();
            *self.scaler_lease.lock() = Some(lease_name.clone());
            self.catalog_published.notify_one();
            let published_catalog = PublishedCatalog::from_config_map(&config_map)
                .inspect_err(|error| warn!(cluster = self.cluster, %error, "cannot parse the published catalog"));
            (lease_name, published_catalog.ok().map(Arc::new))
        };
        let client = || self.client.clone();
        let active_pods = Config::default().fields("status.phase!=Succeeded,status.phase!=Failed");
        let mut catalogs = Config::default().labels(labels::OFFER);
        if let Some(name) = &self.credentials.scaler_name {
            catalogs = catalogs.fields(&format!("metadata.name={}", PublishedCatalog::format_name(name)));
        }
        tokio::join!(
            self.watch_namespaced(|member| &mut member.limit_ranges),
            self.watch_namespaced(|member| &mut member.quotas),
            self.watch_into(Api::all(client()), active_pods, parse_pod, |member| &mut member.pods),
            self.watch_into(Api::all(client()), Config::default(), trim_node, |member| &mut member.nodes),
            self.watch_into(Api::all(client()), Config::default(), parse_daemon_set, |member| &mut member.daemon_sets),
            self.watch_into(Api::default_namespaced(client()), catalogs, parse_catalog, |member| {
                &mut member.published_catalogs
            }),
        );
    }

    /// Returns the watches that together cover the namespaces for which the member has joined.
    fn list_watch_scopes(&self) -> Vec<WatchScope> {
        self.credentials.access.get_namespaces().map_or(vec![WatchScope::Cluster], |names| {
            names.iter().map(|name| WatchScope::Namespace { name: name.clone(), count: names.len() }).collect()
        })
    }

    /// Watches a kind that restricts the pods of its namespace.
    async fn watch_namespaced<K>(&self, get_store: fn(&mut MemberCache) -> &mut ObjectStore<ObjectKey, K>)
    where
        K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>
            + Clone
            + Debug
            + DeserializeOwned
            + Send
            + 'static,
    {
        let kind = &GroupKind::new("", &K::kind(&()));
        let watches = self.list_watch_scopes().into_iter().map(|scope| async move {
            let client = self.client.clone();
            let api = match scope.get_namespace() {
                Some(namespace) => Api::namespaced(client, namespace),
                None => Api::all(client),
            };
            let transform = |object: K| (ObjectKey::new(kind, object.meta()), Some(object));
            let on_change = |change| {
                let scope = scope.clone();
                self.send_update(move |member| {
                    get_store(member).apply_scoped_change(&scope, change);
                    member.invalidate_capacity();
                });
            };
            // The namespace may have been deleted with the hub's binding, which must not block the others.
            let handle_error = |status_code| {
                if status_code == 403 {
                    let scope = scope.clone();
                    self.send_update(move |member| get_store(member).mark_synced(&scope));
                }
                ready(false)
            };
            run_informer(&self.cluster, api, Config::default(), transform, on_change, handle_error).await;
        });
        future::join_all(watches).await;
    }

    /// Watches `api` into a store from which the member's capacity is derived.
    async fn watch_into<K, Id: Hash + Eq + Send + 'static, T: PartialEq + Send + 'static>(
        &self,
        api: Api<Decoded<K>>,
        config: Config,
        transform: impl Fn(K) -> (Id, Option<T>),
        get_store: fn(&mut MemberCache) -> &mut ObjectStore<Id, T>,
    ) where
        K: Resource + Clone + Debug + DeserializeOwned + Send + 'static,
    {
        let on_change = |change| {
            self.send_update(move |member| {
                if !get_store(member).is_redundant(&change) {
                    get_store(member).apply_change(change);
                    member.invalidate_capacity();
                }
            });
        };
        run_informer(&self.cluster, api, config, transform, on_change, |_| ready(false)).await;
    }

    /// Keeps one watch for each of the propagated `kinds`.
    pub async fn watch_copies(&self, kinds: &mut watch::Receiver<ResourceKinds>) {
        let mut watches = FuturesUnordered::new();
        let mut handles = BTreeMap::<_, (ResourceKind, future::AbortHandle)>::new();
        loop {
            let desired = kinds.borrow_and_update().clone();
            let outdated = handles.extract_if(.., |group_kind, (kind, _)| desired.get(group_kind) != Some(kind));
            outdated.for_each(|(_, (_, handle))| handle.abort());
            for (group_kind, kind) in desired {
                handles.entry(group_kind).or_insert_with(|| {
                    let (watch, handle) = future::abortable(self.watch_kind(kind.clone()).boxed());
                    watches.push(watch);
                    (kind, handle)
                });
            }
            tokio::select! {
                changed = kinds.changed() => if changed.is_err() { return },
                Some(_) = watches.next() => {}
            }
        }
    }

    async fn watch_kind(&self, kind: ResourceKind) {
        if !kind.is_namespaced && self.credentials.access.get_namespaces().is_some() {
            let group_kind = kind.to_group_kind();
            return self.send_update(|member| member.copies.entry(group_kind).or_default().has_synced = true);
        }
        future::join_all(self.list_watch_scopes().iter().map(|scope| self.watch_kind_in_scope(&kind, scope))).await;
    }

    async fn watch_kind_in_scope(&self, kind: &ResourceKind, scope: &WatchScope) {
        let (group_kind, hub_id) = (kind.to_group_kind(), &self.context.hub_id);
        let transform = |DynamicObject { metadata, data, .. }| {
            let key = ObjectKey::new(&group_kind, &metadata);
            (key.clone(), PropagatedObject::new(&key, &metadata, data, hub_id))
        };
        let on_change = |change: StoreChange<ObjectKey, PropagatedObject>| {
            let (group_kind, scope) = (group_kind.clone(), scope.clone());
            self.send_update(move |member| {
                if let StoreChange::Update(key, None) = &change {
                    member.applied_revisions.remove(key);
                }
                member.copies.entry(group_kind).or_default().apply_scoped_change(&scope, change);
            });
        };
        let group_kind = &group_kind;
        let handle_error = |status_code| async move {
            // One unreadable kind must not block the propagation of all others to this member.
            if status_code != 429 {
                let (group_kind, scope) = (group_kind.clone(), scope.clone());
                self.send_update(move |member| member.copies.entry(group_kind).or_default().mark_synced(&scope));
            }
            // A group that has an object of a forbidden kind reports that itself.
            status_code == 403
                && (self.credentials.schedule.is_some() || grant_legacy_kind_access(&self.client, kind).await.is_ok())
        };
        let (client, resource) = (self.client.clone(), kind.to_api_resource());
        let api = match scope.get_namespace() {
            Some(namespace) => Api::namespaced_with(client, namespace, &resource),
            None => Api::all_with(client, &resource),
        };
        let config = Config::default().labels(&format!("{}={hub_id}", labels::HUB_ID));
        run_informer(&self.cluster, api, config, transform, on_change, handle_error).await;
    }
}
