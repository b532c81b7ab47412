//! Container images, as archives for the guests to load. There is no registry.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use pve_autoscaler::lab::process::supplied;

use crate::support::*;

/// The guests' containerd also takes it for each pod's sandbox.
pub const IDLE: &str = "lab.invalid/idle:1";

pub fn idle(lab: &Lab) -> PathBuf {
    let busybox = supplied("GUEST_IMAGE").join("busybox");
    archive(
        lab,
        IDLE,
        &[(&busybox, "/bin/sleep")],
        &json!({"Entrypoint": ["/bin/sleep", "inf"]}),
    )
}

/// The chart's two. Ours has the path, the user, the environment and the command of `deploy/Dockerfile`. This machine's
/// C library stands in for that file's base image.
pub fn of_the_chart(lab: &Lab) -> Vec<PathBuf> {
    let dockerfile = fs::read_to_string("deploy/Dockerfile").unwrap();
    let last = |keyword: &str| {
        dockerfile
            .lines()
            .rev()
            .find_map(|line| line.strip_prefix(keyword))
            .unwrap()
            .trim()
    };
    let list = |keyword| serde_json::from_str::<Value>(last(keyword)).unwrap();
    let config = json!({
        "User": last("USER"),
        "Env": [last("ENV"), "PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"],
        "Entrypoint": list("ENTRYPOINT"),
        "Cmd": list("CMD"),
    });
    let stripped = PathBuf::from(lab.path("stripped"));
    output_of(Command::new("strip").arg("-o").arg(&stripped).arg(binary()));
    let libraries = output_of(Command::new("ldd").arg(binary()));
    let libraries = libraries.split_whitespace().filter(|word| word.starts_with('/'));
    let mut files = Vec::from_iter(libraries.map(|path| (Path::new(path), path)));
    files.push((&stripped, last("COPY").rsplit(' ').next().unwrap()));

    let autoscaler = supplied("CLUSTER_AUTOSCALER_BIN");
    vec![
        archive(lab, "registry.example.com/pve-autoscaler:0.1.0", &files, &config),
        archive(
            lab,
            "registry.k8s.io/autoscaling/cluster-autoscaler:v1.34.0",
            &[(&autoscaler, "/cluster-autoscaler")],
            &json!({}),
        ),
    ]
}

/// In the format of `docker save`. `files` has each file with its place in the image.
fn archive(lab: &Lab, name: &str, files: &[(&Path, &str)], config: &Value) -> PathBuf {
    let dir = tempfile::tempdir().unwrap();
    let in_dir = |program: &str, args: &[&str]| output_of(Command::new(program).args(args).current_dir(dir.path()));
    for (file, place) in files {
        in_dir("install", &["-D", file.to_str().unwrap(), &format!("root{place}")]);
    }
    in_dir("tar", &["--create", "--file=layer.tar", "--directory=root", "."]);
    let digest = format!("sha256:{}", &in_dir("sha256sum", &["layer.tar"])[..64]);
    let image = json!({"architecture": "amd64", "os": "linux", "config": config, "rootfs": {"type": "layers", "diff_ids": [digest]}});
    let manifest = json!([{"Config": "config.json", "RepoTags": [name], "Layers": ["layer.tar"]}]);
    fs::write(dir.path().join("config.json"), image.to_string()).unwrap();
    fs::write(dir.path().join("manifest.json"), manifest.to_string()).unwrap();

    let path = lab.path(&format!("{}.tar", name.replace(['/', ':'], "-")));
    in_dir(
        "tar",
        &["--create", "--file", &path, "manifest.json", "config.json", "layer.tar"],
    );
    path.into()
}

fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}
