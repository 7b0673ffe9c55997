//! One tier of an ElasticWorkload, and the write that brings its Deployment to the desired state.

use std::sync::Arc;

use crate::{deployment::PartialDeployment, observed_state::ObservedState, replica_distribution::TierState};

pub struct Tier {
    /// The name of the Deployment.
    pub name: String,
    /// `None` until the Deployment is created.
    pub current: Option<Arc<PartialDeployment>>,
    pub role: TierRole,
    pub state: TierState,
}

pub enum TierRole {
    Source,
    Unit {
        name: String,
        /// The desired clone, apart from `spec.replicas`.
        desired: Box<PartialDeployment>,
    },
    /// A clone whose unit was removed, or whose workload is being deleted.
    Obsolete,
}

/// The variant's name is the `kind` label of `berth_elastic_writes_total`.
#[derive(Debug, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum DeploymentWrite {
    Create(Box<PartialDeployment>),
    Update { current: Arc<PartialDeployment>, desired: Box<PartialDeployment> },
    Scale { current: Arc<PartialDeployment>, replicas: u32 },
    Delete(Arc<PartialDeployment>),
}

impl DeploymentWrite {
    pub fn is_scale_out(&self) -> bool {
        matches!(self, Self::Scale { current, replicas } if *replicas > current.spec.replicas)
    }
}

impl Tier {
    pub fn new(observed: &ObservedState, name: String, role: TierRole) -> Self {
        let current = observed.find_deployment(&name).cloned();
        let state = current.as_deref().map_or_else(TierState::default, |current| get_tier_state(observed, current));
        Self { name, current, role, state }
    }

    pub fn is_serving(&self) -> bool {
        self.state.count_serving() > 0
    }

    pub fn is_rolled_out(&self) -> bool {
        self.get_if_updated().is_some_and(PartialDeployment::is_rolled_out)
    }

    /// Whether this tier has an available pod of the source's current template, which verifies that template.
    pub fn has_available_updated_pod(&self) -> bool {
        self.get_if_updated().is_some_and(PartialDeployment::has_available_updated_pod)
    }

    /// Returns the Deployment if it exists and has the source's current template.
    pub fn get_if_updated(&self) -> Option<&PartialDeployment> {
        self.current.as_deref().filter(|current| match &self.role {
            TierRole::Unit { desired, .. } => current.spec.template == desired.spec.template,
            TierRole::Source | TierRole::Obsolete => true,
        })
    }

    /// Returns the write that sets this tier to `replicas` and to its desired spec. An update that would change the
    /// pod template is deferred unless `may_change_template`.
    pub fn build_write(&self, replicas: u32, may_change_template: bool) -> Option<DeploymentWrite> {
        let with_replicas = |desired: &PartialDeployment| {
            let mut desired = Box::new(desired.clone());
            desired.spec.replicas = replicas;
            desired
        };
        let Some(current) = self.current.clone() else {
            let TierRole::Unit { desired, .. } = &self.role else { return None };
            return Some(DeploymentWrite::Create(with_replicas(desired)));
        };
        let may_update = may_change_template || self.get_if_updated().is_some();
        match &self.role {
            _ if current.is_terminating() => None,
            TierRole::Obsolete if replicas == 0 => Some(DeploymentWrite::Delete(current)),
            // The selector is immutable. It differs if the source was recreated with another selector.
            TierRole::Unit { desired, .. } if current.spec.selector != desired.spec.selector => {
                Some(DeploymentWrite::Delete(current))
            }
            TierRole::Unit { desired, .. } if may_update && !current.matches_desired(desired) => {
                Some(DeploymentWrite::Update { current, desired: with_replicas(desired) })
            }
            _ => (current.spec.replicas != replicas).then_some(DeploymentWrite::Scale { current, replicas }),
        }
    }
}

fn get_tier_state(observed: &ObservedState, deployment: &PartialDeployment) -> TierState {
    let state = match &observed.replica_sets {
        Some(replica_sets) => replica_sets.get_tier_state(deployment),
        None => deployment.get_tier_state(),
    };
    let unit_name = deployment.get_unit_name().map(str::to_owned);
    TierState { unschedulable_count: observed.unschedulable_counts.get(&unit_name).copied().unwrap_or(0), ..state }
}
