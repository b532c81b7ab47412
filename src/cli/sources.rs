//! Whom a command asks: the running providers, or else caches that it fills itself.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, bail, ensure};
use futures::future::{join_all, try_join_all};

use super::{
    Usage,
    args::{AskArgs, SourceArgs},
    config::Config,
    output::note,
    remote::{Provider, Route},
    settings::{self, Target},
    surroundings::Surroundings,
};
use crate::{
    app::{
        Session, Settings,
        questions::{
            Question,
            hosts::{IdentifyPve, blind_spot},
        },
    },
    model::base::ids::{HostName, ObjectKey},
};

pub enum Source {
    Provider(Box<Provider>),
    Direct(Box<Session>),
}

impl Source {
    pub async fn ask<Q: Question>(&mut self, question: Q) -> anyhow::Result<Q::Answer> {
        match self {
            Self::Provider(provider) => provider.ask(question).await,
            Self::Direct(session) => {
                let reader = session.reader();
                tokio::select! {
                    answer = question.answer(&reader) => answer,
                    failure = session.tasks.failure() => Err(failure),
                }
            }
        }
    }

    /// After a failure: its pod may have been replaced. If no other is found, it stays as it is.
    pub async fn find_again(&mut self, target: &Target) {
        let Self::Provider(provider) = self else { return };
        let cluster = provider.introduction.cluster.clone();
        if matches!(provider.route, Route::Pod(..))
            && let Ok(surroundings) = Surroundings::look(target).await
            && let Ok(Some(found)) = running(&surroundings, |found| *found == cluster)
                .await
                .map(|mut found| found.pop())
        {
            **provider = found;
        }
    }

    /// Read directly for a command about the hosts, it may have no name.
    pub fn cluster(&self) -> &ObjectKey {
        match self {
            Self::Provider(provider) => &provider.introduction.cluster,
            Self::Direct(session) => &session.cache.policy.cluster,
        }
    }

    /// Where it watches the hosts' states.
    pub fn shared_namespace(&self) -> &str {
        match self {
            Self::Provider(provider) => &provider.introduction.shared_namespace,
            Self::Direct(session) => &session.cache.policy.shared_namespace,
        }
    }
}

/// Each one's answer, in their order.
pub async fn ask_all<Q: Question>(sources: &mut [Source], question: impl Fn() -> Q) -> anyhow::Result<Vec<Q::Answer>> {
    try_join_all(sources.iter_mut().map(|source| source.ask(question()))).await
}

/// The command line, and what has been found out from it.
pub struct Asking {
    pub target: Target,
    pub server: Option<String>,
    is_direct: bool,
    args: SourceArgs,
    file: Config,
    surroundings: Option<Surroundings>,
}

impl Asking {
    pub fn new(AskArgs { direct, server, source }: AskArgs) -> anyhow::Result<Self> {
        let file = settings::load(&source)?;
        Ok(Self {
            target: Target::new(&source, &file),
            server: server.filter(|_| !direct),
            is_direct: direct,
            args: source,
            file,
            surroundings: None,
        })
    }

    /// `--server` alone needs no kubeconfig, so this waits until somebody asks.
    pub async fn surroundings(&mut self) -> anyhow::Result<&Surroundings> {
        let surroundings = match self.surroundings.take() {
            Some(known) => known,
            None => Surroundings::look(&self.target).await?,
        };
        Ok(self.surroundings.insert(surroundings))
    }

    /// A provider would answer by its own settings, so one of the operator's would silently do nothing.
    async fn why_direct(&mut self) -> anyhow::Result<Option<String>> {
        Ok(if self.is_direct {
            Some("--direct is given".to_owned())
        } else if let Some(flag) = self.args.own_setting() {
            Some(format!("{flag} is set"))
        } else {
            let is_in_a_pod = self.surroundings().await?.connection.is_a_pods_own();
            is_in_a_pod.then(|| "this runs in a pod".to_owned())
        })
    }

    async fn why_no_provider(&mut self) -> anyhow::Result<String> {
        Ok(match &self.surroundings().await?.why_no_pods {
            Some(_) => "the providers' pods cannot be listed".to_owned(),
            None => "no provider is running".to_owned(),
        })
    }

    /// For reading directly. The namespaces are those of `cluster` and its provider, where the operator has named none.
    async fn settings_near(&mut self, cluster: Option<&ObjectKey>) -> anyhow::Result<(SourceArgs, Config)> {
        let mut args = self.args.clone();
        if let Some(cluster) = cluster {
            let of_its_provider = self.surroundings().await?.shared_namespace_of(cluster);
            args.namespace = self
                .target
                .namespace
                .clone()
                .or(cluster.namespace.as_deref().map(String::from));
            args.shared_namespace = self.target.shared_namespace.clone().or(of_its_provider);
        }
        Ok((args, std::mem::take(&mut self.file)))
    }
}

/// For a command about one cluster.
pub async fn of_cluster(asking: &mut Asking) -> anyhow::Result<Source> {
    if let Some(url) = &asking.server {
        return at_url(url).await;
    }
    let target = asking.target.clone();
    let cluster = asking.surroundings().await?.cluster(&target)?;
    let why = match asking.why_direct().await? {
        Some(why) => why,
        None => match running(asking.surroundings().await?, |found| *found == cluster)
            .await?
            .pop()
        {
            Some(provider) => return Ok(Source::Provider(Box::new(provider))),
            None => asking.why_no_provider().await?,
        },
    };
    let (mut args, file) = asking.settings_near(Some(&cluster)).await?;
    args.cluster_name = Some(cluster.name.to_string());
    direct(Settings::for_reading(args, file)?, &why).await
}

