//! The calls about pods.

use berth_api::partial_pod::Partial;
use berth_autoscaler::{
    action::{ActionOutput, LiveOwner, LiveWorkload, WorkloadRead},
    patches::build_evict_params,
    state::{OwnerKind, StatePod, UNFINISHED_POD_SELECTOR},
};
use berth_runtime::{decode::Decoded, pagination};
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api,
    api::{ListParams, Patch},
    core::Status,
};
use serde_json::Value;

use super::CallResult;
use crate::{context::Context, error::CallError};

fn into_output(pod: Decoded<Partial<Pod>>) -> ActionOutput {
    pod.into_valid().map_or(ActionOutput::Done, |pod| ActionOutput::Pod(pod.into()))
}

pub async fn read_pod(context: &Context, pod: &StatePod) -> CallResult {
    Ok(into_output(context.pods(pod.namespace()).get(pod.name()).await?))
}

pub async fn read_workload(context: &Context, WorkloadRead { pod, owner, selector, .. }: &WorkloadRead) -> CallResult {
    let (client, namespace) = (context.client.clone(), pod.namespace());
    let owner = match owner.kind {
        OwnerKind::Deployment => {
            Some(LiveOwner::Deployment(Box::new(Api::namespaced(client, namespace).get(owner.name()).await?)))
        }
        OwnerKind::StatefulSet => {
            Some(LiveOwner::StatefulSet(Box::new(Api::namespaced(client, namespace).get(owner.name()).await?)))
        }
        _ => None,
    };
    let params =
        ListParams::default().fields(UNFINISHED_POD_SELECTOR).labels_from(&selector.clone().into_iter().collect());
    let mut pods = Vec::new();
    pagination::for_each(&Api::<Partial<Pod>>::namespaced(context.client.clone(), namespace), &params, |pod| {
        pods.push(pod)
    })
    .await?;
    Ok(ActionOutput::Workload(LiveWorkload { owner, pods }))
}

pub async fn patch_pod(context: &Context, pod: &StatePod, patch: &Patch<Value>) -> CallResult {
    context.check_leading()?;
    Ok(into_output(context.pods(pod.namespace()).patch(pod.name(), &Default::default(), patch).await?))
}

/// 429 is a spent budget. 403 about a budget is a negative one, or one with too many evictions in progress.
fn is_refused_by_budget(status: &Status) -> bool {
    let is_about_budget = status.details.as_ref().is_some_and(|details| details.kind == "poddisruptionbudget");
    status.code == 429 || status.code == 403 && is_about_budget
}

pub async fn evict_pod(context: &Context, pod: &StatePod) -> CallResult {
    context.check_leading()?;
    let pods = Api::<Pod>::namespaced(context.client.clone(), pod.namespace());
    match pods.evict(pod.name(), &build_evict_params(pod)).await {
        Ok(_) => Ok(ActionOutput::Done),
        Err(kube::Error::Api(status)) if is_refused_by_budget(&status) => Err(CallError::EvictionRefused),
        Err(error) => Err(error.into()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_budgets_403_is_waited_for_and_a_missing_permission_is_an_error() {
        let is_waited_for = |(code, kind)| {
            is_refused_by_budget(&serde_json::from_value(json!({"code": code, "details": {"kind": kind}})).unwrap())
        };
        let replies = [(429, ""), (403, "poddisruptionbudget"), (403, "pods"), (500, "poddisruptionbudget")];
        assert_eq!(replies.map(is_waited_for), [true, true, false, false]);
    }
}
