//! Fences a node before its termination: no new pod can be bound to it, even one that tolerates its taint or names it,
//! or by a kube-scheduler that has not seen the taint.
//!
//! The chart's ValidatingAdmissionPolicy denies pods and bindings for each node that a ConfigMap names. An entry
//! outlives its Node, since a kube-scheduler with a stale cache binds pods even to nodes that are gone.

use std::collections::BTreeMap;

use jiff::Timestamp;
use kube::ResourceExt;

use crate::{
    Map, Now,
    action::{Action, ActionKey, ActionOutput, ClosedNodes},
    context::Context,
    state::{ClusterState, Key, StateNode},
    timeouts::{NODE_FENCE_TIMEOUT, SCHEDULER_RECOVERY_TIMEOUT},
};

#[derive(Default)]
pub struct NodeFences {
    /// By node name, the UID of the node to fence and the time of the last request.
    requests: Map<Key, (String, Timestamp)>,
    /// `None` until the ConfigMap has been read.
    stored: Option<ClosedNodes>,
}

impl NodeFences {
    pub fn request_fence(&mut self, node: &StateNode, now: &Now) {
        self.requests.insert(node.name.clone(), (node.object.uid().unwrap_or_default(), now.time()));
    }

    /// The merge patch of the ConfigMap's data, or `None` if no write is needed. `is_busy` tells whether a node is being
    /// terminated. The entries of nodes that are long gone cause no write of their own.
    pub fn build_patch(
        &mut self,
        stored: &ClosedNodes,
        state: &ClusterState,
        is_busy: impl Fn(&Key) -> bool,
        now: &Now,
    ) -> Option<BTreeMap<String, Option<String>>> {
        let is_needed = |name: &Key, uid: &str, requested: Timestamp| match state.nodes.get(name) {
            Some(node) => {
                let is_terminating =
                    node.get_disruption_reason().is_some() && node.object.metadata.uid.as_deref() == Some(uid);
                is_terminating && (is_busy(name) || !now.has_elapsed(requested, NODE_FENCE_TIMEOUT))
            }
            None => !now.has_elapsed(requested.max(state.listed_at), SCHEDULER_RECOVERY_TIMEOUT * 2),
        };
        for (name, (_, requested)) in &mut self.requests {
            *requested = if is_busy(name) { now.time() } else { *requested };
        }
        self.requests.retain(|name, (uid, requested)| is_needed(name, uid, *requested));
        let added = self.requests.iter().filter(|(name, (uid, _))| stored.get(&***name) != Some(uid));
        let mut patch: BTreeMap<_, _> = added.map(|(name, (uid, _))| (name.to_string(), Some(uid.clone()))).collect();
        // An entry without a request may be a previous leader's.
        let obsolete = stored.iter().filter(|(name, uid)| {
            !self.requests.contains_key(name.as_str()) && !is_needed(&name.as_str().into(), uid, state.start_time)
        });
        patch.extend(obsolete.map(|(name, _)| (name.clone(), None)));
        patch.iter().any(|(name, uid)| uid.is_some() || state.nodes.get(name).is_some()).then_some(patch)
    }

    /// Starts the write that brings the ConfigMap up to date.
    pub fn write_changes(&mut self, state: &ClusterState, context: &mut Context, now: &Now) {
        context.start(ActionKey::ClosedNodes, |context| {
            let Some(mut stored) = self.stored.take() else { return Some(Action::UpdateClosedNodes(None)) };
            let patch = self.build_patch(&stored, state, |node| context.is_busy(&ActionKey::Node(node.clone())), now);
            // While a fence is being removed, `is_stored` must return false.
            stored.retain(|name, _| !patch.as_ref().is_some_and(|patch| patch.contains_key(name)));
            self.stored = Some(stored);
            Some(Action::UpdateClosedNodes(Some(patch?)))
        });
    }

    pub fn is_stored(&self, node: &StateNode) -> bool {
        self.stored.as_ref().is_some_and(|stored| stored.get(&*node.name) == node.object.metadata.uid.as_ref())
    }

    /// Without a ConfigMap, the nodes that `patch` adds count as stored, so that removals go on.
    pub fn record_stored_entries(&mut self, patch: Option<BTreeMap<String, Option<String>>>, output: ActionOutput) {
        if let ActionOutput::ClosedNodes(entries) = output {
            self.stored = Some(entries);
        } else {
            let added = patch.into_iter().flatten().filter_map(|(name, uid)| Some((name, uid?)));
            self.stored.get_or_insert_default().extend(added);
        }
    }

    /// A write that has failed may have taken effect.
    pub fn forget_stored_entries(&mut self) {
        self.stored = None;
    }
}
