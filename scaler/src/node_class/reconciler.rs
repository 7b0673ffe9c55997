//! Resolves one EC2NodeClass, and writes its finalizer and status.

use std::{sync::Arc, time::Duration};

use berth_api::{
    condition::build_condition,
    labels,
    launch::Launch,
    node_class::{EC2NodeClass, EC2NodeClassStatus, ResolvedResources},
    node_overlay::NodeOverlay,
    node_pool::{NodePool, READY_CONDITION},
};
use berth_autoscaler::{kubernetes_event::EventReason, patches::with_resource_version};
use berth_cloudprovider::{
    CloudError,
    node_class::{ClassAccess, ClassError},
};
use jiff::Timestamp;
use k8s_openapi::{api::core::v1::Node, apimachinery::pkg::apis::meta::v1::Condition};
use kube::{Resource, ResourceExt, api::ListParams};
use serde_json::json;
use tokio::{
    sync::watch,
    time::{Instant, timeout},
};
use tracing::warn;

use super::{POLL_INTERVAL, StartupGuard, store::Objects};
use crate::{
    context::Context,
    error::{CallError, is_stale},
    uninstall::for_each_object,
};

const RETRY_DELAY: Duration = Duration::from_secs(15);

type Resolution = Result<ResolvedResources, ClassError>;

/// Runs until the class `name` no longer exists, and returns `name`.
pub async fn run_class(
    context: Arc<Context>,
    name: String,
    mut classes: watch::Receiver<Objects<EC2NodeClass>>,
    mut guard: Option<StartupGuard>,
) -> String {
    let mut cached: Option<(_, Instant, Resolution)> = None;
    loop {
        let class = classes.borrow_and_update().as_ref().and_then(|classes| classes.get(&name).cloned());
        let Some(class) = class else { break };
        let access = if context.check_leading().is_ok() { ClassAccess::Write } else { ClassAccess::Read };
        let inputs = (class.uid(), class.metadata.generation, access);
        let (_, _, resolution) = match cached.take() {
            Some(current) if current.0 == inputs && Instant::now() < current.1 => cached.insert(current),
            _ => {
                let resolution = context.cloud.resolve_class(&class, access).await;
                context.wake.notify_one();
                let period = context.settings.aws.refresh_period.0;
                let delay = if resolution.is_ok() { period } else { period.min(RETRY_DELAY) };
                cached.insert((inputs, Instant::now() + delay, resolution))
            }
        };
        drop(guard.take());
        if access == ClassAccess::Write {
            report_failure(update_class(&context, &class, resolution).await);
        }
        _ = timeout(POLL_INTERVAL, classes.changed()).await;
    }
    context.cloud.remove_class(&name);
    context.wake.notify_one();
    name
}

/// A write that conflicts is repeated once the watch has delivered the newer object.
pub fn report_failure(result: Result<(), CallError>) {
    match result {
        Err(CallError::Kubernetes(error)) if is_stale(&error) => {}
        Err(error) => warn!(%error, "cannot update an EC2NodeClass or a NodeOverlay"),
        Ok(()) => {}
    }
}

/// Makes at most one write to `class`.
async fn update_class(context: &Context, class: &EC2NodeClass, resolution: &Resolution) -> Result<(), CallError> {
    let has_finalizer = class.finalizers().iter().any(|it| it == labels::NODE_CLASS_FINALIZER);
    let user = match (class.metadata.deletion_timestamp.is_some(), has_finalizer) {
        (false, false) => return set_finalizer(context, class, true).await,
        (false, true) => None,
        (true, false) => return Ok(()),
        (true, true) => match find_user(context, class.get_name()).await? {
            None => return finalize_class(context, class).await,
            user => user,
        },
    };
    let (event_reason, reason, message) = match (resolution, user) {
        (Err(error), _) => (EventReason::NodeClassNotReady, error.reason.into(), error.message.clone()),
        (Ok(_), Some(user)) => (EventReason::RemovalBlocked, "InUse", format!("its deletion waits for {user}")),
        (Ok(_), None) => (EventReason::NodeClassReady, "Resolved", "nodes can be launched".to_owned()),
    };
    let previous = class.status.clone().unwrap_or_default();
    let condition = build_ready_condition(class, &previous.conditions, resolution.is_ok(), reason, &message);
    let status = EC2NodeClassStatus { conditions: vec![condition], resources: resolution.clone().unwrap_or_default() };
    if status != previous {
        let patch = with_resource_version(class, json!({ "status": status }));
        context.all::<EC2NodeClass>().patch_status(class.get_name(), &Default::default(), &patch).await?;
        if previous.conditions.first().is_none_or(|condition| condition.message != message) {
            context.events.record_event(class.object_ref(&()), event_reason, &message);
        }
    }
    Ok(())
}

