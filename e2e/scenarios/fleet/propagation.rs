//! Propagation of objects, aggregation of their status, and the objects that berth must not modify.

use super::*;

#[tokio::test]
async fn objects_are_propagated_and_no_others_are_modified() -> Result<()> {
    let hub = TestHub::start(&[]).await?;
    hub.add_node(0, "large", json!({"cpu": "16"})).await?;
    hub.add_node(1, "small", json!({"cpu": "8"})).await?;
    creates_updates_and_deletes_of_any_kind_are_propagated(&hub).await?;
    a_job_runs_once(&hub).await?;
    a_pod_and_an_autoscaled_deployment_retain_member_owned_fields(&hub).await?;
    an_object_that_berth_did_not_create_is_not_modified(&hub).await?;
    spreads_divide_duplicate_and_override(&hub).await?;
    aggregation::a_job_that_fails_on_one_member_has_failed(&hub).await?;
    aggregation::an_autoscaler_and_a_budget_are_divided_with_their_workload(&hub).await?;
    operators::custom_kinds_are_placed_by_their_rules(&hub).await?;
    operators::quotas_and_limit_ranges_restrict_a_member(&hub).await?;
    invalid_policies_name_the_field_and_delete_nothing(&hub).await?;
    a_claim_is_deleted_only_by_its_user(&hub).await?;
    secret_data_is_never_logged_or_reported(&hub).await?;
    the_service_account_is_restricted_and_revoked_on_leave(&hub).await?;
    chart::installs_and_its_hub_runs(&hub).await?;
    a_follower_becomes_the_leader(&hub).await
}

