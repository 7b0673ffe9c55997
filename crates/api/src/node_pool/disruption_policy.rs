//! When, and how many at once, the nodes of a NodePool may be disrupted.

use std::time::Duration;

use jiff::Timestamp;

use super::{
    BudgetReason, ConsolidationPolicy, NodePoolSpec, NodeShare, PoolBudget, Schedule,
    values::{parse_duration, parse_optional_duration},
};

const DEFAULT_EXPIRY: Duration = Duration::from_hours(720);
const DEFAULT_BUDGET: NodeShare = NodeShare::Percent(10);

/// How long a node must be idle before it may be removed to save money.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ConsolidationDelay {
    FromSettings,
    After(Duration),
    Never,
}

#[derive(Clone, Debug, PartialEq)]
pub struct DisruptionPolicy {
    pub consolidation: ConsolidationPolicy,
    pub delay: ConsolidationDelay,
    pub expire_after: Option<Duration>,
    pub termination_grace_period: Option<Duration>,
    budgets: Vec<Budget>,
}

#[derive(Clone, Debug, PartialEq)]
struct Budget {
    nodes: NodeShare,
    window: Option<(Schedule, Duration)>,
    reasons: Vec<BudgetReason>,
}

impl Budget {
    /// A budget that cannot be parsed allows no disruption.
    fn from_spec(budget: &PoolBudget) -> Self {
        let parse = || -> Result<_, String> {
            let window = match budget.schedule.as_ref().zip(budget.duration.as_ref()) {
                Some((schedule, duration)) => Some((schedule.parse()?, parse_duration(duration)?)),
                None => None,
            };
            Ok((budget.nodes.as_deref().map_or(Ok(DEFAULT_BUDGET), str::parse)?, window))
        };
        let (nodes, window) = parse().unwrap_or((NodeShare::Count(0), None));
        Self { nodes, window, reasons: budget.reasons.clone() }
    }

    fn applies(&self, reason: BudgetReason, now: Timestamp) -> bool {
        let has_reason =
            if self.reasons.is_empty() { reason != BudgetReason::Unhealthy } else { self.reasons.contains(&reason) };
        has_reason
            && self.window.is_none_or(|(schedule, duration)| {
                schedule.find_last_hit(now).is_some_and(|hit| now.duration_since(hit).unsigned_abs() < duration)
            })
    }
}

impl DisruptionPolicy {
    /// A field that cannot be parsed gets the value that disrupts least, so an invalid pool has a policy too.
    pub fn from_spec(spec: &NodePoolSpec) -> Self {
        let (disruption, template) = (&spec.disruption, &spec.template.spec);
        let parse = |text: &str| parse_optional_duration(text).ok().flatten();
        let delay = match disruption.consolidate_after.as_deref() {
            _ if spec.replicas.is_some() => ConsolidationDelay::Never,
            None => ConsolidationDelay::FromSettings,
            Some(text) => parse(text).map_or(ConsolidationDelay::Never, ConsolidationDelay::After),
        };
        let default_budgets = [PoolBudget::default()];
        Self {
            consolidation: disruption.consolidation_policy.unwrap_or_default(),
            delay,
            expire_after: template.expire_after.as_deref().map_or(Some(DEFAULT_EXPIRY), parse),
            termination_grace_period: template.termination_grace_period.as_deref().and_then(parse),
            budgets: disruption.budgets.as_deref().unwrap_or(&default_budgets).iter().map(Budget::from_spec).collect(),
        }
    }

    /// How many of the pool's `node_count` nodes may be disrupted for `reason` at `now`. `None` if no budget applies.
    pub fn get_budget(&self, reason: BudgetReason, node_count: usize, now: Timestamp) -> Option<usize> {
        self.budgets.iter().filter(|it| it.applies(reason, now)).map(|it| it.nodes.resolve(node_count)).min()
    }

    pub fn has_schedule(&self) -> bool {
        self.budgets.iter().any(|budget| budget.window.is_some())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::{BudgetReason::*, *};

    #[test]
    fn the_smallest_active_budget_for_a_reason_applies() {
        let budgets = json!([
            {"nodes": "20%"},
            {"nodes": "1", "reasons": ["Drifted", "Unhealthy"]},
            {"nodes": "0", "reasons": ["Underutilized"], "schedule": "0 9 * * mon-fri", "duration": "8h"},
        ]);
        let spec = serde_json::from_value(json!({"template": {}, "disruption": {"budgets": budgets}})).unwrap();
        let list_budgets = |spec: &NodePoolSpec, time: &str| {
            let (policy, now) = (DisruptionPolicy::from_spec(spec), format!("2026-01-{time}:00Z").parse().unwrap());
            [Underutilized, Empty, Drifted, Unhealthy].map(|reason| policy.get_budget(reason, 11, now))
        };
        // The 9th is a Friday.
        assert_eq!(list_budgets(&spec, "09T09:00"), [0, 3, 1, 1].map(Some));
        assert_eq!(list_budgets(&spec, "09T17:00"), [3, 3, 1, 1].map(Some));
        assert_eq!(list_budgets(&spec, "10T12:00"), [3, 3, 1, 1].map(Some));
        assert_eq!(list_budgets(&NodePoolSpec::default(), "09T09:00"), [Some(2), Some(2), Some(2), None]);
    }
}
