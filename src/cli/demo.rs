//! The `demo` command: this very program, serving the reference lab as one pool.

use std::{env, time::Duration};

use super::{
    output::{self, Style, Tone},
    remote::Route,
    status,
};
use crate::{
    app::server::termination,
    lab::{
        Lab, Options, caller,
        kube::{Flavour, Object, Write},
        pool::{POOL_HOSTS, SOURCE},
        provider::Provider,
        until,
    },
    model::{
        base::units::count,
        observed::pool::POOL_MAX_SKEW,
        views::{
            pool::{PoolHostReport, PoolReport},
            report::Report,
        },
    },
};

const PODS: usize = 16;
const PODS_PER_WORKER: usize = 2;
const NEW_VERSION: &str = "v1.35.0";
/// Slow enough to follow.
const CLONE_STAGE: Duration = Duration::from_millis(400);

struct Demo {
    provider: Provider,
    lab: Lab,
    style: Style,
}

pub async fn run(keep: bool) -> anyhow::Result<()> {
    let stop = termination()?;
    let show = async {
        let lab = Lab::start(Options {
            real: false,
            ..Options::with_a_source(Flavour::Current)
        })
        .await;
        lab.pve().stage = CLONE_STAGE;
        let provider = Provider::start(&lab, lab.command(&env::current_exe()?).arg("serve")).await;
        let demo = Demo {
            provider,
            lab,
            style: Style::of_stdout(),
        };
        demo.play().await?;
        if keep {
            demo.invite()?;
            std::future::pending::<()>().await;
        }
        Ok(())
    };
    tokio::select! {
        result = show => result,
        () = stop => Ok(()),
    }
}

fn say(text: &str) -> std::io::Result<()> {
    output::print(&format!("{text}\n"))
}

impl Demo {
    async fn play(&self) -> anyhow::Result<()> {
        say("This is the real provider, with a simulated PVE and stand-ins for Cluster API and CAPMOX.")?;
        say("A small gRPC client plays cluster-autoscaler's part. Each worker has 2 GiB and takes two pods.")?;

        self.heading(&format!(
            "1. The MachineDeployment {SOURCE} gets the annotation {POOL_HOSTS}: \"*\"."
        ))?;
        self.lab.kube.write(Write::pool_hosts(Some("*"))).await;
        self.wait_for_groups(2).await;
        self.show_pool().await?;

        self.heading(&format!("2. {PODS} pods are pending, and both hosts have room."))?;
        self.scale_up().await?;
        self.scale_to_zero().await?;

        self.heading(&format!(
            "3. The same {PODS} pods, but a stopped VM now holds most of pv1-1."
        ))?;
        self.lab.leave_room_for("pv1-1", 1);
        self.scan_until("the provider sees that VM", |pool| pool.hosts[0].headroom == 1)
            .await;
        self.explain("Why only one").await?;
        self.scale_up().await?;
        self.explain("Why no more").await?;

        self.heading("4. A third host joins the PVE cluster. Nothing is edited.")?;
        self.lab.pve().join(3);
        self.wait_for_groups(3).await;
        self.show_pool().await?;

        self.heading(&format!(
            "5. The version of {SOURCE} becomes {NEW_VERSION}, and pv1-1 is still full."
        ))?;
        self.upgrade().await?;

        self.heading(&format!(
            "6. Most of the pool is on one host, so {SOURCE} gets {POOL_MAX_SKEW}: \"1\"."
        ))?;
        self.even_out().await?;
        self.tables().await?;
        Ok(say(&format!("VMs refused: {}.", self.lab.refused().len()))?)
    }

    fn heading(&self, text: &str) -> std::io::Result<()> {
        say(&format!("\n{}", self.style.paint(Tone::Bold, text)))
    }

    async fn report(&self) -> anyhow::Result<Report> {
        Route::Url(self.provider.http.clone()).report().await
    }

    fn indented(lines: &[String]) -> std::io::Result<()> {
        let lines = lines.iter().map(|line| format!("   {line}").trim_end().to_owned());
        say(&Vec::from_iter(lines).join("\n"))
    }

    async fn show_pool(&self) -> anyhow::Result<()> {
        Ok(Self::indented(&status::text::pools_by_host(
            &self.report().await?,
            self.style,
        ))?)
    }

    async fn tables(&self) -> anyhow::Result<()> {
        say("")?;
        Self::indented(&status::text::tables(&self.report().await?, self.style))?;
        Ok(say("")?)
    }

    async fn explain(&self, question: &str) -> anyhow::Result<()> {
        let report = self.report().await?;
        let groups = report.groups.iter().filter(|group| group.name.contains("pv1-1"));
        for limit in groups.filter_map(|group| group.binding()) {
            say(&format!(
                "   {question} on pv1-1? The limit is {}:\n     {}",
                limit.name, limit.detail
            ))?;
        }
        Ok(())
    }

    /// Scans as cluster-autoscaler does, until the pool is as wanted.
    async fn scan_until(&self, what: &str, is_reached: impl Fn(&PoolReport) -> bool) {
        until(what, async || {
            let has_scanned = self.provider.refresh().await.is_ok();
            has_scanned
                && self
                    .report()
                    .await
                    .is_ok_and(|report| report.pools.iter().any(&is_reached))
        })
        .await;
    }

