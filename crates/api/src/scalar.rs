//! Values that users write as one scalar.

use std::{fmt, marker::PhantomData, str::FromStr, time::Duration};

use serde::de;

/// Implements `Serialize`, `Deserialize` and `JsonSchema` for a type through its `FromStr` and `Display`.
#[macro_export]
macro_rules! impl_string_serde {
    ($type:ty) => {
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserializer.deserialize_any($crate::scalar::ScalarVisitor(std::marker::PhantomData))
            }
        }

        impl schemars::JsonSchema for $type {
            fn inline_schema() -> bool {
                true
            }

            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($type).into()
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!({ "type": ["string", "number"] })
            }
        }
    };
}
pub use impl_string_serde;

/// Parses a string, or a number that the user left unquoted.
pub struct ScalarVisitor<T>(pub PhantomData<T>);

impl<T: FromStr<Err: fmt::Display>> de::Visitor<'_> for ScalarVisitor<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a string or a number")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<T, E> {
        self.visit_str(&number.to_string())
    }
}

/// A duration, such as `90s` or `1h30m`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ConfigDuration(pub Duration);
impl_string_serde!(ConfigDuration);

impl ConfigDuration {
    pub const fn seconds(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }

    pub const fn minutes(minutes: u64) -> Self {
        Self::seconds(minutes * 60)
    }
}

impl FromStr for ConfigDuration {
    type Err = humantime::DurationError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        humantime::parse_duration(text).map(Self)
    }
}

impl fmt::Display for ConfigDuration {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        humantime::format_duration(self.0).fmt(f)
    }
}

/// An unanchored regular expression over instance type names.
#[derive(Clone, Debug)]
pub struct InstanceTypeRegex(regex::bytes::Regex);
impl_string_serde!(InstanceTypeRegex);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum PatternError {
    #[error("the pattern has {0} bytes, and the limit is {max} bytes", max = InstanceTypeRegex::MAX_BYTES)]
    TooLong(usize),
    #[error("the compiled pattern exceeds the limit of {} KiB", InstanceTypeRegex::MAX_COMPILED_BYTES >> 10)]
    CompiledTooLarge,
    #[error("{text:?} is not a regular expression over ASCII: {cause}")]
    Syntax { text: String, cause: String },
}

impl InstanceTypeRegex {
    const MAX_BYTES: usize = 1 << 10;
    const MAX_COMPILED_BYTES: usize = 64 << 10;

    pub fn matches(&self, name: &str) -> bool {
        self.0.is_match(name.as_bytes())
    }

    pub fn as_str(&self) -> &str {
        self.0.as_str()
    }
}

impl FromStr for InstanceTypeRegex {
    type Err = PatternError;

    fn from_str(text: &str) -> Result<Self, PatternError> {
        let syntax_error = |cause: &str| PatternError::Syntax { text: text.into(), cause: cause.into() };
        if text.len() > Self::MAX_BYTES {
            return Err(PatternError::TooLong(text.len()));
        }
        // Case folding of one Unicode class takes milliseconds, which the size limit does not count. Names are ASCII.
        // With the flag `x`, spaces and comments may separate `(` from `?`.
        let mut flag_groups = text.split('?').skip(1);
        let enables_unicode = |rest: &str| {
            let flags = rest.split_once([':', ')']).map_or("", |(flags, _)| flags);
            flags.chars().all(|flag| "imsRUux-".contains(flag)) && flags.split('-').take(1).any(|it| it.contains('u'))
        };
        if flag_groups.any(enables_unicode) {
            return Err(syntax_error("the flag u is not allowed"));
        }
        match regex::bytes::RegexBuilder::new(text).unicode(false).size_limit(Self::MAX_COMPILED_BYTES).build() {
            Ok(regex) => Ok(Self(regex)),
            Err(regex::Error::CompiledTooBig(_)) => Err(PatternError::CompiledTooLarge),
            Err(error) => Err(syntax_error(error.to_string().rsplit("error: ").next().unwrap_or_default())),
        }
    }
}

impl fmt::Display for InstanceTypeRegex {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

impl PartialEq for InstanceTypeRegex {
    fn eq(&self, other: &Self) -> bool {
        self.as_str() == other.as_str()
    }
}

impl Eq for InstanceTypeRegex {}

impl std::hash::Hash for InstanceTypeRegex {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.as_str().hash(state);
    }
}

/// The entries of a comma-separated list, without surrounding spaces.
pub fn split_list(text: &str) -> impl Iterator<Item = &str> {
    text.split(',').map(str::trim).filter(|entry| !entry.is_empty())
}

/// Pairs written as `key=value,key=value`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct KeyValueList(pub Vec<(String, String)>);
impl_string_serde!(KeyValueList);

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not of the form key=value")]
pub struct KeyValueError(String);

impl FromStr for KeyValueList {
    type Err = KeyValueError;

    fn from_str(text: &str) -> Result<Self, KeyValueError> {
        let is_key =
            |key: &str| !key.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c));
        let pair = |entry: &str| match entry.split_once('=') {
            Some((key, value)) if is_key(key.trim()) => Ok((key.trim().to_owned(), value.trim().to_owned())),
            _ => Err(KeyValueError(entry.to_owned())),
        };
        split_list(text).map(pair).collect::<Result<_, _>>().map(Self)
    }
}

impl fmt::Display for KeyValueList {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let entries: Vec<_> = self.0.iter().map(|(key, value)| format!("{key}={value}")).collect();
        f.write_str(&entries.join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_may_repeat_an_anchor_as_go_allows() {
        let pattern: InstanceTypeRegex = "^*.xlarge$".parse().unwrap();
        assert!(pattern.matches("m5.xlarge") && pattern.matches("m5.2xlarge"));
        assert!(!pattern.matches("m5.large"));
    }

    #[test]
    fn a_pattern_that_is_expensive_to_compile_is_rejected() {
        let parse = |text: &str| text.parse::<InstanceTypeRegex>();
        assert!(parse(&"m5.large|".repeat(114)[..1024]).is_ok());
        assert!(parse(r"(?i-u)^M\d\w*\.(?:\d+x)?large$").unwrap().matches("m6a.2xlarge"));
        assert_eq!(parse(&"a".repeat(1025)), Err(PatternError::TooLong(1025)));
        assert_eq!(parse("(a{100}){100}"), Err(PatternError::CompiledTooLarge));
        for unicode in [r"(?i)\p{Any}", r"(?iu)\p{Any}", r"(?u:\pL)", r"(?x)( ?u)\pL"] {
            assert!(matches!(parse(unicode), Err(PatternError::Syntax { .. })), "{unicode}");
        }
    }

    #[test]
    fn pairs_allow_spaces_and_name_a_bad_entry() {
        assert_eq!("a=b, c = d,".parse::<KeyValueList>().unwrap().to_string(), "a=b,c=d");
        assert_eq!("a=b,c".parse::<KeyValueList>().unwrap_err().to_string(), r#""c" is not of the form key=value"#);
    }
}
