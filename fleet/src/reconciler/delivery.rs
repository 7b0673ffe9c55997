//! Tracks which clusters may have received a group, so that an outage neither strands nor duplicates it.

use berth_api::fleet::{GroupPlacement, ScheduleGroup};
use futures::FutureExt;
use jiff::{SignedDuration, Timestamp};

use super::{cycle::ReconcileCycle, propagation::PropagationStatus};
use crate::{
    model::{ObjectGroup, compute_digest},
    state::MemberCache,
    write_queue::WorkKey,
};

/// A member that answered within this time counts as responsive.
const MAX_RESPONSE_AGE: SignedDuration = SignedDuration::from_secs(1);

impl ReconcileCycle<'_> {
    /// Clears `undelivered` on each target that has a copy. A write whose reply is lost may still take effect, so for a
    /// group that must not run twice the flag is cleared before the first write, once the member is seen to respond.
    pub fn confirm_deliveries(&mut self, group: &ObjectGroup, placement: &mut GroupPlacement) {
        for target in placement.targets.iter_mut().filter(|target| target.undelivered) {
            let Some(member) = self.state.members.get(&target.cluster) else { continue };
            let mut objects = group.objects.iter().filter(|object| !object.key.kind.is_namespace_or_crd());
            target.undelivered = objects.all(|object| member.get_copy(&object.key).is_none());
            if target.undelivered && !group.is_stateless() {
                target.undelivered = !self.check_responsiveness(&target.cluster, member);
            }
        }
    }

    /// Whether `member` has just answered a probe. If not, enqueues one.
    fn check_responsiveness(&mut self, cluster: &str, member: &MemberCache) -> bool {
        let Some(client) = member.get_client() else { return false };
        if member.last_response_time.is_some_and(|time| self.now.duration_since(time) < MAX_RESPONSE_AGE) {
            return true;
        }
        self.queue.enqueue(WorkKey::Probe(cluster.to_owned()), compute_digest(member.last_response_time), |context| {
            let (cluster, client) = (cluster.to_owned(), client.clone());
            async move {
                client.apiserver_version().await?;
                context.send_member_update(&cluster, |member| member.last_response_time = Some(Timestamp::now()));
                Ok(())
            }
            .boxed()
        });
        false
    }

    /// Adds to the stale clusters of `status` those of `previous` whose copies cannot be listed now.
    pub fn add_unreachable_clusters(
        &self,
        status: &mut PropagationStatus,
        previous: Option<&ScheduleGroup>,
        placement: &GroupPlacement,
    ) {
        let Some(previous) = previous else { return };
        for cluster in previous.placement.targets.iter().map(|target| &target.cluster).chain(&previous.leaving) {
            let is_unknown = self.state.members.get(cluster).is_some_and(|member| member.get_client().is_none());
            if is_unknown && placement.find_target(cluster).is_none() && !status.stale_clusters.contains(cluster) {
                status.stale_clusters.push(cluster.clone());
                status.stale_clusters.sort();
            }
        }
    }

    /// Whether a relocation from `stale_clusters` is under way, rather than waiting only for an outage to end.
    pub fn is_relocating(&self, stale_clusters: &[String]) -> bool {
        stale_clusters.iter().any(|cluster| !self.is_in_outage(cluster))
    }

    pub fn is_in_outage(&self, cluster: &str) -> bool {
        self.state.members.get(cluster).is_some_and(MemberCache::is_in_outage)
    }
}
