//! The API server's storage: JSON objects with resource versions, finalizers and a log of watch events.

use std::{collections::BTreeMap, rc::Rc};

use berth_autoscaler::action::ActionError;
use jiff::Timestamp;
use kube::core::params::Patch;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

pub type ApiResult = Result<Value, ActionError>;

pub struct Change {
    pub object: Value,
    pub is_deletion: bool,
}

#[derive(Default)]
pub struct ObjectStore {
    pub now: Timestamp,
    /// Every write. Its position, counted from 1, is its resource version.
    pub changes: Vec<Change>,
    /// By kind and name. All namespaced objects are in `default`.
    objects: BTreeMap<(String, String), Rc<Value>>,
}

pub fn get_name(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap()
}

/// The items of an array that may be absent.
pub fn get_items(array: &Value) -> &[Value] {
    array.as_array().map_or_default(Vec::as_slice)
}

pub fn is_terminating(object: &Value) -> bool {
    !object["metadata"]["deletionTimestamp"].is_null()
}

pub fn decode<T: DeserializeOwned>(value: &Value) -> T {
    serde_json::from_str(&value.to_string()).unwrap()
}

impl ObjectStore {
    pub fn list(&self, kind: &str) -> Vec<Rc<Value>> {
        self.objects.iter().filter(|(key, _)| key.0 == kind).map(|(_, object)| object.clone()).collect()
    }

    pub fn get(&self, kind: &str, name: &str) -> ApiResult {
        let object = self.objects.get(&(kind.into(), name.into()));
        object.map(|object| Value::clone(object)).ok_or_else(|| ActionError::Stale(format!("{kind} {name} not found")))
    }

    pub fn create(&mut self, kind: &str, mut object: Value) -> ApiResult {
        if self.get(kind, get_name(&object)).is_ok() {
            return Err(ActionError::Stale(format!("{kind} {} already exists", get_name(&object))));
        }
        let metadata = json!({"uid": format!("uid-{}", self.changes.len()), "creationTimestamp": self.now});
        json_patch::merge(&mut object, &json!({"kind": kind, "metadata": metadata}));
        Ok(self.write(object, false))
    }

    /// Fails with a conflict if `patch` names another resource version or UID than the object has.
    pub fn patch(&mut self, kind: &str, name: &str, patch: &Patch<Value>) -> ApiResult {
        let current = self.get(kind, name)?;
        let mut patched = current.clone();
        match patch {
            Patch::Merge(patch) => json_patch::merge(&mut patched, patch),
            Patch::Json(patch) => {
                json_patch::patch(&mut patched, patch).map_err(|error| ActionError::Failed(error.to_string()))?
            }
            _ => panic!("unsupported patch type: {patch:?}"),
        }
        if ["resourceVersion", "uid"].iter().any(|field| patched["metadata"][field] != current["metadata"][field]) {
            return Err(ActionError::Stale(format!("{kind} {name} has been modified")));
        }
        let is_finalized = kind != "Pod" && get_items(&patched["metadata"]["finalizers"]).is_empty();
        let is_deletion = is_terminating(&patched) && is_finalized;
        Ok(if patched == current { current } else { self.write(patched, is_deletion) })
    }

    /// Applies a merge patch to an object that exists.
    pub fn update(&mut self, object: &Value, patch: Value) -> Value {
        self.patch(object["kind"].as_str().unwrap(), get_name(object), &Patch::Merge(patch)).unwrap()
    }

    /// Deletes without a grace period. An object with finalizers only gets a `deletionTimestamp`.
    pub fn delete(&mut self, object: &Value) -> Value {
        match get_items(&object["metadata"]["finalizers"]) {
            [] => self.write(object.clone(), true),
            _ if is_terminating(object) => object.clone(),
            _ => self.update(object, json!({"metadata": {"deletionTimestamp": self.now}})),
        }
    }

    fn write(&mut self, mut object: Value, is_deletion: bool) -> Value {
        object["metadata"]["resourceVersion"] = json!((self.changes.len() + 1).to_string());
        let key = (decode(&object["kind"]), get_name(&object).into());
        match is_deletion {
            true => self.objects.remove(&key),
            false => self.objects.insert(key, object.clone().into()),
        };
        self.changes.push(Change { object: object.clone(), is_deletion });
        object
    }
}
