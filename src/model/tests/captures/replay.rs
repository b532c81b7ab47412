//! Plays one folder of captured replies to the real poller.
//!
//! A `.http` file is a status line, a blank line and a body. Its name is the path, with `_` for `/` and `@` for `?`.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use serde_json::{Value, json};

use crate::model::tests::{fixture::*, polling};

/// The group on `pv1-1`, from template 101.
pub const ONE: &str = "one";
/// The group on `pv1-2`, from template 9101.
pub const TWO: &str = "two";

#[derive(Clone)]
pub struct Capture {
    folder: PathBuf,
    /// By file name, without its ending.
    replies: BTreeMap<String, Result<String, PveError>>,
    /// What the replies are read into. Its VMs have one vCPU, 1 GiB of memory and their template's 4 GiB disk.
    world: World,
}

impl Capture {
    pub fn load(folder: &Path) -> Self {
        let mut world = World::example();
        for (group, host, template) in [(ONE, "pv1-1", 101), (TWO, "pv1-2", 9101)] {
            world.add_host(host, template);
            world.add_group(group, &[host]);
            let spec = world.spec(group);
            spec.cores = Some(1);
            spec.memory = Some(gib(1));
            spec.boot_volume = None;
        }
        // Container 110 has a `cpulimit` in most folders, whatever they were taken to show.
        world.annotate(ONE, IGNORE_LIMITS, "provider");
        world.pve = PveReadings::default();
        Self {
            folder: folder.to_owned(),
            replies: replies(folder),
            world,
        }
    }

    /// Takes the replies that this folder lacks from the sound cluster of the same version.
    pub fn completed(mut self) -> Self {
        let mut all = replies(&self.folder.with_file_name("priv-full"));
        all.append(&mut self.replies);
        Self { replies: all, ..self }
    }

    /// Adds a reply that was not captured.
    pub fn with_reply(mut self, name: &str, data: &Value) -> Self {
        self.replies
            .insert(name.to_owned(), Ok(json!({"data": data}).to_string()));
        self
    }

    /// Sets a key of template 101.
    pub fn with_template_key(self, key: &str, value: &str) -> Self {
        let name = "nodes_pv1-1_qemu_101_config@current=1";
        let mut reply: Value = serde_json::from_str(self.replies[name].as_ref().unwrap()).unwrap();
        reply["data"][key] = value.into();
        self.with_reply(name, &reply["data"])
    }

    /// Changes the Kubernetes side.
    pub fn with(mut self, edit: impl FnOnce(&mut World)) -> Self {
        edit(&mut self.world);
        self
    }

    pub fn read(&self) -> World {
        let mut world = self.world.clone();
        polling::read_pve(&mut world, |path, query| {
            let path = path.join("_");
            // The mappings were captured without a host's check of them.
            let name = if query.is_empty() || query.starts_with("check-node=") {
                path
            } else {
                format!("{path}@{query}")
            };
            let reply = self.replies.get(&name).cloned();
            reply.unwrap_or_else(|| Err(polling::refusal(500, "not captured")))
        });
        world
    }
}

fn replies(folder: &Path) -> BTreeMap<String, Result<String, PveError>> {
    let files = fs::read_dir(folder).unwrap().map(|file| file.unwrap().path());
    let named = |file: PathBuf| (file.file_stem().unwrap().to_str().unwrap().to_owned(), reply(&file));
    files.map(named).collect()
}

fn reply(file: &Path) -> Result<String, PveError> {
    let text = fs::read_to_string(file).unwrap();
    let (status_line, body) = text.split_once("\n\n").unwrap();
    let (status, reason) = status_line.trim_start_matches("HTTP/1.1 ").split_once(' ').unwrap();
    match status.parse().unwrap() {
        200 => Ok(body.to_owned()),
        status => Err(polling::refusal(status, reason)),
    }
}
