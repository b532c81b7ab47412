//! One thing that is read from PVE again and again, and the ways in which that fails.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;

use crate::model::base::units::age;

/// A 403 that has lasted this long is no accident, such as a role that is being rewritten.
const LASTING_REFUSAL: Duration = Duration::from_secs(300);

pub const GRANT_AUDITOR: &str = "Give the role PVEAuditor on / to the token and, as privilege separation needs both, \
                                 to its user. Remove narrower grants below /vms.";
pub const CHECK_PVE: &str = "Check that the host is up and that --pve-url reaches the cluster.";

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct PveError {
    pub kind: ErrorKind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ErrorKind {
    Unreachable,
    Tls,
    Unauthorized,
    Forbidden,
    /// The guest does not exist.
    Missing,
    /// This version of PVE has no such call, or a proxy does not pass it on.
    Unsupported,
    /// The reply makes no sense to us.
    Unreadable,
    Other,
}

/// The last good reading of something, and the error of the last try if that failed.
#[derive(Clone, Debug)]
pub struct Reading<T> {
    last: Option<(Timestamp, Arc<T>)>,
    pub error: Option<PveError>,
    /// Since when PVE has refused it, with no good reading in between.
    refused_since: Option<Timestamp>,
    is_denied: bool,
}

impl<T> Default for Reading<T> {
    fn default() -> Self {
        Self {
            last: None,
            error: None,
            refused_since: None,
            is_denied: false,
        }
    }
}

impl<T> Reading<T> {
    pub fn get(&self) -> Option<&T> {
        self.last.as_ref().map(|(_, value)| &**value)
    }

    /// For asking "what if".
    pub fn get_mut(&mut self) -> Option<&mut T>
    where
        T: Clone,
    {
        self.last.as_mut().map(|(_, value)| Arc::make_mut(value))
    }

    /// When the request for the last good reading began.
    pub fn at(&self) -> Option<Timestamp> {
        self.last.as_ref().map(|(at, _)| *at)
    }

    pub fn within(&self, max_age: Duration, now: Timestamp) -> Option<&T> {
        let is_recent = self.at().is_some_and(|at| age(now, at) <= max_age);
        if is_recent { self.get() } else { None }
    }

    pub fn was_tried(&self) -> bool {
        self.last.is_some() || self.error.is_some()
    }

    pub fn failed_with(&self, kind: ErrorKind) -> bool {
        self.error.as_ref().is_some_and(|error| error.kind == kind)
    }

    /// We may not look, and keep being told so. There is no reading then.
    pub fn is_denied(&self) -> bool {
        self.is_denied
    }

    /// The last try failed, and the next one may well succeed.
    pub fn is_failing(&self) -> bool {
        self.error.is_some() && !self.is_denied
    }

    /// Why there is no current reading.
    pub fn why_not(&self) -> &str {
        self.error.as_ref().map_or("not read yet", |error| &error.message)
    }

    /// What to do about that.
    pub fn fix(&self) -> &'static str {
        match self.error.as_ref().map(|error| error.kind) {
            None | Some(ErrorKind::Unreachable) => CHECK_PVE,
            Some(ErrorKind::Tls) => {
                "Give PVE's CA, /etc/pve/pve-root-ca.pem, as the Secret's root_ca or as --pve-ca-file."
            }
            Some(ErrorKind::Unauthorized) => "Check the token's id and secret, and that it has not expired.",
            Some(ErrorKind::Forbidden) => GRANT_AUDITOR,
            Some(ErrorKind::Unsupported) => "Check that no proxy in front of PVE holds that call back.",
            Some(ErrorKind::Unreadable) => "Look at that value in PVE, and report it if it is sound.",
            Some(ErrorKind::Missing | ErrorKind::Other) => "Look for the cause in that host's journal.",
        }
    }

    /// A failure leaves the last good reading in place, so that what it blocked stays blocked. Only an answer that
    /// says the reading is wrong takes it away.
    pub fn record(&mut self, at: Timestamp, result: Result<T, PveError>) {
        let error = match result {
            Ok(value) => {
                *self = Self {
                    last: Some((at, Arc::new(value))),
                    ..Self::default()
                };
                return;
            }
            Err(error) => error,
        };
        let is_refusal = matches!(error.kind, ErrorKind::Forbidden | ErrorKind::Unsupported);
        if is_refusal {
            let since = *self.refused_since.get_or_insert(at);
            let never_was_there = error.kind == ErrorKind::Unsupported && self.last.is_none();
            self.is_denied |= never_was_there || age(at, since) >= LASTING_REFUSAL;
        }
        if self.is_denied || error.kind == ErrorKind::Missing {
            self.last = None;
        }
        self.error = Some(error);
    }

    /// Whether a request that began later has been answered already. A reading that is dated in the future is no
    /// such thing: it only shows that our clock has stepped back.
    pub fn has_overtaken(&self, began: Timestamp, now: Timestamp) -> bool {
        self.at().is_some_and(|newest| began < newest && newest <= now)
    }
}
