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

/// User and system time, threads that have ended included. Linux gives them in hundredths of a second.
pub fn cpu_seconds(provider: &Provider) -> f64 {
    seconds_in(
        &fs::read_to_string(format!("/proc/{}/stat", provider.pid())).unwrap(),
        11,
    )
}

/// The sum of two fields of a `stat` file, from this position after the program's name.
pub fn seconds_in(stat: &str, position: usize) -> f64 {
    let fields = stat.rsplit_once(") ").unwrap().1.split(' ');
    fields
        .skip(position)
        .take(2)
        .map(|ticks| ticks.parse::<f64>().unwrap())
        .sum::<f64>()
        / 100.0
}

/// The percentage of a core that it uses with a scan and a scrape every ten seconds.
pub async fn idle_cpu(provider: &Provider, scans: u32) -> f64 {
    let (before, started) = (cpu_seconds(provider), time::Instant::now());
    for _ in 0..scans {
        provider.scale_up(0).await.unwrap();
        provider.get("/metrics").await;
        time::sleep(Duration::from_secs(10)).await;
    }
    (cpu_seconds(provider) - before) / started.elapsed().as_secs_f64() * 100.0
}

/// The reference lab with 4 + 4 workers.
pub async fn idle() {
    let lab = Lab::start(Options::default()).await;
    let provider = crate::serve(&lab, "admin-kubeconfig").await;
    provider.scale_up(8).await.unwrap();
    lab.reach(ONE, 4).await;
    lab.reach(TWO, 4).await;
    let cpu = idle_cpu(&provider, 6).await;
    println!(
        "reference lab: {cpu:.2}% of a core, peak {:.1} MiB",
        memory(&provider, "VmHWM")
    );
}
