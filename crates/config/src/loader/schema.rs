//! Queries on a JSON schema.

use schemars::{JsonSchema, generate::SchemaSettings};
use serde_json::Value;

/// The schema of `T`, without references.
pub fn generate<T: JsonSchema>() -> Value {
    let settings = SchemaSettings::default().with(|settings| settings.inline_subschemas = true);
    settings.into_generator().into_root_schema_for::<T>().to_value()
}

#[derive(Clone, Copy)]
pub struct Schema<'a>(&'a Value);

impl<'a> Schema<'a> {
    /// Accepts any value.
    pub const ANY: Self = Self(&Value::Null);

    pub fn new(schema: &'a Value) -> Self {
        Self(schema)
    }

    /// Every value of `keyword`, here and in the alternatives.
    pub fn get_keyword_values(self, keyword: &str) -> Vec<&'a Value> {
        let alternatives = ["anyOf", "oneOf", "allOf"].into_iter().filter_map(|key| self.0.get(key)?.as_array());
        let nested = alternatives.flatten().flat_map(|alternative| Self(alternative).get_keyword_values(keyword));
        self.0.get(keyword).into_iter().chain(nested).collect()
    }

    pub fn types(self) -> Vec<&'a str> {
        let listed = |types: &'a Value| types.as_array().map_or(std::slice::from_ref(types), Vec::as_slice);
        self.get_keyword_values("type").into_iter().flat_map(listed).filter_map(Value::as_str).collect()
    }

    pub fn allows(self, json_type: &str) -> bool {
        self.types().contains(&json_type)
    }

    /// The settings of a section. A map with user-defined keys has none.
    pub fn settings(self) -> impl Iterator<Item = (&'a str, Self)> {
        let sections = self.get_keyword_values("properties").into_iter().filter_map(Value::as_object);
        sections.flatten().map(|(name, schema)| (name.as_str(), Self(schema)))
    }

    /// The schema of the entry `name`, or `None` if this is a section that has no such setting.
    pub fn entry(self, name: &str) -> Option<Self> {
        let of_any_key =
            self.get_keyword_values("additionalProperties").into_iter().find(|schema| **schema != false).map(Self);
        let of_this_key = self.settings().find(|(known, _)| *known == name).map(|(_, schema)| schema);
        of_this_key.or(of_any_key).or(self.settings().next().is_none().then_some(Self::ANY))
    }

    pub fn item(self) -> Self {
        self.get_keyword_values("items").first().map_or(Self::ANY, |schema| Self(schema))
    }

    /// Every section and setting below this one, with its path.
    pub fn list_descendants(self) -> Vec<(Vec<&'a str>, Self)> {
        let with_own = |(name, schema): (&'a str, Self)| {
            let below =
                schema.list_descendants().into_iter().map(move |(path, leaf)| ([vec![name], path].concat(), leaf));
            std::iter::once((vec![name], schema)).chain(below)
        };
        self.settings().flat_map(with_own).collect()
    }
}
