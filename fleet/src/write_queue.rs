//! The hub's writes. Each reconcile cycle enqueues all outstanding work; the queue deduplicates and
//! retries it.

use std::{sync::Arc, time::Duration};

use berth_runtime::work_queue::{Completion, WorkQueue};
use futures::future::BoxFuture;
use rustc_hash::FxHashMap;
use tokio::{sync::Semaphore, time::Instant};
use tracing::warn;

use crate::{
    context::{ControllerContext, NotLeaderError},
    model::ObjectKey,
};

/// The maximum number of concurrent tasks for each API server.
const MAX_CONCURRENCY: usize = 8;
const TASK_TIMEOUT: Duration = Duration::from_secs(60);
/// Identical work is not repeated within this time of a success, since the cache may not reflect the write yet.
const CACHE_SYNC_DELAY: Duration = Duration::from_secs(10);
const BASE_BACKOFF: Duration = Duration::from_millis(250);
const MAX_BACKOFF: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct TaskError(pub String);

pub type TaskResult = Result<(), TaskError>;

impl From<kube::Error> for TaskError {
    fn from(error: kube::Error) -> Self {
        Self(if let kube::Error::Api(status) = error { status.message } else { error.to_string() })
    }
}

impl From<NotLeaderError> for TaskError {
    fn from(error: NotLeaderError) -> Self {
        Self(error.to_string())
    }
}

impl TaskError {
    /// Omits the message of `error` if `key` is a Secret, since an API server or a webhook may quote the rejected data.
    pub fn from_object_error(key: &ObjectKey, error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) if status.code == 403 && status.message.contains("\" cannot ") => Self(format!(
                "{key}: the member has not granted the hub this kind. Run `berth fleet join` again, with --privileged \
                 for a kind that configures authorization or admission"
            )),
            kube::Error::Api(status) if key.kind.as_tuple() == ("", "Secret") => {
                let fields =
                    status.details.iter().flat_map(|details| &details.causes).map(|cause| cause.field.as_str());
                let fields = fields.collect::<Vec<_>>().join(", ");
                Self(format!("{key}: rejected with {} {} {fields}", status.code, status.reason).trim_end().to_owned())
            }
            error => Self(format!("{key}: {}", Self::from(error))),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum WorkKey {
    Kinds,
    Policy(String),
    Rule(String),
    Cluster(String),
    /// The rotation of a member's token.
    Token(String),
    /// A request that tests whether a member responds.
    Probe(String),
    Group(String),
    /// The labels, finalizer and status of an object on the hub.
    #[strum(serialize = "report")]
    HubObject(ObjectKey),
    /// All writes for one group on one member, so that an apply and a delete never race.
    #[strum(serialize = "deliver")]
    Propagate {
        group: String,
        cluster: String,
    },
    Delete {
        key: ObjectKey,
        cluster: String,
    },
}

impl WorkKey {
    /// Returns the member that the task writes to, or `None` if it writes to the hub.
    fn get_member(&self) -> Option<&str> {
        match self {
            Self::Propagate { cluster, .. } | Self::Delete { cluster, .. } => Some(cluster),
            Self::Token(cluster) | Self::Probe(cluster) => Some(cluster),
            _ => None,
        }
    }
}

struct WorkItem {
    /// A digest of the desired and the observed state when the work was enqueued.
    fingerprint: u64,
    /// `None` while the task is running.
    next_run_time: Option<Instant>,
    failure_count: u32,
    last_error: Option<TaskError>,
    is_requested: bool,
}

pub struct WriteQueue {
    context: Arc<ControllerContext>,
    items: FxHashMap<WorkKey, WorkItem>,
    running: WorkQueue<WorkKey, TaskResult>,
    semaphores: FxHashMap<Option<String>, Arc<Semaphore>>,
}

impl WriteQueue {
    pub fn new(context: Arc<ControllerContext>) -> Self {
        Self {
            context,
            items: FxHashMap::default(),
            running: WorkQueue::new(TASK_TIMEOUT),
            semaphores: FxHashMap::default(),
        }
    }

