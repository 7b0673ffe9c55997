//! Luna's `node.elotl.co/instance-*` annotations.

use berth_api::{
    labels,
    node::{CapacityType, Labels},
    price::Price,
    scalar::{self, InstanceTypeRegex},
};
use berth_cloudprovider::catalog::InstanceType;
use itertools::Itertools;

#[derive(Clone, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[error("the annotation {key} is malformed: {cause}")]
pub struct MalformedAnnotation {
    pub key: String,
    pub cause: String,
}

/// The limit on one annotation's value. It bounds the time to parse the value and to match it against a catalog.
const MAX_VALUE_BYTES: usize = 4 << 10;

/// One annotation. Lists are sorted and in lower case.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum InstanceRequirement {
    IncludedFamilies(Vec<String>),
    ExcludedFamilies(Vec<String>),
    TypeRegex(InstanceTypeRegex),
    GpuModels(Vec<String>),
    CapacityTypes(Vec<CapacityType>),
    MaxCost(Price),
    MaxGpus(u64),
}

impl InstanceRequirement {
    fn parse(name: &str, value: &str) -> Result<Self, String> {
        if value.len() > MAX_VALUE_BYTES && name != "instance-type-regexp" {
            return Err(format!("the value has {} bytes, and the limit is {MAX_VALUE_BYTES} bytes", value.len()));
        }
        Ok(match name {
            "instance-family-inclusions" => Self::IncludedFamilies(parse_list(value)?),
            "instance-family-exclusions" => Self::ExcludedFamilies(parse_list(value)?),
            "instance-gpu-skus" => Self::GpuModels(parse_list(value)?),
            "instance-type-regexp" => {
                Self::TypeRegex(value.trim().parse::<InstanceTypeRegex>().map_err(|error| error.to_string())?)
            }
            "instance-offerings" => {
                let parse_capacity_type =
                    |word: &String| word.parse().map_err(|_| format!("{word:?} is neither on-demand nor spot"));
                Self::CapacityTypes(parse_list(value)?.iter().map(parse_capacity_type).try_collect()?)
            }
            "instance-max-cost" => Self::MaxCost(value.parse::<Price>().map_err(|error| error.to_string())?),
            "instance-max-gpus" => {
                Self::MaxGpus(value.trim().parse().map_err(|_| format!("{value:?} is not a whole number"))?)
            }
            _ => return Err("berth knows no such annotation".to_owned()),
        })
    }

    fn allows(&self, instance_type: &InstanceType) -> bool {
        let contains = |words: &[String], word: &str| words.iter().any(|listed| listed.eq_ignore_ascii_case(word));
        match self {
            Self::IncludedFamilies(families) => contains(families, instance_type.family()),
            Self::ExcludedFamilies(families) => !contains(families, instance_type.family()),
            Self::TypeRegex(pattern) => pattern.matches(&instance_type.name),
            // Only a GPU pod gets a GPU node, so the models say nothing about the others.
            Self::GpuModels(models) => instance_type.gpus() == 0 || contains(models, &instance_type.gpu_model),
            Self::MaxGpus(max) => instance_type.gpus() <= *max,
            Self::CapacityTypes(_) | Self::MaxCost(_) => true,
        }
    }

    /// Returns the canonical form. Group labels are hashed from it, so it must not change.
    fn to_canonical_string(&self) -> String {
        match self {
            Self::IncludedFamilies(families) => format!("instance-family-inclusions={}", families.join(",")),
            Self::ExcludedFamilies(families) => format!("instance-family-exclusions={}", families.join(",")),
            Self::TypeRegex(pattern) => format!("instance-type-regexp={pattern}"),
            Self::GpuModels(models) => format!("instance-gpu-skus={}", models.join(",")),
            Self::CapacityTypes(capacity_types) => format!("instance-offerings={}", capacity_types.iter().join(",")),
            Self::MaxCost(price) => format!("instance-max-cost={price}"),
            Self::MaxGpus(max) => format!("instance-max-gpus={max}"),
        }
    }
}

fn parse_list(value: &str) -> Result<Vec<String>, String> {
    let words: Vec<_> = scalar::split_list(value).map(str::to_ascii_lowercase).sorted().dedup().collect();
    match words.iter().find(|word| !word.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')) {
        Some(word) => Err(format!("{word:?} is not a name; separate names by commas")),
        None if words.is_empty() => Err("it is empty".to_owned()),
        None => Ok(words),
    }
}

/// A pod's instance annotations, all of which must be satisfied.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct InstanceRequirements(Vec<InstanceRequirement>);

