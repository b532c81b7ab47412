//! What the scenarios share.

use std::{fmt::Debug, path::Path, process::Command};

pub use pve_autoscaler::lab::{
    GIB, Lab, ONE, Options, TWO,
    caller::{fake, id, real},
    controllers::Ccm,
    eventually,
    kube::{
        Flavour, Object, Write,
        proxy::{Fault, Held},
    },
    manifests::{GroupSpec, MARK, MAX_SIZE, MIN_SIZE, RECORD, local_volume},
    neighbours::{cluster_of, name_in, namespace_of},
    pool::{self, POOL_HOSTS, SOURCE},
    process::program,
    proto as pb,
    provider::Provider,
    pve::{Canned, Guest, Host, Mode},
    until,
};
pub use serde_json::{Value, json};
pub use tonic::Code;

pub const DEPLOYMENTS: &str = "machinedeployments";
pub const SCALE: &str = "PATCH */machinedeployments/";
pub const MARKING: &str = "PATCH */machines/";

pub const SCALE_DOWN_DISABLED: &str = "cluster-autoscaler.kubernetes.io/scale-down-disabled";

pub fn vmid_of(lab: &Lab, name: &str) -> u32 {
    *lab.pve().guests.iter().find(|(_, guest)| guest.name == name).unwrap().0
}

/// With its finalizer, since no controller here takes that off.
pub async fn delete_volume(lab: &Lab, name: &str) {
    lab.kube.write(Write::delete("persistentvolumes", name)).await;
    let unprotected = json!({"metadata": {"finalizers": null}});
    lab.kube
        .try_write(&Write::patch("persistentvolumes", name, unprotected))
        .await;
}

pub fn binary() -> &'static Path {
    Path::new(env!("CARGO_BIN_EXE_pve-autoscaler"))
}

pub fn command(lab: &Lab, args: &[&str]) -> Command {
    let mut command = lab.command(binary());
    command.args(args);
    command
}

pub async fn serve(lab: &Lab, flags: &[&str]) -> Provider {
    Provider::start(lab, command(lab, &["serve"]).args(flags)).await
}

/// The provider of one of several clusters on the lab's hosts.
pub async fn serve_sharing(lab: &Lab, cluster: &str, flags: &[&str]) -> Provider {
    let own = ["--cluster-name", cluster, "--namespace", namespace_of(cluster)];
    serve(
        lab,
        &[&own, &["--all-namespaces", "--shared-namespace=default"][..], flags].concat(),
    )
    .await
}

pub async fn serve_configured(lab: &Lab, config: &str) -> Provider {
    serve(lab, &["--config", &lab.write("config.yaml", config)]).await
}

pub async fn lab_with(change: impl FnOnce(&mut Options)) -> Lab {
    let mut options = Options::default();
    change(&mut options);
    Lab::start(options).await
}

pub async fn start_with(change: impl FnOnce(&mut Options)) -> (Lab, Provider) {
    let lab = lab_with(change).await;
    let provider = serve(&lab, &[]).await;
    (lab, provider)
}

pub async fn start() -> (Lab, Provider) {
    start_with(|_| {}).await
}

pub async fn set_replicas(lab: &Lab, group: &str, replicas: usize) {
    lab.kube
        .patch(DEPLOYMENTS, group, json!({"spec": {"replicas": replicas}}))
        .await;
}

/// Gives a group this many Nodes, and waits until the provider has seen them.
pub async fn populate(lab: &Lab, provider: &Provider, group: &str, size: usize) -> Vec<Value> {
    set_replicas(lab, group, size).await;
    let nodes = lab.reach(group, size).await;
    until("the provider sees the Nodes", async || {
        let report = provider.report(group).await;
        report["machines"]["running"] == size
            && report["target"] == size
            && report["holds"].list().iter().all(|hold| hold["reason"] == "dry-run")
    })
    .await;
    nodes
}

/// The reference lab with workers in the first group.
pub async fn start_with_workers(size: usize) -> (Lab, Provider, Vec<Value>) {
    let (lab, provider) = start().await;
    let nodes = populate(&lab, &provider, ONE, size).await;
    (lab, provider, nodes)
}

