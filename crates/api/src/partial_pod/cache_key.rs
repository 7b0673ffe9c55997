//! The JSON of the pod fields that berth uses, without those that differ between the replicas of a workload.

use std::fmt;

use k8s_openapi::api::core::v1::Pod;
use serde::{
    Deserialize, Deserializer,
    de::{DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor},
};
use serde_json::value::RawValue;

use super::{
    Partial,
    deserializer::{DeserializeInPlace, Field},
};

/// A projection of a new pod's JSON, which costs about as much as skipping it. The replicas of a Deployment have equal
/// keys.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct PodCacheKey(String);

impl PodCacheKey {
    const INITIAL_CAPACITY_BYTES: usize = 1 << 10;

    /// Returns the pod without its status and without any `name` field.
    pub fn parse(&self) -> serde_json::Result<Partial<Pod>> {
        serde_json::from_str(&self.0)
    }

    pub fn heap_bytes(&self) -> usize {
        self.0.capacity()
    }
}

/// `name` is excluded at every depth, because the service account token volume has a random name.
fn is_replica_specific(key: &str) -> bool {
    matches!(key, "name" | "generateName" | "uid" | "resourceVersion" | "creationTimestamp" | "status")
}

impl<'de> Deserialize<'de> for PodCacheKey {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut text = String::with_capacity(Self::INITIAL_CAPACITY_BYTES);
        deserializer.deserialize_map(FieldProjector { fields: Pod::FIELDS, text: &mut text })?;
        Ok(Self(text))
    }
}

/// Appends `fields` of an object, or of each object in a list, to `text`.
struct FieldProjector<'a> {
    fields: &'static [Field],
    text: &'a mut String,
}

impl FieldProjector<'_> {
    fn with_fields(&mut self, fields: &'static [Field]) -> FieldProjector<'_> {
        FieldProjector { fields, text: self.text }
    }

    fn close(self, bracket: char) {
        if self.text.ends_with(',') {
            self.text.pop();
        }
        self.text.push(bracket);
    }
}

impl<'de> DeserializeSeed<'de> for FieldProjector<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for FieldProjector<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object or a list")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        self.text.push_str("null");
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<(), A::Error> {
        self.text.push('{');
        while let Some(field) = map.next_key_seed(FieldMatcher(self.fields))? {
            let Some(Field { key, nested_fields }) = field else {
                map.next_value::<IgnoredAny>()?;
                continue;
            };
            self.text.push('"');
            self.text.push_str(key);
            self.text.push_str("\":");
            match nested_fields {
                Some(nested_fields) => map.next_value_seed(self.with_fields(nested_fields))?,
                None => self.text.push_str(map.next_value::<&RawValue>()?.get()),
            }
            self.text.push(',');
        }
        self.close('}');
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<(), A::Error> {
        self.text.push('[');
        while list.next_element_seed(self.with_fields(self.fields))?.is_some() {
            self.text.push(',');
        }
        self.close(']');
        Ok(())
    }
}

/// Deserializes a key to the matching field, or to `None` if the field is not copied.
struct FieldMatcher(&'static [Field]);

impl<'de> DeserializeSeed<'de> for FieldMatcher {
    type Value = Option<&'static Field>;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        deserializer.deserialize_str(self)
    }
}

impl Visitor<'_> for FieldMatcher {
    type Value = Option<&'static Field>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a key")
    }

    fn visit_str<E>(self, key: &str) -> Result<Self::Value, E> {
        Ok(self.0.iter().find(|field| field.key == key).filter(|_| !is_replica_specific(key)))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn build_replica(suffix: &str, cpu: &str) -> Value {
        let token = format!("kube-api-access-{suffix}");
        let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web", "uid": "7"});
        let main = json!({"name": "main", "resources": {"requests": {"cpu": cpu}}, "volumeMounts": [{"name": token}]});
        json!({
            "metadata": {
                "name": suffix, "uid": suffix, "managedFields": [{"time": suffix}],
                "labels": {"name": "a \"b\","}, "annotations": null, "ownerReferences": [owner],
            },
            "spec": {"containers": [main], "initContainers": [], "volumes": [{"name": token, "projected": {}}]},
            "status": {"phase": "Pending"},
        })
    }

    fn build_cache_key(pod: &Value) -> PodCacheKey {
        serde_json::from_str(&pod.to_string()).unwrap()
    }

    #[test]
    fn keys_differ_only_if_a_used_field_differs() {
        assert_eq!(build_cache_key(&build_replica("x7k2p", "1")), build_cache_key(&build_replica("9qd4m", "1")));
        assert_ne!(build_cache_key(&build_replica("x7k2p", "1")), build_cache_key(&build_replica("x7k2p", "2")));
    }

    #[test]
    fn a_key_parses_to_the_pod_without_replica_specific_fields() {
        let full = build_replica("x7k2p", "1");
        let Partial(mut pod): Partial<Pod> = serde_json::from_value(full.clone()).unwrap();
        (pod.metadata.name, pod.metadata.uid, pod.status) = Default::default();
        let spec = pod.spec.as_mut().unwrap();
        spec.containers[0].name.clear();
        spec.volumes.as_mut().unwrap()[0].name.clear();
        assert_eq!(build_cache_key(&full).parse().unwrap(), Partial(pod));
    }
}
