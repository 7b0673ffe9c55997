//! The scaler's watches. Each kind arrives in order, but with a delay of its own, so kinds overtake each other.

use std::{collections::BTreeMap, time::Duration};

use berth_api::partial_pod::Partial;
use berth_autoscaler::{
    Event, add_duration,
    state::{KindVisitor, ResourceEvent, WatchEvent, Watched, visit_kinds},
};
use itertools::Itertools;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Pod;
use kube::Resource;

use super::{Scaler, Step};
use crate::model::{Cluster, Kind, WatchedKind};

pub struct Informers(BTreeMap<Kind, Informer>);

struct Informer {
    list_events: fn(&Cluster) -> Vec<ResourceEvent>,
    build_disconnection: fn() -> ResourceEvent,
    is_connected: bool,
    /// No later event arrives before this time.
    next_arrival_time: Timestamp,
}

impl Default for Informers {
    fn default() -> Self {
        let mut informers = Self(BTreeMap::new());
        visit_kinds(&mut informers);
        informers
    }
}

impl KindVisitor for Informers {
    fn visit<K: Watched + Clone + 'static>(&mut self)
    where
        ResourceEvent: From<WatchEvent<K>>,
    {
        let informer = Informer {
            list_events: list_events::<K>,
            build_disconnection: || WatchEvent::<K>::Disconnected.into(),
            is_connected: false,
            next_arrival_time: Timestamp::UNIX_EPOCH,
        };
        self.0.insert(K::get_kind(), informer);
    }
}

fn list_events<K: WatchedKind>(cluster: &Cluster) -> Vec<ResourceEvent> {
    let mut events = vec![K::build_event(WatchEvent::ListStarted)];
    if K::kind(&()) == Pod::kind(&()) {
        let pods = cluster.pods.iter().sorted_by_key(|pod| &pod.key);
        events.extend(pods.map(|pod| WatchEvent::<Partial<Pod>>::Applied(cluster.render_pod(pod)).into()));
    }
    events.extend(cluster.store.list::<K>().map(|object| K::build_event(WatchEvent::Applied(object.clone().into()))));
    events.push(K::build_event(WatchEvent::ListFinished));
    events
}

impl Scaler {
    pub fn list_kinds(&self) -> Vec<Kind> {
        self.process.iter().flat_map(|process| process.informers.0.keys().cloned()).collect()
    }

    fn get_informer(&mut self, kind: &Kind) -> Option<&mut Informer> {
        self.process.as_mut()?.informers.0.get_mut(kind)
    }

    pub(super) fn start_informers(&mut self, cluster: &Cluster) {
        for kind in self.list_kinds() {
            let time = self.get_arrival_time(cluster);
            self.push_step(time, Step::List(kind));
        }
    }

    pub(super) fn list_kind(&mut self, kind: Kind, cluster: &Cluster) {
        if cluster.now < cluster.api_outage_end {
            let backoff = Duration::from_millis(self.rng.u64(..10_000));
            return self.push_step(add_duration(cluster.api_outage_end, backoff), Step::List(kind));
        }
        let Some(informer) = self.get_informer(&kind) else { return };
        informer.is_connected = true;
        (informer.list_events)(cluster).into_iter().for_each(|event| self.send_watch_event(&kind, event, cluster));
    }

    pub(super) fn forward_watch_events(&mut self, cluster: &mut Cluster) {
        for (kind, event) in std::mem::take(&mut cluster.store.events) {
            self.send_watch_event(&kind, event, cluster);
        }
    }

    fn send_watch_event(&mut self, kind: &Kind, event: ResourceEvent, cluster: &Cluster) {
        let time = self.get_arrival_time(cluster);
        if let Some(informer) = self.get_informer(kind).filter(|informer| informer.is_connected) {
            informer.next_arrival_time = informer.next_arrival_time.max(time);
            let time = informer.next_arrival_time;
            self.push_step(time, Step::Deliver(Event::Resource(event)));
        }
    }

    /// The watch delivers nothing until `end_time`, and reports no error.
    pub fn stall_watch(&mut self, kind: &Kind, end_time: Timestamp) {
        if let Some(informer) = self.get_informer(kind) {
            informer.next_arrival_time = informer.next_arrival_time.max(end_time);
        }
    }

    /// The watch fails, and the kind is listed again at `end_time`.
    pub fn break_watch(&mut self, kind: &Kind, end_time: Timestamp, cluster: &Cluster) {
        let Some(informer) = self.get_informer(kind).filter(|informer| informer.is_connected) else { return };
        let event = (informer.build_disconnection)();
        self.send_watch_event(kind, event, cluster);
        self.get_informer(kind).into_iter().for_each(|informer| informer.is_connected = false);
        self.push_step(end_time, Step::List(kind.clone()));
    }
}
