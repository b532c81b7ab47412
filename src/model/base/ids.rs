//! The names by which things are told apart. Each has its own type, so that one cannot be passed for another.

use std::{borrow::Borrow, fmt, ops::Deref, sync::Arc};

use aws_lc_rs::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};

/// Declares a name that is cheap to clone, reads as a `&str`, and can be looked up by one.
macro_rules! name {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(Arc<str>);

        impl From<&str> for $name {
            fn from(text: &str) -> Self {
                Self(text.into())
            }
        }

        impl From<Arc<str>> for $name {
            fn from(text: Arc<str>) -> Self {
                Self(text)
            }
        }

        impl Deref for $name {
            type Target = str;
            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl Borrow<str> for $name {
            fn borrow(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

name! {
    /// A member of the PVE cluster. PVE calls it a node, a word that we keep for Kubernetes' Nodes.
    HostName
}

name! {
    /// An object's `metadata.uid`. Unlike its name, it is never given to a later object.
    Uid
}

name! {
    /// What cluster-autoscaler calls a node group: `MachineDeployment/<namespace>/<name>`.
    GroupId
}

name! {
    /// Ten hex digits that stand for some content. They are stored on users' objects, so they must never change.
    Digest
}

name! {
    /// One run of one provider.
    Claimant
}

name! {
    /// A claim on the shared Lease: `<claimant>.<serial>`.
    ClaimId
}

impl ClaimId {
    pub fn new(claimant: &Claimant, serial: u64) -> Self {
        Self(format!("{claimant}.{serial}").into())
    }

    pub fn is_by(&self, claimant: &Claimant) -> bool {
        self.split_once('.').is_some_and(|(by, _)| by == &**claimant)
    }
}

impl Digest {
    pub fn of(content: &str) -> Self {
        let hash = digest(&SHA256, content.as_bytes());
        let digits = hash.as_ref()[..5].iter().map(|byte| format!("{byte:02x}"));
        Self(String::from_iter(digits).into())
    }
}

impl GroupId {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self(format!("MachineDeployment/{namespace}/{name}").into())
    }
}

/// Finds a Kubernetes object among those of its kind.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ObjectKey {
    /// `None` for a kind that has no namespace, such as Node.
    pub namespace: Option<Arc<str>>,
    pub name: Arc<str>,
}

impl ObjectKey {
    pub fn namespaced(namespace: &str, name: &str) -> Self {
        Self {
            namespace: Some(namespace.into()),
            name: name.into(),
        }
    }

    pub fn cluster_scoped(name: &str) -> Self {
        Self {
            namespace: None,
            name: name.into(),
        }
    }

    /// Both parts go into a URL, so a key from a person or another program is checked first.
    pub fn is_well_formed(&self) -> bool {
        let is_a_name = |part: &Arc<str>| {
            let is_allowed = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '.');
            part.starts_with(|c: char| c.is_ascii_alphanumeric()) && part.chars().all(is_allowed)
        };
        self.namespace.iter().chain([&self.name]).all(is_a_name)
    }

    /// The object of that name in the same namespace.
    pub fn sibling(&self, name: &str) -> Self {
        Self {
            namespace: self.namespace.clone(),
            name: name.into(),
        }
    }
}

/// As `namespace/name`.
impl fmt::Display for ObjectKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.namespace {
            Some(namespace) => write!(f, "{namespace}/{}", self.name),
            None => self.name.fmt(f),
        }
    }
}

/// A PVE template: the VM that workers are cloned from.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TemplateId {
    pub host: HostName,
    pub vmid: u32,
}
