//! Counters and histograms. Gauges are worked out at scrape time, in `gauges`.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use parking_lot::Mutex;
use prometheus::{
    Gauge, Histogram, HistogramOpts, HistogramVec, IntCounterVec, IntGaugeVec, Opts, Registry, TextEncoder,
    core::{Collector, MetricVec, MetricVecBuilder},
    exponential_buckets,
    proto::{Metric, MetricFamily},
};

use tokio::runtime::{Handle, RuntimeMetrics};

use super::gauges;
use crate::{
    model::{
        plan::decision::{Action, Decision, Outcome},
        views::report::Report,
    },
    ports::RequestHook,
};

pub(super) fn opts(name: &str, help: &str) -> Opts {
    Opts::new(name, help).namespace("pve_autoscaler")
}

pub(super) fn register<C: Collector + Clone + 'static>(registry: &Registry, collector: C) -> prometheus::Result<C> {
    registry.register(Box::new(collector.clone())).map(|()| collector)
}

pub struct Metrics {
    registry: Registry,
    decisions: IntCounterVec,
    provision: HistogramVec,
    calls: IntCounterVec,
    call_seconds: HistogramVec,
    upstream: IntCounterVec,
    upstream_seconds: HistogramVec,
    snapshot_seconds: Histogram,
    last_refresh: Gauge,
    tasks: Gauge,
    /// Those beside the one that renders.
    other_runtimes: Mutex<Vec<RuntimeMetrics>>,
}

impl Metrics {
    pub fn new() -> prometheus::Result<Self> {
        let registry = Registry::new();
        let counter = |name, help, labels: &[&str]| register(&registry, IntCounterVec::new(opts(name, help), labels)?);
        let timing = |name, help, first: f64, factor: f64, count: usize| {
            exponential_buckets(first, factor, count)
                .map(|buckets| HistogramOpts::from(opts(name, help)).buckets(buckets))
        };
        let histogram = |opts: HistogramOpts, labels: &[&str]| register(&registry, HistogramVec::new(opts, labels)?);

        let build = register(
            &registry,
            IntGaugeVec::new(opts("build_info", "Always 1."), &["version"])?,
        )?;
        build.with_label_values(&[env!("CARGO_PKG_VERSION")]).set(1);
        #[cfg(target_os = "linux")]
        registry.register(Box::new(prometheus::process_collector::ProcessCollector::for_self()))?;

        let call = &["method", "code"];
        let request = &["api", "outcome"];
        let refresh = opts(
            "last_refresh_timestamp_seconds",
            "When cluster-autoscaler last called Refresh, or 0.",
        );
        Ok(Self {
            decisions: counter(
                "scale_decisions_total",
                "Writes that were asked for.",
                &["group", "action", "outcome", "reason"],
            )?,
            provision: histogram(
                timing(
                    "node_provision_seconds",
                    "From a Machine's creation to its Node's.",
                    15.0,
                    1.6,
                    11,
                )?,
                &["group"],
            )?,
            calls: counter("grpc_requests_total", "gRPC calls served.", call)?,
            call_seconds: histogram(
                timing("grpc_request_seconds", "Time to serve a gRPC call.", 0.0001, 4.0, 9)?,
                call,
            )?,
            upstream: counter(
                "upstream_requests_total",
                "Requests sent to PVE and Kubernetes.",
                request,
            )?,
            upstream_seconds: histogram(
                timing(
                    "upstream_request_seconds",
                    "Time until PVE or Kubernetes answered.",
                    0.002,
                    3.0,
                    9,
                )?,
                request,
            )?,
            snapshot_seconds: register(
                &registry,
                Histogram::with_opts(timing(
                    "snapshot_build_seconds",
                    "Time to work out every answer.",
                    0.0001,
                    4.0,
                    8,
                )?)?,
            )?,
            last_refresh: register(&registry, Gauge::with_opts(refresh)?)?,
            tasks: register(
                &registry,
                Gauge::with_opts(opts("tasks", "Asynchronous tasks that are alive."))?,
            )?,
            registry,
            other_runtimes: Mutex::default(),
        })
    }

    pub fn count_tasks_of(&self, runtime: RuntimeMetrics) {
        self.other_runtimes.lock().push(runtime);
    }

    pub fn upstream_hook(self: &Arc<Self>, api: &'static str) -> RequestHook {
        let metrics = self.clone();
        Arc::new(move |took, ok| {
            let labels = [api, if ok { "ok" } else { "error" }];
            metrics.upstream.with_label_values(&labels).inc();
            metrics
                .upstream_seconds
                .with_label_values(&labels)
                .observe(took.as_secs_f64());
        })
    }

    pub fn call(&self, method: &str, code: &str, took: Duration) {
        self.calls.with_label_values(&[method, code]).inc();
        self.call_seconds
            .with_label_values(&[method, code])
            .observe(took.as_secs_f64());
    }

    pub fn snapshot_built(&self, took: Duration) {
        self.snapshot_seconds.observe(took.as_secs_f64());
    }

    pub(super) fn decision(&self, decision: &Decision) {
        let labels = [
            &decision.group,
            decision.action.into_str(),
            decision.outcome.into_str(),
            &decision.reason,
        ];
        self.decisions.with_label_values(&labels).inc();
    }

    pub(super) fn provisioned(&self, group: &str, took: Duration) {
        self.provision.with_label_values(&[group]).observe(took.as_secs_f64());
    }

    pub(super) fn refreshed(&self, at: Timestamp) {
        self.last_refresh.set(at.as_duration().as_secs_f64());
    }

    /// Starts a group's series at zero, so that `increase()` sees its first scale-up.
    pub(super) fn add_group(&self, group: &str) {
        self.provision.with_label_values(&[group]);
        for action in [Action::Increase, Action::Delete] {
            self.decisions
                .with_label_values(&[group, action.into_str(), Outcome::Applied.into_str(), "requested"]);
        }
    }

    pub fn render(&self, report: &Report) -> prometheus::Result<String> {
        let here = Handle::try_current().map_or(0, |runtime| runtime.metrics().num_alive_tasks());
        let elsewhere: usize = self
            .other_runtimes
            .lock()
            .iter()
            .map(RuntimeMetrics::num_alive_tasks)
            .sum();
        self.tasks.set((here + elsewhere) as f64);
        let groups = HashSet::from_iter(report.groups.iter().map(|group| group.name.as_str()));
        let mut families = self.registry.gather();
        let mut series = families.iter().flat_map(MetricFamily::get_metric);
        if series.any(|series| is_of_departed_group(series, &groups)) {
            forget_departed(&self.decisions, &groups);
            forget_departed(&self.provision, &groups);
            families = self.registry.gather();
        }
        families.extend(gauges::gather(report)?);
        TextEncoder::new().encode_to_string(&families)
    }
}

fn is_of_departed_group(series: &Metric, groups: &HashSet<&str>) -> bool {
    let mut labels = series.get_label().iter();
    labels.any(|label| label.name() == "group" && !groups.contains(label.value()))
}

fn forget_departed<T: MetricVecBuilder>(vector: &MetricVec<T>, groups: &HashSet<&str>) {
    let families = vector.collect();
    let series = families.iter().flat_map(MetricFamily::get_metric);
    for series in series.filter(|series| is_of_departed_group(series, groups)) {
        let labels = series.get_label().iter().map(|label| (label.name(), label.value()));
        let _ = vector.remove(&labels.collect::<HashMap<_, _>>());
    }
}
