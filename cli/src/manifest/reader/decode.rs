//! Trees to Kubernetes types. Unlike their own decoding, this refuses unknown and repeated fields.

use std::cell::RefCell;

use berth_api::quantity::Quantity;
use berth_config::input::parse_boolean;
use serde::de::{
    self, DeserializeOwned, DeserializeSeed, IntoDeserializer, Visitor,
    value::{MapDeserializer, SeqDeserializer},
};

use super::{
    tree::{ManifestError, Result, Tree, TreeField, TreeValue, parse_integer},
    validation,
};

/// Decodes `tree`. Recoverable errors, such as an unknown field, are appended to `errors`.
pub fn decode<T: DeserializeOwned>(tree: &Tree, errors: &RefCell<Vec<ManifestError>>) -> Result<T> {
    decode_seed(tree, std::marker::PhantomData, errors)
}

/// Like [`decode`], for a type that depends on `seed`.
pub fn decode_seed<'de, S: DeserializeSeed<'de>>(
    tree: &Tree,
    seed: S,
    errors: &RefCell<Vec<ManifestError>>,
) -> Result<S::Value> {
    Decoder { tree, errors, validates_fields: true }.decode(seed)
}

#[derive(Clone, Copy)]
struct Decoder<'t, 'a> {
    tree: &'t Tree<'a>,
    errors: &'t RefCell<Vec<ManifestError>>,
    /// False within `status`, which servers write and newer ones extend.
    validates_fields: bool,
}

impl<'t, 'a> Decoder<'t, 'a> {
    fn decode<'de, S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value> {
        self.attach_offset(seed.deserialize(self))
    }

    /// Sets the offset of an error that has none to that of the innermost enclosing value.
    fn attach_offset<T>(self, result: Result<T>) -> Result<T> {
        result.map_err(|error| ManifestError { offset: error.offset.or(Some(self.tree.offset)), ..error })
    }

    fn build_type_error(self, expected: &str) -> ManifestError {
        let hint = if self.tree.as_text().is_some() { "" } else { "; check the indentation" };
        self.tree.build_error(format!("expected {expected}, found {}{hint}", self.tree.describe()))
    }

    fn parse_scalar<T>(self, expected: &str, parse: impl FnOnce(&'t str) -> Option<T>) -> Result<T> {
        self.tree.as_text().and_then(parse).ok_or_else(|| self.build_type_error(expected))
    }

    fn fields(self) -> Result<&'t [TreeField<'a>]> {
        let TreeValue::Map(fields) = &self.tree.value else { return Err(self.build_type_error("a map")) };
        validation::check_duplicate_keys(fields)?;
        Ok(fields)
    }

    /// A null field is absent, as it is to `kubectl apply`.
    fn visit<'de, V: Visitor<'de>>(self, fields: &'t [TreeField<'a>], visitor: V) -> Result<V::Value> {
        let non_null_fields = fields.iter().filter(|(key, tree)| !tree.is_null() && key != "managedFields");
        let child = |key: &str, tree| Self { tree, validates_fields: self.validates_fields && key != "status", ..self };
        self.attach_offset(
            visitor.visit_map(MapDeserializer::new(non_null_fields.map(|(key, tree)| (&**key, child(key, tree))))),
        )
    }
}

impl IntoDeserializer<'_, ManifestError> for Decoder<'_, '_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl<'de> de::Deserializer<'de> for Decoder<'_, '_> {
    type Error = ManifestError;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        match &self.tree.value {
            TreeValue::Null => self.attach_offset(visitor.visit_unit()),
            TreeValue::Text(text) => self.attach_offset(match text.parse() {
                Ok(number) => visitor.visit_i64(number),
                Err(_) => visitor.visit_str(text),
            }),
            TreeValue::List(_) => self.deserialize_seq(visitor),
            TreeValue::Map(_) => self.deserialize_map(visitor),
        }
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_bool(self.parse_scalar("true or false", parse_boolean)?)
    }

    fn deserialize_i32<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_i32(self.parse_scalar("a whole number below 2³¹", |text| parse_integer(text)?.try_into().ok())?)
    }

    fn deserialize_i64<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_i64(self.parse_scalar("a whole number", parse_integer)?)
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.attach_offset(visitor.visit_str(if self.tree.is_null() { "" } else { self.parse_scalar("text", Some)? }))
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        if self.tree.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, name: &'static str, visitor: V) -> Result<V::Value> {
        if name == "Quantity" {
            self.parse_scalar("a quantity", Some)?
                .parse::<Quantity>()
                .map_err(|message| self.tree.build_error(message))?;
        }
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        let TreeValue::List(items) = &self.tree.value else { return Err(self.build_type_error("a list")) };
        self.attach_offset(visitor.visit_seq(SeqDeserializer::new(items.iter().map(|tree| Self { tree, ..self }))))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        self.visit(self.fields()?, visitor)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        name: &'static str,
        known: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        let fields = self.fields()?;
        if !self.validates_fields {
            return self.visit(fields, visitor);
        }
        validation::check_keys(name, known, fields, &mut self.errors.borrow_mut());
        let value = self.visit(fields, visitor)?;
        self.errors.borrow_mut().extend(validation::validate_value(name, self.tree).err());
        Ok(value)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value> {
        self.attach_offset(visitor.visit_enum(self.parse_scalar("text", Some)?.into_deserializer()))
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value> {
        visitor.visit_unit()
    }

    serde::forward_to_deserialize_any! {
        i8 i16 i128 u8 u16 u32 u64 u128 f32 f64 char str bytes byte_buf unit unit_struct tuple tuple_struct identifier
    }
}
