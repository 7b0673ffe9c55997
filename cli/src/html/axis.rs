//! Chooses the ticks of a chart's axes.

use std::time::Duration;

use crate::numbers::format_decimal;

/// More labels would overlap on a narrow screen.
const MAX_INTERVAL_COUNT: u32 = 6;

pub struct Tick {
    pub value: f64,
    pub label: String,
}

/// Round values from zero to at least `max_value`, at least `min_step` apart. Each label starts with `prefix`.
pub fn list_value_ticks(max_value: f64, min_step: f64, prefix: &str) -> Vec<Tick> {
    let exact_step = (max_value / f64::from(MAX_INTERVAL_COUNT)).max(min_step);
    let magnitude = 10f64.powf(exact_step.log10().floor());
    let factor = [1.0, 2.0, 5.0].into_iter().find(|factor| factor * magnitude >= exact_step).unwrap_or(10.0);
    let step = factor * magnitude;
    // A fraction has at least two decimals, as dollars do.
    let decimals = if step < 1.0 { (-step.log10().floor() as usize).max(2) } else { 0 };
    let values = (0..=((max_value / step).ceil() as u32).max(1)).map(|index| f64::from(index) * step);
    values.map(|value| Tick { value, label: format!("{prefix}{}", format_decimal(value, decimals)) }).collect()
}

/// Round numbers of seconds from zero to at most `duration`.
pub fn list_time_ticks(duration: Duration) -> Vec<Tick> {
    const UNITS: [(&str, u64, &[u64]); 4] = [
        ("s", 1, &[1, 2, 5, 10, 15, 30]),
        ("min", 60, &[1, 2, 5, 10, 15, 30]),
        ("h", 3600, &[1, 2, 4, 6, 12]),
        ("d", 86_400, &[1, 2, 7, 14, 30, 90]),
    ];
    let steps = UNITS.iter().flat_map(|&(unit, seconds, counts)| counts.iter().map(move |&it| (unit, seconds, it)));
    let has_few_ticks = |&(_, unit_seconds, count): &(&str, u64, u64)| {
        duration.as_secs() / (unit_seconds * count) <= u64::from(MAX_INTERVAL_COUNT) + u64::from(count == 1)
    };
    let Some((unit, unit_seconds, count)) = steps.into_iter().find(has_few_ticks) else { return Vec::new() };
    let counts = (0..=duration.as_secs() / unit_seconds).step_by(count as usize);
    let format_label = |count| if count == 0 { "0".into() } else { format!("{count} {unit}") };
    counts.map(|count| Tick { value: (count * unit_seconds) as f64, label: format_label(count) }).collect()
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    fn join_labels(ticks: Vec<Tick>) -> String {
        ticks.into_iter().map(|tick| tick.label).join("|")
    }

    #[test]
    fn value_ticks_are_round_and_cover_the_maximum() {
        assert_eq!(join_labels(list_value_ticks(17.3, 0.01, "$")), "$0|$5|$10|$15|$20");
        assert_eq!(join_labels(list_value_ticks(0.17, 0.01, "$")), "$0.00|$0.05|$0.10|$0.15|$0.20");
        assert_eq!(join_labels(list_value_ticks(4100.0, 1.0, "")), "0|1,000|2,000|3,000|4,000|5,000");
        assert_eq!(join_labels(list_value_ticks(2.0, 1.0, "")), "0|1|2");
        assert_eq!(join_labels(list_value_ticks(0.0, 1.0, "")), "0|1");
    }

    #[test]
    fn time_ticks_use_one_unit() {
        let join_time_labels = |seconds| join_labels(list_time_ticks(Duration::from_secs(seconds)));
        assert_eq!(join_time_labels(0), "0");
        assert_eq!(join_time_labels(250), "0|1 min|2 min|3 min|4 min");
        assert_eq!(join_time_labels(86_400), "0|4 h|8 h|12 h|16 h|20 h|24 h");
        assert_eq!(join_time_labels(7 * 86_400), "0|1 d|2 d|3 d|4 d|5 d|6 d|7 d");
    }
}
