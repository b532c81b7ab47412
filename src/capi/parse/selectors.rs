//! Label selectors and node selectors.

use std::cell::OnceCell;

use serde_json::Value;

use crate::{
    capi::{fields::Fields, interner::Interner},
    model::base::selector::{Requirement, Selector},
};

pub fn of_deployment(deployment: &Value) -> Selector {
    label_selector(Fields::new(deployment, None, &Interner::default(), &OnceCell::new()).at("spec.selector"))
}

pub fn label_selector(selector: Fields<'_>) -> Selector {
    let mut requirements = equalities(selector.at("matchLabels"));
    requirements.extend(selector.items("matchExpressions").filter_map(requirement));
    Selector(requirements)
}

/// Of a `NodeSelector`. A Node must match one of them.
pub fn node_terms(selector: Fields<'_>) -> Vec<Selector> {
    let term = |term: Fields<'_>| {
        let expressions = term.items("matchExpressions").chain(term.items("matchFields"));
        Selector(expressions.filter_map(requirement).collect())
    };
    selector.items("nodeSelectorTerms").map(term).collect()
}

/// Of a map from keys to values.
pub fn equalities(labels: Fields<'_>) -> Vec<Requirement> {
    let equality = |(key, value): (&str, &str)| Requirement {
        key: key.to_owned(),
        values: Some(vec![value.to_owned()]),
        negated: false,
    };
    labels.pairs("").map(equality).collect()
}

/// `Gt` and `Lt` name no Node and no host, and are left out.
fn requirement(expression: Fields<'_>) -> Option<Requirement> {
    let values = || Some(expression.items("values").map(|value| value.text("")).collect());
    let (values, negated) = match expression.str("operator")? {
        "In" => (values(), false),
        "NotIn" => (values(), true),
        "Exists" => (None, false),
        "DoesNotExist" => (None, true),
        _ => return None,
    };
    Some(Requirement {
        key: expression.string("key")?,
        values,
        negated,
    })
}
