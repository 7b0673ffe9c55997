//! The settings and steps that complete a move from Karpenter.

use berth_config::Limits;
use itertools::Itertools;

use super::conversion::Import;

pub fn format_instructions(import: &Import) -> String {
    let get_variable = |name: &str| import.controller_environment.get(name).filter(|value| !value.is_empty());
    let subnet_terms = import.classes.values().flat_map(|class| &class.spec.subnet_selector_terms);
    let discovered_name = subnet_terms.filter_map(|term| term.tags.get("karpenter.sh/discovery")).next();
    let cluster_name = get_variable("CLUSTER_NAME").or(discovered_name).map_or("CLUSTER_NAME", String::as_str);
    let reserved_enis =
        get_variable("RESERVED_ENIS").and_then(|count| count.parse::<u32>().ok()).filter(|count| *count > 0);
    let reserved_enis = reserved_enis.map(|count| format!("\n       reservedEnis: {count}")).unwrap_or_default();
    let hourly_cost = Limits::DEFAULT_HOURLY_COST;

    let roles = import.classes.values().filter_map(|class| match (&class.spec.role, &class.spec.instance_profile) {
        (Some(role), _) => Some(role.clone()),
        (_, profile) => Some(format!("the role of the instance profile {}", profile.as_ref()?)),
    });
    let roles = Some(roles.unique().join(", ")).filter(|roles| !roles.is_empty());
    let roles = roles.unwrap_or_else(|| "the node roles of the classes".into());
    let referenced = import.pools.values().filter_map(|pool| pool.spec.template.spec.node_class_ref.as_ref());
    let missing = referenced.map(|class| &class.name).filter(|name| !import.classes.contains_key(*name)).unique();
    let warnings = missing.map(|name| {
        format!("warning: the input lacks the EC2NodeClass {name:?}; its pools are not ready without it\n")
    });

    let pause_commands = import.pools.iter().map(|(name, pool)| {
        let patch = if pool.spec.replicas.is_some() { r#"{"limits":{"nodes":0}}"# } else { r#"{"limits":{"cpu":0}}"# };
        format!("     kubectl patch nodepool.karpenter.sh {name} --type merge -p '{{\"spec\":{patch}}}'\n")
    });
    format!(
        "{}To complete the move (docs/karpenter.md):

1. Set the parameter ClassRoleArns of berth's CloudFormation stack to the ARNs of: {roles}
2. Give berth these settings:
     allPods: true # or also list `namespaces`, to move them one at a time
     limits:
       hourlyCost: {hourly_cost} # in dollars; it caps all pools together, so raise it above what they cost
     aws:
       clusterName: {cluster_name:?}
       interruptionQueue: {:?} # the stack's own; never share Karpenter's{reserved_enis}
3. Apply the printed objects. From then on, berth launches the nodes for new pods that fit its pools.
4. Stop Karpenter's launches, one pool at a time:
{}5. Move the running pods with a rollout, or drain Karpenter's nodes. Keep its objects for the way back.
",
        String::from_iter(warnings),
        format!("berth-{cluster_name}"),
        String::from_iter(pause_commands),
    )
}
