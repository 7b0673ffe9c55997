//! The location of a value in a manifest.

use serde_json::{Map, Value};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Segment {
    Field(String),
    Index(usize),
}

impl Segment {
    /// Returns null if `parent` has no such child.
    pub(crate) fn select_child<'a>(&self, parent: &'a Value) -> &'a Value {
        match self {
            Self::Field(name) => &parent[name],
            Self::Index(index) => &parent[index],
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Location(pub Vec<Segment>);

impl Location {
    pub fn from_fields<const N: usize>(names: [&str; N]) -> Self {
        Self(names.map(|name| Segment::Field(name.to_owned())).into())
    }

    pub(crate) fn join(mut self, segment: Segment) -> Self {
        self.0.push(segment);
        self
    }

    pub(crate) fn join_field(self, name: &str) -> Self {
        self.join(Segment::Field(name.to_owned()))
    }

    /// Returns null if `root` has no value here.
    pub fn get_value<'a>(&self, root: &'a Value) -> &'a Value {
        self.0.iter().fold(root, |parent, segment| segment.select_child(parent))
    }

    /// Inserts missing map entries, and an item just past the end of a list. Returns `None` if that is not enough.
    pub fn get_or_insert<'a>(&self, root: &'a mut Value) -> Option<&'a mut Value> {
        self.0.iter().try_fold(root, |parent, segment| match segment {
            Segment::Field(name) => {
                if parent.is_null() {
                    *parent = Map::new().into();
                }
                Some(parent.as_object_mut()?.entry(name).or_insert(Value::Null))
            }
            Segment::Index(index) => {
                if parent.is_null() {
                    *parent = Value::Array(Vec::new());
                }
                let items = parent.as_array_mut()?;
                if *index == items.len() {
                    items.push(Value::Null);
                }
                items.get_mut(*index)
            }
        })
    }
}
