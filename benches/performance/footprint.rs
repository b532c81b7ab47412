//! What a process uses.

use std::{fs, time::Duration};

use pve_autoscaler::lab::{Lab, ONE, Options, TWO, provider::Provider};
use tokio::time;

/// A figure from `/proc/PID/status`, in MiB.
pub fn memory(provider: &Provider, field: &str) -> f64 {
    let status = fs::read_to_string(format!("/proc/{}/status", provider.pid())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.trim_matches(|c: char| !c.is_ascii_digit()).parse::<f64>().unwrap() / 1024.0
}

fn cpu_seconds(provider: &Provider) -> f64 {
    let threads = fs::read_dir(format!("/proc/{}/task", provider.pid())).unwrap();
    let nanos = |thread: fs::DirEntry| {
        fs::read_to_string(thread.path().join("schedstat")).ok()?.split(' ').next()?.parse::<f64>().ok()
    };
    threads.flatten().filter_map(nanos).sum::<f64>() / 1e9
}

/// The reference lab with 4 + 4 workers, and a scan every ten seconds.
pub async fn idle() {
    let lab = Lab::start(Options::default()).await;
    let provider = crate::serve(&lab, "admin-kubeconfig").await;
    provider.scale_up(8).await.unwrap();
    lab.reach(ONE, 4).await;
    lab.reach(TWO, 4).await;
    let (before, started) = (cpu_seconds(&provider), time::Instant::now());
    for _ in 0..6 {
        provider.scale_up(0).await.unwrap();
        provider.get("/metrics").await;
        time::sleep(Duration::from_secs(10)).await;
    }
    let share = (cpu_seconds(&provider) - before) / started.elapsed().as_secs_f64();
    println!("reference lab: {:.2}% of a core, peak {:.1} MiB", share * 100.0, memory(&provider, "VmHWM"));
}
