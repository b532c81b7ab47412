//! The `cordon` and `uncordon` commands, and the write that `drain` shares with them.
//!
//! It is made with the operator's own rights, in each namespace where a provider watches.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use tokio::time::{self, Instant};

use super::{
    args::AskArgs,
    output::{Voice, note, say},
    sources::{self, Asking, Source, ask_all},
};
use crate::{
    app::questions::{
        Question,
        hosts::{HostSight, LookAtHost},
    },
    model::{
        base::ids::{HostName, ObjectKey},
        observed::host_states::{HOSTS_CONFIG_MAP, HostState},
    },
};

/// For each watch to show our write.
const WATCH_PATIENCE: Duration = Duration::from_secs(30);
const LOOK_INTERVAL: Duration = Duration::from_millis(200);

pub async fn cordon(args: AskArgs, host: HostName) -> anyhow::Result<()> {
    let mut audience = Audience::gather(args, host).await?;
    audience.expect_host()?;
    audience.expect_to_reach_all().await?;
    let was_draining = audience.has(HostState::Draining);
    audience.tell(HostState::Cordoned, Voice::Stdout).await?;
    if was_draining {
        say("That ends its drain.")?;
    }
    Ok(())
}

pub async fn uncordon(args: AskArgs, host: HostName) -> anyhow::Result<()> {
    let mut audience = Audience::gather(args, host).await?;
    // A host that has been retired still has its entry.
    if !audience.has(HostState::Cordoned) && !audience.has(HostState::Draining) {
        audience.expect_host()?;
    }
    audience.tell(HostState::Open, Voice::Stdout).await?;
    if audience.sights.iter().any(|sight| sight.is_in_maintenance) {
        say("PVE has it in maintenance mode, so it takes no VM until that ends.")?;
    }
    Ok(())
}

/// The clusters that a host's state has to reach.
pub struct Audience {
    pub host: HostName,
    pub sources: Vec<Source>,
    asking: Asking,
    /// What each source saw at first.
    sights: Vec<HostSight>,
    /// By the namespace in which their providers watch.
    watchers: BTreeMap<String, BTreeSet<ObjectKey>>,
}

impl Audience {
    pub async fn gather(args: AskArgs, host: HostName) -> anyhow::Result<Self> {
        let mut asking = Asking::new(args)?;
        let mut sources = sources::of_hosts(&mut asking, Some(&host)).await?;
        let sights = ask_all(&mut sources, || LookAtHost { host: host.clone() }).await?;
        let mut audience = Self {
            host,
            sources,
            asking,
            sights,
            watchers: BTreeMap::new(),
        };
        audience.find_watchers().await?;
        Ok(audience)
    }

    /// A provider tells us where it watches. Read directly, its pod does, or else the operator.
    async fn find_watchers(&mut self) -> anyhow::Result<()> {
        let is_told = self.asking.target.shared_namespace.is_some();
        let surroundings = self.asking.surroundings().await?;
        let shows_all_providers = surroundings.why_no_pods.is_none() && !surroundings.pods.is_empty();
        let mut in_doubt = Vec::new();
        for (source, sight) in self.sources.iter().zip(&self.sights) {
            let usual = source.shared_namespace();
            self.watchers.entry(usual.to_owned()).or_default();
            for cluster in &sight.clusters {
                let namespace = match (source, surroundings.shared_namespace_of(cluster)) {
                    (Source::Provider(_), _) => usual.to_owned(),
                    (Source::Direct(_), Some(of_its_pod)) => of_its_pod,
                    _ if is_told || cluster.namespace.as_deref() == Some(usual) => usual.to_owned(),
                    _ => {
                        in_doubt.extend((!shows_all_providers).then_some(cluster));
                        continue;
                    }
                };
                self.watchers.entry(namespace).or_default().insert(cluster.clone());
            }
        }
        ensure!(
            in_doubt.is_empty(),
            "this might miss {}, since it is unknown where their providers watch; give --shared-namespace",
            listed(in_doubt)
        );

        let is_left_out = |cluster: &&ObjectKey| {
            surroundings.pods_of(cluster).all(|pod| !pod.is_running)
                && self.watchers.values().all(|clusters| !clusters.contains(cluster))
        };
        let left_out = Vec::from_iter(surroundings.clusters.iter().filter(is_left_out));
        if shows_all_providers && !left_out.is_empty() {
            note(&format!(
                "warning: this does not cover {}, for which no provider is running",
                listed(left_out)
            ));
        }
        Ok(())
    }

