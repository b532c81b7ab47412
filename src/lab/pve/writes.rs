//! The further calls that the real CAPMOX makes to clone, configure, start and destroy a VM.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::{CloneOrder, Failure, Pve};
use crate::lab::{GIB, kube::Object};

impl Pve {
    /// The id of a task that ends in this way.
    fn task(&mut self, host: &str, kind: &str, subject: &str, outcome: Result<(), String>) -> Value {
        let number = if outcome.is_ok() {
            1
        } else {
            2 + self.failed_tasks.len()
        };
        let upid = format!("UPID:{host}:{number:08X}:00000001:00000001:{kind}:{subject}:capmox@pve!lab:");
        if let Err(why) = outcome {
            self.failed_tasks.insert(upid.clone(), why);
        }
        upid.into()
    }

    /// `None` leaves the request to [`Pve::get`].
    pub(super) fn act(
        &mut self,
        method: &str,
        path: &[&str],
        query: &str,
        body: &Value,
        now: Timestamp,
    ) -> Option<Result<Value, Failure>> {
        let result = match (method, path) {
            ("GET", ["cluster", "nextid"]) => {
                match query.strip_prefix("vmid=").and_then(|vmid| vmid.parse::<u32>().ok()) {
                    Some(vmid) if self.guests.contains_key(&vmid) => {
                        return Some(Err((400, format!("VM {vmid} already exists"))));
                    }
                    asked => Ok(asked.unwrap_or(self.next_vmid()).to_string().into()),
                }
            }
            ("GET", ["nodes", host, "tasks", upid, "status"]) => {
                let parts: Vec<&str> = upid.split(':').collect();
                let cloning = parts[5] == "qmclone"
                    && self
                        .guests
                        .get(&parts[6].parse().ok()?)
                        .is_some_and(|guest| guest.cloning.is_some());
                let mut status =
                    json!({"upid": upid, "node": host, "type": parts[5], "id": parts[6], "status": "running"});
                if !cloning {
                    let outcome = self.failed_tasks.get(*upid).map_or("OK", String::as_str);
                    (status["status"], status["exitstatus"]) = ("stopped".into(), outcome.into());
                }
                Ok(status)
            }
            ("GET", ["nodes", _, "storage", _, "content", _, ..]) => {
                Ok(json!({"format": "iso", "size": 1, "path": "/iso"}))
            }
            ("POST", ["nodes", host, "storage", store, "upload"]) => self
                .upload_iso(host, store, body["filename"].text())
                .map(|()| self.task(host, "imgcopy", "", Ok(()))),
            ("DELETE", ["nodes", host, "storage", ..]) => Ok(self.task(host, "imgdel", "", Ok(()))),
            ("GET", _) => return None,
            (_, ["nodes", host, "qemu", vmid, rest @ ..]) => self.act_on_vm(host, vmid.parse().ok()?, rest, body, now),
            _ => return None,
        };
        Some(result.map_err(|reason| (500, reason)))
    }

    fn act_on_vm(
        &mut self,
        host: &str,
        vmid: u32,
        action: &[&str],
        body: &Value,
        now: Timestamp,
    ) -> Result<Value, String> {
        let Some(guest) = self.guests.get(&vmid).filter(|guest| guest.host == host) else {
            return Err(format!(
                "Configuration file 'nodes/{host}/qemu-server/{vmid}.conf' does not exist"
            ));
        };
        // CAPMOX can get here before its clone is done, and the clone's last stage would undo the change.
        guest.ensure_unlocked()?;
        let is_template = guest.template;
        let (kind, outcome) = match action {
            ["clone"] => {
                let new = u32::try_from(body["newid"].number()).unwrap();
                let (target, store) = (body["target"].as_str().unwrap_or(host), body["storage"].as_str());
                self.begin_clone(
                    &CloneOrder {
                        source: host,
                        template: vmid,
                        vmid: new,
                        name: body["name"].text(),
                        target,
                        store,
                        linked: body["full"] != 1 && is_template,
                        snapshot: body["snapname"].as_str(),
                    },
                    now,
                )?;
                return Ok(self.task(host, "qmclone", &new.to_string(), Ok(())));
            }
            ["config"] => ("qmconfig", self.configure(vmid, body).map(Ok)?),
            ["resize"] => {
                let gib = body["size"].text().trim_end_matches('G').parse::<u64>();
                let size = gib.map_err(|error| error.to_string())? * GIB;
                ("resize", self.resize(vmid, body["disk"].text(), size)?)
            }
            ["status", "start"] => ("qmstart", self.start(vmid, now)),
            ["status", "stop"] => ("qmstop", self.begin_stop(host, vmid)),
            [] => ("qmdestroy", self.destroy(host, vmid).map(|_| Ok(()))?),
            _ => return Err("not simulated".to_owned()),
        };
        Ok(self.task(host, kind, &vmid.to_string(), outcome))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::lab::pve::Guest;

    #[test]
    fn a_clone_cannot_be_configured_until_it_is_done() {
        let (mut pve, now) = (Pve::reference(), Timestamp::UNIX_EPOCH);
        pve.act_on_vm("pv1-1", 101, &["clone"], &json!({"newid": 200, "name": "worker"}), now)
            .unwrap();
        let configure = |pve: &mut Pve| pve.act_on_vm("pv1-1", 200, &["config"], &json!({"memory": 2048}), now);
        assert_eq!(configure(&mut pve), Err("VM is locked (clone)".to_owned()));
        while pve.tick(now) {}
        configure(&mut pve).unwrap();
        assert_eq!(pve.guests[&200].memory, 2 * GIB);
    }

    #[test]
    fn a_vm_cannot_be_destroyed_until_its_stop_is_done() {
        let (mut pve, now) = (Pve::reference(), Timestamp::UNIX_EPOCH);
        pve.guests.insert(200, Guest::running("worker", "pv1-1", GIB));
        let call = |pve: &mut Pve, action: &[&str]| pve.act_on_vm("pv1-1", 200, action, &json!({}), now);
        call(&mut pve, &["status", "stop"]).unwrap();
        assert_eq!(
            call(&mut pve, &[]),
            Err("VM 200 is running - destroy failed".to_owned())
        );
        pve.tick(now);
        call(&mut pve, &[]).unwrap();
        assert!(!pve.guests.contains_key(&200));
    }

    #[test]
    fn a_shrink_and_a_start_fail_in_their_tasks_and_not_in_their_calls() {
        let (mut pve, now) = (Pve::reference(), Timestamp::UNIX_EPOCH);
        let guest = Guest::stopped("worker", "pv1-1", GIB).with("ide0", "local:iso/seed.iso,media=cdrom");
        pve.guests.insert(200, guest);
        let mut outcome = |path: &str, body| {
            let path = Vec::from_iter(["nodes", "pv1-1"].into_iter().chain(path.split('/')));
            let upid = pve.act("POST", &path, "", &body, now).unwrap().unwrap();
            let task = ["nodes", "pv1-1", "tasks", upid.text(), "status"];
            pve.act("GET", &task, "", &Value::Null, now).unwrap().unwrap()["exitstatus"].clone()
        };
        let shrink = json!({"disk": "scsi0", "size": "1G"});
        assert_eq!(outcome("qemu/200/resize", shrink), "shrinking disks is not supported");
        let missing = "volume 'local:iso/seed.iso' does not exist";
        assert_eq!(outcome("qemu/200/status/start", json!({})), missing);
        assert_eq!(outcome("storage/local/upload", json!({"filename": "seed.iso"})), "OK");
        assert_eq!(outcome("qemu/200/status/start", json!({})), "OK");
    }
}
