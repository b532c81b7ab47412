//! The least that any `externalgrpc` provider costs: a bare HTTP/2 server whose answers are constant.
//!
//! It asks the provider each question once and repeats the reply, so cluster-autoscaler does the same work with both.

use std::{
    collections::HashMap,
    convert::Infallible,
    sync::{Arc, Mutex},
    thread,
};

use axum::body::Bytes;
use http::{HeaderMap, Request, Response, header::CONTENT_TYPE};
use http_body_util::{BodyExt, Full};
use hyper::{
    body::{Body, Incoming},
    server::conn::http2,
    service::service_fn,
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use pve_autoscaler::lab::{
    caller::{Caller, free_socket},
    proto as pb,
};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, UnixListener},
    runtime,
};
use tower::ServiceExt;

/// What comes before a gRPC message: a flag and its length.
const PREFIX_BYTES: usize = 5;

/// Its addresses, as cluster-autoscaler's cloud config takes them. It runs until the process ends.
pub struct Floor {
    pub tcp: String,
    pub unix: String,
}

/// The method's path, and the node or group that is asked about.
type Question = (String, String);

struct Answers {
    provider: Caller,
    known: Mutex<HashMap<Question, Bytes>>,
}

impl Floor {
    pub async fn start(provider: &Caller) -> Self {
        let tcp = TcpListener::bind("127.0.0.1:0").await.unwrap().into_std().unwrap();
        let socket = free_socket();
        let unix = UnixListener::bind(socket.replace("unix-abstract:", "\0"))
            .unwrap()
            .into_std()
            .unwrap();
        let floor = Self {
            tcp: tcp.local_addr().unwrap().to_string(),
            unix: socket,
        };
        let answers = Arc::new(Answers {
            provider: provider.clone(),
            known: Mutex::default(),
        });
        let accept = async move {
            let tcp = TcpListener::from_std(tcp).unwrap();
            let unix = UnixListener::from_std(unix).unwrap();
            loop {
                tokio::select! {
                    Ok((stream, _)) = tcp.accept() => {
                        stream.set_nodelay(true).unwrap();
                        tokio::spawn(serve(stream, answers.clone()));
                    }
                    Ok((stream, _)) = unix.accept() => drop(tokio::spawn(serve(stream, answers.clone()))),
                }
            }
        };
        thread::spawn(|| {
            runtime::Builder::new_current_thread()
                .enable_all()
                .build()
                .unwrap()
                .block_on(accept)
        });
        floor
    }
}

async fn serve(stream: impl AsyncRead + AsyncWrite + Unpin + 'static, answers: Arc<Answers>) {
    let service = service_fn(move |request| answer(request, answers.clone()));
    // It ends with an error when cluster-autoscaler is killed.
    let _ = http2::Builder::new(TokioExecutor::new())
        .serve_connection(TokioIo::new(stream), service)
        .await;
}

async fn answer(
    request: Request<Incoming>,
    answers: Arc<Answers>,
) -> hyper::Result<Response<impl Body<Data = Bytes, Error = Infallible>>> {
    let (head, body) = request.into_parts();
    let body = body.collect().await?.to_bytes();
    let question = (
        head.uri.path().to_owned(),
        subject(head.uri.path(), &body[PREFIX_BYTES..]),
    );
    let known = answers.known.lock().unwrap().get(&question).cloned();
    let message = match known {
        Some(message) => message,
        None => {
            let forwarded = Request::from_parts(head, tonic::body::Body::new(Full::new(body)));
            let reply = answers.provider.channel.clone().oneshot(forwarded).await.unwrap();
            assert!(
                !reply.headers().contains_key("grpc-status"),
                "the provider refuses {question:?}"
            );
            let message = reply.into_body().collect().await.unwrap().to_bytes();
            answers.known.lock().unwrap().insert(question, message.clone());
            message
        }
    };
    let ok = HeaderMap::from_iter([(http::HeaderName::from_static("grpc-status"), 0.into())]);
    let body = Full::new(message).with_trailers(std::future::ready(Some(Ok(ok))));
    Ok(Response::builder()
        .header(CONTENT_TYPE, "application/grpc")
        .body(body)
        .unwrap())
}

/// Every other request of an idle loop is empty, or begins with a group's id as this one does.
fn subject(path: &str, message: &[u8]) -> String {
    if path.ends_with("/NodeGroupForNode") {
        pb::NodeGroupForNodeRequest::decode(message).unwrap().node.unwrap().name
    } else {
        pb::NodeGroupTargetSizeRequest::decode(message).unwrap().id
    }
}
