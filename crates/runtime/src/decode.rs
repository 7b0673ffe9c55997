//! Decodes the items of a list or a watch one by one, so that an object that does not fit its type affects only itself.

use std::{borrow::Cow, collections::BTreeMap, fmt, sync::LazyLock};

use jiff::Timestamp;
use kube::{Resource, api::ObjectMeta};
use regex::Regex;
use serde::{
    Deserialize, Deserializer,
    de::{self, DeserializeOwned, MapAccess, Visitor, value::MapAccessDeserializer},
};
use serde_json::{
    Value,
    value::{RawValue, to_raw_value},
};

/// No field that berth reads is nested deeper.
const MAX_DEPTH: usize = 32;
/// Replaces a time that Kubernetes accepts but that is beyond the range of [`Timestamp`].
const DISTANT_FUTURE: &str = "9999-01-01T00:00:00Z";
/// The newtype name for which serde_json provides a value's raw text. With any other name, decoding is only slower.
const RAW_VALUE_NAME: &str = "$serde_json::private::RawValue";

/// An object, or the metadata of one that is not a valid `K`.
#[derive(Clone, Debug)]
pub enum Decoded<K> {
    Valid(K),
    Invalid(Box<ObjectMeta>),
}

impl<K> Decoded<K> {
    pub fn into_valid(self) -> Option<K> {
        match self {
            Self::Valid(object) => Some(object),
            Self::Invalid(_) => None,
        }
    }
}

impl<'de, K: DeserializeOwned> Deserialize<'de> for Decoded<K> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let json = deserializer.deserialize_newtype_struct(RAW_VALUE_NAME, RawJsonVisitor)?;
        if let Ok(object) = serde_json::from_str(json.get()) {
            return Ok(Self::Valid(object));
        }
        let sanitized = sanitize_json(&json, 0);
        Ok(serde_json::from_str(&sanitized.to_string()).map(Self::Valid).unwrap_or_else(|error| {
            let meta = ObjectMeta::deserialize(&sanitized["metadata"]).unwrap_or_default();
            tracing::warn!(namespace = meta.namespace, name = meta.name, %error, "ignoring an undecodable object");
            Self::Invalid(meta.into())
        }))
    }
}

/// Unlike [`RawValue`]'s own visitor, it also takes a value that serde has buffered, as it does for a watch event whose
/// `object` precedes its `type`.
struct RawJsonVisitor;

impl<'de> Visitor<'de> for RawJsonVisitor {
    type Value = Box<RawValue>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a JSON value")
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Self::Value, A::Error> {
        Deserialize::deserialize(MapAccessDeserializer::new(map))
    }

    fn visit_newtype_struct<D: Deserializer<'de>>(self, buffered: D) -> Result<Self::Value, D::Error> {
        to_raw_value(&Value::deserialize(buffered)?).map_err(de::Error::custom)
    }
}

/// Clamps timestamps to the supported range, and drops `managedFields` and values nested deeper than [`MAX_DEPTH`].
fn sanitize_json(json: &RawValue, depth: usize) -> Value {
    static TIME: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r"^-?\d{4,}-\d\d-\d\dT[\d:.]+Z$").expect("a test compiles the pattern"));
    let text = json.get();
    if depth > MAX_DEPTH {
        Value::Null
    } else if let Ok(fields) = serde_json::from_str::<BTreeMap<String, &RawValue>>(text) {
        let fields = fields.into_iter().filter(|(name, _)| name != "managedFields");
        fields.map(|(name, value)| (name, sanitize_json(value, depth + 1))).collect()
    } else if let Ok(items) = serde_json::from_str::<Vec<&RawValue>>(text) {
        items.into_iter().map(|item| sanitize_json(item, depth + 1)).collect()
    } else {
        match serde_json::from_str(text).unwrap_or_default() {
            Value::String(time) if TIME.is_match(&time) && time.parse::<Timestamp>().is_err() => {
                if time.starts_with('-') { Timestamp::UNIX_EPOCH.to_string() } else { DISTANT_FUTURE.into() }.into()
            }
            scalar => scalar,
        }
    }
}

impl<K: Resource> Resource for Decoded<K> {
    type DynamicType = K::DynamicType;
    type Scope = K::Scope;

    fn kind(dynamic_type: &K::DynamicType) -> Cow<'_, str> {
        K::kind(dynamic_type)
    }

    fn group(dynamic_type: &K::DynamicType) -> Cow<'_, str> {
        K::group(dynamic_type)
    }

    fn version(dynamic_type: &K::DynamicType) -> Cow<'_, str> {
        K::version(dynamic_type)
    }

    fn plural(dynamic_type: &K::DynamicType) -> Cow<'_, str> {
        K::plural(dynamic_type)
    }

    fn meta(&self) -> &ObjectMeta {
        match self {
            Self::Valid(object) => object.meta(),
            Self::Invalid(meta) => meta,
        }
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        match self {
            Self::Valid(object) => object.meta_mut(),
            Self::Invalid(meta) => meta,
        }
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::apps::v1::Deployment;
    use kube::{
        ResourceExt,
        api::{ObjectList, WatchEvent},
    };

    use super::*;

    fn build_deployment(name: &str, replicas: &str, template_metadata: &str) -> String {
        let spec = format!(r#"{{"replicas": {replicas}, "template": {{"metadata": {template_metadata}}}}}"#);
        format!(r#"{{"metadata": {{"name": "{name}"}}, "spec": {spec}}}"#)
    }

    #[test]
    fn an_item_that_the_api_server_accepts_is_decoded_and_an_invalid_one_affects_no_other() {
        let nested = format!("{}1e999{}", r#"{"f:a":"#.repeat(500), "}".repeat(500));
        let mut metadata = vec![format!(r#"{{"managedFields": [{{"fieldsV1": {nested}}}]}}"#)];
        let times = ["9999-12-31T23:59:59Z", "10000-01-01T09:00:00Z", "-0001-12-31T23:00:00Z"];
        metadata.extend(times.map(|time| format!(r#"{{"creationTimestamp": "{time}"}}"#)));
        for metadata in metadata {
            let (unusual, invalid) =
                (build_deployment("unusual", "3", &metadata), build_deployment("invalid", "[]", "{}"));
            let list = format!(r#"{{"metadata": {{}}, "items": [{invalid}, {unusual}]}}"#);
            let list: ObjectList<Decoded<Deployment>> = serde_json::from_str(&list).unwrap();
            let items = list.into_iter().map(|item| (item.name_any(), item.into_valid().map(|it| it.spec.replicas)));
            assert_eq!(Vec::from_iter(items), [("invalid".into(), None), ("unusual".into(), Some(Some(3)))]);

            let event = serde_json::from_str(&format!(r#"{{"type": "ADDED", "object": {unusual}}}"#));
            assert!(matches!(event, Ok(WatchEvent::Added(Decoded::<Deployment>::Valid(_)))));
        }
    }

    #[test]
    fn the_fields_of_a_watch_event_may_come_in_any_order() {
        let object = build_deployment("web", "3", r#"{"creationTimestamp": "9999-12-31T23:59:59Z"}"#);
        let event = serde_json::from_str(&format!(r#"{{"object": {object}, "type": "ADDED"}}"#));
        assert!(matches!(event, Ok(WatchEvent::Added(Decoded::<Deployment>::Valid(_)))));
    }
}
