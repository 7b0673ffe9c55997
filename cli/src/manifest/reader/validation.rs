//! The API server's validation rules that affect a plan, and checks for likely typos that it accepts.

use berth_api::{extra_fields::list_extra_fields, quantity::Quantity, resources::Resource};
use berth_config::input::{check_quantity_unit, suggest_name};
use rustc_hash::FxHashSet;

use super::tree::{ManifestError, Result, Tree, TreeField, parse_integer};

pub fn build_unknown_field_error(type_name: &str, known: &[&str], (key, tree): &TreeField) -> ManifestError {
    let advice = match suggest_name(key, known.iter().copied()) {
        Some(suggestion) => format!("did you mean {suggestion:?}?"),
        None => "check its spelling and indentation".into(),
    };
    tree.build_error(format!("unknown field {key:?} in {type_name}; {advice}"))
}

/// Appends to `errors` each of `fields` that is neither in `known` nor in any supported version of `type_name`.
pub fn check_keys(type_name: &str, known: &[&str], fields: &[TreeField], errors: &mut Vec<ManifestError>) {
    for field @ (key, value) in fields.iter().filter(|(key, _)| !known.contains(&&**key)) {
        let extra_fields = list_extra_fields(type_name);
        let Some(extra) = extra_fields.iter().find(|extra| extra.key == key) else {
            let all_keys: Vec<_> = known.iter().copied().chain(extra_fields.iter().map(|extra| extra.key)).collect();
            errors.push(build_unknown_field_error(type_name, &all_keys, field));
            continue;
        };
        for object in value.items().iter().chain([value]) {
            // A scalar has no fields, so any that it is given are misindented.
            check_keys(extra.value_type.unwrap_or(extra.key), &[], object.fields(), errors);
        }
    }
}

pub fn check_duplicate_keys(fields: &[TreeField]) -> Result<()> {
    const MAX_LINEAR_SCAN_LENGTH: usize = 16;
    let mut seen = FxHashSet::default();
    let is_duplicate = |(index, (key, _)): &(usize, &TreeField)| {
        if fields.len() <= MAX_LINEAR_SCAN_LENGTH {
            fields[..*index].iter().any(|(previous, _)| previous == key)
        } else {
            !seen.insert(&*fields[*index].0)
        }
    };
    match fields.iter().enumerate().find(is_duplicate) {
        Some((_, (key, tree))) => {
            let message = format!("{key:?} is given twice; check the indentation, and that --- separates the objects");
            Err(tree.build_error(message))
        }
        None => Ok(()),
    }
}

/// Checks a value of the Kubernetes type `name`.
pub fn validate_value(name: &str, tree: &Tree) -> Result<()> {
    let validator = FieldValidator { name, tree };
    match name {
        "Pod" | "PodTemplateSpec" | "JobTemplateSpec" => validator.check_required(&["spec"]),
        "Deployment" | "ReplicaSet" | "StatefulSet" | "DaemonSet" | "Job" | "CronJob" => {
            validator.check_required(&["spec"])
        }
        "DeploymentSpec" | "ReplicaSetSpec" | "StatefulSetSpec" | "DaemonSetSpec" => {
            validator.check_required(&["template"])?;
            validator.check_minimum("replicas", 0)?;
            check_selector_matches_template(tree)
        }
        "ReplicationControllerSpec" => {
            validator.check_required(&["template"]).and(validator.check_minimum("replicas", 0))
        }
        "JobSpec" => validator
            .check_required(&["template"])
            .and(validator.check_minimum("parallelism", 0))
            .and(validator.check_minimum("completions", 0)),
        "CronJobSpec" => validator.check_required(&["jobTemplate"]),
        "PodSpec" => validator.check_required(&["containers"]).and(check_quantities(tree, &["overhead"])),
        "Overhead" => check_quantities(tree, &["podFixed"]),
        "LimitRangeItem" => match tree.get("type").and_then(Tree::as_text) {
            Some("Container" | "Pod") => check_quantities(tree, &["default", "defaultRequest", "max", "min"]),
            // A type with a prefix is a vendor's own.
            Some(custom_type) if custom_type.contains('/') => Ok(()),
            _ => validator
                .check_required(&["type"])
                .and(validator.check_enum("type", &["Container", "Pod", "PersistentVolumeClaim"])),
        },
        "Container" => validator.check_enum("restartPolicy", &["Always", "OnFailure", "Never"]),
        "ContainerPort" => validator.check_enum("protocol", &["TCP", "UDP", "SCTP"]),
        "ResourceRequirements" => check_resources(tree),
        "Toleration" => validator
            .check_enum("operator", &["Equal", "Exists", "Gt", "Lt"])
            .and(validator.check_enum("effect", EFFECTS)),
        "Taint" => validator.check_required(&["key", "effect"]).and(validator.check_enum("effect", EFFECTS)),
        "NodeSelector" => validator.check_required(&["nodeSelectorTerms"]),
        "NodeSelectorRequirement" => {
            validator.check_requirement(&["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"])
        }
        "LabelSelectorRequirement" => validator.check_requirement(&["In", "NotIn", "Exists", "DoesNotExist"]),
        "PodAffinityTerm" => validator.check_required(&["topologyKey"]),
        "TopologySpreadConstraint" => {
            validator.check_required(&["maxSkew", "topologyKey", "whenUnsatisfiable"])?;
            validator.check_minimum("maxSkew", 1).and(validator.check_minimum("minDomains", 1))?;
            validator.check_enum("whenUnsatisfiable", &["DoNotSchedule", "ScheduleAnyway"])?;
            validator.check_enum("nodeAffinityPolicy", POLICIES).and(validator.check_enum("nodeTaintsPolicy", POLICIES))
        }
        _ => Ok(()),
    }
}

