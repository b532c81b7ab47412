//! The `drain` command. It writes one entry of the ConfigMap, and each cluster's provider does the rest.

use std::{collections::BTreeMap, process::ExitCode, slice, sync::Arc, time::Duration};

use futures::future::join_all;

use super::{
    args::ProgressArgs,
    hosts::{known_host, set_state, warn_of_blind_spots},
    output::{exit_code, note, say},
    plan::describe,
    progress::{self, Ending, Standing},
};
use crate::{
    app::{Session, Settings},
    model::{
        base::{ids::HostName, shell::quoted},
        observed::{host_states::HostState, pve::VmLocation, world::World},
        plan::evacuation::{Departure, evacuate},
        resolve::residents::residents,
        snapshot::Snapshot,
        views::drain::{Occupancy, Progress, dependents, quorum_warning},
    },
};

/// For our own watch to show our write.
const WATCH_PATIENCE: Duration = Duration::from_secs(30);

pub async fn run(settings: Settings, host: &str, force: bool, progress: ProgressArgs) -> anyhow::Result<ExitCode> {
    let mut session = Session::start(settings).await?;
    let snapshot = session.synced().await?;
    let host = known_host(&snapshot.world, host)?;
    let world = examine(&session, &snapshot, &host).await;
    warn_of_blind_spots(&world);

    let (evacuation, _) = evacuate(&world, &host, Departure::Drain);
    describe(&host, &evacuation).iter().try_for_each(|line| say(line))?;
    if progress.dry_run || progress.no_wait {
        for warning in dependents(&world, &host)
            .into_iter()
            .chain(quorum_warning(&world, &host))
        {
            note(&format!("warning: {warning}"));
        }
    }
    if progress.dry_run {
        return Ok(exit_code(evacuation.fits()));
    }
    // Running it again only follows the drain, so that needs no --force.
    anyhow::ensure!(
        evacuation.fits() || force || world.declared_state(&host) == HostState::Draining,
        "not every worker can be moved, so nothing was changed; mend that, or use --force to move those that can"
    );
    set_state(&session, &host, HostState::Draining).await?;
    if progress.no_wait {
        return Ok(ExitCode::SUCCESS);
    }

    let seen = session.wait(|snapshot| snapshot.world.is_draining(&host));
    if let Ok(result) = tokio::time::timeout(WATCH_PATIENCE, seen).await {
        result?;
    }
    let ending = progress::follow(&mut session, progress.timeout, |snapshot| standing(snapshot, &host)).await?;
    anyhow::ensure!(
        session.cache.snapshot().world.is_draining(&host),
        "{host} is no longer draining, so its other workers stay"
    );
    let is_drained = ending != Ending::Interrupted && conclude(&session, &host).await?;
    if !is_drained {
        say(&format!(
            "The drain goes on. `pve-autoscaler uncordon {}` ends it.",
            quoted(&host)
        ))?;
    }
    Ok(exit_code(is_drained))
}

/// The world with all that can keep one of the host's workers: its VM, its volumes and its pods.
async fn examine(session: &Session, snapshot: &Snapshot, host: &HostName) -> World {
    let mut workers = Vec::from_iter(residents(&snapshot.world, &snapshot.machines));
    workers.retain(|resident| resident.host == host && !resident.machine.control_plane);
    let vmids = workers.iter().filter_map(|worker| worker.proxmox_machine.vmid);
    session
        .read_vms(vmids.map(|vmid| VmLocation {
            host: host.clone(),
            vmid,
        }))
        .await;

    let mut by_cluster = BTreeMap::<_, Vec<_>>::new();
    for machine in workers
        .iter()
        .map(|worker| worker.machine)
        .filter(|machine| machine.node_ref.is_some())
    {
        by_cluster.entry(&machine.cluster).or_default().push(machine);
    }
    let looks = join_all(
        by_cluster
            .iter()
            .map(|(cluster, machines)| session.look_into(cluster, machines)),
    )
    .await;
    let mut world = session.cache.world();
    for (cluster, look) in by_cluster.into_keys().zip(looks) {
        match look {
            Ok(workload) => drop(world.workloads.insert(cluster.clone(), Arc::new(workload))),
            Err(error) => note(&format!(
                "warning: a volume or a pod may keep a worker of cluster {cluster}, which was not checked: {error:#}. \
                 --workload-kubeconfig gives another way in."
            )),
        }
    }
    world
}

fn standing(snapshot: &Snapshot, host: &HostName) -> Standing {
    let occupancy = Occupancy::of(snapshot, host);
    let details = occupancy
        .workers
        .iter()
        .map(|worker| format!("{}: {}", worker.machine, worker.detail));
    Standing {
        left: occupancy.workers.len(),
        is_moving: occupancy.has(Progress::Moving),
        is_over: !occupancy.may_change() || !snapshot.world.is_draining(host),
        details: details.collect(),
    }
}

/// Says what stays, by a fresh reading. Returns whether the host holds no worker.
async fn conclude(session: &Session, host: &HostName) -> anyhow::Result<bool> {
    session.poller.reread(slice::from_ref(host)).await;
    let snapshot = session.cache.publish();
    let occupancy = Occupancy::of(&snapshot, host);
    let stays = occupancy.what_stays();
    let dependents = dependents(&snapshot.world, host);
    if stays.is_empty() && !dependents.is_empty() {
        say(&format!("{host} is empty."))?;
    } else if stays.is_empty() {
        say(&format!("{host} is empty, and safe to reboot."))?;
    } else {
        say(&format!("Still on {host}:"))?;
        stays.iter().try_for_each(|line| say(&format!("  {line}")))?;
    }
    for warning in dependents.into_iter().chain(quorum_warning(&snapshot.world, host)) {
        note(&format!("warning: {warning}"));
    }
    Ok(occupancy.is_drained())
}
