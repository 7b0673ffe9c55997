//! Label selectors and node selectors.

use std::fmt;

use berth_api::{labels, node::Labels};
use berth_cloudprovider::catalog::{Attribute, AttributeValue};
use itertools::Itertools;
use k8s_openapi::{
    api::core::v1::{NodeSelector, NodeSelectorTerm},
    apimachinery::pkg::apis::meta::v1::LabelSelector,
};
use rustc_hash::FxHashSet;
use strum::{Display, EnumString};

use crate::parse_error::{PodError, UnsupportedField};

/// The key under which a `matchFields` requirement looks up a node's name. No label can have it.
pub(crate) const NAME_FIELD: &str = ".metadata.name";

/// What is known about one label.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Label<'a> {
    Absent,
    Is(&'a str),
    /// A numeric value that has not been formatted.
    Number(u64),
    /// Not decided yet, such as the zone before an offering is chosen.
    Unresolved,
    /// Will differ from every existing value, such as a new node's name.
    Unique,
}

impl Label<'_> {
    /// `None` unless the value is known.
    pub fn to_value(self) -> Option<String> {
        match self {
            Self::Is(value) => Some(value.to_owned()),
            Self::Number(number) => Some(number.to_string()),
            Self::Absent | Self::Unresolved | Self::Unique => None,
        }
    }
}

impl<'a> From<AttributeValue<'a>> for Label<'a> {
    fn from(value: AttributeValue<'a>) -> Self {
        match value {
            AttributeValue::Text(text) => Self::Is(text),
            AttributeValue::Number(number) => Self::Number(number),
        }
    }
}

/// Whether the value of the node label `key` follows from `node_label`.
pub(crate) fn is_determined_by(key: &str, node_label: &str) -> bool {
    labels::normalize_label(key) == node_label
        || node_label == labels::INSTANCE_TYPE && Attribute::from_label(key).is_some()
}

pub(crate) trait Labelled {
    fn get_label(&self, key: &str) -> Label<'_>;
}

impl Labelled for Labels {
    fn get_label(&self, key: &str) -> Label<'_> {
        self.get(key).map_or(Label::Absent, |value| Label::Is(value))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Display, EnumString)]
pub(crate) enum Operator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
    Gt,
    Lt,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Requirement {
    pub key: String,
    pub operator: Operator,
    pub values: Vec<String>,
}

impl Requirement {
    fn parse(key: &str, operator: &str, values: &Option<Vec<String>>) -> Result<Self, PodError> {
        let operator = operator.parse().map_err(|_| PodError::unknown("selector operator", operator))?;
        Ok(Self { key: key.to_owned(), operator, values: values.clone().unwrap_or_default() })
    }

    pub fn from_value(key: &str, operator: Operator, value: &str) -> Self {
        Self { key: key.to_owned(), operator, values: vec![value.to_owned()] }
    }

    pub fn matches(&self, object: &impl Labelled) -> bool {
        self.matches_label(object.get_label(&self.key))
    }

    /// `None` is an absent label.
    pub fn matches_value(&self, value: Option<&str>) -> bool {
        self.matches_label(value.map_or(Label::Absent, Label::Is))
    }

    pub fn matches_label(&self, label: Label) -> bool {
        use Operator::*;
        let compare = |value: &str| Some(value.parse::<i64>().ok()?.cmp(&self.values.first()?.parse().ok()?));
        match (label, self.operator) {
            (Label::Number(number), Gt | Lt) => {
                self.values.first().and_then(|bound| bound.parse::<i64>().ok()).is_some_and(|bound| {
                    let order = i128::from(number).cmp(&bound.into());
                    if self.operator == Gt { order.is_gt() } else { order.is_lt() }
                })
            }
            (Label::Number(number), _) => self.matches_label(Label::Is(&number.to_string())),
            (Label::Absent, operator) => matches!(operator, NotIn | DoesNotExist),
            (Label::Unique, operator) => matches!(operator, NotIn | Exists),
            (_, DoesNotExist) => false,
            (Label::Unresolved, _) | (_, Exists) => true,
            (Label::Is(value), In) => self.values.iter().any(|listed| listed == value),
            (Label::Is(value), NotIn) => self.values.iter().all(|listed| listed != value),
            (Label::Is(value), Gt) => compare(value).is_some_and(|order| order.is_gt()),
            (Label::Is(value), Lt) => compare(value).is_some_and(|order| order.is_lt()),
        }
    }

    pub fn constrains_label(&self, node_label: &str) -> bool {
        is_determined_by(&self.key, node_label)
    }
}

