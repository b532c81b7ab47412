//! A pool's whole life on the caller's PVE, with the real cluster-autoscaler, Cluster API and CAPMOX. It makes VMs.
//!
//! No guest needs to boot: a stand-in kubelet registers a Node for each VM that PVE says is running.

use std::{collections::BTreeMap, ops::RangeInclusive, time::Duration};

use pve_autoscaler::lab::manifests::patched;
use tokio::time;

use super::outside::{Outside, access, property, two_hosts};
use crate::{
    drains::{assert_says, workers_on},
    pools::expect_host_groups,
    real_stack::{apply, expect_control_plane, managers::Managers},
    support::*,
    upgrades::{NEW, expect_upgraded},
    upstream::Stack,
};

const WORKERS: usize = 4;
const MIRROR_INTERVAL: Duration = Duration::from_secs(3);

/// Pods that fill a worker each, and come back when they are evicted.
fn pods(count: usize) -> String {
    let container = json!({"name": "work", "image": "work.invalid", "resources": {"requests": {"cpu": "1800m"}}});
    let template = json!({"metadata": {"labels": {"app": "work"}}, "spec": {"terminationGracePeriodSeconds": 0, "containers": [container]}});
    let spec = json!({"replicas": count, "selector": {"matchLabels": {"app": "work"}}, "template": template});
    json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "metadata": {"name": "work"}, "spec": spec}).to_string()
}

/// Keeps the lab's guests, which the stand-in kubelet goes by, those of our VMs that run.
async fn mirror(lab: &Lab, pve: &Outside, hosts: &[String], vmids: &RangeInclusive<u32>) {
    let mut known = BTreeMap::<u32, Guest>::new();
    loop {
        time::sleep(MIRROR_INTERVAL).await;
        for host in hosts {
            // The list fails if a VM is destroyed meanwhile.
            let Ok(rows) = pve.try_get(&format!("nodes/{host}/qemu")).await else {
                continue;
            };
            let running = rows.list().iter().filter(|row| row["status"] == "running");
            let mut ours = BTreeMap::from_iter(running.map(|row| (row["vmid"].number() as u32, row)));
            ours.retain(|vmid, _| vmids.contains(vmid));
            known.retain(|vmid, guest| {
                guest.host != *host || ours.get(vmid).is_some_and(|row| row["name"] == *guest.name)
            });
            ours.retain(|vmid, _| !known.contains_key(vmid));
            for (vmid, row) in ours {
                let Ok(config) = pve.try_get(&format!("nodes/{host}/qemu/{vmid}/config")).await else {
                    continue;
                };
                let guest = Guest {
                    uuid: property(&config["smbios1"], "uuid").unwrap().to_owned(),
                    cores: row["cpus"].number(),
                    is_node: true,
                    ..Guest::running(row["name"].text(), host, row["maxmem"].number())
                };
                known.insert(vmid, guest);
            }
        }
        lab.pve().guests.clone_from(&known);
    }
}

#[tokio::test]
#[ignore = "needs ACCEPTANCE_VMIDS and the real stack"]
async fn a_pool_grows_is_upgraded_is_drained_and_goes_back_to_zero() {
    let pve = Outside::new(access(""));
    let vmids = pve.free_vmids().await;
    let template = pve.template().await;
    let hosts = two_hosts(&template);
    let (lab, _managers) = Managers::start_on(Some(access("")), Some(&access("CAPMOX_"))).await;
    lab.pve().guests.clear();
    lab.pve().hosts = hosts.iter().map(|host| (host.clone(), Host::new(1, GIB))).collect();

    let range = json!({"vmIDRange": {"start": vmids.start(), "end": vmids.end()}});
    let machine = patched(template.machine(&template.host), &range);
    let mut options = Options::with_a_source(Flavour::Current);
    options.controllers.real_managers = true;
    options.groups[0].machine = machine.clone();
    for object in options.objects() {
        let patch = match object["kind"].text() {
            "ProxmoxMachine" => json!({"spec": machine}),
            "MachineDeployment" => json!({"spec": Flavour::Current.strategy(2, 0)}),
            _ => json!({}),
        };
        lab.kube.create(patched(object, &patch)).await;
    }

    let live = async {
        expect_control_plane(&lab).await;
        live_a_pools_life(&lab, &hosts).await;
        lab.kube.write(Write::delete("machines", "lab1-control-plane")).await;
        until("no VM is left", async || pve.guests_in(&vmids).await.is_empty()).await;
    };
    tokio::select! {
        () = live => {}
        () = mirror(&lab, &pve, &hosts, &vmids) => unreachable!(),
    }
}

async fn live_a_pools_life(lab: &Lab, hosts: &[String; 2]) {
    let [first, second] = hosts.each_ref().map(String::as_str);
    let spread = || [workers_on(lab, first), workers_on(lab, second)];
    lab.kube.write(Write::pool_hosts(Some(&hosts.join(",")))).await;
    let stack = Stack::under_its_role(lab, "shared-hosts", &[]).await;
    let mut by_name = [first, second];
    by_name.sort_unstable();
    for group in expect_host_groups(lab, &stack.provider, &by_name).await {
        until("the group has room", async || {
            stack.provider.report(&group).await["headroom"].number() >= WORKERS as u64
        })
        .await;
    }

    apply(lab, &pods(WORKERS)).await;
    // One scan must see them together, to spread them evenly.
    lab.expect_pending_pods(WORKERS).await;
    let _autoscaler = stack.autoscaler(&[]).await;
    stack.expect_placed(WORKERS).await;
    until("the workers are ready", async || lab.ready_workers().await == WORKERS).await;
    assert_eq!(spread(), [2, 2], "{}", stack.provider.log());
    println!("scaled up");

    lab.kube.write(Write::pool_version(NEW)).await;
    expect_upgraded(lab, &stack.provider, NEW, WORKERS).await;
    stack.expect_placed(WORKERS).await;
    println!("upgraded");

    let mut drain = command(lab, &["drain", second]);
    drain.env_remove("PVE_AUTOSCALER_PVE_POLL_INTERVAL");
    assert_says(&with_no_worker_lost(lab, run(drain)).await, 0, &["2 of 2 moved"]);
    until("the drained host has no worker", async || spread() == [WORKERS, 0]).await;
    assert_says(&run(command(lab, &["uncordon", second])).await, 0, &[]);
    println!("drained");

    apply(lab, &pods(0)).await;
    until("the pool is empty", async || {
        lab.spread().await.is_empty() && spread() == [0, 0]
    })
    .await;
    let log = stack.provider.log();
    assert!(
        ["machine-failed", "replacement-failed", "DeletionFailed"]
            .iter()
            .all(|phrase| !log.contains(phrase)),
        "{log}"
    );
    // Any other problem is worth a look, though it is no failure.
    log.lines()
        .filter(|line| line.contains(r#""message":"Problem""#))
        .for_each(|line| println!("{line}"));
}

async fn with_no_worker_lost<T>(lab: &Lab, work: impl Future<Output = T>) -> T {
    let watching = until("the work ends", async || {
        assert!(lab.ready_workers().await >= WORKERS);
        false
    });
    tokio::select! {
        result = work => result,
        () = watching => unreachable!(),
    }
}
