//! What a pod asks of a Node.

use std::collections::BTreeMap;

use crate::model::base::{
    ids::{ObjectKey, Uid},
    labels::{Labels, Taint},
    selector::Selector,
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pod {
    pub key: ObjectKey,
    pub uid: Uid,
    /// The Node that it has been given.
    pub node: Option<String>,
    /// As the scheduler adds them up, in thousandths of each resource's unit.
    pub requests: BTreeMap<String, u128>,
    pub node_selector: Labels,
    pub tolerations: Vec<Toleration>,
    /// A Node must match one of these. With none, any will do.
    pub node_affinity: Vec<Selector>,
    /// Its PersistentVolumeClaims.
    pub claims: Vec<ObjectKey>,
    /// What else it asks for, in words, such as `topology spread`.
    pub other_demands: Vec<&'static str>,
}

/// What is `None` matches anything.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Toleration {
    pub key: Option<String>,
    pub value: Option<String>,
    pub effect: Option<String>,
}

impl Pod {
    pub fn is_kept_off_by(&self, taint: &Taint) -> bool {
        let matches = |wanted: &Option<String>, found: &String| wanted.as_ref().is_none_or(|wanted| wanted == found);
        let tolerates = |Toleration { key, value, effect }: &Toleration| {
            matches(key, &taint.key) && matches(value, &taint.value) && matches(effect, &taint.effect)
        };
        taint.effect != "PreferNoSchedule" && !self.tolerations.iter().any(tolerates)
    }
}