impl fmt::Display for Requirement {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} {}", self.key.trim_start_matches('.'), self.operator)?;
        if self.values.is_empty() { Ok(()) } else { write!(f, " ({})", self.values.join(", ")) }
    }
}

/// Requirements that must all hold.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Selector(pub(crate) Vec<Requirement>);

impl Selector {
    /// An absent selector matches nothing, and an empty one everything.
    pub fn new(selector: Option<&LabelSelector>) -> Result<Self, PodError> {
        let Some(selector) = selector else { return Ok(Self::match_nothing()) };
        let mut all = Self::from_labels(selector.match_labels.iter().flatten());
        for expression in selector.match_expressions.iter().flatten() {
            all.0.push(Requirement::parse(&expression.key, &expression.operator, &expression.values)?);
        }
        Ok(all)
    }

    pub fn selects(&self, labels: &Labels) -> bool {
        self.matches(labels)
    }

    pub(crate) fn from_labels<'a>(labels: impl Iterator<Item = (&'a String, &'a String)>) -> Self {
        Self(labels.map(|(key, value)| Requirement::from_value(key, Operator::In, value)).collect())
    }

    /// An empty term matches no node. A requirement with an unknown operator is left out.
    pub(crate) fn from_term(term: &NodeSelectorTerm, unsupported: &mut UnsupportedField) -> Self {
        let labels =
            term.match_expressions.iter().flatten().map(|it| Requirement::parse(&it.key, &it.operator, &it.values));
        let fields =
            term.match_fields.iter().flatten().map(|it| Requirement::parse(NAME_FIELD, &it.operator, &it.values));
        let mut all = labels.chain(fields).peekable();
        if all.peek().is_none() {
            return Self::match_nothing();
        }
        Self(all.filter_map(|parsed| unsupported.record("an unknown operator in nodeAffinity", parsed)).collect())
    }

    pub(crate) fn match_nothing() -> Self {
        Self(vec![Requirement { key: String::new(), operator: Operator::In, values: Vec::new() }])
    }

    pub(crate) fn matches(&self, object: &impl Labelled) -> bool {
        self.0.iter().all(|requirement| requirement.matches(object))
    }

    /// Adds `key <operator> <the pod's own value>` for each key that the pod has, as `matchLabelKeys` does.
    pub(crate) fn add_label_keys(&mut self, keys: &Option<Vec<String>>, operator: Operator, own: &Labels) {
        let Some(keys) = keys else { return };
        let present: FxHashSet<_> = self.0.iter().collect();
        let labels = keys.iter().filter_map(|key| own.get_key_value(key)).unique();
        let added = labels.map(|(key, value)| Requirement::from_value(key, operator, value));
        let added = added.filter(|requirement| !present.contains(requirement)).collect_vec();
        self.0.extend(added);
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.iter().format(" and ").fmt(f)
    }
}

/// Node selector terms, of which one must hold.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct NodeSelectorTerms(pub Vec<Selector>);

impl NodeSelectorTerms {
    pub fn new(selector: &NodeSelector, unsupported: &mut UnsupportedField) -> Self {
        Self(selector.node_selector_terms.iter().map(|term| Selector::from_term(term, unsupported)).collect())
    }

    pub fn matches(&self, node: &impl Labelled) -> bool {
        self.0.iter().any(|term| term.matches(node))
    }
}

impl fmt::Display for NodeSelectorTerms {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.iter().format(" or ").fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::{Operator::*, *};

    #[test]
    fn operators_treat_missing_and_non_numeric_labels_as_kubernetes_does() {
        let labels = Labels::from([("cores".into(), "8".into()), ("tier".into(), "web".into())]);
        let cases = [
            ("tier", In, "web", true),
            ("tier", NotIn, "web", false),
            ("gone", In, "web", false),
            ("gone", NotIn, "web", true),
            ("tier", Exists, "", true),
            ("gone", Exists, "", false),
            ("gone", DoesNotExist, "", true),
            ("cores", Gt, "7", true),
            ("cores", Gt, "8", false),
            ("cores", Lt, "10", true),
            ("tier", Lt, "10", false),
            ("gone", Lt, "10", false),
        ];
        for (key, operator, value, expected) in cases {
            assert_eq!(
                Requirement::from_value(key, operator, value).matches(&labels),
                expected,
                "{key} {operator} {value}"
            );
        }
    }

    #[test]
    fn absent_selectors_and_empty_terms_match_nothing() {
        let labels = Labels::new();
        assert!(Selector::new(Some(&LabelSelector::default())).unwrap().selects(&labels));
        assert!(!Selector::new(None).unwrap().selects(&labels));
        assert!(!Selector::from_term(&NodeSelectorTerm::default(), &mut UnsupportedField::default()).selects(&labels));
    }
}
