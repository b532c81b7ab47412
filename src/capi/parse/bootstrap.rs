//! What each kind of bootstrap template tells the kubelet.
//!
//! An adapter works out the flags and the KubeletConfiguration that its provider would start the kubelet with, and
//! [`kubelet`] reads those. A template may hold secrets, so a fault names a place in it and never quotes from it.

mod files;
mod huge_pages;
mod k0s;
mod k3s;
mod kubeadm;
mod kubelet;
mod talos;
mod templating;
#[cfg(test)]
mod tests;
pub mod yaml;

use super::Fields;
use crate::capi::copies;
use crate::model::observed::bootstrap::BootstrapTemplate;

const SPEC: &str = "spec.template.spec";

fn with_identity(template: Fields<'_>, read: BootstrapTemplate) -> BootstrapTemplate {
    BootstrapTemplate {
        digest: copies::digest(template.at("spec").value()),
        made_for: super::made_for(template),
        ..read
    }
}

pub fn kubeadm(template: Fields<'_>) -> BootstrapTemplate {
    with_identity(template, kubeadm::read(template.at(SPEC)))
}

pub fn talos(template: Fields<'_>) -> BootstrapTemplate {
    with_identity(template, talos::read(template.at(SPEC)))
}

pub fn rke2(template: Fields<'_>) -> BootstrapTemplate {
    with_identity(template, k3s::read(template.at(SPEC), &k3s::RKE2))
}

pub fn k3s(template: Fields<'_>) -> BootstrapTemplate {
    with_identity(template, k3s::read(template.at(SPEC), &k3s::K3S))
}

pub fn k0s(template: Fields<'_>) -> BootstrapTemplate {
    with_identity(template, k0s::read(template.at(SPEC)))
}
