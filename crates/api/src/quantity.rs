//! Kubernetes quantities, in integers.

use std::{fmt, ops, str::FromStr};

use crate::scalar::impl_string_serde;

/// A non-negative amount of a resource, in thousandths, rounded up as the API server rounds it.
/// Arithmetic saturates at zero and at about 16Pi, which no node has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Quantity(u64);
impl_string_serde!(Quantity);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum QuantityError {
    #[error("{0:?} is not a quantity; write a number such as 2, 0.5, 250m or 512Mi")]
    Number(String),
    #[error("{text:?} has the unknown unit {unit:?}; use m, k, M, G, T, P, E, Ki, Mi, Gi, Ti, Pi or Ei")]
    Unit { text: String, unit: String },
    #[error("{0:?} is negative")]
    Negative(String),
}

impl Quantity {
    pub const ZERO: Self = Self(0);

    pub const fn from_milli(milli: u64) -> Self {
        Self(milli)
    }

    pub const fn from_units(units: u64) -> Self {
        Self(units.saturating_mul(1000))
    }

    pub const fn from_mib(mib: u64) -> Self {
        Self::from_units(mib.saturating_mul(1 << 20))
    }

    pub const fn milli(self) -> u64 {
        self.0
    }

    pub const fn units(self) -> u64 {
        self.0.div_ceil(1000)
    }

    pub const fn mib(self) -> u64 {
        self.units().div_ceil(1 << 20)
    }

    pub const fn is_zero(self) -> bool {
        self.0 == 0
    }
}

/// Returns the decimal and binary exponents of `suffix`.
fn parse_suffix(suffix: &str) -> Option<(i64, u32)> {
    let find_index = |units: &[&str]| units.iter().position(|unit| *unit == suffix);
    if let Some(index) = find_index(&["n", "u", "m", "", "k", "M", "G", "T", "P", "E"]) {
        return Some((3 * (index as i64 - 3), 0));
    }
    if let Some(index) = find_index(&["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]) {
        return Some((0, 10 * (index as u32 + 1)));
    }
    Some((suffix.strip_prefix(['e', 'E'])?.parse::<i32>().ok()?.into(), 0))
}

/// Returns `digits × 10^decimal_exponent × 2^binary_exponent`, rounded up.
fn scale_digits(digits: impl Iterator<Item = u8>, mut decimal_exponent: i64, binary_exponent: u32) -> u64 {
    // Twenty digits times 2^60 fit in a `u128`; further digits only affect rounding.
    let (mut mantissa, mut inexact) = (0u128, false);
    for digit in digits.map(|digit| u128::from(digit - b'0')) {
        if mantissa < 10u128.pow(19) {
            mantissa = mantissa * 10 + digit;
        } else {
            decimal_exponent += 1;
            inexact |= digit != 0;
        }
    }
    let value = (mantissa + u128::from(inexact)) << binary_exponent;
    let power =
        u32::try_from(decimal_exponent.unsigned_abs()).map_or(u128::MAX, |exponent| 10u128.saturating_pow(exponent));
    u64::try_from(if decimal_exponent < 0 { value.div_ceil(power) } else { value.saturating_mul(power) })
        .unwrap_or(u64::MAX)
}

impl FromStr for Quantity {
    type Err = QuantityError;

    fn from_str(text: &str) -> Result<Self, QuantityError> {
        let signed = text.trim();
        let unsigned = signed.strip_prefix(['+', '-']).unwrap_or(signed);
        let suffix_index = unsigned.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(unsigned.len());
        let (number, suffix) = unsigned.split_at(suffix_index);
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        if whole.len() + fraction.len() == 0 || fraction.contains('.') {
            return Err(QuantityError::Number(text.to_owned()));
        }
        let (decimal_exponent, binary_exponent) = parse_suffix(suffix)
            .ok_or_else(|| QuantityError::Unit { text: text.to_owned(), unit: suffix.to_owned() })?;
        let milli = scale_digits(
            whole.bytes().chain(fraction.bytes()),
            decimal_exponent + 3 - fraction.len() as i64,
            binary_exponent,
        );
        if signed.starts_with('-') && milli > 0 {
            return Err(QuantityError::Negative(text.to_owned()));
        }
        Ok(Self(milli))
    }
}

impl fmt::Display for Quantity {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if !self.0.is_multiple_of(1000) {
            return write!(f, "{}m", self.0);
        }
        let units = self.units();
        let divides = |(size, _): &(u64, &str)| units > 0 && units.is_multiple_of(*size);
        let suffixes = [
            (1 << 40, "Ti"),
            (1 << 30, "Gi"),
            (1 << 20, "Mi"),
            (1_000_000_000, "G"),
            (1_000_000, "M"),
            (1 << 10, "Ki"),
        ];
        let (size, suffix) = suffixes.into_iter().find(divides).unwrap_or((1, ""));
        write!(f, "{}{suffix}", units / size)
    }
}