const EFFECTS: &[&str] = &["NoSchedule", "PreferNoSchedule", "NoExecute"];
const POLICIES: &[&str] = &["Honor", "Ignore"];

struct FieldValidator<'t, 'a> {
    name: &'t str,
    tree: &'t Tree<'a>,
}

impl FieldValidator<'_, '_> {
    fn check_required(&self, keys: &[&str]) -> Result<()> {
        match keys.iter().find(|key| self.tree.get(key).is_none_or(Tree::is_empty)) {
            Some(key) => Err(self.tree.build_error(format!("{} lacks {key:?}; check the indentation", self.name))),
            None => Ok(()),
        }
    }

    fn check_minimum(&self, key: &str, min: i64) -> Result<()> {
        match self.tree.get(key) {
            Some(value) if value.as_text().and_then(parse_integer) < Some(min) => {
                Err(value.build_error(format!("{key} must be at least {min}")))
            }
            _ => Ok(()),
        }
    }

    fn check_enum(&self, key: &str, allowed: &[&str]) -> Result<()> {
        match self.tree.get(key) {
            Some(value) if value.as_text().is_some_and(|text| !text.is_empty() && !allowed.contains(&text)) => Err(
                value.build_error(format!("{key} is {}, but must be one of {}", value.describe(), allowed.join(", "))),
            ),
            _ => Ok(()),
        }
    }

    fn check_requirement(&self, operators: &[&str]) -> Result<()> {
        self.check_required(&["key", "operator"])?;
        self.check_enum("operator", operators)?;
        match self.tree.get("operator").and_then(Tree::as_text) {
            Some("Exists" | "DoesNotExist") => Ok(()),
            _ => self.check_required(&["values"]),
        }
    }
}

fn check_selector_matches_template(spec: &Tree) -> Result<()> {
    let labels = spec.find(&["template", "metadata", "labels"]);
    let match_labels = spec.find(&["selector", "matchLabels"]).map_or(&[][..], Tree::fields);
    match match_labels
        .iter()
        .find(|(key, value)| labels.and_then(|labels| labels.get(key)?.as_text()) != value.as_text())
    {
        Some((key, value)) => {
            Err(value.build_error(format!("the selector's {key:?} does not match the template's labels")))
        }
        None => Ok(()),
    }
}

/// Checks the lists of resources under `keys`.
fn check_quantities(parent: &Tree, keys: &[&str]) -> Result<()> {
    let mut amounts = keys.iter().filter_map(|key| parent.get(key)).flat_map(Tree::fields);
    amounts
        .find_map(|(name, tree)| Some(tree.build_error(check_quantity_unit(&name.as_ref().into(), tree.as_text()?)?)))
        .map_or(Ok(()), Err)
}

fn check_resources(requirements: &Tree) -> Result<()> {
    let amount = |tree: &Tree| tree.as_text()?.parse::<Quantity>().ok();
    check_quantities(requirements, &["requests", "limits"])?;
    for (name, request) in requirements.get("requests").map_or(&[][..], Tree::fields) {
        if Resource::from(&**name).is_limit_only() {
            return Err(request.build_error(format!("{name} is valid only in limits, not in requests")));
        }
        if let Some(limit) = requirements.find(&["limits", name]).filter(|limit| amount(request) > amount(limit)) {
            let (requested, limit) = (request.describe(), limit.describe());
            return Err(request.build_error(format!("the {name} request {requested} is above its limit {limit}")));
        }
    }
    Ok(())
}
