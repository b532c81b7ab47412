//! CPUs, and the number of clones at a time.

use super::Context;
use crate::model::{
    base::{ids::HostName, limit_name::LimitName},
    capacity::{
        budget::{BudgetKey, BudgetUse},
        check::Check,
    },
};

pub fn vcpus(context: &Context<'_>, host: &HostName) -> Vec<Check> {
    let (Some(usage), Some(vcpus)) = (context.usage(host), context.placement.vcpus) else {
        return Vec::new();
    };
    let cpus = usage.cpus;
    if let Some(cores) = context.placement.cores.filter(|cores| *cores > cpus) {
        let detail = format!("PVE will not start a VM of {cores} vCPUs on the {cpus} CPUs of {host}");
        return vec![Check::block(detail, "Lower the machine template's cores or sockets.")];
    }
    let Some(ratio) = context.admission.vcpus_per_cpu() else {
        return vec![Check::pass(format!("{vcpus} vCPUs fit the {cpus} CPUs of {host}"))];
    };
    let counted = usage.guests.values().filter(|guest| context.admission.counts(guest));
    let running: u64 = counted.map(|guest| u64::from(guest.vcpus)).sum();
    let on_the_way = context.ledger.host(host).vcpus;
    let left = (u64::from(cpus) * u64::from(ratio)).saturating_sub(running + u64::from(on_the_way));
    let check = Check::uses(
        BudgetUse {
            key: BudgetKey::Host(host.clone(), LimitName::Vcpu),
            left,
            cost: vcpus.into(),
            affects_placement: true,
        },
        format_args!("{host}: {cpus} CPUs x {ratio} - {running} vCPUs running - {on_the_way} on the way = {left}"),
        vcpus,
    );
    vec![check.with_fix(context.admission.advice())]
}

/// Containers are left out: one with no `cores` reports every CPU of its host.
pub fn commit(context: &Context<'_>, host: &HostName) -> Vec<Check> {
    let ceiling = context.world.policy.host(host).max_vcpu_commit;
    let (Some(ceiling), Some(usage), Some(vcpus)) = (ceiling, context.usage(host), context.placement.vcpus) else {
        return Vec::new();
    };
    let (cpus, percent) = (usage.cpus, ceiling.percent);
    let vms = usage.running().filter(|guest| !guest.container);
    let running: u64 = vms.map(|guest| u64::from(guest.vcpus)).sum();
    let on_the_way = context.ledger.host(host).unstarted_vcpus;
    let left = ceiling.of(cpus.into()).saturating_sub(running + u64::from(on_the_way));
    let check = Check::uses(
        BudgetUse::new(BudgetKey::VcpuCommit(host.clone()), left, vcpus.into()),
        format_args!("{host}: {cpus} CPUs x {percent}% - {running} vCPUs running - {on_the_way} on the way = {left}"),
        vcpus,
    );
    vec![check.with_fix("Stop or shrink VMs, or raise the host's maxVcpuCommit.")]
}

pub fn clones(context: &Context<'_>, host: &HostName) -> Vec<Check> {
    let Some(cap) = context.world.policy.host(host).max_clones else {
        return Vec::new();
    };
    let running = context.ledger.host(host).clones;
    let left = cap.saturating_sub(running);
    let check = Check::uses(
        BudgetUse::new(BudgetKey::Host(host.clone(), LimitName::ClonesInFlight), left.into(), 1),
        format_args!("{host}: {cap} clones at a time - {running} under way = {left}"),
        1,
    );
    vec![check.with_fix("Wait for the clones to finish, or raise maxClonesInFlight.")]
}
