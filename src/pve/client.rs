//! GET requests to PVE, with failover between endpoints and errors that say why.

use std::{
    error::Error,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::{Duration, Instant},
};

use http::{HeaderMap, HeaderValue, header::AUTHORIZATION};
use hyper::ext::ReasonPhrase;
use parking_lot::Mutex;
use rustls::CertificateError;
use secrecy::ExposeSecret;

use super::{Access, Api, Endpoint, Reply, access::Credentials, tls};
use crate::{
    model::observed::pve::{ErrorKind, PveError},
    ports::RequestHook,
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// PVE takes three seconds to refuse a token, and thirty to give up on a host.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// PVE closes idle connections after five seconds.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);
const MAX_REPLY_BYTES: usize = 32 << 20;

pub struct Client {
    access: Access,
    session: Mutex<Arc<Session>>,
    /// The endpoint that answered last.
    preferred: AtomicUsize,
    on_request: RequestHook,
}

struct Session {
    credentials: Credentials,
    http: reqwest::Client,
}

struct Failure {
    error: PveError,
    /// Another endpoint might do better.
    endpoint_at_fault: bool,
}

impl Client {
    pub fn new(access: Access, on_request: RequestHook) -> anyhow::Result<Self> {
        let session = Mutex::new(Arc::new(Session::new(&access, access.load()?)?));
        Ok(Self {
            access,
            session,
            preferred: AtomicUsize::new(0),
            on_request,
        })
    }

    fn session(&self) -> Arc<Session> {
        self.session.lock().clone()
    }
}

impl Api for Client {
    fn reload(&self) -> anyhow::Result<bool> {
        let credentials = self.access.load()?;
        if credentials == self.session().credentials {
            return Ok(false);
        }
        *self.session.lock() = Arc::new(Session::new(&self.access, credentials)?);
        Ok(true)
    }

    fn endpoint_count(&self) -> usize {
        self.session().credentials.endpoints.len()
    }

    fn prefer_next_endpoint(&self) {
        self.preferred.fetch_add(1, Ordering::Relaxed);
    }

    fn get<'a>(&'a self, path: &'a [&str], query: Option<&'a str>) -> Reply<'a> {
        Box::pin(async move {
            let session = self.session();
            let endpoints = &session.credentials.endpoints;
            let first = self.preferred.load(Ordering::Relaxed);
            let mut failures: Vec<PveError> = Vec::new();
            for index in (first..).take(endpoints.len()) {
                let started = Instant::now();
                let result = session.get(&endpoints[index % endpoints.len()], path, query).await;
                (self.on_request)(started.elapsed(), result.is_ok());
                match result {
                    Err(Failure {
                        error,
                        endpoint_at_fault: true,
                    }) => failures.push(error),
                    answered => {
                        if index != first {
                            self.preferred.store(index, Ordering::Relaxed);
                        }
                        return answered.map_err(|failure| failure.error);
                    }
                }
            }
            let telling = failures
                .iter()
                .map(|error| error.kind)
                .find(|kind| matches!(kind, ErrorKind::Tls | ErrorKind::Unauthorized));
            let message = Vec::from_iter(failures.into_iter().map(|error| error.message)).join("; ");
            Err(PveError {
                kind: telling.unwrap_or(ErrorKind::Unreachable),
                message,
            })
        })
    }
}

impl Session {
    fn new(access: &Access, credentials: Credentials) -> anyhow::Result<Self> {
        let token = format!(
            "PVEAPIToken={}={}",
            credentials.token_id.expose_secret(),
            credentials.secret.expose_secret()
        );
        let mut token = HeaderValue::try_from(token)?;
        token.set_sensitive(true);
        let http = reqwest::Client::builder()
            .tls_backend_preconfigured(tls::client_config(access, credentials.ca.as_deref())?)
            .default_headers(HeaderMap::from_iter([(AUTHORIZATION, token)]))
            .user_agent(concat!("pve-autoscaler/", env!("CARGO_PKG_VERSION")))
            .redirect(reqwest::redirect::Policy::none())
            .no_proxy()
            .connect_timeout(CONNECT_TIMEOUT)
            .timeout(REQUEST_TIMEOUT)
            .pool_idle_timeout(IDLE_TIMEOUT)
            .build()?;
        Ok(Self { credentials, http })
    }

