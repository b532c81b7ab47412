//! What is read and when, on a paused clock.

use super::*;
use crate::model::observed::pve::Pace;

const ROUND_TRIP: Duration = Duration::from_secs(1);

/// One empty host, `pv1`, that takes a while over each answer.
#[derive(Default)]
struct SlowPve {
    requests: Mutex<Vec<String>>,
    /// The host of a guest that only the cluster's list has.
    host_of_guest: Mutex<Option<&'static str>>,
}

impl Api for SlowPve {
    async fn get(&self, path: &[&str], _query: Option<&str>) -> Result<String, PveError> {
        self.requests.lock().push(path.join("/"));
        time::sleep(ROUND_TRIP).await;
        if let (["cluster", "resources"], Some(host)) = (path, *self.host_of_guest.lock()) {
            let member = serde_json::json!({"type": "node", "node": "pv1", "status": "online"});
            let guest = serde_json::json!({"type": "qemu", "node": host, "vmid": 100});
            return Ok(serde_json::json!({"data": [member, guest]}).to_string());
        }
        let data = match path {
            ["access", "permissions"] => r#"{"/vms":{"VM.Audit":1}}"#,
            ["cluster", "resources" | "status"] => r#"[{"type":"node","node":"pv1","status":"online"}]"#,
            ["nodes", _, "status"] => r#"{"memory":{"total":1024,"used":0},"cpuinfo":{"cpus":1}}"#,
            _ => "[]",
        };
        Ok(format!(r#"{{"data":{data}}}"#))
    }
}

#[tokio::test(start_paused = true)]
async fn twenty_writes_at_once_share_one_reading_of_two_round_trips_and_a_later_write_gets_its_own() {
    let poller = Poller::new(SlowPve::default(), Duration::from_secs(10));
    let hosts = [HostName::from("pv1")];
    let targets = PollTargets {
        hosts: hosts.clone().into(),
        ..PollTargets::default()
    };
    poller.read_once(&targets).await;

    for writes in [20, 1] {
        time::sleep(ROUND_TRIP).await;
        poller.client.requests.lock().clear();
        let began = Instant::now();
        join_all((0..writes).map(|_| poller.reread(&hosts))).await;
        assert_eq!(began.elapsed(), 2 * ROUND_TRIP);

        let mut requests = poller.client.requests.lock().clone();
        requests.sort();
        assert_eq!(
            requests,
            [
                "cluster/resources",
                "cluster/status",
                "nodes/pv1/lxc",
                "nodes/pv1/qemu",
                "nodes/pv1/status",
                "nodes/pv1/storage"
            ]
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_spared_host_is_read_as_soon_as_the_clusters_list_shows_a_new_guest_on_it() {
    const INTERVAL: Duration = Duration::from_secs(100);
    for (host_of_guest, readings) in [(None, 1), (Some("pv2"), 1), (Some("pv1"), 2)] {
        let poller = Poller::new(SlowPve::default(), INTERVAL);
        let (_sender, targets) = watch::channel(PollTargets {
            hosts: ["pv1".into(), "pv2".into()].into(),
            pace: Pace {
                hosts: 75,
                max_age: 10 * INTERVAL,
                ..Pace::default()
            },
            ..PollTargets::default()
        });
        // By itself the host would next be read in the third poll.
        let two_polls = async {
            time::sleep(INTERVAL / 2).await;
            *poller.client.host_of_guest.lock() = host_of_guest;
            time::sleep(INTERVAL * 2).await;
        };
        tokio::select! {
            () = poller.run(targets) => unreachable!(),
            () = two_polls => {}
        }
        let requests = poller.client.requests.lock();
        let of_pv1 = requests.iter().filter(|path| *path == "nodes/pv1/qemu");
        assert_eq!(of_pv1.count(), readings, "a guest on {host_of_guest:?}");
    }
}
