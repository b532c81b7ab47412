//! Values as people write them, for flags and the configuration file alike. Each error says what is expected.

use std::{net::SocketAddr, str::FromStr, time::Duration};

use crate::grpc::Address;
use crate::model::{
    base::{
        ids::ObjectKey,
        limit_name::LimitName,
        selector::Selector,
        units::{Bytes, parse_duration},
    },
    observed::policy::{Commit, Reserve},
};

pub trait Setting: Sized {
    fn parse(text: &str) -> Result<Self, String>;
}

fn expect<T>(value: Option<T>, text: &str, expected: &str) -> Result<T, String> {
    value.ok_or_else(|| format!("{text:?} is not {expected}"))
}

impl Setting for Bytes {
    /// A bare number is refused, as nobody means bytes. So is `m`, which would be thousandths of one.
    fn parse(text: &str) -> Result<Self, String> {
        let compact = text.replace(' ', "");
        let quantity = compact
            .strip_suffix("iB")
            .map_or_else(|| compact.clone(), |head| format!("{head}i"));
        let has_unit = quantity == "0" || quantity.ends_with(['i', 'k', 'M', 'G', 'T', 'P']);
        expect(
            if has_unit { Self::from_quantity(&quantity) } else { None },
            text,
            "a size with a unit, such as 2Gi or 512Mi",
        )
    }
}

impl Setting for Reserve {
    fn parse(text: &str) -> Result<Self, String> {
        let reserve = match text.strip_suffix('%') {
            Some(share) => share
                .trim()
                .parse()
                .ok()
                .filter(|share| (0.0..=100.0).contains(share))
                .map(Self::Percent),
            None => Bytes::parse(text).ok().map(Self::Size),
        };
        expect(
            reserve,
            text,
            "a size with a unit, such as 50Gi, or a share such as 10%",
        )
    }
}

impl Setting for Commit {
    /// A number below ten is refused. It was meant as a ratio, and as a percentage it would close the host.
    fn parse(text: &str) -> Result<Self, String> {
        let percent = text.trim_end_matches('%').trim().parse().ok();
        let sensible = percent.filter(|percent| *percent == 0 || *percent >= 10);
        expect(
            sensible.map(|percent| Self { percent }),
            text,
            "a percentage of 10 or more, such as 150%, or 0 for no ceiling",
        )
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Percentage(pub f64);

impl Setting for Percentage {
    fn parse(text: &str) -> Result<Self, String> {
        let percent = text.trim_end_matches('%').trim().parse().ok();
        let sensible = percent.filter(|percent: &f64| *percent >= 0.0 && percent.is_finite());
        expect(sensible.map(Self), text, "a percentage, such as 45")
    }
}

impl Setting for ObjectKey {
    fn parse(text: &str) -> Result<Self, String> {
        let key = text
            .split_once('/')
            .map(|(namespace, name)| Self::namespaced(namespace, name));
        let key = key.filter(Self::is_well_formed);
        expect(
            key,
            text,
            "a namespace and a name, such as kube-system/cluster-autoscaler-status",
        )
    }
}

impl Setting for Duration {
    fn parse(text: &str) -> Result<Self, String> {
        let sensible = Self::from_millis(10)..=Self::from_secs(86_400);
        expect(
            parse_duration(text).filter(|time| sensible.contains(time)),
            text,
            "a duration of 10ms to 24h, such as 90s",
        )
    }
}

impl Setting for bool {
    fn parse(text: &str) -> Result<Self, String> {
        let among = |words: [&str; 4]| words.contains(&text.to_lowercase().as_str());
        let yes = among(["true", "yes", "on", "1"]);
        let no = among(["false", "no", "off", "0"]);
        expect((yes || no).then_some(yes), text, "true or false")
    }
}

impl Setting for u32 {
    fn parse(text: &str) -> Result<Self, String> {
        expect(text.parse().ok(), text, "a whole number")
    }
}

impl Setting for f64 {
    fn parse(text: &str) -> Result<Self, String> {
        expect(
            text.parse()
                .ok()
                .filter(|number: &Self| number.is_normal() && *number > 0.0),
            text,
            "a number above zero",
        )
    }
}

impl Setting for SocketAddr {
    fn parse(text: &str) -> Result<Self, String> {
        let full = text.strip_prefix(':').map_or_else(
            || text.replacen("localhost:", "127.0.0.1:", 1),
            |port| format!("0.0.0.0:{port}"),
        );
        expect(full.parse().ok(), text, "an address and port, such as 127.0.0.1:8086")
    }
}

impl Setting for Address {
    fn parse(text: &str) -> Result<Self, String> {
        let address = match text.strip_prefix(Self::ABSTRACT_SCHEME) {
            Some("") => None,
            Some(name) => Some(Self::Abstract(name.to_owned())),
            None => SocketAddr::parse(text).ok().map(Self::Tcp),
        };
        expect(
            address,
            text,
            "an address and port, such as 127.0.0.1:8086, or unix-abstract:NAME",
        )
    }
}

impl Setting for Selector {
    fn parse(text: &str) -> Result<Self, String> {
        expect(Self::parse(text), text, "a label selector, such as pool=workers")
    }
}

impl Setting for LimitName {
    fn parse(text: &str) -> Result<Self, String> {
        expect(
            Self::ignorable(text),
            text,
            &format!("a limit that can be ignored: {}", Self::ignorable_names()),
        )
    }
}

macro_rules! from_str_settings {
    ($($type:ty),+) => {$(
        impl Setting for $type {
            fn parse(text: &str) -> Result<Self, String> {
                Self::from_str(text).map_err(|error| error.to_string())
            }
        }
    )+};
}
from_str_settings!(
    String,
    std::path::PathBuf,
    crate::pve::Endpoint,
    crate::pve::Fingerprint
);

/// A clap value parser.
pub fn flag<T: Setting>(text: &str) -> Result<T, String> {
    T::parse(text.trim())
}
