//! The `why` command: each group's answer to one pod, or what keeps all the pending ones waiting.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::bail;

use super::{
    Usage,
    args::{AskArgs, Output},
    output::{self, Style, Tone, columns, plain},
    sources::{self, Asking},
};
use crate::{
    app::questions::why::{ExplainPending, ExplainPod},
    model::{
        base::ids::ObjectKey,
        views::{
            pending::Pending,
            why::{Answer, Outlook, Why},
        },
    },
};

pub async fn run(args: AskArgs, pod: Option<String>, format: Output) -> anyhow::Result<()> {
    let mut asking = Asking::new(args)?;
    let Some(text) = pod else {
        let pending = sources::of_cluster(&mut asking).await?.ask(ExplainPending {}).await?;
        return output::emit(&pending, format, |style| of_pending(&pending, style));
    };
    let (namespace, name) = text.split_once('/').unwrap_or(("default", &text));
    let pod = ObjectKey::namespaced(namespace, name);
    if !pod.is_well_formed() {
        bail!(Usage(format!("{text:?} is no pod's name; give POD or NAMESPACE/POD")));
    }
    if asking.server.is_none() {
        expect_a_clusters_namespace(&mut asking, name).await?;
    }
    let why = sources::of_cluster(&mut asking).await?.ask(ExplainPod { pod }).await?;
    output::emit(&why, format, |style| of_pod(&why, style))
}

/// By `kubectl`'s habit, `-n` would be the pod's.
async fn expect_a_clusters_namespace(asking: &mut Asking, pod: &str) -> anyhow::Result<()> {
    let Some(namespace) = asking.target.namespace.clone() else {
        return Ok(());
    };
    let clusters = &asking.surroundings().await?.clusters;
    let is_there = |cluster: &ObjectKey| cluster.namespace.as_deref() == Some(&namespace);
    if !clusters.is_empty() && !clusters.iter().any(is_there) {
        bail!(Usage(format!(
            "-n is the Cluster's namespace, and {namespace} has none; name the pod as {namespace}/{pod}"
        )));
    }
    Ok(())
}

fn of_pod(why: &Why, style: Style) -> Vec<String> {
    let pod = &why.pod;
    let headline = match (&why.node, why.outlook) {
        (Some(node), _) => format!("Pod {pod} has the Node {node} already. For another like it:"),
        (None, Outlook::CanGrow) => format!("A node can be added for pod {pod}. If none is, read its Events."),
        (None, Outlook::CannotTell) => format!(
            "Cannot tell whether a new node would take pod {pod}, as {}.",
            why.doubt()
        ),
        (None, Outlook::NoRoom) => format!("The groups that could take pod {pod} have no room."),
        (None, Outlook::NoFit) => format!("No group's Node is known to take pod {pod}."),
    };
    let header = ["GROUP", "ANSWER", "DETAIL"].map(String::from).to_vec();
    let rows = why
        .groups
        .iter()
        .map(|answer| vec![answer.group.clone(), answer.cause(), answer.detail.clone()]);
    let mut lines = vec![style.paint(Tone::Bold, &headline)];
    lines.extend(columns([header].into_iter().chain(rows)));
    lines.push(String::new());
    lines.extend(fixes(&why.groups));
    lines.push(plain(&format!("Not judged: {}.", why.not_judged.join(", "))));
    lines
}

fn of_pending(pending: &Pending, style: Style) -> Vec<String> {
    let mut lines = vec![style.paint(Tone::Bold, &pending.headline())];
    for cause in &pending.causes {
        lines.extend([
            String::new(),
            style.paint(Tone::Warn, &format!("{}: {}", cause.who(), cause.summary)),
        ]);
        // The pools share the hosts, and so mostly turn a pod down in the same words.
        let mut by_detail: BTreeMap<&str, BTreeSet<&str>> = BTreeMap::new();
        for answer in &cause.groups {
            let name = answer.pool.as_ref().unwrap_or(&answer.group);
            by_detail.entry(&answer.detail).or_default().insert(name);
        }
        let details = by_detail
            .into_iter()
            .map(|(detail, names)| plain(&format!("{}: {detail}", Vec::from_iter(names).join(", "))));
        let explained = details.chain(fixes(&cause.groups));
        lines.extend(explained.map(|line| format!("  {line}")));
    }
    lines
}

fn fixes(answers: &[Answer]) -> Vec<String> {
    let with_a_fix = answers.iter().filter(|answer| !answer.fix.is_empty());
    let distinct = BTreeSet::from_iter(with_a_fix.map(|answer| plain(&format!("{}: {}", answer.cause(), answer.fix))));
    distinct.into_iter().collect()
}
