//! The leader's reconcile loop. Each cycle groups the hub's objects, schedules each group onto member clusters, and
//! enqueues the outstanding writes.

mod clusters;
mod cycle;
mod debounce;
mod deletion;
mod delivery;
mod overrides;
mod policies;
mod propagation;
mod schedule_group_events;
mod schedule_groups;
mod scheduling;
mod status;
mod token_rotation;

use std::{sync::Arc, time::Duration};

use itertools::{Itertools, izip};
use jiff::Timestamp;
use rustc_hash::FxHashSet;
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until},
};

use self::{
    clusters::{is_initial_sync_pending, reconcile_clusters},
    cycle::ReconcileCycle,
    debounce::GroupDebouncer,
    policies::{CompiledRules, reconcile_policies},
    schedule_groups::ScheduleGroupStore,
};
use crate::{
    client::NAMESPACE,
    context::ControllerContext,
    discovery::ResourceKinds,
    model::{ObjectKey, build_groups},
    scheduler::{DividedWorkloads, WaitingGroupCache},
    state::{ControllerState, UpdateReceiver},
    write_queue::WriteQueue,
};

/// The maximum interval between cycles, which bounds how late a deadline is detected.
const RESYNC_INTERVAL: Duration = Duration::from_secs(1);
/// After a cycle longer than this, the loop sleeps for as long as the cycle took, up to [`MAX_THROTTLE_DELAY`].
const THROTTLE_THRESHOLD: Duration = Duration::from_millis(2);
const MAX_THROTTLE_DELAY: Duration = Duration::from_millis(500);

struct Reconciler {
    context: Arc<ControllerContext>,
    state: ControllerState,
    queue: WriteQueue,
    /// The placement and status of each group. Loaded from the hub's ScheduleGroups by the first cycle.
    schedule_groups: Option<ScheduleGroupStore>,
    debouncer: GroupDebouncer,
    rules: CompiledRules,
    waiting_groups: WaitingGroupCache,
}

pub async fn run_reconcile_loop(
    context: Arc<ControllerContext>,
    propagated_kinds: ResourceKinds,
    mut updates: UpdateReceiver,
) {
    let start_time = Instant::now();
    let mut reconciler = Reconciler {
        state: ControllerState { propagated_kinds: watch::Sender::new(propagated_kinds), ..Default::default() },
        queue: WriteQueue::new(context.clone()),
        schedule_groups: None,
        debouncer: GroupDebouncer::new(context.options.settle_time),
        rules: CompiledRules::default(),
        waiting_groups: WaitingGroupCache::default(),
        context,
    };
    loop {
        // In this order, a task's state updates are applied no later than its completion.
        reconciler.queue.collect_completed();
        while let Ok(update) = updates.try_recv() {
            update(&mut reconciler.state);
        }
        let cycle_start = Instant::now();
        if reconciler.state.has_synced(start_time.elapsed()) {
            tokio::task::block_in_place(|| reconciler.reconcile());
            reconciler.context.metrics.reconcile_duration.observe(cycle_start.elapsed().as_secs_f64());
        }
        // `prune_unrequested` also returns the time of the queue's next retry.
        let deadlines = reconciler.debouncer.list_deadlines().chain(reconciler.queue.prune_unrequested());
        let next_cycle = deadlines.filter(|time| *time > cycle_start).fold(cycle_start + RESYNC_INTERVAL, Instant::min);
        if cycle_start.elapsed() > THROTTLE_THRESHOLD {
            sleep(cycle_start.elapsed().min(MAX_THROTTLE_DELAY)).await;
        }
        tokio::select! {
            Some(update) = updates.recv() => update(&mut reconciler.state),
            () = reconciler.queue.wait_for_completion() => {}
            () = sleep_until(next_cycle) => {}
        }
    }
}

impl Reconciler {
    fn reconcile(&mut self) {
        let Self { context, state, queue, schedule_groups, debouncer, rules, waiting_groups } = self;
        rules.reconcile(state, queue, context.options.opts_in_pods);
        let members = reconcile_clusters(context, state, queue);
        let are_members_synced = !state.members.values().any(is_initial_sync_pending);
        let (state, now) = (&*state, Timestamp::now());
        let store = schedule_groups.get_or_insert_with(|| ScheduleGroupStore::load(state));
        let policies = reconcile_policies(state, queue, now);

        let objects = state.objects.values().flat_map(|store| store.items.values());
        let objects = objects.filter(|object| !is_in_system_namespace(&object.key)).collect_vec();
        let groups = {
            let namespaces = state.list_core_objects("Namespace");
            let labels_by_namespace = namespaces.map(|namespace| (&*namespace.key.name, namespace.labels())).collect();
            let previous_policies = store.index_policies_by_object();
            build_groups(&objects, &policies, &labels_by_namespace, |key| previous_policies.get(key).copied())
        };
        let grouped_objects = groups.iter().flat_map(|group| &group.objects);
        let mut cycle = ReconcileCycle::new(context, state, queue, &objects, &groups, now);
        cycle.register_propagated_kinds(grouped_objects.clone());

        // A new group waits for the rest of its `kubectl apply`, and for the initial sync of every member.
        let is_new = |id: &str| store.get(id).is_none();
        debouncer.observe_groups(groups.iter().filter(|group| is_new(&group.id)));
        let schedulable_groups = (groups.iter())
            .filter(|group| !is_new(&group.id) || are_members_synced && debouncer.is_settled(group))
            .collect_vec();
        let mut results = cycle.schedule_groups(&schedulable_groups, store, &members, waiting_groups);
        for (group, result) in schedulable_groups.iter().zip(&mut results) {
            cycle.confirm_deliveries(group, &mut result.placement);
        }
        let mut divided = DividedWorkloads::default();
        schedulable_groups.iter().zip(&results).for_each(|(group, result)| divided.insert(group, &result.placement));
        let mut propagations = Vec::new();
        for (group, result) in schedulable_groups.iter().zip(&results) {
            let is_persisted = store.is_persisted(state, &group.id, &result.placement);
            let mut propagation = cycle.propagate_group(group, result, &divided, is_persisted);
            cycle.add_unreachable_clusters(&mut propagation, store.get(&group.id), &result.placement);
            propagations.push(propagation);
        }
        for (group, result, propagation) in izip!(schedulable_groups, results, propagations) {
            store.update_group(&cycle, group, result, propagation);
        }

        let grouped_keys: FxHashSet<_> = grouped_objects.map(|object| &object.key).collect();
        for object in objects.iter().filter(|object| !grouped_keys.contains(&object.key)) {
            cycle.reconcile_unmatched(object);
        }
        cycle.reconcile_deletions();
        store.sync_to_hub(&mut cycle, &groups, &policies);
        if are_members_synced {
            context.readiness.record_cycle();
        }
    }
}

/// Whether `key` is berth's namespace on the hub, or an object in it.
fn is_in_system_namespace(key: &ObjectKey) -> bool {
    key.namespace.as_deref() == Some(NAMESPACE) || key.kind.as_tuple() == ("", "Namespace") && &*key.name == NAMESPACE
}
