//! The hub's service account and permissions on a member.

use std::{collections::BTreeSet, time::Duration};

use berth_cloudprovider::published_catalog::PublishedCatalog;
use itertools::Itertools;
use k8s_openapi::api::rbac::v1::{ClusterRole, PolicyRule};
use kube::{Api, Client};
use serde_json::{Value, json};

use crate::{
    client::CONTROLLER_NAME,
    credentials::MemberAccess,
    discovery::{ResourceKind, ResourceKinds},
};

/// The ClusterRole with the propagatable kinds, and the name of its bindings.
pub const OBJECTS_ROLE: &str = "berth-fleet-objects";
/// The ClusterRole to which an account of version 0.1.0 adds each kind that its member starts to serve.
pub const LEGACY_KINDS_ROLE: &str = "berth-fleet-later-kinds";
/// The permanent token of such an account.
pub const LEGACY_TOKEN_SECRET: &str = "berth-fleet-token";
const RBAC_GROUP: &str = "rbac.authorization.k8s.io";
const ADMISSION_GROUP: &str = "admissionregistration.k8s.io";
const SYSTEM_NAMESPACES: [&str; 3] = ["kube-system", "kube-public", "kube-node-lease"];
/// Every verb that a propagated Role may grant, since RBAC forbids granting permissions that the writer lacks.
const VERBS: [&str; 8] = ["get", "list", "watch", "create", "update", "patch", "delete", "deletecollection"];
const READ_VERBS: [&str; 2] = ["list", "watch"];
/// The resources of the built-in workload rules, and of KEDA. They are granted even before their CRDs are installed.
const OPERATOR_RESOURCES: [(&str, &[&str]); 8] = [
    ("argoproj.io", &["rollouts"]),
    ("jobset.x-k8s.io", &["jobsets"]),
    ("keda.sh", &["scaledobjects"]),
    ("kubeflow.org", &["jaxjobs", "mpijobs", "paddlejobs", "pytorchjobs", "tfjobs", "xgboostjobs"]),
    ("leaderworkerset.x-k8s.io", &["leaderworkersets"]),
    ("ray.io", &["rayclusters", "rayjobs", "rayservices"]),
    ("sparkoperator.k8s.io", &["scheduledsparkapplications", "sparkapplications"]),
    ("trainer.kubeflow.org", &["trainjobs"]),
];

fn build_rule(group: &str, resources: &[&str], verbs: &[&str]) -> PolicyRule {
    let to_strings = |values: &[&str]| values.iter().map(ToString::to_string).collect_vec();
    PolicyRule {
        api_groups: Some(to_strings(&[group])),
        resources: Some(to_strings(resources)),
        verbs: to_strings(verbs),
        ..Default::default()
    }
}

fn with_name(rule: PolicyRule, name: &str) -> PolicyRule {
    PolicyRule { resource_names: Some(vec![name.to_owned()]), ..rule }
}

/// Returns the ClusterRole with what the hub reads to count capacity. It owns the account's other objects, and the
/// account may delete it, which revokes them all.
pub fn build_main_role() -> Value {
    let rules = [
        build_rule("", &["nodes", "pods"], &READ_VERBS),
        build_rule("apps", &["daemonsets"], &READ_VERBS),
        with_name(build_rule(RBAC_GROUP, &["clusterroles"], &["delete"]), CONTROLLER_NAME),
    ];
    let metadata = json!({"name": CONTROLLER_NAME});
    json!({"apiVersion": format!("{RBAC_GROUP}/v1"), "kind": "ClusterRole", "metadata": metadata, "rules": rules})
}

/// The hub's service account on one member.
pub struct MemberAccount<'a> {
    pub namespace: &'a str,
    pub access: &'a MemberAccess,
    /// The scaler whose Lease and catalog it may read. `None` allows any in `namespace`.
    pub scaler_name: Option<&'a str>,
    pub token_lifetime: Duration,
}

