//! The API server's storage, with resource versions and watch events. Pods are stored apart, in a more compact form.

use std::{any::Any, borrow::Cow, collections::BTreeMap, rc::Rc};

use berth_autoscaler::{
    action::ActionError,
    state::{Key, ResourceEvent, WatchEvent, get_object_key},
};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::{Resource, core::params::Patch};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

pub type ApiResult<T> = Result<T, ActionError>;
pub type Kind = Cow<'static, str>;

/// A kind that the scaler watches.
pub trait WatchedKind: Resource<DynamicType = ()> + Clone + 'static {
    fn build_event(event: WatchEvent<Self>) -> ResourceEvent;

    /// Unique among the watched kinds. Karpenter's have the names of berth's, so they are qualified by their group.
    fn get_kind() -> Kind {
        match Self::group(&()) {
            group if group.starts_with("karpenter.") => format!("{}.{group}", Self::kind(&())).into(),
            _ => Self::kind(&()),
        }
    }
}

impl<K: Resource<DynamicType = ()> + Clone + 'static> WatchedKind for K
where
    ResourceEvent: From<WatchEvent<K>>,
{
    fn build_event(event: WatchEvent<K>) -> ResourceEvent {
        event.into()
    }
}

#[derive(Default)]
pub struct ObjectStore {
    version: u64,
    objects: BTreeMap<Kind, BTreeMap<Key, Rc<dyn Any>>>,
    /// The watch events that have not been sent.
    pub events: Vec<(Kind, ResourceEvent)>,
}

impl ObjectStore {
    pub fn allocate_version(&mut self) -> u64 {
        self.version += 1;
        self.version
    }

    pub fn get<K: WatchedKind>(&self, key: &str) -> ApiResult<Rc<K>> {
        let object = self.objects.get(&K::get_kind()).and_then(|objects| objects.get(key)?.clone().downcast().ok());
        object.ok_or_else(|| build_not_found(key))
    }

    pub fn list<K: WatchedKind>(&self) -> impl Iterator<Item = &K> {
        self.objects.get(&K::get_kind()).into_iter().flat_map(BTreeMap::values).filter_map(|it| it.downcast_ref())
    }

    /// Creates or replaces `object`. A new one gets a creation time and, unless it has one, a UID.
    pub fn write<K: WatchedKind>(&mut self, mut object: K, now: Timestamp) -> Rc<K> {
        let (version, metadata) = (self.allocate_version(), object.meta_mut());
        metadata.resource_version = Some(version.to_string());
        metadata.uid.get_or_insert_with(|| format!("uid-{version}"));
        metadata.creation_timestamp.get_or_insert_with(|| to_api_time(now));
        self.send(WatchEvent::Applied(Box::new(object.clone())));
        let object = Rc::new(object);
        self.objects.entry(K::get_kind()).or_default().insert(get_object_key(object.meta()), object.clone());
        object
    }

    pub fn remove<K: WatchedKind>(&mut self, key: &str) {
        if let Ok(object) = self.get::<K>(key) {
            self.objects.entry(K::get_kind()).or_default().remove(key);
            self.send(WatchEvent::Deleted(Box::new(K::clone(&object))));
        }
    }

    pub fn send<K: WatchedKind>(&mut self, event: WatchEvent<K>) {
        self.events.push((K::get_kind(), K::build_event(event)));
    }
}

pub fn build_not_found(key: &str) -> ActionError {
    ActionError::Stale(format!("{key} not found"))
}

/// The API server stores most times in whole seconds.
pub fn to_api_time(time: Timestamp) -> Time {
    Time(Timestamp::constant(time.as_second(), 0))
}

/// Fails with a conflict if `patch` names another resource version or UID than `object` has.
pub fn apply_patch<K: Serialize + DeserializeOwned>(object: &K, patch: &Patch<Value>) -> ApiResult<K> {
    let get_identity = |object: &Value| ["resourceVersion", "uid"].map(|field| object["metadata"][field].clone());
    let mut patched = json!(object);
    let identity = get_identity(&patched);
    match patch {
        Patch::Json(patch) => json_patch::patch(&mut patched, patch).map_err(build_invalid)?,
        Patch::Merge(patch) => json_patch::merge(&mut patched, patch),
        Patch::Strategic(patch) => merge_strategically(&mut patched, patch),
        _ => return Err(build_invalid("the model has no server-side apply")),
    }
    if get_identity(&patched) != identity {
        return Err(ActionError::Stale("the object has been modified".into()));
    }
    serde_json::from_value(patched).map_err(build_invalid)
}

fn build_invalid(cause: impl ToString) -> ActionError {
    ActionError::Failed(cause.to_string())
}

/// Lists are merged by the `name` of their items.
fn merge_strategically(target: &mut Value, patch: &Value) {
    match patch {
        Value::Object(fields) => fields.iter().for_each(|(name, patch)| merge_strategically(&mut target[name], patch)),
        Value::Array(items) => {
            let existing = target.as_array().into_iter().flatten();
            let kept = existing.filter(|old| items.iter().all(|new| new["name"] != old["name"]));
            *target = kept.chain(items.iter().filter(|item| item["$patch"] != "delete")).cloned().collect();
        }
        scalar => *target = scalar.clone(),
    }
}