/// Waits for a group's minimum, target and maximum.
pub async fn expect_sizes(provider: &Provider, group: &str, sizes: [i32; 3]) {
    until(&format!("{group} has the sizes {sizes:?}"), async || {
        provider.sizes(group).await == Some(sizes)
    })
    .await;
}

/// Waits until a limit leaves a group this much room, and returns its arithmetic.
pub async fn expect_limit(provider: &Provider, group: &str, limit: &str, room: u64) -> String {
    let found = async || {
        let report = provider.report(group).await;
        let found = report["limits"]
            .list()
            .iter()
            .find(|found| found["name"] == limit && found["nodes"] == room)?;
        (report["headroom"] == room).then(|| found["detail"].text().to_owned())
    };
    eventually(&format!("{limit} leaves {group} room for {room}"), found).await
}

pub async fn expect_limit_state(provider: &Provider, group: &str, limit: &str, state: &str) {
    let holds = async || {
        provider.report(group).await["limits"]
            .list()
            .iter()
            .any(|found| found["name"] == limit && found["state"] == state)
    };
    until(&format!("{limit} is {state}"), holds).await;
}

pub async fn expect_hold(provider: &Provider, group: &str, reason: &str) {
    let held = async || {
        provider.report(group).await["holds"]
            .list()
            .iter()
            .any(|hold| hold["reason"] == reason)
    };
    until(&format!("{group} is held for {reason}"), held).await;
}

pub async fn expect_problem(provider: &Provider, code: &str) -> Value {
    eventually(code, async || {
        provider.status().await["problems"]
            .list()
            .iter()
            .find(|problem| problem["code"] == code)
            .cloned()
    })
    .await
}

/// Waits for instances with these states or error codes, and returns their ids in that order.
pub async fn expect_instances(provider: &Provider, group: &str, states: &[&str]) -> Vec<String> {
    eventually(&format!("{group} has the instances {states:?}"), async || {
        let instances = provider.instances(group).await;
        let describe = |instance: &pb::Instance| {
            let status = instance.status.as_ref().unwrap();
            status.error_info.as_ref().map_or(
                ["?", "running", "creating", "deleting"][status.instance_state as usize].to_owned(),
                |error| error.error_code.clone(),
            )
        };
        let mut found: Vec<_> = instances
            .iter()
            .map(|instance| (describe(instance), instance.id.clone()))
            .collect();
        found.sort_by_key(|(state, _)| states.iter().position(|expected| expected == state));
        found
            .iter()
            .map(|(state, _)| state)
            .eq(states)
            .then(|| found.into_iter().map(|(_, id)| id).collect())
    })
    .await
}

/// Asserts an error's code, and that its text has a phrase.
#[track_caller]
pub fn assert_fails<T: Debug>(result: Result<T, tonic::Status>, code: Code, phrase: &str) {
    let status = result.unwrap_err();
    assert!(
        status.code() == code && status.message().contains(phrase),
        "expected {code:?} with {phrase:?}, got {status:?}"
    );
}

#[track_caller]
pub fn assert_refused(result: Result<(), tonic::Status>, phrase: &str) {
    assert_fails(result, Code::FailedPrecondition, phrase);
}

/// What a DecreaseTargetSize call came to.
#[derive(Clone, Copy, Debug)]
pub enum Decrease<'a> {
    Applied,
    NothingToDo,
    /// With this phrase in the reason given.
    Refused(&'a str),
}

/// DecreaseTargetSize answers OK even when a guard refuses, so what it came to is read from the provider's log.
pub async fn expect_decrease(provider: &Provider, group: &str, delta: i32, expected: Decrease<'_>) {
    let earlier = provider.logged("decision").len();
    provider.decrease(group, delta).await.unwrap();
    let decision = eventually("the decision is logged", async || {
        provider.logged("decision").get(earlier).cloned()
    })
    .await;
    let (outcome, detail) = (decision["outcome"].text(), decision["detail"].text());
    let as_expected = match expected {
        Decrease::Applied => outcome == "applied",
        Decrease::NothingToDo => outcome == "noop",
        Decrease::Refused(phrase) => outcome == "refused" && detail.contains(phrase),
    };
    assert!(as_expected, "expected {expected:?}, got {decision}");
}

