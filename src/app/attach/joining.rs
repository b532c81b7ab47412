//! How a new worker joins, and what its kubelet will be told.
//!
//! User-data holds the key to the cluster. So no error quotes from it, and only the kubelet's settings leave this file.

use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use secrecy::{ExposeSecret, SecretString};
use serde_json::{Value, json};

use super::{ApiEndpoint, Request, Site, lookup::text, site::Distribution};
use crate::{
    capi::parse::{Parser, yaml_documents},
    model::{
        base::ids::ObjectKey,
        observed::{
            bootstrap::BootstrapTemplate,
            inventory::{Kind, Object},
        },
    },
};

/// CAPMOX gives cloud-init the VM's SMBIOS UUID as its instance id.
pub const PROVIDER_ID: &str = "proxmox://{{ ds.meta_data.instance_id }}";
/// It keeps pods off a Node until Cluster API has matched it, and so could drain it.
pub const STARTUP_TAINT: &str = "node.cluster.x-k8s.io/uninitialized";
/// Where the printed user-data takes the agent's token from.
pub const TOKEN_FILE: &str = "join-token";

pub struct JoinFile {
    pub path: PathBuf,
    pub content: SecretString,
}

pub struct Joining {
    pub way: Way,
    pub kubelet: BootstrapTemplate,
}

pub enum Way {
    /// The bootstrap provider makes each worker a token of its own. It needs the CA's certificate, and not its key.
    Kubeadm {
        account: ObjectKey,
        ca_certificate: String,
    },
    Secret {
        name: String,
        source: Source,
    },
}

/// Where the Secret's content comes from.
#[derive(Debug, PartialEq)]
pub enum Source {
    Exists,
    File(PathBuf),
    /// Ours, for a shell's here-document that takes the token from [`TOKEN_FILE`].
    Written(String),
}

impl Joining {
    pub fn new(request: &Request, site: &Site, endpoint: &ApiEndpoint) -> anyhow::Result<Self> {
        let has_own_data = request.chosen_join_secret(&site.earlier).is_some() || request.join_file.is_some();
        if site.distribution == Distribution::Kubeadm && !has_own_data {
            return by_kubeadm(site);
        }
        let name = request.join_secret_name(&site.earlier);
        let (source, user_data) = match (&site.user_data, &request.join_file) {
            (Some(stored), Some(file)) if stored.expose_secret() != file.content.expose_secret() => {
                bail!(
                    "Secret {name} holds something else than --join-file; name a new one with --join-secret, which replaces the workers"
                )
            }
            (Some(stored), _) => (Source::Exists, stored.clone()),
            (None, Some(file)) => (Source::File(file.path.clone()), file.content.clone()),
            (None, None) => {
                let written = agent_user_data(site, endpoint)?;
                (Source::Written(written.clone()), written.into())
            }
        };
        let kubelet = match site.distribution {
            Distribution::Talos => of_talos(user_data.expose_secret(), site),
            _ => of_cloud_config(user_data.expose_secret(), site.distribution),
        };
        let kubelet = kubelet.with_context(|| format!("workers cannot join from the content of Secret {name}"))?;
        Ok(Self {
            way: Way::Secret { name, source },
            kubelet,
        })
    }
}

fn by_kubeadm(site: &Site) -> anyhow::Result<Joining> {
    let account = site
        .kubeadm_provider
        .clone()
        .context("the kubeadm bootstrap provider is not installed")?;
    let way = Way::Kubeadm {
        account: account.map_err(anyhow::Error::msg)?,
        ca_certificate: site
            .ca_certificate
            .clone()
            .context("kube-system has no ConfigMap kube-root-ca.crt")?,
    };
    // The provider cannot see this ConfigMap, so what it reserves goes into annotations too.
    let args = json!([{"name": "config", "value": "/kubelet.yaml"}]);
    let spec = json!({
        "joinConfiguration": {"nodeRegistration": {"kubeletExtraArgs": args}},
        "files": [{"path": "/kubelet.yaml", "content": site.kubelet_config}],
    });
    Ok(Joining {
        way,
        kubelet: adapted(Kind::KubeadmTemplate, &spec),
    })
}

fn agent_user_data(site: &Site, endpoint: &ApiEndpoint) -> anyhow::Result<String> {
    let version = &site.version;
    let (name, server, install) = match site.distribution {
        Distribution::K3s => (
            "k3s",
            endpoint.to_string(),
            format!("curl -sfL https://get.k3s.io | INSTALL_K3S_VERSION={version} sh -s - agent"),
        ),
        // RKE2's agents register at a port of their own.
        Distribution::Rke2 => (
            "rke2",
            format!("{}:9345", endpoint.host),
            format!(
                "curl -sfL https://get.rke2.io | INSTALL_RKE2_TYPE=agent INSTALL_RKE2_VERSION={version} sh - && systemctl enable --now rke2-agent"
            ),
        ),
        Distribution::Talos => {
            bail!("Talos workers join from their machine configuration; give --join-file worker.yaml")
        }
        Distribution::Kubeadm | Distribution::Other => {
            bail!("there is no join Secret yet; give --join-file the cloud-init user-data with which a worker joins")
        }
    };
    Ok(format!(
        r#"## template: jinja
#cloud-config
write_files:
  - path: /etc/rancher/{name}/config.yaml
    permissions: "0600"
    content: |
      server: https://{server}
      token: "$(cat {TOKEN_FILE})"
      kubelet-arg: ["provider-id={PROVIDER_ID}"]
      node-taint: ["{STARTUP_TAINT}:NoSchedule"]
runcmd:
  - {install}
"#
    ))
}

