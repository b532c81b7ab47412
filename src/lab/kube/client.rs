//! The lab's own, all-powerful client.

use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};

use super::{Flavour, Object, Write, store::Reply};
use crate::lab::neighbours::namespace_of;

#[derive(Clone)]
pub struct Kube {
    http: reqwest::Client,
    pub url: String,
    pub flavour: Flavour,
}

/// The administrator's token on a real API server.
pub const ADMIN_TOKEN: &str = "lab-admin";

/// A client for the lab's own servers on loopback, whose certificates are throwaway.
pub fn http_client() -> reqwest::Client {
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    reqwest::Client::builder()
        .no_proxy()
        .tls_danger_accept_invalid_certs(true)
        .build()
        .unwrap()
}

impl Kube {
    pub fn new(url: &str, flavour: Flavour) -> Self {
        Self {
            http: http_client(),
            url: url.to_owned(),
            flavour,
        }
    }

    pub fn request(&self, method: &str, path: &str) -> RequestBuilder {
        self.http
            .request(
                Method::from_bytes(method.as_bytes()).unwrap(),
                format!("{}{path}", self.url),
            )
            .bearer_auth(ADMIN_TOKEN)
    }

    /// The code is 0 if the server cannot be reached.
    pub async fn send(&self, method: &str, path: &str, body: &Value) -> Reply {
        let content_type = if method == "PATCH" {
            "application/merge-patch+json"
        } else {
            "application/json"
        };
        let body = if body.is_null() {
            String::new()
        } else {
            body.to_string()
        };
        match self
            .request(method, path)
            .header("content-type", content_type)
            .body(body)
            .send()
            .await
        {
            Ok(response) => (response.status().as_u16(), response.json().await.unwrap_or_default()),
            Err(error) => (0, json!({"message": error.to_string()})),
        }
    }

    pub async fn try_write(&self, write: &Write) -> Reply {
        // A field that the schema does not know would otherwise be dropped without a word.
        let strict = if write.method == "DELETE" || write.tail.contains('?') {
            ""
        } else {
            "?fieldValidation=Strict"
        };
        self.send(write.method, &(write.path(self.flavour) + strict), &write.body)
            .await
    }

    pub async fn write(&self, write: Write) -> Value {
        let (code, reply) = self.try_write(&write).await;
        assert!(
            (200..300).contains(&code),
            "{} {}{}: {code} {}",
            write.method,
            write.plural,
            write.tail,
            reply["message"]
        );
        reply
    }

    pub async fn create(&self, object: Value) -> Value {
        self.write(Write::create(object)).await
    }

    pub async fn patch(&self, plural: &str, name: &str, patch: Value) -> Value {
        self.write(Write::patch(plural, name, patch)).await
    }

    pub async fn annotate(&self, plural: &str, name: &str, key: &str, value: Option<&str>) {
        self.patch(plural, name, json!({"metadata": {"annotations": {key: value}}}))
            .await;
    }

    pub async fn get(&self, plural: &str, name: &str) -> Option<Value> {
        let collection = self.flavour.path_in(Some(namespace_of(name)), plural);
        let (code, object) = self.send("GET", &format!("{collection}/{name}"), &Value::Null).await;
        assert!(code == 200 || code == 404, "GET {plural}/{name}: {code} {object}");
        (code == 200).then_some(object)
    }

    /// In order of name.
    pub async fn try_list(&self, plural: &str) -> Option<Vec<Value>> {
        match self.send("GET", &self.flavour.list_path(plural), &Value::Null).await {
            (200, mut list) => {
                let mut items: Vec<Value> = serde_json::from_value(list["items"].take()).ok()?;
                items.sort_by(|one, other| one.name().cmp(other.name()));
                Some(items)
            }
            (404, _) => Some(Vec::new()),
            _ => None,
        }
    }

    pub async fn list(&self, plural: &str) -> Vec<Value> {
        self.try_list(plural).await.unwrap()
    }

    /// Removes every object of a kind, finalizers or not.
    pub async fn purge(&self, plural: &str) {
        // No kubelet is there to confirm that a pod has stopped.
        let at_once = json!({"gracePeriodSeconds": 0});
        self.send("DELETE", &self.flavour.path(plural), &at_once).await;
        for object in self.list(plural).await {
            self.try_write(&Write::delete(plural, object.name())).await;
            self.try_write(&Write::patch(
                plural,
                object.name(),
                json!({"metadata": {"finalizers": null}}),
            ))
            .await;
        }
    }

    pub fn kubeconfig(url: &str, token: &str) -> String {
        let cluster = json!({"server": url, "insecure-skip-tls-verify": url.starts_with("https")});
        let config = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "lab",
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": "lab", "user": {"token": token}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab"}}],
        });
        config.to_string()
    }
}
