//! What a member's API server would do to a group's pods during one scheduling cycle: apply its LimitRanges, and
//! enforce its ResourceQuotas.

use std::borrow::Cow;

use itertools::Itertools;
use rustc_hash::FxHashMap;

use super::{
    index::GroupIndex, limit_range::apply_limit_ranges, member_snapshot::MemberCapacity, quota::QuotaUsage,
    request::PlacementRequest, result::FilterReason,
};

pub struct AdmittedRequest<'r, 'a> {
    pub request: Cow<'r, PlacementRequest<'a>>,
    pub quota_usage: QuotaUsage,
}

pub struct MemberAdmission<'a> {
    capacity: &'a MemberCapacity,
    /// What the pods that are reserved, but not yet created, will count against the quotas.
    reserved_by_group: FxHashMap<GroupIndex, QuotaUsage>,
    total_reserved: QuotaUsage,
}

impl<'a> MemberAdmission<'a> {
    pub fn new(capacity: &'a MemberCapacity) -> Self {
        Self { capacity, reserved_by_group: FxHashMap::default(), total_reserved: QuotaUsage::new() }
    }

    /// Returns `request` with the member's defaults. The group's own reservation does not count against it.
    pub fn admit_request<'r, 'g>(
        &self,
        request: &'r PlacementRequest<'g>,
    ) -> Result<AdmittedRequest<'r, 'g>, FilterReason> {
        let admitted = self.apply_defaults(request)?;
        if !admitted.quota_usage.is_empty() {
            let own = self.reserved_by_group.get(&request.group);
            let get_amount =
                |usage: Option<&QuotaUsage>, index| usage.and_then(|it| it.get(&index).copied()).unwrap_or_default();
            let get_reserved = |index| get_amount(Some(&self.total_reserved), index) - get_amount(own, index);
            self.capacity.quotas.check_usage(&admitted.quota_usage, get_reserved)?;
        }
        Ok(admitted)
    }

    /// Like [`Self::admit_request`], but the request may exceed the quotas.
    pub fn apply_defaults<'r, 'g>(
        &self,
        request: &'r PlacementRequest<'g>,
    ) -> Result<AdmittedRequest<'r, 'g>, FilterReason> {
        let MemberCapacity { defaults, quotas, pods_by_workload, .. } = self.capacity;
        let mut admitted = AdmittedRequest { request: Cow::Borrowed(request), quota_usage: QuotaUsage::new() };
        if !defaults.limit_ranges.is_empty() {
            let replicas =
                request.replicas.iter().map(|it| apply_limit_ranges(defaults, &it.pod).map(|pod| it.with_pod(pod)));
            admitted.request = Cow::Owned(PlacementRequest::new(request.group, replicas.try_collect()?));
        }
        for replicas in admitted.request.replicas.iter().filter(|_| !quotas.is_empty()) {
            quotas.add_usage(&mut admitted.quota_usage, replicas, pods_by_workload.get(&replicas.workload.id))?;
        }
        Ok(admitted)
    }

    /// Replaces what `group` has reserved of the quotas by `usage`.
    pub fn reserve_quota(&mut self, group: GroupIndex, usage: QuotaUsage) {
        for (index, amount) in self.reserved_by_group.remove(&group).into_iter().flatten() {
            self.total_reserved.entry(index).and_modify(|total| *total = *total - amount);
        }
        for (&index, &amount) in &usage {
            self.total_reserved.entry(index).and_modify(|total| *total = *total + amount).or_insert(amount);
        }
        if !usage.is_empty() {
            self.reserved_by_group.insert(group, usage);
        }
    }
}
