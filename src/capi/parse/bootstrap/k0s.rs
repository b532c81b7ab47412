//! K0sWorkerConfigTemplate, whose `args` go on a shell's command line after `k0s install worker`.

use std::path::Path;

use serde_json::json;

use super::{
    Fields,
    files::Files,
    kubelet::{self, Config, Flags},
    templating,
};
use crate::model::observed::bootstrap::BootstrapTemplate;

const KUBELET_ARGS: &str = "--kubelet-extra-args";

pub fn read(spec: Fields<'_>) -> BootstrapTemplate {
    let files = Files::of(spec);
    let args = spec.strings("args");
    let masked = |arg: &String| {
        templating::mask_jinja(arg)
            .inspect_err(|why| spec.fault(format!("args {why}")))
            .ok()
    };
    let args = args.iter().filter_map(masked);
    // k0smotron takes the kubelet's arguments out of the list, and quotes them itself.
    let (for_kubelet, for_k0s): (Vec<_>, Vec<_>) = args.partition(|arg| arg.starts_with(KUBELET_ARGS));

    let mut worker = Flags::default();
    match shlex::split(&for_k0s.join(" ")) {
        Some(words) => worker.push_words(&words),
        None => spec.fault("args has a quote that is not closed".to_owned()),
    }
    let flags = kubelet_flags(&worker, &for_kubelet);

    let mut config = match flags.last("config") {
        Some(path) => Config::load_file(&files, Path::new(path)),
        None => own_config(spec, &worker),
    };
    config.merge_config_dir(&files, &flags);
    kubelet::read(spec, &files, &config, &flags)
}

/// k0s passes each flag once, so a later one replaces an earlier one, its own included.
fn kubelet_flags(worker: &Flags, for_kubelet: &[String]) -> Flags {
    let mut flags = Flags::default();
    flags.push("node-labels", &worker.all("labels").join(","));
    for arg in for_kubelet {
        let (_, quoted) = arg.split_once(['=', ' ']).unwrap_or_default();
        let words = quoted.trim_matches(['"', '\'']).split_whitespace();
        for (name, value) in words.filter_map(|word| word.split_once('=')) {
            flags.remove(name);
            flags.push(name, value);
        }
    }
    flags
}

/// k0s starts from a worker profile, and its default one leaves our settings at the kubelet's defaults.
fn own_config(spec: Fields<'_>, worker: &Flags) -> Config {
    let has_own_profile = worker.last("profile").is_some_and(|profile| profile != "default");
    if has_own_profile {
        spec.fault("args names a worker profile, which only the control plane holds".to_owned());
    }
    Config::load(json!({"registerWithTaints": kubelet::taint_list(&worker.all("taints"))}))
}
