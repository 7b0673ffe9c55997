//! A node, and the API server's operations on it.

use std::{collections::BTreeSet, rc::Rc, time::Duration};

use berth_api::{node::Labels, resources::Resources};
use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;
use kube::ResourceExt;
use tracing::debug;

use super::{
    Cluster, Timer,
    cloud::InstanceId,
    object_store::{ApiResult, build_not_found, to_api_time},
    pod::PodId,
};

const CONTROLLER_DELAY: Duration = Duration::from_millis(20);

/// An index into [`Cluster::nodes`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NodeId(pub usize);

/// One version of a Node object.
#[derive(Clone)]
pub struct NodeView {
    pub object: Rc<core::Node>,
    pub allocatable: Resources,
}

impl NodeView {
    pub fn labels(&self) -> &Labels {
        self.object.labels()
    }

    pub fn taints(&self) -> &[core::Taint] {
        self.object.spec.as_ref().and_then(|spec| spec.taints.as_deref()).unwrap_or_default()
    }

    pub fn has_berth_taint(&self) -> bool {
        self.taints().iter().any(|taint| taint.key.starts_with("berth.dev/"))
    }

    pub fn is_cordoned(&self) -> bool {
        self.object.spec.as_ref().is_some_and(|spec| spec.unschedulable == Some(true))
    }

    /// The status of its Ready condition.
    pub fn get_readiness(&self) -> Option<&str> {
        Some(&self.object.status.as_ref()?.conditions.as_ref()?.first()?.status)
    }
}

pub struct Node {
    pub name: String,
    /// `None` for a node that berth does not manage.
    pub instance: Option<InstanceId>,
    /// `None` once it has been deleted.
    pub current: Option<NodeView>,
    /// What kube-scheduler has last seen.
    pub cached: Option<NodeView>,
    pub pods: BTreeSet<PodId>,
    pub requested: Resources,
    /// When its kubelet reports it as Ready. `None` if it never does.
    pub ready_time: Option<Timestamp>,
    /// Since when its kubelet has not responded.
    pub failure_time: Option<Timestamp>,
    /// Whether its removal would be involuntary: a user or the cloud has asked for it, or the node has failed.
    pub is_condemned: bool,
}

impl Cluster {
    pub fn add_node(
        &mut self,
        object: core::Node,
        instance: Option<InstanceId>,
        ready_time: Option<Timestamp>,
    ) -> NodeId {
        let (id, name) = (NodeId(self.nodes.len()), object.name_any());
        self.node_ids.insert(name.clone(), id);
        self.nodes.push(Node {
            name,
            instance,
            current: None,
            cached: None,
            pods: BTreeSet::new(),
            requested: Resources::default(),
            ready_time,
            failure_time: None,
            is_condemned: ready_time.is_none(),
        });
        self.write_node(id, object);
        id
    }

    pub fn find_node(&self, name: &str) -> ApiResult<(NodeId, Rc<core::Node>)> {
        let find = |id: &NodeId| Some((*id, self.nodes[id.0].current.as_ref()?.object.clone()));
        self.node_ids.get(name).and_then(find).ok_or_else(|| build_not_found(name))
    }

    /// The nodes that exist, in order of their names.
    pub fn list_nodes(&self) -> impl Iterator<Item = (NodeId, &Node, &NodeView)> {
        self.node_ids.values().filter_map(|id| Some((*id, &self.nodes[id.0], self.nodes[id.0].current.as_ref()?)))
    }

    /// Stores `object`, or removes the Node if it has been deleted and has no finalizer left.
    pub fn write_node(&mut self, id: NodeId, object: core::Node) -> Rc<core::Node> {
        let is_finalized = object.metadata.deletion_timestamp.is_some() && object.finalizers().is_empty();
        let (object, node) = (self.store.write(object, self.now), &mut self.nodes[id.0]);
        let allocatable = object.status.as_ref().and_then(|status| status.allocatable.as_ref());
        let view = NodeView { allocatable: Resources::parse(allocatable).unwrap_or_default(), object: object.clone() };
        debug!(
            time = %self.now, node.name, is_finalized, ready = view.get_readiness(), cordoned = view.is_cordoned(),
            taints = ?Vec::from_iter(view.taints().iter().map(|taint| (&taint.key, &taint.value))), "node written"
        );
        node.current = (!is_finalized).then_some(view);
        if is_finalized {
            self.store.remove::<core::Node>(&node.name);
            self.node_ids.remove(&node.name);
        } else {
            self.enqueue_daemon_sets();
        }
        self.start_timer(CONTROLLER_DELAY, Timer::NodeLifecycle(id));
        self.notify_scheduler(id);
        object
    }

    /// Writes the node if `change` alters it. Returns the stored object, unless the node did not exist.
    pub fn update_node(&mut self, id: NodeId, change: impl FnOnce(&mut core::Node)) -> Option<Rc<core::Node>> {
        let current = self.nodes[id.0].current.as_ref()?.object.clone();
        let mut object = core::Node::clone(&current);
        change(&mut object);
        Some(if object == *current { current } else { self.write_node(id, object) })
    }

    pub fn delete_node(&mut self, id: NodeId) {
        let now = to_api_time(self.now);
        self.update_node(id, |node| _ = node.metadata.deletion_timestamp.get_or_insert(now));
    }
}
