//! A gauge in Prometheus' text format.
//!
//! The `prometheus` crate takes over a kilobyte for each series. Twenty pools on twenty hosts have over 10,000, so a
//! scrape through it would double the heap. These keep nothing but their text.

use std::{borrow::Cow, fmt};

pub const NAMESPACE: &str = "pve_autoscaler";

pub struct Gauge<const LABELS: usize> {
    name: &'static str,
    help: &'static str,
    /// Sorted, each with its position among a series' values.
    labels: Vec<(&'static str, usize)>,
    lines: String,
}

impl<const LABELS: usize> Gauge<LABELS> {
    pub fn new(name: &'static str, help: &'static str, labels: [&'static str; LABELS]) -> Self {
        let mut labels = Vec::from_iter(labels.into_iter().zip(0..));
        labels.sort_unstable();
        Self {
            name,
            help,
            labels,
            lines: String::new(),
        }
    }

    /// Each series must be added only once.
    pub fn add(&mut self, labels: [&str; LABELS], value: impl Into<f64>) {
        self.lines.extend([NAMESPACE, "_", self.name]);
        let mut separator = "{";
        for &(label, position) in &self.labels {
            self.lines
                .extend([separator, label, "=\"", &escaped(labels[position]), "\""]);
            separator = ",";
        }
        self.lines.extend(["} ", &value.into().to_string(), "\n"]);
    }
}

impl<const LABELS: usize> fmt::Display for Gauge<LABELS> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, help, lines, .. } = self;
        if !lines.is_empty() {
            writeln!(f, "# HELP {NAMESPACE}_{name} {help}")?;
            writeln!(f, "# TYPE {NAMESPACE}_{name} gauge")?;
        }
        f.write_str(lines)
    }
}

fn escaped(text: &str) -> Cow<'_, str> {
    if !text.bytes().any(|byte| matches!(byte, b'\\' | b'"' | b'\n')) {
        return text.into();
    }
    text.replace('\\', r"\\")
        .replace('"', r#"\""#)
        .replace('\n', r"\n")
        .into()
}

#[cfg(test)]
mod tests {
    use prometheus::{GaugeVec, Opts, Registry, TextEncoder};

    use super::*;

    #[test]
    fn it_writes_what_the_prometheus_crate_does() {
        let cases: [&[([&str; 2], f64)]; 3] = [
            &[],
            &[(["a", "max"], 137_438_953_472.0), (["b", "min"], 0.25)],
            &[(["\"} 1\nup{a=\"\\", ""], 0.0), (["é", "x"], 1.0)],
        ];
        for series in cases {
            let mut ours = Gauge::new("size", "Help.", ["group", "bound"]);
            let theirs = GaugeVec::new(Opts::new("size", "Help.").namespace(NAMESPACE), &["group", "bound"]).unwrap();
            for (labels, value) in series {
                ours.add(*labels, *value);
                theirs.with_label_values(labels).add(*value);
            }
            let registry = Registry::new();
            registry.register(Box::new(theirs)).unwrap();
            let expected = TextEncoder::new().encode_to_string(&registry.gather()).unwrap();
            assert_eq!(ours.to_string(), expected);
        }
    }
}
