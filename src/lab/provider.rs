//! The real binary, pointed at the lab.

use std::{
    env,
    fs::{self, File},
    ops::Deref,
    path::{Path, PathBuf},
    process::{Child, Command, ExitStatus, Stdio},
};

use serde_json::{Value, json};

use super::{
    Lab,
    caller::Caller,
    eventually,
    kube::{Object, Write, http_client},
    manifests::CLUSTER,
    process::print_tail,
    until,
};

/// Where the providers' pods are said to run.
pub const MANAGEMENT_NODE: &str = "management";

impl Lab {
    /// The environment in which any command finds this lab. Flags override it.
    pub fn environment(&self) -> Vec<(&'static str, String)> {
        vec![
            ("PVE_AUTOSCALER_CLUSTER_NAME", CLUSTER.to_owned()),
            ("KUBECONFIG", self.path("kubeconfig")),
            ("PVE_AUTOSCALER_PVE_CA_FILE", self.path("pve-ca.pem")),
            ("PROXMOX_URL", self.pve_urls.join(",")),
            ("PROXMOX_TOKEN", self.pve_access.token.clone()),
            ("PROXMOX_SECRET", self.pve_access.secret.clone()),
        ]
    }

    /// Makes a provider known as the chart's pod would. `flags` are those that say whose it is.
    pub async fn add_provider_pod(&self, name: &str, http: &str, flags: &[&str]) {
        let port: u16 = http.rsplit(':').next().unwrap().parse().unwrap();
        let labels = json!({"app.kubernetes.io/name": "pve-autoscaler", "app.kubernetes.io/component": "provider"});
        let container = json!({
            "name": "provider",
            "image": "provider.invalid",
            "args": flags,
            "ports": [{"name": "http", "containerPort": port}],
        });
        let spec = json!({"containers": [container], "nodeName": MANAGEMENT_NODE, "terminationGracePeriodSeconds": 0});
        let pod =
            json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "labels": labels}, "spec": spec});
        self.kube.create(pod).await;
        self.kube
            .write(Write::status("pods", name, json!({"phase": "Running"})))
            .await;
    }

    /// Nothing of the caller's own environment gets through, so that no real cluster can be reached.
    pub fn command(&self, binary: &Path) -> Command {
        let mut command = Command::new(binary);
        command
            .env_clear()
            .envs(env::var_os("LLVM_PROFILE_FILE").map(|file| ("LLVM_PROFILE_FILE", file)));
        command
            .envs(self.environment())
            .env("PVE_AUTOSCALER_PVE_POLL_INTERVAL", "200ms")
            .stdin(Stdio::null());
        command
    }
}

pub struct Provider {
    child: Child,
    log: PathBuf,
    pub grpc: String,
    pub http: String,
    caller: Option<Caller>,
    client: reqwest::Client,
}

impl Deref for Provider {
    type Target = Caller;
    fn deref(&self) -> &Caller {
        self.caller.as_ref().unwrap()
    }
}

impl Provider {
    /// Runs a `serve` command on free ports, and returns once it listens.
    pub async fn spawn(lab: &Lab, command: &mut Command) -> Self {
        let log = PathBuf::from(lab.path(&format!("provider-{}.log", fastrand::u32(..))));
        for (name, value) in [
            ("GRPC_LISTEN", "127.0.0.1:0"),
            ("HTTP_LISTEN", "127.0.0.1:0"),
            ("LOG_FORMAT", "json"),
        ] {
            command.env(format!("PVE_AUTOSCALER_{name}"), value);
        }
        let child = command.stderr(File::create(&log).unwrap()).spawn().unwrap();
        let mut provider = Self {
            child,
            log,
            grpc: String::new(),
            http: String::new(),
            caller: None,
            client: http_client(),
        };
        let listening = eventually("the provider listens", async || {
            let line = provider.logged("listening").pop();
            assert!(
                line.is_some() || provider.child.try_wait().unwrap().is_none(),
                "the provider has exited"
            );
            line
        })
        .await;
        (provider.grpc, provider.http) = (
            listening["grpc"].text().to_owned(),
            format!("http://{}", listening["http"].text()),
        );
        provider.caller = Some(Caller::new(&provider.grpc, None));
        provider
    }

    /// The same, once it is ready.
    pub async fn start(lab: &Lab, command: &mut Command) -> Self {
        let mut provider = Self::spawn(lab, command).await;
        until("the provider is ready", async || {
            assert!(provider.child.try_wait().unwrap().is_none(), "the provider has exited");
            !provider.logged("ready").is_empty()
        })
        .await;
        provider
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap_or_default()
    }

    /// The log lines with this message.
    pub fn logged(&self, message: &str) -> Vec<Value> {
        self.log()
            .lines()
            .filter_map(|line| serde_json::from_str::<Value>(line).ok())
            .filter(|line| line["message"] == message)
            .collect()
    }

    pub fn terminate(&self) {
        assert!(
            Command::new("sh")
                .args(["-c", &format!("kill {}", self.pid())])
                .status()
                .unwrap()
                .success()
        );
    }

    pub async fn exit_status(&mut self) -> ExitStatus {
        eventually("the provider exits", async || self.child.try_wait().unwrap()).await
    }

    pub async fn get(&self, path: &str) -> (u16, String) {
        let response = self.client.get(format!("{}{path}", self.http)).send().await.unwrap();
        (response.status().as_u16(), response.text().await.unwrap())
    }

    pub async fn status(&self) -> Value {
        serde_json::from_str(&self.get("/status.json").await.1).unwrap()
    }

    /// One group of `/status.json`, or null.
    pub async fn report(&self, group: &str) -> Value {
        self.status().await["groups"]
            .list()
            .iter()
            .find(|report| report["name"] == group)
            .cloned()
            .unwrap_or_default()
    }

    /// The sum of a metric's series that have all these `label="value"` pairs.
    pub async fn metric(&self, name: &str, labels: &[&str]) -> Option<f64> {
        let text = self.get("/metrics").await.1;
        let is_named = |line: &&str| {
            line.split(['{', ' '])
                .next()
                .is_some_and(|full| full.trim_start_matches("pve_autoscaler_") == name)
        };
        let series = text
            .lines()
            .filter(is_named)
            .filter(|line| labels.iter().all(|label| line.contains(label)));
        series
            .map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap())
            .reduce(|sum, value| sum + value)
    }
}

impl Drop for Provider {
    fn drop(&mut self) {
        if std::thread::panicking() {
            print_tail("the provider's log", &self.log());
        }
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