impl ops::Mul<u64> for Quantity {
    type Output = Self;

    fn mul(self, count: u64) -> Self {
        Self(self.0.saturating_mul(count))
    }
}

impl ops::Add for Quantity {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl ops::Sub for Quantity {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    #[test]
    fn every_notation_is_parsed() {
        let cases = [
            ("1", 1000),
            ("+1.", 1000),
            (".5", 500),
            ("3.0", 3000),
            ("250m", 250),
            ("1500u", 2),
            ("1n", 1),
            ("0.0001", 1),
            ("-0", 0),
            ("2k", 2_000_000),
            ("2G", 2_000_000_000_000),
            ("1.5Ki", 1_536_000),
            ("0.1Gi", 107_374_182_400),
            ("1e3", 1_000_000),
            ("1E3", 1_000_000),
            ("12e-1", 1200),
            ("1e+2", 100_000),
            ("1e-999999", 1),
            ("1.00000000000000000000000001", 1001),
            ("1E", u64::MAX),
            ("99999999999999999999999Ei", u64::MAX),
        ];
        for (text, milli) in cases {
            assert_eq!(text.parse(), Ok(Quantity(milli)), "{text}");
        }
    }

    #[test]
    fn invalid_text_gives_the_matching_error() {
        for text in ["1K", "512MB", "1gi", "1 Gi", "1e", "0,5"] {
            assert!(matches!(text.parse::<Quantity>(), Err(QuantityError::Unit { .. })), "{text}");
        }
        for text in ["", ".", "Gi", "1.2.3", "--1"] {
            assert!(matches!(text.parse::<Quantity>(), Err(QuantityError::Number(_))), "{text}");
        }
        assert!(matches!("-1m".parse::<Quantity>(), Err(QuantityError::Negative(_))));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn formatted_quantities_round_trip(base in 0u64..5000, shift in 0u32..42, whole: bool) {
            let quantity = if whole { Quantity::from_units(base << shift) } else { Quantity(base << shift) };
            prop_assert_eq!(quantity.to_string().parse(), Ok(quantity));
        }

        #[test]
        fn a_decimal_has_the_value_that_plain_arithmetic_gives(
            digits in 0u64..1_000_000_000_000,
            decimal_places in 0u32..7,
            (unit, size) in prop::sample::select(vec![("m", 1), ("", 1000), ("k", 1_000_000), ("e2", 100_000), ("Ki", 1_024_000)]),
        ) {
            let (shift, width) = (10u64.pow(decimal_places), decimal_places as usize);
            let text = format!("{}.{:0width$}{unit}", digits / shift, digits % shift);
            prop_assert_eq!(text.parse(), Ok(Quantity((digits * size).div_ceil(shift))));
        }

        #[test]
        fn any_text_is_a_quantity_or_is_named_in_the_error(text in r"[0-9.eE+-]{0,4}\PC{0,6}") {
            if let Err(error) = text.parse::<Quantity>() {
                prop_assert!(error.to_string().starts_with(&format!("{:?}", text)), "{}", error);
            }
        }

        #[test]
        fn parsed_quantities_round_trip(text in "[-+]?[0-9.]{0,30}[eEkKMGinu+0-9-]{0,6}") {
            if let Ok(quantity) = text.parse::<Quantity>() {
                prop_assert_eq!(quantity.to_string().parse(), Ok(quantity));
            }
        }
    }
}
