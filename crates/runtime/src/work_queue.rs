//! Runs keyed tasks with a concurrency limit and a timeout, and returns their results. When to repeat a task is up to
//! the controller, since that is part of its decisions.

use std::{iter, panic, sync::Arc, time::Duration};

use futures::future::OptionFuture;
use tokio::{
    sync::Semaphore,
    task::{JoinError, JoinSet},
    time::{error::Elapsed, timeout},
};

pub type Completion<Key, Output> = (Key, Result<Output, Elapsed>);

/// Dropping it cancels its tasks. The panic of a task resumes in the caller, since its key would stay busy forever.
pub struct WorkQueue<Key, Output> {
    tasks: JoinSet<Completion<Key, Output>>,
    task_timeout: Duration,
}

impl<Key: Send + 'static, Output: Send + 'static> WorkQueue<Key, Output> {
    pub fn new(task_timeout: Duration) -> Self {
        Self { tasks: JoinSet::new(), task_timeout }
    }

    /// `task` and its timeout start once `limiter` has a permit.
    pub fn spawn(
        &mut self,
        key: Key,
        limiter: Option<Arc<Semaphore>>,
        task: impl Future<Output = Output> + Send + 'static,
    ) {
        let task_timeout = self.task_timeout;
        self.tasks.spawn(async move {
            let _permit = OptionFuture::from(limiter.map(Semaphore::acquire_owned)).await;
            (key, timeout(task_timeout, task).await)
        });
    }

    /// Waits until a task has completed, and returns all that have. It is cancel safe, and never returns if no task runs.
    pub async fn wait_for_completions(&mut self) -> Vec<Completion<Key, Output>> {
        let Some(first) = self.tasks.join_next().await else { return std::future::pending().await };
        resume_panic(first).into_iter().chain(self.take_completions()).collect()
    }

    pub fn take_completions(&mut self) -> Vec<Completion<Key, Output>> {
        iter::from_fn(|| self.tasks.try_join_next()).filter_map(resume_panic).collect()
    }
}

/// `None` for a task that the runtime's shutdown has cancelled.
fn resume_panic<T>(joined: Result<T, JoinError>) -> Option<T> {
    joined.map_err(|error| error.try_into_panic().map(|payload| panic::resume_unwind(payload))).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_task_that_hangs_times_out_and_releases_its_permit() {
        let (mut queue, limiter) = (WorkQueue::new(Duration::from_millis(10)), Arc::new(Semaphore::new(1)));
        queue.spawn("hanging", Some(limiter.clone()), std::future::pending());
        queue.spawn("ready", Some(limiter), async { 7 });
        let mut results = Vec::new();
        while results.len() < 2 {
            results.extend(queue.wait_for_completions().await.into_iter().map(|(key, result)| (key, result.ok())));
        }
        assert_eq!(results, [("hanging", None), ("ready", Some(7))]);
    }
}
