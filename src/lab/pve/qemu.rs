//! Makes each VM that runs on the simulated PVE a real guest, under QEMU's software emulation.
//!
//! A guest boots the image that `scripts/guest-image` builds, with the ISO image that was uploaded for it. Its NIC is
//! on the bridge that its configuration names, so the caller must have a network namespace of its own.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::{Arc, Mutex},
    time::Duration,
};

use jiff::Timestamp;

use super::{Guest, Pve, config::property};
use crate::lab::{
    MIB,
    kube::Object,
    process::{Process, program},
};

const PASS_INTERVAL: Duration = Duration::from_millis(100);

/// An emulated CPU's clock is steady, though Linux cannot tell.
const KERNEL_ARGUMENTS: &str = "root=/dev/vda rw console=ttyS0 quiet tsc=reliable clocksource=tsc mitigations=off";

pub struct Hypervisor {
    /// What `scripts/guest-image` has made.
    pub image: PathBuf,
    /// Archives of container images, which every guest loads.
    pub archives: Vec<PathBuf>,
    /// For the disks and the consoles.
    pub dir: PathBuf,
}

impl Hypervisor {
    /// Runs for ever. The guests end with it.
    pub async fn run(self, pve: Arc<Mutex<Pve>>) {
        let mut running = BTreeMap::<String, Process>::new();
        loop {
            let wanted = {
                let mut pve = pve.lock().unwrap();
                pve.tick(Timestamp::now());
                let started = pve
                    .guests
                    .iter()
                    .filter(|(_, guest)| guest.is_node && guest.started.is_some());
                let mut wanted = Vec::new();
                for (vmid, guest) in started {
                    if !running.contains_key(&guest.uuid) {
                        running.insert(guest.uuid.clone(), self.boot(*vmid, guest, &pve));
                    }
                    wanted.push(guest.uuid.clone());
                }
                wanted
            };
            running.retain(|uuid, _| wanted.contains(uuid));
            tokio::time::sleep(PASS_INTERVAL).await;
        }
    }

    /// The key `args` holds further arguments for the kernel, which in a real guest come from its disk.
    fn boot(&self, vmid: u32, guest: &Guest, pve: &Pve) -> Process {
        let file = |extension| {
            self.dir
                .join(format!("{}.{extension}", guest.name))
                .display()
                .to_string()
        };
        let of_image = |name| self.image.join(name).display().to_string();
        let (disk, seed) = (file("qcow2"), file("iso"));
        let (_, iso) = guest.isos().next().unwrap();
        fs::write(&seed, &pve.uploads[iso]).unwrap();
        let size = guest.disk.to_string();
        run(
            "qemu-img",
            &[
                "create",
                "-q",
                "-f",
                "qcow2",
                "-F",
                "raw",
                "-b",
                &of_image("disk"),
                &disk,
                &size,
            ],
        );

        let tap = format!("tap{vmid}");
        if !Command::new("ip")
            .args(["link", "show", &tap])
            .output()
            .unwrap()
            .status
            .success()
        {
            run("ip", &["tuntap", "add", &tap, "mode", "tap"]);
        }
        run("ip", &["link", "set", &tap, "master", &guest.bridge, "up"]);
        let config = pve.config(vmid, guest);
        let mac = property(config["net0"].text(), "virtio").unwrap();

        // Guests lock up with a thread for each vCPU.
        let mut args = format!(
            "-nodefaults -display none -serial stdio -no-reboot -no-hpet -accel tcg,thread=single -cpu qemu64 \
             -smp {} -m {} -smbios type=1,uuid={} -kernel {} -initrd {} -device virtio-rng-pci \
             -netdev tap,id=net0,ifname={tap},script=no,downscript=no -device virtio-net-pci,netdev=net0,mac={mac},romfile= \
             -drive id=disk,if=none,file={disk},cache=unsafe -device virtio-blk-pci,drive=disk",
            guest.vcpus(),
            guest.memory / MIB,
            guest.uuid,
            of_image("kernel"),
            of_image("initrd"),
        );
        let archives = self
            .archives
            .iter()
            .enumerate()
            .map(|(number, path)| (format!("image-{number}"), path.as_path()));
        for (id, path) in archives.chain([("seed".to_owned(), Path::new(&seed))]) {
            let path = path.display();
            args += &format!(
                " -drive id={id},if=none,file={path},format=raw,readonly=on -device virtio-blk-pci,drive={id},serial={id}"
            );
        }
        let kernel = format!("{KERNEL_ARGUMENTS} {}", config["args"].text_or_empty());
        let args = args.split_whitespace().chain(["-append", &kernel]);
        Process::spawn(&program("qemu-system-x86_64"), args, &[], &self.dir)
    }
}

fn run(name: &str, args: &[&str]) {
    assert!(
        Command::new(program(name)).args(args).status().unwrap().success(),
        "{name} {args:?}"
    );
}
