//! The scalars of a NodePool.

use std::{borrow::Cow, convert::Infallible, marker::PhantomData, str::FromStr, time::Duration};

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize};

use crate::scalar::ScalarVisitor;

const NEVER: &str = "Never";

/// An integer or a string, as it was written.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct LimitValue(pub String);

impl FromStr for LimitValue {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(Self(text.to_owned()))
    }
}

impl<'de> Deserialize<'de> for LimitValue {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ScalarVisitor(PhantomData))
    }
}

impl JsonSchema for LimitValue {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        "LimitValue".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"x-kubernetes-int-or-string": true})
    }
}

/// A count, or a percentage of a total.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeShare {
    Count(usize),
    Percent(u8),
}

impl NodeShare {
    /// Rounds a percentage of `total` up.
    pub fn resolve(self, total: usize) -> usize {
        match self {
            Self::Count(count) => count,
            Self::Percent(percent) => (total * usize::from(percent)).div_ceil(100),
        }
    }
}

impl FromStr for NodeShare {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let share = match text.strip_suffix('%') {
            Some(percent) => percent.parse().ok().filter(|percent| *percent <= 100).map(Self::Percent),
            None => text.parse().ok().map(Self::Count),
        };
        share.ok_or_else(|| format!("{text:?} is neither a count nor a percentage up to 100%"))
    }
}

/// Parses hours, minutes and seconds, as in `1h30m`.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let has_known_units = text.ends_with(['h', 'm', 's']) && text.chars().all(|c| "0123456789hms".contains(c));
    let duration = has_known_units.then(|| humantime::parse_duration(text).ok()).flatten();
    duration.ok_or_else(|| format!("{text:?} is not a duration in hours, minutes and seconds, such as 1h30m"))
}

/// Like [`parse_duration`], with `None` for `Never`.
pub fn parse_optional_duration(text: &str) -> Result<Option<Duration>, String> {
    (text != NEVER).then(|| parse_duration(text).map_err(|error| format!("{error}, nor {NEVER}"))).transpose()
}
