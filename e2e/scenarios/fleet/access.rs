//! What the hub's token may do on a member, its rotation, and the upgrade of an account of version 0.1.0.

use k8s_openapi::api::core::v1::Secret;

use super::*;

async fn read_secret(client: Client, name: &str, key: &str) -> Result<String> {
    let secret = Api::<Secret>::namespaced(client, "berth-system").get(name).await?;
    Ok(String::from_utf8(secret.data.unwrap_or_default().remove(key).context("the key is missing")?.0)?)
}

async fn read_token(hub: &TestHub) -> Result<String> {
    read_secret(hub.client(), "cluster-member-2", "token").await
}

/// Runs kubectl on the second member with `token`.
async fn run_with_token(hub: &TestHub, token: &str, command: &str, input: &Value) -> Result<String> {
    let arguments = Vec::from_iter(["--token", token].into_iter().chain(command.split(' ')));
    hub.members()[1].kubectl_with_input(&arguments, &input.to_string()).await
}

/// Waits until the member, which applies new roles and policies asynchronously, refuses each of `commands`.
async fn wait_until_refused(hub: &TestHub, commands: &[&str], input: &Value) -> Result<()> {
    let token = read_token(hub).await?;
    for command in commands {
        retry_until_ok(&format!("`{command}` to be refused"), async || {
            let output = run_with_token(hub, &token, command, input).await.unwrap_or_else(|error| error.to_string());
            ensure!(["forbidden", "denied request"].iter().any(|text| output.contains(text)), "{output}");
            Ok(())
        })
        .await?;
    }
    Ok(())
}

async fn wait_for_token_condition(hub: &TestHub, reason: &str) -> Result<()> {
    let cluster = build_object("cluster.elotl.co/v1alpha1", "Cluster", "member-2");
    wait_until(reason, async || {
        let conditions = hub.get_object(&cluster).await?["status"]["conditions"].take();
        Ok(conditions[0]["status"] == "True" && conditions[3]["reason"] == reason)
    })
    .await
}

/// Replaces the second member's account and Secret by those that version 0.1.0 made, with fewer kinds.
async fn install_legacy_account(hub: &TestHub) -> Result<()> {
    let member = &hub.members()[1];
    member.kubectl(&["delete", "clusterrole/berth-fleet"]).await?;
    wait_until("the account to be deleted", async || {
        Ok(!member
            .kubectl(&["get", "serviceaccounts,clusterrolebindings", "-A", "-oname"])
            .await?
            .contains("berth-fleet"))
    })
    .await?;
    let manifests = include_str!("legacy_account.yaml");
    member
        .kubectl_with_input(&["apply", "--server-side", "--field-manager=berth-fleet-setup", "-f-"], manifests)
        .await?;
    let token =
        retry_until_ok("a token", async || read_secret(member.client(), "berth-fleet-token", "token").await).await?;
    let patch = json!({"stringData": {"token": token}, "data": {"schedule": null, "access": null, "scaler": null}});
    hub.kubectl(&["patch", "-n=berth-system", "secret/cluster-member-2", "--type=merge", "-p", &patch.to_string()])
        .await?;
    // That version's join also installs its own CRDs.
    let target = "/spec/versions/0/schema/openAPIV3Schema/properties/placement/properties/targets/items/properties";
    let patch = json!([{"op": "remove", "path": format!("{target}/undelivered")}]).to_string();
    hub.kubectl(&["patch", "crd/schedulegroups.policy.elotl.co", "--type=json", "-p", &patch]).await?;
    wait_for_token_condition(hub, "Permanent").await
}

pub async fn a_member_of_version_0_1_0_keeps_working_and_is_upgraded_by_a_join(hub: &TestHub) -> Result<()> {
    install_legacy_account(hub).await?;
    hub.install_crd("example.com", "Gadget").await?;
    let (gadget, web) = (build_object("example.com/v1", "Gadget", "old"), build_test_deployment("old", "100m", 1));
    hub.apply(build_list([&pin_to_member(gadget.clone(), 1), &pin_to_member(web.clone(), 1)])).await?;
    hub.wait_until_only_on(&[1], &gadget).await?;
    let (pods, legacy_token) = (hub.members()[1].wait_until_running("app=old", 1).await?, read_token(hub).await?);

    assert!(hub.rejoin(1, &[]).await?.contains("--all-namespaces narrows that"));
    wait_for_token_condition(hub, "Rotating").await?;
    hub.delete(&gadget).await?;
    hub.wait_until_only_on(&[], &gadget).await?;
    assert_eq!(hub.members()[1].list_pods("app=old").await?[0].metadata.uid, pods[0].metadata.uid);
    wait_until("the permanent token to be revoked", async || {
        Ok(run_with_token(hub, &legacy_token, "get nodes", &Value::Null).await.is_err())
    })
    .await?;
    hub.delete(&web).await
}