fn of_cloud_config(user_data: &str, distribution: Distribution) -> anyhow::Result<BootstrapTemplate> {
    let is_jinja = user_data.trim_start().starts_with("## template:");
    ensure!(
        is_jinja || !user_data.contains("ds.meta_data"),
        "it uses ds.meta_data, which cloud-init fills in only after a first line `## template: jinja`"
    );
    let documents = yaml_documents(user_data).unwrap_or_default();
    let config = documents.first().unwrap_or(&Value::Null);
    ensure!(
        config["hostname"].is_null() && config["fqdn"].is_null(),
        "it sets a host name, which every worker would then have; take that out"
    );
    let (kind, name) = match distribution {
        Distribution::K3s => (Kind::K3sTemplate, "k3s"),
        Distribution::Rke2 => (Kind::Rke2Template, "rke2"),
        _ => (Kind::KubeadmTemplate, ""),
    };
    // Their own controller fills an empty id in first, with one that Cluster API cannot match.
    ensure!(
        kind == Kind::KubeadmTemplate || user_data.contains("provider-id=proxmox://"),
        "it gives the kubelet no providerID; add `kubelet-arg: [\"provider-id={PROVIDER_ID}\"]` to the agent's configuration"
    );

    // The adapters take the agent's own file from a template's fields. As its first drop-in it has the same effect.
    let main_file = format!("/etc/rancher/{name}/config.yaml");
    let file = |entry: &Value| {
        let path = text(&entry["path"]);
        let encoding = entry["encoding"]
            .as_str()
            .map(|name| name.replace("b64", "base64").replace("gz+", "gzip+"));
        let path = if path == main_file {
            format!("{path}.d/!.yaml")
        } else {
            path.to_owned()
        };
        json!({"path": path, "content": entry["content"], "encoding": encoding, "append": entry["append"]})
    };
    let files = Value::from_iter(config["write_files"].as_array().into_iter().flatten().map(file));
    Ok(adapted(kind, &json!({"files": files})))
}

fn of_talos(worker: &str, site: &Site) -> anyhow::Result<BootstrapTemplate> {
    let documents = yaml_documents(worker).context("it is not valid YAML")?;
    let main = documents.iter().find(|document| document["machine"].is_object());
    let main = main.filter(|main| main["machine"]["type"] == "worker");
    let main =
        main.context("it is no machine configuration of type worker; give the worker.yaml of `talosctl gen config`")?;
    if let Some(field) = documents.iter().find_map(fixed_identity) {
        bail!("it has {field}, which every worker would then share; take that out, as each gets its own from CAPMOX");
    }

    let cloud_provider = &main["machine"]["kubelet"]["extraArgs"]["cloud-provider"];
    let awaits_a_ccm = main["cluster"]["externalCloudProvider"]["enabled"] == true || cloud_provider == "external";
    if let Some(id) = site.foreign_provider_id.as_ref().filter(|_| awaits_a_ccm) {
        bail!(
            "its kubelet waits for a cloud controller manager that writes ids such as {id}, which Cluster API cannot \
             match; take externalCloudProvider and cloud-provider out, or set the Proxmox CCM's config.features.provider to capmox"
        );
    }
    Ok(adapted(
        Kind::TalosTemplate,
        &json!({"generateType": "none", "data": worker}),
    ))
}

/// The first field that suits only one machine.
fn fixed_identity(document: &Value) -> Option<String> {
    fn has_addresses(link: &Value) -> bool {
        let entries = |field: &str| link[field].as_array().into_iter().flatten();
        entries("addresses").next().is_some() || link["cidr"].is_string() || entries("vlans").any(has_addresses)
    }
    let kind = text(&document["kind"]);
    let network = &document["machine"]["network"];
    let flags = [&document["machine"]["kubelet"]["extraArgs"], &document["extraArgs"]];
    let is_set = |value: &Value| !text(value).is_empty();
    let is_a_link = [
        "LinkConfig",
        "BondConfig",
        "BridgeConfig",
        "VLANConfig",
        "WireguardConfig",
    ]
    .contains(&kind);
    if is_set(&network["hostname"]) {
        Some("machine.network.hostname".to_owned())
    } else if network["interfaces"]
        .as_array()
        .into_iter()
        .flatten()
        .any(has_addresses)
    {
        Some("an address under machine.network.interfaces".to_owned())
    } else if kind == "HostnameConfig" && is_set(&document["hostname"]) {
        Some("a hostname in its HostnameConfig".to_owned())
    } else if is_a_link && has_addresses(document) {
        Some(format!("an address in its {kind}"))
    } else {
        let mut names = ["hostname-override", "node-ip", "provider-id"].into_iter();
        let name = names.find(|name| flags.iter().any(|flags| is_set(&flags[name])))?;
        Some(format!("the kubelet's {name}"))
    }
}

/// What a bootstrap template with this spec would tell the kubelet.
fn adapted(kind: Kind, spec: &Value) -> BootstrapTemplate {
    match Parser::default().parse(kind, &json!({"spec": {"template": {"spec": spec}}})) {
        Object::KubeadmTemplate(read)
        | Object::TalosTemplate(read)
        | Object::K3sTemplate(read)
        | Object::Rke2Template(read) => BootstrapTemplate::clone(&read),
        _ => BootstrapTemplate::default(),
    }
}