impl MemberAccount<'_> {
    /// Returns the namespaces whose workloads have an administrator's rights, or may renew the hub's token.
    pub fn list_protected_namespaces(&self) -> BTreeSet<&str> {
        SYSTEM_NAMESPACES.into_iter().chain([self.namespace]).collect()
    }

    /// Returns every object but the main role. No rule has a wildcard, `escalate`, `bind` or `impersonate`, and the
    /// only subresource is the account's own token.
    pub fn build_manifests(&self, kinds: &ResourceKinds) -> Vec<Value> {
        let (name, namespace, version) = (CONTROLLER_NAME, self.namespace, format!("{RBAC_GROUP}/v1"));
        let build_binding = |role_kind: &str, role: &str, binding_namespace: Option<&str>| {
            json!({
                "apiVersion": version,
                "kind": if binding_namespace.is_some() { "RoleBinding" } else { "ClusterRoleBinding" },
                "metadata": {"name": role, "namespace": binding_namespace},
                "roleRef": {"apiGroup": RBAC_GROUP, "kind": role_kind, "name": role},
                "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": namespace}],
            })
        };
        let metadata = json!({"name": name, "namespace": namespace});
        let mut manifests = Vec::from(self.build_admission_policy());
        manifests.extend([
            json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata}),
            json!({"apiVersion": version, "kind": "Role", "metadata": metadata, "rules": self.build_local_rules()}),
            json!({
                "apiVersion": version, "kind": "ClusterRole", "metadata": {"name": OBJECTS_ROLE},
                "rules": self.build_object_rules(kinds),
            }),
            build_binding("Role", name, Some(namespace)),
            build_binding("ClusterRole", name, None),
        ]);
        match self.access.get_namespaces() {
            Some(names) => {
                manifests.extend(names.iter().map(|it| build_binding("ClusterRole", OBJECTS_ROLE, Some(it))))
            }
            None => manifests.push(build_binding("ClusterRole", OBJECTS_ROLE, None)),
        }
        manifests
    }

    /// Returns the rules in the account's own namespace.
    fn build_local_rules(&self) -> [PolicyRule; 3] {
        let mut leases = build_rule("coordination.k8s.io", &["leases"], &["get"]);
        let mut catalogs = build_rule("", &["configmaps"], &READ_VERBS);
        if let Some(name) = self.scaler_name {
            (leases, catalogs) = (with_name(leases, name), with_name(catalogs, &PublishedCatalog::format_name(name)));
        }
        [with_name(build_rule("", &["serviceaccounts/token"], &["create"]), CONTROLLER_NAME), leases, catalogs]
    }

    fn build_object_rules(&self, kinds: &ResourceKinds) -> Vec<PolicyRule> {
        let is_granted = |kind: &&ResourceKind| match self.access {
            MemberAccess::Namespaces(_) => kind.is_namespaced,
            MemberAccess::AllNamespaces => kind.is_namespaced || ![RBAC_GROUP, ADMISSION_GROUP].contains(&&*kind.group),
            MemberAccess::Privileged => true,
        };
        let served = kinds.values().filter(is_granted).map(|kind| (kind.group.as_str(), kind.plural.as_str()));
        let operators = OPERATOR_RESOURCES.iter().flat_map(|(group, plurals)| plurals.iter().map(|it| (*group, *it)));
        let by_group = served.chain(operators).sorted().dedup().chunk_by(|(group, _)| *group);
        by_group
            .into_iter()
            .map(|(group, pairs)| build_rule(group, &pairs.map(|(_, it)| it).collect_vec(), &VERBS))
            .collect()
    }

    /// Returns a ValidatingAdmissionPolicy and its binding, which deny the account what RBAC cannot express.
    fn build_admission_policy(&self) -> [Value; 2] {
        let (name, version) = (CONTROLLER_NAME, format!("{ADMISSION_GROUP}/v1"));
        let is_token = "request.?subResource.orValue('') == 'token'";
        let max_seconds = self.token_lifetime.as_secs();
        let mut validations = vec![json!({
            "expression": format!("!({is_token}) || object.spec.expirationSeconds <= {max_seconds}"),
            "message": format!("the hub's token may last at most {max_seconds} seconds"),
        })];
        if *self.access != MemberAccess::Privileged {
            let namespaces = json!(self.list_protected_namespaces());
            let is_token_secret = "request.resource.resource == 'secrets' && object != null \
                && object.?type.orValue('') == 'kubernetes.io/service-account-token'";
            validations.extend([
                json!({
                    "expression": format!("{is_token} || !(request.?namespace.orValue('') in {namespaces})"),
                    "message": "the hub may not write to a system namespace, unless the member joins with --privileged",
                }),
                json!({
                    "expression": format!("!({is_token_secret})"),
                    "message": "the hub may not create a token Secret, unless the member joins with --privileged",
                }),
            ]);
        }
        let operations = ["CREATE", "UPDATE", "DELETE"];
        let rule = json!({"apiGroups": ["*"], "apiVersions": ["*"], "resources": ["*/*"], "operations": operations});
        let user = json!(format!("system:serviceaccount:{}:{name}", self.namespace));
        let is_hub = format!("request.userInfo.?username.orValue('') == {user}");
        let spec = json!({
            "matchConstraints": {"resourceRules": [rule]},
            "matchConditions": [{"name": "hub", "expression": is_hub}],
            "validations": validations,
        });
        let binding = json!({"policyName": name, "validationActions": ["Deny"]});
        [("ValidatingAdmissionPolicy", spec), ("ValidatingAdmissionPolicyBinding", binding)]
            .map(|(kind, spec)| json!({"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": spec}))
    }
}

/// Grants an account of version 0.1.0 access to `kind`, which `member` did not serve when it joined.
pub async fn grant_legacy_kind_access(member: &Client, kind: &ResourceKind) -> kube::Result<()> {
    let roles = Api::<ClusterRole>::all(member.clone());
    let mut role = roles.get(LEGACY_KINDS_ROLE).await?;
    let rule = build_rule(&kind.group, &[&kind.plural], &VERBS);
    let rules = role.rules.get_or_insert_default();
    if !rules.contains(&rule) {
        rules.push(rule);
        roles.replace(LEGACY_KINDS_ROLE, &Default::default(), &role).await?;
    }
    Ok(())
}
