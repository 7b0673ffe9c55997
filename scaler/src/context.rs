//! What the scaler's tasks share.

use std::sync::Arc;

use berth_api::{ipc::PodAdmissionNotification, partial_pod::Partial};
use berth_autoscaler::{Autoscaler, AutoscalerOptions, Event, metrics::Metrics, state::build_scoped_uid};
use berth_cloudprovider::CloudProvider;
use berth_config::Settings;
use berth_runtime::{decode::Decoded, leader_election::LeadershipDeadline};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client};
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};

use crate::{Release, elastic_metrics::ElasticWorkloadMetrics, error::CallError, events::Events};

/// Keeps a burst of pod patches from crowding out everything else in the API server's queue.
const MAX_CONCURRENT_POD_WRITES: usize = 16;
/// The same for calls about nodes, of which a thousand may be due at once. The Lease must still get through.
const MAX_CONCURRENT_NODE_CALLS: usize = 8;
const MAX_CONCURRENT_DRY_RUNS: usize = 8;

pub struct Context {
    pub client: Client,
    pub cloud: Arc<dyn CloudProvider>,
    pub settings: Arc<Settings>,
    pub release: Release,
    pub metrics: Arc<Metrics>,
    pub elastic_metrics: ElasticWorkloadMetrics,
    pub events: Events,
    pub autoscaler: Mutex<Autoscaler>,
    pub term: Mutex<LeadershipDeadline>,
    /// Starts the leader's next reconcile pass.
    pub wake: Notify,
    pub pod_writes: Arc<Semaphore>,
    pub node_calls: Arc<Semaphore>,
    pub dry_runs: Arc<Semaphore>,
}

impl Context {
    pub fn new(client: Client, cloud: Arc<dyn CloudProvider>, settings: Arc<Settings>, release: Release) -> Self {
        let metrics = Arc::<Metrics>::default();
        let options = AutoscalerOptions {
            settings: settings.clone(),
            cloud: cloud.clone(),
            metrics: metrics.clone(),
            release: release.name.clone(),
            seed: uuid::Uuid::new_v4().as_u64_pair().1,
        };
        Self {
            autoscaler: Mutex::new(Autoscaler::new(options, Timestamp::now())),
            term: Mutex::new(LeadershipDeadline::ended()),
            pod_writes: Semaphore::new(MAX_CONCURRENT_POD_WRITES).into(),
            node_calls: Semaphore::new(MAX_CONCURRENT_NODE_CALLS).into(),
            dry_runs: Semaphore::new(MAX_CONCURRENT_DRY_RUNS).into(),
            elastic_metrics: ElasticWorkloadMetrics::register(&metrics.registry)
                .expect("a scenario registers the metrics"),
            events: Events::default(),
            wake: Notify::new(),
            release,
            client,
            cloud,
            settings,
            metrics,
        }
    }

    /// The time is read under the lock, so that it never goes back.
    pub fn handle_event(&self, event: Event) {
        let mut autoscaler = self.autoscaler.lock();
        autoscaler.handle_event(event, Timestamp::now());
    }

    pub fn handle_notification(&self, notification: PodAdmissionNotification) {
        self.metrics.notifications.inc_by(notification.pods);
        if let Some(controller) = notification.controller.filter(|_| self.check_leading().is_ok()) {
            self.handle_event(Event::PodsAdmitted(build_scoped_uid(Some(&notification.namespace), &controller)));
            self.wake.notify_one();
        }
    }

    /// A process that was paused may wake after its lease has passed to another.
    pub fn check_leading(&self) -> Result<(), CallError> {
        if self.term.lock().has_ended() { Err(CallError::NotLeading) } else { Ok(()) }
    }

    pub fn all<K: kube::Resource<DynamicType = ()>>(&self) -> Api<K> {
        Api::all(self.client.clone())
    }

    pub fn pods(&self, namespace: &str) -> Api<Decoded<Partial<Pod>>> {
        Api::namespaced(self.client.clone(), namespace)
    }
}