/// For a command about the hosts: every provider on one PVE cluster. `host` is one that it must have.
pub async fn of_hosts(asking: &mut Asking, host: Option<&HostName>) -> anyhow::Result<Vec<Source>> {
    if let Some(url) = &asking.server {
        return Ok(vec![at_url(url).await?]);
    }
    let target = asking.target.clone();
    let only_namespace = asking.args.all_namespaces == Some(false);
    let surroundings = asking.surroundings().await?;
    let chosen = surroundings.cluster(&target).ok();
    let near = chosen.clone().or_else(|| surroundings.clusters.first().cloned());

    let why = match asking.why_direct().await? {
        Some(why) => why,
        None => {
            let namespace = near.as_ref().and_then(|cluster| cluster.namespace.as_ref());
            let is_wanted = |cluster: &ObjectKey| !only_namespace || cluster.namespace.as_ref() == namespace;
            let providers = running(asking.surroundings().await?, is_wanted).await?;
            if !providers.is_empty() {
                let providers = on_one_pve(providers, host, chosen.as_ref()).await?;
                return Ok(providers.into_iter().map(Box::new).map(Source::Provider).collect());
            }
            asking.why_no_provider().await?
        }
    };
    let (args, file) = asking.settings_near(near.as_ref()).await?;
    Ok(vec![direct(Settings::for_hosts(args, file)?, &why).await?])
}

async fn at_url(url: &str) -> anyhow::Result<Source> {
    let provider = Route::Url(url.to_owned()).meet().await?.when_ready()?;
    Ok(Source::Provider(Box::new(provider)))
}

async fn direct(settings: Settings, why: &str) -> anyhow::Result<Source> {
    let session = Session::start(settings).await;
    let mut session = session.with_context(|| format!("{why}, and reading directly fails"))?;
    let snapshot = session.synced().await?;
    // As a comment, since `generate` has commands for a shell on standard error.
    note(&format!(
        "# {why}, so this reads Kubernetes and PVE itself, with its own settings."
    ));
    if let Some(why) = blind_spot(&snapshot.world).filter(|_| snapshot.world.policy.every_cluster) {
        note(&format!("warning: {why}"));
    }
    Ok(Source::Direct(Box::new(session)))
}

/// One for each wanted cluster that has any: of its replicas, the one that cluster-autoscaler calls.
async fn running(surroundings: &Surroundings, is_wanted: impl Fn(&ObjectKey) -> bool) -> anyhow::Result<Vec<Provider>> {
    let pods = surroundings.pods.iter();
    let pods = Vec::from_iter(pods.filter(|pod| pod.is_running && pod.cluster.as_ref().is_none_or(&is_wanted)));
    let meetings = pods
        .iter()
        .map(|pod| Route::Pod(surroundings.connection.clone(), (*pod).clone()).meet());

    let mut by_cluster: BTreeMap<ObjectKey, Vec<_>> = BTreeMap::new();
    for (pod, met) in pods.iter().zip(join_all(meetings).await) {
        let (cluster, met) = match (met, &pod.cluster) {
            (Ok(provider), _) => (provider.introduction.cluster.clone(), provider.when_ready()),
            (Err(error), Some(cluster)) => (cluster.clone(), Err(error)),
            // It may be the very one that we need.
            (Err(error), None) => return Err(error),
        };
        by_cluster.entry(cluster).or_default().push((&pod.key, met));
    }
    by_cluster.retain(|cluster, _| is_wanted(cluster));

    let choose = |(cluster, replicas): (ObjectKey, Vec<(&ObjectKey, anyhow::Result<Provider>)>)| {
        // Anybody who may make a pod can give it our labels, and would then be believed.
        let namespaces = BTreeSet::from_iter(replicas.iter().filter_map(|(pod, _)| pod.namespace.as_deref()));
        ensure!(
            namespaces.len() == 1,
            "pods in the namespaces {} all claim to be the provider of {cluster}; remove the wrong ones, or use --server or --direct",
            Vec::from_iter(namespaces).join(", ")
        );
        let rank = |met: &anyhow::Result<Provider>| met.as_ref().ok().map(|provider| provider.introduction.is_leading);
        let best = replicas.into_iter().map(|(_, met)| met).max_by_key(rank);
        best.context("no replica is left")?
    };
    by_cluster.into_iter().map(choose).collect()
}

async fn on_one_pve(
    providers: Vec<Provider>,
    host: Option<&HostName>,
    chosen: Option<&ObjectKey>,
) -> anyhow::Result<Vec<Provider>> {
    if providers.len() == 1 {
        return Ok(providers);
    }
    let identities = try_join_all(providers.iter().map(|provider| provider.ask(IdentifyPve {}))).await?;
    let mut all = Vec::from_iter(providers.into_iter().zip(identities));
    // A host that none of them has may have been retired, and each can say more about that.
    if let Some(host) = host.filter(|host| all.iter().any(|(_, pve)| pve.hosts.contains(*host))) {
        all.retain(|(_, pve)| pve.hosts.is_empty() || pve.hosts.contains(host));
    }

    let are_all_on_one = all
        .iter()
        .all(|(_, ours)| all.iter().all(|(_, theirs)| ours.may_be(theirs)));
    if !are_all_on_one {
        let named = all
            .iter()
            .find(|(provider, _)| Some(&provider.introduction.cluster) == chosen);
        let Some(named) = named.map(|(_, pve)| pve.clone()) else {
            let clusters = Vec::from_iter(
                all.iter()
                    .map(|(provider, _)| provider.introduction.cluster.to_string()),
            );
            bail!(Usage(format!(
                "the clusters {} are on different PVE clusters; say which you mean, with --cluster-name of any cluster on it",
                clusters.join(", ")
            )));
        };
        all.retain(|(_, pve)| pve.may_be(&named));
    }
    Ok(all.into_iter().map(|(provider, _)| provider).collect())
}
