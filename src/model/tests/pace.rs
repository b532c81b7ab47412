//! How often a host is read when many clusters share it, or it is one of many.

use std::time::Duration;

use crate::model::observed::pve::Pace;

const INTERVAL: Duration = Duration::from_secs(10);

fn pace(clusters: u32, max_age: u64) -> Pace {
    Pace {
        clusters,
        max_age: Duration::from_secs(max_age),
        ..Pace::default()
    }
}

#[test]
fn a_quiet_host_is_read_less_often_and_never_goes_stale_for_it() {
    for (clusters, max_age, stride) in [
        (0, 60, 1),
        (4, 60, 1),
        (5, 60, 2),
        (20, 60, 4),
        (99, 600, 4),
        (20, 30, 2),
        (20, 15, 1),
    ] {
        assert_eq!(
            pace(clusters, max_age).stride(INTERVAL),
            stride,
            "{clusters} clusters, {max_age} s"
        );
    }
}

#[test]
fn a_vm_on_its_way_or_an_unready_node_brings_the_full_rate_back() {
    let strides = |pace: Pace| {
        let of_host = |host: &str| pace.stride_of_host(&host.into(), INTERVAL);
        [of_host("pv1"), of_host("pv2"), pace.stride_of_cluster(INTERVAL)]
    };
    assert_eq!(
        strides(Pace {
            busy_hosts: ["pv1".into()].into(),
            ..pace(20, 60)
        }),
        [1, 4, 1]
    );
    assert_eq!(
        strides(Pace {
            has_unready_node: true,
            ..pace(20, 60)
        }),
        [4, 4, 1]
    );
}

#[test]
fn one_of_many_hosts_is_read_less_often_than_the_clusters_list() {
    for (hosts, max_age, expected) in [
        (25, 60, [1, 1]),
        (26, 60, [2, 1]),
        (75, 60, [3, 1]),
        (76, 60, [4, 2]),
        (999, 600, [4, 2]),
        (100, 15, [1, 1]),
    ] {
        let pace = Pace {
            hosts,
            ..pace(1, max_age)
        };
        let strides = [
            pace.stride_of_host(&"pv1".into(), INTERVAL),
            pace.stride_of_cluster(INTERVAL),
        ];
        assert_eq!(strides, expected, "{hosts} hosts, {max_age} s");
    }
}