fn build_ready_condition(
    object: &impl Resource,
    previous: &[Condition],
    is_ready: bool,
    reason: &str,
    message: &str,
) -> Condition {
    let condition = build_condition(previous, READY_CONDITION, is_ready, reason, message, Timestamp::now());
    Condition { observed_generation: object.meta().generation, ..condition }
}

/// Describes an object that uses the class `name`. Each kind creates the next, so listing them in order misses none.
async fn find_user(context: &Context, name: &str) -> Result<Option<String>, CallError> {
    let (all, mut user) = (ListParams::default(), None);
    for_each_object(context.all::<NodePool>(), &all, |pool| {
        if pool.spec.template.spec.node_class_ref.as_ref().is_some_and(|class| class.name == name) {
            user.get_or_insert(format!("the NodePool {}", pool.name_any()));
        }
    })
    .await?;
    if user.is_none() {
        for_each_object(context.all::<Launch>(), &all, |launch| {
            if launch.spec.request.node.get_node_class() == Some(name) {
                user.get_or_insert_with(|| "its launches".to_owned());
            }
        })
        .await?;
    }
    // A longer name is no label value, and so no pool can refer to it.
    if user.is_none() && name.len() <= 63 {
        let params = all.labels(&format!("{}={name}", labels::NODE_CLASS)).limit(1);
        user = context.all::<Node>().list_metadata(&params).await?.items.first().map(|_| "its nodes".to_owned());
    }
    Ok(user)
}

async fn finalize_class(context: &Context, class: &EC2NodeClass) -> Result<(), CallError> {
    match context.cloud.delete_instance_profiles(class.get_name()).await {
        Err(error @ CloudError::Transient(_)) if class.spec.role.is_some() => return Err(error.into()),
        // An unused profile costs nothing, and must not keep the class forever.
        Err(error) => warn!(node_class = class.get_name(), %error, "cannot delete the class's instance profiles"),
        Ok(()) => {}
    }
    set_finalizer(context, class, false).await
}

async fn set_finalizer(context: &Context, class: &EC2NodeClass, is_present: bool) -> Result<(), CallError> {
    let others = class.finalizers().iter().map(String::as_str).filter(|it| *it != labels::NODE_CLASS_FINALIZER);
    let finalizers = Vec::from_iter(others.chain(is_present.then_some(labels::NODE_CLASS_FINALIZER)));
    let patch = with_resource_version(class, json!({ "metadata": { "finalizers": finalizers } }));
    context.all::<EC2NodeClass>().patch(class.get_name(), &Default::default(), &patch).await?;
    Ok(())
}

pub async fn update_overlay_status(context: &Context, overlay: &NodeOverlay) -> Result<(), CallError> {
    let previous = overlay.status.as_ref().map_or(&[][..], |status| &status.conditions);
    let condition = match overlay.spec.parse() {
        Ok(_) => build_ready_condition(overlay, previous, true, "Valid", "it applies to the offerings that it matches"),
        Err(error) => build_ready_condition(overlay, previous, false, "ValidationFailed", &error.to_string()),
    };
    if previous.first() != Some(&condition) {
        let patch = with_resource_version(overlay, json!({ "status": { "conditions": [condition] } }));
        context.all::<NodeOverlay>().patch_status(&overlay.name_any(), &Default::default(), &patch).await?;
    }
    Ok(())
}
