//! Reads the pods and the health of custom kinds by declarative rules. Pure: no I/O, clock or async.
//!
//! A [`RuleSet`] has a compiled [`Rule`] for each kind: those of `built_in.yaml`, and the users' WorkloadRules. A rule
//! evaluates its expressions on a manifest, which yields its [`PodSet`]s and its [`Health`]. A [`PodSetIndex`] maps
//! the pods that exist back to their pod sets.

#![deny(clippy::disallowed_methods)]

mod expression;
mod location;
mod pod_set;
mod pod_set_index;
mod rule;
mod rule_set;

pub use self::{
    location::{Location, Segment},
    pod_set::PodSet,
    pod_set_index::PodSetIndex,
    rule::{CustomWorkload, Health, Rule, RuleError, get_condition},
    rule_set::{RuleSet, is_custom_group, may_run_pods},
};
