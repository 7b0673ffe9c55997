//! Removes the zone scheduling gates that the scaler did not, so that no pod stays gated if the scaler fails.

use std::{collections::HashMap, convert::Infallible, time::Duration};

use berth_admission::is_gate_expired;
use berth_api::{labels, partial_pod::Partial};
use berth_runtime::informer::watch_valid;
use berth_scheduling::build_gate_removal_patch;
use futures::{StreamExt, stream};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client, ResourceExt,
    api::{Patch, PatchParams},
    runtime::{
        WatchStreamExt,
        watcher::{self, Event},
    },
};
use tokio::time::{Instant, MissedTickBehavior};

use crate::{metrics::WebhookMetrics, scaler_client::ScalerClient};

const CHECK_INTERVAL: Duration = Duration::from_secs(2);
const MAX_CONCURRENT_REMOVALS: usize = 8;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct GatedPodId {
    namespace: String,
    name: String,
    uid: String,
}

impl GatedPodId {
    fn from_pod(pod: &Pod) -> Self {
        Self {
            namespace: pod.namespace().unwrap_or_default(),
            name: pod.name_any(),
            uid: pod.uid().unwrap_or_default(),
        }
    }
}

/// The creation time of each pod that has a zone gate.
#[derive(Default)]
struct GatedPods(HashMap<GatedPodId, Timestamp>);

impl GatedPods {
    fn handle_event(&mut self, event: Event<Partial<Pod>>) {
        match event {
            Event::Init => self.0.clear(),
            Event::Apply(Partial(pod)) | Event::InitApply(Partial(pod)) if is_gated(&pod) => {
                if let Some(creation_time) = pod.creation_timestamp() {
                    self.0.insert(GatedPodId::from_pod(&pod), creation_time.0);
                }
            }
            Event::Apply(Partial(pod)) | Event::InitApply(Partial(pod)) | Event::Delete(Partial(pod)) => {
                self.0.remove(&GatedPodId::from_pod(&pod));
            }
            Event::InitDone => {}
        }
    }

    fn list_expired(&self, now: Timestamp, scaler_downtime: Duration) -> Vec<GatedPodId> {
        let is_expired = |creation_time: Timestamp| {
            is_gate_expired(now.duration_since(creation_time).try_into().unwrap_or_default(), scaler_downtime)
        };
        self.0.iter().filter(|(_, creation_time)| is_expired(**creation_time)).map(|(pod, _)| pod.clone()).collect()
    }
}

fn is_gated(pod: &Pod) -> bool {
    pod.spec.iter().flat_map(|spec| spec.scheduling_gates.iter().flatten()).any(|gate| gate.name == labels::ZONE_GATE)
}

pub async fn remove_expired_gates(client: Client, scaler: ScalerClient, metrics: WebhookMetrics) -> Infallible {
    let watch_config = watcher::Config::default().fields("spec.nodeName=").labels(labels::GROUP).page_size(100);
    let mut events = watch_valid::<Partial<Pod>>(Api::all(client.clone()), watch_config).default_backoff().boxed();
    let mut ticker = tokio::time::interval(CHECK_INTERVAL);
    ticker.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let (mut gated_pods, mut last_available_time) = (GatedPods::default(), Instant::now());
    loop {
        tokio::select! {
            Some(event) = events.next() => match event {
                Ok(event) => gated_pods.handle_event(event),
                Err(error) => tracing::warn!(%error, "cannot watch for gated pods"),
            },
            _ = ticker.tick() => {
                if scaler.borrow_state().status.can_launch {
                    last_available_time = Instant::now();
                }
                let expired_pods = gated_pods.list_expired(Timestamp::now(), last_available_time.elapsed());
                let removals = stream::iter(expired_pods).map(|pod| remove_gate(&client, pod));
                let mut results = removals.buffer_unordered(MAX_CONCURRENT_REMOVALS);
                while let Some(result) = results.next().await {
                    if let Some(pod) = result {
                        gated_pods.0.remove(&pod);
                        metrics.gates_removed.inc();
                    }
                }
            }
        }
    }
}

/// Returns `pod` if its gate was removed.
async fn remove_gate(client: &Client, pod: GatedPodId) -> Option<GatedPodId> {
    let GatedPodId { namespace, name, uid } = &pod;
    let pods = Api::<Partial<Pod>>::namespaced(client.clone(), namespace);
    if let Err(error) =
        pods.patch(name, &PatchParams::default(), &Patch::Strategic(build_gate_removal_patch(uid))).await
    {
        tracing::warn!(namespace, name, %error, "cannot remove an expired zone gate");
        return None;
    }
    tracing::info!(namespace, name, "removed an expired zone gate");
    Some(pod)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn build_pod(name: &str, gate: &str) -> Partial<Pod> {
        let metadata = json!({"namespace": "shop", "name": name, "creationTimestamp": "1970-01-01T00:00:00Z"});
        serde_json::from_value(json!({"metadata": metadata, "spec": {"schedulingGates": [{"name": gate}]}})).unwrap()
    }

    #[test]
    fn a_zone_gate_expires_after_the_timeout_or_the_scaler_grace_period() {
        let mut gated_pods = GatedPods::default();
        for name in ["gated", "released", "deleted"] {
            gated_pods.handle_event(Event::InitApply(build_pod(name, labels::ZONE_GATE)));
        }
        gated_pods.handle_event(Event::Apply(build_pod("released", "example.com/queue")));
        gated_pods.handle_event(Event::Delete(build_pod("deleted", labels::ZONE_GATE)));

        let list_expired = |age_seconds, scaler_downtime| {
            gated_pods.list_expired(Timestamp::from_second(age_seconds).unwrap(), Duration::from_secs(scaler_downtime))
        };
        let expected = [GatedPodId::from_pod(&build_pod("gated", "").0)];
        assert_eq!(list_expired(599, 20), []);
        assert_eq!(list_expired(601, 0), expected);
        assert_eq!(list_expired(40, 31), expected);
    }
}
