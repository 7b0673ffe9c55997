//! Filters and pages of the Describe calls.

use crate::aws::{
    account::Account,
    instance::Tags,
    wire::{ApiError, Parameters, fail},
};

pub struct Filters<'a>(Vec<(&'a str, Vec<&'a str>)>);

impl<'a> Filters<'a> {
    /// `supported` lists the filter names that the call accepts in addition to tag filters.
    pub fn new(request: &'a Parameters, supported: &[&str]) -> Result<Self, ApiError> {
        let filters: Vec<_> = request
            .get_list("Filter")
            .into_iter()
            .map(|filter| (filter.get_text("Name"), filter.get_texts("Value")))
            .collect();
        if filters.len() > 50 || filters.iter().map(|(_, values)| values.len()).sum::<usize>() > 200 {
            return fail("FilterLimitExceeded", "A request has at most 50 filters and 200 values.");
        }
        match filters
            .iter()
            .find(|(name, _)| !(supported.contains(name) || name.starts_with("tag:") || *name == "tag-key"))
        {
            Some((name, _)) => fail("InvalidParameterValue", format!("The filter '{name}' is invalid")),
            None => Ok(Self(filters)),
        }
    }

    /// `fields` pairs the name of each known filter with the item's value.
    pub fn matches(&self, fields: &[(&str, &str)], tags: &Tags) -> bool {
        self.0.iter().all(|(name, patterns)| {
            let matches = |value: &str| patterns.iter().any(|pattern| matches_wildcard(pattern, value));
            match name.strip_prefix("tag:") {
                Some(key) => tags.get(key).is_some_and(|value| matches(value)),
                None if *name == "tag-key" => tags.keys().any(|key| matches(key)),
                None => fields.iter().any(|(field, value)| field == name && matches(value)),
            }
        })
    }
}

fn matches_wildcard(pattern: &str, text: &str) -> bool {
    let Some((head, rest)) = pattern.split_once('*') else { return pattern == text };
    let (middle, tail) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = text.strip_prefix(head).and_then(|text| text.strip_suffix(tail));
    between.and_then(|text| middle.split('*').try_fold(text, |text, piece| Some(text.split_once(piece)?.1))).is_some()
}

/// Returns the page size of `request`, for a call whose `MaxResults` may be at most `max_size`.
pub fn get_page_size(account: &Account, request: &Parameters, max_size: usize) -> Result<usize, ApiError> {
    match request.parse_number("MaxResults")?.unwrap_or(max_size) {
        size if (5..=max_size).contains(&size) => Ok(size.min(account.faults.page_size)),
        size => fail("InvalidMaxResults", format!("MaxResults must be between 5 and {max_size}, not {size}.")),
    }
}

/// Fails with `code` unless every id that the parameter lists exists.
pub fn parse_selection<'a>(
    request: &'a Parameters,
    parameter: &str,
    code: &'static str,
    exists: impl Fn(&str) -> bool,
) -> Result<Selection<'a>, ApiError> {
    let ids = request.get_texts(parameter);
    match ids.iter().find(|id| !exists(id)) {
        Some(id) => fail(code, format!("The ID '{id}' does not exist")),
        None => Ok(Selection(ids)),
    }
}

pub struct Selection<'a>(pub Vec<&'a str>);

impl Selection<'_> {
    pub fn contains(&self, id: &str) -> bool {
        self.0.is_empty() || self.0.contains(&id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_star_matches_any_text() {
        for (pattern, matches) in [("*", true), ("c6a.*", true), ("*a.*ge", true), ("c6a", false), ("*x*", false)] {
            assert_eq!(matches_wildcard(pattern, "c6a.large"), matches, "{pattern}");
        }
    }
}
