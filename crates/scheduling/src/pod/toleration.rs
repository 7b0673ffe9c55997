//! A toleration, and the taints that it matches.

use std::cmp::Ordering;

use berth_api::node::{Effect, Taint};
use k8s_openapi::api::core::v1 as core;

use crate::parse_error::UnsupportedField;

/// Each part that is `None` matches anything.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Toleration {
    key: Option<String>,
    value: Option<ValueMatcher>,
    effect: Option<Effect>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum ValueMatcher {
    Equal(String),
    /// The operators `Gt` and `Lt`: how the taint's value must compare with this bound.
    Compare(Ordering, i64),
}

impl ValueMatcher {
    fn matches(&self, taint_value: &str) -> bool {
        match self {
            Self::Equal(value) => value == taint_value,
            Self::Compare(ordering, bound) => parse_integer(taint_value).is_some_and(|it| it.cmp(bound) == *ordering),
        }
    }
}

/// Kubernetes compares only integers in canonical form: no plus sign and no leading zero.
fn parse_integer(text: &str) -> Option<i64> {
    text.parse().ok().filter(|integer: &i64| integer.to_string() == text)
}

impl Toleration {
    /// An unknown operator or effect matches anything, so that a DaemonSet counts wherever it may run.
    pub fn new(specified: &core::Toleration, unsupported: &mut UnsupportedField) -> Self {
        let text = specified.value.as_deref().unwrap_or_default();
        let compare =
            |ordering| parse_integer(text).map(|bound| Some(ValueMatcher::Compare(ordering, bound))).ok_or(());
        let value = match specified.operator.as_deref() {
            None | Some("" | "Equal") => Ok(Some(ValueMatcher::Equal(text.to_owned()))),
            Some("Exists") => Ok(None),
            Some("Gt") => compare(Ordering::Greater),
            Some("Lt") => compare(Ordering::Less),
            Some(_) => Err(()),
        };
        let effect = specified.effect.as_deref().filter(|effect| !effect.is_empty());
        Self {
            key: specified.key.clone().filter(|key| !key.is_empty()),
            value: unsupported.record("an unknown operator or a non-integer bound in tolerations", value).flatten(),
            effect: effect.and_then(|effect| unsupported.record("an unknown effect in tolerations", effect.parse())),
        }
    }

    pub fn matches(&self, taint: &Taint) -> bool {
        self.key.as_ref().is_none_or(|key| *key == taint.key)
            && self.value.as_ref().is_none_or(|value| value.matches(&taint.value))
            && self.effect.is_none_or(|effect| effect == taint.effect)
    }
}
