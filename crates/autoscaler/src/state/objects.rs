//! The kinds that are cached with little or no conversion.

use std::sync::Arc;

use berth_api::{labels, launch::Launch};
use berth_scheduling::Defaults;
use k8s_openapi::api::{
    core::v1::{LimitRange, Namespace, PersistentVolume, PersistentVolumeClaim, ResourceQuota},
    node::v1::RuntimeClass,
    storage::v1::{CSIDriver, CSINode, StorageClass, VolumeAttachment},
};
use kube::{ResourceExt, core::ObjectMeta};

use super::{ClusterState, Key, Store, Watched, split_key};

/// Caches the result of `$convert` for each object in the field `$store` of [`ClusterState`].
macro_rules! impl_watched {
    ($kind:ty => $store:ident: $record:ty = $convert:expr) => {
        impl Watched for $kind {
            type Record = $record;

            fn store(state: &mut ClusterState) -> &mut Store<$record> {
                &mut state.$store
            }

            fn update(_: &mut ClusterState, _: &Key, _: Option<$record>, new: Option<Self>) -> Option<$record> {
                new.map($convert)
            }
        }
    };
}
pub(super) use impl_watched;

/// Caches the result of `$convert` under `$map_key` in `$map`, a map that the scheduler reads.
macro_rules! impl_watched_map {
    ($kind:ty => |$state:ident, $key:ident| $map:expr, $map_key:expr, $convert:expr) => {
        impl Watched for $kind {
            type Record = ();

            fn store(state: &mut ClusterState) -> &mut Store<()> {
                state.versions.entry(stringify!($kind)).or_default()
            }

            fn update($state: &mut ClusterState, $key: &Key, _: Option<()>, new: Option<Self>) -> Option<()> {
                let Some(object) = new else { return $map.remove(&$map_key).and(None) };
                $map.insert($map_key, $convert(object));
                Some(())
            }
        }
    };
}

pub(super) fn trim_metadata<K: ResourceExt>(mut object: K) -> K {
    object.meta_mut().managed_fields = None;
    object.annotations_mut().remove("kubectl.kubernetes.io/last-applied-configuration");
    object
}

impl ClusterState {
    fn edit_defaults(&mut self) -> &mut Defaults {
        self.invalidate_daemon_pods();
        &mut self.defaults
    }
}

fn to_owned_pair((namespace, name): (&str, &str)) -> (String, String) {
    (namespace.to_owned(), name.to_owned())
}

impl_watched!(ResourceQuota => quotas: ResourceQuota = trim_metadata);
impl_watched_map!(Namespace => |state, key| Arc::make_mut(&mut state.namespaces), key.to_string(), |it: Namespace| it.labels().clone());
impl_watched_map!(PersistentVolumeClaim => |state, key| Arc::make_mut(&mut state.storage).claims, to_owned_pair(split_key(key)), trim_metadata);
impl_watched_map!(PersistentVolume => |state, key| Arc::make_mut(&mut state.storage).volumes, key.to_string(), trim_metadata);
impl_watched_map!(StorageClass => |state, key| Arc::make_mut(&mut state.storage).classes, key.to_string(), trim_metadata);
impl_watched_map!(RuntimeClass => |state, key| state.edit_defaults().runtime_classes, key.to_string(), trim_metadata);

impl Watched for LimitRange {
    type Record = ();

    fn store(state: &mut ClusterState) -> &mut Store<()> {
        state.versions.entry("LimitRange").or_default()
    }

    fn update(state: &mut ClusterState, key: &Key, _: Option<()>, new: Option<Self>) -> Option<()> {
        let (namespace, name) = split_key(key);
        let ranges = state.edit_defaults().limit_ranges.entry(namespace.to_owned()).or_default();
        ranges.retain(|range| range.name_any() != name);
        new.map(|range| ranges.push(trim_metadata(range)))
    }
}

impl Watched for CSINode {
    type Record = Self;

    fn store(state: &mut ClusterState) -> &mut Store<Self> {
        &mut state.csi_nodes
    }

    fn update(state: &mut ClusterState, key: &Key, _: Option<Self>, new: Option<Self>) -> Option<Self> {
        state.node_info_cache.get_mut().invalidate(key);
        new.map(|drivers| Self { metadata: ObjectMeta::default(), ..drivers })
    }
}

impl Watched for CSIDriver {
    type Record = ();

    fn store(state: &mut ClusterState) -> &mut Store<()> {
        state.versions.entry("CSIDriver").or_default()
    }

    fn update(state: &mut ClusterState, key: &Key, _: Option<()>, new: Option<Self>) -> Option<()> {
        state.node_info_cache.get_mut().invalidate_all();
        let drivers = &mut Arc::make_mut(&mut state.storage).drivers;
        drivers.remove(&**key);
        new.map(|driver| _ = drivers.insert(key.to_string(), trim_metadata(driver)))
    }
}

impl Watched for VolumeAttachment {
    type Record = String;

    fn store(state: &mut ClusterState) -> &mut Store<String> {
        &mut state.attachments
    }

    fn update(state: &mut ClusterState, key: &Key, old: Option<String>, new: Option<Self>) -> Option<String> {
        if let Some(node) = old {
            state.attached_volumes.get_mut(&node).and_then(|volumes| volumes.remove(key));
            state.node_info_cache.get_mut().invalidate(&node);
        }
        let spec = new?.spec;
        let volumes = state.attached_volumes.entry(spec.node_name.clone()).or_default();
        volumes.extend(spec.source.persistent_volume_name.map(|volume| (key.clone(), volume)));
        state.node_info_cache.get_mut().invalidate(&spec.node_name);
        Some(spec.node_name)
    }
}

impl Watched for Launch {
    type Record = Arc<Self>;

    fn store(state: &mut ClusterState) -> &mut Store<Arc<Self>> {
        &mut state.launches
    }

    fn update(state: &mut ClusterState, _: &Key, _: Option<Arc<Self>>, new: Option<Self>) -> Option<Arc<Self>> {
        let launch = trim_metadata(new?);
        let created = launch.creation_timestamp().map(|time| time.0).unwrap_or_default();
        state.ownership.owns(launch.labels().get(labels::RELEASE).map(String::as_str), created).then(|| launch.into())
    }
}
