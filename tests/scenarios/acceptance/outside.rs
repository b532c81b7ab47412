//! The caller's PVE, read with none of the provider's code, and a lab whose workers are clones of its template.

use std::{env, fs, ops::RangeInclusive};

use pve_autoscaler::lab::PveAccess;
use reqwest::{Certificate, Client};

use crate::support::*;

/// Small, so that a few fit anywhere. Two test pods still fill one.
const WORKER_MIB: u64 = 1024;

pub fn setting(name: &str) -> String {
    env::var(format!("ACCEPTANCE_{name}")).unwrap_or_else(|_| panic!("ACCEPTANCE_{name} is not set"))
}

/// `prefix` picks the token.
pub fn access(prefix: &str) -> PveAccess {
    PveAccess {
        url: setting("URL").trim_end_matches('/').to_owned(),
        token: setting(&format!("{prefix}TOKEN")),
        secret: setting(&format!("{prefix}SECRET")),
        ca_pem: fs::read_to_string(setting("CA_FILE")).expect("ACCEPTANCE_CA_FILE cannot be read"),
    }
}

/// The template's host, and another.
pub fn two_hosts(template: &Template) -> [String; 2] {
    let other = setting("SECOND_HOST");
    assert_ne!(
        other, template.host,
        "ACCEPTANCE_SECOND_HOST must not be the template's"
    );
    [template.host.clone(), other]
}

#[derive(Clone)]
pub struct Outside {
    pub access: PveAccess,
    client: Client,
}

#[derive(Clone)]
pub struct Template {
    pub host: String,
    pub vmid: u32,
    pub bridge: String,
}

/// One part of a `key=value,key=value` string.
pub fn property<'a>(text: &'a Value, key: &str) -> Option<&'a str> {
    text.as_str()?
        .split(',')
        .find_map(|part| part.strip_prefix(key)?.strip_prefix('='))
}

impl Outside {
    pub fn new(access: PveAccess) -> Self {
        let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
        let roots = Certificate::from_pem_bundle(access.ca_pem.as_bytes()).unwrap();
        // PVE closes an idle connection, and a request that meets the closing would fail.
        let client = Client::builder()
            .no_proxy()
            .tls_certs_only(roots)
            .pool_max_idle_per_host(0);
        Self {
            access,
            client: client.build().unwrap(),
        }
    }

    /// The reply's `data`, or its status code.
    pub async fn try_get(&self, path: &str) -> Result<Value, u16> {
        let PveAccess { url, token, secret, .. } = &self.access;
        let request = self.client.get(format!("{url}/api2/json/{path}"));
        let reply = request
            .header("Authorization", format!("PVEAPIToken={token}={secret}"))
            .send()
            .await
            .unwrap();
        match reply.status().as_u16() {
            200 => Ok(reply.json::<Value>().await.unwrap()["data"].take()),
            code => Err(code),
        }
    }

    pub async fn get(&self, path: &str) -> Value {
        self.try_get(path)
            .await
            .unwrap_or_else(|code| panic!("PVE answers GET /{path} with {code}"))
    }

    pub async fn guests(&self) -> Vec<Value> {
        self.get("cluster/resources?type=vm").await.list().to_vec()
    }

    pub async fn guests_in(&self, vmids: &RangeInclusive<u32>) -> Vec<Value> {
        let mut guests = self.guests().await;
        guests.retain(|guest| vmids.contains(&(guest["vmid"].number() as u32)));
        guests
    }

    /// The ids that the caller has given us. They must all be free, so that whatever turns up there is ours.
    pub async fn free_vmids(&self) -> RangeInclusive<u32> {
        let given = setting("VMIDS");
        let ends = given
            .split_once('-')
            .and_then(|(first, last)| first.parse().ok().zip(last.parse().ok()));
        let vmids = ends
            .map(|(first, last)| first..=last)
            .filter(|vmids| *vmids.start() >= 100 && vmids.clone().count() >= 20);
        let vmids = vmids.expect("ACCEPTANCE_VMIDS must be a range of 20 ids or more, such as 9500-9549");
        let taken = Vec::from_iter(self.guests_in(&vmids).await.iter().map(|guest| guest["vmid"].number()));
        assert!(taken.is_empty(), "ACCEPTANCE_VMIDS must be free, but {taken:?} are not");
        vmids
    }

    pub async fn template(&self) -> Template {
        let vmid: u32 = setting("TEMPLATE").parse().expect("ACCEPTANCE_TEMPLATE must be a VMID");
        let row = self.guests().await.into_iter().find(|guest| guest["vmid"] == vmid);
        let host = row.expect("the token sees no ACCEPTANCE_TEMPLATE")["node"]
            .text()
            .to_owned();
        let config = self.get(&format!("nodes/{host}/qemu/{vmid}/config")).await;
        let bridge = property(&config["net0"], "bridge")
            .expect("the template has no net0")
            .to_owned();
        Template { host, vmid, bridge }
    }

    /// A lab in which Cluster API is a stand-in, so that nothing is ever written to this PVE.
    pub async fn lab(&self, groups: Vec<GroupSpec>) -> Lab {
        let options = Options {
            groups,
            real: false,
            outside_pve: Some(self.access.clone()),
            ..Options::with_a_source(Flavour::Current)
        };
        let lab = Lab::start(options).await;
        // Its VM is in the simulated PVE.
        for plural in ["machines", "proxmoxmachines"] {
            lab.kube.write(Write::delete(plural, "lab1-control-plane")).await;
        }
        lab.pve().guests.retain(|_, guest| !guest.is_node);
        until("the control plane is gone", async || {
            lab.kube.list("nodes").await.is_empty()
        })
        .await;
        lab
    }
}

impl Template {
    /// A merge patch for the reference lab's machine.
    pub fn machine(&self, host: &str) -> Value {
        json!({
            "sourceNode": self.host, "templateID": self.vmid, "allowedNodes": [host], "memoryMiB": WORKER_MIB, "disks": null,
            "network": {"networkDevices": [{"name": "net0", "bridge": self.bridge, "defaultIPv4": true}]},
        })
    }

    pub fn group(&self, name: &str, host: &str) -> GroupSpec {
        GroupSpec {
            machine: self.machine(host),
            ..pool::source(Flavour::Current, name, pool::BOOTSTRAP)
        }
    }
}

pub async fn json_of(lab: &Lab, args: &[&str]) -> Value {
    let ran = run(command(lab, &[args, &["--output=json"]].concat())).await;
    serde_json::from_str(&ran.out).unwrap_or_else(|_| panic!("{args:?}: {}", ran.err))
}
