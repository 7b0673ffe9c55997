//! Deserializes in place: a pod's structs are kilobytes in size, and moving them would cost as much as parsing them.

use serde::{
    Deserialize, Deserializer,
    de::{self, DeserializeSeed, MapAccess, SeqAccess, Unexpected, Visitor},
};

use super::Partial;

/// A field that berth uses.
pub(super) struct Field {
    pub key: &'static str,
    /// `None` if the whole value is deserialized.
    pub nested_fields: Option<&'static [Field]>,
}

/// The fields of the type that the accessor returns.
pub(super) const fn get_nested_fields<Parent, Part: DeserializeInPlace>(_: fn(&Parent) -> &Part) -> &'static [Field] {
    Part::FIELDS
}

/// An object or a list that is read in place.
pub(super) trait DeserializeInPlace: Default {
    const FIELDS: &'static [Field];

    fn deserialize_from_map<'de, A: MapAccess<'de>>(&mut self, _: A) -> Result<(), A::Error> {
        Err(de::Error::invalid_type(Unexpected::Map, &"a list"))
    }

    fn deserialize_from_seq<'de, A: SeqAccess<'de>>(&mut self, _: A) -> Result<(), A::Error> {
        Err(de::Error::invalid_type(Unexpected::Seq, &"an object"))
    }
}

/// Implements `DeserializeInPlace` for `$type`. A field is deserialized completely unless it is marked `in part`. Keys
/// after `|` are aliases.
macro_rules! impl_partial {
    ($type:ty { $($key:literal $(| $alias:literal)* => $field:ident $(in $part:ident)?),* $(,)? }) => {
        impl DeserializeInPlace for $type {
            const FIELDS: &'static [Field] = &[$(
                Field { key: $key, nested_fields: impl_partial!(@nested_fields $field $(, $part)?) },
                $(Field { key: $alias, nested_fields: None },)*
            )*];

            fn deserialize_from_map<'de, A: MapAccess<'de>>(&mut self, mut map: A) -> Result<(), A::Error> {
                #[derive(Deserialize)]
                #[serde(field_identifier)]
                #[allow(non_camel_case_types)]
                enum Key {
                    $(#[serde(rename = $key $(, alias = $alias)*)] $field,)*
                    #[serde(other)]
                    Unused,
                }

                while let Some(key) = map.next_key()? {
                    match key {
                        $(Key::$field => impl_partial!(@read map, self.$field $(, $part)?),)*
                        Key::Unused => _ = map.next_value::<IgnoredAny>()?,
                    }
                }
                Ok(())
            }
        }
    };
    (@nested_fields $field:ident) => { None };
    (@nested_fields $field:ident, part) => { Some(get_nested_fields::<Self, _>(|full| &full.$field)) };
    (@read $map:ident, $target:expr) => {
        if let Some(value) = $map.next_value()? {
            $target = value;
        }
    };
    (@read $map:ident, $target:expr, part) => { $map.next_value_seed(InPlaceSeed(&mut $target))? };
}
pub(super) use impl_partial;

impl<T: DeserializeInPlace> DeserializeInPlace for Option<T> {
    const FIELDS: &'static [Field] = T::FIELDS;

    fn deserialize_from_map<'de, A: MapAccess<'de>>(&mut self, map: A) -> Result<(), A::Error> {
        self.get_or_insert_default().deserialize_from_map(map)
    }

    fn deserialize_from_seq<'de, A: SeqAccess<'de>>(&mut self, list: A) -> Result<(), A::Error> {
        self.get_or_insert_default().deserialize_from_seq(list)
    }
}

impl<T: DeserializeInPlace> DeserializeInPlace for Vec<T> {
    const FIELDS: &'static [Field] = T::FIELDS;

    fn deserialize_from_seq<'de, A: SeqAccess<'de>>(&mut self, mut list: A) -> Result<(), A::Error> {
        while list.next_element_seed(NextItemSeed(self))?.is_some() {}
        Ok(())
    }
}

impl<'de, T: DeserializeInPlace> Deserialize<'de> for Partial<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut object = T::default();
        deserializer.deserialize_map(InPlaceSeed(&mut object))?;
        Ok(Self(object))
    }
}

/// Deserializes into the referenced value. A null leaves it unchanged.
pub(super) struct InPlaceSeed<'a, T>(pub &'a mut T);

impl<'de, T: DeserializeInPlace> DeserializeSeed<'de> for InPlaceSeed<'_, T> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de, T: DeserializeInPlace> Visitor<'de> for InPlaceSeed<'_, T> {
    type Value = ();

    fn expecting(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("an object or a list")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<(), A::Error> {
        self.0.deserialize_from_map(map)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<(), A::Error> {
        self.0.deserialize_from_seq(list)
    }
}

struct NextItemSeed<'a, T>(&'a mut Vec<T>);

impl<'de, T: DeserializeInPlace> DeserializeSeed<'de> for NextItemSeed<'_, T> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        // Most lists have one item, and `push` would allocate four.
        self.0.reserve_exact(usize::from(self.0.is_empty()));
        deserializer.deserialize_map(InPlaceSeed(self.0.push_mut(T::default())))
    }
}
