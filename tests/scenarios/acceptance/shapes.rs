//! Whether the simulated PVE, on which every other test rests, answers as this one does. It sends only GET requests.

use std::collections::{BTreeMap, BTreeSet};

use super::outside::{Outside, access};
use crate::support::*;

/// Each call that the provider makes, and two that must fail.
const CALLS: [&str; 16] = [
    "access/permissions",
    "access/acl",
    "cluster/resources",
    "cluster/status",
    "cluster/ha/status/current",
    "cluster/mapping/pci",
    "cluster/sdn/vnets",
    "nodes/HOST/status",
    "nodes/HOST/qemu",
    "nodes/HOST/lxc",
    "nodes/HOST/qemu/VMID/config?current=1",
    "nodes/HOST/storage?content=images",
    "nodes/HOST/network?type=any_bridge",
    "nodes/HOST/rrddata?timeframe=hour",
    "nodes/HOST/qemu/999999998/config?current=1",
    "nodes/HOST/no-such-call",
];

/// The JSON types that each field was seen with, by its path. A row's `type` is part of the path.
type Shape = BTreeMap<String, BTreeSet<&'static str>>;

fn describe(value: &Value, path: &str, shape: &mut Shape) {
    let kind = match value {
        Value::Array(rows) => {
            for row in rows {
                // Only rows that have an id differ in their fields by type.
                let kind = if row["id"].is_null() {
                    ""
                } else {
                    row["type"].text_or_empty()
                };
                describe(row, &format!("{path}[{kind}]"), shape);
            }
            "list"
        }
        Value::Object(fields) => {
            for (key, field) in fields {
                describe(field, &format!("{path}.{key}"), shape);
            }
            "object"
        }
        Value::String(_) => "string",
        Value::Number(_) => "number",
        Value::Bool(_) => "boolean",
        Value::Null => "null",
    };
    shape.entry(path.to_owned()).or_default().insert(kind);
}

async fn shape_of(pve: &Outside, call: &str, host: &str, vmid: u32) -> Result<Shape, u16> {
    let reply = pve
        .try_get(&call.replace("HOST", host).replace("VMID", &vmid.to_string()))
        .await?;
    let mut shape = Shape::new();
    describe(&reply, "", &mut shape);
    Ok(shape)
}

#[tokio::test]
#[ignore = "needs ACCEPTANCE_URL"]
async fn the_simulated_pve_gives_the_same_codes_and_types() {
    let real = Outside::new(access(""));
    let template = real.template().await;
    let version = real.get("version").await["version"].text()[..1].parse().unwrap();
    let lab = lab_with(|options| options.pve.version = version).await;
    let simulated = Outside::new(lab.pve_access.clone());

    let mut differences = Vec::new();
    for call in CALLS {
        let ours = shape_of(&simulated, call, "pv1-1", 101).await;
        let theirs = shape_of(&real, call, &template.host, template.vmid).await;
        let (Ok(ours), Ok(theirs)) = (&ours, &theirs) else {
            let codes = [ours, theirs].map(|reply| reply.err().unwrap_or(200));
            if codes[0] != codes[1] {
                differences.push(format!("{call}: the codes are {codes:?}"));
            }
            continue;
        };
        for (path, kinds) in ours {
            match theirs.get(path) {
                Some(real_kinds) if kinds.is_subset(real_kinds) => {}
                Some(real_kinds) => differences.push(format!("{call} {path}: {kinds:?}, not {real_kinds:?}")),
                // Many fields show only in some states, such as `pid` on a VM that runs.
                None => println!("not compared, as this PVE does not show it: {call} {path}"),
            }
        }
    }
    assert!(differences.is_empty(), "{differences:#?}");
}