pub async fn the_default_token_cannot_widen_its_rights(hub: &TestHub) -> Result<()> {
    hub.rejoin(1, &["--all-namespaces"]).await?;
    let token_secret = json!({
        "apiVersion": "v1", "kind": "Secret", "type": "kubernetes.io/service-account-token",
        "metadata": {"name": "a", "annotations": {"kubernetes.io/service-account.name": "default"}},
    });
    let commands = [
        "patch clusterrole/berth-fleet-objects --dry-run=server --type=merge -p {\"rules\":[]}",
        "create clusterrolebinding a --clusterrole=cluster-admin --serviceaccount=berth-system:berth-fleet --dry-run=server",
        "create rolebinding a --clusterrole=cluster-admin --serviceaccount=berth-system:berth-fleet --dry-run=server",
        "delete validatingadmissionpolicybinding/berth-fleet --dry-run=server",
        "create deployment a --image=a -n=kube-system --dry-run=server",
        "create deployment a --image=a -n=berth-system --dry-run=server",
        "create -f- --dry-run=server --validate=false",
        "create token default",
        "create token berth-fleet -n=berth-system --duration=25h",
    ];
    wait_until_refused(hub, &commands, &token_secret).await
}

pub async fn the_token_is_rotated_without_a_reconnection(hub: &TestHub) -> Result<()> {
    hub.wait_for_reconcile(1).await?;
    let count_connections = || hub.controller().read_log().matches("connected to the member").count();
    let read_schedule =
        async || anyhow::Ok(read_secret(hub.client(), "cluster-member-2", "schedule").await?.parse::<Value>()?);
    let (token, connection_count) = (read_token(hub).await?, count_connections());
    let due = apply_merge_patch(read_schedule().await?, json!({"renewAt": "2020-01-01T00:00:00Z"}));
    let patch = json!({"stringData": {"schedule": due.to_string()}}).to_string();
    hub.kubectl(&["patch", "-n=berth-system", "secret/cluster-member-2", "--type=merge", "-p", &patch]).await?;
    wait_until("the token to be rotated", async || Ok(read_token(hub).await? != token)).await?;
    let expiry: jiff::Timestamp = serde_json::from_value(read_schedule().await?["expiresAt"].take())?;
    assert_eq!(expiry.duration_since(jiff::Timestamp::now()).as_hours(), 23);
    hub.wait_for_reconcile(1).await?;
    assert_eq!(count_connections(), connection_count);
    Ok(())
}

pub async fn a_namespaced_member_refuses_all_else(hub: &TestHub) -> Result<()> {
    assert!(hub.rejoin(1, &["--namespaces=kube-system"]).await.unwrap_err().to_string().contains("may not include"));
    hub.rejoin(1, &["--namespaces=shop,old"]).await?;
    hub.rejoin(1, &["--namespaces=shop,blog"]).await?;
    assert!(hub.rejoin(1, &["--label=tier=a"]).await?.contains("the namespaces blog, shop"));
    let commands = [
        "get secrets -A",
        "get secrets -n=default",
        "get secrets -n=old",
        "get secrets -n=berth-system",
        "get configmaps -n=berth-system",
        "get deployments -n=default",
        "get namespaces",
        "get clusterroles",
        "get persistentvolumes",
        "create deployment a --image=a -n=default --dry-run=server",
        "create namespace a --dry-run=server",
        "label namespace shop pod-security.kubernetes.io/enforce=privileged --dry-run=server",
        "delete pod a -n=default --dry-run=server",
        "patch node second --type=merge -p {} --dry-run=server",
        "create rolebinding a -n=shop --clusterrole=cluster-admin --user=a --dry-run=server",
        "create token default -n=shop",
    ];
    wait_until_refused(hub, &commands, &Value::Null).await?;
    run_with_token(hub, &read_token(hub).await?, "get nodes,pods,daemonsets -A", &Value::Null).await?;

    let inside =
        apply_merge_patch(build_team_deployment("inside", "100m", 1), json!({"metadata": {"namespace": "shop"}}));
    let outside = build_team_deployment("outside", "100m", 1);
    hub.apply(build_list([&with_label(build_object("v1", "Namespace", "shop"), "team", "inside"), &inside, &outside]))
        .await?;
    hub.wait_for_replicas(&inside, [None, Some(1)]).await?;
    hub.wait_for_condition(&inside, "Ready").await?;
    assert!(
        hub.wait_for_condition(&outside, "Waiting").await?.contains("member-2: the cluster has joined only for some")
    );
    hub.delete(&inside).await?;
    hub.wait_until_only_on(&[], &inside).await
}