/// Waits until the group has this many Machines, each has its VM, and the provider lists them all.
///
/// A clone begins without its name, so until then the VMID guard may refuse to remove a Machine that has no Node.
pub async fn expect_provisioned(lab: &Lab, provider: &Provider, group: &str, size: usize) {
    let has_vm = |machine: &Value| machine["spec"]["providerID"].is_string();
    until(&format!("{group} has {size} provisioned Machines"), async || {
        let machines = lab.machines(group).await;
        machines.len() == size && machines.iter().all(has_vm)
    })
    .await;
    expect_no_placeholder(provider, group, size).await;
}

/// Waits until the provider lists this many instances, and knows the Machine of each.
pub async fn expect_no_placeholder(provider: &Provider, group: &str, size: usize) {
    let is_placeholder = |instance: &pb::Instance| instance.id.contains("/replica/");
    until(&format!("the provider lists {size} Machines of {group}"), async || {
        let instances = provider.instances(group).await;
        instances.len() == size && !instances.iter().any(is_placeholder)
    })
    .await;
}

/// Plays cluster-autoscaler's scans until no mark or record is left.
pub async fn expect_tidy(lab: &Lab, provider: &Provider, group: &str) {
    until("no mark or record is left", async || {
        provider.refresh().await.unwrap();
        let deployment = lab.kube.get(DEPLOYMENTS, group).await.unwrap();
        deployment["metadata"]["annotations"][RECORD].is_null()
            && lab
                .machines(group)
                .await
                .iter()
                .all(|m| m["metadata"]["annotations"][MARK].is_null())
    })
    .await;
}

/// A Machine that CAPMOX refuses for lack of memory, on a host that then has room again.
pub async fn add_failed_machine(lab: &Lab, group: &str, host: &str) {
    let before = lab.refused().len();
    lab.pve().guests.insert(777, Guest::stopped("intruder", host, 64 * GIB));
    set_replicas(lab, group, lab.replicas(group).await as usize + 1).await;
    until("the VM is refused", async || lab.refused().len() > before).await;
    lab.settle().await;
    lab.pve().guests.remove(&777);
}

/// A status with one condition.
pub fn false_condition(kind: &str, reason: &str, message: &str) -> Value {
    json!({"conditions": [{"type": kind, "status": "False", "reason": reason, "message": message, "lastTransitionTime": "2026-01-01T00:00:00Z"}]})
}

pub async fn fail(lab: &Lab, machine: &str, reason: &str, message: &str) {
    lab.kube
        .write(Write::status(
            "proxmoxmachines",
            machine,
            false_condition("VirtualMachineProvisioned", reason, message),
        ))
        .await;
}

pub async fn start_rollout(lab: &Lab, group: &str) {
    let mut spec = lab.kube.flavour.strategy(1, 0);
    spec["template"] = json!({"spec": {"version": "v1.34.1"}});
    lab.kube.patch(DEPLOYMENTS, group, json!({"spec": spec})).await;
}

pub struct Ran {
    pub code: Option<i32>,
    pub out: String,
    pub err: String,
}

pub async fn run(mut command: Command) -> Ran {
    let output = tokio::task::spawn_blocking(move || command.output().unwrap())
        .await
        .unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    Ran {
        code: output.status.code(),
        out: text(output.stdout),
        err: text(output.stderr),
    }
}

/// Runs a program from `KUBEBUILDER_ASSETS` or `PATH` that must succeed.
pub async fn tool(name: &str, args: &[&str]) -> String {
    let mut command = Command::new(program(name));
    command.args(args);
    let ran = run(command).await;
    assert_eq!(ran.code, Some(0), "{name} {args:?}: {}{}", ran.out, ran.err);
    ran.out
}

pub fn count_ending(requests: &[String], end: &str) -> usize {
    requests.iter().filter(|request| request.ends_with(end)).count()
}

/// Waits until the only provider has read the cluster's guests again. A second request shows that the first was answered.
pub async fn expect_a_new_guest_list(lab: &Lab) {
    lab.pve().requests.clear();
    until("the cluster's guests have been read again", async || {
        count_ending(&lab.pve().requests, "cluster/resources") >= 2
    })
    .await;
}
