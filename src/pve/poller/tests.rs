//! What is read and when, on a paused clock.

use super::*;
use crate::pve::Reply;

const ROUND_TRIP: Duration = Duration::from_secs(1);

/// One empty host, `pv1`, that takes a while over each answer.
#[derive(Default)]
struct SlowPve {
    requests: Mutex<Vec<String>>,
}

impl Api for SlowPve {
    fn get<'a>(&'a self, path: &'a [&str], _query: Option<&'a str>) -> Reply<'a> {
        Box::pin(async move {
            self.requests.lock().push(path.join("/"));
            time::sleep(ROUND_TRIP).await;
            let data = match path {
                ["access", "permissions"] => r#"{"/vms":{"VM.Audit":1}}"#,
                ["cluster", "resources" | "status"] => r#"[{"type":"node","node":"pv1","status":"online"}]"#,
                ["nodes", _, "status"] => r#"{"memory":{"total":1024,"used":0},"cpuinfo":{"cpus":1}}"#,
                _ => "[]",
            };
            Ok(format!(r#"{{"data":{data}}}"#))
        })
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
