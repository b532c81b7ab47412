//! The two objects of the shared namespace.

use k8s_openapi::api::{coordination::v1::Lease, core::v1::ConfigMap};
use kube::ResourceExt;

use crate::model::observed::{
    claims::{CLAIM_PREFIX, Claim, Claims, SeenClaim},
    host_states::{HostStates, MOVE_LABEL},
};

pub fn host_states(config_map: ConfigMap) -> HostStates {
    let has_move_label = config_map.labels().contains_key(MOVE_LABEL);
    let entries = config_map.data.into_iter().flatten();
    HostStates {
        has_move_label,
        entries: entries.map(|(host, state)| (host.as_str().into(), state)).collect(),
        ..HostStates::default()
    }
}

pub fn claims(lease: &Lease) -> Claims {
    let entry = |(key, value): (&String, &String)| {
        let seen = SeenClaim {
            claim: Claim::parse(value),
            ..SeenClaim::default()
        };
        Some((key.strip_prefix(CLAIM_PREFIX)?.into(), seen))
    };
    Claims {
        entries: lease.annotations().iter().filter_map(entry).collect(),
        ..Claims::default()
    }
}
