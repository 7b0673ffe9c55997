//! NodeOverlay: changes the price or the extended resources of instance types. The spec is that of Karpenter.

use std::{collections::BTreeMap, str::FromStr};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    node_class::FieldError,
    node_pool::{LimitValue, PoolRequirement, RequirementOperator},
    price::Price,
    quantity::Quantity,
    resources::Resource,
};

/// Changes the price or the extended resources that berth assumes for instance types, in pools with an EC2NodeClass.
#[derive(Clone, Debug, Default, PartialEq, CustomResource, Serialize, Deserialize, JsonSchema)]
#[kube(group = "berth.dev", version = "v1alpha1", kind = "NodeOverlay", status = "NodeOverlayStatus")]
#[kube(doc = "Changes the price or the extended resources that berth assumes for instance types.")]
#[kube(shortname = "bno", derive = "PartialEq")]
#[kube(
    printcolumn = r#"{"name": "Ready", "type": "string", "jsonPath": ".status.conditions[?(@.type=='Ready')].status"}"#
)]
#[kube(printcolumn = r#"{"name": "Weight", "type": "integer", "jsonPath": ".spec.weight"}"#)]
#[kube(printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#)]
#[serde(rename_all = "camelCase")]
pub struct NodeOverlaySpec {
    /// Selects offerings by the labels that their nodes would have, including those of the pool. Empty selects all.
    #[serde(default)]
    #[schemars(length(max = 100))]
    pub requirements: Vec<PoolRequirement>,
    /// For the price and for each resource, the matching overlay of the highest weight applies. Ties go by name.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 10_000))]
    pub weight: Option<i32>,
    /// The price in USD per hour, such as `"1.25"`. Excludes `priceAdjustment`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub price: Option<String>,
    /// A signed amount or percentage, such as `"+0.50"` or `"-10%"`. Excludes `price`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub price_adjustment: Option<String>,
    /// Extended resources and huge pages that the nodes will advertise.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub capacity: BTreeMap<String, LimitValue>,
}

impl NodeOverlay {
    /// Of Karpenter's kind of this name, whose objects this type decodes too.
    pub const KARPENTER_API_VERSION: &str = "karpenter.sh/v1alpha1";
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NodeOverlayStatus {
    /// `Ready` is false if the overlay is invalid, and so has no effect.
    #[serde(default)]
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PriceChange {
    Set(Price),
    Add(Price),
    Subtract(Price),
    Scale(f64),
}

impl PriceChange {
    /// The result is above zero, since the planner compares prices by their ratio.
    pub fn apply(self, price: Price) -> Price {
        let changed = match self {
            Self::Set(price) => price,
            Self::Add(amount) => price + amount,
            Self::Subtract(amount) => price - amount,
            Self::Scale(ratio) => price.scaled(ratio),
        };
        changed.max(Price::from_micros(1))
    }
}

/// Parses a `priceAdjustment`.
impl FromStr for PriceChange {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let (sign, unsigned) = text.split_at_checked(1)?;
            let number: Price = unsigned.strip_suffix('%').unwrap_or(unsigned).parse().ok()?;
            Some(match (sign, unsigned.ends_with('%')) {
                ("+", false) => Self::Add(number),
                ("-", false) => Self::Subtract(number),
                ("+", true) => Self::Scale(1.0 + number.dollars() / 100.0),
                ("-", true) if number <= Price::from_dollars(100) => Self::Scale(1.0 - number.dollars() / 100.0),
                _ => return None,
            })
        };
        parse().ok_or_else(|| format!("{text:?} is not a signed amount or percentage, such as +0.50 or -10%"))
    }
}

/// The changes of a valid overlay.
#[derive(Clone, Debug, PartialEq)]
pub struct OverlayChanges {
    pub price: Option<PriceChange>,
    pub capacity: Vec<(Resource, Quantity)>,
}

impl NodeOverlaySpec {
    /// Returns the overlay's changes, or its first invalid field.
    pub fn parse(&self) -> Result<OverlayChanges, FieldError> {
        for (index, requirement) in self.requirements.iter().enumerate() {
            check_values(requirement).map_err(|error| FieldError::new(format_args!("requirements[{index}]"), error))?;
        }
        if self.weight.is_some_and(|weight| !(1..=10_000).contains(&weight)) {
            return Err(FieldError::new("weight", "it must be 1 to 10000"));
        }
        let price = match (&self.price, &self.price_adjustment) {
            (Some(_), Some(_)) => return Err(FieldError::new("price", "set it or priceAdjustment, not both")),
            (Some(text), _) => Some(PriceChange::Set(text.parse().map_err(|error| FieldError::new("price", error))?)),
            (_, Some(text)) => Some(text.parse().map_err(|error| FieldError::new("priceAdjustment", error))?),
            (None, None) => None,
        };
        let capacity = self.capacity.iter().map(|(name, amount)| {
            let (path, resource) = (format!("capacity[{name}]"), Resource::from(name.as_str()));
            if !matches!(resource, Resource::Gpu | Resource::Other(_)) {
                return Err(FieldError::new(path, "an overlay sets only extended resources and huge pages"));
            }
            Ok((resource, amount.0.parse().map_err(|error| FieldError::new(path, error))?))
        });
        Ok(OverlayChanges { price, capacity: capacity.collect::<Result<_, _>>()? })
    }
}

fn check_values(requirement: &PoolRequirement) -> Result<(), &'static str> {
    use RequirementOperator::*;
    match (requirement.operator, &requirement.values[..]) {
        (In, []) => Err("the operator In needs a value"),
        (Gt | Lt | Gte | Lte, [bound]) if bound.parse::<i64>().is_ok() => Ok(()),
        (Gt | Lt | Gte | Lte, _) => Err("the operators Gt, Lt, Gte and Lte need one integer"),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_adjustment_needs_a_sign_and_never_makes_a_node_free() {
        let adjust = |text: &str| Some(text.parse::<PriceChange>().ok()?.apply(Price::from_dollars(2)).to_string());
        let valid = ["+0.50", "-0.50", "+10%", "-10%", "-100%", "-5"].map(|text| adjust(text).unwrap());
        assert_eq!(valid, ["2.5", "1.5", "2.2", "1.8", "0.000001", "0.000001"]);
        assert_eq!(["10%", "0.5", "-101%", "", "é", "+-1"].map(adjust), [const { None }; 6]);
    }

    #[test]
    fn an_error_names_its_field() {
        for (spec, path) in [
            (json!({ "price": "1", "priceAdjustment": "+1" }), "price"),
            (json!({ "capacity": { "memory": "1Gi" } }), "capacity[memory]"),
            (json!({ "capacity": { "example.com/a": "many" } }), "capacity[example.com/a]"),
            (json!({ "requirements": [{ "key": "a", "operator": "Gt", "values": ["b"] }] }), "requirements[0]"),
        ] {
            assert_eq!(serde_json::from_value::<NodeOverlaySpec>(spec).unwrap().parse().unwrap_err().path, path);
        }
    }
}
