//! Whether the provider understands this PVE. It sends only GET requests.

use super::outside::{Outside, access, json_of};
use crate::support::*;

/// What CAPMOX counts against a host's memory.
async fn configured_memory(pve: &Outside, host: &str) -> u64 {
    let (vms, containers) = (
        pve.get(&format!("nodes/{host}/qemu")).await,
        pve.get(&format!("nodes/{host}/lxc")).await,
    );
    let counted = vms
        .list()
        .iter()
        .filter(|vm| vm["template"] != 1)
        .chain(containers.list());
    counted.map(|guest| guest["maxmem"].number()).sum()
}

#[tokio::test]
#[ignore = "needs ACCEPTANCE_URL"]
async fn every_reading_succeeds_and_the_figures_are_pves_own() {
    let pve = Outside::new(access(""));
    let template = pve.template().await;
    let rows = pve.get("cluster/resources?type=node").await;
    let online = rows.list().iter().filter(|row| row["status"] == "online");
    let hosts = Vec::from_iter(online.map(|row| row["node"].text()));
    let group_of = |host: &str| format!("workers-{}", host.to_lowercase());
    let lab = pve
        .lab(hosts.iter().map(|host| template.group(&group_of(host), host)).collect())
        .await;

    let doctor = json_of(&lab, &["doctor"]).await;
    for finding in doctor["findings"]
        .list()
        .iter()
        .filter(|finding| finding["subject"] == "pve")
    {
        // Two hosts with no QDevice are warned of, and work.
        assert!(
            finding["level"] == "ok" || (finding["check"] == "quorum" && finding["level"] == "warning"),
            "{finding}"
        );
    }

    let provider = serve(&lab, &["--pve-poll-interval=10s"]).await;
    for host in hosts {
        let total = pve.get(&format!("nodes/{host}/status")).await["memory"]["total"].number();
        // Guests may come and go meanwhile.
        until(&format!("{host} has the memory that PVE gives"), async || {
            let status = provider.status().await;
            let memory = &status["hosts"]
                .list()
                .iter()
                .find(|report| report["name"] == host)
                .unwrap()["memory"];
            memory["total"] == total && memory["otherGuests"] == configured_memory(&pve, host).await
        })
        .await;
        let report = provider.report(&group_of(host)).await;
        for limit in report["limits"].list() {
            assert_ne!(limit["state"], "skipped", "{limit}");
        }
        println!("{host}: room for {}, by {}", report["headroom"], report["bindingLimit"]);
    }
    for limit in provider.report(&group_of(&template.host)).await["limits"].list() {
        assert!(
            limit["nodes"] != 0 || limit["full"] == true,
            "the template's own host is blocked: {limit}"
        );
    }
    let failed = provider
        .metric("upstream_requests_total", &[r#"api="pve""#, r#"outcome="error""#])
        .await;
    assert_eq!(failed, None, "{}", provider.log());
}
