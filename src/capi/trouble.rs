//! Tells a fault in reading one kind that may pass from one that will not.
//!
//! An optional check is skipped when we may not look. So a refusal is believed only once it has lasted: RBAC that is
//! being rewritten, or an API server that is starting, refuses for seconds what it allows before and after.

use std::time::Duration;

use tokio::time::Instant;

use crate::{
    model::observed::inventory::{Outage, OutageCause},
    ports::ApiError,
};

/// For a kind that we have listed. Its last list stands meanwhile.
const PATIENCE: Duration = Duration::from_secs(300);

/// For one that we never have. Somebody may be waiting to hear why the provider does not start.
const PATIENCE_AT_START: Duration = Duration::from_secs(6);

const FIRST_RETRY: Duration = Duration::from_millis(250);
const SLOWEST_RETRY_AT_START: Duration = Duration::from_secs(2);
const SLOWEST_RETRY: Duration = Duration::from_secs(5);
/// For an optional kind that is not installed or not permitted.
const SLOWEST_RETRY_WHEN_ABSENT: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct Trouble {
    was_ever_listed: bool,
    /// Since the last list.
    failures: u32,
    refused_since: Option<Instant>,
    lasting: Option<Outage>,
}

impl Trouble {
    pub fn listed(&mut self) {
        *self = Self {
            was_ever_listed: true,
            ..Self::default()
        };
    }

    /// Whether an access review could settle this error at once.
    pub fn wants_review(&self, error: &ApiError) -> bool {
        matches!(error, ApiError::Forbidden(_)) && !self.was_ever_listed && self.lasting.is_none()
    }

    /// `is_denied_by_review` is RBAC's own word that we lack the right.
    pub fn failed(&mut self, error: &ApiError, is_denied_by_review: bool) -> Outage {
        self.failures = self.failures.saturating_add(1);
        let outage = |cause| Outage {
            cause,
            message: error.to_string(),
        };
        let cause = match error {
            ApiError::NotFound(_) => OutageCause::NotInstalled,
            ApiError::Forbidden(_) => OutageCause::Forbidden,
            ApiError::Unauthorized => OutageCause::Unauthorized,
            // One lost request says nothing against a refusal that has lasted.
            _ => return self.lasting.clone().unwrap_or_else(|| outage(OutageCause::Failing)),
        };
        let patience = if self.was_ever_listed {
            PATIENCE
        } else if cause == OutageCause::NotInstalled || is_denied_by_review {
            Duration::ZERO
        } else {
            PATIENCE_AT_START
        };
        // Bad credentials say nothing of our rights, so they do not count towards a refusal's time.
        if cause == OutageCause::Unauthorized && self.was_ever_listed {
            return self.lasting.clone().unwrap_or_else(|| outage(OutageCause::Failing));
        }
        let refused_for = self.refused_since.get_or_insert_with(Instant::now).elapsed();
        if self.lasting.is_some() || refused_for >= patience {
            return self.lasting.insert(outage(cause)).clone();
        }
        outage(OutageCause::Failing)
    }

    /// How long to wait before the next try. It starts short even for an absent kind, which may be on its way.
    pub fn pause(&self, is_optional: bool) -> Duration {
        let slowest = match &self.lasting {
            Some(outage) if is_optional && outage.may_not_look() => SLOWEST_RETRY_WHEN_ABSENT,
            _ if self.was_ever_listed => SLOWEST_RETRY,
            _ => SLOWEST_RETRY_AT_START,
        };
        let doublings = self.failures.saturating_sub(1);
        FIRST_RETRY.saturating_mul(2u32.saturating_pow(doublings)).min(slowest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use OutageCause::*;

    #[tokio::test(start_paused = true)]
    async fn a_refusal_is_believed_only_once_it_has_lasted() {
        // Each step is the seconds since the last, and the status code.
        type Steps = &'static [(u64, u16)];
        let cases: [(&str, bool, Steps, OutageCause); 11] = [
            ("no CRD", false, &[(0, 404)], NotInstalled),
            (
                "five seconds of 403 at the start",
                false,
                &[(0, 403), (5, 403)],
                Failing,
            ),
            ("six", false, &[(0, 403), (6, 403)], Forbidden),
            ("six of 401", false, &[(0, 401), (6, 401)], Unauthorized),
            ("an hour of 503", false, &[(0, 503), (3600, 503)], Failing),
            (
                "a lost request after a refusal",
                false,
                &[(0, 404), (1, 503)],
                NotInstalled,
            ),
            (
                "four minutes of 403 after a list",
                true,
                &[(0, 403), (240, 403)],
                Failing,
            ),
            ("five", true, &[(0, 403), (300, 403)], Forbidden),
            ("a brief 404", true, &[(0, 404)], Failing),
            ("an hour of 401", true, &[(0, 401), (3600, 401)], Failing),
            ("and then one 403", true, &[(0, 401), (3600, 403)], Failing),
        ];
        for (name, was_listed, steps, expected) in cases {
            let mut trouble = Trouble::default();
            if was_listed {
                trouble.listed();
            }
            let mut cause = None;
            for (seconds, code) in steps {
                tokio::time::advance(Duration::from_secs(*seconds)).await;
                cause = Some(trouble.failed(&ApiError::from_status(*code, "no"), false).cause);
            }
            assert_eq!(cause, Some(expected), "{name}");
        }
        let denied = Trouble::default().failed(&ApiError::from_status(403, "no"), true);
        assert_eq!(denied.cause, Forbidden);
    }
}
