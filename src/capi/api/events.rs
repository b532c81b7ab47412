//! Events on MachineDeployments.

use jiff::Timestamp;
use k8s_openapi::{
    api::{core::v1::ObjectReference, events::v1::Event},
    apimachinery::pkg::apis::meta::v1::{self as meta, MicroTime},
};

use super::{Api, collection_of, create};
use crate::{
    model::observed::{annotations::FIELD_MANAGER, inventory::Kind, objects::ObjectMeta},
    ports::ApiError,
};

/// The server refuses a note of over 1 KiB.
const LONGEST_NOTE: usize = 1000;

impl Api {
    pub async fn event(
        &self,
        about: &ObjectMeta,
        warning: bool,
        reason: &str,
        note: &str,
        at: Timestamp,
    ) -> Result<(), ApiError> {
        let event = Event {
            metadata: meta::ObjectMeta {
                generate_name: Some(format!("{}-", about.name())),
                ..Default::default()
            },
            event_time: Some(MicroTime(at)),
            type_: Some(if warning { "Warning" } else { "Normal" }.to_owned()),
            action: Some("Scale".to_owned()),
            reason: Some(reason.to_owned()),
            note: Some(note[..note.floor_char_boundary(LONGEST_NOTE)].to_owned()),
            reporting_controller: Some(FIELD_MANAGER.to_owned()),
            reporting_instance: Some(FIELD_MANAGER.to_owned()),
            regarding: Some(ObjectReference {
                api_version: Some(self.api_version(Kind::MachineDeployment)),
                kind: Some("MachineDeployment".to_owned()),
                namespace: Some(self.namespace.clone()),
                name: Some(about.name().to_owned()),
                uid: Some(about.uid.to_string()),
                ..Default::default()
            }),
            ..Default::default()
        };
        let request = create(&collection_of::<Event>(Some(&self.namespace)), &event)?;
        self.send(Kind::MachineDeployment, request).await.map(drop)
    }
}
