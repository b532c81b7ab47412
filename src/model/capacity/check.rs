//! One finding of one limit: a verdict, its arithmetic and its fix.

use std::fmt;

use super::budget::BudgetUse;
use crate::model::observed::pve::Reading;

#[derive(Clone, Debug)]
pub struct Check {
    pub verdict: Verdict,
    /// It reaches cluster-autoscaler and Events, so it never names another guest.
    pub detail: String,
    pub fix: Option<&'static str>,
    /// It holds even where its limit is ignored.
    pub is_mandatory: bool,
    /// It blocks for want of a reading.
    pub is_unread: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    Pass,
    /// VMs will work, but the operator should know.
    Warn,
    /// We may not look. That sets no limit.
    Skip,
    /// At most this many more VMs.
    Cap(u32),
    /// Each VM takes a share of a budget.
    Uses(BudgetUse),
}

impl Check {
    pub fn new(verdict: Verdict, detail: impl Into<String>) -> Self {
        Self {
            verdict,
            detail: detail.into(),
            fix: None,
            is_mandatory: false,
            is_unread: false,
        }
    }

    pub fn with_fix(self, fix: &'static str) -> Self {
        Self { fix: Some(fix), ..self }
    }

    pub fn pass(detail: impl Into<String>) -> Self {
        Self::new(Verdict::Pass, detail)
    }

    pub fn warn(detail: impl Into<String>, fix: &'static str) -> Self {
        Self::new(Verdict::Warn, detail).with_fix(fix)
    }

    pub fn skip(detail: impl Into<String>, fix: &'static str) -> Self {
        Self::new(Verdict::Skip, detail).with_fix(fix)
    }

    pub fn block(detail: impl Into<String>, fix: &'static str) -> Self {
        Self::new(Verdict::Cap(0), detail).with_fix(fix)
    }

    /// A block for want of this reading, with the fix for the way in which it failed.
    pub fn unread<T>(detail: impl Into<String>, reading: &Reading<T>) -> Self {
        Self {
            is_unread: true,
            ..Self::block(detail, reading.fix())
        }
    }

    /// `sum` shows how what is left was worked out, and `each` is what one VM takes.
    pub fn uses(budget: BudgetUse, sum: fmt::Arguments<'_>, each: impl fmt::Display) -> Self {
        let detail = format!("{sum}, room for {} at {each} each", budget.fits());
        Self::new(Verdict::Uses(budget), detail)
    }
}
