//! The huge pages that a bootstrap template sets aside. The kubelet offers them as a resource of their own, and takes
//! them off the memory that it offers.

use std::path::Path;

use super::files::Files;
use crate::model::base::{labels::Labels, units::Bytes};

/// The size of those that `vm.nr_hugepages` counts, on amd64 and on arm64 with its usual pages.
const DEFAULT_PAGE: Bytes = Bytes::mib(2);

/// From sysctl and sysfs settings, of which the later wins. Their names may have dots or slashes.
pub fn of_settings(settings: impl Iterator<Item = (String, String)>) -> Labels {
    let resource = |(name, count): (String, String)| {
        let page = page_size(&name.trim().replace('/', "."))?;
        let total = page * count.trim().parse::<u32>().ok()?;
        Some((format!("hugepages-{}", page.to_quantity()), total.0.to_string()))
    };
    settings.filter_map(resource).collect()
}

pub fn of_files(files: &Files<'_>) -> Labels {
    let mut paths = files.under(Path::new("/etc/sysctl.d"), &["conf"]);
    paths.push(Path::new("/etc/sysctl.conf"));
    let texts = Vec::from_iter(paths.into_iter().filter_map(|path| files.try_text(path).ok()));
    let assignments = texts
        .iter()
        .flat_map(|text| text.lines())
        .filter_map(|line| line.split_once('='));
    of_settings(assignments.map(|(name, value)| (name.to_owned(), value.to_owned())))
}

fn page_size(setting: &str) -> Option<Bytes> {
    if setting == "vm.nr_hugepages" {
        return Some(DEFAULT_PAGE);
    }
    let kib = setting
        .strip_prefix("kernel.mm.hugepages.hugepages-")?
        .strip_suffix("kB.nr_hugepages")?;
    Bytes::from_quantity(&format!("{kib}Ki"))
}