    async fn wait_for_groups(&self, hosts: usize) {
        self.scan_until("each host has a group with its room", |pool| {
            let is_settled = |host: &&PoolHostReport| !host.planned && (host.headroom > 0 || host.machines > 0);
            pool.hosts.iter().filter(is_settled).count() == hosts
        })
        .await;
    }

    async fn scale_up(&self) -> anyhow::Result<()> {
        let mut plan = self.provider.scale_up(PODS / PODS_PER_WORKER).await?;
        plan.retain(|(group, _)| group != SOURCE);
        let split = Vec::from_iter(plan.iter().map(|(_, added)| added.to_string())).join(" + ");
        say(&format!(
            "   One scan gives {} workers.",
            self.style.paint(Tone::Good, &split)
        ))?;
        for (group, added) in plan {
            self.lab.reach(&group, added.try_into()?).await;
        }
        self.wait_for_readings().await;
        self.show_pool().await
    }

    async fn scale_to_zero(&self) -> anyhow::Result<()> {
        for group in self.lab.of_host_groups("machinedeployments").await {
            for node in self.lab.nodes(group.name()).await {
                self.provider.delete(group.name(), caller::real(&node)).await?;
            }
            self.lab.reach(group.name(), 0).await;
        }
        self.wait_for_readings().await;
        Ok(say(&format!(
            "   The pods end, and {} idle workers are removed by name.",
            self.lab.removed().len()
        ))?)
    }

    async fn upgrade(&self) -> anyhow::Result<()> {
        self.lab.pve().stage = CLONE_STAGE / 4;
        self.lab.kube.write(Write::pool_version(NEW_VERSION)).await;
        let mut fewest_ready = usize::MAX;
        for left in (0..u32::try_from(PODS / PODS_PER_WORKER)?).rev() {
            until("one more Machine is replaced", async || {
                fewest_ready = fewest_ready.min(self.lab.ready_workers().await);
                let machines = self.lab.of_host_groups("machines").await;
                let outdated = machines
                    .iter()
                    .filter(|machine| machine["spec"]["version"] != NEW_VERSION);
                self.provider.refresh().await.is_ok() && count(outdated) <= left
            })
            .await;
            say(&format!("   {}", self.lab.spread().await))?;
        }
        until("the old groups are gone", async || {
            self.provider.refresh().await.is_ok()
                && self.provider.groups().await.len() == self.lab.pve().hosts.len() + 1
        })
        .await;
        self.wait_for_readings().await;
        Ok(say(&format!(
            "   Never fewer than {} workers were ready.",
            self.style.paint(Tone::Good, &fewest_ready.to_string())
        ))?)
    }

    async fn even_out(&self) -> anyhow::Result<()> {
        self.lab.kube.write(Write::pool_max_skew(1)).await;
        self.scan_until("the hosts with room are even", |pool| {
            let with_room = || {
                pool.hosts
                    .iter()
                    .filter(|host| host.headroom > 0)
                    .map(|host| host.machines)
            };
            pool.moves.is_none() && with_room().max() <= with_room().min().map(|fewest| fewest + 1)
        })
        .await;
        self.wait_for_readings().await;
        say("   The provider moves one worker at a time, each once its replacement is ready.")?;
        self.show_pool().await
    }

    /// Until the provider shows exactly the workers that PVE has.
    async fn wait_for_readings(&self) {
        until("the provider has read the hosts", async || {
            let Ok(report) = self.report().await else {
                return false;
            };
            let pve = self.lab.pve();
            let actual = |host: &str| {
                pve.on(host)
                    .filter(|(_, guest)| !guest.template)
                    .map(|(_, guest)| guest.memory)
                    .sum::<u64>()
            };
            report.hosts.iter().all(|host| {
                host.memory
                    .is_some_and(|m| m.on_the_way.0 == 0 && (m.workers + m.other_guests).0 == actual(&host.name))
            })
        })
        .await;
    }

    fn invite(&self) -> std::io::Result<()> {
        let (Self { provider, lab, .. }, kubeconfig) = (self, self.lab.path("admin-kubeconfig"));
        let cloud_config = lab.write("cloud-config.yaml", &format!("address: {}\n", provider.grpc));
        let exports = lab
            .environment()
            .into_iter()
            .map(|(name, value)| format!("export {name}='{value}'\n"));
        let environment = lab.write("env.sh", &exports.collect::<String>());
        self.heading("The lab stays up until Ctrl-C.")?;
        say(&format!(
            "   Status page   {http}\n   gRPC          {grpc}\n   Kubeconfig    {kubeconfig}\n   Cloud config  {cloud_config}\n\n\
             Try:\n   . {environment} && pve-autoscaler doctor\n   kubectl --kubeconfig {kubeconfig} get machinedeployments\n   \
             grpcurl -plaintext {grpc} clusterautoscaler.cloudprovider.v1.externalgrpc.CloudProvider/NodeGroups\n   \
             cluster-autoscaler --cloud-provider=externalgrpc --cloud-config={cloud_config} --kubeconfig={kubeconfig} \
             --kube-api-content-type=application/json --leader-elect=false --address=127.0.0.1:8085 --enforce-node-group-min-size\n\
             The lab has no scheduler, so raise the min-size annotation of {SOURCE} to see cluster-autoscaler act.",
            http = provider.http,
            grpc = provider.grpc,
        ))
    }
}
