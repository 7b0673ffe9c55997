//! Formats amounts for reports.

use std::time::Duration;

use itertools::Itertools;

/// Groups the digits of `value`, which must not be negative, by thousands.
pub fn format_decimal(value: f64, decimals: usize) -> String {
    // An empty sum of floats is negative zero.
    let text = format!("{:.decimals$}", value.abs());
    let (whole, fraction) = text.split_at(text.find('.').unwrap_or(text.len()));
    whole.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).join(",") + fraction
}

pub fn format_integer(value: u64) -> String {
    format_decimal(value as f64, 0)
}

/// As `1,200 nodes`.
pub fn format_grouped_count(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", format_integer(count), if count == 1 { "" } else { "s" })
}

/// Smaller amounts have more decimals.
pub fn format_dollars(dollars: f64) -> String {
    format_part_of_dollars(dollars, dollars)
}

/// With the decimals of `total`, so that the parts align in a column.
pub fn format_part_of_dollars(dollars: f64, total: f64) -> String {
    let decimals = match total {
        1000.0.. => 0,
        0.0 | 1.0.. => 2,
        _ => 4,
    };
    format!("${}", format_decimal(dollars, decimals))
}

pub fn format_percent(part: f64, total: f64) -> String {
    if total > 0.0 { format!("{}%", format_decimal(part / total * 100.0, 1)) } else { "-".into() }
}

pub fn format_duration(duration: Duration) -> String {
    match duration.as_secs_f64() {
        seconds @ ..120.0 => format!("{seconds:.1} s"),
        seconds @ ..7200.0 => format!("{:.1} min", seconds / 60.0),
        seconds @ ..172_800.0 => format!("{:.1} h", seconds / 3600.0),
        seconds => format!("{:.1} days", seconds / 86_400.0),
    }
    .replace(".0 ", " ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_precision_follows_the_magnitude() {
        let dollars = [-0.0, 0.0765, 0.5, 999.994, 1_234_567.8].map(format_dollars);
        assert_eq!(dollars, ["$0.00", "$0.0765", "$0.5000", "$999.99", "$1,234,568"]);
        let durations = [0.14, 12.0, 330.0, 86_400.0, 604_800.0].map(Duration::from_secs_f64).map(format_duration);
        assert_eq!(durations, ["0.1 s", "12 s", "5.5 min", "24 h", "7 days"]);
        assert_eq!([format_percent(1.0, 8.0), format_percent(0.0, 0.0)], ["12.5%", "-"]);
    }
}