    /// Starts `work`, unless a task for `key` is running, or one with the same `fingerprint` is not yet due to repeat.
    pub fn enqueue(
        &mut self,
        key: WorkKey,
        fingerprint: u64,
        work: impl FnOnce(Arc<ControllerContext>) -> BoxFuture<'static, TaskResult>,
    ) {
        let new_item = WorkItem {
            fingerprint,
            next_run_time: Some(Instant::now()),
            failure_count: 0,
            last_error: None,
            is_requested: true,
        };
        let item = self.items.entry(key.clone()).or_insert(new_item);
        item.is_requested = true;
        if item.next_run_time.is_none_or(|time| item.fingerprint == fingerprint && time > Instant::now()) {
            return;
        }
        (item.fingerprint, item.next_run_time) = (fingerprint, None);
        let semaphore = self
            .semaphores
            .entry(key.get_member().map(str::to_owned))
            .or_insert_with(|| Semaphore::new(MAX_CONCURRENCY).into())
            .clone();
        let (context, work) = (self.context.clone(), work(self.context.clone()));
        self.running.spawn(key, Some(semaphore), async move { context.ensure_leader().and(Ok(work))?.await });
    }

    pub fn is_running(&self, key: &WorkKey) -> bool {
        self.items.get(key).is_some_and(|item| item.next_run_time.is_none())
    }

    /// Returns the error of the last attempt for `key`.
    pub fn get_last_error(&self, key: &WorkKey) -> Option<&TaskError> {
        self.items.get(key)?.last_error.as_ref()
    }

    /// Drops the idle items that were not enqueued since the last call. Returns the time of the next retry.
    pub fn prune_unrequested(&mut self) -> Option<Instant> {
        self.items.retain(|_, item| std::mem::take(&mut item.is_requested) || item.next_run_time.is_none());
        self.items.values().filter_map(|item| item.next_run_time).min()
    }

    /// Waits until a task completes. Never returns if none is running.
    pub async fn wait_for_completion(&mut self) {
        self.running.wait_for_completions().await.into_iter().for_each(|completion| self.record_result(completion));
    }

    pub fn collect_completed(&mut self) {
        self.running.take_completions().into_iter().for_each(|completion| self.record_result(completion));
    }

    fn record_result(&mut self, (key, result): Completion<WorkKey, TaskResult>) {
        let result = result.unwrap_or_else(|_| Err(TaskError("the request timed out".into())));
        let outcome = if result.is_ok() { "done" } else { "failed" };
        self.context.metrics.tasks.with_label_values(&[(&key).into(), outcome]).inc();
        let Some(item) = self.items.get_mut(&key) else { return };
        item.failure_count = if result.is_ok() { 0 } else { item.failure_count + 1 };
        let backoff = || (BASE_BACKOFF * 2u32.pow(item.failure_count.min(10))).min(MAX_BACKOFF);
        item.next_run_time = Some(Instant::now() + if result.is_ok() { CACHE_SYNC_DELAY } else { backoff() });
        if let Err(error) = &result {
            warn!(task = <&str>::from(&key), to = key.get_member().unwrap_or("the hub"), %error, "a write failed");
        }
        item.last_error = result.err();
    }
}

#[cfg(test)]
mod tests {
    use kube::core::Status;

    use super::*;
    use crate::model::GroupKind;

    #[test]
    fn metric_labels_are_those_of_version_0_1_0() {
        let (text, key) = (String::new, ObjectKey::new(&GroupKind::new("", "Pod"), &Default::default()));
        let work_keys = [
            WorkKey::Kinds,
            WorkKey::Policy(text()),
            WorkKey::Cluster(text()),
            WorkKey::Group(text()),
            WorkKey::HubObject(key.clone()),
            WorkKey::Propagate { group: text(), cluster: text() },
            WorkKey::Delete { key, cluster: text() },
        ];
        assert_eq!(work_keys.map(<&str>::from), ["kinds", "policy", "cluster", "group", "report", "deliver", "delete"]);
    }

    #[test]
    fn an_api_error_message_is_redacted_for_a_secret() {
        let format_error = |kind| {
            let key = ObjectKey { kind: GroupKind::new("", kind), namespace: Some("shop".into()), name: "db".into() };
            TaskError::from_object_error(
                &key,
                kube::Error::Api(Status::failure("hunter2 is short", "Invalid").with_code(422).boxed()),
            )
            .0
        };
        assert_eq!(format_error("ConfigMap"), "ConfigMap shop/db: hunter2 is short");
        assert_eq!(format_error("Secret"), "Secret shop/db: rejected with 422 Invalid");
    }
}
