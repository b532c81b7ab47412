//! Kubernetes label selectors, as `kubectl` takes them.

use std::fmt;

use super::labels::{Labels, parse_label};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Selector(pub Vec<Requirement>);

#[derive(Clone, Debug, PartialEq)]
pub struct Requirement {
    pub key: String,
    /// `None` asks only that the label exists.
    pub values: Option<Vec<String>>,
    pub negated: bool,
}

impl Selector {
    pub fn parse(text: &str) -> Option<Self> {
        let mut in_set = false;
        let terms = text.split(|c| {
            in_set = (in_set || c == '(') && c != ')';
            c == ',' && !in_set
        });
        terms
            .map(str::trim)
            .filter(|term| !term.is_empty())
            .map(Requirement::parse)
            .collect::<Option<_>>()
            .map(Self)
    }

    pub fn matches(&self, labels: &Labels) -> bool {
        self.matches_by(|key| labels.get(key).map(String::as_str))
    }

    /// `label` gives the value of a key.
    pub fn matches_by<'a>(&self, label: impl Fn(&str) -> Option<&'a str>) -> bool {
        self.0
            .iter()
            .all(|requirement| requirement.allows(label(&requirement.key)))
    }
}

/// As `kubectl` takes it.
impl fmt::Display for Requirement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key = &self.key;
        match (&self.values, self.negated) {
            (Some(values), false) => write!(f, "{key} in ({})", values.join(",")),
            (Some(values), true) => write!(f, "{key} notin ({})", values.join(",")),
            (None, false) => write!(f, "{key}"),
            (None, true) => write!(f, "!{key}"),
        }
    }
}

impl Requirement {
    pub fn allows(&self, value: Option<&str>) -> bool {
        let is_listed = |value: &str| {
            self.values
                .as_ref()
                .is_none_or(|values| values.iter().any(|listed| listed == value))
        };
        value.is_some_and(is_listed) != self.negated
    }

    /// The values of an `In`. Any other operator has none.
    pub fn wanted(&self) -> &[String] {
        self.values.as_deref().filter(|_| !self.negated).unwrap_or_default()
    }
    fn parse(term: &str) -> Option<Self> {
        let (key, values, negated) = if let Some((head, set)) = term.split_once('(') {
            let (key, operator) = head.trim().split_once(' ')?;
            let negated = [("in", false), ("notin", true)]
                .iter()
                .find(|(name, _)| *name == operator.trim())?
                .1;
            (key, Some(set.strip_suffix(')')?.split(',').collect()), negated)
        } else if let Some((key, value)) = term.split_once("!=") {
            (key, Some(vec![value]), true)
        } else if let Some((key, value)) = term.split_once("==").or_else(|| term.split_once('=')) {
            (key, Some(vec![value]), false)
        } else {
            (term.strip_prefix('!').unwrap_or(term), None, term.starts_with('!'))
        };
        let label = |value: &str| parse_label(&format!("{}={}", key.trim(), value.trim()));
        let values = match values {
            Some(values) => Some(
                values
                    .into_iter()
                    .map(|value| Some(label(value)?.1))
                    .collect::<Option<_>>()?,
            ),
            None => None,
        };
        Some(Self {
            key: label("")?.0,
            values,
            negated,
        })
    }
}