async fn creates_updates_and_deletes_of_any_kind_are_propagated(hub: &TestHub) -> Result<()> {
    let (crd, namespace) = (hub.install_crd("example.com", "Widget").await?, build_object("v1", "Namespace", "shop"));
    let rule = with_spec(
        build_object("berth.dev/v1alpha1", "WorkloadRule", "widgets"),
        json!({"group": "example.com", "kinds": ["Widget"]}),
    );
    hub.apply(build_list([&rule, &namespace])).await?;
    hub.rejoin(0, &[]).await?;
    let in_shop_group =
        |object| apply_merge_patch(with_label(object, "team", "shop"), json!({"metadata": {"namespace": "shop"}}));
    let web = in_shop_group(build_test_deployment("web", "100m", 2));
    let widget = in_shop_group(apply_merge_patch(
        build_object("example.com/v1", "Widget", "blue"),
        json!({"spec": {"size": 1}}),
    ));
    let settings = in_shop_group(apply_merge_patch(
        build_object("v1", "ConfigMap", "settings"),
        json!({"data": {"a": "1", "b": "2"}}),
    ));
    let ports = json!([{"name": "fixed", "port": 80, "nodePort": 30080}, {"name": "any", "port": 81}]);
    let service = in_shop_group(build_service("web", json!({"type": "NodePort", "ports": ports})));
    hub.apply(build_list([&web, &widget, &settings, &service])).await?;

    hub.wait_until_only_on(&[0], &widget).await?;
    hub.wait_until_only_on(&[0], &service).await?;
    hub.wait_for_condition(&web, "Ready").await?;
    hub.kubectl(&["rollout", "status", "deployment/web", "--namespace=shop", "--timeout=2m"]).await?;
    let (on_hub, copy) = (hub.get_object(&web).await?, hub.get_copy(0, &web).await?);
    assert_eq!(
        (count_ready_replicas(&on_hub), &on_hub["metadata"]["labels"][labels::TARGET_CLUSTER]),
        (2, &json!("member-1"))
    );
    assert_eq!(copy["spec"]["template"]["metadata"]["labels"]["elotl-luna"], "true");
    let (original, copy) = (hub.get_object(&service).await?, hub.get_copy(0, &service).await?);
    assert_eq!(copy["spec"]["ports"][0]["nodePort"], 30080);
    let get_allocations =
        |service: &Value| (service["spec"]["clusterIP"].clone(), service["spec"]["ports"][1]["nodePort"].clone());
    assert_ne!(get_allocations(&original), get_allocations(&copy));
    hub.wait_for_events(&["SchedulePolicyMatched", "AddedToScheduleGroup"]).await?;

    hub.apply(apply_merge_patch(settings.clone(), json!({"data": {"a": "3", "b": null}}))).await?;
    let has_edit = async || Ok(hub.get_copy(0, &settings).await?["data"] == json!({"a": "3"}));
    wait_until("an edit to be propagated", has_edit).await?;
    hub.members()[0].kubectl(&["patch", "-n=shop", "configmap/settings", "-p", r#"{"data":{"a":"4"}}"#]).await?;
    wait_until("an edit on the member to be reverted", has_edit).await?;

    // A deletion while no leader runs is also propagated.
    hub.controller().kill();
    hub.delete(&widget).await?;
    hub.start_controller().await?;
    hub.wait_until_only_on(&[], &widget).await?;
    hub.delete(&crd).await?;
    hub.wait_until_only_on(&[], &crd).await?;
    hub.delete(&namespace).await?;
    hub.wait_until_only_on(&[], &web).await?;
    hub.wait_until_only_on(&[], &namespace).await
}

async fn a_job_runs_once(hub: &TestHub) -> Result<()> {
    let mut template = build_pod("once", "100m", "64Mi");
    (template["spec"]["restartPolicy"], template["spec"]["containers"][0]["command"]) =
        ("Never".into(), json!(["sleep", "1"]));
    let spec = json!({"template": {"metadata": template["metadata"], "spec": template["spec"]}});
    let job = apply_merge_patch(build_object("batch/v1", "Job", "once"), json!({"spec": spec}));
    hub.apply(pin_to_member(job.clone(), 0)).await?;
    hub.kubectl(&["wait", "--for=condition=Complete", "job/once", "--timeout=2m"]).await?;
    hub.apply(pin_to_member(job.clone(), 1)).await?;
    hub.wait_until_only_on(&[], &job).await?;
    hub.delete_workloads().await
}

async fn a_pod_and_an_autoscaled_deployment_retain_member_owned_fields(hub: &TestHub) -> Result<()> {
    let bare = apply_merge_patch(
        build_pod("bare", "100m", "64Mi"),
        json!({"spec": {"tolerations": [{"key": "a", "operator": "Exists"}]}}),
    );
    hub.apply(pin_to_member(bare.clone(), 0)).await?;
    hub.wait_for_condition(&bare, "Ready").await?;
    hub.kubectl(&["wait", "--for=condition=Ready", "pod/bare", "--timeout=2m"]).await?;
    hub.kubectl(&["set", "image", "pod/bare", "main=next"]).await?;
    wait_until("the image to be propagated", async || {
        Ok(hub.get_copy(0, &bare).await?["spec"]["containers"][0]["image"] == "next")
    })
    .await?;
    hub.delete(&bare).await?;

    let web = build_test_deployment("auto", "100m", 1);
    let spec =
        json!({"maxReplicas": 9, "scaleTargetRef": {"apiVersion": "apps/v1", "kind": "Deployment", "name": "auto"}});
    let autoscaler =
        apply_merge_patch(build_object("autoscaling/v2", "HorizontalPodAutoscaler", "auto"), json!({"spec": spec}));
    hub.apply(build_list([&pin_to_member(web.clone(), 0), &pin_to_member(autoscaler.clone(), 0)])).await?;
    hub.wait_until_only_on(&[0], &autoscaler).await?;
    hub.wait_for_replicas(&web, [Some(1), None]).await?;
    hub.members()[0].kubectl(&["scale", "deployment/auto", "--replicas=3"]).await?;
    wait_until("the hub to aggregate the replicas", async || {
        Ok(count_ready_replicas(&hub.get_object(&web).await?) == 3)
    })
    .await?;
    hub.apply(build_list([&pin_to_member(web.clone(), 1), &pin_to_member(autoscaler.clone(), 1)])).await?;
    hub.wait_for_replicas(&web, [None, Some(3)]).await?;
    hub.delete(&autoscaler).await?;
    hub.delete_workloads().await
}

async fn an_object_that_berth_did_not_create_is_not_modified(hub: &TestHub) -> Result<()> {
    let member_object =
        apply_merge_patch(build_object("v1", "ConfigMap", "taken"), json!({"data": {"owner": "member"}}));
    let hub_object =
        with_label(apply_merge_patch(member_object.clone(), json!({"data": {"owner": "hub"}})), "team", "taken");
    let (member, consumer) = (&hub.members()[0], build_team_deployment("taken", "100m", 1));
    member.apply(&member_object).await?;
    let before = hub.get_copy(0, &member_object).await?;
    hub.apply(build_list([&hub_object, &consumer])).await?;
    let message = hub.wait_for_condition(&hub_object, "Failed").await?;
    assert_eq!(message, "member-1: ConfigMap default/taken already exists, and berth did not create it");
    assert_eq!(
        hub.list_members_with(&consumer).await?,
        [0; 0],
        "a workload must not start with a ConfigMap that the hub does not own"
    );
    hub.delete(&hub_object).await?;
    hub.wait_for_reconcile(0).await?;
    assert_eq!(hub.get_copy(0, &member_object).await?, before);

    // The create-only precondition, for an object that appears between berth's read and its write.
    let patch =
        kube::api::Patch::Apply(apply_merge_patch(hub_object.clone(), json!({"metadata": {"resourceVersion": "1"}})));
    let race_result = build_api(member.client(), &hub_object)?
        .patch("taken", &kube::api::PatchParams::apply("test").force(), &patch)
        .await;
    assert!(matches!(race_result, Err(kube::Error::Api(status)) if status.code == 409));

    member.kubectl(&["annotate", "configmap/taken", &format!("{}=true", labels::ADOPT)]).await?;
    hub.apply(&hub_object).await?;
    wait_until("the ConfigMap to be adopted", async || {
        Ok(hub.get_copy(0, &member_object).await?["data"]["owner"] == "hub")
    })
    .await?;
    hub.delete(&hub_object).await?;
    hub.delete_workloads().await
}

async fn spreads_divide_duplicate_and_override(hub: &TestHub) -> Result<()> {
    let field_overrides = json!([{"fieldPath": "data['where.txt']", "value": {"staticValue": "west"}}]);
    let resources = json!([{"apiVersion": "v1", "kind": "ConfigMap", "name": "site", "override": field_overrides}]);
    let constraints = json!({
        "percentageSplit": [{"topologyValue": "member-1", "percentage": 70}, {"topologyValue": "member-2", "percentage": 30}],
        "overrides": [{"topologyValue": "member-2", "resources": resources}],
    });
    let site = with_label(
        apply_merge_patch(build_object("v1", "ConfigMap", "site"), json!({"data": {"where.txt": "east"}})),
        "wide",
        "a",
    );
    let web = with_label(build_test_deployment("wide", "100m", 5), "wide", "a");
    let build_spread_policy = |constraints| build_policy("wide", "wide", json!({"spreadConstraints": constraints}));
    hub.apply(build_list([&build_spread_policy(constraints), &site, &web])).await?;
    hub.wait_for_replicas(&web, [Some(4), Some(1)]).await?;
    assert_eq!(hub.get_copy(0, &site).await?["data"]["where.txt"], "east");
    assert_eq!(hub.get_copy(1, &site).await?["data"]["where.txt"], "west");
    wait_until("the hub to show all replicas", async || Ok(count_ready_replicas(&hub.get_object(&web).await?) == 5))
        .await?;

    hub.apply(build_spread_policy(json!({"spreadMode": "Duplicate"}))).await?;
    hub.wait_for_replicas(&web, [Some(5), Some(5)]).await?;
    hub.kubectl(&["annotate", "deployment/wide", &format!("{}=member-1,member-2", labels::SPREAD_ONTO)]).await?;
    hub.wait_for_replicas(&web, [Some(3), Some(2)]).await?;
    hub.delete(&site).await?;
    hub.delete_workloads().await
}

async fn invalid_policies_name_the_field_and_delete_nothing(hub: &TestHub) -> Result<()> {
    let order = json!({"matchExpressions": [{"key": labels::CLUSTER_NAME, "operator": "In", "values": ["member-2", "member-1"]}]});
    let valid_policy = build_policy("ordered", "tier", json!({"OrderedClusterSelector": order}));
    let web = with_label(build_test_deployment("kept", "100m", 1), "tier", "front");
    hub.apply(build_list([&valid_policy, &web])).await?;
    hub.wait_for_replicas(&web, [None, Some(1)]).await?;
    let uid = hub.get_copy(1, &web).await?["metadata"]["uid"].clone();

    let field_overrides = json!([{"fieldPath": "spec.ports[x]", "value": {"staticValue": "1"}}]);
    let overrides = json!([{"topologyValue": "a", "resources": [{"apiVersion": "v1", "kind": "A", "name": "a", "override": field_overrides}]}]);
    for (invalid_spec, field) in [
        (
            json!({"clusterSelector": {"matchExpressions": [{"key": "a", "operator": "Is"}]}}),
            "matchExpressions[0].operator",
        ),
        (
            json!({"spreadConstraints": {"percentageSplit": {"member-1": 90}}}),
            "percentageSplit: the percentages total 90",
        ),
        (json!({"spreadConstraints": {"overrides": overrides}}), "overrides[0].resources[0].override[0].fieldPath"),
    ] {
        hub.apply(apply_merge_patch(valid_policy.clone(), json!({"spec": invalid_spec}))).await?;
        wait_until(field, async || Ok(hub.get_object(&valid_policy).await?["status"].to_string().contains(field)))
            .await?;
    }
    let status = hub.run_berth(&["fleet", "status"]).await.unwrap_err().to_string();
    assert!(status.contains("Policy ordered is invalid: spec.spreadConstraints.overrides[0]"), "{status}");
    let result = hub
        .apply(apply_merge_patch(valid_policy.clone(), json!({"spec": {"spreadConstraints": {"spreadMode": "Both"}}})))
        .await;
    assert!(result.unwrap_err().to_string().contains("spec.spreadConstraints.spreadMode"));
    let other = build_team_deployment("other", "100m", 1);
    hub.apply(&other).await?;
    hub.wait_until_only_on(&[0], &other).await?;

    hub.delete(&valid_policy).await?;
    hub.kubectl(&["label", "deployment/other", "team-"]).await?;
    wait_until("the groups to be deleted", async || Ok(hub.list_groups().await?.is_empty())).await?;
    hub.apply(with_replicas(&web, 2)).await?;
    hub.wait_for_replicas(&web, [None, Some(2)]).await?;
    assert_eq!(hub.get_copy(1, &web).await?["metadata"]["uid"], uid);
    assert_eq!(hub.list_members_with(&other).await?, [0]);
    hub.delete_workloads().await
}

async fn a_claim_is_deleted_only_by_its_user(hub: &TestHub) -> Result<()> {
    let data = build_claim("data");
    hub.apply(pin_to_member(data.clone(), 0)).await?;
    hub.wait_until_only_on(&[0], &data).await?;
    hub.apply(pin_to_member(data.clone(), 1)).await?;
    hub.wait_until_only_on(&[0, 1], &data).await?;
    hub.wait_for_reconcile(0).await?;
    assert!(hub.get_copy(0, &data).await?["metadata"]["deletionTimestamp"].is_null());
    hub.kubectl(&["delete", "pvc/data", "--timeout=2m"]).await?;
    hub.wait_until_only_on(&[], &data).await?;

    let (vault, gold) = (
        build_object("v1", "Namespace", "vault"),
        apply_merge_patch(build_claim("gold"), json!({"metadata": {"namespace": "vault"}})),
    );
    hub.apply(build_list([&vault, &pin_to_member(gold.clone(), 0)])).await?;
    hub.wait_until_only_on(&[0], &gold).await?;
    let (member, config_map_args) = (&hub.members()[0], ["--namespace=vault", "configmap", "ledger"]);
    member.kubectl(&[&["create"][..], &config_map_args].concat()).await?;
    hub.kubectl(&["delete", "namespace/vault", "--timeout=2m"]).await?;
    let expected_log = "Namespace vault is not deleted, since it contains ConfigMap vault/ledger";
    wait_until("the member's ConfigMap to block the deletion", async || {
        Ok(hub.controller().read_log().contains(expected_log))
    })
    .await?;
    member.kubectl(&[&["delete"][..], &config_map_args].concat()).await?;
    let expected_log = "Namespace vault is not deleted, since it contains PersistentVolumeClaim vault/gold";
    wait_until("the claim to block the deletion", async || Ok(hub.controller().read_log().contains(expected_log)))
        .await?;
    assert!(hub.get_copy(0, &gold).await?["metadata"]["deletionTimestamp"].is_null());
    Ok(())
}

async fn secret_data_is_never_logged_or_reported(hub: &TestHub) -> Result<()> {
    let rejection = json!({"expression": "!has(object.data) || !('no' in object.data)", "messageExpression": "string(object.data['no'])"});
    let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["secrets"]});
    let build_admission_object = |kind, spec| {
        apply_merge_patch(build_object("admissionregistration.k8s.io/v1", kind, "quotes"), json!({"spec": spec}))
    };
    let quoting_policy = build_admission_object(
        "ValidatingAdmissionPolicy",
        json!({"matchConstraints": {"resourceRules": [rule]}, "validations": [rejection]}),
    );
    let binding = build_admission_object(
        "ValidatingAdmissionPolicyBinding",
        json!({"policyName": "quotes", "validationActions": ["Deny"]}),
    );
    let build_secret = |name| {
        pin_to_member(
            apply_merge_patch(build_object("v1", "Secret", name), json!({"stringData": {name: "hunter2hunter2"}})),
            0,
        )
    };
    let member = &hub.members()[0];
    member.apply(build_list([&quoting_policy, &binding])).await?;
    wait_until("the member to quote a Secret", async || {
        let result =
            member.kubectl_with_input(&["create", "--dry-run=server", "-f-"], &build_secret("no").to_string()).await;
        Ok(result.is_err_and(|error| ["hunter2", "aHVudGVy"].iter().any(|text| error.to_string().contains(text))))
    })
    .await?;
    hub.apply(build_list([&build_secret("no"), &build_secret("yes")])).await?;
    hub.wait_until_only_on(&[0], &build_secret("yes")).await?;
    assert!(
        hub.wait_for_condition(&build_secret("no"), "Failed").await?.contains("Secret default/no: rejected with 422")
    );

    let outputs =
        [hub.kubectl(&["get", "events,schedulegroups,clusters", "-A", "-oyaml"]).await?, hub.controller().read_log()];
    assert!(
        outputs
            .iter()
            .all(|text| !text.contains("hunter2") && !text.contains("aHVudGVy") && !text.contains("eyJhbGci"))
    );
    assert!(hub.controller().sum_metric(r#"berth_fleet_tasks_total{outcome="failed""#).await? > 0.0);
    hub.kubectl(&["delete", "secrets", "no", "yes"]).await.map(drop)
}

async fn the_service_account_is_restricted_and_revoked_on_leave(hub: &TestHub) -> Result<()> {
    let member = &hub.members()[0];
    let is_allowed = async |action: &str| {
        let arguments = ["auth", "can-i", "-A", "--as=system:serviceaccount:berth-system:berth-fleet"];
        member.kubectl(&arguments.into_iter().chain(action.split(' ')).collect::<Vec<_>>()).await.is_ok()
    };
    assert!(is_allowed("create deployments").await);
    for action in
        ["* *", "patch nodes", "create pods --subresource=exec", "impersonate serviceaccounts", "bind clusterroles"]
    {
        assert!(!is_allowed(action).await, "{action}");
    }
    for (args, rejection) in [
        (&["fleet", "join", "again", "--member-context=member-1"][..], "already joined as member-1"),
        (&["fleet", "join", "hub"], "cannot be its own member"),
        (&["fleet", "join", "member-1", "--context=member-2"], "not a hub"),
        (&["fleet", "leave", "member-3"], "no cluster has joined as member-3"),
    ] {
        let error = hub.run_berth(args).await.unwrap_err().to_string();
        assert!(error.contains(rejection), "{error}");
    }

    let (web, stuck) =
        (build_team_deployment("mover", "100m", 1), pin_to_member(build_object("v1", "ConfigMap", "stuck"), 0));
    hub.apply(build_list([&web, &stuck])).await?;
    hub.wait_for_replicas(&web, [Some(1), None]).await?;
    let error = hub.run_berth(&["fleet", "leave", "member-1", "--timeout=1s"]).await.unwrap_err().to_string();
    assert!(error.contains("still has these"), "{error}");
    hub.delete(&stuck).await?;
    assert_eq!(hub.run_berth(&["fleet", "leave", "member-1"]).await?, "member-1 has left.\n");
    hub.wait_for_replicas(&web, [None, Some(1)]).await?;
    wait_until("the service account to be deleted", async || {
        let remaining = member
            .kubectl(&["get", "serviceaccounts,secrets,clusterroles,clusterrolebindings", "-A", "-oname"])
            .await?;
        Ok(!remaining.contains("berth-fleet"))
    })
    .await?;
    assert_eq!(hub.kubectl(&["get", "secrets", "-n=berth-system", "-oname"]).await?, "secret/cluster-member-2\n");
    Ok(())
}

async fn a_follower_becomes_the_leader(hub: &TestHub) -> Result<()> {
    let follower = hub.create_standby_controller("follower", &[])?;
    follower.restart().await?;
    assert_eq!(follower.sum_metric("berth_fleet_leader").await?, 0.0);
    hub.controller().terminate().await?;
    wait_until("the follower to become the leader", async || {
        Ok(follower.sum_metric("berth_fleet_leader").await? == 1.0)
    })
    .await?;

    retry_until_ok("the leader to be ready", async || follower.check_readiness().await).await?;
    hub.api_server().pause()?;
    wait_until("the leader to be unready without its hub", async || {
        Ok(follower.check_readiness().await.is_err() && follower.metrics().await.is_ok())
    })
    .await
}
