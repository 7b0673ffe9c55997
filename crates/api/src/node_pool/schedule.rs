//! Cron schedules, in UTC.

use std::{ops::RangeInclusive, str::FromStr};

use jiff::{Timestamp, civil::Date, tz::TimeZone};

const MONTHS: [&str; 12] = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"];
const WEEKDAYS: [&str; 7] = ["sun", "mon", "tue", "wed", "thu", "fri", "sat"];
/// The longest interval between two hits: that of 29 February across a year such as 2100.
const MAX_DAYS_BETWEEN_HITS: usize = 8 * 366;

/// The values of one field, as a bitset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Field {
    bits: u64,
    is_wildcard: bool,
}

impl Field {
    /// `names` stand for the values from the start of `range`.
    fn parse(text: &str, range: RangeInclusive<usize>, names: &[&str]) -> Option<Self> {
        let parse_value = |text: &str| {
            let named = names.iter().position(|name| name.eq_ignore_ascii_case(text)).map(|it| it + range.start());
            named.or(text.parse().ok()).filter(|value| range.contains(value))
        };
        let mut field = Self { bits: 0, is_wildcard: false };
        for part in text.split(',') {
            let (span, step) = match part.split_once('/') {
                Some((span, step)) => (span, Some(step.parse().ok().filter(|step| *step > 0)?)),
                None => (part, None),
            };
            let is_wildcard = matches!(span, "*" | "?");
            let values = match span.split_once('-') {
                _ if is_wildcard => range.clone(),
                Some((first, last)) => parse_value(first)?..=parse_value(last)?,
                None => parse_value(span)?..=if step.is_some() { *range.end() } else { parse_value(span)? },
            };
            field.is_wildcard |= is_wildcard && step.is_none_or(|step| step == 1);
            field.bits |= values.step_by(step.unwrap_or(1)).map(|value| 1 << value).reduce(|a: u64, b| a | b)?;
        }
        Some(field)
    }

    fn contains(self, value: i8) -> bool {
        self.bits >> value & 1 == 1
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Schedule {
    minutes: Field,
    hours: Field,
    days: Field,
    months: Field,
    weekdays: Field,
}

impl Schedule {
    /// Returns the latest hit that is not after `time`.
    pub fn find_last_hit(&self, time: Timestamp) -> Option<Timestamp> {
        let now = TimeZone::UTC.to_datetime(time);
        let dates = std::iter::successors(Some(now.date()), |date| date.yesterday().ok());
        let hours = dates
            .take(MAX_DAYS_BETWEEN_HITS)
            .filter(|date| self.matches_date(*date))
            .flat_map(|date| (0..24).rev().filter(|hour| self.hours.contains(*hour)).map(move |hour| (date, hour)));
        let mut hits = hours.flat_map(|(date, hour)| {
            let minutes = (0..60).rev().filter(|minute| self.minutes.contains(*minute));
            minutes.map(move |minute| date.at(hour, minute, 0, 0))
        });
        TimeZone::UTC.to_timestamp(hits.find(|hit| *hit <= now)?).ok()
    }

    /// If both the day and the weekday are restricted, either suffices.
    fn matches_date(&self, date: Date) -> bool {
        let (is_day, is_weekday) =
            (self.days.contains(date.day()), self.weekdays.contains(date.weekday().to_sunday_zero_offset()));
        let has_wildcard = self.days.is_wildcard || self.weekdays.is_wildcard;
        self.months.contains(date.month()) && if has_wildcard { is_day && is_weekday } else { is_day || is_weekday }
    }
}

impl FromStr for Schedule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let expanded = match text.trim() {
            "@yearly" | "@annually" => "0 0 1 1 *",
            "@monthly" => "0 0 1 * *",
            "@weekly" => "0 0 * * 0",
            "@daily" | "@midnight" => "0 0 * * *",
            "@hourly" => "0 * * * *",
            fields => fields,
        };
        let parse = || {
            let [minutes, hours, days, months, weekdays] = Vec::from_iter(expanded.split_whitespace())[..] else {
                return None;
            };
            Some(Self {
                minutes: Field::parse(minutes, 0..=59, &[])?,
                hours: Field::parse(hours, 0..=23, &[])?,
                days: Field::parse(days, 1..=31, &[])?,
                months: Field::parse(months, 1..=12, &MONTHS)?,
                weekdays: Field::parse(weekdays, 0..=6, &WEEKDAYS)?,
            })
        };
        parse().ok_or_else(|| format!("{text:?} is not a cron schedule, such as \"0 9 * * mon-fri\" or \"@daily\""))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_hit_follows_cron() {
        // A Saturday.
        let now = "2026-01-10T08:30:30Z".parse().unwrap();
        for (schedule, expected) in [
            ("0 9 * * mon-fri", Some("2026-01-09T09:00")),
            ("30 8 * * *", Some("2026-01-10T08:30")),
            ("*/20 * * * *", Some("2026-01-10T08:20")),
            ("5/20 1,3 * * *", Some("2026-01-10T03:45")),
            ("@weekly", Some("2026-01-04T00:00")),
            ("0 0 8 * MON", Some("2026-01-08T00:00")),
            ("0 0 29 feb *", Some("2024-02-29T00:00")),
            ("0 0 30 2 *", None),
        ] {
            let hit = schedule.parse::<Schedule>().unwrap().find_last_hit(now);
            assert_eq!(hit, expected.map(|time| format!("{time}:00Z").parse().unwrap()), "{schedule}");
        }
        for invalid in ["", "* * * *", "60 * * * *", "*/0 * * * *", "0 9-5 * * *", "0 0 * * 7", "@often"] {
            assert!(invalid.parse::<Schedule>().is_err(), "{invalid}");
        }
    }
}
