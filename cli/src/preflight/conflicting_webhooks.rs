//! The webhooks of other autoscalers that would be called for berth's pods.

use berth_api::node::Labels;
use berth_config::Settings;
use berth_scheduling::Selector;
use itertools::Itertools;
use k8s_openapi::{
    api::admissionregistration::v1::{MutatingWebhook, MutatingWebhookConfiguration},
    apimachinery::pkg::apis::meta::v1::LabelSelector,
};
use kube::ResourceExt;

use super::existing_workloads::ExistingObjects;

const MAX_LISTED_NAMESPACES: usize = 8;

/// Describes each conflicting webhook. `matchConditions` are assumed true, since only the API server evaluates them.
pub fn list_conflicts(
    configuration: &MutatingWebhookConfiguration,
    objects: &ExistingObjects,
    settings: &Settings,
) -> Vec<String> {
    let name = configuration.name_any();
    // The minimal label sets of an opted-in pod. A pod that opts in by annotation needs no label.
    let by_label = settings.labels.0.iter().map(|pair| Labels::from([pair.clone()]));
    let minimal_label_sets = by_label.chain(settings.pod_annotations.0.first().map(|_| Labels::new())).collect_vec();

    let describe_conflict = |webhook: &MutatingWebhook| {
        let matches_labels = |labels: &Labels| matches_selector(&webhook.object_selector, labels);
        let matched_workloads =
            objects.workloads.iter().filter(|it| matches_labels(it.pod_meta.labels.as_ref().unwrap_or(&Labels::new())));
        let has_pods_in = |name: &String| {
            minimal_label_sets.iter().any(matches_labels) || matched_workloads.clone().any(|it| it.namespace == *name)
        };
        let namespaces =
            objects.namespaces.iter().filter(|(_, labels)| matches_selector(&webhook.namespace_selector, labels));
        let shared = namespaces.map(|(name, _)| name).filter(|name| has_pods_in(name)).collect_vec();
        let more = if shared.len() > MAX_LISTED_NAMESPACES { ", and more" } else { "" };
        let named = shared.iter().take(MAX_LISTED_NAMESPACES).join(", ");
        (!shared.is_empty())
            .then(|| format!("{} of MutatingWebhookConfiguration {name}, in {named}{more}", webhook.name))
    };
    let webhooks = configuration.webhooks.iter().flatten();
    webhooks
        .filter(|it| intercepts_pod_creation(it) && belongs_to_autoscaler(it, &name, settings))
        .filter_map(describe_conflict)
        .collect()
}

fn intercepts_pod_creation(webhook: &MutatingWebhook) -> bool {
    let has = |list: &Option<Vec<String>>, any: &[&str]| list.iter().flatten().any(|it| any.contains(&it.as_str()));
    webhook.rules.iter().flatten().any(|rule| {
        has(&rule.api_groups, &["", "*"])
            && has(&rule.resources, &["pods", "*", "*/*"])
            && has(&rule.operations, &["CREATE", "*"])
    })
}

fn belongs_to_autoscaler(webhook: &MutatingWebhook, configuration: &str, settings: &Settings) -> bool {
    let service = webhook.client_config.service.iter().flat_map(|service| [&*service.name, &*service.namespace]);
    // With a dash at each end, so that only whole words match.
    let delimit_words = |name: &str| format!("-{}-", name.to_lowercase().replace('.', "-"));
    let mut names = [configuration, &webhook.name].into_iter().chain(service).map(delimit_words);
    names.any(|name| settings.cutover.other_autoscalers.iter().any(|word| name.contains(&delimit_words(word))))
}

/// Unlike other selectors, a webhook's selects everything when it is absent.
fn matches_selector(selector: &Option<LabelSelector>, labels: &Labels) -> bool {
    selector.is_none() || Selector::new(selector.as_ref()).is_ok_and(|selector| selector.selects(labels))
}
