//! What a person has to mend in a pool.

use crate::model::{
    base::{labels::Labels, shell::quoted},
    groups::problems::{Problem, ProblemCode},
    observed::{
        notes::Duty,
        objects::{DEPLOYMENT_LABEL, MachineDeployment},
        pool::{MachineRule, POOL_HOSTS, POOL_LABEL, SYNCED},
        table::Table,
        world::World,
    },
    resolve::{
        host_templates::HostTemplate,
        pools::{ActivePool, Pool, PoolState, Role, drafts::PoolHost},
        template_copies::{CopyCommands, spare_vmids},
    },
};

pub fn of_pool(pool: &Pool, world: &World) -> Vec<Problem> {
    let mut problems = edits(pool);
    problems.extend(super::ownership::adoptable(pool, world));
    match &pool.state {
        PoolState::Active(active) => {
            problems.extend(unmatched(active, world));
            // A pattern is not expected to tell which hosts have the device.
            let is_expected = |host: &PoolHost| {
                let is_named = active
                    .settings
                    .patterns
                    .iter()
                    .any(|pattern| pattern.text == *host.name);
                matches!(host.template, HostTemplate::NoDevice(_)) && !is_named
            };
            let hosts = left_out(active, world).into_iter();
            problems.extend(hosts.filter(|(host, _)| !is_expected(host)).map(|(_, problem)| problem));
            problems.extend(missed_by_rules(
                pool,
                active,
                "MachineHealthCheck",
                &world.inventory.health_checks,
            ));
            problems.extend(missed_by_rules(
                pool,
                active,
                "MachineDrainRule",
                &world.inventory.drain_rules,
            ));
        }
        PoolState::Faulty { why, .. } => problems.push(Problem::new(
            ProblemCode::PoolUnreadable,
            format!("pool {} cannot be read: {why}", pool.name),
            "Correct its source. Until then its host groups stay as they are.",
        )),
        PoolState::Abandoned { .. } if pool.has_host_groups() => problems.push(abandoned(pool)),
        PoolState::Abandoned { .. } => {}
    }
    if let Some(error) = world.notes.failures.get(&Duty::HostGroups(pool.name.clone())) {
        problems.push(Problem::new(
            ProblemCode::PoolWriteFailed,
            format!("the host groups of pool {} cannot be written: {error}", pool.name),
            "For the rights, set the chart's pools.enabled, and list a bootstrap kind that it lacks in pools.extraBootstrapResources.",
        ));
    }
    problems
}

fn abandoned(pool: &Pool) -> Problem {
    let name = &pool.name;
    let way_back = format!(
        "`pve-autoscaler rebalance {}` moves the workers to {name}, adding each before it removes one",
        quoted(name)
    );
    let fix = match pool.origin() {
        Some(_) => format!("Put {POOL_HOSTS} back. To end the pool instead, {way_back}."),
        None => format!("Make the MachineDeployment {name} again. If it is to be no pool, {way_back}."),
    };
    let message = format!("pool {name} has lost its source or its annotation, so its host groups only shrink");
    Problem::new(ProblemCode::PoolAbandoned, message, fix)
}

fn edits(pool: &Pool) -> Vec<Problem> {
    let mut problems = Vec::new();
    for member in pool.members.iter().filter(|member| member.host.is_some()) {
        let name = member.deployment.meta.name();
        let (message, fix) = if member.deployment.annotations.contains_key(POOL_HOSTS) {
            (
                format!("{name} is a host group, so it cannot be the source of a pool"),
                format!("Remove its annotation {POOL_HOSTS}."),
            )
        } else if member.role == Role::Edited {
            (
                format!(
                    "host group {name} has another version or template than we gave it, so it is left alone and does not grow"
                ),
                "Undo that, and edit the pool's source instead.".to_owned(),
            )
        } else if pool.active().is_some_and(|active| active.has_drifted(member)) {
            (
                format!("host group {name} was edited, and the next change of the pool's source will undo that"),
                format!("Edit the source instead. To undo it now, remove the group's annotation {SYNCED}."),
            )
        } else {
            continue;
        };
        problems.push(Problem::new(ProblemCode::HostGroupEdited, message, fix));
    }
    problems
}

fn unmatched(active: &ActivePool, world: &World) -> Option<Problem> {
    let patterns = Some(active.unmatched_patterns(world)).filter(|patterns| !patterns.is_empty())?;
    let hosts = world.pve.resources.get()?.hosts.keys().map(|name| &**name);
    Some(Problem::new(
        ProblemCode::PoolHostUnknown,
        format!(
            "{} in {POOL_HOSTS} matches none of the hosts {}",
            patterns.join(", "),
            Vec::from_iter(hosts).join(", ")
        ),
        "Correct it, or remove it if that host was retired.",
    ))
}