    async fn get(&self, endpoint: &Endpoint, path: &[&str], query: Option<&str>) -> Result<String, Failure> {
        let mut url = endpoint.0.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.extend(path);
        }
        url.set_query(query);
        let fail = |kind, endpoint_at_fault, why: &str| {
            let why = why.replace(self.credentials.secret.expose_secret(), "[redacted]");
            let message = format!("GET /{} at {}: {why}", path.join("/"), endpoint.0.authority());
            Failure {
                error: PveError { kind, message },
                endpoint_at_fault,
            }
        };
        // A request for a host is forwarded, so its timeout or failure says nothing about the endpoint.
        let forwarded = path.first() == Some(&"nodes");
        let broken = |error: reqwest::Error| {
            let (kind, why) = explain(&error);
            fail(kind, error.is_connect() || !(forwarded && error.is_timeout()), &why)
        };

        let mut response = self.http.get(url).send().await.map_err(broken)?;
        let status = response.status();
        if !status.is_success() {
            let phrase = response
                .extensions()
                .get::<ReasonPhrase>()
                .map(|phrase| String::from_utf8_lossy(phrase.as_bytes()));
            let reason = phrase.as_deref().or(status.canonical_reason()).unwrap_or_default();
            let (kind, hint) = classify(status.as_u16(), reason);
            // A host whose cluster file system is down still answers, with 401 or 500.
            let failed_by_itself = status.is_server_error() && !forwarded && kind != ErrorKind::Unsupported;
            let endpoint_at_fault = matches!(status.as_u16(), 300..=399 | 401 | 502..=504) || failed_by_itself;
            return Err(fail(
                kind,
                endpoint_at_fault,
                &format!("{} {reason}{hint}", status.as_u16()),
            ));
        }
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(broken)? {
            if body.len() + chunk.len() > MAX_REPLY_BYTES {
                return Err(fail(ErrorKind::Unreadable, false, "the reply is larger than 32 MiB"));
            }
            body.extend_from_slice(&chunk);
        }
        Ok(String::from_utf8(body).unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned()))
    }
}

/// What a status line that is no success means, and a hint to go after it.
pub fn classify(status: u16, reason: &str) -> (ErrorKind, &'static str) {
    match status {
        300..=399 => (ErrorKind::Other, " (redirects are not followed; give the final URL)"),
        401 => (ErrorKind::Unauthorized, " (the token is wrong, expired or disabled)"),
        403 => (ErrorKind::Forbidden, ""),
        404 | 501 => (ErrorKind::Unsupported, ""),
        500 if reason.contains("does not exist") => (ErrorKind::Missing, ""),
        502..=504 | 595.. => (ErrorKind::Unreachable, ""),
        _ => (ErrorKind::Other, ""),
    }
}

fn explain(error: &reqwest::Error) -> (ErrorKind, String) {
    if error.is_timeout() {
        return (ErrorKind::Unreachable, "no answer in time".to_owned());
    }
    let causes = || std::iter::successors(Some(error as &(dyn Error + 'static)), |error| next_cause(*error));
    let cause = causes().last().map(ToString::to_string).unwrap_or_default();
    let Some(rustls::Error::InvalidCertificate(fault)) = causes().find_map(|error| error.downcast_ref()) else {
        return (ErrorKind::Unreachable, cause);
    };
    let is_for_another_name = matches!(
        fault,
        CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. }
    );
    let fix = if is_for_another_name {
        "connect by a name in the certificate, or give one with --pve-server-name"
    } else {
        "to trust PVE's own CA, pass a copy of /etc/pve/pve-root-ca.pem as --pve-ca-file, or pin it with --pve-fingerprint"
    };
    (ErrorKind::Tls, format!("{cause}; {fix}"))
}

/// `io::Error::source` passes over the error that it wraps, which is where rustls puts its own.
fn next_cause<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a (dyn Error + 'static)> {
    match error.downcast_ref::<std::io::Error>().and_then(std::io::Error::get_ref) {
        Some(wrapped) => Some(wrapped),
        None => error.source(),
    }
}