impl InstanceRequirements {
    pub fn new(annotations: Option<&Labels>) -> Result<Self, MalformedAnnotation> {
        let requirements = annotations.into_iter().flatten().filter_map(|(key, value)| {
            let requirement = InstanceRequirement::parse(key.strip_prefix(labels::LUNA_NODE_PREFIX)?, value);
            Some(requirement.map_err(|cause| MalformedAnnotation { key: key.clone(), cause }))
        });
        requirements.try_collect().map(Self)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether an annotation restricts more than the capacity type.
    pub fn has_instance_rules(&self) -> bool {
        self.0.iter().any(|requirement| !matches!(requirement, InstanceRequirement::CapacityTypes(_)))
    }

    pub fn allows(&self, instance_type: &InstanceType) -> bool {
        self.0.iter().all(|requirement| requirement.allows(instance_type))
    }

    pub fn allows_price(&self, price: Price) -> bool {
        self.0.iter().all(|requirement| !matches!(requirement, InstanceRequirement::MaxCost(max) if price > *max))
    }

    /// Returns the capacity types that are allowed in the default pool.
    pub fn get_capacity_types(&self) -> &[CapacityType] {
        self.get_specified_capacity_types().unwrap_or(&[CapacityType::OnDemand])
    }

    pub fn get_specified_capacity_types(&self) -> Option<&[CapacityType]> {
        let specified = self.0.iter().find_map(|requirement| {
            if let InstanceRequirement::CapacityTypes(capacity_types) = requirement {
                Some(capacity_types)
            } else {
                None
            }
        });
        specified.map(Vec::as_slice)
    }

    pub fn restrict_capacity_type(&mut self, capacity_type: CapacityType) {
        if self.get_capacity_types() != [capacity_type] {
            self.0.retain(|requirement| !matches!(requirement, InstanceRequirement::CapacityTypes(_)));
            self.0.push(InstanceRequirement::CapacityTypes(vec![capacity_type]));
        }
    }

    /// Restricts the GPU model to `model`, unless an annotation lists GPU models already.
    pub fn restrict_gpu_model(&mut self, model: &str) {
        if !self.0.iter().any(|requirement| matches!(requirement, InstanceRequirement::GpuModels(_))) {
            self.0.push(InstanceRequirement::GpuModels(vec![model.to_ascii_lowercase()]));
        }
    }

    pub fn has_gpu_limit(&self) -> bool {
        self.0.iter().any(|requirement| matches!(requirement, InstanceRequirement::MaxGpus(_)))
    }

    /// Whether a family list or a type regex contains `word`.
    pub fn mentions_keyword(&self, word: &str) -> bool {
        self.0.iter().any(|requirement| match requirement {
            InstanceRequirement::IncludedFamilies(families) => families.iter().any(|family| family.contains(word)),
            InstanceRequirement::TypeRegex(pattern) => pattern.as_str().contains(word),
            _ => false,
        })
    }

    pub fn describe(&self) -> String {
        self.0.iter().map(InstanceRequirement::to_canonical_string).join("; ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(name: &str, value: &str) -> Result<InstanceRequirements, MalformedAnnotation> {
        InstanceRequirements::new(Some(&Labels::from([(format!("node.elotl.co/{name}"), value.to_owned())])))
    }

    #[test]
    fn lists_ignore_order_case_and_spaces() {
        assert_eq!(parse("instance-gpu-skus", "L4, A10G"), parse("instance-gpu-skus", "a10g,l4,"));
        assert_eq!(
            parse("instance-offerings", "spot, On-Demand").unwrap().get_capacity_types(),
            [CapacityType::OnDemand, CapacityType::Spot]
        );
    }

    #[test]
    fn an_oversized_value_names_the_limit_and_is_not_repeated() {
        for (name, limit) in [("instance-type-regexp", 1024), ("instance-family-exclusions", 4096)] {
            let cause = parse(name, &"m5,".repeat(30_000)).unwrap_err().cause;
            assert!(cause.ends_with(&format!("has 90000 bytes, and the limit is {limit} bytes")), "{cause}");
        }
    }

    #[test]
    fn a_malformed_value_names_its_key() {
        let cases = [
            ("instance-offerings", "fargate"),
            ("instance-offerings", ""),
            ("instance-family-inclusions", "m5 c5"),
            ("instance-family-exclusions", "m5.large"),
            ("instance-type-regexp", "(m5"),
            ("instance-max-cost", "cheap"),
            ("instance-max-gpus", "-1"),
            ("instance-gpu-sku", "v100"),
        ];
        for (name, value) in cases {
            assert_eq!(parse(name, value).unwrap_err().key, format!("node.elotl.co/{name}"));
        }
    }
}
