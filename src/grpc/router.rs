//! Hands each call to its service: the provider, health or reflection.

use std::{convert::Infallible, sync::Arc};

use http::{Request, Response};
use hyper::body::Incoming;
use tonic::{body::Body, service::Routes};
use tonic_health::pb::health_server::{Health, HealthServer};
use tower::ServiceExt;

use super::{
    CallHook, Provider,
    observe::Call,
    proto::cloud_provider_server::{CloudProviderServer, SERVICE_NAME},
};

const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
/// Room for the largest Pod that etcd stores, sent in both its wire forms.
const MAX_MESSAGE_BYTES: usize = 4 << 20;

pub struct Router {
    provider: CloudProviderServer<Provider>,
    /// These also answer a call that is for nobody.
    others: Routes,
    on_call: CallHook,
}

impl Router {
    pub fn new(provider: Provider, health: HealthServer<impl Health>, on_call: CallHook) -> anyhow::Result<Self> {
        let reflection = || {
            tonic_reflection::server::Builder::configure()
                .register_encoded_file_descriptor_set(DESCRIPTORS)
                .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
        };
        let others = Routes::new(health)
            .add_service(reflection().build_v1()?)
            .add_service(reflection().build_v1alpha()?);
        Ok(Self {
            provider: CloudProviderServer::new(provider).max_decoding_message_size(MAX_MESSAGE_BYTES),
            others: others.prepare(),
            on_call,
        })
    }

    pub async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Result<Response<Body>, Infallible> {
        let path = request.uri().path();
        let call = Call::begin(path, self.on_call.clone());
        let response = if path.trim_start_matches('/').starts_with(SERVICE_NAME) {
            self.provider.clone().oneshot(request).await
        } else {
            self.others.clone().oneshot(request).await
        };
        response.inspect(|response| call.answered(response))
    }
}
