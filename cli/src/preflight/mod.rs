//! Pre-install checks that berth would not disrupt the cluster's existing workloads.

mod conflicting_webhooks;
mod existing_workloads;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;

use berth_aws::doctor::{CheckStatus, Finding};
use berth_config::Settings;
use berth_scheduling::{find_zone_conflict, is_opted_in};
use itertools::Itertools;

use self::existing_workloads::ExistingObjects;
use crate::args::release::ReleaseArgs;

pub async fn run_checks(config: kube::Config, settings: &Settings, release: &ReleaseArgs) -> Vec<Finding> {
    let server = config.cluster_url.to_string();
    let finding = |verdict, detail, fix: &str| Finding { subject: "kubernetes", verdict, detail, fix: fix.into() };
    match ExistingObjects::fetch(config).await {
        Ok(objects) => [finding(CheckStatus::Ok, server, "")]
            .into_iter()
            .chain(objects.evaluate_checks(settings, release))
            .collect(),
        Err(error) => {
            let fix = "use credentials that may list workloads, namespaces and webhooks, or give --only aws";
            vec![finding(CheckStatus::Failed, format!("{server}: {error:#}"), fix)]
        }
    }
}

impl ExistingObjects {
    fn evaluate_checks(mut self, settings: &Settings, release: &ReleaseArgs) -> [Finding; 3] {
        let listed = settings.namespaces.iter().chain(&settings.namespaces_exclude);
        let unknown = listed.filter(|name| !self.namespaces.contains_key(*name)).cloned().collect();

        // Keep only the namespaces and workloads that berth's webhook would receive.
        self.namespaces
            .retain(|name, _| settings.covers_namespace(name) && name != "kube-system" && *name != release.namespace);
        self.workloads.retain(|it| self.namespaces.contains_key(&it.namespace) && is_opted_in(&it.pod_meta, settings));
        let denied = self.workloads.iter().filter(|workload| find_zone_conflict(&workload.pod, settings).is_some());
        let others = self.webhook_configurations.iter().filter(|it| it.metadata.name.as_ref() != Some(&release.name));
        [
            Check {
                subject: "namespaces",
                success_detail: format!("berth's webhook covers {}", self.namespaces.len()),
                verdict: CheckStatus::Warning,
                problem: "these do not exist",
                fix: "check the spelling in namespaces and namespacesExclude",
            }
            .into_finding(unknown),
            Check {
                subject: "workloads",
                success_detail: "berth would deny the pods of none".into(),
                verdict: CheckStatus::Failed,
                problem: "berth would deny the new pods of these, which have both zone spread and zone affinity",
                fix: "remove one of the two, set allowZoneSpreadWithAffinity=true, or narrow namespaces",
            }
            .into_finding(denied.map(ToString::to_string).collect()),
            Check {
                subject: "other webhooks",
                success_detail: "no other autoscaler's covers berth's pods".into(),
                verdict: CheckStatus::Failed,
                problem: "these cover berth's pods too, and no node would match the selectors of both",
                fix: "narrow or remove them, or narrow namespaces; if they place no such pod, set cutover.otherAutoscalers",
            }
            .into_finding(others.flat_map(|configuration| conflicting_webhooks::list_conflicts(configuration, &self, settings)).collect()),
        ]
    }
}

struct Check {
    subject: &'static str,
    /// The detail of the finding if there is no violation.
    success_detail: String,
    verdict: CheckStatus,
    problem: &'static str,
    fix: &'static str,
}

impl Check {
    fn into_finding(self, violations: BTreeSet<String>) -> Finding {
        let Self { subject, success_detail, verdict, problem, fix } = self;
        if violations.is_empty() {
            return Finding { subject, verdict: CheckStatus::Ok, detail: success_detail, fix: String::new() };
        }
        Finding { subject, verdict, detail: format!("{problem}:\n{}", violations.iter().format("\n")), fix: fix.into() }
    }
}