/// The pool's hosts that cannot have their group, each with why.
pub fn left_out<'a>(active: &'a ActivePool, world: &World) -> Vec<(&'a PoolHost, Problem)> {
    if world.pve.resources.get().is_none() {
        return Vec::new();
    }
    // Each host is given its own VMID, so that all the commands can be run.
    let mut vmids = spare_vmids(world);
    let mut problems = Vec::new();
    for host in &active.hosts {
        let problem = match &host.draft {
            Some(draft) => draft.is_taken(world).then(|| {
                Problem::new(
                    ProblemCode::PoolNameTaken,
                    format!(
                        "{} is left out, as an object that we did not make is named {}",
                        host.name, draft.name
                    ),
                    "Rename that MachineDeployment or ProxmoxMachineTemplate.",
                )
            }),
            None => lacks_template(host, world, &mut vmids),
        };
        problems.extend(problem.map(|problem| (host, problem)));
    }
    problems
}

fn lacks_template(host: &PoolHost, world: &World, vmids: &mut impl Iterator<Item = u32>) -> Option<Problem> {
    let (why, fix) = match &host.template {
        HostTemplate::Found(_) | HostTemplate::Unknown => return None,
        HostTemplate::Uncopied(original, name) => {
            let commands = CopyCommands::new(world, original, name, &host.name, vmids.next()?);
            (
                format!(
                    "it has no template named {name}, and PVE cannot clone {} there",
                    original.vmid
                ),
                format!(
                    "On {}: `{}`. Then on {}: `{}`.",
                    original.host,
                    commands.on_source.join(" && "),
                    host.name,
                    commands.on_target.join(" && ")
                ),
            )
        }
        HostTemplate::NoDevice(mapping) => (
            format!("the PCI mapping {mapping} has no device there"),
            "If it has such a device, map it under Datacenter > Resource Mappings.".to_owned(),
        ),
        HostTemplate::OutOfReach(lost, name) => (
            match name {
                Some(name) => {
                    format!("the template's host {lost} is down, and no other template {name} can be cloned there")
                }
                None => format!("the template's host {lost} is down, and PVE does not tell its name"),
            },
            format!("Bring {lost} back, or name another template in the source's machine template."),
        ),
        HostTemplate::Several(vmids) => (
            format!(
                "several templates match: {}",
                Vec::from_iter(vmids.iter().map(u32::to_string)).join(", ")
            ),
            "Give all but one another name and other tags, with `qm set VMID --name NAME --delete tags`.".to_owned(),
        ),
        HostTemplate::NoOriginal(wanted) => (
            format!("PVE lacks {wanted}"),
            "Correct the source's machine template.".to_owned(),
        ),
    };
    Some(Problem::new(
        ProblemCode::PoolHostLeftOut,
        format!("{} is left out, as {why}", host.name),
        fix,
    ))
}

/// Cluster API labels each Machine with its own MachineDeployment's name, so a rule that selects the source by that
/// name misses the host groups. A further rule that selects only those is the cure.
fn missed_by_rules(pool: &Pool, active: &ActivePool, kind: &str, rules: &Table<MachineRule>) -> Option<Problem> {
    if rules.is_empty() {
        return None;
    }
    let current = pool.members.iter().find(|member| member.role == Role::Current)?;
    let of_source = machine_labels(&active.source);
    let of_copy = machine_labels(&current.deployment);
    let selects = |rule: &MachineRule, labels| rule.selectors.iter().any(|selector| selector.matches(labels));
    let mut only_of_source = rules
        .values()
        .filter(|rule| selects(rule, &of_source) && !selects(rule, &of_copy));
    let has_a_twin = |rule: &MachineRule| {
        let mut of_host_groups = rules.values().filter(|other| selects(other, &of_copy));
        of_host_groups.any(|other| other.effect == rule.effect)
    };
    let missing = only_of_source.find(|rule| !has_a_twin(rule))?;
    Some(Problem::new(
        ProblemCode::PoolNotSelected,
        format!(
            "{kind} {} selects the Machines of {}, and none with the same settings selects those of its host groups",
            missing.meta.name(),
            pool.name
        ),
        format!(
            "Add one like it, with the selector matchLabels: {{{POOL_LABEL}: {:?}}}.",
            pool.name
        ),
    ))
}

fn machine_labels(deployment: &MachineDeployment) -> Labels {
    let mut labels = deployment.machine_labels.clone();
    labels.insert(DEPLOYMENT_LABEL.to_owned(), deployment.meta.name().to_owned());
    labels
}