    /// After a failure, the next try goes to the providers' pods as they are by then.
    pub async fn ask_all_again<Q: Question>(&mut self, question: impl Fn() -> Q) -> anyhow::Result<Vec<Q::Answer>> {
        let answers = ask_all(&mut self.sources, question).await;
        for source in self.sources.iter_mut().filter(|_| answers.is_err()) {
            source.find_again(&self.asking.target).await;
        }
        answers
    }

    /// For a question that follows our write, which one refused port-forward must not leave unanswered.
    pub async fn ask_all_patiently<Q: Question>(&mut self, question: impl Fn() -> Q) -> anyhow::Result<Vec<Q::Answer>> {
        let deadline = Instant::now() + WATCH_PATIENCE;
        loop {
            match self.ask_all_again(&question).await {
                Err(_) if Instant::now() < deadline => time::sleep(LOOK_INTERVAL).await,
                answers => return answers,
            }
        }
    }

    pub fn has(&self, state: HostState) -> bool {
        self.sights.iter().any(|sight| sight.declared == state)
    }

    pub fn expect_host(&self) -> anyhow::Result<()> {
        let why = self.sights.iter().find_map(|sight| sight.why_unknown.clone());
        why.map_or(Ok(()), |why| bail!(why))
    }

    /// A provider that may not read the ConfigMap would go on making VMs there.
    pub async fn expect_to_reach_all(&mut self) -> anyhow::Result<()> {
        let surroundings = self.asking.surroundings().await?;
        let mut deaf = BTreeSet::new();
        for (source, sight) in self.sources.iter().zip(&self.sights) {
            if matches!(source, Source::Provider(_)) {
                deaf.extend(sight.clusters.iter().filter(|_| !sight.may_read_states));
                continue;
            }
            for (namespace, clusters) in &self.watchers {
                for (cluster, pod) in clusters
                    .iter()
                    .filter_map(|key| Some((key, surroundings.pods_of(key).next()?)))
                {
                    if surroundings.api.may_watch_host_states(pod, namespace).await == Some(false) {
                        deaf.insert(cluster);
                    }
                }
            }
        }
        ensure!(
            deaf.is_empty(),
            "this would miss {}, whose provider may not read the ConfigMap {HOSTS_CONFIG_MAP}; set the chart's \
             drain.enabled. Nothing was changed",
            listed(deaf)
        );
        Ok(())
    }

    /// It has succeeded only once each source shows the state.
    pub async fn tell(&mut self, state: HostState, voice: Voice) -> anyhow::Result<()> {
        let host = &self.host.clone();
        let api = &self.asking.surroundings().await?.api;
        let mut done = Vec::new();
        for (index, (namespace, clusters)) in self.watchers.iter().enumerate() {
            let config_map = format!("the ConfigMap {namespace}/{HOSTS_CONFIG_MAP}");
            api.set_host_state(namespace, host, state).await.with_context(|| {
                let missed = listed(self.watchers.values().skip(index).flatten());
                format!("this misses {missed}, as {config_map} cannot be written")
            })?;
            done.extend(
                (!clusters.is_empty() || self.watchers.len() == 1)
                    .then(|| format!("{host} is {state}, in {config_map}, for {}.", listed(clusters))),
            );
        }

        let deadline = Instant::now() + WATCH_PATIENCE;
        loop {
            let sights = self.ask_all_patiently(|| LookAtHost { host: host.clone() }).await?;
            let behind = Vec::from_iter(
                sights
                    .iter()
                    .filter(|sight| sight.may_read_states && sight.declared != state),
            );
            if behind.is_empty() {
                return Ok(done.iter().try_for_each(|line| voice.say(line))?);
            }
            ensure!(
                Instant::now() < deadline,
                "{} does not see that {host} is {state}; something may be putting the ConfigMap {HOSTS_CONFIG_MAP} back, \
                 as GitOps does",
                listed(behind.iter().flat_map(|sight| &sight.clusters))
            );
            time::sleep(LOOK_INTERVAL).await;
        }
    }
}

fn listed<'a>(clusters: impl IntoIterator<Item = &'a ObjectKey>) -> String {
    let names = Vec::from_iter(clusters.into_iter().map(ToString::to_string));
    match names.as_slice() {
        [] => "no cluster".to_owned(),
        [only] => format!("cluster {only}"),
        several => format!("the clusters {}", several.join(", ")),
    }
}
