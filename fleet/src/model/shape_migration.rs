//! Migrates the shapes that version 0.1.0 stored.

use std::borrow::Cow;

use berth_api::fleet::{GroupPlacement, ScheduleGroup};

use super::{group::ObjectGroup, shape::is_legacy_shape};

/// Replaces each legacy shape in `placement` by that of the current template, so that `group` is not rescheduled.
pub fn migrate_shapes<'a>(placement: &'a GroupPlacement, group: &ObjectGroup) -> Cow<'a, GroupPlacement> {
    let mut migrated = Cow::Borrowed(placement);
    for (index, target) in placement.targets.iter().enumerate() {
        for (id, _) in target.workloads.iter().filter(|(_, assignment)| is_legacy_shape(&assignment.shape)) {
            if let Some(workload) = group.workloads.iter().find(|workload| workload.id == *id)
                && let Some(assignment) = migrated.to_mut().targets[index].workloads.get_mut(id)
            {
                assignment.shape.clone_from(&workload.template.shape);
            }
        }
    }
    migrated
}

/// Clears the legacy shapes of a group that did not fit on its cluster: they may belong to a previous template.
pub fn clear_outgrown_shapes(schedule_group: &mut ScheduleGroup) {
    let mut reasons = schedule_group.conditions.iter().map(|condition| condition.reason.as_str());
    let is_outgrown = reasons.any(|reason| matches!(reason, "Outgrown" | "Reserved" | "HasVolumes"));
    if is_outgrown && let [target] = &mut schedule_group.placement.targets[..] {
        for assignment in target.workloads.values_mut().filter(|assignment| is_legacy_shape(&assignment.shape)) {
            assignment.shape.clear();
        }
    }
}
